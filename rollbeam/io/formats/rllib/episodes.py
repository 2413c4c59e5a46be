"""Reading RLlib's episode files. Each cell is a msgpack map that says which steps of an episode it holds."""

import base64
import functools
import hashlib
import io
import itertools
import math
import warnings
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from tokenize import TokenError
from typing import Any, NamedTuple

import msgpack
import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes, offsets_of, spans
from rollbeam.episodes.infos import encode_info
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.spaces import (
    Box,
    DictOf,
    Discrete,
    MultiBinary,
    MultiDiscrete,
    Space,
    Tensor,
    Text,
    TupleOf,
    make_box,
    space_of,
)
from rollbeam.errors import DataError, describe
from rollbeam.io import limits
from rollbeam.io.formats.parquet_files import first_schema, open_parquet
from rollbeam.io.formats.rllib.files import (
    ONE_FORMAT,
    Extent,
    FileRange,
    Flushed,
    RecordedFormat,
    by_write,
    in_tasks,
    named_fingerprint,
    next_steps,
    report_abandoned,
    report_gaps,
    report_missing_blocks,
    row_batches,
)
from rollbeam.io.formats.rllib.pickles import RESTORE, checked_shape
from rollbeam.io.formats.rllib.steps import (
    LAST_STEP,
    Columns,
    Numbered,
    concat_nests,
    decoded,
    in_column,
    malformed,
    salvaged,
    stack,
    take,
    to_episodes,
)
from rollbeam.io.formats.rllib.writers import RllibEpisodesWriter
from rollbeam.io.sources.contract import History, Notes, Part, Source, Survey, Task
from rollbeam.io.steps.numbering import EpisodeRuns
from rollbeam.io.storage.location import Location

# The bounds of one observation. A 4K colour frame of float32 has 100 MB.
MAX_BOUNDS_BYTES = 128 << 20
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}
# Each becomes a Python object. A step has about 30.
MAX_CHUNK_VALUES = 10 * limits.MAX_CELL_ITEMS
_HEADER = ("id_", "t_started", "t", "is_terminated", "is_truncated")
_LABELS = ("agent_id", "module_id", "multi_agent_episode_id")
_MSGPACK_ERRORS = (ValueError, TypeError, msgpack.UnpackException)
State = dict[str, Any]
_COLUMN = "item"
_TASK_BYTES = 32 << 20
# Unpacked, a chunk takes about ten times its stored size.
_DECODED_TOGETHER_BYTES = 2 << 20
_NUMBERS = np.dtype(
    [("row", "i8"), ("first_t", "i8"), ("steps", "i8"), ("ending", "u1"), ("digest", "i8")], align=True
)


def declared_space(stored: Any) -> Space | None:
    """The space that a chunk declares. None if it has none, or one of a kind that has no fixed columns."""
    try:
        return _space(decoded(stored))
    except DataError:
        raise
    except (LookupError, ValueError, TypeError, AttributeError, SyntaxError, TokenError, zlib.error) as error:
        raise DataError(f"the declared space is damaged ({describe(error)[:200]})", RESTORE) from error


def _space(stored: Any) -> Space | None:
    match stored and stored["space"]:
        case "box":
            return _box(stored["dtype"], checked_shape(stored["shape"]), stored["low"], stored["high"])
        case "discrete":
            return Discrete("int64", (), int(stored["n"]), int(stored.get("start", 0)))
        case "multi-discrete":
            nvec = _load_npy(stored["nvec"])
            sizes = tuple(map(int, nvec.ravel().tolist()))
            return MultiDiscrete(_numeric(stored["dtype"]).name, nvec.shape, sizes, (0,) * nvec.size)
        case "multi-binary":
            return MultiBinary("int8", checked_shape(np.atleast_1d(stored["n"]).tolist()))
        case "text":
            charset = "".join(sorted(stored["charset"]))
            return Text(int(stored["min_length"]), int(stored["max_length"]), charset)
        case "tuple":
            parts = [part for part in map(_space, stored["spaces"]) if part is not None]
            return TupleOf(tuple(parts)) if len(parts) == len(stored["spaces"]) else None
        case "dict":
            named = [(str(key), _space(member)) for key, member in stored["spaces"].items()]
            members = tuple((key, member) for key, member in named if member is not None)
            return DictOf(members) if len(members) == len(named) else None
    return None


@functools.lru_cache(maxsize=64)
def _box(dtype: str, shape: tuple[int, ...], low: str, high: str) -> Box:
    bounds = _load_npy(low), _load_npy(high)
    if any(bound.shape not in ((), shape) or np.isnan(bound).any() for bound in bounds):
        raise ValueError(f"the bounds are not numbers of shape {shape}")
    return make_box(_numeric(dtype), shape, *bounds)


def _numeric(name: Any) -> np.dtype[Any]:
    with warnings.catch_warnings(action="ignore"):
        dtype: np.dtype[Any] = np.dtype(name)
    if dtype.kind not in "biuf":
        raise ValueError(f"{dtype} is not a numeric dtype, and is never loaded")
    return dtype


def _load_npy(text: str) -> Array:
    content = zlib.decompressobj().decompress(base64.b64decode(text, validate=True), MAX_BOUNDS_BYTES + 1)
    limits.check_size(len(content), MAX_BOUNDS_BYTES, "the start of a space's bounds")
    stream = io.BytesIO(content)
    with warnings.catch_warnings(action="ignore"):
        shape, fortran, dtype = _HEADER_READERS[np.lib.format.read_magic(stream)](stream)
    flat = np.frombuffer(content, _numeric(dtype), math.prod(checked_shape(shape)), stream.tell())
    return flat.reshape(shape, order="F" if fortran else "C")


def fitted(space: Space | None, values: Nest) -> Space | None:
    """`space` if it describes `values`, which it does not once a connector has reshaped them.

    Environments often declare float32 and return float64. The Box then takes the values' dtype.
    """
    if isinstance(space, DictOf):
        if not isinstance(values, dict) or values.keys() != dict(space.members).keys():
            return None
        named = [(key, fitted(member, values[key])) for key, member in space.members]
        members = tuple((key, member) for key, member in named if member is not None)
        return DictOf(members) if len(members) == len(named) else None
    if isinstance(space, TupleOf):
        if not isinstance(values, tuple) or len(values) != len(space.members):
            return None
        parts = tuple(part for part in map(fitted, space.members, values) if part is not None)
        return TupleOf(parts) if len(parts) == len(values) else None
    found = space_of(values)
    if not isinstance(space, Tensor):
        return space if isinstance(found, Text) else None
    if not isinstance(found, Tensor) or found.shape != space.shape:
        return None
    if values.dtype.kind != "f" or np.can_cast(values.dtype, space.dtype):
        return space
    if isinstance(space, Box) and np.dtype(space.dtype).kind == "f":
        return Box(found.dtype, space.shape, space.low, space.high)
    return None


class Header(NamedTuple):
    eps_id: str
    first_t: int
    steps: int
    ending: int
    digest: int


def read_header(cell: bytes | None) -> Header:
    """Read a chunk's id, steps and ending, and step over its values."""
    if not isinstance(cell, bytes):
        raise DataError("the cell is empty, or not bytes", RESTORE)
    limits.check_size(len(cell), limits.MAX_CELL_BYTES, "the episode")
    unpacker = msgpack.Unpacker(use_list=False, max_buffer_size=len(cell) + 1, read_size=1)
    unpacker.feed(cell)
    spots = {}
    try:
        for _ in range(unpacker.read_map_header()):
            key, start = unpacker.unpack(), unpacker.tell()
            unpacker.skip()
            if key in _HEADER:
                spots[key] = cell[start : unpacker.tell()]
    except _MSGPACK_ERRORS as error:
        raise _not_msgpack(error) from error
    if absent := [key for key in _HEADER if key not in spots]:
        raise DataError(
            f"the cell has no {absent[0]!r}, so it is not a single-agent episode",
            "Record single-agent episodes.",
        )
    eps_id, first_t, t, *flags = (decoded(unpack(spots[key])) for key in _HEADER)
    if not isinstance(eps_id, str | int) or not all(isinstance(n, int | np.integer) for n in (first_t, t)):
        raise DataError("the episode's id_, t_started or t is of the wrong kind", RESTORE)
    if not 0 <= first_t <= t < LAST_STEP or t - first_t > len(cell):
        raise DataError(f"the episode cannot run from step {first_t} to step {t}", RESTORE)
    if not all(np.size(flag) == 1 and np.asarray(flag).dtype.kind in "biuf" for flag in flags):
        raise DataError("is_terminated or is_truncated is not a boolean", RESTORE)
    digest = int.from_bytes(hashlib.sha256(cell).digest()[:7])
    return Header(
        str(eps_id), int(first_t), int(t) - int(first_t), bool(flags[0]) + 2 * bool(flags[1]), digest
    )


def unpack(cell: bytes) -> Any:
    """Decode a chunk's msgpack. Its arrays come as tuples, which can be the keys of an info."""
    left = MAX_CHUNK_VALUES

    def counted(container: Any) -> Any:
        nonlocal left
        left -= len(container)
        if left < 0:
            raise DataError(
                f"the episode has more values than the limit of {MAX_CHUNK_VALUES:,}",
                "Record shorter chunks.",
            )
        return container

    # A value takes a byte at least, so a short cell needs no counting.
    hook = counted if len(cell) > left else None
    try:
        return msgpack.unpackb(
            cell,
            use_list=False,
            strict_map_key=False,
            object_hook=hook,
            list_hook=hook,
            max_array_len=min(left, len(cell)),
            max_map_len=min(left, len(cell)),
        )
    except DataError:
        raise
    except _MSGPACK_ERRORS as error:
        raise _not_msgpack(error) from error


def _not_msgpack(error: Exception) -> DataError:
    return DataError(f"the cell is not a msgpack map, or is past a limit ({describe(error)[:200]})", RESTORE)


def decode_chunks(states: Sequence[State], steps: Sequence[int]) -> Columns:
    """The steps of chunks that have the same spaces and model outputs, without their lookback."""
    layouts = list(map(_layout, states))
    if layouts.count(layouts[0]) != len(layouts):
        raise DataError(
            "the episodes differ in their spaces or model outputs", "Convert each kind separately."
        )
    columns, (observation_spaces, action_spaces, outputs) = Columns(), layouts[0]
    observations = _declared_column(columns, "obs", states, "observations", observation_spaces, steps, 1)
    lengths = np.array(steps, np.int64)
    rows = spans(offsets_of(lengths + 1)[:-1], lengths)
    columns.put("obs", take(observations, rows))
    columns.put("new_obs", take(observations, rows + 1))
    columns.put("actions", _declared_column(columns, "actions", states, "actions", action_spaces, steps, 0))
    with in_column("rewards"):
        rewards = _gather([state.get("rewards") for state in states], steps)
        one_each = isinstance(rewards, np.ndarray) and rewards.size == len(rewards)
        columns.put("rewards", rewards.ravel() if one_each else rewards)
    for name in outputs:
        with in_column(name):
            columns.put(name, _gather([state["extra_model_outputs"][name] for state in states], steps))
    with in_column("infos"):
        infos = itertools.chain.from_iterable(map(_infos, states, steps))
        columns.put("infos", pa.array(list(infos), pa.string()))
    for name in _LABELS:
        labels = [None if state.get(name) is None else str(decoded(state[name])) for state in states]
        if any(label is not None for label in labels):
            columns.put(name, pa.array(labels, pa.string()).take(np.repeat(np.arange(len(steps)), lengths)))
    return columns


def _layout(state: State) -> tuple[list[Any], list[Any], list[str]]:
    def spaces(buffer: Any, own: Any) -> list[Any]:
        return [buffer.get("space") if isinstance(buffer, dict) else None, own]

    outputs = state.get("extra_model_outputs") or {}
    if not isinstance(outputs, dict) or not all(isinstance(name, str) for name in outputs):
        raise DataError("extra_model_outputs is not a map of names", RESTORE)
    if clashes := sorted(outputs.keys() & {"obs", "new_obs", "actions", "rewards", "infos"}):
        raise DataError(f"a model output is named {clashes[0]!r}, as a standard column is", "Rename it.")
    return (
        spaces(state.get("observations"), state.get("_observation_space")),
        spaces(state.get("actions"), state.get("_action_space")),
        list(outputs),
    )


def _declared_column(
    columns: Columns,
    name: str,
    states: Sequence[State],
    key: str,
    stored_spaces: list[Any],
    steps: Sequence[int],
    extra: int,
) -> Nest:
    """The values under `key`, `extra` more than each chunk has steps. Their space is noted in `columns`."""
    with in_column(key):
        candidates = [space for space in map(declared_space, stored_spaces) if space is not None]
        buffers, counts = [state.get(key) for state in states], [count + extra for count in steps]
        values = _gather(buffers, counts, next(iter(candidates), None))
        for candidate in candidates:
            if (space := fitted(candidate, values)) is not None:
                columns.spaces.setdefault(name, space)
    return values


def _contents(buffer: Any) -> tuple[Any, int]:
    lookback = decoded(buffer.get("lookback")) if isinstance(buffer, dict) and "data" in buffer else None
    if not isinstance(lookback, int | np.integer) or lookback < 0:
        raise DataError("it is missing, or has no data and lookback", RESTORE)
    return buffer["data"], int(lookback)


def _check_length(found: set[int], lookback: int, count: int) -> None:
    if wrong := found - {lookback + count}:
        raise DataError(
            f"it has {min(wrong)} entries, but the episode's t and a lookback of {lookback} need "
            f"{lookback + count}",
            RESTORE,
        )


def _entries(buffer: Any, count: int) -> tuple[Any, ...]:
    data, lookback = _contents(buffer)
    if not isinstance(data, tuple):
        raise DataError("its data is not a list, although it is not finalized", RESTORE)
    _check_length({len(data)}, lookback, count)
    return data[lookback:]


def _is_finalized(buffer: Any) -> bool:
    return isinstance(buffer, dict) and bool(decoded(buffer.get("finalized")))


def _gather(buffers: Sequence[Any], counts: Sequence[int], space: Space | None = None) -> Nest:
    parts: list[Nest] = []
    for finalized, group in itertools.groupby(
        zip(buffers, counts, strict=True), lambda pair: _is_finalized(pair[0])
    ):
        if finalized:
            parts += itertools.starmap(_stacked_already, group)
        else:
            entries = itertools.chain.from_iterable(itertools.starmap(_entries, group))
            parts.append(stack(list(entries), space))
    return concat_nests(parts)


def _stacked_already(buffer: Any, count: int) -> Nest:
    data, lookback = _contents(buffer)
    nest = map_nest(lambda leaf: leaf[0, ...], stack([data]))
    _check_length({len(leaf) if leaf.ndim else 0 for leaf in leaves(nest)}, lookback, count)
    return take(nest, slice(lookback, None))


def _infos(state: State, steps: int) -> list[str | None]:
    """The first info came with the chunk's first observation, so step `i` returned the one after it."""
    buffer = state.get("infos")
    if buffer is None or not _contents(buffer)[0]:
        return [None] * steps
    decoded(buffer["data"] if isinstance(buffer["data"], dict) else None)  # Refuses an object array by name.
    return [encode_info(decoded(info)) if info else "{}" for info in _entries(buffer, steps + 1)[1:]]


@dataclass(frozen=True)
class _Chunks:
    """The id and the `_NUMBERS` of each chunk."""

    ids: pa.StringArray
    numbers: Array

    def take(self, chosen: Array) -> "_Chunks":
        return _Chunks(self.ids.take(chosen), self.numbers[chosen])

    @property
    def runs(self) -> EpisodeRuns:
        return EpisodeRuns(self.ids, self.numbers["steps"].copy(), self.numbers["ending"].copy())

    @classmethod
    def concat(cls, parts: "Sequence[_Chunks]") -> "_Chunks":
        ids = pa.concat_arrays([part.ids for part in parts])
        return cls(ids, np.concatenate([part.numbers for part in parts]))


@dataclass(frozen=True)
class _File:
    chunks: _Chunks
    extent: Extent
    problems: list[str]


class RllibEpisodes(RecordedFormat):
    writer = RllibEpisodesWriter
    marks_actions = True

    def recognises(self, source: Source) -> bool:
        schema = first_schema(source)
        return schema is not None and schema.names == [_COLUMN] and _has_cells(schema)

    def survey(self, part: Part) -> Survey:
        headers: dict[int, Header] = {}
        notes = Notes()
        with open_parquet(part.location) as file:
            extent = Extent.of(file)
            if extent.rows and not _has_cells(file.schema_arrow):
                raise DataError(
                    f"there is no binary column {_COLUMN!r}, so this is not one of RLlib's episode files",
                    ONE_FORMAT,
                    place=part.location,
                )
        for row, cell in _cells(FileRange(part.location, 0, extent.rows)):
            try:
                with malformed():
                    headers[row] = read_header(cell)
            except DataError as error:
                self.reject(DataError(error, place=f"{part.location}, row {row}"), notes)
        ids = pa.array([header.eps_id for header in headers.values()], pa.string())
        numbers = np.array([(row, *header[1:]) for row, header in headers.items()], _NUMBERS)
        return Survey(part, named_fingerprint(part), _File(_Chunks(ids, numbers), extent, notes.skipped))

    def plan(self, surveys: Sequence[Survey], history: History, notes: Notes) -> Iterator[Task]:
        if not surveys:
            return
        report_missing_blocks(surveys, notes)
        notes.skipped += [text for each in surveys if not each.converted for text in each.detail.problems]
        kept = dict(
            zip((each.part.key for each in surveys), self._sift(surveys, history, notes), strict=True)
        )
        report_abandoned(
            (
                Flushed(files, EpisodeRuns.concat([kept[survey.part.key].runs for survey in files]))
                for files in by_write(surveys)
            ),
            notes,
        )
        new = (survey for survey in surveys if not survey.converted)
        pieces = (piece for survey in new for piece in _cut(survey, kept[survey.part.key]))
        yield from map(_task, in_tasks(pieces, _TASK_BYTES))

    def _sift(self, surveys: Sequence[Survey], history: History, notes: Notes) -> list[_Chunks]:
        """For each file, the chunks that have steps and repeat no other."""
        chunks = _Chunks.concat([survey.detail.chunks for survey in surveys])
        offsets = offsets_of([len(survey.detail.chunks.ids) for survey in surveys])
        is_new = np.repeat([not survey.converted for survey in surveys], np.diff(offsets))
        codes = chunks.ids.dictionary_encode().indices.to_numpy()
        row, first_t, steps, endings, digests = (chunks.numbers[name] for name in _NUMBERS.names or ())

        def place(chunk: int) -> str:
            survey = surveys[int(np.searchsorted(offsets, chunk, "right")) - 1]
            return f"{survey.part.location}, row {row[chunk]}"

        order = np.lexsort((is_new, first_t, codes))
        order = order[steps[order] > 0]
        leads = (np.diff(codes[order], prepend=-1) != 0) | (np.diff(first_t[order], prepend=-1) != 0)
        copies, originals = order[~leads], order[leads][np.cumsum(leads)[~leads] - 1]
        exact = digests[copies] == digests[originals]
        notes.counts["repeats_dropped"] += int(steps[copies[exact & is_new[copies]]].sum())
        for copy, original in np.stack([copies, originals], 1)[~exact & is_new[copies]].tolist():
            error = DataError(
                f"episode {chunks.ids[copy].as_py()} has other values from step {first_t[copy]} on than in "
                f"{place(original)}",
                "Correct one of the two.",
                place=place(copy),
            )
            self.reject(error, notes)

        order = order[leads]
        ends = first_t[order] + steps[order]
        goes_on = np.diff(codes[order], prepend=-1) == 0
        expected = next_steps(chunks.ids.take(order), history)
        expected[goes_on] = np.maximum(expected, np.roll(ends, 1))[goes_on]
        new = np.flatnonzero(is_new[order])
        report_gaps(chunks.ids.take(order[new]), first_t[order[new]], expected[new], notes)

        # A chunk without steps can still say that its episode has ended.
        closing = np.flatnonzero((steps == 0) & (endings != Ending.OPEN))
        said = {(codes[chunk], first_t[chunk]): endings[chunk] for chunk in closing}
        for chunk in order[np.isin(codes[order], codes[closing]) & (endings[order] == Ending.OPEN)]:
            endings[chunk] = said.get((codes[chunk], first_t[chunk] + steps[chunk]), Ending.OPEN)
        order.sort()
        return [chunks.take(chosen) for chosen in np.split(order, np.searchsorted(order, offsets[1:-1]))]

    def read(self, task: Task, notes: Notes) -> Iterator[Episodes]:
        chunks = _Chunks.concat([chunks for _, chunks in task.detail])
        held: list[tuple[int, Location, bytes]] = []
        held_bytes = 0
        for found in self._planned_cells(task, notes):
            held.append(found)
            held_bytes += len(found[2])
            if held_bytes >= _DECODED_TOGETHER_BYTES:
                yield from self._decode(chunks, held, notes)
                held, held_bytes = [], 0
        if held:
            yield from self._decode(chunks, held, notes)

    def _planned_cells(self, task: Task, notes: Notes) -> Iterator[tuple[int, Location, bytes]]:
        """Each cell with its position among the task's chunks."""
        start = 0
        for location, chunks in task.detail:
            rows = chunks.numbers["row"].tolist()
            positions = {row: position for position, row in enumerate(rows, start)}
            start += len(rows)
            try:
                for row, cell in _cells(FileRange(location, rows[0], rows[-1] + 1)):
                    if row in positions:
                        yield positions[row], location, cell
            except DataError as error:
                self.reject(error, notes)

    def _decode(
        self, planned: _Chunks, cells: list[tuple[int, Location, bytes]], notes: Notes
    ) -> list[Episodes]:
        chunks = planned.take(np.array([position for position, *_ in cells]))

        def decode(chosen: Array) -> Episodes:
            some = chunks.take(chosen)
            states = [unpack(cells[index][2]) for index in chosen.tolist()]
            columns = decode_chunks(states, some.numbers["steps"].tolist())
            return to_episodes(Numbered(some.runs, some.numbers["first_t"].copy()), columns, notes)

        def reject(index: int, cause: DataError) -> None:
            self.reject(
                DataError(cause, place=f"{cells[index][1]}, row {chunks.numbers['row'][index]}"), notes
            )

        return salvaged(len(cells), decode, reject)


def _has_cells(schema: pa.Schema) -> bool:
    return schema.names.count(_COLUMN) == 1 and schema.field(_COLUMN).type in (pa.binary(), pa.large_binary())


def _cells(stretch: FileRange) -> Iterator[tuple[int, bytes]]:
    with open_parquet(stretch.location) as file:
        for row, batch in row_batches(file, stretch, Extent.of(file).large_cells_per_batch):
            yield from enumerate(batch[_COLUMN].to_pylist(), row)


def _cut(survey: Survey, chunks: _Chunks) -> Iterator[tuple[Location, int, tuple[Location, _Chunks]]]:
    location = survey.part.location
    for start, stop, size in survey.detail.extent.cut(0, _TASK_BYTES):
        chosen = np.arange(*np.searchsorted(chunks.numbers["row"], [start, stop]))
        if chosen.size:
            yield location, size, (location, chunks.take(chosen))


def _task(held: list[tuple[Location, _Chunks]]) -> Task:
    keys = tuple(dict.fromkeys(location.url for location, _ in held))
    return Task(keys, sum(int(chunks.numbers["steps"].sum()) for _, chunks in held), held)
