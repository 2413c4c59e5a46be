"""`rollbeam.compact`: merge a dataset's small files in place."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollbeam.episodes.expressions.predicate import Where
from rollbeam.io.dataset.compaction import CompactOptions, Group, commit_groups, plan_groups, rewrite
from rollbeam.io.dataset.destination import resume_destination
from rollbeam.io.dataset.log import CommitLog, open_log
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.dataset.rewriting import Replacement
from rollbeam.io.storage.location import Location, PathLike, StorageOptions
from rollbeam.pipelines.job import Job, Mapper, Monitor, Phase, State, Worker
from rollbeam.pipelines.running import Run, runs_job


@runs_job
def compact(
    dataset: PathLike,
    *,
    where: str | None = None,
    max_rows_per_file: int | None = None,
    max_file_size: int | str | None = None,
    compress: Mapping[str, str] | None = None,
    layout: str | None = None,
    images: str | None = None,
    storage_options: StorageOptions = None,
    workers: int = 1,
    beam_args: Sequence[str] = (),
) -> Run:
    """Merge a dataset's small files, and join the episodes that lie in several. No row is added or lost.

    Only the files that gain from it are written again. The arguments not listed here are those of
    `rollbeam.write`, except that files keep their `layout`, `images` and `compress` unless these are given.

    Args:
        dataset: A local path or a cloud URL.
        where: Consider only the files that hold such an episode.
        workers: How many processes to use.
        beam_args: Beam's own options, to run it elsewhere.

    Returns:
        What `rollbeam compact --json` prints.
    """
    given = {
        "max_rows_per_file": max_rows_per_file,
        "max_file_size": max_file_size,
        "layout": layout,
        "images": images,
    }
    given = {name: value for name, value in given.items() if value is not None}
    options = CompactOptions(
        given | ({"compress": compress} if compress else {}), None if where is None else Where.parse(where)
    )
    return Run(CompactJob(Location.of(dataset, storage_options), options), workers, beam_args)


@dataclass(kw_only=True)
class CompactState(State):
    run: str | None
    summary: Json
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class CompactJob(Job[CompactState]):
    """The job of `compact`."""

    root: Location
    options: CompactOptions

    @property
    def phases(self) -> Sequence[Phase[Any]]:
        return [Merge(self)]

    def start(self, run: str | None) -> CompactState:
        self.root.check_writable()
        version = open_log(self.root).state.version
        resume_destination(self.root)
        counts = dict.fromkeys(("steps", "files_removed", "bytes_removed", "files", "bytes"), 0)
        return CompactState(run=run, summary={"path": self.root.url, "version": version, **counts})

    def result(self, state: CompactState) -> Json:
        again = ["Another run changed these files first, so they were left as they are. Run again."]
        return state.summary | {"warnings": [*dict.fromkeys(state.warnings), *again * state.outdated]}


@dataclass(frozen=True)
class Merge(Phase[CompactState]):
    """Writes groups of files again, and commits the new files in the place of the old."""

    job: CompactJob
    commits = True

    def plan(self, state: CompactState) -> Sequence[Group]:
        return plan_groups(CommitLog(self.job.root), self.job.options, state.warnings.append)

    def amount(self, items: Sequence[Group]) -> tuple[str, int | None]:
        return "steps", sum(file.totals.steps for group in items for file in group.files)

    def digest(self, items: Sequence[Group]) -> str:
        return hashlib.sha256(
            repr([[file.staged for file in each.files] for each in items]).encode()
        ).hexdigest()

    def may_stop_after(self, item: Group) -> bool:
        return item.may_commit

    def worker(self, monitor: Monitor) -> Worker:
        return Mapper(lambda group: rewrite(self.job.root, group, self.job.options.given, monitor.advance))

    def has_committed(self, state: CompactState) -> bool:
        return state.run in CommitLog(self.job.root).state.work

    def finish(self, state: CompactState, receipts: list[Replacement]) -> None:
        if not receipts:
            return
        log, summary = CommitLog(self.job.root), state.summary
        state.outdated = not commit_groups(log, receipts, state.run)
        for each in () if state.outdated else receipts:
            summary["version"] = log.state.rewrites[-1].version
            summary["steps"] += sum(file.totals.steps for file in each.old)
            for suffix, files in (("_removed", each.old), ("", each.new)):
                summary[f"files{suffix}"] += len(files)
                summary[f"bytes{suffix}"] += sum(file.bytes for file in files)
