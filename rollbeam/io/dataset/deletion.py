"""Deleting whole episodes, and taking the values that named them out of the log."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from rollbeam.episodes.expressions.parsing import without_values
from rollbeam.episodes.expressions.predicate import Where
from rollbeam.errors import RollbeamError
from rollbeam.io.dataset.index import EpisodeIndex, EpisodePieces
from rollbeam.io.dataset.log import CommitLog
from rollbeam.io.dataset.metadata import FileRecord, Json, LogState, add_origin, text_digest
from rollbeam.io.dataset.notes import IdSet, deletion_notes
from rollbeam.io.dataset.publishing import discard, publish
from rollbeam.io.dataset.rewriting import Replacement, replaced, try_rewrite, without_episodes
from rollbeam.io.dataset.scan import Scan
from rollbeam.io.dataset.selection import select_files
from rollbeam.io.dataset.sorted_rows import among
from rollbeam.io.dataset.stats import Totals

_EXAMPLES = 3


@dataclass(frozen=True)
class Selection:
    """The episodes that a deletion is for, sorted by hash, with a few of their ids to show."""

    ids: IdSet
    steps: int
    examples: list[str]


def select(log: CommitLog, where: Where) -> Selection:
    """Find the episodes. One that lacks its beginning is judged too, by the steps that are there."""
    files = select_files(log, replace(where, takes_headless=True))
    parts, steps, examples = [np.zeros((2, 0), np.uint64)], 0, dict[str, None]()
    for batch in Scan(log.root, files, columns=()):
        parts.append(np.stack(IdSet.of(batch.id_column)))
        steps += batch.num_steps
        examples |= dict.fromkeys(batch.id_column[: _EXAMPLES - len(examples)].to_pylist())
    pairs = np.concatenate(parts, axis=1)
    return Selection(IdSet(*pairs[:, np.unique(pairs[0], return_index=True)[1]]), steps, list(examples))


def delete(log: CommitLog, where: Where, ids: IdSet, advance: Callable[[int], None]) -> Totals:
    """Remove these episodes in one commit, with any steps that writers add meanwhile. Returns what went."""
    index, staged = EpisodeIndex(log), dict[str, list[FileRecord]]()
    origin, gone = {"command": "delete", **_described(where)}, None
    while gone is None:
        state, version, changes = log.state, log.state.version, []
        try:
            for number in np.unique(index.pieces(ids.hashes)["unit"].to_numpy()).tolist():
                made = staged.get((file := state.files[number]).staged)
                if made is None or any(each.staged in state.condemned for each in made):
                    made = staged[file.staged] = without_episodes(log.root, file, ids)
                    advance(1)
                changes += [Replacement([file], made)] if made != [file] else []
            content, notes = _after(index, ids, changes, origin, _Hider(where.named_values))
        except RollbeamError:
            log.refresh()  # Another rewrite and `clean` may have taken a file away.
            if log.state.version != version:
                continue
            discard(log, [file for files in staged.values() for file in files])
            raise
        change = state.totals - content.totals
        if not changes:
            gone = Totals()
        elif try_rewrite(log, origin, content, notes):
            gone = change
    publish(log)
    discard(log, [file for files in staged.values() for file in files])
    index.try_renewing(purge=True)
    return gone


def _after(
    index: EpisodeIndex, ids: IdSet, changes: list[Replacement], origin: Json, hide: "_Hider"
) -> tuple[LogState, pa.Table]:
    """The state without those episodes, and its notes."""
    state, partial = index.log.state, index.partial_pieces()
    files, goes = replaced(state, changes), among(partial["hash"].to_numpy(), ids.hashes)
    # Rewriting can join or cut pieces, so the episodes are counted by where they lay before.
    whole = (
        sum(file.totals.episodes for file in state.files) - len(index.pieces(ids.hashes)) + int(goes.sum())
    )
    episodes, still_open, unfinished = EpisodePieces(partial.filter(~goes)).counts()
    totals = Totals(whole + episodes, sum(file.totals.steps for file in files))
    origins: dict[str, list[int]] = {}
    for text, counts in state.origins.items():
        add_origin(origins, hide.origin(json.loads(text)), Totals(*counts))
    add_origin(origins, origin, totals - state.totals)
    sources = dict(hide.source(key, record) for key, record in state.sources.items())
    notes = index.notes()
    names = notes["source"].combine_chunks().dictionary_encode()
    hidden = pa.array(hide.text(names.dictionary.to_pylist()), pa.string()).take(names.indices)
    notes = notes.set_column(notes.column_names.index("source"), "source", hidden)
    content = replace(
        state,
        files=files,
        totals=totals,
        open=still_open,
        unfinished=unfinished,
        origins=origins,
        sources=sources,
    )
    return content, pa.concat_tables([notes, deletion_notes(ids)])


def _described(where: Where) -> Json:
    """A condition without its values. `by_reward` is null unless it asks how episodes turned out."""
    outcome = where.outcome_filter(None)
    return {"where": without_values(where.text), "by_reward": outcome and outcome.by_reward}


class _Hider:
    """Takes some values out of the paths, tags and conditions that the log keeps."""

    def __init__(self, values: set[str]) -> None:
        words = "|".join(map(re.escape, sorted(values, key=len, reverse=True))) or "(?!)"
        self._pattern = re.compile(rf"(?<![A-Za-z0-9])(?:{words})(?![A-Za-z0-9])")

    def text(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.text(member) for key, member in value.items()}
        return list(map(self.text, value)) if isinstance(value, list) else self._pattern.sub("***", value)

    def origin(self, origin: Json) -> Json:
        hidden: Json = {key: self.text(origin[key]) for key in ("sources", "tags") if key in origin}
        if "by_reward" not in origin and self._pattern.search(origin.get("where", "")):
            hidden["where"] = without_values(origin["where"])
        if "from" in origin:
            hidden["from"] = list(map(self.origin, origin["from"]))
        return origin | hidden

    def source(self, key: str, record: Json) -> tuple[str, Json]:
        """Digests stand for a hidden path or condition, so that the next conversion still knows them."""
        if "where_digest" not in record and self._pattern.search(condition := record.get("where") or ""):
            record = record | _described(Where.parse(condition)) | {"where_digest": text_digest(condition)}
        if (hidden := self.text(key)) == key:
            return key, record
        digest = record.get("key_digest", text_digest(key))
        return f"{hidden.removesuffix(f'#{digest}')}#{digest}", record | {"key_digest": digest}
