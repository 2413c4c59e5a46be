"""The metadata files in which a dataset describes its other files."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from rollbeam.errors import DataError, RollbeamError, describe
from rollbeam.io.formats.contract import Source, located, open_source
from rollbeam.io.limits import check_size
from rollbeam.io.storage import Entry, Location

# A list of a million episodes with their task texts is about 150 MB.
MAX_MANIFEST_BYTES = 256 << 20


@contextlib.contextmanager
def interpreting(place: object) -> Iterator[None]:
    """Name `place` in errors from the block, and report a missing or mistyped entry as damage."""
    try:
        with located(place):
            yield
    except RollbeamError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise DataError(
            f"the metadata is damaged or incomplete ({describe(error)})",
            "Restore it from a copy.",
            place=place,
        ) from error


def read_manifest(entry: Entry) -> bytes:
    check_size(entry.size, MAX_MANIFEST_BYTES, f"{entry.location}: the metadata")
    with open_source(entry.location) as opened:
        return opened.read(MAX_MANIFEST_BYTES)


def read_json(entry: Entry) -> Any:
    data = read_manifest(entry)
    with interpreting(entry.location):
        return json.loads(data)


def datasets_in(source: Source, marker: str) -> dict[Location, dict[str, Entry]]:
    """Each folder that has the file `marker`, with its files by relative name. The nearest owns a file."""
    folders: dict[str, dict[str, Entry]] = {
        entry.location.url[: -len(marker) - 1]: {}
        for entry in source.files
        if entry.location.url.endswith(f"/{marker}")
    }
    for entry in source.files if folders else ():
        folder = entry.location.url
        while "/" in folder:
            folder = folder.rpartition("/")[0]
            if folder in folders:
                folders[folder][entry.location.url[len(folder) + 1 :]] = entry
                break
    return {Location(folder or "/", source.root.options): files for folder, files in folders.items()}
