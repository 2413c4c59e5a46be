"""The rollout loop, which `record` and `train` share."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from rollbeam.acting.actor import Actor, PolicyFailure
from rollbeam.acting.environments import EnvFacts, EnvMaker
from rollbeam.acting.identity import name_of, without_secrets
from rollbeam.acting.quotas import Quota
from rollbeam.acting.steppers import PlainStepper, Stepper, VectorStepper
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.env_values import OutOfSpace
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spec import RESERVED_COLUMNS
from rollbeam.episodes.step_buffer import StepBuffer
from rollbeam.errors import DataError, RollbeamError, describe

_STANDARD_COLUMNS = frozenset((*RESERVED_COLUMNS, "infos"))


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
                batch = self._buffer.flush(keep_short=rows == math.inf)
            if batch is not None:
                yield batch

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
            kind = DataError if isinstance(error, DataError) else RollbeamError
            raise kind(without_secrets(cause, self._env_kwargs), remedy, place=self._place(slot)) from error

    def _place(self, slot: int | None) -> str:
        suspects = self._playing.nonzero()[0].tolist() if slot is None else [slot]
        if not suspects:
            return f"environment {self._env_name}"
        place = f"episode {self._buffer.episode_id(suspects[0])}, step {self._buffer.t[suspects[0]]}"
        return (
            place if len(suspects) == 1 else f"{place} (or another of the {len(suspects)} stepped together)"
        )
