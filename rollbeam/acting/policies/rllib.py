"""RLlib checkpoints as policies. The RLModule runs alone, so no algorithm is built and Ray is not started."""

import functools
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rollbeam.acting.policies.distributions import Bounds, PolicyFailure, Route
from rollbeam.acting.policies.torch_modules import gaussian_parameters, import_torch, inference, unpickling
from rollbeam.acting.policies.trained import Trained, check_actions, check_observations, require_library
from rollbeam.acting.space_leaves import is_continuous
from rollbeam.episodes.gym_spaces import from_gymnasium
from rollbeam.episodes.nests import Nest, map_nest
from rollbeam.episodes.spaces import Space, Tensor, leaf_spaces
from rollbeam.errors import UsageError
from rollbeam.io.storage.location import Location

CONSTRUCTOR = "class_and_ctor_args.pkl"
TO_MODULE, TO_ENV = "env_to_module_connector", "module_to_env_connector"
_LEARNER_MODULES = "learner_group/learner/rl_module"
_INSIDE = re.compile(rf"(.+)/(?:{_LEARNER_MODULES}(?:/[^/]+)?|(?:eval_)?env_runner/rl_module(?:/[^/]+)?)")
# Connectors are saved with the first of these that the algorithm had.
_CONNECTOR_OWNERS = ("env_runner/", "", "eval_env_runner/")
# These only batch, convert or sample, which Rollbeam does itself.
_PLUMBING = {
    "AddObservationsFromEpisodesToBatch",
    "AddStatesFromEpisodesToBatch",
    "AddTimeDimToBatchAndZeroPad",
    "AgentToModuleMapping",
    "BatchIndividualItems",
    "GetActions",
    "ListifyDataForVectorEnv",
    "ModuleToAgentUnmapping",
    "NumpyToTensor",
    "RemoveSingleTsTimeRankFromBatch",
    "TensorToNumpy",
    "UnBatchToIndividualItems",
}
_APPLIED = {TO_MODULE: ("FlattenObservations", "MeanStdFilter"), TO_ENV: ("NormalizeAndClipActions",)}
WRITE_A_FACTORY = "Give package.module:factory for a function that runs the RLModule as RLlib does."


@dataclass(frozen=True)
class RllibFiles:
    """A checkpoint's files, by role: `module/NAME`, `TO_MODULE/NAME`, `TO_ENV/NAME` or `config`."""

    files: dict[str, bytes]

    @classmethod
    def read(cls, location: Location) -> "RllibFiles":
        names = location.children()
        if "learner_group" in names:
            algorithm, module = location, location / _LEARNER_MODULES
        else:
            _check_module_folder(location, names)
            # A module acts otherwise without the connectors of the checkpoint that it is part of.
            inside = _INSIDE.fullmatch(location.url.rstrip("/"))
            algorithm, module = Location(inside[1], location.options) if inside else location, location
        files = _read_folder(_single_module(module), "module")
        if "learner_group" in algorithm.children() and (algorithm / CONSTRUCTOR).exists():
            for owner in _CONNECTOR_OWNERS:
                if (algorithm / f"{owner}{TO_MODULE}").children():
                    for pipeline in (TO_MODULE, TO_ENV):
                        files |= _read_folder(algorithm / f"{owner}{pipeline}", pipeline)
                    break
            else:
                files["config"] = (algorithm / CONSTRUCTOR).read_bytes()
        elif "learner_group" in names:
            raise UsageError(f"the checkpoint has no {CONSTRUCTOR}", "Copy it whole.", place=location)
        return cls(files)

    @property
    def contents(self) -> list[bytes]:
        return [part for name, data in sorted(self.files.items()) for part in (name.encode(), data)]


def _check_module_folder(location: Location, names: list[str]) -> None:
    if "policies" in names or any(re.fullmatch(r"policy_state\.\w+|checkpoint-\d+", name) for name in names):
        raise UsageError(
            "this checkpoint is from RLlib's old API stack",
            "Restore it there, export it with policy.export_model(folder, onnx=OPSET) and give the .onnx "
            "file, or train on the new stack.",
            place=location,
        )
    if CONSTRUCTOR in names and any(name.startswith("module_state.") for name in names):
        return
    if checkpoints := [name for name in names if re.fullmatch(r"checkpoint_\d+", name)]:
        raise UsageError(
            "it holds checkpoints", f"Give one, such as {location / checkpoints[-1]}.", place=location
        )
    found = "it is not an RLlib checkpoint" if names else "there is no such folder"
    raise UsageError(
        found,
        "Give the whole folder of an algorithm or an RLModule, or a file that ends in .json, .onnx, .pt, "
        ".pth, .pt2 or .zip.",
        place=location,
    )


def _single_module(folder: Location) -> Location:
    """The folder itself, or the only module in it if it is that of a MultiRLModule."""
    members = [name for name in folder.children() if "." not in name or (folder / name).size() is None]
    modules = [name for name in members if CONSTRUCTOR in (folder / name).children()]
    if len(modules) > 1:
        raise UsageError(
            f"it holds the modules {', '.join(modules)}",
            f"Give one, such as {folder / modules[0]}.",
            place=folder,
        )
    return folder / modules[0] if modules else folder


def _read_folder(folder: Location, role: str) -> dict[str, bytes]:
    start = len(folder.url.rstrip("/")) + 1
    files = {
        f"{role}/{entry.location.url[start:]}": entry.location.read_bytes()
        for entry in folder.files()
        if entry.location.name.endswith((".pkl", ".msgpack")) and not entry.location.name.startswith(".")
    }
    if f"{role}/{CONSTRUCTOR}" not in files:
        raise UsageError(f"there is no {CONSTRUCTOR}", "Copy the checkpoint whole.", place=folder)
    return files


@dataclass
class Connectors:
    normalize_actions: bool | None = None  # None if the checkpoint does not say.
    observation_space: Any = None  # The environment's, if `steps` change it.
    steps: list[Callable[[Nest], Nest]] = field(default_factory=list)


def saved_state(saved: RllibFiles, stem: str) -> Any:
    if f"{stem}.msgpack" in saved.files:
        from ray.rllib.utils.checkpoints import try_import_msgpack

        return try_import_msgpack(error=True).unpackb(saved.files[f"{stem}.msgpack"], strict_map_key=False)
    if f"{stem}.pkl" not in saved.files:
        raise PolicyFailure(f"the checkpoint lacks its {stem}.pkl", "Copy it whole.")
    return pickle.loads(saved.files[f"{stem}.pkl"])


def read_connectors(saved: RllibFiles) -> Connectors:
    if "config" in saved.files:
        return _from_config(pickle.loads(saved.files["config"])["ctor_args_and_kwargs"][0][0])
    if f"{TO_MODULE}/{CONSTRUCTOR}" not in saved.files:
        return Connectors()
    (observations, actions), to_module = _pipeline(saved, TO_MODULE)
    normalizes = any(keywords["normalize_actions"] for _, _, keywords in _pipeline(saved, TO_ENV)[1])
    connectors = Connectors(normalizes, observations if to_module else None)
    for kind, arguments, keywords in to_module:
        if keywords.get("multi_agent"):
            raise PolicyFailure(f"its {kind.__name__} connector is for several agents", WRITE_A_FACTORY)
        connector = kind(*arguments, **keywords)
        connector.input_action_space, connector.input_observation_space = actions, observations
        observations = connector.observation_space
        if kind.__name__ == "MeanStdFilter":
            connector.set_state(saved_state(saved, f"{TO_MODULE}/MeanStdFilter/state"))
            connectors.steps.append(functools.partial(connector._filters[None], update=False))
        else:
            connectors.steps.append(functools.partial(_flattened, connector))
    return connectors


def _from_config(config: dict[str, Any]) -> Connectors:
    """An offline algorithm without an environment saves no connectors."""
    for pipeline in (TO_MODULE, TO_ENV):
        if config.get(f"_{pipeline}") is not None:
            raise PolicyFailure(f"its config has a {pipeline} that was not saved with it", WRITE_A_FACTORY)
    return Connectors(bool(config["normalize_actions"]))


def _pipeline(saved: RllibFiles, name: str) -> tuple[Any, list[Any]]:
    """The pipeline's input spaces, and the class and arguments of each connector that changes values."""
    spaces, keywords = pickle.loads(saved.files[f"{name}/{CONSTRUCTOR}"])["ctor_args_and_kwargs"]
    applied: list[Any] = []
    for connector in keywords["connectors"]:
        kind = connector[0]
        built_in = kind.__module__.startswith("ray.rllib.connectors.")
        if built_in and kind.__name__ in _PLUMBING:
            continue
        # Two connectors of one class are saved to the same folder, so one's state is lost.
        if not built_in or kind.__name__ not in _APPLIED[name] or any(kind is each[0] for each in applied):
            raise PolicyFailure(f"Rollbeam cannot apply its {kind.__name__} connector", WRITE_A_FACTORY)
        applied.append(connector)
    return spaces, applied


def _flattened(connector: Any, obs: Nest) -> Nest:
    from ray.rllib.utils.numpy import flatten_inputs_to_1d_tensor

    kept = connector._input_obs_base_struct
    return flatten_inputs_to_1d_tensor(
        {key: obs[key] for key in kept} if isinstance(kept, dict) else obs, kept
    )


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
