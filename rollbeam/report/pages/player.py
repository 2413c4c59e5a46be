"""What the player shows of some episodes: curves, pictures and text, in a bounded number of bytes."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.nests import Array, leaves
from rollbeam.episodes.schema import RowSchema, Spec
from rollbeam.episodes.spaces import Tensor, leaf_spaces
from rollbeam.report.listing import PLAYED_COLUMNS, ListedEpisode
from rollbeam.report.pages.frames import ImageEncoder, ImageLayout
from rollbeam.report.pages.rendering import clipped, number, visible
from rollbeam.report.summaries import counted

_MOST_STOPS = 1000
_MOST_CURVES = {"actions": 16, "obs": 32}
_MOST_IMAGES = _MOST_TEXTS = 8
_LONGEST_NAME, _LONGEST_TEXT = 200, 500
# The height of a curve in the drawing's own units. player.js has the same.
_HEIGHT = 99


@dataclass(frozen=True)
class _Member:
    """A leaf of one of the played columns, or with `component` one number of it."""

    name: str
    column: str
    leaf: int
    component: int = 0


class _Members:
    """Which members of a step are shown as curves, as pictures and as text. The reward is the first curve."""

    def __init__(self, schema: RowSchema) -> None:
        spec = schema.spec
        self.curves = [_Member("reward", "rewards", 0)]
        self.notes: list[str] = []
        images, texts = list[tuple[_Member, ImageEncoder]](), list[_Member]()
        if "task" in schema.fields.names and schema.fields.field("task").type == pa.string():
            texts.append(_Member("task", "task", 0))
        for column, whole in (("actions", "action"), ("obs", "observation")):
            vectors = []
            for leaf, (name, space) in enumerate(leaf_spaces(spec.spaces[column], column)):
                member = _Member(name, column, leaf)
                if not isinstance(space, Tensor):
                    texts.append(member)
                elif column == "obs" and (layout := ImageLayout.of(space)):
                    images.append((member, ImageEncoder(layout, space.dtype)))
                else:
                    vectors.append((member, space))
            self.curves += _components(vectors, spec, _MOST_CURVES[column])
            total = sum(space.size for _, space in vectors)
            self._note(_MOST_CURVES[column], total, f"numbers of the {whole}")
        self.images, self.texts = images[:_MOST_IMAGES], texts[:_MOST_TEXTS]
        self._note(_MOST_IMAGES, len(images), "images")
        self._note(_MOST_TEXTS, len(texts), "texts")

    def _note(self, most: int, total: int, what: str) -> None:
        if total > most:
            self.notes.append(f"The player shows {most} of the {total:,} {what}.")


def _components(vectors: Sequence[tuple[_Member, Tensor]], spec: Spec, most: int) -> list[_Member]:
    """The first numbers of each vector, taken in turn so that a long one does not crowd out the others."""
    turns = sorted((at, n) for n, (_, space) in enumerate(vectors) for at in range(min(space.size, most)))
    components = []
    for n, at in sorted((n, at) for at, n in turns[:most]):
        member, space = vectors[n]
        components.append(
            _Member(element_label(spec, member.name, space, at), member.column, member.leaf, at)
        )
    return components


def element_label(spec: Spec, member: str, space: Tensor, at: int) -> str:
    """A label such as `actions[0] shoulder_pan.pos`, with the element's name if the source gave one."""
    label = member + (str(list(map(int, np.unravel_index(at, space.shape)))) if space.shape else "")
    feature = (spec.attributes.get("features") or {}).get(member) or {}
    names = spec.names.get(member) or _strings(json.loads(feature.get("names") or "null"))
    return clipped(f"{label} {names[at]}", _LONGEST_NAME) if len(names) == space.size else label


def _strings(names: Any) -> list[str]:
    """LeRobot's names are a list, which may be inside another or under a key such as "motors"."""
    if isinstance(names, dict | list):
        return [
            name for each in (names.values() if isinstance(names, dict) else names) for name in _strings(each)
        ]
    return [names] if isinstance(names, str) else []


class _Track:
    """One episode, gathered from its pieces in any order.

    The scrubber stops at evenly spaced steps and the last. Each stop has its own step's values, and the least
    and greatest up to the next stop, so that no spike is lost. Pictures and text are kept at every stop, or
    every second, fourth and so on, as fits in `budget` bytes.
    """

    def __init__(self, episode: ListedEpisode, members: _Members, budget: int) -> None:
        self._members, self._budget = members, budget
        steps = episode.steps
        self._stride = max(1, math.ceil((len(steps) - 1) / (_MOST_STOPS - 1)))
        self._stops = np.array([*steps[: -1 : self._stride], steps[-1]])
        self._values, self._lows, self._highs = np.full((3, len(self._stops), len(members.curves)), np.nan)
        self._reward_sums = np.zeros(len(self._stops))
        self._snapshots: dict[int, list[Any]] = {}
        self._sizes: dict[int, int] = {}
        self._snapshot_stride = 1

    def add(self, piece: Episodes) -> None:
        t, columns = (
            piece.t,
            {name: list(leaves(piece.column(name))) for name in PLAYED_COLUMNS if name in piece.columns},
        )
        # A log may have grown since its episodes were listed.
        rows = np.flatnonzero((self._stops[0] <= t) & (t <= self._stops[-1]))
        if not len(rows):
            return
        stops = np.searchsorted(self._stops, t[rows], "right") - 1
        firsts, exact = np.flatnonzero(np.diff(stops, prepend=-1)), self._stops[stops] == t[rows]
        touched = stops[firsts]
        with np.errstate(invalid="ignore", over="ignore"):
            for n, curve in enumerate(self._members.curves):
                column = columns[curve.column][curve.leaf].reshape(len(t), -1)[rows, curve.component]
                values = np.ma.filled(column.astype(np.float64), np.nan)
                self._values[stops[exact], n] = values[exact]
                finite = np.where(np.isfinite(values), values, np.nan)
                for ends, combine in ((self._lows, np.fmin), (self._highs, np.fmax)):
                    ends[touched, n] = combine(ends[touched, n], combine.reduceat(finite, firsts))
                if curve.column == "rewards":
                    self._reward_sums[touched] += np.add.reduceat(values, firsts)
        if self._members.images or self._members.texts:
            for row, stop in zip(rows[exact].tolist(), stops[exact].tolist(), strict=True):
                if self._has_snapshot(stop):
                    self._keep(stop, self._snapshot(columns, row))

    def _has_snapshot(self, stop: int) -> bool:
        return stop % self._snapshot_stride == 0 or stop == len(self._stops) - 1

    def _snapshot(self, columns: dict[str, list[Array]], row: int) -> list[Any]:
        """The pictures of each image, then each text. None stands for an unknown value."""
        shown: list[Any] = []
        for member, encoder in self._members.images:
            frame = columns[member.column][member.leaf][row]
            shown.append(None if np.ma.is_masked(frame) else encoder.encode(np.ma.getdata(frame)))
        for member in self._members.texts:
            text = columns[member.column][member.leaf][row]
            shown.append(_shown(text, _LONGEST_TEXT) if isinstance(text, str) else None)
        return shown

    def _keep(self, stop: int, snapshot: list[Any]) -> None:
        written = json.dumps(snapshot)
        # In the page, each of these characters takes six bytes.
        self._sizes[stop] = len(written) + 5 * sum(map(written.count, "<>&'"))
        self._snapshots[stop] = snapshot
        while sum(self._sizes.values()) > self._budget and self._snapshot_stride < len(self._stops):
            self._snapshot_stride *= 2
            for dropped in [each for each in self._sizes if not self._has_snapshot(each)]:
                del self._sizes[dropped], self._snapshots[dropped]

    def to_json(self) -> dict[str, Any]:
        with np.errstate(invalid="ignore", over="ignore"):
            so_far = np.append(0, np.cumsum(self._reward_sums)[:-1]) + self._values[:, 0]
        finite = np.where(np.isfinite(so_far), so_far, np.nan)
        curves = list(map(_curve, self._values.T, self._lows.T, self._highs.T))
        curves.insert(1, _curve(so_far, finite, finite))
        notes = []
        if self._stride > 1:
            notes.append(
                f"The scrubber moves {self._stride:,} steps at a time. Curves span the values between."
            )
        if self._snapshot_stride > 1:
            apart = counted(self._stride * self._snapshot_stride, "step")
            notes.append(f"To keep the file small, frames and text are {apart} apart.")
        return {
            "steps": [f"{step:,}" for step in self._stops.tolist()],
            "curves": curves,
            "snapshots": [self._snapshots.get(stop) for stop in range(len(self._stops))],
            "snapshotStride": self._snapshot_stride,
            "note": " ".join(notes),
        }


def _shown(text: str, longest: int) -> str:
    return visible(clipped(text, longest))


def _curve(values: Array, lows: Array, highs: Array) -> dict[str, Any]:
    """The values as text, and the heights to draw at each stop. A height of -1 leaves a gap."""
    least, most = float(np.fmin.reduce(lows)), float(np.fmax.reduce(highs))

    def heights(ends: Array) -> list[int]:
        # Halves, since the difference of finite numbers need not be finite.
        width = most / 2 - least / 2
        shares = (ends / 2 - least / 2) / width if width else ends * 0 + 0.5
        return list(np.nan_to_num((shares * _HEIGHT).round(), nan=-1).astype(int).tolist())

    extent = f"{number(least)} to {number(most)}" if least < most else f"always {number(least)}"
    return {
        "values": list(map(_value_text, values.tolist())),
        "range": "" if math.isnan(least) else extent,
        "lows": heights(lows),
        "highs": None if np.array_equal(lows, highs, equal_nan=True) else heights(highs),
    }


def _value_text(value: float) -> str:
    if math.isnan(value):
        return "unknown"
    return f"{value:z.0f}" if value.is_integer() and abs(value) < 1e12 else f"{value:.6g}"


def _pieces(batches: Iterable[Episodes], ids: list[str]) -> Iterator[Episodes]:
    """What each batch has of each of these episodes, in the order of its steps."""
    for batch in (part for whole in batches for part in whole.split()):
        owners = pc.index_in(batch.id_column, pa.array(ids)).fill_null(-1).to_numpy()
        for owner in np.unique(owners[owners >= 0]):
            own = np.flatnonzero(owners == owner)
            yield batch.take(own[np.argsort(batch.first_t[own])])


def player(
    listed: Sequence[ListedEpisode], schema: RowSchema, read: Callable[[], Iterable[Episodes]], budget: int
) -> dict[str, Any]:
    """What player.html shows.

    Args:
        listed: The episodes to list, some of which are played.
        schema: The columns and spaces of every batch.
        read: Gives batches that hold the played episodes, and perhaps others. It may be called twice.
        budget: The bytes that all pictures and text may take.
    """
    played, members = [episode for episode in listed if episode.is_played], _Members(schema)
    tracks = {episode.eps_id: _Track(episode, members, budget // len(played)) for episode in played}

    for piece in _pieces(read(), list(tracks)) if members.images else ():
        observed = list(leaves(piece.obs))
        for member, encoder in members.images:
            encoder.measure(observed[member.leaf])
        if all(encoder.keeps_values for _, encoder in members.images):
            break
    for piece in _pieces(read(), list(tracks)):
        tracks[piece.ids[0]].add(piece)
    names = [clipped(curve.name, _LONGEST_NAME) for curve in members.curves]
    return {
        "listed": listed,
        "played": played,
        "curves": [names[0], "reward so far", *names[1:]],
        "images": [(clipped(each.name, _LONGEST_NAME), how.description) for each, how in members.images],
        "texts": [clipped(member.name, _LONGEST_NAME) for member in members.texts],
        "notes": members.notes,
        "tracks": [track.to_json() for track in tracks.values()],
    }
