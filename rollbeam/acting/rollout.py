"""Dividing a recording into work items, and playing one of them. Any worker plays an item alike."""

import contextlib
import dataclasses
import numbers
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from rollbeam.acting.env_loop import (
    ASSUMED_HORIZON,
    Actor,
    EnvironmentLoop,
    EpisodeQuota,
    Quota,
    StepBudget,
    open_stepper,
    share,
)
from rollbeam.acting.environments import EnvFacts, EnvMaker, EnvSource, env_source
from rollbeam.acting.identity import digest, name_of, without_secrets
from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.episodes.batch import BATCH_BYTES, Episodes
from rollbeam.episodes.infos import to_json_value
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import row_bytes
from rollbeam.episodes.step_buffer import StepBuffer
from rollbeam.errors import RollbeamError, UsageError, as_dict, describe, option
from rollbeam.io.dataset.origins import kept_kwargs

MAX_SLOTS = 65_536
# The first seed and the number of seeds each stay below this, so every seed fits an int32.
_SEED_RANGE = 1 << 30
# Enough items for two workers to share, and for a killed run to redo little.
_WANTED_ITEMS = 12
# Seconds of play in a plain environment: long beside building it.
_ITEM_STEPS = 24_000
_PLAIN_SLOTS, _VECTOR_SLOTS = 8, 1024
# Episodes stay in memory or on disk until they end, so large observations get fewer slots.
_PLAIN_STEP_BYTES, _VECTOR_STEP_BYTES = 64 << 10, 256 << 10
# An item may pass its step budget by an episode, so it should hold many.
_FEWEST_HORIZONS = 16


@dataclass(frozen=True, kw_only=True)
class RolloutOptions:
    """What to record. Exactly one of `episodes` and `steps` is given; without `seed`, the plan draws one.

    `env` is a Gymnasium id, `module:Id`, `package.module:factory` or a picklable factory. A factory is
    called with `env_kwargs` and returns an Env or a VectorEnv.
    """

    env: EnvSource
    policy: PolicySpec
    episodes: int | None = None
    steps: int | None = None
    seed: int | None = None
    num_envs: int | None = None
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    deterministic: bool = False
    infos: bool = False

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "RolloutOptions":
        """From the `locals()` of `rollbeam.record` or `Rollout`. Without a seed, it draws one."""
        given = {each.name: arguments[each.name] for each in dataclasses.fields(cls)}
        given["env"] = env_source(given["env"], given["env_kwargs"])
        given["policy"] = PolicySpec.parse(given["policy"], arguments["storage_options"])
        given["seed"] = secrets.randbelow(2**31) if given["seed"] is None else given["seed"]
        return cls(**given)

    def __post_init__(self) -> None:
        if not (self.env.strip() if isinstance(self.env, str) else callable(self.env)):
            raise UsageError(
                f"{self.env!r:.80} is not an environment",
                "Give a Gymnasium id, an environment, or a function that builds one.",
            )
        if not isinstance(self.policy, PolicySpec):
            raise UsageError(f"the policy must be a PolicySpec, not {self.policy!r}", "Use PolicySpec.parse.")
        if (self.episodes is None) == (self.steps is None):
            raise UsageError(
                "the amount to record is not clear", f"Give either {option('episodes')} or {option('steps')}."
            )
        for name, least in (("episodes", 1), ("steps", 1), ("num_envs", 1), ("seed", 0)):
            if (value := getattr(self, name)) is None:
                continue
            if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
                raise UsageError(f"{option(name)} is {value!r}", f"Give a whole number, {least} or more.")
            object.__setattr__(self, name, int(value))
        if (self.num_envs or 0) > MAX_SLOTS:
            raise UsageError(
                f"num_envs must be at most {MAX_SLOTS}, not {self.num_envs}", "Add workers instead."
            )
        object.__setattr__(self, "env_kwargs", as_dict(self.env_kwargs, "env_kwargs"))
        for name in ("deterministic", "infos"):
            if not isinstance(getattr(self, name), bool):
                raise UsageError(f"{option(name)} is {getattr(self, name)!r}", "Give True or False.")

    @property
    def amount(self) -> dict[str, int]:
        return {"episodes": self.episodes} if self.episodes else {"steps": self.steps or 0}


@dataclass(frozen=True)
class RolloutPlan:
    """Work items `0 .. item_count - 1`. The rows of each follow from this plan and its index alone."""

    options: RolloutOptions
    env: EnvFacts
    policy_hash: str
    slots: int
    item_count: int
    key: str
    first_seed: int

    @property
    def spec(self) -> Spec:
        return self.env.spec

    def expected(self, index: int) -> int:
        """The episodes or steps that the item is due."""
        if not 0 <= index < self.item_count:
            raise IndexError(f"work item {index} is not among the plan's {self.item_count}")
        if self.options.episodes is not None:
            return share(self.options.episodes, self.item_count, index)
        # Budgets are whole time limits, so episodes of fixed length overshoot in the last item only.
        steps, unit = self.options.amount["steps"], self.env.horizon or ASSUMED_HORIZON
        units = _ceil(steps, unit)
        surplus = units * unit - steps if index == self.item_count - 1 else 0
        return share(units, self.item_count, index) * unit - surplus

    def item_seed(self, index: int) -> int:
        """The seed of the item's slot 0. Slot `s` has this plus `s`."""
        return self.first_seed + index * self.slots

    def origin(self) -> dict[str, Any]:
        """Where the rows come from, as strict JSON: with their ids and actions, enough to replay them."""
        return {
            "key": self.key,
            "env": name_of(self.env.source),
            "env_kwargs": kept_kwargs(name_of(self.env.source), to_json_value(self.options.env_kwargs)),
            "policy": self.options.policy.name,
            "policy_hash": self.policy_hash,
            "deterministic": self.options.deterministic,
            "seed": self.options.seed,
            **self.options.amount,
            "items": self.item_count,
            "slots": self.slots,
            "own_vector": self.env.own_vector,
            "first_seed": self.first_seed,
            "gymnasium": gym.__version__,
        }


def plan_rollout(options: RolloutOptions) -> RolloutPlan:
    """Build the environment and load the policy, so that a bad one is refused before anything is played."""
    if options.seed is None:
        options = dataclasses.replace(options, seed=secrets.randbelow(2**31))
    env = EnvMaker(options.env, options.env_kwargs).inspect()
    if options.num_envs and env.fixed_slots and options.num_envs != env.fixed_slots:
        raise UsageError(
            f"the factory builds {env.fixed_slots} environments, but num_envs is {options.num_envs}",
            "Leave num_envs out, or change the factory's arguments.",
            place=f"environment {name_of(env.source)}",
        )
    slots, item_count = _divide(options, env)
    if slots * item_count > _SEED_RANGE:
        raise UsageError(
            f"this run needs {slots * item_count:,} environment seeds, and one run has {_SEED_RANGE:,}",
            "Record it in several runs with different seeds.",
        )
    policy_hash = options.policy.fingerprint((env.spec.observation, env.spec.action))
    policy = options.policy.load(env.spec.observation, env.spec.action)
    Actor(policy, 1, np.random.default_rng(0), options.deterministic)  # It refuses what it cannot play.
    draw = (options.seed, options.amount, slots)
    played = (env.source, options.env_kwargs, env.own_vector, policy_hash, options.deterministic)
    key = digest(draw, played, item_count)
    return RolloutPlan(options, env, policy_hash, slots, item_count, key, int(digest(draw), 16) % _SEED_RANGE)


def _divide(options: RolloutOptions, env: EnvFacts) -> tuple[int, int]:
    """The numbers of slots and of items. Sizes are in units: episodes, or time limits' worth of steps."""
    by_steps, obs_bytes = options.episodes is None, max(1, row_bytes(env.spec.observation))
    # Episodes without a time limit tend to be short where observations are small, as in card games.
    horizon = env.horizon or (ASSUMED_HORIZON if by_steps or obs_bytes > 64 else ASSUMED_HORIZON // 10)
    units = options.episodes or _ceil(options.amount["steps"], horizon)
    given = env.fixed_slots or options.num_envs
    most, room = (_VECTOR_SLOTS, _VECTOR_STEP_BYTES) if env.own_vector else (_PLAIN_SLOTS, _PLAIN_STEP_BYTES)
    most = given or max(1, min(most, room // obs_bytes))

    # A wide vector idles while its slowest slot finishes, and long quotas make that a small part.
    per_slot = max(1, min(most // 16, 4 if by_steps else 64)) if env.vector else 1
    largest = max(_ITEM_STEPS // horizon, most * per_slot)
    smallest = max(given or 1, _FEWEST_HORIZONS if by_steps else 1, min(largest, 2000 // horizon))
    if env.own_vector:
        smallest = max(smallest, min(largest, 64 if by_steps else 512))
    size = max(smallest, min(largest, units // _WANTED_ITEMS))
    item_count = max(1, units // size)

    # Building an environment for a single episode would often cost more than the episode.
    per_item = units // item_count
    return given or max(1, min(most, per_item if by_steps else per_item // 2)), item_count


def _ceil(total: int, size: int) -> int:
    return -(-total // size)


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
        prefix = f"{plan.key[:12]}-{index}-"
        buffer = StepBuffer(plan.spec, plan.slots, prefix, self._batch_bytes, borrow=True)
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
