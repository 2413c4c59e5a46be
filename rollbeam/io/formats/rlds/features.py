"""features.json, reduced to a flat list of the values that a record holds."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollbeam.errors import DataError
from rollbeam.io.limits import MAX_AXES, MAX_CELL_BYTES, check_nesting, check_size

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


@dataclass(frozen=True)
class Leaf:
    """One value of a step or an episode. -1 in `shape` is a size that varies.

    `encoding` is none, bytes, zlib or image, or empty for a kind that is not read.
    `sequences` has the lengths of the sequences around it, the steps' own left out.
    """

    path: tuple[str, ...]
    dtype: str = ""
    shape: tuple[int, ...] = ()
    encoding: str = ""
    sequences: tuple[int, ...] = ()
    optional: bool = False
    per_step: bool = False

    @property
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
