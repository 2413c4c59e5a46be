"""The rolling policy: how many rows go into a file before the next one begins."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.schema import PIECE_COLUMNS
from rollbeam.io.dataset.options import WriteOptions

# Of the rows as they are held, compressed, which a small batch's own schema can outweigh.
MOST_HELD_BYTES = 256 << 20
# The size on disk is only an estimate, and rows that turn out not to fit make a tiny file.
_MARGIN = 0.9
# Generous: a column chunk's entry in a Parquet footer is about 100 bytes, more with statistics of text.
FOOTER_BYTES_PER_CHUNK = 256


@dataclass(frozen=True)
class RollingPolicy:
    """The limits on a file. Only a single row that is larger than `max_bytes` ever exceeds them."""

    max_rows: int = sys.maxsize
    max_bytes: int = sys.maxsize

    @classmethod
    def of(cls, options: WriteOptions) -> "RollingPolicy":
        return cls(options.max_rows_per_file or sys.maxsize, options.max_file_size)

    def rows_that_fit(
        self, count: int, rows: int, size: float, measure: Callable[[int, float], float]
    ) -> int:
        """How many of `count` new rows fit a file that holds `rows` rows in `size` bytes.

        `measure(n, room)` gives at least the bytes that the first `n` add, and nearly that if above `room`.
        """
        count, room = min(count, self.max_rows - rows), max(0, self.max_bytes - size)
        while count and (added := measure(count, room)) > room:
            count = min(count - 1, int(count * room / added * 0.97))
        return count

    def holds(self, rows: int, size: float) -> bool:
        return rows <= self.max_rows and size <= self.max_bytes


def parquet_bytes(nbytes: int, room: float, encode: Callable[[], int]) -> int:
    """A `measure` for rows of `nbytes` in memory, which only calls `encode` when they might not fit."""
    return most if (most := most_parquet_bytes(nbytes)) <= room else encode()


def most_parquet_bytes(nbytes: int) -> int:
    return 5 * nbytes + (1 << 16)  # Parquet stores a byte in four at worst.


@dataclass
class PendingFile:
    """The rows that a stream holds for its next file, whose size can only be estimated until it is written.

    `shrinkage` is the last full file's size over that of its rows in memory.
    """

    rows: int = 0
    nbytes: int = 0
    held_bytes: int = 0
    shrinkage: float = 1.0
    columns: set[str] = field(default_factory=set)

    def rows_that_fit(self, batch: Episodes, options: WriteOptions) -> int:
        """How many of `batch`'s first rows belong in this file. Only a piece too large for any is cut."""
        if self.held_bytes >= MOST_HELD_BYTES:
            return 0
        policy, scale = RollingPolicy.of(options), self.shrinkage / _MARGIN
        row_bytes = scale * batch.nbytes / batch.num_steps
        room = policy.rows_that_fit(
            batch.num_steps, self.rows, scale * self.nbytes, lambda count, _: count * row_bytes
        )
        if room == batch.num_steps:
            return room
        piece = int(np.searchsorted(batch.offsets, room, "right")) - 1
        if not policy.holds(length := int(batch.lengths[piece]), length * row_bytes):
            return room if self.rows else max(room, 1)
        return int(batch.offsets[piece if piece or self.rows else 1])

    def add(self, batch: Episodes, held_bytes: int) -> None:
        self.rows += batch.num_steps
        self.nbytes += batch.nbytes
        self.held_bytes += held_bytes
        self.columns.update(batch.columns)

    def applicable(self, options: WriteOptions) -> WriteOptions:
        """Without the codecs of columns that these rows lack. A stream may bring such a column later."""
        names = {"*", *PIECE_COLUMNS, *self.columns, *options.tags}
        compress = {
            path: codec
            for path, codec in options.compress.items()
            if any(f"{path}.".startswith(f"{name}.") for name in names)
        }
        return replace(options, compress=compress)
