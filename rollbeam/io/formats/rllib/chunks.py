"""One cell of RLlib's episode files: a msgpack map that holds an episode, or a chunk of one."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import offsets_of, spans
from rollbeam.episodes.infos import encode_info
from rollbeam.episodes.nests import Nest, leaves, map_nest
from rollbeam.episodes.spaces import Space
from rollbeam.errors import DataError, describe
from rollbeam.io import limits
from rollbeam.io.formats.rllib.declared import declared_space, fitted
from rollbeam.io.formats.rllib.pickles import RESTORE
from rollbeam.io.formats.rllib.steps import LAST_STEP, Columns, concat_nests, in_column, take
from rollbeam.io.formats.rllib.values import decoded, stack

# Each becomes a Python object. A step has about 30.
MAX_CHUNK_VALUES = 10 * limits.MAX_CELL_ITEMS
_HEADER = ("id_", "t_started", "t", "is_terminated", "is_truncated")
_LABELS = ("agent_id", "module_id", "multi_agent_episode_id")
_MSGPACK_ERRORS = (ValueError, TypeError, msgpack.UnpackException)

State = dict[str, Any]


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
        raise DataError(f"the cell has no {absent[0]!r}, so it is not a single-agent episode", "Remove it.")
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
