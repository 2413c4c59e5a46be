"""Changing a dataset: checking that it can be written, committing receipts and publishing their files."""

import contextlib
import functools
import logging
import os
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rollbeam.episodes.schema import RowSchema
from rollbeam.errors import DataError, RollbeamError, StorageError, UsageError
from rollbeam.io.dataset.appending import EpisodeChange, episode_change, hashes_of, without_deleted
from rollbeam.io.dataset.index import EpisodeIndex, writers_index
from rollbeam.io.dataset.log import COMMITS, STAGING, CommitLog
from rollbeam.io.dataset.metadata import (
    Commit,
    Json,
    LogState,
    compact_time,
    json_lines,
    new_commit,
)
from rollbeam.io.dataset.notes import NOTES, append_with_notes
from rollbeam.io.dataset.publishing import discard, publish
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
        self._by_others: set[str] = set()  # The files and notes that others have committed since then.
        self._is_restored = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "log"}

    @functools.cached_property
    def log(self) -> CommitLog:
        """The dataset's log. A pickled copy opens it again."""
        return CommitLog(self._root)

    @property
    def index(self) -> EpisodeIndex:
        return writers_index(self.log)

    def plan_now(self) -> LogState:
        """Set `planned_at` to the version that the log was last seen at, and return its state."""
        self._seen, self._by_others, self._is_restored = self.log.state.version, set(), False
        return self.log.state

    def commit(self, receipts: Sequence[Receipt], run: str | None = None) -> Outcome:
        """Add, in one commit, the receipts that overlap nothing, and publish.

        `run` is for a runner that may make the receipts again, with other files, after they have landed. It
        is committed as a piece of work, so only one attempt lands, and each returns what that one added.
        """
        self.log.refresh()
        outcome = None
        while outcome is None:
            if run in self.log.state.work:
                return self._landed(receipts, run)
            before = self.log.state.version
            try:
                attempt = self._prepare(receipts, run)
            except RollbeamError:
                # Checking ids reads files, which another commit may have made move or go.
                self.log.refresh()
                if self.log.state.version == before:
                    raise
            else:
                outcome = attempt()
        publish(self.log)
        self.index.try_renewing()
        for receipt in outcome.dropped:
            self.discard(receipt)
        return outcome

    def _landed(self, receipts: Sequence[Receipt], run: str | None) -> Outcome:
        commits = map(self.log.read, range(self.log.state.version, 0, -1))
        landed = next((each for each in commits if isinstance(each, Commit) and run in each.work), None)
        publish(self.log)
        self.discard(merged := Receipt.merged(receipts))  # It may mix committed files with ones made again.
        if landed is None:
            return _outcome_of(merged, len(merged.stats.pieces))
        size = sum(file.bytes for file in landed.files)
        return Outcome(landed.totals, len(landed.files), size, merged.stats, work=len(landed.work) - 1)

    def discard(self, receipt: Receipt) -> None:
        """Delete the files of a receipt that no attempt can commit any more."""
        discard(self.log, receipt.files)

    def commit_all(self, receipts: Sequence[Receipt], run: str | None = None) -> Outcome:
        """Like `commit`, for rows that cannot be made again: all of them land, or none and it raises."""
        self.log.refresh()
        # Apart, or those that an earlier call committed would make the others pass for committed too.
        fresh, landed = Receipt(), Receipt()
        for receipt in Receipt.distinct(receipts):
            known = any(self.log.has_committed(file.staged) for file in receipt.files)
            (landed if known else fresh).merge(receipt)
        outcome = self.commit([landed, fresh] if landed.files else [fresh], run)
        if outcome.dropped:
            raise StorageError(
                "`rollbeam clean` removed this job's files before they were committed, so nothing was added",
                "Run the job again, and give clean a longer --older-than.",
                place=self.log.root,
            )
        return outcome

    def _prepare(self, receipts: Sequence[Receipt], run: str | None) -> Callable[[], Outcome | None]:
        """Check the receipts, and return the attempt to commit them. That gives None if it loses a race."""
        log, state = self.log, self.log.state
        outcome, offered = self._sort_out(receipts)
        if not (offered.files or offered.work or offered.sources):
            return lambda: outcome
        schema = self._schema_with(offered)
        self.index.try_renewing()
        receipt = without_deleted(self.index, offered) if state.deletions else offered
        change = episode_change(self.index, receipt)
        added = _outcome_of(receipt, change.begun)
        added.stats, added.warnings = change.breaks, _warnings(offered, receipt, change, state)
        given, kept = ({file.staged for file in each.files} for each in (offered, receipt))
        commit = new_commit(
            self._writer,
            state.time,
            origin=self._origin,
            files=[
                replace(file, name=f"part-{state.version + 1:06d}-{index:05d}-{file.staged[:8]}.parquet")
                for index, file in enumerate(receipt.files)
            ],
            totals=added.totals,
            open=change.open,
            unfinished=change.unfinished,
            schema=schema if receipt.files and schema != state.schema else None,
            work=[*receipt.work, *filter(None, [run])],
            sources=receipt.sources,
            dropped=sorted(given - kept),
        )

        def attempt() -> Outcome | None:
            landed = append_with_notes(log, change.notes, lambda name: replace(commit, notes=name))
            unused = given - kept if landed else kept - given
            log.root.for_each(Location.delete, [log.root / STAGING / name for name in unused])
            outcome.merge(added)
            return outcome if landed else None

        return attempt

    def _sort_out(self, receipts: Sequence[Receipt]) -> tuple[Outcome, Receipt]:
        """The outcome of the receipts that have landed or never can, and the others as one."""
        state, outcome, accepted = self.log.state, Outcome(), Receipt()
        self._follow_others()
        offered: set[str] = set()
        work: set[str] = set()
        for receipt in receipts:
            names = {file.staged for file in receipt.files}
            if names & offered:
                continue
            offered |= names
            if any(map(self.log.has_committed, names)):  # An earlier attempt at this very commit landed.
                outcome.merge(_outcome_of(receipt, len(receipt.stats.pieces)))
            elif (
                names & state.condemned
                or not state.work.isdisjoint(receipt.work)
                or not work.isdisjoint(receipt.work)
                or self._is_overtaken(receipt)
            ):
                outcome.dropped.append(receipt)
            else:
                work.update(receipt.work)
                accepted.merge(receipt)
        return outcome, accepted

    def _follow_others(self) -> None:
        if self._seen is None:
            return
        for number, commit in self.log.commits(self._seen + 1, self.log.state.version):
            # What a commit did is not known once it has expired.
            self._is_restored |= number > self._seen + 1 or commit.origin.get("command") == "restore"
            self._seen = number
            if commit.writer != self._writer and commit.state is None:
                self._by_others.update(filter(None, [*(file.staged for file in commit.files), commit.notes]))

    def _is_overtaken(self, receipt: Receipt) -> bool:
        """Whether what the run planned from no longer holds for this receipt."""
        ids = [*receipt.stats.pieces, *receipt.passed_over]
        if self._is_restored or not (ids and self._by_others):
            return self._is_restored
        if self._by_others - self.log.live.keys() - set(self.log.state.notes):
            return True  # They have been rewritten, so nobody can tell what they held.
        return self.index.is_in(hashes_of(ids), self._by_others)

    def _schema_with(self, receipt: Receipt) -> RowSchema | None:
        if receipt.schema is None or (held := self.log.state.schema) is None:
            return receipt.schema
        try:
            return held.widened(receipt.schema, exact=True)
        except DataError as error:
            raise DataError(error, place=self.log.root) from error


def _outcome_of(receipt: Receipt, begun: int) -> Outcome:
    """`begun` counts the receipt's unfinished episodes that the dataset did not have."""
    totals, size = receipt.stats.totals + Totals(episodes=begun), sum(file.bytes for file in receipt.files)
    return Outcome(totals, len(receipt.files), size, receipt.stats, work=len(receipt.work))


def _warnings(offered: Receipt, receipt: Receipt, change: EpisodeChange, state: LogState) -> list[str]:
    warnings = []
    if receipt.schema is not None and state.schema is not None:
        added = [name for name in receipt.schema.fields.names if name not in state.schema.fields.names]
        if added:
            warnings.append(
                f"These rows add the column{'s' * (len(added) > 1)} {', '.join(added)}. Rollbeam reads older "
                "files as null there; other Parquet readers need their union-by-name option."
            )
    if change.repeated:
        warnings.append(
            f"Episode {change.repeated} was already in the dataset, so these rows repeat earlier "
            "ones or reuse their ids. `rollbeam verify` lists them."
        )
    if left_out := offered.stats.totals.steps - receipt.stats.totals.steps:
        warnings.append(
            f"Left out {left_out:,} step{'s' * (left_out > 1)} of episodes that were deleted from this "
            "dataset. To write such episodes anew, give them other ids."
        )
    return warnings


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
            ours = (COMMITS, STAGING, SKIPPED, NOTES)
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
