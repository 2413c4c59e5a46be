"""What the formats that keep one array for each column share: cutting rows into episodes and tasks."""

import abc
import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending
from rollbeam.episodes.infos import encode_info
from rollbeam.episodes.nests import Array, Nest
from rollbeam.errors import DataError
from rollbeam.io.sources.contract import Format, History, Notes, Source, Survey, Task
from rollbeam.io.storage.location import Entry, Location

TASK_BYTES = 48 << 20
_WINDOW_BYTES = 4 << 20
# What the id, step and flags of a row will take, however narrow its own columns are.
_ROW_OVERHEAD = 48
_NOT_DATA = (".md", ".txt", ".rst", ".yaml", ".yml", ".py")
_FILES_TRIED = 3
# What Python's own values become in a file, and so are written without a dtype.
_PLAIN = ("bool", "int64", "float64")


def rows_in(row_bytes: int, size: int = _WINDOW_BYTES) -> int:
    """How many rows to read together."""
    return max(1, size // (row_bytes + _ROW_OVERHEAD))


def as_numbers(values: Array, name: str) -> Array:
    """One number per row, also from a column of shape (N, 1)."""
    if values.dtype.kind not in "biuf" or values.size != len(values):
        raise DataError(
            f"{name} holds {values.dtype} of shape {list(values.shape[1:])}", "Save one number per row."
        )
    return values.reshape(-1)


def as_flags(values: Array, name: str, first_row: int) -> Array:
    numbers = as_numbers(values, name)
    if numbers.dtype != bool and (odd := np.flatnonzero((numbers != 0) & (numbers != 1))).size:
        raise DataError(f"{name} is {numbers[odd[0]]} in row {first_row + odd[0]}", "Save flags as 0 or 1.")
    return np.asarray(numbers != 0)


@dataclass(frozen=True)
class FlatRange:
    """Rows `start:stop` of a file, of which the first is step `t` of episode number `episode`."""

    start: int
    stop: int
    episode: int = 0
    t: int = 0


# For a stretch: which of its rows are an episode's last, counted from its start, and how each ends.
FindEnds = Callable[[FlatRange], tuple[Array, Array]]


class FlatPieces(NamedTuple):
    """The episodes, or parts of them, in a stretch. `ends` are the rows on which one has its last step."""

    stretch: FlatRange
    ends: Array
    numbers: Array
    first_t: Array
    lengths: Array
    endings: Array


def windows(whole: FlatRange, rows: int, find_ends: FindEnds) -> Iterator[FlatPieces]:
    """Cut the range `whole` into windows of `rows` rows, and yield the pieces in each."""
    episode, t = whole.episode, whole.t
    for start in range(whole.start, whole.stop, rows):
        stretch = FlatRange(start, min(start + rows, whole.stop), episode, t)
        ends, endings = find_ends(stretch)
        lengths = np.diff(np.concatenate([[0], ends + 1, [stretch.stop - start]]))
        first_t = np.zeros(len(lengths), np.int64)
        first_t[0] = t
        count = len(lengths) - (lengths[-1] == 0)
        endings = np.append(endings, Ending.OPEN)[:count]
        yield FlatPieces(stretch, ends, episode + np.arange(count), first_t[:count], lengths[:count], endings)
        episode, t = episode + len(ends), int(first_t[-1] + lengths[-1])


def next_rows(pieces: FlatPieces, total_rows: int) -> tuple[Array, Array]:
    """Find each row's successor, for files that store only `obs`.

    Returns the successors counted from the range's start, and a mask of the rows that have none.
    """
    start, rows = pieces.stretch.start, pieces.stretch.stop - pieces.stretch.start
    following = np.arange(1, rows + 1)
    unknown = start + following == total_rows
    unknown[pieces.ends] = True
    return np.where(unknown, 0, following), unknown


class FlatSurvey(NamedTuple):
    """The survey of a flat file: a range of rows for each task, and notes on the file."""

    stretches: list[FlatRange]
    notes: Notes


class FlatFormat(Format):
    """The base class of the formats that keep one array for each column.

    A task's detail is its file's survey and its stretch.
    """

    suffixes: ClassVar[tuple[str, ...]]

    @abc.abstractmethod
    def holds_episodes(self, location: Location) -> bool:
        """Whether the file has the arrays that the format needs. May raise DataError."""

    def recognises(self, source: Source) -> bool:
        files = source.ending_in(*self.suffixes)
        # If no other format could want the source, this one should say what is wrong with it.
        if files and len(source.ending_in(*self.suffixes, *_NOT_DATA)) == len(source.files):
            return True
        for entry in files[:_FILES_TRIED]:  # Beside tables, they may be a model's weights or its scores.
            with contextlib.suppress(DataError):
                if self.holds_episodes(entry.location):
                    return True
        return False

    def holds_steps(self, entry: Entry) -> bool:
        return entry.location.name.lower().endswith(self.suffixes) and self.holds_episodes(entry.location)

    def files(self, source: Source) -> list[Entry]:
        """Those with the format's endings, or the one that the user named, whatever its name."""
        named = [entry for entry in source.files if entry.location == source.root]
        return source.ending_in(*self.suffixes) or named

    def plan(self, surveys: Sequence[Survey], history: History, notes: Notes) -> Iterator[Task]:
        for survey in (survey for survey in surveys if not survey.converted):
            outline: FlatSurvey = survey.detail
            notes.merge(outline.notes)
            for stretch in outline.stretches:
                detail = (replace(survey, detail=None), stretch)
                yield Task((survey.part.key,), stretch.stop - stretch.start, detail, named_ids=False)


def infos_column(columns: Nest, rows: int) -> pa.StringArray:
    """Each row in the encoding of `encode_info`. `columns` is nested dicts of arrays with `rows` rows."""
    if not isinstance(columns, dict):
        return _leaf(columns)
    if not columns:
        return pa.repeat("{}", rows)
    tagged = any(key.startswith("$") for key in columns)
    texts: list[str | pa.Array] = ['{"$dict":[' if tagged else "{"]
    for key, member in columns.items():
        name, values = json.dumps(key), infos_column(member, rows)
        texts += [f"[{name},", values, "]", ","] if tagged else [f"{name}:", values, ","]
    return _joined(*texts[:-1], "]}" if tagged else "}")


def _joined(*texts: str | pa.Array) -> pa.StringArray:
    return pc.binary_join_element_wise(*texts, "")


def _leaf(values: Array) -> pa.StringArray:
    if values.dtype.kind not in "biuf" or values.dtype.itemsize > 8:
        return pa.array([encode_info(value) for value in values], pa.string())
    dtype, numbers = values.dtype.name, _numbers(values.reshape(-1))
    if values.ndim == 1:
        return numbers if dtype in _PLAIN else _joined('{"$scalar":', numbers, f',"dtype":"{dtype}"}}')
    starts = pa.array(np.arange(len(values) + 1) * values[0].size, pa.int32())
    listed = pc.binary_join(pa.ListArray.from_arrays(starts, numbers), ",")
    shape = ",".join(map(str, values.shape[1:]))
    return _joined('{"$array":[', listed, f'],"dtype":"{dtype}","shape":[{shape}]}}')


def _numbers(flat: Array) -> pa.StringArray:
    if flat.dtype.kind != "f":
        return pa.array(flat.astype(flat.dtype.name, copy=False)).cast(pa.string())
    with np.errstate(invalid="ignore"):
        flat = flat.astype(np.float64, copy=False)
    texts = pa.array(flat).cast(pa.string())
    whole = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))  # Arrow writes 1.0 as 1, an integer in JSON.
    if whole.true_count:
        texts = pc.replace_with_mask(texts, whole, _joined(texts.filter(whole), ".0"))
    if not (finite := np.isfinite(flat)).all():
        texts = pc.if_else(finite, texts, _joined('{"$float":"', texts, '"}'))
    return texts
