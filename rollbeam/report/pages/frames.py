"""Sampled observations as pictures."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.nests import Array, leaves
from rollbeam.io.images import ImageLayout, named_leaves
from rollbeam.report.pages.rendering import data_uri
from rollbeam.report.pages.text import number

_MOST_GALLERIES = 8
_MOST_PICTURES = 4
_LONGEST_SIDE = 256
# Bytes that all lie below this are codes, such as a grid world's, and would show as black.
_DARKEST_PICTURE = 32


@dataclass(frozen=True)
class Frame:
    eps_id: str
    t: int
    pictures: list[str]


@dataclass(frozen=True)
class Gallery:
    name: str
    reading: str
    frames: list[Frame]


def galleries(sample: Episodes) -> tuple[list[Gallery], int]:
    """A gallery for each of the observation's first images, and the number of images."""
    members = zip(named_leaves("obs", sample.spec.observation), leaves(sample.obs), strict=True)
    images = [
        (name, layout, values) for (name, space), values in members if (layout := ImageLayout.of(space))
    ]
    return [_gallery(sample, *image) for image in images[:_MOST_GALLERIES]], len(images)


def _gallery(sample: Episodes, name: str, layout: ImageLayout, values: Array) -> Gallery:
    pictures = layout.pictures(np.ma.getdata(values))
    pixels, brightness = _pixels(pictures[:, :_MOST_PICTURES])
    count, kind = pictures.shape[1], "colour" if layout.channels == 3 else "grey"
    reading = f"Read as {'a' if count == 1 else count} {kind} picture{'s' * (count > 1)}"
    reading += f", {layout.width} wide and {layout.height} high"
    if layout.channels > 1:
        reading += f", channels {'first' if layout.channels_first else 'last'}"
    if count > _MOST_PICTURES:
        reading += f"; the first {_MOST_PICTURES} are shown"
    known = ~np.ma.getmaskarray(values).reshape(len(values), -1)[:, 0]
    frames = [
        Frame(eps_id, int(t), [_png(picture) for picture in pixels[row]])
        for row, (eps_id, t) in enumerate(zip(sample.ids, sample.first_t, strict=True))
        if known[row]
    ]
    return Gallery(name, f"{reading}.{brightness}", sorted(frames, key=lambda frame: (frame.t, frame.eps_id)))


def _pixels(pictures: Array) -> tuple[Array, str]:
    """Bytes, and a sentence on how the values became them."""
    if pictures.dtype == np.uint8 and pictures.max() >= _DARKEST_PICTURE:
        return pictures, ""
    with np.errstate(over="ignore"):
        values = pictures.astype(np.float64)
    finite = np.isfinite(values)
    low, high = values.min(where=finite, initial=np.inf), values.max(where=finite, initial=-np.inf)
    if low >= 0 and high <= 1:
        low, high = 0.0, 1.0
    shares = (np.where(finite, values, low) / 2 - low / 2) / (high / 2 - low / 2 or 1)
    return (shares * 255).round().astype(np.uint8), f" Black is {number(low)} and white {number(high)}."


def _png(pixels: Array) -> str:
    image, encoded = Image.fromarray(np.ascontiguousarray(pixels)), io.BytesIO()
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(encoded, "PNG")
    return data_uri("image/png", encoded.getvalue())
