"""Where each selected episode's rows lie, and the order in which a dataset numbers its episodes and steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollbeam.episodes.batch import Ending, offsets_of
from rollbeam.episodes.columns import Path
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.io.concurrency import CALLS_AT_ONCE, between_forks, map_at_once
from rollbeam.io.dataset.log import open_committed
from rollbeam.io.dataset.scan import SelectedFile
from rollbeam.io.storage.location import Location

# A run of an episode's steps in one row group, by the group's number, and from its `row` on.
_PIECE = np.dtype(
    [("group", "i4"), ("row", "i4"), ("length", "i4"), ("first_t", "i8"), ("ending", "u1"), ("hash", "u8")]
)


class RowGroup(NamedTuple):
    """A row group of a file, with the number of the file's row at which it begins."""

    file: SelectedFile
    number: int
    first_row: int
    encoded: frozenset[Path]  # The file's leaves that hold encoded images.


def find_pieces(root: Location, files: Sequence[SelectedFile]) -> tuple[list[RowGroup], Array]:
    """These files' row groups, and the selected pieces in them, both in their stored order."""

    def read(each: SelectedFile) -> list[tuple[RowGroup, Array]]:
        found = []
        with open_committed(root, each.file) as data:
            encoded = frozenset(data.encoded_leaves)
            for number in range(data.groups) if each.groups is None else each.groups:
                batch = data.read(number, each.where.columns_to_read if each.where else ())
                pieces = np.zeros(len(batch), _PIECE)
                pieces["row"], pieces["length"], pieces["first_t"] = (
                    batch.offsets[:-1],
                    batch.lengths,
                    batch.first_t,
                )
                pieces["ending"], pieces["hash"] = batch.endings, hash_ids(batch.id_column)
                found.append(
                    (
                        RowGroup(each, number, int(data.group_offsets[number]), encoded),
                        pieces[each.keeps(batch)],
                    )
                )
        return found

    most = 1 if root.is_local else CALLS_AT_ONCE
    found = [pair for own in between_forks(lambda: map_at_once(read, files, most)) for pair in own]
    for number, (_, pieces) in enumerate(found):
        pieces["group"] = number
    return [group for group, _ in found], np.concatenate(
        [np.zeros(0, _PIECE), *(pieces for _, pieces in found)]
    )


@dataclass(frozen=True)
class EpisodeTable:
    """The pieces by episode and step. Episodes are in the order in which a scan completes them.

    Attributes:
        episodes: The first piece of each episode, and the number of pieces.
        runs: The same for each run of steps without a gap.
        steps: The number of each piece's first step, and the number of steps.
    """

    groups: list[RowGroup]
    pieces: Array
    episodes: Array
    runs: Array
    steps: Array

    @classmethod
    def of(cls, root: Location, files: Sequence[SelectedFile]) -> "EpisodeTable":
        groups, pieces = find_pieces(root, files)
        is_whole = (pieces["first_t"] == 0) & (pieces["ending"] != Ending.OPEN)
        # The episodes that a row group completes come before those that it holds whole.
        keys = np.stack([pieces["group"], is_whole, np.arange(len(pieces))]).astype(np.int64)
        if len(partial := np.flatnonzero(~is_whole)):
            own = pieces[partial]
            _, first, episode = np.unique(own["hash"], return_index=True, return_inverse=True)
            last_group, length = np.zeros((2, len(first)), np.int64)
            np.maximum.at(last_group, episode, own["group"])
            np.maximum.at(length, episode, (own["first_t"] + own["length"]) * (own["ending"] != Ending.OPEN))
            is_complete = np.bincount(episode, own["length"]) == length
            counts = ~is_complete[episode] | (own["group"] == last_group[episode])
            place = np.full(len(first), len(pieces))
            np.minimum.at(place, episode[counts], partial[counts])
            keys[0, partial], keys[2, partial] = (
                np.where(is_complete, last_group, len(groups))[episode],
                place[episode],
            )
        order = np.lexsort([pieces["first_t"], *keys[::-1]])
        pieces, begins = pieces[order], np.diff(keys[2][order], prepend=-1) != 0
        follows = pieces["first_t"] == np.roll(pieces["first_t"] + pieces["length"], 1)
        episodes, runs = (np.flatnonzero(np.append(each, True)) for each in (begins, begins | ~follows))
        return cls(groups, pieces, episodes, runs, offsets_of(pieces["length"].astype(np.int64)))
