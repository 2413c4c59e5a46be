"""How new rows fit the steps that earlier runs converted of their episodes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.nests import Array
from rollbeam.errors import option
from rollbeam.io.formats.contract import History
from rollbeam.io.formats.tables.rows import has_ended
from rollbeam.io.formats.tables.steps import TypedSteps
from rollbeam.io.ledger import LastRow, PieceStats
from rollbeam.io.listing import path_order
from rollbeam.io.storage import Location

_START_AGAIN = "Converted steps cannot be renumbered, so convert all files into a new dataset"


class Earlier(NamedTuple):
    """An episode that is not whole yet. Files in `folder` are ordered by name against that of `last_row`."""

    next_t: int = 0
    pieces: Sequence[PieceStats] = ()
    last_row: LastRow | None = None
    folder: str = ""


class ContinuationError(NamedTuple):
    row: int
    fault: str
    remedy: str | None = None


def earlier_episodes(history: History, roots: Sequence[Location]) -> dict[str, Earlier]:
    folders: dict[str, str] = {}
    for key in {row.source for row in history.last_rows.values()}:
        file = Location(key)
        folders[key] = next((root for root in roots if file.parent.is_within(root)), file.parent).url
    found = {}
    for eps_id in history.open_episodes.keys() | history.partial.keys() | history.last_rows.keys():
        pieces, last_row = history.partial.get(eps_id, ()), history.last_rows.get(eps_id)
        next_t = pieces[-1].next_t if pieces else history.open_episodes.get(eps_id, 0)
        if last_row is None:
            found[eps_id] = Earlier(next_t, pieces)
        else:
            next_t = max(next_t, last_row.next_t or 0)
            found[eps_id] = Earlier(next_t, pieces, last_row, folders[last_row.source])
    return found


class Continuation:
    """The episodes that earlier runs left unfinished, for new rows to continue.

    Each array has an item for each earlier episode, and a last one that stands for any new episode.
    """

    def __init__(self, earlier: Mapping[str, Earlier], files: Sequence[str]) -> None:
        self._ids, self._episodes = pa.array(list(earlier), pa.string()), [*earlier.values(), Earlier()]
        self._files = files
        self._next_t = np.array([each.next_t for each in self._episodes], np.int64)
        self._ended = np.array([bool(each.pieces) and each.pieces[-1].ended for each in self._episodes])
        last_rows = [each.last_row for each in self._episodes]
        numbers = pa.array([row and row.number for row in last_rows], pa.int64())
        self._numbers, self._has_number = np.asarray(numbers.fill_null(0)), np.asarray(numbers.is_valid())
        places = [(each.last_row.source, each.folder) if each.last_row else None for each in self._episodes]
        codes = {place: code for code, place in enumerate(dict.fromkeys(places))}
        self._places, self._place_codes = list(codes), np.array([codes[place] for place in places])

    def _find(self, ids: pa.Array) -> Array:
        if not len(self._ids):
            return np.full(len(ids), -1)
        return np.asarray(pc.index_in(ids, self._ids).fill_null(-1))

    def next_t(self, ids: pa.Array) -> Array:
        return np.asarray(self._next_t[self._find(ids)])

    def jumps_to(self, ids: pa.Array, numbers: Array) -> Array:
        """Whether each sequence number leaves some out after its episode's last converted one."""
        episodes = self._find(ids)
        return np.asarray(self._has_number[episodes] & (numbers - 1 > self._numbers[episodes]))

    def misfits(self, steps: TypedSteps, numbering: str | None, first_step: int) -> list[ContinuationError]:
        """The rows that have no place beside the converted ones. `numbering` is as `Rules.steps`."""
        if not len(self._ids):
            return []
        episodes = self._find(steps.keys["id"])
        if numbering == "t":
            return sorted(self._placed_misfits(steps, episodes, steps["step"] - first_step))
        ended = self._ended[episodes]
        found = [ContinuationError(row, "goes on after its end") for row in np.flatnonzero(ended).tolist()]
        check = self._numbered_misfits if numbering else self._unnumbered_misfits
        return sorted([*found, *check(steps, np.where(ended, -1, episodes))])

    def _placed_misfits(self, steps: TypedSteps, episodes: Array, t: Array) -> Iterator[ContinuationError]:
        is_late, numbers, ends = t < self._next_t[episodes], steps["step"], has_ended(steps["ending"])
        for row in np.flatnonzero(~is_late & self._ended[episodes]).tolist():
            yield ContinuationError(row, "goes on after its end")
        late = np.flatnonzero(is_late)
        for rows in np.split(late, np.flatnonzero(np.diff(episodes[late])) + 1) if len(late) else ():
            if pieces := self._episodes[episodes[rows[0]]].pieces:
                bounds = [bound for piece in pieces for bound in (piece.first_t, piece.next_t)]
                repeats = np.searchsorted(bounds, t[rows], "right") % 2 == 1
                for row in rows[repeats].tolist():
                    yield ContinuationError(row, f"repeats step {numbers[row]}, which is in the dataset")
                for row in rows[~repeats & ends[rows]].tolist():
                    yield ContinuationError(
                        row, f"ends at step {numbers[row]}, but the dataset has later steps of it"
                    )

    def _numbered_misfits(self, steps: TypedSteps, episodes: Array) -> Iterator[ContinuationError]:
        numbers, is_known = steps["step"], self._has_number[episodes]
        # A sequence number below the count of earlier steps must be one of theirs.
        repeats = np.where(
            is_known, numbers == self._numbers[episodes], (numbers >= 0) & (numbers < self._next_t[episodes])
        )
        for row in np.flatnonzero(repeats).tolist():
            yield ContinuationError(row, f"repeats step {numbers[row]}, which an earlier run read")
        for row in np.flatnonzero(is_known & (numbers < self._numbers[episodes])).tolist():
            last = self._episodes[episodes[row]].last_row
            assert last is not None
            yield ContinuationError(
                row,
                f"has number {numbers[row]} here, but is converted up to {last.number} of {last.source}",
                f"{_START_AGAIN}. If the row is a repeat, remove it; if each file numbers its own episodes, "
                f"add {option('id_scope', 'file')}.",
            )

    def _unnumbered_misfits(self, steps: TypedSteps, episodes: Array) -> Iterator[ContinuationError]:
        pairs = self._place_codes[episodes] * len(self._files) + steps["table"]
        for pair in np.unique(pairs).tolist():
            place, file = self._places[pair // len(self._files)], self._files[pair % len(self._files)]
            if place is None:
                continue
            later, folder = place
            if Location(file).is_within(Location(folder)) and path_order(file) < path_order(later):
                fault = f"has no step numbers, and its rows in the later file {later} are already converted"
                remedy = f"{_START_AGAIN}. If these rows do follow those, give their file a later name."
                yield from (
                    ContinuationError(row, fault, remedy) for row in np.flatnonzero(pairs == pair).tolist()
                )
