"""Finding out how a table's rows are arranged, where the names of its columns do not tell."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.nests import Array
from rollbeam.errors import mapped, option
from rollbeam.io.steps.cells import read_scalars
from rollbeam.io.steps.names import FLAGS, Roles
from rollbeam.io.steps.numbers import try_cast
from rollbeam.io.steps.rows import Keys, RawRows, env_ids, has_ended

_COMPARED_ROWS = 16  # Of a block. Cells are compared as Python's values.
_BY_CHANCE = 0.01


@dataclass(frozen=True)
class StructureOptions:
    """How a source's rows are arranged, where its values do not show it. docs/layouts.md describes each."""

    autoreset: Literal["next-step", "same-step", "disabled"] | None = None
    extra_row: Literal["first", "last", "none"] | None = None
    rows: Literal["steps", "episodes"] | None = None


@dataclass(frozen=True)
class Structure:
    """How one table's rows are arranged. A growing log's is kept in the dataset.

    Attributes:
        extra_row: Which of an episode's rows holds an observation and no step.
        shifts: That is the first, and each later row has the observation that its action led to.
        is_interleaved: The rows of sub-environments take turns, and have no episode ids.
        shares_ids: Sub-environments use the same episode ids.
        mapping: What the values showed about the columns' roles, as a user's mapping would say it.
    """

    autoreset: str | None = None
    extra_row: str | None = None
    shifts: bool = False
    is_interleaved: bool = False
    shares_ids: bool = False
    mapping: dict[str, str] = field(default_factory=dict)

    @property
    def has_bare_rows(self) -> bool:
        return self.extra_row is not None or self.autoreset == "next-step"

    @property
    def needs_earlier_rows(self) -> bool:
        """Whether a row can be read only after those before it."""
        return self.has_bare_rows or self.is_interleaved


def _setting(name: str, value: str) -> str:
    return option("format_options", {name: value})


def _codes(labels: pa.Array) -> Array:
    return np.asarray(labels.fill_null("").dictionary_encode().indices.to_numpy())


def _successors(codes: Array) -> Array:
    """For each row, the next with the same code, or -1."""
    order, following = np.argsort(codes, kind="stable"), np.full(len(codes), -1)
    same = np.diff(codes[order]) == 0
    following[order[:-1][same]] = order[1:][same]
    return following


def _cells(rows: RawRows, roles: Roles, picked: Array, *wanted: str) -> list[tuple[Any, ...]]:
    """The first few of these rows' cells. There are none if the block lacks a column."""
    names = [name for role in wanted for name in roles.columns.get(role, ())]
    if not set(names) <= set(rows.batch.schema.names):
        return []
    return list(
        zip(*(rows.column(name).take(picked[:_COMPARED_ROWS]).to_pylist() for name in names), strict=True)
    )


class FillerRows:
    """Marks the rows that follow an end in their sub-environment, through a file's blocks in order."""

    def __init__(self) -> None:
        self._ended: dict[str, bool] = {}

    def among(self, envs: pa.Array, endings: Array) -> Array:
        encoded, ended = envs.dictionary_encode(), has_ended(endings)
        codes, names = encoded.indices.to_numpy(), encoded.dictionary.to_pylist()
        following = _successors(codes)
        fillers = np.array([self._ended.get(name, False) for name in names])[codes]
        fillers[following[following >= 0]] = ended[following >= 0]
        self._ended |= {names[codes[row]]: bool(ended[row]) for row in np.flatnonzero(following < 0)}
        return np.asarray(fillers)


@dataclass
class _AfterEnds:
    """Counts of the rows that follow an end, which autoreset may have written."""

    count: int = 0
    are_idle: bool = True  # None has a reward or a flag.
    repeat_obs: bool = True  # Each has the next observation of the row before.
    compared: int = 0
    zeros: int = 0  # Among the rewards of all other rows.
    others: int = 0
    second_zeros: int = 0  # Among those of the rows after these.
    first_step_pays: bool | None = None  # The file begins with a first step, whose reward is not 0.

    def add(self, rows: RawRows, keys: Keys, roles: Roles) -> None:
        self.repeat_obs &= "new_obs" in roles
        self.are_idle &= "rewards" in roles
        if self.are_idle and self.first_step_pays is None:
            reward = read_scalars(
                rows.column(roles.columns["rewards"][0])[:1], "float64", rows.origin.decimal
            )
            self.first_step_pays = bool(reward[0][0]) and not (
                "t" in roles and keys.steps is not None and keys.steps[0]
            )
        if not (self.are_idle or self.repeat_obs):
            return
        ended, following = has_ended(keys.endings), _successors(_codes(env_ids(rows, roles)))
        ends = np.flatnonzero(ended & (following >= 0))
        after = following[ends]
        self.count += len(after)
        if ended[after].any():
            self.are_idle = self.repeat_obs = False
        if self.repeat_obs and (seen := _cells(rows, roles, after, "obs")):
            self.repeat_obs = seen == _cells(rows, roles, ends, "new_obs") != _cells(rows, roles, ends, "obs")
            self.compared += len(seen)
        if self.are_idle:
            column = rows.column(roles.columns["rewards"][0])
            zero = read_scalars(column, "float64", rows.origin.decimal)[0] == 0
            self.are_idle = bool(zero[after].all())
            self.zeros += int(zero.sum()) - len(after)
            self.others += len(zero) - len(after)
            self.second_zeros += int(zero[following[after][following[after] >= 0]].sum())

    @property
    def rewards_tell(self) -> bool:
        """Whether real first steps could hardly have given these rewards of 0."""
        if not self.count or not self.are_idle or not self.first_step_pays:
            return False
        share = max((self.zeros + 1) / (self.others + 2), self.second_zeros / self.count)
        return bool(share**self.count < _BY_CHANCE)


@dataclass
class Evidence:
    """What a table's blocks show of its structure, gathered in the order of the file."""

    rows: int = 0
    episodes: int = 0  # About how many begin or end here.
    bare: int = 0
    bare_firsts: int = 0
    resets_repeat: bool = True  # The row after each bare one has the same observation.
    is_interleaved: bool = False
    shares_ids: bool = False
    has_inner_flags: bool = False
    has_long_episodes: bool = False
    restarts: bool | None = None  # None while the ids only count up.
    _after_ends: _AfterEnds = field(default_factory=_AfterEnds)
    _first: tuple[int, int | None, list[tuple[Any, ...]]] | None = None  # Its id, step and rows.
    _last_id: int = 0
    _is_inside: bool = False  # The block before stopped within an episode.
    _env: str | None = None

    def add(self, rows: RawRows, keys: Keys, roles: Roles) -> None:
        self.has_inner_flags |= keys.has_inner_flags
        ended = has_ended(keys.endings)
        if "env_id" in roles:
            self._add_envs(env_ids(rows, roles), keys, roles, ended)
        if keys.bare.any():
            self._add_bare(rows, keys, roles, ended)
        else:
            self.episodes += int(ended.sum()) if keys.ids is None else len(keys.ids.unique()) - 1
        if roles.has_ends:
            self._after_ends.add(rows, keys, roles)
        if "eps_id" in roles and keys.ids is not None:
            self.has_long_episodes = self.has_long_episodes or len(keys.ids.unique()) < len(rows)
            if self.restarts is None:
                self._add_ids(rows, keys, roles, ended)
        self.rows += len(rows)
        self._is_inside = not ended[-1]

    def _add_envs(self, envs: pa.Array, keys: Keys, roles: Roles, ended: Array) -> None:
        if "eps_id" in roles and keys.ids is not None:
            sound = pa.array(~keys.faults.mask)
            pairs = pc.binary_join_element_wise(keys.ids, envs, "\0").filter(sound)
            self.shares_ids |= len(pairs.unique()) > len(keys.ids.filter(sound).unique())
        elif keys.ids is None:
            self.is_interleaved |= bool(((np.diff(_codes(envs)) != 0) & ~ended[:-1]).any())
            self.is_interleaved |= self._is_inside and self._env != envs[0].as_py()
            self._env = envs[-1].as_py()

    def _add_bare(self, rows: RawRows, keys: Keys, roles: Roles, ended: Array) -> None:
        bare, envs = keys.bare, env_ids(rows, roles)
        following = _successors(
            _codes(envs if keys.ids is None else pc.binary_join_element_wise(keys.ids, envs, ""))
        )
        opens = np.ones(len(rows), bool)
        opens[following[following >= 0]] = False
        if keys.steps is not None and "t" in roles and not bare.all():
            least = keys.steps[~bare].min()
            opens = keys.steps <= least if (keys.steps[bare] <= least).mean() > 0.5 else opens
            self.episodes += max(int(ended.sum()), int((keys.steps[~bare] == least).sum()))
        else:
            self.episodes += int(ended.sum() if keys.ids is None else opens.sum())
        if keys.ids is None and keys.steps is None:  # Between episodes, a first row and a last look alike.
            is_first = bool(self.bare_firsts) if self.rows else bare[opens].all()
            opens[:] = is_first
        self.bare += int(bare.sum())
        self.bare_firsts += int((bare & opens).sum())
        resets = np.flatnonzero(bare & (following >= 0))
        self.resets_repeat &= _cells(rows, roles, resets, "obs") == _cells(
            rows, roles, following[resets], "obs"
        )

    def _add_ids(self, rows: RawRows, keys: Keys, roles: Roles, ended: Array) -> None:
        """Ids start again if they fall back to the first, and that episode is then another one."""
        assert keys.ids is not None
        runs = pc.run_end_encode(keys.ids)
        numbers, stops = try_cast(runs.values, pa.int64()), runs.run_ends.to_numpy()
        if numbers is None or numbers.null_count:
            self.restarts = False
            return
        ids, starts = numbers.to_numpy(), np.append(0, stops[:-1])

        def opening(run: int) -> tuple[int, int | None, list[tuple[Any, ...]]]:
            step = None if keys.steps is None else int(keys.steps[starts[run]])
            own = np.arange(starts[run], stops[run])
            return int(ids[run]), step, _cells(rows, roles, own, "obs", "actions", "rewards")

        if self._first is None:
            self._first, self._last_id = opening(0), int(ids[0])
        for run in np.flatnonzero(np.diff(ids, prepend=self._last_id) < 0)[:1].tolist():
            (number, step, cells), (first, first_step, first_cells) = opening(run), self._first
            was_over = roles.has_steps or (bool(ended[starts[run] - 1]) if run else not self._is_inside)
            differing = sum(ours != theirs for ours, theirs in zip(cells, first_cells, strict=False))
            is_other = 2 * differing > min(len(cells), len(first_cells)) and len(cells) > 1
            self.restarts = number == first <= 1 and step == first_step and was_over and is_other
        self._last_id = int(ids[-1])

    def structure(self, roles: Roles, options: StructureOptions, known: Structure) -> Structure:
        """Decide, by the user's options, then by what is `known` from earlier rows, and then by these."""
        extra_row, shifts, after = known.extra_row, known.shifts, self._after_ends
        if self.bare and not extra_row and (options.extra_row or 2 * self.bare > self.episodes):
            extra_row = options.extra_row or ("first" if 2 * self.bare_firsts > self.bare else "last")
            shifts = extra_row == "first" and "new_obs" not in roles and not self.resets_repeat
        has_episodes = roles.has_ends or roles.has_steps or "eps_id" in roles or "episode_counter" in roles
        if extra_row == "none" or "obs" not in roles or not has_episodes or self.bare == self.rows > 1:
            extra_row, shifts = None, False
        is_sure = after.rewards_tell and after.repeat_obs and after.compared
        autoreset = options.autoreset or known.autoreset or ("next-step" if is_sure else None)
        return replace(
            known,
            autoreset=None if extra_row else autoreset,
            extra_row=extra_row,
            shifts=shifts,
            is_interleaved=known.is_interleaved or self.is_interleaved,
            shares_ids=known.shares_ids or self.shares_ids,
        )

    def remarks(self, structure: Structure, roles: Roles, options: StructureOptions) -> Iterator[str]:
        """What was decided without an option, and what could not be."""
        after, next_step = self._after_ends, _setting("autoreset", "next-step")
        if structure.extra_row and not options.extra_row:
            kind = "reset" if structure.extra_row == "first" else "final"
            yield (
                f"Each episode's {structure.extra_row} row has no action, and is read as its {kind} "
                "observation."
                + (" Each action belongs to the observation of the row before it." * structure.shifts)
            )
        if structure.autoreset and not options.autoreset:
            yield (
                "The row after each end is a filler of next-step autoreset, and is left out. To keep such "
                f"rows, add {_setting('autoreset', 'disabled')}."
            )
        if structure.autoreset or structure.extra_row:
            pass
        elif after.repeat_obs and after.compared > (not after.are_idle):
            fillers = f"If those rows are fillers of a vector environment, add {next_step}. " * after.are_idle
            yield (
                f"After each end, the next row's obs is the last row's new_obs. {fillers}If that new_obs is "
                f"from after the reset, add {_setting('autoreset', 'same-step')}. If the task just goes on, "
                f"add {_setting('autoreset', 'disabled')}."
            )
        elif after.rewards_tell and not after.compared and "new_obs" not in roles:
            yield (
                "The row after each end has a reward of 0. If those rows are fillers of a vector "
                f"environment, add {next_step}, and otherwise {_setting('autoreset', 'disabled')}."
            )
        if counter := structure.mapping.get("episode_counter"):
            yield (
                f"Column {counter!r} starts again within a file, so it only tells one episode from the "
                "next, and the episodes get new ids. To refuse such rows instead, add "
                f"{mapped('eps_id', counter)}."
            )
        if "t" in structure.mapping:
            yield "The step column never changes, so it is kept as it is, and does not number the steps."
        if self.has_inner_flags:
            names = " and ".join(repr(name) for role in FLAGS for name in roles.columns.get(role, ()))
            yield (
                f"{names} is set before the last step of some episodes, as a success flag is. Each episode "
                "ends where its group, file or list does, and the flag is kept as a column."
            )
