"""Reading a table's file in blocks of rows: the base class, JSON Lines, Parquet and Arrow."""

import abc
import codecs
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.coerce import TypeCounts
from rollbeam.episodes.media import NO_MEDIA, Media
from rollbeam.errors import DataError, RollbeamError, UsageError, describe, option
from rollbeam.io import limits
from rollbeam.io.concurrency import read_ahead
from rollbeam.io.formats import text as streams
from rollbeam.io.formats.parquet_files import open_parquet
from rollbeam.io.formats.tables import vowpal_wabbit
from rollbeam.io.formats.text import TextStream, last_line_end, name_the_encoding, open_text, whole_records
from rollbeam.io.sources.contract import CutShort, Part, check_choice, content_hash, located, open_source
from rollbeam.io.steps.cells import split_objects
from rollbeam.io.steps.names import UserMapping
from rollbeam.io.steps.nested import Unnester
from rollbeam.io.steps.numbers import mask_of, try_cast
from rollbeam.io.steps.packed_cells import unpacked
from rollbeam.io.steps.rows import Origin, RawRows
from rollbeam.io.steps.structure import StructureOptions
from rollbeam.io.storage.location import Location

_BREAK = re.compile(rb"\r(?!\n)")
_END_OF_STREAM = b"\xff" * 4 + b"\0" * 4
_MOST_ROWS, _PROBED_ROWS = 1 << 16, 16


class NotATable(DataError):
    """A file of something else. The message does not name it."""


@dataclass(frozen=True)
class TextOptions(StructureOptions):
    """How a table is written, where the file does not show it."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None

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
    media: Media = NO_MEDIA


@dataclass
class TableFile(abc.ABC):
    """A table's file, and how it is written. It can be pickled. Reading adds `remarks` for the user.

    Of a text file, only the bytes up to `stop` are read, from `start` on, and the rows from `first_row`.
    Reading leaves in `last` where its last record begins. `mapping` and `rows_are` are the user's.

    Attributes:
        unit: What a row's `lines` count.
        is_log: Whether it is text that may grow, and so is known by what it begins with.
    """

    unit: ClassVar[str] = "row"
    is_log: ClassVar[bool] = False

    location: Location
    _: KW_ONLY
    mapping: UserMapping = field(default_factory=dict)
    rows_are: str | None = None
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

    def survey_blocks(self) -> Iterator[TableBlock]:
        """As `blocks`, but they may lack the columns whose types are in `known_types`."""
        return self.blocks()

    @property
    def known_types(self) -> dict[str, TypeCounts]:
        """The types of the columns for which the file declares one."""
        return {}

    def fingerprint(self, part: Part) -> str:
        return content_hash(part.files)

    def narrowed(self, start: int, stop: int) -> "TableFile":
        """The file for a task that reads these rows only."""
        return self

    def _steps_in(self, rows: RawRows) -> RawRows:
        with located(rows.origin.name):
            return Unnester(self.mapping, self.rows_are, self.remarks)(rows)

    def _open_text(self, encoding: str | None) -> AbstractContextManager[TextStream]:
        return open_text(self.location, encoding)

    def _arrow_blocks(self, batches: Iterable[pa.RecordBatch], start: Position) -> Iterator[TableBlock]:
        """These consecutive batches' steps. Reading can start only at the first."""
        position: Position | None = start
        (_, line, row), origin = start, Origin(str(self.location))
        for batch in batches:
            batch.validate(full=True)
            if len(set(batch.schema.names)) < batch.num_columns:
                raise DataError("two columns have the same name", "Rename one.", place=self.location)
            for records in unpacked(RawRows(batch, origin, np.arange(line, line + len(batch)))):
                if len(rows := self._steps_in(replace(records, first=row))):
                    yield TableBlock(rows, rows.batch.nbytes, position)
                    position, row = None, row + len(rows)
            line += len(batch)

    def _text_blocks(
        self,
        start: Position,
        encoding: str | None,
        last_end: Callable[[bytes], int],
        parse: Callable[[bytes, int, int], RawRows],
    ) -> Iterator[TableBlock]:
        """`parse` takes some whole records, their first line's number and the count of rows before them."""
        row, filled = start.row, None
        with self._open_text(encoding) as stream:
            stream.stop = self.stop
            stream.skip(start.offset)
            for offset, line, data in whole_records(stream, last_end, start.line, self.drops_last_record):
                if len(rows := parse(data, line, row)) and len(rows := self._steps_in(rows)):
                    yield TableBlock(
                        rows, len(data), Position(offset, line, row) if stream.can_seek else None
                    )
                    row, filled = row + len(rows), (offset, line, data, rows.lines)
        if filled is not None:
            offset, line, data, lines = filled
            last, steps = int(lines[-1]), int((lines == lines[-1]).sum())
            self.last = Position(
                offset + sum(map(len, data.splitlines(keepends=True)[: last - line])), last, row - steps
            )


@dataclass
class JsonLines(TableFile):
    unit, is_log = "line", True

    encoding: str | None

    def _blocks(self, start: Position | None) -> Iterator[TableBlock]:
        blocks = self._text_blocks(start or Position(0, 1, 0), self.encoding, last_line_end, self._parse)
        for rows, size, position, _ in read_ahead(blocks):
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
        text, origin = text.take(kept), Origin(str(self.location), self.unit)
        if (listed := pc.starts_with(text, "[{")).true_count:  # An episode, as a list of steps.
            text = pc.if_else(listed, pc.binary_join_element_wise('{"steps":', text, "}", ""), text)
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
        batch = batch if batch.num_columns else pa.record_batch({"": pa.nulls(len(kept))})
        return vowpal_wabbit.as_steps(RawRows(batch, origin, line + kept, row, faults), self.remarks)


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
        first, line, row = start or Position(0, 0, 0)
        with open_parquet(self.location) as file:
            for group in range(first, file.num_row_groups):
                stored = file.metadata.row_group(group)
                if not stored.num_rows:
                    continue
                # The stored size is after dictionary encoding, so the first rows are measured too.
                row_bytes = stored.total_byte_size // stored.num_rows
                limits.check_size(
                    row_bytes, limits.MAX_CELL_BYTES, f"{self.location}, row {line}: the average row"
                )
                for probe in file.iter_batches(
                    min(_PROBED_ROWS, _rows_in(row_bytes)), [group], use_threads=False
                ):
                    row_bytes = max(row_bytes, probe.nbytes // len(probe))
                    break
                batches = file.iter_batches(_rows_in(row_bytes), [group], use_threads=False)
                for block in self._arrow_blocks(batches, Position(group, line, row)):
                    yield block
                    row += len(block.rows)
                line += stored.num_rows


@dataclass
class ArrowTable(TableFile):
    """An Arrow stream, as Hugging Face's `save_to_disk` writes, or a Feather file."""

    def _blocks(self, start: Position | None) -> Iterator[TableBlock]:
        with open_source(self.location) as opened:
            try:
                is_stream = opened.read(6) != b"ARROW1"
                opened.seek(0)
                file = pa.ipc.open_stream(opened) if is_stream else pa.ipc.open_file(opened)
                batches = file if is_stream else map(file.get_batch, range(file.num_record_batches))
                for block in self._arrow_blocks(_in_blocks(batches), Position(0, 0, 0)):
                    yield block._replace(position=None)
                if is_stream and not (
                    opened.seek(-len(_END_OF_STREAM), 2) and opened.read() == _END_OF_STREAM
                ):
                    raise CutShort("the Arrow stream is cut short", "Restore it.", place=self.location)
            except RollbeamError:
                raise
            except (pa.ArrowException, OSError, ValueError) as error:
                raise DataError(
                    f"not a readable Arrow file ({describe(error)})",
                    "Restore it from a copy.",
                    place=self.location,
                ) from error


def _rows_in(row_bytes: int) -> int:
    return min(_MOST_ROWS, max(1, streams.BLOCK_BYTES // max(1, row_bytes)))


def _in_blocks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The same rows in batches of a few MB, however small or large these are."""
    held, size = [], 0
    for batch in batches:
        batch.validate(full=True)
        rows = _rows_in(batch.nbytes // max(1, len(batch)))
        for start in range(0, len(batch), rows):
            held.append(batch.slice(start, rows))
            size += held[-1].nbytes
            if size >= streams.BLOCK_BYTES // 2:
                yield pa.concat_batches(held)
                held, size = [], 0
    if held:
        yield pa.concat_batches(held)
