"""Changing a dataset: checking that it can be written, committing receipts and publishing their files."""

import contextlib
import datetime
import functools
import logging
import os
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rollbeam.errors import DataError, RollbeamError, StorageError, UsageError
from rollbeam.io.dataset.ids import check_new_ids
from rollbeam.io.dataset.log import COMMITS, DATA, STAGING, CommitLog
from rollbeam.io.dataset.metadata import ENDED, Commit, FileRecord, Json, LogState, compact_time, json_lines
from rollbeam.io.dataset.stats import EpisodeStats, Totals
from rollbeam.io.dataset.writer import Receipt
from rollbeam.io.storage.contract import Outage
from rollbeam.io.storage.location import Location

SKIPPED = "_skipped"
_logger = logging.getLogger(__name__)


class SkippedList:
    """The list of the records that one run skipped, saved as JSON Lines."""

    def __init__(self, root: Location) -> None:
        self.location = root / SKIPPED / f"{compact_time(time.time())}-{uuid.uuid4().hex[:8]}.jsonl"
        self._saved: list[str] = []

    def save(self, problems: Sequence[str]) -> None:
        if list(problems) != self._saved:
            self.location.write_bytes(json_lines({"problem": text} for text in problems))
            self._saved = list(problems)


@dataclass
class Outcome:
    """The rows and files that one or more commits added.

    `dropped` holds the receipts whose work must be planned again.
    """

    totals: Totals = field(default_factory=Totals)
    files: int = 0
    bytes: int = 0
    stats: EpisodeStats = field(default_factory=EpisodeStats)
    warnings: list[str] = field(default_factory=list)
    dropped: list[Receipt] = field(default_factory=list)
    work: int = 0  # How many work items.

    def merge(self, other: "Outcome") -> None:
        self.totals += other.totals
        self.work += other.work
        self.files += other.files
        self.bytes += other.bytes
        self.stats.merge(EpisodeStats(breaks=other.stats.breaks, break_examples=other.stats.break_examples))
        self.warnings += [warning for warning in other.warnings if warning not in self.warnings]


def new_commit(writer: str, **fields: Any) -> Commit:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return Commit(uuid.uuid4().hex, writer, now, **fields)


class Committer:
    """Commits for one run. Safe beside other writers, and safe to call again with the same receipts.

    `planned_at` is the log version from which the run numbered its steps. A receipt is then dropped if
    another writer has since touched one of its unfinished episodes. Attempts at the same receipts must
    share it, or one could delete files that the other commits.
    """

    def __init__(self, log: CommitLog, origin: Json, *, planned_at: int | None = None) -> None:
        self.log, self._root, self._origin = log, log.root, origin
        self._writer = uuid.uuid4().hex
        self._seen = planned_at
        self._touched: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "log"}

    @functools.cached_property
    def log(self) -> CommitLog:
        """The dataset's log. A pickled copy opens it again."""
        return CommitLog(self._root)

    def plan_now(self) -> LogState:
        """Set `planned_at` to the version that the log was last seen at, and return its state."""
        self._seen, self._touched = self.log.state.version, set()
        return self.log.state

    def commit(self, receipts: Sequence[Receipt], run: str | None = None) -> Outcome:
        """Add, in one commit, the receipts that overlap nothing, and publish.

        `run` is for a runner that may make the receipts again, with other files, after they have landed. It
        is committed as a piece of work, so only one attempt lands, and each returns what that one added.
        """
        self.log.refresh()
        while True:
            if run in self.log.state.work:
                return self._landed(receipts, run)
            try:
                outcome, commit = self._prepare(receipts)
            except RollbeamError:
                # Checking ids reads the staged files, which another commit may have made move or go.
                before = self.log.state.version
                self.log.refresh()
                if self.log.state.version == before:
                    raise
                continue
            if commit is None or self.log.append(replace(commit, work=[*commit.work, *filter(None, [run])])):
                break
        publish(self.log)
        for receipt in outcome.dropped:
            self.discard(receipt)
        return outcome

    def _landed(self, receipts: Sequence[Receipt], run: str | None) -> Outcome:
        commits = map(self.log.read, range(self.log.state.version, 0, -1))
        landed = next(commit for commit in commits if commit is not None and run in commit.work)
        publish(self.log)
        self.discard(merged := Receipt.merged(receipts))  # It may mix committed files with ones made again.
        size = sum(file.bytes for file in landed.files)
        return Outcome(landed.totals, len(landed.files), size, merged.stats, work=len(landed.work) - 1)

    def discard(self, receipt: Receipt) -> None:
        """Delete the files of a receipt that no attempt can commit any more."""
        self.log.refresh()
        root, committed = self.log.root, self.log.index.by_staged
        unwanted = [root / STAGING / file.staged for file in receipt.files if file.staged not in committed]
        root.for_each(Location.delete, unwanted)

    def commit_all(self, receipts: Sequence[Receipt], run: str | None = None) -> Outcome:
        """Like `commit`, for rows that cannot be made again: all of them land, or none and it raises."""
        self.log.refresh()
        # Apart, or those that an earlier call committed would make the others pass for committed too.
        fresh, landed = Receipt(), Receipt()
        for receipt in Receipt.distinct(receipts):
            known = any(file.staged in self.log.index.by_staged for file in receipt.files)
            (landed if known else fresh).merge(receipt)
        outcome = self.commit([landed, fresh] if landed.files else [fresh], run)
        if outcome.dropped:
            raise StorageError(
                "`rollbeam clean` removed this job's files before they were committed, so nothing was added",
                "Run the job again, and give clean a longer --older-than.",
                place=self.log.root,
            )
        return outcome

    def _prepare(self, receipts: Sequence[Receipt]) -> tuple[Outcome, Commit | None]:
        state, outcome, accepted = self.log.state, Outcome(), Receipt()
        self._follow_others()
        committed = self.log.index.by_staged
        offered: set[str] = set()
        work: set[str] = set()
        for receipt in receipts:
            names = {file.staged for file in receipt.files}
            if names & offered:
                continue
            offered |= names
            if any(name in committed for name in names):  # An earlier attempt at this very commit landed.
                outcome.merge(_outcome_of(receipt, LogState(), receipt.stats))
            elif (
                names & state.condemned
                or not state.work.isdisjoint(receipt.work)
                or not work.isdisjoint(receipt.work)
                or not self._touched.isdisjoint([*receipt.stats.pieces, *receipt.passed_over])
            ):
                outcome.dropped.append(receipt)
            else:
                work.update(receipt.work)
                accepted.merge(receipt)
        if not (accepted.files or accepted.work or accepted.sources):
            return outcome, None
        joined = _joined(accepted, state)
        if accepted.named_ids:
            check_new_ids(self.log, accepted, joined)
        added = _outcome_of(accepted, state, joined)
        added.warnings += _warnings(accepted, self.log)
        outcome.merge(added)
        return outcome, self._commit_of(accepted, added.totals, joined)

    def _follow_others(self) -> None:
        while self._seen is not None and self._seen < self.log.state.version:
            self._seen += 1
            commit = self.log.read(self._seen)
            if commit is not None and commit.writer != self._writer:
                self._touched.update(commit.partial, commit.completed, commit.passed_over, commit.last_rows)

    def _commit_of(self, receipt: Receipt, totals: Totals, joined: EpisodeStats) -> Commit:
        state = self.log.state
        schema = receipt.schema
        if schema is not None and state.schema is not None:
            try:
                schema = state.schema.widened(schema, exact=True)
            except DataError as error:
                raise DataError(error, place=self.log.root) from error
        return new_commit(
            self._writer,
            origin=self._origin,
            files=[
                replace(file, name=f"part-{state.version + 1:06d}-{index:05d}-{file.staged[:8]}.parquet")
                for index, file in enumerate(receipt.files)
            ],
            totals=totals,
            schema=None if schema == state.schema else schema,
            work=receipt.work,
            sources=receipt.sources,
            passed_over={
                eps_id: next_t
                for eps_id, next_t in receipt.passed_over.items()
                if next_t != ENDED or eps_id in state.passed_over
            },
            last_rows={
                eps_id: row
                for eps_id, row in receipt.notes.last_rows.items()
                if eps_id in joined.pieces or row.next_t is not None
            },
            partial=joined.pieces,
            completed=sorted(
                eps_id
                for eps_id in receipt.stats.pieces
                if eps_id in state.partial and eps_id not in joined.pieces
            ),
        )


def _joined(receipt: Receipt, state: LogState) -> EpisodeStats:
    """The receipt's unfinished episodes, each with what the dataset already holds of it."""
    held = {eps_id: list(state.partial[eps_id]) for eps_id in receipt.stats.pieces if eps_id in state.partial}
    joined = EpisodeStats(pieces=held)
    joined.merge(receipt.stats)
    return joined


def _outcome_of(receipt: Receipt, state: LogState, joined: EpisodeStats) -> Outcome:
    begun = Totals(episodes=sum(eps_id not in state.partial for eps_id in receipt.stats.pieces))
    size = sum(file.bytes for file in receipt.files)
    return Outcome(receipt.stats.totals + begun, len(receipt.files), size, joined, work=len(receipt.work))


def _warnings(receipt: Receipt, log: CommitLog) -> list[str]:
    state, warnings = log.state, []
    if receipt.schema is not None and state.schema is not None:
        added = [name for name in receipt.schema.fields.names if name not in state.schema.fields.names]
        if added:
            warnings.append(
                f"These rows add the column{'s' * (len(added) > 1)} {', '.join(added)}. Rollbeam reads older "
                "files as null there; other Parquet readers need their union-by-name option."
            )
    repeated = {file.first_id for file in receipt.files} & log.index.first_ids
    if repeated:
        warnings.append(
            f"Episode {min(map(str, repeated))} was already in the dataset, so these rows repeat earlier "
            "ones or reuse their ids. `rollbeam verify` lists them."
        )
    return warnings


def publish(log: CommitLog) -> None:
    """Move every committed file that is still staged into `data/`, whoever committed it.

    Each move stands alone, so any of them may be left for the next writer, in any order.
    """
    committed = log.index.by_staged
    names = {entry.location.name for entry in (log.root / STAGING).files()}
    files = sorted((committed[name] for name in names if name in committed), key=lambda file: file.name)
    log.root.for_each(functools.partial(_publish_file, log.root), files)


def _publish_file(root: Location, file: FileRecord) -> None:
    staged, target = root / STAGING / file.staged, root / DATA / file.name
    try:
        staged.move_to(target)
    except FileNotFoundError as error:
        if target.size() != file.bytes:  # Otherwise another writer has just moved it.
            raise StorageError(
                f"the file is committed but has vanished from {staged}",
                "Restore it from a copy.",
                place=target,
            ) from error


def open_destination(root: Location) -> CommitLog:
    """The log of the dataset at `root`, which may be new. It leaves nothing behind but a renewed checkpoint.

    Raises:
        UsageError: `root` holds something else, or cannot be written.
        StorageError: The store is down, which is no fault of the caller's.
    """
    root.check_writable()
    try:
        if root.size() is not None:
            raise UsageError(f"{root} is a file, but a dataset is a folder", "Choose another destination.")
        log = CommitLog(root)
        if not log.state.version:
            ours = (COMMITS, STAGING, SKIPPED)
            others = [name for name in root.children() if name not in ours and name[0] != "."]
            log.refresh()  # Another writer may have made the dataset just now.
            if others and not log.state.version:
                raise UsageError(
                    f"{root} holds {others[0]!r} and is not a dataset", "Choose a new or empty folder."
                )
        _probe(root)
    except Outage:
        raise
    except StorageError as error:
        raise UsageError(error) from error
    log.renew_checkpoint()
    return log


def resume_destination(root: Location) -> CommitLog:
    """Open the destination, and finish the moves that an earlier run left undone."""
    log = open_destination(root)
    publish(log)
    return log


def _probe(root: Location) -> None:
    folder = root / STAGING
    if root.is_local:  # Where the first folder would be made, so that none has to be removed again.
        while not os.path.lexists(folder.url):
            folder = folder.parent
    probe = folder / f".{uuid.uuid4().hex}.probe"
    try:
        probe.create(b"probe")
        overwrites = probe.create(b"again")
    except Outage as error:
        raise Outage(error.cause, error.remedy, place=root) from None
    except (StorageError, FileNotFoundError) as error:
        if reason := getattr(error.__cause__ or error, "strerror", None):
            raise UsageError(
                f"cannot write there ({reason})", "Choose another destination.", place=root
            ) from error
        assert isinstance(error, StorageError)
        raise UsageError(error.cause, error.remedy, place=root) from None
    if overwrites:
        _logger.warning(
            "%s: this store ignores create-if-absent, so writers that run at once can lose each other's "
            "commits. Use one writer at a time, or a store with conditional writes.",
            root,
        )
    with contextlib.suppress(StorageError):  # A refused delete shows up when publishing, and loses nothing.
        probe.delete()
