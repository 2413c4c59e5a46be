"""Mergeable sums, moments and extremes of values that may lie far outside float64's range."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollbeam.episodes.nests import Array


def relative(logs: Array, scale: Array) -> Array:
    """`exp(logs - scale)`, and 0 where both are `-inf`."""
    gaps = np.asarray(logs - np.where(scale == -np.inf, 0.0, scale))
    return np.asarray(np.exp(gaps, out=gaps))


def rescaled(log_weights: Array, factors: Array | None) -> tuple[Array, Array]:
    """The terms `exp(log_weights) * factors` as one log scale per row and plain numbers on that scale."""
    if factors is not None:
        # A huge weight on a zero must not set the scale: the terms that count would underflow.
        log_weights = np.where(factors == 0, -np.inf, log_weights)
    scale = log_weights.max(axis=1)
    weights = relative(log_weights, scale[:, None])
    return scale, weights if factors is None else weights * factors


@dataclass(frozen=True, eq=False)
class ScaledSums:
    """Sums that are kept with a log scale for each row, so that they cannot overflow.

    Row `k`, sample `j` stands for `exp(scale[k]) * sums[k, j]`. An empty row has scale `-inf`.
    """

    scale: Array  # [rows]
    sums: Array  # [rows, samples]

    @classmethod
    def of(cls, scale: Array, terms: Array) -> "ScaledSums":
        """Add up `[rows, episodes]` terms, without replicates."""
        return cls(scale, terms.sum(axis=1, keepdims=True))

    @classmethod
    def of_each(cls, parts: Sequence[tuple[Array, Array]], counts: Array) -> list["ScaledSums"]:
        """Add up each part's `[rows, episodes]` terms, as many times as `counts[episode, sample]` says.

        A part is a log scale for each row and the terms on it. One product for all reads `counts` only once.
        """
        sums = np.vstack([terms for _, terms in parts]) @ counts
        ends = np.cumsum([len(scale) for scale, _ in parts])
        return [cls(scale, sums[end - len(scale) : end]) for (scale, _), end in zip(parts, ends, strict=True)]

    def __len__(self) -> int:
        return len(self.scale)

    def merged(self, other: "ScaledSums", *, repeat_last: bool = False) -> "ScaledSums":
        """Row by row. The shorter side goes on with empty rows, or with copies of its last."""
        longer, shorter = (self, other) if len(self) >= len(other) else (other, self)
        rows, filler = len(shorter), shorter.scale[-1] if repeat_last else -np.inf
        its_scale = np.pad(shorter.scale, (0, len(longer) - rows), constant_values=filler)
        scale = np.maximum(longer.scale, its_scale)
        sums, shares = (
            longer.sums * relative(longer.scale, scale)[:, None],
            relative(its_scale, scale)[:, None],
        )
        sums[:rows] += shorter.sums * shares[:rows]
        if repeat_last:
            sums[rows:] += shorter.sums[-1] * shares[rows:]
        return ScaledSums(scale, sums)


@dataclass(frozen=True)
class Moments:
    """The moments of weighted values, in units of `exp(scale)`.

    They are central, so a large mean costs no precision.
    """

    log_weight: float  # Of all the values together.
    scale: float
    mean: float
    second: float
    third: float
    fourth: float

    @classmethod
    def of(cls, logs: Array, factors: Array, log_weights: Array | None = None) -> "Moments":
        """The moments of `exp(logs) * factors`, each with weight 1 unless `log_weights` is given."""
        (scale,), (values,) = _moderate(logs[None], factors[None])
        (heaviest,), (weights,) = rescaled(
            (np.zeros(len(logs)) if log_weights is None else log_weights)[None], None
        )
        if not (total := weights.sum()):
            return cls(-math.inf, -math.inf, 0.0, 0.0, 0.0, 0.0)
        shares = weights / total
        gaps = values - (mean := shares @ values)
        squares = shares * gaps * gaps
        central = squares.sum(), squares @ gaps, (squares * gaps) @ gaps
        return cls(*map(float, (heaviest + math.log(total), scale, mean, *central)))

    @classmethod
    def of_rows(cls, logs: Array, factors: Array) -> tuple["Moments", ...]:
        """What `of` gives for each row, unweighted."""
        scales, values = _moderate(logs, factors)
        means = values.mean(axis=1)
        gaps = values - means[:, None]
        squares = gaps * gaps
        central = (
            np.vecdot(*pair) / values.shape[1] for pair in ((gaps, gaps), (squares, gaps), (squares,) * 2)
        )
        rows = np.stack([scales, means, *central], axis=1)
        return tuple(cls(math.log(values.shape[1]), *row) for row in rows.tolist())

    def merged(self, other: "Moments") -> "Moments":
        if -math.inf in (self.log_weight, other.log_weight):
            return self if other.log_weight == -math.inf else other
        scale, log_weight = (
            max(self.scale, other.scale),
            float(np.logaddexp(self.log_weight, other.log_weight)),
        )
        a, b = self.on_scale(scale), other.on_scale(scale)
        p, q, gap = math.exp(a.log_weight - log_weight), math.exp(b.log_weight - log_weight), b.mean - a.mean
        second = p * a.second + q * b.second + p * q * gap**2
        third = p * a.third + q * b.third + p * q * gap * ((p - q) * gap**2 + 3 * (b.second - a.second))
        mixed = (p * p - p * q + q * q) * gap**2 + 6 * (q * a.second + p * b.second)
        fourth = p * a.fourth + q * b.fourth + p * q * gap * (gap * mixed + 4 * (b.third - a.third))
        return Moments(log_weight, scale, p * a.mean + q * b.mean, second, third, fourth)

    @property
    def deviation(self) -> float:
        """The standard deviation, of values within float64's range."""
        return math.exp(self.scale) * math.sqrt(self.second)

    def on_scale(self, scale: float) -> "Moments":
        unit = 0.0 if self.scale == -math.inf else math.exp(self.scale - scale)
        moments = self.mean, self.second, self.third, self.fourth
        return Moments(self.log_weight, scale, *(each * unit**power for power, each in enumerate(moments, 1)))

    def about(self, centre: float) -> tuple[float, float]:
        """The second and third moments about `centre`, which is on this scale."""
        gap = self.mean - centre
        return self.second + gap**2, self.third + 3 * gap * self.second + gap**3


def _moderate(logs: Array, factors: Array) -> tuple[Array, Array]:
    """As `rescaled`, but with numbers whose fourth powers float64 can hold."""
    scales, values = rescaled(logs, factors)
    sizes = np.abs(values).max(axis=1)
    sizes[(sizes == 0) | ((sizes > 1e-30) & (sizes < 1e30))] = 1.0
    return scales + np.log(sizes), values / sizes[:, None]


@dataclass(frozen=True)
class Extremes:
    """The least and the greatest value, each as `(log, factor)` for `exp(log) * factor`."""

    least: tuple[float, float]
    greatest: tuple[float, float]

    @classmethod
    def of(cls, logs: Array, factors: Array) -> "Extremes":
        signs = np.where(np.isneginf(logs), 0.0, np.sign(factors))
        sizes = np.where(signs == 0, 0.0, logs + np.log(np.where(signs == 0, 1.0, np.abs(factors))))
        first, last = (
            np.where(signs == signs.min(), signs * sizes, np.inf).argmin(),
            np.where(signs == signs.max(), signs * sizes, -np.inf).argmax(),
        )
        return cls((float(logs[first]), float(factors[first])), (float(logs[last]), float(factors[last])))

    def merged(self, other: "Extremes") -> "Extremes":
        return Extremes.of(*np.array([self.least, self.greatest, other.least, other.greatest]).T)
