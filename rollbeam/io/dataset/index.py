"""The episode index: finding an episode's pieces and its note, by the hash of its id.

Both are looked up in caches under `_index/`, which writers keep up to date after each commit.
"""

import functools
import logging
from collections.abc import Collection, Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.columns import Path
from rollbeam.episodes.ids import combined, hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, StorageError
from rollbeam.io.dataset.log import CommitLog, open_committed
from rollbeam.io.dataset.metadata import ENDED, FileRecord
from rollbeam.io.dataset.notes import NOTE_FIELDS, inherited_notes, latest, read_notes, version_of
from rollbeam.io.dataset.scan import Scan, SelectedFile
from rollbeam.io.dataset.sorted_rows import SEGMENT_ROWS, Keep, SortedRows, among
from rollbeam.io.dataset.stats import LastRow, PieceStats, is_whole, joined
from rollbeam.io.storage.location import Location

INDEX = "_index"
_PIECES = pa.schema(
    {
        "hash": pa.uint64(),
        "group": pa.int32(),
        "first_t": pa.int64(),
        "length": pa.int64(),
        "ending": pa.uint8(),
    }
)
_logger = logging.getLogger(__name__)


class Earlier(NamedTuple):
    """What a dataset knows of an episode that new rows may continue.

    It has no `pieces` if a condition passed it over, or if all its rows were skipped. A reader sets
    `folder` to that whose files are ordered by name against the file of `last_row`.
    """

    next_t: int = 0
    pieces: Sequence[PieceStats] = ()
    last_row: LastRow | None = None
    folder: str = ""

    @property
    def has_ended(self) -> bool:
        return bool(self.pieces) and self.pieces[-1].ended

    @property
    def is_passed_over(self) -> bool:
        return not self.pieces and self.last_row is None


class EpisodeIndex:
    """The index of the version that `log` is at. It holds no open file.

    With `lenient`, the pieces of a data file that cannot be read count as absent, so that a damaged file
    stops no writer.
    """

    def __init__(self, log: CommitLog, *, lenient: bool = False) -> None:
        self.log, self._root, self._lenient = log, log.root, lenient
        self._pieces = SortedRows(log.root / INDEX, "pieces", _PIECES)
        self._notes = SortedRows(log.root / INDEX, "notes", NOTE_FIELDS)
        self._load_notes = functools.partial(read_notes, log.root)
        self._units: dict[str, int] = {}
        self._counted: tuple[object, int] = None, 0
        self.staged: dict[str, list[pa.RecordBatch]] = {}
        """The pieces of the files that are about to be committed, so that they are not read again."""

    def _file_units(self) -> dict[str, int]:
        """Each live file's position by its units. A file with very many pieces makes several."""
        files, (counted, count) = self.log.state.files, self._counted
        if counted is not files:
            self._units, count = {}, 0
        for number, file in enumerate(files[count:], count):
            self._units |= {f"{file.staged}/{share}": number for share in range(_shares(file))}
        self._counted = files, len(files)
        return self._units

    def _readable_pieces(self, unit: str) -> pa.Table | None:
        file, share = self.log.state.files[self._units[unit]], int(unit.rpartition("/")[2])
        groups = range(*(file.row_groups * edge // _shares(file) for edge in (share, share + 1)))
        if _shares(file) == 1 and (known := self.staged.pop(file.staged, None)):
            return pa.Table.from_batches(known, _PIECES)
        try:
            return pa.Table.from_batches(list(file_pieces(self._root, file, groups)), _PIECES)
        except DataError as error:
            if not self._lenient:
                raise
            _logger.warning("The episode index passes over a file: %s", error)
            return None

    def _load_pieces(self, unit: str) -> pa.Table:
        return self._readable_pieces(unit) or _PIECES.empty_table()

    def pieces(self, hashes: Array | None, keep: Keep | None = None) -> pa.Table:
        """A row for each piece of these episodes, or of all. `unit` is its file's position in the state."""
        return self._pieces.find(self._file_units(), self._load_pieces, _sorted(hashes), keep)

    def partial_pieces(self, hashes: Array | None = None) -> pa.Table:
        """Those of the pieces that are not a whole episode."""
        files = self.log.state.files
        units = {unit: number for unit, number in self._file_units().items() if files[number].partial_pieces}
        return self._pieces.find(units, self._load_pieces, _sorted(hashes), _is_partial)

    def notes(self, hashes: Array | None = None) -> pa.Table:
        """The latest note on each of these episodes that has one, or on all."""
        state, hashes = self.log.state, _sorted(hashes)
        if state.version1 is not None:
            notes = inherited_notes(state)
            return notes if hashes is None else notes.filter(among(notes["hash"].to_numpy(), hashes))
        if not state.notes:
            return NOTE_FIELDS.empty_table()
        units = {name: number for number, name in enumerate(state.notes)}
        return latest(self._notes.find(units, self._load_notes, hashes).sort_by("unit").drop_columns("unit"))

    def is_in(self, hashes: Array, names: Container[str]) -> bool:
        """Whether the data files or files of notes that have these staged names hold such an episode."""
        state, hashes = self.log.state, np.sort(hashes)
        files = {unit: n for unit, n in self._file_units().items() if state.files[n].staged in names}
        notes = {name: 0 for name in state.notes if name in names}
        pieces = self._pieces.find(files, self._load_pieces, hashes)
        return bool(len(pieces) or len(self._notes.find(notes, self._load_notes, hashes)))

    @property
    def has_earlier(self) -> bool:
        state = self.log.state
        return bool(state.unfinished or state.notes or any((state.version1 or {}).values()))

    def earlier(self, hashes: Array | None) -> dict[int, Earlier]:
        """By hash, those of these episodes that are unfinished or were passed over. None asks for all."""
        if not self.has_earlier:
            return {}
        held, notes = by_episode(self.partial_pieces(hashes)), self.notes(hashes)
        found = {key: Earlier(runs[-1].next_t, runs) for key, runs in held.items() if not is_whole(runs)}
        notes = notes.filter(pc.is_null(notes["deleted"])).select(["hash", "passed_over", *LastRow._fields])
        for key, passed_over, *row in zip(*notes.to_pydict().values(), strict=True):
            runs = held.get(key, [])
            if passed_over is not None and passed_over != ENDED and not runs:
                found[key] = Earlier(passed_over)
            elif row[0] is not None and not (runs and runs[-1].ended):
                last = LastRow(*row)
                found[key] = Earlier(max(runs[-1].next_t if runs else 0, last.next_t or 0), runs, last)
        return found

    def timed_out(self, hashes: Array) -> Array:
        """The sorted step keys of the rows at which these episodes were closed for being idle."""
        notes = self.notes(hashes).filter(pc.field("timed_out"))
        return np.sort(combined(notes["hash"].to_numpy(), notes["reached"].to_numpy() - 1))

    def read(
        self, pieces: pa.Table, columns: Container[str] | None, leaves: Collection[Path] | None = None
    ) -> Iterator[Episodes]:
        """The rows of these pieces' episodes that lie in their row groups. No other group is read."""
        state, hashes = self.log.state, np.unique(pieces["hash"].to_numpy())
        for batch in Scan(
            self._root, selected_groups(state.files, pieces), state.schema, columns, leaves=leaves
        ):
            if batch := batch.filter(among(hash_ids(batch.id_column), hashes)):
                yield batch

    def renew(self, *, purge: bool = False) -> None:
        """Bring the caches up to date. With `purge`, also take out all that is no longer live."""
        state, notes = self.log.state, set(self.log.state.notes)

        def is_retired(unit: str) -> bool:
            return unit.partition("/")[0] in state.retired

        def is_replaced(name: str) -> bool:
            return name not in notes and version_of(name) <= state.version

        self._pieces.renew(self._file_units(), self._readable_pieces, is_retired, purge=purge)
        self._notes.renew(state.notes, self._load_notes, is_replaced, purge=purge)

    def repair(self) -> None:
        """Renew, and also replace what is damaged where no lookup has been."""
        self._pieces.check()
        self._notes.check()
        self.try_renewing()

    def try_renewing(self, *, purge: bool = False) -> None:
        try:
            self.renew(purge=purge)
        except (StorageError, DataError, FileNotFoundError) as error:
            _logger.warning("No rows are lost, but the episode index was not renewed: %s", error)


def writers_index(log: CommitLog) -> EpisodeIndex:
    """The lenient index that goes with this view of the log, so that a long run reads each footer once."""
    index: EpisodeIndex = log.index or EpisodeIndex(log, lenient=True)
    log.index = index
    return index


def file_pieces(root: Location, file: FileRecord, groups: range) -> Iterator[pa.RecordBatch]:
    """The index's rows for these groups of a file, in order."""
    with open_committed(root, file) as data:
        for numbers, batch in data.outlines(groups):
            columns = [hash_ids(batch.id_column), numbers.astype(np.int32), batch.first_t, batch.lengths]
            yield pa.record_batch([*columns, batch.endings], schema=_PIECES)


def _shares(file: FileRecord) -> int:
    return min(file.row_groups, 1 + (file.totals.episodes + file.partial_pieces) // (SEGMENT_ROWS // 2))


def _sorted(hashes: Array | None) -> Array | None:
    return None if hashes is None else np.sort(hashes)


def _is_partial(pieces: pa.Table) -> Array:
    return np.asarray((pieces["first_t"].to_numpy() > 0) | (pieces["ending"].to_numpy() == Ending.OPEN.value))


def is_first(pieces: pa.Table) -> Array:
    return np.asarray(pieces["first_t"].to_numpy() == 0)


def selected_groups(files: Sequence[FileRecord], pieces: pa.Table) -> list[SelectedFile]:
    """The row groups that hold these pieces, in order."""
    places = np.unique(pieces["unit"].to_numpy().astype(np.int64) << 32 | pieces["group"].to_numpy())
    by_file = np.split(places, np.flatnonzero(np.diff(places >> 32)) + 1) if len(places) else []
    return [SelectedFile(files[each[0] >> 32], groups=(each & 0xFFFFFFFF).tolist()) for each in by_file]


def by_episode(pieces: pa.Table) -> dict[int, list[PieceStats]]:
    """Each episode's pieces, joined."""
    found: dict[int, list[PieceStats]] = {}
    columns = pieces.select(["hash", "first_t", "length", "ending"]).to_pydict().values()
    for key, first_t, length, ending in zip(*columns, strict=True):
        found.setdefault(key, []).append(PieceStats(first_t, first_t + length, ending != Ending.OPEN))
    return {key: joined(runs) for key, runs in found.items()}


class EpisodePieces:
    """Pieces in order of episode and step, with what they show of each episode.

    Attributes:
        firsts: Each episode's first row of `table`.
        episode: For each piece, the number of its episode.
        due: For each piece, the step at which it should begin.
        has_gap: For each piece, whether steps are missing before it.
        is_wrong: For each piece, whether it repeats a step or follows its episode's end.
    """

    def __init__(self, pieces: pa.Table) -> None:
        keys = [pieces[name].to_numpy() for name in ("unit", "first_t", "hash")]
        self.table = pieces.take(np.lexsort(keys))
        hashes, first_t, lengths, endings = (
            self.table[name].to_numpy() for name in ("hash", "first_t", "length", "ending")
        )
        follows = np.append(False, hashes[1:] == hashes[:-1])[: len(hashes)]
        self.firsts, self.episode = np.flatnonzero(~follows), np.cumsum(~follows) - 1
        self.due = np.where(follows, np.roll(first_t + lengths, 1), 0)
        self._ended = endings != Ending.OPEN
        self.is_wrong = (first_t < self.due) | (follows & np.roll(self._ended, 1))
        self.has_gap = (first_t > self.due) & ~self.is_wrong

    def any(self, marks: Array) -> Array:
        """For each episode, whether one of its pieces is marked."""
        return np.bincount(self.episode[marks], minlength=len(self.firsts)) > 0

    def counts(self) -> tuple[int, int, int]:
        """How many episodes there are, how many are open, and how many are not whole."""
        is_open = ~self.any(self._ended)
        return len(is_open), int(is_open.sum()), int((is_open | self.any(self.has_gap | self.is_wrong)).sum())
