"""An RLDS dataset's features: their file, parsing `tf.train.Example`, and which become which columns."""

import dataclasses
import functools
import json
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollbeam.episodes.nests import Array, Nest
from rollbeam.errors import DataError, describe
from rollbeam.io.limits import MAX_AXES, MAX_CELL_BYTES, MAX_DECOMPRESSED_BYTES, check_nesting, check_size
from rollbeam.io.sources.contract import free_name, some

FEATURES, INFO, METADATA = "features.json", "dataset_info.json", "metadata.json"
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
_NUMBERS = {"bool", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
# By Python class, the key under which the present layout of the file holds its details.
_KINDS = {
    "FeaturesDict": "featuresDict",
    "Dataset": "sequence",
    "Sequence": "sequence",
    "Tensor": "tensor",
    "Scalar": "tensor",
    "Image": "image",
    "Text": "text",
    "ClassLabel": "classLabel",
    "BBoxFeature": "boundingBox",
    "Audio": "audio",
}
_FIXED = {"text": ("string", ()), "classLabel": ("int64", ()), "boundingBox": ("float32", (4,))}
STEP_FLAGS = ("is_first", "is_last", "is_terminal", "alignment")
EARLY_TERMINAL_COLUMN = "next_is_terminal"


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


def _packed(data: bytes) -> memoryview | None:
    """A list's values if they are one packed run, as every usual writer leaves them. Nothing is copied."""
    length = 0
    for place, digit in enumerate(data[1 : 1 + _LONGEST_VARINT] if data.startswith(b"\n") else b""):
        length |= (digit & 0x7F) << 7 * place
        if digit < 0x80:
            # The tag and the length come before it. Anything more is a value outside the run.
            return memoryview(data)[place + 2 :] if len(data) == place + 2 + length else None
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
        part = _classes()["Chunks"](value=[bytes(run[start:stop])]).SerializeToString()
        yield np.fromiter(_parse("Integers", part).value, np.int64)
        start = stop


@dataclass(frozen=True)
class Leaf:
    """One value of a step or an episode. -1 in `shape` is a size that varies.

    `encoding` is none, bytes, zlib or image, or empty for a kind that is not read.
    `sequences` has the lengths of the sequences around it, the steps' own left out.
    With `as_bytes`, each step's bytes are read as they are stored.
    """

    path: tuple[str, ...]
    dtype: str = ""
    shape: tuple[int, ...] = ()
    encoding: str = ""
    sequences: tuple[int, ...] = ()
    optional: bool = False
    per_step: bool = False
    as_bytes: bool = dataclasses.field(default=False, compare=False)

    @functools.cached_property
    def key(self) -> str:
        return "/".join(("steps", *self.path) if self.per_step else self.path)

    @property
    def is_readable(self) -> bool:
        varies = self.encoding != "image" and -1 in self.shape
        if not self.encoding or len(self.sequences) > 1 or (varies and self.encoding == "none"):
            return False
        if self.sequences and (varies or self.encoding == "image") and -1 in (*self.sequences, *self.shape):
            return False
        # What grows with an episode would, repeated on each row, grow with its square.
        return self.per_step or not (varies or -1 in self.sequences)

    @property
    def is_number(self) -> bool:
        shape = (*self.sequences, *self.shape)
        return self.dtype != "string" and self.encoding != "image" and set(shape) <= {1}


# What an export says of each record, since RLDS's own flags cannot.
MARKS = {
    name: Leaf(("episode_metadata", name), dtype, (), "none")
    for name, dtype in {
        "episode_id": "string",
        "first_step": "int64",
        "num_actions": "int64",
        "ending": "string",
        "has_final_observation": "bool",
    }.items()
}
ENDINGS = ("continues", "terminated", "truncated", "both", "unknown")  # By `Ending`.


def shard_number(number: int, shards: int) -> str:
    """As TFDS spells it in a file's name."""
    return str(number).zfill(max(5, len(str(shards))))


def features_json(leaves: Iterable[Leaf]) -> dict[str, Any]:
    """The document that `parse_features` reads as these leaves."""

    def feature(kind: str, key: str, body: dict[str, Any]) -> dict[str, Any]:
        return {"pythonClassName": f"tensorflow_datasets.core.features.{kind}", key: body}

    def described(node: Leaf | dict[str, Any], is_steps: bool = False) -> dict[str, Any]:
        if is_steps:
            return feature(
                "dataset_feature.Dataset", "sequence", {"feature": described(node), "length": "-1"}
            )
        if isinstance(node, dict):
            members = {name: described(each, node is top and name == "steps") for name, each in node.items()}
            return feature("features_dict.FeaturesDict", "featuresDict", {"features": members})
        body = {"shape": {"dimensions": list(map(str, node.shape))}, "dtype": node.dtype}
        if node.encoding == "image":  # No encodingFormat: each frame is a JPEG or a PNG, and TFDS reads both.
            return feature("image_feature.Image", "image", body)
        return feature("tensor_feature.Tensor", "tensor", body | {"encoding": node.encoding})

    top: dict[str, Any] = {}
    for leaf in leaves:
        *parents, name = leaf.key.split("/")
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, top)[name] = leaf
    return described(top)


def parse_features(document: Any) -> list[Leaf]:
    kind, body = _kind_of(document)
    steps = _members(body).get("steps") if kind == "featuresDict" else None
    if steps is None or _kind_of(steps)[0] != "sequence":
        raise DataError("there is no sequence named steps, so this is not an RLDS dataset", "Check the path.")
    leaves = [replace(leaf, per_step=True) for leaf in _leaves(_kind_of(steps)[1]["feature"], (), (), 1)]
    if not all(leaf.path for leaf in leaves):
        raise DataError("a step is not a dict, so this is not an RLDS dataset", "Check the path.")
    for name, member in _members(body).items():
        leaves += _leaves(member, (name,), (), 1) if name != "steps" else ()
    # Writers list a dict's members in no fixed order.
    return sorted(leaves, key=lambda leaf: (not leaf.per_step, leaf.path))


def _kind_of(node: Any) -> tuple[str, Any]:
    if "content" in node:  # The older layout.
        return _KINDS.get(node["type"].rpartition(".")[2], ""), node["content"]
    if "jsonFeature" in node:
        kind = _KINDS.get(node["pythonClassName"].rpartition(".")[2], "")
        return kind, json.loads(node["jsonFeature"]["json"])
    return next(((kind, node[kind]) for kind in _KINDS.values() if kind in node), ("", None))


def _members(body: Any) -> Any:
    # In the old layout the members stand alone, and one of them may be called features.
    inner = body.get("features")
    return body if inner is None or isinstance(inner.get("type"), str) else inner


def _leaves(node: Any, path: tuple[str, ...], sequences: tuple[int, ...], depth: int) -> Iterator[Leaf]:
    check_nesting(depth)
    kind, body = _kind_of(node)
    "".join(path).encode()  # JSON can spell half a surrogate pair, which no column name can hold.
    if kind == "featuresDict":
        for name, member in _members(body).items():
            yield from _leaves(member, (*path, name), sequences, depth + 1)
    elif kind == "sequence":
        yield from _leaves(body["feature"], path, (*sequences, _size(body.get("length"))), depth + 1)
    elif kind in _FIXED:
        yield Leaf(path, *_FIXED[kind], "none", sequences)
    elif kind:
        yield _tensor(path, kind, body, sequences)
    else:
        yield Leaf(path)


def _size(size: Any) -> int:
    return -1 if size is None else max(-1, int(size))


def _tensor(path: tuple[str, ...], kind: str, body: Any, sequences: tuple[int, ...]) -> Leaf:
    sizes = body.get("shape", ())
    shape = tuple(map(_size, sizes.get("dimensions", ()) if isinstance(sizes, dict) else sizes))
    dtype = {"object": "string", "str": "string", "bool_": "bool"}.get(body["dtype"], body["dtype"])
    encoding = "image" if kind == "image" else (body.get("encoding") or "none").lower()
    if dtype == "string":
        known = encoding == "none"
    elif kind == "image":
        known = dtype in ("uint8", "uint16", "float32") and len(shape) in (2, 3)
    else:
        known = dtype in _NUMBERS and encoding in ("none", "bytes", "zlib")
    if not known:
        return Leaf(path)
    name = "/".join(path)
    if len(shape) + len(sequences) >= MAX_AXES:
        raise DataError(f"{name} reaches the limit of {MAX_AXES} axes", "Check the file for damage.")
    itemsize = 1 if dtype == "string" else np.dtype(dtype).itemsize
    size = math.prod(max(1, length) for length in (*sequences, *shape)) * itemsize
    check_size(size, MAX_CELL_BYTES, f"one value of {name}")
    return Leaf(path, dtype, shape, encoding, sequences, bool(body.get("optional")))


@dataclass(frozen=True)
class RldsLayout:
    """Which of a record's fields become which columns.

    `flags` are the fields that say how to read the others, and `extras` the further columns by name.
    """

    observation: tuple[Leaf, ...]
    action: tuple[Leaf, ...]
    reward: Leaf | None
    flags: Mapping[str, Leaf]
    extras: Mapping[str, Leaf]
    split_column: str
    warnings: tuple[str, ...]

    @property
    def is_marked(self) -> bool:
        """Whether the records have `MARKS`."""
        return "num_actions" in self.flags

    @property
    def leaves(self) -> list[Leaf]:
        reward = [self.reward] if self.reward else []
        return [*self.flags.values(), *self.observation, *self.action, *reward, *self.extras.values()]


def lay_out(leaves: list[Leaf], columns: Container[str] | None) -> RldsLayout:
    warnings = []
    if unread := [leaf.key for leaf in leaves if not leaf.is_readable]:
        warnings.append(f"left out, as no column can hold their kind or shape: {some(unread, 10)}.")
    groups: dict[str, list[Leaf]] = {"observation": [], "action": []}
    reward, extras, taken = None, {}, {EARLY_TERMINAL_COLUMN}
    flags = dict(MARKS) if set(MARKS.values()) <= set(leaves) else {}
    for leaf in [leaf for leaf in leaves if leaf.is_readable and leaf not in flags.values()]:
        field, is_plain = leaf.path[0], leaf.is_number and len(leaf.path) == 1
        if leaf.per_step and field in groups:
            groups[field].append(leaf)
        elif leaf.per_step and is_plain and field == "reward":
            reward = leaf
        elif is_plain and field in (STEP_FLAGS if leaf.per_step else ("invalid",)):
            flags[field] = leaf
        else:
            if leaf.per_step and field == "reward":
                warnings.append("the reward is not one number, so it is an extra column and rewards is null.")
            path = leaf.path[1:] if field == "episode_metadata" and len(leaf.path) > 1 else leaf.path
            extras[free_name("_".join(path), taken)] = leaf
    for field, members in groups.items():
        if not members:
            raise DataError(f"the steps have no {field} that can be read", "Only steps with one make rows.")
    extras = {name: leaf for name, leaf in extras.items() if columns is None or name in columns}
    observation, action = map(tuple, groups.values())
    return RldsLayout(observation, action, reward, flags, extras, free_name("split", taken), tuple(warnings))


def nested(leaves: tuple[Leaf, ...], arrays: Mapping[Leaf, Array]) -> Nest:
    """The one field that `leaves` make up: an array, or dicts of them."""
    top: dict[str, Nest] = {}
    for leaf in leaves:
        node = top
        for name in leaf.path[:-1]:
            node = node.setdefault(name, {})
        node[leaf.path[-1]] = arrays[leaf]
    return top[leaves[0].path[0]]
