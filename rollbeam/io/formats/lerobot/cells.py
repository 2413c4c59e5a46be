"""Values that LeRobot stores in another form: images as frames, and what it has no type for as text."""

import base64
import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.columns import decode, encode, is_known
from rollbeam.episodes.infos import decode_info, encode_info
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Tensor, Text
from rollbeam.io.formats.images import decode_images, encode_images

# A smaller array of bytes is more likely a board or a table than a picture.
_SMALLEST_FRAME, _SMALLEST_BARE_FRAME = 4, 16


def is_channels_first(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[0] <= 4 < shape[2]


def frame_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Height, width and channels, for the shape of an image."""
    return (*shape[1:], shape[0]) if is_channels_first(shape) else (*shape, 1)[:3]


def looks_like_image(space: Tensor | Text) -> bool:
    """Whether the space is that of grey or RGB pictures."""
    if not isinstance(space, Tensor) or space.dtype != "uint8" or len(space.shape) not in (2, 3):
        return False
    *sides, channels = frame_shape(space.shape)
    return channels in (1, 3) and min(sides) >= (_SMALLEST_FRAME if space.shape[2:] else _SMALLEST_BARE_FRAME)


def to_frames(images: Array) -> Array:
    """A batch of images with the channels last."""
    shape = images.shape[1:]
    return np.moveaxis(images, 1, -1) if is_channels_first(shape) else images.reshape(-1, *frame_shape(shape))


def read_frames(cells: Sequence[bytes], space: Tensor) -> Array:
    """Encoded images, with their channels where the space has them."""
    frames = decode_images(cells, frame_shape(space.shape), space.dtype)
    return np.moveaxis(frames, -1, 1) if is_channels_first(space.shape) else frames.reshape(-1, *space.shape)


def to_text(column: pa.Array, kind: Tensor | Text | pa.DataType) -> pa.Array:
    """Each value as JSON, or as base64 of a PNG if it is an image. A null is the empty text."""
    known, present = is_known(column), column.drop_null()
    if isinstance(kind, pa.DataType):
        texts = list(map(encode_info, present.cast(_json_type(kind)).to_pylist()))
    elif looks_like_image(kind):
        texts = [base64.b64encode(cell).decode() for cell in encode_images(to_frames(decode(present, kind)))]
    else:
        texts = list(map(json.dumps, decode(present, kind).tolist()))
    return pa.array(["", *texts], pa.string()).take(np.where(known, np.cumsum(known), 0))


def from_text(texts: pa.Array, kind: Tensor | Text | pa.DataType) -> pa.Array:
    """The inverse of `to_text`. Text that does not fit raises what its parser does."""
    known = np.asarray(pc.not_equal(texts.fill_null(""), "").to_numpy(zero_copy_only=False))
    cells = texts.filter(known).to_pylist()
    if isinstance(kind, pa.DataType):
        present = pa.array(list(map(decode_info, cells)), _json_type(kind)).cast(kind)
    elif isinstance(kind, Text):
        present = pa.array(list(map(json.loads, cells)), pa.string())
    elif looks_like_image(kind):
        present = encode(read_frames(list(map(base64.b64decode, cells)), kind), kind, len(cells), "an image")
    else:
        values = np.array(list(map(json.loads, cells)), kind.dtype).reshape(len(cells), *kind.shape)
        present = encode(values, kind, len(cells), "a value")
    return present.take(pa.array(np.cumsum(known) - 1, mask=~known))


def _json_type(kind: pa.DataType) -> pa.DataType:
    """A type that `kind` casts to and back without loss, and whose Python values JSON can hold."""
    if isinstance(kind, pa.BaseExtensionType):
        return _json_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _json_type(kind.value_type)
    if pa.types.is_map(kind):
        return pa.map_(_json_type(kind.key_type), _json_type(kind.item_type))
    if pa.types.is_struct(kind):
        return pa.struct([member.with_type(_json_type(member.type)) for member in kind])
    if pa.types.is_nested(kind):
        return pa.list_(_json_type(kind.value_type))
    if pa.types.is_temporal(kind):
        return pa.int32() if kind.bit_width == 32 else pa.int64()
    return pa.string() if pa.types.is_decimal(kind) else kind


def type_to_text(kind: pa.DataType) -> str:
    return base64.b64encode(pa.schema([("value", kind)]).serialize()).decode()


def type_from_text(text: str) -> pa.DataType:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text))).field(0).type
