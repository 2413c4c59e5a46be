"""Per-step Python values, from JSON or msgpack, stacked into a nest of arrays.

Each level of all the steps is handled at once, so no Python code runs per step.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.spaces import DictOf, Space, TupleOf
from rollbeam.errors import DataError
from rollbeam.io import limits
from rollbeam.io.formats.rllib.pickles import RESTORE, checked_shape
from rollbeam.io.formats.rllib.steps import concat_nests
from rollbeam.io.msgpack_arrays import check_plain, decode_array, is_encoded_array

_NUMBERS = {bool, int, float}
_SEQUENCES = {list, tuple}
_ARRAY_KEYS = (b"type", b"shape", b"data")


class Irregular(DataError):
    """Values that arrays of one shape cannot hold."""

    def __init__(self) -> None:
        super().__init__(
            "the values are missing or differ in kind or shape. Every step needs one of the same form."
        )


def stack(values: Sequence[Any], space: Space | None = None, depth: int = 0) -> Nest:
    """One or more values along a new first axis. `space` tells a tuple from a list of numbers."""
    limits.check_nesting(depth)
    kinds = set(map(type, values))
    if kinds <= _NUMBERS:
        return _numbers(values, kinds)
    if kinds == {str}:
        return np.array(values, object)
    if kinds == {dict} and all(map(operator.contains, values, itertools.repeat(b"nd"))):
        return _arrays(values)
    if kinds == {dict}:
        return _dicts(values, space, depth)
    if kinds <= _SEQUENCES:
        return _sequences(values, space, depth)
    if dict in kinds and len(kinds) > 1:  # An environment may mix numpy's values with Python's.
        return _in_turn(values, list(map(is_encoded_array, values)), space, depth)
    raise Irregular


def _in_turn(values: Sequence[Any], keys: Sequence[Any], space: Space | None, depth: int) -> Nest:
    """Stack the values of each key apart, then put them back in order with the widest dtype."""
    rows: dict[Any, list[int]] = {}
    for row, key in enumerate(keys):
        rows.setdefault(key, []).append(row)
    if len(rows) == 1:
        raise Irregular
    parts = [stack([values[row] for row in chosen], space, depth + 1) for chosen in rows.values()]
    if not all(isinstance(part, np.ndarray) for part in parts):
        raise Irregular
    return concat_nests(parts)[np.argsort(np.concatenate(list(rows.values())))]


def _numbers(values: Sequence[Any], kinds: set[type]) -> Array:
    for dtype in ("float64",) if float in kinds else ("int64", "uint64") if int in kinds else ("bool",):
        try:
            return np.array(values, dtype)
        except OverflowError:
            continue
    raise Irregular


def _dicts(values: Sequence[Any], space: Space | None, depth: int) -> Nest:
    keys = values[0].keys()
    if not all(map(operator.eq, map(dict.keys, values), itertools.repeat(keys))):
        raise Irregular
    members = dict(space.members) if isinstance(space, DictOf) else {}
    return {
        str(key): stack(list(map(operator.itemgetter(key), values)), members.get(str(key)), depth + 1)
        for key in keys
    }


def _sequences(values: Sequence[Any], space: Space | None, depth: int) -> Nest:
    length = len(values[0])
    if set(map(len, values)) != {length}:
        raise Irregular
    declared = isinstance(space, TupleOf) and len(space.members) == length
    if declared or not _is_tensor(values[0]):
        members = space.members if isinstance(space, TupleOf) and declared else [None] * length
        columns = zip(zip(*values, strict=True), members, strict=True)
        return tuple(stack(column, member, depth + 1) for column, member in columns)
    if not length:
        return np.zeros((len(values), 0))
    flat = stack(list(itertools.chain.from_iterable(values)), None, depth + 1)
    if not isinstance(flat, np.ndarray) or flat.dtype == object or flat.ndim > limits.MAX_AXES:
        raise Irregular
    return flat.reshape(len(values), length, *flat.shape[1:])


def _is_tensor(value: Sequence[Any]) -> bool:
    """Whether `value` is numbers in lists of equal length, to any depth."""
    while not (kinds := set(map(type, value))) <= _NUMBERS:
        if not kinds <= _SEQUENCES or len(set(map(len, value))) > 1:
            return False
        value = list(itertools.chain.from_iterable(value))
    return True


def _arrays(maps: Sequence[Any]) -> Array:
    """Encoded arrays of one dtype and shape are joined, and decoded as one."""
    fields: list[list[Any]] = [list(map(dict.get, maps, itertools.repeat(key))) for key in _ARRAY_KEYS]
    types, shapes, contents = fields
    if set(map(type, types)) != {str} or any(map(dict.get, maps, itertools.repeat(b"kind"))):
        for each in maps:
            check_plain(each)
    if len(set(types)) > 1:
        values: Array = _in_turn(maps, types, None, 0)
        return values
    dtype, distinct = check_plain(maps[0]), {shape or () for shape in set(shapes)}
    if len(distinct) > 1:
        raise Irregular
    shape = checked_shape(distinct.pop(), dtype.itemsize)
    if set(map(type, contents)) != {bytes} or set(map(len, contents)) != {dtype.itemsize * math.prod(shape)}:
        raise DataError(f"an array of {dtype} with shape {shape} has the wrong size", RESTORE)
    joined = {
        b"nd": True,
        b"type": types[0],
        b"shape": [len(maps) * math.prod(shape)],
        b"data": b"".join(contents),
    }
    values = decode_array(joined).reshape(len(maps), *shape)
    if dtype.kind == "b":  # numpy misbehaves on a boolean byte other than 0 or 1.
        return np.asarray(values.view(np.uint8) != 0)
    return np.asarray(values, object if dtype.kind == "U" else dtype.newbyteorder("="))


def decoded(value: Any, depth: int = 0) -> Any:
    """One msgpack value with numpy's values restored."""
    limits.check_nesting(depth)
    if is_encoded_array(value):
        stacked = _arrays([value])
        return stacked[0, ...] if value[b"nd"] else stacked[0]
    if type(value) is dict:
        return {key: decoded(member, depth + 1) for key, member in value.items()}
    if type(value) is tuple:
        return [decoded(member, depth + 1) for member in value]
    return value
