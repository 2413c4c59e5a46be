"""Numbering steps: from the order of rows, or from a column that counts from 0, from 1 or on and on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, Episodes, offsets_of
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import STEP_FROM_1
from rollbeam.errors import DataError
from rollbeam.io.dataset.amending import Amendment, Outgrown
from rollbeam.io.dataset.index import EpisodeIndex
from rollbeam.io.sources.contract import History, Notes
from rollbeam.io.steps.assembly import Rules
from rollbeam.io.storage.location import Location

# These are stored in the commit log.
FROM_0, FROM_1, _RUNNING = "steps from 0", "steps from 1", "running count in "
# So many episodes do not all lack their step 0 by chance.
_CONVINCING_EPISODES = 100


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


def meaning_of(
    numbers: StepNumbers, history: History, held: Mapping[str, object], folders: Sequence[Location]
) -> str:
    """Decide how these step numbers count. The answer is kept with the dataset as a memo.

    It holds for later files in the same `folders`, and for any others that do not show otherwise.

    Raises:
        Outgrown: The folders' first files only seemed to count from 1.
    """
    own = {
        key: memo
        for key, memo in history.memos.items()
        if memo and any(map(Location(key).is_within, folders))
    }
    settled = set((own or history.memos).values())
    if numbers.least == 0 and FROM_1 in settled and FROM_0 not in settled:
        if own:
            raise _counted_from_0(numbers, history, own)
        settled = settled - {FROM_1} | {FROM_0}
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


def _counted_from_0(numbers: StepNumbers, history: History, own: Mapping[str, str]) -> DataError:
    """Skipping the rows of step 0 would shift the rest of their episodes."""
    error = Outgrown(
        "this is step 0, but the earlier files here count from 1",
        "Correct the row or, if this file counts from 0, convert it from another folder.",
        place=f"{numbers.least_place}, column {numbers.column!r}",
    )

    def as_logged(batch: Episodes) -> Episodes:
        if STEP_FROM_1 not in batch.columns:
            return batch
        first_t = batch.first_t + batch.known(STEP_FROM_1)[batch.offsets[:-1]]
        return replace(batch, first_t=first_t, steps=batch.steps.drop_columns(STEP_FROM_1))

    def amender(index: EpisodeIndex) -> Amendment | None:
        state = index.log.state
        keys = {key for key, record in state.sources.items() if record.get("memo") == FROM_1}
        if keys - own.keys() or state.totals.episodes >= _CONVINCING_EPISODES:
            raise DataError(error)
        sources = {key: state.sources[key] | {"memo": FROM_0} for key in keys}
        return Amendment(state.files, as_logged, retypes=True, sources=sources) if keys else None

    return error.mended_by(amender)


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
    notes.warn(f"Column {column!r} counts from 1, so t is one less. It is kept as {STEP_FROM_1}.")
    return Rules("", "t", 1)
