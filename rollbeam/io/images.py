"""Which observations are pictures, judged by shape alone, and how their axes lie."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import DictOf, Space, Tensor, TupleOf, named_members

_SHORTEST_SIDE = 5


@dataclass(frozen=True)
class ImageLayout:
    """A tensor as `stack` pictures with `channels` each. Three channels are colour; others are grey."""

    stack: int
    height: int
    width: int
    channels: int
    channels_first: bool

    @classmethod
    def of(cls, space: Space) -> "ImageLayout | None":
        if not isinstance(space, Tensor) or not space.size:
            return None
        shape = [side for side in space.shape if side != 1]
        stack = shape.pop(0) if len(shape) == 4 else 1
        if len(shape) == 2:
            shape.append(1)
        if len(shape) != 3:
            return None
        first = shape[0] < shape[2] and shape[2] != 3
        channels = shape.pop(0 if first else 2)
        return cls(stack, shape[0], shape[1], channels, first) if min(shape) >= _SHORTEST_SIDE else None

    def pictures(self, values: Array) -> Array:
        """`[rows, pictures, height, width]`, with a last axis of 3 for colour."""
        sides = self.height, self.width
        if self.channels_first:
            planes = values.reshape(len(values), self.stack, self.channels, *sides)
        else:
            planes = np.moveaxis(values.reshape(len(values), self.stack, *sides, self.channels), -1, 2)
        return np.moveaxis(planes, 2, -1) if self.channels == 3 else planes.reshape(len(values), -1, *sides)


def named_leaves(name: str, space: Space) -> Iterator[tuple[str, Space]]:
    """Each leaf of a space with its dotted name, in the order of `nests.leaves`."""
    if isinstance(space, DictOf | TupleOf):
        for key, member in named_members(space):
            yield from named_leaves(f"{name}.{key}", member)
    else:
        yield name, space


def has_images(space: Space) -> bool:
    return any(ImageLayout.of(leaf) for _, leaf in named_leaves("", space))
