"""Reading ranges of rows from Parquet files, and dividing files into such ranges."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbeam.episodes.batch import BATCH_BYTES, offsets_of
from rollbeam.errors import DataError
from rollbeam.io.formats.folders import partition
from rollbeam.io.storage import Location

_T = TypeVar("_T")

TASK_FILES = 500
# A row group is read from its start by each task that shares it.
_TASKS_PER_GROUP = 8
# Dictionary pages can make large cells look small.
_MOST_LARGE_CELLS = 256


class FileRange(NamedTuple):
    """Rows `start:stop` of a file."""

    location: Location
    start: int
    stop: int


class Extent(NamedTuple):
    """A file's rows, their bytes before compression, and the rows of its largest row group."""

    rows: int
    size: int
    group_rows: int

    @classmethod
    def of(cls, file: pq.ParquetFile) -> "Extent":
        groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
        rows = [group.num_rows for group in groups]
        return cls(sum(rows), sum(group.total_byte_size for group in groups), max(rows, default=0))

    def cut(self, first: int, task_bytes: int) -> Iterator[tuple[int, int, int]]:
        """The start, stop and bytes of each stretch from row `first` on."""
        count = max(1, -(-self.size // task_bytes))
        step = max(1, -(-self.rows // count), self.group_rows // _TASKS_PER_GROUP)
        for start in range(first, self.rows, step):
            stop = min(self.rows, start + step)
            yield start, stop, self.size * (stop - start) // self.rows

    @property
    def large_cells_per_batch(self) -> int:
        return min(max(1, BATCH_BYTES * self.rows // max(1, self.size)), _MOST_LARGE_CELLS)


def in_tasks(items: Iterable[tuple[Location, int, _T]], task_bytes: int) -> Iterator[list[_T]]:
    """Items, each with its file and its bytes, in groups that are worth a task and stay in one partition."""
    held: list[_T] = []
    held_bytes, held_partition = 0, None
    for location, size, item in items:
        is_full = held_bytes >= task_bytes // 2 or len(held) >= TASK_FILES
        if held and (is_full or partition(location) != held_partition):
            yield held
            held, held_bytes = [], 0
        held.append(item)
        held_bytes, held_partition = held_bytes + size, partition(location)
    if held:
        yield held


def row_batches(file: pq.ParquetFile, stretch: FileRange, most: int) -> Iterator[tuple[int, pa.RecordBatch]]:
    """The stretch in batches of at most `most` rows, each with the number of its first row."""
    location, start, stop = stretch
    if start >= stop:
        return
    offsets = offsets_of([file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)])
    groups = np.flatnonzero((offsets[:-1] < stop) & (offsets[1:] > start)).tolist()
    row = int(offsets[groups[0]]) if groups else 0
    for batch in file.iter_batches(most, groups, use_threads=False):
        low, high = max(start, row), min(stop, row + len(batch))
        if low < high:
            yield low, batch.slice(low - row, high - low)
        row += len(batch)
        if row >= stop:
            return
    raise DataError("the file is damaged, or changed while it was being read", "Run again.", place=location)


def first_rows(file: pq.ParquetFile, count: int = 1) -> pa.RecordBatch | None:
    """The file's first `count` rows, or None if it has no rows."""
    return next(iter(file.iter_batches(count, use_threads=False)), None)
