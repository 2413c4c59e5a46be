"""Mergeable sums of terms that may lie far outside float64's range."""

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
    def of_each(cls, parts: Sequence[tuple[Array, Array]], counts: Array) -> list["ScaledSums"]:
        """Add up each part's `[rows, episodes]` terms, as many times as `counts[episode, sample]` says.

        A part is a log scale for each row and the terms on it. One product for all reads `counts` only once.
        """
        sums = np.vstack([terms for _, terms in parts]) @ counts
        ends = np.cumsum([len(scale) for scale, _ in parts])
        return [cls(scale, sums[end - len(scale) : end]) for (scale, _), end in zip(parts, ends, strict=True)]

    def __len__(self) -> int:
        return len(self.scale)

    def merged(self, other: "ScaledSums") -> "ScaledSums":
        """Row by row, for the samples that both sides have."""
        scale = np.maximum(self.scale, other.scale)
        samples = min(self.sums.shape[1], other.sums.shape[1])
        sums = self.sums[:, :samples] * relative(self.scale, scale)[:, None]
        sums += other.sums[:, :samples] * relative(other.scale, scale)[:, None]
        return ScaledSums(scale, sums)

    def extended(self, rows: int, samples: int, *, repeat_last: bool) -> "ScaledSums":
        """The first `samples` samples, grown to `rows` rows with empty ones or copies of the last."""
        sums = self.sums[:, :samples]
        if rows == len(self):
            return ScaledSums(self.scale, sums)
        source = np.minimum(np.arange(rows), len(self) - 1)
        scale, sums = self.scale[source], sums[source]
        if not repeat_last:
            scale[len(self) :], sums[len(self) :] = -np.inf, 0.0
        return ScaledSums(scale, sums)
