"""`rollbeam.convert`: append the source files that the dataset does not hold yet."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rollbeam.episodes.batch import Episodes
from rollbeam.errors import DataError, UsageError
from rollbeam.io.dataset.appending import without_held
from rollbeam.io.dataset.index import EpisodeIndex
from rollbeam.io.dataset.log import CommitLog, Version, holds_dataset, open_log
from rollbeam.io.dataset.metadata import Json, LogState, later_next_t
from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.dataset.transaction import SKIPPED, Committer, Outcome, SkippedList, resume_destination
from rollbeam.io.dataset.writer import Receipt
from rollbeam.io.export.publish import ExportTarget
from rollbeam.io.export.writer import ExportOptions
from rollbeam.io.sources.contract import Notes, ReadOptions
from rollbeam.io.sources.discovery import source_roots
from rollbeam.io.sources.planning import SourceReader, Work
from rollbeam.io.sources.registry import DATASET
from rollbeam.io.storage.location import Location, PathLike, StorageOptions
from rollbeam.pipelines.edits import Edits, Transform
from rollbeam.pipelines.export import ExportJob
from rollbeam.pipelines.job import Job, Monitor, Phase, Worker
from rollbeam.pipelines.options import (
    Age,
    ColumnMapping,
    FormatOptions,
    export_options,
    read_options,
    seconds,
    write_options,
)
from rollbeam.pipelines.reading import ReadState, read_work, reading_phases, steps_in, work_digest
from rollbeam.pipelines.running import Run, runs_job
from rollbeam.pipelines.write import Stager
from rollbeam.report.summaries import write_summary

# Of the source datasets' own origins, which every commit repeats.
_MOST_ORIGINS = 20


@runs_job
def convert(
    sources: PathLike | Sequence[PathLike],
    destination: PathLike,
    *,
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
    min_age: Age = 0,
    transform: Transform = None,
    drop: Sequence[str] = (),
    to: str = "transitions",
    pack: Sequence[str] = (),
    format_options: FormatOptions = None,
    max_rows_per_file: int | None = None,
    max_file_size: int | str | None = None,
    compress: Mapping[str, str] | None = None,
    layout: str = "full",
    tags: Mapping[str, str] | None = None,
    storage_options: StorageOptions = None,
    workers: int = 1,
    beam_args: Sequence[str] = (),
) -> Run:
    """Turn logged episodes into a dataset.

    Called again, it converts only the files that are new. The arguments from `to` to `storage_options` are
    those of `rollbeam.write`.

    Args:
        sources: A file or folder of logged episodes, or a list of them.
        destination: A new or existing dataset, local or in a cloud store.
        where: Selects whole episodes, as in `return > 100 AND hash < 0.8` (docs/selecting.md).
        version: For a source that is a dataset: a commit's number, or a time.
        format: The sources' format. By default it is detected.
        mapping: By our column name, where a table keeps it: a name, a list or a glob.
        done_means: "terminated" or "truncated", for an end whose reason the source does not give.
        time_limit: An episode of this many steps was truncated.
        id_scope: "file" if each of a table's files numbers its own episodes.
        spaces: An environment, as for `rollbeam.record`, whose spaces the episodes have.
        videos: False leaves out the observations that are kept as video.
        on_error: "skip" leaves out damaged files and records, and lists them.
        delimiter: What separates a table's cells, if it is not detected. `decimal` is its decimal mark, and
            `encoding` that of its text.
        min_age: Leave younger files for the next run. Give seconds, a timedelta, or text such as "10m".
        transform: A function, or `package.module:function`, that takes `Episodes` and returns them changed
            by `replace`. An episode comes whole, unless it is very large or spans files.
        drop: Columns, or members such as "obs.camera", to leave out after that.
        workers: How many processes to use.
        beam_args: Beam's own options, such as `["--runner=DataflowRunner"]`, to run it elsewhere.

    Returns:
        What was written, as `rollbeam convert --json` prints it.
    """
    edits = Edits(transform, drop)
    root, reading = Location.of(destination, storage_options), read_options(locals())
    reader = SourceReader(
        source_roots(sources, storage_options), reading, root, seconds(min_age), edits.label
    )
    if (export := export_options(to, root, locals())) is None:
        return Run(ConvertJob(reader, root, write_options(locals()), edits=edits), workers, beam_args)
    (first, *others), is_plain = reader.roots, reading in (ReadOptions(), ReadOptions(DATASET))
    job = ExportJob.of(
        export,
        [reader.roots, reading, edits.label],
        lambda staged: ConvertJob(reader, staged, export.staging_options, export, edits),
        source=first if is_plain and not (others or tags or edits.label) else None,
    )
    return Run(job, workers, beam_args)


@dataclass(kw_only=True)
class ConvertState(ReadState):
    """A conversion's state.

    `notes` are those of the latest planning, and `read` those of the work that has been committed.
    """

    committer: Committer
    skipped: SkippedList
    run: str | None
    outcome: Outcome = field(default_factory=Outcome)
    read: Notes = field(default_factory=Notes)

    @property
    def index(self) -> EpisodeIndex:
        return self.committer.index

    def begin_planning(self) -> None:
        super().begin_planning()
        # Planning needs no list of files, which would be the bulk of a graph's state.
        self.held = replace(self.committer.plan_now(), files=[], retired=set(), retiring={}, version1=None)
        self.index.try_renewing()


@dataclass(frozen=True)
class ConvertJob(Job[ConvertState]):
    """The job of `convert`.

    With `export`, the destination is only the staging place for that export's rows.
    """

    reader: SourceReader
    destination: Location
    writing: WriteOptions
    export: ExportOptions | None = None
    edits: Edits = field(default_factory=Edits)

    def __post_init__(self) -> None:
        for root in self.reader.roots:
            if root.is_within(self.destination):
                raise UsageError(
                    f"{root} is both a source and the destination, or inside it",
                    "Choose another destination.",
                )

    @property
    def phases(self) -> Sequence[Phase[Any]]:
        return [*reading_phases(self.reader), Convert(self)]

    def start(self, run: str | None) -> ConvertState:
        self.edits.load()
        committer = Committer(resume_destination(self.destination), self._origin())
        return ConvertState(committer=committer, skipped=SkippedList(self.destination), run=run)

    def _origin(self) -> Json:
        origin: Json = {"command": "convert", "sources": [root.url for root in self.reader.roots]}
        if where := self.reader.options.where:
            origin |= {"where": where.text}
        if self.edits.label:
            origin |= {"edits": self.edits.label}
        datasets = [
            root for root in self.reader.roots if holds_dataset(root) and CommitLog(root).state.version
        ]
        logs = (open_log(root, self.reader.options.version) for root in datasets)
        if earlier := [json.loads(text) for log in logs for text in log.state.origins]:
            origin |= {"from": earlier[:_MOST_ORIGINS]}
        return origin | self.writing.origin

    def result(self, state: ConvertState) -> Json:
        outcome, notes, listed = state.outcome, state.read, state.skipped.location
        notes.merge(state.notes)
        if state.outdated:
            outcome.warnings.append(
                "Another run converted some of these files first, or one changed. Run again."
            )
        if notes.skipped:
            folder = self.destination if self.export is None else ExportTarget(self.export).folder
            outcome.warnings.append(f"All that was skipped is listed in {folder / SKIPPED / listed.name}.")
        has_sources = bool(state.committer.log.state.sources)
        return write_summary(
            self.destination,
            outcome,
            notes,
            keeps_breaks=self.export is None or not self.export.writer.needs_final_observation,
            already_done=has_sources and not outcome.totals.steps and not (notes.warnings or notes.skipped),
            repeats_dropped=notes.counts["repeats_dropped"],
            changed_sources=notes.counts["changed_sources"],
            waiting_sources=notes.counts["waiting_sources"],
            skipped=len(notes.skipped),
            breaks=outcome.stats.breaks,
        )


@dataclass(frozen=True)
class Convert(Phase[ConvertState]):
    """Reads the planned work, stages its rows, and commits them with a record of their sources."""

    job: ConvertJob
    commits = True

    def plan(self, state: ConvertState) -> Sequence[Work]:
        work, state.work, state.held = state.work, [], LogState()
        return work

    def amount(self, items: Sequence[Work]) -> tuple[str, int | None]:
        return steps_in(items)

    def digest(self, items: Sequence[Work]) -> str:
        return work_digest(items)

    def may_stop_after(self, item: Work) -> bool:
        return item.may_commit

    def worker(self, monitor: Monitor) -> Worker:
        @functools.cache
        def destination() -> EpisodeIndex:
            return EpisodeIndex(CommitLog(job.destination))

        def read(work: Work, receipt: Receipt) -> Iterator[Episodes]:
            batches = job.edits.apply(read_work(job.reader, work, receipt.notes, monitor), receipt.notes)
            if work.task is not None and work.task.may_repeat:
                batches = (without_held(destination(), batch) for batch in batches)
            yield from filter(len, batches)
            receipt.sources.update(work.sources)
            later_next_t(receipt.passed_over, work.passed_over)
            receipt.work += work.fingerprints
            receipt.named_ids |= work.task is not None and work.task.named_ids

        job = self.job
        return Stager(job.destination, job.writing, monitor, read, job.export, find_breaks=True, overlap=True)

    def has_committed(self, state: ConvertState) -> bool:
        return state.run in state.committer.log.state.work

    def finish(self, state: ConvertState, receipts: list[Receipt]) -> None:
        if not receipts:
            return
        receipt = Receipt.merged(receipts)  # Step numbers run on from task to task, so all land or none.
        try:
            if not self.has_committed(state):
                earlier = {each.get("edits") for each in state.committer.log.state.sources.values()}
                if receipt.schema is not None and self.job.edits.label not in earlier:
                    self.job.edits.check_found(receipt.notes, receipt.schema.fields.names)
                if changed := self.job.reader.changed_since_read(receipt.sources):
                    state.growing.update(changed)
                    state.outdated = True
                    return
                # Before the commit, so that a crash between the two loses no entry.
                state.skipped.save(state.read.skipped + state.notes.skipped + receipt.notes.skipped)
            outcome = state.committer.commit([receipt], state.run)
        except (DataError, UsageError):
            state.committer.discard(receipt)
            raise
        state.outdated = bool(outcome.dropped)
        if not state.outdated:
            state.outcome.merge(outcome)
            state.read.merge(receipt.notes)
            # Their sources are in the log now, so planning again would not name them.
            state.read.skipped, state.notes.skipped = state.read.skipped + state.notes.skipped, []
