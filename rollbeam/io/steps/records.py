"""Turning Python records, such as dicts and Beam Rows, into Arrow batches of a few MB.

Arrow's own inference would not do: beside a date it cuts a datetime short, and beside bytes it encodes text.
"""

import base64
import datetime as dt
import decimal
import itertools
import json
import uuid
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import BATCH_BYTES, offsets_of
from rollbeam.episodes.coerce import MAX_COLUMNS, TIMESTAMP
from rollbeam.episodes.infos import to_json_value
from rollbeam.errors import DataError
from rollbeam.io import limits
from rollbeam.io.steps.cells import PLAIN, UNTYPED, as_lists, spread_out
from rollbeam.io.steps.names import UserMapping, find_roles

Record = Mapping[str, Any]
# The values, with `UNTYPED`, `PLAIN` or no mark.
_Column: TypeAlias = tuple[pa.Array, dict[bytes, bytes] | None]
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_SMALL = {float, int, bool, type(None)}
_ENCODER = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False)
# Keys that differ from step to step would otherwise cost steps x keys. Even rows stay far below it.
_MOST_CELLS = 8_000_000
_LONGEST_DECIMAL = 80  # BigQuery's BIGNUMERIC has 77 digits.
# A waiting record takes several times its size in Arrow.
_MOST_RECORDS = 32_768


class _Mixed(Exception):
    """No one Arrow type holds these values as they are."""


def as_record(value: Any) -> Record | None:
    """A dict, Beam Row or NamedTuple as a mapping."""
    if type(value) is dict or isinstance(value, Mapping):  # The first test is much faster.
        return value
    return dict(value._asdict()) if hasattr(value, "_asdict") else None


def rough_size(value: Any, depth: int = 0) -> int:
    """Estimate a value's bytes in Arrow. A list is judged by its first member."""
    if type(value) in _SMALL or depth > limits.MAX_NESTING:
        return 8
    if isinstance(value, str | bytes):
        return 8 + len(value)
    if isinstance(value, list):
        return 8 + (len(value) * rough_size(value[0], depth + 1) if value else 0)
    if isinstance(value, np.ndarray):
        return 8 + value.nbytes
    members = value if isinstance(value, tuple) else (as_record(value) or {}).values()
    return 8 + sum([8 if type(each) in _SMALL else rough_size(each, depth + 1) for each in members])


def to_batches(records: Sequence[Record], infos: Collection[str] = ()) -> Iterator[pa.RecordBatch]:
    """One batch, or several where a column has values of unlike types. Columns in `infos` become JSON."""
    columns = {}
    for name in _keys(records):
        values = [record.get(name) for record in records]
        try:
            if name in infos:
                values = [_info(value) for value in values]
            try:
                columns[name] = _column(values, 0)
                continue
            except _Mixed:
                groups: dict[Hashable, list[Record]] = {}
                for record, value in zip(records, values, strict=True):
                    groups.setdefault(_signature(value, 0), []).append(record)
            if len(groups) == 1:  # The mixture is within each cell.
                columns[name] = _as_json(values), UNTYPED
                continue
        except (DataError, pa.ArrowException, UnicodeError) as error:
            raise DataError(error, place=f"column {name!r}") from error
        for group in groups.values():
            yield from to_batches(group, infos)
        return
    if not columns:
        raise DataError("a step has no columns", "Give each an id, a step number and an action.")
    yield pa.RecordBatch.from_struct_array(_struct(columns))


def _keys(records: Sequence[Record]) -> list[Any]:
    keys = list(dict.fromkeys(itertools.chain.from_iterable(records)))
    if len(keys) > MAX_COLUMNS or len(keys) * len(records) > _MOST_CELLS:
        raise DataError(
            f"{len(records):,} dicts have {len(keys):,} different keys, too many for columns",
            "Give every step the same keys, or use lists.",
        )
    return keys


def _struct(columns: Mapping[Any, _Column]) -> pa.StructArray:
    fields = [pa.field(str(name), column.type, metadata=mark) for name, (column, mark) in columns.items()]
    if len({field.name for field in fields}) < len(fields):
        raise DataError("two keys are the same as text", "Rename one.")
    return pa.StructArray.from_arrays([column for column, _ in columns.values()], fields=fields)


def _column(values: list[Any], depth: int) -> _Column:
    limits.check_nesting(depth)
    types = set(map(type, values))
    has_nulls, types = type(None) in types, types - {type(None)}
    if not types:
        return pa.nulls(len(values)), None
    if types == {int, float} or (len(types) == 1 and types <= _SCALARS.keys()):
        try:
            return pa.array(values, _SCALARS[float if float in types else types.pop()]), PLAIN
        except (OverflowError, pa.ArrowInvalid):  # An integer that is too long for the type.
            raise _Mixed from None
    if len(types) > 1:
        raise _Mixed
    if not has_nulls:
        return _of_one_type(values, depth)
    column, mark = _of_one_type([value for value in values if value is not None], depth)
    return spread_out(column, np.array([value is not None for value in values])), mark


def _of_one_type(values: list[Any], depth: int) -> _Column:
    first = values[0]
    if isinstance(first, np.ndarray | np.number | np.bool_ | np.datetime64):
        return _from_numpy(values, depth)
    if as_record(first) is not None:
        records = [as_record(value) or {} for value in values]
        columns = {key: _column([each.get(key) for each in records], depth + 1) for key in _keys(records)}
        return (_struct(columns) if columns else pa.array(records, pa.struct([]))), None
    if isinstance(first, list | tuple):
        flat = list(itertools.chain.from_iterable(values))
        if any(hasattr(kind, "_asdict") or issubclass(kind, Mapping) for kind in set(map(type, flat))):
            return _as_json(values), UNTYPED  # A struct would give each record the keys of all.
        members, mark = _column(flat, depth + 1)
        if mark is UNTYPED:
            return _as_json(values), UNTYPED
        if members.type == pa.null() and flat:  # As beside numbers, where an empty member is NaN.
            members = members.cast(pa.float64())
        elif (
            members.type == pa.float64() and int in set(map(type, flat)) and any(map(_has_ints_only, values))
        ):
            raise _Mixed  # If the column ends up as text, [1] must not have become [1.0].
        return pa.LargeListArray.from_arrays(offsets_of(list(map(len, values))), members), mark
    if isinstance(first, decimal.Decimal):
        return pa.array(map(_digits, values), pa.string()), UNTYPED
    if hasattr(first, "to_utc_datetime"):  # Beam's Timestamp.
        return pa.array([value.to_utc_datetime() for value in values], TIMESTAMP), None
    if isinstance(first, dt.datetime | dt.time):
        if len({value.tzinfo is None for value in values}) > 1:
            raise _Mixed
        if isinstance(first, dt.datetime):
            return pa.array(values, TIMESTAMP if first.tzinfo else pa.timestamp("us")), None
        if first.tzinfo is None:
            return pa.array(values), None
    elif isinstance(first, dt.date | dt.timedelta) or (isinstance(first, bytes | bytearray) and not depth):
        return pa.array(values), None
    return _column([_plain(value) for value in values], depth + 1)


def _has_ints_only(members: Sequence[Any]) -> bool:
    return set(map(type, members)) - {type(None)} == {int}


def _from_numpy(values: list[Any], depth: int) -> _Column:
    if len({(value.dtype, value.shape) for value in values}) > 1:
        raise _Mixed
    dtype = values[0].dtype
    if dtype.kind in "mM" and not values[0].shape:
        return pa.array(np.array(values).astype(f"{dtype.kind}8[us]")), None
    if dtype.kind not in "biuf" or isinstance(values[0], np.ma.MaskedArray):
        return _column([value.tolist() for value in values], depth + 1)
    return as_lists(np.array(values, dtype.newbyteorder("="))), None


def _signature(value: Any, depth: int) -> tuple[object, object]:
    """Equal for values that fit one Arrow type, unless each is a mixture in itself."""
    limits.check_nesting(depth)
    detail: Hashable = None
    if isinstance(value, np.ndarray | np.generic):
        detail = value.dtype, value.shape
    elif isinstance(value, int):
        detail = abs(value) > 2**53, -(2**63) <= value < 2**63
    elif isinstance(value, dt.datetime | dt.time):
        detail = value.tzinfo is None
    elif (record := as_record(value)) is not None:
        detail = frozenset((key, _signature(member, depth + 1)) for key, member in record.items())
    elif isinstance(value, list | tuple):
        detail = frozenset(_signature(member, depth + 1) for member in value)
    return type(value), detail


def _digits(value: decimal.Decimal) -> str:
    return format(value, "f") if abs(value.adjusted()) < _LONGEST_DECIMAL else str(value)


def _plain(value: Any) -> Any:
    """What stands in JSON for a value that JSON lacks."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "c":
        return value.tolist()
    if isinstance(value, decimal.Decimal):
        return int(value) if _digits(value).lstrip("-").isdigit() else float(value)
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if isinstance(value, dt.date | dt.time):
        return value.isoformat()
    if hasattr(value, "to_utc_datetime"):
        return value.to_utc_datetime(has_tz=True).isoformat()
    if isinstance(value, dt.timedelta | uuid.UUID):
        return str(value)
    for base, convert in ((str, str.__str__), (int, int), (float, float)):  # Enums, for example.
        if isinstance(value, base):
            return convert(value)
    raise DataError(
        f"a value of type {type(value).__name__} cannot be stored",
        "Give numbers, text, times, lists or dicts.",
    )


def _json_value(value: Any, depth: int = 0) -> Any:
    limits.check_nesting(depth)
    if value is None or type(value) in _SCALARS:
        return value
    if (record := as_record(value)) is not None:
        return {str(key): _json_value(member, depth + 1) for key, member in record.items()}
    if isinstance(value, list | tuple):
        return [_json_value(member, depth + 1) for member in value]
    return _json_value(_plain(value), depth + 1)


def json_text(value: Any) -> str:
    """The cell of a value that is kept as text, having no other type."""
    return _ENCODER.encode(_json_value(value))


def _as_json(values: list[Any]) -> pa.Array:
    return pa.array([None if value is None else json_text(value) for value in values], pa.string())


def _info(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return _ENCODER.encode(to_json_value(as_record(value) or value, _json_value))


@dataclass(frozen=True)
class RecordChunk:
    """A few MB of records, in a form that is cheap to send.

    `streams` has a batch in Arrow's IPC format for each schema, and `places` each column's position.
    """

    streams: list[bytes]
    places: dict[str, int]

    def batches(self) -> Iterator[pa.RecordBatch]:
        for stream in self.streams:
            yield from pa.ipc.open_stream(stream)


def merge_places(found: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """Each column's last position in any row, which orders the columns alike however rows are batched."""
    places: dict[str, int] = {}
    for each in found:
        for name, place in each.items():
            places[name] = max(place, places.get(name, 0))
        if len(places) > MAX_COLUMNS:
            raise DataError(f"the steps have over the limit of {MAX_COLUMNS:,} keys", "Use lists.")
    return places


class Chunker:
    def __init__(self, mapping: UserMapping) -> None:
        self._mapping = mapping
        self._records: list[Record] = []
        self._batches: list[pa.RecordBatch] = []
        self._size = 0

    def add(self, element: Any) -> Iterator[RecordChunk]:
        if isinstance(element, pa.RecordBatch | pa.Table):
            yield from self._add_arrow(element)
            return
        if (record := as_record(element)) is None:
            raise DataError(
                f"a step is a {type(element).__name__}: {repr(element)[:60]}",
                "Give dicts, Beam Rows, NamedTuples, or Arrow batches or tables.",
            )
        self._records.append(record)
        self._size += rough_size(record)
        if self._size >= BATCH_BYTES or len(self._records) >= _MOST_RECORDS:
            yield from self.flush()

    def _add_arrow(self, element: pa.RecordBatch | pa.Table) -> Iterator[RecordChunk]:
        if len(set(element.schema.names)) < element.num_columns:
            raise DataError("two columns have the same name", "Rename one.")
        for batch in element.to_batches() if isinstance(element, pa.Table) else [element]:
            rows = max(1, BATCH_BYTES * len(batch) // max(1, batch.nbytes))
            for start in range(0, len(batch), rows):
                self._batches.append(batch.slice(start, rows))
                self._size += self._batches[-1].nbytes
                if self._size >= BATCH_BYTES or len(self._batches) >= _MOST_RECORDS:
                    yield from self.flush()

    def flush(self) -> Iterator[RecordChunk]:
        records, batches = self._records, self._batches
        self._records, self._batches, self._size = [], [], 0
        orders = {*map(tuple, records), *(tuple(batch.schema.names) for batch in batches)}
        places = merge_places({str(name): place for place, name in enumerate(order)} for order in orders)
        if records:
            batches += to_batches(records, find_roles(sorted(places), self._mapping).columns.get("infos", ()))
        alike: dict[bytes, list[pa.RecordBatch]] = {}
        for batch in batches:  # Serialised, since schemas that differ in metadata compare as equal.
            alike.setdefault(batch.schema.serialize().to_pybytes(), []).append(batch)
        if alike:
            yield RecordChunk([_to_stream(group) for group in alike.values()], places)


def _to_stream(batches: list[pa.RecordBatch]) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batches[0].schema) as writer:
        writer.write_batch(pa.concat_batches(batches) if len(batches) > 1 else batches[0])
    return bytes(sink.getvalue().to_pybytes())
