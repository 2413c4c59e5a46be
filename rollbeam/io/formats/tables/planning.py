"""Planning tasks that each hold all the new rows of their episodes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from rollbeam.episodes.coerce import held_kinds
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import RowSchema
from rollbeam.errors import DataError, mapped, option
from rollbeam.io.dataset.identity import StepRule
from rollbeam.io.dataset.index import Earlier
from rollbeam.io.formats.tables import survey as surveying
from rollbeam.io.formats.tables.files import Position, TableFile
from rollbeam.io.formats.tables.survey import Cut, TableSurvey
from rollbeam.io.sources.contract import History, Notes, ReadOptions, Survey, Task, located
from rollbeam.io.sources.discovery import log_name
from rollbeam.io.steps.assembly import (
    Rules,
    earlier_episodes,
    remark_on,
    rules_of,
    split_of,
)
from rollbeam.io.steps.inference import TableLayout, check_room, decide_layout
from rollbeam.io.steps.names import Roles, aligned, shown, vector_names
from rollbeam.io.steps.numbering import StepNumbers, meaning_of, numbering_of
from rollbeam.io.steps.structure import Structure
from rollbeam.io.storage.location import Location

_TASK_FILES = 500
_SURE_FALLS = 10  # A date of something else falls so often in a row one time in a thousand.
_BY_ENV = ", ids by environment"  # The end of a memo, and so stored in the commit log.
# Each sorting task parses every file to find its share of the episodes, so there are few.
SHARE_BYTES, _MOST_SHARES = 256 << 20, 4


class TableRange(NamedTuple):
    """Rows `start:stop` of a file, which are reached from `position`.

    Those before `converted` are in the dataset, and are read only to place the others.
    """

    file: TableFile
    roles: Roles
    identity: str
    position: Position | None
    start: int
    stop: int
    converted: int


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
    marks_ends: bool = True
    structure: Structure = field(default_factory=Structure)

    @property
    def steps(self) -> int:
        rows = sum(stretch.stop - stretch.start for stretch in self.stretches)
        return (rows + self.share) // self.shares if self.shares else rows


def plan_tasks(
    surveys: Sequence[Survey], history: History, roots: Sequence[Location], options: ReadOptions, notes: Notes
) -> Iterator[Task]:
    """Plan the tasks, whose details are `Reading`s. Their memos say what the step column means."""
    scans: list[TableSurvey] = [survey.detail for survey in surveys]
    joins_envs = _join_envs(scans, history, notes)
    history = replace(history, memos={key: memo.removesuffix(_BY_ENV) for key, memo in history.memos.items()})
    held, layout = held_kinds(history.schema), _layout(scans, history.schema, options, notes)
    _remark(scans, options, notes)
    numbering, meaning = Rules("", "t"), ""
    if numbers := _numbers([scan for scan in scans if "t" in scan.roles]):
        files = {survey.part.location for survey in surveys}
        meaning = meaning_of(
            numbers, history, held, [root.parent if root in files else root for root in roots]
        )
        numbering = numbering_of(numbers, meaning, notes)
    shared = [each for each in surveys if "eps_id" in each.detail.roles and options.id_scope == "source"]
    keys = {survey.part.key for survey in shared}
    for group in [shared] * bool(shared) + [[survey] for survey in surveys if survey.part.key not in keys]:
        own: list[TableSurvey] = [survey.detail for survey in group]
        structure = _structure(own)
        rules = _rules(own, numbering, options, structure)
        rules = replace(rules, defers=history.destination is not None and options.on_error == "fail")
        if group is shared:
            earlier = earlier_episodes(history, _id_hashes(group), roots)
            rules = replace(rules, earlier=earlier, resumes=history.destination is not None)
        elif rules.split != "ids":
            episode_row = None if structure.needs_earlier_rows else own[0].episode_row
            rules = replace(rules, converted=own[0].converted, episode_row=episode_row)
        _remark_on_times(own, rules, notes)
        marks_ends = any(scan.roles.has_ends for scan in own)
        memo = meaning * ("t" in own[0].roles) + _BY_ENV * (joins_envs and rules.split == "ids")
        task = Task((), None, memo=memo)
        task = replace(task, rule=_step_rule(group, layout, rules, marks_ends))
        if group is not shared:
            prefix = f"{group[0].identity[:16]}-" if own[0].converted or history.forgets else ""
            task = replace(task, named_ids=bool(prefix), prefix=prefix)
        for reading in _readings(group, layout, rules):
            parts = tuple(stretch.file.location.url for stretch in reading.stretches)
            stretches = [
                each._replace(file=each.file.narrowed(each.start, each.stop)) for each in reading.stretches
            ]
            detail = replace(reading, stretches=stretches, marks_ends=marks_ends, structure=structure)
            yield replace(task, parts=parts, steps=reading.steps, detail=detail)


def _join_envs(scans: Sequence[TableSurvey], history: History, notes: Notes) -> bool:
    """Make the sub-environment a part of each id, if they share ids here or did in an earlier run."""
    did = any(memo.endswith(_BY_ENV) for memo in history.memos.values())
    if not did and not any(scan.structure.shares_ids for scan in scans):
        return False
    for scan in scans:
        if "eps_id" in scan.roles and "env_id" in scan.roles:
            names = (*scan.roles.columns["env_id"], *scan.roles.columns["eps_id"])
            scan.roles = replace(scan.roles, columns={**scan.roles.columns, "eps_id": names})
            scan.episodes = scan.ids = None
            notes.warn(f"Sub-environments use the same episode ids, so each id is made of {shown(names)}.")
    return True


def _structure(scans: Sequence[TableSurvey]) -> Structure:
    """The structure of tables that share episodes. One that holds only the middle of some shows none."""
    by_plainness = {
        replace(each.structure, mapping={}, shares_ids=False) == Structure(): each for each in reversed(scans)
    }
    first = by_plainness.get(False, scans[0])
    for scan in scans:
        if scan.structure.extra_row not in (None, first.structure.extra_row):
            raise DataError(
                f"its rows without an action come {scan.structure.extra_row} in each episode, unlike those "
                f"of {first.file.location}",
                f"Say which is right with {option('format_options', {'extra_row': 'first'})} or last, or add "
                f"{option('id_scope', 'file')}.",
                place=scan.file.location,
            )
    return first.structure


def _layout(
    scans: Sequence[TableSurvey], schema: RowSchema | None, options: ReadOptions, notes: Notes
) -> TableLayout:
    """It puts the columns of each table's vectors in one order first."""
    names = vector_names([scan.roles for scan in scans], schema.spec.names if schema else {})
    for scan in scans:
        with located(scan.file.location):
            scan.roles = aligned(scan.roles, names)
    tables = [scan.contents for scan in scans]
    if schema is not None and options.spaces is None:
        check_room(tables, schema)
    return decide_layout(tables, held_kinds(schema), notes, options.spaces, options.columns, names)


def _step_rule(surveys: Sequence[Survey], layout: TableLayout, rules: Rules, marks_ends: bool) -> StepRule:
    rule = StepRule(assumes_ends=not marks_ends, derives_new_obs=rules.derives_new_obs)
    if rules.split != "ids" or rules.steps == "t":
        return rule
    if rules.steps == "order":
        return replace(rule, order="number", column="sequence_number")
    if rules.steps == "time":
        return replace(rule, order="time", column=layout.renamed.get("timestamp", "timestamp"))
    # Rows that are read a second time are numbered as they were the first, and must not follow themselves.
    return rule if any(survey.again for survey in surveys) else replace(rule, order="arrival")


def _readings(surveys: Sequence[Survey], layout: TableLayout, rules: Rules) -> Iterable[Reading]:
    if rules.is_interleaved:
        return [
            Reading(
                [_stretch(surveys[0], _start(surveys[0].detail), surveys[0].detail.rows)], layout, rules, 0, 1
            )
        ]
    if rules.split != "ids" or _is_in_order([survey.detail for survey in surveys], rules):
        return _in_file_order(surveys, layout, rules)
    whole = [_stretch(survey, _start(survey.detail), survey.detail.rows) for survey in surveys]
    shares = min(_MOST_SHARES, 1 + sum(survey.detail.size for survey in surveys) // SHARE_BYTES)
    return [Reading(whole, layout, rules, share, shares) for share in range(shares)]


def _remark_on_times(scans: Sequence[TableSurvey], rules: Rules, notes: Notes) -> None:
    for scan in scans:
        _check_row_order(scan, notes)
        if "timestamp" not in scan.roles or rules.split != "ids":
            continue
        name = scan.roles.columns["timestamp"][0]
        if rules.steps == "time" and scan.goes_back:
            notes.warn(
                f"Steps follow column {name!r}, which goes back in time within some episodes. To keep the "
                f"order of the rows, add {mapped('timestamp', 'none')}."
            )
        elif rules.steps is None:
            notes.warn(
                f"Some rows have no time in column {name!r}, so steps follow the order of files and rows."
            )


def _check_row_order(scan: TableSurvey, notes: Notes) -> None:
    """Refuse a table that seems to be sorted newest first, by a column whose name is not a usual one."""
    if any(rises and not falls for rises, falls in scan.other_times.values()):
        return
    for name, (rises, falls) in scan.other_times.items():
        cause = f"column {name!r} goes back in time within episodes, whose steps follow the order of the rows"
        remedy = (
            f"If it is the steps' time, add {mapped('timestamp', name)}, and otherwise "
            f"{mapped('timestamp', 'none')}."
        )
        if falls >= _SURE_FALLS and not rises:
            raise DataError(cause, remedy, place=scan.file.location)
        if falls:
            notes.warn(f"The {cause}. {remedy}")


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
        roles, split, url = scan.roles, split_of(scan.roles), scan.file.location.url
        is_followed = len(scans) > 1 or log_name(url) != url
        for remark in scan.file.remarks:
            notes.warn(remark)
        if (
            split == "marks"
            and roles.has_ends
            and not scan.ends_with_flag
            and is_followed
            and not scan.structure.has_bare_rows
        ):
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
    greatest, rows = (
        max(scan.greatest_step for scan in scans),
        sum(scan.rows - scan.file.first_row - scan.evidence.bare for scan in scans),
    )
    has_several = any(scan.episode_count > 1 for scan in scans)
    may_lack_0 = sum(scan.unplaced for scan in scans) >= sum(scan.ones for scan in scans)
    return StepNumbers(scans[0].roles.columns["t"][0], least, greatest, rows, has_several, may_lack_0, place)


def _rules(
    scans: Sequence[TableSurvey], numbering: Rules, options: ReadOptions, structure: Structure
) -> Rules:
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
    by_time = split_of(roles) == "ids" and all(scan.has_times for scan in scans)
    if structure.autoreset == "next-step":  # Filler rows take up step numbers.
        numbering = Rules("", "order")
    rules = rules_of([scan.roles for scan in scans], numbering, options, by_time)
    return replace(rules, is_interleaved=structure.is_interleaved and rules.split in ("marks", "breaks"))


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
        if rules.steps == "time":
            if scan.goes_back or (goes_on and before and scan.first_time < before.last_time):
                return False
        elif goes_on and rules.steps and before and before.last and scan.first.step <= before.last.step:
            return False
        hashes.append(scan.episodes[0][int(goes_on) :])
    ordered = np.sort(np.concatenate(hashes))
    return not (ordered[1:] == ordered[:-1]).any()


def _start(scan: TableSurvey) -> Cut:
    return Cut(None, 0 if scan.structure.needs_earlier_rows else scan.file.first_row, 0)


def _stretch(survey: Survey, cut: Cut, stop: int) -> TableRange:
    scan: TableSurvey = survey.detail
    file = replace(scan.file, start=None, first_row=0) if scan.structure.needs_earlier_rows else scan.file
    return TableRange(file, scan.roles, survey.identity, cut.position, cut.row, stop, scan.converted)


def _in_file_order(surveys: Sequence[Survey], layout: TableLayout, rules: Rules) -> Iterator[Reading]:
    open_hashes = np.fromiter(rules.earlier, np.uint64)
    stretches: list[TableRange] = []
    size, continued = 0, dict[int, Earlier]()

    def reading(is_last: bool) -> Reading:
        closes = rules.closes or (rules.split not in ("ids", "numbers") and not is_last)
        return Reading(stretches, layout, replace(rules, closes=closes, earlier=continued))

    for before, survey in itertools.pairwise([None, *surveys]):
        assert survey is not None
        scan: TableSurvey = survey.detail
        continued_here = np.intersect1d(open_hashes, scan.episodes[0]) if scan.episodes else open_hashes[:0]
        here = {key: rules.earlier[key] for key in continued_here.tolist()}
        for cut, end in itertools.pairwise(
            [start := _start(scan), *scan.cuts, Cut(None, scan.rows, scan.size)]
        ):
            may_cut = cut is not start or before is None or not _goes_on(before.detail, scan)
            if may_cut and (size >= surveying.TASK_BYTES or len(stretches) >= _TASK_FILES):
                yield reading(is_last=False)
                stretches, size, continued = [], 0, {}
            if cut is not start and stretches:
                stretches[-1] = stretches[-1]._replace(stop=end.row)
            else:
                stretches.append(_stretch(survey, cut, end.row))
                continued |= here
            size += end.size - cut.size
    yield reading(is_last=True)
