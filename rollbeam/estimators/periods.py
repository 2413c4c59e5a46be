"""Sums by key or by period, and from them a policy's value and gain through time.

Periods are not known until the log has been read, so these figures come from sums by short stretches of time.
They are per-decision importance sampling, with the last weight as a control variate.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.episodes.nests import Array
from rollbeam.estimators.accumulator import PerEpisode
from rollbeam.estimators.intervals import NORMAL_QUANTILE, cluster_widening

_FEW_GROUPS = 4  # Up to this many, a matrix product beats adding row by row.
_ODD = np.int64(0x2545F4914F6CDD1D)
# A day is 2^20 ticks, so that stretches of a day or more begin at midnight UTC.
_DAY_SHIFT, _TICKS_PER_SECOND = 20, 2**20 / 86_400
_MOST_STRETCHES, _MANY_STRETCHES, _FEWEST_STRETCHES, _PERIODS = 64, 14, 4, 4
_DRIFT_LEVEL, _UNEVEN_LEVEL = 0.008, 0.1  # The chances of a false alarm.
_ROUNDING = 1e-6
_SUMS_PER_POLICY = 8


@dataclass(frozen=True, eq=False)
class KeyedSums:
    """Sums of several columns, grouped by integer keys.

    `keys` is `[key columns, groups]` of int64, in order, and `sums` is `[columns, groups]`.
    """

    keys: Array
    sums: Array

    @classmethod
    def of(cls, keys: Sequence[Array] | Array, columns: Sequence[Array] | Array) -> "KeyedSums":
        """Both are lists of columns, with a value for each row."""
        lows = [int(key.min()) for key in keys]
        shape = [int(key.max()) - low + 1 for key, low in zip(keys, lows, strict=True)]
        if math.prod(shape) <= len(keys[0]):  # Few enough to number every combination, which is fastest.
            groups = np.zeros(len(keys[0]), np.intp)
            for key, low, size in zip(keys, lows, shape, strict=True):
                if size > 1:
                    groups *= size
                    groups += key - low if low else key
            order = np.flatnonzero(np.bincount(groups))
            found = np.stack(np.unravel_index(order, shape)) + np.array(lows)[:, None]
        else:
            joint = functools.reduce(lambda joint, key: joint * _ODD + key, keys)
            groups = pa.array(joint).dictionary_encode().indices.to_numpy().astype(np.intp)
            members = np.empty(groups.max() + 1, np.intp)
            members[groups] = np.arange(len(groups))
            found = np.stack([key[members] for key in keys])
            order = np.lexsort(found[::-1])
            found = found[:, order]
        if len(order) <= _FEW_GROUPS:
            members = (groups == order[:, None]).astype(np.float64)
            return cls(found, np.stack([members @ each for each in columns]))
        return cls(found, np.stack([np.bincount(groups, each)[order] for each in columns]))

    @classmethod
    def joined(cls, parts: Sequence["KeyedSums"]) -> "KeyedSums":
        return cls.of(np.hstack([part.keys for part in parts]), np.hstack([part.sums for part in parts]))

    def __len__(self) -> int:
        return int(self.keys.shape[1])


@dataclass(frozen=True, eq=False)
class RangeSums:
    """Sums by `key >> shift`, with the least shift that leaves `most` groups or fewer.

    `low` and `high` have the extremes of the key and of some further columns, and `total` has the sums of
    others. Each is `[columns, groups]`.
    """

    most: int
    shift: int
    low: Array
    high: Array
    total: Array

    @classmethod
    def of(cls, most: int, keys: Array, extremes: Sequence[Array], totals: Sequence[Array]) -> "RangeSums":
        """A row whose key is NaN is in no group."""
        kept = np.abs(keys) < 2**53
        ends, total = np.stack([keys, *extremes]), np.stack(totals, dtype=np.float64)
        if not kept.all():
            ends, total = ends[:, kept], total[:, kept]
        return cls(most, 0, ends, ends, total).regrouped(0)

    def __len__(self) -> int:
        return int(self.low.shape[1])

    def merged(self, other: "RangeSums") -> "RangeSums":
        parts = (np.hstack([getattr(self, name), getattr(other, name)]) for name in ("low", "high", "total"))
        return RangeSums(self.most, 0, *parts).regrouped(max(self.shift, other.shift))

    def regrouped(self, shift: int) -> "RangeSums":
        """With that shift, or a larger one if there would be too many groups."""
        if not len(self):
            return self
        order = np.argsort(self.low[0], kind="stable")
        keys = np.floor(self.low[0, order]).astype(np.int64)
        # Neighbours fall into one group once the shift passes the highest bit in which they differ.
        differences = (keys[1:] ^ keys[:-1]).view(np.uint64)
        if len(differences) >= self.most:
            shift = max(shift, int(np.partition(differences, -self.most)[-self.most]).bit_length())
        starts = np.concatenate([[0], np.flatnonzero(differences >> np.uint64(shift)) + 1])
        pairs = (np.minimum, self.low), (np.maximum, self.high), (np.add, self.total)
        return RangeSums(
            self.most, shift, *(how.reduceat(each[:, order], starts, axis=1) for how, each in pairs)
        )


class Period(NamedTuple):
    """The episodes that began from `start` to `end`."""

    start: float
    end: float
    episodes: int
    value: float
    low: float
    high: float


class Course(NamedTuple):
    """How a value or a gain went over time."""

    periods: tuple[Period, ...] = ()
    drifts: bool = False
    half_width: float = 0.0  # Of an interval over days, if they differ by more than their episodes explain.


@dataclass(frozen=True, eq=False)
class PeriodSums:
    """Sums by stretch of time: the count, then `_SUMS_PER_POLICY` for each policy."""

    sums: RangeSums

    @classmethod
    def of(cls, seconds: Array, episodes: PerEpisode) -> "PeriodSums":
        """An episode whose time is NaN is left out."""
        columns = [np.ones(len(seconds))]
        for values, weights in zip(episodes.per_decision, episodes.last_weights, strict=True):
            gains, control = values - episodes.returns, weights - 1
            gains[np.abs(gains) <= _ROUNDING * episodes.sizes] = 0.0
            columns += [control, control * control]
            columns += [each for term in (values, gains) for each in (term, term * control, term * term)]
        ticks = np.floor(seconds * _TICKS_PER_SECOND + _ROUNDING)
        return cls(RangeSums.of(_MOST_STRETCHES, ticks, [seconds], columns))

    def merged(self, other: "PeriodSums") -> "PeriodSums":
        return PeriodSums(self.sums.merged(other.sums))

    def course(self, policy: int, *, of_gain: bool, error: float, clustered: bool) -> Course:
        """`error` is the bootstrap's standard error for the whole log. If `clustered`, it sets the noise."""
        days = self.sums.regrouped(max(self.sums.shift, _DAY_SHIFT))
        groups = days if len(days) >= _FEWEST_STRETCHES else self.sums
        if len(groups) < 2:
            return Course()
        counts, totals, squares = _centred(groups.total, policy, of_gain)
        count, mean = counts.sum(), totals.sum() / counts.sum()
        totals = totals - counts * mean
        squares = np.maximum(squares - 2 * mean * totals - counts * mean**2, 0.0)
        if squares.sum() <= count * (_ROUNDING * mean) ** 2:
            squares, totals = 0 * squares, 0 * totals
        elif clustered:
            squares = squares * max(1.0, (error * count) ** 2 / squares.sum())
        starts = _period_starts(counts)
        sizes, shifts, spreads = (np.add.reduceat(each, starts) for each in (counts, totals, squares))
        halves = NORMAL_QUANTILE * np.sqrt(_variances(sizes, spreads)) / sizes
        values, ends = mean + shifts / sizes, np.maximum.reduceat(groups.high[1], starts)
        columns = groups.low[1, starts], ends, sizes.astype(int), values, values - halves, values + halves
        periods = tuple(Period(*row) for row in zip(*(column.tolist() for column in columns), strict=True))
        if not squares.any():
            return Course(periods)
        evenness, drift = _chances(counts, totals, squares)
        half_width, stretches = 0.0, max(count**2 / (counts @ counts), 3.0)
        # A few stretches give so wide an interval that it is used only on evidence that they differ.
        if len(groups) >= _MANY_STRETCHES or (len(groups) >= _FEWEST_STRETCHES and evenness < _UNEVEN_LEVEL):
            between = (totals @ totals - squares.sum()) / count**2
            half_width = (
                cluster_widening(stretches) * NORMAL_QUANTILE * math.sqrt(between + error**2)
                if between > 0
                else 0.0
            )
        return Course(periods, drift < _DRIFT_LEVEL, half_width)


def _centred(sums: Array, policy: int, of_gain: bool) -> tuple[Array, Array, Array]:
    """By stretch: the count, and the sum and the sum of squares of the terms less their control variate."""
    counts, own = sums[0], sums[1 + policy * _SUMS_PER_POLICY :]
    control, control_squares = own[:2]
    terms, products, squares = own[5:8] if of_gain else own[2:5]
    mean = control.sum() / counts.sum()
    spread = control_squares.sum() - mean * control.sum()
    varies = spread > _ROUNDING * (control_squares.sum() + _ROUNDING * counts.sum())
    slope = (products.sum() - mean * terms.sum()) / spread if varies else 0.0
    return counts, terms - slope * control, squares - 2 * slope * products + slope**2 * control_squares


def _period_starts(counts: Array) -> Array:
    """The stretches that begin periods with about equal numbers of episodes."""
    middles = np.cumsum(counts) - counts / 2
    starts = np.unique((_PERIODS * middles // counts.sum()).astype(int), return_index=True)[1]
    return np.asarray(starts if len(starts) > 1 else [0, len(counts) - 1])


def _variances(counts: Array, squares: Array) -> Array:
    """Of each group's sum. A group that met no rare reward must not pass for a quiet one."""
    return np.asarray(np.maximum(squares, counts * squares.sum() / counts.sum()))


def _chances(counts: Array, totals: Array, squares: Array) -> tuple[float, float]:
    """The p-values of the stretches' differences (Cochran's Q), and of a trend or a lasting change in them.

    The second is judged against the differences that remain, so that weekends and busy days are no drift.
    """
    from scipy.special import chdtrc

    means, precisions = totals / counts, counts**2 / _variances(counts, squares)
    gaps = means - np.average(means, weights=precisions)
    unevenness = precisions @ gaps**2
    patterns = np.vstack([np.cumsum(counts) - counts / 2, np.tri(len(counts))[:-1]])
    patterns -= np.average(patterns, axis=1, weights=precisions)[:, None]
    explained = (patterns @ (precisions * gaps)) ** 2 / (patterns**2 @ precisions)
    if len(counts) >= _FEWEST_STRETCHES:
        explained /= np.maximum((unevenness - explained) / (len(counts) - 2), 1.0)
    trend, *changes = chdtrc(1, explained)
    # Changes at neighbouring times are nearly the same test.
    return float(chdtrc(len(counts) - 1, unevenness)), float(
        min(trend, min(changes) * math.sqrt(len(changes)))
    )
