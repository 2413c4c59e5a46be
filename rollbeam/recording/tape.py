"""Steps as a loop leaves them, and their assembly into pieces of episodes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import BATCH_BYTES, Episodes, build_episodes
from rollbeam.episodes.columns import encode
from rollbeam.episodes.nests import Array, Nest, map_nest
from rollbeam.episodes.spaces import Space
from rollbeam.recording import background
from rollbeam.recording.snapshots import thaw

_FIELDS = 8
# What a step's members take besides their data.
STEP_OVERHEAD = 400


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

    @property
    def full(self) -> bool:
        return self.room <= 0

    def episode_id(self, slot: int, number: int) -> str:
        return f"{self._id_prefix}{slot}-{number}"

    def take(self) -> Iterator[Episodes]:
        used, self.room = background.BUFFER_BYTES - self.room, background.BUFFER_BYTES
        steps = self.steps[:]
        del self.steps[: len(steps)]
        count = _FIELDS * max(1, len(steps) // _FIELDS * BATCH_BYTES // max(used, BATCH_BYTES))
        while steps:
            block, steps[:count] = steps[:count], []
            if (batch := self._assemble(block)) is not None:
                yield batch

    def _assemble(self, steps: Sequence[Any]) -> Episodes | None:
        *numbers, obs, actions, new_obs, others = (steps[field::_FIELDS] for field in range(_FIELDS))
        episode, t, endings, rewards = (
            np.array(values, dtype).reshape(-1)
            for values, dtype in zip(numbers, (np.int64, np.int64, np.uint8, np.float64), strict=True)
        )
        slot, time = np.nonzero(t.reshape(-1, self._slots).T >= 0)
        if not len(slot):
            return None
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

        return build_episodes(
            ids=pc.binary_join_element_wise(self._id_prefix, slot_text, "-", number_text, ""),
            lengths=lengths,
            endings=endings[rows[firsts + lengths - 1]],
            first_t=t[rows[firsts]],
            obs=column("obs", obs),
            actions=column("actions", actions),
            rewards=rewards[rows],
            new_obs=column("obs", new_obs),
            extras={name: self._optional(name, others, slot, time) for name in names},
            spaces={name: self._spaces[name] for name in ("obs", "actions", *names)},
        )

    def _optional(self, name: str, others: Sequence[Any], slot: Array, time: Array) -> pa.Array:
        """A column that is null at the steps that lack it."""
        given = np.array([step is not None and name in step for step in others])
        frozen = [step[name] for step in others if step is not None and name in step]
        space = self._spaces[name]
        values = encode(thaw(space, frozen, self._slots), space, len(frozen) * self._slots, name)
        return values.take(pa.array((np.cumsum(given) - 1)[time] * self._slots + slot, mask=~given[time]))
