"""The Poisson bootstrap: resampling in one pass, with no knowledge of how many episodes there are."""

import functools
import math

import numpy as np

from rollbeam.episodes.ids import mix
from rollbeam.episodes.nests import Array

REPLICATES = 400
TAIL = 0.025  # Outside a 95% interval, on each side.
_DRAWS_PER_WORD = 4
_CACHED_EPISODES = 128  # Their draws stay in the processor's cache.
# SplitMix64's increment, so that each key starts that generator's sequence.
_INCREMENTS = np.arange(1, REPLICATES // _DRAWS_PER_WORD + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)


@functools.cache
def _poisson_quantiles() -> Array:
    """The Poisson(1) count for each 16-bit draw."""
    cumulative = np.cumsum([math.exp(-1) / math.factorial(count) for count in range(12)])
    return np.searchsorted(cumulative, (np.arange(1 << 16) + 0.5) / (1 << 16)).astype(np.uint8)


def sample_counts(keys: Array) -> Array:
    """How often each episode counts in each sample, `[episodes, 1 + REPLICATES]`, from its uint64 key alone.

    Sample 0 is the data itself, so it is all ones. The others are the bootstrap's replicates.
    """
    counts = np.empty((len(keys), 1 + REPLICATES))
    counts[:, 0] = 1.0
    for start in range(0, len(keys), _CACHED_EPISODES):
        some = slice(start, start + _CACHED_EPISODES)
        draws = mix(keys[some, None] + _INCREMENTS).astype("<u8", copy=False).view("<u2")
        counts[some, 1:] = _poisson_quantiles().take(draws, mode="wrap")
    return counts


def percentile_interval(replicates: Array) -> tuple[float, float]:
    # "weibull" takes order statistic p * (B + 1), which keeps the level right for a modest B.
    low, high = np.quantile(replicates, [TAIL, 1 - TAIL], method="weibull")
    return float(low), float(high)
