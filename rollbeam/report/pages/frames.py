"""Observations that are images, as small pictures for a page."""

import io
import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Space, Tensor
from rollbeam.report.pages.rendering import data_uri, number

_SHORTEST_SIDE, _LONGEST_SIDE = 5, 256
_MOST_PICTURES = 4
# Bytes that all lie below this are codes, such as a grid world's, and would show as black.
_DARKEST_PICTURE = 32
# A frame that takes more than this as PNG is shown as JPEG.
_LOSSLESS_BYTES = 24_000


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

    @property
    def count(self) -> int:
        return self.stack * (1 if self.channels == 3 else self.channels)

    def pictures(self, frame: Array) -> Array:
        """One step's value as `[pictures, height, width]`, with a last axis of 3 for colour."""
        sides = self.height, self.width
        if self.channels_first:
            planes = frame.reshape(self.stack, self.channels, *sides)
        else:
            planes = np.moveaxis(frame.reshape(self.stack, *sides, self.channels), -1, 1)
        return np.moveaxis(planes, 1, -1) if self.channels == 3 else planes.reshape(-1, *sides)


class ImageEncoder:
    """Turns one image of the observation into pictures.

    All frames share one brightness scale, so `measure` must see them before any is encoded.
    """

    def __init__(self, layout: ImageLayout, dtype: str) -> None:
        self._layout, self._is_bytes = layout, dtype == "uint8"
        self._low, self._high = math.inf, -math.inf

    @property
    def keeps_values(self) -> bool:
        """Whether the values are known to be pixels already, so that no more need measuring."""
        return self._is_bytes and self._high >= _DARKEST_PICTURE

    def measure(self, frames: Array) -> None:
        values = np.ma.compressed(frames)
        if values.dtype.kind == "f":
            values = values[np.isfinite(values)]
        if len(values):
            self._low, self._high = min(self._low, float(values.min())), max(self._high, float(values.max()))

    @property
    def _black_and_white(self) -> tuple[float, float]:
        return (0.0, 1.0) if self._low >= 0 and self._high <= 1 else (self._low, self._high)

    @property
    def description(self) -> str:
        layout, count = self._layout, self._layout.count
        kind = "colour" if layout.channels == 3 else "grey"
        text = f"Read as {'a' if count == 1 else count} {kind} picture{'s' * (count > 1)}"
        text += f", {layout.width} wide and {layout.height} high"
        if layout.channels > 1:
            text += f", channels {'first' if layout.channels_first else 'last'}"
        if count > _MOST_PICTURES:
            text += f"; the first {_MOST_PICTURES} are shown"
        black, white = map(number, self._black_and_white)
        return f"{text}." if self.keeps_values else f"{text}. Black is {black} and white {white}."

    def encode(self, frame: Array) -> list[str]:
        """One step's pictures, as data URIs."""
        # Skipping pixels first keeps the work on a huge frame small.
        skip = max(1, max(self._layout.height, self._layout.width) // (2 * _LONGEST_SIDE))
        pictures = self._layout.pictures(frame)[:_MOST_PICTURES, ::skip, ::skip]
        if not self.keeps_values:
            low, high = self._black_and_white
            values = np.where(np.isfinite(pictures), pictures.astype(np.float64), low)
            pictures = ((values / 2 - low / 2) / (high / 2 - low / 2 or 1) * 255).round().astype(np.uint8)
        side = _LONGEST_SIDE if len(pictures) == 1 else _LONGEST_SIDE // 2
        return [_encoded(pixels, side, _LOSSLESS_BYTES // len(pictures)) for pixels in pictures]


def _encoded(pixels: Array, side: int, lossless_bytes: int) -> str:
    image = Image.fromarray(np.ascontiguousarray(pixels))
    image.thumbnail((side, side))
    # PNG is slow on a photograph, and would be too large anyway.
    if pixels.nbytes <= lossless_bytes or image.getcolors() is not None:
        image.save(png := io.BytesIO(), "PNG")
        if png.tell() <= lossless_bytes:
            return data_uri("image/png", png.getvalue())
    image.save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return data_uri("image/jpeg", jpeg.getvalue())
