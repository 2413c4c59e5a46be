"""The options that several commands share, and parsing them into the keywords of the Python functions."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

from rollbeam import errors
from rollbeam.errors import UsageError

_FLAGS = {
    "format": "from",
    "logging_policies": "logging-policy",
    "mapping": "map",
    "settings": "set",
    "tags": "tag",
    "format_options": "format-option",
}
Command = Callable[..., Any]
Keywords = dict[str, Any]


def as_flag(name: str, value: object) -> str:
    """Spell an option as the command line takes it. See `rollbeam.errors.option`."""
    if name == "beam_args":
        return "the options after `--`"
    flag = _FLAGS.get(name, name.replace("_", "-"))
    if isinstance(value, dict):
        return " ".join(f"--{flag} {_quoted(f'{key}={text}')}" for key, text in value.items())
    if value is None or isinstance(value, bool):
        return f"--no-{flag}" if value is False else f"--{flag}"
    return f"--{flag} {value!r}" if value in (",", ".") else f"--{flag} {_quoted(str(value))}"


def _quoted(text: str) -> str:
    return repr(text) if " " in text else text


def option(name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text)


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, show_default=False)


AsJson = Annotated[bool, option("--json", None, "Print one JSON object instead of text.")]
EnvKwargs = Annotated[str | None, option("--env-kwargs", "JSON", "Arguments for the environment.")]
FormatOptions = Annotated[
    list[str] | None, option("--format-option", "KEY=VALUE", "An option of one format or plug-in.")
]
MaxRows = Annotated[int | None, option("--max-rows-per-file", "N", "Start a new file at this many rows.")]
MaxSize = Annotated[
    str | None, option("--max-file-size", "SIZE", "Start a new file at this size; 256MiB by default.")
]
Compress = Annotated[
    list[str] | None,
    option("--compress", "COLUMN=CODEC[:LEVEL]", "zstd (the default), snappy, gzip, lz4, brotli or none."),
]
Version = Annotated[str | None, option("--version", "N|TIME", "Read a dataset as it was then.")]
Storage = Annotated[str | None, option("--storage-options", "JSON", "Settings for the cloud store's client.")]
Workers = Annotated[int, option("--workers", "N", "Processes to use. Options after -- go to Beam.")]


def json_object(text: str | None, keyword: str) -> dict[str, Any]:
    """Parse an option's JSON. The text is never shown, since it may hold a secret."""
    name = errors.option(keyword)
    try:
        value = json.loads(text or "{}")
    except json.JSONDecodeError as error:
        cause = f"{error.msg} at character {error.pos}"
        raise UsageError(f"{name} is not JSON ({cause})", "Write it like '{\"name\": 1}'.") from None
    if not isinstance(value, dict):
        raise UsageError(f"{name} must be a JSON object", "Write it like '{\"name\": 1}'.")
    return value


def pairs(texts: list[str] | None, keyword: str, form: str) -> dict[str, str]:
    name = errors.option(keyword)
    found: dict[str, str] = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise UsageError(f"{name} {text!r} is not of the form {form}", "Write it that way.")
        if found.setdefault(key, value) != value:
            raise UsageError(f"{name} gives {key!r} two values", "Keep one.")
    return found


def common(format_options: list[str] | None, storage: str | None) -> dict[str, Any]:
    """The keywords for `--format-option` and `--storage-options`."""
    return {
        "format_options": pairs(format_options, "format_options", "KEY=VALUE"),
        "storage_options": json_object(storage, "storage_options"),
    }


def with_group(name: str, build: Callable[..., Any]) -> Callable[[Command], Command]:
    """Put `build`'s options in the place of the command's parameter `name`, which gets what it returns."""

    def decorate(command: Command) -> Command:
        group = inspect.signature(build).parameters

        @functools.wraps(command)
        def call(**arguments: Any) -> Any:
            built = build(**{key: arguments.pop(key) for key in group})
            return command(**arguments, **{name: built})

        parameters = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for own in inspect.signature(command).parameters.values()
            for parameter in (group.values() if own.name == name else [own])
        ]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return call

    return decorate


def write_options(
    max_rows: MaxRows = None,
    max_size: MaxSize = None,
    compress: Compress = None,
    layout: Annotated[
        str, option("--layout", "full|compact", "compact leaves out each new_obs that the next row repeats.")
    ] = "full",
    images: Annotated[
        str,
        option("--images", "auto|raw", "auto stores each frame once, as it came; raw gives plain pixels."),
    ] = "auto",
    tags: Annotated[list[str] | None, option("--tag", "KEY=VALUE", "Add a constant text column.")] = None,
) -> Keywords:
    return {
        "max_rows_per_file": max_rows,
        "max_file_size": max_size,
        "compress": pairs(compress, "compress", "COLUMN=CODEC[:LEVEL]"),
        "layout": layout,
        "images": images,
        "tags": pairs(tags, "tags", "KEY=VALUE"),
    }


def read_options(
    where: Annotated[
        str | None,
        option("--where", "PREDICATE", "Select whole episodes, such as: return > 100 AND hash < 0.8"),
    ] = None,
    version: Version = None,
    source_format: Annotated[
        str | None, option("--from", "FORMAT", "The source's format, if detection fails.")
    ] = None,
    mapping: Annotated[
        list[str] | None,
        option("--map", "OURS=THEIRS", "Where a table keeps a column: a name, a,b,c or a glob."),
    ] = None,
    done_means: Annotated[
        str | None, option("--done-means", "terminated|truncated", "What an end with no stated reason is.")
    ] = None,
    time_limit: Annotated[
        int | None, option("--time-limit", "N", "Episodes of N steps were truncated.")
    ] = None,
    id_scope: Annotated[
        str, option("--id-scope", "source|file", "With file, episodes of different files are never the same.")
    ] = "source",
    spaces: Annotated[str | None, option("--spaces", "ENV", "Take the spaces from this environment.")] = None,
    no_videos: Annotated[
        bool, option("--no-videos", None, "Leave out the observations kept as video.")
    ] = False,
    on_error: Annotated[
        str, option("--on-error", "fail|skip", "What a damaged file or record does.")
    ] = "fail",
    delimiter: Annotated[
        str | None, option("--delimiter", "CHARACTER", "What separates a table's cells.")
    ] = None,
    decimal: Annotated[str | None, option("--decimal", ".|,", "A table's decimal mark.")] = None,
    encoding: Annotated[
        str | None, option("--encoding", "NAME", "A table's text encoding, such as cp1252.")
    ] = None,
) -> Keywords:
    return {
        "format": source_format,
        "where": where,
        "version": version,
        "mapping": pairs(mapping, "mapping", "OURS=THEIRS"),
        "done_means": done_means,
        "time_limit": time_limit,
        "id_scope": id_scope,
        "spaces": spaces,
        "videos": not no_videos,
        "on_error": on_error,
        "delimiter": delimiter,
        "decimal": decimal,
        "encoding": encoding,
    }
