"""A remote file that is fetched in ranges, as it is read."""

import io
import os
from collections.abc import Callable
from typing import Any

# A run of small reads doubles the fetch from the first size to the second. Parquet's jumps start again.
LEAST_FETCH, MOST_READ_AHEAD = 64 * 2**10, 8 * 2**20


class RangeReader(io.RawIOBase):
    """Meant to sit under an `io.BufferedReader`. `fetch` gives the bytes of a range, or the whole file."""

    def __init__(self, name: str, size: int, fetch: Callable[[range], bytes]) -> None:
        self.name, self._size, self._fetch = name, size, fetch
        self._position = 0
        self._held, self._data = range(0), b""
        self._read_ahead = LEAST_FETCH

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError(f"cannot seek to {position}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._next(self._size), b""))

    def _next(self, wanted: int) -> memoryview:
        if self._position >= self._size or not wanted:
            return memoryview(b"")
        if self._position not in self._held:
            streaming = self._held and self._position == self._held.stop and wanted <= self._read_ahead
            self._read_ahead = min(2 * self._read_ahead, MOST_READ_AHEAD) if streaming else LEAST_FETCH
            # The buffer above asks for whole blocks first, and for the rest in a second read.
            length = max(wanted + io.DEFAULT_BUFFER_SIZE, self._read_ahead)
            span = range(self._position, min(self._position + length, self._size))
            self._data = self._fetch(span)
            self._held = span if len(self._data) == len(span) else range(self._size)
        start = self._position - self._held.start
        data = memoryview(self._data)[start : start + wanted]
        self._position += len(data)
        return data
