"""Encoding a camera's frames as MP4, with the settings that LeRobot itself uses."""

import os
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Tensor
from rollbeam.errors import require
from rollbeam.io.dataset.metadata import Json

_ENCODERS = {"h264": "libx264", "av1": "libsvtav1"}
_SMALLEST_SIDE = {"h264": 16, "av1": 64}
_PIXEL_FORMAT = "yuv420p"
# Training reads single frames at random, so a key frame is never far.
_KEY_FRAME_INTERVAL = 2


@dataclass(frozen=True)
class Encoding:
    """A lossy codec and its settings."""

    codec: str
    crf: int
    fps: float

    @property
    def needs(self) -> str:
        return (
            f"{self.codec} needs RGB, channels last, and even sides of {_SMALLEST_SIDE[self.codec]} or more"
        )

    def takes(self, space: Tensor) -> bool:
        sides_fit = all(side % 2 == 0 and side >= _SMALLEST_SIDE[self.codec] for side in space.shape[:2])
        return space.dtype == "uint8" and space.shape[2:] == (3,) and sides_fit

    def info(self, space: Tensor) -> Json:
        """A feature's `info`, from which LeRobot encodes a video again when it deletes episodes."""
        video = {
            "height": space.shape[0],
            "width": space.shape[1],
            "codec": self.codec,
            "pix_fmt": _PIXEL_FORMAT,
            "fps": self.fps,
            "channels": 3,
            "g": _KEY_FRAME_INTERVAL,
            "crf": self.crf,
        }
        return {f"video.{name}": value for name, value in video.items()} | {
            "has_audio": False,
            "is_depth_map": False,
        }


class VideoWriter:
    """Writes frames to the local file `path`, which is whole after `finish`."""

    def __init__(self, path: str, encoding: Encoding, space: Tensor) -> None:
        self.path, self._frames = path, 0
        self._av = require("av", extra="formats", purpose="Writing video")
        os.environ.setdefault("SVT_LOG", "1")  # Or AV1's encoder prints its settings for every file.
        self._container = self._av.open(path, "w", format="mp4", options={"movflags": "faststart"})
        options = {"g": str(_KEY_FRAME_INTERVAL), "crf": str(encoding.crf)}
        options |= {"preset": "12"} if encoding.codec == "av1" else {}
        rate = Fraction(encoding.fps).limit_denominator(100_000)
        self._stream = self._container.add_stream(_ENCODERS[encoding.codec], rate, options)
        self._stream.height, self._stream.width = space.shape[:2]
        self._stream.pix_fmt = _PIXEL_FORMAT
        self.close = self._container.close

    def write(self, frames: Array) -> None:
        for pixels in frames:
            frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, self._frames = self._frames, self._frames + 1
            self._container.mux(self._stream.encode(frame))

    def finish(self) -> None:
        self._container.mux(self._stream.encode())
        self.close()
