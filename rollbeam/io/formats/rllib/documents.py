"""The values in RLlib's JSON files, a block of lines at a time: plain, zipped, or as rows of Parquet."""

import codecs
import contextlib
import gzip
import json
import re
import zipfile
import zlib
from collections.abc import Generator, Iterator
from typing import IO, Any, NamedTuple

from rollbeam.errors import DataError, describe
from rollbeam.io import limits
from rollbeam.io.formats.contract import CutShort, open_source
from rollbeam.io.formats.parquet_files import open_parquet
from rollbeam.io.formats.rllib.columns import python_values, without_nulls
from rollbeam.io.formats.rllib.stretches import Extent, Stretch, row_batches
from rollbeam.io.listing import natural_key
from rollbeam.io.storage import Location

_TEXT = (".json", ".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")
SUFFIXES = (*_TEXT, *(f"{suffix}.gz" for suffix in _TEXT), ".zip", *_PARQUET)

_BLOCK_BYTES = 1 << 20
# Each value of a line becomes a Python object. Real batches of images are packed into one.
MAX_LINE_VALUES = 20 * limits.MAX_CELL_ITEMS
# Applies past `limits.MAX_DECOMPRESSED_BYTES`. Real logs shrink 3 to 50 times.
MAX_COMPRESSION_RATIO = 200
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


class Block(NamedTuple):
    """`documents` are the lines' numbers and values; `text` is what they were parsed from, if anything."""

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


def blocks(spot: Spot) -> Generator[Block, None, None]:
    """From `spot` to the end of its file or member. The same spot always gives the same blocks."""
    return _parquet_blocks(spot) if is_parquet(spot.location) else _text_blocks(spot)


def _parquet_blocks(spot: Spot) -> Generator[Block, None, None]:
    with open_parquet(spot.location) as file:
        extent = Extent.of(file)
        most = extent.large_cells_per_batch
        for row, batch in row_batches(file, Stretch(spot.location, spot.offset, extent.rows), most):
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
                yield Block(here, extent.size // extent.rows, [(row + index, document)])


def _without_null_keys(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {key: _without_null_keys(member) for key, member in cell.items() if member is not None}
    is_structs = isinstance(cell, list) and cell and isinstance(cell[0], dict)
    return list(map(without_nulls, cell)) if is_structs else cell


def _text_blocks(spot: Spot) -> Generator[Block, None, None]:
    with _stream(spot) as (stream, most):
        stream.seek(spot.offset)
        while text := stream.read(_BLOCK_BYTES):
            rest = stream.readline(limits.MAX_CELL_BYTES + 1)
            if len(rest) > limits.MAX_CELL_BYTES:
                line = spot.line + text.count(b"\n")
                raise DataError(
                    f"the line is longer than the limit of {limits.MAX_CELL_BYTES:,} bytes",
                    "Record smaller batches.",
                    place=spot.place(line),
                )
            text += rest
            _check_expansion(spot.location, spot.offset + len(text), most)
            yield Block(spot, len(text), list(_lines(text, spot.line)), text)
            spot = spot._replace(offset=spot.offset + len(text), line=spot.line + text.count(b"\n"))


def _lines(text: bytes, line: int) -> Iterator[tuple[int, Any]]:
    previous = 0
    for match in _FILLED_LINE.finditer(text, len(codecs.BOM_UTF8) * text.startswith(codecs.BOM_UTF8)):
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


def _check_expansion(location: Location, size: int, most: int) -> None:
    limits.check_size(size, most, f"{location}: the unpacked content", "If it is sound, unpack it first.")


@contextlib.contextmanager
def _stream(spot: Spot) -> Iterator[tuple[IO[bytes] | gzip.GzipFile, int]]:
    """The text, and the most bytes that it may have."""
    location = spot.location
    with open_source(location) as opened:
        most = max(limits.MAX_DECOMPRESSED_BYTES, MAX_COMPRESSION_RATIO * opened.seek(0, 2))
        opened.seek(0)
        if not is_compressed(location):
            yield opened, most
        elif not spot.member_name:
            with _unpacking(location), gzip.GzipFile(fileobj=opened) as stream:
                yield stream, most
        else:
            with _archive(opened, location) as archive:
                _check_expansion(location, sum(member.file_size for member in archive.infolist()), most)
                member = archive.infolist()[spot.member]
                # Python unpacks the other methods without a bound.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise DataError(
                        f"{spot.member_name!r} is not deflated", "Unpack it first.", place=location
                    )
                with archive.open(member) as inner:
                    yield inner, most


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
