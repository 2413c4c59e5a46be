"""Changing stored rows: writing files again, and the commit that replaces them."""

import copy
import itertools
import re
import sys
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from rollbeam.episodes.batch import Episodes
from rollbeam.io.dataset.index import EpisodeIndex, EpisodePieces
from rollbeam.io.dataset.log import CommitLog, open_committed
from rollbeam.io.dataset.metadata import Commit, FileRecord, Json, LogState, Rewrite, new_commit
from rollbeam.io.dataset.notes import IdSet, append_with_notes
from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.dataset.publishing import settle
from rollbeam.io.dataset.scan import Scan
from rollbeam.io.dataset.stats import Totals
from rollbeam.io.dataset.writer import StagingWriter
from rollbeam.io.storage.location import Location

_PLACE = re.compile(r"part-\d+-\d+")


@dataclass(frozen=True)
class Replacement:
    """Staged files that take the place of live ones."""

    old: Sequence[FileRecord]
    new: Sequence[FileRecord]


def described(root: Location, file: FileRecord) -> FileRecord:
    """The record with what a commit of format version 1 did not say, from the file's footer."""
    if file.encoding is not None:
        return file
    with open_committed(root, file) as data:
        received = not data.schema.spec.actions_as_logged
        return replace(file, encoding=data.encoding, has_received_actions=received)


def stage(writer: StagingWriter, batches: Iterable[Episodes], old: Sequence[FileRecord]) -> list[FileRecord]:
    """Write rows that come from the `described` files `old`. A failure leaves nothing."""
    try:
        for batch in batches:
            writer.write(batch)
        files = writer.finish().files
    except BaseException:
        writer.discard()
        raise
    received = any(file.has_received_actions for file in old)
    return [replace(file, has_received_actions=received) for file in files]


def without_episodes(root: Location, file: FileRecord, ids: IdSet) -> list[FileRecord]:
    """The file itself if it holds none of these episodes, and else its other rows, staged as they were."""
    found = [ids.holds(batch.id_column) for batch in Scan.of(root, [file], columns=())]
    if not any(each.any() for each in found):
        return [file]
    if all(each.all() for each in found):
        return []
    return restaged(root, file, lambda group, batch: batch.filter(~found[group]))


def restaged(
    root: Location, file: FileRecord, change: Callable[[int, Episodes], Episodes]
) -> list[FileRecord]:
    """Stage the file again in its own encoding, with `change` made to each row group and its number."""
    file = described(root, file)
    options = WriteOptions.create(**file.encoding or {}, max_file_size=sys.maxsize)
    batches = itertools.starmap(change, enumerate(Scan.of(root, [file])))
    return stage(StagingWriter(root, options, None, gather=False, overlap=True), batches, [file])


def named(files: Sequence[FileRecord], before: str, version: int) -> list[FileRecord]:
    """Give rewritten files names that sort before the name `before`.

    A listing that comes in pages can then not show an old file and its replacement too.
    """
    place = match[0] if (match := _PLACE.match(before)) else "part-000000-00000"
    return [
        replace(file, name=f"{place}--{10**10 - version:010d}-{number:05d}-{file.staged[:8]}.parquet")
        for number, file in enumerate(files)
    ]


def replaced(state: LogState, replacements: Sequence[Replacement]) -> list[FileRecord]:
    """The state's files, with each replacement's new ones in the place of its first old one."""
    new: dict[str, Sequence[FileRecord]] = {file.staged: () for each in replacements for file in each.old}
    for each in replacements:
        new[each.old[0].staged] = named(each.new, min(file.name for file in each.old), state.version + 1)
    return [file for held in state.files for file in new.get(held.staged, [held])]


def view_of(log: CommitLog, content: LogState) -> CommitLog:
    """The log as it would be with this content, for reading."""
    view = copy.copy(log)
    view.state, view.index = content, None
    return view


def recounted(log: CommitLog, content: LogState) -> LogState:
    """`content` with its episodes counted from its files, of which some may be only staged."""
    pieces = EpisodePieces(EpisodeIndex(view_of(log, content), lenient=True).partial_pieces())
    episodes, still_open, unfinished = pieces.counts()
    totals = sum((file.totals for file in content.files), Totals(episodes))
    return replace(content, totals=totals, open=still_open, unfinished=unfinished)


def try_rewrite(
    log: CommitLog, origin: Json, content: LogState, notes: pa.Table, writer: str | None = None
) -> bool:
    """Try to commit `content` as the whole dataset, with these notes. False if another writer was first.

    Its totals are summed from its files, but for the number of episodes. The caller publishes.
    """
    settle(log)
    state, kept, live = log.state, {file.staged for file in content.files}, log.live
    removed = {file.staged: file.name for file in state.files if file.staged not in kept}
    totals = replace(sum((file.totals for file in content.files), Totals()), episodes=content.totals.episodes)
    added = [file for file in content.files if file.staged not in live]
    change = totals - state.totals
    work = sorted(content.work - state.work)
    commit = new_commit(
        writer or uuid.uuid4().hex, state.time, origin=origin, files=added, totals=change, work=work
    )

    def make(notes_name: str | None) -> Commit:
        after = replace(
            content,
            version=state.version + 1,
            last_commit=commit.id,
            time=commit.time,
            totals=totals,
            notes=[notes_name] if notes_name else [],
            first_file=state.first_file or content.first_file,
            condemned=state.condemned,
            retired=state.retired | content.retired | removed.keys(),
            retiring=removed,
            rewrites=[*state.rewrites, Rewrite(state.version + 1, commit.time, origin["command"])],
            version1=None,
        )
        return replace(commit, state=after)

    return append_with_notes(log, notes, make)
