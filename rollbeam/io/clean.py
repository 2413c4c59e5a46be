"""Removing the staging files that failed attempts leave behind."""

import re
import time
import uuid

from rollbeam.io.commit import new_commit, publish
from rollbeam.io.committed import open_log
from rollbeam.io.log import STAGING, CommitLog
from rollbeam.io.storage import Entry, Location

_OUR_NAME = re.compile(r"[0-9a-f]{32}\.staged(\.partial)?|\.[0-9a-f]{32}\.(probe|tmp)")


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
