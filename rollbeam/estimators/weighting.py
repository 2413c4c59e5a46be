"""A block's values times its importance weights and discounts, without overflow or underflow."""

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.estimators.scaled import ScaledSums, rescaled

# Within these limits, products and their cubes fit float64, so one exponential a step serves all sums.
_LARGEST_LOG_WEIGHT, _LEAST_LOG_DISCOUNT, _LARGEST_VALUE = 100.0, -60.0, 1e30


def log_discounts(gamma: float, steps: int) -> Array:
    if gamma == 0:
        return np.where(np.arange(steps) == 0, 0.0, -np.inf)
    return np.asarray(np.arange(steps) * np.log(gamma))


def summed_over_steps(logs: Array, values: Array) -> tuple[Array, Array]:
    """Each episode's sum of `exp(logs) * values`, as a log scale and a factor."""
    scale, terms = rescaled(np.broadcast_to(logs, values.shape).T, values.T)
    return scale, terms.sum(axis=1)


def discounted_returns(rewards: Array, gamma: float) -> tuple[Array, Array]:
    """Of `[steps, episodes]` rewards, as a log scale and a factor for each episode."""
    log_discount = log_discounts(gamma, len(rewards))
    if log_discount[-1] >= _LEAST_LOG_DISCOUNT and _is_moderate(rewards):
        return np.zeros(rewards.shape[1]), np.exp(log_discount) @ rewards
    return summed_over_steps(log_discount[:, None], rewards)


class Weighting:
    """`log_weights` is `[steps, episodes]`. `counts` says how often each episode is in each sample."""

    def __init__(self, log_weights: Array, gamma: float) -> None:
        self._logs = log_weights
        self._log_discount = log_discounts(gamma, len(log_weights))
        self._scale, self._weights = rescaled(log_weights, None)
        self._is_moderate = (
            self._log_discount[-1] >= _LEAST_LOG_DISCOUNT
            and self._scale.max() <= _LARGEST_LOG_WEIGHT
            and not ((log_weights < -_LARGEST_LOG_WEIGHT) & (log_weights > -np.inf)).any()
        )

    def weights_by_step(self, counts: Array) -> ScaledSums:
        return ScaledSums(self._scale, self._weights @ counts)

    def squares_by_step(self) -> ScaledSums:
        return ScaledSums(2 * self._scale, np.einsum("te,te->t", self._weights, self._weights)[:, None])

    def sums(self, values: Array, counts: Array) -> tuple[ScaledSums, tuple[Array, Array]]:
        """Of the weighted values: by step and undiscounted, and by episode and discounted."""
        if not (self._is_moderate and _is_moderate(values)):
            by_episode = summed_over_steps(self._logs + self._log_discount[:, None], values)
            return ScaledSums.of(self._logs, values, counts), by_episode
        terms = self._weights * values
        by_step = ScaledSums(np.where(terms.any(axis=1), self._scale, -np.inf), terms @ counts)
        return by_step, (np.zeros(terms.shape[1]), np.exp(self._scale + self._log_discount) @ terms)


def _is_moderate(values: Array) -> bool:
    sizes = np.abs(values)
    return bool(sizes.max() <= _LARGEST_VALUE and not ((sizes < 1 / _LARGEST_VALUE) & (sizes > 0)).any())
