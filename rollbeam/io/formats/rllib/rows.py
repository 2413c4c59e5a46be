"""Reading RLlib's row files, in the order of folders, files and rows, and dropping rows written twice.

By default it never empties its buffer, so each write begins with all of the one before. Stopping it twice
writes the tail twice. Either way the repeat is a whole earlier write at the start of a later one.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import BATCH_BYTES, Ending, Episodes
from rollbeam.episodes.columns import is_known
from rollbeam.episodes.infos import encode_info
from rollbeam.episodes.nests import Array, Nest, leaves
from rollbeam.errors import DataError, option
from rollbeam.io.formats.parquet_files import open_parquet, parquet_files
from rollbeam.io.formats.rllib import cells
from rollbeam.io.formats.rllib.columns import (
    EXPORTED_MARK,
    decode_column,
    decoded_row_bytes,
    is_pickled,
    python_values,
    without_nulls,
)
from rollbeam.io.formats.rllib.files import (
    ONE_FORMAT,
    Extent,
    FileRange,
    Flushed,
    RecordedFormat,
    by_write,
    first_rows,
    in_tasks,
    named_fingerprint,
    report_abandoned,
    report_missing_blocks,
    row_batches,
    worker_and_counter,
)
from rollbeam.io.formats.rllib.steps import (
    FLAGS,
    Columns,
    Numbered,
    endings_of,
    in_column,
    malformed,
    salvaged,
    take,
    to_episodes,
)
from rollbeam.io.formats.rllib.writers import RllibRowsWriter
from rollbeam.io.sources.contract import History, Notes, Part, Source, Survey, Task, is_number, skippable
from rollbeam.io.steps.numbering import EpisodeRuns, StepCounter
from rollbeam.io.storage.location import Location

_REQUIRED = ("eps_id", "obs", "actions")
# A row's size is judged by this many, in case the first is damaged.
_SAMPLED_ROWS = 3
TASK_BYTES = 32 << 20
# Names that RLlib never gives these columns. A file that has one is a plain table.
_STEP_NAMES = {"t", "step", "steps", "timestep", "time_step", "step_id", "step_idx", "step_index"}
_OTHER_NAMES = {
    ("rewards",): {"reward", "rew", "r"},
    ("new_obs",): {"next_obs", "next_observation", "next_observations", "next_state", "obs_next"},
    FLAGS: {"done", "terminal", "terminals", "terminated", "truncated", "is_terminal", "is_last"},
}


def decode_rows(batch: pa.RecordBatch) -> Columns:
    for name in ("eps_id", "obs", "actions"):
        if batch[name].null_count:
            raise DataError(f"{name} is empty", "Fill it in.")
    columns = Columns()
    with in_column("obs"):
        _put_both_observations(batch, columns)
    for field, column in zip(batch.schema, batch.columns, strict=True):
        name = field.name
        if name in ("eps_id", "t", *FLAGS, *columns.values):
            continue
        if column.null_count == len(column) and not is_number(field.type):
            continue  # Its decoded type cannot be known.
        with in_column(name):
            if name == "infos":
                columns.put(name, _infos(field, column))
                continue
            values = decode_column(field, column.drop_null())
            if not isinstance(values, pa.Array):
                columns.put(name, values, is_known(column))
            elif name in ("obs", "new_obs", "actions"):
                columns.put(name, _plain(values), is_known(column))
            else:
                column.validate(full=True)
                columns.put(name, column)
    return columns


def _put_both_observations(batch: pa.RecordBatch, columns: Columns) -> None:
    """A pickled `new_obs` is usually the same cell as the next `obs`, and is then not decoded again."""
    if "new_obs" not in batch.schema.names:
        return
    field, obs, new_obs = batch.schema.field("obs"), batch["obs"], batch["new_obs"]
    alike = field.equals(batch.schema.field("new_obs").with_name("obs"), check_metadata=True)
    if not alike or isinstance(obs, pa.DictionaryArray | pa.ExtensionArray) or not is_pickled(field, obs):
        return
    follows = pc.equal(new_obs[:-1], obs[1:]).fill_null(False).to_numpy(zero_copy_only=False)
    known = is_known(new_obs)
    own = np.flatnonzero(known & ~np.append(follows, False))
    try:
        values = decode_column(field, pa.concat_arrays([obs, new_obs.take(own)]))
    except DataError:
        if len(batch) > 1:
            raise
        return  # Decoding them apart tells which column is at fault.
    rows = np.where(known, np.arange(1, len(obs) + 1), 0)
    rows[own] = len(obs) + np.arange(len(own))
    columns.put("obs", take(values, slice(len(obs))))
    columns.put("new_obs", take(values, rows))
    columns.missing["new_obs"] = ~known


def _plain(column: pa.Array) -> Nest:
    if pa.types.is_nested(column.type):
        raise DataError("values are missing or differ in shape", "Every step needs one of the same shape.")
    values: Array = column.to_numpy(zero_copy_only=False)
    return values


def _infos(field: pa.Field, column: pa.Array) -> pa.Array:
    infos = python_values(field, column)
    if pa.types.is_struct(field.type):
        infos = list(map(without_nulls, infos))
    return pa.array(map(info_text, infos), pa.string())


def info_text(info: Any) -> str | None:
    """A step's info as our JSON. Text that is JSON already stays as it is."""
    if info is None:
        return None
    if cells.is_packed(info):
        info = cells.unpack(info)
    elif isinstance(info, str):
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(info, parse_constant=int)  # `int` refuses NaN, which strict JSON lacks.
            return info
        with contextlib.suppress(ValueError, RecursionError):
            info = json.loads(info)
    return "{}" if isinstance(info, dict) and not info else encode_info(info)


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
                raise skippable(DataError("eps_id is empty", "Fill it in.", place=f"{location}, row {row}"))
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


@dataclass(frozen=True)
class Write:
    """The surveys of a write's files in order. Each survey's detail is a `RowFile`."""

    files: list[Survey]
    runs: EpisodeRuns

    def stretches(self, start: int, stop: int) -> Iterator[FileRange]:
        offset = 0
        for survey in self.files:
            low, high = max(start - offset, 0), min(stop - offset, survey.detail.extent.rows)
            if low < high:
                yield FileRange(survey.part.location, low, high)
            offset += survey.detail.extent.rows

    def value(self, row: int, column: str) -> Nest:
        rows = next(read_stretches(self.stretches(row, row + 1)))
        return _decoded(rows.batch, column) if column in rows.batch.schema.names else None


def group_writes(surveys: Sequence[Survey]) -> Iterator[Write]:
    for files in by_write(surveys):
        yield Write(files, EpisodeRuns.concat([survey.detail.runs for survey in files]))


class RepeatFinder:
    """Shown each write in order, says how many of its first rows repeat an earlier write."""

    def __init__(self) -> None:
        self._latest: dict[str, Write] = {}  # By the episode of its first row.

    def repeated_rows(self, write: Write) -> int:
        if not write.runs.rows:
            return 0
        first_id = write.runs.ids[0].as_py()
        earlier, self._latest[first_id] = self._latest.get(first_id), write
        if earlier is None:
            return 0
        shared = min(earlier.runs.rows, write.runs.rows)
        ours, theirs = (side.runs.slice_rows(0, shared) for side in (write, earlier))
        if ours.ids != theirs.ids or not np.array_equal(ours.lengths, theirs.lengths):
            return 0
        no_longer = write.runs.rows <= earlier.runs.rows
        try:
            with malformed():
                repeats = _same_rows(earlier, write, shared) and not (no_longer and _could_loop(earlier))
        except DataError:
            # The damage is reported if those rows are read. Here the ids and ends must decide alone.
            repeats = _ends_or_switches(theirs)
        if not repeats:
            return 0
        if no_longer:
            self._latest[first_id] = earlier
        return shared


def _ends_or_switches(runs: EpisodeRuns) -> bool:
    return len(runs.ids) > 1 or bool(runs.endings[0] != Ending.OPEN)


def _could_loop(write: Write) -> bool:
    """Whether the same rows could honestly come next, as when an agent keeps walking into a wall."""
    if _ends_or_switches(write.runs):
        return False
    last = write.value(write.runs.rows - 1, "new_obs")
    return last is None or _same(last, write.value(0, "obs"))


def _same_rows(left: Write, right: Write, count: int) -> bool:
    ours, theirs = (read_stretches(side.stretches(0, count)) for side in (left, right))
    held: list[StoredRows | None] = [None, None]
    while (one := held[0] or next(ours, None)) and (other := held[1] or next(theirs, None)):
        size = min(len(one.batch), len(other.batch))
        if one.batch.schema.names != other.batch.schema.names:
            return False
        for name in one.batch.schema.names:
            # Equal values can be pickled differently, so stored bytes that differ settle nothing.
            if one.batch[name][:size] != other.batch[name][:size]:
                values = (_decoded(rows.batch[:size], name) for rows in (one, other))
                if not _same(*values):
                    return False
        held = [
            rows._replace(batch=rows.batch[size:]) if size < len(rows.batch) else None
            for rows in (one, other)
        ]
    return True


def _decoded(batch: pa.RecordBatch, name: str) -> Nest:
    return decode_column(batch.schema.field(name), batch[name])


def _same(left: Nest, right: Nest) -> bool:
    def arrays(nest: Nest) -> list[Nest]:
        return [
            leaf.to_numpy(zero_copy_only=False) if isinstance(leaf, pa.Array) else leaf
            for leaf in leaves(nest)
        ]

    def equal(one: Nest, other: Nest) -> bool:
        if one.dtype == object or other.dtype == object:
            return repr(one.tolist()) == repr(other.tolist())
        return np.array_equal(one, other, equal_nan=one.dtype.kind == "f")

    ours, theirs = arrays(left), arrays(right)
    return len(ours) == len(theirs) and all(map(equal, ours, theirs))


class RllibRows(RecordedFormat):
    writer = RllibRowsWriter
    marks_actions = True

    def recognises(self, source: Source) -> bool:
        for entry in parquet_files(source):
            with contextlib.suppress(DataError), open_parquet(entry.location) as file:
                if file.metadata.num_rows:
                    first = None if schema_fault(file.schema_arrow) else first_rows(file)
                    return first is not None and self._is_ours(first, entry.location)
        return False

    def _is_ours(self, first: pa.RecordBatch, location: Location) -> bool:
        if is_pickled(first.schema.field("obs"), first["obs"]):
            return True  # No other format could decode it.
        names = {name.lower() for name in first.schema.names}
        if self.options.mapping:
            return False
        if "t" in names:
            return any(field.metadata == EXPORTED_MARK for field in first.schema)
        if worker_and_counter(location):
            return True
        renamed = any(
            names & {*ours, *others} and not set(ours) & set(first.schema.names)
            for ours, others in _OTHER_NAMES.items()
        )
        as_text = first["obs"].type in (pa.string(), pa.large_string())
        return not (renamed or as_text or names & _STEP_NAMES or _is_episode_per_row(first))

    def survey(self, part: Part) -> Survey:
        found = survey_rows(part.location, skips=self.options.on_error == "skip")
        return Survey(part, named_fingerprint(part), found)

    def plan(self, surveys: Sequence[Survey], history: History, notes: Notes) -> Iterator[Task]:
        report_missing_blocks(surveys, notes)
        ids = pa.concat_arrays([pa.array([], pa.string()), *(survey.detail.runs.ids for survey in surveys)])
        counter = StepCounter(history.open_episodes(ids), "Give each episode an eps_id of its own.")

        def numbered() -> Iterator[tuple[Location, int, tuple[FileRange, Numbered]]]:
            for survey, skipped in _new_rows(surveys, notes):
                location = survey.part.location
                for start, stop, size in survey.detail.extent.cut(skipped, TASK_BYTES):
                    runs = survey.detail.runs.slice_rows(start, stop)
                    first_t = counter.number(runs, location, start)
                    yield location, size, (FileRange(location, start, stop), Numbered(runs, first_t))

        tasks = list(map(_task, in_tasks(numbered(), TASK_BYTES)))
        counter.check_ids()
        yield from tasks

    def read(self, task: Task, notes: Notes) -> Iterator[Episodes]:
        stretches, numbered = task.detail
        shifts: dict[str, int] = {}  # From a file's row numbers to the task's.
        position = 0
        for location, start, stop in stretches:
            shifts[location.url] = position - start
            position += stop - start
        for rows in read_stretches(stretches, functools.partial(self.reject, notes=notes)):
            positions = [np.arange(start, stop) + shifts[at.url] for at, start, stop in rows.stretches]
            yield from self._decode(rows, numbered, np.concatenate(positions), notes)

    def _decode(self, rows: StoredRows, numbered: Numbered, positions: Array, notes: Notes) -> list[Episodes]:
        def decode(chosen: Array) -> Episodes:
            whole = chosen[-1] - chosen[0] + 1 == len(chosen)
            batch = rows.batch.slice(chosen[0], len(chosen)) if whole else rows.batch.take(chosen)
            pieces = numbered.at(positions[chosen])
            return to_episodes(_with_logged_t(pieces, batch), decode_rows(batch), notes).joined()

        def reject(row: int, cause: DataError) -> None:
            self.reject(DataError(cause, place=rows.place(row)), notes)

        return salvaged(len(rows.batch), decode, reject)


def _task(held: list[tuple[FileRange, Numbered]]) -> Task:
    stretches, parts = zip(*held, strict=True)
    # Not `EpisodeRuns.concat`, which would merge runs that each have a first step.
    runs = EpisodeRuns(
        pa.concat_arrays([part.runs.ids for part in parts]),
        np.concatenate([part.runs.lengths for part in parts]),
        np.concatenate([part.runs.endings for part in parts]),
    )
    keys = tuple(dict.fromkeys(stretch.location.url for stretch in stretches))
    return Task(
        keys, runs.rows, (stretches, Numbered(runs, np.concatenate([part.first_t for part in parts])))
    )


def _is_episode_per_row(first: pa.RecordBatch) -> bool:
    """RLlib stores an observation of two axes as a tensor. Lists of lists beside lists are sequences."""
    obs, actions = first["obs"].type, first["actions"].type
    has_scalars = any(name in first.schema.names for name in ("rewards", *FLAGS))
    return (
        not has_scalars
        and pa.types.is_list(obs)
        and pa.types.is_list(actions)
        and (pa.types.is_list(obs.value_type))
    )


def _with_logged_t(pieces: Numbered, batch: pa.RecordBatch) -> Numbered:
    """RLlib writes no `t`, but where someone has added it, it knows better than the order."""
    if "t" not in batch.schema.names:
        return pieces
    logged = batch["t"].cast(pa.int64()).fill_null(-1).to_numpy()
    if (logged < 0).any():
        raise DataError("t is empty or below zero", "Number each episode's steps from 0.")
    runs = pieces.runs
    endings = np.zeros(len(batch), np.uint8)
    endings[np.cumsum(runs.lengths) - 1] = runs.endings
    ids = runs.ids.take(np.repeat(np.arange(len(runs.ids)), runs.lengths))
    return Numbered(EpisodeRuns(ids, np.ones(len(batch), np.int64), endings), logged)


def _new_rows(surveys: Sequence[Survey], notes: Notes) -> Iterator[tuple[Survey, int]]:
    """Each file to convert, and how many of its first rows are repeats."""
    finder, flushed = RepeatFinder(), []
    left_open: dict[str, Survey] = {}  # The new file that holds steps of each unfinished episode.
    converted_ahead = sum(survey.converted for survey in surveys)
    for write in group_writes(surveys):
        repeated = finder.repeated_rows(write)
        runs = write.runs.slice_rows(repeated, write.runs.rows) if repeated else write.runs
        flushed.append(Flushed(write.files, runs))
        for survey in write.files:
            rows = survey.detail.extent.rows
            skipped, repeated = min(repeated, rows), max(0, repeated - rows)
            if survey.converted:
                converted_ahead -= 1
                _check_order(left_open, survey, skipped)
                continue
            if converted_ahead:
                runs = survey.detail.runs.slice_rows(skipped, rows)
                unfinished = runs.ids.filter(pa.array(runs.endings == Ending.OPEN, pa.bool_()))
                left_open.update(dict.fromkeys(unfinished.to_pylist(), survey))
            notes.counts["repeats_dropped"] += skipped
            yield survey, skipped
    report_abandoned(flushed, notes)


def _check_order(left_open: dict[str, Survey], converted: Survey, skipped: int) -> None:
    runs = converted.detail.runs
    for eps_id in runs.slice_rows(skipped, runs.rows).ids.to_pylist() if left_open else ():
        if eps_id in left_open:
            raise DataError(
                f"it holds earlier steps of episode {eps_id} than {converted.part.location}, which is "
                "already converted",
                "Convert into a new dataset.",
                place=left_open[eps_id].part.location,
            )
