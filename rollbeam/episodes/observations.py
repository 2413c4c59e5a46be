"""Large observations, which a recording keeps step by step and copies only when it makes a batch."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.columns import encode, encode_overlapping
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.spaces import Space, row_bytes

# Below this, handling each row costs more than copying whole arrays again.
_LARGE_BYTES = 4096
# A recording holds a batch's worth of steps for each of this many slots, so that their pieces are long.
MOST_SLOTS_APART = 4


def is_large(space: Space) -> bool:
    return row_bytes(space) >= _LARGE_BYTES


def with_observations(
    batch: Episodes, obs: Sequence[Nest], new_obs: Sequence[Nest], slot: Array, time: Array, max_bytes: int
) -> Iterator[Episodes]:
    """`batch` in parts of about `max_bytes`, in which row `i` has `obs[time[i]][slot[i]]` and that `new_obs`.

    A long piece is a part by itself, whose `obs` and `new_obs` are views of one array.
    """
    space = batch.spec.observation
    offsets = batch.offsets * 2 * row_bytes(space)
    is_long = 4 * np.diff(offsets) >= min(max_bytes, offsets[-1])
    cuts = np.flatnonzero(is_long[1:] | is_long[:-1] | (np.diff(offsets[:-1] // max_bytes) > 0)) + 1
    for start, stop in itertools.pairwise([0, *cuts.tolist(), len(batch)]):
        rows = slice(batch.offsets[start], batch.offsets[stop])
        slots, times = slot[rows].tolist(), time[rows].tolist()
        before, after = [obs[each] for each in times], [new_obs[each] for each in times]
        if stop - start == 1 and all(map(_is_same, before[1:], after, slots)):
            seen = _rows([before[0], *after], [slots[0], *slots])
            columns = encode_overlapping(seen, space, len(slots))
        else:
            columns = (
                encode(_rows(before, slots), space, len(slots), "obs"),
                encode(_rows(after, slots), space, len(slots), "new_obs"),
            )
        yield batch.slice(start, stop).with_column("obs", columns[0]).with_column("new_obs", columns[1])


def _rows(steps: Sequence[Nest], slots: Sequence[int]) -> Nest:
    """One slot's row of each step, end to end."""

    def joined(*arrays: Array) -> Array:
        return np.concatenate([array[slot : slot + 1] for array, slot in zip(arrays, slots, strict=True)])

    return map_nest(joined, *steps)


def _is_same(left: Nest, right: Nest, slot: int) -> bool:
    """Whether the slot's rows are identical. The two are one object unless some slot was reset."""
    return left is right or all(
        ours[slot : slot + 1].tobytes() == theirs[slot : slot + 1].tobytes()
        for ours, theirs in zip(leaves(left), leaves(right), strict=True)
    )
