"""Listing a source's files, telling which are still being written, and reading their folders' names."""

import contextlib
import datetime
import os
import re
import stat
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.nests import natural_key
from rollbeam.episodes.schema import RESERVED_COLUMNS
from rollbeam.errors import UsageError
from rollbeam.io.dataset.log import holds_dataset
from rollbeam.io.sources.contract import Part, Source
from rollbeam.io.storage.location import Entry, Location, PathLike, StorageOptions

# A local file this fresh is watched until it is this old, to see whether it grows.
SETTLE_SECONDS = 1.0
# A file that is cut short and older than this is damaged, not on its way.
PATIENCE_SECONDS = 600.0
_PAIR = re.compile(r"([A-Za-z_][\w.-]*)=(.*)")
_DATE = re.compile(
    r"(?:^|/)((?:19|20)\d\d)([-/_]?)(\d\d)\2(\d\d)(?:[-/_T ]([01]\d|2[0-3])(?:[-:_]?\d\d){0,2}Z?)?(?=/|$)"
)
_DATE_PARTS = re.compile(r"[\d_T:Z -]+")
_DAY = re.compile(r"(?<!\d)20\d\d[-_]?[01]\d[-_]?[0-3]\d")
_COMPRESSED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd)$", re.IGNORECASE)
# As logrotate and Python's logging name old files: `app.jsonl.1`, `app.jsonl-20270131`, `app.log.2027-01-31`.
_ROTATED = re.compile(r"(\.[A-Za-z]+)(?:\.(\d{1,5})|[-._](\d{4}[-_]?\d\d[-_.T\d]*))$")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def source_roots(source: PathLike | Sequence[PathLike], options: StorageOptions) -> tuple[Location, ...]:
    if hasattr(source, "columns"):  # Its names would pass for paths.
        raise UsageError(
            f"the source is a {type(source).__name__}", "Save it as Parquet or CSV, and give the path."
        )
    paths: Any = list(source) if isinstance(source, Iterable) and not isinstance(source, str) else [source]
    if not paths:
        raise UsageError("there is no source to read", "Give at least one path.")
    return tuple(dict.fromkeys(Location.of(path, options) for path in paths))


def log_name(url: str) -> str:
    """The name that a file had before it was rotated or compressed."""
    return _rotation(url)[0]


def extension(location: Location) -> str:
    """The ending of a file's `log_name`, in lower case and without its dot."""
    _, dot, ending = log_name(location.name).rpartition(".")
    return ending.lower() if dot else ""


def is_compressed(location: Location) -> bool:
    return _COMPRESSED.search(location.name) is not None


def is_archived(location: Location, roots: Sequence[Location]) -> bool:
    """Whether a file is compressed and named for a day, so that no logger will use its name again."""
    is_dated = "date" in folder_values(location, roots) or _DAY.search(location.name) is not None
    return is_dated and is_compressed(location) and _rotation(location.name)[1][0] != "1"


def _rotation(url: str) -> tuple[str, list[str | int]]:
    """A file's log name, and a key that puts dates in order, then falling numbers, then the live file."""
    name = _COMPRESSED.sub("", url)
    if rotated := _ROTATED.search(name):
        rank: list[str | int] = ["1", -int(rotated[2])] if rotated[2] else ["0", 0, *natural_key(rotated[3])]
        return name[: rotated.end(1)], rank
    return name, ["2"]


def path_order(url: str) -> list[list[str | int]]:
    """The order in which a source's files are read: by name, and those of a rotated log oldest first."""
    name, rank = _rotation(url)
    return [*map(natural_key, name.split("/")), rank]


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


def age(part: Part) -> float:
    return time.time() - max(entry.modified for entry in part.files)


def has_changed(part: Part) -> bool:
    """Whether a local file differs from its listing. Objects in a cloud store appear whole or not at all."""
    return any(entry.location.files() != [entry] for entry in part.files if _is_listed_locally(entry))


def busy_parts(parts: Sequence[Part]) -> set[str]:
    """The keys of the parts that are open for writing, or growing."""
    busy, local = set[str](), [part for part in parts if _is_listed_locally(part.files[0])]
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


def _folder_names(file: Location) -> list[str]:
    return (unquote(file.url) if file.url.startswith(("http:", "https:")) else file.url).split("/")[:-1]


def folder_values(file: Location, roots: Sequence[Location]) -> dict[str, Any]:
    """The columns that a file's folders give.

    `key=value` folders give text; a folder such as `2026-01-31`, or `2026/01/31/13`, `date` and `hour`.

    Folders count from the source down, and above it for as long as they are of these kinds.
    """
    names = _folder_names(file)
    depths = [root.url.count("/") + 1 for root in roots if file.is_within(root)]
    start = min([len(names), *depths])
    while start and (_PAIR.fullmatch(names[start - 1]) or _DATE_PARTS.fullmatch(names[start - 1])):
        start -= 1
    pairs = [match for name in names[start:] if (match := _PAIR.fullmatch(name))]
    values: dict[str, Any] = {pair[1]: unquote(pair[2]) for pair in pairs if pair[2] != _HIVE_NULL}
    by_parts = "/".join(values.get(key, "").zfill(2) for key in ("year", "month", "day"))
    dated = (values.get(key, "") for key in ("date", "dt", "ds", "day"))
    for text in (*dated, by_parts, "/".join(names[start:])):
        for match in _DATE.finditer(text):
            with contextlib.suppress(ValueError):
                date = datetime.date(int(match[1]), int(match[3]), int(match[4]))
                return ({"hour": match[5]} if match[5] else {}) | values | {"date": date}
    return values


def partition(file: Location) -> list[str]:
    """A key on which the files of one task must agree, unless the format adds the folders' columns itself."""
    return [name for name in _folder_names(file) if _PAIR.fullmatch(name) or _DATE_PARTS.fullmatch(name)]


def with_folder_columns(batch: Episodes, values: Mapping[str, Any]) -> Episodes:
    """Add the folders' values to `batch` as columns.

    A column that the rows have themselves is left as it is. A value may be an array, one per row.
    """
    for name, value in values.items():
        if name not in RESERVED_COLUMNS and not batch.known(name).any():
            column = value if isinstance(value, pa.Array) else pa.repeat(value, batch.num_steps)
            batch = batch.with_column(name, column)
    return batch
