"""Steps of many environments, taken in time order and given out episode by episode."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import BATCH_BYTES, Ending, Episodes, build_episodes
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.observations import MOST_SLOTS_APART, is_large, with_observations
from rollbeam.episodes.schema import STEP_COLUMNS, Spec
from rollbeam.episodes.spaces import row_bytes, space_of
from rollbeam.errors import DataError

# What a row costs besides its columns: the masks, and the indexes that sort it.
_ROW_OVERHEAD = 10
# Room for the first steps. It doubles from there, so a short run never allocates a whole batch.
_FIRST_CAPACITY = 16


class _Column:
    """One column's values as `[time, slot, ...]`, and the times at which it was given."""

    def __init__(self, name: str, example: Nest, capacity: int, slots: int) -> None:
        def allocate(leaf: Array) -> Array:
            dtype = object if leaf.dtype.kind in "OUT" else leaf.dtype
            shape = (capacity, slots, *leaf.shape[1:])
            return np.full(shape, "", object) if dtype is object else np.zeros(shape, dtype)

        self.name = name
        self.values: Nest = map_nest(allocate, example)
        self.given = np.zeros(capacity, bool)
        self.step_bytes = sum(leaf[0].nbytes for leaf in leaves(self.values))
        numbers = isinstance(example, np.ndarray) and self.values.dtype.kind != "O"
        self._usual = (self.values.shape[1:], example.dtype) if numbers else None

    def put(self, time: int, values: Nest) -> int:
        """Copy one step in. Returns the bytes that it takes."""
        self.given[time] = True
        if type(values) is np.ndarray and (values.shape, values.dtype) == self._usual:
            self.values[time] = values
            return self.step_bytes
        return self.step_bytes + self._put(self.values, time, values)

    def _put(self, held: Nest, time: int, values: Nest) -> int:
        if isinstance(held, np.ndarray):
            if isinstance(values, np.ndarray) and values.shape == held.shape[1:]:
                if held.dtype.kind == "O" and values.dtype.kind in "OUT":
                    held[time] = values
                    return sum(len(text) for text in held[time] if isinstance(text, str))
                if values.dtype == held.dtype:
                    held[time] = values
                    return 0
        elif isinstance(held, dict):
            if isinstance(values, dict) and values.keys() == held.keys():
                return sum(self._put(held[key], time, values[key]) for key in held)
        elif isinstance(values, tuple) and len(values) == len(held):
            return sum(self._put(ours, time, theirs) for ours, theirs in zip(held, values, strict=True))
        expected = space_of(map_nest(lambda leaf: leaf[0], held))
        raise DataError(
            f"expected a row of {expected} for each slot, found {space_of(values)}",
            "A column keeps its dtype and shape from step to step.",
            place=self.name,
        )

    def grow(self, capacity: int) -> None:
        self.values = map_nest(lambda leaf: _grown(leaf, capacity), self.values)
        self.given = _grown(self.given, capacity)

    def take(self, rows: Array) -> Nest:
        """A copy of the rows at `time * slots + slot`."""
        return map_nest(lambda leaf: _flat(leaf).take(rows, 0), self.values)

    def keep(self, rows: Array, start: int, stop: int) -> None:
        """Begin again with the times `start:stop`, of which only `rows` matter."""
        for leaf in leaves(self.values):
            _flat(leaf)[rows - start * leaf.shape[1]] = _flat(leaf).take(rows, 0)
        self.given[: stop - start] = self.given[start:stop].copy()
        self.given[stop - start :] = False


def _flat(leaf: Array) -> Array:
    return leaf.reshape(len(leaf) * leaf.shape[1], *leaf.shape[2:])


def _grown(array: Array, capacity: int) -> Array:
    shape = (capacity, *array.shape[1:])
    larger = np.full(shape, "", object) if array.dtype.kind == "O" else np.zeros(shape, array.dtype)
    larger[: len(array)] = array
    return larger


class StepBuffer:
    """Holds vector steps until `flush` turns them into pieces of episodes.

    The `n`th episode of a slot, from 0, has the id `<id_prefix><slot>-<n>`. An episode that is running at a
    flush comes out as an open piece and goes on in the next one. Memory is bounded if the caller flushes
    whenever the buffer is `full`.

    With `borrow`, the caller promises never to write to an `obs` or `new_obs` that it has added, and they fit
    the spec. Large ones are then copied only at a flush, which may give several batches.
    """

    def __init__(
        self, spec: Spec, slots: int, id_prefix: str, max_bytes: int = BATCH_BYTES, *, borrow: bool = False
    ) -> None:
        self._borrowed: dict[str, list[Nest]] = {}
        self._batch_bytes, self._fixed_bytes = max_bytes, _ROW_OVERHEAD * slots
        if borrow and is_large(spec.observation):
            self._borrowed = {"obs": [], "new_obs": []}
            self._fixed_bytes += 2 * slots * row_bytes(spec.observation)
            max_bytes *= min(slots, MOST_SLOTS_APART)
        self.t = np.zeros(slots, np.int64)
        """Per slot, the step of its episode that comes next."""
        self._spec, self._slots, self._id_prefix, self._max_bytes = spec, slots, id_prefix, max_bytes
        self._episode = np.zeros(slots, np.int64)
        self._t_at_flush, self._episode_at_flush = self.t.copy(), self._episode.copy()
        self._valid = np.zeros((1, slots), bool)
        self._endings = np.zeros((1, slots), np.uint8)
        self._columns: dict[str, _Column] = {}
        self._time = self._bytes = self._step_bytes = 0
        self._kept = 0  # The first times, whose rows stayed at the last flush.

    @property
    def full(self) -> bool:
        return self._bytes >= self._max_bytes

    def episode_id(self, slot: int) -> str:
        """The id of the episode that the slot's next step belongs to."""
        return f"{self._id_prefix}{slot}-{self._episode[slot]}"

    def add(self, columns: Mapping[str, Nest], endings: Array | None, valid: Array) -> None:
        """Copy in one step. Every array has a row per slot, and slots where `valid` is false are ignored.

        `columns` has `obs`, `actions`, `rewards` and `new_obs`. Any other is null at the steps that lack it.
        `endings` has the `Ending` of each valid slot and 0 for the others, or is None if no episode ended.
        """
        time = self._time
        if time == len(self._valid):
            self._grow()
        added = self._fixed_bytes
        for name, values in columns.items():
            if name in self._borrowed:
                self._borrowed[name][time:] = [values]
                continue
            if name not in self._columns:
                self._columns[name] = _Column(name, values, len(self._valid), self._slots)
            added += self._columns[name].put(time, values)
        self._valid[time] = valid
        self._time, self._bytes, self._step_bytes = time + 1, self._bytes + added, added
        self.t += valid
        if endings is not None:
            self._endings[time] = endings
            ended = (endings != 0).nonzero()[0]
            self.t[ended] = 0
            self._episode[ended] += 1

    def _grow(self) -> None:
        fitting = self._time - (self._bytes - self._max_bytes) // self._step_bytes
        capacity = max(_FIRST_CAPACITY, 2 * self._time)
        if fitting > self._time:
            capacity = min(capacity, fitting + self._kept // 4)
        self._valid, self._endings = _grown(self._valid, capacity), _grown(self._endings, capacity)
        for column in self._columns.values():
            column.grow(capacity)

    def flush(self, *, keep_short: bool = False) -> list[Episodes]:
        """The valid rows held, by slot and then by time, as one batch unless observations are borrowed.

        With `keep_short`, the running episodes that began after the last flush stay for the next one, unless
        they are most of the rows. Short episodes then come out whole, and nobody has to join their pieces.
        """
        stop = self._time
        valid = self._valid[:stop]
        staying = self._short_and_running(valid) if keep_short else np.zeros_like(valid)
        slot, time = np.nonzero(np.ascontiguousarray((valid & ~staying).T))
        batches = [self._pieces(slot, time)] if len(slot) else []
        if batches and self._borrowed:
            obs, new_obs = self._borrowed.values()
            batches = list(with_observations(batches[0], obs, new_obs, slot, time, self._batch_bytes))

        rows = np.flatnonzero(staying)
        start = int(rows[0]) // self._slots if len(rows) else stop
        self._time = self._kept = stop - start
        self._bytes = self._bytes * len(rows) // max(1, len(rows) + len(slot))
        self._valid[: self._kept], self._endings[:stop] = staying[start:], 0
        self._t_at_flush = np.where(staying.any(axis=0), 0, self.t)
        self._episode_at_flush = self._episode.copy()
        for column in self._columns.values():
            column.keep(rows, start, stop)
        for steps in self._borrowed.values():
            del steps[:start]
        return batches

    def _short_and_running(self, valid: Array) -> Array:
        times = np.arange(1, len(valid) + 1, dtype=np.int32)[:, None]
        running = valid & (times > (times * (self._endings[: len(valid)] != 0)).max(axis=0, initial=0))
        running &= running[self._kept :].sum(axis=0, dtype=np.int32) == self.t
        return np.asarray(running & (2 * np.count_nonzero(running) <= np.count_nonzero(valid)))

    def _pieces(self, slot: Array, time: Array) -> Episodes:
        rows = time * self._slots + slot
        endings = self._endings.reshape(-1).take(rows)
        ends_piece = endings != np.uint8(Ending.OPEN)
        ends_piece[:-1] |= slot[1:] != slot[:-1]
        ends_piece[-1] = True
        lasts = np.flatnonzero(ends_piece)
        piece_slot = slot[lasts]
        rank_in_slot = np.arange(len(lasts)) - np.searchsorted(piece_slot, piece_slot)
        numbers = self._episode_at_flush[piece_slot] + rank_in_slot
        slot_text, number_text = (pa.array(values).cast(pa.string()) for values in (piece_slot, numbers))
        values = {name: column.take(rows) for name, column in self._columns.items()}
        values |= dict.fromkeys(self._borrowed)
        standard = {name: values.pop(name) for name in STEP_COLUMNS}
        return build_episodes(
            ids=pc.binary_join_element_wise(self._id_prefix, slot_text, "-", number_text, ""),
            lengths=np.diff(lasts, prepend=-1),
            endings=endings[lasts],
            first_t=np.where(rank_in_slot == 0, self._t_at_flush[piece_slot], 0),
            extras=values,
            missing={
                name: ~column.given[time]
                for name, column in self._columns.items()
                if not column.given[: self._time].all()
            },
            spaces=self._spec.spaces,
            actions_as_logged=self._spec.actions_as_logged,
            **standard,
        )
