"""Many packed cells decompressed at once, with no call for each cell.

Only sound cells in the form that RLlib writes are taken. `packed.decompress` reads the others, or says what
is wrong with them.
"""

import functools
import string

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import offsets_of
from rollbeam.episodes.nests import Array

_ALPHABET = (string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/").encode()
_NOT_BASE64 = 0xFF << 24
_WORDS_AT_ONCE = 1 << 15  # With their indices, these fit a processor's cache.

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
    if len(text) > min(2 * (room + _SHORTEST_CELL) * len(cells), _MOST_TEXT_BYTES):
        return None
    frames = _from_base64(offsets, text)
    if frames is None:
        return None
    offsets, content = offsets_and_bytes(frames)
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


@functools.cache
def _pair_tables() -> tuple[Array, Array]:
    """For the first and the last two of four characters, their bits among the three bytes of a word."""
    characters = np.frombuffer(_ALPHABET, np.uint8).astype(np.int64)
    pairs = (characters[:, np.newaxis] | characters << 8).ravel()
    first, last = np.full((2, 1 << 16), _NOT_BASE64, "<u4")
    first[pairs] = (np.arange(1 << 12) << 20).astype(">u4").view("<u4")
    last[pairs] = (np.arange(1 << 12) << 8).astype(">u4").view("<u4")
    return first, last


def _from_base64(offsets: Array, text: Array) -> pa.LargeBinaryArray | None:
    """`binascii` stops at the first cell's padding, and takes three times as long for each byte."""
    if (offsets % 4).any() or np.diff(offsets).min() < _SHORTEST_CELL:
        return None
    ends, text = offsets[1:], text.copy()
    once = text[ends - 1] == ord("=")
    twice = once & (text[ends - 2] == ord("="))
    text[ends[once] - 1] = text[ends[twice] - 2] = _ALPHABET[0]
    pairs, (first, last) = text.view("<u2").reshape(-1, 2), _pair_tables()
    decoded = np.empty((len(pairs), 3), np.uint8)
    for start in range(0, len(pairs), _WORDS_AT_ONCE):
        some = slice(start, start + _WORDS_AT_ONCE)
        words = first.take(pairs[some, 0], mode="wrap") | last.take(pairs[some, 1], mode="wrap")
        if words.max() >= _NOT_BASE64:
            return None
        for byte in range(3):
            decoded[some, byte] = words.view(np.uint8)[byte::4]
    # Each cell is followed by what its padding became, which is left behind.
    bounds = np.repeat(offsets // 4 * 3, 2)[1:]
    bounds[1::2] -= once.astype(np.int64) + twice
    return _cells(bounds, pa.py_buffer(decoded)).take(np.arange(0, len(bounds) - 1, 2))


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
