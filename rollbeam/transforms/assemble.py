"""Turning a pipeline's own steps into episodes."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.transforms.window import GlobalWindows
from apache_beam.typehints.row_type import RowTypeConstraint

from rollbeam.episodes.batch import Episodes
from rollbeam.errors import DataError, UsageError
from rollbeam.io.sources.contract import Notes, ReadOptions
from rollbeam.io.steps import unordered
from rollbeam.io.steps.names import Roles, find_roles
from rollbeam.io.steps.records import Chunker, RecordChunk, merge_places
from rollbeam.io.storage.location import Location, PathLike, StorageOptions
from rollbeam.pipelines.executors.beam import wiring_of
from rollbeam.pipelines.options import declared_spaces
from rollbeam.transforms.streaming.assemble import AssembleEvents

_logger = logging.getLogger(__name__)
_Share = tuple[int, tuple[bytes, bytes]]


@contextlib.contextmanager
def _reported() -> Iterator[Notes]:
    notes = Notes()
    try:
        yield notes
    except (DataError, UsageError) as error:
        raise type(error)(error, place="AssembleEpisodes") from error.__cause__
    for warning in notes.warnings:
        _logger.warning("AssembleEpisodes: %s", warning)


class _ChunkFn(beam.DoFn):
    def __init__(self, options: ReadOptions) -> None:
        super().__init__()
        self._options = options

    def start_bundle(self) -> None:
        self._chunker = Chunker(self._options.mapping)

    def process(self, element: Any) -> Iterator[Any]:
        try:
            yield from self._chunker.add(element)
        except DataError:
            with _reported():  # Entered only now, since this runs for every step.
                raise

    def finish_bundle(self) -> Iterator[Any]:
        with _reported():
            yield from map(GlobalWindows.windowed_value, self._chunker.flush())


def _roles(places: Any, options: ReadOptions) -> list[Any]:
    with _reported():
        return [unordered.roles_of(places, options)] if places else []


def _count(chunk: RecordChunk, roles: list[Roles]) -> Any:
    with _reported():
        return unordered.count_steps(chunk, roles[0])


def _plan(counts: Any, roles: list[Roles], options: ReadOptions) -> list[Any]:
    with _reported() as notes:
        return [unordered.make_plan(roles[0], counts, options, notes)] if roles else []


def _deal(chunk: RecordChunk, plans: list[unordered.Plan]) -> Iterator[_Share]:
    with _reported() as notes:
        yield from unordered.deal(chunk, plans[0], notes)


def _assemble(share: tuple[int, Iterable[Any]], plans: list[unordered.Plan]) -> Iterator[Episodes]:
    with _reported() as notes:
        yield from unordered.assemble(share[1], plans[0], notes)


def _check_bounded(steps: beam.PCollection) -> None:
    if not getattr(steps, "is_bounded", True):
        raise UsageError(
            "the input is unbounded, so it must be step events, and bad ones need a place to go",
            "Give dead_letters, and the bytes of JSON objects or of rollbeam.encode_step.",
            place="AssembleEpisodes",
        )


class AssembleEpisodes(beam.PTransform):
    """Puts steps together into episodes, with the columns and types that `rollbeam convert` gives a table.

    Input: steps as dicts, Beam Rows or NamedTuples, or `pyarrow.RecordBatch`es or `Table`s of them; bounded,
    in any order. Each has an episode id and a step number, sequence number or timestamp. A bandit log needs
    neither. A repeated step, or one after its episode's end, fails the pipeline.
    With `dead_letters`, the input is instead events, as from `encode_step` or in JSON, and may be unbounded.
    They may come out of order, twice or late; see docs/streams.md.

    Output: `Episodes` in the global window, all with one schema. An episode comes as pieces where it lacks
    steps or crosses the end of a batch.

    Only dead letters are written. Running again gives the same rows on any runner, except that steps without
    ids get new random ones. Warnings go to the log. The steps are shuffled once; see docs/assembling.md.

    Args:
        mapping: By our column name, where the steps keep it: a name, a list or a glob.
        done_means: "terminated" or "truncated", for an end whose reason the steps do not give.
        time_limit: An episode of this many steps was truncated, and a shorter one that ended was terminated.
        spaces: An environment, as for `Rollout`, whose observation and action spaces the steps have.
        dead_letters: A folder for the events that are refused, each with its reason.
        episode_timeout: After this many seconds without a new event, an episode goes out as it is.
        like: A dataset whose columns the events must have, if it exists: the one that they are written to.
        storage_options: For fsspec.
    """

    def __init__(
        self,
        *,
        mapping: Mapping[str, str | Sequence[str]] | None = None,
        done_means: str | None = None,
        time_limit: int | None = None,
        spaces: str | Callable[..., Any] | None = None,
        dead_letters: PathLike | None = None,
        episode_timeout: float = 600.0,
        like: PathLike | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        super().__init__()
        with _reported():
            self._options = ReadOptions(
                mapping=dict(mapping or {}),
                done_means=done_means,
                time_limit=time_limit,
                spaces=declared_spaces(spaces),
            )
            find_roles((), self._options.mapping)  # Refuses a name that is not one of ours.
            if dead_letters is None and like is not None:
                raise UsageError("like is for events", "Give dead_letters too, or leave it out.")
            if dead_letters is not None and (mapping or done_means or time_limit):
                raise UsageError(
                    "events use the dataset's own column names and end flags, so mapping, done_means and "
                    "time_limit do not apply",
                    "Translate each step with rollbeam.encode_step.",
                )
        self._events = None
        if dead_letters is None:
            self.with_input_types(Mapping[str, Any] | beam.Row | pa.RecordBatch | pa.Table)
        else:
            folder = Location.of(dead_letters, storage_options)
            dataset = None if like is None else Location.of(like, storage_options)
            self._events = AssembleEvents(folder, episode_timeout, self._options.spaces, dataset)
            self.with_input_types(bytes | str)
        self.with_output_types(Episodes)

    def type_check_inputs(self, steps: beam.PCollection) -> None:
        if self._events is None:
            _check_bounded(steps)  # It says more than that bytes are the wrong type.
        # No one hint covers rows of every schema.
        kind = getattr(steps, "element_type", None)
        if self._events or not (isinstance(kind, RowTypeConstraint) or hasattr(kind, "_asdict")):
            super().type_check_inputs(steps)

    def expand(self, steps: beam.PCollection) -> beam.PCollection:
        wiring_of(steps.pipeline).check_before_running(steps.pipeline)
        if self._events is not None:
            return steps | self._events
        _check_bounded(steps)
        chunks = (
            steps
            | beam.WindowInto(GlobalWindows())
            | "ToArrow" >> beam.ParDo(_ChunkFn(self._options)).with_output_types(RecordChunk)
        )
        roles = beam.pvalue.AsList(
            chunks
            | "Names" >> beam.Map(lambda chunk: chunk.places)
            | "AllNames" >> beam.CombineGlobally(merge_places)
            | "Roles" >> beam.FlatMap(_roles, self._options)
        )
        plans = beam.pvalue.AsList(
            chunks
            | "CountSteps" >> beam.Map(_count, roles)
            | "MergeCounts" >> beam.CombineGlobally(unordered.merge_counts)
            | "Plan" >> beam.FlatMap(_plan, roles, self._options)
        )
        return (
            chunks
            | "Deal" >> beam.FlatMap(_deal, plans)
            | beam.GroupByKey()
            | "Assemble" >> beam.FlatMap(_assemble, plans)
        )
