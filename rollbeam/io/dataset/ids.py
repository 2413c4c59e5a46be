"""Keeping episode ids apart when several datasets are mixed into one."""

from collections.abc import Sequence

import numpy as np

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.nests import Array
from rollbeam.io.dataset.appending import Starts
from rollbeam.io.dataset.identity import COMPARED, step_digests
from rollbeam.io.dataset.index import EpisodeIndex, is_first
from rollbeam.io.dataset.log import CommitLog


def id_prefix(source: CommitLog) -> str:
    """The prefix for a dataset's ids when they clash. It stays when the dataset is moved or changed."""
    return f"{source.state.first_file[:8]}-"


def clashing(sources: Sequence[CommitLog], destination: CommitLog | None) -> list[bool]:
    """Per source, whether it uses an id that the destination or an earlier source has for another episode.

    The same episode under the same id is no clash: that is a repeat, which the commit drops.
    """
    taken = [destination] if destination is not None and destination.state.files else []
    clashes = []
    for source in sources:
        hashes = Starts(source.root, source.state.files if taken else []).hashes
        clashes.append(any(_differs(source, other, hashes) for other in taken))
        if not clashes[-1]:
            taken.append(source)
    return clashes


def _differs(source: CommitLog, other: CommitLog, hashes: Array) -> bool:
    """Whether one episode whose id both have begins otherwise in each."""
    ours, theirs = EpisodeIndex(source), EpisodeIndex(other)
    shared = theirs.pieces(hashes, is_first)[:1]
    if not len(shared):
        return False
    own = ours.pieces(shared["hash"].to_numpy(), is_first)[:1]
    return not _same_start(next(ours.read(own, COMPARED)), next(theirs.read(shared, COMPARED)))


def _same_start(left: Episodes, right: Episodes) -> bool:
    steps = min(left.lengths[0], right.lengths[0])
    ours, theirs = (step_digests(each.steps[:steps], each.spec) for each in (left, right))
    return np.array_equal(ours, theirs)
