"""Finding in the sources the steps that a commit has found to contradict others."""

from collections.abc import Iterable, Sequence

import numpy as np

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.ids import combined
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, mapped, option
from rollbeam.io.dataset.identity import step_digests, step_keys
from rollbeam.io.dataset.placing import Fault
from rollbeam.io.sources.contract import Notes, Places, some
from rollbeam.io.sources.planning import SourceReader, Work


def find_conflicts(
    reader: SourceReader, work: Sequence[Work], conflicts: Iterable[tuple[Fault, Episodes]]
) -> list[tuple[Sequence[str], DataError]]:
    """Each such step's error, with the parts that it may be in. Only skipping needs more than one a part."""

    def keys_of(batch: Episodes) -> Array:
        # By their values too where those are as read, so that the step that stays is not blamed.
        return (
            step_keys(batch)
            if reader.edits
            else combined(step_keys(batch), step_digests(batch.steps, batch.spec))
        )

    listed = [(keys_of(batch), np.full(batch.num_steps, fault)) for fault, batch in conflicts]
    keys, faults = map(np.concatenate, zip(*listed, strict=True))
    keys, firsts = np.unique(keys, return_index=True)
    found, blamed = list[tuple[Sequence[str], DataError]](), set[Sequence[str]]()
    skips, parts = reader.options.on_error == "skip", tuple[str, ...]()
    remedy = (
        f"If the file is a correction, add {option('replace', True)}. If each file numbers its own "
        f"episodes, add {option('id_scope', 'file')}. If the numbers in a table start again, add "
        f"{mapped('episode_counter')}."
    )

    def look(batch: Episodes, places: Places | None) -> None:
        nearest = np.minimum(np.searchsorted(keys, own := keys_of(batch)), len(keys) - 1)
        rows = np.flatnonzero(keys[nearest] == own)
        if not skips:
            rows = rows[:1] if places is None else rows[np.unique(places.parts[rows], return_index=True)[1]]
        for row in rows.tolist():
            step = batch.slice_rows(row, row + 1)
            among = parts if places is None else (parts[places.parts[row]],)
            place = some(among)
            if places is not None and places.lines is not None:
                place += f", {places.units[places.parts[row]]} {places.lines[row]}"
            if skips or among not in blamed:
                cause = Fault(faults[firsts[nearest[row]]]).cause(step.ids[0], int(step.first_t[0]))
                found.append((among, DataError(cause, remedy, place=place)))
            blamed.add(among)

    for each in work:
        parts = each.task.parts if each.task else ()
        for _ in reader.read_unselected(each, Notes(), look):
            pass
    return found
