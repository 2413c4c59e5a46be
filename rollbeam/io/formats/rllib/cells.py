"""Decoding RLlib's packed cells, which are base64 of an LZ4 frame of a pickle, many at a time.

There is no form without LZ4. Where that library is missing, RLlib stores the array itself.

Only sound cells in the form that RLlib writes are taken. `packed.decompress` reads the others, or says what
is wrong with them.

Pickles of like values differ only in the arrays' bytes. So one is parsed, and those that equal it
everywhere else are read by slicing.
"""

import binascii
import contextlib
import re
from collections.abc import Iterator
from typing import Any

import lz4.frame
import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import offsets_of
from rollbeam.episodes.coerce import cast
from rollbeam.episodes.nests import Array, Nest
from rollbeam.errors import DataError, describe
from rollbeam.io import limits
from rollbeam.io.formats.rllib.pickles import RESTORE, Stored, load_arrays, locate_arrays

# The frame's magic number and version, in base64.
PATTERN = "^BCJNG[E-H]"
_HIGHEST_LZ4_RATIO = 256
_MAGIC = 0x184D2204
# Version 1 with the content's size, and no checksums or dictionary.
_FLAGS, _INDEPENDENT_BLOCKS = 0x68, 0x20
_FLAGS_AT, _SIZE_AT, _FIRST_BLOCK_AT = 4, 6, 15
_SMALLEST_BLOCK_SIZE = 64 << 10
_SHORTEST_CELL = 32
# Decoding takes several times this in memory. Cells so large gain nothing from being read together.
_MOST_TEXT_BYTES = 8 << 20
# Pickles are handled this many bytes at a time, which fits a processor's cache.
_BLOCK_BYTES = 1 << 20
# Each comparison reads the whole block, so cells that all differ are soon just parsed.
_COMPARISONS_PER_BLOCK = 16
_SAME_FORM = "Every row of a column needs the same form: pad the values, or convert such rows separately."


def is_packed(cell: object) -> bool:
    """Whether `cell` starts as a packed cell does. The rest may still be damaged."""
    start = cell[:6].decode("latin1") if isinstance(cell, bytes) else cell
    return isinstance(start, str) and re.match(PATTERN, start) is not None


def unpack(cell: str | bytes) -> Any:
    return load_arrays(decompress(cell))


def decompress(cell: str | bytes) -> bytes:
    """The pickle inside `cell`."""
    limits.check_size(len(cell), limits.MAX_CELL_BYTES, "a packed cell")
    try:
        frame = binascii.a2b_base64(cell, strict_mode=True)
    except ValueError as error:
        raise DataError(f"the packed cell is not base64 ({describe(error)})", RESTORE) from error
    limit = limits.MAX_DECOMPRESSED_BYTES
    try:
        declared = lz4.frame.get_frame_info(frame)["content_size"]
        limits.check_size(declared, limit, "a packed cell's content")
        room = min(declared or limit, _HIGHEST_LZ4_RATIO * len(frame)) + 1
        content, used, ended = lz4.frame.decompress_chunk(
            lz4.frame.create_decompression_context(), frame, room
        )
    except RuntimeError as error:
        raise DataError(f"the packed cell is not a valid LZ4 frame ({describe(error)})", RESTORE) from error
    limits.check_size(len(content), limit, "the start of a packed cell's content")
    if not ended or used != len(frame):
        raise DataError("the packed cell does not end where its LZ4 frame does", RESTORE)
    return bytes(content)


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


class CellError(DataError):
    """A value that cannot be decoded. `row` is its index in the array that was given."""

    def __init__(self, cause: str | Exception, remedy: str = "", *, place: object = "", row: int = 0) -> None:
        super().__init__(cause, remedy, place=place)
        self.row = row


@contextlib.contextmanager
def at_row(row: int) -> Iterator[None]:
    try:
        yield
    except CellError:
        raise
    except DataError as error:
        raise CellError(error, row=row) from error


def check_batch_size(size: int) -> None:
    limits.check_size(size, limits.MAX_BATCH_BYTES, "the decoded column", "Decode fewer rows at a time.")


def stack_cells(cells: pa.LargeBinaryArray, *, are_packed: bool) -> Nest:
    """The values of one or more cells, stacked along a new first axis."""
    with at_row(0):
        first = decompress(cells[0].as_py()) if are_packed else cells[0].as_py()
        stack = _Stack(first, len(cells))
    room = min(2 * len(first), limits.MAX_DECOMPRESSED_BYTES)
    rows_per_block = max(1, _BLOCK_BYTES // len(first))
    for start in range(0, len(cells), rows_per_block):
        block = cells[start : start + rows_per_block]
        pickles = decompress_all(block, room) if are_packed else block
        if pickles is not None:
            stack.add(pickles, start)
            continue
        for row, cell in enumerate(block.to_pylist(), start):
            with at_row(row):
                stack.add(pa.array([decompress(cell)], pa.large_binary()), row)
    with at_row(0):
        return stack.nest()


class _Stack:
    """One array per leaf of the first value, filled in block by block."""

    def __init__(self, first: bytes, rows: int) -> None:
        self._first = locate_arrays(first)
        self._form = _form(self._first)
        self._pickled_bytes = 0
        # The pickle that was parsed last, and its leaves.
        self._model, self._leaves = np.frombuffer(first, np.uint8), list(_leaves(self._first))
        values = [_as_array(leaf) for leaf in self._leaves]
        check_batch_size(rows * sum(value.nbytes for value in values))
        self._arrays = [np.zeros((rows, *value.shape), value.dtype.newbyteorder("=")) for value in values]

    def add(self, pickles: pa.LargeBinaryArray, start: int) -> None:
        offsets, content = offsets_and_bytes(pickles)
        self._pickled_bytes += len(content)
        with at_row(start):
            check_batch_size(self._pickled_bytes)
        lengths, waiting = np.diff(offsets), np.ones(len(pickles), bool)
        for _ in range(_COMPARISONS_PER_BLOCK):
            row = int(waiting.argmax())
            rows = np.flatnonzero(waiting & (lengths == lengths[row]))
            chosen = content if len(rows) == len(pickles) else offsets_and_bytes(pickles.take(rows))[1]
            with at_row(start + row):
                added = self._add_alike(chosen.reshape(len(rows), lengths[row]), start + rows)
            waiting[added - start] = False
            if not waiting.any():
                return
        for row in np.flatnonzero(waiting).tolist():
            with at_row(start + row):
                self._add_alike(content[np.newaxis, offsets[row] : offsets[row + 1]], np.array([start + row]))

    def _add_alike(self, pickles: Array, rows: Array) -> Array:
        """Add the first pickle of a byte matrix, and all that share its layout. Returns their rows."""
        if not self._like_model(pickles[:1])[0]:
            value = locate_arrays(pickles[0].tobytes())
            if _form(value) != self._form:
                raise DataError("this value's keys or members differ from the first row's", _SAME_FORM)
            self._model, self._leaves = pickles[0], list(_leaves(value, like=self._first))
        if len(pickles) > 1 and not (alike := self._like_model(pickles)).all():
            pickles, rows = pickles[alike], rows[alike]
        for position, leaf in enumerate(self._leaves):
            self._put(position, rows, _as_array(leaf), leaf.read(pickles) if leaf.span else None)
        return rows

    def _like_model(self, pickles: Array) -> Array:
        """Per row of a byte matrix, whether it equals the model outside the spans of the model's leaves."""
        if pickles.shape[1] != len(self._model):
            return np.zeros(len(pickles), bool)
        alike = np.ones(len(pickles), bool)
        spans = sorted((span.start, span.stop) for leaf in self._leaves if (span := leaf.span))
        start = 0
        for stop, next_start in [*spans, (len(self._model), 0)]:
            unequal = pickles[:, start:stop] != self._model[start:stop]
            if unequal.any():
                alike &= ~unequal.any(axis=1)
            start = next_start
        return alike

    def _put(self, position: int, rows: Array, example: Array, values: Array | None) -> None:
        array = self._arrays[position]
        values = example[np.newaxis] if values is None else values
        if example.shape != array.shape[1:] or (example.dtype == object) != (array.dtype == object):
            raise DataError(
                f"this value is {example.dtype.name} with shape {example.shape}, but the first row's is "
                f"{array.dtype.name} with shape {array.shape[1:]}",
                _SAME_FORM,
            )
        # Environments often reset with one dtype and step with another.
        wider = np.promote_types(array.dtype, example.dtype)
        if wider != array.dtype:
            check_batch_size(sum(other.nbytes for other in self._arrays) + array.size * wider.itemsize)
            array = self._arrays[position] = _widened(array, wider, np.arange(len(array)))
        contiguous = rows[-1] - rows[0] + 1 == len(rows)
        array[slice(rows[0], rows[-1] + 1) if contiguous else rows] = _widened(values, wider, rows)

    def nest(self) -> Nest:
        return _rebuild(self._first, iter(self._arrays))


def _form(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _form(member) for key, member in value.items()}
    if isinstance(value, tuple | list):
        return tuple(map(_form, value))
    return None


def _leaves(value: Any, like: Any = None) -> Iterator[Stored]:
    """The leaves of `value`, with dicts in the key order of `like`. An empty list is an empty array."""
    like = value if like is None else like
    if isinstance(like, dict):
        for key in like:
            yield from _leaves(value[key], like[key])
    elif like == []:
        yield Stored(np.empty(0))
    elif isinstance(like, tuple | list):
        for member, model in zip(value, like, strict=True):
            yield from _leaves(member, model)
    else:
        yield value


def _as_array(leaf: Stored) -> Array:
    if isinstance(leaf.value, str):
        return np.array(str(leaf.value), object)
    array = np.asarray(leaf.value)
    if array.dtype.kind == "U":
        return array.astype(object)
    if array.dtype.kind not in "biuf":
        found = "an integer over 64 bits" if isinstance(leaf.value, int) else type(leaf.value).__name__
        raise DataError(
            f"the value holds {found}, which no array can", "Record numbers, booleans or strings."
        )
    return array


def _widened(values: Array, dtype: np.dtype[Any], rows: Array) -> Array:
    if values.dtype == dtype:
        return values
    widened, lost = cast(values, dtype)
    changed = np.nonzero(lost)[0]
    if len(changed):
        raise CellError(
            f"this {values.dtype.name} value does not fit {dtype.name}, which other rows need",
            "Record one dtype.",
            row=int(rows[changed[0]]),
        )
    return widened


def _rebuild(like: Any, arrays: Iterator[Array]) -> Nest:
    if isinstance(like, dict):
        return {key: _rebuild(member, arrays) for key, member in like.items()}
    if isinstance(like, Stored) or like == []:
        return next(arrays)
    members = tuple(_rebuild(member, arrays) for member in like)
    # A list of like numbers or arrays is itself an array, as it is in an Arrow list column.
    if isinstance(like, list) and all(
        isinstance(member, np.ndarray)
        and member.dtype.kind != "O"
        and (member.shape, member.dtype) == (members[0].shape, members[0].dtype)
        and member.ndim <= limits.MAX_AXES
        for member in members
    ):
        return np.stack(members, axis=1)
    return members
