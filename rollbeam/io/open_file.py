"""A Parquet file while it is being written, on local disk where no reader can see it."""

import contextlib
import hashlib
import os
import tempfile
import threading
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.selection.statistics import Statistics, merged, statistics_of
from rollbeam.errors import StorageError, describe
from rollbeam.io.ledger import EpisodeStats, Totals
from rollbeam.io.parquet import DataFileWriter
from rollbeam.io.processes import BackgroundTask
from rollbeam.io.records import FileRecord
from rollbeam.io.storage import Location

_FOLLOW_BYTES = 4 << 20
# Encoding takes time by the bytes stored. Below this, a thread costs more than it saves.
_OVERLAP_BYTES = 1 << 20


class _Follower:
    """Checksums a growing file and sends it to the disk meanwhile, so that finishing it waits for little."""

    def __init__(self, path: str, *, sync: bool) -> None:
        self._path, self._sync = path, sync
        self._hash, self._size = hashlib.sha256(), 0
        self._task = BackgroundTask()

    def follow(self, size: int) -> None:
        if size - self._size >= _FOLLOW_BYTES and not self._task.busy:
            self._task.start(lambda: self._catch_up(sync=self._sync))

    def finish(self) -> tuple[str, int]:
        """The whole file's checksum and size."""
        self._task.wait()  # The system reports a failed sync only once.
        self._catch_up(sync=False)
        return self._hash.hexdigest(), self._size

    def _catch_up(self, *, sync: bool) -> None:
        with open(self._path, "rb", buffering=0) as file:
            file.seek(self._size)
            while block := file.read(_FOLLOW_BYTES):
                self._hash.update(block)
                self._size += len(block)
            if sync:
                os.fsync(file.fileno())


class OpenFile:
    """A data file that is being written.

    With `overlap`, `write` returns while its rows are still being encoded, and a later call may raise.
    """

    def __init__(self, target: Location, encoder: DataFileWriter, *, overlap: bool = False) -> None:
        self.target, self.encoder = target, encoder
        self._overlap, self._encoding = overlap, BackgroundTask()
        self._in_use = threading.Lock()  # Closing a Parquet writer in mid-write would crash the process.
        self._bytes_per_row = 0.0
        folder = target.parent.url if target.is_local else tempfile.gettempdir()
        self.path = os.path.join(folder, f"{target.name}.partial")
        self.totals = Totals()
        self.first_id: str | None = None
        self.groups = self.partial_pieces = 0
        self.statistics: Statistics = {}
        self._follower = _Follower(self.path, sync=target.is_local)
        with self._writing():
            os.makedirs(folder, exist_ok=True)
            self._sink = pa.OSFile(self.path, "wb")
            self._writer = encoder.open(self._sink)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"cannot write ({describe(error)})",
                "Check the free space and permissions there.",
                place=self.path,
            ) from error

    @property
    def size(self) -> int:
        """At least what the file would take if closed now."""
        self._encoding.wait()
        return (
            int(self._sink.tell()) + self.encoder.footer_bytes + self.groups * self.encoder.group_footer_bytes
        )

    @property
    def bytes_per_row(self) -> float:
        """What the last row group took."""
        self._encoding.wait()
        return self._bytes_per_row

    def _encode(self, batch: Episodes) -> None:
        with self._in_use, self._writing():
            before = self._sink.tell()
            self.encoder.write(self._writer, batch)
            self._bytes_per_row = (self._sink.tell() - before) / batch.num_steps
            self._follower.follow(self._sink.tell())

    def write(self, batch: Episodes, stats: EpisodeStats) -> None:
        self._encoding.wait()
        expected_bytes = self._bytes_per_row * batch.num_steps
        if self._overlap and expected_bytes >= _OVERLAP_BYTES:
            self._encoding.start(lambda: self._encode(batch))
        else:
            self._encode(batch)
        totals = stats.add(batch)
        self.groups += 1
        self.partial_pieces += len(batch) - totals.episodes
        self.statistics = merged(self.statistics, statistics_of(batch))
        self.totals += totals
        if (begins := batch.first_t == 0).any():
            smallest = pc.min(batch.id_column if begins.all() else batch.id_column.filter(begins)).as_py()
            self.first_id = min(filter(None, (self.first_id, smallest)), default=None)

    def finish(self) -> FileRecord:
        self._encoding.wait()
        with self._writing():
            self._writer.close()
            self._sink.close()
            checksum, size = self._follower.finish()
        self.target.upload(self.path)
        return FileRecord(
            self.target.name,
            size,
            checksum,
            self.totals,
            self.first_id,
            self.groups,
            self.partial_pieces,
            self.statistics,
        )

    def discard(self) -> None:
        for step in (self._writer.close, self._sink.close, lambda: os.unlink(self.path)):
            # The failure that led here is the one to tell.
            with self._in_use, contextlib.suppress(OSError, pa.ArrowException):
                step()
