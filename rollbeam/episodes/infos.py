"""A step's `info` as strict JSON, and back. What JSON lacks is an object with a key that starts with `$`."""

import base64
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollbeam.errors import DataError, describe

_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def encode_info(info: Any) -> str:
    return _ENCODER.encode(to_json_value(info))


def decode_info(text: str) -> Any:
    """The info in a cell of the `infos` column. It builds plain values and arrays, and runs no code."""
    try:
        return json.loads(text, object_hook=_untagged)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise DataError(
            f"{text[:60]!r} is not an encoded info ({describe(error)})", "Read it with json.loads instead."
        ) from error


def to_json_value(value: Any, unknown: Callable[[Any], Any] = repr, _inside: tuple[int, ...] = ()) -> Any:
    """`value` in JSON's own types. `unknown` gives the stand-in for an object that has no encoding."""
    if isinstance(value, np.ndarray | np.generic):  # First, because numpy's float64 is also a float.
        return _from_numpy(value, unknown, _inside)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": str(float(value))}
    if isinstance(value, bytes | bytearray):
        return {"$bytes": base64.b64encode(value).decode()}
    if not isinstance(value, Mapping | list | tuple):
        return unknown(value)
    if id(value) in _inside:
        return "..."
    inside = (*_inside, id(value))
    if not isinstance(value, Mapping):
        members = [to_json_value(member, unknown, inside) for member in value]
        return members if isinstance(value, list) else {"$tuple": members}
    if all(isinstance(key, str) and not key.startswith("$") for key in value):
        return {key: to_json_value(member, unknown, inside) for key, member in value.items()}
    return {"$dict": [to_json_value(list(pair), unknown, inside) for pair in value.items()]}


def _from_numpy(value: Any, unknown: Callable[[Any], Any], inside: tuple[int, ...]) -> Any:
    array = np.asarray(value)
    kind, size = array.dtype.kind, array.dtype.itemsize
    if kind in "VT" or isinstance(value, np.ma.MaskedArray) or id(value) in inside:
        return unknown(value)
    dtype = array.dtype.name if kind in "biufO" else array.dtype.str
    if kind in "biuU" or (kind == "f" and size <= 8 and np.isfinite(array).all()):
        data = array.ravel().tolist()
    elif kind == "O" or (kind == "f" and size <= 8):
        data = to_json_value(array.ravel().tolist(), unknown, (*inside, id(value)))
    else:
        data, dtype = base64.b64encode(array.tobytes()).decode(), array.dtype.str
    if isinstance(value, np.generic):
        return {"$scalar": data[0] if isinstance(data, list) else [data], "dtype": dtype}
    return {"$array": data, "dtype": dtype, "shape": list(array.shape)}


def _untagged(found: dict[str, Any]) -> Any:
    if "$array" in found:
        return _to_array(found["$array"], found["dtype"]).reshape(found["shape"])
    if "$scalar" in found:
        data = found["$scalar"]
        return _to_array(data[0] if isinstance(data, list) else [data], found["dtype"])[0]
    if "$float" in found:
        return float(found["$float"])
    if "$bytes" in found:
        return base64.b64decode(found["$bytes"], validate=True)
    if "$tuple" in found:
        return tuple(found["$tuple"])
    return dict(found["$dict"]) if "$dict" in found else found


def _to_array(data: str | list[Any], dtype: str) -> Any:
    if isinstance(data, str):
        raw = base64.b64decode(data, validate=True)
        return np.frombuffer(raw, dtype).copy() if np.dtype(dtype).itemsize else np.zeros(1, dtype)
    return np.fromiter(data, object, len(data)) if dtype == "object" else np.array(data, dtype)


def slot_info(infos: Any, slot: int, slots: int) -> Any:
    """One slot's part of a vector environment's infos, in which `_key` marks the slots that have `key`."""
    if not isinstance(infos, Mapping):
        return infos[slot]  # Gymnasium's DictInfoToList wrapper gives a list.
    info = {}
    for key, values in infos.items():
        mask = infos.get(f"_{key}")
        if _is_mask(key, infos) or (mask is not None and not mask[slot]):
            continue
        if isinstance(values, Mapping):
            info[key] = slot_info(values, slot, slots)
        else:
            batched = isinstance(values, list | tuple) or np.ndim(values) > 0
            info[key] = values[slot] if batched and len(values) == slots else values
    return info


def _is_mask(key: Any, infos: Mapping[Any, Any]) -> bool:
    if not isinstance(key, str) or not key.startswith("_"):
        return False
    return key[1:] in infos or any(str(other) == key[1:] for other in infos)
