"""Reading logged episodes in a pipeline."""

import logging
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam

from rollbeam.episodes.batch import Episodes
from rollbeam.io.formats.contract import Notes
from rollbeam.io.listing import source_roots
from rollbeam.io.sources import SourceReader
from rollbeam.io.storage import PathLike, StorageOptions
from rollbeam.pipelines.executors.beam import Spread, run_phases
from rollbeam.pipelines.options import read_options
from rollbeam.pipelines.reading import ReadState, reading_phases
from rollbeam.report.summaries import note_warnings

_logger = logging.getLogger(__name__)


def _log(notes: Notes) -> None:
    for warning in [*notes.skipped, *note_warnings(notes)]:
        _logger.warning("%s", warning)


def _start(run: str) -> ReadState:
    return ReadState()


def _work(pickled: Any) -> Any:
    state: ReadState = pickle.loads(pickled)
    _log(state.notes)
    return state.work


def _read(work: Any, reader: SourceReader) -> Iterator[Episodes]:
    yield from reader.read(work, notes := Notes())
    _log(notes)


class ReadEpisodes(beam.PTransform):
    """Reads a dataset, or logs in any format that `rollbeam convert` reads.

    Input: the pipeline. Output: `Episodes`. An episode that spans files or batches comes as pieces, in no
    fixed order; `WriteTransitions` and `Evaluate` put them together.

    Nothing is written. Running again reads everything that is there by then. Warnings go to the log.
    `source` is a file or folder, or a list of them. The other arguments are those of `rollbeam.convert`.
    """

    _yaml_requires_inputs = False  # How Beam YAML tells a source.

    def __init__(
        self,
        source: PathLike | Sequence[PathLike],
        *,
        where: str | None = None,
        format: str | None = None,
        mapping: Mapping[str, str | Sequence[str]] | None = None,
        done_means: str | None = None,
        time_limit: int | None = None,
        id_scope: str = "source",
        spaces: Any = None,
        videos: bool = True,
        on_error: str = "fail",
        delimiter: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        format_options: Mapping[str, Any] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__()
        self._reader = SourceReader(source_roots(source, storage_options), read_options(locals()))
        self.with_input_types(beam.pvalue.PBegin).with_output_types(Episodes)

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        return (
            run_phases(begin, _start, reading_phases(self._reader))
            | "Tasks" >> beam.FlatMap(_work)
            | Spread()
            | "Read" >> beam.FlatMap(_read, self._reader)
        )
