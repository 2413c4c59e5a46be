"""What the formats that keep one array for each column share: windows, flags and infos."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.infos import encode_info
from rollbeam.episodes.nests import Array, Nest
from rollbeam.errors import DataError

TASK_BYTES = 48 << 20
WINDOW_BYTES = 4 << 20
# What the id, step and flags of a row will take, however narrow its own columns are.
_ROW_OVERHEAD = 48
# What Python's own values become in a file, and so are written without a dtype.
_PLAIN = ("bool", "int64", "float64")


def rows_in(row_bytes: int, size: int = WINDOW_BYTES) -> int:
    """How many rows to read together."""
    return max(1, size // (row_bytes + _ROW_OVERHEAD))


def as_numbers(values: Array, name: str) -> Array:
    """One number per row, also from a column of shape (N, 1)."""
    if values.dtype.kind not in "biuf" or values.size != len(values):
        raise DataError(
            f"{name} holds {values.dtype} of shape {list(values.shape[1:])}", "Save one number per row."
        )
    return values.reshape(-1)


def as_flags(values: Array, name: str, first_row: int) -> Array:
    numbers = as_numbers(values, name)
    if numbers.dtype != bool and (odd := np.flatnonzero((numbers != 0) & (numbers != 1))).size:
        raise DataError(f"{name} is {numbers[odd[0]]} in row {first_row + odd[0]}", "Save flags as 0 or 1.")
    return np.asarray(numbers != 0)


def infos_column(columns: Nest, rows: int) -> pa.StringArray:
    """Each row in the encoding of `encode_info`. `columns` is nested dicts of arrays with `rows` rows."""
    if not isinstance(columns, dict):
        return _leaf(columns)
    if not columns:
        return pa.repeat("{}", rows)
    tagged = any(key.startswith("$") for key in columns)
    texts: list[str | pa.Array] = ['{"$dict":[' if tagged else "{"]
    for key, member in columns.items():
        name, values = json.dumps(key), infos_column(member, rows)
        texts += [f"[{name},", values, "]", ","] if tagged else [f"{name}:", values, ","]
    return _joined(*texts[:-1], "]}" if tagged else "}")


def _joined(*texts: str | pa.Array) -> pa.StringArray:
    return pc.binary_join_element_wise(*texts, "")


def _leaf(values: Array) -> pa.StringArray:
    if values.dtype.kind not in "biuf" or values.dtype.itemsize > 8:
        return pa.array([encode_info(value) for value in values], pa.string())
    dtype, numbers = values.dtype.name, _numbers(values.reshape(-1))
    if values.ndim == 1:
        return numbers if dtype in _PLAIN else _joined('{"$scalar":', numbers, f',"dtype":"{dtype}"}}')
    starts = pa.array(np.arange(len(values) + 1) * values[0].size, pa.int32())
    listed = pc.binary_join(pa.ListArray.from_arrays(starts, numbers), ",")
    shape = ",".join(map(str, values.shape[1:]))
    return _joined('{"$array":[', listed, f'],"dtype":"{dtype}","shape":[{shape}]}}')


def _numbers(flat: Array) -> pa.StringArray:
    if flat.dtype.kind != "f":
        return pa.array(flat.astype(flat.dtype.name, copy=False)).cast(pa.string())
    with np.errstate(invalid="ignore"):
        flat = flat.astype(np.float64, copy=False)
    texts = pa.array(flat).cast(pa.string())
    whole = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))  # Arrow writes 1.0 as 1, an integer in JSON.
    if whole.true_count:
        texts = pc.replace_with_mask(texts, whole, _joined(texts.filter(whole), ".0"))
    if not (finite := np.isfinite(flat)).all():
        texts = pc.if_else(finite, texts, _joined('{"$float":"', texts, '"}'))
    return texts
