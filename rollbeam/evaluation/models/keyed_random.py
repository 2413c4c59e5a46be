"""Random numbers that depend on each row's key alone, and not on the rows beside it."""

import math
from typing import Any

import numpy as np

from rollbeam.episodes.ids import mix
from rollbeam.episodes.nests import Array

_STRIDE = np.uint64(0x9E3779B97F4A7C15)


class KeyedRandom:
    """The methods of numpy's Generator that action distributions call. Every shape starts with the rows.

    Draws `2n` and `2n + 1` mirror each other, which cancels the linear part of a mean's sampling error.
    """

    def __init__(self, keys: Array, draw: int) -> None:
        self._keys, self._mirrored, self._used = mix(keys ^ np.uint64(draw // 2 + 1)), draw % 2 == 1, 0

    def _uniform(self, size: tuple[int, ...]) -> Array:
        """Strictly between 0 and 1."""
        width = math.prod(size[1:])
        counters = np.arange(self._used + 1, self._used + 1 + width, dtype=np.uint64) * _STRIDE
        self._used += width
        bits = mix(self._keys[:, None] + counters) >> np.uint64(12)
        return np.asarray((bits + 0.5) / 2**52).reshape(size)

    def random(self, size: tuple[int, ...]) -> Array:
        return 1 - self._uniform(size) if self._mirrored else self._uniform(size)

    def uniform(self, low: float, high: float, size: tuple[int, ...]) -> Array:
        return low + (high - low) * self.random(size)

    def standard_normal(self, size: tuple[int, ...]) -> Array:
        normal = np.sqrt(-2 * np.log(self._uniform(size))) * np.cos(2 * np.pi * self._uniform(size))
        return np.asarray(-normal if self._mirrored else normal)

    def standard_exponential(self, size: tuple[int, ...]) -> Array:
        return np.asarray(-np.log(self.random(size)))

    def logistic(self, size: tuple[int, ...]) -> Array:
        point = self.random(size)
        return np.asarray(np.log(point) - np.log1p(-point))

    def integers(self, low: Any, high: Any, size: tuple[int, ...], dtype: Any, endpoint: bool) -> Array:
        low, high = np.asarray(low, np.float64), np.asarray(high, np.float64)
        return np.asarray(low + np.floor(self.random(size) * (high - low + endpoint)), dtype)
