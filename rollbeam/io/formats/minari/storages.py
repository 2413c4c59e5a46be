"""Reading Minari's storages: a table for each episode, or one HDF5 file with a group for each."""

import contextlib
import itertools
import math
import mmap
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbeam.episodes.batch import offsets_of
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.spaces import Box, DictOf, Space, Tensor, Text, TupleOf, named_members, row_bytes
from rollbeam.errors import DataError, RollbeamError, describe, option, temporary_space
from rollbeam.io.formats import flat
from rollbeam.io.formats.flat import infos_column
from rollbeam.io.formats.hdf5 import Group, Hdf5Array, open_hdf5, per_row
from rollbeam.io.formats.isolation import made_progress
from rollbeam.io.formats.minari import steps
from rollbeam.io.formats.minari.ordering import CHUNK_ROWS, Chunk, time_order
from rollbeam.io.formats.minari.steps import EpisodeShare
from rollbeam.io.formats.parquet_files import open_parquet
from rollbeam.io.limits import MAX_CELL_BYTES, check_nesting, check_size
from rollbeam.io.sources.contract import CutShort, Notes, is_number, located, open_source, some
from rollbeam.io.storage.location import Entry, Location

_MAGIC = {".arrow": b"ARROW1", ".parquet": b"PAR1"}
_READ_WHOLE_BYTES = 64 << 20
_WIDEST_TRACE = 1024
FILE_NAME = "main_data.hdf5"
_EPISODE = re.compile(r"episode_(0|[1-9][0-9]{0,17})")
# Opening every episode would take as long as converting it, and on one worker.
_SAMPLED_EPISODES = 64
# Opening an episode takes about as long as reading this much.
_EPISODE_COST = 64 << 10


class _Run(NamedTuple):
    """Rows that can be read without those before them. `chunk` numbers their row group or record batch."""

    chunk: int
    rows: int
    batches: Callable[[], Iterator[pa.RecordBatch]]


def check_complete(entry: Entry) -> None:
    magic = _MAGIC["." + entry.location.name.rpartition(".")[2]]
    with open_source(entry.location) as opened:
        begins = opened.read(len(magic))
        opened.seek(max(len(magic), entry.size - len(magic)))
        if magic.startswith(begins) and opened.read() != magic:
            raise CutShort(
                "the file is cut short, with no footer", "Restore it from a copy.", place=entry.location
            )


def can_share(files: Sequence[Entry]) -> bool:
    """Whether several tasks may read one episode. Each would have to download a remote arrow file whole."""
    return files[0].location.is_local or files[0].location.name.endswith(".parquet")


@contextlib.contextmanager
def _runs(files: Sequence[Entry], spaces: tuple[Space, Space]) -> Iterator[list[_Run]]:
    """An episode's rows as they are stored. What a damaged table raises in the block becomes a DataError."""
    try:
        with contextlib.ExitStack() as cleanup:
            decoded_bytes, runs = sum(map(row_bytes, spaces)), list[_Run]()
            for entry in files:
                if entry.location.name.endswith(".arrow"):
                    runs += _arrow_runs(entry, decoded_bytes)
                else:
                    runs += _parquet_runs(cleanup.enter_context(open_parquet(entry.location)), decoded_bytes)
            yield runs
    except RollbeamError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise DataError(
            f"the table is not readable ({describe(error)})", "Restore it from a copy."
        ) from error


def _batches(runs: Iterable[_Run], notes: Notes) -> Iterator[pa.RecordBatch]:
    for batch in (batch for run in runs for batch in run.batches() if len(batch)):
        made_progress()
        batch.validate(full=True)
        steps.check_columns(batch.schema.names, notes)
        yield batch


def chunk_order(entry: Entry, spaces: tuple[Space, Space], notes: Notes) -> Iterator[tuple[int, ...] | None]:
    """Yields the `time_order` of a table's chunks, which is empty if they are not of Minari's making."""
    with _runs([entry], spaces) as runs:
        chunks = {number: list(own) for number, own in itertools.groupby(runs, lambda run: run.chunk)}
        sizes = sorted(sum(run.rows for run in own) for own in chunks.values())
        if set(sizes[1:]) != {CHUNK_ROWS}:
            yield ()
            return
        found = [
            Chunk.of((_traces(batch), _flags(batch)) for batch in _batches(own, notes))
            for own in chunks.values()
        ]
        order, numbers = time_order(found), list(chunks)
        yield order and tuple(numbers[position] for position in order)


def _traces(rows: pa.RecordBatch) -> Array:
    """The numbers of each row's observation and info that may show which row comes next. Images do not."""

    def numbers(column: pa.Array) -> Iterator[Array]:
        kind = column.type
        if pa.types.is_struct(kind):
            yield from itertools.chain.from_iterable(map(numbers, column.flatten()))
        elif pa.types.is_fixed_size_list(kind) and kind.list_size <= _WIDEST_TRACE and not column.null_count:
            yield from (each.reshape(len(rows), -1) for each in numbers(column.flatten()))
        elif is_number(kind):
            yield column.to_numpy(zero_copy_only=False).astype(float)[:, None]

    names = [name for name in ("observations", "infos") if name in rows.schema.names]
    return np.hstack([np.empty((len(rows), 0)), *(each for name in names for each in numbers(rows[name]))])


def _flags(rows: pa.RecordBatch) -> Array:
    """Per row, whether an end flag is set."""
    terminated, truncated = (
        flat.as_flags(steps.one_array(_values(rows[name], name), name), name, 0) for name in steps.COLUMNS[3:]
    )
    return np.asarray(terminated | truncated)


def windows(
    files: Sequence[Entry], share: steps.EpisodeShare, with_infos: bool, notes: Notes
) -> Iterator[steps.Window]:
    """An episode can span record batches and files, and a step needs the row after its own."""
    with _runs(files, share.spaces) as runs:
        if ranks := {chunk: rank for rank, chunk in enumerate(share.order)}:
            runs.sort(key=lambda run: ranks[run.chunk])
        first, last = share.of(len(runs))
        offsets = offsets_of([run.rows for run in runs]).tolist()
        first_t, stop, held = offsets[first], min(offsets[last], offsets[-1] - 1), None
        batches, is_single = _batches(runs[first : last + 1], notes), offsets[-1] == 1 and first < last
        while first_t < stop or is_single:
            if (batch := next(batches, None)) is None:
                raise ValueError("it has fewer rows than its footer says")
            rows = (batch if held is None else pa.concat_batches([held, batch]))[: stop - first_t + 1]
            held, next_t = rows[-1:], first_t + len(rows) - 1
            is_last = next_t == offsets[-1] - 1
            if is_last and _ends_on_a_step(rows, share.steps == offsets[-1]):
                yield _window(rows, first_t, True, with_infos, has_final=False)
                return
            if next_t > first_t:
                yield _window(rows, first_t, is_last, with_infos)
            first_t, is_single = next_t, False
        if offsets[-1] < 2:
            notes.warn(steps.NO_STEPS)


def _ends_on_a_step(rows: pa.RecordBatch, is_counted: bool) -> bool:
    """Whether a table's last row is a step, where Minari has the final observation and padding."""
    *before, own = _flags(rows[-2:])
    return not any(before) and (own or is_counted)


def _window(
    rows: pa.RecordBatch, first_t: int, is_last: bool, with_infos: bool, has_final: bool = True
) -> steps.Window:
    count = len(rows) - has_final
    seen = (
        rows["observations"]
        if has_final
        else pa.concat_arrays([rows["observations"], rows["observations"][-1:]])
    )
    stored = {
        name: _values(seen if name == "observations" else rows[name][:count], name) for name in steps.COLUMNS
    }
    infos = None
    if with_infos and "infos" in rows.schema.names and len(rows) > 1:  # The first entry is the reset's.
        infos = infos_column(_info(rows["infos"][1:], rows.schema.field("infos")), len(rows) - 1)
    if infos is not None and not has_final:
        infos = pa.concat_arrays([infos, pa.nulls(1, infos.type)])
    return steps.Window(first_t, is_last, stored, infos, has_final)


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
            yield _Run(number, group.num_rows, partial(file.iter_batches, size, [number], use_threads=False))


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
            yield _Run(number, min(size, len(batch) - start), partial(copy, number, start, size))


def _mapped(opened: IO[bytes], entry: Entry) -> mmap.mmap:
    with temporary_space(f"map a local copy of {entry.location}"), contextlib.ExitStack() as cleanup:
        if not entry.location.is_local:
            remote, opened = opened, cleanup.enter_context(tempfile.TemporaryFile())
            while block := remote.read(8 << 20):
                opened.write(block)
                made_progress()
            opened.flush()
        return mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)


class Episode:
    """An episode's arrays, checked against each other."""

    def __init__(self, root: Group, number: int, notes: Notes, with_infos: bool = True) -> None:
        group = root.member(f"episode_{number}")
        if not isinstance(group, Group):
            raise DataError("it is an array, not a group", "Restore the dataset from a copy.")
        steps.check_columns(names := group.names(), notes)
        self.trees = {name: group.tree(name) for name in steps.COLUMNS}
        self.steps: int = next((column.rows for column in leaves(self.trees["rewards"])), 0)
        self._has_final = {column.rows for column in leaves(self.trees["observations"])} != {self.steps}
        for name, tree in self.trees.items():
            for column in leaves(tree):
                if column.rows != (expected := self.steps + (name == "observations" and self._has_final)):
                    raise DataError(
                        f"{self.steps} rewards need {expected} {name}, but {column.path} has {column.rows}",
                        "Correct the episode.",
                    )
        if not self.steps:
            notes.warn(steps.NO_STEPS)
        self._infos = None
        if with_infos and "infos" in names:
            left_out: list[str] = []
            self._infos = per_row(group.tree("infos"), (self.steps, self.steps + 1), left_out)
            for path in left_out:
                notes.warn(f"Left out, as not one number, array or text per step: {path.partition('/')[2]}.")

    def row_bytes(self, spaces: tuple[Space, ...]) -> int:
        """Stored and decoded."""
        stored = sum(column.measured_row_bytes() for column in leaves((self.trees, self._infos or {})))
        check_size(stored, MAX_CELL_BYTES, "one step")
        return int(stored) + sum(map(row_bytes, spaces))

    def windows(self, share: EpisodeShare) -> Iterator[steps.Window]:
        first, last = share.of(self.steps)
        size = flat.rows_in(self.row_bytes(share.spaces))
        for start in range(first, last, size):
            stop = min(start + size, last)
            stored = {
                name: map_nest(
                    partial(_seen if name == "observations" else Hdf5Array.read, start=start, stop=stop), tree
                )
                for name, tree in self.trees.items()
            }
            infos = self._infos and map_nest(partial(self._read_info, start, stop), self._infos)
            texts = None if infos is None else infos_column(infos, stop - start)
            yield steps.Window(start, stop == self.steps, stored, texts, self._has_final or stop < self.steps)

    def _read_info(self, start: int, stop: int, column: Hdf5Array) -> Nest:
        from_reset = column.rows - self.steps  # With one entry too many, the first is the reset's.
        return column.read(start + from_reset, stop + from_reset)


def _seen(column: Hdf5Array, start: int, stop: int) -> Array:
    """These steps' observations and the next, for which the last stands in if there is none."""
    values: Array = column.read(start, min(stop + 1, column.rows))
    return values if stop < column.rows else np.concatenate([values, values[-1:]])


def shares(location: Location, task_bytes: int, notes: Notes) -> Iterator[EpisodeShare]:
    """The file's episodes, in order, as tasks of about equal size."""
    beside = location.parent / steps.FILE_NAME
    document = steps.read_json(beside)
    with located(beside):
        declared = None if document is None else steps.parse_metadata(document)
    with located(location), open_hdf5(location) as root:
        # Up to Minari 0.4, the metadata is in the file.
        declared = declared or steps.parse_metadata({key: root.attribute(key) for key in steps.KEYS})
        names = root.names()
        numbers = sorted(int(match[1]) for name in names if (match := _EPISODE.fullmatch(name)))
        if len(numbers) < len(names):
            others = [name for name in names if not _EPISODE.fullmatch(name)]
            if not numbers:
                raise DataError(
                    "there are no episode groups", f"Name the file's format with {option('format')}."
                )
            notes.warn(f"{location}: left out, as not episodes: {some(others, 8)}.")
        if warning := declared.disagreement(len(numbers)):
            notes.warn(f"{location}: {warning}")
        if not numbers:
            notes.warn(f"{location} has no episodes.")
            return
        spaces, costs = _sampled(root, numbers, declared, notes)
    mean = sum(costs.values()) // len(costs)
    together: list[int] = []
    size = 0
    for number in numbers:
        cost = costs.get(number, mean)
        if together and size + cost > task_bytes:
            yield EpisodeShare(tuple(together), spaces)
            together, size = [], 0
        if (count := 1 + cost // task_bytes) > 1:
            yield from (EpisodeShare((number,), spaces, index, count) for index in range(count))
        else:
            together.append(number)
            size += cost
    if together:
        yield EpisodeShare(tuple(together), spaces)


def _sampled(
    root: Group, numbers: list[int], declared: steps.Metadata, notes: Notes
) -> tuple[tuple[Space, Space], dict[int, int]]:
    """The spaces that the stored arrays fit, and some episodes' sizes."""
    observations, actions = declared.observations, declared.actions
    costs, problem = {}, None
    for number in numbers[:: 1 + (len(numbers) - 1) // _SAMPLED_EPISODES]:
        try:
            with located(f"episode {number}"):
                episode = Episode(root, number, Notes())
                observations = _fitting(observations, episode.trees["observations"], notes)
                actions = _fitting(actions, episode.trees["actions"], notes)
                costs[number] = _EPISODE_COST + episode.steps * episode.row_bytes((observations, actions))
        except DataError as error:  # Reading will report it, and may skip just this episode.
            problem = problem or error
    if observations is None or actions is None:
        raise problem or AssertionError("an episode that opens gives both spaces")
    return (observations, actions), costs or {numbers[0]: _EPISODE_COST}


def _fitting(space: Space | None, tree: Nest, notes: Notes) -> Space:
    """`space`, with wider floats where the arrays have them: Minari stores what it is given, uncast."""
    if space is None:
        return _undeclared(tree)
    if isinstance(space, DictOf | TupleOf) and isinstance(tree, dict):
        members = {
            key: _fitting(member, tree.get(steps.stored_name(space, key, tree)), notes)
            for key, member in named_members(space)
        }
        return (
            DictOf(tuple(members.items())) if isinstance(space, DictOf) else TupleOf(tuple(members.values()))
        )
    has_floats = isinstance(tree, Hdf5Array) and tree.dtype.kind == "f"
    if isinstance(space, Box) and has_floats and not np.can_cast(tree.dtype, space.dtype):
        wider = np.promote_types(tree.dtype, space.dtype).name
        notes.warn(
            f"The Minari dataset declares {space.dtype} for {tree.path.partition('/')[2]} but stores "
            f"{tree.dtype.name}. The space is widened to {wider}, so that no value is rounded."
        )
        return replace(space, dtype=wider)
    return space


def _undeclared(tree: Nest) -> Space:
    if isinstance(tree, dict):
        positions = [f"_index_{position}" for position in range(len(tree))]
        if tree and tree.keys() == set(positions):
            return TupleOf(tuple(_undeclared(tree[name]) for name in positions))
        return DictOf(tuple((key, _undeclared(member)) for key, member in tree.items()))
    if tree.is_text:
        return Text()
    if not tree.is_numbers:
        raise DataError(f"{tree.path} cannot be read without its space", f"Restore {steps.FILE_NAME}.")
    return Tensor(tree.dtype.name, tree.shape)
