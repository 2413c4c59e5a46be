"""What new rows mean for a dataset's episodes: which they begin, continue or repeat, and which are gone."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.ids import combined, hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.io.dataset.index import EpisodeIndex, by_episode, is_first
from rollbeam.io.dataset.metadata import ENDED, FileRecord
from rollbeam.io.dataset.notes import Activity, IdSet, inherited_notes, note_rows
from rollbeam.io.dataset.rewriting import without_episodes
from rollbeam.io.dataset.scan import Scan
from rollbeam.io.dataset.sorted_rows import among
from rollbeam.io.dataset.stats import EpisodeStats, PieceStats, Totals, is_whole, joined
from rollbeam.io.dataset.writer import Receipt
from rollbeam.io.storage.location import Location


@dataclass
class EpisodeChange:
    """What a receipt changes, besides adding its whole episodes.

    Attributes:
        breaks: Its own breaks, and those where its pieces meet the dataset's.
        begun: How many of its unfinished episodes are new.
        open: The change in the number of open episodes, and `unfinished` in those that are not whole.
        repeated: An id of its own that begins in the dataset too.
    """

    notes: pa.Table
    breaks: EpisodeStats
    begun: int = 0
    open: int = 0
    unfinished: int = 0
    repeated: str | None = None


class Starts:
    """The episodes that begin in some files. Only their sorted `hashes` are held."""

    def __init__(self, root: Location, files: list[FileRecord]) -> None:
        self._root, self._files = root, files
        self.hashes = np.concatenate([np.zeros(0, np.uint64), *map(hash_ids, self._ids())])
        self.hashes.sort()

    def _ids(self) -> Iterator[pa.Array]:
        batches = Scan.of(self._root, self._files, columns=())
        return (batch.id_column.filter(batch.first_t == 0) for batch in batches)

    def named(self, hashes: Array) -> Iterator[str]:
        """The ids that have one of these hashes."""
        wanted = np.sort(hashes[among(hashes, self.hashes)])
        for ids in self._ids() if len(wanted) else ():
            yield from ids.filter(among(hash_ids(ids), wanted)).to_pylist()


def hashes_of(ids: Iterable[str]) -> Array:
    return hash_ids(pa.array(list(ids), pa.string()))


def episode_change(index: EpisodeIndex, receipt: Receipt) -> EpisodeChange:
    stats = receipt.stats
    hashes, breaks = hashes_of(stats.pieces), EpisodeStats()
    breaks.merge(EpisodeStats(breaks=stats.breaks, break_examples=stats.break_examples))
    held, change = index.pieces(hashes), EpisodeChange(_notes(index, receipt), breaks)
    before = by_episode(held)
    for pieces, key in zip(stats.pieces.values(), hashes.tolist(), strict=True):
        old = before.get(key, [])
        new = joined([*old, *pieces])
        change.begun += not old
        change.open += _is_open(new) - _is_open(old)
        change.unfinished += (not is_whole(new)) - bool(old and not is_whole(old))
    if len(held):
        _find_breaks(index, stats, hashes, held, breaks)
    if not receipt.named_ids:
        first_ids = sorted(filter(None, (file.first_id for file in receipt.files)))
        keys = hashes_of(first_ids)
        again = np.isin(keys, index.pieces(keys, is_first)["hash"].to_numpy())
        change.repeated = next(itertools.compress(first_ids, again), None)
    return change


def _is_open(runs: list[PieceStats]) -> bool:
    return bool(runs) and not any(run.ended for run in runs)


def _notes(index: EpisodeIndex, receipt: Receipt) -> pa.Table:
    ended = [eps_id for eps_id, next_t in receipt.passed_over.items() if next_t == ENDED]
    # The end of an episode that was passed over is noted only if its beginning was.
    noted = np.isin(keys := hashes_of(ended), index.notes(keys)["hash"].to_numpy())
    passed_over = {eps_id: next_t for eps_id, next_t in receipt.passed_over.items() if next_t != ENDED}
    passed_over |= dict.fromkeys(itertools.compress(ended, noted), ENDED)
    last_rows = {
        eps_id: row
        for eps_id, row in receipt.notes.last_rows.items()
        if eps_id in receipt.stats.pieces or row.next_t is not None
    }
    pieces = receipt.stats.pieces
    activity = {
        eps_id: Activity(max(piece.next_t for piece in pieces[eps_id]), seen)
        for eps_id, seen in receipt.notes.seen.items()
        if eps_id in pieces
    }
    notes = note_rows(passed_over, last_rows, activity)
    if index.log.state.deletions:  # A later note would hide that an episode is deleted.
        keys = notes["hash"].to_numpy()
        notes = notes.filter(~np.isin(keys, _deleted(index, keys).hashes))
    return pa.concat_tables([inherited_notes(index.log.state), notes])


def _find_breaks(
    index: EpisodeIndex, new: EpisodeStats, hashes: Array, held: pa.Table, found: EpisodeStats
) -> None:
    """Compare the observations where new pieces meet stored ones, if the new ones have digests."""
    edges = [
        (key, t)
        for key, pieces in zip(hashes.tolist(), new.pieces.values(), strict=True)
        for piece in pieces
        for t, digest in ((piece.first_t, piece.head), (piece.next_t, piece.tail))
        if digest is not None
    ]
    wanted = combined(*np.array(edges, np.uint64).reshape(-1, 2).T)
    keys, first_t, lengths = (held[name].to_numpy() for name in ("hash", "first_t", "length"))
    meets = np.isin(combined(keys, first_t), wanted) | np.isin(combined(keys, first_t + lengths), wanted)
    stored = EpisodeStats(find_breaks=True)
    with contextlib.suppress(DataError):  # A damaged file is no reason to refuse new rows.
        for batch in index.read(held.filter(meets), ("obs", "new_obs")):
            stored.add(batch)
    for eps_id, pieces in stored.pieces.items():
        for ours, theirs in itertools.product(new.pieces.get(eps_id, ()), pieces):
            for first, second in ((theirs, ours), (ours, theirs)):
                if first.next_t == second.first_t:
                    found.check_join(eps_id, second.first_t, first.tail, second.head)


def check_distinct(root: Location, receipt: Receipt) -> None:
    """Refuse a receipt that has a whole episode, and more steps under the same id."""
    starts, seen, remedy = Starts(root, receipt.files), set[str](), "Give each episode its own id."
    # Confirmed by name, since hashes can collide.
    for eps_id in starts.named(starts.hashes[1:][starts.hashes[1:] == starts.hashes[:-1]]):
        if eps_id in seen:
            raise DataError(f"episode {eps_id} repeats step 0", remedy, place=root)
        seen.add(eps_id)
    headless = {eps_id for eps_id, pieces in receipt.stats.pieces.items() if pieces[0].first_t}
    for eps_id in headless.intersection(starts.named(hashes_of(headless))):
        raise DataError(f"episode {eps_id} repeats steps or goes on after its end", remedy, place=root)


def _deleted(index: EpisodeIndex, hashes: Array) -> IdSet:
    notes = index.notes(hashes)
    notes = notes.filter(pc.is_valid(notes["deleted"]))
    return IdSet(notes["hash"].to_numpy(), notes["deleted"].to_numpy())


def without_deleted(index: EpisodeIndex, receipt: Receipt) -> Receipt:
    """The receipt without the rows of deleted episodes. The files that hold any are staged again."""
    root, stats = index.log.root, receipt.stats
    ids = pa.array(list(stats.pieces), pa.string())
    deleted = _deleted(index, np.concatenate([Starts(root, receipt.files).hashes, hash_ids(ids)]))
    if not len(deleted.hashes):
        return receipt
    return with_files(
        root, receipt, [kept for file in receipt.files for kept in without_episodes(root, file, deleted)]
    )


def with_files(root: Location, receipt: Receipt, files: list[FileRecord]) -> Receipt:
    """The receipt for these files, which were made from its own."""
    if files == receipt.files:
        return receipt
    stats = EpisodeStats(find_breaks=receipt.stats.find_breaks)
    for batch in Scan.of(root, files, columns=("obs", "new_obs") if stats.find_breaks else ()):
        stats.add(batch)
    stats.totals = replace(sum((file.totals for file in files), Totals()), episodes=stats.totals.episodes)
    return replace(receipt, files=files, stats=stats, schema=receipt.schema if files else None)
