"""Moving segments from a spool into the dataset, exactly once however often it is tried or cut short."""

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
from rollbeam.recording.spool import Segment, Spool, spool_home

# Each further upload means that `clean` took the last one within moments, which more tries will not cure.
_UPLOADS = 3
_logger = logging.getLogger(__name__)


def deliver(log: CommitLog, segments: Sequence[Segment]) -> int:
    """Commit those of one writer's segments that the log lacks, and remove all. Returns the rows added."""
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
    for segment in segments:
        segment.remove()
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
    """Commit what dead or failed recorders on this machine left for `root`. Returns the rows added.

    A spool that cannot be published is kept, with a warning.
    """
    rows = 0
    for abandoned in Spool.all_for(spool_home(spool), root):
        try:
            try:
                if abandoned.claim() and (segments := list(abandoned.segments())):
                    for segment in segments:
                        _check_intact(segment)
                    rows += deliver(CommitLog(root), segments)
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
