"""Reading logged episodes in a pipeline."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam

from rollbeam.acting.environments import EnvMaker
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.selection.predicate import Where
from rollbeam.io.formats.contract import Notes
from rollbeam.io.formats.options import ReadOptions
from rollbeam.io.listing import source_roots
from rollbeam.io.sources import Planned, SourceReader
from rollbeam.io.storage import PathLike, StorageOptions
from rollbeam.report.summaries import note_warnings
from rollbeam.transforms.planning import plan_reading

_logger = logging.getLogger(__name__)


def _log(notes: Notes) -> None:
    for warning in [*notes.skipped, *note_warnings(notes)]:
        _logger.warning("%s", warning)


def _read(work: Any, reader: SourceReader) -> Iterator[Episodes]:
    notes = work.notes if isinstance(work, Planned) else Notes()
    if not isinstance(work, Planned):
        yield from reader.read(work, notes)
    _log(notes)


class ReadEpisodes(beam.PTransform):
    """Reads a dataset, or logs in any format that `rollbeam convert` reads.

    Input: the pipeline. Output: `Episodes`. An episode that spans files or batches comes as pieces, in no
    fixed order; `WriteTransitions` and `Evaluate` put them together.

    Nothing is written. Running again reads everything that is there by then. Warnings go to the log.
    The arguments not listed here are `rollbeam convert`'s options of the same names (docs/converting.md).

    Args:
        source: A file or folder, local or in a cloud store, or a list of them.
        where: Selects whole episodes, as in `return > 100 AND hash < 0.8` (docs/selecting.md).
        format: The format's name. By default it is detected.
        mapping: By our column name, where a table keeps it: a name, a list or a glob.
        storage_options: For fsspec.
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
        spaces: str | Callable[..., Any] | None = None,
        videos: bool = True,
        on_error: str = "fail",
        delimiter: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__()
        options = ReadOptions(
            format=format,
            where=None if where is None else Where.parse(where),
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
        self._reader = SourceReader(source_roots(source, storage_options), options)
        self.with_input_types(beam.pvalue.PBegin).with_output_types(Episodes)

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        return plan_reading(begin, self._reader) | "Read" >> beam.FlatMap(_read, self._reader)
