"""Reading logged episodes in a pipeline."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam

from rollbeam.acting.environments import EnvMaker
from rollbeam.episodes.batch import Episodes
from rollbeam.io.formats.contract import Notes
from rollbeam.io.formats.options import ReadOptions
from rollbeam.io.listing import source_roots
from rollbeam.io.records import LogState
from rollbeam.io.sources import SourceReader, Work
from rollbeam.io.storage import PathLike, StorageOptions
from rollbeam.report.summaries import note_warnings

_logger = logging.getLogger(__name__)


def _log(notes: Notes) -> None:
    for warning in [*notes.skipped, *note_warnings(notes)]:
        _logger.warning("%s", warning)


def _discover(_: None, reader: SourceReader) -> list[Any]:
    return reader.discover(LogState())


def _survey(found: Any, reader: SourceReader) -> Any:
    return reader.survey(found)


def _plan(surveyed: list[Any], reader: SourceReader) -> list[Any]:
    notes = Notes()
    work = reader.plan(surveyed, LogState(), notes)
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
    The arguments not listed here are `rollbeam convert`'s options of the same names (docs/converting.md).

    Args:
        source: A file or folder, local or in a cloud store, or a list of them.
        format: The format's name. By default it is detected.
        mapping: By our column name, where a table keeps it: a name, a list or a glob.
        storage_options: For fsspec.
    """

    def __init__(
        self,
        source: PathLike | Sequence[PathLike],
        *,
        format: str | None = None,
        mapping: Mapping[str, str | Sequence[str]] | None = None,
        done_means: str | None = None,
        time_limit: int | None = None,
        id_scope: str = "source",
        spaces: str | Callable[..., Any] | None = None,
        videos: bool = True,
        on_error: str = "fail",
        delimiter: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        options = ReadOptions(
            format=format,
            mapping=dict(mapping or {}),
            done_means=done_means,
            time_limit=time_limit,
            id_scope=id_scope,
            spaces=None if spaces is None else EnvMaker(spaces, {}).inspect().spec,
            videos=videos,
            on_error=on_error,
            delimiter=delimiter,
            decimal=decimal,
            encoding=encoding,
        )
        super().__init__(SourceReader(source_roots(source, storage_options), options))
