"""Random access to a dataset's rows, through a bounded cache that a loader's workers share.

A row's numbers lie together, decoded, in a temporary file. It is filled a row group at a time, and nothing
leaves it, so workers need no lock: two that fill one group write the same bytes. Text, lists and encoded
images are held in each process's memory instead, and so are the rows that the file has no room for.
"""

import collections
import contextlib
import functools
import mmap
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import offsets_of
from rollbeam.episodes.columns import empty
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import RowSchema
from rollbeam.episodes.transitions import to_coded_transitions, to_transitions
from rollbeam.errors import temporary_space
from rollbeam.io.concurrency import IS_POSIX, between_forks, map_at_once
from rollbeam.io.dataset.data_file import DataFile, Footer
from rollbeam.io.dataset.loading.columns import Leaf, to_read
from rollbeam.io.dataset.loading.pieces import RowGroup
from rollbeam.io.dataset.log import open_committed
from rollbeam.io.storage.location import Location

DEFAULT_CACHE_BYTES = 16 << 30
HELD_BYTES = 256 << 20
# A larger file is read a row at a time, since what is mapped counts as a process's memory.
MAPPED_BYTES = 1 << 30
_TOKEN_BYTES, _ALIGNMENT = 16, 64
_THREADS_LOCAL, _THREADS_CLOUD = 2, 6


class SharedFile:
    """A temporary file of zeros, which has no name, and so goes with its last process.

    A copy in another process is the same file if that can be reached, and otherwise a new one.
    """

    def __init__(self, size: int, original: tuple[str, bytes] | None = None) -> None:
        self.size, self._start = size, _ALIGNMENT
        with self._writing():
            self._file = (original and self._reopened(*original)) or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            if not os.fstat(self._file.fileno()).st_size:
                self._file.write(uuid.uuid4().bytes)
                self._file.truncate(self._start + size)
            self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    @staticmethod
    def _reopened(path: str, token: bytes) -> Any:
        with contextlib.suppress(OSError):
            if os.path.isfile(path):
                file = open(path, "r+b", buffering=0)  # noqa: SIM115
                if file.read(_TOKEN_BYTES) == token:
                    return file
                file.close()
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFile, (
            self.size,
            (f"/proc/{os.getpid()}/fd/{self._file.fileno()}", self._map[:_TOKEN_BYTES]),
        )

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return temporary_space("write the cache of rows", "A smaller `cache_size` needs less.")

    def view(self, offset: int, count: int, dtype: Any) -> Array:
        return np.frombuffer(self._map, dtype, count, self._start + offset)

    def write(self, offset: int, values: Array) -> None:
        """Not through the map, where a full disk would kill the process."""
        data, offset = np.ascontiguousarray(values).view(np.uint8).data, self._start + offset
        with self._writing():
            while len(data):
                if IS_POSIX:
                    written = os.pwrite(self._file.fileno(), data, offset)
                else:  # No other process has the file.
                    self._file.seek(offset)
                    written = self._file.write(data)
                data, offset = data[written:], offset + written

    def take(self, offset: int, count: int, dtype: np.dtype[Any], rows: Array) -> Array:
        """These of the `count` items that begin at `offset`."""
        if self.size <= MAPPED_BYTES or not IS_POSIX:
            return self.view(offset, count, dtype).take(rows)
        size, read = dtype.itemsize, functools.partial(os.pread, self._file.fileno())
        places = (self._start + offset + rows * size).tolist()
        return np.frombuffer(bytearray().join([read(size, place) for place in places]), dtype)


class Spans(NamedTuple):
    """The rows to number, in order: from each `row` of a `group`, `length` of them, `stride` apart."""

    group: Array
    row: Array
    length: Array
    stride: int = 1


class _Runs:
    """A row group's column, with each run of equal text once."""

    def __init__(self, leaf: Leaf, column: pa.Array) -> None:
        self._leaf, self._ends = leaf, None
        if column.type == pa.string():
            runs = pc.run_end_encode(column)
            column, self._ends = runs.values, runs.run_ends.to_numpy()
        self._column, self.nbytes = column, column.nbytes + (0 if self._ends is None else self._ends.nbytes)

    def take(self, rows: Array) -> tuple[Array, Array]:
        if self._ends is None:
            return self._leaf.values(self._column.take(rows))
        runs, places = np.unique(np.searchsorted(self._ends, rows, "right"), return_inverse=True)
        values, known = self._leaf.values(self._column.take(runs))
        return values[places], known[places]


class RowCache:
    """The `wanted` leaves of the rows in `rows`, by their number. It can be pickled, and used after a fork.

    `cache_size` bounds its temporary file. By default that is at most half of the free space.
    """

    def __init__(
        self,
        root: Location,
        schema: RowSchema,
        groups: Sequence[RowGroup],
        rows: Spans,
        wanted: Collection[Leaf],
        cache_size: int | None = None,
    ) -> None:
        self._root, self._schema, self._groups = root, schema, groups
        self._spans = rows = _merged(rows)
        self._offsets = offsets_of(rows.length)
        self._by_group = np.argsort(rows.group, kind="stable")
        self._group_offsets = offsets_of(np.bincount(rows.group, minlength=len(groups)))
        encoded = {path for group in groups for path in group.encoded}
        self._fixed = [leaf for leaf in wanted if leaf.empty.dtype != object and leaf.path not in encoded]
        self._fields = {leaf: str(number) for number, leaf in enumerate(self._fixed)}
        fields = [(name, leaf.empty.dtype, leaf.empty.shape[1:]) for leaf, name in self._fields.items()]
        self._record = np.dtype(
            [*fields, *((f"has {name}", bool) for name in self._fields.values())], align=True
        )
        if cache_size is None:
            cache_size = min(DEFAULT_CACHE_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 2)
        self._cached = min(len(self), cache_size // max(1, self._record.itemsize))
        self._first = (
            -(-len(groups) // _ALIGNMENT) * _ALIGNMENT
        )  # After a flag for each group that is filled.
        self._file = SharedFile(self._first + self._cached * self._record.itemsize)
        self._needed = np.unique(rows.group)
        self._forget()

    def _forget(self) -> None:
        self._held = collections.OrderedDict[tuple[int, Leaf | None] | str, Any]()  # And footers, by file.
        self._held_bytes = 0
        self._whole: Array | None = None  # All rows, once they are in the file and it is mapped.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_held", "_whole"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def take(
        self, rows: Array, wanted: Sequence[Leaf], doubted: Collection[Leaf] = ()
    ) -> tuple[list[Array], dict[Leaf, Array]]:
        """Each leaf's values in these rows, and for those that are `doubted`, where they are known."""
        fields, values, known = self._fields, [], {}
        records = self._records(rows) if not fields.keys().isdisjoint(wanted) else rows
        for leaf in wanted:
            if name := fields.get(leaf):
                values.append(records[name].copy())
                if leaf in doubted:
                    known[leaf] = records[f"has {name}"].copy()
            else:
                found, is_known = self._from_memory(rows, leaf)
                values.append(found)
                known |= {leaf: is_known} if leaf in doubted else {}
        return values, known

    def known(self, rows: Array, leaf: Leaf) -> Array:
        """Where the leaf is known in these rows. No image is decoded for it."""
        if leaf in self._fields:
            return self._records(rows)[f"has {self._fields[leaf]}"]
        known = np.empty(len(rows), bool)
        for places, held, own in self._by_groups(rows, leaf):
            known[places] = held.take(own)[1] if isinstance(held, _Runs) else held.known[own]
        return known

    def _records(self, rows: Array) -> Array:
        if self._whole is not None:
            return self._whole.take(rows).view(self._record)
        cell, beyond = np.dtype((np.void, self._record.itemsize)), rows >= self._cached
        filled = self._file.view(0, len(self._groups), bool)
        groups = self._spans.group[np.searchsorted(self._offsets, rows[~beyond], "right") - 1]
        if len(missing := np.unique(groups[~filled[groups]])):
            self._for_groups(missing.tolist(), self._fill)
        if self._cached == len(self) and self._file.size <= MAPPED_BYTES and filled[self._needed].all():
            self._whole = self._file.view(self._first, self._cached, cell)
        if not beyond.any():
            return self._file.take(self._first, self._cached, cell, rows).view(self._record)
        records, outside = np.empty(len(rows), self._record), np.flatnonzero(beyond)
        records[~beyond] = self._file.take(self._first, self._cached, cell, rows[~beyond]).view(self._record)
        for places, held, own in self._by_groups(rows[outside], None):
            records[outside[places]] = held[own]
        return records

    def _for_groups(
        self, numbers: Sequence[int], call: Callable[[DataFile, int], Any], *, decodes: bool = True
    ) -> list[Any]:
        """Call it on each of these rising groups, on a few threads, each of which opens a file once."""
        most = _THREADS_CLOUD if not self._root.is_local else _THREADS_LOCAL if decodes else 1
        shares: dict[tuple[str, int], list[int]] = {}
        for place, number in enumerate(numbers):
            shares.setdefault(
                (self._groups[number].file.file.staged, place * most // len(numbers)), []
            ).append(number)

        def read(own: list[int]) -> tuple[Footer, list[Any]]:
            file = self._groups[own[0]].file.file
            with open_committed(self._root, file, self._held.get(file.staged)) as data:
                return data.footer, [call(data, number) for number in own]

        found = between_forks(lambda: map_at_once(read, list(shares.values()), most))
        for (name, _), (footer, _) in zip(shares, found, strict=True):
            self._hold(name, footer)
        return [each for _, own in found for each in own]

    def _hold(self, key: tuple[int, Leaf | None] | str, value: Any) -> None:
        """Keep it as the last that was used, and let go of the earliest that are beyond the bound."""
        if key not in self._held:
            self._held[key] = value
            self._held_bytes += value.nbytes
        self._held.move_to_end(key)
        while self._held_bytes > HELD_BYTES and len(self._held) > 1:
            self._held_bytes -= self._held.popitem(last=False)[1].nbytes

    def _rows(self, data: DataFile, number: int, wanted: Sequence[Leaf]) -> pa.RecordBatch:
        columns, paths = to_read(wanted)
        batch = data.read(self._groups[number].number, columns, paths).conformed(self._schema.select(columns))
        return (to_transitions if "eps_id" in columns else to_coded_transitions)(batch)

    def _decoded(self, data: DataFile, number: int) -> Array:
        rows = self._rows(data, number, self._fixed)
        records = np.zeros(len(rows), self._record)
        for leaf, name in self._fields.items():
            records[name], records[f"has {name}"] = leaf.values(leaf.column(rows))
        return records

    def _fill(self, data: DataFile, number: int) -> None:
        records, (_, firsts, lengths, stride) = self._decoded(data, number), self._spans
        for span in self._by_group[slice(*self._group_offsets[number : number + 2])].tolist():
            start = int(self._offsets[span])
            own = records[firsts[span] :: stride][: max(0, min(lengths[span], self._cached - start))]
            self._file.write(self._first + start * self._record.itemsize, own)
        self._file.write(number, np.ones(1, bool))

    def _from_memory(self, rows: Array, leaf: Leaf) -> tuple[Array, Array]:
        values, known = empty((len(rows), *leaf.empty.shape[1:]), leaf.empty.dtype), np.empty(len(rows), bool)
        for places, held, own in self._by_groups(rows, leaf):
            if isinstance(held, _Runs):
                values[places], known[places] = held.take(own)
            else:
                held.put(own, values, places)
                known[places] = held.known[own]
        return values, known

    def _by_groups(self, rows: Array, leaf: Leaf | None) -> Iterator[tuple[Array, Any, Array]]:
        """For each group that these rows are in: which they are, what is held of it, and their rows in it."""
        span = np.searchsorted(self._offsets, rows, "right") - 1
        groups, own = (
            self._spans.group[span],
            self._spans.row[span] + (rows - self._offsets[span]) * self._spans.stride,
        )
        order = np.argsort(groups, kind="stable")
        parts = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if len(rows) else []

        def load(data: DataFile, number: int) -> Any:
            if leaf is None:
                return self._decoded(data, number)
            images = data.images(self._groups[number].number, leaf.path)
            return _Runs(leaf, leaf.column(self._rows(data, number, [leaf]))) if images is None else images

        for start in range(0, len(parts), _THREADS_CLOUD):
            some = {int(groups[places[0]]): places for places in parts[start : start + _THREADS_CLOUD]}
            found = {number: self._held.get((number, leaf)) for number in some}
            if missing := [number for number in some if found[number] is None]:
                decodes = leaf is None or leaf.path not in self._groups[missing[0]].encoded
                found.update(zip(missing, self._for_groups(missing, load, decodes=decodes), strict=True))
            for number, places in some.items():
                self._hold((number, leaf), found[number])
                yield places, found[number], own[places]


def _merged(rows: Spans) -> Spans:
    """The same rows in as few spans as can be."""
    group, row, length = (each[rows.length > 0].astype(np.int64) for each in rows[:3])
    begins = (group != np.roll(group, 1)) | (row != np.roll(row + length * rows.stride, 1))
    begins[:1] = True
    firsts = np.flatnonzero(begins)
    return Spans(
        group[firsts], row[firsts], np.diff(offsets_of(length)[np.append(firsts, len(length))]), rows.stride
    )
