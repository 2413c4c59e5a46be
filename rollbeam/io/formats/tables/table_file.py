"""What the readers of the three kinds of file have in common."""

import abc
import codecs
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rollbeam.errors import DataError, UsageError, option
from rollbeam.io.formats.options import check_choice
from rollbeam.io.formats.tables.rows import RawRows
from rollbeam.io.storage import Location


class NotATable(DataError):
    """A file of something else. The message does not name it."""


@dataclass(frozen=True)
class TextOptions:
    """How a text table is written, where the file does not show it."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        check_choice(option("decimal"), self.decimal, (".", ","), optional=True)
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


class Position(NamedTuple):
    """Where a block starts: its byte or row group, its first line, and the rows before it."""

    offset: int
    line: int
    row: int


class TableBlock(NamedTuple):
    """Some rows and their size in bytes. `position` is None where reading cannot start."""

    rows: RawRows
    size: int
    position: Position | None


@dataclass
class TableFile(abc.ABC):
    """A table's file, and how it is written. It can be pickled. Reading adds `remarks` for the user."""

    location: Location
    remarks: set[str] = field(default_factory=set, kw_only=True)
    drops_last_record: bool = field(default=False, kw_only=True)  # If it is text, and has no line break yet.

    @abc.abstractmethod
    def blocks(self, start: Position | None = None) -> Iterator[TableBlock]:
        """The rows from `start` on. A block is the same wherever the reading began, and is never empty."""
