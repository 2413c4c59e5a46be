"""Writing episodes in other projects' formats."""

from collections.abc import Mapping, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from rollbeam.episodes.batch import Episodes
from rollbeam.io.exports.options import ExportOptions
from rollbeam.io.exports.snapshot import ExportTarget
from rollbeam.io.formats.registry import writer_class
from rollbeam.io.storage import Location, PathLike, StorageOptions
from rollbeam.pipelines.executors.beam import Collect, WorkerFn
from rollbeam.pipelines.options import export_options
from rollbeam.pipelines.write import Export


def _build(receipts: Any, export: Export) -> Any:
    return export.build(receipts)


def _publish(built: Any, options: ExportOptions) -> dict[str, Any]:
    return ExportTarget(options).publish_and_clear(built)


class WriteEpisodes(beam.PTransform):
    """Writes a snapshot of episodes for RLlib, Minari, D4RL's readers, or as JSON Lines.

    Input: `Episodes`, bounded, with their pieces in any order. Output: one dict that says what was written,
    with the keys of `rollbeam record --to FORMAT --json`.

    Each row is written once, however often the runner retries, and a job that fails publishes nothing.
    Running the pipeline again after it has succeeded fails at its start, because `path` exists.

    Args:
        path: A new folder or, if it ends in the format's suffix, file; local or in a cloud store.
        format: "rllib-rows", "rllib-episodes", "minari", "d4rl" or "jsonl".
        max_rows_per_file: Never exceeded. Refused for the formats that have one file.
        max_file_size: Bytes, or text such as "64MB". Likewise; 256 MiB by default.
        pack: For "rllib-rows", the columns to write as RLlib's packed cells.
        format_options: Options of a format that a plug-in adds.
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
            | "Build" >> beam.Map(_build, export)
            # It fixes the next step's input, so that a retry never needs the rows that that step removes.
            | "KeepBuilt" >> beam.Reshuffle()
            | "Publish" >> beam.Map(_publish, self._options)
        )
