"""A nested space as a flat list of leaves, always in the order in which the space lists its members."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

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
    leaf_spaces,
)
from rollbeam.errors import option

Leaf: TypeAlias = Tensor | Text


def split(values: Nest, space: Space) -> list[Any]:
    """The leaves of `values` in the space's order, whatever the order of its dicts."""
    if isinstance(space, DictOf):
        return [leaf for key, member in space.members for leaf in split(values[key], member)]
    if isinstance(space, TupleOf):
        pairs = zip(values, space.members, strict=True)
        return [leaf for part, member in pairs for leaf in split(part, member)]
    return [values]


def assemble(parts: Iterable[Any], space: Space) -> Nest:
    """The inverse of `split`."""
    remaining: Iterator[Any] = iter(parts)
    if isinstance(space, DictOf):
        return {key: assemble(remaining, member) for key, member in space.members}
    if isinstance(space, TupleOf):
        return tuple(assemble(remaining, member) for member in space.members)
    return next(remaining)


def is_declared(leaf: Leaf) -> bool:
    return leaf.max_length is not None if isinstance(leaf, Text) else type(leaf) is not Tensor


def is_continuous(leaf: Leaf) -> bool:
    return isinstance(leaf, Tensor) and np.dtype(leaf.dtype).kind == "f"


def integer_range(leaf: Tensor) -> tuple[Array, Array]:
    """The least and greatest value of each element of a leaf of integers or booleans, flat."""
    low: Any
    high: Any
    if isinstance(leaf, Discrete):
        low, high = leaf.start, leaf.start + leaf.n - 1
    elif isinstance(leaf, MultiDiscrete):
        low, high = leaf.start, [start + n - 1 for start, n in zip(leaf.start, leaf.nvec, strict=True)]
    elif isinstance(leaf, Box):
        low, high = leaf.low, leaf.high
    elif isinstance(leaf, MultiBinary) or leaf.dtype == "bool":
        low, high = 0, 1
    else:
        low, high = np.iinfo(leaf.dtype).min, np.iinfo(leaf.dtype).max
    return np.full(leaf.size, np.array(low, leaf.dtype)), np.full(leaf.size, np.array(high, leaf.dtype))


def value_counts(leaf: Tensor) -> list[int]:
    """How many values each element can take, as Python integers because int64 has 2**64."""
    low, high = integer_range(leaf)
    return [top - bottom + 1 for bottom, top in zip(low.tolist(), high.tolist(), strict=True)]


def one_hot_codes(leaf: Tensor) -> tuple[Array, Array]:
    """For each one-hot column, the element that it looks at and the value that sets it."""
    counts, starts = value_counts(leaf), integer_range(leaf)[0].tolist()
    values = [np.arange(start, start + count) for start, count in zip(starts, counts, strict=True)]
    return np.repeat(np.arange(len(counts)), counts), np.concatenate(values)


def zeros(space: Space, rows: int) -> Nest:
    parts = (
        np.full(rows, "", object) if isinstance(leaf, Text) else np.zeros((rows, *leaf.shape), leaf.dtype)
        for _, leaf in leaf_spaces(space)
    )
    return assemble(parts, space)


def flat(values: Array) -> Array:
    """One vector per row."""
    return values.reshape(len(values), -1)


def declare_spaces() -> str:
    return f"Name the environment with {option('spaces', 'ENV')}."
