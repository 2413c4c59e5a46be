"""How much of a discounted return is still to come at each step, which decides how much that step matters."""

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.estimators.accumulator import PolicySums
from rollbeam.estimators.weighting import log_discounts

# Steps that together hold no more than this share of the return may be bounded instead of estimated.
MINOR_SHARE = 0.1
_LEAST_LOG_DISCOUNT = -400.0


def bounds_to_go(sums: PolicySums) -> tuple[Array, Array]:
    """By step, the least and the most that is still to come, discounted to step 0. Gamma must be under 1.

    A policy may do from that step on as badly or as well as any logged episode did from it or an earlier one.
    """
    logs = log_discounts(sums.gamma, len(sums.weights))
    kept = np.exp(logs[logs > _LEAST_LOG_DISCOUNT])
    low, high = sums.to_go[:2].copy()
    low[: len(kept)] = kept * np.minimum.accumulate(low[: len(kept)] / kept)
    high[: len(kept)] = kept * np.maximum.accumulate(high[: len(kept)] / kept)
    return low, high


def shares_left(sums: PolicySums) -> Array:
    """By step, the share of the return's range that is still to come. With no discount, all of it."""
    if sums.gamma == 1:
        return np.ones(len(sums.weights))
    low, high = bounds_to_go(sums)
    ranges = np.maximum.accumulate((np.maximum(high, 0.0) - np.minimum(low, 0.0))[::-1])[::-1]
    return np.asarray(ranges / ranges[0] if ranges[0] else np.exp(log_discounts(sums.gamma, len(ranges))))
