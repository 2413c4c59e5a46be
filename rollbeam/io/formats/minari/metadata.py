"""What a Minari dataset says of itself: its name, size and spaces."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollbeam.episodes import spaces
from rollbeam.episodes.spaces import Space
from rollbeam.errors import DataError, describe
from rollbeam.io.formats.contract import CutShort, located
from rollbeam.io.limits import MAX_AXES, MAX_CELL_BYTES, check_nesting, check_size
from rollbeam.io.storage import Location

FILE_NAME = "metadata.json"
KEYS = ("dataset_id", "total_episodes", "observation_space", "action_space")
# An image space lists both bounds of every pixel: 25 MB for a frame of 1080 by 1920.
MAX_METADATA_BYTES = 128 << 20


@dataclass(frozen=True)
class Metadata:
    """A Minari dataset's metadata. Datasets from before Minari 0.4 declare no spaces."""

    dataset_id: str
    total_episodes: int | None
    observations: Space | None
    actions: Space | None

    def disagreement(self, episodes: int) -> str | None:
        if self.total_episodes in (None, episodes):
            return None
        return f"the metadata counts {self.total_episodes} episodes, but there are {episodes}."


def read_json(location: Location) -> dict[str, Any] | None:
    """Read a JSON file, or return None if there is no such file."""
    try:
        with location.open() as opened, located(location):
            check_size(opened.seek(0, 2), MAX_METADATA_BYTES, "the file")
            opened.seek(0)
            text = opened.read()
    except FileNotFoundError:
        return None
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError) as error:
        kind = DataError if text.rstrip().endswith(b"}") else CutShort
        raise kind(
            f"not a JSON object ({describe(error)})", "Restore it from a copy.", place=location
        ) from error


def parse_metadata(document: Mapping[str, Any]) -> Metadata:
    total = document.get("total_episodes")
    return Metadata(
        str(document.get("dataset_id")),
        int(total) if isinstance(total, int | np.integer) else None,
        _declared(document, "observation_space"),
        _declared(document, "action_space"),
    )


def _declared(document: Mapping[str, Any], key: str) -> Space | None:
    if (text := document.get(key)) is None:
        return None
    try:
        # Python's parser takes the bare Infinity that Minari writes.
        space = _space(text if isinstance(text, dict) else json.loads(text), 0)
    except DataError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, RecursionError) as error:
        raise DataError(
            f"{key} is not a space that Minari writes ({describe(error)})", "Correct the dataset's metadata."
        ) from error
    check_size(spaces.row_bytes(space), MAX_CELL_BYTES, f"one value of {key}")
    return space


def _space(given: dict[str, Any], depth: int) -> Space:
    check_nesting(depth)
    kind, dtype = given["type"], np.dtype(str(given.get("dtype", "int64")))
    if dtype.kind not in "biuf":
        raise ValueError(f"{dtype} is not a numeric dtype")
    match kind:
        case "Dict":
            members = given["subspaces"].items()
            return spaces.DictOf(tuple((key, _space(member, depth + 1)) for key, member in members))
        case "Tuple":
            return spaces.TupleOf(tuple(_space(member, depth + 1) for member in given["subspaces"]))
        case "Box":
            shape = _shape(given["shape"])
            with np.errstate(over="ignore"):
                low, high = (np.array(given[side], dtype) for side in ("low", "high"))
            if {low.size, high.size} - {1, math.prod(shape)} or np.isnan(low).any() or np.isnan(high).any():
                raise ValueError(f"the bounds do not fit the shape {list(shape)}")
            return spaces.make_box(dtype, shape, low, high)
        case "Discrete":
            return spaces.Discrete(dtype.name, (), int(given["n"]), int(given.get("start", 0)))
        case "MultiDiscrete":
            nvec = np.array(given["nvec"], np.int64)
            start = np.broadcast_to(np.array(given.get("start", 0), np.int64), nvec.shape)
            flat = (tuple(each.ravel().tolist()) for each in (nvec, start))
            return spaces.MultiDiscrete(dtype.name, nvec.shape, *flat)
        case "MultiBinary":
            return spaces.MultiBinary("int8", _shape(given["n"]))
        case "Text":
            return spaces.Text(int(given["min_length"]), int(given["max_length"]), str(given["charset"]))
    raise ValueError(f"the type is {kind!r}")


def _shape(given: Any) -> tuple[int, ...]:
    shape = tuple(given) if isinstance(given, list) else (given,)
    if not all(type(length) is int and length >= 0 for length in shape) or len(shape) > MAX_AXES:
        raise ValueError(f"the shape is {given!r}")
    return shape
