"""One of RLlib's row files: its ids and end flags, and its rows as Episodes."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import BATCH_BYTES, Ending, Episodes, build_episodes
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.transitions import row_endings
from rollbeam.errors import DataError
from rollbeam.io.formats.numbering import Runs
from rollbeam.io.formats.parquet_files import open_parquet
from rollbeam.io.formats.rllib.columns import CellError, decode_column, decoded_row_bytes
from rollbeam.io.storage import Location

REQUIRED = ("eps_id", "obs", "actions")
_FLAGS = ("terminateds", "truncateds", "dones")


class Stretch(NamedTuple):
    """Rows `start:stop` of a file."""

    location: Location
    start: int
    stop: int


class Rows(NamedTuple):
    """Stored rows, not yet decoded, and the stretches that they came from."""

    batch: pa.RecordBatch
    stretches: list[Stretch]

    def place(self, row: int) -> str:
        for location, start, stop in self.stretches:
            if row < stop - start:
                return f"{location}, row {start + row}"
            row -= stop - start
        raise IndexError(row)


def read_runs(location: Location) -> Runs:
    with open_parquet(location) as file:
        names = file.schema_arrow.names
        if not file.metadata.num_rows:
            return Runs.concat([])
        if absent := [name for name in REQUIRED if name not in names]:
            raise DataError(
                f"{location}: there is no {absent[0]!r} column, so this is not one of RLlib's row files. "
                "Move it out of the source."
            )
        wanted = [name for name in ("eps_id", *_FLAGS) if name in names]
        runs, start = [], 0
        for batch in file.iter_batches(1 << 18, columns=wanted, use_threads=False):
            if batch["eps_id"].null_count:
                row = start + pc.index(batch["eps_id"].is_null(), True).as_py()
                raise DataError(f"{location}, row {row}: eps_id is empty. Fill it in or remove the row.")
            runs.append(Runs.of_rows(batch["eps_id"].cast(pa.string()), _endings(batch)))
            start += len(batch)
    return Runs.concat(runs)


def _endings(batch: pa.RecordBatch) -> Array:
    flags = {name: batch[name].cast(pa.bool_()) for name in _FLAGS if name in batch.schema.names}
    never = pa.array(np.zeros(len(batch), bool))
    endings = row_endings(flags.get("terminateds", never), flags.get("truncateds", never))
    if "dones" in flags:
        done = flags["dones"].fill_null(False).to_numpy(zero_copy_only=False)
        endings[done & (endings == Ending.OPEN)] = Ending.UNKNOWN
    return endings


def read_stretches(stretches: Iterable[Stretch]) -> Iterator[Rows]:
    """The rows in order, a few MB at a time once decoded. Small files are put together."""
    held: list[Rows] = []
    held_rows = most_rows = 0
    for stretch in stretches:
        for rows, most in _read_stretch(stretch, held[0].batch.schema if held else None, most_rows):
            same = held and rows.batch.schema.equals(held[0].batch.schema, check_metadata=True)
            if held and (not same or held_rows + len(rows.batch) > most):
                yield _joined(held)
                held, held_rows = [], 0
            held.append(rows)
            held_rows, most_rows = held_rows + len(rows.batch), most
    if held:
        yield _joined(held)


def _joined(parts: list[Rows]) -> Rows:
    batch = parts[0].batch if len(parts) == 1 else pa.concat_batches([rows.batch for rows in parts])
    return Rows(batch, [stretch for rows in parts for stretch in rows.stretches])


def _read_stretch(stretch: Stretch, schema: pa.Schema | None, most: int) -> Iterator[tuple[Rows, int]]:
    location, start, stop = stretch
    with open_parquet(location) as file:
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        offsets = np.cumsum([0, *sizes])
        if offsets[-1] < stop:
            raise DataError(f"{location}: the file changed while it was being read. Run again.")
        groups = np.flatnonzero((offsets[:-1] < stop) & (offsets[1:] > start)).tolist()
        row = int(offsets[groups[0]])
        if schema is None or not file.schema_arrow.equals(schema, check_metadata=True):
            first = next(file.iter_batches(1, groups, use_threads=False))
            most = max(1, BATCH_BYTES // _row_bytes(Rows(first, [Stretch(location, row, row + 1)])))
        for batch in file.iter_batches(most, groups, use_threads=False):
            low, high = max(start, row), min(stop, row + len(batch))
            if low < high:
                yield Rows(batch.slice(low - row, high - low), [Stretch(location, low, high)]), most
            row += len(batch)
            if row >= stop:
                break


def _row_bytes(first: Rows) -> int:
    total = int(first.batch.nbytes)
    for field, column in zip(first.batch.schema, first.batch.columns, strict=True):
        with _naming(first, field.name):
            total += decoded_row_bytes(field, column)
    return total


@contextlib.contextmanager
def _naming(rows: Rows, column: str) -> Iterator[None]:
    try:
        yield
    except CellError as error:
        raise DataError(f"{rows.place(error.row)}, column {column!r}: {error}") from error


def decoded(rows: Rows, name: str) -> Nest | pa.Array:
    with _naming(rows, name):
        return decode_column(rows.batch.schema.field(name), rows.batch[name])


def to_episodes(rows: Rows, runs: Runs, first_t: Array) -> Episodes:
    """`rows` decoded, with the ids, endings and step numbers that the plan gave them."""
    schema = rows.batch.schema
    kept = [
        field.name
        for field in schema
        if field.name not in ("eps_id", "t", *_FLAGS) and field.type != pa.null()
    ]
    columns = {name: decoded(rows, name) for name in kept}
    for name in ("obs", "new_obs", "actions"):
        if isinstance(columns.get(name), pa.Array):
            columns[name] = _plain(rows, name, columns[name])
    if "action_logp" not in columns and "action_prob" in columns:
        columns["action_logp"] = pc.ln(columns["action_prob"].cast(pa.float64()))
    # RLlib stores a discrete action as int32 or int64 depending on who chose it; Gymnasium's is int64.
    actions = map_nest(
        lambda leaf: leaf.astype(np.int64) if leaf.dtype == np.int32 else leaf, columns.pop("actions")
    )
    try:
        return build_episodes(
            ids=runs.ids,
            lengths=runs.lengths,
            endings=runs.endings,
            first_t=first_t,
            obs=columns.pop("obs"),
            actions=actions,
            rewards=columns.pop("rewards", None),
            new_obs=columns.pop("new_obs", None),
            extras=columns,
            actions_as_logged=any(leaf.dtype.kind == "f" for leaf in leaves(actions)),
        )
    except (DataError, pa.ArrowException) as error:
        raise DataError(f"{rows.place(0)} onwards: {error}") from error


def _plain(rows: Rows, name: str, column: pa.Array) -> Array:
    if column.null_count or pa.types.is_nested(column.type):
        row = max(0, pc.index(column.is_null(), True).as_py())
        raise DataError(
            f"{rows.place(row)} onwards, column {name!r}: values are missing or differ in shape. "
            "Every step needs one of the same shape."
        )
    return np.asarray(column.to_numpy(zero_copy_only=False))
