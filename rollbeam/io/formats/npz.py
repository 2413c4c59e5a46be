"""The `npz` format: Stable Baselines 2 expert files and imitation's trajectories, read as a stream."""

import abc
import contextlib
import functools
import hashlib
import math
import re
import shutil
import struct
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, ClassVar

import numpy as np

from rollbeam.episodes.batch import Ending, Episodes, build_episodes
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import RESERVED_COLUMNS
from rollbeam.errors import DataError, RollbeamError, StorageError, describe
from rollbeam.io.formats import flat
from rollbeam.io.formats.flat import FlatFormat, FlatSurvey
from rollbeam.io.formats.images import LOSSY, ImageError, decode_images, is_jpeg
from rollbeam.io.limits import MAX_CELL_BYTES, check_size
from rollbeam.io.sources.contract import (
    CutShort,
    Notes,
    Part,
    ReadOptions,
    Source,
    Survey,
    Task,
    located,
    open_source,
    some,
)
from rollbeam.io.storage.location import Entry, Location

# Deflate shrinks by 1,032 to 1 at best.
MAX_EXPANSION = 1_100
_MAGIC = b"PK\x03\x04"
_LONGEST_HEADER = 1 << 16
_SPOOLED_IN_MEMORY = 64 << 20
ReadRows = Callable[[int, int], Array]
_EVALUATIONS = {"timesteps", "results", "ep_lengths"}


@contextlib.contextmanager
def _library(what: str) -> Iterator[None]:
    """zipfile, zlib and numpy's header parser report damage with a dozen exception types."""
    try:
        yield
    except RollbeamError:
        raise
    except Exception as error:
        raise DataError(
            f"{what} is damaged ({describe(error)})", "Restore the file from a copy, or remove it."
        ) from error


@contextlib.contextmanager
def open_archive(location: Location) -> Iterator[dict[str, "NpzArray"]]:
    """The arrays by name. Errors from inside the block name the array; the caller adds the file."""
    with open_source(location) as opened, contextlib.ExitStack() as cleanup:
        begins, size = opened.read(len(_MAGIC)), opened.seek(0, 2)
        if not _MAGIC.startswith(begins):
            raise DataError(
                "the file is not an npz archive with arrays",
                "If it is a pickle, which is never loaded, save its arrays with numpy.savez.",
            )
        with _library("the archive"):
            try:
                archive = cleanup.enter_context(zipfile.ZipFile(opened))
            except zipfile.BadZipFile as error:
                if not zipfile.is_zipfile(opened):
                    raise CutShort("the npz archive is cut short", "Restore it or remove it.") from error
                raise
            listed = archive.infolist()
            # Members that overlap could make a small file unpack the same bytes without end.
            if sum(info.compress_size for info in listed) > size:
                raise ValueError("its members are larger than the file")
            if not all(0 <= info.header_offset < size for info in listed):
                raise ValueError("a member lies outside the file")
        yield {
            info.filename.removesuffix(".npy"): NpzArray(opened, archive, info, cleanup)
            for info in listed
            if info.filename.endswith(".npy")
        }


def fingerprint(members: dict[str, "NpzArray"]) -> str:
    """A hash of the arrays, however and whenever they were zipped. Reading them through checks their CRCs."""
    digest = hashlib.sha256()
    for name in sorted(members):
        digest.update(name.encode(errors="replace"))
        for block in members[name].blocks():
            digest.update(block)
    return digest.hexdigest()


class NpzArray:
    """An array that is read a run of rows at a time, fastest in order. A single value counts as no rows."""

    def __init__(
        self,
        opened: IO[bytes],
        archive: zipfile.ZipFile,
        info: zipfile.ZipInfo,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._opened, self._archive, self._info, self._cleanup = opened, archive, info, cleanup
        self.name = info.filename.removesuffix(".npy")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DataError(f"{self.name} is not compressed as numpy does", "Save it with savez_compressed.")
        check_size(info.file_size, MAX_EXPANSION * info.compress_size, f"{self.name}, unpacked,")
        with _library(self.name), archive.open(info) as stream:
            shape, self._by_column, self.dtype = _header(stream)
            self._header_bytes = stream.tell()
            expected = self._header_bytes + math.prod(shape) * self.dtype.itemsize
            if min(shape, default=0) < 0 or not (self.dtype.hasobject or expected == info.file_size):
                raise ValueError(f"shape {list(shape)} of {self.dtype} is not {info.file_size:,} bytes")
        self.rows, self.shape = (shape or (0,))[0], shape[1:]
        self.row_bytes: int = math.prod(self.shape) * self.dtype.itemsize
        self._source: tuple[IO[bytes], int] | None = None
        self._held, self._held_from = b"", 0

    @property
    def can_seek(self) -> bool:
        return self._info.compress_type == zipfile.ZIP_STORED and not self._by_column

    def check_readable(self) -> None:
        if self.dtype.hasobject:
            raise DataError(
                f"{self.name} is a pickled object array, which is never loaded because it could run code",
                "Save it as an array of numbers.",
            )
        if self.dtype.kind not in "biufUS" or self.dtype.shape or not self.row_bytes:
            raise DataError(
                f"{self.name} holds {self.dtype} of shape {list(self.shape)}",
                "Save it as an array of numbers.",
            )
        check_size(self.row_bytes, MAX_CELL_BYTES, f"one row of {self.name}")

    def blocks(self) -> Iterator[bytes]:
        with _library(self.name), self._archive.open(self._info) as stream:
            while block := stream.read(4 << 20):
                yield block

    def whole(self) -> Array:
        check_size(self.rows * self.row_bytes, MAX_CELL_BYTES, self.name)
        return self.read(0, self.rows)

    def read(self, start: int, stop: int) -> Array:
        self.check_readable()
        with _library(f"{self.name}, from row {start},"):
            if not self._by_column:
                data = self._bytes(start * self.row_bytes, stop * self.row_bytes)
                return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape)
            size = self.dtype.itemsize
            columns = (column * self.rows * size for column in range(self.row_bytes // size))
            data = b"".join(self._bytes(at + start * size, at + stop * size) for at in columns)
            return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape, order="F")

    def _bytes(self, start: int, stop: int) -> bytes:
        # Runs overlap by the next observation, and one step back in a deflated stream is a new start.
        kept = (
            self._held[start - self._held_from : stop - self._held_from] if start >= self._held_from else b""
        )
        if len(kept) == stop - start:
            return kept
        stream, offset = self._source = self._source or self._open()
        stream.seek(offset + self._header_bytes + start + len(kept))
        self._held, self._held_from = kept + stream.read(stop - start - len(kept)), start
        return self._held

    def _open(self) -> tuple[IO[bytes], int]:
        if self.can_seek:  # zipfile would read its way to the place.
            self._opened.seek(self._info.header_offset + 26)
            lengths = struct.unpack("<HH", self._opened.read(4))
            return self._opened, self._opened.tell() + sum(lengths)
        if not self._by_column:
            return self._cleanup.enter_context(self._archive.open(self._info)), 0
        spool = self._cleanup.enter_context(tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY))  # noqa: SIM115
        try:
            with self._archive.open(self._info) as stream:
                shutil.copyfileobj(stream, spool)
        except OSError as error:
            raise StorageError(
                f"cannot unpack {self.name} to a temporary file ({describe(error)})",
                "Free some space, or set TMPDIR.",
            ) from error
        return spool, 0


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if np.lib.format.read_magic(stream) == (1, 0):
        parse = np.lib.format.read_array_header_1_0
    else:
        parse, place = np.lib.format.read_array_header_2_0, stream.tell()
        if int.from_bytes(stream.read(4), "little") > _LONGEST_HEADER:  # numpy checks only after reading it.
            raise ValueError("its header is too long")
        stream.seek(place)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Headers written by Python 2 are read, with a warning.
        shape, by_column, dtype = parse(stream)
    return shape, by_column and len(shape) > 1, dtype


class Frames:
    """Observations that are stored as image files.

    `files` are those of the source that lie beside or below the archive, by their path from its folder.
    """

    def __init__(self, files: Mapping[str, Entry], first_path: Array, notes: Notes) -> None:
        self._files, self._notes = files, notes
        self._shape: tuple[int, ...] | None = None
        first = self.read(first_path, 0)[0]
        self._shape, self.row_bytes = first.shape, first.nbytes

    def read(self, paths: Array, first_row: int) -> Array:
        entries = [self._find(path, row) for row, path in enumerate(paths.reshape(-1).tolist(), first_row)]
        cells = [_content(entry) for entry in entries]
        if any(map(is_jpeg, cells)):
            self._notes.warn(LOSSY)
        try:
            frames = decode_images(cells, self._shape)
        except ImageError as error:
            raise DataError(
                error, place=f"row {first_row + error.index}, {entries[error.index].location}"
            ) from error
        if frames.ndim == 3:
            return frames[..., np.newaxis]
        # The recorder hands four channels to OpenCV as they are, which takes them for BGRA.
        return frames[..., [2, 1, 0, 3]] if frames.shape[-1] == 4 else frames

    def _find(self, path: str | bytes, row: int) -> Entry:
        """Paths start from wherever the recorder ran, so the longest ending that is in the source counts."""
        text = path if isinstance(path, str) else path.decode(errors="replace")
        names = re.split(r"[/\\]+", text)[-16:]
        for start in range(len(names)):
            if entry := self._files.get("/".join(names[start:])):
                return entry
        raise DataError(
            f"row {row} names the image {text[:200]!r}, which is not inside the source",
            "Put the images' folder beside the npz file, and give the folder that holds both as the source.",
        )


def _content(entry: Entry) -> bytes:
    check_size(entry.size, MAX_CELL_BYTES, str(entry.location))
    with open_source(entry.location) as opened:
        return opened.read()


class NpzLayout(abc.ABC):
    """The names and arrangement of one library's arrays.

    `required` starts with the actions' name; `optional` with the rewards'.
    """

    required: ClassVar[tuple[str, ...]]
    optional: ClassVar[tuple[str, ...]]

    def __init__(self, members: dict[str, NpzArray]) -> None:
        self.members = members
        self.actions, self.obs = members[self.required[0]], members["obs"]
        self.rewards = members.get(self.optional[0])
        self.rows = self.actions.rows
        self.per_step = [member for member in (self.actions, self.obs, self.rewards) if member]
        for member in self.per_step:
            member.check_readable()
        if self.rewards:
            self._check_length(self.rewards, self.rows)
        others = [member for name, member in members.items() if name not in self.required + self.optional]
        self.extras = [member for member in others if self._is_column(member)]
        self.left_out = [member for member in others if member not in self.extras]
        self.per_step += self.extras

    def _is_column(self, member: NpzArray) -> bool:
        is_numbers = member.dtype.kind in "biuf" and member.row_bytes > 0
        return is_numbers and member.rows == self.rows and member.name not in (*RESERVED_COLUMNS, "infos")

    def _check_length(self, member: NpzArray, expected: int) -> None:
        if member.rows != expected:
            raise DataError(
                f"{member.name} has {member.rows} rows where {expected} are needed for {self.rows} actions",
                "Save arrays that belong together.",
            )

    def values(self, member: NpzArray, start: int, stop: int) -> Array:
        return member.read(start, stop)

    def doubts(self) -> list[str]:
        """What the archive's own totals say against its rows."""
        return []

    @abc.abstractmethod
    def find_ends(self, stretch: flat.FlatRange) -> tuple[Array, Array]: ...

    @abc.abstractmethod
    def observations(self, pieces: flat.FlatPieces, read: ReadRows) -> tuple[Array, Array, Array]:
        """`obs`, `new_obs`, and the rows whose `new_obs` is unknown."""


class StableBaselines(NpzLayout):
    required = ("actions", "obs", "episode_starts")
    optional = ("rewards", "episode_returns")

    def __init__(self, members: dict[str, NpzArray]) -> None:
        super().__init__(members)
        self._starts, self._returns = members["episode_starts"], members.get("episode_returns")
        self._starts.check_readable()
        for member in (self.obs, self._starts):
            self._check_length(member, self.rows)

    def values(self, member: NpzArray, start: int, stop: int) -> Array:
        is_discrete = member.shape == (1,) and member.dtype.kind in "iu"
        return member.read(start, stop)[:, 0] if is_discrete else member.read(start, stop)

    def find_ends(self, stretch: flat.FlatRange) -> tuple[Array, Array]:
        after = self._starts.read(stretch.start + 1, min(stretch.stop + 1, self.rows))
        ends = np.flatnonzero(flat.as_flags(after, "episode_starts", stretch.start + 1))
        # No flag follows the last episode. It ended if its return was written down.
        if stretch.stop == self.rows and self._returns and self._returns.rows > stretch.episode + len(ends):
            ends = np.append(ends, stretch.stop - stretch.start - 1)
        return ends, np.full(len(ends), Ending.UNKNOWN)

    def observations(self, pieces: flat.FlatPieces, read: ReadRows) -> tuple[Array, Array, Array]:
        seen = read(pieces.stretch.start, min(pieces.stretch.stop + 1, self.rows))
        following, unknown = flat.next_rows(pieces, self.rows)
        return seen[: len(following)], seen[following], unknown

    def doubts(self) -> list[str]:
        if not (self.rows and self.rewards and self._returns) or self._returns.dtype.hasobject:
            return []
        stated = flat.as_numbers(self._returns.whole(), "episode_returns")
        sums, sizes, ended = np.zeros(len(stated) + 1), np.zeros(len(stated) + 1), 0
        with np.errstate(all="ignore"):
            for pieces in flat.windows(flat.FlatRange(0, self.rows), flat.rows_in(8), self.find_ends):
                rewards = flat.as_numbers(
                    self.rewards.read(pieces.stretch.start, pieces.stretch.stop), "rewards"
                )
                starts, slots = (
                    np.cumsum(pieces.lengths) - pieces.lengths,
                    pieces.numbers.clip(max=len(stated)),
                )
                sums[slots] += np.add.reduceat(rewards.astype(np.float64), starts)
                sizes[slots] += np.add.reduceat(np.abs(rewards.astype(np.float64)), starts)
                ended += len(pieces.ends)
            wrong = np.flatnonzero(np.abs(sums[:-1] - stated) > 1e-3 * sizes[:-1])  # Summed in float32.
        if ended != len(stated):
            return [f"episode_starts ends {ended} episodes, but episode_returns has {len(stated)}."]
        return [
            f"the rewards of episode {episode} add up to {sums[episode]:g}, but episode_returns "
            f"has {stated[episode]:g}. Check episode_starts."
            for episode in wrong[:1]
        ]


class Imitation(NpzLayout):
    required = ("acts", "obs", "indices")
    optional = ("rews", "terminal")

    def __init__(self, members: dict[str, NpzArray]) -> None:
        super().__init__(members)
        splits = flat.as_numbers(members["indices"].whole(), "indices")
        if not ((splits > 0) & (splits < self.rows) & (splits == np.floor(splits))).all():
            raise DataError(f"indices must be whole numbers from 1 to {self.rows - 1}", "Save them again.")
        self._last_rows = np.append(splits.astype(np.int64), self.rows) - 1
        if (stuck := np.flatnonzero(np.diff(self._last_rows) < 1)).size:
            raise DataError(f"indices gives episode {stuck[0] + 1} no steps", "Save them in rising order.")
        episodes = len(self._last_rows)
        self._check_length(self.obs, self.rows + episodes)
        # `terminal` is set at time limits too. Without it, the trajectory is a fragment.
        self._endings = np.full(episodes, Ending.UNKNOWN)
        if terminal := members.get("terminal"):
            self._check_length(terminal, episodes)
            self._endings[~flat.as_flags(terminal.whole(), "terminal", 0)] = Ending.OPEN

    def find_ends(self, stretch: flat.FlatRange) -> tuple[Array, Array]:
        within = slice(*np.searchsorted(self._last_rows, (stretch.start, stretch.stop)))
        return self._last_rows[within] - stretch.start, self._endings[within]

    def observations(self, pieces: flat.FlatPieces, read: ReadRows) -> tuple[Array, Array, Array]:
        # Each earlier episode has one more observation than actions.
        first = pieces.stretch.start + pieces.stretch.episode
        shifts = np.repeat(np.arange(len(pieces.lengths)), pieces.lengths)
        rows = np.arange(len(shifts)) + shifts
        seen = read(first, first + int(rows[-1]) + 2)
        return seen[rows], seen[rows + 1], np.zeros(len(rows), bool)


def layout_of(members: dict[str, NpzArray]) -> type[NpzLayout] | None:
    return next((kind for kind in (StableBaselines, Imitation) if set(kind.required) <= set(members)), None)


class Npz(FlatFormat):
    """The reader of npz archives.

    A part is one archive. Its detail is the source's root, and whether there is no other archive.
    """

    has_sidecars = True  # Images may lie beside an archive.
    suffixes = (".npz",)

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._files_below = functools.lru_cache(maxsize=1)(_files_below)

    def holds_episodes(self, location: Location) -> bool:
        with open_archive(location) as members:
            return layout_of(members) is not None

    def parts(self, source: Source) -> list[Part]:
        files = self.files(source)
        return [Part((entry,), (source.root, len(files) == 1)) for entry in files]

    def survey(self, part: Part) -> Survey:
        notes, (_, alone) = Notes(), part.detail
        with located(part.location), open_archive(part.location) as members:
            if members.keys() >= _EVALUATIONS and not alone:
                notes.warn(f"{part.location} holds evaluation scores, not episodes, and was passed over.")
                return Survey(part, fingerprint(members), FlatSurvey([], notes))
            layout = _layout(members)
            checked = fingerprint(members)
            for doubt in layout.doubts():
                notes.warn(f"{part.location}: {doubt}")
            for member in layout.left_out:
                why = (
                    "a pickle, which is never loaded" if member.dtype.hasobject else "not a column of numbers"
                )
                notes.warn(f"The npz array {member.name} was left out: it is {why}.")
            if not layout.rows:
                notes.warn(f"{part.location} has no rows.")
            stretches = [flat.FlatRange(0, layout.rows)]
            if all(member.can_seek for member in layout.per_step):
                rows = flat.rows_in(self._reader(part, layout, notes)[1], flat.TASK_BYTES)
                stretches = [pieces.stretch for pieces in flat.windows(stretches[0], rows, layout.find_ends)]
            return Survey(part, checked, FlatSurvey(stretches, notes))

    def read(self, task: Task, notes: Notes) -> Iterator[Episodes]:
        survey, stretch = task.detail
        location = survey.part.location
        with located(location), open_archive(location) as members:
            layout = _layout(members)
            read_obs, row_bytes = self._reader(survey.part, layout, notes)
            for pieces in flat.windows(stretch, flat.rows_in(row_bytes), layout.find_ends):
                try:
                    batches = [_batch(survey, layout, pieces, read_obs)]
                except DataError:  # Again by episode, so that a bad image costs no more than its own.
                    batches = list(self._by_episode(survey, layout, pieces, read_obs, notes))
                yield from batches

    def _by_episode(
        self, survey: Survey, layout: NpzLayout, pieces: flat.FlatPieces, read_obs: ReadRows, notes: Notes
    ) -> Iterator[Episodes]:
        start, columns = pieces.stretch.start, (pieces.numbers, pieces.first_t, pieces.lengths)
        for number, t, length in zip(*(each.tolist() for each in columns), strict=True):
            [piece] = flat.windows(flat.FlatRange(start, start + length, number, t), length, layout.find_ends)
            start += length
            try:
                with located(f"{survey.part.location}, episode {number}"):
                    yield _batch(survey, layout, piece, read_obs)
            except DataError as error:
                self.reject(error, notes)

    def _reader(self, part: Part, layout: NpzLayout, notes: Notes) -> tuple[ReadRows, int]:
        """How to read observations, and the size of a whole row."""
        row_bytes = sum(member.row_bytes for member in layout.per_step)
        read = functools.partial(layout.values, layout.obs)
        if layout.obs.dtype.kind not in "US" or layout.obs.shape or not layout.rows:
            return read, row_bytes
        root = part.detail[0]
        files = {} if root == part.location else self._files_below(part.location.parent)
        frames = Frames(files, read(0, 1), notes)
        return (lambda start, stop: frames.read(read(start, stop), start)), row_bytes + frames.row_bytes


def _files_below(folder: Location) -> dict[str, Entry]:
    return {entry.location.url[len(folder.url) :].lstrip("/"): entry for entry in folder.files()}


def _layout(members: dict[str, NpzArray]) -> NpzLayout:
    if kind := layout_of(members):
        return kind(members)
    if members.keys() >= _EVALUATIONS:
        raise DataError(
            "these are Stable-Baselines3's evaluation scores, which hold no steps",
            "Record episodes with `rollbeam record` instead.",
        )
    raise DataError(
        f"the arrays ({some(list(members), 8)}) are neither Stable Baselines' (obs, actions, "
        "episode_starts) nor imitation's (obs, acts, indices)",
        "Save them under those names.",
    )


def _batch(survey: Survey, layout: NpzLayout, pieces: flat.FlatPieces, read_obs: ReadRows) -> Episodes:
    start, stop = pieces.stretch.start, pieces.stretch.stop
    obs, new_obs, unknown = layout.observations(pieces, read_obs)
    rewards: Array | None = None
    if layout.rewards:
        rewards = flat.as_numbers(layout.rewards.read(start, stop), layout.rewards.name)
    extras = {member.name: member.read(start, stop) for member in layout.extras}
    if "action_logp" in extras:
        extras["action_logp"] = flat.as_numbers(extras["action_logp"], "action_logp")
    return build_episodes(
        ids=survey.ids(pieces.numbers),
        first_t=pieces.first_t,
        lengths=pieces.lengths,
        endings=pieces.endings,
        obs=obs,
        actions=layout.values(layout.actions, start, stop),
        rewards=rewards,
        new_obs=new_obs,
        missing={"new_obs": unknown},
        extras=extras,
    )
