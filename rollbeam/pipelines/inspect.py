"""`rollbeam.inspect`: describe a whole dataset from its log, and anything else by reading it."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.expressions.breakdown import Breakdown
from rollbeam.episodes.expressions.facts import TIME_COLUMNS, comparable_columns
from rollbeam.episodes.expressions.parsing import DERIVED, Node
from rollbeam.episodes.expressions.predicate import Where
from rollbeam.episodes.schema import RowSchema
from rollbeam.errors import UsageError, option
from rollbeam.io.dataset.log import DATA, CommitLog, Version, holds_dataset, open_committed, open_log
from rollbeam.io.dataset.metadata import Json, LogState
from rollbeam.io.dataset.stats import EpisodeStats, Totals
from rollbeam.io.sources.contract import Notes, ReadOptions
from rollbeam.io.sources.planning import SourceReader, Work
from rollbeam.io.sources.registry import DATASET
from rollbeam.io.storage.location import Location, PathLike, StorageOptions
from rollbeam.pipelines.executors.local import LocalExecutor
from rollbeam.pipelines.options import ColumnMapping, FormatOptions, read_options
from rollbeam.pipelines.reading import ReadState, reading_phases, steps_in
from rollbeam.report.console import Progress, log_warnings
from rollbeam.report.inspection import Description, inspection
from rollbeam.report.listing import PLAYED_COLUMNS, ListedEpisode, Rereader
from rollbeam.report.pages import report_location
from rollbeam.report.profile import Profile


def inspect(
    data: PathLike,
    *,
    by: str | None = None,
    report: PathLike | None = None,
    where: str | None = None,
    version: Version = None,
    format: str | None = None,
    mapping: ColumnMapping = None,
    done_means: str | None = None,
    time_limit: int | None = None,
    id_scope: str = "source",
    spaces: Any = None,
    videos: bool = True,
    on_error: str = "fail",
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    format_options: FormatOptions = None,
    storage_options: StorageOptions = None,
) -> Json:
    """Count and describe episodes.

    The arguments from `where` on are those of `rollbeam.convert`.

    Args:
        data: A dataset, or anything that `rollbeam.convert` reads.
        by: Break the episodes down by this tag or other column.
        report: Also write a page here, as HTML, with charts and a player for the best, median and worst of
            the selected episodes.

    Returns:
        What `rollbeam inspect --json` prints.
    """
    root, options, notes = Location.of(data, storage_options), read_options(locals()), Notes()
    if report is None:
        return log_warnings(inspection(root, _describe(root, options, by, notes)[0], notes))
    target, profile = report_location(Location.of(report).url, storage_options), Profile()
    from rollbeam.report.pages.inspection import inspection_page

    found, read = _describe(root, options, by, notes, profile)
    result = inspection(root, found, notes)
    target.write_bytes(inspection_page(result, profile, where, read).encode())
    return log_warnings(result | {"report": target.url})


def _describe(
    root: Location, options: ReadOptions, by: str | None, notes: Notes, profile: Profile | None = None
) -> tuple[Description, Rereader]:
    """What there is, and a way to read some of it again. A `profile` is filled in the same reading."""
    is_dataset = holds_dataset(root)
    state = (
        (CommitLog(root) if options.version is None else open_log(root, options.version)).state
        if is_dataset
        else LogState()
    )
    log_suffices = (
        is_dataset and by is None and replace(options, version=None) in (ReadOptions(), ReadOptions(DATASET))
    )
    from_log = Description(state, [file.bytes for file in state.files])
    if log_suffices and (profile is None or not state.files):
        return from_log, lambda _: ()
    if is_dataset:
        _check_by(by, state.schema)
        options = replace(
            options,
            version=state.version or None,
            columns=_columns_to_read(by, profile is not None),
        )
    reader, stats, breakdown = SourceReader((root,), options), EpisodeStats(), Breakdown(by or "")
    planned = ReadState()
    for part, batch in _batches(reader, planned, notes):
        stats.add(batch)
        if by is not None:
            breakdown.add(batch)
        if not is_dataset:
            state.schema = (state.schema or batch.schema).widened(batch.schema)
        if profile is not None:
            profile.add(batch, part)
            profile.schema = state.schema
    if profile is not None and is_dataset and stats.totals.steps:
        _add_footers(profile, root, state, planned.sizes)
    # A condition sees a dataset's ids as stored, without the prefix that `id_scope` gives them.
    by_id = is_dataset and options.id_scope == "source"
    read = partial(_read_by_id, reader) if by_id else partial(_read_parts, reader, planned.work, is_dataset)
    if log_suffices:
        return from_log, read
    _check_by(by, state.schema)
    state.totals = stats.totals + Totals(episodes=len(stats.pieces))
    state.open = sum(not pieces[-1].ended for pieces in stats.pieces.values())
    if options.where is not None:
        state.origins = {}  # The log counts all episodes, not the selected ones.
        if not state.totals.steps:
            notes.warn(options.where.none_selected)
    groups = None if by is None else breakdown.groups()
    return Description(state, list(planned.sizes.values()), by, groups), read


def _columns_to_read(by: str | None, for_profile: bool) -> tuple[str, ...]:
    return ("rewards", *TIME_COLUMNS, *([by, by.partition(".")[0]] if by else ()), *["actions"] * for_profile)


def _read_by_id(reader: SourceReader, episodes: Sequence[ListedEpisode]) -> Iterator[Episodes]:
    """Read these episodes of a dataset, and no observations of row groups without them."""
    eps_id = Node("derived", ("eps_id",))
    tests = (Node("equal", (eps_id, Node("constant", (each.eps_id,)))) for each in episodes)
    where = Where("eps_id IN (...)", reduce(lambda *sides: Node("or", sides), tests), takes_headless=True)
    reader = replace(reader, options=replace(reader.options, where=where, columns=PLAYED_COLUMNS))
    return (batch for _, batch in _batches(reader, ReadState(), Notes()))


def _read_parts(
    reader: SourceReader, work: Sequence[Work], is_dataset: bool, episodes: Sequence[ListedEpisode]
) -> Iterator[Episodes]:
    """Read again the parts of a source that hold these episodes."""
    if is_dataset:
        reader = replace(reader, options=replace(reader.options, columns=PLAYED_COLUMNS))
    for part in sorted({part for episode in episodes for part in episode.parts}):
        yield from reader.read(work[part], Notes())


def _add_footers(profile: Profile, root: Location, state: LogState, read: Container[str]) -> None:
    for file in state.files:
        if (root / DATA / file.name).url in read:
            with open_committed(root, file) as data:
                profile.add_footer(data)


def _batches(reader: SourceReader, planned: ReadState, notes: Notes) -> Iterator[tuple[int, Episodes]]:
    """Each batch, after the position of its item in `planned.work`."""
    steps = 0
    with Progress() as progress:
        LocalExecutor(1, progress).run_phases(planned, reading_phases(reader))
        notes.merge(planned.notes)
        progress.begin(*steps_in(planned.work), lambda: steps)
        for part, work in enumerate(planned.work):
            for batch in reader.read(work, notes):
                yield part, batch
                steps += batch.num_steps


def _check_by(by: str | None, schema: RowSchema | None) -> None:
    if by is not None and schema is not None and by not in (known := [*DERIVED, *comparable_columns(schema)]):
        raise UsageError(
            f"no column {by!r} holds single values", f"Choose from {', '.join(known)}.", place=option("by")
        )
