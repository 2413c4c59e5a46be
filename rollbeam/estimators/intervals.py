"""Two-sided 95% intervals in closed form, and the ways in which a bootstrap interval is widened."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rollbeam.estimators.bootstrap import TAIL
from rollbeam.estimators.samples import Samples

NORMAL_QUANTILE = 1.959964
# With no event seen, the upper 97.5% limit of a Poisson mean is 3.69.
_UNSEEN_EVENTS = -math.log(TAIL)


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
