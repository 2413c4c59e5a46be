"""A Stable-Baselines3 callback that records a training run."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rollbeam.acting.policies.distributions import PolicyFailure, Route
from rollbeam.acting.policies.sb3 import output_reader
from rollbeam.acting.policies.torch_modules import inference
from rollbeam.episodes.nests import Array
from rollbeam.errors import UsageError, describe
from rollbeam.io.storage.location import PathLike, StorageOptions
from rollbeam.recording.sb3_env import ObservedVecEnv
from rollbeam.recording.wrappers import RecordVectorEpisodes

# The greatest float32 below 1, at which a saturated tanh is inverted.
_ALMOST_ONE = 1 - 2.0**-24


def sb3_recorder(
    path: PathLike,
    *,
    infos: bool = False,
    max_rows_per_file: int | None = None,
    max_file_size: int | str | None = None,
    max_file_seconds: float = 60,
    compress: Mapping[str, str] | None = None,
    layout: str = "full",
    images: str = "auto",
    tags: Mapping[str, str] | None = None,
    storage_options: StorageOptions = None,
    spool: PathLike | None = None,
) -> Any:
    """A callback for `model.learn` that appends every step to a dataset, with its `action_logp`.

    Observations and rewards are as before `VecNormalize`. All steps are committed when `learn` returns. The
    options are those of `RecordEpisodes`.
    """
    options = {name: value for name, value in locals().items() if name != "path"}
    try:
        from stable_baselines3.common.callbacks import BaseCallback
    except ImportError as error:
        raise UsageError(
            f"sb3_recorder needs Stable-Baselines3, which did not import ({describe(error)})",
            "Install it: pip install stable-baselines3.",
        ) from error
    return type("RollbeamRecorder", (_Hooks, BaseCallback), {"_path": path, "_options": options})()


class _Hooks:
    """The methods of the callback. The library sets `model`, and `locals` to those of its loop."""

    model: Any
    locals: dict[str, Any]
    _path: PathLike
    _options: dict[str, Any]
    _recorder: RecordVectorEpisodes | None = None
    _latest: Any = None  # The observations that the last recorded step gave the model.

    def _on_training_start(self) -> None:
        model = self.model
        if self._recorder is None or model._last_obs is not self._latest:
            is_reset = self.locals["reset_num_timesteps"] or not model.num_timesteps
            # Only the on-policy algorithms keep track of which episodes have just begun.
            knows = self._recorder is None and hasattr(model, "rollout_buffer")
            begun = model._last_episode_starts if knows else np.full(model.n_envs, is_reset)
            if self._recorder is not None:
                self._recorder.close()
            self._env = ObservedVecEnv(model.get_env(), model._last_obs)
            self._recorder = RecordVectorEpisodes(self._env, self._path, **self._options)
            self._recorder.reset(options={"reset_mask": np.asarray(begun, bool)})
        self._env.listen()

    def _on_step(self) -> bool:
        assert self._recorder is not None
        loop = self.locals
        self._env.observe(loop["new_obs"], loop["rewards"], loop["dones"], loop["infos"])
        self._recorder.add_outputs(**_outputs(self.model, loop))
        self._recorder.step(loop.get("clipped_actions", loop["actions"]))
        self._latest = loop["new_obs"]
        return True

    def _on_training_end(self) -> None:
        assert self._recorder is not None
        self._env.stop_listening()
        self._recorder.flush()


def _outputs(model: Any, loop: Mapping[str, Any]) -> dict[str, Any]:
    """The model's columns for the step just taken, from which its last observation has not moved on yet."""
    actions, is_box = loop["actions"], isinstance(model.action_space, spaces.Box)
    lasting_noise = model.use_sde and model.sde_sample_freq != 1
    if hasattr(model, "rollout_buffer"):
        outputs = {"vf_preds": loop["values"].flatten()}
        if lasting_noise:
            return outputs | _unknown("its gSDE noise lasts several steps")
        if is_box and model.policy.squash_output:
            return outputs | _squashed(model, actions)
        return outputs | {"action_logp": loop["log_probs"], "raw_actions": actions if is_box else None}
    if model.action_noise is not None:
        return _unknown("noise is added to its actions")
    is_uniform = model.num_timesteps - model.n_envs < model.learning_starts
    is_uniform &= not (model.use_sde and model.use_sde_at_warmup)
    try:
        outputs_of, route = output_reader(model.policy)
    except PolicyFailure:
        return _unknown(f"{type(model).__name__} is not known")
    if route is Route.RESCALE or lasting_noise:
        return _unknown("its gSDE noise lasts several steps" if lasting_noise else "it is deterministic")
    if is_box:
        return _squashed(model, loop["buffer_actions"], is_uniform=is_uniform)
    best, epsilon = _now(model, outputs_of)["q_values"].argmax(1), 1 if is_uniform else model.exploration_rate
    return {"action_logp": np.log(epsilon / model.action_space.n + (1 - epsilon) * (actions == best))}


def _unknown(reason: str) -> dict[str, Any]:
    warnings.warn(f"action_logp is not recorded for this model, since {reason}.", stacklevel=1)
    return {}


def _now(model: Any, outputs_of: Any) -> dict[str, Array]:
    """Asked anew, since an earlier callback may have used the policy after it acted."""
    with inference():
        outputs = outputs_of(model.policy.obs_to_tensor(model._last_obs)[0])
    return {name: values.cpu().numpy() for name, values in outputs.items()}


def _squashed(model: Any, scaled: Array, *, is_uniform: bool = False) -> dict[str, Any]:
    """The sample before tanh, for actions in [-1, 1], and its density there."""
    raw = np.arctanh(np.clip(scaled.astype(np.float64), -_ALMOST_ONE, _ALMOST_ONE)).astype(scaled.dtype)
    flat = raw.reshape(len(raw), -1).astype(np.float64)
    if is_uniform:
        densities = -2 * np.log(np.cosh(flat)) - np.log(2)
    else:
        mean, log_std = np.split(_now(model, output_reader(model.policy)[0])["gaussian"], 2, axis=1)
        densities = -0.5 * ((flat - mean) / np.exp(log_std)) ** 2 - log_std - 0.5 * np.log(2 * np.pi)
    return {"raw_actions": raw, "action_logp": densities.sum(axis=1)}
