"""Step numbers for sources that have only episode ids and row order."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, offsets_of
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError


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
