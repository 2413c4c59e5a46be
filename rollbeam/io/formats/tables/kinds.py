"""Deciding what a column holds, from counts that add up over batches and files."""

import collections
import contextlib
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.spaces import DictOf, Space, Tensor, Text, TupleOf, named_members, undeclared
from rollbeam.io import limits
from rollbeam.io.formats.tables.numbers import OTHER, from_arrow, from_text, only
from rollbeam.io.formats.tables.objects import MAX_COLUMNS, TooManyKeys, is_untyped, split_objects
from rollbeam.io.formats.tables.times import TIMESTAMP, as_times
from rollbeam.io.listing import natural_key

# An Arrow type stands for values that no space describes, such as times and bytes.
Kind: TypeAlias = Space | pa.DataType
_OBJECT = DictOf(())
_NESTS: dict[str, Kind] = {"{": _OBJECT, "[": TupleOf(())}
_MOST_SHAPES, _DEEPEST_TUPLE = 64, 6


@dataclass
class Tally:
    """How many cells hold each kind of value. `has_names` says that words among numbers are no accident."""

    counts: collections.Counter[Kind] = field(default_factory=collections.Counter)
    members: dict[str, "Tally"] = field(default_factory=dict)
    has_names: bool = False
    is_written: bool = False  # The cells are text, so their types are only inferred.
    first_word: str = ""

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.has_names |= other.has_names
        self.is_written |= other.is_written
        self.first_word = self.first_word or other.first_word
        for name, member in other.members.items():
            self.members.setdefault(name, Tally()).add(member)
        if len(self.members) > MAX_COLUMNS:
            self.counts[Text()] += self.counts.pop(_OBJECT, 0)
            self.members = {}
        if len(self.counts) > _MOST_SHAPES:
            self.counts = collections.Counter(dict(self.counts.most_common(_MOST_SHAPES)))

    def kind(self, by_majority: bool) -> Kind | None:
        """The kind that fits every cell, which may be text. None if all are empty.

        With `by_majority`, a few cells of another kind are taken for damage instead.
        """
        votes: collections.Counter[object] = collections.Counter()
        for kind, count in self.counts.items():
            votes[kind.shape if isinstance(kind, Tensor) else kind] += count
        if not votes:
            return None
        winner = max(votes, key=lambda vote: (votes[vote], vote != Text()))
        if len(votes) > 1 and (not by_majority or (self.has_names and votes.keys() == {(), Text()})):
            return Text()
        if isinstance(winner, tuple):
            dtypes = [kind.dtype for kind in self.counts if isinstance(kind, Tensor) and kind.shape == winner]
            return Tensor(np.result_type(*dtypes).name, winner)
        if winner not in _NESTS.values():
            return winner
        found = {name: self.members[name].kind(by_majority) for name in sorted(self.members, key=natural_key)}
        members = tuple((name, as_space(kind)) for name, kind in found.items() if kind is not None)
        if members and winner != _OBJECT:
            return TupleOf(tuple(member for name, member in members if name.isdigit()))
        return DictOf(members) if members else Text()


def as_space(kind: Kind) -> Space:
    return Text() if isinstance(kind, pa.DataType) else kind


def tally_of(source: pa.Field, column: pa.Array, decimal: str | None, is_step: bool, depth: int = 0) -> Tally:
    """What the source calls a string is text whatever it spells, unless it is a whole `is_step` value."""
    limits.check_nesting(depth)
    tally, kind, present = Tally(), column.type, len(column) - column.null_count
    is_text = kind == pa.string()
    if not present:
        return tally
    if is_text and (depth or not is_step) and not is_untyped(source):
        return Tally(collections.Counter({Text(): present}), has_names=True)
    if pa.types.is_struct(kind):
        tally.counts[_OBJECT] = present
        tally.members = _member_tallies(column, is_step, depth)
        return tally
    if pa.types.is_temporal(kind) or kind == pa.large_binary():
        tally.counts[kind] = present
        return tally
    tensors = from_text(column, decimal) if is_text else from_arrow(column)
    if tensors.has_padded:
        return Tally(collections.Counter({Text(): present}), has_names=True)
    tally.is_written = is_text
    counts = np.bincount(tensors.codes[tensors.codes >= 0])
    for code in np.argsort(-counts, kind="stable")[: min(_MOST_SHAPES, np.count_nonzero(counts))].tolist():
        tally.counts[Tensor(tensors.values.dtype.name, tensors.shapes[code])] += int(counts[code])
    others = tensors.codes == OTHER
    if is_text and others.any():
        words = pc.utf8_trim_whitespace(only(column, others))
        tally.has_names, tally.first_word = not is_untyped(source), words[int(others.argmax())].as_py()[:80]
        # Lists that are no tensor are how JSON writes a tuple. In other columns they stay text.
        for opening in "{[" if is_step and depth < _DEEPEST_TUPLE else "{":
            if pc.starts_with(words, opening).true_count:
                with contextlib.suppress(TooManyKeys):
                    members, valid = split_objects(words, opening)
                    tally.add(Tally(members=_member_tallies(members, is_step, depth)))
                    tally.counts += collections.Counter({_NESTS[opening]: int(valid.sum())})
                    others &= ~valid
    if others.any():
        tally.counts[Text()] = int(others.sum())
    return tally


def _member_tallies(column: pa.StructArray, is_step: bool, depth: int) -> dict[str, Tally]:
    members = zip(column.type, column.flatten(), strict=True)
    return {member.name: tally_of(member, values, None, is_step, depth + 1) for member, values in members}


def tally_of_times(source: pa.Field, column: pa.Array, decimal: str | None) -> Tally:
    times = as_times(column)
    if times.null_count == len(times):
        return tally_of(source, column, decimal, True)
    tally = tally_of(source, column.filter(times.is_null()), decimal, True)
    tally.counts[TIMESTAMP] += len(times) - times.null_count
    return tally


def adopted(found: Kind | None, held: Kind) -> Kind | None:
    """`held`, a dataset's or an environment's kind, as far as cells of kind `found` can be read as it."""
    held = held if isinstance(held, pa.DataType) else undeclared(held)
    if found is None or held == Text():
        return held
    if isinstance(found, Tensor) and isinstance(held, Tensor) and found.size == held.size:
        return held
    if isinstance(held, TupleOf) and isinstance(found, Tensor) and found.shape[:1] == (len(held.members),):
        return held
    if isinstance(found, DictOf | TupleOf) and isinstance(held, DictOf | TupleOf):
        ours = dict(named_members(found))
        members = {name: adopted(ours.pop(name, None), member) for name, member in named_members(held)}
        if not ours and all(members[name] == member for name, member in named_members(held)):
            return held
    return found


def holds(held: Kind, found: Kind | None) -> bool:
    """Whether a column of kind `held` can take cells of kind `found`, going by the kinds alone."""
    if isinstance(held, Tensor) and isinstance(found, Tensor):
        rank = {"b": 0, "u": 1, "i": 1, "f": 2}
        return held.size == found.size and rank[np.dtype(found.dtype).kind] <= rank[np.dtype(held.dtype).kind]
    if isinstance(held, DictOf | TupleOf) and isinstance(found, DictOf):
        members = dict(named_members(held))
        return all(name in members and holds(members[name], kind) for name, kind in found.members)
    return found is None or bool(held == Text() or held == found)
