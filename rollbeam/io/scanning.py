"""Reading a share of a dataset's row groups, in order or not, a few ahead of the caller."""

import collections
import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rollbeam.episodes.batch import Episodes, offsets_of
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.schema import RowSchema
from rollbeam.io.committed import open_committed
from rollbeam.io.forks import between_forks
from rollbeam.io.parquet import DataFile
from rollbeam.io.selecting import SelectedFile
from rollbeam.io.storage import Location

# Row groups in flight. On a cloud store, most of their time is spent waiting.
_AHEAD_LOCAL, _AHEAD_CLOUD = 2, 6


@dataclass(frozen=True)
class Scan:
    """Shard `i` of `n` is the `i`th run of rows in the log's order, so it depends on no seed.

    With `by_episode`, a shard takes the episodes that begin in its run. Those in several pieces are shared
    out by id instead, since their pieces may lie in anyone's run.
    """

    root: Location
    files: Sequence[SelectedFile]
    schema: RowSchema
    columns: Collection[str] | None = None
    shard: tuple[int, int] = (0, 1)
    by_episode: bool = False

    def batches(self, rng: np.random.Generator | None = None) -> Iterator[Episodes]:
        offsets = offsets_of([each.file.totals.steps for each in self.files])
        index, count = self.shard
        low, high = (int(offsets[-1]) * edge // count for edge in (index, index + 1))
        units = [
            (each, group, low - start, high - start)
            for each, start, stop in zip(self.files, offsets[:-1].tolist(), offsets[1:].tolist(), strict=True)
            if max(low, start) < min(high, stop) or (self.by_episode and each.file.partial_pieces)
            for group in range(each.file.row_groups)
        ]
        ahead = _AHEAD_LOCAL if self.root.is_local else _AHEAD_CLOUD
        pending: collections.deque[concurrent.futures.Future[Episodes | None]] = collections.deque()
        with _OpenFiles(self.root) as files, concurrent.futures.ThreadPoolExecutor(ahead) as pool:
            for position in range(len(units)) if rng is None else rng.permutation(len(units)):
                read = functools.partial(self._read, files, *units[position])
                pending.append(pool.submit(between_forks, read))
                if len(pending) > ahead and (batch := pending.popleft().result()):
                    yield batch
            while pending:
                if batch := pending.popleft().result():
                    yield batch

    def _read(
        self, files: "_OpenFiles", each: SelectedFile, group: int, low: int, high: int
    ) -> Episodes | None:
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
        batch = data.read(group, self.columns)
        if not self.by_episode and (low, high) != (0, rows):
            first = int(np.searchsorted(batch.offsets, low, "right")) - 1
            batch = batch.slice_rows(low, high)
            keep = None if keep is None else keep[first : first + len(batch)]
        if keep is not None and not keep.any():
            return None
        return (batch if keep is None else batch.filter(keep)).conformed(self.schema.select(self.columns))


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
