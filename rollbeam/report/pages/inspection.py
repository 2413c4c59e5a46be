"""The page that describes episodes, with a player and histograms."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.nests import Array, leaves
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import Space, Tensor, leaf_spaces
from rollbeam.report.inspection import endings_text, origin_lines
from rollbeam.report.listing import PLAYED_COLUMNS, Rereader
from rollbeam.report.pages.charts import Scale, histogram
from rollbeam.report.pages.player import element_label, player
from rollbeam.report.pages.rendering import clipped, number, render
from rollbeam.report.profile import Profile

_MOST_ACTION_PANELS = 24
_MOST_CHOICES = 20
_LONGEST_CHOICE = 200
# Of the best, the median and the worst episodes, the player holds this many each.
_PLAYED_EACH = 3
_SNAPSHOT_BYTES = 12_000_000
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
    spaces = leaf_spaces(sample.spec.action, "actions")
    components = (
        component
        for (name, space), values in zip(spaces, leaves(sample.actions), strict=True)
        for component in _components(sample.spec, name, space, values)
    )
    panels = [_action_panel(*component) for component in itertools.islice(components, _MOST_ACTION_PANELS)]
    return panels, sum(space.size if isinstance(space, Tensor) else 1 for _, space in spaces)


def _components(spec: Spec, name: str, space: Space, values: Array) -> Iterator[tuple[str, Array]]:
    if not isinstance(space, Tensor):
        yield name, values
        return
    for at, index in enumerate(np.ndindex(space.shape)):
        yield element_label(spec, name, space, at), values[:, *index]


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


def inspection_page(found: Mapping[str, Any], profile: Profile, where: str | None, read: Rereader) -> str:
    """The HTML page for `found`, which is the JSON of `inspect`. `read` gives the played episodes."""
    lengths, returns = profile.episodes.whole()
    actions = None if profile.actions is None else profile.actions.steps
    panels, components = ([], 0) if actions is None else action_panels(actions)
    shown = None
    if profile.schema is not None:
        listed, schema = profile.episodes.listed(_PLAYED_EACH), profile.schema.select(PLAYED_COLUMNS)
        played = [episode for episode in listed if episode.is_played]
        shown = player(
            listed, schema, lambda: (batch.conformed(schema) for batch in read(played)), _SNAPSHOT_BYTES
        )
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
        player=shown,
        stored=bool(profile.stored_bytes),
        sizes=sizes.most_common(),
        total_size=sizes.total(),
    )
