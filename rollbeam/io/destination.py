"""Finding out that a dataset cannot be written before any work is done."""

import contextlib
import os
import uuid

from rollbeam.errors import StorageError, UsageError
from rollbeam.io.log import COMMITS, STAGING, CommitLog
from rollbeam.io.storage import Location


def open_destination(root: Location) -> CommitLog:
    """The log of the dataset at `root`, which may be new. The check leaves nothing behind.

    Raises:
        UsageError: `root` holds something else, or cannot be written.
    """
    try:
        if root.size() is not None:
            raise UsageError(f"{root} is a file, but a dataset is a folder. Choose another destination.")
        log = CommitLog(root)
        if not log.state.version:
            others = [name for name in root.children() if name not in (COMMITS, STAGING) and name[0] != "."]
            log.refresh()  # Another writer may have made the dataset just now.
            if others and not log.state.version:
                raise UsageError(
                    f"{root} holds {others[0]!r} and is not a dataset. Choose a new or empty folder."
                )
        _probe(root)
    except StorageError as error:
        raise UsageError(str(error)) from error
    return log


def _probe(root: Location) -> None:
    folder = root / STAGING
    if root.is_local:  # Where the first folder would be made, so that none has to be removed again.
        while not os.path.lexists(folder.url):
            folder = folder.parent
    probe = folder / f".{uuid.uuid4().hex}.probe"
    try:
        probe.write_bytes(b"probe")
    except (StorageError, FileNotFoundError) as error:
        cause = error.__cause__ or error
        reason = getattr(cause, "strerror", None) or str(error).removeprefix(f"{probe}: ")
        raise UsageError(f"{root}: cannot write there ({reason}). Choose another destination.") from error
    with contextlib.suppress(StorageError):  # A refused delete shows up when publishing, and loses nothing.
        probe.delete()
