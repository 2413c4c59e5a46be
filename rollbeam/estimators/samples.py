"""Ratios of sums, worked out for the data and for each bootstrap replicate with its own denominators."""

import math
from dataclasses import dataclass

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.estimators.accumulator import PolicySums, one
from rollbeam.estimators.scaled import relative
from rollbeam.estimators.weighting import StepTerm, Term, log_discounts

# A replicate without the episode that set the scale may be left with rounding error alone.
_SMALLEST_DENOMINATOR = 1e-200
_ROUNDING, _LARGEST_SCALE = 1e-12, 700.0


@dataclass(frozen=True, eq=False)
class Samples:
    """An estimate with its bootstrap replicates.

    `exp(scale) * values`: the data's estimate, then the replicates', NaN where there is no weight.
    """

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

    @property
    def error(self) -> float:
        """The replicates' standard deviation. It is 0 if there are none, or it is outside float64's range."""
        replicates = self.values[1:][~np.isnan(self.values[1:])]
        span = float(np.ptp(replicates)) if len(replicates) and abs(self.scale) < _LARGEST_SCALE else 0.0
        return span and math.exp(self.scale) * span * float(np.std(replicates / span))

    def only_if(self, defined: bool) -> "Samples":
        return self if defined else Samples(self.scale, np.full_like(self.values, np.nan))


def total_ratio(sums: PolicySums, numerator: Term, denominator: Term = one) -> Samples:
    (scale, above), (shift, below) = sums.total(numerator), sums.total(denominator)
    return Samples(scale - (0.0 if shift == -np.inf else shift), _divided(above, below))


def normalised_by_step(sums: PolicySums, term: StepTerm, gamma: float) -> tuple[float, Array]:
    """Each step's weighted mean of the term, discounted, as `[steps, samples]` on one log scale."""
    weighted, weights = sums.by_step[term], sums.weights
    steps = len(weights) if gamma else 1  # At gamma 0, a later step without weight does no harm.
    shift = np.where(np.isneginf(weights.scale), 0.0, weights.scale)
    logs = (weighted.scale - shift)[:steps] + log_discounts(gamma, steps)
    means = _divided(weighted.sums[:steps], weights.sums[:steps])
    return float(logs.max()), relative(logs, logs.max())[:, None] * means


def _divided(numerators: Array, denominators: Array) -> Array:
    return np.asarray(numerators / np.where(denominators < _SMALLEST_DENOMINATOR, np.nan, denominators))
