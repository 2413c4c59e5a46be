"""Which of a LeRobot data file's features become which columns, and reading their values."""

import contextlib
import fnmatch
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollbeam.episodes.batch import offsets_of
from rollbeam.episodes.columns import encode, is_known
from rollbeam.episodes.infos import encode_info
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import DictOf, Space, Tensor, Text, row_bytes
from rollbeam.errors import DataError, UsageError, mapped
from rollbeam.io.formats.images import ImageError, decode_images
from rollbeam.io.formats.lerobot.depth import DepthScale
from rollbeam.io.formats.lerobot.metadata import Feature
from rollbeam.io.sources.contract import ReadOptions, free_name, is_number, some

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
DONE, TERMINATED, TRUNCATED = "next.done", "next.terminated", "next.truncated"
TASK_INDEX = "task_index"
_MAPPABLE = ("obs", "actions", "rewards")


class RowCursor:
    """Gives ranges of rows, each after the one before. Row groups that none touches are not read."""

    def __init__(self, file: pq.ParquetFile, columns: Sequence[str], batch_rows: int) -> None:
        self._file, self._columns, self._batch_rows = file, list(columns), batch_rows
        metadata = file.metadata
        self._groups = offsets_of([metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)])
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._held: pa.RecordBatch | None = None
        self._held_from = self._held_to = self._group_end = 0

    def take(self, start: int, stop: int) -> dict[str, pa.Array]:
        batches = []
        while start < stop:
            if start >= self._group_end:
                self._enter_group(start)
            while self._held is None or start >= self._held_to:
                self._held = next(self._batches, None)
                if self._held is None:
                    raise ValueError("a row group has fewer rows than the footer says")
                self._held_from, self._held_to = self._held_to, self._held_to + len(self._held)
            batches.append(self._held.slice(start - self._held_from, stop - start))
            start += len(batches[-1])
        batch = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
        batch.validate(full=True)
        return {name: batch.column(name) for name in self._columns}

    def _enter_group(self, row: int) -> None:
        group = int(np.searchsorted(self._groups, row, "right")) - 1
        if group >= len(self._groups) - 1:
            raise ValueError("the file has fewer rows than the footer says")
        self._batches = self._file.iter_batches(self._batch_rows, [group], self._columns, use_threads=False)
        self._held, self._held_to, self._group_end = None, *map(int, self._groups[group : group + 2])


class RowError(DataError):
    """A bad value. `row` is its position in the column that was given."""

    def __init__(self, cause: str | Exception, remedy: str = "", *, place: object = "", row: int = 0) -> None:
        super().__init__(cause, remedy, place=place)
        self.row = row


def cut(offsets: Array, start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    """Ranges of at most `size` rows. One ends inside an episode only if that episode is longer."""
    while start < stop:
        limit = min(stop, start + size)
        boundary = int(offsets[np.searchsorted(offsets, limit, "right") - 1])
        end = boundary if boundary > start and limit < stop else limit
        yield start, end
        start = end


@dataclass(frozen=True)
class FeatureColumn:
    """How one feature is stored. The kind `json` is for whatever has no fixed numeric shape."""

    kind: Literal["numbers", "text", "json", "image", "video"]
    space: Tensor | Text
    depth: DepthScale | None = None

    @property
    def is_number(self) -> bool:
        return isinstance(self.space, Tensor) and not self.space.shape


def _plain(column: pa.Array) -> pa.Array:
    if isinstance(column, pa.ExtensionArray):  # Hugging Face's Array2D, where that library is loaded.
        column = column.storage
    return column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column


def describe_column(
    name: str, sample: pa.Array, declared: Feature | None, warn: Callable[[str], None]
) -> FeatureColumn:
    """Describe a feature from its first rows, which are believed where they contradict the metadata."""
    sample, shape = _plain(sample), declared.shape if declared else None
    if declared and declared.dtype == "image":
        return FeatureColumn("image", _image_space(name, sample, shape, warn))
    if pa.types.is_string(sample.type) or pa.types.is_large_string(sample.type):
        return FeatureColumn("text", Text())
    element = sample.type
    while isinstance(element, _LISTS):
        element = element.value_type
    if not is_number(element) or (declared and shape is None and element != sample.type):
        return FeatureColumn("json", Text())
    found = [_shape_of(cell) for cell in sample.drop_null()] if element != sample.type else [()]
    if shape is None or (found and math.prod(shape) not in map(math.prod, found)):
        if declared and shape is not None:
            warn(f"{name} has shape {list(found[0])}, not the declared {list(shape)}. It was read as stored.")
        elif len(set(found)) != 1:
            return FeatureColumn("json", Text())
        shape = found[0]
    dtype = pa.array([], element).to_numpy(zero_copy_only=False).dtype.name
    return FeatureColumn("numbers", Tensor(dtype, () if shape == (1,) else shape))


def _shape_of(cell: pa.Scalar) -> tuple[int, ...]:
    if not isinstance(cell.type, _LISTS) or not cell.is_valid:
        return ()
    return (len(cell), *(_shape_of(cell[0]) if len(cell) else ()))


def _image_space(
    name: str, sample: pa.Array, shape: tuple[int, ...] | None, warn: Callable[[str], None]
) -> Tensor:
    for dtype in ("uint8", "uint16", "int32", "float32"):
        with contextlib.suppress(ImageError, RowError):  # Reading reports a bad image, with its row.
            cells = _image_cells(name, sample[:1])
            found = decode_images(cells, None, dtype).shape[1:]
            if shape is not None and len(shape) in (2, 3):
                with contextlib.suppress(ImageError):
                    return Tensor(dtype, decode_images(cells, shape, dtype).shape[1:])
            warn(f"{name} has images of shape {list(found)}, not as declared. They were read as stored.")
            return Tensor(dtype, found)
    return Tensor("uint8", shape if shape and len(shape) in (2, 3) else (1, 1, 3))


def _image_cells(name: str, column: pa.Array) -> list[bytes]:
    if pa.types.is_struct(column.type) and "bytes" in column.type.names:
        column = pc.struct_field(column, "bytes")
    is_binary = pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)
    if column.null_count or not is_binary:
        raise RowError(
            f"{name} holds no image bytes, and a path is not followed",
            "Save it with images embedded.",
            row=int(np.argmin(is_known(column))),
        )
    return list(column.to_pylist())


def numbers(name: str, column: pa.Array, space: Tensor) -> Array:
    """Values without nulls, whether stored bare, in lists, or in lists of lists."""
    column, rows, width = _plain(column), len(column), 1
    while True:
        if column.null_count:
            raise RowError(
                f"{name} lacks a value", "Repair the row.", row=int(np.argmin(is_known(column))) // width
            )
        if not isinstance(column.type, _LISTS):
            break
        lengths = pc.list_value_length(column).to_numpy()
        inner = isinstance(column.type.value_type, _LISTS)
        expected = int(lengths[0]) if inner and len(lengths) else space.size // max(1, width)
        if (wrong := np.flatnonzero(lengths != expected)).size:
            raise RowError(
                f"{name} has a list of {lengths[wrong[0]]} values, where {space} needs {expected}",
                "Repair the row.",
                row=int(wrong[0]) // width,
            )
        column, width = column.flatten(), width * expected
    if len(column) != rows * space.size:
        raise RowError(f"{name} has {width} values, which do not make {space}", "Repair the row.", row=0)
    return np.asarray(column.to_numpy(zero_copy_only=False)).reshape(rows, *space.shape)


def converted(name: str, stored: pa.Array, column: FeatureColumn, nullable: bool) -> pa.Array:
    stored = _plain(stored)
    if stored.null_count and nullable:
        known = is_known(stored)
        try:
            present = converted(name, stored.drop_null(), column, False)
        except RowError as error:
            raise RowError(error, row=int(np.flatnonzero(known)[error.row])) from error
        return present.take(pa.array(np.cumsum(known) - 1, mask=~known))
    if not isinstance(column.space, Tensor):
        texts = (
            stored if column.kind == "text" else pa.array(map(encode_info, stored.to_pylist()), pa.string())
        )
        return texts.cast(pa.string())
    if column.kind == "numbers":
        return encode(numbers(name, stored, column.space), column.space, len(stored), name)
    try:
        pixels = decode_images(_image_cells(name, stored), column.space.shape, column.space.dtype)
    except ImageError as error:
        raise RowError(error, place=name, row=error.index) from error
    return encode(pixels, column.space, len(stored), name)


@dataclass(frozen=True)
class LeRobotLayout:
    """Which features become which columns.

    `columns` has every feature that is read. The other members name features, by key or by our name.
    """

    columns: Mapping[str, FeatureColumn]
    observation: Mapping[str, str]
    action: Mapping[str, str]
    reward: str | None
    extras: Mapping[str, str]
    task_column: str

    @property
    def row_bytes(self) -> int:
        return sum(row_bytes(column.space) for column in self.columns.values())

    @property
    def cameras(self) -> list[str]:
        return [name for name, column in self.columns.items() if column.kind == "video"]

    def space(self, members: Mapping[str, str]) -> Space:
        spaces = tuple((key, self.columns[name].space) for key, name in members.items())
        return spaces[0][1] if len(spaces) == 1 else DictOf(spaces)


def check_mapping(options: ReadOptions) -> None:
    if unknown := [name for name in options.mapping if name not in _MAPPABLE]:
        raise UsageError(
            f"{mapped(unknown[0], '...')} does not apply to LeRobot", f"Map only {', '.join(_MAPPABLE)}."
        )


def lay_out(
    columns: Mapping[str, FeatureColumn],
    unread: Sequence[str],
    options: ReadOptions,
    warn: Callable[[str], None],
) -> LeRobotLayout:
    """Decide which features become which columns. `unread` are the videos that are left out."""
    names = [*columns, *unread]

    def chosen(ours: str, *usual: list[str]) -> list[str]:
        if ours not in options.mapping:
            return next(filter(None, ([name for name in names if _fits(name, globs)] for globs in usual)), [])
        globs = globs_in(options.mapping[ours])
        for glob in globs:
            if not any(_fits(name, [glob]) for name in names):
                raise DataError(f"{mapped(ours, glob)} matches no feature", f"Choose from {some(names, 30)}.")
        return [name for name in names if _fits(name, globs)]

    observation = chosen("obs", ["observation", "observation.*"])
    # Datasets made for openpi have no prefix.
    observation = observation or [
        name
        for name in names
        if name == "state" or name in unread or columns[name].kind in ("image", "video")
    ]
    action = chosen("actions", ["action"], ["actions"], ["action.*"], ["actions.*"])
    for ours, found in (("obs", observation), ("actions", action)):
        if not found:
            raise DataError(
                f"no feature is named as {ours} are", f"Pass {mapped(ours, 'NAME')}, from {some(names, 30)}."
            )
    if set(observation) <= set(unread):
        warn("every observation is a video that is left out, so obs is an empty dict.")
    rewards = chosen("rewards", ["next.reward"], ["reward"])
    reward = rewards[0] if len(rewards) == 1 and rewards[0] in columns else None
    if rewards and (reward is None or not columns[reward].is_number):
        warn("the reward is not one number, so it is an extra column and rewards is null.")
        reward = None
    used, taken = {*observation, *action, reward}, set[str]()
    extras = {free_name(name, taken): name for name in columns if name not in used}
    extras = {
        ours: name for ours, name in extras.items() if options.columns is None or ours in options.columns
    }
    used |= {*extras.values(), DONE, TERMINATED, TRUNCATED, TASK_INDEX}
    return LeRobotLayout(
        {name: column for name, column in columns.items() if name in used},
        _by_key([name for name in observation if name in columns]),
        _by_key([name for name in action if name in columns]),
        reward,
        extras,
        free_name("task", taken),
    )


def globs_in(given: str | Sequence[str]) -> list[str]:
    return [glob.strip() for glob in given.split(",")] if isinstance(given, str) else list(given)


def _fits(name: str, globs: Sequence[str]) -> bool:
    return any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in globs)


def _by_key(names: list[str]) -> dict[str, str]:
    """Features under their names less the prefix, if they all have the same one."""
    splits = {name: name.partition(".") for name in sorted(names)}
    shared = len({head for head, _, _ in splits.values()}) == 1 and all(rest for *_, rest in splits.values())
    return {rest if shared else name: name for name, (_, _, rest) in splits.items()}
