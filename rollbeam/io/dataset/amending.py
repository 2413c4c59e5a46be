"""Changing what a dataset says of stored rows once more is known: their ends, step numbers and types."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.coerce import TIMESTAMP
from rollbeam.episodes.ids import combined, hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, RollbeamError
from rollbeam.io.dataset.index import EpisodeIndex, EpisodePieces, writers_index
from rollbeam.io.dataset.log import DATA, CommitLog
from rollbeam.io.dataset.metadata import FileRecord, Json
from rollbeam.io.dataset.notes import NOTE_FIELDS, timeout_notes
from rollbeam.io.dataset.publishing import discard, publish
from rollbeam.io.dataset.rewriting import Replacement, recounted, replaced, restaged, try_rewrite
from rollbeam.io.dataset.scan import Scan
from rollbeam.io.dataset.sorted_rows import among
from rollbeam.io.dataset.stats import Totals


@dataclass(frozen=True)
class Amendment:
    """A `change` to every batch of some files. With `retypes`, the dataset takes the columns that it gives.

    `sources` and `notes` are the records of the log that change with it.
    """

    files: Sequence[FileRecord]
    change: Callable[[Episodes], Episodes]
    retypes: bool = False
    sources: Mapping[str, Json] = field(default_factory=dict)
    notes: pa.Table = field(default_factory=NOTE_FIELDS.empty_table)


Amender = Callable[[EpisodeIndex], Amendment | None]


class Outgrown(DataError):
    """New rows that fit a dataset only once `amender` has changed what its first rows had settled."""

    amender: Amender

    def mended_by(self, amender: Amender) -> "Outgrown":
        self.amender = amender
        return self


def amend(log: CommitLog, origin: Json, amender: Amender) -> Totals:
    """Commit the amendment that the latest version needs, if any. Returns the change in its totals."""
    log.refresh()
    while True:
        version, before, made = log.state.version, log.state.totals, list[Replacement]()
        try:
            if (amendment := amender(writers_index(log))) is None or not amendment.files:
                return Totals()
            landed = _try(log, origin, amendment, made)
        except RollbeamError:
            log.refresh()  # Another rewrite and `clean` may have taken a file away.
            if log.state.version == version:
                discard(log, [file for each in made for file in each.new])
                raise
            landed = False
        if landed:
            change = log.state.totals - before
            publish(log)
            writers_index(log).try_renewing(purge=True)
            return change
        discard(log, [file for each in made for file in each.new])


def _try(log: CommitLog, origin: Json, amendment: Amendment, made: list[Replacement]) -> bool:
    state, schema = log.state, log.state.schema
    for file in amendment.files:
        made.append(Replacement([file], restaged(log.root, file, lambda _, batch: amendment.change(batch))))
    if amendment.retypes:
        schema = amendment.change(next(iter(Scan.of(log.root, amendment.files, schema)))).schema
    content = replace(
        state, files=replaced(state, made), schema=schema, sources={**state.sources, **amendment.sources}
    )
    notes = pa.concat_tables([writers_index(log).notes(), amendment.notes])
    return try_rewrite(log, origin, recounted(log, content), notes)


class OpenEnds:
    """The last piece of each open episode. `reached` is the number of steps up to its end."""

    def __init__(self, pieces: pa.Table) -> None:
        self.pieces, self.hashes = pieces, pieces["hash"].to_numpy()
        self.reached = pieces["first_t"].to_numpy() + pieces["length"].to_numpy()
        self._keys = np.sort(combined(self.hashes, self.reached))

    @classmethod
    def of(cls, index: EpisodeIndex) -> "OpenEnds":
        found = EpisodePieces(index.partial_pieces())
        lasts = np.append(found.firsts[1:], len(found.table))[: len(found.firsts)] - 1
        has_ended = found.any(found.table["ending"].to_numpy() != Ending.OPEN)
        return cls(found.table.take(lasts[~has_ended]))

    def only(self, keep: Array) -> "OpenEnds":
        return OpenEnds(self.pieces.filter(keep))

    def files(self, index: EpisodeIndex) -> list[FileRecord]:
        return [index.log.state.files[unit] for unit in np.unique(self.pieces["unit"].to_numpy()).tolist()]

    def among(self, batch: Episodes) -> Array:
        """For each piece, whether it is one of these."""
        return among(combined(hash_ids(batch.id_column), batch.first_t + batch.lengths), self._keys)

    def closed(self, batch: Episodes, ending: Ending) -> Episodes:
        return replace(batch, endings=np.where(self.among(batch), np.uint8(ending), batch.endings))


def idle_episodes(index: EpisodeIndex, seconds: float) -> Amendment | None:
    """Truncates the open episodes that have had no step for so long."""
    if not index.log.state.open:
        return None
    ends = OpenEnds.of(index)
    notes = index.notes(ends.hashes)
    idle = ends.only(_last_activity(index, ends, notes) <= time.time() - seconds)
    noted = timeout_notes(notes, idle.hashes, idle.reached)
    return Amendment(idle.files(index), lambda batch: idle.closed(batch, Ending.TRUNCATED), notes=noted)


def _last_activity(index: EpisodeIndex, ends: OpenEnds, notes: pa.Table) -> Array:
    """The time of each last step: its timestamp, or else when its source or its data file was written."""
    state, now = index.log.state, time.time()
    written = {entry.location.name: entry.modified for entry in (index.log.root / DATA).files()}
    times = np.array([written.get(file.name, now) for file in state.files])[ends.pieces["unit"].to_numpy()]
    own = notes.take(pc.index_in(pa.array(ends.hashes), notes["hash"].combine_chunks()))
    is_noted = (own["reached"].fill_null(-1).to_numpy() == ends.reached) & own["seen"].is_valid().to_numpy()
    times = np.where(is_noted, own["seen"].fill_null(0).to_numpy(), times)
    fields = state.schema.fields if state.schema else pa.schema([])
    if "timestamp" in fields.names and fields.field("timestamp").type == TIMESTAMP:
        for batch in index.read(ends.pieces, ("timestamp",)):
            last = batch.steps["timestamp"].take(batch.offsets[1:] - 1)
            known = ends.among(batch) & last.is_valid().to_numpy(zero_copy_only=False)
            places = np.searchsorted(ends.hashes, hash_ids(batch.id_column)[known])
            times[places] = last.filter(known).cast(pa.int64()).to_numpy() / 1e6
    return np.asarray(times)
