"""Verifying a dataset: its files against the log, their cells against their spaces, and its episodes."""

import contextlib
import datetime
import hashlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.io.dataset.data_file import OtherVersion
from rollbeam.io.dataset.index import EpisodePieces
from rollbeam.io.dataset.log import DATA, STAGING, CommitLog, file_remedy, find_committed, open_log
from rollbeam.io.dataset.metadata import FileRecord, LogState
from rollbeam.io.dataset.notes import IdSet, read_notes
from rollbeam.io.dataset.publishing import retired_among
from rollbeam.io.dataset.scan import Scan, SelectedFile
from rollbeam.io.dataset.writer import check_cells
from rollbeam.io.storage.location import Location

# The rest are counted, since one repeated run makes a problem of every episode.
MOST_EPISODES_NAMED = 100
_PIECES_IN_MEMORY = 100_000
_PIECE = np.dtype(
    [("hash", "u8"), ("first_t", "i8"), ("length", "i8"), ("ending", "u1"), ("unit", "i4"), ("group", "i4")]
)
_UNDO = "Go back to before that write with `rollbeam restore`, or remove the episode with `rollbeam delete`."


@dataclass
class Verification:
    """What `verify` found. `gaps` names episodes that lack steps, which is no damage."""

    state: LogState = field(default_factory=LogState)
    problems: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    wrong_episodes: int = 0
    episodes_with_gaps: int = 0
    warnings: list[str] = field(default_factory=list)


def verify(
    root: Location,
    version: int | datetime.datetime | None = None,
    on_file: Callable[[int, int], None] = lambda done, total: None,
) -> Verification:
    """Read and decode every file of a version. It changes nothing, and is safe beside writers."""
    # Listed before the log is read, so that a file published meanwhile is not taken for a stray.
    listed = [entry.location.url.removeprefix(f"{root / DATA}/") for entry in (root / DATA).files()]
    try:
        open_log(root)
        log = CommitLog(root, use_checkpoint=False)
        found = Verification(log.state if version is None else log.at(version).state)
    except OtherVersion:
        raise
    except DataError as error:
        return Verification(problems=[str(error)])
    _check_strays(log, listed, found)
    for name in found.state.notes:
        with _noting(found):
            read_notes(root, name)
    with _PieceFiles(found.state.totals.episodes) as pieces:
        for number, file in enumerate(found.state.files):
            on_file(number, len(found.state.files))
            with _noting(found):
                _check_bytes(root, file, found)
                _check_rows(root, file, number, pieces, found)
        for part in pieces.parts():
            _check_episodes(root, part, found)
    return found


@contextlib.contextmanager
def _noting(found: Verification) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        found.problems.append(str(error))


def _check_strays(log: CommitLog, listed: list[str], found: Verification) -> None:
    retired, retiring = retired_among(log, listed), set(log.state.retiring.values())
    for name in sorted(set(listed) - {file.name for file in log.state.files}):
        place = log.root / DATA / name
        if name in retiring:
            found.warnings.append(f"{place} is removed but still there. `rollbeam clean` moves it.")
        elif name.endswith(".parquet") and place.exists():
            remedy = "`rollbeam clean` moves it away." if name in retired else "Move it away."
            found.problems.append(f"{place}: no commit names this file, but plain readers see it. {remedy}")


def _check_bytes(root: Location, file: FileRecord, found: Verification) -> None:
    published = root / DATA / file.name
    opened, place = find_committed(root, file)
    if place.parent == root / STAGING:
        found.warnings.append(f"{published} is committed but still in staging. `rollbeam clean` moves it.")
    _check_checksum(opened, file, published)


def is_damaged(root: Location, file: FileRecord) -> bool:
    """Whether a committed file is missing, or no longer has its bytes."""
    try:
        opened, place = find_committed(root, file)
        _check_checksum(opened, file, place)
    except DataError:
        return True
    return False


def _check_checksum(opened: IO[bytes], file: FileRecord, published: Location) -> None:
    with opened:
        checksum = hashlib.sha256()
        while block := opened.read(1 << 20):
            checksum.update(block)
        if opened.tell() != file.bytes:
            cause = f"has {opened.tell()} bytes, but the log says {file.bytes}"
            raise DataError(cause, file_remedy(), place=published)
        if checksum.hexdigest() != file.sha256:
            raise DataError("its checksum differs from the log's", file_remedy(), place=published)


def _check_rows(
    root: Location, file: FileRecord, number: int, pieces: "_PieceFiles", found: Verification
) -> None:
    misfit = None
    for group, batch in enumerate(Scan.of(root, [file], found.state.schema)):
        pieces.add(batch, number, group)
        try:
            check_cells(batch)
        except DataError as error:
            misfit = misfit or error
    if misfit is not None:
        raise DataError(misfit.cause, _UNDO, place=f"{root / DATA / file.name}: {misfit.place}")


class _PieceFiles(contextlib.ExitStack):
    """Where each piece lies, on disk and split by id so that one part at a time fits in memory."""

    def __init__(self, episodes: int) -> None:
        super().__init__()
        count = min(512, 1 + episodes // _PIECES_IN_MEMORY)
        self._parts = [self.enter_context(tempfile.TemporaryFile(prefix="rollbeam-")) for _ in range(count)]  # noqa: SIM115

    def add(self, batch: Episodes, file: int, group: int) -> None:
        ids, pieces = IdSet.of(batch.id_column), np.zeros(len(batch), _PIECE)
        pieces["hash"], pieces["unit"], pieces["group"] = ids.hashes, file, group
        pieces["first_t"], pieces["length"], pieces["ending"] = batch.first_t, batch.lengths, batch.endings
        # By the second hash, so that a collision of the first seldom falls into one part.
        parts = ids.checks % np.uint64(len(self._parts))
        for part in np.unique(parts).tolist():
            self._parts[part].write(pieces[parts == part].tobytes())

    def parts(self) -> Iterator[EpisodePieces]:
        for part in self._parts:
            part.seek(0)
            pieces = np.frombuffer(part.read(), _PIECE)
            yield EpisodePieces(pa.table({name: pieces[name].copy() for name in _PIECE.names or ()}))


def _check_episodes(root: Location, pieces: EpisodePieces, found: Verification) -> None:
    def firsts(marks: Array) -> Array:
        return np.flatnonzero(marks)[np.unique(pieces.episode[marks], return_index=True)[1]]

    def place(row: int) -> str:
        (piece,) = pieces.table[row : row + 1].to_pylist()
        file = found.state.files[piece["unit"]]
        (batch,) = Scan(root, [SelectedFile(file, groups=[piece["group"]])], columns=())
        eps_id = batch.id_column[int((hash_ids(batch.id_column) == piece["hash"]).argmax())].as_py()
        return f"{root / DATA / file.name}: episode {eps_id}"

    wrong, gaps, first_t = firsts(pieces.is_wrong), firsts(pieces.has_gap), pieces.table["first_t"].to_numpy()
    for row in wrong[: max(0, MOST_EPISODES_NAMED - found.wrong_episodes)].tolist():
        t, due = first_t[row], pieces.due[row]
        fault = f"repeats step {t}" if t < due else f"goes on after its end at step {due - 1}"
        found.problems.append(f"{place(row)} {fault}. {_UNDO}")
    for row in gaps[: max(0, MOST_EPISODES_NAMED - found.episodes_with_gaps)].tolist():
        due, last = pieces.due[row], first_t[row] - 1
        found.gaps.append(f"{place(row)} lacks {f'step {due}' if due == last else f'steps {due} to {last}'}.")
    found.wrong_episodes += len(wrong)
    found.episodes_with_gaps += len(gaps)
