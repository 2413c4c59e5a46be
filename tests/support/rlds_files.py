"""Writing RLDS datasets byte by byte, with none of the reader's code."""

import io
import json
import struct

import google_crc32c
import numpy as np
from PIL import Image


def varint(number):
    number, out = number % 2**64, bytearray()
    while number >= 128:
        out.append(number & 127 | 128)
        number >>= 7
    return bytes([*out, number])


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def feature(values):
    """A list of bytes, or an array of floats or integers. Bytes alone are a finished Feature message."""
    if isinstance(values, bytes):
        return values
    if isinstance(values, list):
        return field(1, b"".join(field(1, cell) for cell in values))
    if values.dtype.kind == "f":
        return field(2, field(1, values.astype("<f4").tobytes()))
    return field(3, field(1, b"".join(varint(int(value)) for value in values.ravel().tolist())))


def example(features):
    entries = (field(1, field(1, key.encode()) + field(2, feature(each))) for key, each in features.items())
    return field(1, b"".join(entries))


def checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)


def framed(data):
    length = struct.pack("<Q", len(data))
    return length + checksum(length) + data + checksum(data)


def tensor(dtype, *shape, kind="tensor", **more):
    return {kind: {"dtype": dtype, "shape": {"dimensions": list(map(str, shape))} if shape else {}, **more}}


def members(**features):
    return {"featuresDict": {"features": {name: each for name, each in features.items() if each is not None}}}


def sequence(inner, length=-1):
    return {"sequence": {"feature": inner, "length": str(length)}}


def declared(metadata=None, **steps):
    usual = {"observation": tensor("float32", 2), "action": tensor("int64"), "reward": tensor("float32")}
    flags = dict.fromkeys(("is_first", "is_last", "is_terminal"), tensor("bool"))
    return members(steps=sequence(members(**usual | flags | steps)), **metadata or {})


def episode(steps, base=0, terminal=True, metadata=None, **changes):
    """Step t sees [base + t, 1], takes action t + 1 and earns (t + 1) / 2. The last is padded."""
    t = np.arange(steps)
    last = t == steps - 1
    fields = {
        "observation": np.stack([base + t, np.ones(steps)], axis=1),
        "action": (t + 1) * ~last,
        "reward": (t + 1) / 2 * ~last,
        "is_first": t == 0,
        "is_last": last,
        "is_terminal": last & terminal,
    }
    fields = {f"steps/{key}": values for key, values in (fields | changes).items() if values is not None}
    return example(fields | (metadata or {}))


def write_rlds(folder, splits, features=None, template=None):
    """`splits` gives the shards of each, as lists of records. A list is the shards of `train`."""
    splits = splits if isinstance(splits, dict) else {"train": splits}
    folder.mkdir(parents=True, exist_ok=True)
    listed = []
    for name, shards in splits.items():
        listed.append({"name": name, "shardLengths": [str(len(shard)) for shard in shards]})
        listed[-1] |= {"filepathTemplate": template} if template else {}
        for index, records in enumerate(shards):
            path = folder / f"toy-{name}.tfrecord-{index:05d}-of-{len(shards):05d}"
            path.write_bytes(b"".join(map(framed, records)))
    (folder / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": listed}))
    (folder / "features.json").write_text(json.dumps(features or declared()))
    return folder


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()
