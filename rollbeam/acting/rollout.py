"""Playing a work item: environments and a policy in, batches of episodes out."""

import contextlib
from collections.abc import Iterator

import numpy as np
from gymnasium.vector import VectorEnv

from rollbeam.acting.actor import Actor, PolicyFailure
from rollbeam.acting.environments import EnvMaker
from rollbeam.acting.identity import digest, name_of, without_secrets
from rollbeam.acting.quotas import EpisodeQuota, Quota, StepBudget
from rollbeam.acting.steppers import PlainStepper, Stepper, VectorStepper
from rollbeam.acting.work import RolloutPlan
from rollbeam.episodes.batch import BATCH_BYTES, Episodes
from rollbeam.episodes.env_values import Misfit
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spec import RESERVED_COLUMNS
from rollbeam.episodes.step_buffer import StepBuffer
from rollbeam.errors import DataError, RollbeamError, describe

_STANDARD_COLUMNS = frozenset((*RESERVED_COLUMNS, "infos"))


class Player:
    """Plays a plan's work items. The policy is loaded once; each item gets fresh environments."""

    def __init__(self, plan: RolloutPlan, batch_bytes: int = BATCH_BYTES) -> None:
        policy = plan.options.policy
        if policy.fingerprint() != plan.policy_hash:
            raise RollbeamError(
                f"policy {policy.name}: it has changed since the run was planned. "
                "Run the command again, and leave the policy as it is while recording."
            )
        self._plan, self._batch_bytes = plan, batch_bytes
        self._maker = EnvMaker(plan.env.source, plan.options.env_kwargs)
        self._policy = policy.load(plan.spec.observation, plan.spec.action)

    def play(self, index: int) -> Iterator[Episodes]:
        """The item's rows in batches of bounded size. An episode may come in several pieces, in order.

        Raises:
            RollbeamError: The environment or policy failed. The message names the episode and step.
        """
        plan, options = self._plan, self._plan.options
        due = plan.expected(index)
        quota: Quota = (
            EpisodeQuota(due, plan.slots)
            if options.episodes is not None
            else StepBudget(due, plan.slots, plan.env.horizon, late_start=not plan.env.vector)
        )
        # Hashed, so that it shares nothing with the generators that the environments seed.
        rng = np.random.default_rng(int(digest("actions", options.seed, plan.item_seed(index)), 16))
        actor = Actor(self._policy, plan.slots, rng, options.deterministic)
        buffer = StepBuffer(plan.spec, plan.slots, f"{plan.key[:12]}-{index}-", self._batch_bytes)
        stepper = self._stepper(plan.item_seed(index))
        try:
            yield from _Game(plan, stepper, actor, buffer, quota).batches()
        except BaseException:
            with contextlib.suppress(Exception):  # The first failure is the one to report.
                stepper.close()
            raise
        try:
            stepper.close()
        except Exception as error:
            raise RollbeamError(
                f"environment {name_of(plan.env.source)}: closing it after work item {index} failed "
                f"({without_secrets(describe(error), options.env_kwargs)}). Correct its close method."
            ) from error

    def _stepper(self, seed: int) -> Stepper:
        plan, infos = self._plan, self._plan.options.infos
        if not plan.env.vector:
            return PlainStepper(self._maker.make, plan.spec, plan.slots, seed, infos=infos)
        maker = self._maker
        env = maker.make_own_vector(plan.slots, plan.env.horizon) if plan.env.own_vector else maker.make()
        if not isinstance(env, VectorEnv) or env.num_envs != plan.slots:
            env.close()
            raise RollbeamError(
                f"environment {name_of(plan.env.source)}: the run was planned for a vector of {plan.slots}, "
                "but this worker built something else. Make the factory give the same on every machine."
            )
        return VectorStepper(env, plan.spec, seed, infos=infos)


class _Game:
    """The loop of one work item."""

    def __init__(
        self, plan: RolloutPlan, stepper: Stepper, actor: Actor, buffer: StepBuffer, quota: Quota
    ) -> None:
        self._plan, self._stepper, self._actor = plan, stepper, actor
        self._buffer, self._quota = buffer, quota
        self._playing: Array = quota.first()
        self._steps = 0
        self._in_policy = False

    def batches(self) -> Iterator[Episodes]:
        with self._located():
            self._stepper.start(self._playing)
        while self._playing.any():
            with self._located():
                while not self._buffer.full and np.count_nonzero(self._playing):
                    self._step()
                batch = self._buffer.flush()
            if batch is not None:
                yield batch

    def _step(self) -> None:
        stepper, actor = self._stepper, self._actor
        active = stepper.ready(self._playing)
        count = int(np.count_nonzero(active))
        if not count:
            stepper.step(None, active)
            return
        obs = stepper.observations()
        self._in_policy = True
        actions, outputs = actor.act(obs, active)
        self._in_policy = False
        step = stepper.step(actions, active)

        self._in_policy = True
        if not _STANDARD_COLUMNS.isdisjoint(outputs):
            name = min(_STANDARD_COLUMNS & outputs.keys())
            raise DataError(f"the policy's output {name!r} has the name of a standard column. Rename it.")
        columns = {
            "obs": obs,
            "actions": actions,
            "rewards": step.rewards,
            "new_obs": step.new_obs,
            **outputs,
        }
        if step.infos is not None:
            columns["infos"] = step.infos
        ended = (step.terminated | step.truncated) & active
        self._buffer.add(columns, step.terminated, step.truncated, active)
        # The policy also ran for the slots that are being reset, and must not remember that.
        actor.observe(step.rewards, ended | ~active)
        self._in_policy = False
        self._steps += count

        if np.count_nonzero(ended):
            running = self._playing & ~ended
            starting = self._quota.next(ended, running, self._buffer.t, self._steps)
            self._playing = running | starting
            stepper.start(starting)

    @contextlib.contextmanager
    def _located(self) -> Iterator[None]:
        """Adds the episode and step to any failure."""
        try:
            yield
        except Exception as error:
            plan, slot = self._plan, None if self._in_policy else self._stepper.slot
            if isinstance(error, Misfit | PolicyFailure) and error.slot is not None:
                slot = error.slot
            if isinstance(error, RollbeamError):
                cause = str(error)
            elif self._in_policy:
                cause = f"policy {plan.options.policy.name} raised {describe(error)}. Correct the policy."
            else:
                cause = (
                    f"environment {name_of(plan.env.source)} raised {describe(error)}. "
                    "Correct the environment, or the actions that it gets."
                )
            kind = DataError if isinstance(error, DataError) else RollbeamError
            raise kind(f"{self._place(slot)}: {without_secrets(cause, plan.options.env_kwargs)}") from error

    def _place(self, slot: int | None) -> str:
        suspects = self._playing.nonzero()[0].tolist() if slot is None else [slot]
        if not suspects:
            return f"environment {name_of(self._plan.env.source)}"
        place = f"episode {self._buffer.episode_id(suspects[0])}, step {self._buffer.t[suspects[0]]}"
        return (
            place if len(suspects) == 1 else f"{place} (or another of the {len(suspects)} stepped together)"
        )
