"""An episode's frames from an MP4 file, one for each row."""

import contextlib
import functools
import io
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from rollbeam.episodes.media import Decoding, EncodedFrame, PacketRun
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Tensor
from rollbeam.errors import DataError, RollbeamError, describe, option, require
from rollbeam.io.formats.images import MAX_PIXELS
from rollbeam.io.formats.lerobot.clips import Clip
from rollbeam.io.formats.lerobot.depth import CODES, DepthScale
from rollbeam.io.formats.lerobot.metadata import only_cameras
from rollbeam.io.media import COLOURS, VIDEO_DECODERS
from rollbeam.io.sources.contract import CutShort, open_source
from rollbeam.io.storage.location import Entry

# The container is fixed, so nothing is taken for a playlist, and it may open no file of its own.
_OPTIONS = {"enable_drefs": "0", "protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
# Up to this far ahead, decoding on is likely to cost less than starting again from a key frame.
_DECODE_ON_SECONDS = 1.0
_BOXES_CHECKED = 16
# Every batch carries the runs of its frames whole, and reading one frame may decode all of its run.
_MOST_RUN_PACKETS, _MOST_RUN_BYTES = 2048, 32 << 20


class _Bounded:
    """A file for FFmpeg, which asks for any position that a damaged index gives it."""

    def __init__(self, opened: IO[bytes], size: int) -> None:
        self._opened, self._size = opened, size
        self.read, self.tell = opened.read, opened.tell

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self.tell(), self._size)[whence]
        return self._opened.seek(position) if 0 <= position <= self._size else -1


def _check_whole(opened: IO[bytes], entry: Entry) -> None:
    """An MP4 file is a row of boxes that each start with their size. The one named moov is the index."""
    position, names = 0, list[bytes]()
    while position < entry.size and len(names) < _BOXES_CHECKED:
        opened.seek(position)
        header = opened.read(16)
        if (
            not position
            and len(header) >= 8
            and header[4:8] not in (b"ftyp", b"moov", b"mdat", b"free", b"wide")
        ):
            raise DataError("not an MP4 file", _remedy(), place=entry.location)
        size = int.from_bytes(header[:4])
        position += max(8, int.from_bytes(header[8:]) if size == 1 else size or entry.size - position)
        names.append(header[4:8])
    if position > entry.size or (position == entry.size and b"moov" not in names):
        raise CutShort("the video is cut short", _remedy(), place=entry.location)
    opened.seek(0)


class Video:
    """One open file. Frames are named by their time stamp, in the stream's own ticks.

    With `depth`, codes are decoded to depths. `depths` then has each code's, unless the video holds no codes.
    `info` is what info.json says of the video, which goes with its packets for an export.
    """

    def __init__(self, entry: Entry, depth: DepthScale | None = None, info: Any = None) -> None:
        self.entry = entry
        self._av = require(
            "av", extra="formats", purpose=f"Reading video (or pass {option('videos', False)})"
        )
        self._frames: Iterator[Any] = iter(())
        self._position: int | None = None
        self._run: dict[int, EncodedFrame | None] = {}
        with contextlib.ExitStack() as stack, self._reading():
            opened = stack.enter_context(open_source(entry.location))
            _check_whole(opened, entry)
            self._container = stack.enter_context(
                self._av.open(
                    _Bounded(opened, entry.size),
                    "r",
                    format="mp4",
                    options=_OPTIONS,
                    metadata_errors="ignore",
                )
            )
            self._stream = next(iter(self._container.streams.video), None)
            if self._stream is None or self._stream.codec_context is None or not self._stream.time_base:
                raise DataError(
                    "there is no video stream that can be decoded", _remedy(), place=entry.location
                )
            self._tick, self._origin = float(self._stream.time_base), self._stream.start_time or 0
            self.rate = float(self._stream.average_rate or 0)
            self._layout = self._stream.codec_context.pix_fmt or ""
            self._is_grey = self._layout.startswith("gray1")  # 10 to 16 bits, which RGB would narrow.
            is_coded = depth and (self._layout.endswith("12le") or (self._is_grey and depth.is_stated))
            self.depths = depth.depths() if depth and is_coded else None
            self.space = self._space(self._stream.codec_context)
            self._output = self._layout if self._is_grey else "rgb24" if self.depths is None else "gray12le"
            self._context = self._stream.codec_context
            self._info = (info if isinstance(info, dict) else {}) | {"video.pix_fmt": self._layout}
            self._info |= depth.info if depth and is_coded else {}
            # Without this, a decoder paints over damage.
            self._stream.codec_context.options = {"err_detect": "explode", "max_pixels": str(MAX_PIXELS)}
            self.close = stack.pop_all().close

    def _space(self, codec: Any) -> Tensor:
        if not 0 < codec.height * codec.width <= MAX_PIXELS:
            raise DataError(
                f"the frames are {codec.height:,} by {codec.width:,}, which is empty or over the limit of "
                f"{MAX_PIXELS:,} pixels",
                _remedy(),
                place=self.entry.location,
            )
        if self.depths is not None:
            return Tensor(self.depths.dtype.name, (codec.height, codec.width, 1))
        dtype, channels = ("uint16", 1) if self._is_grey else ("uint8", 3)
        return Tensor(dtype, (codec.height, codec.width, channels))

    @functools.cached_property
    def _decoding(self) -> Decoding:
        context = self._context
        return Decoding(
            context.codec.canonical_name,
            self.space.dtype,
            self.space.shape,
            extradata=context.extradata or b"",
            pixel_format=self._output,
            colours=tuple(int(getattr(context, name)) for name in COLOURS),
            depths=b"" if self.depths is None else self.depths.tobytes(),
            header=self._header(),
            info=json.dumps(self._info),
        )

    def _header(self) -> bytes:
        """An MP4 file of this stream without frames, from which PyAV can make another such stream."""
        options = {"movflags": "empty_moov", "fflags": "bitexact", "write_btrt": "0"}
        with self._av.open(header := io.BytesIO(), "w", format="mp4", options=options) as container:
            container.add_stream_from_template(self._stream, opaque=True)
            container.start_encoding()
        return header.getvalue()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except RollbeamError:
            raise
        except (self._av.FFmpegError, ValueError, OverflowError, IndexError) as error:
            self._position = None
            raise DataError(
                f"the video is damaged ({describe(error)})", _remedy(), place=self.entry.location
            ) from error

    def _packets_from(self, stamp: int) -> Iterator[Any]:
        """From a key frame at or before `stamp`. Seeking goes by decoding order, so it can land late."""
        self._position, margin = None, 0
        while True:
            self._container.seek(max(stamp - margin, self._origin), stream=self._stream)
            packets = self._container.demux(self._stream)
            first = next(packets, None)
            if first is None:
                return iter(())
            if stamp - margin <= self._origin or (first.pts is not None and first.pts <= stamp):
                return itertools.chain([first], packets)
            packets.close()
            margin = 2 * margin or math.ceil(0.25 / self._tick)

    def _stamp(self, seconds: float) -> int:
        return self._origin + math.ceil(seconds / self._tick)

    def key_frame(self, seconds: float) -> bytes:
        """The stored bytes of the key frame for that time, which stay the same when the file is extended."""
        with self._reading():
            return next(map(bytes, self._packets_from(self._stamp(seconds))), b"")

    def stamps(self, start: float, stop: float) -> Array:
        """The frames from `start` up to `stop` seconds, in order, found without decoding."""
        found = []
        with self._reading():
            low, high = self._stamp(start), self._stamp(stop) if stop != math.inf else stop
            for packet in self._packets_from(low):
                if packet.dts is not None and packet.dts >= high:
                    break
                if packet.pts is not None and low <= packet.pts < high and not packet.is_discard:
                    found.append(packet.pts)
        return np.unique(np.array(found, np.int64))

    def encoded(self, stamp: int, episode: Array) -> EncodedFrame | None:
        """The frame with the packets that it needs, unless they are too many or of an unusual codec.

        They must all be among the `episode`'s stamps, so that no episode holds another's frames.
        """
        if stamp not in self._run and self._context.codec.canonical_name in VIDEO_DECODERS:
            with self._reading():
                self._run = self._frames_of_run(self._packets_from(stamp), episode)
        return self._run.get(stamp)

    def _frames_of_run(self, packets: Iterator[Any], episode: Array) -> dict[int, EncodedFrame | None]:
        """By their stamps, the frames that are shown from the first packet's up to the next key frame."""
        stamps: list[int] = []
        data: list[bytes] = []
        size, is_open, next_key = 0, False, None
        for packet in (each for each in packets if each.pts is not None):
            if next_key is not None and packet.pts >= next_key.pts:
                break
            if stamps and next_key is None and packet.is_keyframe:
                next_key = packet
            elif not stamps or packet.pts > stamps[0]:  # An earlier one is the run before's.
                needs_key = next_key is not None and not is_open
                for each in (next_key, packet) if next_key is not None and needs_key else (packet,):
                    stamps.append(each.pts)
                    size += each.size
                    data.append(bytes(each) if size <= _MOST_RUN_BYTES else b"")
                is_open |= needs_key
        last = None if next_key is None else next_key.pts
        if len(stamps) > _MOST_RUN_PACKETS or size > _MOST_RUN_BYTES or not np.isin(stamps, episode).all():
            return {stamp: None for stamp in stamps if stamp != last}
        order = tuple(np.argsort(np.argsort(stamps)).tolist())
        run = PacketRun(self._decoding, tuple(data), order, is_open, bool(data) and self._is_entry(data[0]))
        return {stamp: EncodedFrame(run, packet) for packet, stamp in enumerate(stamps) if stamp != last}

    def _is_entry(self, key_frame: bytes) -> bool:
        """In H.264 and HEVC, a key frame that is no IDR picture goes on numbering from the frames before."""
        codec, extradata = self._decoding.codec, self._decoding.extradata
        if codec not in ("h264", "hevc"):
            return True
        # The packet is a row of units, each after its length. The extradata says how wide that is.
        width, at = 1 + int.from_bytes(extradata[4 if codec == "h264" else 21 :][:1]) % 4, 0
        while at + width < len(key_frame):
            header = key_frame[at + width]
            if header & 31 == 5 if codec == "h264" else header >> 1 in (19, 20):
                return True
            at += width + int.from_bytes(key_frame[at : at + width])
        return False

    def seconds(self, stamps: Array) -> Array:
        return np.asarray((stamps - self._origin) * self._tick)

    def pixels(self, stamp: int) -> Array:
        with self._reading():
            if self._position is None or not 0 < (stamp - self._position) * self._tick <= _DECODE_ON_SECONDS:
                self._frames = (frame for packet in self._packets_from(stamp) for frame in packet.decode())
            frame = next((each for each in self._frames if each.pts is not None and each.pts >= stamp), None)
            if frame is None or frame.pts != stamp or frame.is_corrupt:
                raise ValueError(f"the frame at {(stamp - self._origin) * self._tick:.3f} s does not decode")
            if (frame.height, frame.width) != self.space.shape[:2]:
                raise ValueError(f"the frame size changes to {frame.height} by {frame.width}")
            self._position = stamp
            pixels = frame.to_ndarray(format=self._output)
            if self.depths is not None:
                if pixels.max() >= CODES:
                    raise ValueError(f"{pixels.max()} is no 12-bit code for a depth")
                pixels = self.depths[pixels]
            return np.asarray(pixels).reshape(self.space.shape)


def missing_video(folder: object, clip: Clip, others: Sequence[str]) -> DataError:
    """`others` are the cameras that could be read without this one."""
    fewer = f"read the other cameras with {only_cameras(','.join(others))}, " if others else ""
    return DataError(
        f"the video {folder}/{clip.name} is missing",
        f"Fetch it, {fewer}or go on without videos with {option('videos', False)}.",
    )


def match_frames(video: Video, clip: Clip, times: Array, fps: float) -> Array:
    """The frame of each of an episode's rows, whose timestamps are `times`.

    As many frames as rows are paired in order, since recorded timestamps drift. Among more, each row takes
    the frame at its timestamp. No frame serves twice, and none comes from outside the clip.
    """
    half = 0.5 / max(fps, video.rate)
    stamps = video.stamps(clip.start - half, clip.stop - half)
    if len(stamps) == len(times):
        return stamps
    if len(stamps) < len(times):
        span = "" if clip.stop == math.inf else f" from {clip.start:.3f} s to {clip.stop:.3f} s"
        raise DataError(
            f"{video.entry.location} has {len(stamps)} frames{span}, too few for {len(times)} rows", _remedy()
        )
    offered = video.seconds(stamps) - clip.start
    nearest = np.searchsorted((offered[:-1] + offered[1:]) / 2, times)
    fits = (np.abs(offered[nearest] - times) <= half) & (np.diff(nearest, prepend=-1) > 0)
    if not fits.all():
        step = int(np.argmin(fits))
        raise DataError(
            f"{video.entry.location} has {len(stamps)} frames for {len(times)} rows, and none of its own "
            f"for step {step} at {times[step]:.3f} s",
            f"Correct the timestamps, or pass {option('videos', False)}.",
        )
    return np.asarray(stamps[nearest])


class Camera:
    """One video feature, read forwards. Looking up frames has a handle of its own, so decoding goes on."""

    def __init__(self, depth: DepthScale | None, info: Any) -> None:
        self._depth, self._info = depth, info
        self._open: dict[str, Video] = {}

    def video(self, entry: Entry, purpose: str) -> Video:
        if purpose in self._open and self._open[purpose].entry != entry:
            self._open.pop(purpose).close()
        if purpose not in self._open:
            self._open[purpose] = Video(entry, self._depth, self._info)
        return self._open[purpose]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


def _remedy() -> str:
    return f"Restore the video, or go on without videos with {option('videos', False)}."
