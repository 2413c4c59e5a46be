"""Reading a column's cells as a given type, and splitting JSON objects into their members."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import offsets_of, spans
from rollbeam.episodes.coerce import MAX_COLUMNS, TIMESTAMP, Kind, cast, plain_kind, unix_microseconds
from rollbeam.episodes.columns import arrow_type, encode, is_known
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import DictOf, Tensor, Text, TupleOf, named_members
from rollbeam.errors import DataError, describe
from rollbeam.io.steps.numbers import (
    EMPTY,
    LISTS,
    NO_TEXT,
    as_times,
    from_arrow,
    from_text,
    is_absent,
    mask_of,
    try_cast,
)

# Keys that differ from row to row would otherwise cost rows x keys.
_MOST_CELLS = 8_000_000
# Marks a field whose text may be anything, as in CSV. Without it, the source itself calls the values strings.
UNTYPED = {b"rollbeam.untyped": b""}
# Marks a field of Python's own numbers, which like those in text have no dtype.
PLAIN = {b"rollbeam.plain": b""}
_KEYS = {
    "{": "json_keys(cell)",
    "[": "CASE WHEN json_array_length(cell) <= 64 THEN range(json_array_length(cell)::INT)::VARCHAR[] END",
}
_NOT_FINITE = ['"NaN"', '"Infinity"', '"-Infinity"', '"nan"', '"inf"', '"-inf"']
_YES = ["true", "t", "yes", "y", "wahr", "vrai", "verdadero"]
_NO = ["false", "f", "no", "n", "falsch", "faux", "falso"]


def connect(**settings: str) -> Any:
    import duckdb

    config = {"autoinstall_known_extensions": "false", "autoload_known_extensions": "false", "threads": "1"}
    connection = duckdb.connect(":memory:", config={**config, **settings})
    connection.execute("SET python_enable_replacements = false; SET enable_progress_bar = false")
    connection.execute("SET enable_external_access = false")
    return connection


@functools.cache
def _shared(process: int) -> Any:
    return connect(temp_directory="")


def query(sql: str, column: pa.Array, parameters: Sequence[object] = ()) -> pa.Array:
    """The one column that `sql` selects from the table `cells`, in which `cell` is `column`."""
    with _shared(os.getpid()).cursor() as cursor:
        cursor.register("cells", pa.table({"cell": column}))
        return cursor.sql(sql, params=parameters or None).to_arrow_table().column(0).combine_chunks()


class TooManyKeys(DataError):
    pass


def is_marked(field: pa.Field, mark: dict[bytes, bytes]) -> bool:
    return bool(mark.keys() & (field.metadata or {}).keys())


def split_objects(text: pa.Array, opening: str = "{") -> tuple[pa.StructArray, Array]:
    """The members of each cell, and which cells are JSON objects. The others give nulls.

    With the `opening` of a list, it splits short lists instead, and names their members by position.
    """
    import duckdb

    try:
        return _split(text, opening)
    except duckdb.Error as error:
        raise DataError(f"the JSON cannot be read ({describe(error)})", "Check it for damage.") from error


def _split(text: pa.Array, opening: str) -> tuple[pa.StructArray, Array]:
    text = pc.if_else(pc.starts_with(text, opening), text, NO_TEXT)
    keys = query(f"SELECT CASE WHEN json_valid(cell) THEN {_KEYS[opening]} END FROM cells", text)
    valid = mask_of(keys.is_valid())
    distinct = pc.unique(keys.flatten())
    if len(distinct) > MAX_COLUMNS or len(distinct) * len(text) > _MOST_CELLS:
        raise TooManyKeys(
            f"{len(text):,} objects have {len(distinct):,} different keys, too many for columns",
            "Give every row the same keys.",
        )
    names = [name for name in distinct.to_pylist() if name and "\0" not in name]
    if not names:
        return pa.nulls(len(text), pa.struct([])), valid
    pointers = ["/" + name.replace("~", "~0").replace("/", "~1") for name in names]
    sql = "SELECT json_extract(cell, ?::VARCHAR[])::VARCHAR[] FROM cells"
    values = query(sql, text.filter(keys.is_valid()), [pointers]).flatten()
    firsts = (np.cumsum(valid) - 1) * len(names)
    members = [_unquoted(values.take(pa.array(firsts + i, mask=~valid))) for i in range(len(names))]
    fields = [
        pa.field(name, pa.string(), metadata=None if quoted else UNTYPED)
        for name, (_, quoted) in zip(names, members, strict=True)
    ]
    columns = [column for column, _ in members]
    return pa.StructArray.from_arrays(columns, fields=fields, mask=pa.array(~valid)), valid


def split_lists(field: pa.Field, column: pa.Array) -> tuple[Array, pa.Field, pa.Array]:
    """Each cell's length, or -1 if it is no list, and the members of all. Text is read as JSON."""
    if is_text := column.type == pa.string():
        sql = "SELECT CASE WHEN json_valid(cell) THEN json_extract(cell, '$[*]')::VARCHAR[] END FROM cells"
        column = query(sql, pc.if_else(pc.starts_with(column, "["), column, NO_TEXT))
    if not isinstance(column.type, LISTS):
        return np.full(len(column), -1), field, column[:0]
    lengths, members = np.asarray(pc.list_value_length(column).fill_null(-1), np.int64), column.flatten()
    if not is_text:
        return lengths, field.with_type(members.type), members
    members, quoted = _unquoted(members)
    return lengths, pa.field(field.name, pa.string(), metadata=None if quoted else UNTYPED), members


def members_of(column: pa.Array) -> list[tuple[pa.Field, pa.Array]]:
    """The members of a column of structs or JSON objects. Any other has none."""
    if column.type == pa.string():
        column = split_objects(column)[0]
    return list(zip(column.type, column.flatten(), strict=True)) if pa.types.is_struct(column.type) else []


def _unquoted(values: pa.Array) -> tuple[pa.Array, bool]:
    """JSON values with strings as their content, and whether there was a string."""
    values = pc.if_else(pc.equal(values, "null"), NO_TEXT, values)
    quoted = pc.starts_with(values, '"')
    if not quoted.true_count:
        return values, False
    if pc.match_substring(values, "\\").true_count:
        content = query("SELECT CASE WHEN cell LIKE '\"%' THEN cell ->> '$' END FROM cells", values)
    else:
        content = pc.ascii_trim(values, '"')
    not_finite = pc.is_in(values, pa.array(_NOT_FINITE))
    return pc.if_else(quoted, content, values), quoted.true_count > not_finite.true_count


def as_json(column: pa.Array) -> pa.Array:
    import duckdb

    try:
        return query("SELECT CASE WHEN cell IS NOT NULL THEN to_json(cell)::VARCHAR END FROM cells", column)
    except duckdb.Error as error:
        raise DataError(
            f"values of {column.type} cannot be kept ({describe(error)})", "Cast them."
        ) from error


def type_of(kind: Kind) -> pa.DataType:
    return kind if isinstance(kind, pa.DataType) else arrow_type(kind)


def struct_members(kind: Any) -> list[tuple[str, Kind]]:
    return [(member.name, plain_kind(member.type)) for member in kind]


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
    if pa.types.is_list(kind):
        return _read_uneven(column, kind)
    if pa.types.is_struct(kind):
        return _read_members(column, kind)
    read = try_cast(column, kind)
    read = pa.nulls(len(column), kind) if read is None else read
    return read, mask_of(read.is_null()) & ~is_empty(column) if read.null_count else none


def _read_uneven(column: pa.Array, kind: pa.ListType) -> tuple[pa.Array, Array]:
    """Lists of numbers, or of such lists, that may have any length."""
    empty = is_empty(column)
    if pa.types.is_list(kind.value_type):
        lengths, _, members = split_lists(pa.field("", column.type), column)
        values, wrong = _read_uneven(members, kind.value_type)
    else:
        tensors = from_text(column, None) if column.type == pa.string() else from_arrow(column)
        known = np.array([*(len(shape) == 1 for shape in tensors.shapes), False, False])[tensors.codes]
        lengths = np.where(known, np.diff(tensors.offsets), -1)
        found = tensors.values[spans(tensors.offsets[:-1][known], lengths[known])]
        numbers, wrong = cast(found, kind.value_type.to_pandas_dtype())
        values = pa.array(numbers)
    offsets, known = offsets_of(lengths.clip(0)), lengths >= 0
    lists = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, kind, mask=pa.array(~known))
    known[np.searchsorted(offsets, np.flatnonzero(wrong), "right") - 1] = False
    return lists, ~known & ~empty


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
        if values.size:
            column = pa.FixedSizeListArray.from_arrays(column, values.shape[axis])
        else:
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
    if len(values) == len(column):
        return values, known, misfits
    filled = np.zeros(len(column), dtype)
    filled[known] = values
    return filled, known, misfits


def read_flags(column: pa.Array, decimal: str | None) -> tuple[Array, Array, Array]:
    if column.type in (pa.string(), pa.bool_()) and (flags := try_cast(column, pa.bool_())):
        return mask_of(flags), is_known(flags), np.zeros(len(column), bool)
    if column.type == pa.string():
        words = pc.utf8_lower(pc.utf8_trim_whitespace(column))
        column = pc.if_else(
            pc.is_in(words, pa.array(_YES)), "1", pc.if_else(pc.is_in(words, pa.array(_NO)), "0", words)
        )
    values, known, misfits = read_scalars(column, "float64", decimal)
    known &= ~np.isnan(values)
    return values == 1, known, misfits | (known & (values != 0) & (values != 1))


def _read_members(column: pa.Array, kind: Kind) -> tuple[pa.Array, Array]:
    """`kind` is a dict or a tuple, or else a struct, for a dict with lists of uneven length."""
    members: dict[str, Kind] = dict(
        named_members(kind) if isinstance(kind, DictOf | TupleOf) else struct_members(kind)
    )
    empty = is_empty(column)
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
    read = pa.StructArray.from_arrays(children, fields=list(type_of(kind)), mask=pa.array(~known))
    return read, ~known & ~empty
