"""Removing what a dataset no longer needs: failed runs' files, and versions that are too old."""

import datetime
import re
import time
import uuid
from dataclasses import dataclass, field, replace

from rollbeam.io.dataset.destination import SKIPPED
from rollbeam.io.dataset.index import INDEX, writers_index
from rollbeam.io.dataset.log import (
    COMMIT_NAME,
    COMMITS,
    DATA,
    RETIRED,
    STAGING,
    CommitLog,
    Expired,
    open_log,
    retired_place,
)
from rollbeam.io.dataset.metadata import Commit, Rewrite, new_commit
from rollbeam.io.dataset.notes import NOTES, append_with_notes, inherited_notes, version_of
from rollbeam.io.dataset.publishing import publish, retire, retired_among
from rollbeam.io.dataset.traces import TRACES, trace_names
from rollbeam.io.storage.location import Entry, Location

_OUR_NAME = re.compile(r"[0-9a-f]{32}\.staged(\.partial)?|\.[0-9a-f]{32}\.(probe|tmp)")
_NOTES_NAME = re.compile(r"\d+-[0-9a-f]{32}\.(notes|traces)")
# A temporary file beside the log or the index lives for moments, unless its writer was killed.
_TEMPORARY_SECONDS = 3600
# No commit is this short, and every `Expired` is.
_EXPIRED_BYTES = 100


@dataclass
class Cleaning:
    """What `clean` did.

    Attributes:
        removed: Files that failed runs left, and `kept` those that are too young to go.
        retired: The data files of versions that are no longer kept.
        lists: The lists of skipped records that were older than a deletion.
        oldest: The first version that can be opened.
    """

    removed: list[Entry]
    kept: list[Entry]
    retired: list[Entry] = field(default_factory=list)
    lists: list[Entry] = field(default_factory=list)
    oldest: int = 1


def clean(root: Location, older_than: float, keep_versions: float) -> Cleaning:
    """Finish interrupted moves, and delete what no kept version names. It is safe beside writers."""
    # Listed before the log is read, so that no file of a later commit is taken for a stray.
    staged = [
        entry
        for entry in (root / STAGING).files()
        if entry.location.parent == root / STAGING and _OUR_NAME.fullmatch(entry.location.name)
    ]
    published = (root / DATA).children()
    log = CommitLog(root) if staged else open_log(root)  # A first run may have died before any commit.
    now = time.time()
    over = [each for each in log.state.rewrites if _seconds(each) <= now - keep_versions]
    # Whatever was written before a deletion may hold its episodes, so it goes when their files do.
    erased = max((_seconds(each) for each in over if each.command == "delete"), default=0)
    done = _remove_leftovers(log, staged, max(now - older_than, erased))
    retire(root, DATA, retired_among(log, published))  # As when a copy was synchronised without deleting.
    _remove_temporary_files(root, max(now - max(older_than, _TEMPORARY_SECONDS), erased))
    if over:
        done.retired = _expire(log, over[-1].version)
        done.lists = [entry for entry in (root / SKIPPED).files() if entry.modified <= erased]
        _delete(root, done.lists)
    _remove_notes(log, oldest := log.oldest())
    _remove_traces(log, oldest)
    return replace(done, oldest=max(oldest, 1))


def _seconds(rewrite: Rewrite) -> float:
    return datetime.datetime.fromisoformat(rewrite.time).timestamp()


def _delete(root: Location, entries: list[Entry]) -> None:
    root.for_each(Location.delete, [entry.location for entry in entries])


def _remove_leftovers(log: CommitLog, staged: list[Entry], cutoff: float) -> Cleaning:
    """The names are committed first, so a slow writer cannot commit a file that is about to go."""

    def condemning(notes: str | None) -> Commit:
        origin = {"command": "clean"}
        return new_commit(uuid.uuid4().hex, log.state.time, origin=origin, condemned=names, notes=notes)

    while True:
        unreferenced = [entry for entry in staged if not log.has_committed(entry.location.name)]
        old = [entry for entry in unreferenced if entry.modified <= cutoff]
        names = sorted({entry.location.name for entry in old} - log.state.condemned)
        if not names or append_with_notes(log, inherited_notes(log.state), condemning):
            break
    # Once all is published, a retired name in staging is that of a file whose rows were never added.
    dropped = [entry for entry in staged if entry.location.name in log.state.retired]
    _delete(log.root, old)
    publish(log)
    _delete(log.root, dropped)
    return Cleaning(old, [entry for entry in unreferenced if entry.modified > cutoff])


def _remove_temporary_files(root: Location, cutoff: float) -> None:
    for folder in (COMMITS, INDEX, NOTES, RETIRED, SKIPPED, TRACES) if root.is_local else ():
        for name in filter(_OUR_NAME.fullmatch, (root / folder).children()):
            _delete(root, [entry for entry in (root / folder / name).files() if entry.modified <= cutoff])


def _expire(log: CommitLog, base: int) -> list[Entry]:
    """Remove the versions before the rewrite `base`, and return their data files.

    The commits go first, so a version that can still be opened has all its files.
    """
    root, commit = log.root, log.read(base)
    if not isinstance(commit, Commit) or commit.state is None:  # Another run has gone further.
        return []
    if log.checkpointed < base:
        log.write_checkpoint()
    expired, listed = Expired(base).to_bytes(), (root / COMMITS).files()
    commits = (entry for entry in listed if COMMIT_NAME.fullmatch(entry.location.name))
    old = [
        each.location
        for each in commits
        if int(each.location.name[:20]) < base and each.size > _EXPIRED_BYTES
    ]
    if old:
        log.path(1).write_bytes(expired)  # Readers find the oldest version from there.
        root.for_each(lambda location: location.write_bytes(expired), old)
    unneeded = {retired_place(root, name) for name in commit.state.retired}
    files = [entry for entry in (root / RETIRED).files() if entry.location in unneeded]
    _delete(
        root, [*files, *(entry for entry in listed if entry.location.name == "ids.cache")]
    )  # Version 1's.
    writers_index(log).renew(purge=True)
    return files


def _remove_notes(log: CommitLog, oldest: int) -> None:
    """Delete the files of notes that no kept commit names, and that no future one can."""

    def remove(name: str) -> None:
        commit = log.read(version_of(name)) if version_of(name) >= oldest else None
        named = (commit.state.notes if commit.state else [commit.notes]) if isinstance(commit, Commit) else ()
        if name not in named:
            (log.root / NOTES / name).delete()

    names = set(filter(_NOTES_NAME.fullmatch, (log.root / NOTES).children())) - set(log.state.notes)
    log.root.for_each(remove, [name for name in names if version_of(name) <= log.state.version])


def _remove_traces(log: CommitLog, oldest: int) -> None:
    """Likewise for the files of traces. A restore may have set aside those that a kept version needs."""

    def remove(name: str) -> None:
        commit = log.read(max(version_of(name), oldest))
        work = (commit.state.work if commit.state else commit.work) if isinstance(commit, Commit) else None
        if work is not None and name not in trace_names(work):
            (log.root / TRACES / name).delete()

    names = set(filter(_NOTES_NAME.fullmatch, (log.root / TRACES).children())) - trace_names(log.state.work)
    log.root.for_each(remove, [name for name in names if version_of(name) <= log.state.version])
