"""Helpers for formats that hold arrays without gaps, and each episode as one sequence of observations."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.columns import decode, same_bytes
from rollbeam.episodes.nests import Nest, map_nest
from rollbeam.episodes.schema import STEP_COLUMNS
from rollbeam.episodes.spaces import Space, Tensor, Text, leaf_spaces
from rollbeam.io.dataset.stats import Totals
from rollbeam.io.export.writer import ExportContents, ExportFiles, ExportOptions, Writer
from rollbeam.io.sources.contract import is_number


class Extra(NamedTuple):
    column: str
    space: Space

    def values(self, batch: Episodes) -> Nest:
        return decode(batch.steps[self.column], self.space)


def choose_extras(
    writer: Writer, fits: Callable[[str, Space], bool] = lambda name, space: True
) -> dict[str, Extra]:
    """The columns to keep, by their names in the export. It warns of the others."""
    schema, kept, dropped = writer.contents.schema, {}, []
    for field in schema.fields:
        if field.name in STEP_COLUMNS:
            continue
        space = schema.spec.space(field.name) or plain_space(field.type)
        if field.name in writer.contents.gaps:
            dropped.append(f"{field.name} (unknown on some steps)")
        elif space is None or not fits(field.name, space):
            dropped.append(f"{field.name} ({space or field.type})")
        else:
            kept[field.name] = Extra(field.name, space)
    if "action_logp" in kept and "raw_actions" in schema.fields.names:
        logp = kept.pop("action_logp")
        if "raw_actions" in kept and "raw_action_logp" not in kept:
            kept["raw_action_logp"] = logp
            writer.warn(
                "action_logp describes raw_actions, the sample before it was brought in bounds, and not the "
                "exported actions. It is exported as raw_action_logp."
            )
        else:
            dropped.append("action_logp (it describes raw_actions)")
    if dropped:
        writer.warn(f"Dropped columns that {writer.name} cannot hold: {', '.join(dropped)}.")
    return kept


def plain_space(kind: pa.DataType) -> Space | None:
    """The space of a column of plain text or numbers."""
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return Text()
    if is_number(kind):
        return Tensor(pa.array([], kind).to_numpy(zero_copy_only=False).dtype.name, ())
    return None


def has_floats(space: Space) -> bool:
    return any(
        isinstance(leaf, Tensor) and np.dtype(leaf.dtype).kind == "f" for _, leaf in leaf_spaces(space)
    )


@dataclass(frozen=True)
class EpisodeSlice:
    """Consecutive steps of an episode. If it is the last, `columns["obs"]` ends in the final observation."""

    eps_id: str
    first_t: int
    length: int
    ending: Ending
    columns: dict[str, Nest]


class SequenceWriter(Writer):
    """Leaves out each episode in which a `new_obs` differs from the following `obs`."""

    needs_final_observation = True

    def __init__(self, options: ExportOptions, contents: ExportContents, output: ExportFiles) -> None:
        super().__init__(options, contents, output)
        self._tail: pa.Array | None = None  # The last new_obs of an episode that goes on in the next batch.
        self._is_broken = False
        self._first_broken = ""
        self._begun = Totals()

    @abc.abstractmethod
    def arrays(self, batch: Episodes) -> dict[str, Nest]:
        """The columns to write besides `obs`."""

    @abc.abstractmethod
    def extend(self, stretch: EpisodeSlice) -> None:
        """Begin an episode or go on with it, and end it unless the stretch is open."""

    @abc.abstractmethod
    def abandon(self) -> None:
        """Take back the episode that was begun."""

    def observations(self, column: pa.Array, batch: Episodes) -> Nest:
        """What to write for some of the batch's observations."""
        return decode(column, batch.spec.observation)

    def add(self, batch: Episodes) -> None:
        self.write(batch)  # It counts only the episodes that it keeps.

    def write(self, batch: Episodes) -> None:
        space, obs, new_obs = batch.spec.observation, batch.steps["obs"], batch.steps["new_obs"]
        breaks = np.zeros(batch.num_steps, bool)
        breaks[1:] = ~same_bytes(new_obs[:-1], obs[1:], space)
        breaks[batch.offsets[:-1]] = False
        if self._tail is not None:
            breaks[0] = self._is_broken or not same_bytes(self._tail, obs[:1], space)[0]
        broken = np.logical_or.reduceat(breaks, batch.offsets[:-1])
        if self._tail is not None and broken[0] and not self._is_broken:
            self.abandon()
            self._begun = Totals()
        goes_on = batch.endings[-1] == Ending.OPEN
        self._tail, self._is_broken = new_obs[-1:] if goes_on else None, bool(goes_on and broken[-1])
        if (lost := np.flatnonzero(broken & (batch.endings != Ending.OPEN))).size:
            self.left_out += len(lost)
            self._first_broken = self._first_broken or batch.id_column[int(lost[0])].as_py()
        if not broken.all():
            self._write_sound(batch.filter(~broken))

    def _write_sound(self, batch: Episodes) -> None:
        columns, obs = self.arrays(batch), self.observations(batch.steps["obs"], batch)
        finals = self.observations(batch.steps["new_obs"].take(batch.offsets[1:] - 1), batch)
        offsets, endings = batch.offsets.tolist(), list(map(Ending, batch.endings.tolist()))
        for piece, (eps_id, ending) in enumerate(zip(batch.ids, endings, strict=True)):
            start, stop = offsets[piece : piece + 2]
            stretch = {"obs": _rows(obs, start, stop), **_rows(columns, start, stop)}
            if ending != Ending.OPEN:
                final = _rows(finals, piece, piece + 1)
                stretch["obs"] = map_nest(lambda *parts: np.concatenate(parts), stretch["obs"], final)
            self.extend(EpisodeSlice(eps_id, int(batch.first_t[piece]), stop - start, ending, stretch))
        ended = len(batch) - (endings[-1] == Ending.OPEN)
        if ended:
            self.totals += self._begun + Totals.of(batch.slice(0, ended))
            self._begun = Totals()
        if ended < len(batch):
            self._begun += Totals.of(batch.slice(ended, len(batch)))

    def warn_of_breaks(self) -> None:
        if self._first_broken:
            self.warn_left_out(
                f"Left out each episode in which a new_obs differs from the following obs, such as "
                f"{self._first_broken}: {self.name} stores an observation once. rllib-rows keeps both."
            )


def _rows(nest: Nest, start: int, stop: int) -> Nest:
    return map_nest(lambda leaf: leaf[start:stop], nest)
