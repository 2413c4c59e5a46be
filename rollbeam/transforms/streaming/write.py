"""Writing an unbounded stream of rows: hold them in state, stage a file, pass a checkpoint, commit."""

# Beam finds state and timers in the defaults of arguments.
# ruff: noqa: B008

import logging
import time
import zlib
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.metrics import Metrics
from apache_beam.transforms.timeutil import TimeDomain
from apache_beam.transforms.userstate import BagStateSpec, ReadModifyWriteStateSpec, TimerSpec, on_timer
from apache_beam.transforms.window import GlobalWindows

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.transitions import from_transitions
from rollbeam.errors import UsageError
from rollbeam.io.dataset.destination import SkippedList, open_destination
from rollbeam.io.dataset.log import CommitLog
from rollbeam.io.dataset.options import WriteOptions, checked_seconds
from rollbeam.io.dataset.rolling import PendingFile
from rollbeam.io.dataset.writer import Receipt, StagingWriter, appending
from rollbeam.io.storage.location import Location
from rollbeam.pipelines.executors.beam import METRICS_NAMESPACE, BeamMetrics, measured
from rollbeam.pipelines.write import Append
from rollbeam.transforms.streaming.bundling import END_OF_TIME, LargeBag, ShuffleFn

_logger = logging.getLogger(__name__)


def _keyed(rows: pa.RecordBatch, shards: int) -> Iterator[tuple[int, Episodes]]:
    if len(rows):
        batch = from_transitions(rows)
        yield zlib.crc32(batch.id_column[0].as_py().encode()) % shards, batch


class _DatasetFn(beam.DoFn):
    """Keeps the log open, since opening it costs more as it grows."""

    def __init__(self, root: Location, options: WriteOptions) -> None:
        super().__init__()
        self._root, self._options = root, options
        self._log: CommitLog | None = None

    def current_log(self) -> CommitLog:
        self._log = self._log or open_destination(self._root)
        self._log.refresh()
        return self._log


class _StageFn(_DatasetFn):
    _PENDING = ReadModifyWriteStateSpec("pending", beam.coders.PickleCoder())
    _HELD = BagStateSpec("held", beam.coders.BytesCoder())
    # By the clock, so that neither late rows nor a stuck watermark decide when files are cut.
    _OLD = TimerSpec("old", TimeDomain.REAL_TIME)
    _DRAINED = TimerSpec("drained", TimeDomain.WATERMARK)

    def __init__(self, root: Location, options: WriteOptions, seconds: float) -> None:
        super().__init__(root, options)
        self._seconds = seconds

    def process(
        self,
        element: tuple[int, Episodes],
        state: Any = beam.DoFn.StateParam(_PENDING),
        held: Any = beam.DoFn.StateParam(_HELD),
        old: Any = beam.DoFn.TimerParam(_OLD),
        drained: Any = beam.DoFn.TimerParam(_DRAINED),
    ) -> Iterator[tuple[int, Any]]:
        rest, pending = element[1], state.read() or PendingFile()
        while True:
            if count := pending.rows_that_fit(rest, self._options):
                if not pending.rows:
                    old.set(time.time() + self._seconds)
                    drained.set(END_OF_TIME)
                part = rest.slice_rows(0, count)
                LargeBag(held).add(encoded := part.to_bytes("zstd"))
                pending.add(part, len(encoded))
            if count < rest.num_steps or pending.rows == self._options.max_rows_per_file:
                receipt = self._stage(pending, held)
                pending = PendingFile(shrinkage=sum(file.bytes for file in receipt.files) / pending.nbytes)
                yield 0, receipt
            if count == rest.num_steps:
                break
            rest = rest.slice_rows(count, rest.num_steps)
        Metrics.distribution(METRICS_NAMESPACE, "buffered_rows").update(pending.rows)
        state.write(pending)

    @on_timer(_OLD)  # type: ignore[untyped-decorator]
    def rotate(
        self, state: Any = beam.DoFn.StateParam(_PENDING), held: Any = beam.DoFn.StateParam(_HELD)
    ) -> Iterator[tuple[int, Any]]:
        if (pending := state.read()) and pending.rows:
            yield 0, self._stage(pending, held)
            state.write(PendingFile(shrinkage=pending.shrinkage))

    @on_timer(_DRAINED)  # type: ignore[untyped-decorator]
    def drain(
        self, state: Any = beam.DoFn.StateParam(_PENDING), held: Any = beam.DoFn.StateParam(_HELD)
    ) -> Iterator[tuple[int, Any]]:
        yield from self.rotate(state, held)

    def _stage(self, pending: PendingFile, held: Any) -> Receipt:
        with measured():
            state = self.current_log().state
            writer = StagingWriter(
                self._root, appending(pending.applicable(self._options), state), state.schema
            )
            try:
                for encoded in LargeBag(held).read():
                    writer.write(Episodes.from_bytes(encoded))
                receipt = writer.finish()
            except BaseException:
                writer.discard()
                raise
        held.clear()
        BeamMetrics().wrote(receipt)
        return receipt


class _CommitFn(_DatasetFn):
    """One commit for each receipt, so that it does not matter how a retry groups them."""

    def process(self, receipt: Any) -> Iterator[dict[str, Any]]:
        append, skipped = Append(self._root, self._options, "WriteTransitions"), SkippedList(self._root)
        with measured():
            summary = append.commit([receipt], log=self.current_log(), on_conflict=skipped.save_conflicts)
        if skipped.saved:
            summary["warnings"].append(
                f"Steps that contradict the dataset are set aside: see {skipped.location}."
            )
            _logger.warning("%s", summary["warnings"][-1])
        yield summary


class WriteStream(beam.PTransform):
    """Writes rows file by file, when the input of `WriteTransitions` is unbounded."""

    def __init__(self, root: Location, options: WriteOptions, max_file_seconds: float, shards: int) -> None:
        super().__init__()
        if type(shards) is not int or shards < 1:
            raise UsageError(f"shards is {shards!r}", "Give a whole number of at least 1.")
        self._root, self._options, self._shards = root, options, shards
        self._seconds = checked_seconds(max_file_seconds, "max_file_seconds")

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        stage = _StageFn(self._root, self._options, self._seconds)
        return (
            rows
            | beam.WindowInto(GlobalWindows())
            | "Shard" >> beam.FlatMap(_keyed, self._shards)
            | "Stage" >> beam.ParDo(stage).with_output_types(tuple[int, Any])
            | "Checkpoint" >> beam.ParDo(ShuffleFn())
            | "Commit" >> beam.ParDo(_CommitFn(self._root, self._options))
        )
