"""What the recording wrappers share: freezing and queueing each step's values, and making episodes."""

import itertools
import os
import struct
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import BATCH_BYTES, Ending, Episodes, build_episodes
from rollbeam.episodes.coerce import cast
from rollbeam.episodes.columns import encode
from rollbeam.episodes.env_values import zeros
from rollbeam.episodes.gym_spaces import from_gymnasium
from rollbeam.episodes.nests import Array, Nest, map_nest
from rollbeam.episodes.observations import MOST_SLOTS_APART, is_large, with_observations
from rollbeam.episodes.schema import RESERVED_COLUMNS
from rollbeam.episodes.spaces import (
    DictOf,
    Space,
    Tensor,
    Text,
    TupleOf,
    named_members,
    row_bytes,
    space_of,
    undeclared,
)
from rollbeam.errors import DataError, UsageError, describe
from rollbeam.recording import background
from rollbeam.recording.live_writer import LiveWriter

Freeze = Callable[[Any], Any]
# The common scalar dtypes, each with the Python type that it holds without rounding.
_PACKED = {"int64": int, "int32": int, "float64": float, "float32": None}
_FIELDS = 8
# What a step's members take besides their data.
STEP_OVERHEAD = 400


def as_array(value: Any, name: str) -> Array:
    """`value` as numpy sees it. A torch tensor may need gradients or be of a dtype that numpy lacks."""
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = value.float() if str(value.dtype) == "torch.bfloat16" else value
            return np.asarray(value.numpy())
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(
            f"{name} is not an array ({describe(error)})", "Give numbers of one shape."
        ) from error


def freezer(space: Space, name: str, slots: int | None = None, *, rounding: bool = True) -> Freeze:
    """A function that checks and copies one value of `space`, or with `slots` a batch of them.

    With `rounding`, floats wider than the space's are rounded, with a warning. Any other change of value
    is a `DataError`. Bounds are not checked.
    """
    if isinstance(space, DictOf | TupleOf):
        members: Any = space.members if isinstance(space, DictOf) else enumerate(space.members)
        parts = {
            key: freezer(member, f"{name}[{key!r}]", slots, rounding=rounding) for key, member in members
        }
        return _nest_freezer(space, name, parts)
    if isinstance(space, Text):
        return _text_freezer(space, name, slots)
    return _tensor_freezer(space, name, slots, rounding)


def thaw(space: Space, frozen: Sequence[Any], slots: int) -> Nest:
    """The rows of many frozen values, end to end."""
    if isinstance(space, DictOf | TupleOf):
        columns = zip(named_members(space), zip(*frozen, strict=True), strict=True)
        parts = {key: thaw(member, column, slots) for (key, member), column in columns}
        return parts if isinstance(space, DictOf) else tuple(parts.values())
    if isinstance(space, Text):
        return np.array(list(itertools.chain.from_iterable(frozen)), object)
    return np.frombuffer(b"".join(frozen), space.dtype).reshape(len(frozen) * slots, *space.shape)


def frozen_bytes(frozen: Any) -> int:
    return sum(map(frozen_bytes, frozen)) if isinstance(frozen, tuple) else len(frozen)


def _misfit(name: str, found: str, space: Space, slots: int | None = None) -> DataError:
    wanted = str(space) if slots is None else f"{space} for each of {slots} environments"
    return DataError(f"{name} is {found}, which does not fit {wanted}", "Correct the value or its space.")


def _nest_freezer(space: DictOf | TupleOf, name: str, parts: dict[Any, Freeze]) -> Freeze:
    def freeze(value: Any) -> tuple[Any, ...]:
        if isinstance(space, DictOf):
            fits = isinstance(value, Mapping) and value.keys() == parts.keys()
        else:
            ordered = isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0
            fits = ordered and len(value) == len(parts)
        if not fits:
            found = f"a dict of {list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
            raise _misfit(name, found, space)
        return tuple([part(value[key]) for key, part in parts.items()])

    return freeze


def _text_freezer(space: Text, name: str, slots: int | None) -> Freeze:
    def freeze(value: Any) -> tuple[str, ...]:
        batched = slots is not None and (isinstance(value, tuple | list) or getattr(value, "ndim", 0) == 1)
        texts = tuple(value) if batched else (value,)
        if len(texts) != (slots or 1) or not all(isinstance(text, str) for text in texts):
            raise _misfit(name, f"a {type(value).__name__}", space, slots)
        try:
            return tuple([text.encode().decode() for text in texts])
        except UnicodeError as error:
            raise _misfit(name, "text that is not valid Unicode", space, slots) from error

    return freeze


def _tensor_freezer(space: Tensor, name: str, slots: int | None, rounding: bool) -> Freeze:
    dtype, ndarray = np.dtype(space.dtype), np.ndarray
    shape = space.shape if slots is None else (slots, *space.shape)
    warned = False

    def convert(value: Any) -> bytes:
        nonlocal warned
        given = as_array(value, name)
        # Axes of length one are let go: loops often hand over a batch of one, and environments accept it.
        if given.dtype.kind not in "biuf" or given.squeeze().shape != tuple(n for n in shape if n != 1):
            raise _misfit(name, f"an array of {given.dtype} with shape {given.shape}", space, slots)
        if given.dtype == dtype:
            return given.tobytes()
        stored, changed = cast(given, dtype)
        if changed.any():
            _, lost = cast(given, dtype, rounding=rounding)
            if lost.any():
                raise _misfit(name, f"{given.dtype} with the value {given[lost][0]}", space, slots)
            if not warned:
                warned = True
                warnings.warn(
                    f"{name} is {given.dtype} but its space is {dtype}, so it is recorded rounded. "
                    "Declare a wider dtype to keep every digit.",
                    stacklevel=1,
                )
        return stored.tobytes()

    def freeze_array(value: Any) -> bytes:
        if type(value) is ndarray and value.dtype is dtype and value.shape == shape:
            return value.tobytes()
        return convert(value)

    # Numpy's own `tobytes` takes several times as long on a scalar.
    if shape or dtype.name not in _PACKED:
        return freeze_array
    pack, scalar = struct.Struct(dtype.char).pack, dtype.type
    builtin = _PACKED[dtype.name]

    def freeze_scalar(value: Any) -> bytes:
        if type(value) is scalar or type(value) is builtin:
            try:
                return pack(value)
            except struct.error:
                pass  # Out of range, which `convert` puts into words.
        return convert(value)

    return freeze_scalar


class StepQueue:
    """The loop extends `steps` and the spooling thread takes from its front, so neither needs a lock.

    A step is eight members: episode number, t, ending, reward; the frozen obs, action and new_obs; and a dict
    of other frozen columns, or None. The first four are numbers for a plain environment, and arrays by slot
    for a vector one, where a negative `t` marks a slot that has no row. One `extend` records a step whole,
    wherever Ctrl-C may strike. The list is flat, as a tuple kept for each step would cost as much again.
    """

    def __init__(self, spaces: dict[str, Space], slots: int, id_prefix: str) -> None:
        self.steps: list[Any] = []
        self.rows = 0
        self.room = background.BUFFER_BYTES
        """The bytes that the loop may still add before it has to wait."""
        self._spaces, self._slots, self._id_prefix = spaces, slots, id_prefix
        self._is_large = is_large(spaces["obs"])

    @property
    def full(self) -> bool:
        return self.room <= 0

    def episode_id(self, slot: int, number: int) -> str:
        return f"{self._id_prefix}{slot}-{number}"

    def take(self) -> Iterator[Episodes]:
        used, self.room = background.BUFFER_BYTES - self.room, background.BUFFER_BYTES
        steps = self.steps[:]
        del self.steps[: len(steps)]
        size = BATCH_BYTES * (min(self._slots, MOST_SLOTS_APART) if self._is_large else 1)
        count = _FIELDS * max(1, len(steps) // _FIELDS * size // max(used, size))
        while steps:
            block, steps[:count] = steps[:count], []
            yield from self._assemble(block)

    def _assemble(self, steps: Sequence[Any]) -> Iterable[Episodes]:
        *numbers, obs, actions, new_obs, others = (steps[field::_FIELDS] for field in range(_FIELDS))
        episode, t, endings, rewards = (
            np.array(values, dtype).reshape(-1)
            for values, dtype in zip(numbers, (np.int64, np.int64, np.uint8, np.float64), strict=True)
        )
        slot, time = np.nonzero(t.reshape(-1, self._slots).T >= 0)
        if not len(slot):
            return []
        rows = time * self._slots + slot
        episode = episode[rows]
        firsts = np.flatnonzero(np.diff(slot, prepend=-1) | np.diff(episode, prepend=-1))
        lengths = np.diff(firsts, append=len(rows))
        slot_text, number_text = (pa.array(values[firsts]).cast(pa.string()) for values in (slot, episode))
        names = dict.fromkeys(name for given in filter(None, others) for name in given)

        def column(name: str, frozen: Sequence[Any]) -> Nest:
            values = thaw(self._spaces[name], frozen, self._slots)
            in_order = self._slots == 1 and len(rows) == len(others)
            return values if in_order else map_nest(lambda leaf: leaf.take(rows, 0), values)

        batch = build_episodes(
            ids=pc.binary_join_element_wise(self._id_prefix, slot_text, "-", number_text, ""),
            lengths=lengths,
            endings=endings[rows[firsts + lengths - 1]],
            first_t=t[rows[firsts]],
            obs=None if self._is_large else column("obs", obs),
            actions=column("actions", actions),
            rewards=rewards[rows],
            new_obs=None if self._is_large else column("obs", new_obs),
            extras={name: self._optional(name, others, slot, time) for name in names},
            spaces={name: self._spaces[name] for name in ("obs", "actions", *names)},
        )
        if not self._is_large:
            return [batch]
        # By identity, so that an `obs` which is the last step's `new_obs` stays the same object.
        distinct = {id(frozen): frozen for frozen in (*obs, *new_obs)}
        views = {key: thaw(self._spaces["obs"], [frozen], self._slots) for key, frozen in distinct.items()}
        before, after = ([views[id(frozen)] for frozen in side] for side in (obs, new_obs))
        return with_observations(batch, before, after, slot, time, BATCH_BYTES)

    def _optional(self, name: str, others: Sequence[Any], slot: Array, time: Array) -> pa.Array:
        """A column that is null at the steps that lack it."""
        given = np.array([step is not None and name in step for step in others])
        frozen = [step[name] for step in others if step is not None and name in step]
        space = self._spaces[name]
        values = encode(thaw(space, frozen, self._slots), space, len(frozen) * self._slots, name)
        return values.take(pa.array((np.cumsum(given) - 1)[time] * self._slots + slot, mask=~given[time]))


def origin_of(env: Any, wrapper: str) -> dict[str, Any]:
    spec = env.unwrapped.spec
    name = spec.id if spec is not None else type(env.unwrapped).__name__
    return {"command": wrapper, "env": name, "gymnasium": gym.__version__}


class Recorder:
    """The live writer, step queue and model outputs of one recording wrapper.

    `slots` is None for a plain environment, whose values have no leading axis.
    """

    def __init__(
        self, writer: LiveWriter, observation: gym.Space[Any], action: gym.Space[Any], slots: int | None
    ) -> None:
        self.writer, self._slots = writer, slots
        self.outputs: dict[str, Any] | None = None
        """Frozen columns for the next step."""
        self._spaces: dict[str, Space] = {
            "obs": from_gymnasium(observation, "the observation space"),
            "actions": from_gymnasium(action, "the action space"),
        }
        self._warned = False
        try:
            writer.admit(self._example({}))
        except DataError as error:
            raise UsageError(error) from error
        sizes = 2 * row_bytes(self._spaces["obs"]) + row_bytes(self._spaces["actions"]) + 32
        self.step_bytes = STEP_OVERHEAD + sizes * (slots or 1)
        self._attach()

    def _attach(self) -> None:
        """Make the parts that belong to one process."""
        self.freeze_obs = freezer(self._spaces["obs"], "the observation", self._slots)
        self.freeze_final = freezer(self._spaces["obs"], "the final observation")
        self.freeze_action = freezer(self._spaces["actions"], "the action", self._slots)
        self._output_freezers: dict[str, Freeze] = {}
        self.queue = StepQueue(self._spaces, self._slots or 1, f"{self.writer.id}-")
        self.writer.background.feed = self.queue
        self.background = self.writer.background

    def __getstate__(self) -> dict[str, Any]:
        kept = ("writer", "_slots", "outputs", "_spaces", "_warned", "step_bytes")
        return {name: getattr(self, name) for name in kept} | {"_spaces": dict(self._spaces)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()

    @property
    def observation(self) -> Space:
        return self._spaces["obs"]

    def prepare(self) -> None:
        """Before a step, when the background has raised its alert or the queue is full."""
        if self.background.pid != os.getpid():
            self._attach()
        if not self.queue.rows:
            self.writer.check_codecs(self._example({}))
        self.background.make_room()

    def keep_infos(self) -> None:
        self.writer.admit(self._example({"infos": Text()}))
        self._spaces["infos"] = Text()

    def add_outputs(self, outputs: Mapping[str, Any]) -> None:
        frozen = {}
        for name, value in outputs.items():
            if value is not None:
                freeze = self._output_freezers.get(name) or self._new_output(name, value)
                frozen[name] = freeze(value)
        self.outputs = frozen if self.outputs is None else self.outputs | frozen

    def charge(self, frozen: Mapping[str, Any]) -> None:
        """Count a step's optional columns against the queue's room."""
        self.queue.room -= STEP_OVERHEAD + sum(map(frozen_bytes, frozen.values()))

    def warn_of_gap(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                "a step was not recorded, because the recorder did not see its episode begin or go on: the "
                "episode had ended, a step was interrupted, or there was no reset. Call reset() first.",
                stacklevel=3,
            )

    def _new_output(self, name: str, value: Any) -> Freeze:
        if not name or name.lower() in (*RESERVED_COLUMNS, "infos") or name in self.writer.tags:
            raise UsageError(f"{name!r} is a standard column or a tag", "Give the output another name.")
        place = f"the output {name!r}"
        space = self._spaces.get(name) or self._space_for(name, value, place)
        freeze = freezer(space, place, self._slots, rounding=False)
        freeze(value)
        self.writer.admit(self._example({name: space}))
        self._spaces[name], self._output_freezers[name] = space, freeze
        return freeze

    def _space_for(self, name: str, value: Any, place: str) -> Space:
        """The dataset's type for the column if it has one, so that each value is checked against that."""
        if name == "action_logp":
            return Tensor("float64", ())
        schema = self.writer.background.schema
        if schema is not None and name in schema.fields.names:
            if (space := schema.spec.space(name)) is not None:
                return undeclared(space)
            kind = schema.fields.field(name).type
            if pa.types.is_integer(kind) or pa.types.is_floating(kind):
                return Tensor(pa.array([], kind).to_numpy().dtype.name, ())
        batch = self._batched(value, place)
        try:
            return space_of(batch)
        except DataError as error:
            raise DataError(error, place=place) from error

    def _batched(self, value: Any, place: str) -> Nest:
        if isinstance(value, Mapping):
            if not all(isinstance(key, str) for key in value):
                raise DataError(f"{place} has the keys {list(value)}", "Use string keys.")
            return {key: self._batched(member, place) for key, member in value.items()}
        texts = self._slots is not None and isinstance(value, tuple) and value and isinstance(value[0], str)
        if isinstance(value, tuple) and not texts:
            return tuple(self._batched(member, place) for member in value)
        array = as_array(value, place)
        return array[None] if self._slots is None or not array.ndim else array

    def _example(self, extras: Mapping[str, Space]) -> Episodes:
        obs = zeros(self._spaces["obs"], 1)
        return build_episodes(
            ids=[""],
            lengths=[1],
            endings=[Ending.OPEN],
            obs=obs,
            actions=zeros(self._spaces["actions"], 1),
            rewards=None,
            new_obs=obs,
            extras={name: zeros(space, 1) for name, space in extras.items()},
            spaces={"obs": self._spaces["obs"], "actions": self._spaces["actions"], **extras},
        )
