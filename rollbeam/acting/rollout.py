"""Playing a work item: environments and a policy in, batches of episodes out."""

import contextlib
from collections.abc import Iterator

import numpy as np

from rollbeam.acting.actor import Actor
from rollbeam.acting.game import EnvironmentLoop, open_stepper
from rollbeam.acting.identity import digest, name_of, without_secrets
from rollbeam.acting.quotas import EpisodeQuota, Quota, StepBudget
from rollbeam.acting.work import RolloutPlan
from rollbeam.episodes.batch import BATCH_BYTES, Episodes
from rollbeam.episodes.step_buffer import StepBuffer
from rollbeam.errors import RollbeamError, describe


class RolloutWorker:
    """Plays a plan's work items. The policy is loaded once; each item gets fresh environments."""

    def __init__(self, plan: RolloutPlan, batch_bytes: int = BATCH_BYTES) -> None:
        policy = plan.options.policy
        if policy.fingerprint((plan.spec.observation, plan.spec.action)) != plan.policy_hash:
            raise RollbeamError(
                "it has changed since the run was planned",
                "Run the command again, and leave the policy as it is while recording.",
                place=f"policy {policy.name}",
            )
        self._plan, self._batch_bytes = plan, batch_bytes
        self._maker = plan.env.maker(plan.options.env_kwargs)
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
        stepper = open_stepper(self._maker, plan.env, plan.slots, plan.item_seed(index), infos=options.infos)
        try:
            yield from EnvironmentLoop(plan.env, options.env_kwargs, stepper, actor, buffer, quota).batches()
        except BaseException:
            with contextlib.suppress(Exception):  # The first failure is the one to report.
                stepper.close()
            raise
        try:
            stepper.close()
        except Exception as error:
            raise RollbeamError(
                f"closing it after work item {index} failed "
                f"({without_secrets(describe(error), options.env_kwargs)})",
                "Correct its close method.",
                place=f"environment {name_of(plan.env.source)}",
            ) from error
