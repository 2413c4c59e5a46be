import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from rollbeam.io.formats.images import ImageError, decode_images
from tests.support.array_files import encoded

RANDOM = np.random.default_rng(0)
RGB = RANDOM.integers(0, 256, (5, 7, 3), np.uint8)


def png(height, width, depth, colour, rows=b""):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("shape", "dtype"), [((5, 7), "uint8"), ((5, 7, 3), "uint8"), ((5, 7, 4), "uint8"), ((5, 7), "uint16")]
)
def test_png_is_exact(shape, dtype):
    frames = RANDOM.integers(0, np.iinfo(dtype).max, (3, *shape), dtype)
    for declared in (shape, None):
        decoded = decode_images([encoded(frame) for frame in frames], declared, dtype)
        np.testing.assert_array_equal(decoded, frames, strict=True)


@pytest.mark.parametrize(("channels", "colour"), [(3, 2), (4, 6)])
def test_sixteen_bit_colour_keeps_its_low_bytes(channels, colour):
    pixels = RANDOM.integers(0, 65535, (2, 3, channels), np.uint16)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    np.testing.assert_array_equal(decode_images([png(2, 3, 16, colour, rows)], dtype="uint16")[0], pixels)


def test_channels_are_fitted_only_without_loss():
    grey = RGB[..., 0]
    np.testing.assert_array_equal(decode_images([encoded(grey)], (5, 7, 1))[0], RGB[..., :1])
    np.testing.assert_array_equal(decode_images([encoded(grey)], (5, 7, 3))[0], np.dstack([grey] * 3))
    opaque = np.dstack([RGB, np.full_like(grey, 255)])
    np.testing.assert_array_equal(decode_images([encoded(opaque)], (5, 7, 3))[0], RGB)
    with pytest.raises(ImageError, match=r"shape \[5, 7, 4\]"):
        decode_images([encoded(np.dstack([RGB, grey]))], (5, 7, 3))


def test_a_palette_gives_colours(tmp_path):
    Image.fromarray(RGB).quantize(256).save(tmp_path / "a.png")
    np.testing.assert_array_equal(decode_images([(tmp_path / "a.png").read_bytes()])[0], RGB)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (encoded(RGB[:4]), r"shape \[4, 7\]"),
        (encoded(RGB, "BMP"), "not a JPEG, PNG or TIFF"),
        (encoded(RGB)[:70], "damaged"),
        (encoded(RGB[..., 0].astype(np.uint16)), "holds uint16"),
        (png(9000, 9000, 8, 0), "over the limit"),
        (png(90000, 90000, 8, 0), "over the limit"),
    ],
    ids=["shape", "bmp", "cut", "depth", "large", "huge"],
)
def test_a_bad_cell_is_named(cell, message):
    with pytest.raises(ImageError, match=message) as caught:
        decode_images([encoded(RGB), cell])
    assert caught.value.index == 1


@pytest.mark.parametrize("dtype", ["uint8", "uint16", ">u2", "int32", "float32"])
def test_tiff_is_exact(dtype):
    frame = (RANDOM.random((5, 7)) * 250 * np.dtype(dtype).itemsize).astype(dtype)
    decoded = decode_images([encoded(frame, "TIFF")], (5, 7, 1), frame.dtype.name)
    np.testing.assert_array_equal(decoded[0, ..., 0], frame)


def test_a_tiff_of_several_pages_is_refused(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.tiff", save_all=True, append_images=[Image.fromarray(RGB)])
    with pytest.raises(ImageError, match="several pages"):
        decode_images([(tmp_path / "a.tiff").read_bytes()])


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF"])
def test_mutations_decode_or_are_refused(kind):
    refused = 0
    for seed in range(300):
        chance, cell = random.Random(seed), bytearray(encoded(RGB, kind))
        cell[chance.randrange(len(cell))] = chance.randrange(256)
        try:
            assert decode_images([bytes(cell)], RGB.shape).shape == (1, *RGB.shape)
        except ImageError:
            refused += 1
    assert refused > 10
