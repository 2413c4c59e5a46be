"""Reading logged episodes in a pipeline."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import apache_beam as beam

from rollbeam.episodes.batch import Episodes
from rollbeam.io.formats.contract import Notes, ReadOptions
from rollbeam.io.formats.registry import check_format_name
from rollbeam.io.records import LogState
from rollbeam.io.sources import SourceReader, Surveyed, Work, source_roots
from rollbeam.io.storage import PathLike, StorageOptions
from rollbeam.report.summaries import note_warnings

_logger = logging.getLogger(__name__)


def _log(notes: Notes) -> None:
    for warning in note_warnings(notes):
        _logger.warning("%s", warning)


def _discover(_: None, reader: SourceReader) -> list[Any]:
    return reader.discover(LogState())


def _survey(found: Any, reader: SourceReader) -> Any:
    return reader.survey(found)


def _plan(surveyed: list[Any], reader: SourceReader) -> list[Any]:
    notes = Notes()
    work = reader.plan([Surveyed(*item) for item in surveyed], LogState(), notes)
    _log(notes)
    return work


def _read(work: Work, reader: SourceReader) -> Iterator[Episodes]:
    notes = Notes()
    yield from reader.read(work, notes)
    _log(notes)


class ReadSources(beam.PTransform):
    """The pipeline in, `Episodes` out. Only names and counts are shuffled, never rows."""

    def __init__(self, reader: SourceReader) -> None:
        super().__init__()
        self._reader = reader
        self.with_output_types(Episodes)

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        return (
            begin
            | beam.Create([None])
            | "List" >> beam.FlatMap(_discover, self._reader)
            | "SpreadParts" >> beam.Reshuffle()
            | "Survey" >> beam.Map(_survey, self._reader)
            | beam.combiners.ToList()
            | "Plan" >> beam.FlatMap(_plan, self._reader)
            | "SpreadTasks" >> beam.Reshuffle()
            | "Read" >> beam.FlatMap(_read, self._reader)
        )


class ReadEpisodes(ReadSources):
    """Reads a dataset, or logs in any format that `rollbeam convert` reads.

    Input: the pipeline. Output: `Episodes`. An episode that spans files or batches comes as pieces, in no
    fixed order; `WriteTransitions` and `Evaluate` put them together.

    Nothing is written. Running again reads everything that is there by then. Warnings go to the log.

    Args:
        source: A file or folder, local or in a cloud store, or a list of them.
        format: The format's name. By default it is detected.
        storage_options: For fsspec.
    """

    def __init__(
        self,
        source: PathLike | Sequence[PathLike],
        *,
        format: str | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        check_format_name(format)
        super().__init__(SourceReader(source_roots(source, storage_options), ReadOptions(format)))
