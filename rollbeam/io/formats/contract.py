"""What a format must provide to be read by `convert`, `evaluate` and `ReadEpisodes`.

Reading has four steps, of which `survey` and `read` run in parallel on any worker:

    listing --parts--> Part --survey--> Survey --plan--> Task --read--> Episodes

Everything that passes between them is pickled, and holds no rows.
"""

import abc
import collections
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.spec import Spec
from rollbeam.errors import DataError
from rollbeam.io.storage import Entry, Location


@dataclass(frozen=True)
class ReadOptions:
    """`columns` names the optional columns that the caller will use; a format may skip the others."""

    format: str | None = None
    spaces: Spec | None = None
    columns: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Source:
    """A path that the user named, and the files at or below it in natural order."""

    root: Location
    files: Sequence[Entry]


@dataclass(frozen=True)
class Part:
    """The files that are converted together or not at all. The first one names the part."""

    files: tuple[Entry, ...]
    detail: Any = None

    @property
    def location(self) -> Location:
        return self.files[0].location

    @property
    def key(self) -> str:
        return self.location.url

    @property
    def version(self) -> str:
        """Changes when a file does, and comes from the listing alone."""
        stamps = [(entry.size, entry.version) for entry in self.files]
        return hashlib.blake2b(repr(stamps).encode(), digest_size=8).hexdigest()


@dataclass(frozen=True)
class Survey:
    """What planning needs to know of a part.

    Parts with equal `fingerprint`s are the same data, wherever they lie, and only one is converted.
    The planner sets `converted` on parts that are already in the destination.
    """

    part: Part
    fingerprint: str
    detail: Any = None
    converted: bool = False


@dataclass(frozen=True)
class Task:
    """Some seconds of reading. `parts` are the keys of those it draws on; `steps` is for progress."""

    parts: tuple[str, ...]
    steps: int | None
    detail: Any = None


@dataclass
class Notes:
    """Counts and warnings for the closing summary."""

    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    warnings: list[str] = field(default_factory=list)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def merge(self, other: "Notes") -> None:
        self.counts.update(other.counts)
        for message in other.warnings:
            self.warn(message)


class Format(abc.ABC):
    """One way of storing episodes. An instance serves one process, so it may cache."""

    name: ClassVar[str]

    def __init__(self, options: ReadOptions) -> None:
        self.options = options

    @abc.abstractmethod
    def recognises(self, source: Source) -> bool:
        """Whether `source` is in this format, from its names and at most a look into a file or two."""

    @abc.abstractmethod
    def parts(self, source: Source) -> list[Part]:
        """The source's parts in order. Where the names alone tell, no file is opened."""

    def context(self, parts: Sequence[Part], is_new: Sequence[bool]) -> Iterable[int]:
        """Positions of converted parts that `plan` must see again to place the new ones."""
        return ()

    @abc.abstractmethod
    def survey(self, part: Part) -> Survey: ...

    @abc.abstractmethod
    def plan(
        self, surveys: Sequence[Survey], open_episodes: Mapping[str, int], notes: Notes
    ) -> Iterable[Task]:
        """Tasks for the parts that are not converted, in order.

        `open_episodes` gives the next `t` of each episode that the destination holds unfinished.
        """

    @abc.abstractmethod
    def read(self, task: Task, notes: Notes) -> Iterator[Episodes]:
        """The task's rows, in batches of about `BATCH_BYTES`. Errors name the file and the row."""


def content_hash(files: Iterable[Entry]) -> str:
    """The SHA-256 of the files' bytes, end to end."""
    digest = hashlib.sha256()
    for entry in files:
        with open_source(entry.location) as opened:
            while block := opened.read(4 << 20):
                digest.update(block)
    return digest.hexdigest()


def open_source(location: Location) -> Any:
    try:
        return location.open()
    except FileNotFoundError as error:
        raise DataError(f"{location}: the file has gone since it was listed. Run again.") from error
