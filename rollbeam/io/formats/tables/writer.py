"""JSON Lines: one object for each step, with the dataset's column names."""

import base64
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.columns import decode, is_known
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import DictOf, Space, Tensor, TupleOf, leaf_spaces, named_members
from rollbeam.episodes.transitions import to_transitions
from rollbeam.errors import UsageError
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.export.rotation import LineFiles
from rollbeam.io.export.sequences import plain_space
from rollbeam.io.export.writer import ExportContents, ExportFiles, ExportOptions, Writer

_TEXT = pa.large_string()
# A byte of an image takes about twelve as a string of its own, in several copies.
_SLICE_BYTES = 1 << 20


class JsonLinesWriter(Writer):
    suffixes = (".jsonl", ".ndjson")
    rotates = holds_open_episodes = holds_unknown_rewards = holds_unknown_steps = True

    def __init__(self, options: ExportOptions, contents: ExportContents, output: ExportFiles) -> None:
        super().__init__(options, contents, output)
        self._files = LineFiles(options, output, ".jsonl")

    @classmethod
    def check_spec(cls, spec: Spec) -> None:
        for name, space in spec.spaces.items():
            for _, leaf in leaf_spaces(space):
                if isinstance(leaf, Tensor) and np.dtype(leaf.dtype).itemsize > 8:
                    raise UsageError(
                        f"{name} holds {leaf.dtype}, which JSON readers would round",
                        "Export to minari instead.",
                    )

    def write(self, batch: Episodes) -> None:
        for part in batch.split(_SLICE_BYTES):
            rows = to_transitions(part)
            cells = [
                _each_distinct(column, _embedded)
                if name == "infos" and pa.types.is_string(column.type)
                else self._cells(column, part.spec.space(name))
                for name, column in zip(rows.schema.names, rows.columns, strict=True)
            ]
            self._files.write(_joined(_objects(rows.schema.names, cells), "\n"))

    def finish(self) -> Json:
        self._files.finish()
        return {}

    def close(self) -> None:
        self._files.close()

    def _cells(self, column: pa.Array, space: Space | None) -> pa.Array:
        """The JSON text of each value."""
        kind = column.type
        if column.null_count == len(column):
            return _repeated("null", len(column))
        if column.null_count:
            known = is_known(column)
            places = pa.array(np.cumsum(known) - 1, mask=~known)
            return self._cells(column.drop_null(), space).take(places).fill_null("null")
        if isinstance(space, DictOf | TupleOf):
            members = named_members(space)
            if not members:
                return _repeated("{}" if isinstance(space, DictOf) else "[]", len(column))
            cells = [self._cells(column.field(key), member) for key, member in members]
            if isinstance(space, DictOf):
                return _objects([key for key, _ in members], cells)
            return _joined("[", pc.binary_join_element_wise(*cells, pa.scalar(",", _TEXT)), "]")
        if isinstance(space, Tensor) or isinstance(plain_space(kind), Tensor):
            return self._arrays(decode(column, space))
        if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
            column = column.cast(pa.string())
        if pa.types.is_string(column.type):
            return _each_distinct(column, _dumps)
        return pa.array(map(_dumps, column.to_pylist()), _TEXT)

    def _arrays(self, values: Array) -> pa.Array:
        flat = values.reshape(-1)
        cells = self._floats(flat) if flat.dtype.kind == "f" else pa.array(flat).cast(_TEXT)
        for axis in range(values.ndim - 1, 0, -1):
            offsets = np.arange(math.prod(values.shape[:axis]) + 1) * values.shape[axis]
            lists = pa.LargeListArray.from_arrays(offsets, cells)
            cells = _joined("[", pc.binary_join(lists, pa.scalar(",", _TEXT)), "]")
        return cells

    def _floats(self, values: Array) -> pa.Array:
        # Widened first: the shortest text of a float32 is another number to a reader of doubles.
        with np.errstate(invalid="ignore"):
            values = values.astype(np.float64)
        cells = pa.array(values).cast(_TEXT)
        finite = np.isfinite(values)
        if (whole := finite & (values == np.trunc(values))).any():
            looks_whole = pc.and_not(pa.array(whole), pc.match_substring(cells, "e"))
            cells = pc.if_else(looks_whole, _joined(cells, ".0"), cells)
        if not finite.all():
            self.warn(
                "Some numbers are NaN or Infinity, which Python's json reads and strict parsers do not."
            )
            for name, rows in (("NaN", np.isnan), ("Infinity", np.isposinf), ("-Infinity", np.isneginf)):
                cells = pc.if_else(pa.array(rows(values)), pa.scalar(name, _TEXT), cells)
        return cells


def _repeated(text: str, rows: int) -> pa.Array:
    return pa.repeat(pa.scalar(text, _TEXT), rows)


def _joined(*parts: str | pa.Array) -> pa.Array:
    texts = (pa.scalar(part, _TEXT) if isinstance(part, str) else part for part in (*parts, ""))
    return pc.binary_join_element_wise(*texts)


def _objects(keys: Sequence[str], cells: Sequence[pa.Array]) -> pa.Array:
    parts = []
    for position, (key, column) in enumerate(zip(keys, cells, strict=True)):
        parts += [f"{',' if position else '{'}{_dumps(key)}:", column]
    return _joined(*parts, "}")


def _each_distinct(column: pa.Array, encode: Callable[[str], str]) -> pa.Array:
    encoded = column.dictionary_encode()
    texts = pa.array(map(encode, encoded.dictionary.to_pylist()), _TEXT)
    return texts.take(encoded.indices).fill_null("null")


def _dumps(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), default=_stand_in)


def _stand_in(value: Any) -> Any:
    return {"$bytes": base64.b64encode(value).decode()} if isinstance(value, bytes) else str(value)


def _embedded(info: str) -> str:
    """An info is JSON already. One that is not stays a string, and so cannot break its line."""
    try:
        return _dumps(json.loads(info))
    except (ValueError, RecursionError):
        return _dumps(info)
