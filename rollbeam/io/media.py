"""Decoding the frames that travel as `Media`, and finding those that a column's pixels still are."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollbeam.episodes.media import STILL, Decoding, EncodedFrame, Media, PacketRun, Place, checksum
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, describe, require
from rollbeam.io.formats.images import MAX_PIXELS, decode_images

# FFmpeg's decoder for each codec whose packets are kept. A file cannot name any other.
VIDEO_DECODERS = {"av1": "libdav1d", "h264": "h264", "hevc": "hevc", "mpeg4": "mpeg4", "vp9": "vp9"}
# What a container may say of the colours in the stream's place.
COLOURS = ("color_range", "colorspace", "color_primaries", "color_trc")
_PURPOSE = "Reading images that are stored as JPEG, PNG or video"


def arranged(images: Array, decoding: Decoding) -> Array:
    """Decoded image files, with their channels in the cells' order and place."""
    images = images[..., list(decoding.channels)] if decoding.channels else images
    return np.moveaxis(images, -1, 1) if decoding.channels_first else images


class FrameDecoder:
    """Decodes frames in any order. It goes on from the last one where that saves work.

    Each run starts from a blank state, so a frame's pixels never depend on what was asked for before.
    """

    def __init__(self) -> None:
        self._last: tuple[EncodedFrame, Array] | None = None
        self._pictures: Iterator[Any] = iter(())
        self._convert: PixelConverter | None = None
        self._av1: tuple[Decoding, Any] | None = None

    def pixels(self, frame: EncodedFrame) -> Array:
        """The frame's image, which the caller must not change. Raises DataError if it does not decode."""
        last, self._last = self._last, None
        if last is not None and last[0] == frame:
            pixels = last[1]
        elif (decoding := frame.run.decoding).codec == STILL:
            require("PIL.Image", extra="formats", purpose=_PURPOSE)
            pixels = arranged(decode_images(frame.run.packets, decoding.shape, decoding.dtype), decoding)[0]
        else:
            goes_on = last and last[0].run == frame.run and last[0].position < frame.position
            pixels = self._video_frame(frame, restart=not goes_on)
        self._last = frame, pixels
        return pixels

    def _video_frame(self, frame: EncodedFrame, *, restart: bool) -> Array:
        av, decoding = require("av", extra="formats", purpose=_PURPOSE), frame.run.decoding
        try:
            if restart:
                self._pictures = _pictures(av, self._blank_context(av, frame.run), frame.run)
            picture = next((each for each in self._pictures if each.pts == frame.packet), None)
            if picture is None or picture.is_corrupt:
                raise ValueError("its packets do not give it")
            self._convert = self._convert or PixelConverter(av)
            return self._convert(picture, decoding)
        except (av.FFmpegError, ValueError, OverflowError, IndexError) as error:
            raise DataError(f"a video frame is damaged ({describe(error)})", "Restore the file.") from error

    def _blank_context(self, av: Any, run: PacketRun) -> Any:
        """Flushing makes AV1's decoder forget all, and is quicker. The others would keep parameter sets."""
        if run.decoding.codec != "av1":
            return _new_context(av, run)
        if self._av1 is None or self._av1[0] != run.decoding:
            self._av1 = run.decoding, _new_context(av, run)
        self._av1[1].flush_buffers()
        return self._av1[1]


class PixelConverter:
    """Turns a decoder's pictures into images. Setting one up takes longer than converting a picture."""

    def __init__(self, av: Any) -> None:
        # PyAV has threads here from version 17 on. LeRobot, which may be installed too, holds it at 15.
        one_thread = {"threads": 1} if int(av.__version__.split(".")[0]) >= 17 else {}
        self._reformat = functools.partial(av.video.reformatter.VideoReformatter().reformat, **one_thread)

    def __call__(self, picture: Any, decoding: Decoding) -> Array:
        if (picture.height, picture.width) != decoding.shape[:2]:
            raise ValueError(f"it is {picture.height} by {picture.width}")
        pixels = self._reformat(picture, format=decoding.pixel_format).to_ndarray()
        if decoding.depths:
            pixels = np.frombuffer(decoding.depths, decoding.dtype)[pixels]
        return np.asarray(pixels).reshape(decoding.shape)


def _new_context(av: Any, run: PacketRun) -> Any:
    decoding = run.decoding
    context = av.CodecContext.create(VIDEO_DECODERS[decoding.codec], "r")
    # Threads would not survive a loader's fork. A strict decoder does not guess how far frames are reordered.
    context.thread_count = 1
    context.options = {"max_pixels": str(MAX_PIXELS), "strict": "strict"}
    # Without this it paints over damage. But H.264 would object to any mention of frames before the run.
    if run.is_entry or decoding.codec != "h264":
        context.options["err_detect"] = "explode"
    context.extradata = decoding.extradata or None
    for name, value in zip(COLOURS, decoding.colours, strict=True):
        setattr(context, name, value)
    return context


def _pictures(av: Any, context: Any, run: PacketRun) -> Iterator[Any]:
    """The run's pictures in time order. Each has its packet's position as `pts`."""
    for position, data in enumerate(run.packets):
        packet = av.Packet(len(data))  # FFmpeg reads past the end, so it must allocate the memory itself.
        packet.update(data)
        packet.pts = position
        yield from context.decode(packet)
    yield from context.decode(None)


def original(
    pixels: Array, media: Media, decoder: FrameDecoder, place: Place | None = None, *, videos: bool = True
) -> EncodedFrame | None:
    """A frame in `media` that has just been decoded to exactly the bytes of `pixels`, if there is one."""
    if not media or (frame := media.candidate(checksum(pixels), place)) is None:
        return None
    if not (videos or frame.run.decoding.codec == STILL):
        return None
    try:
        return frame if decoder.pixels(frame).tobytes() == pixels.tobytes() else None
    except DataError:  # It needs more than its own run.
        return None
