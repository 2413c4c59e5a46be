"""The job of `convert`: committing what the sources give, and going on without those that do not fit."""

import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, Incomplete, UsageError
from rollbeam.io.dataset.amending import Amendment, OpenEnds, Outgrown, amend, idle_episodes
from rollbeam.io.dataset.destination import SKIPPED, SkippedList, resume_destination
from rollbeam.io.dataset.index import EpisodeIndex
from rollbeam.io.dataset.log import CommitLog, file_remedy, holds_dataset, open_log
from rollbeam.io.dataset.merging import Merge
from rollbeam.io.dataset.metadata import Json, LogState, later_next_t
from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.dataset.traces import trace
from rollbeam.io.dataset.transaction import Committer, Outcome
from rollbeam.io.dataset.verification import is_damaged
from rollbeam.io.dataset.writer import Receipt
from rollbeam.io.export.publish import ExportTarget
from rollbeam.io.export.writer import ExportOptions
from rollbeam.io.sources.conflicts import find_conflicts
from rollbeam.io.sources.contract import Notes, Places, skippable
from rollbeam.io.sources.copies import add_episodes, find_copies, keep_samples
from rollbeam.io.sources.planning import SourceReader, Work
from rollbeam.io.steps.assembly import explain_endings
from rollbeam.io.storage.location import Location
from rollbeam.pipelines.edits import Edits
from rollbeam.pipelines.executors.local import LocalExecutor
from rollbeam.pipelines.job import Job, Mapper, Monitor, Phase, Worker
from rollbeam.pipelines.reading import ReadState, read_work, reading_phases, steps_in, work_digest
from rollbeam.pipelines.write import Stager
from rollbeam.report.summaries import counted, write_summary

# Of the source datasets' own origins, which every commit repeats.
_MOST_ORIGINS = 20


@dataclass(kw_only=True)
class ConvertState(ReadState):
    """A conversion's state.

    `notes` are those of the latest planning, and `read` those of the work that has been committed.
    `lost` names the damaged files to rebuild. With `replans`, the run has outdated its own plan.
    `joined` has the positions in `work` of the items that must be read together with the one before.
    """

    committer: Committer
    skipped: SkippedList
    run: str | None
    outcome: Outcome = field(default_factory=Outcome)
    read: Notes = field(default_factory=Notes)
    lost: set[str] = field(default_factory=set)
    replans: bool = False
    joined: set[int] = field(default_factory=set)

    @property
    def rebuilds(self) -> bool:
        return not self.lost.isdisjoint(self.committer.log.live)

    def amend(self, error: Outgrown) -> None:
        log = self.committer.log
        before = log.state.version
        amend(log, self.committer.origin, error.amender)
        if log.state.version == before:
            raise DataError(error)
        self.replans = True
        self.outcome.warnings.append(
            f"{error.place}: {error.cause}, so the stored rows were changed to agree."
        )

    @property
    def index(self) -> EpisodeIndex:
        return self.committer.index

    def begin_planning(self) -> None:
        super().begin_planning()
        self.joined = set()
        # Planning needs no list of files, which would be the bulk of a graph's state.
        self.held = replace(self.committer.plan_now(), files=[], retired=set(), retiring={}, version1=None)
        self.index.try_renewing()


@dataclass(frozen=True)
class ConvertJob(Job[ConvertState]):
    """The job of `convert`.

    With `export`, the destination is only the staging place for that export's rows.
    """

    reader: SourceReader
    destination: Location
    writing: WriteOptions
    export: ExportOptions | None = None
    edits: Edits = field(default_factory=Edits)
    idle_seconds: float | None = None

    def __post_init__(self) -> None:
        for root in self.reader.roots:
            if root.is_within(self.destination):
                raise UsageError(
                    f"{root} is both a source and the destination, or inside it",
                    "Choose another destination.",
                )

    @property
    def phases(self) -> Sequence[Phase[Any]]:
        joining = [JoinWork(self.reader)] if self.edits.needs_whole_episodes else []
        return [*reading_phases(self.reader), *joining, Convert(self)]

    def start(self, run: str | None) -> ConvertState:
        self.edits.load()
        committer = Committer(resume_destination(self.destination), self._origin())
        files = committer.log.state.files if self.reader.replaces else []
        lost = {file.staged for file in files if is_damaged(self.destination, file)}
        return ConvertState(committer=committer, skipped=SkippedList(self.destination), run=run, lost=lost)

    def _origin(self) -> Json:
        origin: Json = {"command": "convert", "sources": [root.url for root in self.reader.roots]}
        if where := self.reader.options.where:
            origin |= {"where": where.text}
        if self.edits.label:
            origin |= {"edits": self.edits.label}
        datasets = [
            root for root in self.reader.roots if holds_dataset(root) and CommitLog(root).state.version
        ]
        logs = (open_log(root, self.reader.options.version) for root in datasets)
        if earlier := [json.loads(text) for log in logs for text in log.state.origins]:
            origin |= {"from": earlier[:_MOST_ORIGINS]}
        return origin | self.writing.origin

    def result(self, state: ConvertState) -> Json:
        if state.outdated and state.replans:  # A graph cannot plan again, so this worker does.
            state.run = None
            LocalExecutor().run_phases(state, self.phases)
        timed_out = self._settle_ends(state)
        outcome, notes, listed = state.outcome, state.read, state.skipped.location
        notes.merge(state.notes)
        if state.outdated:
            outcome.warnings.append(
                "Another run converted some of these files first, or one changed. Run again."
            )
        if notes.skipped:
            folder = self.destination if self.export is None else ExportTarget(self.export).folder
            outcome.warnings.append(f"All that was skipped is listed in {folder / SKIPPED / listed.name}.")
        has_sources = bool(state.committer.log.state.sources)
        summary = write_summary(
            self.destination,
            outcome,
            notes,
            keeps_breaks=self.export is None or not self.export.writer.needs_final_observation,
            tells_unknowns=self.export is None or not self.export.writer.warns_of_unknowns,
            already_done=has_sources
            and not outcome.totals.steps
            and not (notes.warnings or notes.skipped or notes.unread),
            changed_sources=notes.counts["changed_sources"],
            waiting_sources=notes.counts["waiting_sources"],
            skipped=len(notes.skipped),
            breaks=outcome.stats.breaks,
            passed_over=notes.passed_over,
            waiting_episodes=notes.counts["waiting_episodes"],
            unread=sorted(notes.unread),
            replaced_steps=outcome.replaced,
            open_episodes=state.committer.log.state.open,
            timed_out=timed_out,
            non_finite_rewards=notes.counts["non_finite_rewards"],
        )
        if problems := list(notes.unread.values()):
            summary["warnings"] += problems[1:]
            more = f" {counted(len(problems) - 1, 'other file')} could not be read either." * (
                len(problems) > 1
            )
            error = Incomplete(problems[0] + more)
            error.summary = summary
            raise error
        if state.rebuilds:
            raise DataError(
                "these sources do not rebuild its damaged files", file_remedy(), place=self.destination
            )
        return summary

    def _settle_ends(self, state: ConvertState) -> int:
        """Give stored episodes the ends that the options imply. Returns how many have timed out."""
        log, origin = state.committer.log, state.committer.origin
        if self.reader.options.done_means or self.reader.options.time_limit:
            change = amend(log, origin, self._unexplained_ends)
            if count := change.terminated + change.truncated:
                state.outcome.warnings.append(
                    f"{counted(count, 'episode')} of earlier runs got a reason for ending."
                )
        if self.idle_seconds is None:
            return 0
        return amend(log, origin, functools.partial(idle_episodes, seconds=self.idle_seconds)).truncated

    def _unexplained_ends(self, index: EpisodeIndex) -> Amendment | None:
        """`done_means` and `time_limit` hold for earlier runs' rows too, if all are of these sources."""
        state, options, roots = index.log.state, self.reader.options, [root.url for root in self.reader.roots]
        origins = [json.loads(text) for text in state.origins]
        if any(origin.get("sources") != roots for origin in origins if origin["command"] != "delete"):
            return None
        ends = OpenEnds.of(index)
        lacks_ends = all("lacks_ends" in each for each in state.sources.values() if each.get("log"))
        closes = (
            bool(options.done_means)
            and lacks_ends
            and any("lacks_ends" in each for each in state.sources.values())
        )
        ends = ends.only((ends.reached == options.time_limit) | closes)
        names = {file.staged for file in ends.files(index)}
        files = [file for file in state.files if file.totals.ended_unknown or file.staged in names]
        return Amendment(files, lambda batch: explain_endings(ends.closed(batch, Ending.UNKNOWN), options))


@dataclass(frozen=True)
class JoinWork(Phase[ConvertState]):
    """Finds the work items that share an episode, so that one worker reads them and has it whole."""

    reader: SourceReader

    def plan(self, state: ConvertState) -> Sequence[tuple[int, Work]]:
        items = [(position, work) for position, work in enumerate(state.work) if work.task]
        return items if len(items) > 1 else []

    def amount(self, items: Sequence[tuple[int, Work]]) -> tuple[str, int | None]:
        return "parts outlined", len(items)

    def digest(self, items: Sequence[tuple[int, Work]]) -> str:
        return work_digest([work for _, work in items])

    def worker(self, monitor: Monitor) -> Worker:
        reader = replace(self.reader, options=replace(self.reader.options, columns=(), spaces=None))

        def partial_episodes(item: tuple[int, Work]) -> tuple[int, Array]:
            batches = reader.read_unselected(item[1], Notes())
            hashes = [hash_ids(batch.id_column)[~batch.whole] for batch in batches]
            monitor.advance(1)
            return item[0], np.unique(np.concatenate([np.empty(0, np.uint64), *hashes]))

        return Mapper(partial_episodes)

    def finish(self, state: ConvertState, receipts: list[tuple[int, Array]]) -> None:
        if not receipts:
            return
        hashes = np.concatenate([own for _, own in receipts])
        positions = np.concatenate([np.full(len(own), position) for position, own in receipts])
        order = np.lexsort((positions, hashes))
        hashes, positions = hashes[order], positions[order]
        shared, reach = hashes[1:] == hashes[:-1], np.zeros(len(state.work), np.int64)
        np.maximum.at(reach, positions[:-1][shared], positions[1:][shared])
        following = np.arange(1, len(reach) + 1)
        state.joined = set(following[np.maximum.accumulate(reach) >= following].tolist())


@dataclass(frozen=True)
class Convert(Phase[ConvertState]):
    """Reads the planned work, stages its rows, and commits them with a record of their sources.

    An item is a list of the work that is read together.
    """

    job: ConvertJob
    commits = True

    def plan(self, state: ConvertState) -> Sequence[list[Work]]:
        state.held = LogState()
        if state.rebuilds and state.work:
            state.work = [replace(each, may_commit=False) for each in state.work]
            state.work[-1].may_commit = True
        starts = [position for position in range(len(state.work)) if position not in state.joined]
        return [state.work[start:stop] for start, stop in itertools.pairwise([*starts, len(state.work)])]

    def amount(self, items: Sequence[list[Work]]) -> tuple[str, int | None]:
        return steps_in([work for item in items for work in item])

    def digest(self, items: Sequence[list[Work]]) -> str:
        return work_digest([work for item in items for work in item])

    def may_stop_after(self, item: list[Work]) -> bool:
        return item[-1].may_commit

    def worker(self, monitor: Monitor) -> Worker:
        def edited(item: list[Work], receipt: Receipt) -> Iterator[Episodes]:
            for batch in job.edits.apply(
                (each for work in item for each in read(work, receipt)), receipt.notes
            ):
                receipt.notes.counts["non_finite_rewards"] += pc.is_finite(batch.steps["rewards"]).false_count
                yield batch

        def read(work: Work, receipt: Receipt) -> Iterator[Episodes]:
            observe = functools.partial(self._observe, work, receipt)
            yield from read_work(job.reader, work, receipt.notes, monitor, observe)
            receipt.sources.update(work.sources)
            later_next_t(receipt.passed_over, work.passed_over)
            receipt.work += work.fingerprints
            receipt.replaced.merge(work.replaced)
            if work.task is not None and work.task.named_ids:
                receipt.named_ids = True
                receipt.add_rule(work.task.prefix, work.task.rule)

        job = self.job
        return Stager(
            job.destination, job.writing, monitor, edited, job.export, find_breaks=True, overlap=True
        )

    def _observe(self, work: Work, receipt: Receipt, batch: Episodes, places: Places | None) -> None:
        """Note which source gave each step, and when each open episode's source was written."""
        add_episodes(receipt.notes.samples, work.owners, batch)
        if work.task is not None and work.tokens and places is not None and self.job.export is None:
            receipt.traces.append(trace(batch, work.task.rule, work.tokens, places.parts, places.copies))
        if self.job.idle_seconds is not None and all(work.times):
            is_open = batch.endings == Ending.OPEN
            parts = np.full(batch.num_steps, np.argmax(work.times)) if places is None else places.parts
            times = np.array(work.times)[parts[batch.offsets[1:][is_open] - 1]].tolist()
            receipt.notes.seen.update(zip(batch.id_column.filter(is_open).to_pylist(), times, strict=True))

    def has_committed(self, state: ConvertState) -> bool:
        return state.run in state.committer.log.state.work

    def finish(self, state: ConvertState, receipts: list[Receipt]) -> None:
        if not receipts:
            return
        receipt = Receipt.merged(receipts)  # Step numbers run on from task to task, so all land or none.
        for key in receipt.notes.records.keys() & receipt.sources.keys():
            receipt.sources[key] = receipt.sources[key] | receipt.notes.records[key]
        keep_samples(receipt.notes.samples, receipt.sources, state.committer.log.state.sources)
        receipt.replaced.lost = state.lost & state.committer.log.live.keys()
        try:
            if not (self.has_committed(state) or self._is_sound(state, receipt)):
                raise _SetAside
            settle = functools.partial(self._settle_conflicts, state, receipt)
            outcome = state.committer.commit([receipt], state.run, settle)
        except (_SetAside, DataError, UsageError) as error:
            state.committer.discard(receipt)
            if not isinstance(error, _SetAside):
                raise
            state.outdated = True
            return
        state.outdated = bool(outcome.dropped)
        if not state.outdated:
            state.outcome.merge(outcome)
            state.read.merge(replace(receipt.notes, samples={}))
            # Their sources are in the log now, so planning again would not name them.
            state.read.skipped, state.notes.skipped = state.read.skipped + state.notes.skipped, []

    def _is_sound(self, state: ConvertState, receipt: Receipt) -> bool:
        """Whether the receipt can be committed. If not, the state knows what to plan without."""
        known = state.committer.log.state.sources
        if receipt.schema is not None and self.job.edits.label not in {
            each.get("edits") for each in known.values()
        }:
            self.job.edits.check_found(receipt.notes, receipt.schema)
        strict = bool(receipt.notes.skipped)  # A file that went before it was read must not count as skipped.
        if changed := self.job.reader.changed_since_read(receipt.sources, known, state.sizes, strict=strict):
            state.growing.update(changed)
            return False
        if self.job.reader.options.id_scope == "source":
            copies = find_copies(receipt.notes.samples, known, receipt.replaced.prefixes)
            receipt.notes.unread |= {key: str(error) for key, error in copies.items()}
        if receipt.notes.unread:
            state.refused, state.replans = state.refused | receipt.notes.unread, True
            return False
        # Before the commit, so that a crash between the two loses no entry.
        state.skipped.save(state.read.skipped + state.notes.skipped + receipt.notes.skipped)
        return True

    def _settle_conflicts(self, state: ConvertState, receipt: Receipt, merge: Merge) -> None:
        """Skip the steps that contradict the dataset, or plan again with their files set aside."""
        reader = self.job.reader
        work = [each for each in state.work if each.task and each.task.parts[0] in receipt.sources]
        if not (found := find_conflicts(reader, work, merge.conflicts())):
            merge.refuse()
        keys = {key for parts, _ in found for key in parts}
        if reader.replaces and keys - state.correcting and not state.rebuilds:
            state.correcting |= keys
        elif reader.options.on_error == "skip":
            for key in keys & receipt.sources.keys():  # So that a later run with `replace` reads them again.
                receipt.sources[key]["has_conflicts"] = True
            receipt.notes.skipped[:] = dict.fromkeys(
                [*receipt.notes.skipped, *(str(error) for _, error in found)]
            )
            return state.skipped.save(state.read.skipped + state.notes.skipped + receipt.notes.skipped)
        else:
            state.refused |= {key: str(skippable(error)) for parts, error in found for key in parts}
        state.replans = True
        raise _SetAside


class _SetAside(Exception):
    """A receipt is given up, and its work planned again."""
