"""How a continuous sample becomes an action inside its bounds, and the change of variables for each way."""

import enum
from typing import NamedTuple

import numpy as np

from rollbeam.acting.policy_failure import refuse
from rollbeam.acting.space_leaves import declare_spaces
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Box, Tensor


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


STATE_THE_ROUTE = (
    "the logs do not say how their actions reached the environment",
    "Append ,logged=clip or ,logged=rescale or ,logged=squash to the policy for what was done to them, or "
    ",logged=action for nothing.",
)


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
