"""The transforms that bring episodes into a pipeline, by playing a policy or by reading logs."""

import functools
import logging
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam

from rollbeam.acting.rollout import RolloutOptions, RolloutPlan, RolloutWorker, plan_rollout
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.gather import gathered
from rollbeam.io.sources.contract import Notes
from rollbeam.io.sources.discovery import source_roots
from rollbeam.io.sources.planning import SourceReader
from rollbeam.io.storage.location import PathLike, StorageOptions
from rollbeam.pipelines.executors.beam import Begin, Spread, run_phases
from rollbeam.pipelines.options import read_options
from rollbeam.pipelines.reading import ReadState, reading_phases
from rollbeam.report.summaries import note_warnings

_logger = logging.getLogger(__name__)


class _PlayFn(beam.DoFn):
    _worker: RolloutWorker | None = None

    def process(self, item: Any) -> Iterator[Episodes]:
        plan, index = item
        self._worker = self._worker or RolloutWorker(plan)
        yield from gathered(self._worker.play(index), cut=True)


def _work_items(options: RolloutOptions) -> Iterator[tuple[RolloutPlan, int]]:
    plan = plan_rollout(options)
    return ((plan, index) for index in range(plan.item_count))


class Rollout(beam.PTransform):
    """Plays a policy in a Gymnasium environment.

    Input: the pipeline. Output: `Episodes` holding whole episodes; only one larger than a batch (8 MB)
    comes as consecutive pieces.

    With the same arguments and seed, running again gives the same rows and ids on any runner and any number
    of workers.

    The arguments are those of `rollbeam.record`. Without a seed, a fresh one is drawn and kept in the `seed`
    attribute.
    """

    _yaml_requires_inputs = False  # How Beam YAML tells a source.

    def __init__(
        self,
        env: str | Callable[..., Any],
        policy: PathLike | Callable[..., Any] = "random",
        *,
        episodes: int | None = None,
        steps: int | None = None,
        seed: int | None = None,
        num_envs: int | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        deterministic: bool = False,
        infos: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__()
        self._options = RolloutOptions.from_arguments(locals())
        self.seed = self._options.seed
        self.with_input_types(beam.pvalue.PBegin).with_output_types(Episodes)

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        return (
            begin
            | "Plan" >> Begin(functools.partial(_work_items, self._options))
            | Spread()
            | "Play" >> beam.ParDo(_PlayFn())
        )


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
        version: int | str | None = None,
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
