"""Telling terminations from timeouts in a table that has no flag for truncation."""

from collections.abc import Iterator

import numpy as np

from rollbeam.episodes.batch import Ending
from rollbeam.episodes.nests import Array
from rollbeam.errors import option
from rollbeam.io.steps.names import Roles
from rollbeam.io.steps.typed import TypedSteps


class Timeouts:
    """Follows ordered steps, to learn whether `done` is set when an episode reaches its time limit."""

    def __init__(self, roles: Roles, limit: int | None, done_means: str | None) -> None:
        self._roles, self._limit, self._done_means = roles, limit, done_means
        self._flagged = self._unflagged = self._too_early = 0  # Counts of episodes at the limit.
        self._longest = self._stopped = 0  # The greatest length, and the signs that it is a limit.

    def explained(self, steps: TypedSteps, t: Array, lasts: Array, is_last: bool) -> Array:
        """The steps' endings, with a `done` that is known to be a termination given as one.

        Unless this batch `is_last`, its last row comes again.
        """
        endings: Array = steps["ending"].copy()
        if not self._roles.hides_timeouts:
            return endings
        done, unflagged = endings == Ending.UNKNOWN, np.isin(endings, (Ending.OPEN, Ending.TRUNCATED))
        if self._limit is None:
            self._follow(t + 1, lasts & (endings == Ending.OPEN), steps["row"])
            at_limit = np.zeros(len(t), bool)
        else:
            at_limit = t + 1 == self._limit
        self._unflagged += int((at_limit & unflagged).sum())
        count = int((at_limit & done)[: None if is_last else -1].sum())
        self._flagged += count
        if self._done_means == "terminated":
            endings[done] = Ending.TERMINATED
        elif self._done_means is None and self._unflagged:
            endings[done & at_limit] = Ending.TERMINATED
        elif self._done_means is None:
            self._too_early += count
        return endings

    def _follow(self, lengths: Array, stops: Array, rows: Array) -> None:
        if (longest := int(lengths.max())) > self._longest:
            self._longest, self._stopped = longest, 0
        stops = stops & (lengths == self._longest)
        # One is enough if the log goes straight on with another episode.
        self._stopped += int(stops.sum() + (stops[:-1] & (np.diff(rows) == 1)).sum())

    def warnings(self) -> Iterator[str]:
        terminated = option("done_means", "terminated")
        if self._stopped > 1 and self._longest > 1:
            yield (
                f"Some episodes stop after {self._longest:,} steps with no end flag, and none is longer. If "
                f"that is the environment's limit, add {option('time_limit', self._longest)}."
            )
        if self._done_means == "terminated" and self._flagged > 1 and not self._unflagged:
            yield (
                f"Every episode that reaches the time limit has its end flag set, so {terminated} counts it "
                "as terminated. If the flag is set at timeouts too, leave that option out."
            )
        if self._too_early and self._unflagged:
            yield (
                "Timeouts have no end flag here, but some episodes with one at the limit were taken as "
                f"truncated before that showed. Add {terminated}."
            )
