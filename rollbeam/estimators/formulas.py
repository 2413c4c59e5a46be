"""The estimators, worked out for the data and for each bootstrap replicate with its own denominators.

Importance sampling follows Precup, Sutton and Singh (2000), DR Jiang and Li (2016), and WDR Thomas and
Brunskill (2016).
"""

from dataclasses import dataclass

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.estimators.accumulator import PolicySums, Total, log_discounts
from rollbeam.estimators.scaled import ScaledSums, relative

IMPORTANCE_ESTIMATORS = ("is", "pdis", "wis", "wpdis")
MODEL_ESTIMATORS = ("dm", "dr", "wdr")
ESTIMATORS = (*IMPORTANCE_ESTIMATORS, *MODEL_ESTIMATORS)

# A replicate without the episode that set the scale may be left with rounding error alone.
_SMALLEST_DENOMINATOR = 1e-200


@dataclass(frozen=True, eq=False)
class Samples:
    """`exp(scale) * values`: the data's estimate, then the replicates', NaN where there is no weight."""

    scale: float
    values: Array

    def __add__(self, other: "Samples") -> "Samples":
        samples = min(len(self.values), len(other.values))
        scales = np.array([self.scale, other.scale])
        ours, theirs = relative(scales, scales.max())
        return Samples(float(scales.max()), ours * self.values[:samples] + theirs * other.values[:samples])


def total_ratio(sums: PolicySums, numerator: Total, denominator: Total = Total.EPISODES) -> Samples:
    scale, totals = sums.totals.scale, sums.totals.sums
    shift = 0.0 if np.isneginf(scale[denominator]) else scale[denominator]
    return Samples(float(scale[numerator] - shift), _divided(totals[numerator], totals[denominator]))


def samples_of(estimator: str, sums: PolicySums, gamma: float) -> Samples:
    match estimator:
        case "is":
            return total_ratio(sums, Total.WEIGHTED_RETURN)
        case "pdis":
            return total_ratio(sums, Total.PER_DECISION)
        case "wis":
            return total_ratio(sums, Total.WEIGHTED_RETURN, Total.WEIGHT)
        case "wpdis":
            return _normalised_by_step(sums.rewards, sums.weights, gamma)
        case "dm" if sums.residuals is not None:
            return total_ratio(sums, Total.MODEL_VALUE)
        case "dr" if sums.residuals is not None:
            return total_ratio(sums, Total.MODEL_VALUE) + total_ratio(sums, Total.CORRECTION)
        case "wdr" if sums.residuals is not None:
            correction = _normalised_by_step(sums.residuals, sums.weights, gamma)
            return total_ratio(sums, Total.MODEL_VALUE) + correction
    raise ValueError(f"these sums do not give {estimator!r}.")


def _divided(numerators: Array, denominators: Array) -> Array:
    return np.asarray(numerators / np.where(denominators < _SMALLEST_DENOMINATOR, np.nan, denominators))


def _normalised_by_step(weighted: ScaledSums, weights: ScaledSums, gamma: float) -> Samples:
    steps = len(weights) if gamma else 1  # At gamma 0, a later step without weight does no harm.
    shift = np.where(np.isneginf(weights.scale), 0.0, weights.scale)
    logs = (weighted.scale - shift)[:steps] + log_discounts(gamma, steps)
    means = _divided(weighted.sums[:steps], weights.sums[:steps])
    return Samples(float(logs.max()), (relative(logs, logs.max())[:, None] * means).sum(axis=0))
