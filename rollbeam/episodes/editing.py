"""Changing, adding and dropping the columns of a batch, for `Episodes.replace`."""

import collections
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from rollbeam.episodes.arrays import copied, with_gymnasium_spaces
from rollbeam.episodes.batch import Episodes, is_plain
from rollbeam.episodes.columns import decode, encode, is_known, same_bytes, with_nulls
from rollbeam.episodes.nests import Array, Nest, leaves
from rollbeam.episodes.schema import EDITED, PIECE_COLUMNS, POSITIONS, STEP_COLUMNS
from rollbeam.episodes.spaces import DictOf, Space, Tensor, TupleOf, leaf_spaces, named_members, space_of
from rollbeam.errors import DataError, UsageError

_FLOATS = dict.fromkeys(("rewards", "action_logp"), Tensor("float64", ()))


def replaced(batch: Episodes, columns: Mapping[str, Any], spaces: Mapping[str, Any]) -> Episodes:
    """`Episodes.replace` describes the arguments."""
    before, columns = batch, dict(columns)
    touched = {name.partition(".")[0] for name in columns}
    dropped = tuple(f"{name}." for name, change in columns.items() if change is None)
    if not callable(columns.get("obs", callable)):
        batch = _with_observations(batch, columns.pop("obs"), columns)
    for name, change in columns.items():
        top, _, member = name.partition(".")
        if name in PIECE_COLUMNS or (change is None and name in ("obs", "actions")):
            raise UsageError(f"{name} cannot be changed in that way", "Make new episodes with from_arrays.")
        if member and name not in batch.columns and top in batch.columns:
            if top == "obs" and not (change is None or callable(change)):
                raise UsageError(f"{name} is in new_obs too", "Give a function, which changes both.")
            name, change = top, _on_member(member, change, name)
        if name not in batch.columns and (change is None or callable(change)):
            raise UsageError(f"there is no column {name!r}", f"Choose from {', '.join(batch.columns)}.")
        if change is None:
            batch = _without(batch, name)
        elif name == "obs":
            batch = _mapped_observations(batch, change)
        else:
            batch = _with(batch, name, change)
    for name in sorted(touched & {"obs", "actions"}):
        if batch.spec.positions or name in batch.spec.names:
            batch = _with_names_followed(before, batch, name, dropped)
    return with_gymnasium_spaces(batch, spaces)


def _with_names_followed(
    before: Episodes, batch: Episodes, column: str, dropped: tuple[str, ...]
) -> Episodes:
    """Names move with elements that were only reordered.

    After any other change their positions stay, so that sources in different orders are still refused.
    """
    spec, old, new = batch.spec, _vectors(before, column), _vectors(batch, column)
    positions = {path: each for path, each in spec.positions.items() if not f"{path}.".startswith(dropped)}
    names, edited = dict(spec.names), dict(spec.attributes.get(EDITED) or {})
    for path in old.keys() & new.keys() & {*positions, *names}:
        was, now = ([element.tobytes() for element in side[path].T] for side in (old, new))
        edited |= {path: True} if was != now and path in positions else {}
        if sorted(was) != sorted(now):
            continue
        # Elements with the same values throughout the batch cannot be told apart.
        counts, places = collections.Counter(now), {values: at for at, values in enumerate(now)}
        moves = {at: places[values] for at, values in enumerate(was) if counts[values] == 1}
        if path in positions:
            positions[path] = {name: moves[at] for name, at in positions[path].items() if at in moves}
        if path in names:  # The spec drops a list that is too short.
            names[path] = tuple(names[path][at] for at in sorted(moves, key=moves.__getitem__))
    marks = {POSITIONS: positions, EDITED: edited} if spec.positions else {}
    return replace(batch, spec=replace(spec, names=names, attributes={**spec.attributes, **marks}))


def _vectors(batch: Episodes, column: str) -> dict[str, Array]:
    """The column's members that have one axis in each row, by path."""
    space = batch.spec.spaces[column]
    found = zip(leaf_spaces(space, column), leaves(decode(batch.steps[column], space)), strict=True)
    return {path: values for (path, _), values in found if values.ndim == 2}


def _on_member(path: str, change: Any, name: str) -> Callable[[Nest], Nest]:
    def apply(values: Nest) -> Nest:
        keys = list(values) if isinstance(values, dict) else []
        key = next(
            (key for key in sorted(keys, key=len, reverse=True) if f"{path}.".startswith(f"{key}.")), None
        )
        if key is None and (not keys or change is None or callable(change)):
            remedy = f"Choose from {', '.join(keys)}." if keys else "Only a dict has members by name."
            raise UsageError(f"there is no member {name!r}", remedy)
        if key is not None and key != path:
            return values | {key: _on_member(path[len(key) + 1 :], change, name)(values[key])}
        if change is None:
            return {each: values[each] for each in keys if each != key}
        return values | {path: change(values[path]) if callable(change) else change}

    return apply


def _without(batch: Episodes, name: str) -> Episodes:
    if name in STEP_COLUMNS:
        return batch.with_column(name, pa.nulls(batch.num_steps, batch.steps[name].type))
    spaces = {key: space for key, space in batch.spec.spaces.items() if key != name}
    return replace(batch, spec=replace(batch.spec, spaces=spaces), steps=batch.steps.drop_columns(name))


def _with(batch: Episodes, name: str, change: Any) -> Episodes:
    space = batch.spec.space(name)
    if callable(change):
        column, space = _mapped(batch.steps[name], space, change, name)
    else:
        values, old = copied(name, change), batch.column(name) if name in batch.columns else None
        space = _FLOATS.get(name) or _followed(space, old, values)
        column = encode(values, batch.spec.observation if name == "new_obs" else space, batch.num_steps, name)
    if name == "new_obs":
        if column.type != batch.steps["obs"].type:
            raise DataError(
                "new_obs no longer has the type of obs", "Give a function for obs, which changes both."
            )
        return batch.with_column(name, column)
    spaces = {key: each for key, each in batch.spec.spaces.items() if key != name}
    spaces |= {name: space} if name == "actions" or not is_plain(space) else {}
    return replace(batch.with_column(name, column), spec=replace(batch.spec, spaces=spaces))


def _mapped(
    column: pa.Array, space: Space | None, function: Callable[[Nest], Nest], name: str
) -> tuple[pa.Array, Space]:
    """The function's results for the known rows, and their space. The others stay null."""
    known = is_known(column)
    old = decode(column.drop_null(), space)
    # A copy, which the function is free to change.
    values = copied(name, function(copied(name, old)))
    space = _FLOATS.get(name) or _followed(space, old, values)
    found = encode(values, space, int(known.sum()), name)
    return found if known.all() else found.take(pa.array(np.cumsum(known) - 1, mask=~known)), space


def _followed(space: Space | None, old: Nest, new: Nest) -> Space:
    """The space of `new`. What is unchanged from `old` keeps its declared bounds."""
    if isinstance(space, DictOf | TupleOf):
        members = dict(named_members(space))
        if isinstance(old, dict) and isinstance(new, dict):
            return DictOf(
                tuple((str(key), _followed(members.get(key), old.get(key), new[key])) for key in new)
            )
        if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
            return TupleOf(tuple(map(_followed, members.values(), old, new)))
        return space_of(new)
    is_alike = isinstance(new, np.ndarray) and isinstance(old, np.ndarray) and old.dtype == new.dtype
    if space is not None and is_alike and np.array_equal(old, new, equal_nan=new.dtype.kind == "f"):
        return space
    return space_of(new)


def _repeats(batch: Episodes) -> Array:
    """The rows whose `new_obs` is the following row's `obs`, or is unknown and so can be taken from there."""
    obs, new_obs = batch.steps["obs"], batch.steps["new_obs"]
    repeats = np.append(same_bytes(new_obs[:-1], obs[1:], batch.spec.observation), False) | ~is_known(new_obs)
    repeats[batch.offsets[1:] - 1] = False
    return np.asarray(repeats)


def _mapped_observations(batch: Episodes, function: Callable[[Nest], Nest]) -> Episodes:
    """Each observation goes through the function once, however many rows hold it."""
    steps, repeats = batch.num_steps, _repeats(batch)
    pool = pa.concat_arrays([batch.steps["obs"], batch.steps["new_obs"].filter(~repeats)])
    pool, space = _mapped(pool, batch.spec.observation, function, "obs")
    following = np.where(repeats, np.arange(1, steps + 1), steps + np.cumsum(~repeats) - 1)
    return batch.with_column("obs", pool[:steps], space).with_column("new_obs", pool.take(following))


def _with_observations(batch: Episodes, obs: Nest, others: dict[str, Any]) -> Episodes:
    """Takes `new_obs` out of `others`."""
    if obs is None:
        raise UsageError(
            "obs cannot be dropped", "Drop a member of it, or make new episodes with from_arrays."
        )
    obs, steps, repeats = copied("obs", obs), batch.num_steps, _repeats(batch)
    space = _followed(batch.spec.observation, batch.obs, obs)
    column = encode(obs, space, steps, "obs")
    if "new_obs" not in others and (batch.known("new_obs") & ~repeats).any():
        raise UsageError(
            "the new obs lacks the final observations",
            "Give a function for obs, or give new_obs too. With new_obs=None they become unknown.",
        )
    if (new_obs := others.pop("new_obs", None)) is None:
        following = column.take(pa.array(np.arange(1, steps + 1), mask=~repeats))
    else:
        new_obs = new_obs(batch.new_obs) if callable(new_obs) else new_obs
        following = encode(copied("new_obs", new_obs), space, steps, "new_obs")
        # Most libraries drop a mask, and what was computed from an unknown value is not known.
        following = with_nulls(following, ~batch.known("new_obs"))
    return batch.with_column("obs", column, space).with_column("new_obs", following)
