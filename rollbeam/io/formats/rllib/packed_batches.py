"""Many packed cells decompressed by one call, which is several times faster than a call for each.

Only sound cells in the form that RLlib writes are taken. `packed.decompress` reads the others, or says what
is wrong with them.
"""

import binascii

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import offsets_of
from rollbeam.episodes.nests import Array

_MAGIC = 0x184D2204
# Version 1 with the content's size, and no checksums or dictionary.
_FLAGS, _INDEPENDENT_BLOCKS = 0x68, 0x20
_FLAGS_AT, _SIZE_AT, _FIRST_BLOCK_AT = 4, 6, 15
_SMALLEST_BLOCK_SIZE = 64 << 10
_SHORTEST_CELL = 32
# Decoding takes several times this in memory. Cells so large gain nothing from being read together.
_MOST_TEXT_BYTES = 8 << 20


def offsets_and_bytes(cells: pa.LargeBinaryArray) -> tuple[Array, Array]:
    """The cells end to end, and where each starts in that, without a copy."""
    _, starts, content = cells.buffers()
    offsets = np.frombuffer(starts, np.int64, len(cells) + 1, cells.offset * 8)
    return offsets - offsets[0], np.frombuffer(content or b"", np.uint8)[offsets[0] : offsets[-1]]


def decompress_all(cells: pa.LargeBinaryArray, room: int) -> pa.LargeBinaryArray | None:
    """The pickles inside `cells`. None if any is damaged, is unusual, or needs more than `room` bytes."""
    offsets, text = offsets_and_bytes(cells)
    too_long = len(text) > min(2 * (room + _SHORTEST_CELL) * len(cells), _MOST_TEXT_BYTES)
    if too_long or np.diff(offsets).min() < _SHORTEST_CELL:
        return None
    try:
        frames = [
            binascii.a2b_base64(cell, strict_mode=True) for cell in cells.to_numpy(zero_copy_only=False)
        ]
    except ValueError:
        return None
    offsets, content = offsets_and_bytes(pa.array(frames, pa.large_binary()))
    sizes = _declared_sizes(offsets, content, room)
    if sizes is None:
        return None
    # Arrow reads frames that follow each other, and LZ4 holds each to its declared size.
    total = int(sizes.sum())
    try:
        with pa.CompressedInputStream(pa.BufferReader(pa.py_buffer(content)), "lz4") as stream:
            pickles = stream.read_buffer(total + 1)
    except (OSError, pa.ArrowException):
        return None
    return _cells(offsets_of(sizes), pickles) if pickles.size == total else None


def _cells(offsets: Array, content: pa.Buffer) -> pa.LargeBinaryArray:
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), content])


def _declared_sizes(offsets: Array, frames: Array, room: int) -> Array | None:
    """The size of each frame's content, if every cell is exactly one frame of at most `room` bytes."""
    starts, end_marks = offsets[:-1], offsets[1:] - 4
    word_at = np.ndarray(len(frames) - 3, "<u4", frames, strides=(1,))
    sizes: Array = word_at[starts + _SIZE_AT].astype(np.int64)
    usual = (word_at[starts] == _MAGIC) & (frames[starts + _FLAGS_AT] | _INDEPENDENT_BLOCKS == _FLAGS)
    usual &= (sizes > 0) & (sizes <= room) & (word_at[starts + _SIZE_AT + 4] == 0) & (word_at[end_marks] == 0)
    if not usual.all():
        return None
    blocks = starts + _FIRST_BLOCK_AT
    for _ in range(room // _SMALLEST_BLOCK_SIZE + 1):
        lengths = word_at[blocks].astype(np.int64) & 0x7FFFFFFF  # The top bit marks a stored block.
        blocks = blocks + 4 + lengths
        if not lengths.all() or (blocks > end_marks).any():
            return None
        goes_on = blocks < end_marks
        if not goes_on.any():
            return sizes
        blocks, end_marks = blocks[goes_on], end_marks[goes_on]
    return None
