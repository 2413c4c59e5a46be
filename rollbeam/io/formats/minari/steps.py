"""From an episode's stored arrays, whatever the storage, to our rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes, build_episodes
from rollbeam.episodes.nests import Array, Nest, map_nest
from rollbeam.episodes.spaces import DictOf, Space, Tensor, Text, TupleOf, named_members
from rollbeam.errors import DataError
from rollbeam.io.formats import flat
from rollbeam.io.formats.contract import Notes
from rollbeam.io.formats.images import LOSSY, ImageError, decode_images, is_jpeg
from rollbeam.io.formats.names import some

COLUMNS = ("observations", "actions", "rewards", "terminations", "truncations")
NO_STEPS = "Some Minari episodes have no steps, and so no rows."


@dataclass(frozen=True)
class EpisodeShare:
    """One task's steps: of each of these episodes, the `index`th of `count` about equal runs of steps."""

    numbers: tuple[int, ...]
    spaces: tuple[Space, Space]
    index: int = 0
    count: int = 1

    def of(self, total: int) -> tuple[int, int]:
        return total * self.index // self.count, total * (self.index + 1) // self.count


@dataclass(frozen=True)
class Window:
    """Steps of one episode from `first_t`, as stored: nested dicts of arrays, with one more observation."""

    first_t: int
    is_last: bool
    stored: dict[str, Nest]
    infos: pa.StringArray | None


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
    rewards = flat.as_numbers(_array(stored["rewards"], "rewards"), "rewards")
    terminated, truncated = (flat.as_flags(_array(stored[name], name), name, first_t) for name in COLUMNS[3:])
    if (terminated | truncated)[: -1 if window.is_last else None].any():
        notes.warn(
            "Some Minari episodes have an end flag before their last step. They are kept whole, "
            "and only the last step's flags count."
        )
    seen = _arranged(stored["observations"], spaces[0], "observations", first_t, notes)
    return build_episodes(
        ids=ids,
        first_t=[first_t],
        lengths=[len(rewards)],
        endings=[int(terminated[-1]) + 2 * int(truncated[-1]) if window.is_last else Ending.OPEN],
        obs=map_nest(lambda values: values[:-1], seen),
        actions=_arranged(stored["actions"], spaces[1], "actions", first_t, notes),
        rewards=rewards,
        new_obs=map_nest(lambda values: values[1:], seen),
        extras={} if window.infos is None else {"infos": window.infos},
        spaces={"obs": spaces[0], "actions": spaces[1]},
    )


def _array(stored: Nest, name: str) -> Array:
    if not isinstance(stored, np.ndarray):
        raise DataError(f"{name} has members, where one array is expected", "Correct the data or its space.")
    return stored


def _arranged(stored: Nest, space: Space, name: str, first_t: int, notes: Notes) -> Nest:
    if isinstance(space, DictOf | TupleOf):
        values = {
            key: _arranged(member, inner, f"{name}.{key}", first_t, notes)
            for key, member, inner in _members(stored, space, name)
        }
        return values if isinstance(space, DictOf) else tuple(values.values())
    array = _array(stored, name)
    if isinstance(space, Text):
        return array
    # Versions differ on when they use JPEG and on whether they say so, but the stored values tell.
    if _is_picture(space) and (array.dtype == object or _is_encoded(array, space)):
        return _decoded(array, space, name, first_t, notes)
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


def _decoded(array: Array, space: Tensor, name: str, first_t: int, notes: Notes) -> Array:
    cells = [cell.tobytes() if isinstance(cell, np.ndarray) else cell for cell in array]
    if not all(isinstance(cell, bytes) for cell in cells):
        raise DataError(f"{name} holds neither pixels nor images", "Correct the data or its space.")
    if is_jpeg(cells[0]):
        notes.warn(LOSSY)
    try:
        return decode_images(cells, space.shape)
    except ImageError as error:
        raise DataError(error, place=f"{name}, step {first_t + error.index}") from error
