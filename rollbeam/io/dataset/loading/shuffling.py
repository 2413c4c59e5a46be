"""An epoch's rows in random order, mixed as uniform sampling would mix them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rollbeam.episodes.batch import offsets_of
from rollbeam.episodes.ids import mix
from rollbeam.episodes.nests import Array
from rollbeam.io.dataset.loading.cache import Spans
from rollbeam.io.dataset.loading.pieces import RowGroup, find_pieces
from rollbeam.io.dataset.scan import SelectedFile
from rollbeam.io.storage.location import Location

# Rows are mixed among this many row groups, which bounds the cache.
POOL_GROUPS = 512
_ROUNDS = 6


def pools(
    root: Location, files: Sequence[SelectedFile], shard: tuple[int, int], rng: np.random.Generator
) -> Iterator[tuple[list[RowGroup], Spans]]:
    """Random sets of row groups, each with the shard's rows in them, which are every `n`th."""
    counts, (index, stride) = [each.file.row_groups for each in files], shard
    offsets, first_rows = offsets_of(counts), offsets_of([each.file.totals.steps for each in files])
    # Neighbouring groups are dealt out to different pools, so that each has its share of every part.
    count = max(1, -(-offsets[-1] // POOL_GROUPS))
    for dealt in rng.permuted(np.arange(-(-offsets[-1] // count) * count).reshape(-1, count), axis=1).T:
        pool = dealt[dealt < offsets[-1]]
        owners = np.searchsorted(offsets, pool, "right") - 1
        pairs = zip(owners.tolist(), (pool - offsets[owners]).tolist(), strict=True)
        chosen = [
            replace(files[owner], groups=[number for _, number in own])
            for owner, own in itertools.groupby(pairs, lambda pair: pair[0])
        ]
        groups, pieces = find_pieces(root, chosen)
        starts = first_rows[owners] + np.array([group.first_row for group in groups], np.int64)
        skipped = (index - starts[pieces["group"]] - pieces["row"]) % stride
        yield (
            groups,
            Spans(
                pieces["group"], pieces["row"] + skipped, -((skipped - pieces["length"]) // stride), stride
            ),
        )


def permutation(count: int, size: int, rng: np.random.Generator) -> Iterator[Array]:
    """The numbers below `count` in random order, `size` at a time. The order does not depend on `size`.

    It is a Feistel network's, so that it takes no memory however many there are.
    """
    bits = np.uint64((max(count - 1, 3).bit_length() + 1) // 2)
    keys, low = rng.integers(0, 2**64, _ROUNDS, np.uint64), (np.uint64(1) << bits) - np.uint64(1)
    # Each round's function is a table, with about the square root of `count` entries.
    tables = [(mix(np.arange(low + 1, dtype=np.uint64) ^ key) & low).astype(np.int64) for key in keys]
    stride = max(size, 1 << 14)
    for start in range(0, 1 << 2 * int(bits), stride):
        left, right = np.divmod(np.arange(start, min(start + stride, 1 << 2 * int(bits))), int(low) + 1)
        for table in tables:
            left, right = right, left ^ table[right]
        numbers = left << int(bits) | right
        numbers = numbers[numbers < count]
        yield from (numbers[first : first + size] for first in range(0, len(numbers), size))
