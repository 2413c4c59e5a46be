"""RLlib's row files. They have no step number: order is by folder, then file, then row."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes, offsets_of
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.io.formats.contract import Format, History, Notes, Part, Source, Survey, Task, content_hash
from rollbeam.io.formats.numbering import Runs, StepCounter
from rollbeam.io.formats.parquet_files import first_schema, parquet_files
from rollbeam.io.formats.rllib.row_files import (
    REQUIRED,
    Stretch,
    read_runs,
    read_stretches,
    to_episodes,
)
from rollbeam.io.formats.rllib.writes import RepeatFinder, Write, group_writes, in_written_order, write_key

_TASK_BYTES = 16 << 20
_TASK_FILES = 500
# Several runs of the recorder can share folders, so a write's forerunner may be a few writes back.
_NEIGHBOURS = 4


@dataclass
class _Reading:
    """A task's rows, with the numbered runs that they form."""

    stretches: list[Stretch] = field(default_factory=list)
    runs: list[Runs] = field(default_factory=list)
    first_t: list[Array] = field(default_factory=list)
    size: int = 0

    def task(self) -> Task:
        keys = tuple(dict.fromkeys(stretch.location.url for stretch in self.stretches))
        runs = Runs(
            pa.concat_arrays([runs.ids for runs in self.runs]),
            np.concatenate([runs.lengths for runs in self.runs]),
            np.concatenate([runs.endings for runs in self.runs]),
        )
        return Task(keys, runs.rows, (self.stretches, runs, np.concatenate(self.first_t)))


class RllibRows(Format):
    name = "rllib-rows"

    def recognises(self, source: Source) -> bool:
        schema = first_schema(source)
        return schema is not None and set(schema.names) >= set(REQUIRED) and "t" not in schema.names

    def parts(self, source: Source) -> list[Part]:
        return in_written_order([Part((entry,)) for entry in parquet_files(source)])

    def context(self, parts: Sequence[Part], is_new: Sequence[bool]) -> Iterable[int]:
        writes = [
            list(group) for _, group in itertools.groupby(range(len(parts)), lambda i: write_key(parts[i]))
        ]
        near = {
            neighbour
            for index, files in enumerate(writes)
            if any(is_new[file] for file in files)
            for neighbour in range(max(0, index - _NEIGHBOURS), min(len(writes), index + _NEIGHBOURS + 1))
        }
        return [file for index in near for file in writes[index]]

    def survey(self, part: Part) -> Survey:
        # With the name, because one-row files of a small discrete environment can be identical.
        fingerprint = hashlib.sha256(f"{part.location.name} {content_hash(part.files)}".encode()).hexdigest()
        return Survey(part, fingerprint, read_runs(part.location))

    def plan(self, surveys: Sequence[Survey], history: History, notes: Notes) -> Iterator[Task]:
        counter = StepCounter(history.open_episodes, "Remove the rows that repeat it.")
        reading = _Reading()
        for survey, skipped in _new_rows(surveys, notes):
            rows = survey.detail.rows
            step = max(1, rows * _TASK_BYTES // max(1, survey.part.files[0].size))
            for start in range(skipped, rows, step):
                stop = min(rows, start + step)
                runs = survey.detail.slice_rows(start, stop)
                reading.stretches.append(Stretch(survey.part.location, start, stop))
                reading.runs.append(runs)
                reading.first_t.append(counter.number(runs, survey.part.location, start))
                reading.size += survey.part.files[0].size * (stop - start) // rows
                if reading.size >= _TASK_BYTES // 2 or len(reading.stretches) >= _TASK_FILES:
                    yield reading.task()
                    reading = _Reading()
        counter.check_ids()
        if reading.stretches:
            yield reading.task()

    def read(self, task: Task, notes: Notes) -> Iterator[Episodes]:
        stretches, runs, first_t = task.detail
        offsets, start = offsets_of(runs.lengths), 0
        for rows in read_stretches(stretches):
            cut = runs.slice_rows(start, start + len(rows.batch))
            first = int(np.searchsorted(offsets, start, "right")) - 1
            numbers = first_t[first : first + len(cut.ids)].copy()
            numbers[0] += start - offsets[first]
            yield to_episodes(rows, cut, numbers).joined()
            start += len(rows.batch)


def _new_rows(surveys: Sequence[Survey], notes: Notes) -> Iterator[tuple[Survey, int]]:
    """Each file to convert, and how many of its first rows are repeats."""
    finder = RepeatFinder()
    fresh: list[tuple[Survey, Runs]] = []
    for write in group_writes(surveys):
        for survey, repeated in _by_file(write, finder.repeated_rows(write)):
            runs = survey.detail.slice_rows(repeated, survey.detail.rows)
            if survey.converted:
                _check_order(fresh, survey, runs)
            else:
                notes.counts["repeats_dropped"] += repeated
                fresh.append((survey, runs))
                yield survey, repeated


def _by_file(write: Write, repeated: int) -> Iterator[tuple[Survey, int]]:
    for survey in write.files:
        yield survey, min(repeated, survey.detail.rows)
        repeated = max(0, repeated - survey.detail.rows)


def _check_order(fresh: list[tuple[Survey, Runs]], converted: Survey, later: Runs) -> None:
    for survey, runs in fresh[-_TASK_FILES:]:
        shared = runs.ids.filter(pc.is_in(runs.ids, later.ids))
        if len(shared):
            raise DataError(
                f"{survey.part.location}: it holds earlier steps of episode {shared[0].as_py()} than "
                f"{converted.part.location}, which is already converted. Convert into a new dataset."
            )
