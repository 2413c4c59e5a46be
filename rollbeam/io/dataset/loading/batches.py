"""Cutting runs of rows into batches of one size, as dicts of writable numpy arrays."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from rollbeam.episodes.columns import RECYCLED_BYTES, empty
from rollbeam.episodes.nests import Array, Nest, map_nest
from rollbeam.io.dataset.images.stacks import DeferredStacks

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
        if all(type(each) is np.ndarray and each[:size].nbytes < RECYCLED_BYTES for each in columns.values()):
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


def _joined(*parts: Any) -> Array:
    """A copy of the arrays or deferred images end to end, which is masked if they are."""
    values, start = empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype), 0
    for part in parts:
        out, start = values[start : start + len(part)], start + len(part)
        if isinstance(part, DeferredStacks):
            part.copy_to(out)
        else:
            np.copyto(out, part, casting="no")
    if not any(map(np.ma.isMaskedArray, parts)):
        return values
    return np.ma.MaskedArray(values, np.concatenate([np.ma.getmaskarray(part) for part in parts]))
