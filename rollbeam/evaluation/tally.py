"""The state of an evaluation under way."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.gather import Gatherer
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spec import OutcomeFilter
from rollbeam.evaluation.step_sums import StepSums
from rollbeam.evaluation.summarising import Summary
from rollbeam.io.ledger import EpisodeStats

if TYPE_CHECKING:
    from rollbeam.evaluation.models.fitting import FittedModels


@dataclass(frozen=True)
class Likelihood:
    """The likelihood of the logged actions under one policy.

    `log_sum` leaves out those that it never takes.
    """

    steps: int = 0
    impossible: int = 0
    log_sum: float = 0.0

    @classmethod
    def of(cls, logp: Array) -> "Likelihood":
        """NaN marks a step that was not scored."""
        if math.isfinite(log_sum := float(logp.sum())):
            return cls(len(logp), 0, log_sum)
        return cls(
            int((logp == logp).sum()), int(np.isneginf(logp).sum()), float(logp[np.isfinite(logp)].sum())
        )

    def __add__(self, other: "Likelihood") -> "Likelihood":
        return Likelihood(
            self.steps + other.steps, self.impossible + other.impossible, self.log_sum + other.log_sum
        )


@dataclass(eq=False)
class Tally:
    """An evaluation's running state. It can be pickled, and an `Evaluator` does the work on it.

    `likelihoods` and `steps` cover every step that has been scored, and `summary` whole episodes.
    """

    models: "FittedModels | None" = None
    policy_hashes: tuple[str | None, ...] = ()
    likelihoods: dict[int, Likelihood] = field(default_factory=dict)
    steps: StepSums = field(default_factory=StepSums)
    summary: Summary | None = None
    stats: EpisodeStats = field(default_factory=lambda: EpisodeStats(find_breaks=True))
    filtered_steps: Counter[OutcomeFilter] = field(default_factory=Counter)
    ends_assumed: bool = False
    unfinished: Gatherer = field(default_factory=lambda: Gatherer(cut=True))
    # Whole episodes, waiting until there are enough to make the matrix products worthwhile.
    buffered: list[Episodes] = field(default_factory=list)
    buffered_steps: int = 0
    # For a window of a stream, which holds its unfinished episodes elsewhere: what `left_out` gives.
    left_out_of_window: dict[str, int] | None = None

    @property
    def episodes(self) -> int:
        """The number of whole episodes."""
        return (self.summary.episodes if self.summary else 0) + sum(map(len, self.buffered))

    def add_likelihoods(self, likelihoods: Mapping[int, Likelihood]) -> None:
        for position, likelihood in likelihoods.items():
            self.likelihoods[position] = self.likelihoods.get(position, Likelihood()) + likelihood

    def open_ids(self) -> list[str]:
        """The ids of the episodes that lack only their end."""
        return [key for key, held in self.stats.pieces.items() if len(held) == 1 and not held[0].first_t]

    def left_out(self) -> dict[str, int]:
        """Episodes that lack only their end (`open`), and those that lack earlier steps (`broken`)."""
        unbroken = len(self.open_ids())
        return self.left_out_of_window or {"open": unbroken, "broken": len(self.stats.pieces) - unbroken}
