"""The `frames` encoding: each frame of `obs` and `new_obs` once, in short compressed blocks.

docs/dataset-format.md describes the bytes.
"""

import struct
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Episodes, offsets_of
from rollbeam.episodes.columns import decode, empty, encode_overlapping, is_known
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Tensor, row_bytes
from rollbeam.io.dataset.images.contract import (
    ImageEncoding,
    ImageLeaf,
    StoredImages,
    plain_cells,
)
from rollbeam.io.dataset.images.stacks import (
    NULL,
    REPEATED,
    DeferredStacks,
    Stacking,
    find_stacking,
    frame_numbers,
    unstack,
)
from rollbeam.io.dataset.options import Codec

# The codec's name, runs, frames in a block, depth, whether the newest frame is first, and has a background.
_HEADER = struct.Struct("<4sIIB??")
# A random read decodes whole blocks, and shorter ones compress worse.
_BLOCK_BYTES = 128 << 10
_FEWEST_FRAMES_FOR_BACKGROUND = 8
_LZ4, _LZ4_RATIO = Codec("lz4"), 16


class Frames(ImageEncoding):
    name = "frames"

    def suits(self, batch: Episodes, leaf: ImageLeaf) -> bool:
        return leaf.path[0] == "obs"

    def encode(self, batch: Episodes, leaf: ImageLeaf, codec: Codec) -> bytes:
        columns = leaf.columns(batch)
        known = np.stack([is_known(column) for column in columns], axis=1)
        obs, new_obs = (_rows_of_bytes(column, leaf.space) for column in columns)
        stacking = find_stacking(leaf.space, obs, new_obs, known)
        codes, frames = unstack(stacking, obs, new_obs, known)
        length = max(1, _BLOCK_BYTES // stacking.frame_bytes)
        background, codec = _plan(frames, length, codec)
        if background is not None:
            frames ^= background
        parts = [frames[start : start + length] for start in range(0, len(frames), length)]
        blocks = [
            _compressed(part, codec) for part in (parts if background is None else [*parts, background])
        ]
        header = _HEADER.pack(
            codec.name.encode(),
            stacking.runs,
            length,
            stacking.depth,
            stacking.newest_first,
            background is not None,
        )
        return b"".join([header, codes.tobytes(), np.array([*map(len, blocks)], "<u4").tobytes(), *blocks])

    def open(self, data: pa.Buffer, leaf: ImageLeaf, rows: int) -> Sequence[StoredImages]:
        blocks = _Blocks(data, leaf.space, rows)
        return [_StoredFrames(blocks, side) for side in range(2)]

    def decode(self, images: Sequence[StoredImages]) -> list[pa.Array]:
        stored = [each for each in images if isinstance(each, _StoredFrames)]
        blocks = stored[0].blocks
        frames = blocks.frames(np.arange(blocks.count))

        def stacked(numbers: Array) -> Array:
            out = empty((len(numbers), row_bytes(blocks.space)), np.dtype(np.uint8))
            blocks.stacking.stack(frames, numbers, out)
            return out

        if len(stored) == 2 and blocks.codes.all() and (blocks.codes[1:, 0] == REPEATED).all():
            seen = stacked(np.concatenate([blocks.numbers[:1, 0], blocks.numbers[:, 1]]))
            return list(encode_overlapping(seen[:, None], _as_bytes(blocks.space), len(blocks.codes)))
        return [plain_cells(stacked(each.numbers[each.known]), each.known) for each in stored]

    def defer(self, images: Sequence[StoredImages]) -> list[DeferredStacks] | None:
        stored = [each for each in images if isinstance(each, _StoredFrames)]
        if not all(each.known.all() for each in stored):
            return None
        blocks = stored[0].blocks
        frames = blocks.frames(np.arange(blocks.count))
        return [DeferredStacks(blocks.space, blocks.stacking, frames, each.numbers) for each in stored]


def _as_bytes(space: Tensor) -> Tensor:
    """A space of bytes whose cells are those of `space`."""
    return Tensor("uint8", (1, row_bytes(space)))


def _rows_of_bytes(column: pa.Array, space: Tensor) -> Array:
    cells = _as_bytes(space)
    if not column.null_count:
        return np.asarray(decode(column, cells))[:, 0]
    rows = np.zeros((len(column), cells.size), np.uint8)
    rows[is_known(column)] = decode(column.drop_null(), cells)[:, 0]
    return rows


def _compressed(frames: Array, codec: Codec) -> bytes:
    if codec.name == "none":
        return frames.tobytes()
    if codec.name == "lz4":
        return bytes(pa.compress(frames, "lz4_raw", asbytes=True))
    return bytes(pa.Codec("zstd", codec.level).compress(frames, asbytes=True))


def _plan(frames: Array, length: int, codec: Codec) -> tuple[Array | None, Codec]:
    """The background, if frames compress better without it, and the blocks' codec, judged by a sample.

    The background is what most frames have in common, which every block would otherwise store again.
    """
    if codec.name == "none":
        return None, codec
    middle = slice(max(0, (frames.shape[1] - _BLOCK_BYTES) // 2), (frames.shape[1] + _BLOCK_BYTES) // 2)
    sample, background = np.ascontiguousarray(frames[-length:, middle]), None
    size = len(_compressed(sample, _LZ4))
    if len(frames) >= max(_FEWEST_FRAMES_FOR_BACKGROUND, 2 * length):
        common = _majority(*_majority(*frames[len(frames) * np.arange(9).reshape(3, 3) // 10]))
        changes, own = (len(_compressed(each, _LZ4)) for each in (sample ^ common[middle], common[middle]))
        if (size - changes) * len(frames) > own * length:
            background, size = common, changes
    # LZ4 decodes several times faster. Where it leaves little, the column's codec then finishes the job.
    return background, codec if codec.name == "zstd" and size * _LZ4_RATIO > sample.nbytes else _LZ4


def _majority(first: Array, second: Array, third: Array) -> Array:
    return np.asarray((first & second) | (third & (first | second)))


class _Blocks:
    """The frames of one segment, with the numbers of those that each image is made of."""

    def __init__(self, data: pa.Buffer, space: Tensor, rows: int) -> None:
        if data.size < _HEADER.size:
            raise ValueError("the frames have no header")
        codec, runs, self._length, depth, newest_first, has_background = _HEADER.unpack_from(data)
        nbytes, self._codec = row_bytes(space), codec.rstrip(b"\0").decode()
        if not (runs and depth and self._length) or nbytes % (runs * depth):
            raise ValueError(f"{depth} frames of {runs} runs do not make an image of {space}")
        if self._codec not in ("zstd", "lz4", "none"):
            raise ValueError(f"blocks of frames cannot have the codec {self._codec!r}")
        self.space, self.stacking = space, Stacking(runs, depth, nbytes // (runs * depth), newest_first)
        self.codes = np.frombuffer(data, np.uint8, 2 * rows, _HEADER.size).reshape(rows, 2)
        self.numbers, self.count = frame_numbers(self.codes, depth)
        self._firsts = np.append(np.arange(0, self.count, self._length), self.count)
        sizes = np.frombuffer(data, "<u4", len(self._firsts) - 1 + has_background, _HEADER.size + 2 * rows)
        self._offsets = _HEADER.size + 2 * rows + sizes.nbytes + offsets_of(sizes)
        if self._offsets[-1] != data.size:
            raise ValueError("the blocks of frames do not fill their cell")
        self._data, self._has_background = data, has_background
        self.nbytes = data.size + self.numbers.nbytes + self._firsts.nbytes + self._offsets.nbytes

    def _block(self, number: int, frames: int) -> Array:
        block = self._data[self._offsets[number] : self._offsets[number + 1]]
        size = frames * self.stacking.frame_bytes
        if self._codec == "zstd":
            block = pa.decompress(block, size, "zstd")
        elif self._codec == "lz4":
            import lz4.block  # Programs that only read vectors may be installed without it.

            try:  # Arrow's would pass a block that is too short.
                block = lz4.block.decompress(block, size)
            except lz4.block.LZ4BlockError as error:
                raise ValueError("a block of frames is damaged") from error
        return np.frombuffer(block, np.uint8).reshape(frames, self.stacking.frame_bytes)

    def frames(self, numbers: Array) -> Array:
        """The frames with these ascending numbers, as rows of bytes. Number `count` is all zeros."""
        frames = empty((len(numbers), self.stacking.frame_bytes), np.dtype(np.uint8))
        bounds = numbers.searchsorted(self._firsts).tolist()
        for number in range(len(bounds) - 1):
            start, stop = bounds[number : number + 2]
            if start < stop:
                first = number * self._length
                block = self._block(number, min(self._length, self.count - first))
                block.take(numbers[start:stop] - first, axis=0, out=frames[start:stop], mode="clip")
        if self._has_background:
            frames ^= self._block(len(bounds) - 1, 1)
        frames[bounds[-1] :] = 0
        return frames


class _StoredFrames(StoredImages):
    def __init__(self, blocks: _Blocks, side: int) -> None:
        self.blocks, self.numbers = blocks, blocks.numbers[:, side]
        self.known, self.nbytes = blocks.codes[:, side] != NULL, blocks.nbytes

    def take(self, rows: Array) -> Array:
        numbers, space = self.numbers[rows], self.blocks.space
        is_needed = np.zeros(self.blocks.count + 1, bool)
        is_needed[numbers] = True
        (needed,) = is_needed.nonzero()
        out = np.empty((len(numbers), row_bytes(space)), np.uint8)
        self.blocks.stacking.stack(self.blocks.frames(needed), needed.searchsorted(numbers), out)
        return out.view(space.dtype).reshape(len(numbers), *space.shape)


FRAMES = Frames()
