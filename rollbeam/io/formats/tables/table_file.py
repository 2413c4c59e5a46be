"""What the readers of the three kinds of file have in common."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rollbeam.errors import DataError
from rollbeam.io.formats.tables.rows import Rows
from rollbeam.io.storage import Location


class NotATable(DataError):
    """A file of something else. The message does not name it."""


class Position(NamedTuple):
    """Where a block starts: its byte or row group, its first line, and the rows before it."""

    offset: int
    line: int
    row: int


class Block(NamedTuple):
    """Some rows and their size in bytes. `position` is None where reading cannot start."""

    rows: Rows
    size: int
    position: Position | None


@dataclass
class TableFile(abc.ABC):
    """What is known of how a file is written. It can be pickled. Reading adds `remarks` for the user."""

    location: Location
    remarks: set[str] = field(default_factory=set, kw_only=True)
    drops_last_record: bool = field(default=False, kw_only=True)  # If it is text, and has no line break yet.

    @abc.abstractmethod
    def blocks(self, start: Position | None = None) -> Iterator[Block]:
        """The rows from `start` on. A block is the same wherever the reading began, and is never empty."""
