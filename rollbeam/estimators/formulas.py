"""The estimators, worked out for the data and for each bootstrap replicate with its own denominators.

Importance sampling follows Precup, Sutton and Singh (2000), DR Jiang and Li (2016), and WDR and MAGIC
Thomas and Brunskill (2016).
"""

from dataclasses import dataclass

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.estimators.accumulator import PolicySums, Total
from rollbeam.estimators.magic import blend
from rollbeam.estimators.scaled import ScaledSums, relative
from rollbeam.estimators.weighting import log_discounts

IMPORTANCE_ESTIMATORS = ("is", "pdis", "wis", "wpdis")
MODEL_ESTIMATORS = ("dm", "dr", "wdr", "magic")
ESTIMATORS = (*IMPORTANCE_ESTIMATORS, *MODEL_ESTIMATORS)
# The estimators that are a plain mean of one term per episode.
MEAN_OF = {
    "is": Total.WEIGHTED_RETURN,
    "pdis": Total.PER_DECISION,
    "dm": Total.MODEL_VALUE,
    "dr": Total.DOUBLY_ROBUST,
}

# A replicate without the episode that set the scale may be left with rounding error alone.
_SMALLEST_DENOMINATOR = 1e-200
_ROUNDING = 1e-12


@dataclass(frozen=True, eq=False)
class Samples:
    """`exp(scale) * values`: the data's estimate, then the replicates', NaN where there is no weight."""

    scale: float
    values: Array

    def __sub__(self, other: "Samples") -> "Samples":
        samples = min(len(self.values), len(other.values))
        scales = np.array([self.scale, other.scale])
        ours, theirs = relative(scales, scales.max())
        left, right = ours * self.values[:samples], theirs * other.values[:samples]
        # Rounding must not pass for a small but certain lead.
        gaps = np.where(np.abs(left - right) <= _ROUNDING * np.abs(left), 0.0, left - right)
        return Samples(float(scales.max()), gaps)


def total_ratio(sums: PolicySums, numerator: Total, denominator: Total = Total.EPISODES) -> Samples:
    scale, totals = sums.totals.scale, sums.totals.sums
    shift = 0.0 if np.isneginf(scale[denominator]) else scale[denominator]
    return Samples(float(scale[numerator] - shift), _divided(totals[numerator], totals[denominator]))


def samples_of(estimator: str, sums: PolicySums, gamma: float) -> Samples:
    if estimator in MODEL_ESTIMATORS and sums.residuals is None:
        raise ValueError(f"these sums do not give {estimator!r}.")
    if estimator in MEAN_OF:
        return total_ratio(sums, MEAN_OF[estimator])
    if estimator == "wis":
        return total_ratio(sums, Total.WEIGHTED_RETURN, Total.WEIGHT)
    if estimator == "wpdis":
        scale, terms = _normalised_by_step(sums.rewards, sums.weights, gamma)
        return Samples(scale, terms.sum(axis=0))
    scale, returns = partial_returns(sums, gamma)
    return Samples(scale, returns[-1] if estimator == "wdr" else blend(returns).values)


def partial_returns(sums: PolicySums, gamma: float) -> tuple[float, Array]:
    """`[steps + 1, samples]` on one log scale. Row j uses WDR for j steps and the model after them."""
    assert sums.residuals is not None
    model = total_ratio(sums, Total.MODEL_VALUE)
    scale, terms = _normalised_by_step(sums.residuals, sums.weights, gamma)
    scales = np.array([model.scale, scale])
    first, rest = relative(scales, scales.max())
    rows = np.vstack([first * model.values[: terms.shape[1]], rest * terms])
    return float(scales.max()), np.cumsum(rows, axis=0)


def _divided(numerators: Array, denominators: Array) -> Array:
    return np.asarray(numerators / np.where(denominators < _SMALLEST_DENOMINATOR, np.nan, denominators))


def _normalised_by_step(weighted: ScaledSums, weights: ScaledSums, gamma: float) -> tuple[float, Array]:
    steps = len(weights) if gamma else 1  # At gamma 0, a later step without weight does no harm.
    shift = np.where(np.isneginf(weights.scale), 0.0, weights.scale)
    logs = (weighted.scale - shift)[:steps] + log_discounts(gamma, steps)
    means = _divided(weighted.sums[:steps], weights.sums[:steps])
    return float(logs.max()), relative(logs, logs.max())[:, None] * means
