"""Building an export in staging: plan its shards, write each with the format's writer, and combine them.

Each step may run twice or beside another run, so each writes to a folder of its own and returns its files.
"""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rollbeam.episodes.batch import Ending, Episodes, concat
from rollbeam.episodes.gather import gathered
from rollbeam.episodes.media import NO_MEDIA
from rollbeam.errors import DataError, RollbeamError, StorageError, describe
from rollbeam.io.dataset.data_file import with_next_observations
from rollbeam.io.dataset.metadata import Json, LogState
from rollbeam.io.dataset.stats import PieceStats, Totals
from rollbeam.io.export.publish import METADATA, Built, ExportTarget
from rollbeam.io.export.shards import ExportSource, ShardRows, numbered
from rollbeam.io.export.writer import (
    ExportContents,
    ExportFiles,
    ExportOptions,
    Shard,
    ShardedWriter,
    StagedFile,
    export_instead,
)
from rollbeam.io.storage.location import Location


@dataclass(frozen=True)
class Written:
    """The counts of a finished export, for its summary. `details` are the format's own keys."""

    totals: Totals
    left_out: int
    files: int
    bytes: int
    details: Json
    warnings: list[str]


@dataclass(frozen=True)
class ExportPlan:
    """What all the shards of an export have in common.

    Attributes:
        digest: Tells apart the plans of a runner that planned twice and found other rows.
        unfinished: How many episodes are not whole, and `unended` how many of them have no end.
        unfinished_note: The warning for a format that leaves those out.
        made: What the job that made the rows adds to the summary.
    """

    root: Location
    contents: ExportContents
    digest: str
    unfinished: int
    unended: int
    unfinished_note: str
    made: Json


@dataclass(frozen=True)
class ShardTask:
    """The work of one shard."""

    plan: ExportPlan
    shard: Shard
    rows: ShardRows


@dataclass(frozen=True)
class ShardReceipt:
    """A shard that is staged. `result` is what its writer's `finish` returned. The first has the `plan`."""

    shard: Shard
    digest: str
    plan: ExportPlan | None
    files: list[StagedFile]
    totals: Totals
    left_out: int
    left_out_because: list[str]
    warnings: list[str]
    result: Any


@dataclass(frozen=True)
class ExportBuilder:
    """Builds one run's export, in the folder `run` of the destination's staging folder."""

    options: ExportOptions
    run: str

    @classmethod
    def of(cls, options: ExportOptions) -> "ExportBuilder":
        return cls(options, f"files-{uuid.uuid4().hex}")

    def plan(self, root: Location, state: LogState, made: Json | None = None) -> list[ShardTask]:
        """The shards of the rows that `state` lists below `root`."""
        kind = self.options.writer
        if state.schema is None or not state.files:
            raise DataError(
                "there are no rows to export", "Check the source.", place=self.options.destination
            )
        kind.check_spec(state.schema.spec)
        kind.check_options(self.options, state.schema.spec)
        source = ExportSource(root, state, state.schema)
        shards, unfinished = source.divided(self.options)
        contents = source.contents(shards)
        if kind.surveys_media and self.options.writing.images != "raw":
            contents = replace(contents, media=source.media(shards))
        if issubclass(kind, ShardedWriter):
            shared = kind.survey(self.options, contents, functools.partial(source.batches, shards))
            contents = replace(contents, shared=shared)
        plan = ExportPlan(
            root,
            contents,
            hashlib.sha256(" ".join(file.staged for file in state.files).encode()).hexdigest(),
            len(unfinished),
            sum(not pieces[-1].ended for pieces in unfinished.values()),
            _note_on(unfinished, kind.name) if unfinished else "",
            made or {},
        )
        return [ShardTask(plan, shard, rows) for shard, rows in zip(numbered(shards), shards, strict=True)]

    def write(self, task: ShardTask, advance: Callable[[int], None] = lambda steps: None) -> ShardReceipt:
        """Stage one shard's files."""
        kind, plan, shard = self.options.writer, task.plan, task.shard
        batches = gathered(task.rows.batches(plan.root, plan.contents.schema), cut=True)
        contents, ended = replace(plan.contents, shard=shard), 0
        with self._attempt() as output, contextlib.closing(kind(self.options, contents, output)) as writer:
            for batch in _with_every_new_obs(batches):
                kind.check_rows(batch)
                writer.add(batch.with_media(NO_MEDIA) if self.options.writing.images == "raw" else batch)
                ended += int((batch.endings != Ending.OPEN).sum())
                advance(batch.num_steps)
            result = writer.finish()
            output.add_opened()
        totals = replace(writer.totals, episodes=ended - writer.left_out)
        notes = writer.left_out, writer.left_out_because, writer.warnings
        return ShardReceipt(
            shard, plan.digest, None if shard.index else plan, output.files, totals, *notes, result
        )

    def combine(
        self,
        receipts: Iterable[ShardReceipt],
        summarise: Callable[..., Json],
        *,
        request: str = "",
        beside: Iterable[tuple[str, bytes]] = (),
    ) -> Built:
        """Stage the format's metadata, the files `beside` it and `summarise(options, written, **made)`."""
        plan, shards = _one_of_each(receipts)
        written = self._counted(plan, shards)
        files = [file for each in shards for file in each.files]
        kind, results = self.options.writer, [each.result for each in shards]
        with self._attempt() as output:
            details, warnings = results[0], written.warnings
            if issubclass(kind, ShardedWriter):
                totals = written.totals
                contents = replace(
                    plan.contents, shard=Shard(0, len(shards), 0, 0, totals.episodes, totals.steps)
                )
                with contextlib.closing(kind(self.options, contents, output)) as writer:
                    details = writer.combine(results)
                    output.add_opened()
                warnings = list(dict.fromkeys([*warnings, *writer.warnings]))
            own = [*files, *output.files]
            size = sum(file.bytes for file in own)
            written = replace(written, files=len(own), bytes=size, details=details or {}, warnings=warnings)
            summary = summarise(self.options, written, **plan.made)
            for name, content in beside:
                output.add_bytes(content, name)
            if not self.options.is_one_file:
                output.add_bytes(json.dumps({"id": output.attempt, **summary}, indent=2).encode(), METADATA)
        files += output.files
        if len({file.name for file in files}) < len(files):
            raise RollbeamError(
                f"the writer of {kind.name} gave two files one name",
                "Put the shard's index in the name of each of its files.",
            )
        return Built(output.attempt, request, files, summary)

    def discard(self) -> None:
        """After a failure, remove this run's files, unless the next run may need to publish them."""
        snapshot = ExportTarget(self.options)
        with contextlib.suppress(StorageError):  # The failure that led here is the one to tell.
            if not snapshot.is_claimed:
                snapshot.clear(self.run)

    def _counted(self, plan: ExportPlan, shards: Sequence[ShardReceipt]) -> Written:
        totals, left_out = (
            sum((each.totals for each in shards), Totals()),
            sum(each.left_out for each in shards),
        )
        notes = []
        if self.options.writer.holds_open_episodes:
            totals.episodes += plan.unended
        elif plan.unfinished:
            left_out, notes = left_out + plan.unfinished, [plan.unfinished_note]
        if not totals.episodes:
            causes = dict.fromkeys([*notes, *(cause for each in shards for cause in each.left_out_because)])
            raise DataError(
                " ".join([f"{self.options.format} can hold none of the episodes.", *causes]),
                export_instead(lambda other: other.holds_open_episodes),
                place=self.options.destination,
            )
        warnings = dict.fromkeys([*(warning for each in shards for warning in each.warnings), *notes])
        return Written(totals, left_out, 0, 0, {}, list(warnings))

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[ExportFiles]:
        """Files under a fresh name in staging. A failure leaves nothing."""
        snapshot, attempt = ExportTarget(self.options), f"{self.run}/{uuid.uuid4().hex}"
        staged = snapshot.staging / attempt
        try:
            with (
                _scratch(staged) as scratch,
                contextlib.closing(ExportFiles(self.options, attempt, staged, scratch)) as output,
            ):
                yield output
        except BaseException:
            with contextlib.suppress(StorageError):  # The failure that led here is the one to tell.
                snapshot.clear(attempt)
            raise


def _one_of_each(receipts: Iterable[ShardReceipt]) -> tuple[ExportPlan, list[ShardReceipt]]:
    """The plan, and one receipt for each of its shards, in order."""
    found = {(each.digest, each.shard.index): each for each in receipts}
    shards = [found[key] for key in sorted(found)]
    plan = shards[0].plan if shards else None
    if plan is None or sorted(found) != [(plan.digest, index) for index in range(shards[0].shard.shards)]:
        raise RollbeamError(
            "the runner planned the export again after losing a worker, and nothing was exported",
            "Run it again.",
        )
    return plan, shards


def _note_on(unfinished: Mapping[str, list[PieceStats]], format: str) -> str:
    steps = sum(piece.next_t - piece.first_t for pieces in unfinished.values() for piece in pieces)
    return (
        f"Left out {len(unfinished):,} of the episodes ({steps:,} steps) that are still open or lack "
        f"steps, such as {min(unfinished)}: {format} holds whole episodes only."
    )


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
