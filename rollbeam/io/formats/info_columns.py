"""Infos that a source keeps as a column per key, as our JSON text per step, without a loop over steps."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.infos import encode_info
from rollbeam.episodes.nests import Array, Nest

# What Python's own values become in a file, and so are written without a dtype.
_PLAIN = ("bool", "int64", "float64")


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
