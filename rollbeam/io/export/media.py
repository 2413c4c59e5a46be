"""Which of the JPEG, PNG and video bytes in a dataset an export can use as they are."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.media import STILL, Decoding, EncodedFrame, Media, PacketRun
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Tensor
from rollbeam.errors import require
from rollbeam.io.dataset.images.contract import StoredImages
from rollbeam.io.formats.images import encode_images
from rollbeam.io.media import VIDEO_DECODERS, FrameDecoder, original

_EXIF_ORIENTATION = 274
Frames = Sequence[EncodedFrame | None]


@dataclass(frozen=True)
class SourceVideo:
    """The stream that all of a leaf's frames are from. A packet comes at most `delay` after its position."""

    decoding: Decoding
    delay: int


def follows(earlier: EncodedFrame, later: EncodedFrame) -> bool:
    """Whether a video can show `later` right after `earlier`."""
    if later.position:
        return later.position == earlier.position + 1 and later.run == earlier.run
    return earlier.position + 1 == _shown(earlier.run) and (
        not earlier.run.is_open or _next_key(earlier.run) == later.run.packets[0]
    )


def _shown(run: PacketRun) -> int:
    return len(run.packets) - run.is_open


def _next_key(run: PacketRun) -> bytes:
    return run.packets[run.order.index(_shown(run))]


class MediaSurvey:
    """What holds for all the frames of one leaf, which are added without being decoded.

    Attributes:
        video: Set while each episode's frames are a stretch of video, and all of one kind of stream.
        is_jpeg: Whether each is a JPEG that any reader decodes to the leaf's value.
    """

    def __init__(self, space: Tensor) -> None:
        self._space, self._is_video, self.is_jpeg = space, True, True
        self.video: SourceVideo | None = None
        # By episode and step, what the piece that begins or stops there has at that edge.
        self._edges: dict[tuple[str, int], int | None] = {}

    @property
    def is_settled(self) -> bool:
        return not (self._is_video or self.is_jpeg)

    def add(self, outline: Episodes, keep: Array, images: Sequence[StoredImages | None]) -> None:
        """A row group's images, and those of `new_obs`. `keep` marks the pieces to export."""
        columns = [each.frames for each in images if each is not None and each.frames is not None]
        if len(columns) < len(images):
            self._is_video, self.is_jpeg, self.video = False, False, None
            return
        for piece in np.flatnonzero(keep).tolist():
            start, stop = outline.offsets[piece : piece + 2].tolist()
            own = columns[0][start:stop]
            following = [frame for column in columns[1:] for frame in column[start:stop] if frame]
            self.is_jpeg = self.is_jpeg and all(
                plain_file(frame, self._space.shape, ["JPEG"]) for frame in {*own, *following}
            )
            self._is_video = self._is_video and self._is_stretch(own, outline.slice(piece, piece + 1))
        self.video = self.video if self._is_video else None

    def _is_stretch(self, own: Frames, piece: Episodes) -> bool:
        frames = [frame for frame in own if frame and self._fits(frame)]
        if len(frames) < len(own) or not all(map(follows, frames, frames[1:])):
            return False
        first, last, (eps_id,), t = frames[0], frames[-1], piece.ids, int(piece.first_t[0])
        if not (t or first.run.is_entry):
            return False
        edges = {t: _edge(first, first.position)} if t else {}
        if not piece.endings[0]:
            edges[t + len(frames)] = _edge(last, last.position + 1)
        for step, edge in edges.items():
            if (eps_id, step) not in self._edges:
                self._edges[eps_id, step] = edge
            elif self._edges.pop((eps_id, step)) != edge:
                return False
        return True

    def _fits(self, frame: EncodedFrame) -> bool:
        decoding, order = frame.run.decoding, frame.run.order
        if decoding.codec not in VIDEO_DECODERS:
            return False
        known = self.video or SourceVideo(decoding, 0)
        delay = int(np.max(np.arange(len(order)) - order))
        self.video = SourceVideo(known.decoding, max(known.delay, delay))
        is_alike = decoding._replace(header=b"", info="") == known.decoding._replace(header=b"", info="")
        return is_alike and (decoding.dtype, decoding.shape) == (self._space.dtype, self._space.shape)


def _edge(frame: EncodedFrame, position: int) -> int | None:
    """Names a place inside the frame's run. All places between runs are alike."""
    return hash((frame.run, position)) if 0 < position < _shown(frame.run) else None


def plain_file(
    frame: EncodedFrame | None,
    shape: tuple[int, ...],
    formats: Sequence[str],
    *,
    channels_first: bool = False,
) -> bytes | None:
    """The frame's file, if it is in one of `formats` and any reader gets 8-bit pixels of `shape` from it."""
    if frame is None or (decoding := frame.run.decoding).codec != STILL:
        return None
    if decoding.channels or decoding.channels_first != channels_first or decoding.dtype != "uint8":
        return None
    pillow = require("PIL.Image", extra="formats", purpose="Exporting images")
    try:
        image = pillow.open(io.BytesIO(frame.run.packets[0]), formats=formats)
    except OSError:  # It is in another format. If it is damaged instead, decoding it will say so.
        return None
    channels = {"L": 1, "RGB": 3, "RGBA": 4}.get(image.mode)
    is_plain = (image.height, image.width, channels) == (*shape, 1)[:3] and "transparency" not in image.info
    # Some readers turn an image as its EXIF data says.
    is_upright = "exif" not in image.info or image.getexif().get(_EXIF_ORIENTATION, 1) == 1
    return frame.run.packets[0] if is_plain and is_upright else None


def source_files(
    images: Iterable[Array], media: Media, formats: Sequence[str], *, channels_first: bool = False
) -> list[bytes | None]:
    """For each image, the plain file that it still is the decoding of, if there is one."""
    decoder, files = FrameDecoder(), []
    for image in images:
        shape = (*image.shape[1:], image.shape[0]) if channels_first else image.shape
        frame = original(image, media, decoder, videos=False)
        files.append(plain_file(frame, shape, formats, channels_first=channels_first))
    return files


def image_files(images: Array, media: Media, *, channels_first: bool = False) -> list[bytes]:
    """Each image as the JPEG or PNG that it came in, or else in a new file without loss."""
    files = source_files(images, media, ["JPEG", "PNG"], channels_first=channels_first)
    frames = np.moveaxis(images, 1, -1) if channels_first else images
    return [file or encode_images(frames[row : row + 1])[0] for row, file in enumerate(files)]
