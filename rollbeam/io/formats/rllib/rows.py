"""RLlib's row files. They have no step number: order is by folder, then file, then row."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.io.exports.rllib_rows import RllibRowsWriter
from rollbeam.io.formats.contract import History, Notes, Part, Source, Survey, Task
from rollbeam.io.formats.numbering import EpisodeRuns, StepCounter
from rollbeam.io.formats.parquet_files import open_parquet, parquet_files
from rollbeam.io.formats.rllib.columns import EXPORTED_MARK, is_pickled
from rollbeam.io.formats.rllib.losses import Flushed, report_abandoned
from rollbeam.io.formats.rllib.recorder import (
    RecordedFormat,
    named_fingerprint,
    report_missing_blocks,
    worker_and_counter,
)
from rollbeam.io.formats.rllib.row_columns import decode_rows
from rollbeam.io.formats.rllib.row_files import StoredRows, read_stretches, schema_fault, survey_rows
from rollbeam.io.formats.rllib.salvage import salvaged
from rollbeam.io.formats.rllib.steps import FLAGS, Numbered, to_episodes
from rollbeam.io.formats.rllib.stretches import FileRange, first_rows, in_tasks
from rollbeam.io.formats.rllib.writes import RepeatFinder, group_writes
from rollbeam.io.storage import Location

TASK_BYTES = 32 << 20
# Names that RLlib never gives these columns. A file that has one is a plain table.
_STEP_NAMES = {"t", "step", "steps", "timestep", "time_step", "step_id", "step_idx", "step_index"}
_OTHER_NAMES = {
    ("rewards",): {"reward", "rew", "r"},
    ("new_obs",): {"next_obs", "next_observation", "next_observations", "next_state", "obs_next"},
    FLAGS: {"done", "terminal", "terminals", "terminated", "truncated", "is_terminal", "is_last"},
}


class RllibRows(RecordedFormat):
    writer = RllibRowsWriter
    marks_actions = True

    def recognises(self, source: Source) -> bool:
        for entry in parquet_files(source):
            with contextlib.suppress(DataError), open_parquet(entry.location) as file:
                if file.metadata.num_rows:
                    first = None if schema_fault(file.schema_arrow) else first_rows(file)
                    return first is not None and self._is_ours(first, entry.location)
        return False

    def _is_ours(self, first: pa.RecordBatch, location: Location) -> bool:
        if is_pickled(first.schema.field("obs"), first["obs"]):
            return True  # No other format could decode it.
        names = {name.lower() for name in first.schema.names}
        if self.options.mapping:
            return False
        if "t" in names:
            return any(field.metadata == EXPORTED_MARK for field in first.schema)
        if worker_and_counter(location):
            return True
        renamed = any(
            names & {*ours, *others} and not set(ours) & set(first.schema.names)
            for ours, others in _OTHER_NAMES.items()
        )
        as_text = first["obs"].type in (pa.string(), pa.large_string())
        return not (renamed or as_text or names & _STEP_NAMES or _is_episode_per_row(first))

    def survey(self, part: Part) -> Survey:
        found = survey_rows(part.location, skips=self.options.on_error == "skip")
        return Survey(part, named_fingerprint(part), found)

    def plan(self, surveys: Sequence[Survey], history: History, notes: Notes) -> Iterator[Task]:
        report_missing_blocks(surveys, notes)
        counter = StepCounter(history.open_episodes, "Remove the rows that repeat it.")

        def numbered() -> Iterator[tuple[Location, int, tuple[FileRange, Numbered]]]:
            for survey, skipped in _new_rows(surveys, notes):
                location = survey.part.location
                for start, stop, size in survey.detail.extent.cut(skipped, TASK_BYTES):
                    runs = survey.detail.runs.slice_rows(start, stop)
                    first_t = counter.number(runs, location, start)
                    yield location, size, (FileRange(location, start, stop), Numbered(runs, first_t))

        tasks = list(map(_task, in_tasks(numbered(), TASK_BYTES)))
        counter.check_ids()
        yield from tasks

    def read(self, task: Task, notes: Notes) -> Iterator[Episodes]:
        stretches, numbered = task.detail
        shifts: dict[str, int] = {}  # From a file's row numbers to the task's.
        position = 0
        for location, start, stop in stretches:
            shifts[location.url] = position - start
            position += stop - start
        for rows in read_stretches(stretches, functools.partial(self.reject, notes=notes)):
            positions = [np.arange(start, stop) + shifts[at.url] for at, start, stop in rows.stretches]
            yield from self._decode(rows, numbered, np.concatenate(positions), notes)

    def _decode(self, rows: StoredRows, numbered: Numbered, positions: Array, notes: Notes) -> list[Episodes]:
        def decode(chosen: Array) -> Episodes:
            whole = chosen[-1] - chosen[0] + 1 == len(chosen)
            batch = rows.batch.slice(chosen[0], len(chosen)) if whole else rows.batch.take(chosen)
            pieces = numbered.at(positions[chosen])
            return to_episodes(_with_logged_t(pieces, batch), decode_rows(batch)).joined()

        def reject(row: int, cause: DataError) -> None:
            self.reject(DataError(cause, place=rows.place(row)), notes)

        return salvaged(len(rows.batch), decode, reject)


def _task(held: list[tuple[FileRange, Numbered]]) -> Task:
    stretches, parts = zip(*held, strict=True)
    # Not `EpisodeRuns.concat`, which would merge runs that each have a first step.
    runs = EpisodeRuns(
        pa.concat_arrays([part.runs.ids for part in parts]),
        np.concatenate([part.runs.lengths for part in parts]),
        np.concatenate([part.runs.endings for part in parts]),
    )
    keys = tuple(dict.fromkeys(stretch.location.url for stretch in stretches))
    return Task(
        keys, runs.rows, (stretches, Numbered(runs, np.concatenate([part.first_t for part in parts])))
    )


def _is_episode_per_row(first: pa.RecordBatch) -> bool:
    """RLlib stores an observation of two axes as a tensor. Lists of lists beside lists are sequences."""
    obs, actions = first["obs"].type, first["actions"].type
    has_scalars = any(name in first.schema.names for name in ("rewards", *FLAGS))
    return (
        not has_scalars
        and pa.types.is_list(obs)
        and pa.types.is_list(actions)
        and (pa.types.is_list(obs.value_type))
    )


def _with_logged_t(pieces: Numbered, batch: pa.RecordBatch) -> Numbered:
    """RLlib writes no `t`, but where someone has added it, it knows better than the order."""
    if "t" not in batch.schema.names:
        return pieces
    logged = batch["t"].cast(pa.int64()).fill_null(-1).to_numpy()
    if (logged < 0).any():
        raise DataError("t is empty or below zero", "Number each episode's steps from 0.")
    runs = pieces.runs
    endings = np.zeros(len(batch), np.uint8)
    endings[np.cumsum(runs.lengths) - 1] = runs.endings
    ids = runs.ids.take(np.repeat(np.arange(len(runs.ids)), runs.lengths))
    return Numbered(EpisodeRuns(ids, np.ones(len(batch), np.int64), endings), logged)


def _new_rows(surveys: Sequence[Survey], notes: Notes) -> Iterator[tuple[Survey, int]]:
    """Each file to convert, and how many of its first rows are repeats."""
    finder, flushed = RepeatFinder(), []
    left_open: dict[str, Survey] = {}  # The new file that holds steps of each unfinished episode.
    converted_ahead = sum(survey.converted for survey in surveys)
    for write in group_writes(surveys):
        repeated = finder.repeated_rows(write)
        runs = write.runs.slice_rows(repeated, write.runs.rows) if repeated else write.runs
        flushed.append(Flushed(write.files, runs))
        for survey in write.files:
            rows = survey.detail.extent.rows
            skipped, repeated = min(repeated, rows), max(0, repeated - rows)
            if survey.converted:
                converted_ahead -= 1
                _check_order(left_open, survey, skipped)
                continue
            if converted_ahead:
                runs = survey.detail.runs.slice_rows(skipped, rows)
                unfinished = runs.ids.filter(pa.array(runs.endings == Ending.OPEN, pa.bool_()))
                left_open.update(dict.fromkeys(unfinished.to_pylist(), survey))
            notes.counts["repeats_dropped"] += skipped
            yield survey, skipped
    report_abandoned(flushed, notes)


def _check_order(left_open: dict[str, Survey], converted: Survey, skipped: int) -> None:
    runs = converted.detail.runs
    for eps_id in runs.slice_rows(skipped, runs.rows).ids.to_pylist() if left_open else ():
        if eps_id in left_open:
            raise DataError(
                f"it holds earlier steps of episode {eps_id} than {converted.part.location}, which is "
                "already converted",
                "Convert into a new dataset.",
                place=left_open[eps_id].part.location,
            )
