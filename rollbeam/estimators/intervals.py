"""Ratios of sums for the data and each bootstrap replicate, and 95% intervals for them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.estimators.accumulator import TAIL, PolicySums, one
from rollbeam.estimators.discounting import MINOR_SHARE, shares_left
from rollbeam.estimators.logspace import ScaledSums, relative
from rollbeam.estimators.weighting import StepTerm, Term, log_discounts, span_starts

# A replicate without the episode that set the scale may be left with rounding error alone.
_SMALLEST_DENOMINATOR = 1e-200
_ROUNDING, _LARGEST_SCALE = 1e-12, 700.0
NORMAL_QUANTILE = 1.959964
# With no event seen, the upper 97.5% limit of a Poisson mean is 3.69.
_UNSEEN_EVENTS = -math.log(TAIL)


@dataclass(frozen=True, eq=False)
class Samples:
    """An estimate with its bootstrap replicates.

    `exp(scale) * values`: the data's estimate, then the replicates', NaN where there is no weight.
    """

    scale: float
    values: Array

    def __sub__(self, other: "Samples") -> "Samples":
        scales = np.array([self.scale, other.scale])
        ours, theirs = relative(scales, scales.max())
        left, right = ours * self.values, theirs * other.values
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


def normalised_by_span(sums: PolicySums, term: StepTerm, gamma: float) -> tuple[float, Array]:
    """The term's weighted means at each step, discounted, as `[spans, samples]` on one log scale.

    A step without weight counts as 0 if little of the return is left by then. The verdict bounds that.
    """
    steps = len(sums.weights) if gamma else 1  # At gamma 0, a later step without weight does no harm.
    discounts, is_minor = log_discounts(gamma, steps), shares_left(sums)[:steps] <= MINOR_SHARE

    def means(weighted: ScaledSums, weights: ScaledSums, rows: Array) -> tuple[Array, Array]:
        shift = np.where(np.isneginf(weights.scale), 0.0, weights.scale)
        found = _divided(weighted.sums[: len(rows)], weights.sums[: len(rows)])
        found[np.isnan(found) & is_minor[rows, None]] = 0.0
        return (weighted.scale - shift)[: len(rows)] + discounts[rows], found

    starts = span_starts(steps)
    logs, terms = means(sums.by_span[term], sums.by_span[None], starts)
    exact_logs, exact = means(sums.by_step[term], sums.weights, np.arange(steps))
    scale = max(logs.max(), exact_logs.max())
    terms *= relative(logs, scale)[:, None]
    if len(starts) < steps:  # The spans give only how far the replicates lie from the data.
        terms += np.add.reduceat(relative(exact_logs, scale)[:, None] * exact, starts) - terms[:, :1]
    return float(scale), terms


def _divided(numerators: Array, denominators: Array) -> Array:
    return np.asarray(numerators / np.where(denominators < _SMALLEST_DENOMINATOR, np.nan, denominators))


def t_quantile(degrees: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees, 1 - TAIL))


def cluster_widening(clusters: float) -> float:
    """An interval from a few clusters is too narrow by this factor, as a normal one is beside Student's."""
    if clusters == math.inf:
        return 1.0
    count = max(clusters / 2, 3.0)  # Halved, since clusters differ in more than their sizes.
    return t_quantile(count - 1) * math.sqrt(count / (count - 1)) / NORMAL_QUANTILE


def empirical_bernstein(standard_error: float, count: int, term_range: float) -> float:
    """The half-width for any distribution within a range known beforehand (Maurer and Pontil 2009)."""
    log_term = math.log(2 / TAIL)
    return standard_error * math.sqrt(2 * log_term) + 7 * term_range * log_term / (3 * (count - 1))


class Reach(NamedTuple):
    """Distances below and above a value."""

    down: float = 0.0
    up: float = 0.0

    def times(self, factor: float) -> "Reach":
        return Reach(self.down * factor, self.up * factor)

    def plus(self, other: "Reach") -> "Reach":
        return Reach(self.down + other.down, self.up + other.up)

    def at_least(self, other: "Reach") -> "Reach":
        return Reach(max(self.down, other.down), max(self.up, other.up))

    def mirrored(self) -> "Reach":
        """The same distances for the value's negative."""
        return Reach(self.up, self.down)

    def allowing_for(self, event: "Reach") -> "Reach":
        """Leave room for rare events that a sample may lack, each of which moves the value by `event`.

        As in the gamma interval of Fay and Feuer (1997), one more event is added to the value and to its
        variance. With no variance at all, that gives the Poisson limit for a count of 0.
        """
        return Reach(
            *(
                size + math.hypot(own, (_UNSEEN_EVENTS - 1) * size)
                for own, size in zip(self, event, strict=True)
            )
        )


def simultaneous_factor(family: Iterable[Samples]) -> float:
    """How much wider the intervals of all these must be to hold together, by the bootstrap's max-t."""
    largest = None
    for samples in family:
        errors = samples.values[1:] - samples.values[0]
        if span := np.nanmax(np.abs(errors)):
            scores = np.abs(errors / span) / np.nanstd(errors / span)
            largest = scores if largest is None else np.fmax(largest, scores)
    if largest is None:
        return 1.0
    return max(1.0, float(np.nanquantile(largest, 1 - 2 * TAIL, method="weibull")) / NORMAL_QUANTILE)
