"""The samples of episodes and actions that a report shows, taken in bounded memory."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes, concat
from rollbeam.episodes.ids import hash_ids, mix
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import RowSchema
from rollbeam.episodes.spaces import row_bytes
from rollbeam.io.dataset.data_file import DataFile
from rollbeam.report.listing import SEED, EpisodeSample

_LAST_KEY = np.uint64(2**64 - 1)
SAMPLED_EPISODES = 50_000
SAMPLED_ACTIONS = 50_000
_ACTION_BYTES = 8 << 20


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
        keys = mix(np.repeat(hash_ids(batch.id_column, SEED), batch.lengths) ^ mix(t.astype(np.uint64)))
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
    `schema` fits every row, once there is one.
    """

    def __init__(self) -> None:
        self.episodes = EpisodeSample(SAMPLED_EPISODES)
        self.actions: StepSample | None = None
        self.schema: RowSchema | None = None
        self.stored_bytes: Counter[str] = Counter()
        self.decoded_bytes: Counter[str] = Counter()

    def add(self, batch: Episodes, part: int) -> None:
        """`part` numbers the part of the reading that the batch came from."""
        if self.actions is None:
            fitting = _ACTION_BYTES // max(1, row_bytes(batch.spec.action))
            self.actions = StepSample("actions", max(1, min(SAMPLED_ACTIONS, fitting)))
        self.episodes.add(batch, part)
        self.actions.add(batch)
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
