"""The contract for a format's writer: its options, what it is told of the rows, and where its files go."""

import abc
import contextlib
import hashlib
import operator
import os
import posixpath
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import RowSchema, Spec
from rollbeam.errors import DataError, UsageError, option
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.dataset.options import DEFAULT_FILE_SIZE, WriteOptions
from rollbeam.io.dataset.stats import Totals
from rollbeam.io.export.media import MediaSurvey
from rollbeam.io.sources.contract import NoOptions, typed_options
from rollbeam.io.sources.registry import writable_formats, writer_class
from rollbeam.io.storage.location import Location


@dataclass(frozen=True)
class ExportOptions:
    """Checked when made, without touching the destination."""

    format: str
    destination: Location
    writing: WriteOptions
    format_options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.writer.check_installed()
        self.destination.check_writable()
        for name in ("compress", "layout", *["images"] * (not self.writer.reuses_media)):
            if getattr(self.writing, name) != getattr(WriteOptions(), name):
                raise UsageError(
                    f"{option(name)} applies to transitions, not to {self.format}", "Leave it out."
                )
        capped = self.writing.max_rows_per_file or self.writing.max_file_size != DEFAULT_FILE_SIZE
        if capped and not self.writer.rotates:
            raise UsageError(f"{self.format} keeps its rows in one file", "Leave out the limits on files.")
        if capped and self.is_one_file:
            raise UsageError(
                f"{self.destination} names one file, which cannot be split",
                "Name a folder, or leave out the limits on files.",
            )

    @property
    def writer(self) -> "type[Writer]":
        return writer_class(self.format)

    @property
    def staging_options(self) -> WriteOptions:
        """How the rows are written before they are exported."""
        return WriteOptions(tags=self.writing.tags)

    @property
    def is_one_file(self) -> bool:
        return self.destination.name.lower().endswith(self.writer.suffixes)


class StagedFile(NamedTuple):
    """One finished file of an export.

    `name` is its path both below the staging folder `attempt` and, once published, below the snapshot's.
    """

    name: str
    bytes: int
    sha256: str
    attempt: str = ""


class ExportFiles:
    """The files of one attempt at a shard or at the metadata, as they go to the folder `staged`."""

    def __init__(self, options: ExportOptions, attempt: str, staged: Location, scratch: str) -> None:
        self.attempt, self._staged, self._scratch = attempt, staged, scratch
        self._folder = options.writer.folder
        self._only_name = options.destination.name if options.is_one_file else None
        self.files: list[StagedFile] = []
        self._open: dict[str, IO[bytes]] = {}

    def open(self, name: str) -> IO[bytes]:
        if name not in self._open:
            if {"", ".", ".."} & set(name.split("/")) or (self._only_name and self._open):
                raise UsageError(
                    f"the format's writer asked for the file {name!r}, which this export cannot hold",
                    "Export to a folder, or correct the writer.",
                )
            self._open[name] = open(self.new_path(), "wb")  # noqa: SIM115
        elif self._open[name].closed:  # As after a `with` block.
            self._open[name] = open(self._open[name].name, "ab")  # noqa: SIM115
        return self._open[name]

    def add_opened(self) -> None:
        """Take the files that `open` gave out."""
        for name, file in self._open.items():
            file.close()
            self.add_data(file.name, name)

    def close(self) -> None:
        for file in self._open.values():
            with contextlib.suppress(OSError):  # Only after a failure is one still open.
                file.close()

    def new_path(self) -> str:
        return os.path.join(self._scratch, uuid.uuid4().hex)

    def add_data(self, path: str, name: str) -> None:
        """Take a finished file of the format."""
        self.add(path, self._only_name or posixpath.join(self._folder, name))

    def add(self, path: str, name: str) -> None:
        with open(path, "rb") as file:
            checksum, size = hashlib.file_digest(file, "sha256").hexdigest(), file.tell()
        (self._staged / name).upload(path)
        self.files.append(StagedFile(name, size, checksum, self.attempt))

    def set_aside(self, path: str) -> Location:
        """Stage a finished file for `combine` to read. It is not published."""
        (place := self._staged / uuid.uuid4().hex).upload(path)
        return place

    def add_bytes(self, content: bytes, name: str) -> None:
        (self._staged / name).write_bytes(content)
        self.files.append(StagedFile(name, len(content), hashlib.sha256(content).hexdigest(), self.attempt))


@dataclass(frozen=True)
class Shard:
    """A shard's place in the export. Shards, episodes and steps are numbered from 0."""

    index: int = 0
    shards: int = 1
    first_episode: int = 0
    first_step: int = 0
    episodes: int = 0
    steps: int = 0


@dataclass(frozen=True)
class ExportContents:
    """The columns and origins of the rows to export, which a writer is told before the first row.

    `gaps` names the optional columns that lack a value somewhere; `origins` says what wrote the rows.
    `has_received_actions` says that some rows are known to hold what the environment received.
    `stored` counts the rows of the source, with those of episodes that are left out.
    `shared` is the result of a sharded writer's `survey`.
    `media` says, by a leaf's dotted path, what its frames came in, if the writer `surveys_media`.
    """

    schema: RowSchema
    gaps: Collection[str]
    origins: Sequence[Json]
    has_received_actions: bool
    stored: Totals
    shared: Any = None
    shard: Shard = Shard()
    media: Mapping[str, MediaSurvey] = field(default_factory=dict)


class Writer(abc.ABC):
    """Writes one export in a format. Rollbeam publishes its files together, once `finish` has returned.

    Every batch has the schema of `contents`. An episode's pieces come one after the other, in order.

    Attributes:
        Options: A dataclass of the writer's own options, whose values are in `format_options`.
        suffixes: A destination that ends in one of these is a file, not a folder.
        folder: The folder below the destination in which its files lie.
        rotates: Whether it keeps to the limits on a file's rows and size.
        holds_open_episodes: If not, episodes that are open or lack steps are left out and counted.
        holds_unknown_rewards: If not, such rows are refused. `holds_unknown_steps` says the same of
            unknown observations, actions and reasons for an end.
        holds_unknown_endings: Whether an unknown reason for an end is let through in any case.
        needs_final_observation: Whether episodes that lack it are refused.
        warns_of_unknowns: Whether it says itself what became of unknown values, so that no one else need.
        reuses_media: Whether it writes the bytes in a batch's `media`, unless `images` is raw.
        surveys_media: Whether it must know beforehand which images are all JPEG, or all video.
    """

    name: ClassVar[str] = ""  # The registry sets it.
    Options: ClassVar[type] = NoOptions
    suffixes: ClassVar[tuple[str, ...]] = ()
    folder: ClassVar[str] = "data"
    rotates: ClassVar[bool] = False
    holds_open_episodes: ClassVar[bool] = False
    holds_unknown_rewards: ClassVar[bool] = False
    holds_unknown_steps: ClassVar[bool] = False
    holds_unknown_endings: ClassVar[bool] = False
    needs_final_observation: ClassVar[bool] = False
    warns_of_unknowns: ClassVar[bool] = False
    reuses_media: ClassVar[bool] = False
    surveys_media: ClassVar[bool] = False

    def __init__(self, options: ExportOptions, contents: ExportContents, output: ExportFiles) -> None:
        self.options, self.contents, self.output = options, contents, output
        self.format_options: Any = typed_options(self.Options, options.format_options)
        self.totals = Totals()
        self.left_out = 0
        self.warnings: list[str] = []
        self.left_out_because: list[str] = []

    @classmethod  # noqa: B027
    def check_installed(cls) -> None:
        """Raise UsageError if an extra is missing."""

    @classmethod  # noqa: B027
    def check_spec(cls, spec: Spec) -> None:
        """Raise UsageError if the format cannot hold these spaces."""

    @classmethod  # noqa: B027
    def check_options(cls, options: ExportOptions, spec: Spec) -> None:
        """Raise UsageError if rows of this spec need an option that was not given."""

    @classmethod
    def check_rows(cls, batch: Episodes) -> None:
        """Raise DataError if the format would have to invent a value."""
        if cls.holds_unknown_steps:
            return
        if not cls.holds_unknown_endings and (unknown := batch.endings == Ending.UNKNOWN).any():
            remedy = f"Say it with {option('done_means')} or {option('time_limit')}."
            raise cls._refusal(batch, unknown, "the source does not say why it ended", remedy)
        for name in ("obs", "actions", *(() if cls.holds_unknown_rewards else ("rewards",))):
            if (lacking := np.logical_or.reduceat(lacks_value(batch.steps[name]), batch.offsets[:-1])).any():
                ability = "holds_unknown_rewards" if name == "rewards" else "holds_unknown_steps"
                raise cls._refusal(
                    batch, lacking, f"it has unknown {name}", export_instead(operator.attrgetter(ability))
                )
        if cls.needs_final_observation:
            lacking = lacks_value(batch.steps["new_obs"])[batch.offsets[1:] - 1] & (
                batch.endings != Ending.OPEN
            )
            if lacking.any():
                remedy = export_instead(lambda other: not other.needs_final_observation)
                raise cls._refusal(batch, lacking, "it has no final observation", remedy)

    @classmethod
    def check_early(cls, batch: Episodes) -> None:
        """Refuse now, while rows are still being made, what the export is sure to refuse."""
        cls.check_spec(batch.spec)
        if len(kept := batch if cls.holds_open_episodes else batch.filter(batch.whole)):
            cls.check_rows(kept)

    @classmethod
    def _refusal(cls, batch: Episodes, pieces: Array, cause: str, remedy: str) -> DataError:
        eps_id = batch.id_column[int(pieces.argmax())].as_py()
        return DataError(f"{cause}, which {cls.name} cannot express", remedy, place=f"episode {eps_id}")

    @classmethod
    def advice(cls, summary: Json) -> list[str]:
        """Lines for the terminal on how to read the export."""
        return []

    def open(self, name: str) -> IO[bytes]:
        """The binary file `name` of the export. Asking again gives the same file, and Rollbeam closes it."""
        return self.output.open(name)

    def add(self, batch: Episodes) -> None:
        self.write(batch)
        self.totals += Totals.of(batch)

    @abc.abstractmethod
    def write(self, batch: Episodes) -> None:
        """Write the batch's rows."""

    def finish(self) -> Any:
        """Write what is left after the last batch. It may return a dict of keys for the summary."""
        return None

    def close(self) -> None:  # noqa: B027
        """Let go of what is open, whether or not `finish` was reached."""

    def warn_left_out(self, warning: str) -> None:
        self.warn(warning)
        self.left_out_because.append(warning)

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


class ShardedWriter(Writer):
    """Writes one shard of an export, beside other instances in other processes.

    A shard holds whole episodes, and `contents.shard` gives its place. The limits on a file's rows and size
    decide how many. Its files need names of their own, and `finish` returns its receipt, which is pickled.
    One more instance is then given no rows, and `combine`s the receipts. So making one must write nothing.
    """

    folder = ""
    rotates = True

    @classmethod
    def survey(
        cls,
        options: ExportOptions,
        contents: ExportContents,
        scan: Callable[[Collection[str]], Iterator[Episodes]],
    ) -> Any:
        """What every shard must know beforehand, which becomes `contents.shared`.

        `scan(columns)` reads those columns of the rows to export, with an episode's pieces in any order.
        One worker does this, so ask for small columns only.
        """
        return None

    def finish(self) -> Any:
        """Write what is left of the shard, and return its receipt."""
        return None

    @abc.abstractmethod
    def combine(self, receipts: Sequence[Any]) -> Json | None:
        """Write the metadata from the shards' receipts, in order. It may return keys for the summary.

        Here `contents.shard` counts the episodes and steps of the whole export.
        """


def export_instead(can: Callable[[type[Writer]], bool]) -> str:
    """A remedy that names the formats whose writers can do something."""
    *others, last = (name for name in writable_formats() if can(writer_class(name)))
    return f"Export to {', '.join(others)}{' or ' * bool(others)}{last} instead."


def lacks_value(column: pa.Array) -> Array:
    """Per row, whether the value or one of its members is null."""
    lacking: Array = column.is_null().to_numpy(zero_copy_only=False)
    for member in column.flatten() if pa.types.is_struct(column.type) else ():
        lacking = lacking | lacks_value(member)
    return lacking
