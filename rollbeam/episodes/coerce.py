"""Type inference and casting, shared by every way in: files, dicts, events and environments."""

import collections
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from rollbeam.episodes.nests import Array, natural_key
from rollbeam.episodes.schema import RowSchema
from rollbeam.episodes.spaces import DictOf, Space, Tensor, Text, TupleOf, named_members, undeclared

# A column's type. An Arrow type stands for values that no space describes, such as times and bytes.
Kind: TypeAlias = Space | pa.DataType
TIMESTAMP = pa.timestamp("us", "UTC")
# What a dict and a tuple are counted as. Their members have counts of their own.
ANY_DICT, ANY_TUPLE = DictOf(()), TupleOf(())
MAX_COLUMNS, MOST_SHAPES = 20_000, 64
# Real numbers, even in a log in which they all look like integers.
_REAL_COLUMNS = {
    "rewards", "prev_rewards", "action_prob", "action_logp", "action_dist_inputs", "vf_preds", "q_values",
    "advantages", "value_targets", "values_bootstrapped", "weights",
}  # fmt: skip
# The years 2001 to 2096. No other usual unit of time gives numbers in this range.
_UNIX_SECONDS = 10**9, 4 * 10**9


def cast(values: Array, dtype: DTypeLike, *, rounding: bool = False) -> tuple[Array, Array]:
    """Cast numbers to `dtype`, and return them with a mask of those that it cannot hold.

    With `rounding`, a float dtype holds any value that does not overflow it.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        stored = values.astype(dtype, order="C", copy=False)
        if stored.dtype == values.dtype:
            return stored, np.zeros(values.shape, bool)
        if rounding and stored.dtype.kind == "f":
            return stored, np.asarray(np.isinf(stored) & ~np.isinf(values))
        # Both ways, since comparing a long integer with a float rounds the integer.
        changed = (stored != values) | (stored.astype(values.dtype) != values)
    return stored, np.asarray(changed & ((stored == stored) | (values == values)))


def unix_microseconds(seconds: Array) -> Array:
    """Cast Unix seconds to what a `TIMESTAMP` column holds."""
    return np.asarray(np.rint(seconds * 1e6).astype(np.int64))


@dataclass
class TypeCounts:
    """How many of a column's values have each type. Counts add up over batches, files and workers.

    Attributes:
        members: The counts for each member of the values that are dicts or tuples.
        has_names: Words among the numbers are meant, and are no damage.
        is_plain: The numbers came as text or Python values, and so without a dtype.
        least: The least number seen, where that decides a type. Likewise `greatest`.
        has_fractions: Some of those numbers are not whole.
        first_word: An example of a value that is no number, for messages.
    """

    counts: collections.Counter[Kind] = field(default_factory=collections.Counter)
    members: dict[str, "TypeCounts"] = field(default_factory=dict)
    has_names: bool = False
    is_plain: bool = False
    least: float = math.inf
    greatest: float = -math.inf
    has_fractions: bool = False
    first_word: str = ""

    @classmethod
    def of(cls, kind: Kind, count: int = 1, *, is_plain: bool = False) -> "TypeCounts":
        if not isinstance(kind, DictOf | TupleOf):
            return cls(collections.Counter({kind: count}), is_plain=is_plain)
        members = {name: cls.of(member, count) for name, member in named_members(kind)}
        return cls(collections.Counter({type(kind)(()): count}), members)

    def note_range(self, numbers: Array) -> None:
        if numbers.size:
            self.least = float(np.fmin(self.least, np.fmin.reduce(numbers, axis=None)))
            self.greatest = float(np.fmax(self.greatest, np.fmax.reduce(numbers, axis=None)))
            if numbers.dtype.kind == "f" and not self.has_fractions:
                self.has_fractions = bool((np.isfinite(numbers) & (np.floor(numbers) != numbers)).any())

    def add(self, other: "TypeCounts") -> None:
        self.counts.update(other.counts)
        self.has_names |= other.has_names
        self.is_plain |= other.is_plain
        self.has_fractions |= other.has_fractions
        self.least, self.greatest = min(self.least, other.least), max(self.greatest, other.greatest)
        self.first_word = self.first_word or other.first_word
        for name, member in other.members.items():
            self.members.setdefault(name, TypeCounts()).add(member)
        if len(self.members) > MAX_COLUMNS:
            self.counts[Text()] += self.counts.pop(ANY_DICT, 0)
            self.members = {}
        if len(self.counts) > MOST_SHAPES:
            self.counts = collections.Counter(dict(self.counts.most_common(MOST_SHAPES)))


def infer(name: str, seen: TypeCounts, held: Kind | None = None) -> Kind | None:
    """Decide the type of the column `name` from its values. None if all of them are empty.

    Observations and actions take the type of most of their values, and the others count as damage. Any
    other column takes the type that fits all, which may be text. `held` is the column's type in the
    dataset, which is then not widened on the strength of its name.
    """
    are_times = all(
        kind == TIMESTAMP or (isinstance(kind, Tensor) and not kind.shape) for kind in seen.counts
    )
    in_seconds = _UNIX_SECONDS[0] <= seen.least <= seen.greatest < _UNIX_SECONDS[1]
    if name.lower() == "timestamp" and held in (None, TIMESTAMP) and are_times and in_seconds:
        return TIMESTAMP
    return _inferred(seen, name, is_new=held is None)


def _inferred(seen: TypeCounts, name: str, *, is_new: bool) -> Kind | None:
    votes: collections.Counter[object] = collections.Counter()
    for kind, count in seen.counts.items():
        votes[kind.shape if isinstance(kind, Tensor) else kind] += count
    if not votes:
        return None
    winner = max(votes, key=lambda vote: (votes[vote], vote != Text()))
    by_majority = name in ("obs", "actions") and not (seen.has_names and votes.keys() == {(), Text()})
    if len(votes) > 1 and not by_majority:
        return Text()
    if isinstance(winner, tuple):
        dtypes = [kind.dtype for kind in seen.counts if isinstance(kind, Tensor) and kind.shape == winner]
        dtype = np.result_type(*dtypes)
        # An hour of whole numbers must not shut out the next hour's fractions.
        is_vector = name == "obs" and seen.is_plain and len(winner) == 1 and dtype == np.int64
        is_real = is_vector or (name in _REAL_COLUMNS and dtype.kind != "f")
        fits = max(-seen.least, seen.greatest) < 2**53
        return Tensor("float64" if is_new and is_real and fits else dtype.name, winner)
    if winner not in (ANY_DICT, ANY_TUPLE):
        return winner
    found = {
        key: _inferred(seen.members[key], name, is_new=is_new)
        for key in sorted(seen.members, key=natural_key)
    }
    members = tuple((key, as_space(kind)) for key, kind in found.items() if kind is not None)
    if members and winner == ANY_TUPLE:
        return TupleOf(tuple(member for key, member in members if key.isdigit()))
    if not members and not seen.is_plain:  # An environment's space may be an empty nest.
        return winner
    return DictOf(members) if members else Text()


def as_space(kind: Kind) -> Space:
    return Text() if isinstance(kind, pa.DataType) else kind


def form_of(space: Space) -> Space:
    """`space` with one dtype for all numbers, so that only members and shapes count."""
    return _with_leaves(undeclared(space), lambda leaf: Tensor("numbers", leaf.shape))


def with_floats(space: Space) -> Space:
    """`space` with float64 in the place of each integer dtype."""
    return _with_leaves(space, lambda leaf: Tensor("float64", leaf.shape) if "int" in leaf.dtype else leaf)


def _with_leaves(space: Space, change: Callable[[Tensor], Tensor]) -> Space:
    if isinstance(space, DictOf):
        return DictOf(tuple((key, _with_leaves(member, change)) for key, member in space.members))
    if isinstance(space, TupleOf):
        return TupleOf(tuple(_with_leaves(member, change) for member in space.members))
    return change(space) if isinstance(space, Tensor) else space


def held_kinds(schema: RowSchema | None) -> dict[str, Kind]:
    """The type of each column that a dataset has."""
    if schema is None:
        return {}
    return {each.name: schema.spec.space(each.name) or plain_kind(each.type) for each in schema.fields}


def plain_kind(kind: pa.DataType) -> Kind:
    """The type of a column that has no space."""
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return Tensor(pa.array([], kind).to_numpy(zero_copy_only=False).dtype.name, ())
    return Text() if pa.types.is_string(kind) else kind


def adopted(found: Kind | None, held: Kind) -> Kind | None:
    """Return `held`, a dataset's or an environment's type, if values of type `found` can be read as it."""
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


def grown(held: Space, seen: TypeCounts) -> Space:
    """`held` with floats for the integers that were inferred, wherever the values seen have fractions."""
    if isinstance(held, DictOf | TupleOf):
        members = [
            (key, grown(each, seen.members.get(key, TypeCounts()))) for key, each in named_members(held)
        ]
        return (
            DictOf(tuple(members))
            if isinstance(held, DictOf)
            else TupleOf(tuple(each for _, each in members))
        )
    is_inferred = type(held) is Tensor and held.dtype == "int64"
    return with_floats(held) if is_inferred and seen.has_fractions else held


def holds(held: Kind, found: Kind | None) -> bool:
    """Whether a column of kind `held` can take cells of kind `found`, going by the kinds alone."""
    if isinstance(held, Tensor) and isinstance(found, Tensor):
        rank = {"b": 0, "u": 1, "i": 1, "f": 2}
        return held.size == found.size and rank[np.dtype(found.dtype).kind] <= rank[np.dtype(held.dtype).kind]
    if isinstance(held, DictOf | TupleOf) and isinstance(found, DictOf):
        members = dict(named_members(held))
        return all(name in members and holds(members[name], kind) for name, kind in found.members)
    return found is None or bool(held == Text() or held == found)
