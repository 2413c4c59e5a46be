"""What an image encoding does for a data file, and what it gives a reader."""

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes, offsets_of
from rollbeam.episodes.columns import Path
from rollbeam.episodes.media import NO_MEDIA, EncodedFrame, Media
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Tensor
from rollbeam.io.dataset.images.stacks import DeferredStacks
from rollbeam.io.dataset.options import Codec


@dataclass(frozen=True)
class ImageLeaf:
    """An array in a column whose plain form is one binary cell a row, and which has at least two axes."""

    path: Path
    space: Tensor

    @property
    def paths(self) -> tuple[Path, ...]:
        """The leaves that are encoded together: one of `obs` goes with the same one of `new_obs`."""
        return (self.path, ("new_obs", *self.path[1:])) if self.path[0] == "obs" else (self.path,)

    def columns(self, batch: Episodes) -> list[pa.Array]:
        """The cells at each of `paths`, null also where a parent is."""
        return [functools.reduce(_member, members, batch.steps[name]) for name, *members in self.paths]


def _member(column: pa.Array, name: str) -> pa.Array:
    return pc.struct_field(column, [column.type.get_field_index(name)])


@dataclass(frozen=True)
class Segment:
    """A segment of an open file, for an encoding whose segments refer to earlier ones.

    The encoding may keep anything in `memory`, which all the file's segments share for one leaf. In a file
    that is being read, `read` gives an earlier segment's bytes for that leaf.
    """

    number: int
    memory: dict[str, Any]
    read: Callable[[int], pa.Buffer] | None = None


class StoredImages(abc.ABC):
    """One leaf's images in one row group, still encoded. It needs no open file.

    Attributes:
        known: Per row, whether it has an image.
        nbytes: The memory held. `obs` and `new_obs` each count the bytes that they share.
        frames: Each row's frame, if the images are stored as the bytes that they came in.
    """

    known: Array
    nbytes: int
    frames: Sequence[EncodedFrame | None] | None = None

    @abc.abstractmethod
    def take(self, rows: Array) -> Array:
        """A new array of these rows' images, in any order and with any repeats. Unknown ones are zeros."""

    def put(self, rows: Array, out: Array, places: Array) -> None:
        """Put these rows' images at these places of `out`."""
        out[places] = self.take(rows)


class ImageEncoding(abc.ABC):
    """Turns a leaf's images in one row group into bytes, and back.

    `name` is what the footer calls it, and the feature that a reader must know. With `suits_any`, a
    writer that has chosen it keeps it for whatever rows follow.
    """

    name: str
    suits_any = False

    def in_segment(self, segment: Segment) -> "ImageEncoding":
        """The encoding with which to `encode` or `open` that segment."""
        return self

    @abc.abstractmethod
    def suits(self, batch: Episodes, leaf: ImageLeaf) -> bool:
        """Whether to store these rows' images so. A file ends where the answer changes."""

    @abc.abstractmethod
    def encode(self, batch: Episodes, leaf: ImageLeaf, codec: Codec) -> bytes:
        """All that `open` needs, nulls included. Parquet then compresses it with the column's `codec`."""

    @abc.abstractmethod
    def open(self, data: pa.Buffer, leaf: ImageLeaf, rows: int) -> Sequence[StoredImages]:
        """The images at each of `leaf.paths`. It decodes no pixels, and raises ValueError for bad data."""

    def decode(self, images: Sequence[StoredImages]) -> list[pa.Array]:
        """The plain columns of some results of one `open`."""
        return [plain_cells(each.take(np.flatnonzero(each.known)), each.known) for each in images]

    def defer(self, images: Sequence[StoredImages]) -> list[DeferredStacks] | None:
        """In place of `decode`, their frames with the stacking left to the reader, where that can be done."""
        return None

    def media(self, batch: Episodes, leaf: ImageLeaf, images: Sequence[StoredImages]) -> Media:
        """The bytes that the leaf's decoded images in `batch` came in, if the encoding has kept them."""
        return NO_MEDIA


def plain_cells(images: Array, known: Array) -> pa.Array:
    """A column of binary cells that shares the memory of `images`, which has only the known rows."""
    offsets = offsets_of(known) * (images.nbytes // max(len(images), 1))
    valid = None if known.all() else pa.py_buffer(np.packbits(known, bitorder="little"))
    data = pa.py_buffer(np.ascontiguousarray(images).reshape(-1).view(np.uint8))
    return pa.Array.from_buffers(pa.large_binary(), len(known), [valid, pa.py_buffer(offsets), data])
