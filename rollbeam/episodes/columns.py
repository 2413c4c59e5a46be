"""Nested numpy arrays to Arrow columns and back, without copying where the layouts agree."""

import functools
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.coerce import cast
from rollbeam.episodes.nests import Array, Nest, leaves
from rollbeam.episodes.spaces import DictOf, Space, Tensor, Text, TupleOf, named_members
from rollbeam.errors import DataError, describe

# Parquet spends time on each list element, so large tensors are one cell of raw bytes instead.
# Vectors stay lists for longer because other tools can use them as they are.
_LONGEST_LISTED_VECTOR = 4096
LARGEST_LISTED_TENSOR = 256
# The system clears each page of a fresh array this large, which takes longer than filling it.
RECYCLED_BYTES = 1 << 20


# A column's name, and then those of the members that lead to one of its arrays.
Path: TypeAlias = tuple[str, ...]


def _is_raw(space: Tensor) -> bool:
    limit = _LONGEST_LISTED_VECTOR if len(space.shape) == 1 else LARGEST_LISTED_TENSOR
    return space.size > limit or np.dtype(space.dtype).itemsize > 8  # Arrow has no long double.


@functools.lru_cache(maxsize=1024)
def arrow_type(space: Space) -> pa.DataType:
    if isinstance(space, DictOf | TupleOf):
        fields = [(name, arrow_type(member)) for name, member in named_members(space)]
        return pa.struct(fields) if fields else pa.bool_()  # Parquet has no empty struct.
    if isinstance(space, Text):
        return pa.string()
    if _is_raw(space):
        return pa.large_binary()
    element = pa.from_numpy_dtype(np.dtype(space.dtype))
    return pa.list_(pa.field("element", element)) if space.shape else element


def encode(values: Nest, space: Space, rows: int, name: str) -> pa.Array:
    """The column for `rows` values of `space`, null in masked rows. It may share memory with `values`."""
    if np.ma.isMaskedArray(values):
        return _encode_masked(values, space, rows, name)
    if isinstance(space, DictOf | TupleOf):
        members = named_members(space)
        if not members:
            return pa.array(np.ones(rows, bool))
        children = [
            encode(part, member, rows, f"{name}.{key}")
            for part, (key, member) in zip(_parts(values, space, name), members, strict=True)
        ]
        mask = None
        if all(child.null_count for child in children):
            mask = functools.reduce(pc.and_, (child.is_null() for child in children))
        return pa.StructArray.from_arrays(children, fields=list(arrow_type(space)), mask=mask)
    if isinstance(space, Text):
        return _encode_text(values, rows, name)
    flat = _checked(values, space, rows, name).reshape(-1)
    if _is_raw(space):
        offsets = np.arange(rows + 1, dtype=np.int64) * (space.size * flat.itemsize)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(flat.view(np.uint8))]
        return pa.Array.from_buffers(pa.large_binary(), rows, buffers)
    if not space.shape:
        return pa.array(flat)
    starts = pa.array(np.arange(rows + 1, dtype=np.int64) * space.size, pa.int32())
    return pa.ListArray.from_arrays(starts, pa.array(flat), type=arrow_type(space))


def encode_overlapping(observations: Nest, space: Space, steps: int) -> tuple[pa.Array, pa.Array]:
    """`obs` and `new_obs` as views of one episode's `steps + 1` observations, which become read-only."""
    for leaf in leaves(observations):
        leaf.setflags(write=False)
    column = encode(observations, space, steps + 1, "obs")
    return column[:-1], column[1:]


def _encode_masked(values: Array, space: Space, rows: int, name: str) -> pa.Array:
    masks = np.ma.getmaskarray(values).reshape(len(values), -1)
    if (masks.any(axis=1) != (missing := np.asarray(masks.all(axis=1) & bool(masks.size)))).any():
        raise DataError("a row is masked only in part", "Mask whole rows, or fill the values in.", place=name)
    filled = np.ma.filled(values, "" if values.dtype.kind in "OUT" else 0)
    return with_nulls(encode(filled, space, rows, name), missing)


def _parts(values: Nest, space: DictOf | TupleOf, name: str) -> list[Nest]:
    if isinstance(space, DictOf):
        if isinstance(values, dict) and values.keys() == dict(space.members).keys():
            return [values[key] for key, _ in space.members]
    elif isinstance(values, tuple | list) and len(values) == len(space.members):
        return list(values)
    found = f"keys {list(values)}" if isinstance(values, dict) else f"a {type(values).__name__}"
    raise DataError(
        f"expected the members of {space}, found {found}", "Correct the values or the space.", place=name
    )


def _encode_text(values: Nest, rows: int, name: str) -> pa.Array:
    try:
        # Through a list: Arrow cuts numpy's fixed-width strings at the first NUL.
        column = pa.array(values.tolist() if isinstance(values, np.ndarray) else values, pa.string())
    except (pa.ArrowException, TypeError, UnicodeError) as error:
        raise DataError(f"expected one string per step ({describe(error)}).", place=name) from error
    if len(column) != rows:
        raise DataError(f"expected {rows} strings, found {len(column)}.", place=name)
    return column


def _checked(values: Nest, space: Tensor, rows: int, name: str) -> Array:
    array = np.asarray(values)
    if array.shape != (rows, *space.shape) or array.dtype.kind not in "biuf":
        raise DataError(
            f"expected {rows} values of {space}, found an array of {array.dtype} with shape {array.shape}",
            "Correct the values or the space.",
            place=name,
        )
    if array.dtype == space.dtype:
        return np.ascontiguousarray(array)
    stored, lost = cast(array, space.dtype)
    if lost.any():
        raise DataError(
            f"{array.dtype} values do not fit {space} without loss",
            "Cast them, or widen the space.",
            place=name,
        )
    return stored


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """As `np.empty`, but a large array comes from Arrow's allocator, which reuses its pages."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < RECYCLED_BYTES or dtype.kind not in "biuf":
        return np.empty(shape, dtype)
    return np.frombuffer(pa.allocate_buffer(nbytes), dtype).reshape(shape)


def with_nulls(column: pa.Array, missing: Array) -> pa.Array:
    """`column` with nulls in the rows where `missing` is true."""
    if not missing.any():
        return column
    return column.take(pa.array(np.arange(len(column)), mask=missing))


def leaf_columns(column: pa.Array, path: Path) -> Iterator[tuple[Path, pa.Array]]:
    """The arrays that the column at `path` is made of."""
    if not pa.types.is_struct(column.type):
        yield path, column
        return
    for name, member in zip(column.type.names, column.flatten(), strict=True):
        yield from leaf_columns(member, (*path, name))


def one_array(column: pa.ChunkedArray) -> pa.Array:
    """As `combine_chunks`, which copies even a single chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def is_known(column: pa.Array) -> Array:
    if not column.null_count:
        return np.ones(len(column), bool)
    return unpacked(column.is_valid())


def unpacked(flags: pa.BooleanArray) -> Array:
    """Flags without nulls as numpy's, which it unpacks many times faster than Arrow does."""
    if not len(flags):
        return np.zeros(0, bool)
    skipped, bit = divmod(flags.offset, 8)
    packed = np.frombuffer(flags.buffers()[1], np.uint8, offset=skipped)
    return np.unpackbits(packed, count=bit + len(flags), bitorder="little")[bit:].view(bool)


def decode(column: pa.Array, space: Space | None) -> Nest:
    """Numpy arrays for `column`, read-only where they share its memory.

    Null rows make the leaves masked arrays, over NaN where the dtype has it, so absent never reads as zero.
    Without a space, the Arrow type decides.
    """
    if isinstance(space, DictOf | TupleOf):
        members = named_members(space)
        children = dict(zip(column.type.names, column.flatten(), strict=True)) if members else {}
        parts = {key: decode(children[key], member) for key, member in members}
        return parts if isinstance(space, DictOf) else tuple(parts.values())
    if space is None and pa.types.is_struct(column.type):
        children = dict(zip(column.type.names, column.flatten(), strict=True))
        return {key: decode(child, None) for key, child in children.items()}
    if not column.null_count:
        return _decode_leaf(column, space)
    known = is_known(column)
    present = _decode_leaf(column.drop_null(), space)
    filler = {"f": np.nan, "O": None}.get(present.dtype.kind, 0)
    values = np.full((len(column), *present.shape[1:]), filler, present.dtype)
    values[known] = present
    mask = np.ones(values.shape, bool)
    mask[known] = False
    return np.ma.MaskedArray(values, mask)


def _decode_leaf(column: pa.Array, space: Tensor | Text | None) -> Array:
    if column.type == pa.bool_():
        return unpacked(column)
    if not isinstance(space, Tensor) or not (space.shape or _is_raw(space)):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    shape = (len(column), *space.shape)
    if not len(column):
        return np.empty(shape, space.dtype)
    if pa.types.is_large_binary(column.type):
        _, offsets, data = column.buffers()
        starts = np.frombuffer(offsets, np.int64, len(column) + 1, column.offset * 8)
        _check_cells(np.diff(starts), space.size * np.dtype(space.dtype).itemsize, space)
        return np.frombuffer(data, space.dtype, len(column) * space.size, int(starts[0])).reshape(shape)
    _check_cells(np.diff(column.offsets.to_numpy()), space.size, space)
    return np.asarray(column.flatten().to_numpy(zero_copy_only=False)).reshape(shape)


def _check_cells(sizes: Array, expected: int, space: Tensor) -> None:
    # One short cell would shift every later row.
    if (sizes != expected).any():
        raise DataError(
            f"a cell of {space} has length {sizes[sizes != expected][0]}, not {expected}",
            "The rows were changed without changing their space.",
        )


def misfit(column: pa.Array, space: Space) -> tuple[int, str] | None:
    """The first row whose cell cannot be a value of `space`, and the reason. It looks at no value."""
    if column.null_count == len(column):
        return None
    if isinstance(space, DictOf | TupleOf) and (members := named_members(space)):
        if pa.types.is_struct(column.type) and set(column.type.names) == dict(members).keys():
            children = dict(zip(column.type.names, column.flatten(), strict=True))
            return next(filter(None, (misfit(children[key], member) for key, member in members)), None)
    elif isinstance(space, Tensor) and space.shape and column.type == arrow_type(space):
        is_raw = _is_raw(space)
        kind = np.dtype(np.int64 if is_raw else np.int32)
        sizes = np.diff(
            np.frombuffer(column.buffers()[1], kind, len(column) + 1, column.offset * kind.itemsize)
        )
        expected = space.size * (np.dtype(space.dtype).itemsize if is_raw else 1)
        if (wrong := (sizes != expected) & is_known(column)).any():
            row = int(wrong.argmax())
            return row, f"a cell of {space} has length {sizes[row]}, not {expected}"
        if not is_raw and column.values.null_count and (values := column.flatten()).null_count:
            row = np.flatnonzero(is_known(column))[int(is_known(values).argmin()) // space.size]
            return int(row), f"a cell of {space} has a null in it"
    return None if column.type == arrow_type(space) else (0, f"cells of {space} cannot be {column.type}")


def same_bytes(left: pa.Array, right: pa.Array, space: Space) -> Array:
    """Per row, whether both columns hold a value and the two are identical bit for bit."""
    same = is_known(left) & is_known(right)
    if not same.all():
        rows = pa.array(same)
        same[same.copy()] = same_bytes(left.filter(rows), right.filter(rows), space)
    elif isinstance(space, DictOf | TupleOf):
        for name, member in named_members(space):
            same &= same_bytes(left.field(name), right.field(name), member)
    elif isinstance(space, Text) or _is_raw(space):
        same &= pc.equal(left, right).to_numpy(zero_copy_only=False)
    elif len(left) and space.size:
        # As opaque cells, so that NaN equals itself and -0.0 differs from 0.0.
        cell = np.dtype((np.void, space.size * np.dtype(space.dtype).itemsize))
        ours, theirs = (_decode_leaf(side, space).reshape(-1).view(cell) for side in (left, right))
        same &= ours == theirs
    return same
