"""A policy written in Python: a factory that returns a function of a batch of observations."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollbeam.acting.policies.base import OUTPUT_KINDS, PolicyOptions, StateBuffer
from rollbeam.acting.policies.distributions import PolicyFailure
from rollbeam.acting.policies.model import ModelPolicy
from rollbeam.acting.policies.torch_modules import ModuleFunction, is_module, seeded, weights_digest
from rollbeam.acting.space_leaves import declare_spaces, is_declared
from rollbeam.episodes.gym_spaces import to_gymnasium
from rollbeam.episodes.nests import Array, Nest, map_nest
from rollbeam.episodes.spaces import Space, TupleOf, leaf_spaces
from rollbeam.errors import describe, option

_MEMORY = ("state", "prev_action", "prev_reward", "prev_outputs")
_FORM = (
    "Write a function of (observation_space, action_space), or of nothing, that returns the policy, "
    "or name the policy itself and call its parameter obs."
)


class FactoryPolicy(ModelPolicy):
    def __init__(
        self,
        name: str,
        observation_space: Space,
        action_space: Space,
        options: PolicyOptions,
        factory: Callable[..., Any],
        action_names: Sequence[str] = (),
    ) -> None:
        super().__init__(name, observation_space, action_space, options)
        self._action_names = list(action_names)
        built = _build(factory, observation_space, action_space)
        self._function = ModuleFunction.of(built) if is_module(built) else built
        # The first parameter takes the observations, even if it is called `state`.
        wanted = list(_parameters(self._function))[1:]
        self._memory = [name for name in _MEMORY if name in wanted]
        self._takes_rng = "rng" in wanted
        self.is_recurrent, self.uses_rewards = bool(self._memory), "prev_reward" in wanted
        initial = getattr(self._function, "initial_state", None)
        if ("state" in wanted) != (initial is not None):
            raise PolicyFailure("it has only one of a state parameter and an initial_state", "Give it both.")
        if initial is not None:
            try:
                self.initial_state = _arrays(initial() if callable(initial) else initial)
            except Exception as error:
                raise PolicyFailure(f"its initial_state failed ({describe(error)})", "Correct it.") from error

    def run(
        self, obs: Nest, buffer: StateBuffer, active: Array | None, rng: np.random.Generator
    ) -> dict[str, Nest]:
        # Copies, so that a function that works in place cannot change what is recorded.
        keywords = {name: map_nest(np.array, getattr(buffer, name)) for name in self._memory}
        if self._takes_rng:
            keywords["rng"] = rng
        try:
            result = self._function(map_nest(np.array, obs), **keywords)
        except PolicyFailure:
            raise
        except Exception as error:
            raise PolicyFailure(f"the policy raised {describe(error)}", _what_obs_is(obs, error)) from error
        if not isinstance(result, Mapping):
            whole = isinstance(self.action_space, TupleOf) and self.options.output == ("actions",)
            parts = result if isinstance(result, tuple) and not whole else (result,)
            result = {f"output_{position}": part for position, part in enumerate(parts)}
        outputs = {}
        for name, output in result.items():
            try:
                outputs[str(name)] = self._by_position(str(name), output)
            except PolicyFailure:
                raise
            except (ValueError, TypeError) as error:
                raise PolicyFailure(
                    f"the policy's {name} is not an array ({describe(error)})", "Return numbers or strings."
                ) from error
        return outputs

    def _by_position(self, name: str, output: Any) -> Nest:
        """An output as arrays, in which actions that go by their names have their positions."""
        values, names = _arrays(output), self._action_names
        kind = name if name != "output_0" else (*self.options.output, name)[0]
        if not names or kind not in OUTPUT_KINDS or not isinstance(values, np.ndarray):
            return values
        labels = list(map(str, getattr(output, "columns", ())))  # A DataFrame's.
        is_labelled = sorted(labels) == sorted(names) or labels != list(map(str, range(len(labels))))
        if kind == "actions" and values.dtype == object:
            words, places = np.unique(values, return_inverse=True)
            if unknown := sorted(set(words) - set(names)):
                raise PolicyFailure(
                    f"the policy chose {unknown[0][:60]!r}, which is not in {option('action_names')}",
                    "List every action, as the logs spell it.",
                )
            return np.array([names.index(word) for word in words])[places]
        if kind == "actions" or not is_labelled:
            return values
        if sorted(labels) != sorted(names):
            raise PolicyFailure(
                f"the policy's {kind} are for {', '.join(labels)}, but the actions are {', '.join(names)}",
                "Label one column with each action's name.",
            )
        return values[:, [labels.index(each) for each in names]]


def _what_obs_is(obs: Nest, error: Exception) -> str:
    if not isinstance(error, LookupError):
        return ""
    if isinstance(obs, np.ndarray):
        return f"Its obs was an array of shape {obs.shape}."
    return f"Its obs was a {type(obs).__name__} of {list(obs) if isinstance(obs, dict) else len(obs)}."


def module_weights(factory: Callable[..., Any], spaces: tuple[Space, Space] | None) -> bytes | None:
    """A hash of the weights, if the factory gives a torch module and can be called with what is known."""
    parameters = _parameters(factory)
    if spaces is None and (_required(parameters) or {"observation_space", "action_space"} & set(parameters)):
        return None
    try:
        built = _build(factory, *(spaces or (TupleOf(()), TupleOf(()))))
    except PolicyFailure:
        return None  # Loading the policy reports it.
    return weights_digest(built) if is_module(built) else None


def _arrays(values: Any) -> Nest:
    """A copy as numpy arrays. Tensors are recognised by their methods, so torch need not be imported."""
    if isinstance(values, Mapping):
        return {key: _arrays(member) for key, member in values.items()}
    if isinstance(values, tuple):
        return tuple(map(_arrays, values))
    array = np.array(values.detach().cpu().numpy() if hasattr(values, "detach") else values)
    if array.dtype.kind in "biuf":
        return array
    strings = np.array(values, object)
    if strings.ndim > 1 or not all(isinstance(item, str) for item in strings.flat):
        raise TypeError(f"found {type(values).__name__} of {array.dtype}")
    return strings


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (ValueError, TypeError):  # Compiled functions may have no signature.
        return {}


def _required(parameters: Mapping[str, inspect.Parameter]) -> list[str]:
    return [
        name
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]


def _build(factory: Callable[..., Any], observation_space: Space, action_space: Space) -> Callable[..., Any]:
    if not callable(factory):
        raise PolicyFailure(f"it is a {type(factory).__name__}, not a factory", _FORM)
    spaces = {"observation_space": observation_space, "action_space": action_space}
    parameters = _parameters(factory)
    required = _required(parameters)
    if required[:1] == ["obs"] and set(required[1:]) <= {*_MEMORY, "rng"}:
        return factory  # It is the policy itself.
    by_name = set(required) <= set(spaces)
    if not by_name and len(required) != 2:
        raise PolicyFailure(f"it takes ({', '.join(required)}), so it is not a factory", _FORM)
    try:
        with seeded(0):  # Weights that the factory leaves random are then the same in every worker.
            if by_name:
                named = {name: to_gymnasium(spaces[name]) for name in spaces if name in parameters}
                function = factory(**named)
            else:
                function = factory(*map(to_gymnasium, spaces.values()))
    except Exception as error:
        declared = all(is_declared(leaf) for space in spaces.values() for _, leaf in leaf_spaces(space))
        remedy = "Correct it." if declared else f"The logs do not declare their spaces. {declare_spaces()}"
        raise PolicyFailure(f"the factory raised {describe(error)}", remedy) from error
    if not callable(function):
        raise PolicyFailure(f"it returned a {type(function).__name__}, which cannot be called", _FORM)
    built: Callable[..., Any] = function
    return built
