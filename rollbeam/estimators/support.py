"""Whether the logging policy takes the actions that a target does."""

import math
from dataclasses import dataclass

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.estimators.diagnostics import STANDARD_ERRORS

_LARGEST_LOG_RATIO = 100.0


@dataclass(frozen=True)
class Support:
    """Sums over steps. A single step's ratio has mean 1 less the mass that the logger never covers.

    Unlike the mean weight, that mean stays precise however long the episodes are.
    """

    steps: int = 0
    gaps: float = 0.0  # Of each ratio from 1.
    squared_gaps: float = 0.0
    ruled_out: float = 0.0  # The target's probability of actions that the logged distribution excludes.

    @classmethod
    def of(cls, log_ratios: Array, ruled_out: Array) -> "Support":
        gaps = np.minimum(log_ratios, _LARGEST_LOG_RATIO)
        np.expm1(gaps, out=gaps)
        return cls(len(gaps), float(gaps.sum()), float(gaps @ gaps), float(ruled_out.sum()))

    def __add__(self, other: "Support") -> "Support":
        return Support(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def mean_ratio(self) -> float:
        return 1 + self.gaps / self.steps

    @property
    def certain_gap(self) -> float:
        """`mean_ratio - 1` where chance cannot explain it, and otherwise 0."""
        gap = self.gaps / self.steps
        standard_error = math.sqrt(max(0.0, self.squared_gaps / self.steps - gap**2) / self.steps)
        return gap if abs(gap) > max(STANDARD_ERRORS * standard_error, 1e-6) else 0.0

    @property
    def missing(self) -> float:
        """The share of the target's actions that the logs do not cover, on an average step."""
        return max(self.ruled_out / self.steps, -self.certain_gap, 0.0)
