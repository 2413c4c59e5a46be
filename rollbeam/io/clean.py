"""Removing the staging files that failed attempts leave behind."""

import time
import uuid

from rollbeam.io.commit import new_commit, publish
from rollbeam.io.committed import open_log
from rollbeam.io.log import STAGING, CommitLog
from rollbeam.io.storage import Entry, Location


def clean(root: Location, older_than: float) -> tuple[list[Entry], list[Entry]]:
    """Finish interrupted moves, and delete old files that no commit names. Returns the deleted and the kept.

    The names are committed first, so a slow writer cannot commit a file that is about to go.
    """
    staged = [entry for entry in (root / STAGING).files() if entry.location.parent == root / STAGING]
    log = CommitLog(root) if staged else open_log(root)
    cutoff, writer = time.time() - older_than, uuid.uuid4().hex
    while True:
        committed = {file.staged for file in log.state.files}
        unreferenced = [entry for entry in staged if entry.location.name not in committed]
        old = [entry for entry in unreferenced if entry.modified <= cutoff]
        names = sorted({entry.location.name for entry in old} - log.state.condemned)
        if not names or log.append(new_commit(writer, origin={"command": "clean"}, condemned=names)):
            break
    for entry in old:
        entry.location.delete()
    publish(log)
    return old, [entry for entry in unreferenced if entry.modified > cutoff]
