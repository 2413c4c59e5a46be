"""A live writer's spool: finished files that wait on local disk, and delivering them exactly once."""

import contextlib
import hashlib
import json
import logging
import math
import os
import shutil
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from rollbeam.errors import DataError, RollbeamError, StorageError, UsageError, describe
from rollbeam.io.concurrency import IS_POSIX, at_fork
from rollbeam.io.dataset.data_file import check_version
from rollbeam.io.dataset.log import STAGING, CommitLog
from rollbeam.io.dataset.metadata import Commit, FileRecord, Json, new_commit
from rollbeam.io.dataset.publishing import publish
from rollbeam.io.dataset.stats import EpisodeStats, PieceStats
from rollbeam.io.dataset.transaction import Committer
from rollbeam.io.dataset.writer import Receipt
from rollbeam.io.storage.location import Location, PathLike

if IS_POSIX:
    import fcntl

_REMEDY = "Free space there, or choose another folder with spool= or ROLLBEAM_SPOOL."
NO_FORK = threading.RLock()
"""Held during work that a fork must not copy half done."""
_held_locks: set[int] = set()
# Each further upload means that `clean` took the last one within moments, which more tries will not cure.
_UPLOADS = 3
# A lock may not reach other hosts. So their spools are published once quiet, and removed only much later.
_QUIET_SECONDS, _ABANDONED_SECONDS = 600, 7 * 86_400
_logger = logging.getLogger(__name__)


def _drop_inherited_locks() -> None:
    # A child that kept them would make its dead parent's spool look alive.
    while _held_locks:
        os.close(_held_locks.pop())
    NO_FORK.release()


at_fork(before=NO_FORK.acquire, after_in_parent=NO_FORK.release, after_in_child=_drop_inherited_locks)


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
        """`writer` is an id, with the names of its host after dots."""
        self.folder = Location(os.path.join(home, f"{_key(root)}-{writer}"))
        writer, *self._host = writer.split(".")
        self._writer, self._lock_path = writer, f"{self.folder}.lock"
        self._lock: int | None = None
        self._saved = 0

    @classmethod
    def new(cls, home: str, root: Location, writer: str) -> "Spool":
        return cls(home, root, ".".join([writer, *_this_host()]))

    @property
    def quiet_seconds(self) -> float:
        """How long ago it last changed, if it is another host's. One of ours counts as old."""
        if not self._host or set(self._host) & set(_this_host()):
            return math.inf
        entries = [*self.folder.files(), *Location(self._lock_path).files()]
        return time.time() - max((entry.modified for entry in entries), default=time.time())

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


def _this_host() -> tuple[str, ...]:
    """Digests of its name, which outlasts a restart, and of its running kernel, which containers share."""
    names, boot = [socket.gethostname()], Path("/proc/sys/kernel/random/boot_id")
    names += [boot.read_text()] if boot.exists() else []
    return tuple(hashlib.sha256(name.encode()).hexdigest()[:12] for name in names)


def _key(root: Location) -> str:
    scheme, _, rest = root.url.partition("://")
    aliases = {"gcs": "gs", "s3a": "s3", "az": "abfs"}
    name = os.path.realpath(root.url) if root.is_local else f"{aliases.get(scheme, scheme)}://{rest}"
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


def _load(saved: Location) -> Segment:
    try:
        document = json.loads(saved.read_bytes())
        check_version(document, saved)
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


def deliver(log: CommitLog, segments: Sequence[Segment]) -> int:
    """Commit those of one writer's segments that the log lacks, and remove all. Returns the rows added."""
    rows = _commit(log, segments)
    for segment in segments:
        segment.remove()
    return rows


def _commit(log: CommitLog, segments: Sequence[Segment]) -> int:
    log.refresh()
    rows = sum(segment.rows for segment in _uncommitted(log, segments))
    if not rows:
        publish(log)  # The commit landed, but its writer may have died before moving the files.
    uploads = 0
    while waiting := _uncommitted(log, segments):
        if (uploads := uploads + 1) > _UPLOADS:
            raise StorageError(
                "`rollbeam clean` keeps removing files before they are committed",
                "Give it a longer --older-than.",
                place=log.root,
            )
        merged = Receipt()  # As one receipt, so that an episode's later steps never land before its first.
        for segment in waiting:
            _check_fits(log, segment)
            files = [_upload(segment, file, log.root) for file in segment.receipt.files]
            merged.merge(replace(segment.receipt, files=files))
        for warning in Committer(log, waiting[0].origin).commit([merged]).warnings:
            _logger.warning("%s: %s", log.root, warning)
    return rows


def _uncommitted(log: CommitLog, segments: Sequence[Segment]) -> list[Segment]:
    return [segment for segment in segments if log.state.work.isdisjoint(segment.receipt.work)]


def _check_fits(log: CommitLog, segment: Segment) -> None:
    """Refuse before uploading, or each later recorder would leave another copy in staging."""
    if log.state.schema is not None and segment.receipt.schema is not None:
        try:
            log.state.schema.widened(segment.receipt.schema, exact=True)
        except DataError as error:
            raise DataError(error, place=log.root) from error


def _upload(segment: Segment, file: FileRecord, root: Location) -> FileRecord:
    name = f"{uuid.uuid4().hex}.staged"
    kept = segment.path_of(file)
    given = kept.parent / name  # An upload takes its file away, and ours must stay until the commit.
    try:
        try:
            os.link(kept.url, given.url)
        except OSError:
            shutil.copyfile(kept.url, given.url)
        (root / STAGING / name).upload(given.url)
    finally:
        given.delete()
    return replace(file, staged=name)


def publish_abandoned(root: Location, spool: PathLike | None = None) -> int:
    """Commit what dead or failed recorders left in the spool folder for `root`. Returns the rows added.

    A spool that cannot be published is kept, with a warning.
    """
    rows = 0
    for abandoned in Spool.all_for(spool_home(spool), root):
        try:
            try:
                quiet = abandoned.quiet_seconds
                takes_over = quiet > _ABANDONED_SECONDS
                may_publish = abandoned.claim() if takes_over else quiet > _QUIET_SECONDS
                if may_publish and (segments := list(abandoned.segments())):
                    for segment in segments:
                        _check_intact(segment)
                    rows += (deliver if takes_over else _commit)(CommitLog(root), segments)
            finally:
                abandoned.release()
        except (RollbeamError, OSError) as error:
            _logger.warning(
                "%s holds rows that an earlier recorder did not publish, and they cannot be published now: "
                "%s They are kept for the next recorder to try. Delete that folder to give them up.",
                abandoned.folder,
                error,
            )
    if rows:
        _logger.warning("%s: published %d rows that an earlier recorder left on local disk.", root, rows)
    return rows


def _check_intact(segment: Segment) -> None:
    for file in segment.receipt.files:
        with open(segment.path_of(file).url, "rb") as opened:
            if hashlib.file_digest(opened, "sha256").hexdigest() != file.sha256:
                raise DataError("this file has changed since it was written.", place=segment.path_of(file))
