"""The graph that turns sources into work items. Only names and counts are shuffled, never rows."""

import functools
import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import apache_beam as beam

from rollbeam.errors import RollbeamError
from rollbeam.io.choosing import choose, outline
from rollbeam.io.destination import resume_destination
from rollbeam.io.formats.contract import Notes
from rollbeam.io.log import CommitLog
from rollbeam.io.records import LogState
from rollbeam.io.sources import Planned, SourceReader, Work
from rollbeam.io.storage import Location
from rollbeam.transforms.dask_checks import on_dask
from rollbeam.transforms.spread import Begin, Collect, Spread

# A count in `Notes`. A plan sets it to the sum of its items' checksums, and each item done takes its own off.
_OUTSTANDING = "outstanding_work"


def _checksum(work: Work) -> int:
    task = work.task and (work.task.parts, work.task.steps, work.task.memo)
    text = json.dumps([task, work.sources, work.chosen, work.passed_over], sort_keys=True, default=int)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest())


def tick_off(work: Iterable[Work], notes: Notes) -> None:
    notes.counts[_OUTSTANDING] -= sum(map(_checksum, work))


def check_all_ticked_off(notes: Notes) -> None:
    """Refuse a result unless it comes from each item of one plan, once."""
    if notes.counts[_OUTSTANDING]:
        raise RollbeamError(
            "the runner planned the work again after losing a worker, and the data had changed in between",
            "Run the same command again: no row is lost or repeated.",
        )


def _with_plan(work: Sequence[Work], version: int, notes: Notes, *, numbered: bool = False) -> list[Any]:
    notes.counts[_OUTSTANDING] = sum(map(_checksum, work))
    return [Planned(version, notes), *(enumerate(work) if numbered else work)]


@dataclass(frozen=True)
class _Steps:
    """With `fixed`, every step plans against that state of the log, however late it runs."""

    reader: SourceReader
    dataset: Location | None
    fixed: LogState | None = None

    def state(self) -> LogState:
        return self.fixed or (LogState() if self.dataset is None else CommitLog(self.dataset).state)


def _discover(steps: _Steps) -> Any:
    if steps.dataset is None or steps.fixed is not None:
        return steps.reader.discover(steps.state())
    return steps.reader.discover(resume_destination(steps.dataset).state)


def _survey(reader: SourceReader, found: Any) -> Any:
    return reader.survey(found)


def _plan(steps: _Steps, surveyed: Any) -> Any:
    state, notes = steps.state(), Notes()
    work = steps.reader.plan(surveyed, state, notes)
    return _with_plan(work, state.version, notes, numbered=steps.reader.options.where is not None)


def _outline(reader: SourceReader, item: Any) -> Any:
    return item if isinstance(item, Planned) else outline(item, reader)


def _choose(steps: _Steps, items: Any) -> Any:
    planned = next(item for item in items if isinstance(item, Planned))
    outlines, notes = [item for item in items if item is not planned], Notes()
    notes.merge(planned.notes)
    tick_off((each.work for each in outlines), notes)
    check_all_ticked_off(notes)
    return _with_plan(choose(outlines, steps.reader, steps.state(), notes), planned.version, notes)


def plan_reading(begin: Any, reader: SourceReader, dataset: Location | None = None) -> Any:
    """A `Work` for each task that `dataset` does not hold yet, and one `Planned`."""
    steps = _Steps(reader, dataset)
    if dataset is not None and on_dask(getattr(begin, "pipeline", begin)):
        # Planning needs no list of files, which would be the bulk of the graph.
        steps = replace(steps, fixed=replace(resume_destination(dataset).state, files=[]))
    work = (
        begin
        | "List" >> Begin(functools.partial(_discover, steps))
        | "SpreadParts" >> Spread()
        | "Survey" >> beam.Map(functools.partial(_survey, reader))
        | "CollectSurveys" >> Collect()
        | "Plan" >> beam.FlatMap(functools.partial(_plan, steps))
        | "SpreadTasks" >> Spread()
    )
    if reader.options.where is None:
        return work
    return (
        work
        | "Outline" >> beam.Map(functools.partial(_outline, reader))
        | "CollectOutlines" >> Collect()
        | "Choose" >> beam.FlatMap(functools.partial(_choose, steps))
        | "SpreadChosen" >> Spread()
    )
