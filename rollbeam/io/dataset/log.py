"""The commit log and its checkpoint, and opening the data files that it names."""

import contextlib
import gzip
import json
import logging
import re
import zlib
from collections.abc import Iterator
from typing import IO

import pyarrow as pa

from rollbeam.errors import DataError, StorageError, UsageError, describe
from rollbeam.io.concurrency import map_at_once
from rollbeam.io.dataset.data_file import DataFile
from rollbeam.io.dataset.metadata import Commit, FileRecord, LogState, OtherVersion, check_stored_version
from rollbeam.io.storage.contract import Outage
from rollbeam.io.storage.location import Location

DATA, COMMITS, STAGING = "data", "_commits", "_staging"
CHECKPOINT_EVERY = 20
# A log this far past its checkpoint has lost it, or has an old one.
_FAR_BEHIND = 2 * CHECKPOINT_EVERY
_READS_AT_ONCE = 16
_COMMIT_NAME = re.compile(r"\d{20}\.json")
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError, OSError, pa.ArrowException)
_RESTORE = "Restore it from a copy, or convert the dataset's data/ folder into a new dataset."
_logger = logging.getLogger(__name__)


class FileIndex:
    """Finds committed files without a pass over all of them, which a long stream would feel."""

    def __init__(self) -> None:
        self.by_staged: dict[str, FileRecord] = {}
        self.first_ids: set[str] = set()
        self._count = 0

    def catch_up(self, files: list[FileRecord]) -> "FileIndex":
        for file in files[self._count :]:
            self.by_staged[file.staged] = file
            if file.first_id is not None:
                self.first_ids.add(file.first_id)
        self._count = len(files)
        return self


class CommitLog:
    """A view of one dataset's log. `state` moves only on `refresh` and `append`."""

    def __init__(self, root: Location, *, use_checkpoint: bool = True) -> None:
        self.root = root
        self._checkpoint = root / COMMITS / "checkpoint.json.gz"
        self.state = (use_checkpoint and self._read_checkpoint()) or LogState()
        self._checkpointed = self.state.version
        self._index = FileIndex()
        # A lost commit must not pass for the end of the log, or the next writer would fill the hole.
        can_list = root.is_local or not (self.state.version or root.is_read_only)
        last = self._last_listed() if can_list else 0
        self.refresh()
        if not last and self.state.version and self.read(self.state.version + 2) is not None:
            last = self.state.version + 2
            self.refresh()
        if self.state.version < last:
            missing = self.path(self.state.version + 1)
            raise DataError("this commit is missing, but later ones exist", _RESTORE, place=missing)

    @property
    def index(self) -> FileIndex:
        return self._index.catch_up(self.state.files)

    def path(self, number: int) -> Location:
        return self.root / COMMITS / f"{number:020d}.json"

    def read(self, number: int) -> Commit | None:
        path = self.path(number)
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            return None
        try:
            document = json.loads(data)
            check_stored_version(document, path)
            return Commit.from_json(document)
        except OtherVersion:
            raise
        except _MALFORMED as error:
            raise DataError(f"this commit is damaged ({describe(error)})", _RESTORE, place=path) from error

    def refresh(self) -> None:
        start = self.state.version
        while commit := self.read(self.state.version + 1):
            self.state.apply(commit)
            if self.state.version - start >= _FAR_BEHIND and not self.root.is_local:
                self._catch_up()
                return

    def _catch_up(self) -> None:
        """Read to the end, many commits at a time, since each costs a round trip."""
        while True:
            first = self.state.version + 1
            for commit in map_at_once(self.read, range(first, first + _READS_AT_ONCE)):
                if commit is None:
                    return
                self.state.apply(commit)

    def renew_checkpoint(self) -> None:
        """Save the state if the checkpoint is absent or old. Only writers call this."""
        if self.state.version - self._checkpointed >= CHECKPOINT_EVERY:
            self._write_checkpoint()

    def append(self, commit: Commit) -> bool:
        """Try to make `commit` the next one. False if another writer got there first.

        Raises:
            StorageError: The outcome is unknown, so nothing that the commit names may be deleted.
        """
        number = self.state.version + 1
        if not self.path(number).create(json.dumps(commit.to_json(), allow_nan=False).encode()):
            # A retry whose first reply was lost collides with its own commit.
            winner = self.read(number)
            if winner is None or winner.id != commit.id:
                self.refresh()
                return False
        self.state.apply(commit)
        self.renew_checkpoint()
        return True

    def _last_listed(self) -> int:
        names = (entry.location.name for entry in (self.root / COMMITS).files())
        return max((int(name[:20]) for name in names if _COMMIT_NAME.fullmatch(name)), default=0)

    def _read_checkpoint(self) -> LogState | None:
        try:
            document = json.loads(gzip.decompress(self._checkpoint.read_bytes()))
            check_stored_version(document, self._checkpoint)
            state = LogState.from_json(document)
        except (*_MALFORMED, EOFError, zlib.error):
            return None  # Absent, damaged or of another version: the commits say the same, more slowly.
        last = self.read(state.version)
        return state if last is not None and last.id == state.last_commit else None

    def _write_checkpoint(self) -> None:
        try:
            self._checkpoint.write_bytes(gzip.compress(json.dumps(self.state.to_json()).encode(), 1))
            self._checkpointed = self.state.version
        except StorageError as error:
            _logger.warning("No rows are lost, but the log's checkpoint was not renewed: %s", error)


def holds_dataset(root: Location) -> bool:
    """Whether there is a commit log at `root`."""
    if not root.is_read_only:
        return (root / COMMITS).exists()
    try:  # A web server may list no folder, and may refuse what is not there.
        return "?" not in root.url and (root / COMMITS / f"{1:020d}.json").exists()
    except Outage:
        raise
    except StorageError:
        return False


def open_log(root: Location) -> CommitLog:
    log = CommitLog(root)
    if not log.state.version:
        raise UsageError(
            "there is no Rollbeam dataset here",
            "Check the path, or make one with `rollbeam convert`.",
            place=root,
        )
    return log


def find_committed(root: Location, file: FileRecord) -> tuple[IO[bytes], Location]:
    """Open a file, wherever its move into `data/` has got to."""
    staged = root / STAGING / file.staged
    published = root / DATA / file.name if file.name else staged
    for place in (published, staged, published):
        with contextlib.suppress(FileNotFoundError):
            return place.open(moves_to=published), place
    raise DataError("this file is missing", "Restore it from a copy.", place=published)


@contextlib.contextmanager
def open_committed(root: Location, file: FileRecord) -> Iterator[DataFile]:
    opened, place = find_committed(root, file)
    with opened:
        data = DataFile(opened, place)
        if (rows := data.metadata.num_rows) != file.totals.steps:
            raise DataError(
                f"has {rows} rows, but the log says {file.totals.steps}",
                "Restore it from a copy.",
                place=place,
            )
        yield data
