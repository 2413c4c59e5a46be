"""`rollbeam.inspect`: describe a whole dataset from its log, and anything else by reading it."""

from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.expressions.breakdown import Breakdown
from rollbeam.episodes.expressions.facts import TIME_COLUMNS, comparable_columns
from rollbeam.episodes.expressions.parsing import DERIVED
from rollbeam.episodes.schema import RowSchema
from rollbeam.errors import UsageError, option
from rollbeam.io.dataset.log import DATA, CommitLog, Version, holds_dataset, open_committed, open_log
from rollbeam.io.dataset.metadata import Json, LogState
from rollbeam.io.dataset.stats import EpisodeStats, Totals
from rollbeam.io.sources.contract import Notes, ReadOptions
from rollbeam.io.sources.planning import SourceReader
from rollbeam.io.sources.registry import DATASET
from rollbeam.io.storage.location import Location, PathLike, StorageOptions
from rollbeam.pipelines.executors.local import LocalExecutor
from rollbeam.pipelines.options import ColumnMapping, FormatOptions, read_options
from rollbeam.pipelines.reading import ReadState, reading_phases, steps_in
from rollbeam.report.console import Progress, log_warnings
from rollbeam.report.inspection import Description, inspection
from rollbeam.report.pages import report_location
from rollbeam.report.profile import Profile, has_images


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
        report: Also write a page of charts here, as HTML.

    Returns:
        What `rollbeam inspect --json` prints.
    """
    root, options, notes = Location.of(data, storage_options), read_options(locals()), Notes()
    if report is None:
        return log_warnings(inspection(root, describe_data(root, options, by, notes), notes))
    target, profile = report_location(Location.of(report).url, storage_options), Profile()
    from rollbeam.report.pages.inspection import inspection_page

    result = inspection(root, describe_data(root, options, by, notes, profile), notes)
    target.write_bytes(inspection_page(result, profile, where).encode())
    return log_warnings(result | {"report": target.url})


def describe_data(
    root: Location, options: ReadOptions, by: str | None, notes: Notes, profile: Profile | None = None
) -> Description:
    """A `profile` is filled in the same reading."""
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
        return from_log
    if is_dataset:
        _check_by(by, state.schema)
        options = replace(
            options,
            version=state.version or None,
            columns=_columns_to_read(state.schema, by, profile is not None),
        )
    reader, stats, breakdown = SourceReader((root,), options), EpisodeStats(), Breakdown(by or "")
    planned = ReadState()
    for batch in _batches(reader, planned, notes):
        stats.add(batch)
        if by is not None:
            breakdown.add(batch)
        if not is_dataset:
            state.schema = (state.schema or batch.schema).widened(batch.schema)
        if profile is not None:
            profile.add(batch)
    if profile is not None and is_dataset and stats.totals.steps:
        _add_footers(profile, root, state, planned.sizes)
    if log_suffices:
        return from_log
    _check_by(by, state.schema)
    state.totals = stats.totals + Totals(episodes=len(stats.pieces))
    state.open = sum(not pieces[-1].ended for pieces in stats.pieces.values())
    if options.where is not None:
        state.origins = {}  # The log counts all episodes, not the selected ones.
        if not state.totals.steps:
            notes.warn(options.where.none_selected)
    return Description(state, list(planned.sizes.values()), by, None if by is None else breakdown.groups())


def _columns_to_read(schema: RowSchema | None, by: str | None, for_profile: bool) -> tuple[str, ...]:
    columns = ["rewards", *TIME_COLUMNS, *([by, by.partition(".")[0]] if by else ())]
    if for_profile and schema is not None:
        columns += ["actions", "obs"] if has_images(schema.spec.observation) else ["actions"]
    return tuple(columns)


def _add_footers(profile: Profile, root: Location, state: LogState, read: Container[str]) -> None:
    for file in state.files:
        if (root / DATA / file.name).url in read:
            with open_committed(root, file) as data:
                profile.add_footer(data)


def _batches(reader: SourceReader, planned: ReadState, notes: Notes) -> Iterator[Episodes]:
    steps = 0
    with Progress() as progress:
        LocalExecutor(1, progress).run_phases(planned, reading_phases(reader))
        notes.merge(planned.notes)
        progress.begin(*steps_in(planned.work), lambda: steps)
        for work in planned.work:
            for batch in reader.read(work, notes):
                yield batch
                steps += batch.num_steps


def _check_by(by: str | None, schema: RowSchema | None) -> None:
    if (
        by is not None
        and schema is not None
        and by not in (known := [*DERIVED, *comparable_columns(schema.fields)])
    ):
        raise UsageError(
            f"no column {by!r} holds single values", f"Choose from {', '.join(known)}.", place=option("by")
        )
