"""Numbering steps: from the order of rows, or from a column that counts from 0, from 1 or on and on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, offsets_of
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.io.sources.contract import History, Notes
from rollbeam.io.steps.assembly import Rules
from rollbeam.io.steps.names import STEP_FROM_1

# These are stored in the commit log.
FROM_0, FROM_1, _RUNNING = "steps from 0", "steps from 1", "running count in "


@dataclass(frozen=True)
class EpisodeRuns:
    """Rows in order, as runs that belong to one episode each. Only a run's last row can end it."""

    ids: pa.StringArray
    lengths: Array
    endings: Array

    @classmethod
    def of_rows(cls, ids: pa.StringArray, endings: Array) -> "EpisodeRuns":
        return cls(ids, np.ones(len(ids), np.int64), endings).merged()

    @classmethod
    def concat(cls, runs: "list[EpisodeRuns]") -> "EpisodeRuns":
        return cls(
            pa.concat_arrays([pa.array([], pa.string()), *(part.ids for part in runs)]),
            np.concatenate([np.zeros(0, np.int64), *(part.lengths for part in runs)]),
            np.concatenate([np.zeros(0, np.uint8), *(part.endings for part in runs)]),
        ).merged()

    @property
    def rows(self) -> int:
        return int(self.lengths.sum())

    def merged(self) -> "EpisodeRuns":
        if len(self.ids) < 2:
            return self
        other_id = pc.not_equal(self.ids[1:], self.ids[:-1]).to_numpy(zero_copy_only=False)
        lasts = np.flatnonzero(np.append(other_id | (self.endings[:-1] != Ending.OPEN), True))
        return EpisodeRuns(
            self.ids.take(lasts), np.diff(np.cumsum(self.lengths)[lasts], prepend=0), self.endings[lasts]
        )

    def slice_rows(self, start: int, stop: int) -> "EpisodeRuns":
        offsets = offsets_of(self.lengths)
        lengths = np.diff(np.clip(offsets, start, stop))
        kept = np.flatnonzero(lengths)
        endings = np.where(offsets[1:] > stop, Ending.OPEN, self.endings).astype(np.uint8)
        return EpisodeRuns(self.ids.take(kept), lengths[kept], endings[kept])


class StepCounter:
    """Numbers runs in the order given, going on from the episodes that are open."""

    def __init__(self, open_episodes: Mapping[str, int], remedy: str) -> None:
        self._next_t = dict(open_episodes)
        self._remedy = remedy
        self._started: list[tuple[tuple[object, int], EpisodeRuns, Array]] = []

    def number(self, runs: EpisodeRuns, file: object, first_row: int = 0) -> Array:
        """The `t` of each run's first row. `file` and `first_row` say where the runs are, for errors."""
        place = file, first_row
        if not len(runs.ids):
            return np.zeros(0, np.int64)
        encoded = runs.ids.dictionary_encode()
        codes = encoded.indices.to_numpy()
        order = np.argsort(codes, kind="stable")
        bounds = offsets_of(np.bincount(codes))
        before = offsets_of(runs.lengths[order])
        ended = runs.endings[order] != Ending.OPEN
        is_last = np.zeros(len(order), bool)
        is_last[bounds[1:] - 1] = True
        if (early := np.flatnonzero(ended & ~is_last)).size:
            raise self._goes_on(place, runs, int(order[early[0] + 1]))
        ids = encoded.dictionary.to_pylist()
        base = np.array([self._next_t.pop(eps_id, 0) for eps_id in ids], np.int64)
        next_t = base + np.diff(before[bounds])
        for code in np.flatnonzero(~ended[is_last]).tolist():
            self._next_t[ids[code]] = int(next_t[code])
        first_t = np.empty(len(order), np.int64)
        first_t[order] = before[:-1] + np.repeat(base - before[bounds[:-1]], np.diff(bounds))
        self._started.append((place, runs, np.flatnonzero(first_t == 0)))
        return first_t

    def check_ids(self) -> None:
        """Refuse an id that came again after its episode had ended in an earlier call."""
        if not self._started:
            return
        hashes = np.concatenate([hash_ids(runs.ids.take(starts)) for _, runs, starts in self._started])
        order = np.argsort(hashes, kind="stable")
        again = order[1:][hashes[order[1:]] == hashes[order[:-1]]]
        if again.size:
            offsets = offsets_of([len(starts) for *_, starts in self._started])
            call = int(np.searchsorted(offsets, again.min(), "right")) - 1
            place, runs, starts = self._started[call]
            raise self._goes_on(place, runs, int(starts[again.min() - offsets[call]]))

    def _goes_on(self, place: tuple[object, int], runs: EpisodeRuns, run: int) -> DataError:
        row = place[1] + int(runs.lengths[:run].sum())
        return DataError(
            f"episode {runs.ids[run].as_py()} goes on after its end",
            self._remedy,
            place=f"{place[0]}, row {row}",
        )


class StepNumbers(NamedTuple):
    """The range of a step column over all rows. `may_lack_0` says that skipped rows could be the first."""

    column: str
    least: int
    greatest: int
    rows: int
    has_several_episodes: bool
    may_lack_0: bool = False
    least_place: str = ""


def meaning_of(numbers: StepNumbers, history: History, held: Mapping[str, object]) -> str:
    """Decide how these step numbers count. The answer is kept with the dataset as a memo."""
    settled = set(history.memos.values())
    for meaning in (_RUNNING + numbers.column, FROM_0, FROM_1):
        if meaning in settled:
            return meaning
    # Rows from other formats or datasets leave no memo, only their columns and unfinished episodes.
    is_dense = numbers.greatest - numbers.least + 1 == numbers.rows
    is_fresh = not history.has_unfinished
    runs_on = numbers.has_several_episodes and is_dense
    if runs_on and ("sequence_number" in held or is_fresh) and STEP_FROM_1 not in held:
        return _RUNNING + numbers.column
    if "sequence_number" in held and numbers.least > 1 and is_dense:
        return _RUNNING + numbers.column
    starts_at_1 = numbers.least == 1 and is_fresh and not numbers.may_lack_0
    return FROM_1 if starts_at_1 or (numbers.least >= 1 and STEP_FROM_1 in held) else FROM_0


def numbering_of(numbers: StepNumbers, meaning: str, notes: Notes) -> Rules:
    column = numbers.column
    if meaning == FROM_0:
        return Rules("", "t")
    if meaning != FROM_1:
        notes.warn(
            f"Column {column!r} counts on from episode to episode, so it only orders the rows and is kept as "
            "sequence_number. t starts at 0 in each episode."
        )
        return Rules("", "order")
    if numbers.least == 0:  # Skipping these rows would shift the rest of their episodes.
        raise DataError(
            "this is step 0, but the dataset's earlier tables were read as counting from 1",
            "Correct the row or, if steps count from 0, convert all of this source's files into a new "
            "dataset.",
            place=f"{numbers.least_place}, column {column!r}",
        )
    notes.warn(f"Column {column!r} counts from 1, so t is one less. It is kept as {STEP_FROM_1}.")
    return Rules("", "t", 1)
