"""What a recurrent policy remembers, per environment slot."""

from typing import Any

import msgpack
import numpy as np

from rollbeam.acting.space_leaves import zeros
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.spaces import Space, space_from_json, space_of, space_to_json, undeclared
from rollbeam.errors import DataError, describe


class StateBuffer:
    """The state and the previous action, reward and model outputs, each with a row per slot.

    An episode starts with the initial state and zeros. The buffer shares no memory with what it is given.
    """

    def __init__(self, slots: int, action_space: Space, initial_state: Nest | None) -> None:
        self._initial = {} if initial_state is None else initial_state
        self.state: Nest = map_nest(lambda leaf: np.repeat(leaf[None], slots, axis=0), self._initial)
        self.prev_action: Nest = zeros(action_space, slots)
        self.prev_reward: Array = np.zeros(slots)
        self.prev_outputs: dict[str, Nest] = {}  # Empty until the model has run once.

    def remember(self, actions: Nest, state: Nest | None, outputs: dict[str, Nest]) -> None:
        self.prev_action = map_nest(np.array, actions)
        self.prev_outputs = map_nest(np.array, outputs)
        if state is not None:
            self.state = map_nest(np.array, state)

    def observe(self, rewards: Array, done: Array) -> None:
        self.prev_reward = np.array(rewards, np.float64)
        self.clear(done)

    def clear(self, slots: Array) -> None:
        """Start a new episode in the slots where the mask is true."""
        slots = np.asarray(slots, bool)
        if not slots.any():
            return
        map_nest(lambda rows, initial: rows.__setitem__(slots, initial), self.state, self._initial)
        for leaf in leaves((self.prev_action, self.prev_reward, self.prev_outputs)):
            leaf[slots] = "" if leaf.dtype.kind in "OUT" else 0

    def keep_first(self, slots: int) -> None:
        self._set(map_nest(lambda leaf: leaf[:slots], self._contents()))

    def to_bytes(self) -> bytes:
        contents = self._contents()
        cells = [leaf.tolist() if leaf.dtype.kind in "OUT" else leaf.tobytes() for leaf in leaves(contents)]
        return bytes(msgpack.packb([space_to_json(space_of(contents)), cells]))

    def restore(self, data: bytes) -> None:
        """Take on what `to_bytes` saved from a buffer for the same policy and number of slots."""
        try:
            layout, cells = msgpack.unpackb(data)
            blank = zeros(space_from_json(layout), 0)
            remaining = iter(cells)
            contents = map_nest(lambda leaf: _read(next(remaining), leaf, len(self.prev_reward)), blank)
            if undeclared(space_of(contents[:3])) != undeclared(space_of(self._contents()[:3])):
                raise ValueError("its state or actions have another shape")
            self._set(contents)
        except (ValueError, TypeError, KeyError, AttributeError, StopIteration) as error:
            raise DataError(
                f"the saved policy state does not fit ({describe(error)})",
                "Restore it with the policy and number of slots that saved it.",
            ) from error

    def _contents(self) -> tuple[Nest, ...]:
        return self.state, self.prev_action, self.prev_reward, self.prev_outputs

    def _set(self, contents: tuple[Nest, ...]) -> None:
        self.state, self.prev_action, self.prev_reward, self.prev_outputs = contents


def _read(cell: Any, like: Array, slots: int) -> Array:
    values = np.array(cell, object) if like.dtype == object else np.frombuffer(cell, like.dtype).copy()
    return values.reshape(slots, *like.shape[1:])
