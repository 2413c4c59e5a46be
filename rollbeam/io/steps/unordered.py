"""Assembling unordered step records from a Beam pipeline into episodes.

There are four passes. `roles_of` takes all the column names, and `count_steps` counts the types in each
chunk. Then `deal` reads the steps in those types and shares them out by episode, and `assemble` handles each
share. Only the results of the first two need all the data.
"""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.arrays import with_spaces
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.coerce import TypeCounts
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, mapped
from rollbeam.io.dataset.identity import order_values
from rollbeam.io.sources.contract import History, Notes, ReadOptions
from rollbeam.io.steps.assembly import Assembler, Rules, explain_endings, remark_on, rules_of, split_of
from rollbeam.io.steps.cells import as_text
from rollbeam.io.steps.inference import TableContents, TableLayout, decide_layout, tally_rows
from rollbeam.io.steps.names import Roles, find_roles, shown
from rollbeam.io.steps.numbering import StepNumbers, meaning_of, numbering_of
from rollbeam.io.steps.packed_cells import unpacked
from rollbeam.io.steps.records import RecordChunk
from rollbeam.io.steps.rows import Faults, Origin, RawRows, fail, has_ended, read_keys
from rollbeam.io.steps.sorting import IN_MEMORY_BYTES, in_order
from rollbeam.io.steps.typed import KEY_SCHEMA, TypedSteps, read_steps

# Half of what sorts in memory. Every chunk is cut into as many parts as there are shares, hence the cap.
SHARE_BYTES, _MOST_SHARES = IN_MEMORY_BYTES // 2, 1024
_NAME = "the steps"


@dataclass(frozen=True)
class _ByKeys(Origin):
    """Elements have no row numbers, so a message gives the cells that identify the step."""

    keys: Mapping[str, pa.Array] = field(default_factory=dict)
    is_file = False

    def place(self, line: int) -> str:
        cells = (f"{name}={as_text(cells[line : line + 1])[0].as_py()}" for name, cells in self.keys.items())
        return f"the step with {', '.join(cells)}" if self.keys else "a step"


def _rows(chunk: RecordChunk, roles: Roles) -> Iterator[RawRows]:
    names = [
        name
        for role in ("eps_id", "t", "sequence_number", "timestamp")
        for name in roles.columns.get(role, ())
    ]
    for batch in chunk.batches():
        origin = _ByKeys(_NAME, keys={name: batch[name] for name in names if name in batch.schema.names})
        yield from unpacked(RawRows(batch, origin, np.arange(len(batch))))


def roles_of(places: Mapping[str, int], options: ReadOptions) -> Roles:
    roles = find_roles(sorted(places, key=lambda name: (places[name], name)), options.mapping)
    if roles.fault:
        raise roles.fault
    return roles


@dataclass
class StepCounts:
    """Mergeable counts of steps and their types.

    `ids` has up to two of the steps' ids, and `numbers` the extremes of `t`.
    """

    rows: int = 0
    size: int = 0
    ends: int = 0
    tallies: dict[str, TypeCounts] = field(default_factory=dict)
    ids: list[str] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)

    def add(self, other: "StepCounts") -> None:
        self.rows += other.rows
        self.size += other.size
        self.ends += other.ends
        for name, tally in other.tallies.items():
            self.tallies.setdefault(name, TypeCounts()).add(tally)
        self.ids = sorted({*self.ids, *other.ids})[:2]
        numbers = sorted([*self.numbers, *other.numbers])
        self.numbers = numbers[:1] + numbers[-1:]


def merge_counts(parts: Iterable[StepCounts]) -> StepCounts:
    total = StepCounts()
    for counts in parts:
        total.add(counts)
    return total


def count_steps(chunk: RecordChunk, roles: Roles) -> StepCounts:
    total = StepCounts()
    for rows in _rows(chunk, roles):
        keys = read_keys(rows, roles)
        keys.faults.report(fail)
        ends = int(has_ended(keys.endings).sum())
        ids = [] if keys.ids is None else list(pc.min_max(keys.ids).as_py().values())
        numbers = [] if keys.steps is None else [int(keys.steps.min()), int(keys.steps.max())]
        total.add(StepCounts(len(rows), rows.batch.nbytes, ends, tally_rows(rows, roles), ids, numbers))
    return total


@dataclass(frozen=True)
class Plan:
    roles: Roles
    layout: TableLayout
    rules: Rules
    options: ReadOptions
    shares: int

    @property
    def is_unnumbered(self) -> bool:
        """Whether only their times, if anything, can order an episode's steps."""
        return "eps_id" in self.roles and not self.roles.has_steps


def make_plan(roles: Roles, counts: StepCounts, options: ReadOptions, notes: Notes) -> Plan:
    all_end = counts.ends == counts.rows and not roles.has_steps
    if split_of(roles) not in ("ids", "rows") and not all_end:
        telling = ("t", "sequence_number", "terminateds", "truncateds", "dones", "new_obs")
        found = [name for role in telling for name in roles.columns.get(role, ())]
        raise DataError(
            f"the steps have {shown(found)} but no episode id, and they come in no order, so their episodes "
            f"cannot be known. The columns are {shown(roles.names)}",
            f"Name the id with {mapped('eps_id')} or, for a bandit log, map those roles to 'none'.",
        )
    layout = decide_layout([TableContents(_NAME, roles, counts.tallies)], {}, notes, options.spaces)
    remark_on([roles], options, notes)
    numbering = Rules("", "t")
    if "t" in roles:
        least, greatest = counts.numbers
        numbers = StepNumbers(roles.columns["t"][0], least, greatest, counts.rows, len(counts.ids) > 1)
        numbering = numbering_of(numbers, meaning_of(numbers, History(), {}, ()), notes)
    rules = rules_of([roles], numbering, options)
    plan = Plan(roles, layout, rules, options, min(_MOST_SHARES, 1 + counts.size // SHARE_BYTES))
    return replace(plan, rules=replace(rules, steps="order")) if plan.is_unnumbered else plan


def deal(chunk: RecordChunk, plan: Plan, notes: Notes) -> Iterator[tuple[int, tuple[bytes, bytes]]]:
    """Read a chunk's steps in the plan's types, and split them into shares. An episode's all go to one."""
    steps = TypedSteps.concat([_typed(rows, plan, notes) for rows in _rows(chunk, plan.roles)])
    if "eps_id" in plan.roles:
        shares = hash_ids(steps.keys["id"]) % np.uint64(plan.shares)
    else:
        shares = np.arange(len(steps), dtype=np.uint64) % np.uint64(plan.shares)
    order = np.argsort(shares, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(shares[order])) + 1):
        part = steps.take(rows)
        yield int(shares[rows[0]]), (part.keys.serialize().to_pybytes(), part.values.serialize().to_pybytes())


def _typed(rows: RawRows, plan: Plan, notes: Notes) -> TypedSteps:
    keys = read_keys(rows, plan.roles)
    steps = read_steps(rows, keys, plan.roles, plan.layout, fail)
    for remark in sorted(keys.faults.remarks):
        notes.warn(remark)
    if plan.is_unnumbered and "timestamp" in plan.layout.kinds and "timestamp" in plan.roles:
        return steps.with_key("step", _time_order(steps.values["timestamp"], rows, plan.roles))
    return steps


def _time_order(times: pa.Array, rows: RawRows, roles: Roles) -> Array:
    """Integers that rise as the times do."""
    name, faults = roles.columns["timestamp"][0], Faults(rows)
    if not (
        pa.types.is_floating(times.type)
        or pa.types.is_integer(times.type)
        or pa.types.is_temporal(times.type)
    ):
        raise DataError(
            f"column {name!r} is not all times or all numbers, and there is no step number, so the order of "
            "the steps cannot be known",
            _name_the_order(),
        )
    order, known = order_values(times)
    faults.add(~known, name, "leaves the order of the steps unknown", f"Fill it in. {_name_the_order()}")
    faults.report(fail)
    return order


class _ElementAssembler(Assembler):
    """Its errors name the episode and the step, as there is no file and line."""

    def __init__(self, plan: Plan, notes: Notes) -> None:
        # Equal rows of a bandit log are different episodes, so nothing in them can give an id.
        super().__init__(plan.layout, plan.rules, [Origin(_NAME, fingerprint=uuid.uuid4().hex)], fail, notes)
        self._plan = plan

    def _without_repeats(self, steps: TypedSteps, episode: Array, again: Array) -> TypedSteps:
        if self._plan.is_unnumbered and "timestamp" not in steps.values.schema.names:
            self._refuse(steps, int(again.argmax()), "")  # Equal steps may be different ones.
        return super()._without_repeats(steps, episode, again)

    def _refuse(self, steps: TypedSteps, row: int, fault: str, remedy: str | None = None) -> None:
        eps_id, number = steps.keys["id"][row].as_py(), steps["step"][row]
        remedy = (
            f"Remove the step or, if ids are reused, join several columns with {mapped('eps_id', 'A,B')}."
        )
        is_repeat, place = row > 0 and number == steps["step"][row - 1], f"step {number}"
        if self._plan.is_unnumbered:
            has_times = "timestamp" in steps.values.schema.names
            place = f"time {steps.values['timestamp'][row]}" if has_times else ""
            if is_repeat:
                cause = f"two steps at {place}" if has_times else "several steps, with no step number or time"
                raise DataError(
                    f"episode {eps_id} has {cause}, so their order cannot be known", _name_the_order()
                )
        raise DataError(f"episode {eps_id} {fault}{'' if is_repeat else f', at {place}'}", remedy)


def _received(parts: Iterable[tuple[bytes, bytes]], layout: TableLayout) -> Iterator[TypedSteps]:
    first = 0
    for keys, values in parts:
        steps = TypedSteps(
            pa.ipc.read_record_batch(pa.py_buffer(keys), KEY_SCHEMA),
            pa.ipc.read_record_batch(pa.py_buffer(values), layout.schema),
        )
        yield steps.with_key("row", first + np.arange(len(steps)))
        first += len(steps)


def assemble(parts: Iterable[tuple[bytes, bytes]], plan: Plan, notes: Notes) -> Iterator[Episodes]:
    """Assemble one share's steps into episodes. `parts` is all that `deal` gave that share."""
    # Jumps between times are no cause for a warning.
    assembler = _ElementAssembler(plan, Notes() if plan.is_unnumbered else notes)
    for batch in assembler.episodes(in_order(_received(parts, plan.layout))):
        if plan.is_unnumbered:
            batch = replace(batch, steps=batch.steps.drop_columns("sequence_number"))
        batch = explain_endings(batch, plan.options)
        yield from (batch if plan.options.spaces is None else with_spaces(batch, plan.options.spaces)).split()


def _name_the_order() -> str:
    return f"Name the column that orders them with {mapped('t')} or {mapped('sequence_number')}."
