"""Cutting a live stream of pieces into receipts, each given out as soon as its file is full."""

from collections.abc import Callable

import numpy as np

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.gather import Gatherer
from rollbeam.episodes.schema import RowSchema
from rollbeam.io.storage import Location
from rollbeam.io.write_options import WriteOptions
from rollbeam.io.writer import Receipt, StagingWriter


class Rotator:
    """Running episodes wait here rather than in the file, so that closing a full file does not cut them."""

    def __init__(
        self,
        folder: Location,
        options: WriteOptions,
        schema: RowSchema | None,
        finished: Callable[[Receipt], None],
    ) -> None:
        self._options, self._finished = options, finished
        self._writer = StagingWriter(folder, options, schema)
        self._running = Gatherer(cut=True)
        self._running_rows = self._file_rows = 0

    @property
    def empty(self) -> bool:
        return not (self._running_rows or self._file_rows)

    def add(self, batch: Episodes) -> None:
        self._running_rows += batch.num_steps
        for whole in self._running.add(batch):
            self._write(whole)
        cap = self._options.max_rows_per_file
        episodes = max(1, int(np.count_nonzero(batch.endings == Ending.OPEN)))
        running_bytes = self._running_rows * batch.nbytes // batch.num_steps
        # Episodes that outgrow a file will be cut anyway, so they need not wait for their end.
        if (cap and self._running_rows >= cap * episodes) or running_bytes > self._options.max_file_size:
            self.finish()

    def finish(self) -> None:
        """Give out every row so far, those of running episodes too."""
        for unfinished in self._running.drain():
            self._write(unfinished)
        self._close_file()

    def _write(self, batch: Episodes) -> None:
        self._running_rows -= batch.num_steps
        cap, start = self._options.max_rows_per_file, 0
        while start < batch.num_steps:
            stop = batch.num_steps
            if cap and stop - start > (room := cap - self._file_rows):
                boundary = int(batch.offsets[np.searchsorted(batch.offsets, start + room, "right") - 1])
                stop = max(boundary, start) if boundary > start or self._file_rows else start + room
            if stop > start:
                self._writer.write(batch.slice_rows(start, stop))
                self._file_rows += stop - start
            if stop < batch.num_steps or self._file_rows == cap or self._writer.receipt.files:
                self._close_file()
            start = stop

    def _close_file(self) -> None:
        if self._file_rows:
            self._finished(self._writer.finish())
            self._file_rows = 0
