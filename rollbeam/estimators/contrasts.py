"""The rewards that a difference between two policies rests on.

Episodes that both policies weight alike cancel out of their difference. The others form two sides: those that
the first policy weights more, and those that the second does. A side with few rewards is not to be trusted,
however many the whole log has.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.estimators.accumulator import PerEpisode
from rollbeam.estimators.intervals import Reach
from rollbeam.estimators.logspace import Moments

LOGGED = -1  # The logging policy's position: it comes after the targets.
_ROUNDING = 1e-6  # A float32 log-probability sets equal policies about this far apart.
_CACHED_CELLS = 1 << 15
_FEW_HEAVY = 0.5  # The skewness of a side that four episodes make.


class Side(NamedTuple):
    """The episodes that one policy weights more than another does, by an excess x."""

    weight: float  # The excess of the episodes that make its variance: sum(x^3) / sum(x^2).
    skewness: float  # About 1 / sqrt(k), if there are k of those.
    rewards: float  # Its effective number of rewards r: sum(x r)^2 / sum((x r)^2).
    expected: float  # The number that it would have if it paid as the whole log does.

    def surprise(self, rare: Reach, spread: float) -> Reach:
        """What one more of its heavy episodes could add to the side's sum.

        It may have a `rare` outcome. And the fewer such episodes there are, the less is known of them: they
        may differ from the others by the whole `spread` of the returns.
        """
        unknown = spread * min(1.0, self.skewness / _FEW_HEAVY) ** 2
        return rare.at_least(Reach(unknown, unknown)).times(self.weight)


@dataclass(frozen=True, eq=False)
class Contrasts:
    """Sums over episodes for every ordered pair of policies."""

    pairs: Array  # `[first, second, 5]`: of x, x r, x^2, (x r)^2 and x^3.
    sizes: Array  # Of 1, r and r^2.

    @classmethod
    def of(cls, episodes: PerEpisode) -> "Contrasts":
        sizes, ones = episodes.sizes, np.ones(len(episodes.sizes))
        weights = np.vstack([episodes.reward_weights, ones])
        linear, squared = np.stack([ones, sizes], axis=1), np.stack([ones, sizes * sizes], axis=1)
        pairs, width = np.zeros((len(weights), len(weights), 5)), max(_CACHED_CELLS // len(weights), 1)
        for start in range(0, len(sizes), width):
            some = slice(start, start + width)
            for first, own in enumerate(weights[:, some]):
                excess = own - weights[:, some]
                excess *= excess > _ROUNDING
                squares = excess * excess
                pairs[first, :, :2] += excess @ linear[some]
                pairs[first, :, 2:4] += squares @ squared[some]
                pairs[first, :, 4] += np.vecdot(squares, excess)
        return cls(pairs, np.array([len(sizes), sizes.sum(), sizes @ sizes]))

    def merged(self, other: "Contrasts") -> "Contrasts":
        return Contrasts(self.pairs + other.pairs, self.sizes + other.sizes)

    def side(self, first: int, second: int) -> Side:
        """What `first` weights more than `second`. All 0 if there is no such episode."""
        excess, paid, squares, paid_squares, cubes = self.pairs[first, second].tolist()
        episodes, size, squared_size = self.sizes.tolist()
        paying = _effective(size, squared_size) / episodes
        if not squares:
            return Side(0.0, 0.0, 0.0, 0.0)
        expected = _effective(excess, squares) * paying
        return Side(cubes / squares, cubes / squares**1.5, _effective(paid, paid_squares), expected)


def _effective(total: float, squares: float) -> float:
    return squares and total * total / squares


def rare_outcome(returns: Moments, lowest: float, highest: float) -> Reach:
    """How far from the mean the rare returns lie, if the logged ones have any.

    Its size is sqrt(k4 / k2), from the returns' cumulants. That is one click where clicks are rare, close to
    the largest return under a heavy tail, and 0 for normal or bounded noise.
    """
    if not returns.second:
        return Reach()
    unit = math.exp(returns.scale)
    size = unit * math.sqrt(max(0.0, returns.fourth / returns.second - 3 * returns.second))
    mean = unit * returns.mean
    return Reach(min(size, max(mean - lowest, 0.0)), min(size, max(highest - mean, 0.0)))
