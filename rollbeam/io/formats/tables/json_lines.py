"""Files with one JSON object a line."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.errors import DataError
from rollbeam.io.formats.contract import CutShort
from rollbeam.io.formats.tables.numbers import mask_of, try_cast
from rollbeam.io.formats.tables.objects import split_objects
from rollbeam.io.formats.tables.packed_cells import unpacked
from rollbeam.io.formats.tables.rows import Origin, RawRows
from rollbeam.io.formats.tables.table_file import Position, TableBlock, TableFile
from rollbeam.io.formats.text import name_the_encoding, open_text, whole_records

_FIRST_OBJECT = re.compile(rb'\A\s*\{[ \t]*"|^\{[ \t]*".*\}[ \t\r]*$', re.MULTILINE)
_BREAK = re.compile(rb"\r(?!\n)")


def has_object_lines(head: bytes) -> bool:
    return _FIRST_OBJECT.search(head[: 1 << 16]) is not None


@dataclass
class JsonLines(TableFile):
    encoding: str | None

    def blocks(self, start: Position | None = None) -> Iterator[TableBlock]:
        first_offset, first_line, row = start or Position(0, 1, 0)
        with open_text(self.location, self.encoding) as stream:
            stream.skip(first_offset)
            for offset, line, data in whole_records(stream, _last_end, first_line, self.drops_last_record):
                data = _BREAK.sub(b"\n", data) if b"\r" in data else data
                rows = self._parse(data, line, row)
                position = Position(offset, line, row) if stream.can_seek else None
                for part in unpacked(rows):
                    yield TableBlock(part, len(data) * len(part) // len(rows), position)
                    position = None
                row += len(rows)

    def _parse(self, data: bytes, line: int, row: int) -> RawRows:
        records = pc.split_pattern(pa.array([data], pa.binary()), "\n").flatten()
        text = try_cast(records, pa.string())
        if text is None:
            text = pa.array([_decoded(record) for record in records.to_pylist()], pa.string())
        text = pc.utf8_trim(text, " \t\r\ufeff\x1a\x1e")
        kept = np.flatnonzero(~mask_of(pc.equal(text, "")))
        text, origin = text.take(kept), Origin(str(self.location), "line")
        try:
            objects, valid = split_objects(text)
        except DataError as error:
            raise DataError(error, place=f"{origin.place(line)} onwards") from error
        if len(kept) and kept[-1] == len(records) - 1 and not valid[-1] and not data.endswith(b"}"):
            raise CutShort(
                "the file stops within this line", "Restore it.", place=origin.place(line + kept[-1])
            )
        faults = {index: _fault(text[index].as_py()) for index in np.flatnonzero(~valid).tolist()}
        batch = pa.RecordBatch.from_arrays(objects.flatten(), schema=pa.schema(list(objects.type)))
        return RawRows(
            batch if batch.num_columns else pa.record_batch({"": pa.nulls(len(kept))}),
            origin,
            line + kept,
            row,
            faults,
        )


def _last_end(data: bytes) -> int:
    return data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1


def _decoded(record: bytes) -> str | None:
    try:
        return record.decode()
    except UnicodeDecodeError:
        return None


def _fault(text: str | None) -> DataError:
    if text is None:
        return DataError("the text is not UTF-8", name_the_encoding())
    cause = ""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        cause = f" ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
    except (RecursionError, ValueError):
        pass
    return DataError(f"the line is not a JSON object{cause}", "Write one a line.")
