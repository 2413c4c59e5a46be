"""One of RLlib's row files: its ids and end flags, and its stored rows."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import BATCH_BYTES, Ending
from rollbeam.episodes.columns import is_known
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, option
from rollbeam.io.formats.numbering import EpisodeRuns
from rollbeam.io.formats.parquet_files import open_parquet
from rollbeam.io.formats.rllib.columns import decoded_row_bytes
from rollbeam.io.formats.rllib.recorder import ONE_FORMAT
from rollbeam.io.formats.rllib.steps import FLAGS, endings_of
from rollbeam.io.formats.rllib.stretches import Extent, FileRange, first_rows, row_batches
from rollbeam.io.storage import Location

_REQUIRED = ("eps_id", "obs", "actions")
# A row's size is judged by this many, in case the first is damaged.
_SAMPLED_ROWS = 3


class RowFile(NamedTuple):
    runs: EpisodeRuns
    extent: Extent


class StoredRows(NamedTuple):
    """Stored rows, not yet decoded, and the stretches that they came from."""

    batch: pa.RecordBatch
    stretches: list[FileRange]

    def place(self, row: int) -> str:
        for location, start, stop in self.stretches:
            if row < stop - start:
                return f"{location}, row {start + row}"
            row -= stop - start
        raise IndexError(row)


def schema_fault(schema: pa.Schema) -> str | None:
    """Why a file with this schema is not one of RLlib's row files, if it is not."""
    for name in _REQUIRED:
        if name not in schema.names:
            return f"there is no {name!r} column"
    if len(set(schema.names)) < len(schema.names):
        return "two columns have the same name"
    for name in ("eps_id", "rewards", *FLAGS):
        if name in schema.names and pa.types.is_nested(schema.field(name).type):
            return f"column {name!r} holds {schema.field(name).type}, not one value per step"
    return None


def survey_rows(location: Location, *, skips: bool) -> RowFile:
    """Survey one row file.

    With `skips`, a row that has no id is counted with its neighbours, to be rejected when it is read.
    """
    with open_parquet(location) as file:
        extent, runs, start = Extent.of(file), [], 0
        if not extent.rows:
            return RowFile(EpisodeRuns.concat([]), extent)
        if fault := schema_fault(file.schema_arrow):
            if file.schema_arrow.names == ["item"]:
                raise DataError("it holds RLlib's episodes, not its rows", ONE_FORMAT, place=location)
            raise DataError(
                f"{fault}, so this is not one of RLlib's row files",
                f"Move it out of the source, or try {option('format', 'table')}.",
                place=location,
            )
        wanted = [name for name in ("eps_id", *FLAGS) if name in file.schema_arrow.names]
        for batch in file.iter_batches(1 << 18, columns=wanted, use_threads=False):
            flags = {name: _flags(batch[name]) for name in wanted[1:]}
            ids, endings = batch["eps_id"].cast(pa.string()), endings_of(flags, len(batch))
            ids.validate(full=True)
            if ids.null_count and not skips:
                row = start + pc.index(ids.is_null(), True).as_py()
                raise DataError(
                    "eps_id is empty", "Fill it in or remove the row.", place=f"{location}, row {row}"
                )
            runs.append(EpisodeRuns.of_rows(_filled(ids, endings, f"{location} {start}"), endings))
            start += len(batch)
    if start != extent.rows:
        raise DataError(
            f"the footer counts {extent.rows} rows, not {start}", "Restore the file.", place=location
        )
    return RowFile(EpisodeRuns.concat(runs), extent)


def _flags(column: pa.Array) -> Array:
    return np.asarray(column.cast(pa.bool_()).fill_null(False).to_numpy(zero_copy_only=False))


def _filled(ids: pa.Array, endings: Array, unique: str) -> pa.Array:
    """A missing id is that of the nearest row with no end between them."""
    if not ids.null_count:
        return ids
    ended = endings != Ending.OPEN
    ends_before = np.cumsum(ended) - ended
    where_known = pa.array(ends_before, mask=~is_known(ids))
    candidates = [
        pc.if_else(pc.equal(fill(where_known), ends_before), fill(ids), None)
        for fill in (pc.fill_null_forward, pc.fill_null_backward)
    ]
    own = pc.binary_join_element_wise(unique, pa.array(ends_before).cast(pa.string()), " ")
    return pc.coalesce(*candidates, own)


def read_stretches(
    stretches: Iterable[FileRange], reject: Callable[[DataError], None] | None = None
) -> Iterator[StoredRows]:
    """The rows in order, a few MB at a time once decoded. Small files are put together.

    With `reject`, a file that cannot be read is passed to it, and the next one follows.
    """
    held: list[StoredRows] = []
    held_rows = most_rows = 0
    for stretch in stretches:
        try:
            for rows, most in _read_stretch(stretch, held[0].batch.schema if held else None, most_rows):
                same = held and rows.batch.schema.equals(held[0].batch.schema, check_metadata=True)
                if held and (not same or held_rows + len(rows.batch) > most):
                    yield _joined(held)
                    held, held_rows = [], 0
                held.append(rows)
                held_rows, most_rows = held_rows + len(rows.batch), most
        except DataError as error:
            if reject is None:
                raise
            reject(error)
    if held:
        yield _joined(held)


def _joined(parts: list[StoredRows]) -> StoredRows:
    batch = parts[0].batch if len(parts) == 1 else pa.concat_batches([rows.batch for rows in parts])
    return StoredRows(batch, [stretch for rows in parts for stretch in rows.stretches])


def _read_stretch(
    stretch: FileRange, schema: pa.Schema | None, most: int
) -> Iterator[tuple[StoredRows, int]]:
    with open_parquet(stretch.location) as file:
        if schema is None or not file.schema_arrow.equals(schema, check_metadata=True):
            first = first_rows(file, _SAMPLED_ROWS)
            most = max(1, BATCH_BYTES // _row_bytes(first)) if first else 1
        for row, batch in row_batches(file, stretch, most):
            yield StoredRows(batch, [FileRange(stretch.location, row, row + len(batch))]), most


def _row_bytes(first: pa.RecordBatch) -> int:
    total = int(first.nbytes) // len(first) + 1
    for field, column in zip(first.schema, first.columns, strict=True):
        for row in range(len(first)):
            with contextlib.suppress(DataError):  # Reported when the row is decoded.
                total += decoded_row_bytes(field, column[row:])
                break
    return total
