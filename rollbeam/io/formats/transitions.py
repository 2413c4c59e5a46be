"""Our own datasets as a source: through the commit log, or as loose files."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.expressions.predicate import Where
from rollbeam.episodes.schema import OutcomeFilter, RowSchema
from rollbeam.io.dataset.amending import OpenEnds
from rollbeam.io.dataset.data_file import FOOTER_KEY, DataFile
from rollbeam.io.dataset.ids import clashing, id_prefix
from rollbeam.io.dataset.index import EpisodeIndex
from rollbeam.io.dataset.log import DATA, CommitLog, holds_dataset, open_log
from rollbeam.io.dataset.metadata import Json, LogState
from rollbeam.io.dataset.scan import Scan, SelectedFile
from rollbeam.io.dataset.selection import select_files
from rollbeam.io.formats.parquet_files import first_schema, open_parquet, parquet_files
from rollbeam.io.sources.contract import (
    Format,
    History,
    Notes,
    Part,
    ReadOptions,
    Source,
    Survey,
    Task,
    content_hash,
    open_source,
)
from rollbeam.io.storage.location import Entry, Location

_TASK_STEPS = 1_000_000
_TASK_BYTES = 32 << 20


class _Committed(NamedTuple):
    root: Location
    selected: SelectedFile
    schema: RowSchema
    commit: int
    outcome_filter: OutcomeFilter | None
    ends: OpenEnds | None  # The file's pieces that `done_means` ends.


class Transitions(Format):
    """The reader of Rollbeam's own datasets.

    A part is one file. In a dataset, its detail is a `_Committed`; a survey's is the number of rows.
    """

    marks_actions = True

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._datasets: dict[Location, list[Part]] = {}
        self._policies: set[str] = set()

    def recognises(self, source: Source) -> bool:
        if holds_dataset(source.root):
            return True
        schema = first_schema(source)
        return schema is not None and FOOTER_KEY in (schema.metadata or {})

    def parts(self, source: Source) -> list[Part]:
        root = source.root
        if root not in self._datasets:  # One commit serves the whole run.
            if not holds_dataset(root):
                return [Part((entry,)) for entry in parquet_files(source)]
            state = (log := open_log(root, self.options.version)).state
            outcome_filter = self._outcome_filter(state)
            ends = self._assumed_ends(log)
            recordings = (each for each in map(json.loads, state.origins) if "policy_hash" in each)
            self._policies |= {str((each["policy_hash"], each.get("deterministic"))) for each in recordings}
            self._datasets[root] = [
                Part(
                    (Entry(root / DATA / each.file.name, each.file.bytes, each.file.sha256, 0.0),),
                    _Committed(
                        root, each, state.schema, state.version, outcome_filter, ends.get(each.file.staged)
                    ),
                )
                for each in select_files(log, self.options.where)
                if state.schema is not None
            ]
        return self._datasets[root]

    def _assumed_ends(self, log: CommitLog) -> dict[str, OpenEnds]:
        """As in a table with no column for it, `done_means` ends the episodes if none has an end."""
        if self.options.done_means is None or not 0 < log.state.open == log.state.totals.episodes:
            return {}
        ends = OpenEnds.of(EpisodeIndex(log))
        units = ends.pieces["unit"].to_numpy()
        return {log.state.files[unit].staged: ends.only(units == unit) for unit in set(units.tolist())}

    def _outcome_filter(self, state: LogState) -> OutcomeFilter | None:
        """The condition that the dataset was converted with or had episodes deleted by, or else this one."""
        found, steps = list[OutcomeFilter | None](), sum(file.totals.steps for file in state.files)
        for text, by_reward in dict.fromkeys(
            (each.get("where"), each.get("by_reward", "")) for each in state.sources.values()
        ):
            if text and by_reward == "":
                found.append(Where.parse(text).outcome_filter(None))
            elif text and by_reward is not None:  # `delete` has hidden its values.
                found.append(OutcomeFilter(text, by_reward, None))
        deleted = [(origin, count) for origin, count in state.deletions if origin["by_reward"] is not None]
        # Another source may be passed over whole, and would then go uncounted.
        alone, before = len(self.roots) == 1, steps + sum(count for _, count in deleted)
        for origin in _deletions(map(json.loads, state.origins)):
            is_own = alone and any(origin == own for own, _ in deleted)
            found.append(
                OutcomeFilter(f"NOT ({origin['where']})", origin["by_reward"], before if is_own else None)
            )
        if self.options.where is not None:
            found.append(self.options.where.outcome_filter(steps if alone else None))
        return next(filter(None, found), None)

    def survey(self, part: Part) -> Survey:
        if part.detail is not None:
            return Survey(part, part.detail.selected.file.sha256, part.detail.selected.file.totals.steps)
        with open_parquet(part.location), open_source(part.location) as opened:
            return Survey(part, content_hash(part.files), DataFile(opened, part.location).metadata.num_rows)

    def plan(self, surveys: Sequence[Survey], history: History, notes: Notes) -> Iterator[Task]:
        new = [survey for survey in surveys if not survey.converted]
        notes.commits |= {str(one.part.detail.root): one.part.detail.commit for one in new if one.part.detail}
        notes.policies |= self._policies
        prefixes = self._prefixes(
            [survey.part.detail.root for survey in new if survey.part.detail], history, notes
        )
        for survey in new:
            part = survey.part
            prefix = prefixes[part.detail.root] if part.detail else ""
            shares = 1 + max(survey.detail // _TASK_STEPS, part.files[0].size // _TASK_BYTES)
            for share in range(shares):
                steps = None if self.options.where else (survey.detail + share) // shares
                detail = part, share, shares, prefix
                task = Task((part.key,), steps, detail, selected=part.detail is not None, memo=prefix)
                if (held := part.detail) is not None:
                    task = replace(task, outcome_filter=held.outcome_filter)
                yield task

    def _prefixes(self, roots: list[Location], history: History, notes: Notes) -> dict[Location, str]:
        """What goes before each dataset's ids. A dataset that was converted before keeps what it had."""
        prefixes = dict.fromkeys(roots, "")
        earlier = {key.rpartition(f"/{DATA}/")[0]: memo for key, memo in history.memos.items()}
        fresh = [root for root in prefixes if root.url not in earlier]
        prefixes |= {root: earlier[root.url] for root in prefixes if root.url in earlier}
        forced = self.options.id_scope == "file"
        if fresh and (forced or len(fresh) > 1 or history.index is not None):
            logs = [open_log(root, self.options.version) for root in fresh]
            destination = history.index.log if history.index else None
            for log, clash in zip(
                logs, [True] * len(logs) if forced else clashing(logs, destination), strict=True
            ):
                if clash:
                    prefixes[log.root] = id_prefix(log)
                    notes.warn(
                        f"To keep them apart from others, the ids of {log.root} now begin {id_prefix(log)}"
                    )
        return prefixes

    def read(self, task: Task, notes: Notes) -> Iterator[Episodes]:
        part, share, shares, prefix = task.detail
        for batch in self._batches(part, share, shares):
            ids = pc.binary_join_element_wise(prefix, batch.id_column, "")
            yield replace(batch, id_column=ids, media=batch.media.with_prefix(prefix))

    def _batches(self, part: Part, share: int, shares: int) -> Iterator[Episodes]:
        def groups(count: int) -> range:
            return range(count * share // shares, count * (share + 1) // shares)

        if (held := part.detail) is not None:
            selected = replace(held.selected, groups=groups(held.selected.file.row_groups))
            for batch in Scan(held.root, [selected], held.schema, self.options.columns):
                yield batch if held.ends is None else held.ends.closed(batch, Ending.UNKNOWN)
            return
        with open_source(part.location) as opened:  # A loose file, which no log describes.
            data = DataFile(opened, part.location)
            yield from (data.read(group, self.options.columns) for group in groups(data.groups))


def _deletions(origins: Iterable[Json]) -> Iterator[Json]:
    """Those that chose episodes by how they turned out, also in the datasets that this one was made from."""
    for origin in origins:
        yield from _deletions(origin.get("from", ()))
        if origin.get("command") == "delete" and origin["by_reward"] is not None:
            yield origin
