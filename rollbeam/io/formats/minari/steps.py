"""A Minari dataset's metadata, and turning an episode's stored arrays into rows."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from rollbeam.episodes import spaces
from rollbeam.episodes.batch import Ending, Episodes, build_episodes
from rollbeam.episodes.media import STILL, Decoding, Media
from rollbeam.episodes.nests import Array, Nest, map_nest
from rollbeam.episodes.spaces import DictOf, Space, Tensor, Text, TupleOf, named_members
from rollbeam.errors import DataError, describe
from rollbeam.io.formats import flat
from rollbeam.io.formats.images import LOSSY, ImageError, decode_images, is_jpeg
from rollbeam.io.limits import MAX_AXES, MAX_CELL_BYTES, check_nesting, check_size
from rollbeam.io.sources.contract import CutShort, Notes, located, some
from rollbeam.io.storage.location import Location

FILE_NAME = "metadata.json"
KEYS = ("dataset_id", "total_episodes", "observation_space", "action_space")
# An image space lists both bounds of every pixel: 25 MB for a frame of 1080 by 1920.
MAX_METADATA_BYTES = 128 << 20
COLUMNS = ("observations", "actions", "rewards", "terminations", "truncations")
NO_STEPS = "Some Minari episodes have no steps, and so no rows."
NO_FINAL = (
    "Some Minari episodes have as many observations as actions, not one more. The final one is taken to be "
    "missing, so their last new_obs is null."
)


@dataclass(frozen=True)
class Metadata:
    """A Minari dataset's metadata. Datasets from before Minari 0.4 declare no spaces."""

    dataset_id: str
    total_episodes: int | None
    observations: Space | None
    actions: Space | None
    keeps_order: bool  # Whether its writer is known to store a long episode's steps in order.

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
    version = re.search(r"([0-9]{1,9})\.([0-9]{1,9})", str(document.get("minari_version")))
    return Metadata(
        str(document.get("dataset_id")),
        int(total) if isinstance(total, int | np.integer) else None,
        _declared(document, "observation_space"),
        _declared(document, "action_space"),
        version is not None and (int(version[1]), int(version[2])) >= (0, 6),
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


@dataclass(frozen=True)
class EpisodeShare:
    """One task's steps: of each of these episodes, the `index`th of `count` about equal runs of steps.

    For a table, `steps` is the length that its metadata gives, and `order` that of its chunks in time.
    """

    numbers: tuple[int, ...]
    spaces: tuple[Space, Space]
    index: int = 0
    count: int = 1
    steps: int = 0
    order: tuple[int, ...] = ()

    def of(self, total: int) -> tuple[int, int]:
        return total * self.index // self.count, total * (self.index + 1) // self.count


@dataclass(frozen=True)
class Window:
    """Steps of one episode from `first_t`, as stored: nested dicts of arrays, with one more observation.

    Unless it `has_final`, that observation only repeats the one before.
    """

    first_t: int
    is_last: bool
    stored: dict[str, Nest]
    infos: pa.StringArray | None
    has_final: bool = True


def check_columns(names: list[str], notes: Notes) -> None:
    if absent := [name for name in COLUMNS if name not in names]:
        raise DataError(f"there are no {absent[0]}", "Restore the dataset from a copy.")
    if others := [name for name in names if name not in (*COLUMNS, "infos", "episode_id")]:
        notes.warn(f"Left out, as no standard part of a Minari episode: {some(others, 8)}.")


def _is_picture(space: Space) -> bool:
    return isinstance(space, Tensor) and space.dtype == "uint8" and len(space.shape) in (2, 3)


def stored_name(space: DictOf | TupleOf, key: str, stored: Any) -> str:
    return key if isinstance(space, DictOf) or key in stored else f"_index_{key}"


def to_episodes(window: Window, ids: pa.StringArray, spaces: tuple[Space, Space], notes: Notes) -> Episodes:
    stored, first_t = window.stored, window.first_t
    rewards = flat.as_numbers(one_array(stored["rewards"], "rewards"), "rewards")
    terminated, truncated = (
        flat.as_flags(one_array(stored[name], name), name, first_t) for name in COLUMNS[3:]
    )
    if (terminated | truncated)[: -1 if window.is_last else None].any():
        notes.warn(
            "Some Minari episodes have an end flag before their last step. They are kept whole, "
            "and only the last step's flags count."
        )
    if not window.has_final:
        notes.warn(NO_FINAL)
    media: list[Media] = []
    seen = _arranged(stored["observations"], spaces[0], "observations", first_t, notes, media)
    batch = build_episodes(
        ids=ids,
        first_t=[first_t],
        lengths=[len(rewards)],
        endings=[int(terminated[-1]) + 2 * int(truncated[-1]) if window.is_last else Ending.OPEN],
        obs=map_nest(lambda values: values[:-1], seen),
        actions=_arranged(stored["actions"], spaces[1], "actions", first_t, notes, media),
        rewards=rewards,
        new_obs=map_nest(lambda values: values[1:], seen),
        missing={} if window.has_final else {"new_obs": np.arange(len(rewards)) == len(rewards) - 1},
        extras={} if window.infos is None else {"infos": window.infos},
        spaces={"obs": spaces[0], "actions": spaces[1]},
    )
    return replace(batch, media=Media.merged(media))


def one_array(stored: Nest, name: str) -> Array:
    if not isinstance(stored, np.ndarray):
        raise DataError(f"{name} has members, where one array is expected", "Correct the data or its space.")
    return stored


def _arranged(stored: Nest, space: Space, name: str, first_t: int, notes: Notes, media: list[Media]) -> Nest:
    """The values of `space`. The files of the images among them are added to `media`."""
    if isinstance(space, DictOf | TupleOf):
        values = {
            key: _arranged(member, inner, f"{name}.{key}", first_t, notes, media)
            for key, member, inner in _members(stored, space, name)
        }
        return values if isinstance(space, DictOf) else tuple(values.values())
    array = one_array(stored, name)
    if isinstance(space, Text):
        return array
    # Versions differ on when they use JPEG and on whether they say so, but the stored values tell.
    if _is_picture(space) and (array.dtype == object or _is_encoded(array, space)):
        return _decoded(array, space, name, first_t, notes, media)
    is_flat = array.ndim <= 2 and math.prod(array.shape[1:]) == space.size
    return array.reshape(len(array), *space.shape) if is_flat else array


def _members(stored: Nest, space: DictOf | TupleOf, name: str) -> Iterator[tuple[str, Nest, Space]]:
    declared, found = named_members(space), stored if isinstance(stored, dict) else {}
    if {stored_name(space, key, found) for key, _ in declared} != found.keys():
        raise DataError(
            f"{name} has the members {list(found)}, but its space is {space}",
            "Correct the data or its space.",
        )
    return ((key, found[stored_name(space, key, found)], inner) for key, inner in declared)


def _is_encoded(array: Array, space: Tensor) -> bool:
    """HDF5 holds JPEG frames of one length as a plain table of bytes."""
    return (
        array.ndim == 2
        and array.dtype == np.uint8
        and (
            array.shape[1] != space.size
            or all(is_jpeg(row[:3].tobytes()) and row[-1] == 0xD9 for row in array)
        )
    )


def _decoded(array: Array, space: Tensor, name: str, first_t: int, notes: Notes, media: list[Media]) -> Array:
    cells = [cell.tobytes() if isinstance(cell, np.ndarray) else cell for cell in array]
    if not all(isinstance(cell, bytes) for cell in cells):
        raise DataError(f"{name} holds neither pixels nor images", "Correct the data or its space.")
    if is_jpeg(cells[0]):
        notes.warn(LOSSY)
    try:
        images = decode_images(cells, space.shape)
    except ImageError as error:
        raise DataError(error, place=f"{name}, step {first_t + error.index}") from error
    media.append(Media.of_files(cells, images, Decoding(STILL, "uint8", space.shape)))
    return images
