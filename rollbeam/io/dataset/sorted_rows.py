"""A cache of rows that are sorted by hash, in a few Parquet files, for finding some among millions.

Each row is derived from a unit that never changes, such as a data file. A segment holds all the rows of the
units that its footer names. Units that no segment covers are read directly, so segments can be lost,
overlap or be replaced at any moment, and need no commit. Small ones are merged as they come.
"""

import collections
import contextlib
import itertools
import json
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, StorageError
from rollbeam.io.concurrency import map_at_once
from rollbeam.io.dataset.data_file import FOOTER_KEY, reading
from rollbeam.io.storage.contract import Outage
from rollbeam.io.storage.location import Location

# Segments are sorted in memory, so this bounds a writer's.
SEGMENT_ROWS = 1 << 20
_GROUP_ROWS = 1 << 14
# A segment this small always joins the next one.
_SMALL_ROWS = 1 << 10
# A small commit merges no more than this, so that it never pays for the dataset's size.
_CHEAP_ROWS = 1 << 17
_ATTEMPTS = 3
Keep = Callable[[pa.Table], Array]


def among(hashes: Array, ordered: Array) -> Array:
    """Per hash, whether it is one of the sorted hashes `ordered`."""
    if not len(ordered):
        return np.zeros(len(hashes), bool)
    return np.asarray(ordered.take(np.searchsorted(ordered, hashes), mode="clip") == hashes)


class _Gone(Exception):
    """A segment has been replaced since it was listed, or is damaged."""


@dataclass(eq=False)
class _Segment:
    """`bounds` has each row group's least and greatest hash. `owns` marks the units to take from here."""

    location: Location
    metadata: pq.FileMetaData
    units: list[str]
    bounds: Array
    owns: Array = field(default_factory=lambda: np.zeros(0, bool))

    @property
    def rows(self) -> int:
        return int(self.metadata.num_rows)


class SortedRows:
    """The segments named `KIND-*.index` in a folder.

    The methods' `load` gives a unit's rows in `schema`, whose first column is `hash`.
    """

    def __init__(self, folder: Location, kind: str, schema: pa.Schema) -> None:
        self._folder, self._kind = folder, kind
        self._schema = schema.append(pa.field("unit", pa.int32()))
        self._at_once = 1 if folder.is_local else 8
        self._segments: list[_Segment] = []
        self._covered: set[str] = set()
        self._damaged: set[str] = set()

    def find(
        self,
        units: dict[str, int],
        load: Callable[[str], pa.Table],
        hashes: Array | None,
        keep: Keep | None = None,
    ) -> pa.Table:
        """The rows of `units` that have one of the sorted `hashes`, or any, and that `keep` marks.

        Their column `unit` has the number that `units` gives to theirs.
        """

        def chosen(rows: pa.Table) -> pa.Table:
            rows = rows if hashes is None else rows.filter(among(rows["hash"].to_numpy(), hashes))
            return rows if keep is None else rows.filter(keep(rows))

        def from_segment(segment: _Segment) -> pa.Table:
            rows = self._joined([chosen(part) for part in self._read(segment, hashes)])
            found, places = np.unique(rows["unit"].to_numpy(), return_inverse=True)
            numbers = [units.get(segment.units[each], -1) if segment.owns[each] else -1 for each in found]
            return _with_units(rows, np.array(numbers, np.int32)[places])

        def from_unit(name: str) -> pa.Table:
            rows = chosen(load(name))
            return _with_units(rows, np.full(len(rows), units[name], np.int32))

        parts: list[pa.Table] = []
        if not units or (hashes is not None and not len(hashes)):
            return self._joined(parts)
        for attempt in range(_ATTEMPTS + 1):
            if attempt == _ATTEMPTS:
                self._use([])
            elif attempt or not self._covered.issuperset(units):
                self._list()
            with contextlib.suppress(_Gone):
                parts = self._each(from_segment, self._segments)
                break
        return self._joined(parts + self._each(from_unit, sorted(units.keys() - self._covered)))

    def renew(
        self,
        units: Collection[str],
        load: Callable[[str], pa.Table | None],
        is_dead: Callable[[str], bool],
        *,
        purge: bool = False,
    ) -> None:
        """Cover all `units` that `load` can read. With `purge`, no segment keeps a dead unit's rows."""
        if purge or not self._covered.issuperset(units):
            self._list()
        self._folder.for_each(Location.delete, [self._folder / name for name in self._damaged])
        self._damaged.clear()
        for segment in list(self._segments) if purge else ():
            if any(map(is_dead, segment.units)):
                self._merge({}, [segment], is_dead)
        parts: dict[str, pa.Table] = {}
        rows, missing = 0, [name for name in units if name not in self._covered]
        for start in range(0, len(missing), self._at_once):
            names = missing[start : start + self._at_once]
            for name, loaded in zip(names, self._each(load, names), strict=True):
                if loaded is not None:
                    parts[name], rows = loaded, rows + len(loaded)
                if rows >= SEGMENT_ROWS // 2:
                    self._merge(parts, [], is_dead)
                    parts, rows = {}, 0
        if parts:
            most, small = min(max(_CHEAP_ROWS, 4 * rows), SEGMENT_ROWS), []
            for segment in reversed(self._segments):
                if segment.rows <= max(2 * rows, _SMALL_ROWS) and rows + segment.rows <= most:
                    small.append(segment)
                    rows += segment.rows
            self._merge(parts, small, is_dead)

    def check(self) -> None:
        """Read every segment, so that the next `renew` replaces those that are damaged."""
        self._list()
        for segment in self._segments:
            with contextlib.suppress(_Gone):
                collections.deque(self._read(segment, None), 0)
        self._list()

    def _each(self, call: Callable[..., Any], items: Sequence[object]) -> list[Any]:
        return map_at_once(call, items, self._at_once)

    def _joined(self, parts: Sequence[pa.Table]) -> pa.Table:
        return pa.concat_tables([self._schema.empty_table(), *parts])

    def _list(self) -> None:
        def opened(name: str) -> _Segment | None:
            with contextlib.suppress(_Gone), self._opening(location := self._folder / name) as file:
                metadata = pq.read_metadata(file)
                footer = json.loads(metadata.metadata[FOOTER_KEY])
                if metadata.schema.to_arrow_schema() != self._schema:
                    raise ValueError("it has other columns")
                bounds = np.array(footer["bounds"], np.uint64).reshape(metadata.num_row_groups, 2)
                return _Segment(location, metadata, footer["units"], bounds)
            return None

        names: set[str] = set()
        try:
            names = {name for name in self._folder.children() if name.startswith(f"{self._kind}-")}
        except StorageError as error:
            if isinstance(error, Outage) or not self._folder.is_read_only:  # A web server may list nothing.
                raise
        names -= self._damaged
        known = [segment for segment in self._segments if segment.location.name in names]
        new = sorted(names - {segment.location.name for segment in known})
        self._use([*known, *filter(None, self._each(opened, new))])

    def _use(self, segments: list[_Segment]) -> None:
        segments = sorted(segments, key=lambda segment: (-segment.rows, segment.location.name))
        if segments != self._segments:
            self._segments, self._covered = segments, set()
            for segment in segments:
                segment.owns = np.array([name not in self._covered for name in segment.units], bool)
                self._covered.update(segment.units)

    @contextlib.contextmanager
    def _opening(self, location: Location) -> Iterator[IO[bytes]]:
        try:
            with location.open() as file, reading(location):
                yield file
        except DataError:
            self._damaged.add(location.name)
            raise _Gone from None
        except (FileNotFoundError, StorageError) as error:
            if isinstance(error, Outage):
                raise
            raise _Gone from None

    def _read(self, segment: _Segment, hashes: Array | None) -> Iterator[pa.Table]:
        groups = np.arange(len(segment.bounds))
        if hashes is not None:
            low, high = segment.bounds.T
            groups = groups[np.searchsorted(hashes, low) < np.searchsorted(hashes, high, "right")]
        if len(groups):
            with self._opening(segment.location) as opened:
                file = pq.ParquetFile(
                    opened, metadata=segment.metadata, pre_buffer=False, page_checksum_verification=True
                )
                yield from (file.read_row_group(group, use_threads=False) for group in groups.tolist())

    def _merge(self, parts: dict[str, pa.Table], old: list[_Segment], is_dead: Callable[[str], bool]) -> None:
        """Make one segment of some units' rows and of the `old` segments, which it replaces."""
        names = list(parts)
        tables = [_with_units(rows, np.full(len(rows), n, np.int32)) for n, rows in enumerate(parts.values())]
        for segment in old:
            with contextlib.suppress(_Gone):  # Another writer has merged it already.
                if (kept := segment.owns & ~np.array(list(map(is_dead, segment.units)), bool)).any():
                    rows = self._joined(list(self._read(segment, None)))
                    numbers = np.where(kept, len(names) + np.cumsum(kept) - 1, -1).astype(np.int32)
                    tables.append(_with_units(rows, numbers[rows["unit"].to_numpy()]))
                    names += itertools.compress(segment.units, kept)
        new = [self._save(self._joined(tables), names)] if names else []
        self._folder.for_each(Location.delete, [segment.location for segment in old])
        self._use([segment for segment in self._segments if segment not in old] + new)

    def _save(self, rows: pa.Table, units: list[str]) -> _Segment:
        rows = rows.take(np.argsort(rows["hash"].to_numpy())).combine_chunks()
        hashes, starts = rows["hash"].to_numpy(), np.arange(0, len(rows), _GROUP_ROWS)
        bounds = np.stack([hashes[starts], hashes[np.minimum(starts + _GROUP_ROWS, len(rows)) - 1]], axis=1)
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(
            sink,
            self._schema,
            compression="zstd",
            use_dictionary=self._schema.names[1:],
            column_encoding={"hash": "DELTA_BINARY_PACKED"},
            write_statistics=False,
            write_page_checksum=True,
            store_schema=False,
        ) as writer:
            for start in starts.tolist():
                writer.write_table(rows.slice(start, _GROUP_ROWS))
            footer = {"units": units, "bounds": bounds.tolist()}
            writer.add_key_value_metadata({FOOTER_KEY: json.dumps(footer)})
        location, data = self._folder / f"{self._kind}-{uuid.uuid4().hex}.index", sink.getvalue()
        location.write_bytes(data.to_pybytes())
        return _Segment(location, pq.read_metadata(pa.BufferReader(data)), units, bounds)


def _with_units(rows: pa.Table, units: Array) -> pa.Table:
    """The rows with this column `unit`, less those for which it is -1."""
    rows = rows.select([name for name in rows.column_names if name != "unit"])
    rows = rows.append_column("unit", pa.array(units, pa.int32()))
    return rows if (units >= 0).all() else rows.filter(units >= 0)
