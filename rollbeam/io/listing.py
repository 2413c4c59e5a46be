"""The files under the paths that a user names."""

import os
from collections.abc import Sequence

from rollbeam.episodes.nests import natural_key
from rollbeam.errors import UsageError
from rollbeam.io.formats.contract import Source
from rollbeam.io.log import holds_dataset
from rollbeam.io.storage import Entry, Location, PathLike, StorageOptions


def source_roots(source: PathLike | Sequence[PathLike], options: StorageOptions) -> tuple[Location, ...]:
    paths = [source] if isinstance(source, str | os.PathLike) else source
    if not paths:
        raise UsageError("there is no source to read", "Give at least one path.")
    return tuple(dict.fromkeys(Location.of(path, options) for path in paths))


def path_order(url: str) -> list[list[str | int]]:
    """The order in which a source's files are read."""
    return list(map(natural_key, url.split("/")))


def _is_visible(entry: Entry, root: Location) -> bool:
    """Writers keep unfinished files under names that readers are meant to pass over."""
    names = entry.location.url[len(root.url) :].split("/")
    return not any(name.startswith((".", "_", "~$", "beam-temp-")) for name in names)


def list_source(root: Location, destination: Location | None = None) -> Source:
    if holds_dataset(root):  # The log lists a dataset's files.
        return Source(root, [])
    files = [
        entry
        for entry in root.files()
        if _is_visible(entry, root) and not (destination and entry.location.is_within(destination))
    ]
    return Source(root, sorted(files, key=lambda entry: path_order(entry.location.url)))
