"""The policies that need no model: `random`, and a table of probabilities."""

import json
import math
from dataclasses import dataclass

import numpy as np

from rollbeam.acting.policies.base import Policy, PolicyOptions, Prediction, StateBuffer
from rollbeam.acting.policies.distributions import (
    LOG_SQRT_2PI,
    Bounds,
    Draw,
    Logged,
    PolicyFailure,
    Route,
    screened,
)
from rollbeam.acting.policies.model import SUM_TOLERANCE, ModelPolicy, mask_leaves
from rollbeam.acting.space_leaves import (
    Leaf,
    declare_spaces,
    flat,
    integer_range,
    is_continuous,
    is_declared,
    split,
    value_counts,
)
from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.spaces import Discrete, MultiDiscrete, Space, Tensor, Text, leaf_spaces
from rollbeam.errors import describe, option

NO_BEST_ACTION = "random has no best action, so it cannot be deterministic", "Give a model, or let it sample."


class RandomIntegers:
    def __init__(self, leaf: Tensor) -> None:
        self._leaf = leaf
        self._low, self._high = integer_range(leaf)
        self._logp = 0.0 - math.fsum(map(math.log, value_counts(leaf)))

    def draw(self, rng: np.random.Generator, rows: int) -> Draw:
        # numpy is several times faster with scalar limits.
        low, high = (self._low[0], self._high[0]) if self._leaf.size == 1 else (self._low, self._high)
        values = rng.integers(low, high, (rows, self._leaf.size), self._low.dtype, endpoint=True)
        return Draw(values.reshape(rows, *self._leaf.shape), None, np.full(rows, self._logp))

    def log_prob(self, logged: Logged) -> Array:
        values = flat(logged.actions)
        return np.where(((values >= self._low) & (values <= self._high)).all(axis=1), self._logp, -np.inf)


class RandomReals:
    """Random real numbers for a Box.

    As in Gymnasium: uniform between two bounds, exponential from one, standard normal with none.
    """

    def __init__(self, leaf: Tensor) -> None:
        self._bounds = bounds = Bounds(leaf)
        self._free = np.isinf(bounds.low) & np.isinf(bounds.high)
        self._one_sided = ~self._free & ~bounds.closed
        self._edge = np.where(np.isfinite(bounds.low), bounds.low, bounds.high)[self._one_sided]
        self._direction = np.where(np.isfinite(bounds.low), 1.0, -1.0)[self._one_sided]
        widths = (bounds.log_radius + math.log(2))[bounds.closed & (bounds.radius > 0)]
        self._constant = 0.0 - widths.sum() - LOG_SQRT_2PI * self._free.sum()
        # A value exactly on a bound would read as a clipped one.
        low, high = bounds.low.astype(leaf.dtype), bounds.high.astype(leaf.dtype)
        self._least, self._greatest = np.nextafter(low, high), np.nextafter(high, low)

    def draw(self, rng: np.random.Generator, rows: int) -> Draw:
        bounds = self._bounds
        values = bounds.centre + bounds.radius * rng.uniform(-1, 1, (rows, bounds.leaf.size))
        values[:, self._free] = rng.standard_normal((rows, int(self._free.sum())))
        distance = rng.standard_exponential((rows, len(self._edge)))
        values[:, self._one_sided] = self._edge + self._direction * distance
        actions = bounds.shaped(np.clip(values, self._least, self._greatest))
        return Draw(actions, None, self._log_density(flat(actions).astype(np.float64)))

    def _log_density(self, values: Array) -> Array:
        distance = np.abs(values[:, self._one_sided] - self._edge).sum(axis=1)
        return np.asarray(self._constant - distance - 0.5 * np.square(values[:, self._free]).sum(axis=1))

    def log_prob(self, logged: Logged) -> Array:
        values, log_slope, inside = self._bounds.on_action_scale(logged, np.ones(len(logged.routes), bool))
        self._bounds.refuse_fixed_elements(logged.routes != Route.ACTION)
        return np.where(inside, self._log_density(values) + log_slope, -np.inf)


class RandomText:
    """Random text, with a uniform length and then uniform characters."""

    def __init__(self, leaf: Text) -> None:
        self._shortest, self._longest = leaf.min_length, leaf.max_length or 0
        self._charset = leaf.charset
        self._codes = np.array([ord(character) for character in leaf.charset], "<u4")

    def draw(self, rng: np.random.Generator, rows: int) -> Draw:
        lengths = rng.integers(self._shortest, self._longest, rows, endpoint=True)
        ends = lengths.cumsum().tolist()
        text = rng.choice(self._codes, ends[-1]).tobytes().decode("utf-32-le")
        strings = [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        return Draw(np.array(strings, object), None, self._log_prob_of(lengths))

    def _log_prob_of(self, lengths: Array) -> Array:
        return -math.log(self._longest - self._shortest + 1) - lengths * math.log(len(self._charset) or 1)

    def log_prob(self, logged: Logged) -> Array:
        strings = logged.actions.tolist()
        lengths = np.array([len(string) for string in strings])
        spelled = np.array([not string.strip(self._charset) for string in strings])
        possible = spelled & (lengths >= self._shortest) & (lengths <= self._longest)
        return np.where(possible, self._log_prob_of(lengths), -np.inf)


def uniform_over(leaf: Leaf) -> RandomIntegers | RandomReals | RandomText:
    if isinstance(leaf, Text):
        return RandomText(leaf)
    return RandomReals(leaf) if is_continuous(leaf) else RandomIntegers(leaf)


@dataclass
class _Rows:
    """One of `random`'s distributions, for a number of rows."""

    uniform: RandomIntegers | RandomReals | RandomText
    rows: int

    def sample(self, rng: np.random.Generator) -> Draw:
        return self.uniform.draw(rng, self.rows)

    def mode(self) -> Draw:
        raise PolicyFailure(*NO_BEST_ACTION)

    def log_prob(self, logged: Logged) -> Array:
        return self.uniform.log_prob(logged)


class RandomPolicy(Policy):
    def __init__(
        self, name: str, observation_space: Space, action_space: Space, options: PolicyOptions
    ) -> None:
        super().__init__(name, observation_space, action_space, options)
        self._uniforms = [uniform_over(leaf) for _, leaf in leaf_spaces(action_space)]

    def for_rows(self, rows: int) -> Prediction:
        return Prediction([_Rows(uniform, rows) for uniform in self._uniforms])

    def predict(
        self, obs: Nest, buffer: StateBuffer, active: Array | None, rng: np.random.Generator
    ) -> Prediction:
        return self.for_rows(len(buffer.prev_reward))


class MaskedRandomPolicy(ModelPolicy):
    """Uniform over the actions that the observation's mask allows."""

    def __init__(
        self, name: str, observation_space: Space, action_space: Space, options: PolicyOptions
    ) -> None:
        super().__init__(name, observation_space, action_space, options)
        self.expect_outputs(["logits"])
        self._width = 0
        for _, leaf in leaf_spaces(action_space):
            if not isinstance(leaf, Discrete | MultiDiscrete):
                raise PolicyFailure(f"a mask cannot apply to {leaf}", "Append ,mask=none to the policy.")
            self._width += sum(value_counts(leaf))
        self.expect_width(self._width)

    def run(
        self, obs: Nest, buffer: StateBuffer, active: Array | None, rng: np.random.Generator
    ) -> dict[str, Nest]:
        return {"logits": np.zeros((len(buffer.prev_reward), self._width))}

    def predict(
        self, obs: Nest, buffer: StateBuffer, active: Array | None, rng: np.random.Generator
    ) -> Prediction:
        return Prediction(super().predict(obs, buffer, active, rng).parts)


def load_random(name: str, observation_space: Space, action_space: Space, options: PolicyOptions) -> Policy:
    if not all(is_declared(leaf) for _, leaf in leaf_spaces(action_space)):
        raise PolicyFailure(
            "the logs do not say what values the actions can take",
            f"{declare_spaces()} For a few choices, list them with {option('action_names', 'A,B,...')}",
        )
    masked = options.mask not in (None, "none") or mask_leaves(observation_space, options.mask)
    return (MaskedRandomPolicy if masked else RandomPolicy)(name, observation_space, action_space, options)


class TablePolicy(ModelPolicy):
    """A policy given as a table of probabilities.

    `probs[state][action]`, with one level of states for each leaf of the observation, or none.
    """

    def __init__(
        self, name: str, observation_space: Space, action_space: Space, options: PolicyOptions, data: bytes
    ) -> None:
        super().__init__(name, observation_space, action_space, options)
        self._probs = _read_table(data)
        found = enumerate(leaf for _, leaf in leaf_spaces(observation_space))
        self._states = {position: leaf for position, leaf in found if position not in self.mask_leaves}
        counts = self._probs.shape[:-1]
        if not counts:
            self._states = {}
        if len(counts) != len(self._states) or not all(
            leaf.n == count if isinstance(leaf, Discrete) else type(leaf) is Tensor and leaf.size == 1
            for leaf, count in zip(self._states.values(), counts, strict=True)
        ):
            raise PolicyFailure(
                f"the table has {' x '.join(map(str, counts))} states, but the observations are "
                f"{observation_space}. A table needs Discrete observations and a row for each",
                'For the same probabilities everywhere, write one flat list: {"probs": [0.5, 0.5]}.',
            )
        self.expect_outputs(["probs"])
        self.expect_width(self._probs.shape[-1])

    def run(
        self, obs: Nest, buffer: StateBuffer, active: Array | None, rng: np.random.Generator
    ) -> dict[str, Nest]:
        found, indices = split(obs, self.observation_space), []
        for (position, leaf), count in zip(self._states.items(), self._probs.shape, strict=False):
            index = np.asarray(found[position]).ravel() - np.int64(getattr(leaf, "start", 0))
            wrong = (index < 0) | (index >= count)
            if index.dtype.kind == "f":
                wrong |= index % 1 != 0
            message = (f"the observation is not one of the table's {count} states", "Add a row for it.")
            indices.append(screened(index, wrong, 0, *message, active).astype(np.intp, copy=False))
        probs = self._probs[tuple(indices)] if indices else np.tile(self._probs, (len(buffer.prev_reward), 1))
        return {"probs": probs}


def _read_table(data: bytes) -> Array:
    form = 'Write {"probs": [[0.5, 0.5], ...]}, with a row of equal length for each state.'
    try:
        probs = np.array(json.loads(data)["probs"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise PolicyFailure(f"it is not a table of probabilities ({describe(error)})", form) from error
    if not probs.ndim or not probs.size or probs.dtype.kind not in "iuf":
        raise PolicyFailure("probs is not a list of rows of numbers", form)
    wrong = ~((probs >= 0).all(axis=-1) & (np.abs(probs.sum(axis=-1) - 1) <= SUM_TOLERANCE))
    if wrong.any():
        state = np.argwhere(wrong)[0].tolist()
        raise PolicyFailure(
            f"probs{''.join(f'[{index}]' for index in state)} has the sum {probs[tuple(state)].sum():g} "
            f"and the least value {probs[tuple(state)].min():g}",
            "Make each row sum to 1, with nothing negative.",
        )
    return probs.astype(np.float64)
