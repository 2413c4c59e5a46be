"""The JPEG, PNG and video bytes that a batch's images were decoded from.

They are filed by a checksum of the pixels, not by row, so nothing that is done to a batch can misalign
them. A checksum only finds candidates: whoever stores the bytes first decodes them and compares the pixels.
"""

import collections
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgpack
import numpy as np
import pyarrow as pa

from rollbeam.episodes.columns import is_known, leaf_columns
from rollbeam.episodes.nests import Array

STILL = "image"
_RECENT_BYTES = 64 << 20
# An episode's id, a step, and the path of a leaf such as `obs.camera`.
Place = tuple[str, int, str]


class Decoding(NamedTuple):
    """How packets become the bytes of a cell. docs/dataset-format.md describes the fields."""

    codec: str
    dtype: str
    shape: tuple[int, ...]
    channels: tuple[int, ...] = ()
    channels_first: bool = False
    extradata: bytes = b""
    pixel_format: str = ""
    colours: tuple[int, ...] = ()
    depths: bytes = b""
    header: bytes = b""
    info: str = ""


class PacketRun(NamedTuple):
    """Packets that decode without any others: an image file, or video from one key frame up to the next.

    `order` has each packet's position in time. An open run has frames that need the next key frame, so it
    holds that too. A video can go on with a run that `is_entry` whatever came before it.
    """

    decoding: Decoding
    packets: tuple[bytes, ...]
    order: tuple[int, ...] = (0,)
    is_open: bool = False
    is_entry: bool = True


class EncodedFrame(NamedTuple):
    """The frame that is in one of a run's packets."""

    run: PacketRun
    packet: int = 0

    @property
    def position(self) -> int:
        """How many of the run's frames are shown before it."""
        return self.run.order[self.packet]


def checksum(pixels: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(pixels).data)


def places(ids: list[str], lengths: Array, t: Array, path: str) -> list[Place]:
    """The place of a leaf's value in each row of a batch with these pieces and steps."""
    each_id = (eps_id for eps_id, length in zip(ids, lengths.tolist(), strict=True) for _ in range(length))
    return [(eps_id, step, path) for eps_id, step in zip(each_id, t.tolist(), strict=True)]


def cells_of(column: pa.Array) -> list[Array | None]:
    """The bytes of each cell of a `large_binary` column, without a copy. None for a null."""
    _, offsets, data = column.buffers()
    if column.null_count == len(column):
        return [None] * len(column)
    bounds = np.frombuffer(offsets, np.int64, len(column) + 1, column.offset * 8).tolist()
    flat = np.frombuffer(data, np.uint8)
    return [
        flat[bounds[row] : bounds[row + 1]] if known else None for row, known in enumerate(is_known(column))
    ]


class Media:
    """Encoded frames by the checksum of their pixels. It is not changed once it is in a batch.

    A video that stands still has many frames with the same pixels. Their places tell them apart, so that
    the video can be put together again.
    """

    def __init__(self, frames: Mapping[int, Mapping[Place | None, EncodedFrame]] | None = None) -> None:
        self._frames = dict(frames or {})

    def __bool__(self) -> bool:
        return bool(self._frames)

    def __reduce__(self) -> tuple[Any, ...]:
        return Media.from_bytes, (self.to_bytes(),)

    @classmethod
    def of(cls, frames: Iterable[tuple[int, Place | None, EncodedFrame]]) -> "Media":
        """From each frame's checksum, its place if it is video, and the frame."""
        filed: dict[int, dict[Place | None, EncodedFrame]] = {}
        for key, place, frame in frames:
            filed.setdefault(key, {})[place] = frame
        return cls(filed)

    @classmethod
    def of_files(cls, files: Iterable[bytes], images: Iterable[Array], decoding: Decoding) -> "Media":
        """Image files, with the pixels that each gave."""
        frames = (EncodedFrame(PacketRun(decoding, (file,))) for file in files)
        return cls.of((checksum(pixels), None, frame) for pixels, frame in zip(images, frames, strict=True))

    @classmethod
    def merged(cls, parts: Iterable["Media"]) -> "Media":
        distinct = list({id(part): part for part in parts if part}.values())
        return (
            distinct[0] if len(distinct) == 1 else cls.of(each for part in distinct for each in part._items())
        )

    def _items(self) -> Iterator[tuple[int, Place | None, EncodedFrame]]:
        return ((key, *each) for key, frames in self._frames.items() for each in frames.items())

    def candidate(self, key: int, place: Place | None = None) -> EncodedFrame | None:
        """A frame whose pixels had the checksum `key`: the one that was at `place`, or else any."""
        frames = self._frames.get(key)
        return None if frames is None else frames.get(place) or next(iter(frames.values()))

    def with_prefix(self, prefix: str) -> "Media":
        """For episodes whose ids have been given this prefix."""
        return Media.of(
            (key, place and (prefix + place[0], place[1], place[2]), frame)
            for key, place, frame in self._items()
        )

    def without(self, runs: Container[int]) -> "Media":
        """Less the runs with these hashes, so that their other frames are stored as pixels."""
        return Media.of(item for item in self._items() if hash(item[2].run) not in runs)

    def after_edit(self, old: pa.RecordBatch, new: pa.RecordBatch) -> "Media":
        """For rows that were changed. A run that shows a frame as it was before goes whole."""
        before, after = self.within(old), self.within(new)
        return after.without(
            {hash(frame.run) for key, _, frame in before._items() if key not in after._frames}
        )

    def within(self, steps: pa.RecordBatch) -> "Media":
        """The frames whose pixels these rows may have."""
        if not self:
            return self
        leaves = (leaf for column in steps.columns for _, leaf in leaf_columns(column, ()))
        raw = (leaf for leaf in leaves if pa.types.is_large_binary(leaf.type))
        cells = (cell for leaf in raw for cell in cells_of(leaf) if cell is not None)
        keys = dict.fromkeys(map(checksum, cells))
        return Media({key: self._frames[key] for key in keys if key in self._frames})

    def to_bytes(self) -> bytes:
        decodings: dict[Decoding, int] = {}
        runs: dict[PacketRun, int] = {}
        frames = [
            (key, place, runs.setdefault(frame.run, len(runs)), frame.packet)
            for key, place, frame in self._items()
        ]
        packed = [(decodings.setdefault(run.decoding, len(decodings)), *run[1:]) for run in runs]
        return bytes(msgpack.packb([list(decodings), packed, frames]))

    @staticmethod
    def from_bytes(data: bytes) -> "Media":
        fields, packed, frames = msgpack.unpackb(data, use_list=False)
        decodings = [Decoding(*each) for each in fields]
        runs = [PacketRun(decodings[number], *rest) for number, *rest in packed]
        return Media.of((key, place, EncodedFrame(runs[run], packet)) for key, place, run, packet in frames)


NO_MEDIA = Media()


class RecentMedia(Media):
    """The latest image files of a reader whose rows are held back on their way to a batch."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: collections.OrderedDict[int, int] = collections.OrderedDict()
        self._size = 0

    def add(self, media: Media) -> None:
        for key, place, frame in media._items():
            self._size -= self._sizes.pop(key, 0)
            self._frames[key], self._sizes[key] = {place: frame}, sum(map(len, frame.run.packets))
            self._size += self._sizes[key]
        while self._size > _RECENT_BYTES:
            key, size = self._sizes.popitem(last=False)
            self._size -= size
            del self._frames[key]
