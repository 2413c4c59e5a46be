"""Reading a table's file in blocks of rows: the base class, JSON Lines and Parquet."""

import abc
import codecs
import json
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.errors import DataError, UsageError, option
from rollbeam.io import limits
from rollbeam.io.formats import text as streams
from rollbeam.io.formats.parquet_files import open_parquet
from rollbeam.io.formats.text import last_line_end, name_the_encoding, open_text, whole_records
from rollbeam.io.sources.contract import CutShort, check_choice
from rollbeam.io.steps.cells import split_objects
from rollbeam.io.steps.numbers import mask_of, try_cast
from rollbeam.io.steps.packed_cells import unpacked
from rollbeam.io.steps.rows import Origin, RawRows
from rollbeam.io.storage.location import Location

_FIRST_OBJECT = re.compile(rb'\A\s*\{[ \t]*"|^\{[ \t]*".*\}[ \t\r]*$', re.MULTILINE)
_BREAK = re.compile(rb"\r(?!\n)")
_MOST_ROWS, _PROBED_ROWS = 1 << 16, 16


class NotATable(DataError):
    """A file of something else. The message does not name it."""


@dataclass(frozen=True)
class TextOptions:
    """How a text table is written, where the file does not show it."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        check_choice(option("decimal"), self.decimal, (".", ","), optional=True)
        if self.delimiter in ("tab", r"\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and not (len(self.delimiter) == 1 and self.delimiter.isascii()):
            raise UsageError(
                f"{option('delimiter')} is {self.delimiter!r}", "Give one ASCII character, or the word tab."
            )
        try:
            codecs.getincrementaldecoder(self.encoding or "utf-8")
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(
                f"{option('encoding')} {self.encoding!r} is unknown", "Try utf-8, utf-16 or cp1252."
            ) from None


class Position(NamedTuple):
    """Where a block starts: its byte or row group, its first line, and the rows before it."""

    offset: int
    line: int
    row: int


class TableBlock(NamedTuple):
    """Some rows and their size in bytes. `position` is None where reading cannot start."""

    rows: RawRows
    size: int
    position: Position | None


@dataclass
class TableFile(abc.ABC):
    """A table's file, and how it is written. It can be pickled. Reading adds `remarks` for the user.

    Of a text file, only the bytes up to `stop` are read, from `start` on, and the rows from `first_row`.
    Reading leaves in `last` where its last row begins.
    """

    location: Location
    _: KW_ONLY
    remarks: set[str] = field(default_factory=set)
    drops_last_record: bool = False  # If it is text, and has no line break yet.
    start: Position | None = None
    first_row: int = 0
    stop: int = sys.maxsize
    last: Position | None = None

    def blocks(self, start: Position | None = None) -> Iterator[TableBlock]:
        """The rows from `start` on. A block is the same wherever the reading began, and is never empty."""
        for block in self._blocks(start or self.start):
            if len(rows := block.rows.after(self.first_row)):
                yield block._replace(rows=rows)

    @abc.abstractmethod
    def _blocks(self, start: Position | None) -> Iterator[TableBlock]: ...

    def _text_blocks(
        self,
        start: Position,
        encoding: str | None,
        last_end: Callable[[bytes], int],
        parse: Callable[[bytes, int, int], RawRows],
    ) -> Iterator[TableBlock]:
        """`parse` takes some whole records, their first line's number and the count of rows before them."""
        row, filled = start.row, None
        with open_text(self.location, encoding) as stream:
            stream.stop = self.stop
            stream.skip(start.offset)
            for offset, line, data in whole_records(stream, last_end, start.line, self.drops_last_record):
                if len(rows := parse(data, line, row)):
                    yield TableBlock(
                        rows, len(data), Position(offset, line, row) if stream.can_seek else None
                    )
                    row, filled = row + len(rows), (offset, line, data, int(rows.lines[-1]))
        if filled is not None:
            offset, line, data, last = filled
            self.last = Position(
                offset + sum(map(len, data.splitlines(keepends=True)[: last - line])), last, row - 1
            )


def has_object_lines(head: bytes) -> bool:
    return _FIRST_OBJECT.search(head[: 1 << 16]) is not None


@dataclass
class JsonLines(TableFile):
    encoding: str | None

    def _blocks(self, start: Position | None) -> Iterator[TableBlock]:
        blocks = self._text_blocks(start or Position(0, 1, 0), self.encoding, last_line_end, self._parse)
        for rows, size, position in blocks:
            for number, part in enumerate(unpacked(rows)):
                yield TableBlock(part, size * len(part) // len(rows), None if number else position)

    def _parse(self, data: bytes, line: int, row: int) -> RawRows:
        data = _BREAK.sub(b"\n", data) if b"\r" in data else data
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


@dataclass
class ParquetTable(TableFile):
    def _blocks(self, start: Position | None) -> Iterator[TableBlock]:
        first, _, row = start or Position(0, 0, 0)
        origin = Origin(str(self.location))
        with open_parquet(self.location) as file:
            if len(set(names := file.schema_arrow.names)) < len(names):
                raise DataError("two columns have the same name", "Rename one.", place=self.location)
            for group in range(first, file.num_row_groups):
                stored = file.metadata.row_group(group)
                if not stored.num_rows:
                    continue
                # The stored size is after dictionary encoding, so the first rows are measured too.
                row_bytes = stored.total_byte_size // stored.num_rows
                limits.check_size(row_bytes, limits.MAX_CELL_BYTES, f"{origin.place(row)}: the average row")
                probed = min(_PROBED_ROWS, max(1, streams.BLOCK_BYTES // max(1, row_bytes)))
                for probe in file.iter_batches(probed, [group], use_threads=False):
                    row_bytes = max(row_bytes, probe.nbytes // len(probe))
                    break
                size = min(_MOST_ROWS, max(1, streams.BLOCK_BYTES // max(1, row_bytes)))
                position: Position | None = Position(group, row, row)
                for batch in file.iter_batches(size, [group], use_threads=False):
                    batch.validate(full=True)
                    for rows in unpacked(RawRows(batch, origin, np.arange(row, row + len(batch)), row)):
                        yield TableBlock(rows, rows.batch.nbytes, position)
                        position = None
                    row += len(batch)
