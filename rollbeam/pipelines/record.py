"""`rollbeam.record`: play the work items that the dataset does not hold yet."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rollbeam.acting.environments import EnvLike
from rollbeam.acting.policies.spec import PolicyLike
from rollbeam.acting.rollout import RolloutOptions, RolloutPlan, RolloutWorker, plan_rollout
from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.spaces import same_values
from rollbeam.errors import UsageError, option
from rollbeam.io.dataset.destination import open_destination
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.dataset.publishing import publish
from rollbeam.io.dataset.transaction import Committer, Outcome
from rollbeam.io.dataset.writer import Receipt
from rollbeam.io.sources.contract import option_names
from rollbeam.io.storage.location import Location, PathLike, StorageOptions
from rollbeam.pipelines.export import ExportJob
from rollbeam.pipelines.job import Job, Monitor, Phase, State, Worker
from rollbeam.pipelines.options import FormatOptions, export_options, write_options
from rollbeam.pipelines.running import Run, runs_job
from rollbeam.pipelines.write import Stager
from rollbeam.report.summaries import write_summary

_Item = tuple[RolloutPlan, int]


@runs_job
def record(
    env: EnvLike,
    dataset: PathLike,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    policy: PolicyLike = "random",
    seed: int | None = None,
    num_envs: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    deterministic: bool = False,
    infos: bool = False,
    to: str = "transitions",
    pack: Sequence[str] = (),
    fps: float | None = None,
    format_options: FormatOptions = None,
    max_rows_per_file: int | None = None,
    max_file_size: int | str | None = None,
    compress: Mapping[str, str] | None = None,
    layout: str = "full",
    images: str = "auto",
    tags: Mapping[str, str] | None = None,
    storage_options: StorageOptions = None,
    workers: int = 1,
    beam_args: Sequence[str] = (),
) -> Run:
    """Play a policy in an environment, and write its steps.

    Called again with the same arguments and seed, it adds only what is missing. The arguments from `to` to
    `storage_options` are those of `rollbeam.write`.

    Args:
        env: A Gymnasium id, `package.module:factory`, a function that builds the environment, or the
            environment itself, which is copied and left as it is.
        dataset: A new or existing dataset, local or in a cloud store.
        episodes: Exactly this many episodes. Give this or `steps`.
        steps: Whole episodes of this many steps in all, or a little more.
        policy: A policy's file or name (docs/policies.md), a function of `obs`, a factory, a torch module or
            a Stable-Baselines3 model.
        seed: Without one, a fresh seed is drawn and shown.
        num_envs: How many environments to step together.
        env_kwargs: For `gymnasium.make` or the factory.
        deterministic: Take the most likely action instead of sampling.
        infos: Keep each step's info, as JSON.
        workers: How many processes to use.
        beam_args: Beam's own options, such as `["--runner=DataflowRunner"]`, to run it elsewhere.

    Returns:
        What was written, as `rollbeam record --json` prints it.
    """
    rollout, root = RolloutOptions.from_arguments(locals()), Location.of(dataset, storage_options)
    notice = None
    if seed is None:
        notice = "Seed", f"{rollout.seed}. To resume or repeat this run, add {option('seed', rollout.seed)}."
    if (export := export_options(to, root, locals())) is None:
        return Run(RecordJob(rollout, root, write_options(locals())), workers, beam_args, notice)
    plan = plan_rollout(rollout)
    if "fps" in option_names(export.writer.Options):
        export = replace(export, format_options={"fps": plan.env.render_fps, **export.format_options})
    export.writer.check_spec(plan.spec)
    export.writer.check_options(export, plan.spec)
    job = ExportJob.of(
        export,
        [plan.origin(), infos, export.writing.tags],
        lambda staged: RecordJob(rollout, staged, export.staging_options),
        resumes=True,
    )
    return Run(job, workers, beam_args, notice)


@dataclass(kw_only=True)
class RecordState(State):
    plan: RolloutPlan
    committer: Committer
    run: str | None
    outcome: Outcome = field(default_factory=Outcome)

    def unplayed(self) -> list[_Item]:
        held, plan = self.committer.log.state.work, self.plan
        return [(plan, index) for index in range(plan.item_count) if _work_id(plan, index) not in held]


def _work_id(plan: RolloutPlan, index: int) -> str:
    return f"{plan.key}/{index}"


@dataclass(frozen=True)
class RecordJob(Job[RecordState]):
    """The job of `record`.

    `rollout.seed` must be set, so that a retried planning step plans the same work.
    """

    rollout: RolloutOptions
    destination: Location
    writing: WriteOptions

    @property
    def phases(self) -> Sequence[Phase[Any]]:
        return [Play(self)]

    def start(self, run: str | None) -> RecordState:
        log, plan = open_destination(self.destination), plan_rollout(self.rollout)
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
        origin = {"command": "record", **plan.origin(), **self.writing.origin}
        return RecordState(plan=plan, committer=Committer(log, origin), run=run)

    def result(self, state: RecordState) -> Json:
        left = len(state.unplayed()) if state.outdated else 0
        if left:
            state.outcome.warnings.append(
                f"{left} work items clashed with another writer. Run again to record them."
            )
        already_done = state.outcome.work + left < state.plan.item_count
        return write_summary(
            self.destination, state.outcome, seed=self.rollout.seed, already_done=already_done
        )


@dataclass(frozen=True)
class Play(Phase[RecordState]):
    """Plays the work items, stages their rows and commits them."""

    job: RecordJob
    commits = True

    def plan(self, state: RecordState) -> Sequence[_Item]:
        return state.unplayed()

    def amount(self, items: Sequence[_Item]) -> tuple[str, int | None]:
        unit = "steps" if self.job.rollout.steps else "episodes"
        return unit, sum(plan.expected(index) for plan, index in items)

    def worker(self, monitor: Monitor) -> Worker:
        rollouts: RolloutWorker | None = None

        def play(item: _Item, receipt: Receipt) -> Iterator[Episodes]:
            nonlocal rollouts
            plan, index = item
            rollouts = rollouts or RolloutWorker(plan)
            for batch in rollouts.play(index):
                yield batch
                monitor.advance(
                    batch.num_steps if plan.options.steps else int((batch.endings != Ending.OPEN).sum())
                )
            receipt.work.append(_work_id(plan, index))

        return Stager(self.job.destination, self.job.writing, monitor, play, overlap=True)

    def finish(self, state: RecordState, receipts: list[Receipt]) -> None:
        if receipts:
            outcome = state.committer.commit(receipts, state.run)
            state.outcome.merge(outcome)
            state.outdated = bool(outcome.dropped)
