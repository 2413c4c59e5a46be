"""The scan: reading chosen columns, episodes and rows of a dataset. All that reads data files uses it."""

import collections
import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rollbeam.episodes.batch import Episodes, offsets_of
from rollbeam.episodes.columns import Path
from rollbeam.episodes.expressions.predicate import Where
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import RowSchema
from rollbeam.io.concurrency import between_forks
from rollbeam.io.dataset.data_file import DataFile
from rollbeam.io.dataset.images.frames import FRAMES
from rollbeam.io.dataset.images.stacks import DeferredStacks
from rollbeam.io.dataset.log import open_committed
from rollbeam.io.dataset.metadata import FileRecord
from rollbeam.io.storage.location import Location

# Row groups in flight. On a cloud store, most of their time is spent waiting.
_AHEAD_LOCAL, _AHEAD_CLOUD = 2, 6
# Reading a smaller segment of frames is mostly Python, which threads only slow down.
_LIGHT_SEGMENT_BYTES = 64 << 10
_Read = tuple[Episodes, dict[Path, DeferredStacks]]


@dataclass(frozen=True)
class SelectedFile:
    """A file to scan, or some of its row groups.

    Episodes that the file holds whole are judged by `where` as they are read. Those of which it holds only
    pieces were judged beforehand, and `chosen` names the ones to keep.
    """

    file: FileRecord
    where: Where | None = None
    chosen: tuple[str, ...] = ()
    groups: Sequence[int] | None = None

    def keeps(self, batch: Episodes) -> Array:
        """Per piece, whether it is selected. `batch` has the predicate's columns."""
        return np.ones(len(batch), bool) if self.where is None else self.where.keeps(batch, self.chosen)


@dataclass(frozen=True)
class Scan:
    """A reading of some of a dataset's files, a row group at a time.

    Attributes:
        schema: The columns and types that every batch gets. Without it, each has its own file's.
        columns: The step columns to read, or None for all.
        shard: `(i, n)` takes the `i`th of `n` runs of rows in the log's order, so it depends on no seed.
        by_episode: A shard takes the episodes that begin in its run. Those in several pieces are shared
            out by id instead, since their pieces may lie in anyone's run.
        leaves: As in `DataFile.read`.
    """

    root: Location
    files: Sequence[SelectedFile]
    schema: RowSchema | None = None
    columns: Container[str] | None = None
    shard: tuple[int, int] = (0, 1)
    by_episode: bool = False
    leaves: Collection[Path] | None = None

    @classmethod
    def of(
        cls,
        root: Location,
        files: Iterable[FileRecord],
        schema: RowSchema | None = None,
        columns: Container[str] | None = None,
    ) -> "Scan":
        """A scan of every row of these files."""
        return cls(root, [SelectedFile(file) for file in files], schema, columns)

    def __iter__(self) -> Iterator[Episodes]:
        """The batches in order. Row groups without a selected row give none."""
        return (batch for batch, _ in self._in_turn(()))

    def prefetched(self, rng: np.random.Generator | None = None) -> Iterator[Episodes]:
        """The same batches, read a few ahead on threads, and in random order with `rng`."""
        return (batch for batch, _ in self._read_ahead((), rng))

    def deferring(self, later: Container[Path]) -> Iterator[_Read]:
        """The batches in order, with the images that `DataFile.read_deferring` leaves for `later`."""
        is_light = self.root.is_local and all(_is_light(each.file) for each in self.files)
        return self._in_turn(later) if is_light else self._read_ahead(later, None)

    def _in_turn(self, later: Container[Path]) -> Iterator[_Read]:
        with _OpenFiles(self.root) as files:
            yield from filter(None, (self._read(files, later, *unit) for unit in self._units()))

    def _read_ahead(self, later: Container[Path], rng: np.random.Generator | None) -> Iterator[_Read]:
        units, ahead = self._units(), _AHEAD_LOCAL if self.root.is_local else _AHEAD_CLOUD
        pending: collections.deque[concurrent.futures.Future[_Read | None]] = collections.deque()
        with _OpenFiles(self.root) as files, concurrent.futures.ThreadPoolExecutor(ahead) as pool:
            for position in range(len(units)) if rng is None else rng.permutation(len(units)):
                read = functools.partial(self._read, files, later, *units[position])
                pending.append(pool.submit(between_forks, read))
                if len(pending) > ahead and (batch := pending.popleft().result()):
                    yield batch
            while pending:
                if batch := pending.popleft().result():
                    yield batch

    def _units(self) -> list[tuple[SelectedFile, int, int, int]]:
        """Each row group to look at, with the shard's range of its file's rows."""
        offsets = offsets_of([each.file.totals.steps for each in self.files])
        index, count = self.shard
        low, high = (int(offsets[-1]) * edge // count for edge in (index, index + 1))
        return [
            (each, group, low - start, high - start)
            for each, start, stop in zip(self.files, offsets[:-1].tolist(), offsets[1:].tolist(), strict=True)
            if max(low, start) < min(high, stop) or (self.by_episode and each.file.partial_pieces)
            for group in (range(each.file.row_groups) if each.groups is None else each.groups)
        ]

    def _read(
        self, files: "_OpenFiles", later: Container[Path], each: SelectedFile, group: int, low: int, high: int
    ) -> _Read | None:
        """The group's part of the file's rows `low:high`."""
        data = files.open(each)
        start, stop = data.group_offsets[group : group + 2].tolist()
        low, high, rows = max(low - start, 0), min(high, stop) - start, stop - start
        shared = self.shard[1] > 1
        if low >= high and not (self.by_episode and each.file.partial_pieces):
            return None
        keep = None
        if each.where is not None or (shared and self.by_episode):
            outline = data.read(group, each.where.columns_to_read if each.where else ())
            keep = each.keeps(outline)
            if shared and self.by_episode:
                begins_here = (low <= outline.offsets[:-1]) & (outline.offsets[:-1] < high)
                by_id = hash_ids(outline.id_column) % np.uint64(self.shard[1]) == self.shard[0]
                keep &= np.where(outline.whole, begins_here, by_id)
            if not keep.any():
                return None
        batch, images = data.read_deferring(group, self.columns, self.leaves, later)
        if not self.by_episode and (low, high) != (0, rows):
            first = int(np.searchsorted(batch.offsets, low, "right")) - 1
            batch = batch.slice_rows(low, high)
            images = {path: own[low:high] for path, own in images.items()}
            keep = None if keep is None else keep[first : first + len(batch)]
        if keep is not None:
            if not keep.any():
                return None
            images = {path: own[np.repeat(keep, batch.lengths)] for path, own in images.items()}
            batch = batch.filter(keep)
        return batch if self.schema is None else batch.conformed(self.schema.select(self.columns)), images


def _is_light(file: FileRecord) -> bool:
    return file.features == [FRAMES.name] and file.bytes < _LIGHT_SEGMENT_BYTES * file.row_groups


class _OpenFiles(contextlib.AbstractContextManager["_OpenFiles"]):
    """The file that each thread read last, so that reading on in it does not fetch its footer again."""

    def __init__(self, root: Location) -> None:
        self._root = root
        self._held: dict[int, tuple[SelectedFile, DataFile, contextlib.ExitStack]] = {}

    def open(self, each: SelectedFile) -> DataFile:
        thread = threading.get_ident()
        if thread in self._held and self._held[thread][0] is not each:
            self._held.pop(thread)[2].close()
        if thread not in self._held:
            stack = contextlib.ExitStack()
            self._held[thread] = each, stack.enter_context(open_committed(self._root, each.file)), stack
        return self._held[thread][1]

    def __exit__(self, *_: object) -> None:
        for held in self._held.values():
            held[2].close()
