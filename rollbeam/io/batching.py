"""Rows regrouped into numpy batches of one size, in order or shuffled."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np
import pyarrow as pa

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
    """Each batch is a writable copy, so that keeping it does not keep its whole row group."""
    carried: list[dict[str, Nest]] = []
    wanted = size
    for rows in parts:
        columns, start = _decoded(rows, spec), 0
        if carried:
            start = min(wanted, len(rows))
            carried.append(_rows(columns, 0, start))
            wanted -= start
            if wanted:
                continue
            yield map_nest(_joined, *carried)
        even = len(rows) - (len(rows) - start) % size
        if all(type(column) is np.ndarray for column in columns.values()):
            for first in range(start, even, size):
                yield {name: column[first : first + size].copy() for name, column in columns.items()}
        else:
            for first in range(start, even, size):
                yield map_nest(_joined, _rows(columns, first, first + size))
        carried = [_rows(columns, even, len(rows))] if even < len(rows) else []
        wanted = size - (len(rows) - even)
    if carried:
        yield map_nest(_joined, *carried)


def _decoded(rows: pa.RecordBatch, spec: Spec) -> dict[str, Nest]:
    return {
        name: _ids(column) if name == "eps_id" else decode(column, spec.space(name))
        for name, column in zip(rows.schema.names, rows.columns, strict=True)
    }


def _ids(column: pa.DictionaryArray) -> Array:
    """One Python string per episode, not per row."""
    return np.asarray(column.dictionary.to_numpy(zero_copy_only=False).take(column.indices.to_numpy()))


def _rows(columns: dict[str, Nest], start: int, stop: int) -> Nest:
    return map_nest(lambda leaf: leaf[start:stop], columns)


def _joined(*parts: Array) -> Array:
    values = np.concatenate([np.ma.getdata(part) for part in parts])
    if not any(map(np.ma.is_masked, parts)):
        return values
    return np.ma.MaskedArray(values, np.concatenate([np.ma.getmaskarray(part) for part in parts]))
