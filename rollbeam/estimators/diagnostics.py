"""What the importance weights say about how far the estimates can be trusted."""

import math
from dataclasses import dataclass

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.estimators.accumulator import PolicySums, weight, weighted_return
from rollbeam.estimators.intervals import Samples, total_ratio
from rollbeam.estimators.weighting import Term, first_steps, log_discounts

_USUAL_MEAN_WEIGHT = math.log(1.25)
# With many episodes a smaller gap is evidence too, and it biases IS by as much.
NEGLIGIBLE_GAP, STANDARD_ERRORS = 0.01, 4
# Rewards discounted to less than this do not depend on good weights.
_NEGLIGIBLE_DISCOUNT = 1e-4
_ROUNDING = 1e-12
# For unseen weights. Chosen by simulation; docs/evaluation-checks.md has the coverage on other seeds.
_LEAST_WEIGHT_SKEWNESS = 0.05
_ERRORS_PER_SKEWNESS = 3
_EVEN = 0.99  # With this share of the episodes effective, the weights may differ by rounding alone.


@dataclass(frozen=True)
class WeightStats:
    """Figures of the episodes' weights at one step."""

    episodes: int
    ess: float
    log_mean: float
    largest_share: float | None

    @property
    def mean_is_far_from_one(self) -> bool:
        if abs(self.log_mean) > _USUAL_MEAN_WEIGHT:
            return True
        mean = math.exp(self.log_mean)
        standard_error = mean * math.sqrt(max(0.0, 1 / self.ess - 1 / self.episodes))
        return abs(mean - 1) > max(NEGLIGIBLE_GAP, STANDARD_ERRORS * standard_error)


def ess_by_step(sums: PolicySums) -> Array:
    # The scale of the weights is the largest of them, and that of the squares is its square.
    total, squares = sums.weights.sums[:, 0], sums.squared_weights.sums[:, 0]
    return np.asarray(total**2 / np.where(squares == 0, 1.0, squares))


def weights_at(sums: PolicySums, step: int = -1) -> WeightStats:
    """Statistics of the weights at one step, which by default is the last."""
    total, squares = float(sums.weights.sums[step, 0]), float(sums.squared_weights.sums[step, 0])
    if total == 0:
        return WeightStats(sums.episodes, 0.0, -math.inf, None)
    log_mean = float(sums.weights.scale[step]) + math.log(total / sums.episodes)
    return WeightStats(sums.episodes, total**2 / squares, log_mean, 1 / total)


def weights_by_step(sums: PolicySums, gamma: float) -> list[WeightStats]:
    """Among the steps that the discount leaves, the last one's weights and the least even."""
    sizes = ess_by_step(sums)
    sizes = sizes[log_discounts(gamma, len(sizes)) >= math.log(_NEGLIGIBLE_DISCOUNT) - _ROUNDING]
    return [weights_at(sums, len(sizes) - 1), weights_at(sums, int(sizes.argmin()))]


def first_step_without_weight(sums: PolicySums) -> int | None:
    empty = np.flatnonzero(np.isneginf(sums.weights.scale))
    return int(first_steps(empty)[0]) if len(empty) else None


def skewness_of_mean(term: Term, sums: PolicySums) -> float | None:
    """The skewness of the term's mean.

    It is about 1 / sqrt(k) if k episodes make its variance, and None if nothing varies.
    """
    moments = sums.moments[term]
    return _skewness(moments.mean, moments.second, moments.third, sums.episodes**-0.5)


def skewness_of_ratio(sums: PolicySums) -> float | None:
    """The skewness of the weighted mean of the returns."""
    squares, cubes = sums.weighted_moments
    centre = total_ratio(sums, weighted_return, weight)
    if not math.isfinite(squares.scale) or np.isnan(centre.values[0]):
        return None
    mean = float(centre.values[0]) * math.exp(min(centre.scale - squares.scale, 100.0))
    evenness = math.exp(cubes.log_weight - 1.5 * squares.log_weight)
    return _skewness(mean, squares.about(mean)[0], cubes.about(mean)[1], evenness)


def _skewness(mean: float, second: float, third: float, evenness: float) -> float | None:
    return None if math.sqrt(second) <= max(_ROUNDING * abs(mean), 1e-100) else evenness * third / second**1.5


def shift_from_unseen_weights(estimate: Samples, sums: PolicySums) -> float:
    """How many standard errors the large weights that the sample has not yet met could add to an estimate.

    The weights average 1. If they are skewed, most samples lack the largest, and an estimate that rises or
    falls with them is then both off and too sure of itself. Its own skewness cannot show that: it is lowest
    in just those samples. The mean weight can, since its true value is known.
    """
    weights, moments = weights_at(sums), sums.moments[weight]
    if not 0 < weights.ess < _EVEN * sums.episodes:
        return 0.0
    weight_skewness = moments.third / moments.second**1.5 / math.sqrt(sums.episodes)
    if weight_skewness <= _LEAST_WEIGHT_SKEWNESS:
        return 0.0
    relative_error = math.sqrt(1 / weights.ess - 1 / sums.episodes)
    # A wider gap has its own rule, which knows what steps are discounted away.
    shortfall = min(math.expm1(min(-weights.log_mean, 100.0)) / relative_error, STANDARD_ERRORS)
    link = _correlation(estimate.values[1:], total_ratio(sums, weight).values[1:])
    return link * max(0.0, shortfall + _ERRORS_PER_SKEWNESS * weight_skewness)


def _correlation(left: Array, right: Array) -> float:
    """Over the replicates in which both are defined."""
    pairs = np.stack([left, right])
    pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
    spans = np.ptp(pairs, axis=1, keepdims=True)
    return float(np.corrcoef(pairs / spans)[0, 1]) if spans.all() else 0.0


def format_log(log_abs: float) -> str:
    """`exp(log_abs)` to three digits, however large or small."""
    if abs(log_abs) < 700:
        return f"{math.exp(log_abs):.3g}"
    if abs(log_abs) > 1e9:  # The logarithm no longer holds the leading digits.
        return f"exp({log_abs:.3g})"
    exponent, fraction = divmod(log_abs / math.log(10), 1)
    digits, carry = f"{10**fraction:.2e}".split("e")
    return f"{digits}e{int(exponent) + int(carry):+d}"
