"""The page that describes episodes, with histograms and sampled observations."""

import io
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.nests import Array, leaves
from rollbeam.episodes.spaces import Space, Tensor
from rollbeam.report.inspection import endings_text, origin_lines
from rollbeam.report.pages.charts import Scale, histogram
from rollbeam.report.pages.rendering import clipped, data_uri, number, render
from rollbeam.report.profile import ImageLayout, Profile, named_leaves

_MOST_ACTION_PANELS = 24
_MOST_CHOICES = 20
_LONGEST_CHOICE = 200
_MOST_GALLERIES = 8
_MOST_PICTURES = 4
_LONGEST_SIDE = 256
# Bytes that all lie below this are codes, such as a grid world's, and would show as black.
_DARKEST_PICTURE = 32
_MOST_ROWS = 200


@dataclass
class Panel:
    """The chart and summary of one quantity.

    `unknown` counts the values that are missing or not finite, which nothing else here includes.
    """

    title: str
    unknown: int = 0
    image: str | None = None
    summary: str = ""
    shares: list[tuple[str, float]] = field(default_factory=list)
    other_share: float = 0.0


def quantity_panel(title: str, values: Array, label: str, unit: str) -> Panel:
    with np.errstate(over="ignore"):
        values = values.astype(np.float64)
    finite = values[np.isfinite(values)]
    panel = Panel(title, len(values) - len(finite))
    if len(finite):
        low, high = finite.min(), finite.max()
        scale = Scale.of(low, high)  # A sum of finite numbers need not be finite.
        mean, median = (
            float(centre(scale(finite))) * 10.0**scale.exponent for centre in (np.mean, np.median)
        )
        panel.image = histogram(finite, label, unit)
        panel.summary = f"Mean {number(mean)}, median {number(median)}, from {number(low)} to {number(high)}."
    return panel


def action_panels(sample: Episodes) -> tuple[list[Panel], int]:
    """A panel for each of the first components of the action, and the number of components."""
    spaces = list(named_leaves("actions", sample.spec.action))
    components = (
        component
        for (name, space), values in zip(spaces, leaves(sample.actions), strict=True)
        for component in _components(name, space, values)
    )
    panels = [_action_panel(*component) for component in itertools.islice(components, _MOST_ACTION_PANELS)]
    return panels, sum(space.size if isinstance(space, Tensor) else 1 for _, space in spaces)


def _components(name: str, space: Space, values: Array) -> Iterator[tuple[str, Array]]:
    for index in np.ndindex(space.shape if isinstance(space, Tensor) else ()):
        yield name + (str(list(index)) if index else ""), values[:, *index]


def _action_panel(name: str, values: Array) -> Panel:
    known = np.ma.compressed(values)
    choices, counts = np.unique(known, return_counts=True)
    if values.dtype.kind == "f" or (values.dtype.kind in "iu" and len(choices) > _MOST_CHOICES):
        panel = quantity_panel(name, known, "Value", "Steps")
    else:
        shown = np.arange(len(choices))
        if len(choices) > _MOST_CHOICES:
            shown = np.argsort(-counts, kind="stable")[:_MOST_CHOICES]
        panel = Panel(
            name, shares=[(clipped(str(choices[i]), _LONGEST_CHOICE), counts[i] / len(known)) for i in shown]
        )
        panel.other_share = (len(known) - counts[shown].sum()) / max(1, len(known))
    panel.unknown += len(values) - len(known)
    return panel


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


def inspection_page(found: Mapping[str, Any], profile: Profile, where: str | None) -> str:
    """The HTML page for `found`, which is the JSON of `inspect`."""
    lengths, returns = profile.episodes.whole()
    actions = None if profile.actions is None else profile.actions.steps
    panels, components = ([], 0) if actions is None else action_panels(actions)
    shown, images = ([], 0) if profile.frames.steps is None else galleries(profile.frames.steps)
    sizes = profile.stored_bytes or profile.decoded_bytes
    return render(
        "inspection.html",
        found=found,
        where=where,
        most_rows=_MOST_ROWS,
        endings=endings_text(found),
        origins=list(origin_lines(found)),
        sampled_episodes=len(profile.episodes),
        whole_episodes=len(lengths),
        returns=quantity_panel("Return", returns, "Sum of an episode's rewards", "Episodes"),
        lengths=quantity_panel("Length", lengths, "Steps in an episode", "Episodes"),
        sampled_actions=0 if actions is None else len(actions),
        known_actions=0 if profile.actions is None else profile.actions.seen,
        actions=panels,
        components=components,
        galleries=shown,
        images=images,
        stored=bool(profile.stored_bytes),
        sizes=sizes.most_common(),
        total_size=sizes.total(),
    )
