"""One feature of one record as an array with a row per step, decoded a few steps at a time."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollbeam.episodes.batch import offsets_of
from rollbeam.episodes.infos import encode_info
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, describe
from rollbeam.io.formats.images import ImageError, decode_images
from rollbeam.io.formats.rlds.example import Example
from rollbeam.io.formats.rlds.features import Leaf
from rollbeam.io.limits import MAX_CELL_BYTES, check_size


@dataclass(frozen=True)
class Values:
    """One field's values in a record, decoded on demand.

    `take(start, stop)` gives those steps. `count` is None when the values have no size to tell it by.
    """

    count: int | None
    step_bytes: int
    take: Callable[[int, int], Array]


def values_of(example: Example, leaf: Leaf) -> Values:
    """The values of one field of a record.

    Text, and JSON text for what has no fixed numeric shape, come as object arrays.
    """
    if not leaf.sequences:
        return _flat(example, leaf, leaf.key)
    if not leaf.per_step:
        return _grouped(_flat(example, leaf, leaf.key), np.array(leaf.sequences), leaf)
    items = _flat(example, leaf, f"{leaf.key}/ragged_flat_values")
    return _grouped(items, example.numbers(f"{leaf.key}/ragged_row_lengths_0", "int64"), leaf)


def _grouped(items: Values, lengths: Array, leaf: Leaf) -> Values:
    offsets, (fixed,) = offsets_of(lengths), leaf.sequences
    wrong = (lengths < 0) | (lengths > MAX_CELL_BYTES) if fixed == -1 else lengths != fixed
    if wrong.any() or offsets[-1] != (items.count or 0):
        raise _mismatch(leaf, "sequences whose lengths do not fit its values")
    step_bytes = items.step_bytes * int(lengths.max(initial=0))
    check_size(step_bytes, MAX_CELL_BYTES, f"one step of {leaf.key}")

    def take(start: int, stop: int) -> Array:
        flat = items.take(int(offsets[start]), int(offsets[stop]))
        if fixed != -1 and flat.dtype != object:
            return flat.reshape(stop - start, fixed, *flat.shape[1:])
        steps = np.split(flat, offsets[start + 1 : stop] - offsets[start])
        return _texts([encode_info(step.tolist() if flat.dtype == object else step) for step in steps])

    return Values(len(lengths), step_bytes, take)


def _flat(example: Example, leaf: Leaf, key: str) -> Values:
    if leaf.encoding == "image":
        return _images(example.cells(key), leaf)
    if -1 in leaf.shape:
        return _varying(example, leaf, key)
    size = math.prod(leaf.shape)
    if leaf.dtype == "string":
        return _strings(example.cells(key), leaf, size)
    step_bytes = size * np.dtype(leaf.dtype).itemsize
    if leaf.encoding == "none":
        flat = example.numbers(key, leaf.dtype)
        return Values(
            _count(len(flat), size, leaf),
            step_bytes,
            lambda start, stop: flat[start * size : stop * size].reshape(stop - start, *leaf.shape),
        )
    cells = example.cells(key)

    def take(start: int, stop: int) -> Array:
        raw = [_unzipped(cell, leaf, step_bytes) for cell in cells[start:stop]]
        if wrong := set(map(len, raw)) - {step_bytes}:
            raise _mismatch(leaf, f"a step of {min(wrong):,} bytes")
        return _from_bytes(b"".join(raw), leaf).reshape(stop - start, *leaf.shape)

    return Values(len(cells), step_bytes, take)


def _from_bytes(raw: bytes, leaf: Leaf) -> Array:
    return np.frombuffer(raw, np.uint8) != 0 if leaf.dtype == "bool" else np.frombuffer(raw, leaf.dtype)


def _count(values: int, size: int, leaf: Leaf) -> int | None:
    if values % size if size else values:
        raise _mismatch(leaf, f"{values:,} values")
    return values // size if size else None


def _mismatch(leaf: Leaf, found: str) -> DataError:
    return DataError(
        f"{leaf.key} is declared as {leaf.dtype}{list(leaf.shape)}, but has {found}",
        "Check that features.json belongs to this shard.",
    )


def _unzipped(cell: bytes, leaf: Leaf, limit: int) -> bytes:
    if leaf.encoding != "zlib":
        return cell
    stream = zlib.decompressobj()
    try:
        raw = stream.decompress(cell, limit + 1)
    except zlib.error as error:
        raise DataError(
            f"{leaf.key} does not unzip ({describe(error)})", "Write the dataset again."
        ) from error
    if len(raw) > limit:
        raise _mismatch(leaf, f"a step that unzips to more than the limit of {limit:,} bytes")
    if not stream.eof:
        raise DataError(f"{leaf.key} has a zipped step that is cut short", "Write the dataset again.")
    return raw


def _texts(texts: list[str]) -> Array:
    return np.array(texts, object)


def _text(cell: bytes) -> str:
    try:
        return cell.decode()
    except UnicodeDecodeError:
        return encode_info(cell)


def _strings(cells: Sequence[bytes], leaf: Leaf, size: int) -> Values:
    def take(start: int, stop: int) -> Array:
        texts = _texts(list(map(_text, cells[start * size : stop * size])))
        if not leaf.shape:
            return texts
        return _texts(list(map(encode_info, texts.reshape(stop - start, *leaf.shape).tolist())))

    count = _count(len(cells), size, leaf)
    return Values(count, sum(map(len, cells)) // (count or 1) + 4 * size, take)


def _varying(example: Example, leaf: Leaf, key: str) -> Values:
    """With more than one size unknown, each step's shape is stored beside its bytes."""
    has_shapes, axes = leaf.shape.count(-1) > 1, len(leaf.shape)
    cells = example.cells(f"{key}/value" if has_shapes else key)
    shapes = example.numbers(f"{key}/shape", "int64") if has_shapes else np.tile(leaf.shape, len(cells))
    if len(shapes) != axes * len(cells):
        raise _mismatch(leaf, "steps without a shape")

    def text(step: int) -> str:
        # JSON takes a Python object per number.
        raw = _unzipped(cells[step], leaf, MAX_CELL_BYTES // 32)
        try:
            return encode_info(_from_bytes(raw, leaf).reshape(shapes[step * axes : (step + 1) * axes]))
        except ValueError:
            raise _mismatch(leaf, f"a step of {len(raw):,} bytes") from None

    largest = max((len(_unzipped(cell, leaf, MAX_CELL_BYTES // 32)) for cell in cells), default=0)
    return Values(len(cells), 4 * largest, lambda start, stop: _texts(list(map(text, range(start, stop)))))


def _images(cells: Sequence[bytes], leaf: Leaf) -> Values:
    # A float image is its bytes, saved as the four channels of a PNG.
    is_float = leaf.dtype == "float32"

    def decoded(start: int, stop: int, shape: Any) -> Array:
        try:
            return decode_images(cells[start:stop], shape, "uint8" if is_float else leaf.dtype)
        except ImageError as error:
            raise DataError(error, place=f"{leaf.key}, image {start + error.index}") from error

    shape = leaf.shape
    if -1 in shape:
        found = (*decoded(0, 1, None).shape[1:], 1) if cells else (1, 1, 1)
        shape = tuple(found[axis] if size == -1 else size for axis, size in enumerate(shape))
    if is_float and shape[2:] not in ((), (1,)):
        raise _mismatch(leaf, "more channels than the one that a float image can hold")

    def take(start: int, stop: int) -> Array:
        if is_float:
            return decoded(start, stop, (*shape[:2], 4)).view("<f4").reshape(stop - start, *shape)
        return decoded(start, stop, shape)

    return Values(len(cells), math.prod(shape) * np.dtype(leaf.dtype).itemsize, take)
