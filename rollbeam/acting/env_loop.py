"""The environment loop that `record` and `train` share: an actor steps environments until a quota is met."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.vector import VectorEnv

from rollbeam.acting.environments import EnvFacts, EnvMaker
from rollbeam.acting.identity import name_of, without_secrets
from rollbeam.acting.policies.base import Policy, Prediction
from rollbeam.acting.policies.builtin import NO_BEST_ACTION, MaskedRandomPolicy, RandomPolicy
from rollbeam.acting.policies.distributions import PolicyFailure
from rollbeam.acting.space_leaves import assemble
from rollbeam.acting.steppers import PlainStepper, Stepper, VectorStepper
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.env_values import OutOfSpace
from rollbeam.episodes.nests import Array, Nest, map_nest
from rollbeam.episodes.schema import RESERVED_COLUMNS
from rollbeam.episodes.spaces import row_bytes
from rollbeam.episodes.step_buffer import StepBuffer
from rollbeam.errors import DataError, RollbeamError, UsageError, describe

__all__ = ["Actor", "Decision", "PolicyFailure"]
# `random` is drawn this far ahead: enough to hide numpy's cost per call, and still in the cache.
_BLOCK_BYTES = 256 << 10
_BLOCK_STEPS = 256
# Stands in for the time limit of an environment that has none.
ASSUMED_HORIZON = 1000
_STANDARD_COLUMNS = frozenset((*RESERVED_COLUMNS, "infos"))


class Decision(NamedTuple):
    """An actor's answer for one step: the actions for the environment, and the columns to record.

    Later calls never write to either.
    """

    actions: Nest
    outputs: dict[str, Nest]


class Actor:
    """Calls the policy once per step for all slots, and keeps each slot's memory in `buffer`."""

    def __init__(self, policy: Policy, slots: int, rng: np.random.Generator, deterministic: bool) -> None:
        if deterministic and isinstance(policy, RandomPolicy | MaskedRandomPolicy):
            raise UsageError(*NO_BEST_ACTION)
        self.policy, self.buffer = policy, policy.new_buffer(slots)
        self._slots, self._rng, self._deterministic = slots, rng, deterministic
        self._ahead = self._drawn_ahead(policy) if isinstance(policy, RandomPolicy) else None

    def act(self, obs: Nest, active: Array | None = None) -> Decision:
        """Decide for every slot. Slots that are not `active` go unchecked, but still get a valid action."""
        if self._ahead is not None:
            return next(self._ahead)
        prediction = self.policy.predict(obs, self.buffer, active, self._rng)
        decision = self._decide(prediction, self._slots)
        if self.policy.is_recurrent:
            state = None if self.policy.initial_state is None else prediction.columns["state_out"]
            self.buffer.remember(decision.actions, state, prediction.outputs)
        return decision

    def observe(self, rewards: Array, done: Array) -> None:
        """Take in the result of the last decision. Slots that are `done` start afresh."""
        if self.policy.is_recurrent:
            self.buffer.observe(rewards, done)

    def reset(self, mask: Array) -> None:
        if self.policy.is_recurrent:
            self.buffer.clear(mask)

    def _decide(self, prediction: Prediction, rows: int) -> Decision:
        space = self.policy.action_space
        draws = [part.mode() if self._deterministic else part.sample(self._rng) for part in prediction.parts]
        outputs: dict[str, Nest] = {}
        logps = [draw.logp for draw in draws if draw.logp is not None]
        if prediction.chosen_logp is not None:
            outputs["action_logp"] = prediction.chosen_logp
        elif len(logps) == len(draws):
            outputs["action_logp"] = logps[0] if len(logps) == 1 else sum(logps, np.zeros(rows))
        if any(draw.raw is not None for draw in draws):
            raw = (draw.actions.copy() if draw.raw is None else draw.raw for draw in draws)
            outputs["raw_actions"] = assemble(raw, space)
        return Decision(assemble((draw.actions for draw in draws), space), outputs | prediction.columns)

    def _drawn_ahead(self, policy: RandomPolicy) -> Iterator[Decision]:
        slots = self._slots
        steps = min(max(_BLOCK_BYTES // (slots * (row_bytes(policy.action_space) + 8)), 1), _BLOCK_STEPS)
        while True:
            actions, outputs = self._decide(policy.for_rows(steps * slots), steps * slots)
            logp, nested = outputs["action_logp"], not isinstance(actions, np.ndarray)
            for start in range(0, steps * slots, slots):
                rows = slice(start, start + slots)
                step = _rows_of(actions, rows) if nested else actions[rows]
                yield Decision(step, {"action_logp": logp[rows]})


def _rows_of(nest: Nest, rows: slice) -> Nest:
    return map_nest(lambda leaf: leaf[rows], nest)


def share(total: int, parts: int, index: int) -> int:
    """Part `index` of `total` split as evenly as can be, the larger parts first."""
    return total // parts + (index < total % parts)


class Quota(Protocol):
    def first(self) -> Array:
        """The slots that play from the start."""

    def next(self, ended: Array, running: Array, t: Array, steps: int) -> Array:
        """The slots that start an episode, now that those in `ended` have finished one.

        `running` marks the slots still in an episode, `t` has their lengths, and `steps` counts all rows.
        """


class EpisodeQuota:
    """A fixed number of episodes for each slot. Stopping at the first N to finish would favour short ones."""

    def __init__(self, episodes: int, slots: int) -> None:
        self._left = episodes // slots + (np.arange(slots) < episodes % slots)

    def first(self) -> Array:
        return np.asarray(self._left > 0)

    def next(self, ended: Array, running: Array, t: Array, steps: int) -> Array:
        self._left -= ended
        return np.asarray(ended & (self._left > 0))


class StepBudget:
    """Whole episodes until `budget` steps are reached. A slot that is refused an episode never plays again.

    With `late_start`, slots can wait for their first episode, so one slot alone finds out how long the
    episodes are when no time limit says.
    """

    def __init__(self, budget: int, slots: int, horizon: int | None, *, late_start: bool) -> None:
        self._budget, self._horizon, self._finished = budget, horizon, 0
        count = 1 if late_start and horizon is None else max(1, budget // (horizon or ASSUMED_HORIZON))
        self._first = np.arange(slots) < count
        self._waiting, self._none = ~self._first & late_start, np.zeros(slots, bool)

    def first(self) -> Array:
        return self._first.copy()

    def next(self, ended: Array, running: Array, t: Array, steps: int) -> Array:
        self._finished += int(np.count_nonzero(ended))
        # Unfinished steps count too: the episodes that finish first are the short ones.
        mean = min(steps / self._finished, self._horizon or math.inf)
        if self._budget - steps > mean * (len(ended) + 1):  # Even with an episode to come in every slot.
            starting, self._waiting = ended | self._waiting, self._none
            return np.asarray(starting)
        if self._horizon is None:
            to_come = mean * int(np.count_nonzero(running))
        else:
            to_come = float(np.clip(self._horizon - t[running], 1, mean).sum())
        wanted = max(0, math.ceil((self._budget - steps - to_come) / mean))
        starting = np.zeros(len(ended), bool)
        starting[np.concatenate([np.flatnonzero(ended), np.flatnonzero(self._waiting)])[:wanted]] = True
        self._waiting = self._waiting & ~starting
        return starting


class Endless:
    """A quota under which every slot plays until the caller stops asking."""

    def __init__(self, slots: int) -> None:
        self._slots = slots

    def first(self) -> Array:
        return np.ones(self._slots, bool)

    def next(self, ended: Array, running: Array, t: Array, steps: int) -> Array:
        return ended


def open_stepper(maker: EnvMaker, facts: EnvFacts, slots: int, seed: int, *, infos: bool) -> Stepper:
    if not facts.vector:
        return PlainStepper(maker.make, facts.spec, slots, seed, infos=infos)
    env = maker.make_own_vector(slots, facts.horizon) if facts.own_vector else maker.make()
    if not isinstance(env, VectorEnv) or env.num_envs != slots:
        env.close()
        raise RollbeamError(
            f"the run was planned for a vector of {slots}, but this worker built something else",
            "Make the factory give the same on every machine.",
            place=f"environment {name_of(facts.source)}",
        )
    return VectorStepper(env, facts.spec, seed, infos=infos)


class EnvironmentLoop:
    """Steps a vector of environments with an actor for as long as the quota starts episodes."""

    def __init__(
        self,
        env: EnvFacts,
        env_kwargs: Mapping[str, Any],
        stepper: Stepper,
        actor: Actor,
        buffer: StepBuffer,
        quota: Quota,
    ) -> None:
        self._env_name, self._env_kwargs = name_of(env.source), env_kwargs
        self._stepper, self._actor, self._buffer, self._quota = stepper, actor, buffer, quota
        self._playing: Array = quota.first()
        self._playing_count = int(np.count_nonzero(self._playing))
        self._steps = 0
        self._in_policy = False

    def batches(self, rows: float = math.inf) -> Iterator[Episodes]:
        """A batch whenever the buffer is full or has `rows` rows. Nothing is played ahead of the caller.

        Without `rows`, a short episode that is still running waits for the batch in which it ends.
        """
        with self._located():
            self._stepper.start(self._playing)
        while self._playing_count:
            enough = self._steps + rows
            with self._located():
                while not self._buffer.full and self._steps < enough and self._playing_count:
                    self._step()
                batches = self._buffer.flush(keep_short=rows == math.inf)
            yield from batches

    def _step(self) -> None:
        stepper, actor = self._stepper, self._actor
        active = stepper.ready(self._playing)
        count = self._playing_count if active is self._playing else int(np.count_nonzero(active))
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
            raise DataError(f"the policy's output {name!r} has the name of a standard column", "Rename it.")
        columns = {
            "obs": obs,
            "actions": actions,
            "rewards": step.rewards,
            "new_obs": step.new_obs,
            **outputs,
        }
        if step.infos is not None:
            columns["infos"] = step.infos
        self._buffer.add(columns, step.endings, active)
        ended = None if step.endings is None else step.endings != 0
        if actor.policy.is_recurrent:
            # The policy also ran for the slots that are being reset, and must not remember that.
            actor.observe(step.rewards, ~active if ended is None else ended | ~active)
        self._in_policy = False
        self._steps += count

        if ended is not None:
            running = self._playing & ~ended
            starting = self._quota.next(ended, running, self._buffer.t, self._steps)
            self._playing = running | starting
            self._playing_count = int(np.count_nonzero(self._playing))
            stepper.start(starting)

    @contextlib.contextmanager
    def _located(self) -> Iterator[None]:
        """Adds the episode and step to any failure."""
        try:
            yield
        except Exception as error:
            slot = None if self._in_policy else self._stepper.slot
            if isinstance(error, OutOfSpace | PolicyFailure) and error.slot is not None:
                slot = error.slot
            if isinstance(error, RollbeamError):
                cause, remedy = ": ".join(filter(None, (error.place, error.cause))), error.remedy
            elif self._in_policy:
                cause = f"policy {self._actor.policy.name} raised {describe(error)}"
                remedy = "Correct the policy."
            else:
                cause = f"environment {self._env_name} raised {describe(error)}"
                remedy = "Correct the environment, or the actions that it gets."
            failure = PolicyFailure if self._in_policy else RollbeamError
            kind = DataError if isinstance(error, DataError) else failure
            raise kind(without_secrets(cause, self._env_kwargs), remedy, place=self._place(slot)) from error

    def _place(self, slot: int | None) -> str:
        suspects = self._playing.nonzero()[0].tolist() if slot is None else [slot]
        if not suspects:
            return f"environment {self._env_name}"
        place = f"episode {self._buffer.episode_id(suspects[0])}, step {self._buffer.t[suspects[0]]}"
        return (
            place if len(suspects) == 1 else f"{place} (or another of the {len(suspects)} stepped together)"
        )
