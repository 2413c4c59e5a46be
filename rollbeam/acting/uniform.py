"""What `random` draws from: the same distribution in every row, for each kind of leaf."""

import math

import numpy as np

from rollbeam.acting.bounds import Bounds, Logged, Route
from rollbeam.acting.distributions import LOG_SQRT_2PI, Draw
from rollbeam.acting.space_leaves import Leaf, flat, integer_range, is_continuous, value_counts
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Tensor, Text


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
