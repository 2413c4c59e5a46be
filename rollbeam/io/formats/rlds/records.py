"""TFRecord files, and encoding arrays as the `tf.train.Example` of a record."""

import functools
import math
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import offsets_of
from rollbeam.episodes.media import NO_MEDIA, Media
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, require
from rollbeam.io.export.media import image_files
from rollbeam.io.formats.rlds.features import Leaf
from rollbeam.io.limits import check_size
from rollbeam.io.sources.contract import CutShort

# A record is one protobuf message, which can be no larger.
MAX_RECORD_BYTES = (1 << 31) - 1
_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3  # The fields of a Feature.


@functools.cache
def crc32c() -> Any:
    return require("google_crc32c", extra="formats", purpose="RLDS")


def _checksum(*chunks: bytes) -> int:
    crc: int = functools.reduce(crc32c().extend, chunks, 0)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read_record(opened: IO[bytes], place: str) -> tuple[bytes, int] | None:
    """The next record and its stored checksum, or None at the end of the file.

    It raises for damage that hides where the following record starts.
    """
    header = opened.read(_HEADER.size)
    if not header:
        return None
    if len(header) == _HEADER.size:
        length, checksum = _HEADER.unpack(header)
        if checksum != _checksum(header[:8]):
            remedy = "Unzip the file." if header.startswith(b"\x1f\x8b\x08") else "Restore the file."
            raise DataError("the length fails its checksum, so this is no TFRecord", remedy, place=place)
        check_size(length, MAX_RECORD_BYTES, f"{place}: the record")
        data, footer = opened.read(length), opened.read(_CHECKSUM_BYTES)
        if len(footer) == _CHECKSUM_BYTES:
            return data, int.from_bytes(footer, "little")
    raise CutShort("the file is cut short inside this record", "Restore it from a copy.", place=place)


def check_record(data: bytes, checksum: int) -> None:
    if checksum != _checksum(data):
        raise DataError("the record fails its checksum", "Restore the file.")


def write_record(file: IO[bytes], features: Mapping[Leaf, Sequence[bytes]]) -> int:
    """Write an Example of these features' encoded values. Returns the size of the record."""
    chunks, size = [b""], 0
    for leaf, values in features.items():
        length = sum(map(len, values))
        head = _entry_head(leaf.key, _list_of(leaf), length)
        chunks += [head, *values]
        size += len(head) + length
    chunks[0] = _head(1, size)
    size += len(chunks[0])
    check_size(
        size, MAX_RECORD_BYTES, "a record", "Give a smaller max_record_size among the format's options."
    )
    file.write(_HEADER.pack(size, _checksum(size.to_bytes(8, "little"))))
    file.writelines(chunks)
    file.write(_checksum(*chunks).to_bytes(_CHECKSUM_BYTES, "little"))
    return size


def _list_of(leaf: Leaf) -> int:
    if leaf.encoding != "none" or leaf.dtype == "string":
        return _BYTES_LIST
    return _FLOAT_LIST if leaf.dtype == "float32" else _INT64_LIST


def _varint(number: int) -> bytes:
    digits = []
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*digits, number])


def _head(field: int, length: int) -> bytes:
    """The tag and length that come before a protobuf field's bytes."""
    return _varint(field << 3 | 2) + _varint(length)


@functools.lru_cache(maxsize=4096)
def _entry_head(key: str, kind: int, length: int) -> bytes:
    """All that comes before `length` bytes of a feature's values, from the inside out."""
    head = b"" if kind == _BYTES_LIST else _head(1, length)
    head = _head(kind, len(head) + length) + head
    head = _head(1, len(name := key.encode())) + name + _head(2, len(head) + length) + head
    return _head(1, len(head) + length) + head


class Encoded(NamedTuple):
    """A feature's values as they lie in an Example. Any run of steps is a slice of `data`."""

    data: bytes
    offsets: Array

    def steps(self, start: int, stop: int) -> bytes:
        return self.data[self.offsets[start] : self.offsets[stop]]


def encoded(leaf: Leaf, values: Any, media: Media = NO_MEDIA) -> Encoded:
    """Encode an array of numbers or an Arrow array of bytes, which has one value for each step."""
    if isinstance(values, pa.Array):
        return _cells(values)
    if leaf.encoding == "image":
        return _cells_of(image_files(values, media))
    rows = np.ascontiguousarray(values, leaf.dtype).reshape(len(values), math.prod(leaf.shape))
    if leaf.encoding == "zlib":
        return _cells_of(zlib.compress(row.tobytes(), 1) for row in rows)
    if _list_of(leaf) == _INT64_LIST:
        data, sizes = _varints(rows.astype(np.int64).reshape(-1))
        return Encoded(data, offsets_of(sizes.reshape(rows.shape).sum(axis=1)))
    raw = rows.view(np.uint8)
    if leaf.encoding == "bytes":
        head = np.frombuffer(_head(1, raw.shape[1]), np.uint8)
        raw = np.hstack([np.broadcast_to(head, (len(raw), len(head))), raw])
    return Encoded(raw.tobytes(), np.arange(len(raw) + 1) * raw.shape[1])


def encoded_scalar(value: str | int) -> bytes:
    """One text, flag or count."""
    return _head(1, len(text := value.encode())) + text if isinstance(value, str) else _varint(value)


def blank(leaf: Leaf) -> bytes:
    """One step of padding: zeros, or nothing."""
    is_empty = leaf.dtype == "string" or leaf.as_bytes
    return _head(1, 0) if is_empty else encoded(leaf, np.zeros((1, *leaf.shape), leaf.dtype)).data


def _varints(numbers: Array) -> tuple[bytes, Array]:
    """The int64 numbers end to end, and the size of each."""
    rest = numbers.view(np.uint64)
    width = max(1, -(-int(rest.max(initial=0)).bit_length() // 7))
    digits, used = np.empty((len(rest), width), np.uint8), np.ones((len(rest), width + 1), bool)
    for place in range(width):
        low, rest = rest.astype(np.uint8), rest >> np.uint64(7)
        used[:, place + 1] = goes_on = rest != 0
        digits[:, place] = low | goes_on.view(np.uint8) << 7
    return digits[used[:, :-1]].tobytes(), used[:, :-1].sum(axis=1)


def _cells_of(cells: Iterable[bytes]) -> Encoded:
    return _cells(pa.array(list(cells), pa.large_binary()))


def _cells(cells: pa.Array) -> Encoded:
    lengths = pc.binary_length(cells).to_numpy().astype(np.int64)
    data, sizes = _varints(lengths)
    buffers = [None, pa.py_buffer(offsets_of(sizes)), pa.py_buffer(data)]
    heads = pa.Array.from_buffers(pa.large_binary(), len(cells), buffers)
    tag, nothing = (pa.scalar(each, pa.large_binary()) for each in (b"\n", b""))
    joined = pc.binary_join_element_wise(tag, heads, cells.cast(pa.large_binary()), nothing)
    offsets = offsets_of(1 + sizes + lengths)
    return Encoded(joined.buffers()[2][: offsets[-1]].to_pybytes(), offsets)
