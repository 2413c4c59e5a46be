"""The logged episodes' own figures, in sums that merge in any order and stay small."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.estimators.groups import RangeSums

MOST_GROUPS = 32
# Repeats are all found up to this many episodes, and estimated from a sample beyond.
_KEPT_IDS = 1 << 16


def grouped_returns(keys: Array, returns: Array, lengths: Array) -> RangeSums:
    """Returns and lengths by ranges of a key. A NaN return makes its group's return unknown."""
    return RangeSums.of(MOST_GROUPS, keys, [returns, lengths], [np.ones(len(keys)), returns, lengths])


def groups_json(groups: RangeSums) -> list[dict[str, Any]]:
    columns = groups.low.T.tolist(), groups.high.T.tolist(), groups.total.T.tolist()
    return [
        {
            "first": int(low[0]),
            "last": int(high[0]),
            "episodes": int(count),
            "steps": int(steps),
            "return": {"mean": returns / count, "min": low[1], "max": high[1]}
            if math.isfinite(returns)
            else None,
            "length": {"mean": steps / count, "min": int(low[2]), "max": int(high[2])},
        }
        for low, high, (count, returns, steps) in zip(*columns, strict=True)
    ]


@dataclass(frozen=True, eq=False)
class IdSample:
    """The least hashes of the episodes' ids, and how often each came."""

    hashes: Array = field(default_factory=lambda: np.zeros(0, np.uint64))
    counts: Array = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def of(cls, hashes: Array) -> "IdSample":
        return cls().merged(cls(hashes, np.ones(len(hashes), np.int64)))

    def merged(self, other: "IdSample") -> "IdSample":
        wanted = other.hashes <= self.hashes[-1] if len(self.hashes) == _KEPT_IDS else slice(None)
        hashes, places = np.unique(np.concatenate([self.hashes, other.hashes[wanted]]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([self.counts, other.counts[wanted]])).astype(np.int64)
        return IdSample(hashes[:_KEPT_IDS], counts[:_KEPT_IDS])

    def repeats(self, episodes: int) -> int:
        """How many of all the `episodes` have the id of an earlier one."""
        sampled = int(self.counts.sum())
        return round(episodes * (sampled - len(self.counts)) / sampled) if sampled else 0
