"""Flattening episodes and writing the rows exactly once."""

from collections.abc import Iterator, Mapping
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.metrics import Metrics
from apache_beam.transforms.window import GlobalWindows

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.transitions import from_transitions, to_transitions
from rollbeam.io.commit import Committer
from rollbeam.io.commit_once import as_one, commit_once
from rollbeam.io.destination import open_destination
from rollbeam.io.log import CommitLog
from rollbeam.io.storage import Location, PathLike, StorageOptions
from rollbeam.io.write_options import WriteOptions
from rollbeam.io.writer import Receipt, StagingWriter
from rollbeam.report.summaries import write_summary
from rollbeam.transforms.dask_checks import run_id
from rollbeam.transforms.metrics import METRICS_NAMESPACE, count_written, measured
from rollbeam.transforms.spread import Collect
from rollbeam.transforms.write_stream import WriteStream


class ToTransitions(beam.PTransform):
    """Flattens episodes into rows.

    Input: `Episodes`. Output: a `pyarrow.RecordBatch` for each, with the dataset's columns and, in its
    schema's metadata, their spaces. It has no side effects, so running again changes nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self.with_input_types(Episodes).with_output_types(pa.RecordBatch)

    def expand(self, episodes: beam.PCollection) -> beam.PCollection:
        return episodes | beam.Map(to_transitions)


class StagingFn(beam.DoFn):
    """Stages a bundle's rows and emits its receipt. The runner passes on one attempt's receipt only."""

    overlaps = False  # Encoding on a thread pays only when the step also makes the rows.

    def __init__(self, root: Location, options: WriteOptions, *, find_breaks: bool = False) -> None:
        super().__init__()
        self._root, self._options, self._find_breaks = root, options, find_breaks
        self._writer: StagingWriter | None = None

    def writer(self) -> StagingWriter:
        """Not a property: Beam reads every attribute of a DoFn as it builds the graph."""
        if self._writer is None:
            schema = open_destination(self._root).state.schema
            self._writer = StagingWriter(
                self._root, self._options, schema, find_breaks=self._find_breaks, overlap=self.overlaps
            )
        return self._writer

    def start_bundle(self) -> None:
        self.teardown()

    def write(self, batch: Episodes) -> None:
        with measured():
            self.writer().write(batch)
        Metrics.distribution(METRICS_NAMESPACE, "buffered_rows").update(self.writer().buffered_rows)

    def finish_bundle(self) -> Iterator[Any]:
        with measured():
            receipt = Receipt() if self._writer is None else self._writer.finish()
        self._writer = None
        count_written(receipt)
        yield GlobalWindows.windowed_value(receipt)

    def teardown(self) -> None:
        # Only a failed bundle leaves a writer behind.
        if self._writer is not None:
            self._writer.discard()
            self._writer = None


class _StageRowsFn(StagingFn):
    def process(self, rows: pa.RecordBatch) -> None:
        self.write(from_transitions(rows))


def _commit(receipts: list[Any], root: Location, options: WriteOptions, run: str | None) -> dict[str, Any]:
    with measured():
        log = CommitLog(root)
        committer = Committer(log, {"command": "WriteTransitions", **options.origin})
        outcome = commit_once(committer, log, as_one(receipts), run) if run else None
        if outcome is None or outcome.dropped:  # Dropped rows make this raise.
            outcome = committer.commit_all(receipts)
    return write_summary(root, outcome)


class WriteTransitions(beam.PTransform):
    """Appends rows to a dataset, which it makes if need be.

    Input: `ToTransitions`' record batches, in any order. Output: a dict for each commit that says what was
    written, with the keys of `rollbeam record --json`.

    Each row lands once, however often the runner retries. Bounded input makes one commit, so a job that
    fails adds nothing. Unbounded input makes one for each file; docs/streams.md says on which runners.
    Running the pipeline again appends again; `rollbeam record` and `convert` are the ones that skip.

    Args:
        path: The dataset, local or in a cloud store.
        max_rows_per_file: Never exceeded.
        max_file_size: Bytes, or text such as "64MB". Only a single larger row exceeds it. 256 MiB by default.
        max_file_seconds: How long a row of an unbounded input waits for its file to fill.
        shards: How many files an unbounded input fills at once, each on one core.
        compress: `CODEC` or `CODEC:LEVEL` by column; "*" sets the default, which is zstd.
        layout: "compact" leaves out each `new_obs` that the next row's `obs` repeats.
        tags: Constant text columns to add.
        storage_options: For fsspec.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        max_rows_per_file: int | None = None,
        max_file_size: int | str | None = None,
        max_file_seconds: float = 300.0,
        shards: int = 1,
        compress: Mapping[str, str] | None = None,
        layout: str = "full",
        tags: Mapping[str, str] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__()
        self._root = Location.of(path, storage_options)
        self._options = WriteOptions.create(
            max_rows_per_file=max_rows_per_file,
            max_file_size=max_file_size,
            compress=compress,
            layout=layout,
            tags=tags,
        )
        self._streaming = WriteStream(self._root, self._options, max_file_seconds, shards)
        self.with_input_types(pa.RecordBatch).with_output_types(dict[str, Any])

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        if not rows.is_bounded:
            return rows | self._streaming
        return (
            rows
            | beam.WindowInto(GlobalWindows())
            | "Stage" >> beam.ParDo(_StageRowsFn(self._root, self._options)).with_output_types(Any)
            | Collect()
            | "Commit" >> beam.Map(_commit, self._root, self._options, run_id(rows.pipeline))
        )
