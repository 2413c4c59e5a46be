"""Finding the order in time of the chunks of a long episode's table.

Before 0.6, Minari let Arrow's threads write the chunks in any order, and no column numbers the steps.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError

CHUNK_ROWS = 32_768
_MOST_TRIES = 20_000


@dataclass(frozen=True)
class Chunk:
    """What a chunk shows of its neighbours. The arrays have an entry for each number of a row.

    Attributes:
        ends: Whether it ends as an episode does, with a flag on its last step.
        least: The lowest change from one row to the next, and `most` the highest.
    """

    rows: int
    ends: bool
    first: Array
    last: Array
    least: Array
    most: Array

    @classmethod
    def of(cls, batches: Iterable[tuple[Array, Array]]) -> "Chunk":
        """From its rows in order, as pairs of a matrix of numbers and the end flags."""
        found = None
        for numbers, flags in batches:
            rows = len(numbers)
            if found is None:
                nothing = np.full(numbers.shape[1], np.nan)
                found, flagged = cls(0, False, numbers[0].copy(), nothing, nothing, nothing), flags[:0]
            with np.errstate(invalid="ignore", over="ignore"):
                changes = np.diff(numbers, axis=0, prepend=found.last[None])
            least, most = (
                np.fmin(found.least, np.fmin.reduce(changes)),
                np.fmax(found.most, np.fmax.reduce(changes)),
            )
            flagged = np.append(flagged, flags)[-2:]
            found = cls(found.rows + rows, bool(flagged.any()), found.first, numbers[-1].copy(), least, most)
        if found is None:
            raise ValueError("it has fewer rows than its footer says")
        return found


def time_order(chunks: Sequence[Chunk]) -> tuple[int, ...] | None:
    """The chunks' positions in order of time, or None if nothing tells one order from the others.

    Raises:
        DataError: The stored order is wrong, and the rows do not tell the right one.
    """
    stored = tuple(range(len(chunks)))
    lasts = [at for at in stored if chunks[at].rows < CHUNK_ROWS] or [at for at in stored if chunks[at].ends]
    if len(chunks) == 2 and len(lasts) == 1:
        return 1 - lasts[0], lasts[0]
    follows = _may_follow(chunks)
    orders = _orders(follows, lasts or stored)
    if (found := next(orders, ())) and next(orders, ()) == ():
        return found
    if lasts and stored[-1] not in lasts:
        sign = f"its end is in chunk {lasts[0] + 1} of {len(chunks)}"
    elif found != () and (jumps := [at for at in stored[1:] if not follows[at - 1, at]]):
        sign = f"its values jump at step {jumps[0] * CHUNK_ROWS:,} as they do nowhere inside a chunk"
    else:
        return None
    raise DataError(
        f"the episode is stored out of order, since {sign}, and its values do not tell the right order",
        f"Minari before 0.6 can shuffle chunks of {CHUNK_ROWS:,} steps. Record it again with a later one.",
    )


def _may_follow(chunks: Sequence[Chunk]) -> Array:
    """Whether going from chunk i to chunk j is a change like those from row to row. A counter's is exact."""
    least, most = (
        np.fmin.reduce([each.least for each in chunks]),
        np.fmax.reduce([each.most for each in chunks]),
    )
    firsts = np.array([each.first for each in chunks])
    with np.errstate(invalid="ignore", over="ignore"):
        # Rounding makes a clock's steps uneven. What never changes inside a chunk may change between two.
        slack = np.where((least == 0) & (most == 0), np.inf, most - least + 1e-6 * np.abs(most))
        changes = (firsts - each.last for each in chunks)
        return ~np.array([((each < least - slack) | (each > most + slack)).any(axis=1) for each in changes])


def _orders(follows: Array, lasts: Iterable[int]) -> Iterator[tuple[int, ...] | None]:
    """Each order in which every chunk may follow the one before, and None if the search is given up."""
    paths: list[tuple[int, ...]] = [(last,) for last in lasts]
    for _ in range(_MOST_TRIES):
        if not paths:
            return
        if len(path := paths.pop()) == len(follows):
            yield path
        paths += [(before, *path) for before in set(np.flatnonzero(follows[:, path[0]]).tolist()) - set(path)]
    yield None
