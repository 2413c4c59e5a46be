"""Planning a read on this machine, with the surveys spread over the lanes."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from rollbeam.episodes.batch import Episodes
from rollbeam.io.choosing import choose, needs_outline, outline
from rollbeam.io.formats.contract import Notes
from rollbeam.io.records import LogState
from rollbeam.io.sources import SourceReader, Work
from rollbeam.pipelines.lanes import Lanes, advance
from rollbeam.pipelines.running import Progress

# Below this, starting a pipeline takes longer than the surveys.
_SMALL_BYTES, _SMALL_PARTS = 64 << 20, 500


def _survey(found: Any, reader: SourceReader) -> Any:
    advance(1)
    return reader.survey(found)


def _surveying(reader: SourceReader) -> Any:
    import apache_beam as beam

    return "Survey" >> beam.Map(_survey, reader)


def _outline(item: Any, reader: SourceReader) -> Any:
    advance(1)
    return outline(item, reader)


def _outlining(reader: SourceReader) -> Any:
    import apache_beam as beam

    return "Outline" >> beam.Map(_outline, reader)


def plan_locally(
    reader: SourceReader,
    state: LogState,
    notes: Notes,
    lanes: Lanes,
    progress: Progress,
    busy: Collection[str] = (),
) -> list[Work]:
    """The work to do, without the parts in `busy`. Progress is left counting its steps."""
    found = [replace(item, busy=True) if item.part.key in busy else item for item in reader.discover(state)]
    size = sum(entry.size for item in found for entry in item.part.files)
    if size < _SMALL_BYTES and len(found) < _SMALL_PARTS:
        surveyed = [reader.survey(item) for item in found]
    else:
        _begin(progress, lanes, "files", len(found))
        surveyed, _ = lanes.run(functools.partial(_surveying, reader), found)
    work = reader.plan(surveyed, state, notes)
    if any(needs_outline(reader, item) for item in work):
        _begin(progress, lanes, "parts judged", len(work))
        outlines, _ = lanes.run(functools.partial(_outlining, reader), list(enumerate(work)))
        work = choose(outlines, reader, state, notes)
    steps = [item.steps for item in work]
    if work:
        _begin(progress, lanes, "steps", None if None in steps else sum(filter(None, steps)))
    return work


def _begin(progress: Progress, lanes: Lanes, unit: str, total: int | None) -> None:
    before = lanes.advanced
    progress(unit, total, lambda: lanes.advanced - before)


def read_with_progress(reader: SourceReader, work: Work, notes: Notes) -> Iterator[Episodes]:
    for batch in reader.read(work, notes):
        yield batch
        advance(batch.num_steps)
