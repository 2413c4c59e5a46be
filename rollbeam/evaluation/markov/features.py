"""Features of states and actions for a linear value function. They are drawn from the log, not trained."""

import itertools
from typing import NamedTuple

import numpy as np

from rollbeam.episodes.nests import Array

_STEPS_PER_BUMP, _FEWEST_BUMPS, _MOST_BUMPS, _BUMPS_IN_ONE_DIMENSION = 200, 9, 192, 48
_CANDIDATE_CENTRES, _NEIGHBOURS = 4096, 3
_FEW_NUMBERS = 4  # With more, bumps lie too far apart to give a curve along each, so squares are added.
_MOST_CROSSED = 8  # With more numbers in an action, their products are too many.
_ACTION_FEATURES = 128
_WAVE_FEATURES, _MOST_WAVES, _WAVE_SLOPE = 48, 10, 1.5
_COARSE_SHARE = 3  # The coarser model has one in this many bumps.


def state_features(vectors: Array, rng: np.random.Generator) -> tuple[Array, int]:
    """`[features, rows]`: a constant, the whitened numbers, and bumps.

    Also gives how many come before the bumps and any squares. The first third of the bumps are wide,
    and cover the states alone.
    """
    spreads = vectors.std(axis=0, dtype=np.float64)
    numbers = ((vectors - vectors.mean(axis=0, dtype=np.float64))[:, spreads > 0] / spreads[spreads > 0]).T
    variances, directions = np.linalg.eigh(numbers @ numbers.T / len(vectors))
    kept = variances > 1e-9
    # An eigenvector's sign, and its order among equals, are left to rounding. Rotating back removes both.
    numbers = (directions[:, kept] / np.sqrt(variances[kept] + 0.01)) @ directions[:, kept].T @ numbers
    plain = np.vstack([np.ones(len(vectors)), numbers])
    count = min(
        max(len(vectors) // _STEPS_PER_BUMP, _FEWEST_BUMPS),
        _MOST_BUMPS,
        _BUMPS_IN_ONE_DIMENSION * int(kept.sum()) ** 2,
    )
    centres = _centres(numbers[:, rng.integers(len(vectors), size=_CANDIDATE_CENTRES)].T, count, rng)
    wide = len(centres) // _COARSE_SHARE
    widths = np.concatenate([_spacing(centres[:wide]), _spacing(centres)[wide:]])[:, None]
    squares = numbers[: len(numbers) * (len(numbers) > _FEW_NUMBERS)] ** 2 / 4
    features = np.empty((len(plain) + len(squares) + len(centres), len(vectors)), np.float32)
    first, bumps = np.split(features, [len(plain) + len(squares)])
    first[:] = np.vstack([plain, squares])
    # Inverse multiquadrics, from 1 plus the squared distance over the width.
    terms = (
        np.hstack(
            [-2 * centres, np.ones((len(centres), 1)), (centres**2).sum(axis=1, keepdims=True) + widths]
        )
        / widths
    )
    points = np.vstack([numbers, (numbers**2).sum(axis=0), plain[0]])
    for start in range(0, len(vectors), _CANDIDATE_CENTRES):
        rows = slice(start, start + _CANDIDATE_CENTRES)
        bumps[:, rows] = terms @ points[:, rows]
    np.reciprocal(np.sqrt(np.maximum(bumps, 1, out=bumps), out=bumps), out=bumps)
    return features, len(plain)


def _centres(points: Array, count: int, rng: np.random.Generator) -> Array:
    """Up to `count` of the points, each likely to be far from those before, as in k-means++."""
    chosen, distances = [0], ((points - points[0]) ** 2).sum(axis=1)
    while len(chosen) < count and distances.sum() > 1e-9:
        chosen.append(int(np.searchsorted(np.cumsum(distances), rng.random() * distances.sum())))
        distances = np.minimum(distances, ((points - points[chosen[-1]]) ** 2).sum(axis=1))
    return np.asarray(points[chosen[:count]])


def _spacing(centres: Array) -> Array:
    """Each centre's mean squared distance to its nearest neighbours."""
    if len(centres) < 2:
        return np.ones(len(centres))
    distances = np.sort(((centres[:, None] - centres) ** 2).sum(axis=2), axis=1)
    return np.asarray(distances[:, 1 : 1 + _NEIGHBOURS].mean(axis=1))


class Block(NamedTuple):
    """How many of the state's features one feature of the action is multiplied with, in each model."""

    fine: int
    coarse: int


class ListedFeatures:
    """A constant, and a feature for each listed action but the commonest."""

    def __init__(self, taken: Array, listed: Array, plain: int, bumps: int) -> None:
        flags = np.stack([(taken == action).all(axis=1) for action in listed], axis=1)
        self._shares = flags.mean(axis=0)
        self._kept = np.arange(len(listed)) != self._shares.argmax()
        self.logged, others = self.of_choices(flags), len(listed) - 1
        self.blocks = [
            _block(plain + bumps, plain),
            *[_block(_width(others, plain, plain + bumps), plain)] * others,
        ]

    def of_choices(self, chances: Array) -> Array:
        """`[features, rows]`: their means under the actions' probabilities."""
        return np.vstack([np.ones(len(chances)), 2 * (chances - self._shares).T[self._kept]])

    def unlogged(self, chances: Array) -> Array:
        """Per row, the chance of an action that the logs never show."""
        return np.asarray(np.maximum(1 - chances @ (self._shares > 0), 0.0))


class NumberFeatures:
    """A constant, an action's numbers with their squares and products, and waves over each number's range.

    A deterministic policy is valued at single points, where a polynomial's small misfit adds up step by step.
    """

    def __init__(self, taken: Array, plain: int, bumps: int) -> None:
        self._mean, self._spread, count = taken.mean(axis=0), taken.std(axis=0), taken.shape[1]
        self._low, self._high = taken.min(axis=0), taken.max(axis=0)
        self._crossed = list(itertools.combinations(range(count if count <= _MOST_CROSSED else 0), 2))
        self._waves = np.arange(1, 1 + min(max(_WAVE_FEATURES // count, 2), _MOST_WAVES))
        self.logged = self.of_choices(taken[:, None])
        first = _width(count, plain, plain + bumps // 2)
        waved = min(max(_WAVE_FEATURES // (count * len(self._waves)), 1), plain)
        self.blocks = [
            _block(plain + bumps, plain),
            *[_block(first, plain)] * count,
            *[_block(max(first // 4, 1), plain)] * count,
            *[Block(1, 1)] * len(self._crossed),
            *(
                Block(waved, waved * (2 * wave <= len(self._waves)))
                for wave in self._waves.tolist()
                for _ in range(count)
            ),
        ]

    def of_choices(self, samples: Array) -> Array:
        """`[features, rows]`: their means over `[rows, draws, numbers]` samples."""
        scaled = ((samples - self._mean) / np.where(self._spread > 0, 2 * self._spread, 1.0)).T
        angles = (np.pi / 2 * (1 + np.tanh(_WAVE_SLOPE * scaled))).astype(np.float32)
        parts = [
            *scaled,
            *scaled**2,
            *(scaled[left] * scaled[right] for left, right in self._crossed),
            *(each for wave in self._waves.tolist() for each in np.cos(wave * angles)),
        ]
        return np.stack([np.ones(len(samples)), *(each.mean(axis=0) for each in parts)])

    def unlogged(self, samples: Array) -> Array:
        """Per row, the chance of an action beyond all that the logs show."""
        slack = 0.01 * self._spread + 1e-6 * np.abs(self._mean)
        return np.asarray(
            ((samples < self._low - slack) | (samples > self._high + slack)).any(axis=2).mean(axis=1)
        )


def _width(count: int, plain: int, most: int) -> int:
    """For each of `count` features of the action. It stretches to hold all the plain ones of the state."""
    share = max(_ACTION_FEATURES // max(count, 1), 1)
    return min(max(share, min(plain, 2 * share)), most)


def _block(width: int, plain: int) -> Block:
    return Block(width, min(width, plain + max(width - plain, 0) // _COARSE_SHARE))
