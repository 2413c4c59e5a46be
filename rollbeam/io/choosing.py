"""`--where` on a source without a log: a first reading judges the episodes that lie in several pieces."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending
from rollbeam.episodes.selection.facts import comparable_columns
from rollbeam.errors import option
from rollbeam.io.formats.contract import Notes
from rollbeam.io.records import ENDED, LogState, later_next_t
from rollbeam.io.sources import SourceReader, Work


@dataclass(frozen=True)
class PartialEpisodes:
    """A work item's partial pieces, and the columns that a predicate could name."""

    position: int
    work: Work
    pieces: list[pa.Table]
    columns: dict[str, pa.DataType]


def needs_outline(reader: SourceReader, work: Work) -> bool:
    return reader.options.where is not None and work.task is not None and not work.task.selected


def outline(item: tuple[int, Work], reader: SourceReader) -> PartialEpisodes:
    found, where = PartialEpisodes(*item, [], {}), reader.options.where
    if where is not None and needs_outline(reader, found.work):
        for batch in reader.read_unselected(found.work, Notes()):
            found.columns.update(comparable_columns(batch.steps.schema))
            found.pieces.append(where.partial_facts(batch))
    return found


def choose(
    outlines: Sequence[PartialEpisodes], reader: SourceReader, state: LogState, notes: Notes
) -> list[Work]:
    """The work in order, each item knowing which of its partial pieces to keep."""
    where, ordered = reader.options.where, sorted(outlines, key=lambda each: each.position)
    assert where is not None
    if columns := {name: kind for each in ordered for name, kind in each.columns.items()}:
        # A column that this hour's files lack may be in the dataset.
        where.check((comparable_columns(state.schema.fields) if state.schema else {}) | columns)
    selected = where.choose([facts for each in ordered for facts in each.pieces])
    # An earlier run's verdict on an episode stands, whatever its other steps are like.
    chosen = (set(selected) - state.passed_over.keys()) | state.partial.keys()
    work, reached = [], dict[str, int]()
    for each in ordered:
        seen = _next_steps(each.pieces)
        reached = later_next_t(reached, seen)
        passed_over = {eps_id: next_t for eps_id, next_t in seen.items() if eps_id not in chosen}
        work.append(replace(each.work, chosen=tuple(sorted(chosen & seen.keys())), passed_over=passed_over))
    if reader.destination and where.needs_the_end and any(next_t != ENDED for next_t in reached.values()):
        notes.warn(
            f"Some episodes are still open, so {option('where')} judged them by their steps so far, once "
            "and for all."
        )
    if reader.destination and reached.keys() - chosen - state.passed_over.keys() - _begun(ordered):
        notes.warn(
            f"Some episodes lack their beginning, so {option('where')} left them out. If it comes in a "
            "later file, convert all files into a new dataset."
        )
    return work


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
