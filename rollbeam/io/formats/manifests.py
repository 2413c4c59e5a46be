"""The metadata files in which another project's dataset describes and names its other files."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rollbeam.errors import DataError, RollbeamError, describe
from rollbeam.io.limits import check_size
from rollbeam.io.sources.contract import Source, located, open_source
from rollbeam.io.storage.location import Entry, Location

# A list of a million episodes with their task texts is about 150 MB.
MAX_MANIFEST_BYTES = 256 << 20
MAX_TEMPLATE_LENGTH = 1024
_FIELD = re.compile(r"\{(\w+)(?::(?:0(\d))?d)?\}", re.ASCII)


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


@dataclass(frozen=True)
class PathTemplate:
    """A relative path with fields such as `{name}` and `{number:03d}`. Nothing else in it is interpreted.

    What it expands to is only ever looked up in a listing, so it cannot lead outside the source.
    """

    text: str

    @classmethod
    def parse(cls, text: str, fields: Collection[str]) -> "PathTemplate":
        if not isinstance(text, str) or len(text) > MAX_TEMPLATE_LENGTH:
            raise DataError(
                f"a path template must be text of at most {MAX_TEMPLATE_LENGTH:,} characters", "Correct it."
            )
        rest = _FIELD.sub(lambda field: "x" if field[1] in fields else "{", text)
        if "{" in rest or "}" in rest:
            raise DataError(
                f"the path template {text!r} has a field that is not understood",
                f"Use only {', '.join(f'{{{name}}}' for name in fields)}, with any width as in :03d.",
            )
        text = text.replace("\\", "/").removeprefix("./")
        if text.startswith("/") or "://" in text or ".." in text.split("/"):
            raise DataError(f"the path template {text!r} leads outside the dataset", "Make it a path inside.")
        return cls(text)

    def expand(self, values: Mapping[str, str | int]) -> str:
        return _FIELD.sub(lambda field: str(values[field[1]]).zfill(int(field[2] or 0)), self.text)

    def numbers_in(self, name: str) -> dict[str, int] | None:
        """The fields' values, if `name` fits with a number in each."""
        pieces = _FIELD.split(self.text)
        # Possessive, so that a template of many fields cannot make the match slow.
        match = re.fullmatch("([0-9]{1,18}+)".join(map(re.escape, pieces[::3])), name)
        return match and dict(zip(pieces[1::3], map(int, match.groups()), strict=True))
