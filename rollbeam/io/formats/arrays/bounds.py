"""Finding where the episodes lie in one group's arrays, and which of their rows are steps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, offsets_of
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, mapped, option
from rollbeam.io.formats.arrays.columns import Columns
from rollbeam.io.formats.arrays.stored import StoredArray
from rollbeam.io.formats.flat import as_flags, as_numbers
from rollbeam.io.steps.assembly import marked_starts, starts_at_limit
from rollbeam.io.steps.cells import as_lists
from rollbeam.io.steps.names import FLAGS
from rollbeam.io.steps.nested import ends_early
from rollbeam.io.steps.rows import Faults, Origin, RawRows, has_ended, read_endings, read_flag
from rollbeam.io.steps.structure import StructureOptions

_WINDOW_ROWS = 1 << 18
_SAMPLED_EPISODES = 16
_OUTCOMES = ("rewards", *FLAGS, "discount")
_OGBENCH = {"observations", "actions", "terminals", "qpos", "qvel", "button_states"}


@dataclass(frozen=True)
class Bounds:
    """A group's episodes, with an item for each in the arrays.

    Attributes:
        starts: The row of its first step, in the arrays that have a row for each step.
        states: The same in those that have `state_rows` rows, with one more for each episode.
        endings: As the `ENDING` column has them.
        later: The roles whose value for a step is in the row after its observation.
        are_known: False if the rows are left to the rules of a table. They then count as one episode here.
    """

    starts: Array
    states: Array
    lengths: Array
    endings: Array
    state_rows: int = -1
    later: tuple[str, ...] = ()
    are_known: bool = True

    @classmethod
    def of(cls, lengths: Array, endings: Array | int) -> "Bounds":
        starts = offsets_of(lengths)[:-1]
        endings = np.broadcast_to(endings, len(lengths)).astype(np.uint8)
        return cls(starts, starts + np.arange(len(lengths)), lengths, endings)

    def take(self, episodes: slice | Array) -> "Bounds":
        names = ("starts", "states", "lengths", "endings")
        return replace(self, **{name: getattr(self, name)[episodes] for name in names})


class Hints(NamedTuple):
    """What is known of a group from outside its arrays."""

    is_episode: bool  # By its name.
    has_siblings: bool
    is_npz: bool
    has_mapped_ids: bool
    time_limit: int | None
    options: StructureOptions


def _flags(columns: Columns, origin: Origin) -> tuple[Array, Array]:
    """Each row's ending by its flags, and whether a flag marks it as an episode's first."""
    roles, found = columns.roles, [(np.zeros(0, np.uint8), np.zeros(0, bool))]
    names = [name for role in (*FLAGS, "episode_starts") for name in roles.columns.get(role, ())]
    for start in range(0, columns.rows, _WINDOW_ROWS):
        stop = min(columns.rows, start + _WINDOW_ROWS)
        cells = {
            name: as_lists(as_flags(columns.arrays[name].read(start, stop), name, start)) for name in names
        }
        rows = RawRows(pa.record_batch(cells), origin, np.arange(start, stop))
        faults = Faults(rows)
        found.append((read_endings(rows, roles, faults), read_flag(rows, roles, "episode_starts", faults)[0]))
    endings, firsts = zip(*found, strict=True)
    return np.concatenate(endings), np.concatenate(firsts)


def _listed_lengths(columns: Columns) -> Array | None:
    """The episodes' lengths, if an array lists them or their first or last rows."""
    for name, array in columns.others.items():
        if array.is_single or name in ("terminal", "episode_returns"):
            continue
        numbers, rows = as_numbers(array.whole(), name) if array.rows else np.zeros(0), columns.rows
        if not ((numbers >= 0) & (numbers <= rows) & (numbers == np.floor(numbers))).all():
            raise DataError(f"{array.path} must be whole numbers from 0 to {rows}", "Save them again.")
        numbers = numbers.astype(np.int64)
        if name in ("indices", "episode_starts"):
            numbers = np.append(numbers[int(name == "episode_starts" and not numbers[:1].any()) :], rows)
        elif name == "episode_ends" and numbers[-1:] == rows - 1:  # Last rows, and not the ones after them.
            numbers += 1
        lengths = numbers if "len" in name else np.diff(numbers, prepend=0)
        if (stuck := np.flatnonzero(lengths < 1)).size:
            raise DataError(f"{array.path} gives episode {stuck[0]} no steps", "Save them in rising order.")
        if lengths.sum() != rows and not columns.width:
            raise DataError(
                f"{array.path} accounts for {lengths.sum():,} rows, but there are {rows:,} actions",
                "Save arrays that belong together.",
            )
        return lengths
    return None


def _own_endings(columns: Columns, count: int) -> Array | int:
    """The endings that are given once for each episode."""
    if terminal := columns.others.get("terminal"):  # imitation sets it at time limits too.
        flags = as_flags(
            np.reshape(terminal.value(), 1) if terminal.is_single else terminal.whole(), "terminal", 0
        )
        if len(flags) != count:
            raise DataError(f"terminal has {len(flags)} values for {count} episodes", "Save one for each.")
        return np.where(flags, Ending.UNKNOWN, Ending.OPEN)
    if (terminated := columns.others.get("terminated")) and count == 1 and not terminated.fault:
        return Ending.TERMINATED if terminated.value() else Ending.TRUNCATED
    return Ending.UNKNOWN


def _by_rows(columns: Columns, hints: Hints, endings: Array, remarks: set[str]) -> Bounds | None:
    """For arrays whose first two axes run over steps, if the first is the episodes'."""
    ended, choice = has_ended(endings).reshape(-1, columns.width), hints.options.rows
    has_finals = any(each.rows > columns.rows for each in columns.leaves("obs"))
    lengths = _listed_lengths(columns)
    if choice is None and not (
        has_finals or lengths is not None or (ended[:, -1].all() and not ended[:, :-1].any())
    ):
        raise DataError(
            f"the arrays have two axes over steps, of {len(ended):,} and {columns.width:,}",
            f"If each row is an episode, add {option('format_options', {'rows': 'episodes'})}. If it is a "
            f"step of {columns.width:,} environments, add {option('format_options', {'rows': 'steps'})}.",
        )
    if choice == "steps":
        return None
    if lengths is None:
        lengths = np.where(ended.any(axis=1), ended.argmax(axis=1) + 1, columns.width)
    if len(lengths) != len(ended) or lengths.max() > columns.width:
        raise DataError(
            "the episodes' lengths do not fit the arrays' rows", "Save arrays that belong together."
        )
    if (lengths < columns.width).any():
        remarks.add("Each row of the arrays is read as an episode, and what follows its end as padding.")
    return replace(Bounds.of(np.full(len(ended), columns.width), Ending.UNKNOWN), lengths=lengths)


def _labels(columns: Columns, role: str) -> Array | None:
    found = columns.leaves(role)
    return found[0].whole().reshape(-1) if len(found) == 1 and found[0].shape in ((), (1,)) else None


def _in_rows(columns: Columns, hints: Hints, origin: Origin, remarks: set[str]) -> Bounds | None:
    """The episodes as runs of the action's rows. None leaves them to the rules of a table."""
    roles, rows = columns.roles, columns.rows
    endings, firsts = _flags(columns, origin)
    if columns.width > 1:
        return _by_rows(columns, hints, endings, remarks)
    if (lengths := _listed_lengths(columns)) is not None:
        return Bounds.of(lengths, _own_endings(columns, len(lengths)))
    ended, ids, steps = has_ended(endings), _labels(columns, "eps_id"), _labels(columns, "t")
    steps = steps if steps is not None and steps.dtype.kind in "iuf" and (steps != steps[0]).any() else None
    starts = np.append(True, marked_starts(endings, steps, firsts))
    if ids is not None:
        starts = np.append(True, ids[1:] != ids[:-1])
    is_shuffled = (
        ids is not None and steps is not None and bool(((steps[1:] <= steps[:-1]) & ~starts[1:]).any())
    )
    if hints.has_mapped_ids or is_shuffled or (ids is not None and len(np.unique(ids)) < starts.sum()):
        return None
    if (envs := _labels(columns, "env_id")) is not None and (envs != envs[0]).any():
        return None
    has_marks = roles.has_ends or "episode_starts" in roles or ids is not None or steps is not None
    has_final = all(each.rows == rows + 1 for each in columns.leaves("obs")) and "obs" in roles
    is_success = hints.has_siblings and ended[-1] and not ends_early(ended, np.array([rows]))
    if (hints.is_episode or has_final or is_success) and ids is None and not firsts[1:].any():
        return Bounds.of(np.array([rows]), _own_endings(columns, 1))
    if not has_marks and "new_obs" in roles and not hints.has_siblings and not hints.time_limit:
        return None
    if hints.time_limit and "truncateds" not in roles and ids is None and steps is None:
        starts = starts_at_limit(starts, hints.time_limit)
    if not has_marks and not hints.has_siblings and not hints.time_limit:
        remarks.add(
            "No array says where episodes end, so the file is read as one. If an array does, name it with "
            f"{mapped('dones')} or {mapped('eps_id')}. If all have one length, add {option('time_limit')}."
        )
    bounds = Bounds.of(np.diff(np.flatnonzero(np.append(starts, True))), Ending.UNKNOWN)
    returns, last = columns.others.get("episode_returns"), bounds.lengths[-1]
    is_counted = returns is not None and returns.rows >= len(bounds.lengths)  # Its return was written down.
    is_whole = not (roles.has_ends or "episode_starts" in roles) and (has_marks or not hints.time_limit)
    if not (ended[-1] or is_counted or is_whole or last == hints.time_limit):
        bounds.endings[-1] = Ending.OPEN
    if "is_first" in columns.arrays and not firsts[0]:
        remarks.add(f"{origin.name} begins within an episode, whose steps are counted from there.")
    flags = [name for role in FLAGS for name in roles.columns.get(role, ())]
    if flags == ["terminals"] and "rewards" in roles and not hints.time_limit:
        remarks.add(
            "There are terminals but no timeouts, so episodes that reached a time limit may run into the "
            f"next one. Give the environment's limit with {option('time_limit')}."
        )
    if flags and flags == list(roles.columns.get("truncateds", ())):
        remarks.add(
            "There are timeouts but no terminals, so an episode that terminated runs into the next one. If "
            f"an array has those flags, name it with {mapped('terminateds')}."
        )
    is_single = (bounds.lengths == 1) & (bounds.endings != Ending.OPEN)
    if roles.has_ends and is_single[1:].any() and not is_single.all():
        remarks.add(
            "Some end flags are on consecutive rows, as AntMaze has near its goal. Each flag ends an "
            "episode, so there are episodes of one step."
        )
    return bounds


def _are_blank(arrays: list[StoredArray], rows: Array) -> bool:
    """Whether these arrays hold only zeros or NaN in a sample of these rows."""
    cells = (each.read(row, row + 1) for each in arrays for row in rows[:_SAMPLED_EPISODES].tolist())
    return all(cell.dtype.kind in "biuf" and not (np.abs(cell.astype(float)) > 0).any() for cell in cells)


def _padding(columns: Columns, bounds: Bounds, hints: Hints) -> tuple[str, tuple[str, ...]] | None:
    """Which row of each episode has fillers for its action, and the roles that are in the row after `obs`."""
    names, side = {name.casefold() for name in columns.arrays}, hints.options.extra_row
    actions, rewards = columns.leaves("actions"), columns.leaves("rewards")
    lasts = (bounds.starts + bounds.lengths - 1)[bounds.endings != Ending.OPEN]
    is_marked = bool(names & {"is_first", "is_last", "discount"}) and "new_obs" not in columns.roles
    if side is None and hints.is_npz and {"observations", "actions", "terminals"} <= names <= _OGBENCH:
        return "last", ()
    is_dreamer_3 = is_marked and "is_last" in names and bool(names & {"stepid", "reset"})
    if side is None and is_dreamer_3:
        side = "last"
    elif side is None and is_marked and rewards and _are_blank(actions + rewards, bounds.starts):
        side = "first"
    elif side is None and is_marked and "is_last" in names and len(lasts) and _are_blank(actions, lasts):
        side = "last"
    if side == "first":
        return side, ("actions", "action_logp", "action_prob", *_OUTCOMES)
    # DreamerV3 gives a reward with the observation that it came with, and RLDS with the action.
    is_late = is_dreamer_3 or (_are_blank(rewards, bounds.starts) and not _are_blank(rewards, lasts))
    return (side, _OUTCOMES if is_late else FLAGS) if side == "last" else None


def find_bounds(columns: Columns, hints: Hints, origin: Origin, remarks: set[str]) -> Bounds:
    bounds = _in_rows(columns, hints, origin, remarks)
    if bounds is None:
        return replace(Bounds.of(np.array([columns.rows]), Ending.OPEN), are_known=False)
    remarks.update(_doubts(columns, bounds, origin))
    states = columns.rows + len(bounds.lengths)
    if any(each.rows == states for each in columns.leaves("obs")):
        return replace(bounds, state_rows=states)
    if (padding := _padding(columns, bounds, hints)) is None:
        return bounds
    (side, later), endings = padding, bounds.endings
    if not later:  # OGBench's flag marks the final observation of a trajectory that was cut off.
        endings = np.where(endings == Ending.OPEN, endings, Ending.TRUNCATED).astype(np.uint8)
    elif isinstance(discount := columns.arrays.get("discount"), StoredArray) and not columns.roles.has_ends:
        finals = as_numbers(discount.whole(), "discount")[bounds.starts + bounds.lengths - 1]
        stated = np.where(finals == 0, Ending.TERMINATED, Ending.TRUNCATED)
        endings = np.where(endings == Ending.UNKNOWN, stated, endings).astype(np.uint8)
    if hints.options.extra_row is None:
        remarks.add(
            f"Each episode's {side} row is read as an observation alone, without its action. If that row is "
            f"a step, add {option('format_options', {'extra_row': 'none'})}."
        )
    bounds = Bounds(bounds.starts, bounds.starts, bounds.lengths - 1, endings, columns.rows, later)
    return bounds.take(bounds.lengths > 0)


def _doubts(columns: Columns, bounds: Bounds, origin: Origin) -> Iterator[str]:
    """What the episodes' stated returns say against their rewards."""
    returns, rewards = columns.others.get("episode_returns"), columns.leaves("rewards")
    if (
        returns is None
        or returns.fault
        or not rewards
        or columns.width > 1
        or returns.shape not in ((), (1,))
    ):
        return
    stated, ended = as_numbers(returns.whole(), returns.path), int((bounds.endings != Ending.OPEN).sum())
    if ended != len(stated):
        yield f"{origin.name}: it ends {ended} episodes, but episode_returns has {len(stated)}."
        return
    with np.errstate(all="ignore"):
        values = as_numbers(rewards[0].whole(), rewards[0].path).astype(np.float64)
        sums, sizes = (np.add.reduceat(each, bounds.starts)[:ended] for each in (values, np.abs(values)))
        wrong = np.flatnonzero(np.abs(sums - stated) > 1e-3 * sizes)  # They were summed in float32.
    for episode in wrong[:1]:
        yield (
            f"{origin.name}: the rewards of episode {episode} add up to {sums[episode]:g}, but "
            f"episode_returns has {stated[episode]:g}. Check where the episodes end."
        )
