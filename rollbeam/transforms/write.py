"""The transforms that flatten episodes, and write them exactly once to a dataset or an export."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import apache_beam as beam
import cloudpickle
import pyarrow as pa
from apache_beam.transforms.window import GlobalWindows

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.transitions import from_transitions, to_transitions_with_media
from rollbeam.errors import UsageError
from rollbeam.io.export.publish import ExportTarget
from rollbeam.io.export.writer import ExportOptions
from rollbeam.io.sources.registry import writer_class
from rollbeam.io.storage.location import Location, PathLike, StorageOptions
from rollbeam.pipelines.executors.beam import Collect, Spread, WorkerFn, measured, wiring_of
from rollbeam.pipelines.options import export_options, write_options
from rollbeam.pipelines.write import Append, Export
from rollbeam.transforms.streaming.write import WriteStream


class ToTransitions(beam.PTransform):
    """Flattens episodes into rows.

    Input: `Episodes`. Output: a `pyarrow.RecordBatch` for each, with the dataset's columns and, in its
    schema's metadata, their spaces. It has no side effects, so running again changes nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self.with_input_types(Episodes).with_output_types(pa.RecordBatch)

    def expand(self, episodes: beam.PCollection) -> beam.PCollection:
        return episodes | "ToRows" >> beam.Map(to_transitions_with_media)


def _commit(receipts: list[Any], append: Append, run: str | None) -> dict[str, Any]:
    with measured():
        return append.commit(receipts, run)


class WriteTransitions(beam.PTransform):
    """Appends rows to a dataset, which it makes if need be.

    Input: `ToTransitions`' record batches, in any order. Output: a dict for each commit that says what was
    written, with the keys of `rollbeam record --json`.

    Each row lands once, however often the runner retries. Bounded input makes one commit, so a job that
    fails adds nothing. Unbounded input makes one for each file; see docs/streams.md.
    A step that the dataset has already is dropped, so running the pipeline again adds nothing. One that it
    has with other values fails a bounded write, and is set aside in a stream.
    The arguments not listed here are those of `rollbeam.write`.

    Args:
        path: The dataset, local or in a cloud store.
        key: For bounded rows whose ids are random: a name for this write, so that it lands only once.
        max_file_seconds: How long a row of an unbounded input waits for its file to fill.
        shards: How many files an unbounded input fills at once, each on one core.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        key: str | None = None,
        max_rows_per_file: int | None = None,
        max_file_size: int | str | None = None,
        max_file_seconds: float = 300.0,
        shards: int = 1,
        compress: Mapping[str, str] | None = None,
        layout: str = "full",
        images: str = "auto",
        tags: Mapping[str, str] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__()
        self._append = Append(
            Location.of(path, storage_options), write_options(locals()), "WriteTransitions", key
        )
        self._streaming = WriteStream(self._append.root, self._append.options, max_file_seconds, shards)
        self.with_input_types(pa.RecordBatch).with_output_types(dict[str, Any])

    def expand(self, rows: beam.PCollection) -> beam.PCollection:
        if not rows.is_bounded:
            if self._append.key is not None:
                raise UsageError("a key is for bounded rows", "Give a stream's episodes ids of their own.")
            return rows | self._streaming
        return (
            rows
            | beam.WindowInto(GlobalWindows())
            | "ToEpisodes" >> beam.Map(from_transitions)
            | "Stage" >> beam.ParDo(WorkerFn(self._append.worker)).with_output_types(Any)
            | Collect()
            | "Commit" >> beam.Map(_commit, self._append, wiring_of(rows.pipeline).run_key())
        )


def _plan(receipts: Any, export: Export) -> Any:
    return [cloudpickle.dumps(task) for task in export.plan(receipts)]


def _build(task: Any, export: Export) -> Any:
    return cloudpickle.dumps(export.builder.write(pickle.loads(task)))


def _combine(shards: Any, export: Export) -> Any:
    return export.combine(map(pickle.loads, shards))


def _publish(built: Any, options: ExportOptions) -> dict[str, Any]:
    return ExportTarget(options).publish_and_clear(built)


class WriteEpisodes(beam.PTransform):
    """Writes a snapshot of episodes for RLlib, Minari, D4RL's readers, TensorFlow Datasets, or as JSON Lines.

    Input: `Episodes`, bounded, with their pieces in any order. Output: one dict that says what was written,
    with the keys of `rollbeam record --to FORMAT --json`.

    Each row is written once, however often the runner retries, and a job that fails publishes nothing.
    Running the pipeline again after it has succeeded fails at its start, because `path` exists.

    Args:
        path: A new folder or, if it ends in the format's suffix, file; local or in a cloud store.
        format: "rllib-rows", "rllib-episodes", "minari", "d4rl", "rlds", "lerobot" or "jsonl".
        max_rows_per_file: Never exceeded. Refused for the formats that have one file.
        max_file_size: Bytes, or text such as "64MB". Likewise; 256 MiB by default.
        pack: For "rllib-rows", the columns to write as RLlib's packed cells.
        fps: For "lerobot", the steps in a second, if the source does not say.
        format_options: The format's own options.
        tags: Constant text columns to add.
        storage_options: For fsspec.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        format: str,
        max_rows_per_file: int | None = None,
        max_file_size: int | str | None = None,
        pack: Sequence[str] = (),
        fps: float | None = None,
        format_options: Mapping[str, Any] | None = None,
        tags: Mapping[str, str] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__()
        writer_class(format)  # It refuses our own format too, which WriteTransitions writes.
        self._options = export_options(format, Location.of(path, storage_options), locals())
        self.with_input_types(Episodes).with_output_types(dict[str, Any])

    def expand(self, episodes: beam.PCollection) -> beam.PCollection:
        assert self._options is not None
        export = Export(self._options)
        return (
            episodes
            | beam.WindowInto(GlobalWindows())
            | "Stage" >> beam.ParDo(WorkerFn(export.worker)).with_output_types(Any)
            | Collect()
            | "Plan" >> beam.FlatMap(_plan, export)
            | Spread()
            | "Build" >> beam.Map(_build, export)
            | "CollectShards" >> Collect()
            | "Combine" >> beam.Map(_combine, export)
            # It fixes the next step's input, so that a retry never needs the rows that that step removes.
            | "KeepBuilt" >> beam.Reshuffle()
            | "Publish" >> beam.Map(_publish, self._options)
        )
