"""What a value network is told of time."""

from dataclasses import dataclass, replace

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.evaluation.models.steps import Timeline

_FEWEST_AT_A_LIMIT = 5


@dataclass(frozen=True)
class Clock:
    """The time features of a value network.

    What values need to know of the step. `limit` is None if they do not depend on it.
    """

    gamma: float
    limit: int | None
    is_staggered: bool  # Episodes are also truncated before the limit.
    is_reached: bool  # No logged episode goes on past the limit.
    horizon: float  # About how many steps a value adds up.

    @classmethod
    def of(cls, timeline: Timeline, gamma: float) -> "Clock":
        last = timeline.longest - 1
        # Some environments report their time limit as a termination.
        piled_up = timeline.terminal[last] >= max(_FEWEST_AT_A_LIMIT, 3 * timeline.terminal[last - 1])
        piled_up &= timeline.terminates_at_last
        is_reached = piled_up or timeline.cut_chances().get(last) == 1
        is_staggered = any(t < last for t in timeline.cut) or (bool(timeline.cut) and not is_reached)
        clock = cls(gamma, last + 1 if piled_up or timeline.cut else None, is_staggered, is_reached, 0.0)
        # A policy may last some times longer than the logged ones did.
        lasts = 3 * timeline.steps / max(timeline.terminal.total() + timeline.cut.total(), 1)
        return replace(clock, horizon=min(float(clock.steps_left(np.zeros(1))[0]), lasts))

    def steps_left(self, t: Array) -> Array:
        """The discounted number of steps that can still come."""
        if self.limit is None or not self.is_reached:
            return np.full(len(t), np.inf if self.gamma == 1 else 1 / (1 - self.gamma))
        left = np.maximum(self.limit - t, 1).astype(np.float64)
        return np.asarray(left if self.gamma == 1 else (1 - self.gamma**left) / (1 - self.gamma))

    def share_left(self, t: Array) -> Array:
        if not self.is_reached:
            return np.ones(len(t), np.float32)
        return np.asarray(self.steps_left(t) / self.steps_left(np.zeros(1)), np.float32)

    def inputs(self, t: Array) -> Array:
        elapsed = 2 * t / self.limit - 1 if self.limit and self.is_staggered else np.zeros(len(t))
        return np.asarray(np.stack([2 * self.share_left(t) - 1, elapsed], axis=1), np.float32)
