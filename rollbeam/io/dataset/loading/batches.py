"""Cutting runs of rows into batches of one size, as dicts of writable numpy arrays."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from rollbeam.episodes.nests import Array, Nest, map_nest

# The system clears each page of a fresh array this large, which takes longer than filling it.
_RECYCLED_BYTES = 1 << 20
Columns: TypeAlias = dict[str, Nest]


def regrouped(parts: Iterable[tuple[Columns, int]], size: int) -> Iterator[Columns]:
    """Each batch is a copy, so that keeping it does not keep its whole row group."""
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


def _joined(*parts: Array) -> Array:
    """A copy of the parts end to end, which is masked if they are."""
    values = _empty(sum(map(len, parts)), parts[0])
    np.concatenate([np.ma.getdata(part) for part in parts], out=values, casting="no")
    if not any(map(np.ma.isMaskedArray, parts)):
        return values
    return np.ma.MaskedArray(values, np.concatenate([np.ma.getmaskarray(part) for part in parts]))


def _empty(rows: int, like: Array) -> Array:
    shape, nbytes = (rows, *like.shape[1:]), rows * like[:1].nbytes
    if nbytes < _RECYCLED_BYTES or like.dtype.kind not in "biuf":
        return np.empty(shape, like.dtype)
    return np.frombuffer(pa.allocate_buffer(nbytes), like.dtype).reshape(shape)
