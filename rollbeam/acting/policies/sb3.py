"""A Stable-Baselines3 `.zip`, run by the library's own policy classes."""

import io
import json
import math
import operator
import pickle
import zipfile
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from rollbeam.acting.identity import object_digest
from rollbeam.acting.policies.distributions import PolicyFailure, Route
from rollbeam.acting.policies.torch_modules import (
    gaussian_parameters,
    import_torch,
    inference,
    unpickling,
    weights_digest,
)
from rollbeam.acting.policies.trained import Trained, check_actions, check_observations, require_library
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.spaces import Space
from rollbeam.errors import describe

_NEEDED = ("policy_class", "policy_kwargs", "observation_space", "action_space", "use_sde")
_SAVE_AGAIN = "Give the file that model.save() wrote."


def is_sb3_model(value: Any) -> bool:
    return any(kind.__module__ == "stable_baselines3.common.base_class" for kind in type(value).__mro__)


@dataclass(frozen=True)
class SavedModel:
    """A model that was given as an object, saved in memory with its `VecNormalize` statistics."""

    data: bytes = field(repr=False)
    statistics: bytes | None = field(repr=False)
    fingerprint: bytes  # The saved bytes would not do: they hold the time.

    @classmethod
    def of(cls, model: Any) -> "SavedModel":
        model.save(file := io.BytesIO())
        normalizer = model.get_vec_normalize_env()
        scales = [getattr(normalizer, name, None) for name in ("obs_rms", "norm_obs", "clip_obs", "epsilon")]
        described = type(model.policy), model.policy_kwargs, weights_digest(model.policy), scales
        return cls(
            file.getvalue(),
            None if normalizer is None else pickle.dumps(normalizer),
            object_digest(described),
        )


def load_sb3(data: bytes, statistics: bytes | None, observations: Space, actions: Space) -> Trained:
    """Load a Stable-Baselines3 `.zip` as a policy function.

    `statistics` is the content of the file that `VecNormalize.save` wrote.
    """
    saved = _saved_attributes(data)
    require_library("stable_baselines3", "stable-baselines3")
    with unpickling("a Stable-Baselines3 model", _SAVE_AGAIN):
        policy = _policy(data, saved)
    check_observations(policy.observation_space, observations, transposes_images=True)
    check_actions(policy.action_space, actions)
    normalizer = None if statistics is None else _normalizer(statistics, policy)
    outputs, route = output_reader(policy)

    def function(obs: Nest) -> Any:
        with inference():
            return outputs(_tensors(obs, policy, normalizer))

    return Trained(function, route if isinstance(policy.action_space, spaces.Box) else None)


def _saved_attributes(data: bytes) -> list[str]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            archive.getinfo("policy.pth")
            return list(json.loads(archive.read("data")))
    except Exception as error:
        raise PolicyFailure(
            f"it is not a Stable-Baselines3 model ({describe(error)})", _SAVE_AGAIN
        ) from error


def _policy(data: bytes, saved: list[str]) -> Any:
    """The policy alone: loading the algorithm would allocate its replay buffer and reseed the process."""
    from stable_baselines3.common.policies import ActorCriticPolicy
    from stable_baselines3.common.save_util import load_from_zip_file
    from stable_baselines3.common.vec_env.patch_gym import _convert_space

    # Schedules are pickled functions, which often fail under another version of Python.
    skipped = {name: None for name in saved if name not in _NEEDED}
    attributes, weights, _ = load_from_zip_file(io.BytesIO(data), custom_objects=skipped, device="cpu")
    if lost := [name for name in _NEEDED if name in saved and name not in attributes]:
        raise ImportError(f"its {lost[0]} cannot be rebuilt")
    kind, keywords = attributes["policy_class"], dict(attributes["policy_kwargs"])
    if kind.__module__.startswith("sb3_contrib"):
        raise _unsupported(kind)
    if issubclass(kind, ActorCriticPolicy):
        keywords["use_sde"] = attributes.get("use_sde", False)
    both = (_convert_space(attributes[name]) for name in ("observation_space", "action_space"))
    policy = kind(*both, lambda _: 0.0, **keywords)
    policy.load_state_dict(weights["policy"])
    policy.set_training_mode(False)
    return policy


def _unsupported(kind: type) -> PolicyFailure:
    return PolicyFailure(
        f"its {kind.__module__}.{kind.__name__} is not a policy of PPO, A2C, DQN, SAC, TD3 or DDPG",
        "Give package.module:factory for a function that loads and calls it.",
    )


def output_reader(policy: Any) -> tuple[Any, Route | None]:
    """A function from observation tensors to named outputs, and the route of continuous actions."""
    from stable_baselines3.common.policies import ActorCriticPolicy
    from stable_baselines3.dqn.policies import DQNPolicy
    from stable_baselines3.sac.policies import SACPolicy
    from stable_baselines3.td3.policies import TD3Policy

    def actor_critic(obs: Any) -> dict[str, Any]:
        return _parameters(policy.get_distribution(obs)) | {"vf_preds": policy.predict_values(obs).flatten()}

    def soft_actor(obs: Any) -> dict[str, Any]:
        mean, log_std, keywords = policy.actor.get_action_dist_params(obs)
        return _parameters(policy.actor.action_dist.proba_distribution(mean, log_std, **keywords))

    if isinstance(policy, ActorCriticPolicy):
        if not type(policy.action_dist).__module__.startswith("stable_baselines3."):
            raise _unsupported(type(policy.action_dist))
        squashes = type(policy.action_dist).__name__.startswith("Squashed") or policy.squash_output
        return actor_critic, Route.SQUASH if squashes else Route.CLIP
    if isinstance(policy, SACPolicy):
        return soft_actor, Route.SQUASH
    if isinstance(policy, TD3Policy):
        return lambda obs: {"actions": policy.actor(obs)}, Route.RESCALE
    if isinstance(policy, DQNPolicy):
        return lambda obs: {"q_values": policy.q_net(obs)}, None
    raise _unsupported(type(policy))


def _parameters(distribution: Any) -> dict[str, Any]:
    torch, inner = import_torch(), distribution.distribution
    if isinstance(inner, torch.distributions.Normal):
        return {"gaussian": gaussian_parameters(inner)}
    choices = inner if isinstance(inner, list) else [inner]
    return {"logits": torch.cat([choice.logits for choice in choices], dim=1)}


def _normalizer(statistics: bytes, policy: Any) -> Any:
    from stable_baselines3.common.vec_env import VecNormalize

    remedy = "Give vecnormalize= the file that VecNormalize.save() wrote for this model."
    with unpickling("a model with VecNormalize statistics", remedy):
        normalizer = pickle.loads(statistics)
    if not isinstance(normalizer, VecNormalize):
        raise PolicyFailure(f"its statistics file holds a {type(normalizer).__name__}", remedy)
    theirs, ours = (_shapes(each.observation_space) for each in (normalizer, policy))
    # Images are transposed either before or after they are normalised.
    if map_nest(sorted, theirs) != map_nest(sorted, ours) and not _frames(ours, theirs):
        raise PolicyFailure(f"its statistics are for observations of shape {theirs}, not {ours}", remedy)
    return normalizer


def _shapes(space: Any) -> Nest:
    if isinstance(space, spaces.Dict):
        return {key: list(member.shape or ()) for key, member in space.items()}
    return list(space.shape)


def _tensors(obs: Nest, policy: Any, normalizer: Any) -> Any:
    return policy.obs_to_tensor(obs if normalizer is None else _normalized(obs, normalizer))[0]


def _frames(stacked: Nest, single: Nest) -> int:
    """How many frames of the shapes `single` make those of `stacked`, or 0 if that is no stack of them."""
    if isinstance(stacked, dict) != isinstance(single, dict) or (
        isinstance(stacked, dict) and stacked.keys() != single.keys()
    ):
        return 0
    counts = set(leaves(map_nest(lambda many, one: math.prod(many) / math.prod(one), stacked, single)))
    return int(count) if (count := counts.pop()) > 1 and count.is_integer() and not counts else 0


def _normalized(obs: Nest, normalizer: Any) -> Nest:
    shapes = _shapes(normalizer.observation_space)
    if not (count := _frames(map_nest(lambda values: list(values.shape[1:]), obs), shapes)):
        return normalizer.normalize_obs(map_nest(_oriented, obs, shapes))

    def axis_of(values: Array, shape: list[int]) -> int:
        return 1 if values.shape[1] != shape[0] else -1

    axes = map_nest(axis_of, obs, shapes)
    split = map_nest(lambda values, axis: np.split(values, count, axis), obs, axes)
    frames = [normalizer.normalize_obs(map_nest(operator.itemgetter(n), split)) for n in range(count)]
    return map_nest(lambda axis, *parts: np.concatenate(parts, axis), axes, *frames)


def _oriented(values: Any, shape: list[int]) -> Any:
    return values if list(values.shape[1:]) == shape else values.transpose(0, 3, 1, 2)
