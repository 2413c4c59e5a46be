"""Telling which source files are still being written."""

import contextlib
import os
import stat
import time
from collections.abc import Sequence

from rollbeam.io.formats.contract import Part
from rollbeam.io.storage import Entry

# A local file this fresh is watched until it is this old, to see whether it grows.
SETTLE_SECONDS = 1.0
# A file that is cut short and older than this is damaged, not on its way.
PATIENCE_SECONDS = 600.0


def age(part: Part) -> float:
    return time.time() - max(entry.modified for entry in part.files)


def has_changed(part: Part) -> bool:
    """Whether a local file differs from its listing. Objects in a cloud store appear whole or not at all."""
    return any(entry.location.files() != [entry] for entry in part.files if _is_listed_locally(entry))


def busy_parts(parts: Sequence[Part], min_age: float) -> set[str]:
    """The keys of the parts that are younger than `min_age`, open for writing, or growing."""
    busy = {part.key for part in parts if min_age and age(part) < min_age}
    local = [part for part in parts if part.key not in busy and _is_listed_locally(part.files[0])]
    if fresh := [part for part in local if abs(age(part)) < SETTLE_SECONDS]:
        time.sleep(min(SETTLE_SECONDS, max(0, SETTLE_SECONDS - min(map(age, fresh)))))
        busy.update(part.key for part in fresh if has_changed(part))
    if local and (held := _open_for_writing()):
        busy.update(
            part.key
            for part in local
            if any(os.path.realpath(file.location.url) in held for file in part.files)
        )
    return busy


def _is_listed_locally(entry: Entry) -> bool:
    # A dataset's files come from its log, with no time, and never change.
    return entry.location.is_local and bool(entry.modified)


def _open_for_writing() -> set[str]:
    """The files that the processes visible to us hold open for writing. Only Linux tells."""
    paths = set()
    for process in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError), os.scandir(f"/proc/{process}/fd") as descriptors:
            for descriptor in descriptors:
                with contextlib.suppress(OSError):
                    if descriptor.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        paths.add(os.readlink(descriptor.path))
    return paths
