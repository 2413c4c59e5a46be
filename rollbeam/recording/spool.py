"""A live writer's folder on local disk, where finished files wait until they are committed."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from rollbeam.errors import DataError, StorageError, UsageError, describe
from rollbeam.io.commit import new_commit
from rollbeam.io.ledger import EpisodeStats, PieceStats
from rollbeam.io.log import STAGING
from rollbeam.io.parquet import check_version
from rollbeam.io.records import Commit, FileRecord, Json
from rollbeam.io.storage import Location, PathLike
from rollbeam.io.writer import Receipt

_REMEDY = "Free space there, or choose another folder with spool= or ROLLBEAM_SPOOL."

NO_FORK = threading.RLock()
"""Held during work that a fork must not copy half done."""
_held_locks: set[int] = set()


def _drop_inherited_locks() -> None:
    # A child that kept them would make its dead parent's spool look alive.
    while _held_locks:
        os.close(_held_locks.pop())
    NO_FORK.release()


os.register_at_fork(
    before=NO_FORK.acquire, after_in_parent=NO_FORK.release, after_in_child=_drop_inherited_locks
)


def spool_home(chosen: PathLike | None) -> str:
    """The folder that holds all spools. Not under the cache, which people and tools feel free to empty."""
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    home = Location.of(chosen or os.environ.get("ROLLBEAM_SPOOL") or f"{state}/rollbeam/spool")
    if not home.is_local:
        raise UsageError(f"spool {home} is not on local disk", "Give a local folder.")
    return home.url


def check_writable(home: str) -> None:
    try:
        os.makedirs(home, mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=home).close()
    except OSError as error:
        raise UsageError(f"cannot keep a spool there ({describe(error)})", _REMEDY, place=home) from error


@dataclass(frozen=True)
class Segment:
    """Files that are committed together, and the saved receipt that makes them outlive their writer."""

    saved: Location
    origin: Json
    receipt: Receipt

    @property
    def rows(self) -> int:
        return self.receipt.stats.totals.steps

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self.receipt.files)

    def path_of(self, file: FileRecord) -> Location:
        return self.saved.parent / STAGING / file.staged

    def remove(self) -> None:
        self.saved.delete()  # First, so that no receipt is ever left without its files.
        for file in self.receipt.files:
            self.path_of(file).delete()


class Spool:
    """One writer's segments for one destination. Whoever holds its lock owns it; a kill frees the lock."""

    def __init__(self, home: str, root: Location, writer: str) -> None:
        self.folder = Location(os.path.join(home, f"{_key(root)}-{writer}"))
        self._writer, self._lock_path = writer, f"{self.folder}.lock"
        self._lock: int | None = None
        self._saved = 0

    @classmethod
    def all_for(cls, home: str, root: Location) -> list["Spool"]:
        prefix = f"{_key(root)}-"
        names = {name.removesuffix(".lock") for name in Location(home).children() if name.startswith(prefix)}
        return [cls(home, root, name.removeprefix(prefix)) for name in sorted(names)]

    def claim(self) -> bool:
        """Take the lock, unless someone has it."""
        with NO_FORK, self._on_disk("lock"):
            os.makedirs(self.folder.parent.url, mode=0o700, exist_ok=True)
            lock = os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                with contextlib.suppress(BlockingIOError, FileNotFoundError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    # The last owner may have removed the file between our opening and locking it.
                    if os.path.samestat(os.fstat(lock), os.stat(self._lock_path)):
                        self._lock = lock
                        _held_locks.add(lock)
            finally:
                if self._lock is None:
                    os.close(lock)
        return self._lock is not None

    def release(self) -> None:
        """Give up the lock, and remove the folder unless segments are left in it."""
        if self._lock is None:
            return
        try:
            if not self._receipts():
                shutil.rmtree(self.folder.url, ignore_errors=True)  # It holds nothing that can be published.
            Location(self._lock_path).delete()
        finally:
            with NO_FORK:
                lock, self._lock = self._lock, None
                _held_locks.discard(lock)
                os.close(lock)

    def save(self, receipt: Receipt, origin: Json) -> Segment:
        """Make a segment of files that a `StagingWriter` has finished under `folder`."""
        self._saved += 1
        receipt.work = [f"{self._writer}/{self._saved}"]
        draft = new_commit(
            self._writer,
            origin=origin,
            files=receipt.files,
            totals=receipt.stats.totals,
            schema=receipt.schema,
            work=receipt.work,
        )
        saved = self.folder / f"{self._saved:012d}.json"
        saved.write_bytes(json.dumps(draft.to_json() | {"fragments": receipt.stats.pieces}).encode())
        return Segment(saved, origin, receipt)

    def segments(self) -> Iterator[Segment]:
        """What was saved and not yet removed, oldest first."""
        return (_load(self.folder / name) for name in self._receipts())

    def _receipts(self) -> list[str]:
        return [name for name in self.folder.children() if name.endswith(".json")]

    @contextlib.contextmanager
    def _on_disk(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"cannot {action} ({describe(error)})", _REMEDY, place=self.folder) from error


def _key(root: Location) -> str:
    scheme, _, rest = root.url.partition("://")
    aliases = {"gcs": "gs", "s3a": "s3", "az": "abfs"}
    name = os.path.realpath(root.url) if root.is_local else f"{aliases.get(scheme, scheme)}://{rest}"
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


def _load(saved: Location) -> Segment:
    try:
        document = json.loads(saved.read_bytes())
        check_version(document["format_version"], saved)
        fragments = {
            eps_id: [PieceStats(*piece) for piece in pieces]
            for eps_id, pieces in document.pop("fragments").items()
        }
        draft = Commit.from_json(document)
    except DataError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, pa.ArrowException) as error:
        raise DataError(f"this receipt is damaged ({describe(error)}).", place=saved) from error
    stats = EpisodeStats(totals=draft.totals, pieces=fragments)
    return Segment(saved, draft.origin, Receipt(draft.files, stats, draft.schema, draft.work))
