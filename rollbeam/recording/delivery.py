"""Moving parcels from a spool into the dataset, exactly once however often it is tried or cut short."""

import hashlib
import logging
import os
import shutil
import uuid
from collections.abc import Sequence
from dataclasses import replace

from rollbeam.errors import DataError, RollbeamError, StorageError
from rollbeam.io.commit import Committer, publish
from rollbeam.io.log import STAGING, CommitLog
from rollbeam.io.records import FileRecord
from rollbeam.io.storage import Location, PathLike
from rollbeam.io.writer import Receipt
from rollbeam.recording.spool import Parcel, Spool, spool_home

# Each further upload means that `clean` took the last one within moments, which more tries will not cure.
_UPLOADS = 3
_logger = logging.getLogger(__name__)


def deliver(log: CommitLog, parcels: Sequence[Parcel]) -> int:
    """Commit those of one writer's parcels that the log lacks, and remove all. Returns the rows added."""
    log.refresh()
    rows = sum(parcel.rows for parcel in _uncommitted(log, parcels))
    if not rows:
        publish(log)  # The commit landed, but its writer may have died before moving the files.
    uploads = 0
    while waiting := _uncommitted(log, parcels):
        if (uploads := uploads + 1) > _UPLOADS:
            raise StorageError(
                "`rollbeam clean` keeps removing files before they are committed",
                "Give it a longer --older-than.",
                place=log.root,
            )
        merged = Receipt()  # As one receipt, so that an episode's later steps never land before its first.
        for parcel in waiting:
            _check_fits(log, parcel)
            files = [_upload(parcel, file, log.root) for file in parcel.receipt.files]
            merged.merge(replace(parcel.receipt, files=files))
        for warning in Committer(log, waiting[0].origin).commit([merged]).warnings:
            _logger.warning("%s: %s", log.root, warning)
    for parcel in parcels:
        parcel.remove()
    return rows


def _uncommitted(log: CommitLog, parcels: Sequence[Parcel]) -> list[Parcel]:
    return [parcel for parcel in parcels if log.state.work.isdisjoint(parcel.receipt.work)]


def _check_fits(log: CommitLog, parcel: Parcel) -> None:
    """Refuse before uploading, or each later recorder would leave another copy in staging."""
    if log.state.schema is not None and parcel.receipt.schema is not None:
        try:
            log.state.schema.widened(parcel.receipt.schema, exact=True)
        except DataError as error:
            raise DataError(error, place=log.root) from error


def _upload(parcel: Parcel, file: FileRecord, root: Location) -> FileRecord:
    name = f"{uuid.uuid4().hex}.staged"
    kept = parcel.path_of(file)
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
    """Commit what dead or failed recorders on this machine left for `root`. Returns the rows added.

    A spool that cannot be published is kept, with a warning.
    """
    rows = 0
    for abandoned in Spool.all_for(spool_home(spool), root):
        try:
            try:
                if abandoned.claim() and (parcels := list(abandoned.parcels())):
                    for parcel in parcels:
                        _check_intact(parcel)
                    rows += deliver(CommitLog(root), parcels)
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


def _check_intact(parcel: Parcel) -> None:
    for file in parcel.receipt.files:
        with open(parcel.path_of(file).url, "rb") as opened:
            if hashlib.file_digest(opened, "sha256").hexdigest() != file.sha256:
                raise DataError("this file has changed since it was written.", place=parcel.path_of(file))
