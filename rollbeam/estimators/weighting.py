"""Laying episodes out as dense blocks, and weighting them by importance and discount without overflow."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.estimators.logspace import ScaledSums, rescaled

# Both keep a block's matrices at a few megabytes. One episode longer than that is a block by itself.
BLOCK_CELLS = 1 << 18
BLOCK_EPISODES = 1024
# From this width, adding whole steps is faster than np.cumsum, which walks down each column.
_EPISODES_FOR_LOOP = 256
# Sums have a row for each of an episode's first steps, and then one for each stretch of later steps.
SINGLE_STEPS, STRETCH = 100_000, 100
# Replicates by step take 3 kB a row, so later rows are resampled in spans that grow with the step.
_RESAMPLED_SINGLY, _SPAN_GROWTH = 2048, 33 / 32
_SPAN_STARTS = np.concatenate(
    [np.arange(_RESAMPLED_SINGLY), (_RESAMPLED_SINGLY * _SPAN_GROWTH ** np.arange(500)).astype(np.int64)]
)
# Within these limits, products and their cubes fit float64, so one exponential a step serves all sums.
_LARGEST_LOG_WEIGHT, _LEAST_LOG_DISCOUNT, _LARGEST_VALUE = 100.0, -60.0, 1e30
_ROUNDING = 1e-9
StepTerm: TypeAlias = Callable[["WeightedBlock"], Array]


def first_steps(rows: Array) -> Array:
    """The step at which each of an episode's rows begins."""
    return np.asarray(rows + np.maximum(rows - SINGLE_STEPS, 0) * (STRETCH - 1))


def span_starts(rows: int) -> Array:
    """The first row of each span of rows that share their replicates' weights."""
    return _SPAN_STARTS[: np.searchsorted(_SPAN_STARTS, rows)]


def _running_sums(values: Array) -> Array:
    """Down each column, in place."""
    if values.shape[1] < _EPISODES_FOR_LOOP:
        return np.cumsum(values, axis=0, out=values)
    for before, step in itertools.pairwise(values):
        step += before
    return values


@dataclass(frozen=True, eq=False)
class EpisodeBlock:
    """Episodes of similar length, shortest first. Matrices are `[steps, episodes]`, padded with zeros."""

    episodes: Array
    rows: Array
    running: Array

    def matrix(self, per_row: Array) -> Array:
        values = per_row.take(self.rows).astype(np.float64, copy=False)
        return values if self.running[-1, 0] else np.where(self.running, values, 0.0)


def blocks(lengths: Array) -> Iterator[EpisodeBlock]:
    """Cover episodes that lie end to end, shortest first. Padding at most doubles a block."""
    starts = np.cumsum(lengths) - lengths
    order = np.argsort(lengths, kind="stable")
    ascending = lengths[order]
    first = 0
    while first < len(order):
        longest = 2 * int(ascending[first])
        room = min(BLOCK_EPISODES, max(1, BLOCK_CELLS // longest))
        stop = min(first + room, int(np.searchsorted(ascending, longest, "right")))
        episodes = order[first:stop]
        t = np.arange(ascending[stop - 1])[:, None]
        running = t < lengths[episodes]
        yield EpisodeBlock(episodes, np.where(running, starts[episodes] + t, 0), running)
        first = stop


@dataclass(frozen=True, eq=False)
class Target:
    """A target policy's log-ratios and model values, one per row. `q` and `v` come together or not at all."""

    log_ratios: Array  # Of the logged action: the target's log-probability minus the logged one.
    q: Array | None = None  # A model's value of the logged action.
    v: Array | None = None  # The mean of that model under the target.
    tails: Array | None = None  # Per episode, the value of what would have followed its last step.


class Scaled(NamedTuple):
    """One number for each episode: `exp(logs) * factors`."""

    logs: Array
    factors: Array

    def plain(self) -> Array:
        """The numbers as floats. A weight too large for any estimate to be usable is capped."""
        return np.asarray(np.exp(np.minimum(self.logs, _LARGEST_LOG_WEIGHT / 2)) * self.factors)


# What an estimator can ask to have summed. A Term is summed over episodes. A StepTerm gives a
# `[steps, episodes]` matrix, which is weighted and then summed over episodes at each step.
Term: TypeAlias = Callable[["WeightedBlock"], Scaled]


def log_discounts(gamma: float, rows: int) -> Array:
    if gamma == 0:
        return np.where(np.arange(rows) == 0, 0.0, -np.inf)
    return np.asarray(first_steps(np.arange(rows)) * np.log(gamma))


def summed_over_steps(logs: Array, values: Array) -> Scaled:
    """Each episode's sum of `exp(logs) * values`."""
    scale, terms = rescaled(np.broadcast_to(logs, values.shape).T, values.T)
    return Scaled(scale, terms.sum(axis=1))


def discounted_returns(rewards: Array, gamma: float) -> Scaled:
    """Each episode's discounted return, from `[steps, episodes]` rewards."""
    log_discount = log_discounts(gamma, len(rewards))
    if log_discount[-1] >= _LEAST_LOG_DISCOUNT and _is_moderate(rewards):
        return Scaled(np.zeros(rewards.shape[1]), np.exp(log_discount) @ rewards)
    return summed_over_steps(log_discount[:, None], rewards)


class WeightedBlock:
    """A block of episodes with one target's weights. Matrices are `[steps, episodes]`.

    `rewards` and `returns` include the target's tails; `logged_returns` does not.
    """

    def __init__(
        self,
        block: EpisodeBlock,
        rewards: Array,
        logged_returns: Scaled,
        target: Target,
        gamma: float,
        clip: float | None,
    ) -> None:
        self._block, self._target, self.gamma = block, target, gamma
        self.size = len(block.episodes)
        # Summed within each episode: in one running sum over all rows, a huge ratio would blur others.
        self.log_weights, self.clipped = _running_sums(block.matrix(target.log_ratios)), 0
        if clip is not None:
            self.clipped = int((self.log_weights.max(axis=0) > math.log(clip) + _ROUNDING).sum())
            self.log_weights = np.minimum(self.log_weights, math.log(clip))
        self.rewards, self.returns, self.logged_returns = rewards, logged_returns, logged_returns
        if target.tails is not None:
            self.rewards = rewards.copy()
            last = block.running.sum(axis=0) - 1
            self.rewards[last, np.arange(self.size)] += gamma * target.tails[block.episodes]
            self.returns = discounted_returns(self.rewards, gamma)
        self._log_discount = log_discounts(gamma, len(rewards))
        self._scale, self._weights = rescaled(self.log_weights, None)
        self._is_moderate = (
            self._log_discount[-1] >= _LEAST_LOG_DISCOUNT
            and self._scale.max() <= _LARGEST_LOG_WEIGHT
            and not ((self.log_weights < -_LARGEST_LOG_WEIGHT) & (self.log_weights > -np.inf)).any()
        )
        self._products: dict[StepTerm, tuple[Array, Array | None]] = {}

    @functools.cached_property
    def q(self) -> Array:
        assert self._target.q is not None
        return self._block.matrix(self._target.q)

    @functools.cached_property
    def v(self) -> Array:
        assert self._target.v is not None
        return self._block.matrix(self._target.v)

    @property
    def step_discounts(self) -> Array:
        """The discount from each row but the last to the next, as a column."""
        return np.asarray(self.gamma ** np.diff(first_steps(np.arange(len(self.rewards))))[:, None])

    @property
    def weights(self) -> tuple[Array, Array]:
        """A log scale for each step, and the weights on it."""
        return self._scale, self._weights

    def squares_by_step(self) -> ScaledSums:
        return ScaledSums(2 * self._scale, np.einsum("te,te->t", self._weights, self._weights)[:, None])

    def by_step(self, term: StepTerm) -> tuple[Array, Array]:
        """A log scale for each step, and the weighted values on it. They are not discounted."""
        values, products = self._weighted(term)
        if products is None:
            return rescaled(self.log_weights, values)
        return np.where(products.any(axis=1), self._scale, -np.inf), products

    def by_span(self, term: StepTerm | None) -> tuple[Array, Array]:
        """As `by_step`, or without a term as `weights`, but with a row for each span.

        A span has its last step's weights, and values that are discounted to its first.
        """
        rows = len(self.rewards)
        if len(starts := span_starts(rows)) == rows:
            return self.by_step(term) if term else self.weights
        sizes, steps, values = np.diff(starts, append=rows), first_steps(np.arange(rows)), None
        if term:
            discounts = self.gamma ** (steps - np.repeat(steps[starts], sizes))
            values = np.add.reduceat(discounts[:, None] * term(self), starts)
        return rescaled(self.log_weights[starts + sizes - 1], values)

    @functools.cached_property
    def log_average_weights(self) -> Array:
        """Each episode's weights, averaged over its steps by their discounts. The last one lasts for ever."""
        with np.errstate(divide="ignore"):
            logs = self._log_discount + np.log1p(-np.append(self.step_discounts, 0.0))
            if self._is_moderate:
                return np.asarray(np.log(np.exp(self._scale + logs) @ self._weights))
            scale, terms = rescaled((self.log_weights + logs[:, None]).T, None)
            return np.asarray(scale + np.log(terms.sum(axis=1)))

    def returns_to_go(self) -> Array:
        """What each episode gets from each step on, discounted to step 0."""
        return _running_sums((np.exp(self._log_discount)[:, None] * self.rewards)[::-1])[::-1]

    def by_episode(self, term: StepTerm) -> Scaled:
        """The weighted values, discounted and summed over steps."""
        values, products = self._weighted(term)
        if products is None:
            return summed_over_steps(self.log_weights + self._log_discount[:, None], values)
        return Scaled(np.zeros(self.size), np.exp(self._scale + self._log_discount) @ products)

    def _weighted(self, term: StepTerm) -> tuple[Array, Array | None]:
        """The term's values, and their products with the weights if plain floats can hold those."""
        if term not in self._products:
            values = term(self)
            fits = self._is_moderate and _is_moderate(values)
            self._products[term] = values, self._weights * values if fits else None
        return self._products[term]


def _is_moderate(values: Array) -> bool:
    sizes = np.abs(values)
    return bool(sizes.max() <= _LARGEST_VALUE and not ((sizes < 1 / _LARGEST_VALUE) & (sizes > 0)).any())
