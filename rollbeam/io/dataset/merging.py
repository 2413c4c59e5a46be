"""Merging staged rows with the stored steps of their episodes, so that every step is in the dataset once.

Most commits only compare ids with the index. Rows are read where steps overlap, and a file is written again
only if one of its rows goes or changes.
"""

import collections
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.columns import with_nulls
from rollbeam.episodes.ids import combined, hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import STEP_FROM_1, RowSchema
from rollbeam.errors import DataError
from rollbeam.io.dataset.identity import (
    COMPARED,
    PREFIX_LENGTH,
    StepRule,
    order_values,
    step_digests,
    step_keys,
)
from rollbeam.io.dataset.index import EpisodeIndex, EpisodePieces, file_pieces, selected_groups
from rollbeam.io.dataset.metadata import FileRecord
from rollbeam.io.dataset.placing import NO_ORDER, ROW, Fault, place
from rollbeam.io.dataset.rewriting import Replacement, restaged
from rollbeam.io.dataset.scan import Scan, SelectedFile
from rollbeam.io.dataset.sorted_rows import among
from rollbeam.io.dataset.traces import ReplacedRows
from rollbeam.io.dataset.writer import Receipt

# Rows are compared about this many at a time, at some 300 bytes each.
_ROWS_AT_ONCE = 1 << 19
_LOCATED = np.dtype(
    [("row", ROW), ("key", "u8"), ("unit", "i4"), ("group", "i4"), ("place", "i4"), ("rule", "i2")]
)
_CHANGE = np.dtype([("place", "i4"), ("t", "i8"), ("ending", "u1"), ("unlinks", "?")])


@dataclass
class _GroupEdit:
    """What happens to the rows of one row group."""

    drops: Array = field(default_factory=lambda: np.zeros(0, bool))
    changes: Array = field(default_factory=lambda: np.zeros(0, _CHANGE))
    faults: dict[int, Array] = field(default_factory=dict)  # By `Fault`, the rows that have it.

    def drop(self, places: Array) -> None:
        self.drops = np.pad(self.drops, (0, max(0, places.max(initial=-1) + 1 - len(self.drops))))
        self.drops[places] = True

    def apply(self, batch: Episodes) -> Episodes:
        keep, changes = ~np.pad(self.drops, (0, batch.num_steps - len(self.drops))), self.changes
        if not len(changes):
            return batch.filter_rows(keep)
        t, endings, unlinks = batch.t, _row_endings(batch), np.zeros(batch.num_steps, bool)
        for values, name in ((t, "t"), (endings, "ending"), (unlinks, "unlinks")):
            values[changes["place"]] = changes[name]
        batch = batch.with_column("new_obs", with_nulls(batch.steps["new_obs"], unlinks))
        ids = batch.id_column.take(np.repeat(np.arange(len(batch)), batch.lengths))
        return (
            Episodes(batch.spec, ids, t, np.arange(len(t) + 1), endings, batch.steps, batch.media)
            .filter(keep)
            .joined()
        )


def _row_endings(batch: Episodes) -> Array:
    endings = np.zeros(batch.num_steps, np.uint8)
    endings[batch.offsets[1:] - 1] = batch.endings
    return endings


class Conflict(DataError):
    """New steps that contradict stored ones, or each other."""

    code = "conflict"


class Merge:
    """What must change for a receipt to fit the dataset. Making one only reads.

    Attributes:
        repeats: How many new rows are steps that are there already, and `removed` how many stored rows go.
    """

    def __init__(self, index: EpisodeIndex, receipt: Receipt, schema: RowSchema | None) -> None:
        log = index.log
        self._index, self._root, self._receipt, self._schema = index, log.root, receipt, schema
        self._stored = len(log.state.files)
        self._rules = [StepRule(), *receipt.rules.values()]
        self._edits = collections.defaultdict[int, dict[int, _GroupEdit]](
            lambda: collections.defaultdict(_GroupEdit)
        )
        self._gone = ReplacedRows(log, receipt.replaced) if receipt.replaced else None
        self.repeats = self.removed = 0
        for pieces in _in_parts(self._unsettled_pieces()) if schema is not None else ():
            self._settle(self._read(pieces))

    @functools.cached_property
    def _files(self) -> list[FileRecord]:
        """A piece's `unit` is a position here."""
        return [*self._index.log.state.files, *self._receipt.files]

    def _staged_pieces(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        for unit, file in enumerate(self._receipt.files, self._stored):
            for pieces in file_pieces(self._root, file, range(file.row_groups)):
                yield unit, pieces

    def _unsettled_pieces(self) -> pa.Table:
        """All pieces of the episodes in which steps overlap, follow an end or a timeout, or are replaced."""
        # The ids of a large receipt are read twice rather than held.
        is_small = (
            sum(file.totals.episodes + file.partial_pieces for file in self._receipt.files) < _ROWS_AT_ONCE
        )
        staged = list(self._staged_pieces()) if is_small else []
        by_file = itertools.groupby(staged, lambda each: self._files[each[0]].staged)
        self._index.staged = {name: [pieces for _, pieces in own] for name, own in by_file}
        replaced = self._gone.hashes if self._gone else np.zeros(0, np.uint64)
        hashes = np.concatenate(
            [replaced, *(each["hash"].to_numpy() for _, each in staged or self._staged_pieces())]
        )
        hashes.sort()
        tables = [self._index.pieces(hashes)]
        met = np.union1d(hashes[1:][hashes[1:] == hashes[:-1]], tables[0]["hash"].to_numpy())
        for unit, pieces in (staged or self._staged_pieces()) if len(met) else ():
            rows = pa.table(pieces).filter(among(pieces["hash"].to_numpy(), met))
            tables.append(rows.append_column("unit", pa.repeat(pa.scalar(unit, pa.int32()), len(rows))))
        found = EpisodePieces(pa.concat_tables(tables))
        hashes, units = (found.table[name].to_numpy() for name in ("hash", "unit"))
        timed_out = hashes[
            (found.table["ending"].to_numpy() == Ending.TRUNCATED.value) & (units < self._stored)
        ]
        if len(timed_out):
            timed_out = np.sort(self._index.notes(timed_out).filter(pc.field("timed_out"))["hash"].to_numpy())
        is_wrong = found.any(found.is_wrong | among(hashes, timed_out)) & found.any(units >= self._stored)
        return found.table.filter(is_wrong[found.episode] | among(hashes, replaced))

    def _read(self, pieces: pa.Table) -> Array:
        """The rows of these pieces' episodes, each with where it lies."""
        hashes, parts = np.unique(pieces["hash"].to_numpy()), []
        columns = {*COMPARED, STEP_FROM_1, *(rule.column for rule in self._rules)}
        timed_out = self._index.timed_out(hashes)
        units = {file.staged: unit for unit, file in enumerate(self._files)}
        for selected in selected_groups(self._files, pieces):
            unit, batches = units[selected.file.staged], Scan(self._root, [selected], self._schema, columns)
            for group, batch in zip(selected.groups or (), batches, strict=True):
                wanted = among(hash_ids(batch.id_column), hashes)
                located = self._describe(batch.filter(wanted), unit >= self._stored, timed_out)
                located["unit"], located["group"] = unit, group
                located["place"] = np.flatnonzero(np.repeat(wanted, batch.lengths))
                parts.append(located)
        return np.concatenate(parts)

    def _describe(self, batch: Episodes, is_new: bool, timed_out: Array) -> Array:
        located = np.zeros(batch.num_steps, _LOCATED)
        rows, prefixes = located["row"], list(self._receipt.rules)
        starts = pc.utf8_slice_codeunits(batch.id_column, 0, PREFIX_LENGTH)
        rules = pc.index_in(starts, pa.array(prefixes, pa.string())).fill_null(
            prefixes.index("") if "" in prefixes else -1
        )
        located["rule"], located["key"] = np.repeat(rules.to_numpy() + 1, batch.lengths), step_keys(batch)
        # By the second hash, so that two ids are taken for one only if both collide.
        rows["episode"] = np.repeat(hash_ids(batch.id_column, 1), batch.lengths)
        rows["t"], rows["ending"], rows["is_new"] = batch.t, _row_endings(batch), is_new
        rows["digest"], rows["order"] = step_digests(batch.steps, batch.spec), NO_ORDER
        rows["is_soft"] = (
            among(located["key"], timed_out) & (rows["ending"] == Ending.TRUNCATED) & (not is_new)
        )
        for number in np.unique(located["rule"]).tolist():
            rule, own = self._rules[number], located["rule"] == number
            rows["is_soft"] |= own & rule.assumes_ends
            if rule.column in batch.columns:
                values, known = order_values(batch.steps[rule.column])
                rows["order"][own & known] = values[own & known]
            if self._gone is not None and not is_new:
                rows["is_gone"] |= own & self._gone.holds(batch, rule)
        return located

    def _settle(self, located: Array) -> None:
        rows, rules = located["row"], located["rule"]
        needs_order = np.array([bool(rule.column) for rule in self._rules])[rules]
        unordered = rows["episode"][needs_order & rows["is_new"] & (rows["order"] == NO_ORDER)]
        rules[np.isin(rows["episode"], unordered)] = 0
        for number in np.unique(rules).tolist():
            own = located[rules == number]
            rows = own["row"]
            found = place(rows, self._rules[number], overwrites=self._receipt.replaced.overwrites)
            self.repeats += int(found.repeats.sum())
            self.removed += int((~found.keeps & ~rows["is_new"]).sum())
            changes = np.zeros(len(own), _CHANGE)
            changes["place"], changes["t"] = own["place"], found.t
            changes["ending"], changes["unlinks"] = found.endings, found.unlinks
            changed = found.keeps & (
                (found.t != rows["t"]) | (found.endings != rows["ending"]) | found.unlinks
            )
            edited = np.flatnonzero(changed | ~found.keeps)
            groups = combined(own["unit"][edited], own["group"][edited])
            for part in np.split(edited, np.flatnonzero(np.diff(groups)) + 1) if len(edited) else ():
                edit, places = (
                    self._edits[int(own["unit"][part[0]])][int(own["group"][part[0]])],
                    own["place"],
                )
                edit.drop(places[part[~found.keeps[part]]])
                edit.changes = np.concatenate([edit.changes, changes[part[changed[part]]]])
                for fault in set(np.unique(found.faults[part]).tolist()) - {Fault.NONE}:
                    more = places[part[found.faults[part] == fault]]
                    edit.faults[fault] = np.concatenate([edit.faults.get(fault, more[:0]), more])

    @functools.cached_property
    def has_conflicts(self) -> bool:
        return any(edit.faults for groups in self._edits.values() for edit in groups.values())

    def conflicts(self) -> Iterator[tuple[Fault, Episodes]]:
        """The new rows that contradict others. `apply` leaves them out."""
        for unit, groups in sorted(self._edits.items()):
            faulty = [group for group in sorted(groups) if groups[group].faults]
            batches = Scan(self._root, [SelectedFile(self._files[unit], groups=faulty)])
            for group, batch in zip(faulty, batches, strict=True):
                for fault, places in groups[group].faults.items():
                    yield Fault(fault), batch.filter_rows(np.isin(np.arange(batch.num_steps), places))

    def refuse(self) -> None:
        """Raise the first conflict."""
        for fault, batch in self.conflicts():
            cause = fault.cause(batch.id_column[0].as_py(), int(batch.first_t[0]))
            raise Conflict(cause, "Give each episode its own id.", place=self._root)

    def apply(self) -> tuple[list[FileRecord], list[Replacement]]:
        """Stage the files that change. Returns the receipt's files, and what replaces stored ones."""
        made = {
            unit: restaged(self._root, self._files[unit], functools.partial(_edited, groups))
            for unit, groups in self._edits.items()
        }
        new = enumerate(self._receipt.files, self._stored)
        replacements = [Replacement([self._files[unit]], made[unit]) for unit in made if unit < self._stored]
        return [each for unit, file in new for each in made.get(unit, [file])], replacements


def _edited(groups: dict[int, _GroupEdit], group: int, batch: Episodes) -> Episodes:
    return groups[group].apply(batch) if group in groups else batch


def _in_parts(pieces: pa.Table) -> Iterator[pa.Table]:
    """The pieces, whole episodes at a time. Those that lie together in the new files stay together."""
    hashes, episode = np.unique(pieces["hash"].to_numpy(), return_inverse=True)
    units, groups, lengths = (pieces[name].to_numpy() for name in ("unit", "group", "length"))
    latest = np.zeros(len(hashes), np.int64)
    np.maximum.at(latest, episode, units.astype(np.int64) << 32 | groups)
    order, parts = np.argsort(latest), np.zeros(len(hashes), np.int64)
    parts[order] = np.cumsum(np.bincount(episode, lengths, len(hashes))[order]) // _ROWS_AT_ONCE
    rows = np.argsort(parts[episode], kind="stable")
    for part in np.split(rows, np.flatnonzero(np.diff(parts[episode][rows])) + 1) if len(rows) else ():
        yield pieces.take(part)
