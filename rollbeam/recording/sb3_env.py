"""A Stable-Baselines3 VecEnv's steps as they were before normalising, in the form of a Gymnasium one's."""

import operator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from rollbeam.episodes.nests import Array, Nest, map_nest
from rollbeam.errors import UsageError

_FINAL = "terminal_observation"


class ObservedVecEnv(VectorEnv[Any, Any, Any]):
    """It steps nothing: `observe` is told of each step that the model took, and `step` then gives that.

    `obs` is what the model saw last.
    """

    autoreset_mode = AutoresetMode.SAME_STEP

    def __init__(self, env: Any, obs: Nest) -> None:
        from stable_baselines3.common.vec_env import (
            VecFrameStack,
            VecTransposeImage,
            unwrap_vec_normalize,
        )

        self.num_envs, self.single_action_space = env.num_envs, env.action_space
        self.spec = env.get_attr("spec", [0])[0] if env.has_attr("spec") else None
        self._normalizer = normalizer = unwrap_vec_normalize(env)
        self._transposed: Any = None  # The space that the model's own transposition began with.
        self._axes: Nest = None
        count = 1
        if normalizer is None and isinstance(env, VecTransposeImage) and not env.skip:
            self._transposed = env.venv.observation_space
        while normalizer is not None and env is not normalizer:
            if isinstance(env, VecFrameStack) and count == 1:
                count, self._axes = env.stacked_obs.n_stack, _stack_axes(env.stacked_obs)
            elif (
                not isinstance(env, VecTransposeImage) and env.observation_space != env.venv.observation_space
            ):
                raise UsageError(
                    f"{type(env).__name__} changes observations after VecNormalize, so their own values are "
                    "lost",
                    "Put it inside VecNormalize.",
                )
            env = env.venv
        space = self._transposed or (env if normalizer is None else normalizer.venv).observation_space
        self._count = count
        self.single_observation_space = space if count == 1 else _stacked(space, self._axes, count)
        first = self._own(obs) if normalizer is None else normalizer.get_original_obs()
        self._frames = [*[self._padding(first)] * (count - 1), first] if count > 1 else [first]

    def listen(self) -> None:
        """Keep each step as it reaches VecNormalize, which clips the final observations in place.

        A wrapper in the chain would not do, as the library compares it with the evaluation's.
        """
        if self._normalizer is not None:
            step_wait = (inner := self._normalizer.venv).step_wait

            def listening() -> Any:
                obs, rewards, dones, infos = result = step_wait()
                self._heard = obs, rewards, dones, list(map(dict, infos))
                return result

            inner.step_wait = listening

    def stop_listening(self) -> None:
        if self._normalizer is not None:
            vars(self._normalizer.venv).pop("step_wait", None)

    def observe(self, *given: Any) -> None:
        """Take the observations, rewards, dones and infos that the model was given."""
        obs, rewards, dones, infos = given if self._normalizer is None else self._heard
        obs, ended, earlier = self._own(obs), np.array(dones, bool), self._frames[1:]
        cut = ended & np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        told = [{key: value for key, value in info.items() if key != _FINAL} for info in infos]
        for slot in np.flatnonzero(ended).tolist():
            if (final := infos[slot].get(_FINAL)) is not None:
                own = [map_nest(operator.itemgetter([slot]), frame) for frame in earlier]
                final = self._joined([*own, self._own(map_nest(lambda leaf: np.asarray(leaf)[None], final))])
                told[slot] = {"final_obs": map_nest(operator.itemgetter(0), final), "final_info": told[slot]}
        if earlier and ended.any():
            padding = self._padding(obs)
            earlier = [
                map_nest(lambda old, blank: np.where(ended, blank.T, old.T).T, each, padding)
                for each in earlier
            ]
        self._frames = [*earlier, obs]
        self._result = self._joined(self._frames), np.array(rewards), ended & ~cut, cut, told

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self._joined(self._frames), {}

    def step(self, actions: Any) -> Any:
        return self._result

    def _own(self, obs: Nest) -> Nest:
        """Images as the environment gave them."""
        if (space := self._transposed) is None:
            return obs

        def restored(values: Array, member: Any) -> Array:
            return values.transpose(0, 2, 3, 1) if _is_image(member) else values

        return map_nest(restored, obs, dict(space) if isinstance(space, spaces.Dict) else space)

    def _padding(self, like: Nest) -> Nest:
        """The frames that the model sees as zeros."""
        zeros = self._normalizer.unnormalize_obs(map_nest(np.zeros_like, like))
        return map_nest(lambda values, leaf: values.astype(leaf.dtype), zeros, like)

    def _joined(self, frames: list[Nest]) -> Nest:
        if self._count == 1:
            return frames[0]
        return map_nest(lambda axis, *parts: np.concatenate(parts, axis), self._axes, *frames)


def _is_image(space: Any) -> bool:
    from stable_baselines3.common.preprocessing import is_image_space

    return bool(is_image_space(space))


def _stack_axes(stacker: Any) -> Nest:
    if members := getattr(stacker, "sub_stacked_observations", None):
        return {key: member.stack_dimension for key, member in members.items()}
    return stacker.stack_dimension


def _stacked(space: Any, axes: Nest, count: int) -> Any:
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _stacked(member, axes[key], count) for key, member in space.items()})
    low, high = (np.concatenate([bound[None]] * count, axes)[0] for bound in (space.low, space.high))
    return spaces.Box(low, high, dtype=space.dtype)
