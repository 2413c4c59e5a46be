"""The values in RLlib's JSON files, a block of lines at a time: plain, zipped, or as rows of Parquet."""

import contextlib
import json
import re
import zipfile
import zlib
from collections.abc import Generator, Iterator
from typing import IO, Any, NamedTuple

from rollbeam.episodes.nests import natural_key
from rollbeam.errors import DataError, describe
from rollbeam.io import limits
from rollbeam.io.formats.contract import CutShort, located, open_source
from rollbeam.io.formats.parquet_files import open_parquet
from rollbeam.io.formats.rllib.columns import python_values, without_nulls
from rollbeam.io.formats.rllib.stretches import Extent, FileRange, row_batches
from rollbeam.io.formats.text import MAX_RATIO, TextStream, open_text, whole_records
from rollbeam.io.storage import Location

_TEXT = (".json", ".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")
SUFFIXES = (*_TEXT, *(f"{suffix}.gz" for suffix in _TEXT), ".zip", *_PARQUET)

_BLOCK_BYTES = 1 << 20
# Each value of a line becomes a Python object. Real batches of images are packed into one.
MAX_LINE_VALUES = 20 * limits.MAX_CELL_ITEMS
_FILLED_LINE = re.compile(rb"\S[^\n]*")


class Spot(NamedTuple):
    """Where a block starts: a byte offset and line number, or a row twice. `member` counts in an archive."""

    location: Location
    member: int = 0
    member_name: str = ""
    offset: int = 0
    line: int = 1

    def place(self, line: int) -> str:
        inside = f", member {self.member_name!r}" if self.member_name else ""
        return f"{self.location}{inside}, {'row' if is_parquet(self.location) else 'line'} {line}"


class Unparsed(NamedTuple):
    """A line that is not JSON. `is_cut` says that the file ends in it."""

    problem: DataError
    is_cut: bool = False


class DocumentBlock(NamedTuple):
    """Some parsed lines of a JSON file.

    `documents` are the lines' numbers and values; `text` is what they were parsed from, if anything.
    """

    spot: Spot
    size: int
    documents: list[tuple[int, Any]]
    text: bytes = b""


def is_parquet(location: Location) -> bool:
    return location.name.lower().endswith(_PARQUET)


def is_compressed(location: Location) -> bool:
    return location.name.lower().endswith((".gz", ".zip"))


def starts(location: Location) -> list[Spot]:
    """The beginning of the file, or of each JSON file in an archive. Their names are never used as paths."""
    if not location.name.lower().endswith(".zip"):
        return [Spot(location, line=0 if is_parquet(location) else 1)]
    with open_source(location) as opened, _archive(opened, location) as archive:
        names = [member.filename for member in archive.infolist()]
    spots = [
        Spot(location, index, name)
        for index, name in enumerate(names)
        if name.lower().endswith(_TEXT) and not re.search(r"(^|/)(_|\.[^./])", name)
    ]
    return sorted(spots, key=lambda spot: natural_key(spot.member_name))


def blocks(spot: Spot) -> Generator[DocumentBlock, None, None]:
    """Yield the blocks from `spot` to the end of its file or member.

    The same spot always gives the same ones.
    """
    return _parquet_blocks(spot) if is_parquet(spot.location) else _text_blocks(spot)


def _parquet_blocks(spot: Spot) -> Generator[DocumentBlock, None, None]:
    with open_parquet(spot.location) as file:
        extent = Extent.of(file)
        most = extent.large_cells_per_batch
        for row, batch in row_batches(file, FileRange(spot.location, spot.offset, extent.rows), most):
            # Arrow's batches depend on where it began, so each row is a block.
            for index in range(len(batch)):
                try:
                    document: Any = {
                        field.name: _without_null_keys(python_values(field, column[index : index + 1])[0])
                        for field, column in zip(batch.schema, batch.columns, strict=True)
                    }
                except DataError as error:
                    document = Unparsed(error)
                here = spot._replace(offset=row + index, line=row + index)
                yield DocumentBlock(here, extent.size // extent.rows, [(row + index, document)])


def _without_null_keys(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {key: _without_null_keys(member) for key, member in cell.items() if member is not None}
    is_structs = isinstance(cell, list) and cell and isinstance(cell[0], dict)
    return list(map(without_nulls, cell)) if is_structs else cell


def _text_blocks(spot: Spot) -> Generator[DocumentBlock, None, None]:
    with _open_text(spot) as stream:
        stream.skip(spot.offset)
        sizes = _BLOCK_BYTES, limits.MAX_CELL_BYTES
        for offset, line, text in whole_records(stream, _last_end, spot.line, sizes=sizes):
            yield DocumentBlock(
                spot._replace(offset=offset, line=line), len(text), list(_lines(text, line)), text
            )


def _last_end(text: bytes) -> int:
    return text.rfind(b"\n") + 1


def _lines(text: bytes, line: int) -> Iterator[tuple[int, Any]]:
    previous = 0
    for match in _FILLED_LINE.finditer(text):
        line += text.count(b"\n", previous, match.start())
        previous = match.end()
        yield line, parsed(match[0], is_last=match.end() == len(text))


def parsed(text: bytes, is_last: bool = False) -> Any:
    if len(text) > MAX_LINE_VALUES and text.count(b",") + text.count(b"[") > MAX_LINE_VALUES:
        return Unparsed(
            DataError(
                f"the line has more values than the limit of {MAX_LINE_VALUES:,}",
                "Record smaller batches, or list large columns in output_compress_columns.",
            )
        )
    try:
        return json.loads(text.decode())
    except RecursionError:
        return Unparsed(
            DataError(f"the line is nested deeper than the limit of {limits.MAX_NESTING}", "Remove it.")
        )
    except ValueError as error:
        cause = f"{error.msg} at character {error.pos}" if isinstance(error, json.JSONDecodeError) else error
        if is_last:
            return Unparsed(
                DataError("the file is cut short in this line", "Restore it, or remove the line."), True
            )
        return Unparsed(
            DataError(f"the line is not JSON ({str(cause)[:200]})", "RLlib writes a batch a line: repair it.")
        )


@contextlib.contextmanager
def _open_text(spot: Spot) -> Iterator[TextStream]:
    location = spot.location
    if not spot.member_name:
        with open_text(location, free_bytes=limits.MAX_DECOMPRESSED_BYTES) as stream:
            yield stream
        return
    with open_source(location) as opened, _archive(opened, location) as archive:
        most = max(limits.MAX_DECOMPRESSED_BYTES, MAX_RATIO * opened.seek(0, 2))
        size = sum(member.file_size for member in archive.infolist())
        with located(location):
            limits.check_size(size, most, "the unpacked content", "If it is sound, unpack it first.")
        member = archive.infolist()[spot.member]
        # Python unpacks the other methods without a bound.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DataError(f"{spot.member_name!r} is not deflated", "Unpack it first.", place=location)
        with archive.open(member) as inner:
            yield TextStream(inner, location)


@contextlib.contextmanager
def _archive(opened: IO[bytes], location: Location) -> Iterator[zipfile.ZipFile]:
    with _unpacking(location):
        opened.seek(0)
        if b"PK\x03\x04".startswith(opened.read(4)) and not zipfile.is_zipfile(opened):
            raise EOFError
        with zipfile.ZipFile(opened) as archive:
            yield archive


@contextlib.contextmanager
def _unpacking(location: Location) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except EOFError as error:
        raise CutShort("the archive is cut short", "Restore it or remove it.", place=location) from error
    except (zipfile.BadZipFile, zlib.error, OSError, ValueError, RuntimeError, IndexError) as error:
        raise DataError(
            f"the archive is damaged or encrypted ({describe(error)[:200]})",
            "Restore it, or unpack it first.",
            place=location,
        ) from error
