"""The commit log and its checkpoint, its earlier versions, and opening the data files that it names."""

import bisect
import contextlib
import copy
import datetime
import gzip
import json
import logging
import re
import zlib
from collections.abc import Iterator
from numbers import Integral
from typing import IO, Any, NamedTuple, TypeAlias

import pyarrow as pa

from rollbeam.errors import DataError, StorageError, UsageError, describe, option
from rollbeam.io.concurrency import map_at_once
from rollbeam.io.dataset.data_file import FORMAT_VERSION, DataFile, Footer, OtherVersion, check_version
from rollbeam.io.dataset.metadata import Commit, FileRecord, LogState
from rollbeam.io.storage.contract import Outage
from rollbeam.io.storage.location import Location

DATA, COMMITS, STAGING, RETIRED = "data", "_commits", "_staging", "_retired"
CHECKPOINT_EVERY = 20
# A log this far past its checkpoint has lost it, or has an old one.
_FAR_BEHIND = 2 * CHECKPOINT_EVERY
_READS_AT_ONCE = 16
COMMIT_NAME = re.compile(r"\d{20}\.json")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OSError, pa.ArrowException)
_RESTORE = "Restore it from a copy, or convert the dataset's data/ folder into a new dataset."
_logger = logging.getLogger(__name__)
# A commit's number or a time, as a user gives it.
Version: TypeAlias = int | str | datetime.datetime | None


class VersionRemoved(StorageError):
    """A file that was read through an old view of the log has been cleaned away."""


class Expired(NamedTuple):
    """What `clean` leaves in the place of an old commit: the number of a later one with the whole state.

    The name stays taken, or a writer with an old view of the log would commit under it.
    """

    kept: int

    def to_bytes(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, "expired": self.kept}).encode()


def parse_version(version: Version) -> int | datetime.datetime | None:
    """A number or a time, from either or from their text. A time without a zone is in UTC."""
    if version is None:
        return None
    text = str(version).strip()
    if isinstance(version, Integral | str) and re.fullmatch(r"[0-9]{1,20}", text):
        return int(text)
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        remedy = "Give a number from `rollbeam history`, or a time such as '2027-01-31 12:00'."
        raise UsageError(f"{option('version')} is {version!r}", remedy) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)


class CommitLog:
    """A view of one dataset's log. `state` moves only on `refresh` and `append`."""

    def __init__(self, root: Location, *, use_checkpoint: bool = True) -> None:
        self.root = root
        self._checkpoint = root / COMMITS / "checkpoint.json.gz"
        self.state = (use_checkpoint and self._read_checkpoint()) or LogState()
        self.checkpointed = self.state.version
        self.settled = 0  # The latest rewrite whose old files are known to have left `data/`.
        self.index: Any = None  # See `writers_index`.
        self._live: dict[str, FileRecord] = {}
        self._counted: tuple[object, int] = None, 0
        # A lost commit must not pass for the end of the log, or the next writer would fill the hole.
        can_list = root.is_local or not (self.state.version or root.is_read_only)
        last = self._last_listed() if can_list else 0
        self.refresh()
        if not last and self.state.version and self.read(self.state.version + 2) is not None:
            last = self.state.version + 2
            self.refresh()
        if self.state.version < last:
            raise self._missing(self.state.version + 1)

    @property
    def live(self) -> dict[str, FileRecord]:
        """The state's files by staged name, kept up to date without a pass over all of them."""
        files, (counted, count) = self.state.files, self._counted
        if counted is not files:
            self._live, count = {}, 0
        self._live |= {file.staged: file for file in files[count:]}
        self._counted = files, len(files)
        return self._live

    def has_committed(self, staged: str) -> bool:
        return staged in self.live or staged in self.state.retired

    def path(self, number: int) -> Location:
        return self.root / COMMITS / f"{number:020d}.json"

    def read(self, number: int) -> Commit | Expired | None:
        path = self.path(number)
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            return None
        try:
            document = json.loads(data)
            check_version(document, path)
            if "expired" not in document:
                return Commit.from_json(document)
            if type(kept := document["expired"]) is not int or kept <= number:
                raise ValueError(f"expired is {kept!r:.40}")
            return Expired(kept)
        except OtherVersion:
            raise
        except _MALFORMED as error:
            raise DataError(f"this commit is damaged ({describe(error)})", _RESTORE, place=path) from error

    def _missing(self, number: int) -> DataError:
        return DataError("this commit is missing, but later ones exist", _RESTORE, place=self.path(number))

    def _kept(self, number: int, found: Commit | Expired | None) -> tuple[int, Commit]:
        """The commit that was found under `number` or, if that has expired, the one that stands for it."""
        while isinstance(found, Expired):
            number, found = found.kept, self.read(found.kept)
        if found is None:
            raise self._missing(number)
        return number, found

    def commits(self, first: int, last: int | None = None) -> Iterator[tuple[int, Commit]]:
        """The commits from `first` to `last` or to the end, with their numbers, but for expired ones."""
        number, read = first, 0
        while last is None or number <= last:
            # Each read costs a round trip, so a long way is read many commits at a time.
            count = _READS_AT_ONCE * (read >= _FAR_BEHIND) if last is None else last + 1 - number
            numbers = range(number, number + min(count, _READS_AT_ONCE))
            alone = self.root.is_local or count < 2
            for found in [self.read(number)] if alone else map_at_once(self.read, numbers):
                if found is None and last is None:
                    return
                number, commit = self._kept(number, found)
                yield number, commit
                number, read = number + 1, read + 1
                if isinstance(found, Expired):
                    break

    def refresh(self) -> None:
        for _, commit in self.commits(self.state.version + 1):
            self.state.apply(commit)

    def oldest(self) -> int:
        """The first version that is kept. That is 0, the empty dataset, until `clean` expires some."""
        first = self.read(1) if self.state.rewrites else None
        return self._kept(1, first)[0] if isinstance(first, Expired) else 0

    def at(self, version: int | datetime.datetime) -> "CommitLog":
        """A view for reading the dataset after that commit, or as it was at that time."""
        latest, oldest = self.state.version, self.oldest()

        def time_of(number: int) -> datetime.datetime:
            return datetime.datetime.fromisoformat(self._kept(number, self.read(number))[1].time)

        number, first = version, max(oldest, 1)
        if isinstance(number, datetime.datetime):
            earlier = bisect.bisect(range(first, latest + 1), number, key=time_of)
            number = first - 1 + earlier if earlier else -1
        view = copy.copy(self)
        view.state, view.index = LogState(), None
        if oldest <= number <= latest:
            start = max((each.version for each in self.state.rewrites if each.version <= number), default=1)
            for _, commit in self.commits(start, number):
                view.state.apply(commit)
        if view.state.version != number or number < oldest:
            raise UsageError(
                f"version {version} is not among those kept, which are {first} "
                f"({time_of(first):%Y-%m-%d %H:%M:%S} UTC) to {latest}",
                "Choose one that `rollbeam history` lists.",
                place=self.root,
            )
        return view

    def renew_checkpoint(self) -> None:
        """Save the state if the checkpoint is absent or old. Only writers call this."""
        rewritten = self.state.rewrites[-1].version if self.state.rewrites else 0
        if self.state.version - self.checkpointed >= CHECKPOINT_EVERY or self.checkpointed < rewritten:
            try:
                self.write_checkpoint()
            except StorageError as error:
                _logger.warning("No rows are lost, but the log's checkpoint was not renewed: %s", error)

    def write_checkpoint(self) -> None:
        self._checkpoint.write_bytes(gzip.compress(json.dumps(self.state.to_json()).encode(), 1))
        self.checkpointed = self.state.version

    def append(self, commit: Commit) -> bool:
        """Try to make `commit` the next one. False if another writer got there first.

        Raises:
            StorageError: The outcome is unknown, so nothing that the commit names may be deleted.
        """
        number = self.state.version + 1
        if not self.path(number).create(json.dumps(commit.to_json(), allow_nan=False).encode()):
            # A retry whose first reply was lost collides with its own commit.
            winner = self.read(number)
            if not isinstance(winner, Commit) or winner.id != commit.id:
                self.refresh()
                return False
        if self.state.version1 is not None:  # So that nobody need read those long commits again.
            self.checkpointed = -CHECKPOINT_EVERY
        self.state.apply(commit)
        self.renew_checkpoint()
        return True

    def _last_listed(self) -> int:
        names = (self.root / COMMITS).children()
        return max((int(name[:20]) for name in names if COMMIT_NAME.fullmatch(name)), default=0)

    def _read_checkpoint(self) -> LogState | None:
        try:
            document = json.loads(gzip.decompress(self._checkpoint.read_bytes()))
            check_version(document, self._checkpoint)
            state = LogState.from_json(document)
        except (*_MALFORMED, EOFError, zlib.error):
            return None  # Absent, damaged or of another version: the commits say the same, more slowly.
        last = self.read(state.version)
        return state if isinstance(last, Commit) and last.id == state.last_commit else None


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


def open_log(root: Location, version: int | datetime.datetime | None = None) -> CommitLog:
    """The log of an existing dataset. With a `version`, it is only for reading."""
    log = CommitLog(root)
    if not log.state.version:
        raise UsageError(
            "there is no Rollbeam dataset here",
            "Check the path, or make one with `rollbeam convert`.",
            place=root,
        )
    return log if version is None or version == log.state.version else log.at(version)


def retired_place(root: Location, staged: str) -> Location:
    return root / RETIRED / f"{staged.partition('.')[0]}.retired"


def file_remedy() -> str:
    """What to do about a data file that is lost or damaged."""
    return (
        f"Restore it from a copy, convert any sources that it had again with {option('replace', True)}, or "
        f"convert the dataset into a new one with {option('on_error', 'skip')}."
    )


def find_committed(root: Location, file: FileRecord) -> tuple[IO[bytes], Location]:
    """Open a file, wherever it has got to on its way from `_staging/` through `data/` to `_retired/`."""
    staged, retired = root / STAGING / file.staged, retired_place(root, file.staged)
    published = root / DATA / file.name if file.name else staged
    for place in (published, staged, published, retired):
        with contextlib.suppress(FileNotFoundError):
            return place.open(moves_to=(published, retired)), place
    if file.staged in CommitLog(root).state.retired:
        raise VersionRemoved(
            "this file belongs to a version that `rollbeam clean` has removed",
            f"Open the dataset again, and give clean a longer {option('keep_versions')}.",
            place=published,
        )
    raise DataError("this file is missing", file_remedy(), place=published)


@contextlib.contextmanager
def open_committed(root: Location, file: FileRecord, footer: Footer | None = None) -> Iterator[DataFile]:
    opened, place = find_committed(root, file)
    with opened:
        data = DataFile(opened, place, file_remedy(), footer=footer)
        if (rows := data.metadata.num_rows) != file.totals.steps:
            cause = f"has {rows} rows, but the log says {file.totals.steps}"
            raise DataError(cause, file_remedy(), place=place)
        yield data
