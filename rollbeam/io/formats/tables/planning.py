"""Surveying a table's files, and planning tasks that each hold all the new rows of their episodes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.episodes.coerce import MAX_COLUMNS, TypeCounts, held_kinds
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, mapped, option
from rollbeam.io.dataset.index import Earlier
from rollbeam.io.formats.tables.files import NotATable, Position, TableBlock, TableFile
from rollbeam.io.sources.contract import History, Notes, ReadOptions, Survey
from rollbeam.io.steps.assembly import (
    Rules,
    broken_starts,
    earlier_episodes,
    marked_starts,
    remark_on,
    rules_of,
    same_ids,
    split_of,
)
from rollbeam.io.steps.cells import read_scalars
from rollbeam.io.steps.inference import TableContents, TableLayout, decide_layout, tally_rows
from rollbeam.io.steps.names import Roles, find_roles
from rollbeam.io.steps.numbering import StepNumbers, meaning_of, numbering_of
from rollbeam.io.steps.numbers import microseconds
from rollbeam.io.steps.rows import Faults, Keys, RawRows, fail, has_ended, read_keys
from rollbeam.io.steps.typed import read_values
from rollbeam.io.storage.location import Location

TASK_BYTES = 32 << 20
# Ids are remembered, 8 bytes an episode, while that is a small share of the file. Otherwise it is sorted.
_FREE_EPISODES, _BYTES_PER_EPISODE = 1024, 512
_TASK_FILES = 500
# Each sorting task parses every file to find its share of the episodes, so there are few.
SHARE_BYTES, _MOST_SHARES = 256 << 20, 4


class Cut(NamedTuple):
    """An episode starts at `row`, which is reached from `position`, after `size` bytes of the file."""

    position: Position | None
    row: int
    size: int


class Edge(NamedTuple):
    id: str
    step: int


@dataclass
class TableSurvey:
    """The survey of one table: its columns' roles and types, and where its episodes lie.

    `episodes` has the hash of each episode's id, or is None if the rows need sorting. `ids` then has
    them in any order, or is None if there are too many.
    """

    file: TableFile
    roles: Roles
    tallies: dict[str, TypeCounts] = field(default_factory=dict)
    rows: int = 0
    size: int = 0
    cuts: list[Cut] = field(default_factory=list)
    entrance: Cut | None = None  # The last place where reading can start, unless a cut has it.
    episodes: list[Array] | None = field(default_factory=list)
    ids: list[Array] | None = field(default_factory=list)
    episode_count: int = 0
    first: Edge | None = None
    last: Edge | None = None
    least_step: int | None = None
    least_place: str = ""
    greatest_step: int = 0
    ones: int = 0  # Rows with step number 1.
    unplaced: int = 0
    last_step: int | None = None
    ends_with_flag: bool = False

    @property
    def contents(self) -> TableContents:
        return TableContents(str(self.file.location), self.roles, self.tallies)


def scan_file(file: TableFile, options: ReadOptions, names: tuple[str, ...] = ()) -> TableSurvey | None:
    """Survey one table.

    Returns None for a file without rows. `names` are columns that it is known to have.

    Raises:
        NotATable: The columns are not those of steps.
    """
    blocks = file.blocks()
    if (first := next(blocks, None)) is None:
        return None
    names = tuple(dict.fromkeys([*names, *first.rows.batch.schema.names]))
    scan = TableSurvey(file, find_roles(names, options.mapping))
    if fault := scan.roles.fault:
        if names == ("",):  # No line had any key.
            read_keys(first.rows, scan.roles).faults.report(fail)
        if not scan.roles.looks_like_steps:
            raise NotATable(fault)
        raise DataError(fault, place=file.location)
    seen, is_stale = dict.fromkeys(names), False
    for block in itertools.chain([first], blocks):
        if not seen.keys() >= set(block.rows.batch.schema.names):  # A key that first comes in a later line.
            seen |= dict.fromkeys(block.rows.batch.schema.names)
            if len(seen) > MAX_COLUMNS:
                raise DataError(
                    f"it has over the limit of {MAX_COLUMNS:,} keys", "Use lists.", place=file.location
                )
            roles = find_roles(tuple(seen), options.mapping)
            is_stale |= roles.columns != scan.roles.columns
            scan.roles = roles
        if not is_stale:
            _add(scan, block, options)
    if is_stale:
        return scan_file(file, options, tuple(seen))
    if scan.episodes:
        scan.episodes = [np.concatenate(scan.episodes)]
    return scan


def _add(scan: TableSurvey, block: TableBlock, options: ReadOptions) -> None:
    rows = block.rows
    keys = read_keys(rows, scan.roles)
    if options.on_error == "fail":
        keys.faults.report(fail)
    tallies = tally_rows(rows, scan.roles, options.columns)
    for name, tally in tallies.items():
        scan.tallies.setdefault(name, TypeCounts()).add(tally)
    if block.position or not scan.rows:
        scan.entrance = Cut(block.position, rows.first, scan.size)
    placed = np.flatnonzero(keys.placed)
    if len(placed):
        # An early cut lets a task stop soon after the episode that runs on from the file before.
        if scan.entrance and (not scan.cuts or scan.size - scan.cuts[-1].size >= TASK_BYTES):
            contents = TableContents(rows.origin.name, scan.roles, tallies)
            starts = placed[
                np.append(_starts_first(scan, keys, placed[0]), _starts(rows, keys, placed, contents))
            ]
            if len(starts):
                scan.cuts.append(Cut(scan.entrance.position, rows.first + int(starts[0]), scan.size))
                scan.entrance = None
        if keys.steps is not None:
            _follow_steps(scan, rows, keys.steps[placed], placed)
        if keys.ids is not None:
            _follow_ids(scan, keys, placed, block.size)
            if keys.steps is None and "timestamp" in scan.roles:
                _check_times(scan, rows, keys.ids)
        scan.ends_with_flag = bool(has_ended(keys.endings[placed[-1:]])[0])
    scan.rows += len(rows)
    scan.unplaced += len(rows) - len(placed)
    scan.size += block.size


def _starts_first(scan: TableSurvey, keys: Keys, row: int) -> bool:
    """Whether a block's first row is known to start an episode, other than the file's first."""
    if keys.ids is not None:
        return scan.last is not None and scan.last.id != keys.ids[row].as_py()
    starts_again = keys.steps is not None and scan.last_step is not None and keys.steps[row] <= scan.last_step
    return scan.ends_with_flag or bool(starts_again)


def _starts(rows: RawRows, keys: Keys, placed: Array, contents: TableContents) -> Array:
    split = split_of(contents.roles)
    if keys.ids is not None:
        return ~same_ids(keys.ids.take(placed))
    if split == "marks":
        return marked_starts(keys.endings[placed], None if keys.steps is None else keys.steps[placed])
    if split == "rows":
        return np.ones(len(placed) - 1, bool)
    layout, faults = decide_layout([contents], {}, Notes(), wanted=()), Faults(rows)
    faults.add_unread()
    values = read_values(rows, contents.roles, layout, faults)
    return broken_starts(values, faults.mask, layout.spec.observation)


def _check_times(scan: TableSurvey, rows: RawRows, ids: pa.Array) -> None:
    """With no step column the order of the rows counts, which is wrong for a log saved newest first."""
    name = scan.roles.columns["timestamp"][0]
    values, known = microseconds(rows.column(name))
    if not known.any():
        values, known, _ = read_scalars(rows.column(name), "float64", rows.origin.decimal)
    episodes = ids.dictionary_encode().indices.fill_null(-1).to_numpy()[known]
    order = np.argsort(episodes, kind="stable")
    if ((np.diff(episodes[order]) == 0) & (np.diff(values[known][order]) < 0)).any():
        scan.file.remarks.add(
            f"Column {name!r} goes back in time within an episode, but steps are taken in the order of the "
            f"rows. To order them by time, add {mapped('sequence_number', name)}."
        )


def _follow_steps(scan: TableSurvey, rows: RawRows, steps: Array, placed: Array) -> None:
    least = int(steps.argmin())
    if scan.least_step is None or steps[least] < scan.least_step:
        scan.least_step = int(steps[least])
        scan.least_place = rows.origin.place(int(rows.lines[placed[least]]))
    scan.greatest_step, scan.last_step = max(scan.greatest_step, int(steps.max())), int(steps[-1])
    scan.ones += int((steps == 1).sum())


def _follow_ids(scan: TableSurvey, keys: Keys, placed: Array, size: int) -> None:
    assert keys.ids is not None
    ids = keys.ids.take(placed)
    steps = scan.rows + placed if keys.steps is None else keys.steps[placed]
    head, before = Edge(ids[0].as_py(), int(steps[0])), scan.last
    scan.first, scan.last = scan.first or head, Edge(ids[-1].as_py(), int(steps[-1]))
    goes_on = np.append(before is not None and before.id == head.id, same_ids(ids))
    scan.episode_count += int((~goes_on).sum())
    rises = steps > np.append(before.step if before else 0, steps[:-1])
    is_small = scan.episode_count <= _FREE_EPISODES + (scan.size + size) // _BYTES_PER_EPISODE
    if scan.episodes is not None and is_small and rises[goes_on].all():
        scan.episodes.append(hash_ids(ids.filter(~goes_on)))
        return
    if scan.ids is not None:
        scan.ids += [*(scan.episodes or ()), hash_ids(ids.unique())]
        if sum(map(len, scan.ids)) > _FREE_EPISODES + (scan.size + size) // _BYTES_PER_EPISODE:
            scan.ids = None
    scan.episodes = None


class TableRange(NamedTuple):
    """Rows `start:stop` of a file, which are reached from `position`."""

    file: TableFile
    roles: Roles
    fingerprint: str
    position: Position | None
    start: int
    stop: int


@dataclass(frozen=True)
class Reading:
    """The ranges of rows that one task reads, and how they become episodes.

    With `shares`, the rows are sorted, and this reading takes the episodes of share number `share`.
    """

    stretches: list[TableRange]
    layout: TableLayout
    rules: Rules
    share: int = 0
    shares: int = 0

    @property
    def steps(self) -> int:
        rows = sum(stretch.stop - stretch.start for stretch in self.stretches)
        return (rows + self.share) // self.shares if self.shares else rows


def plan_readings(
    surveys: Sequence[Survey], history: History, roots: Sequence[Location], options: ReadOptions, notes: Notes
) -> Iterator[tuple[Reading, str]]:
    """Plan the readings. Each comes with the memo of what its step column means."""
    scans: list[TableSurvey] = [survey.detail for survey in surveys]
    held = held_kinds(history.schema)
    layout = decide_layout([scan.contents for scan in scans], held, notes, options.spaces, options.columns)
    _remark(scans, options, notes)
    numbering, meaning = Rules("", "t"), ""
    if numbers := _numbers([scan for scan in scans if "t" in scan.roles]):
        meaning = meaning_of(numbers, history, held)
        numbering = numbering_of(numbers, meaning, notes)
    shared = [each for each in surveys if "eps_id" in each.detail.roles and options.id_scope == "source"]
    keys = {survey.part.key for survey in shared}
    for group in [shared] * bool(shared) + [[survey] for survey in surveys if survey.part.key not in keys]:
        rules = _rules([survey.detail for survey in group], numbering, options)
        memo = meaning if "t" in group[0].detail.roles else ""
        if group is shared:
            earlier = earlier_episodes(history, _id_hashes(group), roots)
            rules = replace(rules, earlier=earlier, resumes=history.destination is not None)
        if rules.split != "ids" or _is_in_order([survey.detail for survey in group], rules):
            yield from ((reading, memo) for reading in _in_file_order(group, layout, rules))
        else:
            whole = [_stretch(survey, Cut(None, 0, 0), survey.detail.rows) for survey in group]
            shares = min(_MOST_SHARES, 1 + sum(survey.detail.size for survey in group) // SHARE_BYTES)
            yield from ((Reading(whole, layout, rules, share, shares), memo) for share in range(shares))


def _id_hashes(surveys: Sequence[Survey]) -> Array | None:
    """The hashes of these tables' ids, or None if one has too many to keep."""
    if any(survey.detail.ids is None for survey in surveys):
        return None
    return np.concatenate(
        [
            np.zeros(0, np.uint64),
            *(part for each in surveys for part in each.detail.episodes or each.detail.ids),
        ]
    )


def _remark(scans: Sequence[TableSurvey], options: ReadOptions, notes: Notes) -> None:
    remark_on([scan.roles for scan in scans], options, notes)
    for scan in scans:
        roles, split = scan.roles, split_of(scan.roles)
        for remark in scan.file.remarks:
            notes.warn(remark)
        if split == "marks" and roles.has_ends and not scan.ends_with_flag and len(scans) > 1:
            notes.warn(
                "Some files stop within an episode. With no episode id, the next file's rows are not joined "
                f"to it. If a column holds ids, name it with {mapped('eps_id')}."
            )


def _numbers(scans: Sequence[TableSurvey]) -> StepNumbers | None:
    """None if no row has a step number, as nothing may be settled by such files."""
    found = [(scan.least_step, scan.least_place) for scan in scans if scan.least_step is not None]
    if not found:
        return None
    least, place = min(found, key=lambda each: each[0])
    greatest, rows = max(scan.greatest_step for scan in scans), sum(scan.rows for scan in scans)
    has_several = any(scan.episode_count > 1 for scan in scans)
    may_lack_0 = sum(scan.unplaced for scan in scans) >= sum(scan.ones for scan in scans)
    return StepNumbers(scans[0].roles.columns["t"][0], least, greatest, rows, has_several, may_lack_0, place)


def _rules(scans: Sequence[TableSurvey], numbering: Rules, options: ReadOptions) -> Rules:
    roles = scans[0].roles
    for scan in scans:
        for role in ("t", "sequence_number"):
            if (role in scan.roles) != (role in roles):
                having, lacking = (scan, scans[0]) if role in scan.roles else (scans[0], scan)
                raise DataError(
                    f"it has no step column, but {having.file.location} has",
                    f"Go by row order with {mapped(role, 'none')}, or add {option('id_scope', 'file')}.",
                    place=lacking.file.location,
                )
    return rules_of([scan.roles for scan in scans], numbering, options)


def _goes_on(before: TableSurvey, scan: TableSurvey) -> bool:
    return before.last is not None and scan.first is not None and before.last.id == scan.first.id


def _is_in_order(scans: Sequence[TableSurvey], rules: Rules) -> bool:
    """Whether each episode's rows are together, and their steps rise."""
    hashes = []
    for before, scan in itertools.pairwise([None, *scans]):
        assert scan is not None
        if not scan.episodes or scan.first is None:
            return False
        goes_on = before is not None and _goes_on(before, scan)
        if goes_on and rules.steps and before and before.last and scan.first.step <= before.last.step:
            return False
        hashes.append(scan.episodes[0][int(goes_on) :])
    ordered = np.sort(np.concatenate(hashes))
    return not (ordered[1:] == ordered[:-1]).any()


def _stretch(survey: Survey, cut: Cut, stop: int) -> TableRange:
    return TableRange(
        survey.detail.file, survey.detail.roles, survey.fingerprint, cut.position, cut.row, stop
    )


def _in_file_order(surveys: Sequence[Survey], layout: TableLayout, rules: Rules) -> Iterator[Reading]:
    open_hashes = np.fromiter(rules.earlier, np.uint64)
    stretches: list[TableRange] = []
    size, continued = 0, dict[int, Earlier]()

    def reading(is_last: bool) -> Reading:
        closes = rules.closes or (rules.split != "ids" and not is_last)
        return Reading(stretches, layout, replace(rules, closes=closes, earlier=continued))

    for before, survey in itertools.pairwise([None, *surveys]):
        assert survey is not None
        scan: TableSurvey = survey.detail
        continued_here = np.intersect1d(open_hashes, scan.episodes[0]) if scan.episodes else open_hashes[:0]
        here = {key: rules.earlier[key] for key in continued_here.tolist()}
        for cut, end in itertools.pairwise([Cut(None, 0, 0), *scan.cuts, Cut(None, scan.rows, scan.size)]):
            may_cut = cut.row or before is None or not _goes_on(before.detail, scan)
            if may_cut and (size >= TASK_BYTES or len(stretches) >= _TASK_FILES):
                yield reading(is_last=False)
                stretches, size, continued = [], 0, {}
            if cut.row and stretches:
                stretches[-1] = stretches[-1]._replace(stop=end.row)
            else:
                stretches.append(_stretch(survey, cut, end.row))
                continued |= here
            size += end.size - cut.size
    yield reading(is_last=True)
