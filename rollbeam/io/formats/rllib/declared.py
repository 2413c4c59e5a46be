"""The spaces that RLlib stores beside an episode's values."""

import base64
import functools
import io
import math
import warnings
import zlib
from tokenize import TokenError
from typing import Any

import numpy as np

from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.spaces import (
    Box,
    DictOf,
    Discrete,
    MultiBinary,
    MultiDiscrete,
    Space,
    Tensor,
    Text,
    TupleOf,
    make_box,
    space_of,
)
from rollbeam.errors import DataError, describe
from rollbeam.io import limits
from rollbeam.io.formats.rllib.pickles import RESTORE, checked_shape
from rollbeam.io.formats.rllib.values import decoded

# The bounds of one observation. A 4K colour frame of float32 has 100 MB.
MAX_BOUNDS_BYTES = 128 << 20
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}


def declared_space(stored: Any) -> Space | None:
    """The space that a chunk declares. None if it has none, or one of a kind that has no fixed columns."""
    try:
        return _space(decoded(stored))
    except DataError:
        raise
    except (LookupError, ValueError, TypeError, AttributeError, SyntaxError, TokenError, zlib.error) as error:
        raise DataError(f"the declared space is damaged ({describe(error)[:200]})", RESTORE) from error


def _space(stored: Any) -> Space | None:
    match stored and stored["space"]:
        case "box":
            return _box(stored["dtype"], checked_shape(stored["shape"]), stored["low"], stored["high"])
        case "discrete":
            return Discrete("int64", (), int(stored["n"]), int(stored.get("start", 0)))
        case "multi-discrete":
            nvec = _load_npy(stored["nvec"])
            sizes = tuple(map(int, nvec.ravel().tolist()))
            return MultiDiscrete(_numeric(stored["dtype"]).name, nvec.shape, sizes, (0,) * nvec.size)
        case "multi-binary":
            return MultiBinary("int8", checked_shape(np.atleast_1d(stored["n"]).tolist()))
        case "text":
            charset = "".join(sorted(stored["charset"]))
            return Text(int(stored["min_length"]), int(stored["max_length"]), charset)
        case "tuple":
            parts = [part for part in map(_space, stored["spaces"]) if part is not None]
            return TupleOf(tuple(parts)) if len(parts) == len(stored["spaces"]) else None
        case "dict":
            named = [(str(key), _space(member)) for key, member in stored["spaces"].items()]
            members = tuple((key, member) for key, member in named if member is not None)
            return DictOf(members) if len(members) == len(named) else None
    return None


@functools.lru_cache(maxsize=64)
def _box(dtype: str, shape: tuple[int, ...], low: str, high: str) -> Box:
    bounds = _load_npy(low), _load_npy(high)
    if any(bound.shape not in ((), shape) or np.isnan(bound).any() for bound in bounds):
        raise ValueError(f"the bounds are not numbers of shape {shape}")
    return make_box(_numeric(dtype), shape, *bounds)


def _numeric(name: Any) -> np.dtype[Any]:
    with warnings.catch_warnings(action="ignore"):
        dtype: np.dtype[Any] = np.dtype(name)
    if dtype.kind not in "biuf":
        raise ValueError(f"{dtype} is not a numeric dtype, and is never loaded")
    return dtype


def _load_npy(text: str) -> Array:
    content = zlib.decompressobj().decompress(base64.b64decode(text, validate=True), MAX_BOUNDS_BYTES + 1)
    limits.check_size(len(content), MAX_BOUNDS_BYTES, "the start of a space's bounds")
    stream = io.BytesIO(content)
    with warnings.catch_warnings(action="ignore"):
        shape, fortran, dtype = _HEADER_READERS[np.lib.format.read_magic(stream)](stream)
    flat = np.frombuffer(content, _numeric(dtype), math.prod(checked_shape(shape)), stream.tell())
    return flat.reshape(shape, order="F" if fortran else "C")


def fitted(space: Space | None, values: Nest) -> Space | None:
    """`space` if it describes `values`, which it does not once a connector has reshaped them.

    Environments often declare float32 and return float64. The Box then takes the values' dtype.
    """
    if isinstance(space, DictOf):
        if not isinstance(values, dict) or values.keys() != dict(space.members).keys():
            return None
        named = [(key, fitted(member, values[key])) for key, member in space.members]
        members = tuple((key, member) for key, member in named if member is not None)
        return DictOf(members) if len(members) == len(named) else None
    if isinstance(space, TupleOf):
        if not isinstance(values, tuple) or len(values) != len(space.members):
            return None
        parts = tuple(part for part in map(fitted, space.members, values) if part is not None)
        return TupleOf(parts) if len(parts) == len(values) else None
    found = space_of(values)
    if not isinstance(space, Tensor):
        return space if isinstance(found, Text) else None
    if not isinstance(found, Tensor) or found.shape != space.shape:
        return None
    if values.dtype.kind != "f" or np.can_cast(values.dtype, space.dtype):
        return space
    if isinstance(space, Box) and np.dtype(space.dtype).kind == "f":
        return Box(found.dtype, space.shape, space.low, space.high)
    return None
