"""A sample of records in a temporary file, which is the same whatever order they came in."""

import contextlib
import tempfile
from collections.abc import Iterator

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.errors import temporary_space

CHUNK_BYTES = 64 << 20


class Reservoir:
    """Keeps the `capacity` records with the lowest keys. Keys are hashes, so that is a uniform sample."""

    def __init__(self, dtype: np.dtype[np.void], capacity: int) -> None:
        self.dtype, self._capacity = dtype, capacity
        self._keys: list[Array] = []
        self._written = 0
        self._highest = np.uint64(2**64 - 1)
        self._held: Array | None = None
        with _storing():
            self._file = tempfile.TemporaryFile(prefix="rollbeam-")  # noqa: SIM115

    def close(self) -> None:
        self._held = None
        with _storing():
            self._file.close()

    def __len__(self) -> int:
        return min(self._written, self._capacity)

    def wants(self, keys: Array) -> Array:
        return np.asarray(keys <= self._highest)

    def add(self, keys: Array, records: Array) -> None:
        self._write(self._written, records)
        self._keys.append(keys)
        self._written += len(keys)
        if self._written > 1.5 * self._capacity:
            self._compact()

    def chunks(self) -> Iterator[Array]:
        """All records by rising key, about equally many at a time. Add none after this."""
        if self._held is not None:
            yield self._held
            return
        if not self._written:
            return
        order = np.argsort(np.concatenate(self._keys), kind="stable")[: self._capacity]
        count = min(-(-len(order) * self.dtype.itemsize // CHUNK_BYTES), len(order))
        for wanted in np.array_split(order, count):
            chunk = self._pick(wanted)
            self._held = chunk if count == 1 else None
            yield chunk

    def _pick(self, wanted: Array) -> Array:
        chunk, places = np.empty(len(wanted), self.dtype), np.argsort(wanted)
        rising = wanted[places]
        # Small records are read in passing, and large ones singly.
        span = 1 if self.dtype.itemsize > 2048 else (1 << 20) // self.dtype.itemsize
        for group in np.split(np.arange(len(rising)), np.flatnonzero(np.diff(rising // span)) + 1):
            first, last = int(rising[group[0]]), int(rising[group[-1]])
            chunk[places[group]] = self._read(first, last + 1 - first)[rising[group] - first]
        return chunk

    def _compact(self) -> None:
        keys = np.concatenate(self._keys)
        self._highest = np.partition(keys, self._capacity - 1)[self._capacity - 1]
        kept, span = self.wants(keys), max((4 << 20) // self.dtype.itemsize, 1)
        self._keys, self._written = [keys[kept]], 0
        for start in range(0, len(keys), span):
            part = kept[start : start + span]
            self._write(self._written, self._read(start, len(part))[part])
            self._written += int(part.sum())

    def _read(self, start: int, count: int) -> Array:
        with _storing():
            self._file.seek(start * self.dtype.itemsize)
            return np.frombuffer(self._file.read(count * self.dtype.itemsize), self.dtype)

    def _write(self, start: int, records: Array) -> None:
        with _storing():
            self._file.seek(start * self.dtype.itemsize)
            self._file.write(records.tobytes())
            self._file.flush()


def _storing() -> contextlib.AbstractContextManager[None]:
    return temporary_space("hold the steps that a model is fitted to")
