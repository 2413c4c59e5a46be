"""What all policies share: the interface, their options and their memory."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgpack
import numpy as np

from rollbeam.acting.policies.distributions import Distribution, Route
from rollbeam.acting.space_leaves import zeros
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.spaces import Space, space_from_json, space_of, space_to_json, undeclared
from rollbeam.errors import DataError, UsageError, describe

# An output with one of these names says what the policy's distribution is.
OUTPUT_KINDS = ("logits", "probs", "q_values", "gaussian", "action_dist_inputs", "mean", "actions")
_ROUTES = {"clip": Route.CLIP, "squash": Route.SQUASH, "rescale": Route.RESCALE}


@dataclass(frozen=True)
class PolicyOptions:
    """The options that follow a policy's name. None, or an empty tuple, is an option that was not given."""

    output: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    epsilon: float | None = None
    bounds: Route | None = None
    mask: str | None = None
    logged: Route | None = None
    version: str | None = None
    vecnormalize: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, str], valid: Sequence[str], place: str) -> "PolicyOptions":
        values: dict[str, Any] = {}
        for name, text in given.items():
            if name not in valid:
                raise UsageError(f"there is no option {name!r} here", f"Use {', '.join(valid)}.", place=place)
            try:
                values[name] = _value(name, text)
            except ValueError as error:
                raise UsageError(f"{name}={text} is not valid", f"Give {error}.", place=place) from None
        return cls(**values)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value not in (None, ())}


def _value(name: str, text: str) -> Any:
    if name in ("bounds", "logged"):
        routes = _ROUTES if name == "bounds" else {**_ROUTES, "action": Route.ACTION}
        if text not in routes:
            raise ValueError(f"one of {', '.join(routes)}")
        return routes[text]
    if name == "epsilon":
        try:
            if 0 <= float(text) <= 1:
                return float(text)
        except ValueError:
            pass
        raise ValueError("a number from 0 to 1")
    if not text:
        raise ValueError("a value")
    if name not in ("output", "inputs"):
        return text
    names = tuple(part.strip() for part in text.split("+"))
    if not all(names) or len(set(names)) < len(names):
        raise ValueError("different names joined by +")
    if name == "output" and not set(names) & set(OUTPUT_KINDS):
        raise ValueError("logits, probs, q_values, gaussian, mean+log_std, action_dist_inputs or actions")
    return names


class StateBuffer:
    """The state and the previous action, reward and model outputs, each with a row per slot.

    An episode starts with the initial state and zeros. The buffer shares no memory with what it is given.
    """

    def __init__(self, slots: int, action_space: Space, initial_state: Nest | None) -> None:
        self._initial = {} if initial_state is None else initial_state
        self.state: Nest = map_nest(lambda leaf: np.repeat(leaf[None], slots, axis=0), self._initial)
        self.prev_action: Nest = zeros(action_space, slots)
        self.prev_reward: Array = np.zeros(slots)
        self.prev_outputs: dict[str, Nest] = {}  # Empty until the model has run once.

    def remember(self, actions: Nest, state: Nest | None, outputs: dict[str, Nest]) -> None:
        self.prev_action = map_nest(np.array, actions)
        self.prev_outputs = map_nest(np.array, outputs)
        if state is not None:
            self.state = map_nest(np.array, state)

    def observe(self, rewards: Array, done: Array) -> None:
        self.prev_reward = np.array(rewards, np.float64)
        self.clear(done)

    def clear(self, slots: Array) -> None:
        """Start a new episode in the slots where the mask is true."""
        slots = np.asarray(slots, bool)
        if not slots.any():
            return
        map_nest(lambda rows, initial: rows.__setitem__(slots, initial), self.state, self._initial)
        for leaf in leaves((self.prev_action, self.prev_reward, self.prev_outputs)):
            leaf[slots] = "" if leaf.dtype.kind in "OUT" else 0

    def keep_first(self, slots: int) -> None:
        self._set(map_nest(lambda leaf: leaf[:slots], self._contents()))

    def to_bytes(self) -> bytes:
        contents = self._contents()
        cells = [leaf.tolist() if leaf.dtype.kind in "OUT" else leaf.tobytes() for leaf in leaves(contents)]
        return bytes(msgpack.packb([space_to_json(space_of(contents)), cells]))

    def restore(self, data: bytes) -> None:
        """Take on what `to_bytes` saved from a buffer for the same policy and number of slots."""
        try:
            layout, cells = msgpack.unpackb(data)
            blank = zeros(space_from_json(layout), 0)
            remaining = iter(cells)
            contents = map_nest(lambda leaf: _read(next(remaining), leaf, len(self.prev_reward)), blank)
            if undeclared(space_of(contents[:3])) != undeclared(space_of(self._contents()[:3])):
                raise ValueError("its state or actions have another shape")
            self._set(contents)
        except (ValueError, TypeError, KeyError, AttributeError, StopIteration) as error:
            raise DataError(
                f"the saved policy state does not fit ({describe(error)})",
                "Restore it with the policy and number of slots that saved it.",
            ) from error

    def _contents(self) -> tuple[Nest, ...]:
        return self.state, self.prev_action, self.prev_reward, self.prev_outputs

    def _set(self, contents: tuple[Nest, ...]) -> None:
        self.state, self.prev_action, self.prev_reward, self.prev_outputs = contents


def _read(cell: Any, like: Array, slots: int) -> Array:
    values = np.array(cell, object) if like.dtype == object else np.frombuffer(cell, like.dtype).copy()
    return values.reshape(slots, *like.shape[1:])


@dataclass
class Prediction:
    """A policy's answer for a batch of observations."""

    parts: Sequence[Distribution]  # One for each leaf of the action space.
    columns: dict[str, Nest] = field(default_factory=dict)  # To record. Nobody else holds these arrays.
    outputs: dict[str, Nest] = field(default_factory=dict)  # The next step's `prev_outputs`.
    chosen: bool = False  # The policy gave actions, not a distribution.
    chosen_logp: Array | None = None


class Policy(abc.ABC):
    """Maps a batch of observations, with its memory of each episode, to action distributions.

    `is_recurrent` is true if it uses that memory: its state, or the previous action, reward or outputs.
    """

    initial_state: Nest | None = None
    is_recurrent = False
    uses_rewards = False

    def __init__(
        self, name: str, observation_space: Space, action_space: Space, options: PolicyOptions
    ) -> None:
        self.name, self.options = name, options
        self.observation_space, self.action_space = observation_space, action_space

    def new_buffer(self, slots: int) -> StateBuffer:
        return StateBuffer(slots, self.action_space, self.initial_state)

    @abc.abstractmethod
    def predict(
        self, obs: Nest, buffer: StateBuffer, active: Array | None, rng: np.random.Generator
    ) -> Prediction:
        """Answer for as many rows as `buffer` has slots. Only the `active` rows have to be valid.

        Raises:
            PolicyFailure: The model raised, or its output is unusable.
        """
