"""Nests: dicts and tuples, to any depth, whose leaves are arrays with a leading row axis."""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Nest: TypeAlias = Any


def map_nest(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Apply `function` to each leaf of `nest` and the matching leaves of `others`."""
    if isinstance(nest, dict):
        return {key: map_nest(function, nest[key], *(other[key] for other in others)) for key in nest}
    if isinstance(nest, tuple):
        return tuple(map_nest(function, *members) for members in zip(nest, *others, strict=True))
    return function(nest, *others)


def leaves(nest: Nest) -> Iterator[Any]:
    if isinstance(nest, dict | tuple):
        for member in nest.values() if isinstance(nest, dict) else nest:
            yield from leaves(member)
    else:
        yield nest


def natural_key(text: str) -> list[str | int]:
    """Sorts `file-2` before `file-10`."""
    return [
        int(piece) if i % 2 else piece
        for i, piece in enumerate(re.split(r"(?<![0-9])([0-9]{1,18})(?![0-9])", text))
    ]
