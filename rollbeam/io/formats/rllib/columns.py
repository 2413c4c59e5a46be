"""A Parquet column of RLlib's rows as nested numpy arrays."""

import json
import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.errors import DataError
from rollbeam.io import limits
from rollbeam.io.formats.rllib.cells import (
    PATTERN,
    CellError,
    at_row,
    check_batch_size,
    is_packed,
    stack_cells,
)
from rollbeam.io.formats.rllib.pickles import checked_shape, load_arrays
from rollbeam.io.sources.contract import is_number

__all__ = [
    "EXPORTED_MARK",
    "CellError",
    "decode_column",
    "decoded_row_bytes",
    "is_pickled",
    "python_values",
    "without_nulls",
]

# On the `t` of exported rows. As a plain table, their rescaled actions would pass for the environment's.
EXPORTED_MARK = {b"rollbeam.export": b"rllib-rows"}
_PICKLED = "ray.data.arrow_pickled_object"
_RAY_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_VARIABLE_TENSOR = "ray.data.arrow_variable_shaped_tensor"
_ARROW_TENSOR = "arrow.fixed_shape_tensor"

_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


class _NotANest(Exception):
    """The column is sound, but arrays of one shape cannot hold it."""


def decode_column(field: pa.Field, column: pa.Array) -> Nest | pa.Array:
    """`column` as arrays with a leading row axis, in native byte order and perhaps read-only.

    Plain scalars and text come back as `column` itself. So do ragged values and those with nulls,
    unless they are packed or pickled. Strings inside a nest are object arrays.

    Raises:
        CellError: A cell is damaged, past a limit, or pickled in another form than the first.
    """
    with at_row(0):
        try:
            return _decode(field, column, 0)
        except _NotANest:
            return column


def decoded_row_bytes(field: pa.Field, column: pa.Array) -> int:
    """About how many bytes each row takes once decoded, judged by the first."""
    first = decode_column(field, column[:1])
    return sum(int(leaf.nbytes) for leaf in leaves(first)) if len(column) else 0


def is_pickled(field: pa.Field, column: pa.Array) -> bool:
    """Whether the cells are pickles, bare or packed."""
    return _extension(field, column)[0] == _PICKLED or _has_packed_cells(column)


def python_values(field: pa.Field, column: pa.Array) -> list[Any]:
    """Each cell as plain values and arrays, for columns whose cells need not be alike."""
    storage = column.storage if isinstance(column, pa.ExtensionArray) else column
    cells: list[Any] = storage.to_pylist(maps_as_pydicts="lossy")
    if _extension(field, column)[0] == _PICKLED:
        return [cell if cell is None else load_arrays(cell) for cell in cells]
    return cells


def without_nulls(value: Any) -> Any:
    """A struct has the keys of all its rows, and is null in those that a row did not have."""
    if not isinstance(value, dict):
        return value
    return {key: without_nulls(member) for key, member in value.items() if member is not None}


def _decode(field: pa.Field, column: pa.Array, depth: int) -> Nest:
    limits.check_nesting(depth)
    extension, metadata = _extension(field, column)
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if extension == _PICKLED or _has_packed_cells(column):
        return _decode_cells(column, are_packed=extension != _PICKLED)
    if column.null_count:
        raise _NotANest
    if extension in (*_RAY_TENSORS, _ARROW_TENSOR):
        return _decode_tensors(column, *_tensor_layout(extension, metadata))
    if extension == _VARIABLE_TENSOR:
        return _decode_variable_tensors(column)
    if pa.types.is_struct(column.type):
        members = zip(column.type, column.flatten(), strict=True)
        nest = {member.name: _decode(member, values, depth + 1) for member, values in members}
        if len(nest) != column.type.num_fields:
            raise _NotANest
        return nest
    if isinstance(column.type, _LISTS):
        return _decode_lists(column, depth)
    if not depth:
        raise _NotANest
    return np.asarray(column.to_numpy(zero_copy_only=False)) if column.type in _TEXT else _numbers(column)


def _extension(field: pa.Field, column: pa.Array) -> tuple[str, bytes]:
    """The extension's name and metadata. Arrow leaves them on the field unless the type is registered."""
    kind = column.type
    if isinstance(kind, pa.FixedShapeTensorType):
        return _ARROW_TENSOR, json.dumps({"shape": kind.shape, "permutation": kind.permutation}).encode()
    if isinstance(kind, pa.ExtensionType):
        return kind.extension_name, kind.__arrow_ext_serialize__()
    metadata = field.metadata or {}
    name = metadata.get(b"ARROW:extension:name", b"").decode(errors="replace")
    return name, metadata.get(b"ARROW:extension:metadata", b"")


def _has_packed_cells(column: pa.Array) -> bool:
    if pa.types.is_dictionary(column.type):
        return _has_packed_cells(column.dictionary)
    if column.type not in (*_TEXT, *_BINARY) or not len(column):
        return False
    cells = column.cast(pa.large_binary())
    # Any cell counts, or damage to the first would turn the whole column into text.
    return is_packed(cells[0].as_py()) or bool(pc.any(pc.match_substring_regex(cells, PATTERN)).as_py())


def _decode_cells(column: pa.Array, *, are_packed: bool) -> Nest:
    if not len(column):
        raise _NotANest
    is_dictionary = pa.types.is_dictionary(column.type)
    distinct = column.dictionary if is_dictionary else column
    if distinct.type not in (*_TEXT, *_BINARY):
        raise DataError(f"pickled cells are stored as {column.type}, not bytes", "Check the file for damage.")
    distinct = distinct.cast(pa.large_binary())
    lengths = pc.binary_length(distinct)
    if is_dictionary:
        lengths = lengths.take(column.indices)
    if lengths.null_count:
        raise CellError(
            "the cell is null, but the column's values are pickled",
            "Fill it in.",
            row=pc.index(lengths.is_null(), True).as_py(),
        )
    sizes = lengths.to_numpy()
    with at_row(int(sizes.argmax())):
        limits.check_size(int(sizes.max()), limits.MAX_CELL_BYTES, "the cell")
    check_batch_size(int(sizes.sum()))
    cells = distinct.take(column.indices) if is_dictionary else distinct
    return stack_cells(cells, are_packed=are_packed)


def _numbers(column: pa.Array) -> Array:
    if column.null_count or not is_number(column.type):
        raise _NotANest
    return np.asarray(column.to_numpy(zero_copy_only=False))


def _decode_lists(column: pa.Array, depth: int) -> Nest:
    lengths = pc.list_value_length(column).to_numpy()
    if not len(column) or (lengths != lengths[0]).any():
        raise _NotANest
    length = int(lengths[0])
    try:
        members = _decode(column.type.value_field, column.flatten(), depth + 1)
    except CellError as error:
        error.row //= max(length, 1)
        raise
    if any(leaf.dtype.kind == "O" or leaf.ndim > limits.MAX_AXES for leaf in leaves(members)):
        raise _NotANest
    return map_nest(lambda leaf: leaf.reshape(len(column), length, *leaf.shape[1:]), members)


def _tensor_layout(extension: str, metadata: bytes) -> tuple[tuple[int, ...], list[int]]:
    """The shape of a tensor in memory, and the order in which its axes are meant."""
    try:
        # Ray 2.49 to 2.54 pickled the shape.
        declared: Any = load_arrays(metadata) if metadata.startswith(b"\x80") else json.loads(metadata)
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"the tensor column's shape, {metadata[:40]!r}, cannot be read", "Check the file for damage."
        ) from error
    axes = None
    if extension == _ARROW_TENSOR and isinstance(declared, dict):
        declared, axes = declared.get("shape"), declared.get("permutation")
    shape = checked_shape(declared)
    in_order = list(range(len(shape)))
    if axes and not (
        isinstance(axes, list) and all(type(axis) is int for axis in axes) and sorted(axes) == in_order
    ):
        raise DataError("the tensor column's axes are not a permutation", "Check the file for damage.")
    return shape, axes or in_order


def _decode_tensors(column: pa.Array, shape: tuple[int, ...], axes: list[int]) -> Array:
    if not isinstance(column.type, _LISTS):
        raise DataError(f"tensors are stored as {column.type}, not as lists", "Check the file for damage.")
    lengths = pc.list_value_length(column).to_numpy()
    if len(wrong := np.flatnonzero(lengths != math.prod(shape))):
        raise CellError(
            f"a tensor of shape {shape} has {lengths[wrong[0]]} values",
            "Check the file for damage.",
            row=int(wrong[0]),
        )
    values = _numbers(column.flatten()).reshape(len(column), *shape)
    return values.transpose(0, *(axis + 1 for axis in axes))


def _decode_variable_tensors(column: pa.Array) -> Array:
    is_struct = pa.types.is_struct(column.type)
    parts = dict(zip(column.type.names, column.flatten(), strict=True)) if is_struct else {}
    if parts.keys() != {"data", "shape"} or not all(isinstance(part.type, _LISTS) for part in parts.values()):
        raise DataError(
            f"tensors are stored as {column.type}, not data and shape", "Check the file for damage."
        )
    if parts["data"].null_count or parts["shape"].null_count:
        raise _NotANest
    shapes = _decode_lists(parts["shape"], 0)
    if not isinstance(shapes, np.ndarray) or (shapes != shapes[0]).any():
        raise _NotANest
    shape = checked_shape(shapes[0].tolist())
    return _decode_tensors(parts["data"], shape, list(range(len(shape))))
