"""The phases that turn sources into work items, which every job that reads episodes begins with."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rollbeam.episodes.batch import Episodes
from rollbeam.io.dataset.amending import Outgrown
from rollbeam.io.dataset.index import EpisodeIndex
from rollbeam.io.dataset.log import VersionRemoved
from rollbeam.io.dataset.metadata import LogState
from rollbeam.io.sources.choosing import PartialEpisodes, choose, needs_outline, outline
from rollbeam.io.sources.contract import History, Notes
from rollbeam.io.sources.planning import Observer, SourceReader, Work
from rollbeam.io.sources.recognition import Found
from rollbeam.pipelines.job import Mapper, Monitor, Phase, State, Worker


@dataclass(kw_only=True)
class ReadState(State):
    """The state of a job that reads sources: the planned work, and the notes made on the way.

    Attributes:
        held: What the destination holds already, if there is one.
        growing: The keys of source parts that were seen to change, and are left for a later run.
        refused: By key, why this run has set a part aside.
        correcting: The keys of the parts that this run takes as corrections, since their steps conflict.
        sizes: The bytes of each file to read, by its URL.
    """

    held: LogState = field(default_factory=LogState)
    growing: set[str] = field(default_factory=set)
    refused: dict[str, str] = field(default_factory=dict)
    correcting: set[str] = field(default_factory=set)
    notes: Notes = field(default_factory=Notes)
    work: list[Work] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)

    @property
    def index(self) -> EpisodeIndex | None:
        """The destination's index, if there is one."""
        return None

    @property
    def rebuilds(self) -> bool:
        """Whether every source is read again."""
        return False

    def amend(self, error: Outgrown) -> None:
        """Change the destination so that it has room for the new rows."""
        raise error

    def begin_planning(self) -> None:
        self.notes = Notes()

    @contextlib.contextmanager
    def planning(self) -> Iterator[None]:
        """A writer plans again if `clean` removes the version that it was planning from."""
        try:
            yield
        except Outgrown as error:
            self.amend(error)
            self.outdated, self.work = True, []
        except VersionRemoved:
            if self.index is None:
                raise
            self.index.log.refresh()
            self.outdated, self.work = True, []


def reading_phases(reader: SourceReader) -> list[Phase[Any]]:
    """After these phases, `ReadState.work` has what there is to read."""
    return [SurveyPhase(reader)] if reader.options.where is None else [SurveyPhase(reader), Select(reader)]


@dataclass(frozen=True)
class SurveyPhase(Phase[ReadState]):
    """Lists the sources, has workers look over each new part, and plans tasks from what they find."""

    reader: SourceReader

    def plan(self, state: ReadState) -> Sequence[Found]:
        state.begin_planning()
        dataset = (
            (state.index.log.root, state.held.last_commit) if state.index and state.held.sources else None
        )
        return [
            replace(
                each,
                part=replace(each.part, from_start=True) if each.part.key in state.correcting else each.part,
                busy=each.busy or each.part.key in state.growing,
                refused=state.refused.get(each.part.key),
                dataset=dataset,
            )
            for each in self.reader.discover(state.held, state.notes, everything=state.rebuilds)
        ]

    def amount(self, items: Sequence[Found]) -> tuple[str, int | None]:
        return "files", len(items)

    def worker(self, monitor: Monitor) -> Worker:
        def survey(found: Found) -> Found:
            monitor.advance(1)
            return self.reader.survey(found)

        return Mapper(survey)

    def finish(self, state: ReadState, receipts: list[Found]) -> None:
        state.sizes = {entry.location.url: entry.size for found in receipts for entry in found.part.files}
        with state.planning():
            state.work = self.reader.plan(receipts, state.held, state.notes, state.index)


@dataclass(frozen=True)
class Select(Phase[ReadState]):
    """For a condition on episodes, reads the tasks once to judge the episodes that lie in several pieces."""

    reader: SourceReader

    def plan(self, state: ReadState) -> Sequence[tuple[int, Work]]:
        needed = any(needs_outline(self.reader, work) for work in state.work)
        return list(enumerate(state.work)) if needed else []

    def amount(self, items: Sequence[tuple[int, Work]]) -> tuple[str, int | None]:
        return "parts judged", len(items)

    def digest(self, items: Sequence[tuple[int, Work]]) -> str:
        return work_digest([work for _, work in items])

    def worker(self, monitor: Monitor) -> Worker:
        def judge(item: tuple[int, Work]) -> PartialEpisodes:
            monitor.advance(1)
            return outline(item, self.reader)

        return Mapper(judge)

    def finish(self, state: ReadState, receipts: list[PartialEpisodes]) -> None:
        if receipts:
            with state.planning():
                history = History(state.held.schema, index=state.index)
                state.work = choose(receipts, self.reader, history, state.held.sources, state.notes)


def work_digest(work: Sequence[Work]) -> str:
    described = [
        [
            each.task and (each.task.parts, each.task.steps, each.task.memo),
            each.sources,
            each.chosen,
            each.passed_over,
        ]
        for each in work
    ]
    return hashlib.sha256(json.dumps(described, sort_keys=True, default=int).encode()).hexdigest()[:32]


def steps_in(work: Sequence[Work]) -> tuple[str, int | None]:
    """A `Phase.amount` for reading this work."""
    steps = [each.steps for each in work]
    return "steps", None if None in steps else sum(filter(None, steps))


def read_work(
    reader: SourceReader, work: Work, notes: Notes, monitor: Monitor, observe: Observer | None = None
) -> Iterator[Episodes]:
    for batch in reader.read(work, notes, observe):
        yield batch
        monitor.advance(batch.num_steps)
