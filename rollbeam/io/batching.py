"""Rows regrouped into numpy batches of one size, in order or shuffled."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes, offsets_of
from rollbeam.episodes.columns import decode
from rollbeam.episodes.nests import Array, Nest, map_nest
from rollbeam.episodes.spec import Spec

# Rows are shuffled within a pool of this size, which is refilled from row groups taken in random order.
SHUFFLE_BYTES = 96 << 20
Sized = TypeVar("Sized", pa.RecordBatch, Episodes)


def _pools(parts: Iterable[Sized]) -> Iterator[list[Sized]]:
    pool: list[Sized] = []
    held = 0
    for part in parts:
        pool.append(part)
        held += part.nbytes
        if held >= SHUFFLE_BYTES:
            yield pool
            pool, held = [], 0
    if pool:
        yield pool


def shuffled_rows(parts: Iterable[pa.RecordBatch], rng: np.random.Generator) -> Iterator[pa.RecordBatch]:
    for pool in _pools(parts):
        rows = pa.concat_batches(pool)
        pool.clear()
        for order in np.array_split(rng.permutation(len(rows)), min(len(rows), 16)):
            yield rows.take(order)
        del rows


def shuffled_episodes(batches: Iterable[Episodes], rng: np.random.Generator) -> Iterator[Episodes]:
    for pool in _pools(batches):
        offsets = offsets_of([len(batch) for batch in pool])
        order = rng.permutation(offsets[-1])
        owners = np.searchsorted(offsets, order, "right") - 1
        for owner, piece in zip(owners, order - offsets[owners], strict=True):
            yield pool[owner].slice(piece, piece + 1)
        pool.clear()


def numpy_batches(parts: Iterable[pa.RecordBatch], spec: Spec, size: int) -> Iterator[dict[str, Nest]]:
    carried: list[pa.RecordBatch] = []
    carried_rows = 0
    for rows in parts:
        if carried:
            carried.append(rows.slice(0, size - carried_rows))
            rows = rows.slice(len(carried[-1]))
            carried_rows += len(carried[-1])
            if carried_rows < size:
                continue
            yield from _sliced(pa.concat_batches(carried), spec, size)
        even = len(rows) - len(rows) % size
        yield from _sliced(rows.slice(0, even), spec, size)
        carried, carried_rows = ([rows.slice(even)] if even < len(rows) else []), len(rows) - even
    if carried:
        yield from _sliced(pa.concat_batches(carried), spec, size)


def _sliced(rows: pa.RecordBatch, spec: Spec, size: int) -> Iterator[dict[str, Nest]]:
    if not len(rows):
        return
    columns = {
        name: _ids(rows[name]) if name == "eps_id" else decode(rows[name], spec.space(name))
        for name in rows.schema.names
    }
    for start in range(0, len(rows), size):
        yield map_nest(lambda leaf, start=start: _own(leaf[start : start + size]), columns)


def _ids(column: pa.Array) -> Array:
    """One Python string per run of equal ids, not per row."""
    runs = pc.run_end_encode(column)
    return np.repeat(runs.values.to_numpy(zero_copy_only=False), np.diff(runs.run_ends.to_numpy(), prepend=0))


def _own(values: Array) -> Array:
    """A writable copy, so that a kept batch does not keep its whole row group."""
    if isinstance(values, np.ma.MaskedArray) and not values.mask.any():
        return np.array(values.data)
    return values.copy()
