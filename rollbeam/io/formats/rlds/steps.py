"""Decoding an RLDS record's steps, a few at a time, into rows."""

import functools
import math
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import BATCH_BYTES, Ending, Episodes, build_episodes, offsets_of
from rollbeam.episodes.columns import with_nulls
from rollbeam.episodes.infos import encode_info
from rollbeam.episodes.media import NO_MEDIA, STILL, Decoding, Media
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, describe
from rollbeam.io.formats.flat import as_numbers
from rollbeam.io.formats.images import ImageError, decode_images
from rollbeam.io.formats.rlds.columns import Columns
from rollbeam.io.formats.rlds.features import (
    EARLY_TERMINAL_COLUMN,
    ENDINGS,
    MARKS,
    Example,
    Leaf,
    RldsLayout,
    nested,
)
from rollbeam.io.limits import MAX_CELL_BYTES, check_size

# By RLDS's number for an alignment, how many steps after its observation the action and the reward are.
_UNKNOWN_ALIGNMENT, _SAR, _ARS, _RSA = 1, 2, 3, 4
_DELAYS = {_UNKNOWN_ALIGNMENT: (0, 0), _SAR: (0, 0), _ARS: (1, 1), _RSA: (0, 1)}
_MOST_STEPS = 1 << 62
_WITH_THE_ACTION = ("action", "action_logp", "action_dist_inputs", "raw_actions")


@dataclass(frozen=True)
class Values:
    """One field's values in a record, decoded on demand.

    `take(start, stop)` gives those steps. `count` is None when the values have no size to tell it by.
    Each `take` of images adds their files to `media`.
    """

    count: int | None
    step_bytes: int
    take: Callable[[int, int], Array]
    media: list[Media] = field(default_factory=list)


def values_of(example: Example, leaf: Leaf) -> Values:
    """The values of one field of a record.

    Text, and JSON text for what has no fixed numeric shape, come as object arrays.
    """
    if not leaf.sequences:
        return _flat(example, leaf, leaf.key)
    if not leaf.per_step:
        return _grouped(_flat(example, leaf, leaf.key), np.array(leaf.sequences), leaf)
    items = _flat(example, leaf, f"{leaf.key}/ragged_flat_values")
    return _grouped(items, example.numbers(f"{leaf.key}/ragged_row_lengths_0", "int64"), leaf)


def _grouped(items: Values, lengths: Array, leaf: Leaf) -> Values:
    offsets, (fixed,) = offsets_of(lengths), leaf.sequences
    wrong = (lengths < 0) | (lengths > MAX_CELL_BYTES) if fixed == -1 else lengths != fixed
    if wrong.any() or offsets[-1] != (items.count or 0):
        raise _mismatch(leaf, "sequences whose lengths do not fit its values")
    step_bytes = items.step_bytes * int(lengths.max(initial=0))
    check_size(step_bytes, MAX_CELL_BYTES, f"one step of {leaf.key}")

    def take(start: int, stop: int) -> Array:
        flat = items.take(int(offsets[start]), int(offsets[stop]))
        if fixed != -1 and flat.dtype != object:
            return flat.reshape(stop - start, fixed, *flat.shape[1:])
        steps = np.split(flat, offsets[start + 1 : stop] - offsets[start])
        return _texts([encode_info(step.tolist() if flat.dtype == object else step) for step in steps])

    return Values(len(lengths), step_bytes, take)


def _flat(example: Example, leaf: Leaf, key: str) -> Values:
    if leaf.as_bytes:
        raw = example.cells(key)
        step_bytes = sum(map(len, raw)) // (len(raw) or 1)
        return Values(len(raw), step_bytes, lambda start, stop: np.array(raw[start:stop], object))
    if leaf.encoding == "image":
        return _images(example.cells(key), leaf)
    if -1 in leaf.shape:
        return _varying(example, leaf, key)
    size = math.prod(leaf.shape)
    if leaf.dtype == "string":
        return _strings(example.cells(key), leaf, size)
    step_bytes = size * np.dtype(leaf.dtype).itemsize
    if leaf.encoding == "none":
        flat = example.numbers(key, leaf.dtype)
        return Values(
            _count(len(flat), size, leaf),
            step_bytes,
            lambda start, stop: flat[start * size : stop * size].reshape(stop - start, *leaf.shape),
        )
    cells = example.cells(key)

    def take(start: int, stop: int) -> Array:
        raw = [_unzipped(cell, leaf, step_bytes) for cell in cells[start:stop]]
        if wrong := set(map(len, raw)) - {step_bytes}:
            raise _mismatch(leaf, f"a step of {min(wrong):,} bytes")
        return _from_bytes(b"".join(raw), leaf).reshape(stop - start, *leaf.shape)

    return Values(len(cells), step_bytes, take)


def _from_bytes(raw: bytes, leaf: Leaf) -> Array:
    return np.frombuffer(raw, np.uint8) != 0 if leaf.dtype == "bool" else np.frombuffer(raw, leaf.dtype)


def _count(values: int, size: int, leaf: Leaf) -> int | None:
    if values % size if size else values:
        raise _mismatch(leaf, f"{values:,} values")
    return values // size if size else None


def _mismatch(leaf: Leaf, found: str) -> DataError:
    return DataError(
        f"{leaf.key} is declared as {leaf.dtype}{list(leaf.shape)}, but has {found}",
        "Check that features.json belongs to this shard.",
    )


def _unzipped(cell: bytes, leaf: Leaf, limit: int) -> bytes:
    if leaf.encoding != "zlib":
        return cell
    stream = zlib.decompressobj()
    try:
        raw = stream.decompress(cell, limit + 1)
    except zlib.error as error:
        raise DataError(
            f"{leaf.key} does not unzip ({describe(error)})", "Write the dataset again."
        ) from error
    if len(raw) > limit:
        raise _mismatch(leaf, f"a step that unzips to more than the limit of {limit:,} bytes")
    if not stream.eof:
        raise DataError(f"{leaf.key} has a zipped step that is cut short", "Write the dataset again.")
    return raw


def _texts(texts: list[str]) -> Array:
    return np.array(texts, object)


def _text(cell: bytes) -> str:
    try:
        return cell.decode()
    except UnicodeDecodeError:
        return encode_info(cell)


def _strings(cells: Sequence[bytes], leaf: Leaf, size: int) -> Values:
    def take(start: int, stop: int) -> Array:
        texts = _texts(list(map(_text, cells[start * size : stop * size])))
        if not leaf.shape:
            return texts
        return _texts(list(map(encode_info, texts.reshape(stop - start, *leaf.shape).tolist())))

    count = _count(len(cells), size, leaf)
    return Values(count, sum(map(len, cells)) // (count or 1) + 4 * size, take)


def _varying(example: Example, leaf: Leaf, key: str) -> Values:
    """With more than one size unknown, each step's shape is stored beside its bytes."""
    has_shapes, axes = leaf.shape.count(-1) > 1, len(leaf.shape)
    cells = example.cells(f"{key}/value" if has_shapes else key)
    shapes = example.numbers(f"{key}/shape", "int64") if has_shapes else np.tile(leaf.shape, len(cells))
    if len(shapes) != axes * len(cells):
        raise _mismatch(leaf, "steps without a shape")

    def text(step: int) -> str:
        # JSON takes a Python object per number.
        raw = _unzipped(cells[step], leaf, MAX_CELL_BYTES // 32)
        try:
            return encode_info(_from_bytes(raw, leaf).reshape(shapes[step * axes : (step + 1) * axes]))
        except ValueError:
            raise _mismatch(leaf, f"a step of {len(raw):,} bytes") from None

    largest = max((len(_unzipped(cell, leaf, MAX_CELL_BYTES // 32)) for cell in cells), default=0)
    return Values(len(cells), 4 * largest, lambda start, stop: _texts(list(map(text, range(start, stop)))))


def _images(cells: Sequence[bytes], leaf: Leaf) -> Values:
    # A float image is its bytes, saved as the four channels of a PNG.
    is_float = leaf.dtype == "float32"

    def decoded(start: int, stop: int, shape: Any) -> Array:
        try:
            return decode_images(cells[start:stop], shape, "uint8" if is_float else leaf.dtype)
        except ImageError as error:
            raise DataError(error, place=f"{leaf.key}, image {start + error.index}") from error

    shape = leaf.shape
    if -1 in shape:
        found = (*decoded(0, 1, None).shape[1:], 1) if cells else (1, 1, 1)
        shape = tuple(found[axis] if size == -1 else size for axis, size in enumerate(shape))
    if is_float and shape[2:] not in ((), (1,)):
        raise _mismatch(leaf, "more channels than the one that a float image can hold")
    decoding = Decoding(STILL, "uint8", (*shape[:2], 4)) if is_float else Decoding(STILL, leaf.dtype, shape)
    media: list[Media] = []

    def take(start: int, stop: int) -> Array:
        images = decoded(start, stop, decoding.shape)
        media.append(Media.of_files(cells[start:stop], images, decoding))
        return images.view("<f4").reshape(stop - start, *shape) if is_float else images

    return Values(len(cells), math.prod(shape) * np.dtype(leaf.dtype).itemsize, take, media)


@dataclass(frozen=True)
class Piece:
    """Rows of one record. The observation's arrays have one step more than the others.

    Unless it `has_final`, that step only repeats the one before. Only an export's records have an `eps_id`.
    """

    record: int
    first_t: int
    rows: int
    ending: Ending
    arrays: dict[Leaf, Array]
    early_terminals: Array | None
    nbytes: int
    eps_id: str
    has_final: bool
    media: Media

    @property
    def form(self) -> object:
        """Equal for pieces that can share a batch."""
        shapes = [(leaf.key, array.shape[1:]) for leaf, array in self.arrays.items()]
        return shapes, self.early_terminals is None


class _Outline(NamedTuple):
    """Which rows a record holds, and how they end."""

    eps_id: str
    first_t: int
    rows: int
    ending: Ending
    has_final: bool = True
    early_terminals: Array | None = None


class RldsEpisode:
    """One episode. Its images and zipped tensors stay encoded until their rows are asked for."""

    def __init__(self, example: Example, layout: RldsLayout) -> None:
        self._layout = layout
        needed = (*layout.observation, *layout.action)
        self._values: dict[Leaf, Values] = {
            leaf: values_of(example, leaf)
            for leaf in layout.leaves
            if not leaf.optional or leaf.key in example or leaf in needed
        }
        self.steps = self._count_steps()
        self.row_bytes = 1 + sum(values.step_bytes for values in self._values.values())
        check_size(self.row_bytes, MAX_CELL_BYTES, "one step")

    def _count_steps(self) -> int:
        counts = {leaf: values.count for leaf, values in self._values.items() if values.count is not None}
        first, steps = next(((leaf.key, n) for leaf, n in counts.items() if leaf.per_step), ("", 0))
        for leaf, count in counts.items():
            if count != (steps if leaf.per_step else 1):
                found = f"{count} steps, but {first} has {steps}" if leaf.per_step else f"{count} values"
                raise DataError(f"{leaf.key} has {found}", "Check that features.json belongs to this shard.")
        return steps

    def _flag(self, name: str) -> Array | None:
        leaf = self._layout.flags.get(name)
        if leaf is None or leaf not in self._values:
            return None
        return self._values[leaf].take(0, self.steps if leaf.per_step else 1).reshape(-1)

    @property
    def is_invalid(self) -> bool:
        flag = self._flag("invalid")
        return flag is not None and bool(flag[0])

    def _delays(self, warn: Callable[[str], None]) -> dict[Leaf, int]:
        flag = self._flag("alignment")
        kinds = [_SAR] if flag is None else np.unique(flag).tolist()
        if len(kinds) > 1 or kinds[0] not in _DELAYS:
            raise DataError(
                f"the steps' alignment is {kinds[:5]}",
                "Give all of them one of 2 (SAR), 3 (ARS) and 4 (RSA).",
            )
        if kinds[0] == _UNKNOWN_ALIGNMENT:
            warn("steps of unknown alignment were read as an observation, its action and that one's reward.")
        action, reward = _DELAYS[kinds[0]]
        by_field = dict.fromkeys(_WITH_THE_ACTION, action) | {"reward": reward, "discount": reward}
        return {leaf: by_field.get(leaf.path[0], 0) for leaf in self._values}

    def _ending(self, warn: Callable[[str], None]) -> tuple[Ending, Array | None]:
        first, last, terminal = map(self._flag, ("is_first", "is_last", "is_terminal"))
        if (first is not None and first[1:].any()) or (last is not None and last[:-1].any()):
            warn("is_first or is_last is set inside some records. Each record was kept as one episode.")
        if terminal is None:
            return Ending.UNKNOWN, None
        ending = Ending.TERMINATED if terminal[-1] else Ending.TRUNCATED
        if not terminal[:-1].any():
            return ending, None
        warn(
            "is_terminal is set before the last step of some records. Each was kept as one episode, "
            f"with its flags in the column {EARLY_TERMINAL_COLUMN}."
        )
        return ending, terminal[1:] != 0

    def _check_unused(self, delays: dict[Leaf, int], warn: Callable[[str], None]) -> None:
        """Padding is zero or NaN. Anything else in the step that makes no row may have been meant."""
        reward = (self._layout.reward,) if self._layout.reward else ()
        for name, leaves in (("action", self._layout.action), ("reward", reward)):
            for leaf in (leaf for leaf in leaves if leaf in self._values):
                step = 0 if delays[leaf] else self.steps - 1
                value = self._values[leaf].take(step, step + 1)
                if value.dtype != object and value.any() and value[value == value].any():
                    warn(
                        f"the {'first' if delays[leaf] else 'last'} step of some episodes has a non-zero "
                        f"{name}, which may be real. RLDS defines it as padding, so it is in no row."
                    )

    def _marked(self) -> _Outline:
        eps_id, first_t, rows, ending, has_final = (
            self._values[leaf].take(0, 1).item() for leaf in MARKS.values()
        )
        is_placed = rows > 0 and 0 <= first_t < _MOST_STEPS and self.steps - rows in (1, int(has_final))
        if not (is_placed and eps_id and ending in ENDINGS):
            raise DataError(
                f"its episode_metadata does not fit its {self.steps} steps: episode_id is {eps_id!r:.60}, "
                f"first_step {first_t}, num_actions {rows} and ending {ending!r:.20}",
                "If another tool has changed the steps, have it leave out num_actions.",
            )
        return _Outline(eps_id, first_t, rows, Ending(ENDINGS.index(ending)), has_final)

    def pieces(self, record: int, warn: Callable[[str], None]) -> Iterator[Piece]:
        if self._layout.is_marked:
            delays, outline = dict.fromkeys(self._values, 0), self._marked()
        elif self.steps < 2:
            warn("episodes of fewer than two steps hold no transition, and were left out.")
            return
        else:
            delays, (ending, early) = self._delays(warn), self._ending(warn)
            self._check_unused(delays, warn)
            outline = _Outline("", 0, self.steps - 1, ending, early_terminals=early)
        eps_id, first_t, rows, ending, has_final, early = outline
        flags, observation = set(self._layout.flags.values()), set(self._layout.observation)
        size = max(1, BATCH_BYTES // 2 // self.row_bytes)
        arrays: dict[Leaf, Array] = {}
        first_media = media = NO_MEDIA
        for start in range(0, rows, size):
            stop, before, arrays = min(rows, start + size), arrays, {}
            for leaf, values in self._values.items():
                if leaf in flags:
                    continue
                if not leaf.per_step:
                    value = before[leaf][:1] if start else values.take(0, 1)
                    arrays[leaf] = np.repeat(value, stop - start, axis=0)
                elif leaf not in observation:
                    arrays[leaf] = values.take(start + delays[leaf], stop + delays[leaf])
                else:
                    # The piece before has decoded this one's first observation.
                    parts, first = ([before[leaf][-1:]], start + 1) if start else ([], 0)
                    parts += [values.take(first, min(stop + 1, self.steps))] if first < self.steps else []
                    parts += [parts[-1][-1:]] if stop == self.steps else []
                    arrays[leaf] = np.concatenate(parts) if parts[1:] else parts[0]
            earlier, media = media, self._decoded_media()
            first_media = first_media if start else media  # It has the images that are one for the episode.
            yield Piece(
                record,
                first_t + start,
                stop - start,
                ending if stop == rows else Ending.OPEN,
                arrays,
                None if early is None else early[start:stop],
                (stop - start) * self.row_bytes,
                eps_id,
                has_final or stop < rows,
                Media.merged([first_media, earlier, media]),
            )

    def _decoded_media(self) -> Media:
        """The files of the images that were decoded since the last call."""
        media = Media.merged(each for values in self._values.values() for each in values.media)
        for values in self._values.values():
            values.media.clear()
        return media


def _joined(pieces: Sequence[Piece], leaves: Iterable[Leaf], steps: slice = slice(None)) -> dict[Leaf, Array]:
    return {leaf: np.concatenate([piece.arrays[leaf][steps] for piece in pieces]) for leaf in leaves}


def _lacks_new_obs(pieces: Sequence[Piece]) -> Array:
    offsets = offsets_of([piece.rows for piece in pieces])
    lacking = np.zeros(offsets[-1], bool)
    lacking[offsets[1:] - 1] = [not piece.has_final for piece in pieces]
    return lacking


def restored(
    pieces: Sequence[Piece], ids: pa.StringArray, columns: Columns, wanted: Container[str] | None
) -> Episodes:
    """An export's rows, with the columns and spaces that they had before."""
    schema, offsets = columns.schema.select(wanted), offsets_of([piece.rows for piece in pieces])

    def column(name: str, steps: slice = slice(None)) -> pa.Array:
        if (node := columns.nodes.get(name)) is None:
            return pa.nulls(int(offsets[-1]), schema.fields.field(name).type)
        return node.column(_joined(pieces, node.leaves, steps), int(offsets[-1]))

    seen = {
        "obs": column("obs", slice(None, -1)),
        "new_obs": with_nulls(column("obs", slice(1, None)), _lacks_new_obs(pieces)),
    }
    arrays = [seen[name] if name in seen else column(name) for name in schema.fields.names]
    first_t = np.array([piece.first_t for piece in pieces], np.int64)
    endings = np.array([piece.ending for piece in pieces], np.uint8)
    return Episodes(schema.spec, ids, first_t, offsets, endings, pa.record_batch(arrays, schema.fields))


def batch_of(pieces: Sequence[Piece], ids: pa.StringArray, layout: RldsLayout, split: str | None) -> Episodes:
    joined = functools.partial(_joined, pieces)
    present, lengths = pieces[0].arrays, [piece.rows for piece in pieces]
    extras = {name: joined([leaf])[leaf] for name, leaf in layout.extras.items() if leaf in present}
    if "action_logp" in extras:
        extras["action_logp"] = as_numbers(extras["action_logp"], "action_logp")
    if early := [piece.early_terminals for piece in pieces if piece.early_terminals is not None]:
        extras[EARLY_TERMINAL_COLUMN] = np.concatenate(early)
    if split is not None:
        extras[layout.split_column] = pa.repeat(split, sum(lengths))
    reward = layout.reward
    return build_episodes(
        ids=ids,
        lengths=lengths,
        first_t=[piece.first_t for piece in pieces],
        endings=[piece.ending for piece in pieces],
        obs=nested(layout.observation, joined(layout.observation, slice(None, -1))),
        new_obs=nested(layout.observation, joined(layout.observation, slice(1, None))),
        actions=nested(layout.action, joined(layout.action)),
        rewards=joined([reward])[reward].reshape(-1) if reward and reward in present else None,
        missing={"new_obs": _lacks_new_obs(pieces)},
        extras=extras,
    )
