"""Exporting with `record` and `convert`: their job writes a dataset in staging, which is then exported."""

import contextlib
import functools
import hashlib
import json
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rollbeam.errors import RollbeamError, StorageError
from rollbeam.io.dataset.destination import SKIPPED
from rollbeam.io.dataset.log import COMMITS, CommitLog, holds_dataset, open_log
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.export.build import ExportBuilder, ShardReceipt, ShardTask
from rollbeam.io.export.publish import Built, ExportTarget
from rollbeam.io.export.writer import ExportOptions
from rollbeam.io.storage.location import Location
from rollbeam.pipelines.job import Job, Mapper, Monitor, Phase, State, Worker
from rollbeam.report.summaries import export_summary

# What an export's summary takes over from the job that made its rows.
_DETAILS = ("seed", "repeats_dropped", "waiting_sources", "skipped", "passed_over")


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class ExportJob(Job[State]):
    """The phases of the job `rows`, if there is one, and then the export of `dataset`.

    Attributes:
        making: The job that writes the rows to the dataset `staged`.
        source: A source whose rows are wanted unchanged. If it is a dataset, it is exported directly.
        request: A digest of all that was asked for, by which a later run knows an interrupted one.
        resumes: Whether a run that fails keeps its rows, for the same command to go on from.
    """

    options: ExportOptions
    snapshot: ExportTarget
    builder: ExportBuilder
    staged: Location
    making: Job[Any]
    source: Location | None
    request: str
    resumes: bool

    @classmethod
    def of(
        cls,
        options: ExportOptions,
        decisive: object,
        make_rows: Callable[[Location], Job[Any]],
        *,
        source: Location | None = None,
        resumes: bool = False,
    ) -> "ExportJob":
        """Make the job. `decisive` is all that decides which rows `make_rows` writes."""
        snapshot, rows = ExportTarget(options), _digest(decisive)
        request = _digest(rows, options.format, options.writing, options.format_options)
        staged = snapshot.staging / f"rows-{rows if resumes else uuid.uuid4().hex}"
        return cls(
            options, snapshot, ExportBuilder.of(options), staged, make_rows(staged), source, request, resumes
        )

    @functools.cached_property
    def dataset(self) -> Location:
        return self.source if self.source is not None and holds_dataset(self.source) else self.staged

    @property
    def rows(self) -> Job[Any] | None:
        return self.making if self.dataset == self.staged else None

    @property
    def phases(self) -> Sequence[Phase[Any]]:
        return [*(self.rows.phases if self.rows else ()), Build(self)]

    def start(self, run: str | None) -> State:
        earlier = self.snapshot.prepare(self.request)
        state: State = self.rows.start(run) if self.rows and earlier is None else State(output=earlier)
        return state

    def result(self, state: State) -> Json:
        output: Built | Json = state.output
        return self.snapshot.publish_and_clear(output) if isinstance(output, Built) else output

    def abort(self, error: BaseException) -> None:
        self.builder.discard()
        with contextlib.suppress(StorageError):  # The failure that led here is the one to tell.
            if self.snapshot.is_whole:  # Another run won, and may have cleared our files from under us.
                self.snapshot.clear()
                self.snapshot.refuse_if_taken()
            elif not (self.resumes and (self.dataset / COMMITS).children()):
                self.snapshot.clear(self.dataset.name if self.rows else "rows")
            elif isinstance(error, RollbeamError):
                kept = f"What was recorded is kept as a dataset in {self.dataset}."
                error.add_remedy(kept)


@dataclass(frozen=True)
class Build(Phase[State]):
    """Writes the export's shards to staging, and then its metadata."""

    job: ExportJob

    def plan(self, state: State) -> Sequence[ShardTask]:
        if state.outdated:
            raise RollbeamError(
                "another run, or a source that changed, overtook this one, and nothing was exported",
                "Run the same command again.",
                place=self.job.options.destination,
            )
        job = self.job
        made = job.rows.result(state) if job.rows else dict.fromkeys(_DETAILS[1:-1], 0) | {"passed_over": []}
        log = CommitLog(job.dataset) if job.rows else open_log(job.dataset)
        details = {key: made[key] for key in (*_DETAILS, "warnings") if key in made}
        return job.builder.plan(job.dataset, log.state, details)

    def amount(self, items: Sequence[ShardTask]) -> tuple[str, int | None]:
        return "steps exported", sum(task.shard.steps for task in items)

    def worker(self, monitor: Monitor) -> Worker:
        return Mapper(functools.partial(self.job.builder.write, advance=monitor.advance))

    def finish(self, state: State, receipts: list[ShardReceipt]) -> None:
        job = self.job
        lists = [entry.location for entry in (job.dataset / SKIPPED).files()] if job.rows else []
        beside = [(f"{SKIPPED}/{file.name}", file.read_bytes()) for file in lists]
        state.output = job.builder.combine(receipts, export_summary, request=job.request, beside=beside)
