"""Columns that Ray packed, tensor types and Hugging Face's images, as plain Arrow lists and structs."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import BATCH_BYTES
from rollbeam.episodes.nests import Nest
from rollbeam.errors import DataError
from rollbeam.io.formats.images import ImageError, decode_images, is_image
from rollbeam.io.formats.rllib.cells import PATTERN
from rollbeam.io.formats.rllib.columns import CellError, decode_column
from rollbeam.io.steps.cells import as_lists, spread_out
from rollbeam.io.steps.numbers import mask_of, matching
from rollbeam.io.steps.rows import RawRows

_FEW_ROWS = 8


def _is_images(column: pa.Array) -> bool:
    if not pa.types.is_struct(column.type) or sorted(column.type.names) != ["bytes", "path"]:
        return False
    return any(isinstance(cell, bytes) and is_image(cell) for cell in column.field("bytes")[:1].to_pylist())


def _is_packed(field: pa.Field, column: pa.Array) -> bool:
    if _is_images(column):
        return True
    extension = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
    extension = getattr(field.type, "extension_name", extension)
    if extension.startswith("ray.data.") or extension == "arrow.fixed_shape_tensor":
        return True
    if pa.types.is_dictionary(column.type):
        column = column.dictionary
    if column.type not in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return False
    return bool(matching((column.drop_null() if column.null_count else column)[:_FEW_ROWS], PATTERN).any())


def _as_arrow(values: Nest | pa.Array) -> pa.Array:
    if isinstance(values, dict | tuple):
        members = values if isinstance(values, dict) else dict(enumerate(values))
        return pa.StructArray.from_arrays(list(map(_as_arrow, members.values())), list(map(str, members)))
    return as_lists(values) if isinstance(values, np.ndarray) else values


def _decoded(field: pa.Field, column: pa.Array, faults: dict[int, DataError]) -> pa.Array:
    known = mask_of(column.is_valid())
    while known.any():
        try:
            cells = column.filter(known)
            if pa.types.is_struct(field.type) and "bytes" in field.type.names:
                return spread_out(
                    as_lists(decode_images(cells.field("bytes").fill_null(b"").to_pylist())), known
                )
            return spread_out(_as_arrow(decode_column(field, cells)), known)
        except (CellError, ImageError) as error:
            row = int(np.flatnonzero(known)[error.row if isinstance(error, CellError) else error.index])
            faults.setdefault(row, DataError(error, place=f"column {field.name!r}"))
            known[row] = False
    return pa.nulls(len(column))


def unpacked(rows: RawRows) -> Iterator[RawRows]:
    """`rows` in parts that are a few MB once decoded."""
    schema = rows.batch.schema
    packed = [index for index, field in enumerate(schema) if _is_packed(field, rows.batch.column(index))]
    start, size = 0, _FEW_ROWS if packed else len(rows)
    while start < len(rows):
        batch, stop = rows.batch.slice(start, size), start + size
        faults = {row - start: fault for row, fault in rows.faults.items() if start <= row < stop}
        for index in packed:
            column = _decoded(schema.field(index), batch.column(index), faults)
            batch = batch.set_column(index, schema.names[index], column)
        plain = RawRows.of(batch, rows.origin, rows.first + start)
        yield replace(plain, lines=rows.lines[start:stop], faults=faults)
        # A damaged cell has the part decoded again, so parts stay short.
        start, size = stop, min(2048, max(1, BATCH_BYTES * len(batch) // max(1, batch.nbytes)))
