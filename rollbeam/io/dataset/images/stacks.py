"""Frame stacks: how an image divides into frames, and which of them each step adds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.columns import unpacked
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Tensor

# What an image adds to the one before it. `SHIFTED + n` is a new stack of n frames, padded with its oldest.
NULL, REPEATED, SHIFTED = 0, 1, 2
# A longer axis is taken for a height or a width.
_LONGEST_STACK_AXIS = 64
_SAMPLED_ROWS = 5
# Work that passes over rows several times takes this many bytes at once, so that they stay in the cache.
_CHUNK_BYTES = 512 << 10


@dataclass(frozen=True)
class Stacking:
    """An image's bytes as `[runs, depth, run_bytes]`, in which frame `j` is `[:, j]`.

    A stack on the first axis has one run, and one on the last axis has a run for each pixel.
    """

    runs: int
    depth: int
    run_bytes: int
    newest_first: bool = False

    @property
    def frame_bytes(self) -> int:
        return self.runs * self.run_bytes

    def frames(self, images: Array) -> Array:
        """A view of rows of bytes as `[rows, depth, runs]`, oldest frame first, with a run as one item."""
        frames = images.view((np.void, self.run_bytes)).reshape(-1, self.runs, self.depth).swapaxes(1, 2)
        return frames[:, ::-1] if self.newest_first else frames

    def is_shifted(self, before: Array, after: Array) -> Array:
        """Per row of bytes, whether `after` is `before` without its oldest frame and with one more."""
        if self.newest_first:
            before, after = after, before
        if self.runs == 1:
            return _is_equal(before, after, self.run_bytes)
        # As integers, NaN equals itself and -0.0 is not 0.0.
        word = np.dtype(f"u{math.gcd(self.run_bytes, 8)}")
        step, shifted = self.run_bytes // word.itemsize, np.empty(len(before), bool)
        # Flat rows compare far faster than runs, so pass over where the newest frame meets the next run.
        is_newest = np.tile(np.arange(self.depth * step) >= (self.depth - 1) * step, self.runs)[:-step]
        for rows in _chunks(before):
            same = before[rows].view(word)[:, step:] == after[rows].view(word)[:, :-step]
            shifted[rows] = np.logical_or(same, is_newest, out=same).all(axis=1)
        return shifted

    def stack(self, frames: Array, numbers: Array, out: Array) -> None:
        """Fill the rows of bytes `out` with the `frames` that each row of `numbers` lists, oldest first."""
        if self.runs == 1:
            order = numbers[:, ::-1] if self.newest_first else numbers
            # Any other mode would fill a copy first.
            frames.take(order, axis=0, out=out.reshape(*numbers.shape, self.run_bytes), mode="clip")
            return
        runs, slots = frames.view((np.void, self.run_bytes)), self.frames(out)
        for rows in _chunks(out):
            for slot in range(self.depth):
                slots[rows, slot] = runs[numbers[rows, slot]]


@dataclass(frozen=True)
class DeferredStacks:
    """Rows of images that are still frames, so that a reader can stack them straight into its own array."""

    space: Tensor
    stacking: Stacking
    frames: Array
    numbers: Array

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.space.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.space.shape

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice | Array) -> "DeferredStacks":
        return DeferredStacks(self.space, self.stacking, self.frames, self.numbers[rows])

    def copy_to(self, out: Array) -> None:
        """`out` is contiguous, and has this shape and dtype."""
        self.stacking.stack(self.frames, self.numbers, out.reshape(-1, self.space.size).view(np.uint8))


def _is_equal(left: Array, right: Array, shift: int = 0) -> Array:
    """Per row of bytes, whether `left[shift:]` is how `right` begins. Arrow does it at memcmp's speed."""
    rows, size = left.shape
    offsets = np.repeat(np.arange(rows) * size, 2)
    offsets[1::2] += size - shift  # Every other cell is what lies between two rows' compared parts.
    sides = (
        pa.Array.from_buffers(
            pa.large_binary(), max(2 * rows - 1, 0), [None, pa.py_buffer(offsets), pa.py_buffer(data)]
        )
        for data in (left.reshape(-1)[shift:], right.reshape(-1))
    )
    return unpacked(pc.equal(*sides))[::2].copy()


def _chunks(images: Array) -> Iterator[slice]:
    size = max(1, _CHUNK_BYTES // images.shape[1])
    return (slice(start, min(start + size, len(images))) for start in range(0, len(images), size))


def find_stacking(space: Tensor, obs: Array, new_obs: Array, known: Array) -> Stacking:
    """The stacking under which most of a few sampled steps shift by a frame. Any answer is lossless."""
    rows, nbytes = np.flatnonzero(known.all(axis=1)), obs.shape[1]
    count = min(len(rows), _SAMPLED_ROWS, max(1, _CHUNK_BYTES // nbytes))
    sampled = rows[len(rows) * np.arange(1, count + 1) // (count + 1)]
    before, after = obs[sampled], new_obs[sampled]
    if (moves := ~_is_equal(before, after)).any():  # A blank image fits any stacking.
        before, after = before[moves], after[moves]
    for stacking in _candidates(space, nbytes) if count else ():
        if 2 * stacking.is_shifted(before, after).sum() >= len(before):
            return stacking
    return Stacking(1, 1, nbytes)


def _candidates(space: Tensor, nbytes: int) -> Iterator[Stacking]:
    shape = [length for length in space.shape if length > 1]
    for newest_first in (False, True):
        for length, runs in ((shape[0], 1), (shape[-1], space.size // shape[-1])):
            for depth in range(length, 1, -1) if length <= _LONGEST_STACK_AXIS else ():
                if length % depth == 0:
                    yield Stacking(runs, depth, nbytes // (runs * depth), newest_first)


def unstack(stacking: Stacking, obs: Array, new_obs: Array, known: Array) -> tuple[Array, Array]:
    """The code of each row's `obs` and `new_obs`, and the frames that those add, as rows of bytes.

    `obs` and `new_obs` are rows of bytes, and `known` is `[rows, 2]`.
    """
    overlaps = new_obs.ctypes.data == obs.ctypes.data + obs.shape[1]  # As a recording gives them.
    repeated = np.arange(len(obs)) > 0
    if not overlaps:
        repeated[1:] = _is_equal(new_obs[:-1], obs[1:])
    shifted = stacking.is_shifted(obs, new_obs) if stacking.depth > 1 else True
    repeated[1:] &= known[:-1, 1]
    codes = np.full(known.shape, SHIFTED + stacking.depth, np.uint8)
    codes[repeated, 0], codes[shifted & known[:, 0], 1], codes[~known] = REPEATED, SHIFTED, NULL
    sides = stacking.frames(obs), stacking.frames(new_obs)
    for side, frames in enumerate(sides):
        if len(whole := np.flatnonzero(codes[:, side] > SHIFTED)):
            codes[whole, side] -= _padding(frames, whole)

    added = _added(codes)
    ends = added.cumsum().reshape(added.shape)
    stored = np.empty((int(ends[-1, -1]), stacking.runs), sides[0].dtype)
    for side, frames in enumerate(sides):
        for age in range(int(added[:, side].max())):
            adding = np.flatnonzero(added[:, side] > age)
            for part in _chunks(stored.view(np.uint8)[: len(adding)]):
                stored[ends[adding[part], side] - 1 - age] = frames[adding[part], -1 - age]
    return codes, stored.view(np.uint8)


def _padding(frames: Array, rows: Array) -> Array:
    """For each of these stacks, how many frames after its oldest are copies of that."""
    copies, padded = np.zeros(len(rows), np.uint8), np.arange(len(rows))
    for slot in range(1, frames.shape[1]):
        oldest, other = (
            np.ascontiguousarray(frames[rows[padded], each]).view(np.uint8) for each in (0, slot)
        )
        if not len(padded := padded[_is_equal(oldest, other)]):
            break
        copies[padded] += 1
    return copies


def _added(codes: Array) -> Array:
    return np.where(codes > SHIFTED, codes.astype(np.int64) - SHIFTED, codes == SHIFTED)


def frame_numbers(codes: Array, depth: int) -> tuple[Array, int]:
    """The frames of each image as `[rows, 2, depth]`, oldest first, and how many frames there are.

    A null image has the number after the last frame's.
    """
    flat = codes.reshape(-1)
    added = _added(flat)
    ends = added.cumsum()
    oldest = np.maximum.accumulate(np.where(flat > SHIFTED, ends - added, -1))
    if flat.max() > SHIFTED + depth or (oldest[flat != NULL] < 0).any():
        raise ValueError("a stack of frames has no beginning, or too many frames")
    count = int(ends[-1])
    numbers = np.maximum(ends[:, None] + np.arange(-depth, 0), oldest[:, None])
    numbers[flat == NULL] = count
    return numbers.astype(np.min_scalar_type(count)).reshape(-1, 2, depth), count
