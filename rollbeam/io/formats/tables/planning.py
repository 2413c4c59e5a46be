"""From surveyed files to readings, each of which holds all of this run's rows of its episodes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.episodes.coerce import held_kinds
from rollbeam.episodes.ids import hash_ids
from rollbeam.errors import DataError, mapped, option
from rollbeam.io.formats.contract import History, Notes, Survey
from rollbeam.io.formats.options import ReadOptions
from rollbeam.io.formats.tables import surveying
from rollbeam.io.formats.tables.assembling import Rules, remark_on, rules_of, split_of
from rollbeam.io.formats.tables.continuing import Earlier, earlier_episodes
from rollbeam.io.formats.tables.layout import TableLayout, decide_layout
from rollbeam.io.formats.tables.mapping import Roles
from rollbeam.io.formats.tables.step_numbers import StepNumbers, meaning_of, numbering_of
from rollbeam.io.formats.tables.surveying import Cut, TableSurvey
from rollbeam.io.formats.tables.table_file import Position, TableFile
from rollbeam.io.storage import Location

_TASK_FILES = 500
# Each sorting task parses every file to find its share of the episodes, so there are few.
SHARE_BYTES, _MOST_SHARES = 256 << 20, 4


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
            earlier = earlier_episodes(history, roots)
            rules = replace(rules, earlier=earlier, resumes=history.destination is not None)
        if rules.split != "ids" or _is_in_order([survey.detail for survey in group], rules):
            yield from ((reading, memo) for reading in _in_file_order(group, layout, rules))
        else:
            whole = [_stretch(survey, Cut(None, 0, 0), survey.detail.rows) for survey in group]
            shares = min(_MOST_SHARES, 1 + sum(survey.detail.size for survey in group) // SHARE_BYTES)
            yield from ((Reading(whole, layout, rules, share, shares), memo) for share in range(shares))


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
    open_ids = pa.array(list(rules.earlier), pa.string())
    open_hashes = hash_ids(open_ids)
    stretches: list[TableRange] = []
    size, continued = 0, dict[str, Earlier]()

    def reading(is_last: bool) -> Reading:
        closes = rules.closes or (rules.split != "ids" and not is_last)
        return Reading(stretches, layout, replace(rules, closes=closes, earlier=continued))

    for before, survey in itertools.pairwise([None, *surveys]):
        assert survey is not None
        scan: TableSurvey = survey.detail
        is_here = np.isin(open_hashes, scan.episodes[0]) if scan.episodes else np.zeros(len(open_ids), bool)
        here = {eps_id: rules.earlier[eps_id] for eps_id in open_ids.filter(is_here).to_pylist()}
        for cut, end in itertools.pairwise([Cut(None, 0, 0), *scan.cuts, Cut(None, scan.rows, scan.size)]):
            may_cut = cut.row or before is None or not _goes_on(before.detail, scan)
            if may_cut and (size >= surveying.TASK_BYTES or len(stretches) >= _TASK_FILES):
                yield reading(is_last=False)
                stretches, size, continued = [], 0, {}
            if cut.row and stretches:
                stretches[-1] = stretches[-1]._replace(stop=end.row)
            else:
                stretches.append(_stretch(survey, cut, end.row))
                continued |= here
            size += end.size - cut.size
    yield reading(is_last=True)
