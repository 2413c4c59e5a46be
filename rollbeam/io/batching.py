"""Rows regrouped into numpy batches of one size, in order or shuffled."""

import functools
from collections.abc import Iterable, Iterator
from typing import TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Episodes, offsets_of
from rollbeam.episodes.columns import decode
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.spec import Spec

# Rows are shuffled within a pool of this size, which is refilled from row groups taken in random order.
SHUFFLE_BYTES = 96 << 20
# The system clears each page of a fresh array this large, which takes longer than filling it.
_RECYCLED_BYTES = 1 << 20
Columns: TypeAlias = dict[str, Nest]
Part = TypeVar("Part")


def _pools(parts: Iterable[tuple[Part, int]]) -> Iterator[list[Part]]:
    pool: list[Part] = []
    held = 0
    for part, nbytes in parts:
        pool.append(part)
        held += nbytes
        if held >= SHUFFLE_BYTES:
            yield pool
            pool, held = [], 0
    if pool:
        yield pool


def shuffled_episodes(batches: Iterable[Episodes], rng: np.random.Generator) -> Iterator[Episodes]:
    for pool in _pools((batch, batch.nbytes) for batch in batches):
        offsets = offsets_of([len(batch) for batch in pool])
        order = rng.permutation(offsets[-1])
        owners = np.searchsorted(offsets, order, "right") - 1
        for owner, piece in zip(owners, order - offsets[owners], strict=True):
            yield pool[owner].slice(piece, piece + 1)
        pool.clear()


def numpy_batches(
    parts: Iterable[pa.RecordBatch], spec: Spec, size: int, rng: np.random.Generator | None
) -> Iterator[Columns]:
    """Cut rows into batches of `size`, as dicts of numpy arrays.

    Each batch is a writable copy, so that keeping it does not keep its whole row group.
    """
    decoded = (_decoded(rows, spec) for rows in parts)
    return _regrouped((part for part, _ in decoded) if rng is None else _shuffled(decoded, rng), size)


def _decoded(rows: pa.RecordBatch, spec: Spec) -> tuple[tuple[Columns, int], int]:
    """The columns and their length, and the memory that they take."""
    columns = {
        name: _ids(column) if name == "eps_id" else decode(column, spec.space(name))
        for name, column in zip(rows.schema.names, rows.columns, strict=True)
    }
    return (columns, len(rows)), max(rows.nbytes, sum(leaf.nbytes for leaf in leaves(columns)))


def _ids(column: pa.DictionaryArray) -> Array:
    """One Python string per episode, not per row."""
    return np.asarray(column.dictionary.to_numpy(zero_copy_only=False).take(column.indices.to_numpy()))


def _shuffled(
    parts: Iterable[tuple[tuple[Columns, int], int]], rng: np.random.Generator
) -> Iterator[tuple[Columns, int]]:
    for pool in _pools(parts):
        count = sum(length for _, length in pool)
        rows = map_nest(_joined, *(columns for columns, _ in pool))
        pool.clear()
        for order in np.array_split(rng.permutation(count), min(count, 16)):
            yield map_nest(functools.partial(_taken, order), rows), len(order)
        del rows


def _regrouped(parts: Iterable[tuple[Columns, int]], size: int) -> Iterator[Columns]:
    carried: list[Columns] = []
    wanted = size
    for columns, length in parts:
        start = 0
        if carried:
            start = min(wanted, length)
            carried.append(_sliced(columns, 0, start))
            wanted -= start
            if wanted:
                continue
            yield map_nest(_joined, *carried)
        even = length - (length - start) % size
        if all(
            type(each) is np.ndarray and each[:size].nbytes < _RECYCLED_BYTES for each in columns.values()
        ):
            for first in range(start, even, size):
                yield {name: column[first : first + size].copy() for name, column in columns.items()}
        else:
            for first in range(start, even, size):
                yield map_nest(_joined, _sliced(columns, first, first + size))
        carried = [_sliced(columns, even, length)] if even < length else []
        wanted = size - (length - even)
    if carried:
        yield map_nest(_joined, *carried)


def _sliced(columns: Columns, start: int, stop: int) -> Nest:
    return map_nest(lambda leaf: leaf[start:stop], columns)


def _taken(order: Array, leaf: Array) -> Array:
    if isinstance(leaf, np.ma.MaskedArray):
        return leaf[order]
    return leaf.take(order, 0, _empty(len(order), leaf), "clip")  # Checking would copy once more.


def _joined(*parts: Array) -> Array:
    """A copy of the parts end to end, which is masked only if a value is."""
    values = _empty(sum(map(len, parts)), parts[0])
    np.concatenate([np.ma.getdata(part) for part in parts], out=values, casting="no")
    if not any(map(np.ma.is_masked, parts)):
        return values
    return np.ma.MaskedArray(values, np.concatenate([np.ma.getmaskarray(part) for part in parts]))


def _empty(rows: int, like: Array) -> Array:
    shape, nbytes = (rows, *like.shape[1:]), rows * like[:1].nbytes
    if nbytes < _RECYCLED_BYTES or like.dtype.kind not in "biuf":
        return np.empty(shape, like.dtype)
    return np.frombuffer(pa.allocate_buffer(nbytes), like.dtype).reshape(shape)
