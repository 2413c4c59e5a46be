"""`rollbeam convert`: append the source files that the dataset does not hold yet."""

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rollbeam.episodes.batch import Episodes
from rollbeam.errors import DataError, UsageError
from rollbeam.io.commit import Committer, Outcome
from rollbeam.io.commit_once import as_one, commit_once
from rollbeam.io.destination import resume_destination
from rollbeam.io.formats.contract import Notes
from rollbeam.io.log import COMMITS, CommitLog
from rollbeam.io.records import Json, later_next_t
from rollbeam.io.skipped import SkippedList
from rollbeam.io.sources import Planned, SourceReader, Work
from rollbeam.io.storage import Location
from rollbeam.io.write_options import WriteOptions
from rollbeam.io.writer import Receipt
from rollbeam.pipelines import lanes as local
from rollbeam.pipelines.planning import plan_locally, read_with_progress
from rollbeam.pipelines.running import Progress
from rollbeam.report.summaries import write_summary

# Of the source datasets' own origins, which every commit repeats.
_MOST_ORIGINS = 20


@dataclass(frozen=True)
class _Reading:
    reader: SourceReader

    def produce(self, item: Work | Planned, receipt: Receipt) -> Iterator[Episodes]:
        from rollbeam.transforms.planning import tick_off

        if isinstance(item, Planned):
            receipt.planned_at = item.version
            receipt.notes.merge(item.notes)
            return
        yield from read_with_progress(self.reader, item, receipt.notes)
        tick_off([item], receipt.notes)
        receipt.sources.update(item.sources)
        later_next_t(receipt.passed_over, item.passed_over)
        receipt.work += item.fingerprints
        receipt.named_ids |= item.task is not None and item.task.named_ids


@dataclass(frozen=True)
class ConvertJob:
    reader: SourceReader
    destination: Location
    writing: WriteOptions

    def __post_init__(self) -> None:
        for root in self.reader.roots:
            if root.is_within(self.destination):
                raise UsageError(
                    f"{root} is both a source and the destination, or inside it",
                    "Choose another destination.",
                )

    def run_locally(self, lanes: local.Lanes, progress: Progress) -> Json:
        log, outcome, notes = resume_destination(self.destination), Outcome(), Notes()
        skipped = SkippedList(self.destination)
        growing: set[str] = set()
        while True:  # Planned again when another run gets there first, or a file changes under us.
            committer, planning = self._committer(log, log.state.version), Notes()
            work = plan_locally(self.reader, log.state, planning, lanes, progress, busy=growing)
            while work:
                cuts = [item.may_commit for item in work]
                receipts, done = lanes.run(self._stage, work, seconds=local.WAVE_SECONDS, may_stop_after=cuts)
                receipt = as_one(receipts)  # Step numbers run on from task to task.
                listed = notes.skipped + planning.skipped + receipt.notes.skipped
                wave = self._land(committer, log, receipt, growing, functools.partial(skipped.save, listed))
                if wave.dropped:
                    break
                outcome.merge(wave)
                notes.merge(receipt.notes)
                notes.skipped += planning.skipped
                work, planning.skipped = work[done:], []
            else:
                notes.merge(planning)
                return self._summary(log, outcome, notes, skipped)

    def _land(
        self,
        committer: Committer,
        log: CommitLog,
        receipt: Receipt,
        growing: set[str],
        keep_list: Callable[[], None],
        run: str | None = None,
    ) -> Outcome:
        try:
            if changed := self.reader.changed_since_read(receipt.sources):
                growing.update(changed)
                return Outcome(dropped=[receipt])
            keep_list()  # Before the commit, so that a crash between the two loses no entry.
            return commit_once(committer, log, receipt, run)
        except DataError:
            committer.discard(receipt)
            raise

    def graph(self, pipeline: Any) -> Any:
        import apache_beam as beam

        from rollbeam.transforms.dask_checks import run_id
        from rollbeam.transforms.planning import plan_reading
        from rollbeam.transforms.spread import Collect

        run = run_id(pipeline)
        skipped = SkippedList(self.destination) if run else None  # One name for all attempts.
        return (
            plan_reading(pipeline, self.reader, self.destination)
            | self._stage()
            | "CollectReceipts" >> Collect()
            | "Commit" >> beam.Map(functools.partial(ConvertJob._commit, self, run, skipped))
        )

    def _committer(self, log: CommitLog, planned_at: int | None) -> Committer:
        origin: Json = {"command": "convert", "sources": [root.url for root in self.reader.roots]}
        if where := self.reader.options.where:
            origin |= {"where": where.text}
        datasets = (root for root in self.reader.roots if (root / COMMITS).exists())
        if earlier := [json.loads(text) for root in datasets for text in CommitLog(root).state.origins]:
            origin |= {"from": earlier[:_MOST_ORIGINS]}
        return Committer(log, origin | self.writing.origin, planned_at=planned_at)

    def _stage(self) -> Any:
        from rollbeam.pipelines.staging import stage_work

        return stage_work(_Reading(self.reader), self.destination, self.writing, find_breaks=True)

    def _commit(self, run: str | None, skipped: Any, receipts: Any) -> Any:
        from rollbeam.transforms.planning import check_all_ticked_off

        log, receipt = CommitLog(self.destination), as_one(receipts)
        committer = self._committer(log, receipt.planned_at)
        skipped = skipped or SkippedList(self.destination)
        if run in log.state.work:  # The sources may have changed since, which no longer matters.
            outcome = commit_once(committer, log, receipt, run)
        else:
            check_all_ticked_off(receipt.notes)
            keep_list = functools.partial(skipped.save, receipt.notes.skipped)
            outcome = self._land(committer, log, receipt, set(), keep_list, run)
        if outcome.dropped:
            outcome.warnings.append(
                "Another run converted some of these files first, or one changed. Run again."
            )
        return self._summary(log, outcome, receipt.notes, skipped)

    def _summary(self, log: CommitLog, outcome: Outcome, notes: Notes, skipped: SkippedList) -> Json:
        if notes.skipped:
            outcome.warnings.append(f"All that was skipped is listed in {skipped.location}.")
        return write_summary(
            self.destination,
            outcome,
            notes,
            already_done=bool(log.state.sources)
            and not outcome.totals.steps
            and not (notes.warnings or notes.skipped),
            repeats_dropped=notes.counts["repeats_dropped"],
            changed_sources=notes.counts["changed_sources"],
            waiting_sources=notes.counts["waiting_sources"],
            skipped=len(notes.skipped),
            breaks=outcome.ledger.breaks,
        )
