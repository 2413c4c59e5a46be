"""Compact, hashable descriptions of what a column holds, with a JSON form for footers and commits."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rollbeam.episodes.nests import Array, Nest
from rollbeam.errors import DataError


@dataclass(frozen=True)
class Tensor:
    """Numbers of one dtype and shape. Used bare, it is a space that the source did not declare."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape) if self.shape else ''}"


@dataclass(frozen=True)
class Box(Tensor):
    """Numbers with bounds, as in Gymnasium.

    `low` and `high` are flat, or one number each when all elements share it.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]

    def bounds(self) -> tuple[Array, Array]:
        return _spread(self.low, self), _spread(self.high, self)

    def __str__(self) -> str:
        return f"Box({min(self.low, default=0):g}, {max(self.high, default=0):g}, {super().__str__()})"


@dataclass(frozen=True)
class Discrete(Tensor):
    n: int
    start: int = 0

    def __str__(self) -> str:
        return f"Discrete({self.n}, start={self.start})" if self.start else f"Discrete({self.n})"


@dataclass(frozen=True)
class MultiDiscrete(Tensor):
    """Several choices, as in Gymnasium. `nvec` and `start` are flat, one number per element."""

    nvec: tuple[int, ...]
    start: tuple[int, ...]

    def __str__(self) -> str:
        return f"MultiDiscrete({list(self.nvec)})"


@dataclass(frozen=True)
class MultiBinary(Tensor):
    def __str__(self) -> str:
        return f"MultiBinary({list(self.shape)})"


@dataclass(frozen=True)
class Text:
    """Strings, held in object arrays. `max_length` is None when the source did not declare the space."""

    min_length: int = 0
    max_length: int | None = None
    charset: str = ""

    def __str__(self) -> str:
        return "text" if self.max_length is None else f"Text({self.min_length}, {self.max_length})"


@dataclass(frozen=True)
class DictOf:
    members: tuple[tuple[str, "Space"], ...]

    def __str__(self) -> str:
        return "Dict(" + ", ".join(f"{key}: {member}" for key, member in self.members) + ")"


@dataclass(frozen=True)
class TupleOf:
    members: tuple["Space", ...]

    def __str__(self) -> str:
        return "Tuple(" + ", ".join(map(str, self.members)) + ")"


Space: TypeAlias = Tensor | Text | DictOf | TupleOf

_LEAF_KINDS: dict[str, type[Tensor | Text]] = {
    "tensor": Tensor,
    "box": Box,
    "discrete": Discrete,
    "multi_discrete": MultiDiscrete,
    "multi_binary": MultiBinary,
    "text": Text,
}
_KIND_NAMES = {kind: name for name, kind in _LEAF_KINDS.items()}


def _spread(bound: tuple[float, ...], box: Box) -> Array:
    values = np.array(bound, box.dtype)
    return np.full(box.shape, values[0]) if len(bound) == 1 else values.reshape(box.shape)


def make_box(dtype: Any, shape: tuple[int, ...], low: Any, high: Any) -> Box:
    """A Box from bounds given as numbers or arrays."""

    def compact(bound: Any) -> tuple[float, ...]:
        flat = np.asarray(bound).ravel()
        if flat.dtype == np.longdouble:
            flat = flat.astype(np.float64)
        return tuple((flat[:1] if (flat == flat[:1]).all() else flat).tolist())

    return Box(np.dtype(dtype).name, tuple(map(int, shape)), compact(low), compact(high))


def named_members(space: DictOf | TupleOf) -> tuple[tuple[str, Space], ...]:
    """Members under the names that their struct fields have."""
    if isinstance(space, DictOf):
        return space.members
    return tuple((str(position), member) for position, member in enumerate(space.members))


def leaf_spaces(space: Space, path: str = "") -> list[tuple[str, Tensor | Text]]:
    """Each leaf with its dotted path. The path of a space that is not nested is empty."""
    if not isinstance(space, DictOf | TupleOf):
        return [(path, space)]
    return [
        leaf
        for name, member in named_members(space)
        for leaf in leaf_spaces(member, f"{path}.{name}" if path else name)
    ]


def space_of(values: Nest) -> Space:
    """The undeclared space of a batch: dtypes and shapes only, never bounds guessed from the values."""
    if isinstance(values, dict):
        return DictOf(tuple((str(key), space_of(member)) for key, member in values.items()))
    if isinstance(values, tuple):
        return TupleOf(tuple(map(space_of, values)))
    array = np.asarray(values)
    if array.dtype.kind in "biuf":
        return Tensor(array.dtype.name, array.shape[1:])
    if array.dtype.kind in "OUT" and array.ndim == 1:
        return Text()
    raise DataError(
        f"values of dtype {array.dtype} and shape {array.shape[1:]} cannot be stored",
        "Use numbers, booleans, one string per step, or dicts and tuples of those.",
    )


def undeclared(space: Space) -> Space:
    """`space` reduced to what decides how it is stored."""
    if isinstance(space, DictOf):
        members = sorted(space.members, key=lambda member: member[0])
        return DictOf(tuple((key, undeclared(member)) for key, member in members))
    if isinstance(space, TupleOf):
        return TupleOf(tuple(map(undeclared, space.members)))
    return Text() if isinstance(space, Text) else Tensor(space.dtype, space.shape)


def same_values(left: Space, right: Space) -> bool:
    """Whether two spaces are stored alike and agree wherever both are declared."""
    if isinstance(left, DictOf | TupleOf) and isinstance(right, DictOf | TupleOf):
        ours, theirs = dict(named_members(left)), dict(named_members(right))
        return (
            type(left) is type(right)
            and ours.keys() == theirs.keys()
            and all(same_values(member, theirs[key]) for key, member in ours.items())
        )
    return left == right or left == undeclared(right) or right == undeclared(left)


def row_bytes(space: Space) -> int:
    """Roughly what one value takes in memory."""
    if isinstance(space, DictOf | TupleOf):
        return sum(row_bytes(member) for _, member in named_members(space))
    if isinstance(space, Text):
        return min(space.max_length or 64, 1024)
    return space.size * np.dtype(space.dtype).itemsize


def space_to_json(space: Space) -> dict[str, Any]:
    if isinstance(space, DictOf):
        return {"kind": "dict", "members": {key: space_to_json(member) for key, member in space.members}}
    if isinstance(space, TupleOf):
        return {"kind": "tuple", "members": [space_to_json(member) for member in space.members]}
    fields = {field.name: getattr(space, field.name) for field in dataclasses.fields(space)}
    if isinstance(space, Box):
        for side in ("low", "high"):  # Strict JSON has no infinity.
            fields[side] = [bound if math.isfinite(bound) else str(bound) for bound in fields[side]]
    return {"kind": _KIND_NAMES[type(space)], **fields}


def space_from_json(document: dict[str, Any]) -> Space:
    fields = dict(document)
    kind = fields.pop("kind")
    if kind == "dict":
        return DictOf(tuple((key, space_from_json(member)) for key, member in fields["members"].items()))
    if kind == "tuple":
        return TupleOf(tuple(map(space_from_json, fields["members"])))
    for name, value in fields.items():
        if isinstance(value, list | tuple):
            fields[name] = tuple(float(item) if isinstance(item, str) else item for item in value)
    if kind != "text" and np.dtype(fields["dtype"]).kind not in "biuf":
        raise ValueError(f"{fields['dtype']} is not a numeric dtype")
    return _LEAF_KINDS[kind](**fields)
