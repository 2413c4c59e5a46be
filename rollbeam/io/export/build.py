"""Building an export: scanning a dataset into a format's writer, whose files go to staging."""

import contextlib
import functools
import json
import os
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, Episodes, concat
from rollbeam.episodes.gather import gathered
from rollbeam.episodes.schema import STEP_COLUMNS, RowSchema
from rollbeam.errors import DataError, StorageError, describe
from rollbeam.io.dataset.data_file import with_next_observations
from rollbeam.io.dataset.metadata import Json, LogState
from rollbeam.io.dataset.rewriting import described
from rollbeam.io.dataset.scan import Scan
from rollbeam.io.dataset.stats import EpisodeStats, PieceStats, Totals
from rollbeam.io.export.publish import METADATA, Built, ExportTarget
from rollbeam.io.export.writer import (
    ExportContents,
    ExportFiles,
    ExportOptions,
    Writer,
    export_instead,
    lacks_value,
)
from rollbeam.io.sources.registry import format_class, format_names
from rollbeam.io.storage.location import Location


@dataclass(frozen=True)
class ExportSource:
    """The rows to export: the files that `state` lists below `root`, whether published or staged."""

    root: Location
    state: LogState

    @functools.cached_property
    def unfinished(self) -> dict[str, list[PieceStats]]:
        """The pieces of each episode that is not whole."""
        stats, files = EpisodeStats(), [file for file in self.state.files if file.partial_pieces]
        for batch in Scan.of(self.root, files if self.state.unfinished else (), columns=()):
            stats.add(batch)
        return stats.pieces

    def batches(self, columns: Collection[str] | None, *, whole_only: bool) -> Iterator[Episodes]:
        unfinished = pa.array(list(self.unfinished) if whole_only else [], pa.string())
        for batch in Scan.of(self.root, self.state.files, self.state.schema, columns):
            if len(unfinished) and not batch.whole.all():
                listed = pc.is_in(batch.id_column, unfinished).to_numpy(zero_copy_only=False)
                batch = batch.filter(batch.whole | ~listed)
            if len(batch):
                yield batch

    def contents(self, schema: RowSchema, *, whole_only: bool) -> ExportContents:
        optional = [name for name in schema.fields.names if name not in STEP_COLUMNS]
        gaps: set[str] = set()
        for batch in self.batches(optional, whole_only=whole_only) if optional else ():
            gaps.update(name for name in optional if lacks_value(batch.steps[name]).any())
        origins = [json.loads(origin) for origin in self.state.origins]
        # Files written after the first imported rows take over their mark, so there the log must tell.
        received = (
            not schema.spec.actions_as_logged
            or _has_recording(origins)
            or _has_other_format(self.state.sources.values())
            or any(described(self.root, file).has_received_actions for file in self.state.files)
        )
        return ExportContents(schema, gaps, origins, received)


def _has_recording(origins: Iterable[Json]) -> bool:
    """Every recorder names its environment. A conversion lists the origins of the datasets that it read."""
    return any("env" in origin or _has_recording(origin.get("from", ())) for origin in origins)


def _has_other_format(sources: Iterable[Json]) -> bool:
    """Whether marked rows lie beside those of a format that never marks any. A dataset may be either kind."""
    formats = {source["format"] for source in sources if source.get("fingerprint")}  # Not the skipped ones.
    return len(formats) > 1 and any(
        name not in format_names() or not format_class(name).marks_actions for name in formats
    )


@dataclass(frozen=True)
class Written:
    """The counts of a finished export, for its summary. `details` are the format's own keys."""

    totals: Totals
    left_out: int
    files: int
    bytes: int
    details: Json
    warnings: list[str]


def build(
    rows: ExportSource,
    options: ExportOptions,
    summarise: Callable[[Written], Json],
    *,
    request: str = "",
    beside: Iterable[tuple[str, bytes]] = (),
    advance: Callable[[int], None] = lambda steps: None,
) -> Built:
    """Stage the export under a fresh name, with the files `beside` it. A failure leaves nothing."""
    snapshot, attempt = ExportTarget(options), f"files-{uuid.uuid4().hex}"
    staged = snapshot.staging / attempt
    try:
        with _scratch(staged) as scratch:
            output = ExportFiles(staged, scratch, options.destination.name if options.is_one_file else None)
            for name, content in beside:
                output.add_bytes(content, name)
            summary = summarise(_write(rows, options, output, advance))
            if not options.is_one_file:
                document = {"id": attempt, **summary}
                output.add_bytes(json.dumps(document, indent=2).encode(), METADATA)
    except BaseException:
        with contextlib.suppress(StorageError):  # The failure that led here is the one to tell.
            snapshot.clear(attempt)
        raise
    return Built(attempt, request, output.files, summary)


@contextlib.contextmanager
def _scratch(staged: Location) -> Iterator[str]:
    parent = staged.url if staged.is_local else tempfile.gettempdir()
    try:
        os.makedirs(parent, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="rollbeam-", dir=parent) as folder:
            yield folder
    except OSError as error:
        raise StorageError(
            f"cannot write the export ({describe(error)})",
            "Check the free space and permissions.",
            place=parent,
        ) from error


def _write(
    rows: ExportSource, options: ExportOptions, output: ExportFiles, advance: Callable[[int], None]
) -> Written:
    kind, state, others = options.writer, rows.state, len(output.files)
    if state.schema is None or not state.files:
        raise DataError("there are no rows to export", "Check the source.", place=options.destination)
    kind.check_spec(state.schema.spec)
    whole_only = not kind.holds_open_episodes
    contents = rows.contents(state.schema, whole_only=whole_only)
    with contextlib.closing(output), contextlib.closing(kind(options, contents, output)) as writer:
        ended = 0
        for batch in _with_every_new_obs(gathered(rows.batches(None, whole_only=whole_only), cut=True)):
            kind.check_rows(batch)
            writer.add(batch)
            ended += int((batch.endings != Ending.OPEN).sum())
            advance(batch.num_steps)
        episodes = ended - writer.left_out + _account_for_unfinished(writer, rows.unfinished)
        details = writer.finish() or {}
        output.add_opened()
    if not episodes:
        cause = " ".join([f"{kind.name} can hold none of the episodes.", *writer.left_out_because])
        remedy = export_instead(lambda other: other.holds_open_episodes)
        raise DataError(cause, remedy, place=options.destination)
    files = output.files[others:]
    totals, size = replace(writer.totals, episodes=episodes), sum(file.bytes for file in files)
    return Written(totals, writer.left_out, len(files), size, details, writer.warnings)


def _account_for_unfinished(writer: Writer, unfinished: Mapping[str, list[PieceStats]]) -> int:
    """Returns how many episodes were written that have no end."""
    if writer.holds_open_episodes:
        return sum(not pieces[-1].ended for pieces in unfinished.values())
    if unfinished:
        steps = sum(piece.next_t - piece.first_t for pieces in unfinished.values() for piece in pieces)
        writer.left_out += len(unfinished)
        writer.warn_left_out(
            f"Left out {len(unfinished):,} of the episodes ({steps:,} steps) that are still open or lack "
            f"steps, such as {min(unfinished)}: {writer.name} holds whole episodes only."
        )
    return 0


def _with_every_new_obs(batches: Iterable[Episodes]) -> Iterator[Episodes]:
    """Fills in `new_obs` from the following row, also where that is in the following batch."""
    held: list[Episodes] = []
    for batch in batches:
        batch, held = with_next_observations(concat([*held, batch]).joined()), []
        last = batch.num_steps - 1
        if batch.endings[-1] == Ending.OPEN and not batch.steps["new_obs"][last].is_valid:
            held = [batch.slice_rows(last, last + 1)]
            if not last:
                continue
            batch = batch.slice_rows(0, last)
        yield batch
    yield from held
