"""Finding the files of a dataset that hold selected episodes, while opening few others."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.nests import Array
from rollbeam.episodes.selection.facts import comparable_columns
from rollbeam.episodes.selection.predicate import Where
from rollbeam.io.committed import open_committed
from rollbeam.io.records import FileRecord, LogState
from rollbeam.io.storage import Location


@dataclass(frozen=True)
class SelectedFile:
    """A file to read. `chosen` names its selected episodes among those that it holds only pieces of."""

    file: FileRecord
    where: Where | None = None
    chosen: tuple[str, ...] = ()

    def keeps(self, batch: Episodes) -> Array:
        """Per piece, whether it is selected. `batch` has the predicate's columns."""
        return np.ones(len(batch), bool) if self.where is None else self.where.keeps(batch, self.chosen)


def select_files(root: Location, state: LogState, where: Where | None) -> list[SelectedFile]:
    if where is None or state.schema is None:
        return [SelectedFile(file) for file in state.files]
    where.check(comparable_columns(state.schema.fields))
    files = state.files
    candidates = {number for number, file in enumerate(files) if where.may_match(file.statistics)}
    pieces = {
        number: _partial_facts(root, files[number], where)
        for number in sorted(candidates)
        if files[number].partial_pieces
    }
    unfinished = _Unfinished(pieces.values(), state)
    for number in _nearest_first(candidates, len(files)):
        if not unfinished:
            break
        if files[number].partial_pieces:
            pieces[number] = _partial_facts(root, files[number], where)
            unfinished.note(pieces[number])
    chosen = set(where.choose(list(pieces.values())))
    held = {number: chosen.intersection(facts["eps_id"].to_pylist()) for number, facts in pieces.items()}
    return [
        SelectedFile(file, where, tuple(sorted(held.get(number, ()))))
        for number, file in enumerate(files)
        if number in candidates or held.get(number)
    ]


def _partial_facts(root: Location, file: FileRecord, where: Where) -> pa.Table:
    with open_committed(root, file) as data:
        batches = (data.read(group, where.columns_to_read) for group in range(file.row_groups))
        return pa.concat_tables(map(where.partial_facts, batches))


def _nearest_first(candidates: set[int], count: int) -> Iterator[int]:
    """An episode nearly always goes on in the next few files, but with several workers it may be before."""
    rings = list(candidates)
    seen = set(candidates)
    while rings:
        rings = sorted(
            {near for number in rings for near in (number + 1, number - 1) if 0 <= near < count} - seen,
            reverse=True,
        )
        seen.update(rings)
        yield from rings


class _Unfinished:
    """The episodes that begin among `pieces` and have steps in files not yet seen."""

    def __init__(self, pieces: Collection[pa.Table], state: LogState) -> None:
        begun = (facts["eps_id"].filter(pc.equal(facts["first_t"], 0)).to_pylist() for facts in pieces)
        self._seen = {eps_id: 0 for ids in begun for eps_id in ids}
        # For a whole episode, its last piece tells how many steps there are.
        self._due = {
            eps_id: sum(piece.next_t - piece.first_t for piece in state.partial[eps_id])
            for eps_id in self._seen.keys() & state.partial.keys()
        }
        for facts in pieces:
            self.note(facts)

    def __bool__(self) -> bool:
        return bool(self._seen)

    def note(self, facts: pa.Table) -> None:
        columns = (facts[name].to_pylist() for name in ("eps_id", "first_t", "length", "ended_as"))
        for eps_id, first_t, length, ending in zip(*columns, strict=True):
            if eps_id in self._seen:
                self._seen[eps_id] += length
                if ending != Ending.OPEN:
                    self._due.setdefault(eps_id, first_t + length)
                if self._seen[eps_id] >= self._due.get(eps_id, math.inf):
                    del self._seen[eps_id]
