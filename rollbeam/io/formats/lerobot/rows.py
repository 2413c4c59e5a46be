"""Reading ranges of a data file's rows, in bounded memory."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbeam.episodes.batch import offsets_of
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError


class RowCursor:
    """Gives ranges of rows, each after the one before. Row groups that none touches are not read."""

    def __init__(self, file: pq.ParquetFile, columns: Sequence[str], batch_rows: int) -> None:
        self._file, self._columns, self._batch_rows = file, list(columns), batch_rows
        metadata = file.metadata
        self._groups = offsets_of([metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)])
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._held: pa.RecordBatch | None = None
        self._held_from = self._held_to = self._group_end = 0

    def take(self, start: int, stop: int) -> dict[str, pa.Array]:
        batches = []
        while start < stop:
            if start >= self._group_end:
                self._enter_group(start)
            while self._held is None or start >= self._held_to:
                self._held = next(self._batches, None)
                if self._held is None:
                    raise ValueError("a row group has fewer rows than the footer says")
                self._held_from, self._held_to = self._held_to, self._held_to + len(self._held)
            batches.append(self._held.slice(start - self._held_from, stop - start))
            start += len(batches[-1])
        batch = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
        batch.validate(full=True)
        return {name: batch.column(name) for name in self._columns}

    def _enter_group(self, row: int) -> None:
        group = int(np.searchsorted(self._groups, row, "right")) - 1
        if group >= len(self._groups) - 1:
            raise ValueError("the file has fewer rows than the footer says")
        self._batches = self._file.iter_batches(self._batch_rows, [group], self._columns, use_threads=False)
        self._held, self._held_to, self._group_end = None, *map(int, self._groups[group : group + 2])


class RowError(DataError):
    """A bad value. `row` is its position in the column that was given."""

    def __init__(self, cause: str | Exception, remedy: str = "", *, place: object = "", row: int = 0) -> None:
        super().__init__(cause, remedy, place=place)
        self.row = row


def cut(offsets: Array, start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    """Ranges of at most `size` rows. One ends inside an episode only if that episode is longer."""
    while start < stop:
        limit = min(stop, start + size)
        boundary = int(offsets[np.searchsorted(offsets, limit, "right") - 1])
        end = boundary if boundary > start and limit < stop else limit
        yield start, end
        start = end
