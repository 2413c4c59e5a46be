"""The actions that a target policy would take at logged observations, as a value model needs them."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from rollbeam.acting.policies.base import Policy, Prediction
from rollbeam.acting.policies.distributions import STATE_THE_ROUTE, Bounds, Logged, PolicyFailure, Route
from rollbeam.acting.policies.scoring import logged_actions, predictions
from rollbeam.acting.space_leaves import assemble, flat, integer_range, is_continuous, is_declared, split
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.ids import mix
from rollbeam.episodes.nests import Array, Nest, leaves
from rollbeam.episodes.spaces import Space, Tensor, leaf_spaces
from rollbeam.errors import DataError
from rollbeam.evaluation.models.counts import declared_size
from rollbeam.evaluation.models.steps import refuse_rows

_STRIDE = np.uint64(0x9E3779B97F4A7C15)
MOST_LISTED_ACTIONS = 64


class KeyedRandom:
    """The methods of numpy's Generator that action distributions call. Every shape starts with the rows.

    Draws `2n` and `2n + 1` mirror each other, which cancels the linear part of a mean's sampling error.
    """

    def __init__(self, keys: Array, draw: int) -> None:
        self._keys, self._mirrored, self._used = mix(keys ^ np.uint64(draw // 2 + 1)), draw % 2 == 1, 0

    def _uniform(self, size: tuple[int, ...]) -> Array:
        """Strictly between 0 and 1."""
        width = math.prod(size[1:])
        counters = np.arange(self._used + 1, self._used + 1 + width, dtype=np.uint64) * _STRIDE
        self._used += width
        bits = mix(self._keys[:, None] + counters) >> np.uint64(12)
        return np.asarray((bits + 0.5) / 2**52).reshape(size)

    def random(self, size: tuple[int, ...]) -> Array:
        return 1 - self._uniform(size) if self._mirrored else self._uniform(size)

    def uniform(self, low: float, high: float, size: tuple[int, ...]) -> Array:
        return low + (high - low) * self.random(size)

    def standard_normal(self, size: tuple[int, ...]) -> Array:
        normal = np.sqrt(-2 * np.log(self._uniform(size))) * np.cos(2 * np.pi * self._uniform(size))
        return np.asarray(-normal if self._mirrored else normal)

    def standard_exponential(self, size: tuple[int, ...]) -> Array:
        return np.asarray(-np.log(self.random(size)))

    def logistic(self, size: tuple[int, ...]) -> Array:
        point = self.random(size)
        return np.asarray(np.log(point) - np.log1p(-point))

    def integers(self, low: Any, high: Any, size: tuple[int, ...], dtype: Any, endpoint: bool) -> Array:
        low, high = np.asarray(low, np.float64), np.asarray(high, np.float64)
        return np.asarray(low + np.floor(self.random(size) * (high - low + endpoint)), dtype)


def tensors_of(space: Space) -> list[Tensor]:
    return [leaf for _, leaf in leaf_spaces(space) if isinstance(leaf, Tensor)]


def joined(parts: list[Array]) -> Array:
    """The leaves of actions as one vector per row."""
    return np.concatenate([flat(np.asarray(part)).astype(np.float64) for part in parts], axis=1)


def nested(vectors: Array, space: Space) -> Nest:
    found = tensors_of(space)
    parts = np.split(vectors, np.cumsum([leaf.size for leaf in found])[:-1], axis=1)
    return assemble((part.reshape(-1, *leaf.shape) for part, leaf in zip(parts, found, strict=True)), space)


class Choices(NamedTuple):
    actions: Array  # [rows, listed] probabilities, or [rows, draws, elements] samples.
    memory: Array  # [rows, width]: all that the policy carries to its next step.


@dataclass(frozen=True)
class ChoiceForm:
    """The form in which a target policy's actions are stored.

    `listed` holds every action if there are few, and is empty if the policy is sampled.
    """

    listed: tuple[tuple[int, ...], ...]
    elements: int
    memory: int

    @classmethod
    def of(cls, policy: Policy, one_step: Episodes) -> "ChoiceForm":
        _, prediction = next(predictions(policy, one_step))
        space, found = policy.action_space, tensors_of(policy.action_space)
        size, ranges = declared_size(space), []
        if size is not None and size <= MOST_LISTED_ACTIONS:
            if all(is_declared(leaf) or leaf.dtype == "bool" for leaf in found):
                low, high = (np.concatenate(side) for side in zip(*map(integer_range, found), strict=True))
                ranges = [range(int(least), int(most) + 1) for least, most in zip(low, high, strict=True)]
            elif isinstance(space, Tensor) and "action_dist_inputs" in prediction.columns:
                width = prediction.columns["action_dist_inputs"].shape[1]
                ranges = [range(width)] if width <= MOST_LISTED_ACTIONS else []
        listed = tuple(itertools.product(*ranges)) if ranges else ()
        return cls(listed, sum(leaf.size for leaf in found), _memory(policy, prediction, 1).shape[1])

    def shape(self, draws: int) -> tuple[int, ...]:
        return (len(self.listed),) if self.listed else (draws, self.elements)

    def choices(self, policy: Policy, states: Episodes, draws: int, keys: Array) -> Choices:
        """`keys` holds a hash for each row, which decides its samples."""
        actions = np.empty((states.num_steps, *self.shape(draws)))
        memory = np.empty((states.num_steps, self.memory), np.float32)
        for rows, prediction in predictions(policy, states):
            memory[rows] = _memory(policy, prediction, len(rows))
            if self.listed:
                actions[rows] = self._probabilities(policy, prediction, len(rows))
            else:
                for draw in range(draws):
                    rng = cast(np.random.Generator, KeyedRandom(keys[rows], draw))
                    actions[rows, draw] = joined([part.sample(rng).actions for part in prediction.parts])
        return Choices(actions, memory)

    def _probabilities(self, policy: Policy, prediction: Prediction, rows: int) -> Array:
        logp, space = np.zeros((rows, len(self.listed))), policy.action_space
        for column, action in enumerate(self.listed):
            parts = split(nested(np.tile(action, (rows, 1)), space), space)
            for distribution, part in zip(prediction.parts, parts, strict=True):
                logp[:, column] += distribution.log_prob(Logged(part, np.empty((rows, 0)), np.zeros(rows)))
        return np.exp(logp)


def _memory(policy: Policy, prediction: Prediction, rows: int) -> Array:
    if not policy.is_recurrent:
        return np.empty((rows, 0))
    carried = leaves((prediction.columns.get("state_out", ()), prediction.outputs))
    numbers = [flat(leaf) for leaf in carried if leaf.dtype.kind in "biuf"]
    # Masked logits are infinite, or nearly.
    vectors = np.concatenate([np.empty((rows, 0)), *numbers], axis=1)
    return np.where(np.abs(vectors) < 1e15, vectors, 0.0)


def reading_of(policy: Policy, episodes: Episodes) -> tuple[Route | None, Route | None] | None:
    """What decides how the policy reads logged actions. None if they are what the environment received."""
    continuous = any(map(is_continuous, tensors_of(policy.action_space)))
    if continuous and (episodes.spec.actions_as_logged or policy.options.logged):
        return policy.options.logged, policy.options.bounds
    return None


def received_actions(policy: Policy, episodes: Episodes) -> Array:
    """The logged actions as the environment received them, which is what their values depend on."""
    space = policy.action_space
    parts = split(episodes.actions, space)
    if reading_of(policy, episodes) is not None:
        try:
            logged = logged_actions(policy, episodes)
        except PolicyFailure as error:
            raise DataError(error, place=f"policy {policy.name}") from error
        own = policy.options.bounds or Route.CLIP
        for position, (leaf, part) in enumerate(zip(tensors_of(space), logged, strict=True)):
            if is_continuous(leaf):
                unstated = part.routes == Route.UNSTATED
                refuse_rows(episodes, unstated & (own == Route.SQUASH), *STATE_THE_ROUTE)
                routes, parts[position] = np.where(unstated, own, part.routes), np.array(part.actions)
                for route in (Route.CLIP, Route.SQUASH, Route.RESCALE):
                    if (rows := routes == route).any():
                        parts[position][rows] = Bounds(leaf).apply(part.sample[rows], route)
    actions = joined(parts)
    refuse_rows(
        episodes, ~np.isfinite(actions).all(axis=1), "the action is not finite", "Leave this episode out."
    )
    return actions
