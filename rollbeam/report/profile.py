"""The samples of episodes, actions and images that a report shows, taken in bounded memory."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes, concat
from rollbeam.episodes.ids import hash_ids, mix
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import DictOf, Space, Tensor, TupleOf, named_members, row_bytes
from rollbeam.io.dataset.data_file import DataFile

_SHORTEST_SIDE = 5
# Not the seed of `--where hash`, or a selection by hash would decide the sample too.
_SEED = 0x5A3
_LAST_KEY = np.uint64(2**64 - 1)
_FIELDS = {
    "key": (np.uint64, np.minimum),
    "length": (np.int64, np.add),
    "return": (np.float64, np.add),
    "next_t": (np.int64, np.maximum),
    "ended": (np.bool_, np.maximum),
}
SAMPLED_EPISODES = 50_000
SAMPLED_ACTIONS = 50_000
SAMPLED_FRAMES = 6
_ACTION_BYTES = 8 << 20


@dataclass(frozen=True)
class ImageLayout:
    """A tensor as `stack` pictures with `channels` each. Three channels are colour; others are grey."""

    stack: int
    height: int
    width: int
    channels: int
    channels_first: bool

    @classmethod
    def of(cls, space: Space) -> "ImageLayout | None":
        if not isinstance(space, Tensor) or not space.size:
            return None
        shape = [side for side in space.shape if side != 1]
        stack = shape.pop(0) if len(shape) == 4 else 1
        if len(shape) == 2:
            shape.append(1)
        if len(shape) != 3:
            return None
        first = shape[0] < shape[2] and shape[2] != 3
        channels = shape.pop(0 if first else 2)
        return cls(stack, shape[0], shape[1], channels, first) if min(shape) >= _SHORTEST_SIDE else None

    def pictures(self, values: Array) -> Array:
        """`[rows, pictures, height, width]`, with a last axis of 3 for colour."""
        sides = self.height, self.width
        if self.channels_first:
            planes = values.reshape(len(values), self.stack, self.channels, *sides)
        else:
            planes = np.moveaxis(values.reshape(len(values), self.stack, *sides, self.channels), -1, 2)
        return np.moveaxis(planes, 2, -1) if self.channels == 3 else planes.reshape(len(values), -1, *sides)


def named_leaves(name: str, space: Space) -> Iterator[tuple[str, Space]]:
    """Each leaf of a space with its dotted name, in the order of `nests.leaves`."""
    if isinstance(space, DictOf | TupleOf):
        for key, member in named_members(space):
            yield from named_leaves(f"{name}.{key}", member)
    else:
        yield name, space


def has_images(space: Space) -> bool:
    return any(ImageLayout.of(leaf) for _, leaf in named_leaves("", space))


class EpisodeSample:
    """The length and return of the `size` episodes whose ids hash lowest.

    The bar for entry only falls, so an episode that is held at the end has had all its pieces counted.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._held: dict[str, Array] = {name: np.empty(0, dtype) for name, (dtype, _) in _FIELDS.items()}

    def __len__(self) -> int:
        return len(self._held["key"])

    def add(self, batch: Episodes) -> None:
        keys = hash_ids(batch.id_column, _SEED)
        enters = keys <= (self._held["key"][-1] if len(self) == self._size else _LAST_KEY)
        if not enters.any():
            return
        rewards = batch.steps["rewards"].to_numpy(zero_copy_only=False)
        with np.errstate(invalid="ignore", over="ignore"):
            pieces = {
                "key": keys,
                "length": batch.lengths,
                "return": np.add.reduceat(rewards, batch.offsets[:-1]),
                "next_t": batch.first_t + batch.lengths,
                "ended": batch.endings != Ending.OPEN,
            }
            rows = {name: np.concatenate([held, pieces[name][enters]]) for name, held in self._held.items()}
            order = np.argsort(rows["key"], kind="stable")
            ordered = rows["key"][order]
            firsts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
            self._held = {
                name: combine.reduceat(rows[name][order], firsts)[: self._size]
                for name, (_, combine) in _FIELDS.items()
            }

    def whole(self) -> tuple[Array, Array]:
        """Lengths and returns of those with every step from 0 to their end. A missing reward gives NaN."""
        whole = self._held["ended"] & (self._held["length"] == self._held["next_t"])
        return self._held["length"][whole], self._held["return"][whole]


class StepSample:
    """One column at the `size` steps that hash lowest among those with a value, each as a piece."""

    def __init__(self, column: str, size: int) -> None:
        self._column, self._size = column, size
        self._keys: Array = np.empty(0, np.uint64)
        self.steps: Episodes | None = None
        self.seen = 0

    def add(self, batch: Episodes) -> None:
        t, known = batch.t, batch.known(self._column)
        self.seen += int(known.sum())
        keys = mix(np.repeat(hash_ids(batch.id_column, _SEED), batch.lengths) ^ mix(t.astype(np.uint64)))
        bar = self._keys.max() if len(self._keys) == self._size else _LAST_KEY
        rows = np.flatnonzero(known & (keys <= bar))
        if not len(rows):
            return
        rows = rows[self._lowest(keys[rows])]
        entering = Episodes(
            batch.spec,
            batch.id_column.take(np.searchsorted(batch.offsets, rows, "right") - 1),
            t[rows],
            np.arange(len(rows) + 1),
            np.full(len(rows), Ending.OPEN, np.uint8),
            pa.record_batch({self._column: batch.steps[self._column].take(rows)}),
        )
        keys = np.concatenate([self._keys, keys[rows]])
        kept = self._lowest(keys)
        self._keys = keys[kept]
        self.steps = concat([entering] if self.steps is None else [self.steps, entering]).take(kept)

    def _lowest(self, keys: Array) -> Array:
        return np.argsort(keys, kind="stable")[: self._size]


class Profile:
    """The samples and sizes that `inspect --report` shows.

    `stored_bytes` come from a dataset's footers. Other sources have only `decoded_bytes`.
    """

    def __init__(self) -> None:
        self.episodes = EpisodeSample(SAMPLED_EPISODES)
        self.actions: StepSample | None = None
        self.frames = StepSample("obs", SAMPLED_FRAMES)
        self.stored_bytes: Counter[str] = Counter()
        self.decoded_bytes: Counter[str] = Counter()

    def add(self, batch: Episodes) -> None:
        if self.actions is None:
            fitting = _ACTION_BYTES // max(1, row_bytes(batch.spec.action))
            self.actions = StepSample("actions", max(1, min(SAMPLED_ACTIONS, fitting)))
        self.episodes.add(batch)
        self.actions.add(batch)
        if has_images(batch.spec.observation):
            self.frames.add(batch)
        for name, column in zip(batch.columns, batch.steps.columns, strict=True):
            for path, member in _members(name, column):
                self.decoded_bytes[path] += member.nbytes if member.null_count < len(member) else 0

    def add_footer(self, file: DataFile) -> None:
        # By position, since a leaf's dotted path cannot tell a member from a name with a dot.
        owners = [
            path
            for field in file.metadata.schema.to_arrow_schema()
            for path, member in _members(field.name, pa.nulls(0, field.type))
            for _ in range(_leaf_count(member.type))
        ]
        for group in map(file.metadata.row_group, range(file.metadata.num_row_groups)):
            for position, path in enumerate(owners):
                self.stored_bytes[path] += group.column(position).total_compressed_size


def _members(name: str, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    if pa.types.is_struct(column.type):
        for key, member in zip(column.type.names, column.flatten(), strict=True):
            yield from _members(f"{name}.{key}", member)
    else:
        yield name, column


def _leaf_count(kind: pa.DataType) -> int:
    return sum(_leaf_count(kind.field(child).type) for child in range(kind.num_fields)) or 1
