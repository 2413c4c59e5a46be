"""Describing a LeRobot data file's features, and reading their values."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollbeam.episodes.batch import offsets_of
from rollbeam.episodes.columns import encode, is_known
from rollbeam.episodes.infos import encode_info
from rollbeam.episodes.media import STILL, Decoding, Media
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Tensor, Text
from rollbeam.errors import DataError, describe
from rollbeam.io.formats.images import ImageError, decode_images
from rollbeam.io.formats.lerobot.cells import frame_shape, from_text, is_channels_first, read_frames
from rollbeam.io.formats.lerobot.depth import DepthScale
from rollbeam.io.formats.lerobot.metadata import Feature
from rollbeam.io.sources.contract import is_number

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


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
    """How one feature is stored.

    The kind `json` is for whatever has no fixed numeric shape, and `encoded` for values that an export
    stored as text. `arrow` is the type of those values, where no space describes them. `info` is
    what info.json says of a video.
    """

    kind: Literal["numbers", "text", "json", "encoded", "image", "video"]
    space: Tensor | Text
    depth: DepthScale | None = None
    arrow: pa.DataType | None = None
    info: Any = None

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
        return FeatureColumn("json", Text(), arrow=sample.type)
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


def _decoded(name: str, texts: pa.Array, kind: Tensor | Text | pa.DataType) -> pa.Array:
    try:
        return from_text(texts, kind)
    except (pa.ArrowException, ValueError, TypeError, OverflowError, RecursionError) as error:
        if len(texts) > 1:  # Halving finds the row.
            half = len(texts) // 2
            _decoded(name, texts[:half], kind)
            try:
                _decoded(name, texts[half:], kind)
            except RowError as later:
                raise RowError(later, row=half + later.row) from error
        raise RowError(f"{name} holds no value of {kind} ({describe(error)})", "Repair the row.") from error


def as_numbers(column: pa.Array) -> Array:
    """A scalar column as floats, with NaN for null."""
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def converted(
    name: str, stored: pa.Array, column: FeatureColumn, nullable: bool, media: list[Media]
) -> pa.Array:
    """The feature as a step column. The files of its images are added to `media`."""
    stored = _plain(stored)
    if column.kind == "encoded":
        return _decoded(name, stored, column.space if column.arrow is None else column.arrow)
    if stored.null_count and nullable:
        known = is_known(stored)
        try:
            present = converted(name, stored.drop_null(), column, False, media)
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
        pixels = read_frames(files := _image_cells(name, stored), column.space)
    except ImageError as error:
        raise RowError(error, place=name, row=error.index) from error
    shape = column.space.shape
    decoding = Decoding(
        STILL, column.space.dtype, frame_shape(shape), channels_first=is_channels_first(shape)
    )
    media.append(Media.of_files(files, pixels, decoding))
    return encode(pixels, column.space, len(stored), name)
