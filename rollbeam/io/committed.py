"""Opening a dataset's log, and the files that it names."""

import contextlib
from collections.abc import Iterator
from typing import IO

from rollbeam.errors import DataError, UsageError
from rollbeam.io.log import DATA, STAGING, CommitLog
from rollbeam.io.parquet import DataFile
from rollbeam.io.records import FileRecord
from rollbeam.io.storage import Location


def open_log(root: Location) -> CommitLog:
    log = CommitLog(root)
    if not log.state.version:
        raise UsageError(
            "there is no Rollbeam dataset here",
            "Check the path, or make one with `rollbeam convert`.",
            place=root,
        )
    return log


def find_committed(root: Location, file: FileRecord) -> tuple[IO[bytes], Location]:
    """Open a file, wherever its move into `data/` has got to."""
    staged = root / STAGING / file.staged
    published = root / DATA / file.name if file.name else staged
    for place in (published, staged, published):
        with contextlib.suppress(FileNotFoundError):
            return place.open(moves_to=published), place
    raise DataError("this file is missing", "Restore it from a copy.", place=published)


@contextlib.contextmanager
def open_committed(root: Location, file: FileRecord) -> Iterator[DataFile]:
    opened, place = find_committed(root, file)
    with opened:
        data = DataFile(opened, place)
        if (rows := data.metadata.num_rows) != file.totals.steps:
            raise DataError(
                f"has {rows} rows, but the log says {file.totals.steps}",
                "Restore it from a copy.",
                place=place,
            )
        yield data
