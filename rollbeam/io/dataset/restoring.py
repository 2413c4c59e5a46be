"""Bringing back an earlier version of a dataset as a new commit."""

import contextlib
import uuid
from collections.abc import Callable
from dataclasses import replace

from rollbeam.io.dataset.index import EpisodeIndex, writers_index
from rollbeam.io.dataset.log import STAGING, CommitLog, find_committed
from rollbeam.io.dataset.metadata import FileRecord, LogState
from rollbeam.io.dataset.publishing import discard, publish
from rollbeam.io.dataset.rewriting import named, try_rewrite
from rollbeam.io.storage.location import Location


def restore(log: CommitLog, earlier: CommitLog, confirm: Callable[[LogState], None]) -> bool:
    """Commit the state of `earlier`. False if the dataset is like that already.

    `confirm` is shown the present state, and again if a writer changes its rows meanwhile. A retired file
    comes back as a copy under a new name, so that no slow writer can take it for one to retire.
    """
    wanted, copies, confirmed = earlier.state, dict[str, FileRecord](), None
    notes, origin = EpisodeIndex(earlier).notes(), {"command": "restore", "version": wanted.version}

    def copy(file: FileRecord) -> None:
        if file.staged not in copies or copies[file.staged].staged in log.state.condemned:
            copies[file.staged] = replace(file, staged=f"{uuid.uuid4().hex}.staged")
            _copy(log.root, file, log.root / STAGING / copies[file.staged].staged)

    while True:
        state, live, kept = log.state, log.live, {file.staged for file in wanted.files}
        gone = [file for file in wanted.files if file.staged not in live]
        try:
            if confirmed != (confirmed := (state.totals.episodes, state.totals.steps)):
                confirm(state)
            if is_same := _content(state) == _content(wanted):
                break
            log.root.for_each(copy, gone)
        except BaseException:
            discard(log, list(copies.values()))
            raise
        removed = [file for file in state.files if file.staged not in kept]
        before = min((file.name for file in (*removed, *gone)), default="")
        back = named([copies[file.staged] for file in gone], before, state.version + 1)
        new = {file.staged: each for file, each in zip(gone, back, strict=True)}
        content = replace(wanted, files=[new.get(file.staged, file) for file in wanted.files])
        if try_rewrite(log, origin, content, notes):
            break
    publish(log)
    discard(log, list(copies.values()))
    writers_index(log).try_renewing(purge=True)
    return not is_same


def _content(state: LogState) -> object:
    return [file.sha256 for file in state.files], state.work, state.sources, state.origins


def _copy(root: Location, file: FileRecord, target: Location) -> None:
    while True:
        opened, place = find_committed(root, file)
        opened.close()
        with contextlib.suppress(FileNotFoundError):  # It has just moved on.
            return place.copy_to(target)
