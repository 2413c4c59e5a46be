"""Rows regrouped into numpy batches of one size, in order or shuffled."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.columns import decode
from rollbeam.episodes.nests import Array, Nest, map_nest
from rollbeam.episodes.spec import Spec
from rollbeam.episodes.transitions import to_transitions

# Rows are shuffled within a pool of this size, which is refilled from row groups taken in random order.
SHUFFLE_BYTES = 96 << 20


def numpy_batches(batches: Iterable[Episodes], size: int) -> Iterator[dict[str, Nest]]:
    return _regrouped(((to_transitions(batch), batch.spec) for batch in batches), size)


def shuffled(batches: Iterable[Episodes], size: int, rng: np.random.Generator) -> Iterator[dict[str, Nest]]:
    return _regrouped(_mixed(batches, rng), size)


def _mixed(batches: Iterable[Episodes], rng: np.random.Generator) -> Iterator[tuple[pa.RecordBatch, Spec]]:
    pool: list[pa.RecordBatch] = []
    held = 0

    def emptied(spec: Spec) -> Iterator[tuple[pa.RecordBatch, Spec]]:
        rows = pa.concat_batches(pool)
        pool.clear()
        for order in np.array_split(rng.permutation(len(rows)), min(len(rows), 16)):
            yield rows.take(order), spec

    for batch in batches:
        pool.append(to_transitions(batch))
        held += pool[-1].nbytes
        if held >= SHUFFLE_BYTES:
            yield from emptied(batch.spec)
            held = 0
    if pool:
        yield from emptied(batch.spec)


def _regrouped(parts: Iterable[tuple[pa.RecordBatch, Spec]], size: int) -> Iterator[dict[str, Nest]]:
    carried: list[pa.RecordBatch] = []
    carried_rows = 0
    for rows, spec in parts:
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
    columns = {name: decode(rows[name], spec.space(name)) for name in rows.schema.names if name != "eps_id"}
    # One Python string per run of equal ids, not per row.
    runs = pc.run_end_encode(rows["eps_id"])
    ids = np.repeat(runs.values.to_numpy(zero_copy_only=False), np.diff(runs.run_ends.to_numpy(), prepend=0))
    columns = {"eps_id": ids, **columns}
    for start in range(0, len(rows), size):
        yield map_nest(lambda leaf, start=start: _own(leaf[start : start + size]), columns)


def _own(values: Array) -> Array:
    """A writable copy, so that a kept batch does not keep its whole row group."""
    if isinstance(values, np.ma.MaskedArray) and not values.mask.any():
        return np.array(values.data)
    return values.copy()
