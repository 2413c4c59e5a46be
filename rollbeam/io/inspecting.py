"""Describing data: a whole dataset from its log, anything else by reading it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.schema import RowSchema
from rollbeam.episodes.selection.breakdown import Breakdown
from rollbeam.episodes.selection.facts import TIME_COLUMNS, comparable_columns
from rollbeam.episodes.selection.parsing import DERIVED
from rollbeam.errors import UsageError, option
from rollbeam.io.choosing import choose, needs_outline, outline
from rollbeam.io.committed import open_committed
from rollbeam.io.formats.contract import Notes
from rollbeam.io.formats.options import ReadOptions
from rollbeam.io.images import has_images
from rollbeam.io.ledger import Ledger, Totals
from rollbeam.io.log import COMMITS, CommitLog
from rollbeam.io.profiling import Profile
from rollbeam.io.records import Json, LogState
from rollbeam.io.sources import Found, SourceReader
from rollbeam.io.storage import Location


@dataclass
class Description:
    """`state` is the log's, or what converting the selection would give. `sizes` are its files'."""

    state: LogState
    sizes: list[int]
    by: str | None = None
    groups: list[Json] | None = None


def describe_data(
    root: Location, options: ReadOptions, by: str | None, notes: Notes, profile: Profile | None = None
) -> Description:
    """A `profile` is filled in the same reading."""
    is_dataset = (root / COMMITS).exists()
    state = CommitLog(root).state if is_dataset else LogState()
    log_suffices = is_dataset and by is None and options == ReadOptions(options.format)
    from_log = Description(state, [file.bytes for file in state.files])
    if log_suffices and (profile is None or not state.files):
        return from_log
    if is_dataset:
        _check_by(by, state.schema)
        options = replace(options, columns=_columns_to_read(state.schema, by, profile is not None))
    reader, ledger, breakdown = SourceReader((root,), options), Ledger(), Breakdown(by or "")
    found = reader.discover(LogState())
    for batch in _batches(reader, found, notes):
        ledger.add(batch)
        if by is not None:
            breakdown.add(batch)
        if not is_dataset:
            state.schema = (state.schema or batch.schema).widened(batch.schema)
        if profile is not None:
            profile.add(batch)
    if profile is not None and is_dataset and ledger.totals.steps:
        _add_footers(profile, root, state, found)
    if log_suffices:
        return from_log
    _check_by(by, state.schema)
    state.totals, state.partial = ledger.totals + Totals(episodes=len(ledger.fragments)), ledger.fragments
    if options.where is not None:
        state.origins = {}  # The log counts all episodes, not the selected ones.
        if not state.totals.steps:
            notes.warn(options.where.none_selected)
    sizes = {entry.location.url: entry.size for item in found for entry in item.part.files}
    return Description(state, list(sizes.values()), by, None if by is None else breakdown.groups())


def _columns_to_read(schema: RowSchema | None, by: str | None, for_profile: bool) -> tuple[str, ...]:
    columns = ["rewards", *TIME_COLUMNS, *([by, by.partition(".")[0]] if by else ())]
    if for_profile and schema is not None:
        columns += ["actions", "obs"] if has_images(schema.spec.observation) else ["actions"]
    return tuple(columns)


def _add_footers(profile: Profile, root: Location, state: LogState, found: list[Found]) -> None:
    read = {item.part.location.name for item in found}
    for file in state.files:
        if file.name in read:
            with open_committed(root, file) as data:
                profile.add_footer(data)


def _batches(reader: SourceReader, found: list[Found], notes: Notes) -> Iterator[Episodes]:
    work = reader.plan([reader.survey(item) for item in found], LogState(), notes)
    if any(needs_outline(reader, item) for item in work):
        work = choose([outline(item, reader) for item in enumerate(work)], reader, LogState(), notes)
    for item in work:
        yield from reader.read(item, notes)


def _check_by(by: str | None, schema: RowSchema | None) -> None:
    if (
        by is not None
        and schema is not None
        and by not in (known := [*DERIVED, *comparable_columns(schema.fields)])
    ):
        raise UsageError(
            f"no column {by!r} holds single values", f"Choose from {', '.join(known)}.", place=option("by")
        )
