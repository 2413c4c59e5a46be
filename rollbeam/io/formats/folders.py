"""Columns from the names of the folders that a source file lies in."""

import contextlib
import datetime
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.spec import RESERVED_COLUMNS
from rollbeam.io.storage import Location

_PAIR = re.compile(r"([A-Za-z_][\w.-]*)=(.*)")
_DATE = re.compile(
    r"(?:^|/)((?:19|20)\d\d)([-/_]?)(\d\d)\2(\d\d)(?:[-/_T ]([01]\d|2[0-3])(?:[-:_]?\d\d){0,2}Z?)?(?=/|$)"
)
_DATE_PARTS = re.compile(r"[\d_T:Z -]+")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def folder_values(file: Location, roots: Sequence[Location]) -> dict[str, Any]:
    """The columns that a file's folders give.

    `key=value` folders give text; a folder such as `2026-01-31`, or `2026/01/31/13`, `date` and `hour`.

    Folders count from the source down, and above it for as long as they are of these kinds.
    """
    names = file.url.split("/")[:-1]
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
    return [name for name in file.url.split("/")[:-1] if _PAIR.fullmatch(name) or _DATE_PARTS.fullmatch(name)]


def with_folder_columns(batch: Episodes, values: Mapping[str, Any]) -> Episodes:
    """Add the folders' values to `batch` as columns.

    A column that the rows have themselves is left as it is. A value may be an array, one per row.
    """
    for name, value in values.items():
        if name not in RESERVED_COLUMNS and not batch.known(name).any():
            column = value if isinstance(value, pa.Array) else pa.repeat(value, batch.num_steps)
            batch = batch.with_column(name, column)
    return batch
