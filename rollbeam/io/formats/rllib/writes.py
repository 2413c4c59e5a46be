"""Rows that RLlib's recorder wrote more than once.

By default it never empties its buffer, so each write begins with all of the one before. Stopping it twice
writes the tail twice. Either way the repeat is a whole earlier write at the start of a later one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending
from rollbeam.episodes.nests import Nest, leaves
from rollbeam.errors import DataError
from rollbeam.io.formats.contract import Survey
from rollbeam.io.formats.numbering import EpisodeRuns
from rollbeam.io.formats.rllib.columns import decode_column
from rollbeam.io.formats.rllib.recorder import by_write
from rollbeam.io.formats.rllib.row_files import StoredRows, read_stretches
from rollbeam.io.formats.rllib.salvage import malformed
from rollbeam.io.formats.rllib.stretches import FileRange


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
