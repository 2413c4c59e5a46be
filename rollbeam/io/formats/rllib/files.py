"""The files of RLlib's recorder: what their names say, reading ranges of their rows, and warning of gaps.

It flushes its buffer as a "write": numbered blocks with one prefix, in a folder named for the worker and
its count of samples.
"""

import collections
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollbeam.episodes.batch import BATCH_BYTES, Ending, offsets_of
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, option
from rollbeam.io.formats.parquet_files import parquet_files
from rollbeam.io.sources.contract import Format, History, Notes, Part, Source, Survey, content_hash
from rollbeam.io.sources.discovery import partition
from rollbeam.io.steps.numbering import EpisodeRuns
from rollbeam.io.storage.location import Location

_BLOCK_FILE = re.compile(r"(.+_[0-9a-f]{32})_(\d{6,})-\d+\.parquet")
_FOLDER = re.compile(r"run-(\d+)-(\d+)")
# Several runs of the recorder can share folders, so a write's forerunner may be a few writes back.
_NEIGHBOURS = 4
# The old API stack's, which writes JSON instead.
JSON_FILE = re.compile(r"output-.*_(worker-\d+)_\d+\.json.*")
ONE_FORMAT = "A source holds one format: name each folder as a source of its own, or move this file out."
_T = TypeVar("_T")
TASK_FILES = 500
# A row group is read from its start by each task that shares it.
_TASKS_PER_GROUP = 8
# Dictionary pages can make large cells look small.
_MOST_LARGE_CELLS = 256
_CAUSE = "RLlib's recorder drops rows when one sample() fills output_max_rows_per_file twice: raise that."
# With several environments, an episode's next steps can wait in the buffer for this many writes.
_PATIENCE = 3


def write_name(part: Part) -> str:
    """The name of the write that made a file. Compared as text, these names grow with time."""
    match = _BLOCK_FILE.fullmatch(part.location.name)
    return match[1] if match else part.location.name


def write_key(part: Part) -> str:
    return f"{part.location.parent}/{write_name(part)}"


def worker_and_counter(location: Location) -> tuple[str, int] | None:
    match = _FOLDER.fullmatch(location.parent.name)
    return (f"{location.parent.parent}/{match[1]}", int(match[2])) if match else None


def by_write(surveys: Iterable[Survey]) -> Iterator[list[Survey]]:
    return (list(files) for _, files in itertools.groupby(surveys, lambda survey: write_key(survey.part)))


def named_fingerprint(part: Part) -> str:
    """A hash of a file's content and name. One-row files of a small discrete environment can be identical."""
    return hashlib.sha256(f"{part.location.name} {content_hash(part.files)}".encode()).hexdigest()


def report_missing_blocks(surveys: Iterable[Survey], notes: Notes) -> None:
    after = [survey.part for survey in surveys if survey.part.detail and not survey.converted]
    if after:
        notes.warn(
            f"The recorder's block numbers skip {sum(part.detail for part in after)} file(s), the first "
            f"just before {after[0].location}. Those rows are missing. If files were still arriving, "
            f"convert into a new dataset with {option('min_age')}."
        )


class RecordedFormat(Format):
    """The base class of the readers of the files that RLlib's recorder writes.

    A part is one file. Its detail counts the blocks that are missing just before it.
    """

    def parts(self, source: Source) -> list[Part]:
        for entry in source.files if self.options.format is None else ():
            if JSON_FILE.fullmatch(entry.location.name):
                raise DataError("it is RLlib's JSON, among Parquet files", ONE_FORMAT, place=entry.location)
        parts = []
        listed = (Part((entry,)) for entry in parquet_files(source))
        for _, folder in itertools.groupby(listed, lambda part: part.location.parent):
            files = list(folder)
            recorded = all(_BLOCK_FILE.fullmatch(part.location.name) for part in files)
            for _, write in itertools.groupby(
                sorted(files, key=write_name) if recorded else files, write_name
            ):
                previous = -1
                for part in write:
                    match = _BLOCK_FILE.fullmatch(part.location.name)
                    block = int(match[2]) if match and part.location != source.root else 0
                    parts.append(Part(part.files, max(0, block - previous - 1)))
                    previous = block
        return parts

    def context(self, parts: Sequence[Part], is_new: Sequence[bool]) -> Iterable[int]:
        """The writes and folders next to a new file, which it may repeat."""
        near: set[int] = set()
        for key, reach in ((write_key, _NEIGHBOURS), (_recorder_folder, 1)):
            keys = list(map(key, parts))
            groups = [list(files) for _, files in itertools.groupby(range(len(parts)), keys.__getitem__)]
            wanted = {
                neighbour
                for index, files in enumerate(groups)
                if any(is_new[file] for file in files)
                for neighbour in range(max(0, index - reach), min(len(groups), index + reach + 1))
            }
            near.update(file for index in wanted for file in groups[index])
        return near

    def waits_for(self, part: Part, earlier: Part) -> bool:
        """A worker's later blocks and writes go on with the episodes of its earlier ones."""
        return _stream(part.location) == _stream(earlier.location)


def _recorder_folder(part: Part) -> str:
    return part.location.parent.url if worker_and_counter(part.location) else part.key


def _stream(location: Location) -> str:
    found = worker_and_counter(location)
    return found[0] if found else location.parent.url


class FileRange(NamedTuple):
    """Rows `start:stop` of a file."""

    location: Location
    start: int
    stop: int


class Extent(NamedTuple):
    """A file's rows, their bytes before compression, and the rows of its largest row group."""

    rows: int
    size: int
    group_rows: int

    @classmethod
    def of(cls, file: pq.ParquetFile) -> "Extent":
        groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
        rows = [group.num_rows for group in groups]
        return cls(sum(rows), sum(group.total_byte_size for group in groups), max(rows, default=0))

    def cut(self, first: int, task_bytes: int) -> Iterator[tuple[int, int, int]]:
        """The start, stop and bytes of each stretch from row `first` on."""
        count = max(1, -(-self.size // task_bytes))
        step = max(1, -(-self.rows // count), self.group_rows // _TASKS_PER_GROUP)
        for start in range(first, self.rows, step):
            stop = min(self.rows, start + step)
            yield start, stop, self.size * (stop - start) // self.rows

    @property
    def large_cells_per_batch(self) -> int:
        return min(max(1, BATCH_BYTES * self.rows // max(1, self.size)), _MOST_LARGE_CELLS)


def in_tasks(items: Iterable[tuple[Location, int, _T]], task_bytes: int) -> Iterator[list[_T]]:
    """Items, each with its file and its bytes, in groups that are worth a task and stay in one partition."""
    held: list[_T] = []
    held_bytes, held_partition = 0, None
    for location, size, item in items:
        is_full = held_bytes >= task_bytes // 2 or len(held) >= TASK_FILES
        if held and (is_full or partition(location) != held_partition):
            yield held
            held, held_bytes = [], 0
        held.append(item)
        held_bytes, held_partition = held_bytes + size, partition(location)
    if held:
        yield held


def row_batches(file: pq.ParquetFile, stretch: FileRange, most: int) -> Iterator[tuple[int, pa.RecordBatch]]:
    """The stretch in batches of at most `most` rows, each with the number of its first row."""
    location, start, stop = stretch
    if start >= stop:
        return
    offsets = offsets_of([file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)])
    groups = np.flatnonzero((offsets[:-1] < stop) & (offsets[1:] > start)).tolist()
    row = int(offsets[groups[0]]) if groups else 0
    for batch in file.iter_batches(most, groups, use_threads=False):
        low, high = max(start, row), min(stop, row + len(batch))
        if low < high:
            yield low, batch.slice(low - row, high - low)
        row += len(batch)
        if row >= stop:
            return
    raise DataError("the file is damaged, or changed while it was being read", "Run again.", place=location)


def first_rows(file: pq.ParquetFile, count: int = 1) -> pa.RecordBatch | None:
    """The file's first `count` rows, or None if it has no rows."""
    return next(iter(file.iter_batches(count, use_threads=False)), None)


class Flushed(NamedTuple):
    """A write's files, and the runs in them that are no repeats."""

    files: Sequence[Survey]
    runs: EpisodeRuns


def report_abandoned(writes: Iterable[Flushed], notes: Notes) -> None:
    """Warn of episodes that were left open although their worker went on writing."""
    found = [each for recording in _recordings(writes) for each in _abandoned(recording)]
    if found:
        eps_id, write = found[0]
        notes.warn(
            f"Rows were probably lost: {len(found)} episode(s) stop without an end although their worker "
            f"went on writing, the first being {eps_id} in {write.files[0].part.location.parent}. "
            "Whole episodes may be missing too, and in row files a lost beginning cannot be seen: "
            f"what is left counts from step 0. {_CAUSE}"
        )


def _recordings(writes: Iterable[Flushed]) -> Iterator[list[Flushed]]:
    """Each worker's writes in order of time, cut where its counter starts again."""
    by_worker = collections.defaultdict(list)
    for write in writes:
        part = write.files[0].part
        if write.runs.rows and (found := worker_and_counter(part.location)):
            by_worker[found[0]].append((write_name(part), found[1], write))
    for timed in by_worker.values():
        recording: list[Flushed] = []
        previous = -1
        for _, counter, write in sorted(timed, key=lambda entry: entry[:2]):
            if counter <= previous:
                yield recording
                recording = []
            recording.append(write)
            previous = counter
        yield recording


def _abandoned(recording: list[Flushed]) -> Iterator[tuple[str, Flushed]]:
    interleaved = any((write.runs.endings[:-1] == Ending.OPEN).any() for write in recording)
    patience = _PATIENCE if interleaved else 1
    last_write: dict[str, int] = {}
    for index, (_, runs) in enumerate(recording):
        is_open = pa.array(runs.endings == Ending.OPEN)
        last_write.update(dict.fromkeys(runs.ids.filter(is_open).to_pylist(), index))
        for eps_id in runs.ids.filter(pc.invert(is_open)).to_pylist() if last_write else ():
            last_write.pop(eps_id, None)
    for eps_id, index in last_write.items():
        # Said once, by the run that converts the write which settles it.
        if index + patience < len(recording) and not recording[index + patience].files[0].converted:
            yield eps_id, recording[index]


def next_steps(ids: pa.Array, history: History) -> Array:
    """For each id, the step at which the destination expects it to go on."""
    open_episodes = history.open_episodes(ids)
    found = pc.index_in(ids, pa.array(list(open_episodes), pa.string())).fill_null(len(open_episodes))
    return np.asarray(np.array([*open_episodes.values(), 0], np.int64)[found.to_numpy()])


def report_gaps(ids: pa.Array, first_t: Array, expected: Array, notes: Notes) -> None:
    """Warn of the pieces that start after the step that was expected."""
    gaps = np.flatnonzero(first_t > expected)
    if gaps.size:
        first = int(gaps[0])
        notes.warn(
            f"The source lacks {(first_t - expected)[gaps].sum()} step(s) in {len(gaps)} gap(s), the first "
            f"being steps {expected[first]} to {first_t[first] - 1} of episode {ids[first].as_py()}. "
            "Later steps keep their t, so those episodes are not whole. Look for missing files."
        )
