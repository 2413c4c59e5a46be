"""Minari's arrow and parquet storages: a table per episode, whose last row has the final observation."""

import contextlib
import math
import mmap
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbeam.episodes.batch import offsets_of
from rollbeam.episodes.nests import Nest
from rollbeam.episodes.spaces import row_bytes
from rollbeam.errors import DataError, RollbeamError, StorageError, describe
from rollbeam.io.formats import flat
from rollbeam.io.formats.arrow_types import is_number
from rollbeam.io.formats.contract import CutShort, Notes, open_source
from rollbeam.io.formats.info_columns import infos_column
from rollbeam.io.formats.isolation import made_progress
from rollbeam.io.formats.minari import steps
from rollbeam.io.formats.parquet_files import open_parquet
from rollbeam.io.limits import MAX_CELL_BYTES, check_nesting, check_size
from rollbeam.io.storage import Entry

_MAGIC = {".arrow": b"ARROW1", ".parquet": b"PAR1"}
_READ_WHOLE_BYTES = 64 << 20


class _Run(NamedTuple):
    """Rows that can be read without those before them."""

    rows: int
    batches: Callable[[], Iterator[pa.RecordBatch]]


def check_complete(entry: Entry) -> None:
    magic = _MAGIC["." + entry.location.name.rpartition(".")[2]]
    with open_source(entry.location) as opened:
        begins = opened.read(len(magic))
        opened.seek(max(len(magic), entry.size - len(magic)))
        if magic.startswith(begins) and opened.read() != magic:
            raise CutShort(
                "the file is cut short, with no footer", "Restore it or remove it.", place=entry.location
            )


def can_share(files: Sequence[Entry]) -> bool:
    """Whether several tasks may read one episode. Each would have to download a remote arrow file whole."""
    return files[0].location.is_local or files[0].location.name.endswith(".parquet")


def windows(
    files: Sequence[Entry], share: steps.EpisodeShare, with_infos: bool, notes: Notes
) -> Iterator[steps.Window]:
    """An episode can span record batches and files, and a step needs the row after its own."""
    try:
        with contextlib.ExitStack() as cleanup:
            decoded_bytes, runs = sum(map(row_bytes, share.spaces)), list[_Run]()
            for entry in files:
                if entry.location.name.endswith(".arrow"):
                    runs += _arrow_runs(entry, decoded_bytes)
                else:
                    runs += _parquet_runs(cleanup.enter_context(open_parquet(entry.location)), decoded_bytes)
            first, last = share.of(len(runs))
            offsets = offsets_of([run.rows for run in runs]).tolist()
            first_t, stop, held = offsets[first], min(offsets[last], offsets[-1] - 1), None
            batches = (batch for run in runs[first : last + 1] for batch in run.batches() if len(batch))
            while first_t < stop:
                if (batch := next(batches, None)) is None:
                    raise ValueError("it has fewer rows than its footer says")
                batch.validate(full=True)
                steps.check_columns(batch.schema.names, notes)
                rows = (batch if held is None else pa.concat_batches([held, batch]))[: stop - first_t + 1]
                held, next_t = rows[-1:], first_t + len(rows) - 1
                if next_t > first_t:
                    yield _window(rows, first_t, next_t == offsets[-1] - 1, with_infos)
                first_t = next_t
            if offsets[-1] < 2:
                notes.warn(steps.NO_STEPS)
    except RollbeamError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise DataError(
            f"the table is not readable ({describe(error)})", "Restore it from a copy, or remove it."
        ) from error


def _window(rows: pa.RecordBatch, first_t: int, is_last: bool, with_infos: bool) -> steps.Window:
    count = len(rows) - 1
    stored = {
        name: _values(rows[name] if name == "observations" else rows[name][:count], name)
        for name in steps.COLUMNS
    }
    infos = None
    if with_infos and "infos" in rows.schema.names:  # The first entry is the reset's.
        infos = infos_column(_info(rows["infos"][1:], rows.schema.field("infos")), count)
    return steps.Window(first_t, is_last, stored, infos)


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_fixed_size_list(kind) or pa.types.is_list(kind) or pa.types.is_large_list(kind))


def _values(column: pa.Array, name: str) -> Nest:
    if column.null_count:
        raise DataError(f"{name} has an empty cell", "Restore the dataset from a copy.")
    if pa.types.is_struct(column.type):
        members = zip(column.type.names, column.flatten(), strict=True)
        return {key: _values(member, f"{name}.{key}") for key, member in members}
    if not _is_list(column.type):
        return column.to_numpy(zero_copy_only=False)
    values = _values(column.flatten(), name)
    uneven = not pa.types.is_fixed_size_list(column.type) and len(column.value_lengths().unique()) > 1
    if uneven or isinstance(values, dict):
        raise DataError(f"{name} has cells of different shapes", "Correct the data or its space.")
    return values.reshape(len(column), len(values) // len(column), *values.shape[1:])


def _info(column: pa.Array, field: pa.Field) -> Nest:
    kind = column.type
    if pa.types.is_struct(kind) and not column.null_count:
        return {
            inner.name: _info(member, inner) for inner, member in zip(kind, column.flatten(), strict=True)
        }
    is_array = pa.types.is_fixed_size_list(kind)
    items = column.flatten() if is_array else column
    if not is_number(items.type) or column.null_count or items.null_count:
        return np.fromiter(column.to_pylist(), object, len(column))
    shape = [kind.list_size] if is_array else []
    if is_array and (stated := (field.metadata or {}).get(b"shape")) is not None:
        shape = [int(length) for length in stated.split(b",") if length]
    return items.to_numpy(zero_copy_only=False).reshape(len(column), *shape)


def _width(kind: pa.DataType, depth: int = 0) -> int:
    """The bytes that the type alone says a value takes."""
    check_nesting(depth)
    if pa.types.is_fixed_size_list(kind):
        return int(kind.list_size * _width(kind.value_type, depth + 1))
    return sum(_width(kind.field(i).type, depth + 1) for i in range(kind.num_fields)) or (
        math.ceil(kind.bit_width / 8) if pa.types.is_primitive(kind) and kind != pa.null() else 8
    )


def _rows_in(schema: pa.Schema, decoded_bytes: int, stored_bytes: int) -> int:
    size = max(_width(pa.struct(schema)), stored_bytes)
    check_size(size, MAX_CELL_BYTES, "one step")
    return flat.rows_in(size + decoded_bytes)


def _parquet_runs(file: pq.ParquetFile, decoded_bytes: int) -> Iterator[_Run]:
    for number in range(file.num_row_groups):
        if (group := file.metadata.row_group(number)).num_rows > 0:
            size = _rows_in(file.schema_arrow, decoded_bytes, group.total_byte_size // group.num_rows)
            yield _Run(group.num_rows, partial(file.iter_batches, size, [number], use_threads=False))


def _arrow_runs(entry: Entry, decoded_bytes: int) -> Iterator[_Run]:
    """Minari puts up to 32,768 steps in a record batch, which for images is gigabytes: hence the mapping."""
    with open_source(entry.location) as opened:
        content = opened.read() if entry.size <= _READ_WHOLE_BYTES else _mapped(opened, entry)
    reader = pa.ipc.open_file(pa.py_buffer(content), options=pa.ipc.IpcReadOptions(use_threads=False))
    # One at a time, since a compressed batch is unpacked whole.
    get_batch = lru_cache(maxsize=1)(reader.get_batch)

    def copy(number: int, start: int, size: int) -> Iterator[pa.RecordBatch]:
        # Checking a mere slice of a struct column would go through all its rows each time.
        rows = pa.concat_batches([get_batch(number).slice(start, size)])
        if isinstance(content, mmap.mmap):
            content.madvise(mmap.MADV_DONTNEED)
        yield rows

    for number in range(reader.num_record_batches):
        made_progress()
        (batch := get_batch(number)).validate()
        size = _rows_in(batch.schema, decoded_bytes, batch.get_total_buffer_size() // max(1, len(batch)))
        for start in range(0, len(batch), size):
            yield _Run(min(size, len(batch) - start), partial(copy, number, start, size))


def _mapped(opened: IO[bytes], entry: Entry) -> mmap.mmap:
    try:
        with contextlib.ExitStack() as cleanup:
            if not entry.location.is_local:
                remote, opened = opened, cleanup.enter_context(tempfile.TemporaryFile())
                while block := remote.read(8 << 20):
                    opened.write(block)
                    made_progress()
                opened.flush()
            return mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise StorageError(
            f"cannot map a local copy ({describe(error)})",
            "Free some space, or set TMPDIR.",
            place=entry.location,
        ) from error
