"""One way to step a list of plain environments and a vector environment in any autoreset mode."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from rollbeam.acting.environments import autoreset_mode
from rollbeam.episodes.env_values import (
    Fitter,
    OutOfSpace,
    batch_endings,
    batch_rewards,
    final_step,
    one_ending,
    one_reward,
    zeros,
)
from rollbeam.episodes.infos import encode_info, slot_info
from rollbeam.episodes.nests import Array, Nest, map_nest
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import Box, DictOf, Discrete, MultiDiscrete, Space, Text, TupleOf


class Step(NamedTuple):
    """The result of stepping all slots, good until the next step. `new_obs` is never a reset's observation.

    `endings` has each active slot's `Ending`, and is None if no episode ended.
    """

    new_obs: Nest
    rewards: Array
    endings: Array | None
    infos: Array | None


class Stepper(Protocol):
    """Steps all slots. It copies each observation once, and never writes to one that it has given out."""

    slot: int | None
    """The slot whose environment was called last, for errors. None if all are called at once."""

    def start(self, slots: Array) -> None:
        """Have these slots begin an episode."""

    def ready(self, playing: Array) -> Array:
        """Which of the playing slots can act now. The others are about to be reset."""

    def observations(self) -> Nest:
        """What each slot sees. The caller must not write to it."""

    def step(self, actions: Nest, active: Array) -> Step:
        """Step the active slots. `actions` may be None if there are none. `active` is never written to."""

    def close(self) -> None: ...


def copied(nest: Nest) -> Nest:
    return nest.copy() if type(nest) is np.ndarray else map_nest(np.copy, nest)


def _empty(nest: Nest) -> Nest:
    return np.empty(nest.shape, nest.dtype) if type(nest) is np.ndarray else map_nest(np.empty_like, nest)


def idle_action(space: Space, slots: int) -> Nest:
    """What a vector environment's slot gets when it is not playing. Replays depend on it: never change it."""
    if isinstance(space, DictOf):
        return {key: idle_action(member, slots) for key, member in space.members}
    if isinstance(space, TupleOf):
        return tuple(idle_action(member, slots) for member in space.members)
    rows = zeros(space, slots)
    if isinstance(space, Text):
        rows[:] = space.charset[:1] * space.min_length
    elif isinstance(space, Box):
        rows[:] = np.clip(rows[0], *space.bounds())
    elif isinstance(space, Discrete | MultiDiscrete):
        rows[:] = np.reshape(space.start, space.shape)
    return rows


class PlainStepper:
    """A plain environment for each slot, built when the slot first plays."""

    def __init__(self, make: Callable[[], Any], spec: Spec, slots: int, seed: int, *, infos: bool) -> None:
        self.slot: int | None = None
        self._make, self._seed, self._infos = make, seed, infos
        self._envs: dict[int, gym.Env[Any, Any]] = {}
        self._put = Fitter(spec.observation, "the observation").put
        self._obs = zeros(spec.observation, slots)
        self._action_of = _row_getter(spec.action)
        self._rewards = np.zeros(slots)
        self._active: Array | None = None
        self._active_slots: list[int] = []

    def start(self, slots: Array) -> None:
        if slots.any():
            self._obs = copied(self._obs)
        for slot in slots.nonzero()[0].tolist():
            self.slot = slot
            if slot in self._envs:
                result = self._envs[slot].reset()
            else:
                self._envs[slot] = self._make()
                result = self._envs[slot].reset(seed=self._seed + slot)
            self._put(self._obs, slot, _reset_observation(result))

    def ready(self, playing: Array) -> Array:
        return playing

    def observations(self) -> Nest:
        return self._obs

    def step(self, actions: Nest, active: Array) -> Step:
        # Beside a simulator, each call here runs from a cold cache, so the usual case makes few.
        if active is not self._active:
            self._active, self._active_slots = active, active.nonzero()[0].tolist()
        rewards, endings = self._rewards, None
        infos = np.full(len(active), "", object) if self._infos else None
        envs, put, action_of = self._envs, self._put, self._action_of
        rows = self._obs = _empty(self._obs) if len(self._active_slots) == len(active) else copied(self._obs)
        actions = copied(actions)  # An environment may change its action in place.
        for slot in self._active_slots:
            self.slot = slot
            obs, reward, ended, cut, info = _step_result(envs[slot].step(action_of(actions, slot)))
            put(rows, slot, obs)
            rewards[slot] = one_reward(reward, slot)
            if (ended is not False or cut is not False) and (ending := one_ending(ended, cut, slot)):
                endings = np.zeros(len(active), np.uint8) if endings is None else endings
                endings[slot] = ending
            if infos is not None:
                infos[slot] = encode_info(info)
        return Step(rows, rewards, endings, infos)

    def close(self) -> None:
        if self._envs:
            _, env = self._envs.popitem()
            try:
                env.close()
            finally:
                for other in self._envs.values():
                    other.close()


def _row_getter(space: Space) -> Callable[[Nest, int], Any]:
    """A function that gives one slot's action in the form that `space.sample()` has."""
    if isinstance(space, DictOf | TupleOf):
        members = dict(space.members) if isinstance(space, DictOf) else dict(enumerate(space.members))
        getters: dict[Any, Any] = {key: _row_getter(member) for key, member in members.items()}
        if isinstance(space, DictOf):
            return lambda rows, slot: {key: get(rows[key], slot) for key, get in getters.items()}
        return lambda rows, slot: tuple(get(rows[key], slot) for key, get in getters.items())
    if isinstance(space, Discrete | Text) or space.shape:
        return operator.getitem
    return lambda rows, slot: rows[slot, ...]


class VectorStepper:
    """A vector environment. Its slots all step, so those that are not playing get the idle action."""

    def __init__(self, env: VectorEnv[Any, Any, Any], spec: Spec, seed: int, *, infos: bool) -> None:
        self.slot: int | None = None
        self._env, self._seed, self._infos, self._slots = env, seed, infos, int(env.num_envs)
        self._mode = autoreset_mode(env)
        self._fitter = Fitter(spec.observation, "the observation")
        self._idle = idle_action(spec.action, self._slots)
        self._obs: Nest = None
        self._ended = np.zeros(self._slots, bool)

    def start(self, slots: Array) -> None:
        if self._obs is None:
            self._obs = self._fitter.batch(_reset_observation(self._env.reset(seed=self._seed)), self._slots)

    def ready(self, playing: Array) -> Array:
        if self._mode is AutoresetMode.NEXT_STEP:
            return np.asarray(playing & ~self._ended)
        if self._mode is AutoresetMode.DISABLED and self._ended.any():
            result = self._env.reset(options={"reset_mask": self._ended.copy()})
            fresh = self._fitter.batch(_reset_observation(result), self._slots)
            self._obs = map_nest(lambda new, old: _where(self._ended, new, old), fresh, self._obs)
        return playing

    def observations(self) -> Nest:
        return self._obs

    def step(self, actions: Nest, active: Array) -> Step:
        def sent(chosen: Array, idle: Array) -> Any:
            rows = _where(active, chosen, idle)
            return tuple(rows) if rows.dtype.kind == "O" else rows  # Gymnasium batches text as tuples.

        result = self._env.step(map_nest(sent, self._idle if actions is None else actions, self._idle))
        obs, rewards, terminated, truncated, infos = _step_result(result)
        new_obs = self._obs = self._fitter.batch(obs, self._slots)
        endings = batch_endings(terminated, truncated, self._slots)
        self._ended = endings != 0
        endings *= active
        finals = {}
        if self._mode is AutoresetMode.SAME_STEP and (ended := self._ended & active).any():
            new_obs = copied(new_obs)
            for slot in ended.nonzero()[0].tolist():
                finals[slot] = final_step(infos, slot, self._slots)
                self._fitter.put(new_obs, slot, finals[slot]["final_obs"])
        texts = self._encoded(infos, finals, active) if self._infos else None
        return Step(new_obs, batch_rewards(rewards, active), endings if endings.any() else None, texts)

    def _encoded(self, infos: Any, finals: Mapping[int, Mapping[str, Any]], active: Array) -> Array:
        texts = np.full(self._slots, "{}", object)
        for slot in active.nonzero()[0].tolist() if infos else ():
            # After a reset in the same step, the slot's other keys describe the next episode.
            info = (
                finals[slot].get("final_info", {}) if slot in finals else slot_info(infos, slot, self._slots)
            )
            texts[slot] = encode_info(info)
        return texts

    def close(self) -> None:
        self._env.close()


def _where(slots: Array, chosen: Array, other: Array) -> Array:
    return np.where(slots.reshape(-1, *(1,) * (other.ndim - 1)), chosen, other)


def _reset_observation(result: Any) -> Any:
    if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[1], Mapping | list):
        raise OutOfSpace("the environment's reset must return (observation, info), as Gymnasium specifies.")
    return result[0]


def _step_result(result: Any) -> tuple[Any, Any, Any, Any, Any]:
    try:
        obs, reward, terminated, truncated, info = result
    except (TypeError, ValueError):
        found = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
        raise OutOfSpace(
            f"the environment's step returned {found}",
            "Return (observation, reward, terminated, truncated, info).",
        ) from None
    return obs, reward, terminated, truncated, info
