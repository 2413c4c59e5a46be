"""Which slots start another episode. No rule here looks at how that episode would turn out."""

import math
from typing import Protocol

import numpy as np

from rollbeam.episodes.nests import Array

# Stands in for the time limit of an environment that has none.
ASSUMED_HORIZON = 1000


def share(total: int, parts: int, index: int) -> int:
    """Part `index` of `total` split as evenly as can be, the larger parts first."""
    return total // parts + (index < total % parts)


class Quota(Protocol):
    def first(self) -> Array:
        """The slots that play from the start."""

    def next(self, ended: Array, running: Array, t: Array, steps: int) -> Array:
        """The slots that start an episode, now that those in `ended` have finished one.

        `running` marks the slots still in an episode, `t` has their lengths, and `steps` counts all rows.
        """


class EpisodeQuota:
    """A fixed number of episodes for each slot. Stopping at the first N to finish would favour short ones."""

    def __init__(self, episodes: int, slots: int) -> None:
        self._left = episodes // slots + (np.arange(slots) < episodes % slots)

    def first(self) -> Array:
        return np.asarray(self._left > 0)

    def next(self, ended: Array, running: Array, t: Array, steps: int) -> Array:
        self._left -= ended
        return np.asarray(ended & (self._left > 0))


class StepBudget:
    """Whole episodes until `budget` steps are reached. A slot that is refused an episode never plays again.

    With `late_start`, slots can wait for their first episode, so one slot alone finds out how long the
    episodes are when no time limit says.
    """

    def __init__(self, budget: int, slots: int, horizon: int | None, *, late_start: bool) -> None:
        self._budget, self._horizon, self._finished = budget, horizon, 0
        count = 1 if late_start and horizon is None else max(1, budget // (horizon or ASSUMED_HORIZON))
        self._first = np.arange(slots) < count
        self._waiting, self._none = ~self._first & late_start, np.zeros(slots, bool)

    def first(self) -> Array:
        return self._first.copy()

    def next(self, ended: Array, running: Array, t: Array, steps: int) -> Array:
        self._finished += int(np.count_nonzero(ended))
        # Unfinished steps count too: the episodes that finish first are the short ones.
        mean = min(steps / self._finished, self._horizon or math.inf)
        if self._budget - steps > mean * (len(ended) + 1):  # Even with an episode to come in every slot.
            starting, self._waiting = ended | self._waiting, self._none
            return np.asarray(starting)
        if self._horizon is None:
            to_come = mean * int(np.count_nonzero(running))
        else:
            to_come = float(np.clip(self._horizon - t[running], 1, mean).sum())
        wanted = max(0, math.ceil((self._budget - steps - to_come) / mean))
        starting = np.zeros(len(ended), bool)
        starting[np.concatenate([np.flatnonzero(ended), np.flatnonzero(self._waiting)])[:wanted]] = True
        self._waiting = self._waiting & ~starting
        return starting


class Endless:
    """A quota under which every slot plays until the caller stops asking."""

    def __init__(self, slots: int) -> None:
        self._slots = slots

    def first(self) -> Array:
        return np.ones(self._slots, bool)

    def next(self, ended: Array, running: Array, t: Array, steps: int) -> Array:
        return ended
