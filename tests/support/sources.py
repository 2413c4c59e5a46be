"""Reading a source as `convert` does, without Beam or a destination."""

import pickle
from typing import NamedTuple

import pyarrow as pa

from rollbeam.cli.options import as_flag
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.gather import gathered
from rollbeam.episodes.transitions import to_transitions
from rollbeam.errors import worded
from rollbeam.io.dataset.metadata import LogState
from rollbeam.io.sources.contract import Notes, ReadOptions
from rollbeam.io.sources.discovery import source_roots
from rollbeam.io.sources.planning import SourceReader


class Read(NamedTuple):
    """`episodes` has one `Episodes` for each episode, or for each run of one that has gaps."""

    episodes: list[Episodes]
    notes: Notes
    format: str | None
    tasks: int

    @property
    def rows(self):
        tables = [
            pa.table(to_transitions(episode)).replace_schema_metadata(None) for episode in self.episodes
        ]
        return pa.concat_tables(tables, promote_options="default")


def shipped(value):
    """As it would reach another worker."""
    return pickle.loads(pickle.dumps(value))


@worded(as_flag)
def read_source(path, storage_options=None, **options):
    """Read as `rollbeam convert` does, and with its wording."""
    own = {
        name: options.pop(name) for name in ("delimiter", "decimal", "encoding", "videos") if name in options
    }
    own |= options.pop("format_options", {})
    reader, state, notes = (
        SourceReader(source_roots(path, storage_options), ReadOptions(**options, format_options=own)),
        LogState(),
        Notes(),
    )
    surveyed = [reader.survey(found) for found in shipped(reader.discover(state, notes))]
    work = shipped(reader.plan(shipped(surveyed), state, notes))
    worker = shipped(reader)
    batches = (batch for item in work for batch in worker.read(item, notes))
    episodes = [episode for batch in gathered(batches, cut=False) for episode in batch]
    return Read(episodes, notes, surveyed[0].format if surveyed else None, len(work))
