"""What an RLlib checkpoint's connectors do to observations and actions, for whole batches."""

import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rollbeam.acting.foreign.rllib_files import CONSTRUCTOR, TO_ENV, TO_MODULE, RllibFiles
from rollbeam.acting.policy_failure import PolicyFailure
from rollbeam.episodes.nests import Nest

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
