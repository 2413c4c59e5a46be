"""The contract between a format's reader and the code that plans and runs a reading.

Reading has four steps, of which `survey` and `read` run in parallel on any worker:

    listing --parts--> Part --survey--> Survey --plan--> Task --read--> Episodes

Everything that passes between them is pickled, and holds no rows. Only the members that
docs/formats/plugins.md lists are public.
"""

import abc
import collections
import contextlib
import dataclasses
import datetime
import functools
import hashlib
import typing
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import IO, TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.expressions.predicate import Where
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import RESERVED_COLUMNS, OutcomeFilter, RowSchema, Spec
from rollbeam.errors import DataError, UsageError, option
from rollbeam.io.dataset.identity import StepRule
from rollbeam.io.dataset.index import Earlier, EpisodeIndex
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.dataset.stats import LastRow
from rollbeam.io.sources.copies import Owner, Sample
from rollbeam.io.storage.location import Entry, Location

if TYPE_CHECKING:
    from rollbeam.io.export.writer import Writer
    from rollbeam.io.sources.logs import KnownLogs, LogSurvey


T = TypeVar("T")
LFS_POINTER_BYTES, _LFS = range(120, 200), b"version https://git-lfs.github.com/spec/"


def free_name(name: str, taken: set[str]) -> str:
    """A name for an extra column that clashes with none in any letter case. It is added to `taken`."""
    while not name or name.lower() in taken or name.lower() in (*RESERVED_COLUMNS, "infos"):
        name = f"source_{name}"
    taken.add(name.lower())
    return name


def some(names: Sequence[object], shown: int = 3) -> str:
    more = len(names) - shown
    return ", ".join(map(str, names[:shown])) + (f" and {more:,} more" if more > 0 else "")


def is_number(kind: pa.DataType) -> bool:
    """Booleans count, as in numpy."""
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


@dataclass(frozen=True)
class WantedColumns:
    """The columns in `names`, and any other that `also` accepts."""

    names: Collection[str]
    also: Callable[[str], bool]

    def __contains__(self, name: object) -> bool:
        return name in self.names or self.also(str(name))


@dataclass(frozen=True)
class ReadOptions:
    """docs/commands.md describes each under its command-line name.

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
    version: int | datetime.datetime | None = None
    columns: Container[str] | None = None

    def __post_init__(self) -> None:
        check_choice(option("done_means"), self.done_means, ("terminated", "truncated"), optional=True)
        check_choice(option("id_scope"), self.id_scope, ("source", "file"))
        check_choice(option("on_error"), self.on_error, ("fail", "skip"))
        if self.where is not None and self.columns is not None:
            object.__setattr__(
                self, "columns", WantedColumns(self.where.columns_to_read, self.columns.__contains__)
            )
        for ours, theirs in self.mapping.items():
            names = theirs if isinstance(theirs, list | tuple) else [theirs]
            if not all(isinstance(name, str) for name in names):
                raise UsageError(f"{option('mapping')} has {theirs!r} for {ours}", "Give a column's name.")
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

    Text, as the command line gives it, is read as the field's type: a number, true or false, or a list
    with commas between its members.
    """
    hints, values = typing.get_type_hints(declared), {}
    for name in given.keys() & option_names(declared):
        hint, value = hints[name], given[name]
        value = value.item() if isinstance(value, np.generic) else value
        kinds = typing.get_args(hint) if type(None) in typing.get_args(hint) else (hint,)
        kind = typing.get_origin(kinds[0]) or kinds[0]
        if kind is typing.Literal:
            check_choice(f"the format's option {name}", value, typing.get_args(kinds[0]), type(None) in kinds)
        try:
            if kind in (tuple, list):
                value = kind(value.split(",") if isinstance(value, str) else value)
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
    try:
        return declared(**values)
    except ValueError as error:
        raise UsageError(error, place="the format's options") from error


class CutShort(DataError):
    """A file that stops in the middle, as one does while it is being written."""

    code = "cut_short"


def skippable(error: DataError) -> DataError:
    """The error of one bad record, with the way to go on without it."""
    return DataError(error, f"To leave such records out, add {option('on_error', 'skip')}.")


@contextlib.contextmanager
def located(place: object) -> Iterator[None]:
    """Put `place` before the message of a DataError."""
    try:
        yield
    except DataError as error:
        if error.place.startswith(str(place)):
            raise
        raise (CutShort if isinstance(error, CutShort) else DataError)(error, place=place) from error


@dataclass(frozen=True)
class Source:
    """A path that the user named, and the visible files at or below it in natural order."""

    root: Location
    files: Sequence[Entry]

    def ending_in(self, *suffixes: str) -> list[Entry]:
        return [entry for entry in self.files if entry.location.name.lower().endswith(suffixes)]


@dataclass(frozen=True)
class Part:
    """The files that are converted together or not at all. The first one names the part.

    The planner sets the last three.

    Attributes:
        first_fingerprint: That of an earlier state of the part, from which its episodes have their ids.
        is_alive: It is being written. Only a log is read then.
        from_start: A log is read whole, whatever has been converted of it.
    """

    files: tuple[Entry, ...]
    detail: Any = None
    _: dataclasses.KW_ONLY
    first_fingerprint: str = ""
    is_alive: bool = False
    from_start: bool = False

    @property
    def location(self) -> Location:
        return self.files[0].location

    @property
    def key(self) -> str:
        return self.location.url

    @property
    def version(self) -> str:
        """A text that changes when a file does. It comes from the listing alone."""
        stamps = [(entry.size, entry.version) for entry in self.files]
        return hashlib.blake2b(repr(stamps).encode(), digest_size=8).hexdigest()


@dataclass(frozen=True)
class Survey:
    """The result of looking over one part, from which its tasks are planned.

    Parts with equal `fingerprint`s are the same data, wherever they lie, and only one is converted.
    The planner sets `converted` on parts that are already in the destination, and `again` on those of
    which some rows are. A part without a fingerprint holds no steps. Files with one `opening`
    are states of one file, even under other paths. `rows`, if counted, tell better than bytes whether
    one has grown. `labels` has digests of the texts that the rows take from other files, by key.
    """

    part: Part
    fingerprint: str
    detail: Any = None
    converted: bool = False
    again: bool = False
    opening: str = ""
    log: "LogSurvey | None" = None
    rows: int | None = None
    labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def identity(self) -> str:
        return self.part.first_fingerprint or self.fingerprint

    def ids(self, numbers: Array | Sequence[int]) -> pa.StringArray:
        """Ids for episodes that the part tells apart by position only."""
        return pc.binary_join_element_wise(self.identity[:16], pa.array(numbers).cast(pa.string()), "-")


@dataclass(frozen=True)
class History:
    """The destination's state as a reader needs it: the columns' types, and the episodes that may go on.

    `memos` has, by the key of each part converted in this format, its task's `memo`.
    With `forgets`, no episode goes on: stored rows are being read again, and the commit places them.
    `absent` has, by hash, the steps so far of the waiting episodes whose files are not there to read again.
    """

    schema: RowSchema | None = None
    memos: Mapping[str, str] = field(default_factory=dict)
    index: EpisodeIndex | None = None
    forgets: bool = False
    absent: Mapping[int, int] = field(default_factory=dict)

    @property
    def destination(self) -> Location | None:
        return None if self.index is None else self.index.log.root

    @property
    def has_unfinished(self) -> bool:
        return self.index is not None and self.index.has_earlier

    def earlier(self, hashes: Array | None) -> dict[int, Earlier]:
        """As `EpisodeIndex.earlier`."""
        absent = {key: Earlier(steps) for key, steps in self.absent.items()}
        return absent | ({} if self.index is None or self.forgets else self.index.earlier(hashes))

    def named(self, ids: pa.Array) -> dict[str, Earlier]:
        """The same by id."""
        if not self.has_unfinished:
            return {}
        found = self.earlier(hashes := hash_ids(ids))
        known = np.isin(hashes, np.fromiter(found, np.uint64))
        return {
            eps_id: found[key]
            for eps_id, key in zip(ids.filter(known).to_pylist(), hashes[known].tolist(), strict=True)
        }

    def open_episodes(self, ids: pa.Array) -> dict[str, int]:
        """The next `t` of each of these episodes that has begun and not ended."""
        return {eps_id: each.next_t for eps_id, each in self.named(ids).items() if not each.has_ended}


@dataclass(frozen=True)
class Task:
    """Some seconds of reading. `parts` are the keys of those it draws on; `steps` is for progress.

    `named_ids` has the rows merged with the destination's. Those with new ids from `Survey.ids` need not be.
    `selected` says that `read` applies `where` itself. `memo` is kept in the log for later runs.
    `outcome_filter` is set by a format that knows better than the options how its episodes were chosen.
    `rule` places its steps beside stored ones. With a `prefix`, it holds only for the ids that begin so.
    """

    parts: tuple[str, ...]
    steps: int | None
    detail: Any = None
    named_ids: bool = True
    selected: bool = False
    memo: str = ""
    outcome_filter: OutcomeFilter | None = None
    rule: StepRule = field(default_factory=StepRule)
    prefix: str = ""

    @property
    def part(self) -> Part:
        """The part to read. Like `fingerprint`, it is there in the tasks of the default `Format.plan`."""
        return cast(Survey, self.detail).part

    @property
    def fingerprint(self) -> str:
        return cast(Survey, self.detail).identity


class Places(NamedTuple):
    """Where a batch's rows come from: for each, the position of its part in the task, and its line or row."""

    parts: Array
    lines: Array | None = None
    units: Sequence[str] = ()  # For each part, what `lines` count.
    copies: Array | None = None  # Pairs of a row and another part that has that step too.


@dataclass
class Notes:
    """Counts and warnings for the closing summary, and what `--on-error skip` left out."""

    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    warnings: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)  # The files that were taken to hold no steps.
    commits: dict[str, int] = field(default_factory=dict)  # By dataset, the version that was read.
    policies: set[str] = field(default_factory=set)  # The policies that recorded those datasets.
    last_rows: dict[str, LastRow] = field(default_factory=dict)  # By episode, for the log.
    seen: dict[str, float] = field(default_factory=dict)  # By open episode, when its source was written.
    records: dict[str, Json] = field(default_factory=dict)  # What reading adds to the log's sources.
    unread: dict[str, str] = field(default_factory=dict)  # By part, why a conversion leaves steps in it.
    samples: dict[Owner, Sample] = field(default_factory=dict)  # Of the episodes with made-up ids.

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def skip(self, problem: object) -> None:
        self.skipped.append(str(problem))

    def merge(self, other: "Notes") -> None:
        self.counts.update(other.counts)
        self.skipped += other.skipped
        self.passed_over += other.passed_over
        self.commits |= other.commits
        self.policies |= other.policies
        self.last_rows |= other.last_rows
        self.seen |= {eps_id: max(time, self.seen.get(eps_id, 0)) for eps_id, time in other.seen.items()}
        self.records |= other.records
        self.unread = other.unread | self.unread
        for owner, sample in other.samples.items():
            self.samples.setdefault(owner, Sample()).merge(sample)
        for message in other.warnings:
            self.warn(message)


class Format(abc.ABC):
    """The base class of a format's reader. An instance serves one process, so it may cache.

    A `DataError` names the file, the row or record, the cause and the remedy. One that escapes `survey` costs
    the part, and one that escapes `read` the rest of the task; `reject` loses less. The caller applies
    `spaces`, `done_means` and `time_limit` to what `read` yields, and adds the columns that folder names
    give if they are the same for all of the task's parts.

    Attributes:
        writer: The class that exports to this format, if it can be written.
        Options: A dataclass of the reader's own options, whose values are in `format_options`.
        takes_mapping: Whether the user can say where it keeps our columns.
        marks_actions: Whether it tells when its actions may differ from those that the environment got.
        has_sidecars: Whether it reads files that are in none of its parts.
    """

    writer: ClassVar["type[Writer] | None"] = None
    Options: ClassVar[type] = NoOptions
    takes_mapping: ClassVar[bool] = False
    marks_actions: ClassVar[bool] = False
    has_sidecars: ClassVar[bool] = False
    roots: Sequence[Location] = ()
    known: "KnownLogs | None" = None  # While a conversion surveys, the logs that its destination knows.

    def __init__(self, options: ReadOptions) -> None:
        self.options = options

    @functools.cached_property
    def format_options(self) -> Any:
        return typed_options(self.Options, self.options.format_options)

    @abc.abstractmethod
    def recognises(self, source: Source) -> bool:
        """Whether `source` is in this format, from its names and at most a look into a file or two."""

    @abc.abstractmethod
    def parts(self, source: Source) -> list[Part]:
        """The source's parts in order. Where the names alone tell, no file is opened."""

    def holds_steps(self, entry: Entry) -> bool:
        """Whether a file that lies among another format's has steps in this one."""
        return self.recognises(Source(entry.location.parent, [entry]))

    def is_log(self, part: Part) -> bool:
        """Whether `survey` tells this part by its content as it grows, so that it need not be finished."""
        return False

    def dataset_of(self, part: Part) -> Location | None:
        """The folder of the dataset that the part is in, unless it stands alone."""
        return None

    def context(self, parts: Sequence[Part], is_new: Sequence[bool]) -> Iterable[int]:
        """Positions of converted parts that `plan` must see again to place the new ones."""
        return ()

    def maps_alike(self, part: Part, mapping: Mapping[str, str | Sequence[str]]) -> bool:
        """Whether that other mapping gives the part's columns the same roles as the present one."""
        return not self.takes_mapping

    def waits_for(self, part: Part, earlier: Part) -> bool:
        """Whether `part` must be left for the next run because `earlier` is."""
        return False

    def survey(self, part: Part) -> Survey:
        return Survey(part, content_hash(part.files))

    def plan(self, surveys: Sequence[Survey], history: History, notes: Notes) -> Iterable[Task]:
        """Tasks for the parts that are not converted, in order. By default one each, with its survey."""
        return (Task((survey.part.key,), None, survey) for survey in surveys if not survey.converted)

    @abc.abstractmethod
    def read(self, task: Task, notes: Notes) -> Iterator[Episodes]:
        """The task's rows, in batches of a few MB."""

    def read_with_places(self, task: Task, notes: Notes) -> Iterator[tuple[Episodes, Places | None]]:
        """As `read`, with where each row is, if the format can tell."""
        for batch in self.read(task, notes):
            yield batch, None if task.parts[1:] else Places(np.zeros(batch.num_steps, np.int64))

    def reject(self, error: DataError, notes: Notes) -> None:
        """Fail on a bad record or, under `--on-error skip`, list it and return.

        The steps after a skipped one keep their `t`, so that the gap shows and nothing shifts.
        """
        if self.options.on_error == "fail":
            raise skippable(error) from error.__cause__
        notes.skip(error)


def content_hash(files: Iterable[Entry]) -> str:
    """The SHA-256 of the files' bytes, end to end."""
    digest = hashlib.sha256()
    for entry in files:
        with open_source(entry.location) as opened:
            while block := opened.read(4 << 20):
                digest.update(block)
    return digest.hexdigest()


def open_source(location: Location) -> IO[bytes]:
    try:
        opened = location.open()
    except FileNotFoundError as error:
        raise DataError("the file has gone since it was listed", "Run again.", place=location) from error
    is_pointer = (
        opened.seek(0, 2) in LFS_POINTER_BYTES and not opened.seek(0) and opened.read(64).startswith(_LFS)
    )
    if is_pointer:
        opened.close()
        raise DataError(
            "this is a Git LFS pointer, which only stands for the file",
            "Fetch the file with `git lfs pull`, in the repository that it came from.",
            place=location,
        )
    opened.seek(0)
    return opened
