"""Choosing each image leaf's encoding, and keeping its bytes in the cells of a segment."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Episodes, offsets_of
from rollbeam.episodes.columns import LARGEST_LISTED_TENSOR, Path, is_known
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import DictOf, Space, Tensor, TupleOf, named_members
from rollbeam.io.dataset.images.contract import ImageEncoding, ImageLeaf, StoredImages
from rollbeam.io.dataset.images.frames import FRAMES
from rollbeam.io.dataset.images.media import MediaEncoding
from rollbeam.io.dataset.options import Codec

# By name. A leaf gets the first that suits it.
ENCODINGS: dict[str, ImageEncoding] = {each.name: each for each in (MediaEncoding(), FRAMES)}
_CHECKSUM_BYTES = 4


def image_leaves(spec: Spec) -> list[ImageLeaf]:
    return [leaf for name, space in spec.spaces.items() for leaf in _image_leaves(space, (name,))]


def _image_leaves(space: Space, path: Path) -> Iterator[ImageLeaf]:
    if isinstance(space, DictOf | TupleOf):
        for name, member in named_members(space):
            yield from _image_leaves(member, (*path, name))
    elif isinstance(space, Tensor) and len(space.shape) > 1 and space.size > LARGEST_LISTED_TENSOR:
        yield ImageLeaf(path, space)


def choose_encodings(batch: Episodes) -> dict[ImageLeaf, ImageEncoding]:
    """The leaves that are left out stay plain."""
    chosen = {
        leaf: next((each for each in ENCODINGS.values() if each.suits(batch, leaf)), None)
        for leaf in image_leaves(batch.spec)
    }
    return {leaf: encoding for leaf, encoding in chosen.items() if encoding is not None}


def encoded_cells(
    batch: Episodes, leaf: ImageLeaf, encoding: ImageEncoding, codec: Codec
) -> dict[Path, pa.Array]:
    """The stored cells at the leaf's paths. Nulls stay, and the first other cell holds all the images."""
    cells, is_stored = {}, False
    for path, column in zip(leaf.paths, leaf.columns(batch), strict=True):
        known, sizes, data = is_known(column), np.zeros(len(column), np.int64), b""
        if known.any() and not is_stored:
            data = encoding.encode(batch, leaf, codec)
            data += _checksum(batch, data)
            sizes[known.argmax()], is_stored = len(data), True
        buffers = np.packbits(known, bitorder="little"), offsets_of(sizes), data
        cells[path] = pa.Array.from_buffers(pa.large_binary(), len(known), [*map(pa.py_buffer, buffers)])
    return cells


def _checksum(rows: Episodes, data: bytes | pa.Buffer) -> bytes:
    """It covers the ids and steps too, so that images are refused once another tool has moved their rows."""
    rows, checksum = rows.joined(), 0
    for part in ("".join(rows.ids).encode(), rows.t.tobytes(), data):
        checksum = zlib.crc32(part, checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES, "little")


def _joined(cells: pa.Array) -> pa.Buffer:
    _, offsets, data = cells.buffers()
    start, stop = np.frombuffer(offsets, np.int64)[[cells.offset, cells.offset + len(cells)]].tolist()
    return data[start:stop]


def open_cells(rows: Episodes, leaf: ImageLeaf, encoding: ImageEncoding) -> Sequence[StoredImages] | None:
    """The images at each of the leaf's paths in a stored segment, or None if all are null."""
    data = stored_bytes(rows, leaf)
    return None if data is None else encoding.open(data, leaf, rows.num_steps)


def stored_bytes(rows: Episodes, leaf: ImageLeaf) -> pa.Buffer | None:
    """What the leaf's encoding made of a segment, once checked."""
    holder = next((cells for cells in leaf.columns(rows) if cells.null_count < len(cells)), None)
    if holder is None:
        return None
    stored = pa.py_buffer(_joined(holder).to_pybytes())  # A view would keep the whole row group in memory.
    data = stored[: max(stored.size - _CHECKSUM_BYTES, 0)]
    if stored[data.size :].to_pybytes() != _checksum(rows, data):
        raise ValueError(
            f"the images of {'.'.join(leaf.path)} are damaged, or another tool has changed the rows' order "
            "or number"
        )
    return data


def with_leaves(batch: Episodes, cells: Mapping[Path, pa.Array]) -> Episodes:
    """`batch` with other cells at these paths."""
    for name in dict.fromkeys(path[0] for path in cells):
        batch = batch.with_column(name, _replaced(batch.steps[name], (name,), cells))
    return batch


def _replaced(column: pa.Array, path: Path, cells: Mapping[Path, pa.Array]) -> pa.Array:
    if not pa.types.is_struct(column.type):
        return cells.get(path, column)
    members = [_replaced(column.field(name), (*path, name), cells) for name in column.type.names]
    mask = column.is_null() if column.null_count else None
    return pa.StructArray.from_arrays(members, fields=list(column.type), mask=mask)


class NoImages(StoredImages):
    """A leaf that is null in all of a segment."""

    def __init__(self, space: Tensor, rows: int) -> None:
        self._space, self.known, self.nbytes = space, np.zeros(rows, bool), rows
        self.frames = [None] * rows

    def take(self, rows: Array) -> Array:
        return np.zeros((len(rows), *self._space.shape), self._space.dtype)


class FileImages(StoredImages):
    """Images whose faults are reported by `reading`, which names their file."""

    def __init__(
        self, images: StoredImages, reading: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        self._images, self._reading = images, reading
        self.known, self.nbytes, self.frames = images.known, images.nbytes, images.frames

    def take(self, rows: Array) -> Array:
        with self._reading():
            return self._images.take(rows)

    def put(self, rows: Array, out: Array, places: Array) -> None:
        with self._reading():
            self._images.put(rows, out, places)
