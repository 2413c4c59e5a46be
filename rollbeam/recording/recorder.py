"""What the wrappers for plain and vector environments share: the writer, the queue and model outputs."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes, build_episodes
from rollbeam.episodes.env_values import zeros
from rollbeam.episodes.gym_spaces import from_gymnasium
from rollbeam.episodes.nests import Nest
from rollbeam.episodes.spaces import Space, Tensor, Text, row_bytes, space_of, undeclared
from rollbeam.episodes.spec import RESERVED_COLUMNS
from rollbeam.errors import DataError, UsageError
from rollbeam.recording.live_writer import LiveWriter
from rollbeam.recording.snapshots import Freeze, as_array, freezer, frozen_bytes
from rollbeam.recording.tape import STEP_OVERHEAD, StepQueue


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
