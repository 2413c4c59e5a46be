"""JSON objects as text columns, one for each key, so that they are typed as any other cell is."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.coerce import MAX_COLUMNS
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, describe
from rollbeam.io.formats.tables.engine import query
from rollbeam.io.formats.tables.numbers import NO_TEXT, mask_of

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
_NOT_FINITE = pa.array(['"NaN"', '"Infinity"', '"-Infinity"', '"nan"', '"inf"', '"-inf"'])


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
    return pc.if_else(quoted, content, values), quoted.true_count > pc.is_in(values, _NOT_FINITE).true_count


def as_json(column: pa.Array) -> pa.Array:
    import duckdb

    try:
        return query("SELECT CASE WHEN cell IS NOT NULL THEN to_json(cell)::VARCHAR END FROM cells", column)
    except duckdb.Error as error:
        raise DataError(
            f"values of {column.type} cannot be kept ({describe(error)})", "Cast them."
        ) from error
