"""Deciding what a column holds, from counts that add up over batches and files."""

import collections
import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.coerce import (
    ANY_DICT,
    ANY_TUPLE,
    MOST_SHAPES,
    TIMESTAMP,
    Kind,
    TypeCounts,
)
from rollbeam.episodes.spaces import Tensor, Text
from rollbeam.io import limits
from rollbeam.io.formats.tables.numbers import OTHER, from_arrow, from_text, only
from rollbeam.io.formats.tables.objects import PLAIN, UNTYPED, TooManyKeys, is_marked, split_objects
from rollbeam.io.formats.tables.times import as_times

_NESTS: dict[str, Kind] = {"{": ANY_DICT, "[": ANY_TUPLE}
_DEEPEST_TUPLE = 6


def tally_of(
    source: pa.Field, column: pa.Array, decimal: str | None, is_step: bool, depth: int = 0
) -> TypeCounts:
    """Count the types of a column's cells.

    What the source calls a string is text whatever it spells, unless it is a whole `is_step` value.
    """
    limits.check_nesting(depth)
    tally, kind, present = TypeCounts(), column.type, len(column) - column.null_count
    is_text = kind == pa.string()
    if not present:
        return tally
    if is_text and (depth or not is_step) and not is_marked(source, UNTYPED):
        return TypeCounts(collections.Counter({Text(): present}), has_names=True)
    if pa.types.is_struct(kind):
        tally.counts[ANY_DICT], tally.is_plain = present, True
        tally.members = _member_tallies(column, is_step, depth)
        return tally
    if pa.types.is_temporal(kind) or kind == pa.large_binary():
        tally.counts[kind] = present
        return tally
    tensors = from_text(column, decimal) if is_text else from_arrow(column)
    if tensors.has_padded:
        return TypeCounts(collections.Counter({Text(): present}), has_names=True)
    tally.is_plain = is_text or is_marked(source, PLAIN)
    if tensors.shapes == [()]:
        tally.note_range(tensors.select(tensors.codes == 0, 1))
    elif tally.is_plain:
        tally.note_range(tensors.values)
    counts = np.bincount(tensors.codes[tensors.codes >= 0])
    for code in np.argsort(-counts, kind="stable")[: min(MOST_SHAPES, np.count_nonzero(counts))].tolist():
        tally.counts[Tensor(tensors.values.dtype.name, tensors.shapes[code])] += int(counts[code])
    others = tensors.codes == OTHER
    if is_text and others.any():
        words = pc.utf8_trim_whitespace(only(column, others))
        tally.has_names, tally.first_word = (
            not is_marked(source, UNTYPED),
            words[int(others.argmax())].as_py()[:80],
        )
        # Lists that are no tensor are how JSON writes a tuple. In other columns they stay text.
        for opening in "{[" if is_step and depth < _DEEPEST_TUPLE else "{":
            if pc.starts_with(words, opening).true_count:
                with contextlib.suppress(TooManyKeys):
                    members, valid = split_objects(words, opening)
                    tally.add(TypeCounts(members=_member_tallies(members, is_step, depth)))
                    tally.counts += collections.Counter({_NESTS[opening]: int(valid.sum())})
                    others &= ~valid
    if others.any():
        tally.counts[Text()] = int(others.sum())
    return tally


def _member_tallies(column: pa.StructArray, is_step: bool, depth: int) -> dict[str, TypeCounts]:
    members = zip(column.type, column.flatten(), strict=True)
    return {member.name: tally_of(member, values, None, is_step, depth + 1) for member, values in members}


def tally_of_times(source: pa.Field, column: pa.Array, decimal: str | None) -> TypeCounts:
    times = as_times(column)
    if times.null_count == len(times):
        return tally_of(source, column, decimal, True)
    tally = tally_of(source, column.filter(times.is_null()), decimal, True)
    tally.counts[TIMESTAMP] += len(times) - times.null_count
    return tally
