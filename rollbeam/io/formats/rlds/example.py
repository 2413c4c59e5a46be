"""`tf.train.Example`, parsed by protobuf from a descriptor built here."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, describe
from rollbeam.io.limits import MAX_DECOMPRESSED_BYTES, check_size

# Per message, its fields from number 1: name, type, and whether it repeats. Lists of numbers are left as
# bytes at first, which spares a Python object per float and eight bytes per small integer.
_MESSAGES = {
    "Chunks": [("value", "bytes", True)],
    "Floats": [("value", "float", True)],
    "Integers": [("value", "int64", True)],
    "Feature": [("cells", "Chunks", False), ("floats", "bytes", False), ("integers", "bytes", False)],
    "Entry": [("key", "bytes", False), ("value", "Feature", False)],
    "Features": [("entries", "Entry", True)],
    "Example": [("features", "Features", False)],
}
_VARINT_RUN_BYTES = 1 << 20
_LONGEST_VARINT = 10


@functools.cache
def _classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", package="rlds", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field_name, kind, repeats) in enumerate(fields, 1):
            label = "LABEL_REPEATED" if repeats else "LABEL_OPTIONAL"
            if kind in _MESSAGES:
                typed = {"type": "TYPE_MESSAGE", "type_name": f".rlds.{kind}"}
            else:
                typed = {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=field_name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"rlds.{name}"))
        for name in _MESSAGES
    }


def _parse(message: str, data: bytes) -> Any:
    try:
        return _classes()[message].FromString(data)
    except Exception as error:
        from google.protobuf.message import DecodeError

        if not isinstance(error, DecodeError):
            raise
        raise DataError(
            f"the record is not a tf.train.Example ({describe(error)})", "Write the dataset again."
        ) from error


class Example:
    """A record's flat lists, by key."""

    def __init__(self, data: bytes) -> None:
        entries = _parse("Example", data).features.entries
        self._features = {entry.key.decode(errors="replace"): entry.value for entry in entries}

    def __contains__(self, key: str) -> bool:
        """Whether the feature is there, whole or as the several lists that an irregular one takes."""
        return any(name in self._features for name in (key, f"{key}/value", f"{key}/ragged_flat_values"))

    def cells(self, key: str) -> Sequence[bytes]:
        """Byte strings, copied only as they are taken."""
        cells: Sequence[bytes] = self._feature(key).cells.value
        return cells

    def numbers(self, key: str, dtype: str) -> Array:
        feature, kind = self._feature(key), np.dtype(dtype)
        if kind.kind == "f":
            with np.errstate(over="ignore", invalid="ignore"):
                return _floats(feature.floats).astype(kind, copy=False)
        runs, size = [np.empty(0, kind)], 0
        for wide in _integers(feature.integers):
            runs.append(wide.astype(kind, copy=False))
            size += runs[-1].nbytes
            check_size(size, MAX_DECOMPRESSED_BYTES, key, "Store shorter episodes.")
            # TFDS stores uint64 by its bits, which the cast restores.
            if kind.itemsize < wide.itemsize and (runs[-1] != wide).any():
                raise DataError(f"{key} holds a value outside {dtype}", "Correct its dtype in features.json.")
        return np.concatenate(runs)

    def _feature(self, key: str) -> Any:
        if key not in self._features:
            raise DataError(f"{key} is absent", "Check that features.json belongs to this shard.")
        return self._features[key]


def _packed(data: bytes) -> bytes | None:
    """A list's values if they are one packed run, as every usual writer leaves them."""
    chunks = _parse("Chunks", data).value
    run = chunks[0] if len(chunks) == 1 else None
    # The tag and the length come before it. Anything more is a value outside the run.
    if run is not None and len(data) - len(run) == 1 + max(1, (len(run).bit_length() + 6) // 7):
        return bytes(run)
    return None


def _floats(data: bytes) -> Array:
    run = _packed(data)
    if run is not None and len(run) % 4 == 0:
        return np.frombuffer(run, "<f4")
    return np.fromiter(_parse("Floats", data).value, np.float32)


def _integers(data: bytes) -> Iterator[Array]:
    run = _packed(data) if len(data) > _VARINT_RUN_BYTES else None
    if run is None:
        yield np.fromiter(_parse("Integers", data).value, np.int64)
        return
    start = 0
    while start < len(run):
        stop = start + _VARINT_RUN_BYTES
        for _ in range(_LONGEST_VARINT):  # A byte with its top bit set is not a number's last.
            stop += stop < len(run) and run[stop - 1] >= 0x80
        part = _classes()["Chunks"](value=[run[start:stop]]).SerializeToString()
        yield np.fromiter(_parse("Integers", part).value, np.int64)
        start = stop
