"""Finding out that a dataset cannot be written before any work is done."""

import contextlib
import logging
import os
import uuid

from rollbeam.errors import StorageError, UsageError
from rollbeam.io.commit import publish
from rollbeam.io.log import COMMITS, STAGING, CommitLog
from rollbeam.io.skipped import SKIPPED
from rollbeam.io.storage import Location
from rollbeam.io.stores.contract import Outage

_logger = logging.getLogger(__name__)


def open_destination(root: Location) -> CommitLog:
    """The log of the dataset at `root`, which may be new. It leaves nothing behind but a renewed checkpoint.

    Raises:
        UsageError: `root` holds something else, or cannot be written.
        StorageError: The store is down, which is no fault of the caller's.
    """
    root.check_writable()
    try:
        if root.size() is not None:
            raise UsageError(f"{root} is a file, but a dataset is a folder", "Choose another destination.")
        log = CommitLog(root)
        if not log.state.version:
            ours = (COMMITS, STAGING, SKIPPED)
            others = [name for name in root.children() if name not in ours and name[0] != "."]
            log.refresh()  # Another writer may have made the dataset just now.
            if others and not log.state.version:
                raise UsageError(
                    f"{root} holds {others[0]!r} and is not a dataset", "Choose a new or empty folder."
                )
        _probe(root)
    except Outage:
        raise
    except StorageError as error:
        raise UsageError(error) from error
    log.renew_checkpoint()
    return log


def resume_destination(root: Location) -> CommitLog:
    """Open the destination, and finish the moves that an earlier run left undone."""
    log = open_destination(root)
    publish(log)
    return log


def _probe(root: Location) -> None:
    folder = root / STAGING
    if root.is_local:  # Where the first folder would be made, so that none has to be removed again.
        while not os.path.lexists(folder.url):
            folder = folder.parent
    probe = folder / f".{uuid.uuid4().hex}.probe"
    try:
        probe.create(b"probe")
        overwrites = probe.create(b"again")
    except Outage as error:
        raise Outage(error.cause, error.remedy, place=root) from None
    except (StorageError, FileNotFoundError) as error:
        if reason := getattr(error.__cause__ or error, "strerror", None):
            raise UsageError(
                f"cannot write there ({reason})", "Choose another destination.", place=root
            ) from error
        assert isinstance(error, StorageError)
        raise UsageError(error.cause, error.remedy, place=root) from None
    if overwrites:
        _logger.warning(
            "%s: this store ignores create-if-absent, so writers that run at once can lose each other's "
            "commits. Use one writer at a time, or a store with conditional writes.",
            root,
        )
    with contextlib.suppress(StorageError):  # A refused delete shows up when publishing, and loses nothing.
        probe.delete()
