"""Notes on episodes: what writers must remember of some, and the data files cannot tell.

A commit may name one file of them. An episode's latest note replaces its earlier ones.
"""

import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.io.dataset.data_file import reading
from rollbeam.io.dataset.log import CommitLog
from rollbeam.io.dataset.metadata import Commit, LogState
from rollbeam.io.dataset.stats import LastRow
from rollbeam.io.storage.location import Location

NOTES = "_notes"
# `passed_over` is the next `t` of an open episode that a condition did not select. The next three are a
# `LastRow`. `deleted` is the second hash of a deleted episode's id. The last three are an `Activity`.
NOTE_FIELDS = pa.schema(
    {
        "hash": pa.uint64(),
        "passed_over": pa.int64(),
        "source": pa.string(),
        "number": pa.int64(),
        "next_t": pa.int64(),
        "deleted": pa.uint64(),
        "reached": pa.int64(),
        "seen": pa.float64(),
        "timed_out": pa.bool_(),
    }
)


class Activity(NamedTuple):
    """An open episode had `reached` this many steps by the time `seen`. It may have `timed_out` there."""

    reached: int
    seen: float
    timed_out: bool = False


class IdSet(NamedTuple):
    """Episode ids, each as two hashes, since one alone would collide among a few billion episodes."""

    hashes: Array
    checks: Array

    @classmethod
    def of(cls, ids: pa.Array) -> "IdSet":
        return cls(hash_ids(ids), hash_ids(ids, 1))

    def holds(self, ids: pa.Array) -> Array:
        found = np.isin(hash_ids(ids), self.hashes)
        found[found] = np.isin(hash_ids(ids.filter(found), 1), self.checks)
        return np.asarray(found)


def _notes(columns: Mapping[str, object]) -> pa.Table:
    """Notes from some of their columns."""
    return pa.concat_tables([NOTE_FIELDS.empty_table(), pa.table(columns)], promote_options="default")


def note_rows(
    passed_over: Mapping[str, int],
    last_rows: Mapping[str, Sequence[object]],
    activity: Mapping[str, Activity] | None = None,
) -> pa.Table:
    """Notes from what a run found, by episode id."""
    rows = {eps_id: dict(zip(LastRow._fields, row, strict=True)) for eps_id, row in last_rows.items()}
    rows |= {eps_id: rows.get(eps_id, {}) | each._asdict() for eps_id, each in (activity or {}).items()}
    rows |= {eps_id: {"passed_over": next_t} for eps_id, next_t in passed_over.items()}
    notes = pa.Table.from_pylist(list(rows.values()), NOTE_FIELDS)
    return notes.set_column(0, "hash", pa.array(hash_ids(pa.array(list(rows), pa.string()))))


def deletion_notes(ids: IdSet) -> pa.Table:
    return _notes({"hash": ids.hashes, "deleted": ids.checks})


def timeout_notes(earlier: pa.Table, hashes: Array, reached: Array) -> pa.Table:
    """The notes of episodes that have timed out, with what their `earlier` ones say of their last rows."""
    own = earlier.take(pc.index_in(pa.array(hashes), earlier["hash"].combine_chunks()))
    last_rows = {name: own[name] for name in LastRow._fields}
    return _notes({"hash": hashes, **last_rows, "reached": reached, "timed_out": np.ones(len(hashes), bool)})


def inherited_notes(state: LogState) -> pa.Table:
    """The notes that commits of format version 1 hold, which the next commit must save."""
    held = state.version1 or {}
    return note_rows(held.get("passed_over", {}), held.get("last_rows", {}))


def latest(notes: pa.Table) -> pa.Table:
    """Each episode's last row."""
    _, from_end = np.unique(notes["hash"].to_numpy()[::-1], return_index=True)
    return notes.take(len(notes) - 1 - from_end)


def read_notes(root: Location, name: str) -> pa.Table:
    return read_side_file(root / NOTES / name, NOTE_FIELDS)


def read_side_file(place: Location, schema: pa.Schema) -> pa.Table:
    """A small Parquet file that a commit names."""
    remedy = "Restore it from a copy, or convert the dataset into a new one."
    try:
        data = pa.BufferReader(place.read_bytes())
    except FileNotFoundError:
        raise DataError("this file is missing", remedy, place=place) from None
    with reading(place, remedy):
        return (
            pq.ParquetFile(data, pre_buffer=False, page_checksum_verification=True)
            .read(use_threads=False)
            .cast(schema)
        )


def version_of(name: str) -> int:
    """The number of the commit that a file of notes was written for."""
    return int(name.partition("-")[0])


def append_with_notes(log: CommitLog, notes: pa.Table, make: Callable[[str | None], Commit]) -> bool:
    """Save the notes if there are any, and try to append the commit that `make` gives for their file's name.

    The name begins with the commit's number, so `clean` can tell a file that no commit will ever name.
    """
    if not len(notes):
        return log.append(make(None))
    name, sink = f"{log.state.version + 1:06d}-{uuid.uuid4().hex}.notes", pa.BufferOutputStream()
    pq.write_table(latest(notes), sink, compression="zstd", write_statistics=False, write_page_checksum=True)
    (log.root / NOTES / name).write_bytes(sink.getvalue().to_pybytes())
    if not (landed := log.append(make(name))):
        (log.root / NOTES / name).delete()
    return landed
