"""The options that several commands share, and parsing their text."""

import json
from typing import Annotated, Any

import typer

from rollbeam import errors
from rollbeam.errors import UsageError

_FLAGS = {
    "format": "from",
    "mapping": "map",
    "settings": "set",
    "tags": "tag",
    "format_options": "format-option",
}


def as_flag(name: str, value: object) -> str:
    """Spell an option as the command line takes it. See `rollbeam.errors.option`."""
    if name == "beam_args":
        return "the options after `--`"
    flag = _FLAGS.get(name, name.replace("_", "-"))
    if isinstance(value, dict):
        return " ".join(f"--{flag} {key}={text}" for key, text in value.items())
    if value is None or isinstance(value, bool):
        return f"--no-{flag}" if value is False else f"--{flag}"
    return f"--{flag} {value!r}" if value in (",", ".") or " " in str(value) else f"--{flag} {value}"


def option(name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text)


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, show_default=False)


AsJson = Annotated[bool, option("--json", None, "Print one JSON object instead of text.")]
EnvKwargs = Annotated[str | None, option("--env-kwargs", "JSON", "Arguments for the environment.")]
FormatOptions = Annotated[
    list[str] | None, option("--format-option", "KEY=VALUE", "An option of a format that a plug-in adds.")
]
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
