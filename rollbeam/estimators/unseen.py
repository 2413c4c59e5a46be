"""How far the large weights that a sample has not yet met could move an estimate.

The weights average 1. If they are skewed, most samples lack the largest, and an estimate that rises or falls
with them is then both off and too sure of itself. Its own skewness cannot show that: it is lowest in just
those samples. The mean weight can, since its true value is known.
"""

import math

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.estimators.accumulator import PolicySums, Total
from rollbeam.estimators.diagnostics import STANDARD_ERRORS, skewness, weights_at
from rollbeam.estimators.formulas import samples_of, total_ratio

# Chosen by simulation; docs/evaluation-checks.md has the coverage on other seeds.
_LEAST_WEIGHT_SKEWNESS, _LEAST_ESTIMATE_SKEWNESS = 0.05, 0.08
_ERRORS_PER_SKEWNESS = 3
_EVEN = 0.99  # With this share of the episodes effective, the weights may differ by rounding alone.


def shift_from_unseen_weights(estimator: str, sums: PolicySums, gamma: float) -> float:
    """In standard errors of the estimate, which must have an interval. 0 if there is no sign of any."""
    weights, moments = weights_at(sums), sums.moments[Total.WEIGHT]
    if not 0 < weights.ess < _EVEN * sums.episodes:
        return 0.0
    weight_skewness = moments.third / moments.second**1.5 / math.sqrt(sums.episodes)
    estimate_skewness = abs(skewness(estimator, sums) or 0.0)
    if weight_skewness <= _LEAST_WEIGHT_SKEWNESS or estimate_skewness <= _LEAST_ESTIMATE_SKEWNESS:
        return 0.0
    relative_error = math.sqrt(1 / weights.ess - 1 / sums.episodes)
    # A wider gap has its own rule, which knows what steps are discounted away.
    shortfall = min(math.expm1(min(-weights.log_mean, 100.0)) / relative_error, STANDARD_ERRORS)
    link = _correlation(
        samples_of(estimator, sums, gamma).values[1:], total_ratio(sums, Total.WEIGHT).values[1:]
    )
    return abs(link) * max(0.0, shortfall + _ERRORS_PER_SKEWNESS * weight_skewness)


def _correlation(left: Array, right: Array) -> float:
    """Over the replicates in which both are defined."""
    pairs = np.stack([left, right])
    pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
    spans = np.ptp(pairs, axis=1, keepdims=True)
    return float(np.corrcoef(pairs / spans)[0, 1]) if spans.all() else 0.0
