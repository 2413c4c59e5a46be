"""Decoding the JPEG, PNG and TIFF frames that other formats store, and encoding frames without loss."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, describe, require
from rollbeam.io.limits import MAX_BATCH_BYTES, check_size

# Twice an 8K frame.
MAX_PIXELS = 1 << 26
LOSSY = "The source stores images as JPEG, which is lossy: their pixels differ from those that were seen."
_JPEG_MAGIC = b"\xff\xd8\xff"
_PNG_BIT_DEPTH_AT = 24
_TIFF_BITS_PER_SAMPLE = 258


class ImageError(DataError):
    """A cell that does not decode. `index` is its position, for the caller to name the file and row."""

    def __init__(
        self, cause: str | Exception, remedy: str = "", *, place: object = "", index: int = 0
    ) -> None:
        super().__init__(cause, remedy, place=place)
        self.index = index


def is_image(cell: bytes) -> bool:
    return cell.startswith((_JPEG_MAGIC, b"\x89PNG\r\n"))


def is_jpeg(cell: bytes) -> bool:
    return cell.startswith(_JPEG_MAGIC)


def decode_images(
    cells: Sequence[bytes], shape: tuple[int, ...] | None = None, dtype: str = "uint8"
) -> Array:
    """One array with a frame per cell.

    `shape` is (height, width) or (height, width, channels). Without it the first frame decides, and grey
    has no channel axis. Nothing is resized or narrowed: grey may fill three channels, and an alpha channel
    is dropped only if it is opaque.
    """
    frames = np.empty((0, *(shape or ())), dtype)
    for index, cell in enumerate(cells):
        try:
            pixels = _decode(cell, shape)
            shape = pixels.shape if shape is None else tuple(shape)
            pixels = _fitted(pixels, shape, np.dtype(dtype))
            if index == 0:
                size = len(cells) * pixels.size * frames.itemsize
                check_size(size, MAX_BATCH_BYTES, f"a run of {len(cells):,} decoded images")
                frames = np.empty((len(cells), *shape), dtype)
        except DataError as error:
            raise ImageError(error, index=index) from error
        frames[index] = pixels
    return frames


def encode_images(frames: Array) -> list[bytes]:
    """Frames with their channels last, each as a PNG. Grey of more than 16 bits is a TIFF."""
    pillow = require("PIL.Image", extra="formats", purpose="Encoding images")
    # PNG's higher levels take several times as long, for files about a tenth smaller.
    how = {"format": "PNG", "compress_level": 1}
    how = how if frames.itemsize <= 2 else {"format": "TIFF", "compression": "tiff_adobe_deflate"}
    cells = []
    for frame in frames[..., 0] if frames.shape[-1] == 1 else frames:
        pillow.fromarray(np.ascontiguousarray(frame)).save(cell := io.BytesIO(), **how)
        cells.append(cell.getvalue())
    return cells


def _decode(cell: bytes, shape: tuple[int, ...] | None) -> Array:
    pillow = require("PIL.Image", extra="formats", purpose="Decoding images")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow warns of sizes and metadata that we judge ourselves.
            image = pillow.open(io.BytesIO(cell), formats=("JPEG", "PNG", "TIFF"))
            _check_header(image.height, image.width, shape)
            if image.format == "PNG" and cell[_PNG_BIT_DEPTH_AT] == 16:
                return _sixteen_bits(image, pillow.open(io.BytesIO(cell), formats=("PNG",)))
            if image.format == "TIFF":
                _check_tiff(image)
            if image.mode in ("1", "P", "CMYK"):
                clear = "transparency" in image.info
                image = image.convert("L" if image.mode == "1" else "RGBA" if clear else "RGB")
            return np.asarray(image)
    except DataError:
        raise
    except pillow.UnidentifiedImageError as error:
        raise DataError("the image is not a JPEG, PNG or TIFF", "Check the file for damage.") from error
    except pillow.DecompressionBombError as error:
        raise DataError(
            f"the image is over the limit of {MAX_PIXELS:,} pixels", "Check the file for damage."
        ) from error
    except Exception as error:  # Pillow reports damage with many types, SyntaxError among them.
        raise DataError(f"the image is damaged ({describe(error)})", "Restore the file.") from error


def _check_header(height: int, width: int, shape: tuple[int, ...] | None) -> None:
    if height * width > MAX_PIXELS:
        raise DataError(
            f"the image is {height:,} by {width:,}, over the limit of {MAX_PIXELS:,} pixels",
            "Check the file for damage.",
        )
    if shape is not None and tuple(shape[:2]) != (height, width):
        raise _wrong_shape((height, width), shape)


def _check_tiff(image: Any) -> None:
    """Pillow would give only the first page, and only the high byte of 16-bit colour."""
    bits = image.tag_v2.get(_TIFF_BITS_PER_SAMPLE, (1,))
    if image.is_animated or (len(image.getbands()) > 1 and max(bits) > 8):
        raise DataError(
            "a TIFF with several pages or with 16-bit colour cannot be read without loss",
            "Save each frame as a PNG.",
        )


def _sixteen_bits(image: Any, again: Any) -> Array:
    if image.mode.startswith("I"):
        return np.asarray(image).astype(np.uint16)
    # Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it gives the low one.
    if (layout := image.tile[0].args) not in ("RGB;16B", "RGBA;16B"):
        raise DataError("16-bit grey with alpha cannot be read without loss", "Save the image without alpha.")
    again.tile = [again.tile[0]._replace(args=layout[:-1] + "L")]
    return np.asarray(np.asarray(image).astype(np.uint16) << 8 | np.asarray(again))


def _fitted(pixels: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if not np.can_cast(pixels.dtype, dtype):
        raise DataError(
            f"the image holds {pixels.dtype}, which {dtype} cannot", "Correct the declared dtype."
        )
    if pixels.shape == shape:
        return pixels
    channels, wanted = np.atleast_3d(pixels), shape[2:] or (1,)
    if channels.shape[2] in (2, 4) and (channels[..., -1] == np.iinfo(pixels.dtype).max).all():
        channels = channels[..., :-1]
    if channels.shape[2:] == wanted:
        return channels.reshape(shape)
    if channels.shape[2] == 1 and wanted == (3,):
        return np.broadcast_to(channels, shape)
    raise _wrong_shape(pixels.shape, shape)


def _wrong_shape(found: tuple[int, ...], shape: tuple[int, ...]) -> DataError:
    return DataError(
        f"the image has shape {list(found)}, where {list(shape)} is expected", "Save every frame at one size."
    )
