"""Rows whose steps lie deeper: in the members of an object, or in lists that hold a whole episode."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, offsets_of, spans
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, option
from rollbeam.io import limits
from rollbeam.io.steps.cells import members_of, split_lists
from rollbeam.io.steps.names import (
    ENDING,
    FLAGS,
    LABELS,
    STEP,
    Roles,
    UserMapping,
    find_roles,
    leads_into,
    unmatched_paths,
)
from rollbeam.io.steps.numbers import LISTS
from rollbeam.io.steps.rows import Faults, RawRows, has_ended, read_endings

Column = tuple[pa.Field, pa.Array]
# What is said of a whole episode is repeated in each of its rows, unless it is larger than this.
_REPEATED_BYTES = 4096
# Said of a whole episode, these are totals or counts, and play no part in its steps.
_OF_STEPS_ONLY = ("rewards", "t", "sequence_number", "new_obs", "action_logp", "action_prob")
_PLURAL = re.compile(r"(observations|states|obses|obss|actions|acts)$", re.IGNORECASE)


def _columns(rows: RawRows) -> list[Column]:
    return list(zip(rows.batch.schema, rows.batch.columns, strict=True))


def _batch(columns: Iterable[Column]) -> pa.RecordBatch:
    fields, arrays = zip(*columns, strict=True)
    return pa.RecordBatch.from_arrays(list(arrays), schema=pa.schema(fields))


def with_paths(rows: RawRows, mapping: UserMapping) -> RawRows:
    """`rows` with each object that the mapping reaches into replaced by its members, as `object.member`."""
    for _ in range(limits.MAX_NESTING):
        paths, columns = unmatched_paths(rows.batch.schema.names, mapping), list[Column]()
        for field, column in _columns(rows) if paths else ():
            members = members_of(column) if leads_into(field.name, paths) else []
            named = [(each.with_name(f"{field.name}.{each.name}"), cells) for each, cells in members]
            columns += named or [(field, column)]
        if not paths or [field.name for field, _ in columns] == rows.batch.schema.names:
            break
        rows = replace(rows, batch=_batch(columns))
    return rows


def ends_early(flags: Array, lengths: Array) -> bool:
    """Whether these groups of rows hold several episodes each, going by their end flags alone.

    Flags that stay set up to a group's end mark a success, unless they are set in all of its rows.
    """
    inner = np.ones(len(flags), bool)
    inner[offsets_of(lengths)[1:] - 1] = False
    return bool((flags & inner & ~np.append(flags[1:], True)).any() or (flags.all() and inner.any()))


class _Lists(NamedTuple):
    """A column of lists: each one's length, or -1, and the members of all."""

    lengths: Array
    field: pa.Field
    members: pa.Array

    def at(self, counts: Array, skipped: int = 0) -> Column:
        """`counts` members of each list, after the `skipped`. Those that it lacks are null."""
        if not skipped and (counts == self.lengths).all():
            return self.field, self.members
        offsets = offsets_of(self.lengths.clip(0))
        places = spans(offsets[:-1] + skipped, counts)
        return self.field, self.members.take(pa.array(places, mask=places >= np.repeat(offsets[1:], counts)))


def _opens_with(column: pa.Array) -> str:
    """The bracket that the first cell would begin with in JSON."""
    if isinstance(column.type, LISTS) or pa.types.is_struct(column.type):
        return "{" if pa.types.is_struct(column.type) else "["
    cells = (column.drop_null() if column.null_count else column)[:1]
    return str(cells[0].as_py()[:1]) if column.type == pa.string() and len(cells) else ""


def _lists(field: pa.Field, column: pa.Array, depth: int = 0) -> _Lists | None:
    """An object whose members are all lists of one length counts as a list of objects."""
    limits.check_nesting(depth)
    if _opens_with(column) == "[":
        return _Lists(*split_lists(field, column))
    members = members_of(column) if _opens_with(column) == "{" else []
    lists = [found for member in members if (found := _lists(*member, depth + 1))]
    if not lists or len(lists) < len(members):
        return None
    lengths = np.where(
        np.all([each.lengths == lists[0].lengths for each in lists], axis=0), lists[0].lengths, -1
    )
    objects = _batch(each.at(lengths.clip(0)) for each in lists).to_struct_array()
    return _Lists(lengths, pa.field(field.name, objects.type), objects)


class Unnester:
    """Gives each step a row of its own, where a table's rows hold whole episodes.

    `choice` is the user's word on what a row is. `remarks` collects what the user should hear.
    """

    def __init__(self, mapping: UserMapping, choice: str | None, remarks: set[str]) -> None:
        self._mapping, self._choice, self._remarks = mapping, choice, remarks

    def __call__(self, rows: RawRows, depth: int = 0) -> RawRows:
        """The steps in `rows`, which are returned as they are if each is one."""
        limits.check_nesting(depth)
        rows = with_paths(rows, self._mapping) if self._mapping else rows
        if self._choice == "steps" or not any(_opens_with(each) in ("[", "{") for each in rows.batch.columns):
            return rows
        roles = self._roles(rows.batch.schema.names)
        found = self._from_lists(rows, roles) if "actions" in roles else self._from_objects(rows, depth)
        return rows if found is None else found

    def _roles(self, names: Iterable[str]) -> Roles:
        return find_roles(list(names), self._mapping)

    def _from_objects(self, rows: RawRows, depth: int) -> RawRows | None:
        """From the first column whose lists hold steps, or episodes."""
        for field, column in _columns(rows):
            lists = _lists(field, column) if _opens_with(column) == "[" else None
            if lists is None or _opens_with(lists.members) != "{":
                continue
            counts = np.abs(lists.lengths)  # A row with no list keeps its place.
            if not (members := members_of(lists.at(counts)[1])):
                continue
            inner = RawRows.of(_batch(members), rows.origin)
            inner = self(replace(inner, lines=np.arange(len(inner))), depth + 1)
            if "actions" in self._roles(inner.batch.schema.names):
                parents = np.repeat(np.arange(len(rows)), counts)[inner.lines]
                others = [each for each in _columns(rows) if each[0].name != field.name]
                return self._joined(rows, others, inner, parents)
        return None

    def _from_lists(self, rows: RawRows, roles: Roles) -> RawRows | None:
        """From columns that each hold a list with a value for every step."""
        if self._choice is None and "t" in roles and _opens_with(rows.column(roles.columns["t"][0])) != "[":
            return None
        if any(_opens_with(rows.column(name)) not in ("[", "{") for name in roles.columns["actions"]):
            return None
        lists = {each[0].name: found for each in _columns(rows) if (found := _lists(*each))}
        if roles.columns["actions"][0] not in lists:
            return None
        steps = lists[roles.columns["actions"][0]].lengths
        if self._choice is None and not self._hold_episodes(rows, roles, lists, steps):
            return None
        role_of = {name: role for role, names in roles.columns.items() for name in names}
        faults, counts, inner = dict(rows.faults), np.abs(steps), list[Column]()
        for name, each in list(lists.items()):
            role = role_of.get(name)
            fits = (each.lengths == steps) | ((each.lengths == steps + 1) & (role in ("obs", "infos", None)))
            if role in (None, "infos", "eps_id") and 2 * fits.sum() <= len(fits):
                del lists[name]  # It describes the episode.
                continue
            for row in np.flatnonzero(
                ~fits & (steps >= 0) & ((each.lengths >= 0) | (role is not None))
            ).tolist():
                cause = f"{name!r} has {max(0, each.lengths[row])} values for {steps[row]} actions"
                faults.setdefault(
                    row, DataError(cause, "Give one for each, and perhaps one more observation.")
                )
            longer = each.lengths == steps + 1
            inner.append(each.at(counts, int(role == "infos" and longer.all())))  # The first is the reset's.
            if role == "obs" and longer.any() and "new_obs" not in roles:
                field, following = each.at(counts, 1)
                inner.append((field.with_name(f"next_{name}"), following))
        parents = np.repeat(np.arange(len(rows)), counts)
        others = [each for each in _columns(rows) if each[0].name not in lists]
        spread = with_paths(RawRows.of(_batch(inner), rows.origin), self._mapping)
        return self._joined(replace(rows, faults=faults), others, spread, parents)

    def _hold_episodes(self, rows: RawRows, roles: Roles, lists: dict[str, _Lists], steps: Array) -> bool:
        """Whether the lists run over an episode's steps, and are not one step's vectors."""

        def named(*wanted: str) -> list[str]:
            return [name for role in wanted for name in roles.columns.get(role, ())]

        sound, obs = steps >= 0, [lists.get(name) for name in named("obs")]
        fits = bool(obs) and all(
            each and np.isin((each.lengths - steps)[sound], (0, 1)).all() for each in obs
        )
        is_deep = fits and all(each and _opens_with(each.members) in ("[", "{") for each in obs)
        is_uneven = len(np.unique(steps[sound])) > 1
        ids = [rows.column(name) for name in named("eps_id") if name not in lists]
        are_named = (
            len(ids) == 1 and not pa.types.is_nested(ids[0].type) and len(ids[0].unique()) == len(rows)
        )
        outcomes = [lists[name] for name in named("rewards", *FLAGS) if name in lists]
        if any(
            is_deep or (each.lengths[sound] == steps[sound]).any() & (steps.max() > 1) for each in outcomes
        ):
            if not (is_uneven or are_named or _PLURAL.search(named("actions")[0]) or len(rows) == 1):
                self._check_last_flags(rows, roles, lists, steps)
            return True
        if not fits or steps.max() < 2 or outcomes:
            return False
        is_plain = not named("rewards", "new_obs", *FLAGS) and (are_named or not ids)
        if is_uneven or (
            is_plain and _PLURAL.search(named("obs")[0]) and (is_deep or (are_named and len(rows) > 1))
        ):
            return True
        if is_plain and is_deep:
            self._remarks.add(
                "Each row is read as one step, with lists for its observation and action. If the lists run "
                f"over an episode's steps, add {option('format_options', {'rows': 'episodes'})}."
            )
        return False

    def _check_last_flags(self, rows: RawRows, roles: Roles, lists: dict[str, _Lists], steps: Array) -> None:
        """Lists of one length that do not end with a flag may just as well run over environments."""
        flags = [lists[name] for role in FLAGS for name in roles.columns.get(role, ()) if name in lists]
        if flags and steps.min() > 1:
            lasts = RawRows.of(
                _batch(each.at(np.ones_like(steps), steps[0] - 1) for each in flags), rows.origin
            )
            if not has_ended(read_endings(lasts, roles, Faults(lasts))).all():
                raise DataError(
                    f"each row has lists of {steps[0]} values, which may be steps or sub-environments",
                    f"If they are steps, add {option('format_options', {'rows': 'episodes'})}. Otherwise "
                    "write a row for each sub-environment, with its env_id.",
                    place=rows.origin.place(int(rows.lines[0])),
                )

    def _joined(self, rows: RawRows, outer: list[Column], inner: RawRows, parents: Array) -> RawRows:
        """The steps `inner`, each with the `outer` columns of its row, and with where its episode ends."""
        columns, own = _columns(inner), self._roles(inner.batch.schema.names)
        lengths = np.bincount(parents, minlength=len(rows))
        lengths, lasts = lengths[lengths > 0], np.append(np.diff(parents) > 0, True)[: len(parents)]
        roles = self._roles(field.name for field, _ in outer)
        role_of = {
            name: role for role, names in roles.columns.items() for name in names if role not in LABELS
        }
        for field, column in outer:
            role, name = role_of.get(field.name), field.name
            if column.nbytes > _REPEATED_BYTES * len(column):
                self._remarks.add(
                    f"{name!r} is left out: it describes a whole episode, and is too large to repeat."
                )
                continue
            if name in own.names or (role and (role in own or role in (*_OF_STEPS_ONLY, "actions"))):
                field, role = field.with_name(f"{name}_of_episode"), None
            columns.append((field, column.take(pa.array(parents, mask=~lasts if role in FLAGS else None))))
        is_named = "eps_id" in roles and "eps_id" not in own
        flags = has_ended(read_endings(inner, own, Faults(inner)))
        if (
            ENDING not in own
            and "eps_id" not in own
            and (is_named or self._choice or not ends_early(flags, lengths))
        ):
            columns.append(
                (pa.field(ENDING, pa.uint8()), pa.array((lasts * Ending.UNKNOWN).astype(np.uint8)))
            )
            if is_named and "t" not in own:
                columns.append((pa.field(STEP, pa.int64()), pa.array(spans(np.zeros_like(lengths), lengths))))
        return self._with_faults(rows, _batch(columns), parents, inner)

    def _with_faults(self, rows: RawRows, batch: pa.RecordBatch, parents: Array, inner: RawRows) -> RawRows:
        """A row that is at fault leaves one empty step, so that it is reported once."""
        lasts, is_bad = np.append(np.diff(parents) > 0, True), np.isin(parents, list(rows.faults))
        kept = np.flatnonzero(~is_bad | lasts[: len(parents)])
        found = dict(inner.faults) | {row: rows.faults[parents[row]] for row in kept[is_bad[kept]].tolist()}
        if is_bad.any():
            blanked = pa.array(kept, mask=is_bad[kept])
            batch = _batch(
                (field, column.take(kept if field.name == ENDING else blanked))
                for field, column in zip(batch.schema, batch.columns, strict=True)
            )
        faults = {int(np.searchsorted(kept, row)): fault for row, fault in found.items()}
        return RawRows(batch, rows.origin, rows.lines[parents[kept]], rows.first, faults)
