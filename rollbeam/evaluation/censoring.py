"""Episodes whose whole return the log does not show, and how far they could move the mean return."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.estimators.groups import KeyedSums
from rollbeam.evaluation.times import is_calendar

_EPISODES, _TRUNCATED, _RETURNS, _SQUARES = range(4)
_STRAYS = 9  # A few wrong times must not hide where the log ends.
_EARLY = 0.999  # A step that is due exactly at the log's last time would be in it.


class CutOff(NamedTuple):
    """Episodes that count as whole but may have gone on."""

    at_the_end: int  # Their next step would have come after the log's last time.
    truncated_early: int  # Other episodes are longer, so it was not the time limit that stopped them.
    shift: float  # Of the mean return, if they had gone on as the others did.


@dataclass(frozen=True, eq=False)
class Lifetimes:
    """Whole episodes' sums by length, and those that ended just before the log did."""

    by_length: KeyedSums
    lowest: float  # Of the discounted returns.
    highest: float
    first_start: float
    last_start: float
    latest: Array  # The last `_STRAYS + 1` times at which episodes end, in order. The first is the log's end.
    # Of the episodes whose next step, at their own pace, would have come after that: the time of their last
    # step, when the next was due, and their length.
    recent: Array

    @classmethod
    def of(cls, lengths: Array, returns: Array, truncated: Array, starts: Array, ends: Array) -> "Lifetimes":
        """`starts` and `ends` are the times of each one's first and last step, or NaN."""
        by_length = KeyedSums.of([lengths], [np.ones(len(lengths)), truncated, returns, returns * returns])
        first_start, last_start = (
            np.fmin.reduce(starts, initial=np.inf),
            np.fmax.reduce(starts, initial=-np.inf),
        )
        due = ends + _EARLY * (ends - starts) / np.maximum(lengths - 1, 1)
        recent = np.stack([ends, due, lengths])[:, ~truncated & (due > ends)]
        extremes = float(returns.min()), float(returns.max()), float(first_start), float(last_start)
        return cls(by_length, *extremes, *_at_the_end(ends[~np.isnan(ends)], recent))

    def merged(self, other: "Lifetimes") -> "Lifetimes":
        return Lifetimes(
            KeyedSums.joined([self.by_length, other.by_length]),
            min(self.lowest, other.lowest),
            max(self.highest, other.highest),
            min(self.first_start, other.first_start),
            max(self.last_start, other.last_start),
            *_at_the_end(np.append(self.latest, other.latest), np.hstack([self.recent, other.recent])),
        )

    def cut_off(self, gamma: float, *, by_time: bool, by_truncation: bool, ends_assumed: bool) -> CutOff:
        """With `ends_assumed`, the log does not itself say that its episodes terminated."""
        (lengths,), sums = self.by_length.keys, self.by_length.sums
        counts = sums[_EPISODES]
        early = sums[_TRUNCATED] * (lengths < lengths[-1]) * by_truncation
        by_time = by_time and bool(self.first_start < self.last_start or is_calendar(self.last_start))
        (ends, due, their_lengths), end = self.recent, self.latest.min(initial=np.inf)
        places = np.searchsorted(lengths, their_lengths[(ends <= end) & (due > end)])
        recent = np.bincount(places, minlength=len(lengths)) * by_time
        # The greatest length is a horizon if the log says so, all are as long, or most such ended earlier.
        if not ends_assumed or len(lengths) == 1 or 2 * recent[-1] <= counts[-1]:
            recent[-1] = 0
        durations = lengths.astype(np.float64) if gamma == 1 else (1 - gamma**lengths) / (1 - gamma)
        mean_duration = counts @ durations / counts.sum()
        remaining = _after(counts * durations)[1:] / np.maximum(_after(counts)[1:], 1) - durations
        remaining[-1] = gamma ** lengths[-1] * mean_duration
        size = math.sqrt(sums[_SQUARES].sum() / counts.sum())
        shift = size * ((early + recent) @ remaining) / mean_duration / counts.sum()
        return CutOff(int(recent.sum()), int(early.sum()), float(shift))

    def surprises(self, lengths: Array, returns: Array, gamma: float) -> Array:
        """How far from the mean the return of each open episode, so far of this length and return, may end.

        That is as far as those of the episodes that lasted longer, or as its own has come already.
        One that has outlasted them all may go on for as long again.
        """
        (known,), sums = self.by_length.keys, self.by_length.sums
        mean = sums[_RETURNS].sum() / sums[_EPISODES].sum()
        counts, totals, squares = (_after(sums[row])[:-1] for row in (_EPISODES, _RETURNS, _SQUARES))
        spreads = np.sqrt(np.maximum((squares - 2 * mean * totals) / counts + mean**2, 0.0))
        usual = spreads[np.minimum(np.searchsorted(known, lengths, "right"), len(known) - 1)]
        onward = gamma**lengths * (lengths > known[-1])
        reached = returns * (1 + onward)
        beyond = np.abs(reached - np.clip(reached, min(mean, 0.0), max(mean, 0.0)))
        return np.asarray(np.maximum(np.maximum(usual, beyond), onward * (self.highest - self.lowest)))


def _at_the_end(ends: Array, recent: Array) -> tuple[Array, Array]:
    latest = np.sort(ends)[-_STRAYS - 1 :]
    return latest, recent[:, recent[1] > latest[0]] if len(latest) > _STRAYS else recent


def _after(values: Array) -> Array:
    """The sum from each position on, and then 0."""
    return np.append(np.cumsum(values[::-1])[::-1], 0.0)
