"""Writing a camera's video from the packets that its frames came in."""

import io
import json
from fractions import Fraction

import numpy as np

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.media import EncodedFrame, checksum, places
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, option, require
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.export.media import SourceVideo, follows
from rollbeam.io.media import PixelConverter


def copied_info(video: SourceVideo, fps: float) -> Json:
    """A feature's `info`: what the source said of its video, at the export's frame rate."""
    height, width, channels = video.decoding.shape
    found = {"height": height, "width": width, "codec": video.decoding.codec, "fps": fps}
    usual = {"video.channels": channels, "is_depth_map": False}
    stated = {key: value for key, value in json.loads(video.decoding.info).items() if "audio" not in key}
    return usual | stated | {f"video.{name}": value for name, value in found.items()} | {"has_audio": False}


class VideoCopier:
    """Writes the frames of the leaf `leaf` to the local file `path`, which is whole after `finish`.

    Runs of packets are copied whole, so the file can have frames between one episode's and the next's.
    """

    def __init__(self, path: str, video: SourceVideo, leaf: str, fps: float) -> None:
        self.path, self._video, self._leaf = path, video, leaf
        self._av = require("av", extra="formats", purpose="Writing video")
        self._tick = 1 / Fraction(fps).limit_denominator(100_000)
        self._container = self._av.open(path, "w", format="mp4", options={"movflags": "faststart"})
        self.close = self._container.close
        with self._av.open(io.BytesIO(video.decoding.header), "r", format="mp4") as header:
            self._stream = self._container.add_stream_from_template(header.streams.video[0], opaque=True)
        self._stream.time_base = self._tick
        self._stream.codec_context.height, self._stream.codec_context.width = video.decoding.shape[:2]
        self._last: EncodedFrame | None = None
        self._frames = 0
        self._checksums: dict[int, int] = {}  # Of the rows' pixels, by their frame's number.

    def write(self, frames: Array, batch: Episodes) -> Array:
        """Returns each row's frame number."""
        numbers, t = np.empty(len(frames), np.int64), batch.t
        for row, place in enumerate(places(batch.ids, batch.lengths, t, self._leaf)):
            frame = batch.media.candidate(key := checksum(frames[row]), place)
            goes_on = frame is not None and self._last is not None and follows(self._last, frame)
            if frame is None or (t[row] and not goes_on):
                raise self._failure()
            if not (goes_on and frame.position):
                self._copy(frame, has_key=goes_on and self._last is not None and self._last.run.is_open)
            self._last, numbers[row] = frame, self._frames - len(frame.run.packets) + frame.position
            self._checksums[int(numbers[row])] = key
        return numbers

    def _copy(self, frame: EncodedFrame, *, has_key: bool) -> None:
        """With `has_key`, the run before has brought this one's key frame."""
        self._frames -= has_key
        for index, (data, position) in enumerate(zip(frame.run.packets, frame.run.order, strict=True)):
            if has_key and not index:
                continue
            packet = self._av.Packet(len(data))
            packet.update(data)
            packet.stream, packet.time_base = self._stream, self._tick
            packet.is_keyframe = position in (0, len(frame.run.packets) - 1 if frame.run.is_open else 0)
            packet.pts, packet.dts = self._frames + position, self._frames + index - self._video.delay
            packet.duration = 1
            self._container.mux(packet)
        self._frames += len(frame.run.packets)

    def finish(self) -> None:
        """Also plays the file, since a run that decodes alone might not after one from another video."""
        self.close()
        convert = PixelConverter(self._av)
        try:
            with self._av.open(self.path, "r", format="mp4") as container:
                for picture in container.decode(video=0):
                    number = round(picture.pts * picture.time_base / self._tick)
                    if self._checksums.get(number) == checksum(convert(picture, self._video.decoding)):
                        del self._checksums[number]
        except (self._av.FFmpegError, ValueError) as error:
            raise self._failure() from error
        if self._checksums:
            raise self._failure()

    def _failure(self) -> DataError:
        return DataError(
            "its video does not give the same pixels once it is copied",
            f"Export the pixels themselves with {option('images', 'raw')}.",
            place=self._leaf,
        )
