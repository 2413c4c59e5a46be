"""Verifying a dataset against its log, and removing the files that failed runs left behind."""

import contextlib
import hashlib
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.io.dataset.data_file import DataFile
from rollbeam.io.dataset.log import DATA, STAGING, CommitLog, find_committed, open_log
from rollbeam.io.dataset.metadata import FileRecord, LogState, OtherVersion
from rollbeam.io.dataset.scan import Scan, SelectedFile
from rollbeam.io.dataset.transaction import new_commit, publish
from rollbeam.io.storage.location import Entry, Location

# The rest are counted, since one repeated run makes a problem of every episode.
MOST_EPISODES_NAMED = 100
_REWRITE = "Write the rows to a new dataset, each once and with its own episode's id."
_PIECES_IN_MEMORY = 100_000
_PIECE = np.dtype(
    [("id", "u8", 2), ("first_t", "i8"), ("next_t", "i8"), ("ended", "?"), ("file", "i4"), ("group", "i4")]
)
_OUR_NAME = re.compile(r"[0-9a-f]{32}\.staged(\.partial)?|\.[0-9a-f]{32}\.(probe|tmp)")


@dataclass
class Verification:
    state: LogState = field(default_factory=LogState)
    problems: list[str] = field(default_factory=list)
    unlisted_problems: int = 0
    warnings: list[str] = field(default_factory=list)


def verify(root: Location, on_file: Callable[[int, int], None] = lambda done, total: None) -> Verification:
    """Read every committed file. It changes nothing, and is safe beside writers."""
    # Listed before the log is read, so that a file published meanwhile is not taken for a stray.
    listed = {entry.location.url for entry in (root / DATA).files()}
    try:
        open_log(root)
        verdict = Verification(CommitLog(root, use_checkpoint=False).state)
    except OtherVersion:
        raise
    except DataError as error:
        return Verification(problems=[str(error)])
    files = verdict.state.files
    for stray in sorted(listed - {(root / DATA / file.name).url for file in files}):
        if stray.endswith(".parquet"):
            verdict.problems.append(
                f"{stray}: no commit names this file, but plain readers see it. Move it away."
            )
    with _PieceIndex(verdict.state.totals.episodes) as index:
        for number, file in enumerate(files):
            on_file(number, len(files))
            try:
                _check_file(root, file, number, index, verdict)
            except DataError as error:
                verdict.problems.append(str(error))
        faults = (fault for pieces in index.partitions() for fault in _faults(pieces))
        for count, (piece, fault) in enumerate(faults):
            if count >= MOST_EPISODES_NAMED:
                verdict.unlisted_problems += 1
            else:
                file = files[piece["file"]]
                verdict.problems.append(
                    f"{root / DATA / file.name}: episode {_id_of(root, file, piece)} {fault}"
                )
    return verdict


def _check_file(
    root: Location, file: FileRecord, number: int, index: "_PieceIndex", verdict: Verification
) -> None:
    published = root / DATA / file.name
    opened, place = find_committed(root, file)
    if place != published:
        verdict.warnings.append(f"{published} is committed but still in staging. `rollbeam clean` moves it.")
    with opened:
        checksum = hashlib.sha256()
        while block := opened.read(1 << 20):
            checksum.update(block)
        if opened.tell() != file.bytes:
            raise DataError(
                f"has {opened.tell()} bytes, but the log says {file.bytes}",
                "Restore it from a copy.",
                place=published,
            )
        if checksum.hexdigest() != file.sha256:
            raise DataError("its checksum differs from the log's", "Restore it from a copy.", place=published)
        data = DataFile(opened, published)
        if (rows := data.metadata.num_rows) != file.totals.steps:
            raise DataError(
                f"has {rows} rows, but the log says {file.totals.steps}", "Restore the log.", place=published
            )
    for group, batch in enumerate(Scan.of(root, [file], columns=())):
        index.add(batch, number, group)


class _PieceIndex(contextlib.ExitStack):
    """Where each piece lies, on disk and split by id so that one part at a time fits in memory."""

    def __init__(self, episodes: int) -> None:
        super().__init__()
        count = min(512, 1 + episodes // _PIECES_IN_MEMORY)
        self._parts = [self.enter_context(tempfile.TemporaryFile(prefix="rollbeam-")) for _ in range(count)]  # noqa: SIM115

    def add(self, batch: Episodes, file: int, group: int) -> None:
        pieces = np.zeros(len(batch), _PIECE)
        pieces["id"] = _id_hashes(batch)
        pieces["first_t"], pieces["next_t"] = batch.first_t, batch.first_t + batch.lengths
        pieces["ended"], pieces["file"], pieces["group"] = batch.endings != Ending.OPEN, file, group
        parts = pieces["id"][:, 0] % np.uint64(len(self._parts))
        for part in np.unique(parts).tolist():
            self._parts[part].write(pieces[parts == part].tobytes())

    def partitions(self) -> Iterator[Array]:
        for part in self._parts:
            part.seek(0)
            yield np.frombuffer(part.read(), _PIECE)


def _id_hashes(batch: Episodes) -> Array:
    # 64 bits alone would collide among a few billion episodes.
    return np.stack([hash_ids(batch.id_column, seed) for seed in (0, 1)], axis=1)


def _faults(pieces: Array) -> Iterator[tuple[np.void, str]]:
    """The first fault of each episode that has one, with its remedy."""
    pieces = pieces[np.lexsort((pieces["file"], pieces["first_t"], *pieces["id"].T))]
    follows = np.zeros(len(pieces), bool)
    follows[1:] = (pieces["id"][1:] == pieces["id"][:-1]).all(axis=1)
    expected = np.where(follows, np.roll(pieces["next_t"], 1), 0)
    wrong = np.flatnonzero((pieces["first_t"] != expected) | (follows & np.roll(pieces["ended"], 1)))
    _, firsts = np.unique(np.cumsum(~follows)[wrong], return_index=True)
    for row in wrong[firsts].tolist():
        first_t, due = pieces["first_t"][row], expected[row]
        if first_t < due:
            yield pieces[row], f"repeats step {first_t}. {_REWRITE}"
        elif follows[row] and pieces["ended"][row - 1]:
            yield pieces[row], f"goes on after its end at step {due - 1}. {_REWRITE}"
        else:
            steps = f"step {due}" if due == first_t - 1 else f"steps {due} to {first_t - 1}"
            yield pieces[row], f"lacks {steps}. Convert a new file that holds the missing rows."


def _id_of(root: Location, file: FileRecord, piece: np.void) -> str:
    group = int(piece["group"])
    (batch,) = Scan(root, [SelectedFile(file, groups=range(group, group + 1))], columns=())
    return str(batch.id_column[int((_id_hashes(batch) == piece["id"]).all(axis=1).argmax())].as_py())


def clean(root: Location, older_than: float) -> tuple[list[Entry], list[Entry]]:
    """Finish interrupted moves, and delete old files that no commit names. Returns the deleted and the kept.

    The names are committed first, so a slow writer cannot commit a file that is about to go.
    """
    staged = [
        entry
        for entry in (root / STAGING).files()
        if entry.location.parent == root / STAGING and _OUR_NAME.fullmatch(entry.location.name)
    ]
    log = CommitLog(root) if staged else open_log(root)  # A first run may have died before any commit.
    cutoff, writer = time.time() - older_than, uuid.uuid4().hex
    while True:
        committed = log.index.by_staged
        unreferenced = [entry for entry in staged if entry.location.name not in committed]
        old = [entry for entry in unreferenced if entry.modified <= cutoff]
        names = sorted({entry.location.name for entry in old} - log.state.condemned)
        if not names or log.append(new_commit(writer, origin={"command": "clean"}, condemned=names)):
            break
    root.for_each(Location.delete, [entry.location for entry in old])
    publish(log)
    return old, [entry for entry in unreferenced if entry.modified > cutoff]
