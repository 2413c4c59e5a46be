"""Immutable copies of single values, cheap enough to take at every step, and arrays made from many."""

import itertools
import struct
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollbeam.episodes.coerce import cast
from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.spaces import DictOf, Space, Tensor, Text, TupleOf, named_members
from rollbeam.errors import DataError, describe

Freeze = Callable[[Any], Any]
# The common scalar dtypes, each with the Python type that it holds without rounding.
_PACKED = {"int64": int, "int32": int, "float64": float, "float32": None}


def as_array(value: Any, name: str) -> Array:
    """`value` as numpy sees it. A torch tensor may need gradients or be of a dtype that numpy lacks."""
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = value.float() if str(value.dtype) == "torch.bfloat16" else value
            return np.asarray(value.numpy())
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(
            f"{name} is not an array ({describe(error)})", "Give numbers of one shape."
        ) from error


def freezer(space: Space, name: str, slots: int | None = None, *, rounding: bool = True) -> Freeze:
    """A function that checks and copies one value of `space`, or with `slots` a batch of them.

    With `rounding`, floats wider than the space's are rounded, with a warning. Any other change of value
    is a `DataError`. Bounds are not checked.
    """
    if isinstance(space, DictOf | TupleOf):
        members: Any = space.members if isinstance(space, DictOf) else enumerate(space.members)
        parts = {
            key: freezer(member, f"{name}[{key!r}]", slots, rounding=rounding) for key, member in members
        }
        return _nest_freezer(space, name, parts)
    if isinstance(space, Text):
        return _text_freezer(space, name, slots)
    return _tensor_freezer(space, name, slots, rounding)


def thaw(space: Space, frozen: Sequence[Any], slots: int) -> Nest:
    """The rows of many frozen values, end to end."""
    if isinstance(space, DictOf | TupleOf):
        columns = zip(named_members(space), zip(*frozen, strict=True), strict=True)
        parts = {key: thaw(member, column, slots) for (key, member), column in columns}
        return parts if isinstance(space, DictOf) else tuple(parts.values())
    if isinstance(space, Text):
        return np.array(list(itertools.chain.from_iterable(frozen)), object)
    return np.frombuffer(b"".join(frozen), space.dtype).reshape(len(frozen) * slots, *space.shape)


def frozen_bytes(frozen: Any) -> int:
    return sum(map(frozen_bytes, frozen)) if isinstance(frozen, tuple) else len(frozen)


def _misfit(name: str, found: str, space: Space, slots: int | None = None) -> DataError:
    wanted = str(space) if slots is None else f"{space} for each of {slots} environments"
    return DataError(f"{name} is {found}, which does not fit {wanted}", "Correct the value or its space.")


def _nest_freezer(space: DictOf | TupleOf, name: str, parts: dict[Any, Freeze]) -> Freeze:
    def freeze(value: Any) -> tuple[Any, ...]:
        if isinstance(space, DictOf):
            fits = isinstance(value, Mapping) and value.keys() == parts.keys()
        else:
            ordered = isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0
            fits = ordered and len(value) == len(parts)
        if not fits:
            found = f"a dict of {list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
            raise _misfit(name, found, space)
        return tuple([part(value[key]) for key, part in parts.items()])

    return freeze


def _text_freezer(space: Text, name: str, slots: int | None) -> Freeze:
    def freeze(value: Any) -> tuple[str, ...]:
        batched = slots is not None and (isinstance(value, tuple | list) or getattr(value, "ndim", 0) == 1)
        texts = tuple(value) if batched else (value,)
        if len(texts) != (slots or 1) or not all(isinstance(text, str) for text in texts):
            raise _misfit(name, f"a {type(value).__name__}", space, slots)
        try:
            return tuple([text.encode().decode() for text in texts])
        except UnicodeError as error:
            raise _misfit(name, "text that is not valid Unicode", space, slots) from error

    return freeze


def _tensor_freezer(space: Tensor, name: str, slots: int | None, rounding: bool) -> Freeze:
    dtype, ndarray = np.dtype(space.dtype), np.ndarray
    shape = space.shape if slots is None else (slots, *space.shape)
    warned = False

    def convert(value: Any) -> bytes:
        nonlocal warned
        given = as_array(value, name)
        # Axes of length one are let go: loops often hand over a batch of one, and environments accept it.
        if given.dtype.kind not in "biuf" or given.squeeze().shape != tuple(n for n in shape if n != 1):
            raise _misfit(name, f"an array of {given.dtype} with shape {given.shape}", space, slots)
        if given.dtype == dtype:
            return given.tobytes()
        stored, changed = cast(given, dtype)
        if changed.any():
            _, lost = cast(given, dtype, rounding=rounding)
            if lost.any():
                raise _misfit(name, f"{given.dtype} with the value {given[lost][0]}", space, slots)
            if not warned:
                warned = True
                warnings.warn(
                    f"{name} is {given.dtype} but its space is {dtype}, so it is recorded rounded. "
                    "Declare a wider dtype to keep every digit.",
                    stacklevel=1,
                )
        return stored.tobytes()

    def freeze_array(value: Any) -> bytes:
        if type(value) is ndarray and value.dtype is dtype and value.shape == shape:
            return value.tobytes()
        return convert(value)

    # Numpy's own `tobytes` takes several times as long on a scalar.
    if shape or dtype.name not in _PACKED:
        return freeze_array
    pack, scalar = struct.Struct(dtype.char).pack, dtype.type
    builtin = _PACKED[dtype.name]

    def freeze_scalar(value: Any) -> bytes:
        if type(value) is scalar or type(value) is builtin:
            try:
                return pack(value)
            except struct.error:
                pass  # Out of range, which `convert` puts into words.
        return convert(value)

    return freeze_scalar
