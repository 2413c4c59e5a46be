"""Compaction: choosing the files that gain from being written again, writing them, and the commit."""

import collections
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.expressions.predicate import Where
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import RowSchema
from rollbeam.errors import RollbeamError
from rollbeam.io.concurrency import map_at_once
from rollbeam.io.dataset.index import EpisodeIndex, EpisodePieces, selected_groups, writers_index
from rollbeam.io.dataset.log import CommitLog
from rollbeam.io.dataset.metadata import ENDED, FileRecord, Json
from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.dataset.publishing import discard, publish
from rollbeam.io.dataset.rewriting import Replacement, described, replaced, stage, try_rewrite
from rollbeam.io.dataset.rolling import RollingPolicy
from rollbeam.io.dataset.scan import Scan, SelectedFile
from rollbeam.io.dataset.selection import select_files
from rollbeam.io.dataset.sorted_rows import among
from rollbeam.io.dataset.writer import StagingWriter
from rollbeam.io.storage.location import Location

# A file is small, and an episode is joined, up to this share of the limit on size, which is only estimated.
_SMALL = 0.4
# A small file above this size waits until those that could join it add up to this share of it.
_WORTH_KEEPING_BYTES, _WORTH_JOINING = 16 << 20, 0.25
# With a low limit on a file's size, a group still makes many files, since its last one is seldom full.
LEAST_GROUP_BYTES = 32 << 20


@dataclass(frozen=True)
class CompactOptions:
    """`given` has the keywords of `WriteOptions.create` that the user gave. Files keep what is not given."""

    given: Json = field(default_factory=dict)
    where: Where | None = None

    def __post_init__(self) -> None:
        WriteOptions.create(**self.given)


@dataclass(frozen=True)
class Group:
    """Files that one worker merges. An episode in several groups goes whole to the first.

    Attributes:
        leaves: The sorted hashes of the episodes that an earlier group takes from these files.
        takes: Those that this group takes from `later`, which are row groups of later groups' files.
        may_commit: Whether no episode lies both up to here and in a later group.
    """

    files: Sequence[FileRecord]
    schema: RowSchema | None
    leaves: Array
    takes: Array
    later: Sequence[SelectedFile]
    may_commit: bool


def plan_groups(log: CommitLog, options: CompactOptions, warn: Callable[[str], None]) -> list[Group]:
    """The groups to rewrite, in order. There are none once compaction has nothing more to give."""
    index, files, asked = EpisodeIndex(log), log.state.files, WriteOptions.create(**options.given)
    index.repair()
    limits, allowed = RollingPolicy.of(asked), _allowed(log, options.where)
    pieces = EpisodePieces(index.partial_pieces())
    file_of = pieces.table["unit"].to_numpy()
    if pieces.is_wrong.any():
        warn("Left alone the files with episodes that repeat a step. `rollbeam verify` names those.")
        allowed[file_of[pieces.any(pieces.is_wrong)[pieces.episode]]] = False
    chosen = allowed & np.array([_is_otherwise(file, asked, options.given) for file in files], bool)
    chosen[_split_files(index, EpisodePieces(pieces.table.filter(allowed[file_of])), limits)] = True
    chosen[_small_files(files, allowed, chosen, limits)] = True

    # By name, so that each group's new names sort before those of all the files that it takes from.
    group_of, members, size = np.full(len(files), -1), list[list[int]](), 0
    for number in sorted(np.flatnonzero(chosen).tolist(), key=lambda number: files[number].name):
        if not members or size + files[number].bytes > max(limits.max_bytes, LEAST_GROUP_BYTES):
            members, size = [*members, []], 0
        members[-1].append(number)
        group_of[number], size = len(members) - 1, size + files[number].bytes
    pieces = EpisodePieces(pieces.table.filter(chosen[file_of]))
    holder, hashes = group_of[pieces.table["unit"].to_numpy()], pieces.table["hash"].to_numpy()
    owner = np.minimum.reduceat(holder, pieces.firsts)[pieces.episode] if len(holder) else holder
    moves = holder != owner
    moving, holder, owner, hashes = pieces.table.filter(moves), holder[moves], owner[moves], hashes[moves]
    return [
        Group(
            [files[number] for number in sorted(numbers)],
            log.state.schema,
            hashes[holder == group],
            hashes[owner == group],
            selected_groups(files, moving.filter(owner == group)),
            not ((owner <= group) & (holder > group)).any(),
        )
        for group, numbers in enumerate(members)
    ]


def _allowed(log: CommitLog, where: Where | None) -> Array:
    selected = select_files(log, where)
    if where is not None:  # Statistics alone leave in files that hold no such episode.
        selected = [each for each in selected if any(Scan(log.root, [each], columns=()))]
    names = {each.file.staged for each in selected}
    return np.array([file.staged in names for file in log.state.files], bool)


def _is_otherwise(file: FileRecord, asked: WriteOptions, given: Json) -> bool:
    """Whether the file is of format version 1, or is not as the user asks."""
    steps = file.totals.steps
    return (
        file.encoding is None
        or steps > (asked.max_rows_per_file or steps)
        or ("max_file_size" in given and file.bytes > asked.max_file_size and steps > 1)
        or any(
            file.encoding.get(name, value) != value for name, value in asked.encoding.items() if name in given
        )
    )


def _small_files(
    files: Sequence[FileRecord], allowed: Array, chosen: Array, limits: RollingPolicy
) -> list[int]:
    small = [
        number
        for number in np.flatnonzero(allowed).tolist()
        if limits.holds(2 * files[number].totals.steps, files[number].bytes / _SMALL)
    ]
    small.sort(key=lambda number: files[number].bytes)
    others = sum(files[number].bytes for number in small)
    while small:
        largest = files[small[-1]].bytes
        others -= largest
        if largest <= _WORTH_KEEPING_BYTES or others >= _WORTH_JOINING * largest:
            break
        small.pop()
    return small if len(small) > 1 or chosen.any() else []


def _split_files(index: EpisodeIndex, pieces: EpisodePieces, limits: RollingPolicy) -> Array:
    """The files that share an episode which one file could hold, or whose `new_obs` could be filled."""
    files, file_of = index.log.state.files, pieces.table["unit"].to_numpy()
    if not len(file_of):
        return np.zeros(0, int)
    lengths = pieces.table["length"].to_numpy()
    row_bytes = np.array([file.bytes / file.totals.steps for file in files])
    rows, size = (np.add.reduceat(each, pieces.firsts) for each in (lengths, lengths * row_bytes[file_of]))
    fits = (rows <= limits.max_rows) & (size <= _SMALL * limits.max_bytes)
    crosses = np.append(False, (np.diff(pieces.episode) == 0) & (np.diff(file_of) != 0))
    wanted = fits & pieces.any(crosses & ~pieces.has_gap)
    lacks = np.array([file.totals.missing_new_obs > 0 for file in files])[np.roll(file_of, 1)]
    for place in np.flatnonzero(crosses & lacks & ~pieces.has_gap).tolist():
        if not wanted[episode := pieces.episode[place]]:
            before, after = (next(index.read(pieces.table[n : n + 1], None)) for n in (place - 1, place))
            wanted[episode] = after.known("obs")[0] and not before.known("new_obs")[-1]
    return np.asarray(file_of[wanted[pieces.episode]])


def rewrite(root: Location, group: Group, given: Json, advance: Callable[[int], None]) -> Replacement:
    """Stage the group's rows, in the encoding that most of them have unless `given` has another."""
    old = map_at_once(functools.partial(described, root), group.files, 1 if root.is_local else 16)
    rows: collections.Counter[str] = collections.Counter()
    for file in old:
        rows[json.dumps(file.encoding)] += file.totals.steps
    options = WriteOptions.create(**json.loads(rows.most_common(1)[0][0]) | given)

    def batches() -> Iterator[Episodes]:
        own = Scan.of(root, old, group.schema)
        for batch in own if root.is_local else own.prefetched():
            advance(batch.num_steps)
            yield (
                batch.filter(~among(hash_ids(batch.id_column), group.leaves)) if len(group.leaves) else batch
            )
        for batch in Scan(root, group.later, group.schema):
            yield batch.filter(among(hash_ids(batch.id_column), group.takes))

    writer = StagingWriter(root, options, group.schema, overlap=True)
    taken = [described(root, each.file) for each in group.later]
    return Replacement(group.files, stage(writer, batches(), [*old, *taken]))


def commit_groups(log: CommitLog, replacements: Sequence[Replacement], run: str | None) -> bool:
    """Replace the files in one commit. False if another rewrite or `clean` has got in the way.

    It is safe to call again. `run` is as for `Committer.commit`.
    """
    old, new = ([file for each in replacements for file in getattr(each, side)] for side in ("old", "new"))
    if sum(file.totals.steps for file in old) != sum(file.totals.steps for file in new):
        raise RollbeamError("the merged files lack rows, so nothing was changed", "Run `rollbeam verify`.")
    index = writers_index(log)
    log.refresh()
    while not (landed := run in log.state.work or log.has_committed(new[0].staged)):
        state, live = log.state, log.live
        if any(file.staged not in live for file in old) or any(
            file.staged in state.condemned for file in new
        ):
            break
        content = replace(
            state, files=replaced(state, replacements), work=state.work | {*filter(None, [run])}
        )
        try_rewrite(log, {"command": "compact"}, content, _needed_notes(index))
    publish(log)
    discard(log, new)
    index.try_renewing(purge=True)
    return landed


def _needed_notes(index: EpisodeIndex) -> pa.Table:
    """All notes but those on episodes that have since ended, and are neither deleted nor timed out."""
    notes = index.notes()
    hashes = notes["hash"].to_numpy()
    ended = index.pieces(hashes, lambda pieces: pieces["ending"].to_numpy() != Ending.OPEN.value)
    is_over = np.isin(hashes, ended["hash"].to_numpy()) | (
        notes["passed_over"].fill_null(0).to_numpy() == ENDED
    )
    return notes.filter(
        pc.or_(pc.or_(pc.is_valid(notes["deleted"]), notes["timed_out"].fill_null(False)), ~is_over)
    )
