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


def summary_for(empty: Array, rows: int) -> "Summary | Histogram":
    """What gathers the statistics of `rows` values like those of `empty`."""
    is_image = empty.dtype == np.uint8 and _pooled_axes(empty.shape[1:])
    return Histogram(empty.shape[1:]) if is_image else Summary(empty, rows)


class Histogram:
    """Exact statistics of 8-bit images, from how often each channel has each value."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._pooled = _pooled_axes(shape)
        self._shape = tuple(1 if axis in self._pooled else size for axis, size in enumerate(shape))
        self._counts = np.zeros((*self._shape, 256), np.int64)

    def add(self, rows: Array) -> None:
        for channel in np.ndindex(self._shape):
            pixels = rows[
                :, *(slice(None) if axis in self._pooled else at for axis, at in enumerate(channel))
            ]
            self._counts[channel] += np.bincount(pixels.ravel(), minlength=256)

    def result(self) -> dict[str, Any]:
        values, up_to = np.arange(256), self._counts.cumsum(axis=-1)
        count = up_to[..., -1]
        total = np.where(count, count, np.nan)
        mean = self._counts @ values / total
        squares = (self._counts * (values - mean[..., None]) ** 2).sum(axis=-1)
        found = {"count": count, "mean": mean, "std": np.sqrt(squares / total)}
        for name, share in {"min": 0, "max": 1, **QUANTILES}.items():
            rank = share * (total - 1)
            low, high = ((up_to <= near(rank)[..., None]).sum(axis=-1) for near in (np.floor, np.ceil))
            found[name] = low + (high - low) * (rank % 1)
        return found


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
