"""An RLlib checkpoint, run as a bare RLModule: no algorithm is built, so Ray is never started."""

import functools
import pickle
from typing import Any

from rollbeam.acting.bounds import Bounds, Route
from rollbeam.acting.foreign.rllib_connectors import WRITE_A_FACTORY, Connectors, read_connectors, saved_state
from rollbeam.acting.foreign.rllib_files import CONSTRUCTOR, RllibFiles
from rollbeam.acting.foreign.torch_runtime import gaussian_parameters, import_torch, inference, unpickling
from rollbeam.acting.foreign.trained import Trained, check_actions, check_observations, require_library
from rollbeam.acting.policy_failure import PolicyFailure
from rollbeam.acting.space_leaves import is_continuous
from rollbeam.episodes.gym_spaces import from_gymnasium
from rollbeam.episodes.nests import Nest, map_nest
from rollbeam.episodes.spaces import Space, Tensor, leaf_spaces


def load_rllib(saved: RllibFiles, observations: Space, actions: Space, bounds: Route | None) -> Trained:
    """Load an RLlib checkpoint's module as a policy function.

    `bounds` stands in for the settings that a module saved on its own lacks.
    """
    require_library("ray.rllib", "'ray[rllib]'")
    import_torch()
    with unpickling("an RLlib checkpoint", "Copy it whole, and use the version of Ray that saved it."):
        connectors, module = read_connectors(saved), _module(saved)
    changed = connectors.observation_space is not None
    check_observations(connectors.observation_space if changed else module.observation_space, observations)
    check_actions(module.action_space, actions)
    route = _route(module, connectors.normalize_actions, bounds)
    function = functools.partial(_forward, module, connectors)
    if not module.is_stateful():
        return Trained(lambda obs: function(obs, None), route)
    function.initial_state = module.get_initial_state()  # type: ignore[attr-defined]
    return Trained(function, route)


def _module(saved: RllibFiles) -> Any:
    # RLModule.from_checkpoint would carry on without a class that does not import, or a missing weight.
    recipe = pickle.loads(saved.files[f"module/{CONSTRUCTOR}"])
    arguments, keywords = recipe["ctor_args_and_kwargs"]
    module, state = recipe["class"](*arguments, **keywords), saved_state(saved, "module/module_state")
    if missing := sorted(module.state_dict().keys() - state.keys()):
        raise PolicyFailure(
            f"the checkpoint lacks {missing[0]}", "Use the code and version of Ray that saved it."
        )
    module.set_state(state)
    return module.eval()


def _route(module: Any, normalizes: bool | None, stated: Route | None) -> Route | None:
    from ray.rllib.core.distribution.torch.torch_distribution import TorchSquashedGaussian

    found = [leaf for _, leaf in leaf_spaces(from_gymnasium(module.action_space))]
    boxes = [Bounds(leaf) for leaf in found if isinstance(leaf, Tensor) and is_continuous(leaf)]
    if not boxes:
        return stated
    squashes = issubclass(module.get_exploration_action_dist_cls(), TorchSquashedGaussian)
    closed = [bool(box.closed.all()) for box in boxes]
    if squashes and (stated or Route.SQUASH) != Route.SQUASH:
        raise PolicyFailure("its distribution is squashed", "Use bounds=squash, or leave bounds out.")
    if stated is not None:
        return stated
    if all((box.low == -1).all() and (box.high == 1).all() for box in boxes):
        return Route.SQUASH if squashes else Route.CLIP  # Normalising changes nothing.
    if normalizes is None and any(closed):
        choice = "squash" if squashes else "rescale"
        raise PolicyFailure(
            "a module on its own does not say whether its actions were normalised. Give the algorithm's "
            f"checkpoint, or append ,bounds={choice} for normalize_actions=True, RLlib's default"
            + ("." if squashes else ", or ,bounds=clip for False.")
        )
    if normalizes and all(closed):
        return Route.SQUASH if squashes else Route.RESCALE
    if squashes or (normalizes and any(closed)):
        raise PolicyFailure("RLlib does not scale all of its actions to their bounds", WRITE_A_FACTORY)
    return Route.CLIP


def _forward(module: Any, connectors: Connectors, obs: Nest, state: Nest | None) -> dict[str, Any]:
    from ray.rllib.algorithms.dqn.default_dqn_rl_module import DefaultDQNRLModule
    from ray.rllib.core.rl_module.apis import ValueFunctionAPI
    from ray.rllib.utils.torch_utils import convert_to_torch_tensor

    for step in connectors.steps:
        obs = step(obs)
    # A recurrent module takes and gives a time axis.
    now: Any = slice(None) if state is None else (slice(None), 0)
    inputs = (
        {"obs": obs} if state is None else {"obs": map_nest(lambda x: x[:, None], obs), "state_in": state}
    )
    with inference():
        if isinstance(module, DefaultDQNRLModule):
            given = module.compute_q_values(convert_to_torch_tensor(inputs))
            outputs = {"q_values": given["qf_preds"][now]}
        else:
            given = module.forward_exploration(convert_to_torch_tensor(inputs), t=0)
            if "actions" in given or "action_dist_inputs" not in given:
                raise PolicyFailure("the RLModule picks its own actions", WRITE_A_FACTORY)
            distribution = module.get_exploration_action_dist_cls().from_logits(
                given["action_dist_inputs"][now]
            )
            outputs = {"action_dist_inputs": _parameters(distribution)}
        if isinstance(module, ValueFunctionAPI) and not module.inference_only:
            outputs["vf_preds"] = module.compute_values(convert_to_torch_tensor(inputs))[now]
    return outputs if state is None else outputs | {"state_out": given["state_out"]}


def _parameters(distribution: Any, nested: bool = False) -> Nest:
    """Taken from the distribution, because RLlib clamps some inputs and joins a Dict's in sorted order."""
    import tree
    from ray.rllib.core.distribution.torch import torch_distribution as known

    logp = type(distribution).logp
    if logp is known.TorchMultiDistribution.logp:
        members = [_parameters(member, nested=True) for member in distribution._flat_child_distributions]
        return tree.unflatten_as(distribution._original_struct, members)
    if logp is known.TorchMultiCategorical.logp:
        return import_torch().cat([choice.logits for choice in distribution._cats], dim=1)
    if isinstance(distribution, known.TorchCategorical) and logp is known.TorchCategorical.logp:
        return distribution._dist.logits if distribution.logits is None else distribution.logits
    squashed = logp is known.TorchSquashedGaussian.logp and (distribution.low, distribution.high) == (-1, 1)
    if logp is known.TorchDiagGaussian.logp or (squashed and not nested):
        return gaussian_parameters(distribution._dist)
    raise PolicyFailure(f"Rollbeam does not know its {type(distribution).__name__}", WRITE_A_FACTORY)
