"""One file of RLlib's JSON: what planning needs of it."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, offsets_of
from rollbeam.episodes.nests import Array, leaves
from rollbeam.errors import DataError
from rollbeam.io.formats.contract import CutShort
from rollbeam.io.formats.rllib.documents import DocumentBlock, Spot, Unparsed, blocks, parsed
from rollbeam.io.formats.rllib.record_numbering import RUN
from rollbeam.io.formats.rllib.record_runs import RecordRuns, record_runs
from rollbeam.io.formats.rllib.record_types import SeenTypes, record_columns
from rollbeam.io.formats.rllib.records import JsonRecord, is_record, like_groups, records_of
from rollbeam.io.formats.rllib.salvage import malformed, sound_spans
from rollbeam.io.formats.rllib.steps import Columns

_MARKS = re.compile(rb'"(obs|policy_batches)"\s*:|"type"\s*:\s*"(Sample|MultiAgent)Batch"')


class Surveyed(NamedTuple):
    """A block, with the number of runs in it."""

    spot: Spot
    size: int
    runs: int


@dataclass
class RecordFile:
    """The survey of one JSON file.

    `ids`, `agents` and `runs` are in step with each other, and in the order of `blocks`.
    """

    blocks: list[Surveyed] = field(default_factory=list)
    ids: list[pa.StringArray] = field(default_factory=list)
    agents: list[pa.StringArray] = field(default_factory=list)
    runs: list[Array] = field(default_factory=list)
    modules: set[str | None] = field(default_factory=set)
    types: SeenTypes = field(default_factory=SeenTypes)
    problems: list[str] = field(default_factory=list)

    def add(self, block: DocumentBlock, reject: Callable[[DataError], None]) -> None:
        def reject_line(line: int, cause: DataError) -> None:
            reject(DataError(cause, place=block.spot.place(line)))

        count = 0
        for records, found in indexed_groups(block, reject_line):
            runs = np.zeros(len(found.lines), RUN)
            runs["steps"], runs["ending"], runs["line"] = found.runs.lengths, found.runs.endings, found.lines
            runs["logged_t"], runs["counts_up"] = found.logged_t, found.counts_up
            runs["checksum"] = self._look_at_values(records, found, block.spot, reject_line)
            self.ids.append(found.runs.ids)
            self.agents.append(found.agents)
            self.runs.append(runs)
            self.modules.add(records[0].module)
            count += len(runs)
        self.blocks.append(Surveyed(block.spot, block.size, count))

    def _look_at_values(
        self,
        records: Sequence[JsonRecord],
        found: RecordRuns,
        spot: Spot,
        reject: Callable[[int, DataError], None],
    ) -> Array:
        """Note the columns' types, and return a checksum for each run."""
        offsets = offsets_of([record.steps for record in records])
        sums = np.zeros(offsets[-1])

        def look(start: int, stop: int) -> None:
            columns, first = record_columns(records[start:stop]), records[start]
            policy = "" if first.module is None else f", policy {first.module!r}"
            seen = SeenTypes()
            seen.add(columns, int(offsets[stop] - offsets[start]), spot.place(first.line) + policy)
            self.types.merge(seen)
            sums[found.positions[offsets[start] : offsets[stop]]] = _checksums(columns)

        list(sound_spans(0, len(records), look, lambda index, cause: reject(records[index].line, cause)))
        return np.asarray(np.add.reduceat(sums, offsets_of(found.runs.lengths)[:-1]))

    def finish(self, name_episodes: Callable[[Array], pa.StringArray]) -> None:
        """Join the blocks' arrays, and give ids to the episodes that have none."""
        if not self.runs:
            return
        ids, agents, runs = (
            pa.concat_arrays(self.ids),
            pa.concat_arrays(self.agents),
            np.concatenate(self.runs),
        )
        unnamed = pc.equal(ids, "")
        if unnamed.true_count:
            rows = np.flatnonzero(unnamed.to_numpy(zero_copy_only=False))
            numbers = name_episodes(_count_episodes(agents.take(rows), runs[rows]))
            ids = pc.replace_with_mask(ids, unnamed, numbers)
        self.ids, self.agents, self.runs = [ids], [agents], [runs]


def _count_episodes(agents: pa.Array, runs: Array) -> Array:
    """An agent's next episode begins after an end, or where t is 0."""
    codes = agents.dictionary_encode().indices.to_numpy()
    order = np.argsort(codes, kind="stable")
    begins = (np.diff(codes[order], prepend=-1) != 0) | (runs["logged_t"][order] == 0)
    begins[1:] |= runs["ending"][order[:-1]] != Ending.OPEN
    numbers = np.empty(len(order), np.int64)
    numbers[order] = np.cumsum(begins) - 1
    return numbers


def _checksums(columns: Columns) -> Array:
    arrays = [leaf for name in ("obs", "actions") for leaf in leaves(columns.values[name])]
    with np.errstate(all="ignore"):
        sums = [
            leaf.sum(axis=tuple(range(1, leaf.ndim)), dtype=np.float64)
            for leaf in arrays
            if leaf.dtype != object
        ]
        return np.asarray(np.nan_to_num(np.sum(sums, axis=0), posinf=0, neginf=0).clip(-1e200, 1e200))


def indexed_groups(
    block: DocumentBlock, reject: Callable[[int, DataError], None]
) -> Iterator[tuple[list[JsonRecord], RecordRuns]]:
    """The block's records in groups with the same columns. `reject` gets a line's number and its fault."""
    records = []
    for line, document in block.documents:
        try:
            with malformed():
                records += [record for record in records_of(document, line) if record.steps]
        except DataError as error:
            reject(line, error)
    for group in like_groups(records):
        yield from _indexed(group, reject)


def _indexed(
    group: list[JsonRecord], reject: Callable[[int, DataError], None]
) -> Iterator[tuple[list[JsonRecord], RecordRuns]]:
    def index(start: int, stop: int) -> RecordRuns:
        return record_runs(group[start:stop])

    for start, stop, found in sound_spans(0, len(group), index, lambda at, why: reject(group[at].line, why)):
        yield group[start:stop], found


def record_blocks(start: Spot, *, salvage_cut: bool) -> Iterator[DocumentBlock]:
    """The blocks of a file or member, or none if it holds other JSON, as a sidecar does."""
    with contextlib.closing(blocks(start)) as stream:
        first = next(stream, None)
        if first is None or _is_sidecar(first):
            return
        for block in itertools.chain([first], stream):
            line, last = block.documents[-1] if block.documents else (0, None)
            if isinstance(last, Unparsed) and last.is_cut and not salvage_cut:
                raise CutShort(last.problem, place=start.place(line))
            yield block


def _is_sidecar(first: DocumentBlock) -> bool:
    """Damage to a file of batches must not make it pass for one."""
    documents = [document for _, document in first.documents]
    if not documents or any(map(is_record, documents)):
        return False
    if not any(isinstance(document, Unparsed) for document in documents):
        return not any(
            isinstance(document, dict) and {"obs", "policy_batches"} & document.keys()
            for document in documents
        )
    whole = parsed(first.text)
    if not isinstance(whole, Unparsed):
        return not is_record(whole)
    is_indented = re.match(rb"\s*[\[{]\s*\n", first.text) is not None
    return is_indented and not _MARKS.search(first.text)
