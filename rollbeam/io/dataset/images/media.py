"""The `media` encoding: images as the JPEG, PNG or video bytes that they came in.

docs/dataset-format.md describes the bytes. A segment of camera frames has only a few rows, so it refers
to what earlier segments of its file have stored.
"""

import collections
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.columns import empty, same_bytes
from rollbeam.episodes.media import (
    STILL,
    Decoding,
    EncodedFrame,
    Media,
    PacketRun,
    cells_of,
    checksum,
    places,
)
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.io.dataset.images.contract import ImageEncoding, ImageLeaf, Segment, StoredImages, plain_cells
from rollbeam.io.dataset.options import Codec
from rollbeam.io.media import VIDEO_DECODERS, FrameDecoder, original

# A segment's number, and a position among its blobs.
Address = tuple[int, int]
_RAW = "raw"
# A smaller packet is stored again, to spare its readers another segment.
_SMALLEST_SHARED_BYTES = 128
_CACHED_SEGMENTS = 4


class _Decoders(threading.local):
    """A decoder for each leaf, so that reading in order goes on from one segment to the next."""

    def __init__(self) -> None:
        self.of = functools.lru_cache(maxsize=16)(lambda leaf: FrameDecoder())


_decoders = _Decoders()


class MediaImages(StoredImages):
    """A leaf's frames in one segment."""

    frames: Sequence[EncodedFrame | None]

    def __init__(self, leaf: ImageLeaf, frames: Sequence[EncodedFrame | None], nbytes: int) -> None:
        self.leaf, self.frames, self.nbytes = leaf, frames, nbytes
        self.known = np.array([frame is not None for frame in frames], bool)

    def take(self, rows: Array) -> Array:
        return _decoded(self.leaf, [self.frames[row] for row in np.asarray(rows).tolist()])

    def put(self, rows: Array, out: Array, places: Array) -> None:
        _decode_into(self.leaf, [self.frames[row] for row in rows.tolist()], out, places.tolist())


def _decoded(leaf: ImageLeaf, frames: Sequence[EncodedFrame | None]) -> Array:
    images = empty((len(frames), *leaf.space.shape), np.dtype(leaf.space.dtype))
    _decode_into(leaf, frames, images, range(len(frames)))
    return images


def _decode_into(
    leaf: ImageLeaf, frames: Sequence[EncodedFrame | None], images: Array, rows: Sequence[int]
) -> None:
    cells = images.reshape(len(images), leaf.space.size).view(np.uint8)
    by_run: dict[int, list[tuple[int, int, EncodedFrame]]] = {}
    for row, frame in zip(rows, frames, strict=True):
        if frame is None:
            cells[row] = 0
        else:
            by_run.setdefault(id(frame.run), []).append((frame.position, row, frame))
    decoder = _decoders.of(leaf)
    for _, row, frame in (each for wanted in by_run.values() for each in sorted(wanted)):
        if frame.run.decoding.codec == _RAW:
            cells[row] = np.frombuffer(frame.run.packets[0], np.uint8)
            continue
        try:
            pixels = decoder.pixels(frame)
        except DataError as error:
            raise ValueError(f"{'.'.join(leaf.path)}: {error.cause}") from error
        images[row].reshape(-1).view(pixels.dtype).reshape(pixels.shape)[...] = pixels


class _Writer:
    """Stores one leaf of one file. It remembers where the last segment's runs and packets lie."""

    def __init__(self) -> None:
        self._decoder = FrameDecoder()
        self._decodings: dict[Decoding, Address] = {}
        self._addresses: dict[PacketRun | bytes, Address] = {}
        self._earlier: dict[PacketRun | bytes, Address] = {}
        self._blobs: list[bytes] = []
        self._segment = 0

    def encode(self, batch: Episodes, leaf: ImageLeaf, segment: int) -> bytes:
        self._earlier, self._addresses, self._blobs, self._segment = self._addresses, {}, [], segment
        # Each segment has its own, which spares a reader the file's first row group, and compresses away.
        self._decodings = {}
        rows = [
            [None if frame is None else (*self._run(frame.run), frame.packet) for frame in frames]
            for frames in self._frames(batch, leaf)
        ]
        return bytes(msgpack.packb([self._blobs, rows]))

    def _frames(self, batch: Episodes, leaf: ImageLeaf) -> list[list[EncodedFrame | None]]:
        """For each of the leaf's paths, each row's original frame, or else its pixels as one."""
        raw = Decoding(_RAW, leaf.space.dtype, leaf.space.shape)

        def frame(cell: Array | None, eps_id: str, t: int, path: str) -> EncodedFrame | None:
            if cell is None:
                return None
            found = original(cell, batch.media, self._decoder, (eps_id, t, path))
            return found or EncodedFrame(PacketRun(raw, (cell.tobytes(),)))

        own, *following = leaf.columns(batch)
        cells, where = cells_of(own), places(batch.ids, batch.lengths, batch.t, ".".join(leaf.path))
        if not following:
            return [[frame(cell, *place) for cell, place in zip(cells, where, strict=True)]]
        repeats = np.append(same_bytes(following[0][:-1], own[1:], leaf.space), False)
        repeats[batch.offsets[1:] - 1] = False
        obs, new_obs = [], []
        # Row by row, which is the order in which a video decodes.
        for row, (cell, (eps_id, t, path)) in enumerate(zip(cells_of(following[0]), where, strict=True)):
            obs.append(frame(cells[row], eps_id, t, path))
            new_obs.append(None if repeats[row] else frame(cell, eps_id, t + 1, path))
        return [obs, [obs[row + 1] if repeats[row] else each for row, each in enumerate(new_obs)]]

    def _run(self, run: PacketRun) -> Address:
        if (address := self._addresses.get(run)) is not None:
            return address
        is_video, address = run.decoding.codec in VIDEO_DECODERS, self._earlier.get(run)
        # An image that keeps coming back is stored again, or one segment could need any number of others.
        if address is not None and (is_video or address[0] == self._segment - 1):
            self._addresses |= {each: self._earlier[each] for each in run.packets if each in self._earlier}
        else:
            if run.decoding not in self._decodings:
                self._decodings[run.decoding] = self._blob(msgpack.packb(run.decoding))
            packets = [self._packet(packet, shares=is_video) for packet in run.packets]
            address = self._blob(msgpack.packb([self._decodings[run.decoding], packets, *run[2:]]))
        self._addresses[run] = address
        return address

    def _packet(self, packet: bytes, *, shares: bool) -> Address:
        if packet not in self._addresses:
            is_shared = shares and len(packet) >= _SMALLEST_SHARED_BYTES and packet in self._earlier
            self._addresses[packet] = self._earlier[packet] if is_shared else self._blob(packet)
        return self._addresses[packet]

    def _blob(self, data: bytes) -> Address:
        self._blobs.append(data)
        return self._segment, len(self._blobs) - 1


class _Reader:
    """Finds one leaf's frames in one file. It keeps the blobs of the segments that it used last."""

    def __init__(self) -> None:
        self._decodings: dict[Address, Decoding] = {}
        self._segments: collections.OrderedDict[int, Sequence[bytes]] = collections.OrderedDict()

    def open(self, data: pa.Buffer, leaf: ImageLeaf, segment: Segment) -> list[MediaImages]:
        assert segment.read is not None
        self._decodings = {}
        self._segments[segment.number], rows = _unpacked(data)
        run_at = functools.cache(functools.partial(self._run, functools.partial(self._blob, segment.read)))
        frames = [
            [None if each is None else EncodedFrame(run_at(*each[:2]), each[2]) for each in column]
            for column in rows
        ]
        while len(self._segments) > _CACHED_SEGMENTS:
            self._segments.popitem(last=False)
        known = [frame for column in frames for frame in column if frame is not None]
        if not all(0 <= frame.packet < len(frame.run.packets) == len(frame.run.order) for frame in known):
            raise ValueError("a frame is in none of its packets")
        runs = {id(frame.run): frame.run for frame in known}.values()
        nbytes = sum(len(packet) for run in runs for packet in run.packets) + 256 * len(known)
        return [MediaImages(leaf, column, nbytes) for column in frames]

    def _run(self, blob: Callable[[int, int], bytes], segment: int, position: int) -> PacketRun:
        address, packets, order, is_open, is_entry = _unpacked(blob(segment, position))
        if address not in self._decodings:
            decoding = Decoding(*_unpacked(blob(*address)))
            if decoding.codec not in (_RAW, STILL, *VIDEO_DECODERS):
                raise ValueError(f"the codec {decoding.codec!r:.40} is unknown")
            self._decodings[address] = decoding
        return PacketRun(
            self._decodings[address], tuple(blob(*each) for each in packets), order, is_open, is_entry
        )

    def _blob(self, read: Callable[[int], pa.Buffer], segment: int, position: int) -> bytes:
        if segment not in self._segments:
            self._segments[segment] = _unpacked(read(segment))[0]
        self._segments.move_to_end(segment)
        if not 0 <= position < len(self._segments[segment]):
            raise ValueError(f"segment {segment} lacks a frame's bytes")
        return self._segments[segment][position]


def _unpacked(data: Any) -> Any:
    return msgpack.unpackb(memoryview(data).cast("B"), use_list=False)


@dataclass(frozen=True)
class MediaEncoding(ImageEncoding):
    """Keeps the bytes in a batch's `media` for the images that they still decode to, and else the pixels."""

    segment: Segment | None = None

    name = "media"
    suits_any = True

    def in_segment(self, segment: Segment) -> "MediaEncoding":
        return MediaEncoding(segment)

    def suits(self, batch: Episodes, leaf: ImageLeaf) -> bool:
        cells = (cell for column in leaf.columns(batch) for cell in cells_of(column) if cell is not None)
        return bool(batch.media) and any(batch.media.candidate(checksum(cell)) for cell in cells)

    def encode(self, batch: Episodes, leaf: ImageLeaf, codec: Codec) -> bytes:
        assert self.segment is not None
        writer: _Writer = self.segment.memory.setdefault("writer", _Writer())
        return writer.encode(batch, leaf, self.segment.number)

    def open(self, data: pa.Buffer, leaf: ImageLeaf, rows: int) -> Sequence[StoredImages]:
        assert self.segment is not None
        reader: _Reader = self.segment.memory.setdefault("reader", _Reader())
        images = reader.open(data, leaf, self.segment)
        if [len(each.frames) for each in images] != [rows] * len(leaf.paths):
            raise ValueError(f"{'.'.join(leaf.path)} has images for other rows")
        return images

    def decode(self, images: Sequence[StoredImages]) -> list[pa.Array]:
        columns = [each for each in images if isinstance(each, MediaImages)]
        # By rows, so that a frame in both columns is decoded once, and a video in order.
        frames = [frame for row in zip(*(each.frames for each in columns), strict=True) for frame in row]
        pixels = _decoded(columns[0].leaf, frames).reshape(-1, len(columns), *columns[0].leaf.space.shape)
        return [plain_cells(pixels[each.known, at], each.known) for at, each in enumerate(columns)]

    def media(self, batch: Episodes, leaf: ImageLeaf, images: Sequence[StoredImages]) -> Media:
        where, found = places(batch.ids, batch.lengths, batch.t, ".".join(leaf.path)), {}
        for later, (column, stored) in enumerate(zip(leaf.columns(batch), images, strict=True)):
            for cell, frame, (eps_id, t, path) in zip(
                cells_of(column), stored.frames or (), where, strict=True
            ):
                place = eps_id, t + later, path
                if cell is None or frame is None or frame.run.decoding.codec == _RAW:
                    continue
                if (key := (place, id(frame.run), frame.packet)) not in found:
                    found[key] = checksum(cell), None if frame.run.decoding.codec == STILL else place, frame
        return Media.of(found.values())
