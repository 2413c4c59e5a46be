"""A text file as UTF-8 bytes, whatever its compression and encoding."""

import bz2
import codecs
import contextlib
import gzip
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa

from rollbeam.errors import DataError, RollbeamError, describe, option
from rollbeam.io.formats.contract import CutShort, open_source
from rollbeam.io.storage import Location

BLOCK_BYTES = 4 << 20
# A record is held several times over while it is parsed. An Atari frame stack as JSON is 0.1 MB.
MAX_RECORD_BYTES = 32 << 20
# Real tables shrink 3 to 50 times, and gzip at best 1,030 times.
MAX_RATIO, FREE_BYTES = 500, 64 << 20

_CODECS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": lambda raw: gzip.GzipFile(fileobj=raw),
    b"\x28\xb5\x2f\xfd": lambda raw: pa.CompressedInputStream(raw, "zstd"),
    **{b"BZh%d" % level: bz2.BZ2File for level in range(1, 10)},
}
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


class TextStream:
    """`offset` counts the bytes given so far. Only a stream that `can_seek` gets to an offset at no cost."""

    def __init__(self, raw: IO[bytes], location: Location, encoding: str | None) -> None:
        self.location, self._raw, self.offset, self._inflated = location, raw, 0, 0
        magic = raw.read(4)
        raw.seek(0)
        self._stream = next((codec(raw) for mark, codec in _CODECS.items() if magic.startswith(mark)), raw)
        start = self._inflate(4)
        mark = next((mark for mark in _MARKS if start.startswith(mark)), b"")
        self._skipped, self._encoding = len(mark), codecs.lookup(_MARKS.get(mark) or encoding or "utf-8").name
        is_utf8 = self._encoding in ("utf-8", "utf-8-sig")
        self._decoder = None if is_utf8 else codecs.getincrementaldecoder(self._encoding)()
        self.can_seek = is_utf8 and self._stream is raw
        self._waiting = self._as_utf8(start[len(mark) :], False)

    def peek(self, size: int) -> bytes:
        """The next `size` bytes, or fewer at the end."""
        parts, held = [self._waiting], len(self._waiting)
        while held < size:
            data = self._inflate(max(size - held, 1 << 16))
            parts.append(self._as_utf8(data, not data))
            held += len(parts[-1])
            if not data:
                break
        self._waiting = b"".join(parts)
        return self._waiting[:size]

    def skip(self, size: int) -> None:
        self.offset += size
        if size > len(self._waiting) and self.can_seek:
            self._raw.seek(self._skipped + self.offset)
        else:
            self.peek(size)
        self._waiting = self._waiting[size:]

    def _inflate(self, size: int) -> bytes:
        try:
            data = bytes(self._stream.read(size))
        except RollbeamError:
            raise
        except (EOFError, OSError, zlib.error, pa.ArrowException) as error:
            if self._stream is self._raw:
                raise
            if isinstance(error, EOFError) or "Truncated" in str(error):
                raise CutShort(
                    "the compressed file is cut short", "Restore it or remove it.", place=self.location
                ) from error
            raise DataError(
                f"the file does not decompress ({describe(error)})",
                "Restore it or remove it.",
                place=self.location,
            ) from error
        self._inflated += len(data)
        if self._inflated > FREE_BYTES and self._inflated > MAX_RATIO * self._raw.tell():
            raise DataError(
                f"it decompresses to over the limit of {MAX_RATIO} times its size",
                "If it is sound, decompress it first.",
                place=self.location,
            )
        return data

    def _as_utf8(self, data: bytes, final: bool) -> bytes:
        try:
            return data if self._decoder is None else self._decoder.decode(data, final).encode()
        except UnicodeError as error:
            if final:
                raise CutShort(
                    f"the file stops within a {self._encoding} character", "Restore it.", place=self.location
                ) from error
            raise DataError(
                f"the text is not {self._encoding} ({describe(error)})",
                name_the_encoding(),
                place=self.location,
            ) from error


@contextlib.contextmanager
def open_text(location: Location, encoding: str | None) -> Iterator[TextStream]:
    with open_source(location) as raw:
        yield TextStream(raw, location, encoding)


def whole_records(
    stream: TextStream, last_end: Callable[[bytes], int], line: int, drops_last: bool = False
) -> Iterator[tuple[int, int, bytes]]:
    """Each block with its offset and first line. All but the last stop where a record does, at `last_end`.

    With `drops_last`, so does the last, and what follows is left unread.
    """
    size = BLOCK_BYTES
    while data := stream.peek(size):
        end = len(data) if len(data) < size and not drops_last else last_end(data)
        if end:
            offset, size = stream.offset, BLOCK_BYTES
            stream.skip(end)
            yield offset, line, data[:end]
            line += data.count(b"\n", 0, end)
            if b"\r" in data:
                line += data.count(b"\r", 0, end) - data.count(b"\r\n", 0, end)
        elif len(data) < size:
            return
        elif size >= MAX_RECORD_BYTES:
            raise DataError(
                f"the record is longer than the limit of {MAX_RECORD_BYTES:,} bytes",
                "Check it for a quote that is never closed, or use Parquet.",
                place=f"{stream.location}, line {line}",
            )
        else:
            size *= 2


def name_the_encoding() -> str:
    return f"Name the file's encoding with {option('encoding')}, such as cp1252 or utf-16-le."
