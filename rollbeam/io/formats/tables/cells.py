"""Reading a column as the kind that was decided for it. Each function also says which cells do not fit."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.coerce import TIMESTAMP, Kind, cast, unix_microseconds
from rollbeam.episodes.columns import arrow_type, encode
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import DictOf, Tensor, Text, TupleOf, named_members
from rollbeam.io.formats.tables.numbers import EMPTY, from_arrow, from_text, is_absent, mask_of, try_cast
from rollbeam.io.formats.tables.objects import as_json, split_objects
from rollbeam.io.formats.tables.times import as_times

_YES = pa.array(["true", "t", "yes", "y", "wahr", "vrai", "verdadero"])
_NO = pa.array(["false", "f", "no", "n", "falsch", "faux", "falso"])


def type_of(kind: Kind) -> pa.DataType:
    return kind if isinstance(kind, pa.DataType) else arrow_type(kind)


def is_empty(column: pa.Array) -> Array:
    return is_absent(column) if column.type == pa.string() else mask_of(column.is_null())


def read_cells(column: pa.Array, kind: Kind, decimal: str | None) -> tuple[pa.Array, Array]:
    """Read `column` as type `kind`. Returns the values, and a mask of the cells that do not fit.

    Those are null in the values, as empty cells are.
    """
    none = np.zeros(len(column), bool)
    if column.null_count == len(column):
        return pa.nulls(len(column), type_of(kind)), none
    if isinstance(kind, Text):
        return as_text(column), none
    if isinstance(kind, Tensor):
        values, known, misfits = read_numbers(column, kind, decimal)
        return spread_out(encode(values, kind, len(values), ""), known), misfits
    if isinstance(kind, DictOf | TupleOf):
        return _read_members(column, kind)
    if kind == TIMESTAMP:
        return _read_times(column, decimal)
    read = try_cast(column, kind)
    read = pa.nulls(len(column), kind) if read is None else read
    return read, mask_of(read.is_null()) & ~is_empty(column) if read.null_count else none


def _read_times(column: pa.Array, decimal: str | None) -> tuple[pa.Array, Array]:
    times = as_times(column)
    if times.null_count == column.null_count:
        return times, np.zeros(len(column), bool)
    seconds, is_number, misfits = read_scalars(column, "float64", decimal)
    known = is_number & np.isfinite(seconds)
    numbers = pa.array(unix_microseconds(np.where(known, seconds, 0)), TIMESTAMP, mask=~known)
    return pc.coalesce(times, numbers), misfits & mask_of(times.is_null())


def spread_out(values: pa.Array, known: Array) -> pa.Array:
    """`values` in the rows where `known` is true, and null in the others."""
    return values if known.all() else values.take(pa.array(np.cumsum(known) - 1, mask=~known))


def as_lists(values: Array) -> pa.Array:
    """One cell for each row of `values`, with a level of lists for each further axis."""
    column = pa.array(values.reshape(-1))
    for axis in reversed(range(1, values.ndim)):
        offsets = np.arange(math.prod(values.shape[:axis]) + 1) * values.shape[axis]
        column = pa.LargeListArray.from_arrays(offsets, column)
    return column


def as_text(column: pa.Array) -> pa.Array:
    text = None if pa.types.is_nested(column.type) else try_cast(column, pa.string())
    return as_json(column) if text is None else text


def read_numbers(column: pa.Array, kind: Tensor, decimal: str | None) -> tuple[Array, Array, Array]:
    """The values of the cells that fit, a mask of those, and a mask of the misfits."""
    is_text = column.type == pa.string()
    tensors = from_text(column, decimal) if is_text else from_arrow(column)
    fits = [
        shape == kind.shape or (math.prod(shape) == kind.size and min(len(shape), len(kind.shape)) < 2)
        for shape in tensors.shapes
    ]
    known = np.array([*fits, False, False])[tensors.codes]
    found = tensors.select(known, kind.size).reshape(int(known.sum()), kind.size)
    values, lost = cast(found, kind.dtype, rounding=is_text)  # Decimal text has no exact float of any width.
    if lost.any():
        kept = ~lost.any(axis=1)
        known[known.copy()], values = kept, values[kept]
    return values.reshape(len(values), *kind.shape), known, ~known & (tensors.codes != EMPTY)


def read_scalars(column: pa.Array, dtype: str, decimal: str | None) -> tuple[Array, Array, Array]:
    """As `read_numbers`, with one value for every row: 0 where there is none."""
    values, known, misfits = read_numbers(column, Tensor(dtype, ()), decimal)
    filled = np.zeros(len(column), dtype)
    filled[known] = values
    return filled, known, misfits


def read_flags(column: pa.Array, decimal: str | None) -> tuple[Array, Array, Array]:
    if column.type == pa.string():
        words = pc.utf8_lower(pc.utf8_trim_whitespace(column))
        column = pc.if_else(pc.is_in(words, _YES), "1", pc.if_else(pc.is_in(words, _NO), "0", words))
    values, known, misfits = read_scalars(column, "float64", decimal)
    known &= ~np.isnan(values)
    return values == 1, known, misfits | (known & (values != 0) & (values != 1))


def _read_members(column: pa.Array, kind: DictOf | TupleOf) -> tuple[pa.Array, Array]:
    members, empty = dict(named_members(kind)), is_empty(column)
    found: dict[str, pa.Array] = {}
    known = np.zeros(len(column), bool)
    if column.type == pa.string():
        text = pc.utf8_trim_whitespace(column)
        is_listed = isinstance(kind, TupleOf) and pc.starts_with(text, "[").true_count
        objects, known = split_objects(text, "[" if is_listed else "{")
        found = dict(zip(objects.type.names, objects.flatten(), strict=True))
    elif pa.types.is_struct(column.type):
        found, known = dict(zip(column.type.names, column.flatten(), strict=True)), ~empty
    if isinstance(kind, TupleOf) and not known.any():  # A vector that is not JSON.
        values, known, _ = read_numbers(column, Tensor("float64", (len(members),)), None)
        found = {name: spread_out(pa.array(values[:, int(name)]), known) for name in members}
    if not members:
        return pa.array(known, mask=~known), ~known & ~empty
    children = []
    for name in found.keys() - members.keys():
        known = known & is_empty(found[name])
    for name, member in members.items():
        child, misfits = read_cells(found.get(name, pa.nulls(len(column))), member, None)
        children.append(child)
        known = known & ~misfits
    read = pa.StructArray.from_arrays(children, fields=list(arrow_type(kind)), mask=pa.array(~known))
    return read, ~known & ~empty
