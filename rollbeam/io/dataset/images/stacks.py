"""Frame stacks: how an image divides into frames, and which of them each step adds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Tensor

# What an image adds to the one before it. `SHIFTED + n` is a new stack of n frames, padded with its oldest.
NULL, REPEATED, SHIFTED = 0, 1, 2
# A longer axis is taken for a height or a width.
_LONGEST_STACK_AXIS = 64
_SAMPLED_ROWS = 5
# Rows are compared this many bytes at a time, so that each is fetched from memory once.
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
        word = _word(self.run_bytes)
        step = self.run_bytes // word.itemsize
        same = before.view(word)[:, step:] == after.view(word)[:, :-step]
        if self.runs > 1:  # Flat rows compare far faster, so mask where the newest frame meets the next run.
            same |= np.tile(np.arange(self.depth * step) >= (self.depth - 1) * step, self.runs)[:-step]
        return np.asarray(same.all(axis=1))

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


def _word(nbytes: int) -> np.dtype[np.unsignedinteger]:
    """The widest integer that divides so many bytes. As integers, NaN equals itself and -0.0 is not 0.0."""
    return np.dtype(f"u{math.gcd(nbytes, 8)}")


def _is_equal(left: Array, right: Array) -> Array:
    word = _word(left.shape[1])
    return np.asarray((left.view(word) == right.view(word)).all(axis=1))


def _chunks(images: Array) -> Iterator[slice]:
    size = max(1, _CHUNK_BYTES // images.shape[1])
    return (slice(start, min(start + size, len(images))) for start in range(0, len(images), size))


def find_stacking(space: Tensor, obs: Array, new_obs: Array, known: Array) -> Stacking:
    """The stacking under which most of a few sampled steps shift by a frame. Any answer is lossless."""
    rows, nbytes = np.flatnonzero(known.all(axis=1)), obs.shape[1]
    sampled = rows[len(rows) // (2 * _SAMPLED_ROWS) :: max(1, len(rows) // _SAMPLED_ROWS)][:_SAMPLED_ROWS]
    pairs = [(obs[row : row + 1], new_obs[row : row + 1]) for row in sampled.tolist()]
    pairs = [pair for pair in pairs if not _is_equal(*pair)[0]] or pairs  # A blank image fits any stacking.
    for stacking in _candidates(space, nbytes) if pairs else ():
        if 2 * sum(bool(stacking.is_shifted(*pair)[0]) for pair in pairs) >= len(pairs):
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
    repeated, shifted = np.zeros(len(obs), bool), np.ones(len(obs), bool)
    overlaps = new_obs.ctypes.data == obs.ctypes.data + obs.shape[1]  # As a recording gives them.
    for rows in _chunks(obs):
        later = slice(max(rows.start, 1), rows.stop)
        repeated[later] = overlaps or _is_equal(new_obs[later.start - 1 : later.stop - 1], obs[later])
        if stacking.depth > 1:
            shifted[rows] = stacking.is_shifted(obs[rows], new_obs[rows])
    repeated[1:] &= known[:-1, 1]
    codes = np.full(known.shape, SHIFTED + stacking.depth, np.uint8)
    codes[repeated, 0], codes[shifted & known[:, 0], 1], codes[~known] = REPEATED, SHIFTED, NULL
    sides = stacking.frames(obs), stacking.frames(new_obs)
    for side, frames in enumerate(sides):
        rows_whole = np.flatnonzero(codes[:, side] > SHIFTED)
        codes[rows_whole, side] -= _padding(frames, rows_whole)

    added = _added(codes)
    ends = added.cumsum().reshape(added.shape)
    stored = np.empty((int(ends[-1, -1]), stacking.runs), sides[0].dtype)
    for side, frames in enumerate(sides):
        for age in range(int(added[:, side].max())):
            adding = np.flatnonzero(added[:, side] > age)
            stored[ends[adding, side] - 1 - age] = frames[adding, -1 - age]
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
