"""Turning the keywords that several functions and transforms share into checked options."""

import datetime
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

from rollbeam.episodes.expressions.predicate import Where
from rollbeam.episodes.schema import Spec
from rollbeam.errors import UsageError, as_dict
from rollbeam.io.dataset.log import parse_version
from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.export.writer import ExportOptions
from rollbeam.io.sources.contract import ReadOptions
from rollbeam.io.sources.registry import DATASET, split_format_options
from rollbeam.io.storage.location import Location

Age: TypeAlias = str | float | datetime.timedelta
ColumnMapping: TypeAlias = Mapping[str, str | Sequence[str]] | None
FormatOptions: TypeAlias = Mapping[str, Any] | None
# Built-in formats' options that have a keyword of their own, each with the value that means "not given".
_FORMAT_KEYWORDS = {
    "delimiter": None,
    "decimal": None,
    "encoding": None,
    "videos": True,
    "pack": (),
    "fps": None,
}
_WRITE_KEYWORDS = ("max_rows_per_file", "max_file_size", "compress", "layout", "images", "tags")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def read_options(keywords: Mapping[str, Any]) -> ReadOptions:
    """The options for reading, from a function's `locals()`. `rollbeam.convert` describes the keywords."""
    own, _ = split_format_options(_format_options(keywords), reads=True, to=keywords.get("to", DATASET))
    where, spaces = keywords["where"], keywords["spaces"]
    return ReadOptions(
        format=keywords["format"],
        where=None if where is None else Where.parse(where),
        version=parse_version(keywords.get("version")),
        mapping=as_dict(keywords["mapping"], "mapping"),
        spaces=declared_spaces(spaces),
        format_options=own,
        **{name: keywords[name] for name in ("done_means", "time_limit", "id_scope", "on_error")},
    )


def declared_spaces(env: Any) -> Spec | None:
    """The spaces of an environment, given in any way that `rollbeam.record` takes one."""
    if env is None or isinstance(env, Spec):
        return env
    from rollbeam.acting.environments import EnvMaker

    return (
        EnvMaker(env, {}).inspect().spec
        if isinstance(env, str) or callable(env)
        else EnvMaker.spec_of_object(env)
    )


def write_options(keywords: Mapping[str, Any]) -> WriteOptions:
    """The options for writing rows, from a function's `locals()`. `rollbeam.write` describes the keywords."""
    return WriteOptions.create(**{name: keywords[name] for name in _WRITE_KEYWORDS if name in keywords})


def export_options(to: str, destination: Location, keywords: Mapping[str, Any]) -> ExportOptions | None:
    """The options for exporting to the format `to`, or None if that is our own dataset."""
    _, own = split_format_options(_format_options(keywords), reads="mapping" in keywords, to=to)
    return None if to == DATASET else ExportOptions(to, destination, write_options(keywords), own)


def _format_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: keywords.get(name, unset) for name, unset in _FORMAT_KEYWORDS.items()}
    given["pack"] = (given["pack"],) if isinstance(given["pack"], str) else tuple(given["pack"] or ())
    named = {name: value for name, value in given.items() if value != _FORMAT_KEYWORDS[name]}
    return named | as_dict(keywords["format_options"], "format_options")


def seconds(age: Age) -> float:
    """Seconds from a number, a timedelta, or text such as `90s`, `30m`, `12h` or `7d`."""
    if isinstance(age, datetime.timedelta):
        age = age.total_seconds()
    if isinstance(age, Real) and float(age) >= 0:
        return float(age)
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])|0", str(age).strip().lower()):
        return float(match[1]) * _SECONDS[match[2]] if match[1] else 0.0
    raise UsageError(f"{age!r} is not an age", "Write it like 90s, 30m, 12h or 7d.")
