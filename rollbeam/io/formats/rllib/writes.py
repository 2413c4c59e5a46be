"""RLlib's recorder flushes its buffer as a "write": files with one prefix in one folder.

By default it never empties the buffer, so each write begins with all of the one before. Stopping it twice
writes the tail twice. Either way the repeat is a whole earlier write at the start of a later one.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending
from rollbeam.episodes.nests import Nest, leaves
from rollbeam.io.formats.contract import Part, Survey
from rollbeam.io.formats.numbering import Runs
from rollbeam.io.formats.rllib.row_files import Rows, Stretch, decoded, read_stretches

_BLOCK_FILE = re.compile(r"(.+_[0-9a-f]{32})_(\d{6,})-\d+\.parquet")


def write_key(part: Part) -> str:
    match = _BLOCK_FILE.fullmatch(part.location.name)
    return f"{part.location.parent}/{match[1]}" if match else part.key


def in_written_order(parts: list[Part]) -> list[Part]:
    """From natural order. The recorder's prefixes grow with time when compared as text, digits and all."""
    ordered = []
    for _, group in itertools.groupby(parts, lambda part: part.location.parent):
        files = list(group)
        recorded = all(_BLOCK_FILE.fullmatch(part.location.name) for part in files)
        ordered += sorted(files, key=write_key) if recorded else files
    return ordered


@dataclass(frozen=True)
class Write:
    """The surveys of a write's files in order. Each survey's detail is the file's `Runs`."""

    files: list[Survey]
    runs: Runs

    def stretches(self, start: int, stop: int) -> Iterator[Stretch]:
        offset = 0
        for survey in self.files:
            low, high = max(start - offset, 0), min(stop - offset, survey.detail.rows)
            if low < high:
                yield Stretch(survey.part.location, low, high)
            offset += survey.detail.rows

    def value(self, row: int, column: str) -> Nest:
        rows = next(read_stretches(self.stretches(row, row + 1)))
        return decoded(rows, column) if column in rows.batch.schema.names else None


def group_writes(surveys: Sequence[Survey]) -> Iterator[Write]:
    for _, group in itertools.groupby(surveys, lambda survey: write_key(survey.part)):
        files = list(group)
        yield Write(files, Runs.concat([survey.detail for survey in files]))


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
        if not _same_rows(earlier, write, shared):
            return 0
        if write.runs.rows <= earlier.runs.rows:
            if _could_loop(earlier):
                return 0
            self._latest[first_id] = earlier
        return shared


def _could_loop(write: Write) -> bool:
    """Whether the same rows could honestly come next, as when an agent keeps walking into a wall."""
    if len(write.runs.ids) > 1 or write.runs.endings[0] != Ending.OPEN:
        return False
    last = write.value(write.runs.rows - 1, "new_obs")
    return last is None or _same(last, write.value(0, "obs"))


def _same_rows(left: Write, right: Write, count: int) -> bool:
    ours, theirs = (read_stretches(side.stretches(0, count)) for side in (left, right))
    held: list[Rows | None] = [None, None]
    while (one := held[0] or next(ours, None)) and (other := held[1] or next(theirs, None)):
        size = min(len(one.batch), len(other.batch))
        if one.batch.schema.names != other.batch.schema.names:
            return False
        for name in one.batch.schema.names:
            # Equal values can be pickled differently, so stored bytes that differ settle nothing.
            if one.batch[name][:size] != other.batch[name][:size]:
                values = (decoded(_cut(rows, 0, size), name) for rows in (one, other))
                if not _same(*values):
                    return False
        held = [
            _cut(rows, size, len(rows.batch)) if size < len(rows.batch) else None for rows in (one, other)
        ]
    return True


def _cut(rows: Rows, start: int, stop: int) -> Rows:
    stretches, offset = [], 0
    for location, low, high in rows.stretches:
        if (first := max(start - offset, 0)) < (last := min(stop - offset, high - low)):
            stretches.append(Stretch(location, low + first, low + last))
        offset += high - low
    return Rows(rows.batch.slice(start, stop - start), stretches)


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
