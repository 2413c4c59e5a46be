"""Steps that come one by one or in batches of any size, as Arrow chunks of a few MB."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rollbeam.episodes.batch import BATCH_BYTES
from rollbeam.episodes.coerce import MAX_COLUMNS
from rollbeam.errors import DataError
from rollbeam.io.formats.tables.mapping import UserMapping, find_roles
from rollbeam.io.formats.tables.records import Record, as_record, rough_size, to_batches

# A waiting record takes several times its size in Arrow.
_MOST_RECORDS = 32_768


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
