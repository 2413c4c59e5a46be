"""Sums by key and by range of keys, which come out the same however the rows are shared and merged."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rollbeam.episodes.nests import Array

_FEW_GROUPS = 4  # Up to this many, a matrix product beats adding row by row.
_ODD = np.int64(0x2545F4914F6CDD1D)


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
