"""What an environment returns, checked and copied into arrays of its declared space."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollbeam.episodes.coerce import cast
from rollbeam.episodes.infos import slot_info
from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.spaces import DictOf, Space, Tensor, Text, TupleOf, named_members
from rollbeam.errors import DataError

_REALS, _FLAGS = (float, int, np.floating), (bool, np.bool_)


class OutOfSpace(DataError):
    """A value that its space cannot hold. The caller adds the episode and step of `slot`."""

    def __init__(
        self, cause: str | Exception, remedy: str = "", *, place: object = "", slot: int | None = None
    ) -> None:
        super().__init__(cause, remedy, place=place)
        self.slot = slot


def zeros(space: Space, slots: int) -> Nest:
    if isinstance(space, DictOf):
        return {key: zeros(member, slots) for key, member in space.members}
    if isinstance(space, TupleOf):
        return tuple(zeros(member, slots) for member in space.members)
    if isinstance(space, Text):
        return np.full(slots, "", object)
    return np.zeros((slots, *space.shape), space.dtype)


class Fitter:
    """Copies values of one space into a nest with a row per slot.

    Floats are rounded to a narrower declared dtype, as in Gymnasium's vector environments, with a warning.
    Any other change of value is a `OutOfSpace`. Bounds are not checked: many environments leave theirs.
    """

    put: Callable[[Nest, int, Any], None]
    """`put(rows, slot, value)` copies one environment's value into a row."""

    def __init__(self, space: Space, name: str) -> None:
        self._space, self._name = space, name
        self._warned = False
        self._members: list[tuple[Any, Fitter]] = []
        if isinstance(space, DictOf | TupleOf):
            for position, (label, member) in enumerate(named_members(space)):
                key = label if isinstance(space, DictOf) else position
                self._members.append((key, Fitter(member, f"{name}[{key!r}]")))
            self.put = self._put_members
        else:
            self.put = self._put_text if isinstance(space, Text) else self._put_numbers

    def batch(self, values: Any, slots: int) -> Nest:
        """A copy of a vector environment's batch of values."""
        space = self._space
        if isinstance(space, Tensor):
            return self._converted(values, space, (slots, *space.shape), None)
        if isinstance(space, Text):
            if not isinstance(values, tuple | list | np.ndarray) or len(values) != slots:
                raise self._misfit(f"{_shown(values)}, not {slots} strings", None)
            rows = zeros(space, slots)
            for slot, value in enumerate(values):
                self._put_text(rows, slot, value)
            return rows
        self._check_members(values, None)
        parts = {key: member.batch(values[key], slots) for key, member in self._members}
        return parts if isinstance(space, DictOf) else tuple(parts.values())

    def _put_members(self, rows: Nest, slot: int, value: Any) -> None:
        self._check_members(value, slot)
        for key, member in self._members:
            member.put(rows[key], slot, value[key])

    def _check_members(self, value: Any, slot: int | None) -> None:
        if isinstance(self._space, DictOf):
            fits = isinstance(value, Mapping) and all(key in value for key, _ in self._members)
        else:
            fits = isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)
        if not fits or len(value) != len(self._members):
            raise self._misfit(_shown(value), slot)

    def _put_text(self, rows: Array, slot: int, value: Any) -> None:
        if not isinstance(value, str):
            raise self._misfit(_shown(value), slot)
        rows[slot] = str(value)

    def _put_numbers(self, rows: Array, slot: int, value: Any) -> None:
        space: Any = self._space
        if type(value) is np.ndarray or isinstance(value, np.generic):
            exact = value.shape == space.shape and (value.dtype is rows.dtype or value.dtype == rows.dtype)
        else:
            exact = type(value) is int and not space.shape and space.dtype == "int64" and abs(value) < 2**63
        rows[slot] = value if exact else self._converted(value, space, space.shape, slot)

    def _converted(self, value: Any, space: Tensor, shape: tuple[int, ...], slot: int | None) -> Array:
        try:
            given = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise self._misfit(_shown(value), slot) from error
        if given.shape != shape or given.dtype.kind not in "biuf":
            raise self._misfit(_shown(value), slot)
        if given.dtype == space.dtype:
            return given.copy()
        stored, lost = cast(given, space.dtype, rounding=True)
        if lost.any():
            first = tuple(np.argwhere(lost)[0])
            raise self._misfit(f"the value {given[first]}", int(first[0]) if slot is None else slot)
        if not self._warned and cast(given, space.dtype)[1].any():
            self._warned = True
            warnings.warn(
                f"the environment returns {given.dtype} for {self._name} but declares {space.dtype}, so the "
                f"values are rounded to {space.dtype}. Declare a wider dtype to keep every digit.",
                stacklevel=1,
            )
        return stored

    def _misfit(self, found: str, slot: int | None) -> OutOfSpace:
        return OutOfSpace(
            f"the environment returned {found} for {self._name}, which does not fit {self._space}",
            "Correct the environment or its space.",
            slot=slot,
        )


def one_reward(value: Any, slot: int) -> float:
    """A plain environment's reward. An array of one number counts as that number."""
    reward = float(value if isinstance(value, _REALS) else _numbers(value, 1, "reward", slot).item())
    if reward != reward:
        raise _bad_reward(slot)
    return reward


def one_ending(terminated: Any, truncated: Any, slot: int) -> int:
    """The `Ending` that a plain environment's flags stand for."""
    return _flag(terminated, "terminated", slot) + 2 * _flag(truncated, "truncated", slot)


def _flag(value: Any, name: str, slot: int) -> bool:
    return bool(value if isinstance(value, _FLAGS) else _flags(value, 1, name, slot).item())


def batch_rewards(values: Any, active: Array) -> Array:
    """A vector environment's rewards as float64. Only the `active` slots need a real one."""
    rewards = _numbers(values, len(active), "reward", None).astype(np.float64)
    missing = np.isnan(rewards)
    if missing.any():
        if (missing & active).any():
            raise _bad_reward(int(np.argmax(missing & active)))
        rewards[missing] = 0.0
    return rewards


def final_step(infos: Any, slot: int, slots: int) -> Mapping[str, Any]:
    """The `final_obs` and `final_info` of a slot that was reset in the step that ended its episode."""
    if isinstance(infos, Mapping):
        infos = {key: value for key, value in infos.items() if str(key).lstrip("_").startswith("final_")}
    final: Mapping[str, Any] = slot_info(infos, slot, slots)
    if final.get("final_obs") is None:
        raise OutOfSpace(
            "the environment resets in the same step but gave no info['final_obs'], so the last observation "
            "is lost",
            "Provide it, or use another autoreset mode.",
            slot=slot,
        )
    return final


def batch_endings(terminated: Any, truncated: Any, slots: int) -> Array:
    """The `Ending` of each slot of a vector environment."""
    ended, cut = _flags(terminated, slots, "terminated", None), _flags(truncated, slots, "truncated", None)
    return np.asarray(ended.view(np.uint8) + 2 * cut.view(np.uint8))


def _flags(values: Any, count: int, name: str, slot: int | None) -> Array:
    given = _numbers(values, count, name, slot)
    flags = given.astype(bool)
    if given.dtype.kind != "b" and (flags != given).any():
        raise OutOfSpace(
            f"the environment returned {_shown(values)} for {name}", "Return True or False.", slot=slot
        )
    return flags


def _numbers(values: Any, count: int, name: str, slot: int | None) -> Array:
    try:
        given = np.asarray(values)
    except (ValueError, TypeError, RuntimeError):
        given = np.asarray(None)
    if given.size != count or given.dtype.kind not in "biuf":
        wanted = "one number" if name == "reward" else "True or False"
        raise OutOfSpace(
            f"the environment returned {_shown(values)} for {name}",
            f"Return {wanted}{' for each slot' if slot is None else ''}.",
            slot=slot,
        )
    return given.reshape(count)


def _bad_reward(slot: int) -> OutOfSpace:
    return OutOfSpace("the environment returned NaN for reward", "Return one number.", slot=slot)


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with shape {value.shape}"
    if isinstance(value, Mapping):
        return f"the keys {list(value)}"
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else f"{text[:57]}..."
