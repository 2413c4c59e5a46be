"""Reading a text file in blocks of whole records, as UTF-8 whatever its compression and encoding."""

import codecs
import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
from xopen import xopen

from rollbeam.errors import DataError, RollbeamError, describe, option
from rollbeam.io.sources.contract import CutShort, open_source
from rollbeam.io.storage.contract import BUFFER_BYTES
from rollbeam.io.storage.location import Location

BLOCK_BYTES = 4 << 20
# A record is held several times over while it is parsed. An Atari frame stack as JSON is 0.1 MB.
MAX_RECORD_BYTES = 32 << 20
# Real tables shrink 3 to 50 times, and gzip at best 1,030 times.
MAX_RATIO, FREE_BYTES = 500, 64 << 20
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    "\ufeff".encode(name): name for name in ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
}


class TextStream:
    """A file's text as UTF-8 bytes. `offset` counts those skipped so far, which is free if it `can_seek`.

    Past `free_bytes`, a file may unpack to at most `MAX_RATIO` times its size. The text seems to end at
    `stop`, however the file has grown.
    """

    def __init__(
        self, raw: IO[bytes], location: Location, encoding: str | None = None, free_bytes: int = 0
    ) -> None:
        self.location, self.offset, self.stop = location, 0, sys.maxsize
        self._free_bytes, self._unpacked = free_bytes or FREE_BYTES, 0
        self._raw = pa.PythonFile(raw, "r")  # It has no name, so xopen goes by the content.
        self._stream: Any = xopen(self._raw, "rb", threads=0)
        self._packed = self._stream is not self._raw
        with self._explained():
            self._stream = io.BufferedReader(self._stream, BUFFER_BYTES)
            start = self._stream.peek(4)
            mark = next((mark for mark in _MARKS if start.startswith(mark)), b"")
            self._start = len(self._stream.read(len(mark)))
        self._encoding = codecs.lookup(_MARKS.get(mark) or encoding or "utf-8").name.removesuffix("-sig")
        if self._encoding != "utf-8":
            self._stream = io.TextIOWrapper(self._stream, self._encoding, newline="")
        self.can_seek = self._encoding == "utf-8" and not self._packed
        self._waiting = b""

    def peek(self, size: int) -> bytes:
        """The next `size` bytes, or fewer at the end."""
        size = max(0, min(size, self.stop - self.offset))
        if len(self._waiting) < size:
            with self._explained():
                data = self._stream.read(size - len(self._waiting))
            data = data.encode() if isinstance(data, str) else data
            self._waiting += data
            self._unpacked += len(data)
            if self._packed and self._unpacked > max(self._free_bytes, MAX_RATIO * self._raw.tell()):
                raise DataError(
                    f"it decompresses to over the limit of {MAX_RATIO} times its size",
                    "If it is sound, decompress it first.",
                    place=self.location,
                )
        return self._waiting[:size]

    def skip(self, size: int) -> None:
        if size > len(self._waiting) and self.can_seek:
            self.offset += size
            self._stream.seek(self._start + self.offset)
            self._waiting = b""
            return
        while size and (passed := len(self.peek(min(size, max(BLOCK_BYTES, len(self._waiting)))))):
            self._waiting, self.offset, size = self._waiting[passed:], self.offset + passed, size - passed

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (RollbeamError, MemoryError):
            raise
        except EOFError as error:
            raise CutShort("the compressed file is cut short", "Restore it.", place=self.location) from error
        except UnicodeError as error:
            if getattr(error, "reason", "") in ("truncated data", "unexpected end of data"):
                raise CutShort(
                    f"the file stops within a {self._encoding} character", "Restore it.", place=self.location
                ) from error
            raise DataError(
                f"the text is not {self._encoding} ({describe(error)})",
                name_the_encoding(),
                place=self.location,
            ) from error
        except Exception as error:  # Each codec has an error of its own.
            if not self._packed:
                raise
            raise DataError(
                f"the file does not decompress ({describe(error)})",
                "Restore it.",
                place=self.location,
            ) from error


@contextlib.contextmanager
def open_text(location: Location, encoding: str | None = None, free_bytes: int = 0) -> Iterator[TextStream]:
    with open_source(location) as raw:
        yield TextStream(raw, location, encoding, free_bytes)


def last_line_end(data: bytes) -> int:
    """Just past the last line break. A final carriage return may be the first half of one."""
    return data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1


def whole_records(
    stream: TextStream,
    last_end: Callable[[bytes], int],
    line: int,
    drops_last: bool = False,
    sizes: tuple[int, int] | None = None,
) -> Iterator[tuple[int, int, bytes]]:
    """Each block with its offset and first line. All but the last stop where a record does, at `last_end`.

    With `drops_last`, so does the last, and what follows is left unread. `sizes` are the bytes of a block
    and of the longest record, if not the usual ones.
    """
    usual, longest = sizes or (BLOCK_BYTES, MAX_RECORD_BYTES)
    size = usual
    while data := stream.peek(size):
        end = len(data) if len(data) < size and not drops_last else last_end(data)
        if end:
            offset, size = stream.offset, usual
            stream.skip(end)
            yield offset, line, data[:end]
            line += int(np.count_nonzero(np.frombuffer(data, np.uint8, end) == ord("\n")))
            if b"\r" in data:
                line += data.count(b"\r", 0, end) - data.count(b"\r\n", 0, end)
        elif len(data) < size:
            return
        elif size >= longest:
            raise DataError(
                f"the record is longer than the limit of {longest:,} bytes",
                "Check it for a quote that is never closed, or write smaller records.",
                place=f"{stream.location}, line {line}",
            )
        else:
            size *= 2


def name_the_encoding() -> str:
    return f"Name the file's encoding with {option('encoding')}, such as cp1252 or utf-16-le."
