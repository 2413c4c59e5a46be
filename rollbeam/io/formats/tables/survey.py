"""Surveying a table's file: its columns, their types, and where its episodes lie."""

import itertools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.episodes.coerce import MAX_COLUMNS, TypeCounts
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Tensor
from rollbeam.errors import DataError
from rollbeam.io.formats.tables.files import NotATable, Position, TableBlock, TableFile
from rollbeam.io.sources.contract import Notes, ReadOptions, typed_options
from rollbeam.io.steps.assembly import (
    broken_starts,
    marked_starts,
    same_ids,
    split_of,
)
from rollbeam.io.steps.inference import FLOAT, TableContents, decide_layout, tally_rows
from rollbeam.io.steps.names import FLAGS, Roles, UserMapping, by_role, find_roles
from rollbeam.io.steps.numbers import matching, microseconds
from rollbeam.io.steps.rows import Faults, Keys, RawRows, fail, has_ended, read_keys, read_times
from rollbeam.io.steps.structure import Evidence, Structure, StructureOptions
from rollbeam.io.steps.typed import read_values

TASK_BYTES = 32 << 20
_FIRST_CELLS = 8  # These show whether a column holds dates.
# Ids are remembered, 8 bytes an episode, while that is a small share of the file. Otherwise it is sorted.
_FREE_EPISODES, _BYTES_PER_EPISODE = 1024, 512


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
    them in any order, or is None if there are too many. `rows` counts from the file's start, and
    `converted` of them are in the dataset. `has_times` says that timestamps can order all the steps.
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
    has_times: bool = True
    goes_back: bool = False  # In time, from one row of an episode to the next.
    # By column of dates that plays no part, how often it rises and falls within an episode.
    other_times: dict[str, Array] = field(default_factory=dict)
    first_time: int = 0
    last_time: int = 0
    converted: int = 0
    episode_row: int | None = None
    evidence: Evidence = field(default_factory=Evidence)
    structure: Structure = field(default_factory=Structure)

    @property
    def contents(self) -> TableContents:
        return TableContents(str(self.file.location), self.roles, self.tallies)


def scan_file(
    file: TableFile,
    options: ReadOptions,
    names: tuple[str, ...] = (),
    converted: int = 0,
    known: Structure | None = None,
) -> TableSurvey | None:
    """Survey one table. `names` are columns that it is known to have, and `known` is its structure so far.

    Returns None for a file without rows.

    Raises:
        NotATable: The columns are not those of steps.
    """
    blocks, known, types = file.survey_blocks(), known or Structure(), file.known_types
    if (first := next(blocks, None)) is None:
        return None
    names = tuple(dict.fromkeys([*names, *types, *first.rows.batch.schema.names]))
    mapping = {**known.mapping, **file.mapping}
    scan = TableSurvey(file, find_roles(names, mapping), rows=file.first_row, converted=converted)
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
            roles = find_roles(tuple(seen), mapping)
            is_stale |= roles.columns != scan.roles.columns
            scan.roles = roles
        if not is_stale:
            _add(scan, block, options)
    if not is_stale and not converted and (shown := _roles_shown(scan, mapping)):
        known, is_stale = replace(known, mapping=known.mapping | shown), True
    if is_stale:
        return scan_file(file, options, tuple(seen), converted, known)
    if scan.episodes:
        scan.episodes = [np.concatenate(scan.episodes)]
    scan.tallies |= types
    _settle(scan, typed_options(StructureOptions, options.format_options), known)
    return scan


def _roles_shown(scan: TableSurvey, mapping: UserMapping) -> dict[str, str]:
    """A mapping for the columns whose values show that they are not what their names say."""
    roles, evidence, chosen = scan.roles, scan.evidence, by_role(mapping)
    is_constant = scan.least_step == scan.greatest_step and evidence.has_long_episodes
    if (
        is_constant
        and "t" in roles
        and "t" not in chosen
        and "sequence_number" in find_roles(roles.names, {**mapping, "t": "none"})
    ):
        return {"t": "none"}
    if evidence.restarts and not evidence.shares_ids and "eps_id" not in chosen:
        return {"episode_counter": roles.columns["eps_id"][0]}
    return {}


def _settle(scan: TableSurvey, options: StructureOptions, known: Structure) -> None:
    """Decide the table's structure, and what follows from it for its columns and cuts."""
    roles, evidence = scan.roles, scan.evidence
    scan.structure = structure = evidence.structure(roles, options, known)
    scan.file.remarks.update(evidence.remarks(structure, roles, options))
    if structure.needs_earlier_rows and (structure.autoreset == "next-step" or split_of(roles) != "ids"):
        scan.cuts = []
    if structure.extra_row:  # One empty cell makes pandas write whole numbers as floats.
        for tally in (scan.tallies.get(name, TypeCounts()) for name in roles.columns["actions"]):
            if not tally.has_fractions and (count := tally.counts.pop(FLOAT, 0)):
                tally.counts[Tensor("int64", ())] += count
    if evidence.has_inner_flags:
        flags = [name for role in FLAGS for name in roles.columns.get(role, ())]
        scan.roles = replace(roles, extras={**roles.extras, **{f"source_{name}": name for name in flags}})
        scan.tallies |= {name: TypeCounts.of(Tensor("bool", ())) for name in flags}


def _add(scan: TableSurvey, block: TableBlock, options: ReadOptions) -> None:
    rows = block.rows
    keys = read_keys(rows, scan.roles, has_bare_rows=True)
    scan.evidence.add(rows, keys, scan.roles)
    if options.on_error == "fail":
        keys.faults.report(fail, rows.first + np.arange(len(rows)) >= scan.converted)
    known = scan.file.known_types
    unknown = rows.batch.drop_columns([name for name in rows.batch.schema.names if name in known])
    tallies = tally_rows(replace(rows, batch=unknown), scan.roles, options.columns)
    for name, tally in tallies.items():
        scan.tallies.setdefault(name, TypeCounts()).add(tally)
    if block.position or scan.rows == scan.file.first_row:
        scan.entrance = Cut(block.position, rows.first, scan.size)
    placed = np.flatnonzero(keys.placed)
    if len(placed):
        # An early cut lets a task stop soon after the episode that runs on from the file before.
        if scan.entrance and (not scan.cuts or scan.size - scan.cuts[-1].size >= TASK_BYTES):
            contents = TableContents(rows.origin.name, scan.roles, tallies | known)
            starts = placed[
                np.append(_starts_first(scan, keys, placed[0]), _starts(rows, keys, placed, contents))
            ]
            if len(starts):
                scan.cuts.append(Cut(scan.entrance.position, rows.first + int(starts[0]), scan.size))
                scan.entrance = None
        if keys.steps is not None and len(stepped := placed[~keys.bare[placed]]):
            _follow_steps(scan, rows, keys.steps[stepped], stepped)
        if keys.ids is not None:
            if keys.steps is None and "eps_id" in scan.roles:
                _follow_times(scan, rows, keys, placed)
            _follow_ids(scan, keys, placed, block.size)
        scan.ends_with_flag = bool(has_ended(keys.endings[placed[-1:]])[0])
    scan.rows += len(rows)
    scan.unplaced += len(rows) - len(placed)
    scan.size += block.size


def _starts_first(scan: TableSurvey, keys: Keys, row: int) -> bool:
    """Whether a block's first row is known to start an episode, other than the file's first."""
    if keys.ids is not None:
        return scan.last is not None and scan.last.id != keys.ids[row].as_py()
    starts_again = keys.steps is not None and scan.last_step is not None and keys.steps[row] <= scan.last_step
    return scan.ends_with_flag or bool(starts_again or keys.firsts[row])


def _starts(rows: RawRows, keys: Keys, placed: Array, contents: TableContents) -> Array:
    split = split_of(contents.roles)
    if keys.ids is not None:
        return ~same_ids(keys.ids.take(placed))
    if split == "marks":
        steps = None if keys.steps is None else keys.steps[placed]
        return marked_starts(keys.endings[placed], steps, keys.firsts[placed])
    if split == "rows":
        return np.ones(len(placed) - 1, bool)
    layout, faults = decide_layout([contents], {}, Notes(), wanted=()), Faults(rows)
    faults.add_unread()
    values = read_values(rows, contents.roles, layout, faults)
    return broken_starts(values, faults.mask, layout.spec.observation)


def _follow_times(scan: TableSurvey, rows: RawRows, keys: Keys, placed: Array) -> None:
    assert keys.ids is not None
    scan.has_times &= "timestamp" in scan.roles
    if "timestamp" not in scan.roles and "timestamp" not in by_role(scan.file.mapping):
        _follow_other_times(scan, rows.take(placed), keys.ids.take(placed))
    if not scan.has_times:
        return
    times, known = read_times(rows, scan.roles)
    scan.has_times = bool((known | keys.faults.mask).all())
    times, ids = filled_times(times, known)[placed], keys.ids.take(placed)
    scan.goes_back |= (
        scan.last is not None and scan.last.id == ids[0].as_py() and int(times[0]) < scan.last_time
    )
    scan.goes_back |= bool((_changes_within(ids, times) < 0).any())
    scan.first_time, scan.last_time = int(times[0]) if scan.last is None else scan.first_time, int(times[-1])


def _follow_other_times(scan: TableSurvey, rows: RawRows, ids: pa.Array) -> None:
    for name in scan.roles.extras.values():
        column = rows.column(name)
        if pa.types.is_temporal(column.type) or (
            column.type == pa.string() and matching(column[:_FIRST_CELLS], r"^\d{4}-\d\d-\d\d").any()
        ):
            times, known = microseconds(column)
            changes = _changes_within(ids.filter(known), times[known])
            counts = np.array([(changes > 0).sum(), (changes < 0).sum()])
            scan.other_times[name] = scan.other_times.get(name, 0) + counts


def _changes_within(ids: pa.Array, times: Array) -> Array:
    """From each row of an episode to its next. Episodes may interleave."""
    episodes = ids.dictionary_encode().indices.to_numpy()
    order = np.argsort(episodes, kind="stable")
    return np.asarray(np.diff(times[order])[np.diff(episodes[order]) == 0])


def filled_times(times: Array, known: Array) -> Array:
    """A row that could not be read takes the time of the one before it, and so keeps its place."""
    return np.asarray(times[np.maximum.accumulate(np.where(known, np.arange(len(times)), known.argmax()))])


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
