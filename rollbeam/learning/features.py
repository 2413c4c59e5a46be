"""How the leaves of a space become a network's input."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollbeam.acting.space_leaves import flat, one_hot_codes, split, value_counts
from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.spaces import Discrete, MultiDiscrete, Space, Tensor, leaf_spaces
from rollbeam.errors import UsageError

MAX_VECTOR_WIDTH = 100_000
_SMALLEST_IMAGE_SIDE = 8


@dataclass(frozen=True, eq=False)
class InputLeaf:
    """One leaf. It is an image, a choice that is one-hot encoded, or plain numbers."""

    path: str
    leaf: Tensor

    @property
    def is_choice(self) -> bool:
        return isinstance(self.leaf, Discrete | MultiDiscrete)

    @property
    def channels_last(self) -> bool:
        shape = self.leaf.shape
        return len(shape) == 3 and shape[2] < shape[0]

    @property
    def image_shape(self) -> tuple[int, ...] | None:
        """Channels, height and width, if it is an image. One with two axes must hold bytes."""
        shape = self.leaf.shape
        if len(shape) == 2 and self.leaf.dtype == "uint8":
            shape = (1, *shape)
        if len(shape) != 3 or self.is_choice:
            return None
        shape = (shape[2], *shape[:2]) if self.channels_last else shape
        return shape if min(shape[1:]) >= _SMALLEST_IMAGE_SIDE else None

    @property
    def pixel_scale(self) -> float:
        return 1 / 255 if self.leaf.dtype == "uint8" else 1.0

    @property
    def width(self) -> int:
        return sum(value_counts(self.leaf)) if self.is_choice else self.leaf.size


class Inputs(NamedTuple):
    vectors: Array  # [rows, width] float32
    images: tuple[Array, ...]  # Each [rows, channels, height, width], not yet scaled.

    def take(self, rows: Array | slice) -> "Inputs":
        return Inputs(self.vectors[rows], tuple(image[rows] for image in self.images))


class Features:
    def __init__(self, space: Space, role: str = "observation") -> None:
        self.space = space
        self.members = []
        for path, leaf in leaf_spaces(space):
            if not isinstance(leaf, Tensor):
                raise UsageError(
                    f"the {role} holds {leaf}, which a network cannot take", "Encode it as numbers."
                )
            self.members.append(InputLeaf(path, leaf))
        self.images = [member for member in self.members if member.image_shape]
        self.vectors = [member for member in self.members if not member.image_shape]
        self.width = sum(member.width for member in self.vectors)
        if self.width > MAX_VECTOR_WIDTH or not (self.width or self.images):
            raise UsageError(
                f"the {role} {space} makes {self.width:,} inputs, and a network takes 1 to "
                f"{MAX_VECTOR_WIDTH:,}",
                "Encode it in another way.",
            )
        self._codes = {member: one_hot_codes(member.leaf) for member in self.vectors if member.is_choice}

    @property
    def is_numeric(self) -> Array:
        """Per column of the vectors, whether it is a plain number and not one-hot."""
        return np.repeat([not member.is_choice for member in self.vectors], [m.width for m in self.vectors])

    def of(self, values: Nest) -> Inputs:
        found = dict(zip(self.members, map(np.asarray, split(values, self.space)), strict=True))
        rows = len(found[self.members[0]])
        vectors, start = np.empty((rows, self.width), np.float32), 0
        for member in self.vectors:
            part = flat(found[member])
            if member.is_choice:
                elements, codes = self._codes[member]
                part = part[:, elements] == codes
            vectors[:, start : start + part.shape[1]] = part
            start += part.shape[1]
        images = (
            np.moveaxis(found[m], 3, 1) if m.channels_last else found[m].reshape(rows, *m.image_shape or ())
            for m in self.images
        )
        return Inputs(vectors, tuple(images))
