"""`rollbeam record`: play the work items that the dataset does not hold yet."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rollbeam.acting.rollout import Player
from rollbeam.acting.work import RolloutOptions, RolloutPlan, plan_rollout
from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.spaces import same_values
from rollbeam.errors import UsageError
from rollbeam.io.commit import Committer, Outcome, publish
from rollbeam.io.commit_once import as_one, commit_once
from rollbeam.io.destination import open_destination
from rollbeam.io.log import CommitLog
from rollbeam.io.records import Json, LogState
from rollbeam.io.storage import Location
from rollbeam.io.write_options import WriteOptions
from rollbeam.io.writer import Receipt
from rollbeam.pipelines import lanes as local
from rollbeam.pipelines.running import Progress
from rollbeam.report.summaries import write_summary


def _work_id(plan: RolloutPlan, index: int) -> str:
    return f"{plan.key}/{index}"


def _remaining(plan: RolloutPlan, state: LogState) -> list[int]:
    return [index for index in range(plan.item_count) if _work_id(plan, index) not in state.work]


class _Playing:
    def __init__(self) -> None:
        self._player: Player | None = None

    def produce(self, item: tuple[RolloutPlan, int], receipt: Receipt) -> Iterator[Episodes]:
        plan, index = item
        self._player = self._player or Player(plan)
        for batch in self._player.play(index):
            yield batch
            local.advance(
                batch.num_steps if plan.options.steps else int((batch.endings != Ending.OPEN).sum())
            )
        receipt.work.append(_work_id(plan, index))


@dataclass(frozen=True)
class RecordJob:
    """`rollout.seed` must be set, so that a retried planning step plans the same work."""

    rollout: RolloutOptions
    destination: Location
    writing: WriteOptions

    def run_locally(self, lanes: local.Lanes, progress: Progress) -> Json:
        log, plan = self._open()
        committer, outcome = self._committer(log, plan), Outcome()
        unplayed = _remaining(plan, log.state)
        already_done = len(unplayed) < plan.item_count
        if unplayed:
            progress(
                "steps" if self.rollout.steps else "episodes",
                sum(map(plan.expected, unplayed)),
                lambda: lanes.advanced,
            )
        while unplayed:
            receipts, _ = lanes.run(
                self._stage, [(plan, index) for index in unplayed], seconds=local.WAVE_SECONDS
            )
            wave = committer.commit(receipts)
            outcome.merge(wave)
            already_done |= any(not log.state.work.isdisjoint(receipt.work) for receipt in wave.dropped)
            unplayed = _remaining(plan, log.state)
        return write_summary(self.destination, outcome, seed=self.rollout.seed, already_done=already_done)

    def graph(self, pipeline: Any) -> Any:
        import apache_beam as beam

        from rollbeam.transforms.dask_checks import run_id
        from rollbeam.transforms.spread import Begin, Collect, Spread

        return (
            pipeline
            | "Plan" >> Begin(self._items)
            | Spread()
            | self._stage()
            | Collect()
            | "Commit" >> beam.Map(functools.partial(RecordJob._commit, self, run_id(pipeline)))
        )

    def _open(self) -> tuple[CommitLog, RolloutPlan]:
        log = open_destination(self.destination)
        plan = plan_rollout(self.rollout)
        if log.state.schema is not None:
            for name, theirs in plan.spec.spaces.items():
                if not same_values(ours := log.state.schema.spec.spaces[name], theirs):
                    raise UsageError(
                        f"column {name!r} holds {ours}, but this environment has {theirs}, and a column's "
                        "type never changes",
                        "Record into a new dataset.",
                        place=self.destination,
                    )
        publish(log)
        return log, plan

    def _committer(self, log: CommitLog, plan: RolloutPlan) -> Committer:
        return Committer(log, {"command": "record", **plan.origin(), **self.writing.origin})

    def _stage(self) -> Any:
        from rollbeam.pipelines.staging import stage_work

        return stage_work(_Playing(), self.destination, self.writing)

    def _items(self) -> Any:
        log, plan = self._open()
        return [(plan, index) for index in _remaining(plan, log.state)]

    def _commit(self, run: str | None, receipts: Any) -> Any:
        log, plan = self._open()
        committer = self._committer(log, plan)
        outcome = commit_once(committer, log, as_one(receipts), run) if run else committer.commit(receipts)
        if left := len(_remaining(plan, log.state)):
            outcome.warnings.append(
                f"{left} work items clashed with another writer. Run again to record them."
            )
        already_done = sum(len(receipt.work) for receipt in receipts) < plan.item_count
        return write_summary(self.destination, outcome, seed=self.rollout.seed, already_done=already_done)
