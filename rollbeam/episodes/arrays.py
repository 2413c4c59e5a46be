"""Making `Episodes` of a user's own arrays, and declaring the spaces of rows."""

import functools
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rollbeam.episodes.batch import Ending, Episodes, build_episodes, offsets_of
from rollbeam.episodes.columns import encode, with_nulls
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import DictOf, Space, Tensor, TupleOf, same_values
from rollbeam.errors import DataError


def with_spaces(batch: Episodes, declared: Spec) -> Episodes:
    """`batch` with the declared observation and action spaces. Values are cast only without loss."""
    original = batch
    for name in ("obs", "new_obs", "actions"):
        space = declared.action if name == "actions" else declared.observation
        found = original.spec.action if name == "actions" else original.spec.observation
        if found == space:
            continue
        values = map_nest(
            lambda leaf: np.ma.filled(leaf, "" if leaf.dtype == object else 0), original.column(name)
        )
        try:
            column = encode(_arranged(values, space), space, batch.num_steps, name)
        except DataError as error:
            if same_values(found, space):
                raise
            raise DataError(f"{name} is {found}, but its declared space is {space}", str(error)) from error
        batch = batch.with_column(name, with_nulls(column, ~original.known(name)))
    spaces = {**batch.spec.spaces, "obs": declared.observation, "actions": declared.action}
    return replace(batch, spec=replace(batch.spec, spaces=spaces))


def _arranged(values: Nest, space: Space) -> Nest:
    """Undo what storage commonly does: flatten tensors, and turn a tuple of numbers into a vector."""
    if isinstance(space, DictOf) and isinstance(values, dict) and values.keys() == dict(space.members).keys():
        return {key: _arranged(values[key], member) for key, member in space.members}
    if isinstance(space, TupleOf):
        members = tuple(values.T) if isinstance(values, np.ndarray) and values.ndim == 2 else values
        if isinstance(members, tuple) and len(members) == len(space.members):
            return tuple(map(_arranged, members, space.members))
    is_flat = isinstance(values, np.ndarray) and values.ndim <= 2
    if isinstance(space, Tensor) and is_flat and values.size == len(values) * space.size:
        return values.reshape(len(values), *space.shape)
    return values


def from_arrays(
    columns: Mapping[str, Nest],
    extras: Mapping[str, Nest],
    flags: tuple[Any, Any],
    lengths: Sequence[int] | Array | None,
    ids: str | Sequence[str | int] | None,
    first_t: int | Sequence[int] | Array,
    spaces: Mapping[str, Any],
) -> Episodes:
    """Copy a user's arrays into checked `Episodes`. `Episodes.from_arrays` describes the arguments."""
    given = {name: copied(name, values) for name, values in columns.items() if values is not None}
    outputs = {name: copied(name, values) for name, values in extras.items()}
    steps = _rows("actions", given.get("actions"))
    counts = _lengths(lengths, steps, flags)
    for name, values in (given | outputs).items():
        if name != "obs" and (rows := _rows(name, values)) != steps:
            raise DataError(
                f"{steps} actions need {steps} values of {name}, found {rows}", "Give one per step."
            )
    obs, new_obs = _aligned(given.get("obs"), given.get("new_obs"), counts)
    batch = build_episodes(
        ids=_ids(ids, len(counts)),
        lengths=counts,
        first_t=_first_steps(first_t, len(counts), named=ids is not None),
        endings=_endings(flags, counts),
        obs=obs,
        actions=given["actions"],
        rewards=given.get("rewards"),
        new_obs=new_obs,
        extras=outputs,
    )
    return with_gymnasium_spaces(batch, spaces)


def with_gymnasium_spaces(batch: Episodes, spaces: Mapping[str, Any]) -> Episodes:
    """`spaces` has a Gymnasium space, or None, for `obs` and for `actions`."""
    if all(space is None for space in spaces.values()):
        return batch
    from rollbeam.episodes.gym_spaces import from_gymnasium

    declared = {
        name: from_gymnasium(space, f"the space of {name}")
        for name, space in spaces.items()
        if space is not None
    }
    return with_spaces(batch, Spec({**batch.spec.spaces, **declared}))


def copied(name: str, values: Nest) -> Nest:
    def leaf(value: Any) -> Array:
        try:
            return (value if np.ma.is_masked(value) else np.asarray(value)).copy()
        except (ValueError, TypeError, RuntimeError) as error:
            raise DataError(f"{name} does not form an array", "Give every step the same shape.") from error

    return map_nest(leaf, values)


def _rows(name: str, values: Nest) -> int:
    counts = {len(leaf) if np.ndim(leaf) else 0 for leaf in leaves(values)}
    if len(counts) != 1 or 0 in counts:
        found = " and ".join(map(str, sorted(counts))) or "no"
        raise DataError(
            f"{name} has {found} rows", "Give each of its arrays one row per step, and at least one."
        )
    return counts.pop()


def _lengths(lengths: Sequence[int] | Array | None, steps: int, flags: tuple[Any, Any]) -> Array:
    if lengths is None:
        ends = np.zeros(steps, bool)
        for flag in flags:
            ends |= np.asarray(flag, bool) if np.shape(flag) == (steps,) else False
        ends[-1] = True
        return np.diff(np.flatnonzero(ends), prepend=-1)
    counts = np.asarray(lengths)
    if counts.ndim != 1 or counts.dtype.kind not in "iu" or (counts < 1).any() or counts.sum() != steps:
        raise DataError(f"lengths must be positive whole numbers that add up to the {steps} actions.")
    return counts.astype(np.int64)


def _aligned(obs: Nest, new_obs: Nest, lengths: Array) -> tuple[Nest, Nest]:
    steps, rows = int(lengths.sum()), _rows("obs", obs)
    if rows == steps:
        return obs, map_nest(functools.partial(_following, lengths), obs) if new_obs is None else new_obs
    if rows != steps + len(lengths) or new_obs is not None:
        raise DataError(
            f"{steps} actions in {len(lengths)} episode(s) need {steps + len(lengths)} observations, or "
            f"{steps} without the final ones; found {rows}",
            "Give one for each step and, unless you give new_obs, each episode's final one too.",
        )
    before = np.arange(steps) + np.repeat(np.arange(len(lengths)), lengths)
    return map_nest(lambda leaf: leaf[before], obs), map_nest(lambda leaf: leaf[before + 1], obs)


def _following(lengths: Array, leaf: Array) -> Array:
    """Each row's successor, masked at the end of each episode."""
    rows = np.ma.array(np.ma.asarray(leaf)[np.minimum(np.arange(1, len(leaf) + 1), len(leaf) - 1)])
    rows[offsets_of(lengths)[1:] - 1] = np.ma.masked
    return rows


def _endings(flags: tuple[Any, Any], lengths: Array) -> Array:
    if flags[0] is None:
        return np.where(_by_episode("truncated", flags[1], lengths), Ending.TRUNCATED, Ending.UNKNOWN)
    terminated, truncated = map(_by_episode, ("terminated", "truncated"), flags, (lengths, lengths))
    return np.asarray(terminated + 2 * truncated)


def _by_episode(name: str, flag: Any, lengths: Array) -> Array:
    values, lasts = np.asarray(flag), offsets_of(lengths)[1:] - 1
    if values.dtype.kind not in "biuf" or not np.isin(values, (0, 1)).all():
        raise DataError(f"{name} must hold only True and False.")
    if values.shape in ((), lengths.shape):
        return np.broadcast_to(values, lengths.shape).astype(np.uint8)
    if values.shape != (lasts[-1] + 1,):
        raise DataError(f"{name} has shape {values.shape}", "Give one flag, one per episode or one per step.")
    if (early := np.setdiff1d(np.flatnonzero(values), lasts)).size:
        raise DataError(f"{name} is set at row {early[0]}, inside an episode", "Correct it or the lengths.")
    return np.asarray(values[lasts], np.uint8)


def _first_steps(first_t: int | Sequence[int] | Array, count: int, *, named: bool) -> Array:
    numbers = np.asarray(first_t)
    if numbers.shape not in ((), (count,)) or numbers.dtype.kind not in "iu" or (numbers < 0).any():
        raise DataError(
            f"first_t is {first_t!r:.60}", "Give a whole number, 0 or more, or one for each episode."
        )
    if numbers.any() and not named:
        raise DataError("a piece with first_t has no id, so it would join no other", "Give ids.")
    return np.broadcast_to(numbers, count).astype(np.int64)


def _ids(ids: str | Sequence[str | int] | None, count: int) -> list[str]:
    if ids is None:
        prefix = uuid.uuid4().hex
        return [f"{prefix}-{number}" for number in range(count)]
    names = [str(name) for name in ([ids] if np.ndim(ids) == 0 else ids)]
    if not len(names) == len(set(names)) == count:
        raise DataError(f"{count} episode(s) need {count} different ids, found {len(set(names))}.")
    return names
