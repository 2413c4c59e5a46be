"""Action distributions for a batch of rows, their bounds, and how a policy's bad output is reported."""

import enum
import functools
import math
from typing import NamedTuple, Protocol

import numpy as np

from rollbeam.acting.space_leaves import declare_spaces, flat
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Box, Tensor
from rollbeam.errors import RollbeamError, UsageError, option

STATE_THE_ROUTE = (
    "the logs do not say how their actions reached the environment",
    "Append ,logged=clip or ,logged=rescale or ,logged=squash to the policy for what was done to them, or "
    ",logged=action for nothing.",
)
LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
# Beyond six deviations lies 1e-9 of a Gaussian, less than the rounding of a float32 logit.
_NEGLIGIBLE_BEYOND = 6.0
# NumPy adds fewer numbers than this from left to right, so adding columns gives the same bits.
_PAIRWISE_WIDTH = 8
_ROWS_PER_COLUMN = 16  # With fewer, the calls cost more than they save.


class PolicyFailure(RollbeamError):
    """A policy raised or gave something unusable. `slot` is the row of the batch at fault, if one is."""

    code = "policy_failed"

    def __init__(
        self, cause: str | Exception, remedy: str = "", *, place: object = "", slot: int | None = None
    ) -> None:
        super().__init__(cause, remedy, place=place)
        self.slot = slot


def refuse(bad: Array, cause: str, remedy: str, active: Array | None = None) -> None:
    """Fail on the first active row with a true entry in `bad`."""
    if bad.any():
        rows = bad.reshape(len(bad), -1).any(axis=1)
        found = np.flatnonzero(rows if active is None else rows & active)
        if len(found):
            raise PolicyFailure(cause, remedy, slot=int(found[0]))


def screened(
    values: Array, bad: Array, filler: object, cause: str, remedy: str, active: Array | None
) -> Array:
    """Refuse bad entries in active rows, and put a harmless `filler` over those in the others."""
    if not bad.any():
        return values
    refuse(bad, cause, remedy, active)
    return np.where(bad, np.asarray(filler), values)


class Route(enum.IntEnum):
    """How a sampled variable becomes the action that the environment receives."""

    ACTION = 0  # Nothing: it is the action, so it never falls outside the bounds.
    CLIP = 1
    SQUASH = 2  # tanh, then [-1, 1] is stretched over the bounds.
    RESCALE = 3  # [-1, 1] is stretched over the bounds, then clipped.
    UNSTATED = 4  # Imported logs, which do not say.


class Logged(NamedTuple):
    """One leaf of the logged actions. For a continuous leaf, the variable that `action_logp` describes."""

    actions: Array
    sample: Array  # [rows, size] float64
    routes: Array  # [rows]


def log_tanh_slope(x: Array) -> Array:
    """log(1 - tanh(x)^2), finite where tanh itself rounds to 1."""
    return np.asarray(2 * (np.log(2) - np.abs(x) - np.log1p(np.exp(-2 * np.abs(x)))))


class Bounds:
    """The bounds of a leaf of floats, flat and in float64. An undeclared leaf has none."""

    def __init__(self, leaf: Tensor) -> None:
        self.leaf = leaf
        self.declared = isinstance(leaf, Box)
        sides = leaf.bounds() if isinstance(leaf, Box) else (-np.inf, np.inf)
        self.low, self.high = (np.full(leaf.shape, side, np.float64).ravel() for side in sides)
        self.closed = np.isfinite(self.low) & np.isfinite(self.high)
        self.limits_anything = bool(np.isfinite(self.low).any() or np.isfinite(self.high).any())
        # Halved first, because high - low can overflow.
        low, high = np.where(self.closed, self.low, -1.0) / 2, np.where(self.closed, self.high, 1.0) / 2
        self.centre, self.radius = low + high, high - low
        self.log_radius = np.log(np.where(self.radius > 0, self.radius, 1.0))

    @property
    def routes(self) -> tuple[Route, ...]:
        """The ways in which a sample can be brought inside these bounds."""
        return (Route.CLIP, Route.SQUASH, Route.RESCALE) if self.closed.all() else (Route.CLIP,)

    def apply(self, sample: Array, route: Route) -> Array:
        """The actions, in the leaf's shape and dtype, for flat samples."""
        if route == Route.SQUASH:
            sample = self.centre + self.radius * np.tanh(sample, dtype=np.float64)
        elif route == Route.RESCALE:
            sample = self.centre + self.radius * sample
        return self.shaped(np.minimum(np.maximum(sample, self.low), self.high))

    def shaped(self, values: Array) -> Array:
        return values.astype(self.leaf.dtype).reshape(len(values), *self.leaf.shape)

    def on_action_scale(self, logged: Logged, rows: Array) -> tuple[Array, Array, Array]:
        """The logged samples on the scale of the actions but not clipped, to be used in `rows`.

        Also gives per row the log-determinant of that map, and whether the result is strictly in bounds.
        """
        refuse(rows & (logged.routes == Route.UNSTATED), *STATE_THE_ROUTE)
        if not self.declared:
            refuse(rows, "scoring these actions needs their bounds, which the logs lack", declare_spaces())
        squashed, rescaled = logged.routes == Route.SQUASH, logged.routes == Route.RESCALE
        stretched = squashed | rescaled
        if not self.closed.all():
            refuse(stretched, f"{self.leaf} is unbounded, so nothing was scaled to it", "Use logged=clip.")
        values, log_slope = logged.sample.copy(), np.zeros(len(rows))
        log_slope[squashed] = log_tanh_slope(values[squashed]).sum(axis=1)
        values[squashed] = np.tanh(values[squashed])
        values[stretched] = self.centre + self.radius * values[stretched]
        log_slope[stretched] += self.log_radius.sum()
        within = ((values > self.low) & (values < self.high)) | ((values == self.low) & (self.radius == 0))
        return values, log_slope, within.all(axis=1) | squashed

    def refuse_fixed_elements(self, rows: Array) -> None:
        if (self.radius == 0).any():
            refuse(
                rows,
                f"an element of {self.leaf} has equal bounds, so the policy and the logs have no density in "
                "common",
                "Evaluate a policy that bounds its actions as the logged one did.",
            )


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
