"""Applying `where` to the episodes that lie in several pieces, which no single task can judge."""

import collections
import time
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.expressions.facts import comparable_columns
from rollbeam.errors import option
from rollbeam.io.dataset.appending import hashes_of
from rollbeam.io.dataset.metadata import ENDED, Json, later_next_t
from rollbeam.io.dataset.stats import PieceStats, is_whole, joined
from rollbeam.io.sources.contract import (
    History,
    Notes,
    Places,
)
from rollbeam.io.sources.planning import SourceReader, Work


@dataclass(frozen=True)
class PartialEpisodes:
    """A work item's partial pieces, and the columns that a predicate could name.

    `parts` has, by source, the episodes of those pieces that it holds rows of, if the format can tell.
    """

    position: int
    work: Work
    pieces: list[pa.Table]
    columns: dict[str, pa.DataType]
    parts: dict[str, set[str]] = field(default_factory=dict)


def needs_outline(reader: SourceReader, work: Work) -> bool:
    return reader.options.where is not None and work.task is not None and not work.task.selected


def outline(item: tuple[int, Work], reader: SourceReader) -> PartialEpisodes:
    found, where = PartialEpisodes(*item, [], {}), reader.options.where

    def locate(batch: Episodes, places: Places | None) -> None:
        if places is not None and reader.patience is not None:
            rows = np.flatnonzero(np.repeat(~batch.whole, batch.lengths))
            pieces = np.searchsorted(batch.offsets, rows, "right") - 1
            for part, piece in np.unique(np.stack([places.parts[rows], pieces], axis=1), axis=0).tolist():
                found.parts.setdefault(found.work.owners[part].key, set()).add(batch.id_column[piece].as_py())

    if where is not None and needs_outline(reader, found.work):
        for batch in reader.read_unselected(found.work, Notes(), locate):
            found.columns.update(comparable_columns(batch.schema))
            found.pieces.append(where.partial_facts(batch))
    return found


def choose(
    outlines: Sequence[PartialEpisodes],
    reader: SourceReader,
    history: History,
    sources: Mapping[str, Json],
    notes: Notes,
) -> list[Work]:
    """The work in order, each item knowing which of its partial pieces to keep."""
    where, ordered = reader.options.where, sorted(outlines, key=lambda each: each.position)
    assert where is not None
    if columns := {name: kind for each in ordered for name, kind in each.columns.items()}:
        # A column that this hour's files lack may be in the dataset.
        where.check((comparable_columns(history.schema) if history.schema else {}) | columns)
    selected = where.choose([facts for each in ordered for facts in each.pieces])
    # An earlier run's verdict on an episode stands, whatever its other steps are like.
    ids = [chunk for each in ordered for facts in each.pieces for chunk in facts["eps_id"].chunks]
    earlier = history.named(pa.concat_arrays([pa.array([], pa.string()), *ids]))
    rejected = {eps_id for eps_id, each in earlier.items() if each.is_passed_over}
    chosen = (set(selected) - rejected) | {eps_id for eps_id, each in earlier.items() if each.pieces}
    waiting = _waiting(ordered, reader.patience, sources, earlier) if where.needs_the_end else {}
    _note_waiting(ordered, waiting)
    notes.counts["waiting_episodes"] += len(waiting)
    if waiting:
        notes.warn(
            f"{option('where')} waits for {len(waiting):,} unfinished episode(s), whose files a later run "
            f"reads again. To judge them as they are, add {option('idle_timeout', '1h')} or "
            f"{option('done_means')}."
        )
    work, reached = [], dict[str, int]()
    for each in ordered:
        seen = {
            eps_id: next_t for eps_id, next_t in _next_steps(each.pieces).items() if eps_id not in waiting
        }
        reached = later_next_t(reached, seen)
        passed_over = {eps_id: next_t for eps_id, next_t in seen.items() if eps_id not in chosen}
        work.append(replace(each.work, chosen=tuple(sorted(chosen & seen.keys())), passed_over=passed_over))
    if reader.destination and where.needs_the_end and any(next_t != ENDED for next_t in reached.values()):
        notes.warn(
            f"Some episodes are still open, so {option('where')} judged them by their steps so far, once "
            "and for all."
        )
    if reader.destination and reached.keys() - chosen - rejected - _begun(ordered):
        notes.warn(
            f"Some episodes lack their beginning, so {option('where')} left them out. If it comes in a "
            "later file, convert all files into a new dataset."
        )
    return work


def _waiting(
    outlines: Sequence[PartialEpisodes],
    patience: float | None,
    sources: Mapping[str, Json],
    judged: Container[str],
) -> dict[str, Json]:
    """The episodes that have begun and are not whole, each with its hash, its steps so far and since when."""
    if patience is None:
        return {}
    pieces, written = collections.defaultdict[str, list[PieceStats]](list), dict[str, float]()
    for each in outlines:
        for facts in each.pieces:
            columns = (facts[name].to_pylist() for name in ("eps_id", "first_t", "length", "ended_as"))
            for eps_id, first_t, length, ending in zip(*columns, strict=True):
                pieces[eps_id].append(PieceStats(first_t, first_t + length, ending != Ending.OPEN))
        times = dict(zip(each.work.keys, each.work.times, strict=True))
        for key, ids in each.parts.items():
            written |= {eps_id: max(times[key], written.get(eps_id, 0)) for eps_id in ids}
    before = {code: state for record in sources.values() for code, state in record.get("waits", {}).items()}
    # Without the file that has its beginning, the rest of an episode could pass for all of it.
    read = {key for each in outlines for key in each.work.keys}
    lacking = {code for key in sources.keys() - read for code in sources[key].get("waits", ())}
    waiting = {}
    for eps_id, code in zip(written, map(str, hashes_of(written).tolist()), strict=True):
        runs, steps = joined(pieces[eps_id]), sum(piece.next_t - piece.first_t for piece in pieces[eps_id])
        since = before[code][1] if before.get(code, [0])[0] == steps else written[eps_id]
        is_due = runs[0].first_t or is_whole(runs) or since <= time.time() - patience
        if eps_id not in judged and (code in lacking or not is_due):
            waiting[eps_id] = {code: [steps, since]}
    return waiting


def _note_waiting(outlines: Sequence[PartialEpisodes], waiting: Mapping[str, Json]) -> None:
    """Have the log remember with each source which waiting episodes it holds rows of."""
    records = {key: each.work.sources for each in outlines for key in each.work.sources}
    for key, ids in (item for each in outlines for item in each.parts.items()):
        if waits := {
            code: state for eps_id in ids & waiting.keys() for code, state in waiting[eps_id].items()
        }:
            records[key][key] = records[key][key] | {"waits": records[key][key].get("waits", {}) | waits}


def _begun(outlines: Sequence[PartialEpisodes]) -> set[str]:
    firsts = (facts.filter(pc.field("first_t") == 0) for each in outlines for facts in each.pieces)
    return {eps_id for facts in firsts for eps_id in facts["eps_id"].to_pylist()}


def _next_steps(pieces: Sequence[pa.Table]) -> dict[str, int]:
    found: dict[str, int] = {}
    for facts in pieces:
        columns = (facts[name].to_pylist() for name in ("eps_id", "first_t", "length", "ended_as"))
        for eps_id, first_t, length, ending in zip(*columns, strict=True):
            later_next_t(found, {eps_id: first_t + length if ending == Ending.OPEN else ENDED})
    return found
