"""The statistics of a feature that LeRobot normalises by, for each episode and for a whole export."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollbeam.episodes.nests import Array

_QUANTILES = np.array([0.01, 0.1, 0.5, 0.9, 0.99])
STATISTICS = ("min", "max", "mean", "std", "q01", "q10", "q50", "q90", "q99")


def _ranks(count: int, width: int) -> Array:
    """Which of `count` sorted values a summary keeps: all, or the middles of equal shares.

    Of 2,048 shares, each merge can move a quantile's rank by 1/4,096. A wide feature has fewer, for memory.
    """
    shares = min(count, max(128, min(2048, (1 << 21) // width)))
    return (2 * np.arange(shares) + 1) * count // (2 * shares)


@dataclass(frozen=True)
class Summary:
    """Values in brief, with a row for each element of the feature.

    `squares` sums the squared deviations from the mean, and `points` has the sorted values at `_ranks`.
    """

    count: int
    low: Array
    high: Array
    mean: Array
    squares: Array
    points: Array

    @classmethod
    def of(cls, values: Array) -> "Summary":
        """Summarise an array of [elements, count]."""
        width, count = values.shape
        if (
            values.dtype == np.uint8 and count > 256
        ):  # Counting pixels is many times faster than sorting them.
            counts, levels = np.stack([np.bincount(row, minlength=256) for row in values]), np.arange(256.0)
            ranks = np.concatenate([[0], _ranks(count, width), [count - 1]])
            points = levels[np.stack([np.searchsorted(row, ranks, "right") for row in counts.cumsum(1)])]
            mean = counts @ levels / count
            squares = (counts * (levels - mean[:, None]) ** 2).sum(1)
            return cls(count, points[:, 0], points[:, -1], mean, squares, points[:, 1:-1])
        ordered = np.sort(values.astype(np.float64))
        points = ordered[:, _ranks(count, width)]
        return cls(count, ordered.min(1), ordered.max(1), ordered.mean(1), ordered.var(1) * count, points)

    @classmethod
    def merged(cls, parts: Sequence["Summary"]) -> "Summary":
        if len(parts) == 1:
            return parts[0]
        count = sum(part.count for part in parts)
        mean = np.sum([part.mean * (part.count / count) for part in parts], axis=0)
        squares = np.sum([part.squares + part.count * (part.mean - mean) ** 2 for part in parts], axis=0)
        points = np.concatenate([part.points for part in parts], axis=1)
        sizes = [part.points.shape[1] for part in parts]
        weights = np.repeat([part.count / size for part, size in zip(parts, sizes, strict=True)], sizes)
        ranks = _ranks(count, len(points)) + 0.5
        kept = [
            row[order[np.searchsorted(weights[order].cumsum(), ranks)]]
            for row, order in zip(points, np.argsort(points, kind="stable"), strict=True)
        ]
        low, high = (
            np.min([part.low for part in parts], axis=0),
            np.max([part.high for part in parts], axis=0),
        )
        return cls(count, low, high, mean, squares, np.stack(kept))

    def statistics(self) -> Array:
        """An array of [STATISTICS, elements]."""
        quantiles = _quantiles(self.points, np.array([0, self.points.shape[1]]))[..., 0]
        quantiles[:, np.isnan(self.low)] = np.nan
        return np.vstack([self.low, self.high, self.mean, np.sqrt(self.squares / self.count), quantiles])

    def packed(self) -> Array:
        count = np.full(len(self.low), self.count)
        return np.column_stack([count, self.low, self.high, self.mean, self.squares, self.points])

    @classmethod
    def unpacked(cls, packed: Array) -> "Summary":
        count, low, high, mean, squares = packed[:, :5].T
        return cls(int(count[0]), low, high, mean, squares, packed[:, 5:])


class RunningSummary:
    """Merges summaries of like size, so that a value passes through few merges and few summaries are held."""

    def __init__(self) -> None:
        self._held: list[Summary] = []

    def add(self, summary: Summary) -> None:
        self._held.append(summary)
        while len(self._held) > 1 and self._held[-2].count < 2 * self._held[-1].count:
            self._held[-2:] = [Summary.merged(self._held[-2:])]

    def take(self) -> Summary:
        """The summary of all that was added, after which it starts afresh."""
        held, self._held = self._held, []
        return Summary.merged(held)


def _quantiles(ordered: Array, offsets: Array) -> Array:
    """An array of [quantiles, elements, runs], from runs of values that are each sorted."""
    positions = _QUANTILES[:, None] * (np.diff(offsets) - 1)
    below, above = (ordered[:, offsets[:-1] + end(positions).astype(np.int64)] for end in (np.floor, np.ceil))
    between = np.where(below == above, below, below + (above - below) * (positions % 1))
    return np.moveaxis(between, 1, 0)


def _of_episodes(values: Array, offsets: Array) -> Array:
    """An array of [STATISTICS, elements, episodes], from one of [elements, count]."""
    starts, lengths, ordered = offsets[:-1], np.diff(offsets), values.astype(np.float64)
    for length in np.unique(lengths):
        rows = starts[lengths == length, None] + np.arange(length)
        ordered[:, rows] = np.sort(ordered[:, rows])
    low, high = np.minimum.reduceat(ordered, starts, 1), np.maximum.reduceat(ordered, starts, 1)
    mean = np.add.reduceat(ordered, starts, 1) / lengths
    variance = np.add.reduceat((ordered - np.repeat(mean, lengths, 1)) ** 2, starts, 1) / lengths
    quantiles = np.where(np.isnan(low), np.nan, _quantiles(ordered, offsets))
    return np.concatenate([[low, high, mean, np.sqrt(variance)], quantiles])


class FeatureStatistics:
    """Follows one feature through a shard. As in LeRobot, all axes but the last are taken together."""

    def __init__(self) -> None:
        self.total, self._episode = RunningSummary(), RunningSummary()

    def add(self, values: Array, offsets: Array, whole: Array, ended: Array) -> Array:
        """Take a batch's pieces, and give an array of [STATISTICS, elements, the episodes that ended]."""
        flat = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1).T
        offsets = offsets * (flat.shape[1] // len(values))
        found = np.empty((len(STATISTICS), len(flat), len(whole)))
        # Only the first and last pieces can be parts of episodes. An image's pixels are counted instead.
        together = np.flatnonzero(whole & (values.dtype != np.uint8 or values.ndim < 4))
        if together.size:
            bounds = offsets[together[0] : together[-1] + 2]
            run = np.ascontiguousarray(flat[:, bounds[0] : bounds[-1]])
            found[..., together] = _of_episodes(run, bounds - bounds[0])
            self.total.add(Summary.of(run))
        for piece in np.setdiff1d(np.arange(len(whole)), together):
            self._episode.add(Summary.of(np.ascontiguousarray(flat[:, offsets[piece] : offsets[piece + 1]])))
            if ended[piece]:
                self.total.add(episode := self._episode.take())
                found[..., piece] = episode.statistics()
        return found[..., ended]
