"""Whole episodes of uneven length, laid out as small dense matrices."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rollbeam.episodes.nests import Array

# Both keep a block's matrices at a few megabytes. One episode longer than that is a block by itself.
BLOCK_CELLS = 1 << 18
BLOCK_EPISODES = 1024
# From this width, adding whole steps is faster than np.cumsum, which walks down each column.
_EPISODES_FOR_LOOP = 256
# Sums have a row for each of an episode's first steps, and then one for each stretch of later steps.
SINGLE_STEPS, STRETCH = 100_000, 100


def first_steps(rows: Array) -> Array:
    """The step at which each of an episode's rows begins."""
    return np.asarray(rows + np.maximum(rows - SINGLE_STEPS, 0) * (STRETCH - 1))


@dataclass(frozen=True, eq=False)
class EpisodeBlock:
    """Episodes of similar length, shortest first. Matrices are `[steps, episodes]`, padded with zeros."""

    episodes: Array
    rows: Array
    running: Array

    def matrix(self, per_row: Array) -> Array:
        values = per_row.take(self.rows).astype(np.float64, copy=False)
        return values if self.running[-1, 0] else np.where(self.running, values, 0.0)

    def running_sums(self, per_row: Array) -> Array:
        sums = self.matrix(per_row)
        if len(self.episodes) < _EPISODES_FOR_LOOP:
            return np.cumsum(sums, axis=0)
        for before, step in itertools.pairwise(sums):
            step += before
        return sums


def blocks(lengths: Array) -> Iterator[EpisodeBlock]:
    """Cover episodes that lie end to end, shortest first. Padding at most doubles a block."""
    starts = np.cumsum(lengths) - lengths
    order = np.argsort(lengths, kind="stable")
    ascending = lengths[order]
    first = 0
    while first < len(order):
        longest = 2 * int(ascending[first])
        room = min(BLOCK_EPISODES, max(1, BLOCK_CELLS // longest))
        stop = min(first + room, int(np.searchsorted(ascending, longest, "right")))
        episodes = order[first:stop]
        t = np.arange(ascending[stop - 1])[:, None]
        running = t < lengths[episodes]
        yield EpisodeBlock(episodes, np.where(running, starts[episodes] + t, 0), running)
        first = stop
