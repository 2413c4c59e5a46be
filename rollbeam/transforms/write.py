"""Flattening episodes and writing the rows exactly once."""

from collections.abc import Mapping
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.transforms.window import GlobalWindows

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.transitions import from_transitions, to_transitions
from rollbeam.io.storage import Location, PathLike, StorageOptions
from rollbeam.pipelines.executors.beam import Collect, WorkerFn, measured, wiring_of
from rollbeam.pipelines.options import write_options
from rollbeam.pipelines.write import Append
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


def _commit(receipts: list[Any], append: Append, run: str | None) -> dict[str, Any]:
    with measured():
        return append.commit(receipts, run)


class WriteTransitions(beam.PTransform):
    """Appends rows to a dataset, which it makes if need be.

    Input: `ToTransitions`' record batches, in any order. Output: a dict for each commit that says what was
    written, with the keys of `rollbeam record --json`.

    Each row lands once, however often the runner retries. Bounded input makes one commit, so a job that
    fails adds nothing. Unbounded input makes one for each file; docs/streams.md says on which runners.
    Running the pipeline again appends again; `rollbeam record` and `convert` are the ones that skip.
    The arguments not listed here are those of `rollbeam.write`.

    Args:
        path: The dataset, local or in a cloud store.
        max_file_seconds: How long a row of an unbounded input waits for its file to fill.
        shards: How many files an unbounded input fills at once, each on one core.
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
        self._append = Append(Location.of(path, storage_options), write_options(locals()), "WriteTransitions")
        self._streaming = WriteStream(self._append.root, self._append.options, max_file_seconds, shards)
        self.with_input_types(pa.RecordBatch).with_output_types(dict[str, Any])

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        if not rows.is_bounded:
            return rows | self._streaming
        return (
            rows
            | beam.WindowInto(GlobalWindows())
            | "ToEpisodes" >> beam.Map(from_transitions)
            | "Stage" >> beam.ParDo(WorkerFn(self._append.worker)).with_output_types(Any)
            | Collect()
            | "Commit" >> beam.Map(_commit, self._append, wiring_of(rows.pipeline).run_key())
        )
