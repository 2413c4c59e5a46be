"""Making `data/` agree with the log: retiring the files that a commit removed, and publishing new ones.

A file only ever moves one way, from `_staging/` to `data/` to `_retired/`. So any writer can finish the
moves of any other, however old its view of the log is.
"""

import contextlib
import functools
from collections.abc import Mapping, Sequence

from rollbeam.errors import StorageError
from rollbeam.io.dataset.log import DATA, RETIRED, STAGING, CommitLog, retired_place
from rollbeam.io.dataset.metadata import FileRecord
from rollbeam.io.storage.location import Location


def publish(log: CommitLog) -> None:
    """Move every committed file that is still staged into `data/`, whoever committed it.

    Removed files go first, so that a plain reader never finds a row twice.
    """
    settle(log)
    root, live = log.root, log.live
    names = {entry.location.name for entry in (root / STAGING).files()}
    files = sorted((live[name] for name in names if name in live), key=lambda file: file.name)
    vanished: list[FileRecord] = []
    root.for_each(functools.partial(_publish_file, root, vanished), files)
    if vanished or (files and not root.is_local):
        # A cloud moves by copying, so a slow copy may land after a later commit has retired its file.
        log.refresh()
        retire(root, DATA, {file.name: file.staged for file in files if file.staged in log.state.retired})
    for file in vanished:
        if file.staged not in log.state.retired:
            cause = f"the file is committed but has vanished from {root / STAGING / file.staged}"
            raise StorageError(cause, "Restore it from a copy.", place=root / DATA / file.name)


def _publish_file(root: Location, vanished: list[FileRecord], file: FileRecord) -> None:
    target = root / DATA / file.name
    try:
        (root / STAGING / file.staged).move_to(target)
    except FileNotFoundError:
        if target.size() != file.bytes:  # Otherwise another writer has just moved it.
            vanished.append(file)


def settle(log: CommitLog) -> None:
    """Retire the files that the latest rewrite removed, unless a mark says that it has been done.

    No rewrite is committed before the last one is settled, so the earlier ones need no look.
    """
    root, state, mark = log.root, log.state, log.root / RETIRED / "settled"
    if not state.rewrites or log.settled == (version := state.rewrites[-1].version):
        return
    marked = b""
    with contextlib.suppress(FileNotFoundError):
        marked = mark.read_bytes()
    if marked != b"%d" % version:
        # Staging first, so that nobody can publish one of them once `data/` has been listed.
        staged = set((root / STAGING).children())
        retire(root, STAGING, {name: name for name in state.retiring if name in staged})
        published = set((root / DATA).children())
        retire(root, DATA, {name: key for key, name in state.retiring.items() if name in published})
        mark.write_bytes(b"%d" % version)
    log.settled = version


def retire(root: Location, folder: str, files: Mapping[str, str]) -> None:
    """Move files to `_retired/`. `files` has their staged names, by their names in `folder`."""

    def move(name: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # Another writer was quicker.
            (root / folder / name).move_to(retired_place(root, files[name]))

    root.for_each(move, sorted(files))


def retired_among(log: CommitLog, names: Sequence[str]) -> dict[str, str]:
    """The staged names of the retired files among these, which were in `data/` before `log` was read."""
    live, retired = {file.name for file in log.state.files}, {key[:8]: key for key in log.state.retired}
    suffixes = {name: name.removesuffix(".parquet").rpartition("-")[2] for name in names if name not in live}
    return {name: retired[suffix] for name, suffix in suffixes.items() if suffix in retired}


def discard(log: CommitLog, files: Sequence[FileRecord]) -> None:
    """Delete those of these staged files that are not committed."""
    if files:
        log.refresh()
        unwanted = [log.root / STAGING / file.staged for file in files if not log.has_committed(file.staged)]
        log.root.for_each(Location.delete, unwanted)
