"""Writing batches to finished files under `_staging/`, with a receipt that lists them."""

import contextlib
import hashlib
import os
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import BATCH_BYTES, Episodes, concat
from rollbeam.episodes.columns import leaf_columns, misfit
from rollbeam.episodes.expressions.facts import Statistics, merged, statistics_of
from rollbeam.episodes.gather import Gatherer
from rollbeam.episodes.schema import RowSchema
from rollbeam.errors import DataError, StorageError, describe
from rollbeam.io.concurrency import BackgroundTask
from rollbeam.io.dataset.data_file import with_next_observations
from rollbeam.io.dataset.data_file_writer import DataFileWriter
from rollbeam.io.dataset.identity import StepRule
from rollbeam.io.dataset.images.cells import image_leaves
from rollbeam.io.dataset.log import STAGING
from rollbeam.io.dataset.metadata import FileRecord, Json, LogState, later_next_t
from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.dataset.rolling import RollingPolicy, parquet_bytes
from rollbeam.io.dataset.stats import EpisodeStats, Totals
from rollbeam.io.dataset.traces import Replaced
from rollbeam.io.sources.contract import Notes
from rollbeam.io.storage.location import Location

_FOLLOW_BYTES = 4 << 20
# Encoding takes time by the bytes stored. Below this, a thread costs more than it saves.
_OVERLAP_BYTES = 1 << 20
# Decoded. Readers take a row group, or a segment of one, at a time, so this bounds their memory and ours.
ROW_GROUP_BYTES = BATCH_BYTES
# Fetching or continuing one episode decodes all the ids of its row group.
_GROUP_EPISODES = 1 << 16
# Tiny batches cost far more memory than their rows, so this many are merged into one.
_MOST_PENDING = 256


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

    def __init__(
        self, target: Location, encoder: DataFileWriter, max_bytes: int, *, overlap: bool = False
    ) -> None:
        self.target, self.encoder, self._max_bytes = target, encoder, max_bytes
        self._overlap, self._encoding = overlap, BackgroundTask()
        self._in_use = threading.Lock()  # Closing a Parquet writer in mid-write would crash the process.
        self._bytes_per_row = 0.0
        folder = target.parent.url if target.is_local else tempfile.gettempdir()
        self.path = os.path.join(folder, f"{target.name}.partial")
        self.totals = Totals()
        self.first_id: str | None = None
        self.groups = self.partial_pieces = 0
        self.statistics: Statistics = {}
        self._has_received_actions = False
        self._columns, self._gaps = 0, set[str]()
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
        return self._size()

    def _size(self) -> int:
        footer = self.encoder.footer_bytes + self._writer.row_groups * self.encoder.group_footer_bytes
        return int(self._sink.tell()) + footer + self._writer.bytes_to_come

    @property
    def bytes_per_row(self) -> float:
        """What the last row group took."""
        self._encoding.wait()
        return self._bytes_per_row

    def _encode(self, batch: Episodes) -> None:
        with self._in_use, self._writing():
            writer = self._writer
            before, rows_before, held_before = self._sink.tell(), writer.rows_written, writer.held_bytes
            self.encoder.write(writer, batch)
            if 2 * writer.bytes_to_come > self._max_bytes - self._size():  # Too rough so near the limit.
                writer.flush()
            if rows := writer.rows_written - rows_before:
                self._bytes_per_row = (self._sink.tell() - before) / rows
            elif not rows_before:
                self._bytes_per_row = (writer.held_bytes - held_before) / batch.num_steps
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
        self._has_received_actions = not batch.spec.actions_as_logged
        self._columns = len(batch.columns)
        for name, column in zip(batch.columns, batch.steps.columns, strict=True):
            self._gaps.update(
                ".".join(path) for path, leaf in leaf_columns(column, (name,)) if leaf.null_count
            )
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
            encoding=self.encoder.encoding,
            has_received_actions=self._has_received_actions,
            columns=self._columns,
            gaps=sorted(self._gaps),
            features=self.encoder.features,
        )

    def discard(self) -> None:
        for step in (self._writer.close, self._sink.close, lambda: os.unlink(self.path)):
            # The failure that led here is the one to tell.
            with self._in_use, contextlib.suppress(OSError, pa.ArrowException):
                step()


@dataclass
class Receipt:
    """The files of one attempt at some whole work items. It is committed whole or not at all."""

    files: list[FileRecord] = field(default_factory=list)
    stats: EpisodeStats = field(default_factory=EpisodeStats)
    schema: RowSchema | None = None
    work: list[str] = field(default_factory=list)
    sources: dict[str, Json] = field(default_factory=dict)
    notes: Notes = field(default_factory=Notes)
    passed_over: dict[str, int] = field(default_factory=dict)
    named_ids: bool = False  # The ids may be in the dataset, so the commit merges the rows with it.
    rules: dict[str, StepRule] = field(default_factory=dict)  # By the prefix of ids, or "" for all others.
    traces: list[bytes] = field(default_factory=list)
    replaced: Replaced = field(default_factory=Replaced)

    @classmethod
    def merged(cls, receipts: Iterable["Receipt"]) -> "Receipt":
        whole = cls()
        for receipt in receipts:
            whole.merge(receipt)
        return whole

    @staticmethod
    def distinct(receipts: Iterable["Receipt"]) -> list["Receipt"]:
        """Each once, though a runner may deliver it twice."""
        return list({tuple(file.staged for file in each.files): each for each in receipts}.values())

    def merge(self, other: "Receipt") -> None:
        self.files += other.files
        self.stats.merge(other.stats)
        if other.schema is not None:
            self.schema = (
                other.schema if self.schema is None else self.schema.widened(other.schema, exact=True)
            )
        self.work += other.work
        self.sources.update(other.sources)
        later_next_t(self.passed_over, other.passed_over)
        self.notes.merge(other.notes)
        self.named_ids |= other.named_ids
        for prefix, rule in other.rules.items():
            self.add_rule(prefix, rule)
        self.traces += other.traces
        self.replaced.merge(other.replaced)

    def add_rule(self, prefix: str, rule: StepRule) -> None:
        """Where sources disagree, the strictest rule holds: steps are what their `t` says."""
        self.rules[prefix] = rule if self.rules.get(prefix, rule) == rule else StepRule()


def appending(options: WriteOptions, state: LogState) -> WriteOptions:
    """The options for adding to a dataset. If all its images are raw, its readers may know no other kind."""
    if state.schema is None or not state.files or not image_leaves(state.schema.spec):
        return options
    is_raw = all((file.encoding or {}).get("images") != "auto" for file in state.files)
    return replace(options, images="raw") if is_raw else options


def check_cells(batch: Episodes) -> None:
    """Refuse rows whose cells do not fit their column's space, which nobody could read back."""
    for name in batch.columns:
        if (space := batch.spec.space(name)) is not None and (fault := misfit(batch.steps[name], space)):
            row, cause = fault
            step = batch.slice_rows(row, row + 1)
            raise DataError(
                cause,
                "Change such a column with Episodes.replace, which changes its space too.",
                place=f"episode {step.ids[0]}, step {step.first_t[0]}, column {name!r}",
            )


def check_tags(batch: Episodes, tags: Mapping[str, str]) -> None:
    for key in tags:
        if key in batch.columns and not pa.types.is_string(batch.steps[key].type):
            raise DataError(f"tag {key!r} would replace a column of the rows", "Give it another name.")


def tagged(batch: Episodes, tags: Mapping[str, str]) -> Episodes:
    check_tags(batch, tags)
    for key, value in tags.items():
        batch = batch.with_column(key, pa.repeat(value, batch.num_steps))
    return batch


class StagingWriter:
    """Writes batches to rotated files. Nothing is visible in the dataset until the receipt is committed.

    Pieces may come in any order: an episode is held back until it is whole or `finish` is called, so that
    its rows are contiguous in each file. With `overlap`, rows are encoded on a thread while the caller
    makes the next ones. With `on_file`, each file is handed over with a receipt of its own once it is full.
    Without `gather`, pieces are written as they come.
    """

    def __init__(
        self,
        root: Location,
        options: WriteOptions,
        schema: RowSchema | None,
        *,
        find_breaks: bool = False,
        overlap: bool = False,
        gather: bool = True,
        on_file: Callable[[Receipt], None] | None = None,
    ) -> None:
        self._root, self._options, self._schema, self._overlap = root, options, schema, overlap
        self._policy, self._on_file = RollingPolicy.of(options), on_file
        self.receipt = Receipt(stats=EpisodeStats(find_breaks))
        self._gatherer, self._gather = Gatherer(cut=True, repeats=True), gather
        self._pending: list[Episodes] = []
        self._pending_rows = self._pending_bytes = 0
        self._encoder: DataFileWriter | None = None
        self._file: OpenFile | None = None
        self._last_file_bytes_per_row = 0.0

    @property
    def _stored_bytes_per_row(self) -> float:
        return self._file.bytes_per_row if self._file else self._last_file_bytes_per_row

    @property
    def _file_rows(self) -> int:
        return self._file.totals.steps if self._file else 0

    @property
    def waiting_rows(self) -> int:
        """Rows of episodes that are held back because they are not whole yet."""
        return self._gatherer.waiting_steps

    @property
    def buffered_rows(self) -> int:
        """Rows taken in and not yet in a finished file."""
        return self.waiting_rows + self._pending_rows + self._file_rows

    def write(self, batch: Episodes) -> None:
        if not len(batch):
            return
        batch = tagged(batch, self._options.tags)
        if self._gather:  # Stored rows are written again as they are, so that bad ones can be deleted.
            check_cells(batch)
        self._admit(batch.schema)
        for ready in self._gatherer.add(batch) if self._gather else [batch]:
            self._queue(ready)

    def finish(self) -> Receipt:
        """Write the tail and hand over all files so far. The writer can then be used again."""
        for unfinished in self._gatherer.drain():
            self._queue(unfinished)
        self._flush()
        self._rotate()
        return self._take_receipt()

    def discard(self) -> None:
        """Remove what was written since the last `finish`, as far as the store allows."""
        if self._file is not None:
            self._file.discard()
            self._file = None
        with contextlib.suppress(StorageError):  # What stays is unreferenced, and `clean` takes it.
            while self.receipt.files:
                (self._root / STAGING / self.receipt.files.pop().staged).delete()

    def _admit(self, schema: RowSchema) -> None:
        try:
            widened = (self._schema or schema.select(())).widened(schema)
        except DataError as error:
            raise DataError(error, place=self._root) from error
        if widened != self._schema:
            self._schema, self._encoder = widened, None

    def _queue(self, batch: Episodes) -> None:
        self._pending.append(batch)
        self._pending_rows += batch.num_steps
        self._pending_bytes += batch.nbytes
        is_due = self._on_file is not None and self._file_rows + self._pending_rows >= self._policy.max_rows
        if is_due or self._gatherer.steps_to_come or self._pending_bytes >= ROW_GROUP_BYTES * 3 // 4:
            self._flush()
        elif len(self._pending) >= _MOST_PENDING:
            self._pending = [concat([self._conformed(batch) for batch in self._pending])]

    def _conformed(self, batch: Episodes) -> Episodes:
        assert self._schema is not None
        try:
            return batch.conformed(self._schema)
        except DataError as error:
            raise DataError(error, place=self._root) from error

    def _flush(self) -> None:
        if not self._pending:
            return
        rows = concat([self._conformed(batch) for batch in self._pending]).joined()
        rows = with_next_observations(rows)
        self._pending, self._pending_rows, self._pending_bytes = [], 0, 0
        if self._encoder is None or not self._encoder.suits(rows):
            self._rotate()
            self._encoder = DataFileWriter(rows, self._options)
        start = 0
        while start < rows.num_steps:
            start += self._write_group(rows, start, self._encoder)

    def _write_group(self, rows: Episodes, start: int, encoder: DataFileWriter) -> int:
        """Write as many rows from `start` as suit the current file, or rotate. Returns how many."""
        left = rows.num_steps - start
        group_rows = max(1, 2 * ROW_GROUP_BYTES * rows.num_steps // rows.nbytes)
        last = min(int(np.searchsorted(rows.offsets, start)) + _GROUP_EPISODES, len(rows))
        wanted = min(int(rows.offsets[last]) - start, group_rows)
        count = self._rows_that_fit(rows, start, wanted, encoder)
        full = count < wanted
        # The episode that the group would end in: it goes to a new file if that keeps it in one piece.
        piece = int(np.searchsorted(rows.offsets, start + min(count, left - 1), "right")) - 1
        begins = int(rows.offsets[piece]) - start
        to_come = self._gatherer.steps_to_come if piece == len(rows) - 1 else 0
        ends = int(rows.offsets[piece + 1]) - start + to_come
        if begins >= 0 and rows.first_t[piece] == 0 and (begins or self._file) and ends > count:
            size = (self._file.size if self._file else 0) + ends * self._stored_bytes_per_row
            if full or not self._policy.holds(self._file_rows + ends, size):
                count, full = begins, True
            elif begins and count < left:
                count = begins
        elif begins > 0 and count < left:
            count = begins
        if count or self._file is None:
            count = max(count, 1)
            if self._file is None:
                target = self._root / STAGING / f"{uuid.uuid4().hex}.staged"
                self._file = OpenFile(target, encoder, self._policy.max_bytes, overlap=self._overlap)
            self._file.write(rows.slice_rows(start, start + count), self.receipt.stats)
        if full or self._file_rows == self._policy.max_rows:
            self._rotate()
        return count

    def _rows_that_fit(self, rows: Episodes, start: int, count: int, encoder: DataFileWriter) -> int:
        def measure(count: int, room: float) -> float:
            if (guess := count * self._stored_bytes_per_row) > 2 * room and count > 1:
                return guess / 2  # So that small files do not each encode all the remaining rows.
            some = rows.slice_rows(start, start + count)
            nbytes = some.nbytes + encoder.footer_bytes
            return parquet_bytes(nbytes, room, lambda: encoder.file_size(some) - encoder.footer_bytes)

        size = self._file.size if self._file else encoder.footer_bytes
        return self._policy.rows_that_fit(count, self._file_rows, size, measure)

    def _rotate(self) -> None:
        if self._file is not None:
            self._last_file_bytes_per_row = self._file.bytes_per_row
            self.receipt.files.append(self._file.finish())
            self._file = None
            if self._on_file is not None:
                self._on_file(self._take_receipt())

    def _take_receipt(self) -> Receipt:
        receipt, self.receipt = self.receipt, Receipt(stats=EpisodeStats(self.receipt.stats.find_breaks))
        receipt.schema = self._schema if receipt.files else None
        return receipt
