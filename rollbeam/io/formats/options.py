"""What a user can say about a source that the source does not say itself."""

import dataclasses
import typing
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypeVar

from rollbeam.episodes.selection.predicate import Where
from rollbeam.episodes.spec import Spec
from rollbeam.errors import UsageError, option

T = TypeVar("T")


@dataclass(frozen=True)
class WantedColumns:
    """The columns in `names`, and any other that `also` accepts."""

    names: Collection[str]
    also: Callable[[str], bool]

    def __contains__(self, name: object) -> bool:
        return name in self.names or self.also(str(name))


@dataclass(frozen=True)
class ReadOptions:
    """docs/converting.md describes each under its command-line name.

    `mapping` gives, by our column name, the source's: a name, a glob, or several (as a list, or with commas).
    `columns` names the step columns that the caller will use, so that a format may skip the others.
    `format_options` has the values for the `Options` that formats declare.
    """

    format: str | None = None
    mapping: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    done_means: str | None = None
    time_limit: int | None = None
    id_scope: str = "source"
    spaces: Spec | None = None
    on_error: str = "fail"
    format_options: Mapping[str, Any] = field(default_factory=dict)
    where: Where | None = None
    columns: Container[str] | None = None

    def __post_init__(self) -> None:
        check_choice(option("done_means"), self.done_means, ("terminated", "truncated"), optional=True)
        check_choice(option("id_scope"), self.id_scope, ("source", "file"))
        check_choice(option("on_error"), self.on_error, ("fail", "skip"))
        if self.where is not None and self.columns is not None:
            object.__setattr__(
                self, "columns", WantedColumns(self.where.columns_to_read, self.columns.__contains__)
            )
        limit = self.time_limit
        if limit is not None and (not isinstance(limit, Integral) or limit < 1):
            raise UsageError(
                f"{option('time_limit')} is {limit!r}", "Give a whole number of steps, 1 or more."
            )


def check_choice(option: str, value: str | None, choices: tuple[str, ...], optional: bool = False) -> None:
    if value not in choices and not (optional and value is None):
        raise UsageError(f"{option} is {value!r}", f"Choose {' or '.join(map(repr, choices))}.")


@dataclass(frozen=True)
class NoOptions:
    pass


def option_names(declared: type) -> list[str]:
    return [each.name for each in dataclasses.fields(declared)]


def typed_options(declared: type[T], given: Mapping[str, Any]) -> T:
    """Make the dataclass `declared` from those of the `given` values that it has fields for.

    Text, as the command line gives it, is read as the field's type: a number, true or false, or a tuple
    with commas between its members.
    """
    hints, values = typing.get_type_hints(declared), {}
    for name in given.keys() & option_names(declared):
        hint, value = hints[name], given[name]
        kinds = typing.get_args(hint) if type(None) in typing.get_args(hint) else (hint,)
        kind = typing.get_origin(kinds[0]) or kinds[0]
        try:
            if kind is tuple:
                value = tuple(value.split(",") if isinstance(value, str) else value)
            elif kind in (bool, int, float) and isinstance(value, str):
                value = {"true": True, "false": False}[value.lower()] if kind is bool else kind(value)
            if kind in (bool, int, str) and not isinstance(value, kinds):
                raise TypeError
        except (KeyError, TypeError, ValueError):
            wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
            raise UsageError(
                f"the format's option {name} is {value!r}", f"Give {wanted.get(kind, 'a list')}."
            ) from None
        values[name] = value
    return declared(**values)
