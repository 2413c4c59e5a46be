"""Distributions over one leaf of the action space, for a batch of rows. Arithmetic is in float64."""

import functools
import math
from typing import NamedTuple, Protocol

import numpy as np

from rollbeam.acting.bounds import STATE_THE_ROUTE, Bounds, Logged, Route
from rollbeam.acting.policy_failure import refuse
from rollbeam.acting.space_leaves import flat
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Tensor
from rollbeam.errors import UsageError, option

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
# Beyond six deviations lies 1e-9 of a Gaussian, less than the rounding of a float32 logit.
_NEGLIGIBLE_BEYOND = 6.0
# NumPy adds fewer numbers than this from left to right, so adding columns gives the same bits.
_PAIRWISE_WIDTH = 8
_ROWS_PER_COLUMN = 16  # With fewer, the calls cost more than they save.


class Draw(NamedTuple):
    """Actions sampled from a distribution.

    `logp` describes `raw`, or `actions` if that is None. It is None where there is no density.
    """

    actions: Array
    raw: Array | None
    logp: Array | None


class Distribution(Protocol):
    def sample(self, rng: np.random.Generator) -> Draw: ...

    def mode(self) -> Draw: ...

    def log_prob(self, logged: Logged) -> Array: ...


def log_softmax(logits: Array) -> Array:
    shifted = logits - _over_last_axis(np.maximum, logits)
    return np.asarray(shifted - np.log(_over_last_axis(np.add, np.exp(shifted))))


def _over_last_axis(operation: np.ufunc, values: Array) -> Array:
    """NumPy reduces row by row, which is slow for many short ones."""
    width = values.shape[-1]
    if width >= _PAIRWISE_WIDTH or len(values) < _ROWS_PER_COLUMN * width:
        return np.asarray(operation.reduce(values, axis=-1, keepdims=True))
    return functools.reduce(operation, (values[..., column, None] for column in range(width)))


def _outside(leaf: Tensor) -> tuple[str, str]:
    return (
        f"the logged action is not one of the policy's, {leaf}",
        "Use a policy made for this environment, or list the logged actions in its order with "
        f"{option('action_names')}.",
    )


class Categorical:
    """Independent choices: one for Discrete, several for MultiDiscrete.

    `log_probs` is [rows, choices, values], normalised, and padded with -inf past each choice's count.
    """

    def __init__(self, log_probs: Array, leaf: Tensor, start: Array, counts: Array) -> None:
        self._log_probs, self._leaf, self._start, self._counts = log_probs, leaf, start, counts

    def sample(self, rng: np.random.Generator) -> Draw:
        cumulative = np.exp(self._log_probs).cumsum(axis=2)
        # Scaled by the total, so that rounding never lands on a value of probability 0.
        point = rng.random((*cumulative.shape[:2], 1)) * cumulative[:, :, -1:]
        index = (cumulative > point).argmax(axis=2)
        return Draw(self._actions(index), None, self._log_prob_at(index))

    def mode(self) -> Draw:
        index = self._log_probs.argmax(axis=2)
        return Draw(self._actions(index), None, np.zeros(len(index)))

    def log_prob(self, logged: Logged) -> Array:
        values = flat(logged.actions)
        index = values - self._start
        refuse(~((index >= 0) & (index < self._counts) & (index % 1 == 0)), *_outside(self._leaf))
        return self._log_prob_at(index.astype(np.int64))

    def choices(self) -> tuple[Array, Array]:
        """For a leaf that is one choice: its values, and each row's probability of each."""
        return self._start[0] + np.arange(self._log_probs.shape[2]), np.exp(self._log_probs[:, 0])

    def _actions(self, index: Array) -> Array:
        return np.asarray(index + self._start, self._leaf.dtype).reshape(len(index), *self._leaf.shape)

    def _log_prob_at(self, index: Array) -> Array:
        cells = np.arange(0, self._log_probs.size, self._log_probs.shape[2]) + index.ravel()
        return np.asarray(self._log_probs.take(cells).reshape(index.shape).sum(axis=1))


class Bernoulli:
    """Independent bits. `logits` is [rows, bits] and may be infinite."""

    def __init__(self, logits: Array, leaf: Tensor) -> None:
        self._logits, self._leaf = logits, leaf

    def sample(self, rng: np.random.Generator) -> Draw:
        bits = rng.logistic(size=self._logits.shape) < self._logits
        return Draw(self._actions(bits), None, self._log_prob_of(bits))

    def mode(self) -> Draw:
        return Draw(self._actions(self._logits > 0), None, np.zeros(len(self._logits)))

    def log_prob(self, logged: Logged) -> Array:
        values = flat(logged.actions)
        refuse((values != 0) & (values != 1), *_outside(self._leaf))
        return self._log_prob_of(values == 1)

    def _actions(self, bits: Array) -> Array:
        return bits.astype(self._leaf.dtype).reshape(len(bits), *self._leaf.shape)

    def _log_prob_of(self, bits: Array) -> Array:
        return np.asarray(-np.logaddexp(0, np.where(bits, -self._logits, self._logits)).sum(axis=1))


class Gaussian:
    """A diagonal Gaussian over the raw sample, which `route` brings inside the bounds."""

    def __init__(self, mean: Array, log_std: Array, bounds: Bounds, route: Route) -> None:
        self._mean, self._log_std, self._std = mean, log_std, np.exp(log_std)
        self._bounds, self._route = bounds, route

    def sample(self, rng: np.random.Generator) -> Draw:
        # Rounded first, so that the log-probability is that of the value on record.
        raw = self._bounds.shaped(self._mean + self._std * rng.standard_normal(self._mean.shape))
        return self._draw(raw, self._log_density(flat(raw)))

    def mode(self) -> Draw:
        return self._draw(self._bounds.shaped(self._mean), None)

    def _draw(self, raw: Array, logp: Array | None) -> Draw:
        if not self._bounds.limits_anything:
            return Draw(raw, None, logp)
        return Draw(self._bounds.apply(flat(raw), self._route), raw, logp)

    def _log_density(self, sample: Array) -> Array:
        z = (sample - self._mean) / self._std
        return np.asarray((-0.5 * z * z - self._log_std - LOG_SQRT_2PI).sum(axis=1))

    def log_prob(self, logged: Logged) -> Array:
        """The density, over the logged variable, under which the environment gets this policy's actions."""
        unstated = logged.routes == Route.UNSTATED
        if self._route == Route.SQUASH:  # Some trainers log the value before tanh, and some the one after.
            refuse(unstated, *STATE_THE_ROUTE)
        direct, differs = self._log_density(logged.sample), ~unstated & (logged.routes != self._route)
        if not differs.any():
            return direct
        bounds = self._bounds
        values, log_slope, inside = bounds.on_action_scale(logged, differs)
        bounds.refuse_fixed_elements(differs)
        if self._route != Route.CLIP:
            values = (values - bounds.centre) / bounds.radius
            log_slope = log_slope - bounds.log_radius.sum()
        if self._route == Route.SQUASH:
            inside &= (np.abs(values) < 1).all(axis=1)
            values = np.where(inside[:, None], values, 0.0)
            log_slope = log_slope - (np.log1p(values) + np.log1p(-values)).sum(axis=1)
            converted = np.where(inside, self._log_density(np.arctanh(values)) + log_slope, -np.inf)
        else:
            self._refuse_clipped_mass(differs & np.isin(logged.routes, (Route.ACTION, Route.SQUASH)))
            converted = self._log_density(values) + log_slope
        return np.where(differs, converted, direct)

    def _refuse_clipped_mass(self, rows: Array) -> None:
        low, high = (self._bounds.low, self._bounds.high) if self._route == Route.CLIP else (-1.0, 1.0)
        margin = (np.minimum(self._mean - low, high - self._mean) / self._std).min(axis=1)
        uncovered = rows & (margin < _NEGLIGIBLE_BEYOND)
        if uncovered.any():
            mass = math.erfc(margin[uncovered][0] / math.sqrt(2)) / 2
            refuse(
                uncovered,
                f"the policy clips, which puts probability {mass:.2g} exactly on a bound of the actions, "
                "and the logged policy never acts there, so the estimates would leave that out",
                "Record with a clipped Gaussian or evaluate a squashed one; if the logged actions are "
                "samples from before clipping, append ,logged=clip to the policy.",
            )


class Chosen:
    """An action that the policy picked itself."""

    def __init__(self, actions: Array, raw: Array | None, *, continuous: bool) -> None:
        self._draw = Draw(actions, raw, None if continuous else np.zeros(len(actions)))

    def sample(self, rng: np.random.Generator) -> Draw:
        return self._draw

    def mode(self) -> Draw:
        return self._draw

    def log_prob(self, logged: Logged) -> Array:
        if self._draw.logp is None:
            raise UsageError(
                "the policy is deterministic over continuous actions, so no logged action has any weight",
                "Have it return a Gaussian's mean and log_std, or use a model alone with "
                f"{option('estimators', 'dm')}.",
            )
        return np.where(flat(logged.actions == self._draw.actions).all(axis=1), 0.0, -np.inf)
