"""Statistics of a dataset's columns, for normalising them."""

import math
from typing import Any

import numpy as np

from rollbeam.episodes.nests import Array

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
# Quantiles are exact up to this many values in an array, and beyond that come from a uniform sample of rows.
SAMPLED_VALUES = 1 << 22
_IMAGE_SIDE, _MOST_CHANNELS = 8, 4


def _pooled_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axes of an image along which its pixels lie. Other arrays have none."""
    if len(shape) == 3 and min(shape[:2]) >= _IMAGE_SIDE and shape[2] <= _MOST_CHANNELS:
        return 0, 1
    is_image = len(shape) >= 2 and min(shape[-2:]) >= _IMAGE_SIDE
    return (len(shape) - 2, len(shape) - 1) if is_image else ()


class Summary:
    """Running statistics of one array's finite values: by element or, in an image, by channel."""

    def __init__(self, empty: Array, rows: int) -> None:
        shape = empty.shape[1:]
        self._pooled = _pooled_axes(shape) if empty.dtype.kind in "ub" or math.prod(shape) > 4096 else ()
        self._shape = tuple(1 if axis in self._pooled else size for axis, size in enumerate(shape))
        self._width = math.prod(self._shape)
        self._count, self._mean, self._squares = np.zeros((3, self._width))
        self._min, self._max = np.full((2, self._width), np.nan)
        self._share = SAMPLED_VALUES / max(1, rows * math.prod(shape))
        self._sample, self._rng = [np.zeros((0, self._width))], np.random.default_rng(0)

    def add(self, rows: Array) -> None:
        pooled = [axis + 1 for axis in self._pooled]
        cells = np.moveaxis(rows, pooled, range(1, len(pooled) + 1)).reshape(-1, max(1, self._width))
        size = max(1, (1 << 19) // max(1, self._width))
        for start in range(0, len(cells), size):
            values = cells[start : start + size].astype(np.float64)
            finite = np.isfinite(values)
            values[~finite] = np.nan
            count = finite.sum(axis=0)
            mean = np.nansum(values, axis=0) / np.maximum(count, 1)
            shift, weight = mean - self._mean, count / np.maximum(self._count + count, 1)
            self._squares += np.nansum((values - mean) ** 2, axis=0) + shift**2 * self._count * weight
            self._mean, self._count = self._mean + shift * weight, self._count + count
            self._min = np.fmin(self._min, np.fmin.reduce(values))
            self._max = np.fmax(self._max, np.fmax.reduce(values))
            self._sample.append(values[self._rng.random(len(values)) < self._share])

    def result(self) -> dict[str, Any]:
        count, sample = np.where(self._count, self._count, np.nan), np.concatenate(self._sample)
        found = {
            "count": self._count.astype(np.int64),
            "mean": np.where(self._count, self._mean, np.nan),
            "std": np.sqrt(self._squares / count),
            "min": self._min,
            "max": self._max,
        }
        quantiles, some = np.full((len(QUANTILES), self._width), np.nan), ~np.isnan(sample).all(axis=0)
        if some.any():
            quantiles[:, some] = np.nanquantile(sample[:, some], list(QUANTILES.values()), axis=0)
        found |= dict(zip(QUANTILES, quantiles, strict=True))
        return {name: each.reshape(self._shape)[()] for name, each in found.items()}
