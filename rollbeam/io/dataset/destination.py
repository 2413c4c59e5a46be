"""Opening a dataset to write to it, and the lists of what its writers left out."""

import contextlib
import logging
import os
import time
import uuid
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from rollbeam.episodes.batch import concat
from rollbeam.episodes.transitions import to_transitions
from rollbeam.errors import StorageError, UsageError
from rollbeam.io.dataset.log import COMMITS, STAGING, CommitLog
from rollbeam.io.dataset.merging import Merge
from rollbeam.io.dataset.metadata import (
    compact_time,
    json_lines,
)
from rollbeam.io.dataset.notes import NOTES
from rollbeam.io.dataset.publishing import publish
from rollbeam.io.dataset.traces import TRACES
from rollbeam.io.storage.contract import Denied, Outage
from rollbeam.io.storage.location import Location

SKIPPED = "_skipped"
_logger = logging.getLogger(__name__)


class SkippedList:
    """The list of the records that one run skipped, saved as JSON Lines."""

    def __init__(self, root: Location) -> None:
        self.location = root / SKIPPED / f"{compact_time(time.time())}-{uuid.uuid4().hex[:8]}.jsonl"
        self.saved: list[str] = []

    def save(self, problems: Sequence[str]) -> None:
        if list(problems) != self.saved:
            self.location.write_bytes(json_lines({"problem": text} for text in problems))
            self.saved = list(problems)

    def save_conflicts(self, merge: Merge) -> None:
        """List the steps that a commit leaves out. They have no source file, so their rows are saved too."""
        found, sink = list(merge.conflicts()), pa.BufferOutputStream()
        pq.write_table(
            pa.table(to_transitions(concat([batch for _, batch in found]))), sink, compression="zstd"
        )
        (self.location.parent / self.location.name.replace(".jsonl", ".rows")).write_bytes(
            sink.getvalue().to_pybytes()
        )
        pieces = [
            (fault, *piece)
            for fault, batch in found
            for piece in zip(batch.ids, batch.first_t.tolist(), strict=True)
        ]
        self.save([fault.cause(eps_id, t) for fault, eps_id, t in pieces])


def open_destination(root: Location) -> CommitLog:
    """The log of the dataset at `root`, which may be new. It leaves nothing behind but a renewed checkpoint.

    Raises:
        UsageError: `root` holds something else, or cannot be written.
        StorageError: The store is down, which is no fault of the caller's.
    """
    root.check_writable()
    try:
        with contextlib.suppress(Denied):  # A policy for the keys below the dataset leaves out its own.
            if root.size() is not None:
                raise UsageError(
                    f"{root} is a file, but a dataset is a folder", "Choose another destination."
                )
        log = CommitLog(root)
        if not log.state.version:
            ours = (COMMITS, STAGING, SKIPPED, NOTES, TRACES)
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
