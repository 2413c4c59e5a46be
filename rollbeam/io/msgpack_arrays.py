"""Arrays in msgpack, through msgpack-numpy. That library pickles objects, so it is never shown any."""

import math
import re
from collections.abc import Mapping
from typing import Any

import msgpack_numpy
import numpy as np

from rollbeam.errors import DataError
from rollbeam.io.limits import MAX_AXES

_PLAIN_DTYPE = re.compile(r"[<>|=](b1|[iu][1248]|f(2|4|8|16)|U[1-9]\d{0,6})")


def is_encoded_array(value: Any) -> bool:
    return type(value) is dict and b"nd" in value


def encode_array(value: Any) -> Any:
    """For msgpack's `default`: the map for an array or a scalar of numbers, booleans or fixed-width text."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "biufU":
        raise TypeError(f"{type(value).__name__} is not a numpy value of numbers or text")
    return msgpack_numpy.encode(np.asarray(value) if isinstance(value, np.ndarray) else value)


def check_plain(encoded: Mapping[bytes, Any]) -> np.dtype[Any]:
    """The dtype of an encoded array, unless decoding it could run code."""
    dtype = encoded.get(b"type")
    if encoded.get(b"kind") or not (isinstance(dtype, str) and _PLAIN_DTYPE.fullmatch(dtype)):
        raise DataError(
            f"it holds an array of objects or records (dtype {dtype!r:.40}). msgpack-numpy pickles objects, "
            "and pickles are never loaded",
            "Use numbers, text, and dicts and tuples of those.",
        )
    return np.dtype(dtype)


def decode_array(encoded: Mapping[bytes, Any]) -> Any:
    """The array, which shares the map's bytes. A scalar comes as an array with no axes.

    Raises:
        DataError: It holds objects or records.
        ValueError: Its shape and its bytes do not agree.
    """
    dtype, data = check_plain(encoded), encoded.get(b"data")
    shape = encoded.get(b"shape") if encoded[b"nd"] else ()
    if (
        not isinstance(shape, list | tuple)
        or len(shape) > MAX_AXES
        or any(type(n) is not int or n < 0 for n in shape)
    ):
        raise ValueError("an array's shape is not a list of sizes")
    # The library takes too many bytes as readily as the right number, and numpy does not check text.
    if type(data) is not bytes or len(data) != dtype.itemsize * math.prod(shape):
        raise ValueError(f"an array of {dtype} with shape {tuple(shape)} has the wrong size")
    if dtype.kind == "U":
        data.decode("utf-32-be" if dtype.str[0] == ">" else "utf-32-le")
    return msgpack_numpy.decode({b"nd": True, b"type": dtype.str, b"shape": shape, b"data": data})
