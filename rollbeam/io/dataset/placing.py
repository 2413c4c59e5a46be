"""Deciding, for the stored and the new rows of some episodes, which stay and with what `t` and ending."""

import enum
from dataclasses import dataclass

import numpy as np

from rollbeam.episodes.batch import Ending
from rollbeam.episodes.nests import Array
from rollbeam.io.dataset.identity import StepRule

# `is_gone` marks a stored row that is being replaced, and `is_soft` an end that no source stated.
ROW = np.dtype(
    [
        ("episode", "u8"),
        ("t", "i8"),
        ("order", "i8"),
        ("digest", "u8"),
        ("ending", "u1"),
        ("is_new", "?"),
        ("is_gone", "?"),
        ("is_soft", "?"),
    ]
)
_LOW = np.iinfo(np.int64).min
NO_ORDER = _LOW  # Of a stored row that lacks the column. It comes before all others.


class Fault(enum.IntEnum):
    """Why a new row contradicts the others of its episode."""

    NONE = 0
    OTHER_VALUES = 1
    AFTER_END = 2
    EARLY_END = 3

    def cause(self, eps_id: str, t: int) -> str:
        return (
            f"episode {eps_id} "
            + {
                Fault.OTHER_VALUES: f"repeats step {t} with other values",
                Fault.AFTER_END: "goes on after its end",
                Fault.EARLY_END: f"ends at step {t}, but the dataset has later steps of it",
            }[self]
        )


@dataclass
class Placement:
    """What becomes of each row. `unlinks` marks the rows whose derived `new_obs` no longer holds."""

    keeps: Array
    t: Array
    endings: Array
    unlinks: Array
    repeats: Array
    faults: Array


def place(rows: Array, rule: StepRule, *, overwrites: bool = False) -> Placement:
    """Place `rows`, which have the dtype `ROW`. With `overwrites`, a new row wins over a stored one."""
    order = np.lexsort((rows["t"], rows["is_new"], rows["episode"]))
    found = _Placer(rows[order], rule).place(overwrites)
    back = np.argsort(order)
    return Placement(*(values[back] for values in vars(found).values()))


def _equals_previous(*columns: Array) -> Array:
    same = np.logical_and.reduce([each[1:] == each[:-1] for each in columns])
    return np.append(False, same)[: len(columns[0])]


class _Placer:
    """Its rows are in order of episode, stored before new, and `t`."""

    def __init__(self, rows: Array, rule: StepRule) -> None:
        self._rows, self._rule, self._is_new = rows, rule, rows["is_new"]
        self._episode = np.cumsum(~_equals_previous(rows["episode"])) - 1
        self._gone, self._endings, self._soft = (
            rows[name].copy() for name in ("is_gone", "ending", "is_soft")
        )
        self._faults = np.zeros(len(rows), np.uint8)
        self._t = self._following_stored() if rule.order == "arrival" else rows["t"].copy()
        self._order = rows["order"] if rule.order in ("number", "time") else self._t

    def _greatest(self, values: Array, among: Array) -> Array:
        """For each row, the greatest of its episode's values that `among` marks."""
        found = np.full(self._episode[-1] + 1, _LOW)
        np.maximum.at(found, self._episode[among], values[among])
        return np.asarray(found[self._episode])

    def _least(self, values: Array, among: Array) -> Array:
        return ~self._greatest(~values, among)

    def _any(self, marked: Array) -> Array:
        """For each row, whether its episode has one of the rows `marked`."""
        return np.asarray(
            np.bincount(self._episode[marked], minlength=self._episode[-1] + 1)[self._episode] > 0
        )

    @property
    def _has_hard_end(self) -> Array:
        return np.asarray((self._endings != Ending.OPEN) & ~self._soft)

    def _following_stored(self) -> Array:
        """`t` with the new rows in the place of those that they replace, or else after the stored ones."""
        t, stored = self._rows["t"], ~self._is_new & ~self._gone
        first = self._least(t, self._is_new)
        after = np.maximum(first, self._greatest(t, stored) + 1)
        start = np.where(self._any(stored & self._has_hard_end), first, after)
        before = self._greatest(t, stored & (t < self._least(t, self._gone)))
        start = np.where(self._any(self._gone), np.maximum(0, before + 1), start)
        return np.where(self._is_new, t + (start - first), t)

    def place(self, overwrites: bool) -> Placement:
        rows, firsts = self._by_step()
        if overwrites and self._rule.order != "arrival":
            self._gone[firsts[self._is_new[rows] & ~self._is_new[firsts]]] = True
            rows, firsts = self._by_step()
        is_again = (rows != firsts) & self._is_new[rows]
        repeats = self._settle_repeats(rows[is_again], firsts[is_again], rows[~is_again])
        kept = self._settle_ends(rows[~is_again])
        becomes = np.full(len(self._rows), -1)
        becomes[rows], keeps = firsts, np.zeros(len(self._rows), bool)
        becomes[kept], keeps[kept] = kept, True
        becomes[self._faults != Fault.NONE] = -1
        has_next = np.roll(_equals_previous(self._episode, self._is_new), -1)
        following = np.full(len(self._rows), -2)
        following[kept[:-1]] = kept[1:]
        unlinks = keeps & has_next & (np.roll(becomes, -1) != following) & self._rule.derives_new_obs
        if self._rule.order in ("number", "time"):
            self._count(kept)
        return Placement(keeps, self._t, self._endings, unlinks, repeats, self._faults)

    def _by_step(self) -> tuple[Array, Array]:
        """The rows that are not gone, in order, and for each the first row that is the same step."""
        rows = np.flatnonzero(~self._gone)
        rows = rows[np.lexsort((self._order[rows], self._episode[rows]))]
        same = _equals_previous(self._episode[rows], self._order[rows])
        if self._rule.order in ("number", "time"):
            same &= self._order[rows] != NO_ORDER
        if self._rule.order == "time":
            # Where a source gives two steps one time, times tell no step from another.
            alike = _equals_previous(self._rows["digest"][rows])
            one_side = _equals_previous(self._is_new[rows])
            differs = ~(alike & _equals_previous(self._has_hard_end[rows]))
            same &= ~self._any(rows[same & one_side & differs])[rows]
            same &= alike | self._comes_again(rows, same, alike)
        return rows, rows[np.maximum.accumulate(np.where(same, 0, np.arange(len(rows))))]

    def _comes_again(self, rows: Array, same: Array, alike: Array) -> Array:
        """Whether each row's episode is sent again, and has not just a new step at a stored one's time."""
        ties, new, repeats = (
            np.bincount(self._episode[rows[marks]], minlength=self._episode[-1] + 1)[self._episode[rows]]
            for marks in (same, self._is_new[rows], same & alike)
        )
        stored = ~self._is_new & ~self._gone
        goes_on = (self._order == self._greatest(self._order, stored)) & ~self._any(
            stored & self._has_hard_end
        )
        return np.asarray((repeats > 0) | ((2 * ties >= new) & ~((ties == 1) & goes_on[rows])))

    def _settle_repeats(self, again: Array, firsts: Array, others: Array) -> Array:
        """Judge the rows that come `again`. One may bring the end that the first lacked."""
        endings, is_hard = self._endings, self._has_hard_end
        is_stated = is_hard & (endings != Ending.UNKNOWN)
        differs = self._rows["digest"][again] != self._rows["digest"][firsts]
        differs |= is_stated[again] & is_stated[firsts] & (endings[again] != endings[firsts])
        self._faults[again[differs]] = Fault.OTHER_VALUES
        among = np.zeros(len(endings), bool)
        among[others] = True
        is_last = self._order[again] == self._greatest(self._order, among)[again]
        ends = ~differs & is_hard[again] & ~is_hard[firsts]
        self._faults[again[ends & ~is_last]] = Fault.EARLY_END
        ends |= ~differs & (endings[again] != Ending.OPEN) & (endings[firsts] == Ending.OPEN)
        for values in (endings, self._soft):
            values[firsts[ends & is_last]] = values[again[ends & is_last]]
        repeats = np.zeros(len(endings), bool)
        repeats[again[~differs & ~ends]] = True
        return repeats

    def _settle_ends(self, rows: Array) -> Array:
        """Of these rows in order, those that do not contradict an end. Only the last keeps a soft one."""
        rank = np.full(len(self._rows), -1)
        rank[rows] = np.arange(len(rows))
        is_new, ends = self._is_new & (rank >= 0), self._has_hard_end & (rank >= 0)
        early = is_new & ends & (rank < self._greatest(rank, ~self._is_new & (rank >= 0)))
        self._faults[is_new & (rank > self._least(rank, ends & ~early))] = Fault.AFTER_END
        self._faults[early] = Fault.EARLY_END
        kept = rows[self._faults[rows] == Fault.NONE]
        inner = kept[:-1][self._episode[kept[1:]] == self._episode[kept[:-1]]]
        self._endings[inner[self._soft[inner]]] = Ending.OPEN
        if not self._rule.assumes_ends:  # An episode that timed out was not idle after all.
            self._endings[self._soft & self._any(is_new & (self._faults == Fault.NONE))] = Ending.OPEN
        return np.asarray(kept)

    def _count(self, kept: Array) -> None:
        """Number the kept rows anew. The gaps that skipped rows have left stay."""
        t, goes_on = self._rows["t"], _equals_previous(self._episode, self._is_new)
        strides = np.where(goes_on, np.maximum(1, t - np.roll(t, 1)), np.where(self._is_new, 1, t + 1))[kept]
        sums, begins = np.cumsum(strides), ~_equals_previous(self._episode[kept])
        self._t[kept] = sums - 1 - np.maximum.accumulate(np.where(begins, sums - strides, 0))
