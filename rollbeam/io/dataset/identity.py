"""What makes two rows the same step: their episode, their place in it, and their values."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.columns import decode, is_known
from rollbeam.episodes.ids import combined, hash_ids, mix
from rollbeam.episodes.nests import Array, leaves
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import undeclared

# Other columns, such as tags and those from folder names, may differ between two deliveries of a step.
COMPARED = ("obs", "actions", "rewards", "action_logp")
# Ids that a reader makes up begin with so many characters, the last of which is a hyphen.
PREFIX_LENGTH = 17


@dataclass(frozen=True)
class StepRule:
    """How a source's steps take their places beside the stored steps of the same episode.

    Attributes:
        order: `t` if the source numbers its steps. With `number` or `time`, the values in `column` order
            them and `t` counts rows. With `arrival`, new rows follow the stored ones.
        assumes_ends: The source marks no ends, so an episode's end moves on when more steps come.
        derives_new_obs: `new_obs` is the following step's `obs`, so it goes when that step does.
    """

    order: Literal["t", "number", "time", "arrival"] = "t"
    column: str = ""
    assumes_ends: bool = False
    derives_new_obs: bool = False


def order_values(column: pa.Array) -> tuple[Array, Array]:
    """Integers that rise as the numbers or times do, and which rows have one."""
    known = ~column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    if pa.types.is_integer(column.type):
        return column.cast(pa.int64(), safe=False).fill_null(0).to_numpy(), known
    if pa.types.is_temporal(column.type):
        return column.view(f"int{column.type.bit_width}").cast(pa.int64()).fill_null(0).to_numpy(), known
    if not pa.types.is_floating(column.type):
        return np.zeros(len(column), np.int64), np.zeros(len(column), bool)
    numbers = column.cast(pa.float64()).fill_null(0).to_numpy()
    bits = np.abs(numbers).view(np.int64)  # The bits of positive floats sort as the floats do.
    return np.where(numbers < 0, -bits, bits), known


def step_keys(batch: Episodes) -> Array:
    """For each row, a hash of its id and `t`."""
    return combined(np.repeat(hash_ids(batch.id_column), batch.lengths), batch.t)


def step_digests(steps: pa.RecordBatch, spec: Spec) -> Array:
    """For each row, a hash of its compared values. A column that is absent counts as unknown."""
    digests = np.zeros(len(steps), np.uint64)
    for name in COMPARED:
        column, space = steps[name] if name in steps.schema.names else pa.nulls(len(steps)), spec.space(name)
        values = np.zeros(len(steps), np.uint64)
        if column.null_count < len(column):
            arrays = leaves(decode(column, space and undeclared(space)))
            values = combined(values, *map(row_hashes, arrays)) * is_known(column)
        digests = combined(digests, values)
    return digests


def row_hashes(values: Array) -> Array:
    values = np.ma.getdata(values)
    if values.dtype == object:
        return hash_ids(pa.array(values, pa.string()).fill_null(""))
    cells = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
    words = np.pad(cells, ((0, 0), (0, -cells.shape[1] % 8))).view(np.uint64)
    return np.asarray(mix(words ^ combined(np.arange(words.shape[1]))).sum(axis=1))
