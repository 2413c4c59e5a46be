"""Keeping apart the episodes of datasets that use the same ids, such as two logs numbered from 0."""

from collections.abc import Sequence

import numpy as np

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.episodes.selection.parsing import Node
from rollbeam.episodes.selection.predicate import Where
from rollbeam.io.dataset import Dataset
from rollbeam.io.id_index import among, committed_hashes, episode_starts
from rollbeam.io.log import CommitLog

_COMPARED = ("obs", "actions", "rewards")


def id_prefix(source: CommitLog) -> str:
    """The prefix for a dataset's ids when they clash.

    It is the same wherever the dataset is moved or grows.
    """
    return f"{source.state.files[0].staged[:8]}-"


def clashing(sources: Sequence[CommitLog], destination: CommitLog | None) -> list[bool]:
    """Per source, whether it uses an id that the destination or an earlier source has for another episode.

    The same episode under the same id is no clash: that is a repeat, which the commit refuses.
    """
    taken: list[tuple[CommitLog, Array]] = []
    if destination is not None and destination.state.files:
        taken.append((destination, committed_hashes(destination)))
    if len(sources) + len(taken) < 2:
        return [False] * len(sources)
    clashes = []
    for source in sources:
        hashes, shared = [np.zeros(0, np.uint64)], None
        for ids in episode_starts(source.root, source.state.files):
            hashes.append(hash_ids(ids))
            for other, theirs in taken if shared is None else ():
                if (both := among(hashes[-1], theirs)).any():
                    shared = other, ids[int(both.argmax())].as_py()
        clashes.append(shared is not None and not _same_start(_episode(source, shared[1]), _episode(*shared)))
        if not clashes[-1]:
            taken.append((source, np.sort(np.concatenate(hashes))))
    return clashes


def _episode(log: CommitLog, eps_id: str) -> Episodes | None:
    is_named = Node("equal", (Node("derived", ("eps_id",)), Node("constant", (eps_id,))))
    return next(Dataset(log, Where("", is_named)).episodes(columns=_COMPARED), None)


def _same_start(left: Episodes | None, right: Episodes | None) -> bool:
    if left is None or right is None:
        return False
    steps = min(left.num_steps, right.num_steps)
    return all(
        repr(left.steps[name][:steps].to_pylist()) == repr(right.steps[name][:steps].to_pylist())
        for name in _COMPARED
    )
