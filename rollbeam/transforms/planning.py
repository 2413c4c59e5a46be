"""The graph that turns sources into work items. Only names and counts are shuffled, never rows."""

from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from rollbeam.io.choosing import choose, outline
from rollbeam.io.commit import publish
from rollbeam.io.destination import open_destination
from rollbeam.io.formats.contract import Notes
from rollbeam.io.log import CommitLog
from rollbeam.io.records import LogState
from rollbeam.io.sources import Planned, SourceReader
from rollbeam.io.storage import Location


@dataclass(frozen=True)
class _Steps:
    reader: SourceReader
    dataset: Location | None

    def state(self) -> LogState:
        return LogState() if self.dataset is None else CommitLog(self.dataset).state


def _discover(_: None, steps: _Steps) -> Any:
    if steps.dataset is not None:
        publish(open_destination(steps.dataset))
    return steps.reader.discover(steps.state())


def _survey(found: Any, steps: _Steps) -> Any:
    return steps.reader.survey(found)


def _plan(surveyed: Any, steps: _Steps) -> Any:
    state, notes = steps.state(), Notes()
    work = steps.reader.plan(surveyed, state, notes)
    return [*(work if steps.reader.options.where is None else enumerate(work)), Planned(state.version, notes)]


def _outline(item: Any, steps: _Steps) -> Any:
    return item if isinstance(item, Planned) else outline(item, steps.reader)


def _choose(items: Any, steps: _Steps) -> Any:
    planned = next(item for item in items if isinstance(item, Planned))
    outlines, notes = [item for item in items if item is not planned], Notes()
    notes.merge(planned.notes)
    return [*choose(outlines, steps.reader, steps.state(), notes), Planned(planned.version, notes)]


def plan_reading(begin: Any, reader: SourceReader, dataset: Location | None = None) -> Any:
    """A `Work` for each task that `dataset` does not hold yet, and one `Planned`."""
    steps = _Steps(reader, dataset)
    work = (
        begin
        | beam.Create([None])
        | "List" >> beam.FlatMap(_discover, steps)
        | "SpreadParts" >> beam.Reshuffle()
        | "Survey" >> beam.Map(_survey, steps)
        | "CollectSurveys" >> beam.combiners.ToList()
        | "Plan" >> beam.FlatMap(_plan, steps)
        | "SpreadTasks" >> beam.Reshuffle()
    )
    if reader.options.where is None:
        return work
    return (
        work
        | "Outline" >> beam.Map(_outline, steps)
        | "CollectOutlines" >> beam.combiners.ToList()
        | "Choose" >> beam.FlatMap(_choose, steps)
        | "SpreadChosen" >> beam.Reshuffle()
    )
