"""Adding to a dataset: committing receipts, and publishing their files."""

import functools
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from rollbeam.episodes.schema import RowSchema
from rollbeam.errors import DataError, RollbeamError, StorageError
from rollbeam.io.dataset.appending import (
    EpisodeChange,
    episode_change,
    hashes_of,
    with_files,
    without_deleted,
)
from rollbeam.io.dataset.index import EpisodeIndex, writers_index
from rollbeam.io.dataset.log import STAGING, CommitLog
from rollbeam.io.dataset.merging import Merge
from rollbeam.io.dataset.metadata import (
    Commit,
    Json,
    LogState,
    add_origin,
    new_commit,
)
from rollbeam.io.dataset.notes import append_with_notes
from rollbeam.io.dataset.publishing import discard, publish
from rollbeam.io.dataset.rewriting import Replacement, recounted, replaced, try_rewrite, view_of
from rollbeam.io.dataset.stats import EpisodeStats, Totals
from rollbeam.io.dataset.traces import save_traces
from rollbeam.io.dataset.writer import Receipt
from rollbeam.io.storage.location import Location

OnConflict = Callable[[Merge], None]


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
    repeats: int = 0  # The new rows that the dataset had already.
    replaced: int = 0  # The stored rows that went.

    def merge(self, other: "Outcome") -> None:
        self.totals += other.totals
        self.work += other.work
        self.repeats += other.repeats
        self.replaced += other.replaced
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
        self.log, self._root, self.origin = log, log.root, origin
        self._writer = uuid.uuid4().hex
        self._seen = planned_at
        self._by_others: set[str] = set()  # The files and notes that others have committed since then.
        self._others_sources: dict[str, Json] = {}
        self._is_restored = False  # Or changed in another way that may touch any episode.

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
        self._others_sources = {}
        return self.log.state

    def commit(
        self, receipts: Sequence[Receipt], run: str | None = None, on_conflict: OnConflict = Merge.refuse
    ) -> Outcome:
        """Add, in one commit, the receipts that overlap nothing, and publish.

        `run` is for a runner that may make the receipts again, with other files, after they have landed. It
        is committed as a piece of work, so only one attempt lands, and each returns what that one added.
        Unless `on_conflict` raises, the rows that contradict stored ones are left out.
        """
        self.log.refresh()
        outcome = None
        while outcome is None:
            if run in self.log.state.work:
                return self._landed(receipts, run)
            before = self.log.state.version
            try:
                attempt = self._prepare(receipts, run, on_conflict)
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

    def commit_all(
        self, receipts: Sequence[Receipt], run: str | None = None, on_conflict: OnConflict = Merge.refuse
    ) -> Outcome:
        """Like `commit`, for rows that cannot be made again: all of them land, or none and it raises."""
        self.log.refresh()
        # Apart, or those that an earlier call committed would make the others pass for committed too.
        fresh, landed = Receipt(), Receipt()
        for receipt in Receipt.distinct(receipts):
            known = any(self.log.has_committed(file.staged) for file in receipt.files)
            (landed if known else fresh).merge(receipt)
        outcome = self.commit([landed, fresh] if landed.files else [fresh], run, on_conflict)
        if outcome.dropped:
            raise StorageError(
                "`rollbeam clean` removed this job's files before they were committed, so nothing was added",
                "Run the job again, and give clean a longer --older-than.",
                place=self.log.root,
            )
        return outcome

    def _prepare(
        self, receipts: Sequence[Receipt], run: str | None, on_conflict: OnConflict
    ) -> Callable[[], Outcome | None]:
        """Check the receipts, and return the attempt to commit them. That gives None if it loses a race."""
        log, state = self.log, self.log.state
        outcome, offered = self._sort_out(receipts)
        if not (offered.files or offered.work or offered.sources):
            return lambda: outcome
        schema = self._schema_with(offered)
        self.index.try_renewing()
        lost, index = [log.live[name] for name in offered.replaced.lost & log.live.keys()], self.index
        if lost:
            sound = replace(state, files=[file for file in state.files if file not in lost])
            index = EpisodeIndex(view_of(log, sound), lenient=True)
        receipt = without_deleted(index, offered) if state.deletions else offered
        left_out, replacements = offered.stats.totals.steps - receipt.stats.totals.steps, list[Replacement]()
        made, counts = list(receipt.files), (0, 0)
        if receipt.named_ids or receipt.replaced:
            merge = Merge(index, receipt, schema or state.schema)
            if merge.has_conflicts:
                on_conflict(merge)
            files, replacements = merge.apply()
            receipt, counts = with_files(log.root, receipt, files), (merge.repeats, merge.removed)
        change = episode_change(index, receipt)
        added = _outcome_of(receipt, change.begun)
        added.stats, added.warnings = change.breaks, _warnings(left_out, receipt, change, state)
        added.repeats, added.replaced = counts
        given, kept = ({file.staged for file in each.files} for each in (offered, receipt))
        rewritten = {file.staged for each in replacements for file in each.new}
        needless = {file.staged for file in made} - given - kept
        commit = new_commit(
            self._writer,
            state.time,
            origin=self.origin,
            files=[
                replace(file, name=f"part-{state.version + 1:06d}-{number:05d}-{file.staged[:8]}.parquet")
                for number, file in enumerate(receipt.files)
            ],
            totals=added.totals,
            open=change.open,
            unfinished=change.unfinished,
            schema=schema if receipt.files and schema != state.schema else None,
            work=[*receipt.work, *filter(None, [run])],
            sources=receipt.sources,
            dropped=sorted(given - kept),
        )
        replacements += [Replacement([file], []) for file in lost]
        content = self._content(commit, replacements, receipt) if replacements or receipt.replaced else None
        notes = change.notes if content is None else pa.concat_tables([index.notes(), change.notes])

        def attempt() -> Outcome | None:
            traces = save_traces(log, receipt.traces)
            if content is None:
                whole = replace(commit, work=[*commit.work, *traces])
                landed = append_with_notes(log, notes, lambda name: replace(whole, notes=name))
            else:
                content.work.update(traces)
                landed = try_rewrite(log, self.origin, content, notes, self._writer)
            unused = needless | (given - kept if landed else kept - given | rewritten)
            names = [*(f"{STAGING}/{name}" for name in unused), *(() if landed else traces)]
            log.root.for_each(Location.delete, [log.root / name for name in names])
            outcome.merge(added)
            return outcome if landed else None

        return attempt

    def _content(self, commit: Commit, replacements: list[Replacement], receipt: Receipt) -> LogState:
        """The whole state after a commit that also replaces stored files."""
        state, forgotten = self.log.state, receipt.replaced.forgotten
        sources = {key: record for key, record in state.sources.items() if key not in forgotten}
        content = replace(
            state,
            files=[*replaced(state, replacements), *commit.files],
            schema=commit.schema or state.schema,
            work=state.work - forgotten | {*commit.work},
            sources=sources | commit.sources,
            origins=dict(state.origins),
            first_file=next((file.staged for file in commit.files), ""),
            retired={*commit.dropped},
        )
        content = recounted(self.log, content)
        if receipt.replaced.lost and (missing := state.totals.steps - content.totals.steps) > 0:
            raise DataError(
                f"these sources lack {missing:,} of the steps that its damaged files held",
                "Name all the sources that it was converted from, or restore the files from a copy.",
                place=self._root,
            )
        add_origin(content.origins, self.origin, content.totals - state.totals)
        return content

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
                or not state.work.isdisjoint(set(receipt.work) - receipt.replaced.forgotten)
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
            self._is_restored |= number > self._seen + 1 or (
                commit.state is not None
                and commit.writer != self._writer
                and commit.origin.get("command") not in ("compact", "delete")
            )
            self._seen = number
            if commit.writer != self._writer and commit.state is None:
                self._by_others.update(filter(None, [*(file.staged for file in commit.files), commit.notes]))
                self._others_sources |= commit.sources

    def _is_overtaken(self, receipt: Receipt) -> bool:
        """Whether what the run planned from no longer holds for this receipt."""
        if _share_a_source(receipt.sources, self._others_sources):
            return True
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


def _share_a_source(ours: Mapping[str, Json], theirs: Mapping[str, Json]) -> bool:
    """Whether two runs read one file, or two logs of which one may be the beginning of the other."""
    heads = sorted(
        (record["head"], side)
        for side, each in enumerate((ours, theirs))
        for record in each.values()
        if "head" in record
    )
    before: list[tuple[str, int]] = []
    for head, side in heads if theirs else ():
        before = [each for each in {*before, (head, side)} if head.startswith(each[0])]
        if any(other != side for _, other in before):
            return True
    return not ours.keys().isdisjoint(theirs)


def _outcome_of(receipt: Receipt, begun: int) -> Outcome:
    """`begun` counts the receipt's unfinished episodes that the dataset did not have."""
    totals, size = receipt.stats.totals + Totals(episodes=begun), sum(file.bytes for file in receipt.files)
    return Outcome(totals, len(receipt.files), size, receipt.stats, work=len(receipt.work))


def _warnings(left_out: int, receipt: Receipt, change: EpisodeChange, state: LogState) -> list[str]:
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
    if left_out:
        warnings.append(
            f"Left out {left_out:,} step{'s' * (left_out > 1)} of episodes that were deleted from this "
            "dataset. To write such episodes anew, give them other ids."
        )
    return warnings
