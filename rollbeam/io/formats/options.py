"""What a user can say about a source that the source does not say itself."""

import codecs
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

from rollbeam.episodes.selection.predicate import Where
from rollbeam.episodes.spec import Spec
from rollbeam.errors import UsageError, option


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
    """

    format: str | None = None
    mapping: Mapping[str, str | Sequence[str]] = field(default_factory=dict)
    done_means: str | None = None
    time_limit: int | None = None
    id_scope: str = "source"
    spaces: Spec | None = None
    videos: bool = True
    on_error: str = "fail"
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    where: Where | None = None
    columns: Container[str] | None = None

    def __post_init__(self) -> None:
        _check_choice(option("done_means"), self.done_means, ("terminated", "truncated"), optional=True)
        _check_choice(option("id_scope"), self.id_scope, ("source", "file"))
        _check_choice(option("on_error"), self.on_error, ("fail", "skip"))
        _check_choice(option("decimal"), self.decimal, (".", ","), optional=True)
        if self.where is not None and self.columns is not None:
            object.__setattr__(
                self, "columns", WantedColumns(self.where.columns_to_read, self.columns.__contains__)
            )
        limit = self.time_limit
        if limit is not None and (not isinstance(limit, Integral) or limit < 1):
            raise UsageError(
                f"{option('time_limit')} is {limit!r}", "Give a whole number of steps, 1 or more."
            )
        if self.delimiter in ("tab", r"\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and not (len(self.delimiter) == 1 and self.delimiter.isascii()):
            raise UsageError(
                f"{option('delimiter')} is {self.delimiter!r}", "Give one ASCII character, or the word tab."
            )
        try:
            codecs.getincrementaldecoder(self.encoding or "utf-8")
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(
                f"{option('encoding')} {self.encoding!r} is unknown", "Try utf-8, utf-16 or cp1252."
            ) from None


def _check_choice(option: str, value: str | None, choices: tuple[str, ...], optional: bool = False) -> None:
    if value not in choices and not (optional and value is None):
        raise UsageError(f"{option} is {value!r}", f"Choose {' or '.join(map(repr, choices))}.")
