"""What the formats that keep a column per array have in common: cutting rows into episodes and tasks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollbeam.episodes.batch import Ending
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError

TASK_BYTES = 48 << 20
_WINDOW_BYTES = 4 << 20
# What the id, step and flags of a row will take, however narrow its own columns are.
_ROW_OVERHEAD = 48


def rows_in(row_bytes: int, size: int = _WINDOW_BYTES) -> int:
    """How many rows to read together."""
    return max(1, size // (row_bytes + _ROW_OVERHEAD))


def as_numbers(values: Array, name: str) -> Array:
    """One number per row, also from a column of shape (N, 1)."""
    if values.dtype.kind not in "biuf" or values.size != len(values):
        raise DataError(
            f"{name} holds {values.dtype} of shape {list(values.shape[1:])}", "Save one number per row."
        )
    return values.reshape(-1)


def as_flags(values: Array, name: str, first_row: int) -> Array:
    numbers = as_numbers(values, name)
    if numbers.dtype != bool and (odd := np.flatnonzero((numbers != 0) & (numbers != 1))).size:
        raise DataError(f"{name} is {numbers[odd[0]]} in row {first_row + odd[0]}", "Save flags as 0 or 1.")
    return np.asarray(numbers != 0)


@dataclass(frozen=True)
class FlatRange:
    """Rows `start:stop` of a file, of which the first is step `t` of episode number `episode`."""

    start: int
    stop: int
    episode: int = 0
    t: int = 0


# For a stretch: which of its rows are an episode's last, counted from its start, and how each ends.
FindEnds = Callable[[FlatRange], tuple[Array, Array]]


class FlatPieces(NamedTuple):
    """The episodes, or parts of them, in a stretch. `ends` are the rows on which one has its last step."""

    stretch: FlatRange
    ends: Array
    numbers: Array
    first_t: Array
    lengths: Array
    endings: Array


def windows(whole: FlatRange, rows: int, find_ends: FindEnds) -> Iterator[FlatPieces]:
    """Cut the range `whole` into windows of `rows` rows, and yield the pieces in each."""
    episode, t = whole.episode, whole.t
    for start in range(whole.start, whole.stop, rows):
        stretch = FlatRange(start, min(start + rows, whole.stop), episode, t)
        ends, endings = find_ends(stretch)
        lengths = np.diff(np.concatenate([[0], ends + 1, [stretch.stop - start]]))
        first_t = np.zeros(len(lengths), np.int64)
        first_t[0] = t
        count = len(lengths) - (lengths[-1] == 0)
        endings = np.append(endings, Ending.OPEN)[:count]
        yield FlatPieces(stretch, ends, episode + np.arange(count), first_t[:count], lengths[:count], endings)
        episode, t = episode + len(ends), int(first_t[-1] + lengths[-1])


def next_rows(pieces: FlatPieces, total_rows: int) -> tuple[Array, Array]:
    """Find each row's successor, for files that store only `obs`.

    Returns the successors counted from the range's start, and a mask of the rows that have none.
    """
    start, rows = pieces.stretch.start, pieces.stretch.stop - pieces.stretch.start
    following = np.arange(1, rows + 1)
    unknown = start + following == total_rows
    unknown[pieces.ends] = True
    return np.where(unknown, 0, following), unknown
