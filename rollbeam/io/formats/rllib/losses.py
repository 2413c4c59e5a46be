"""Warnings for the steps that a source can be seen to lack."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending
from rollbeam.episodes.nests import Array
from rollbeam.io.formats.contract import Notes, Survey
from rollbeam.io.formats.numbering import EpisodeRuns
from rollbeam.io.formats.rllib.recorder import worker_and_counter, write_name

_CAUSE = "RLlib's recorder drops rows when one sample() fills output_max_rows_per_file twice: raise that."
# With several environments, an episode's next steps can wait in the buffer for this many writes.
_PATIENCE = 3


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


def next_steps(ids: pa.Array, open_episodes: Mapping[str, int]) -> Array:
    """For each id, the step at which the destination expects it to go on."""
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
