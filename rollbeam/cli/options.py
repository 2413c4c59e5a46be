"""The options that several commands share, and parsing their text."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rollbeam.errors import UsageError

if TYPE_CHECKING:
    from rollbeam.io.write_options import WriteOptions


def option(name: str, metavar: str | None, text: str, panel: str | None = None, **settings: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel=panel, **settings)


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, show_default=False)


_FILES, _READING, _RUNNING = "Files written", "Reading", "Running"

AsJson = Annotated[bool, option("--json", None, "Print one JSON object instead of text.", _RUNNING)]
Storage = Annotated[
    str | None, option("--storage-options", "JSON", "Settings for the cloud store's client.", _RUNNING)
]
Workers = Annotated[int, option("--workers", "N", "Processes to use. Options after -- go to Beam.", _RUNNING)]

MaxRows = Annotated[
    int | None, option("--max-rows-per-file", "N", "Start a new file at this many rows.", _FILES)
]
MaxSize = Annotated[str, option("--max-file-size", "SIZE", "Start a new file at this size.", _FILES)]
Compress = Annotated[
    list[str] | None,
    option(
        "--compress",
        "COLUMN=CODEC[:LEVEL]",
        "zstd (the default), snappy, gzip, lz4, brotli or none. The column * means all others.",
        _FILES,
    ),
]
Layout = Annotated[
    str,
    option("--layout", "full|compact", "compact leaves out each new_obs that the next row repeats.", _FILES),
]
Tags = Annotated[list[str] | None, option("--tag", "KEY=VALUE", "Add a constant text column.", _FILES)]

From = Annotated[str | None, option("--from", "FORMAT", "The source's format, if detection fails.", _READING)]
Spaces = Annotated[
    str | None,
    option("--spaces", "ENV", "Take the observation and action spaces from this environment.", _READING),
]


def json_object(text: str | None, name: str) -> dict[str, Any]:
    """The text is never shown, since it may hold a secret."""
    try:
        value = json.loads(text or "{}")
    except json.JSONDecodeError as error:
        cause = f"{error.msg} at character {error.pos}"
        raise UsageError(f"{name} is not JSON ({cause}). Write it like '{{\"name\": 1}}'.") from None
    if not isinstance(value, dict):
        raise UsageError(f"{name} must be a JSON object. Write it like '{{\"name\": 1}}'.")
    return value


def pairs(texts: list[str] | None, name: str, form: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise UsageError(f"{name} {text!r} is not of the form {form}. Write it that way.")
        if found.setdefault(key, value) != value:
            raise UsageError(f"{name} gives {key!r} two values. Keep one.")
    return found


def write_options(
    max_rows: int | None, max_size: str, compress: list[str] | None, layout: str, tags: list[str] | None
) -> "WriteOptions":
    from rollbeam.io.write_options import WriteOptions

    return WriteOptions.create(
        max_rows_per_file=max_rows,
        max_file_size=max_size,
        compress=pairs(compress, "--compress", "COLUMN=CODEC[:LEVEL]"),
        layout=layout,
        tags=pairs(tags, "--tag", "KEY=VALUE"),
    )
