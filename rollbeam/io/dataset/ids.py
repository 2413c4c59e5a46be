"""Keeping episode ids unique in a dataset, also when several datasets are mixed into one.

The log lists only unfinished episodes. Hashes of all ids are kept beside it, 8 bytes each, as a cache that
is brought up to date from the files committed since.
"""

import contextlib
import hashlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.expressions.parsing import Node
from rollbeam.episodes.expressions.predicate import Where
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, StorageError, option
from rollbeam.io.dataset.loading import Dataset
from rollbeam.io.dataset.log import COMMITS, CommitLog
from rollbeam.io.dataset.metadata import FileRecord
from rollbeam.io.dataset.scan import Scan
from rollbeam.io.dataset.stats import EpisodeStats
from rollbeam.io.dataset.writer import Receipt
from rollbeam.io.storage.location import Location

_CACHE = "ids.cache"
_logger = logging.getLogger(__name__)
_COMPARED = ("obs", "actions", "rewards")


def check_new_ids(log: CommitLog, receipt: Receipt, joined: EpisodeStats) -> None:
    """Refuse rows that would repeat a step or go on after an end. `joined` includes the log's fragments."""
    for eps_id, fragments in joined.pieces.items():
        for before, after in itertools.pairwise(fragments):
            if after.first_t < before.next_t:
                raise _clash(log.root, eps_id, f"repeats step {after.first_t}")
            if before.ended:
                raise _clash(log.root, eps_id, f"goes on after its end at step {before.next_t - 1}")
    old, new = committed_hashes(log), np.sort(_hashes(episode_starts(log.root, receipt.files)))
    twice = np.concatenate([new[1:][new[1:] == new[:-1]], new[among(new, old)]])
    if twice.size:  # Confirmed by name, since hashes can collide.
        seen: set[str] = set()
        for ids in episode_starts(log.root, [*receipt.files, *log.state.files]):
            for eps_id in ids.filter(pa.array(np.isin(hash_ids(ids), twice))).to_pylist():
                if eps_id in seen:
                    raise _clash(log.root, eps_id, "repeats step 0")
                seen.add(eps_id)
    later = pa.array([eps_id for eps_id in joined.pieces if eps_id not in log.state.partial], pa.string())
    later = later.filter(pa.array(among(hash_ids(later), np.union1d(old, new)), pa.bool_()))
    if headless := [eps_id for eps_id in later.to_pylist() if joined.pieces[eps_id][0].first_t]:
        for ids in episode_starts(log.root, [*receipt.files, *log.state.files]):
            for eps_id in ids.filter(pc.is_in(ids, pa.array(headless))).to_pylist():
                raise _clash(log.root, eps_id, "repeats steps or goes on after its end")


def _clash(root: Location, eps_id: str, fault: str) -> DataError:
    return DataError(
        f"with the new files, episode {eps_id} {fault}",
        f"If each file numbers its own episodes, add {option('id_scope', 'file')}; otherwise take the "
        "repeated rows out of the source. If they are late rows with no step numbers, convert all files "
        "into a new dataset.",
        place=root,
    )


def episode_starts(root: Location, files: Iterable[FileRecord]) -> Iterator[pa.Array]:
    return (
        batch.id_column.filter(pa.array(batch.first_t == 0)) for batch in Scan.of(root, files, columns=())
    )


def _hashes(ids: Iterable[pa.Array]) -> Array:
    return np.concatenate([np.zeros(0, np.uint64), *map(hash_ids, ids)])


def among(hashes: Array, ordered: Array) -> Array:
    if not len(ordered):
        return np.zeros(len(hashes), bool)
    return np.asarray(ordered.take(np.searchsorted(ordered, hashes), mode="clip") == hashes)


def committed_hashes(log: CommitLog) -> Array:
    """The sorted hashes of the dataset's episode ids.

    The cache is a seal, the number of files that it covers, and the sorted hashes.
    """
    files, cache = log.state.files, log.root / COMMITS / _CACHE
    covered, hashes = 0, np.zeros(0, np.uint64)

    def seal(count: int, body: bytes) -> bytes:
        return hashlib.sha256(files[count - 1].staged.encode() + body).digest()

    with contextlib.suppress(FileNotFoundError):
        data = cache.read_bytes() if files else b""
        count = int.from_bytes(data[32:40], "little")
        if 0 < count <= len(files) and data[:32] == seal(count, data[32:]):
            covered, hashes = count, np.frombuffer(data, "<u8", offset=40)
    if covered < len(files):
        hashes = np.sort(
            np.concatenate([hashes, _hashes(episode_starts(log.root, files[covered:]))]), kind="stable"
        )
        body = len(files).to_bytes(8, "little") + hashes.astype("<u8", copy=False).tobytes()
        try:
            cache.write_bytes(seal(len(files), body) + body)
        except StorageError as error:
            _logger.warning("The cache of episode ids was not renewed: %s", error)
    return hashes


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
