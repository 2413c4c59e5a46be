"""The state of an evaluation under way."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.gather import Gatherer
from rollbeam.episodes.nests import Array
from rollbeam.estimators.accumulator import PolicySums, merge_sums
from rollbeam.estimators.support import Support
from rollbeam.evaluation.logged import Groups, IdSample
from rollbeam.io.ledger import Ledger

if TYPE_CHECKING:
    from rollbeam.evaluation.models.fitting import FittedModels


@dataclass(frozen=True)
class Likelihood:
    """Of the logged actions under one policy. `log_sum` leaves out those that it never takes."""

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


@dataclass(frozen=True, eq=False)
class Summary:
    """What is kept of whole episodes. The lists are by policy, and empty until there is an episode."""

    sums: list[PolicySums] = field(default_factory=list)
    supports: list[Support] = field(default_factory=list)
    likelihoods: list[Likelihood] = field(default_factory=list)
    overall: Groups = field(default_factory=Groups)
    by_version: Groups = field(default_factory=Groups)
    ids: IdSample = field(default_factory=IdSample)
    truncated: int = 0
    has_nonzero_logp: bool = False
    rewards_from: float = 0.0  # The least reward or 0, and the greatest or 0.
    rewards_to: float = 0.0

    @property
    def episodes(self) -> int:
        return int(self.overall.episodes.sum())

    def merged(self, other: "Summary") -> "Summary":
        if not (self.episodes and other.episodes):
            return self if self.episodes else other
        return Summary(
            merge_sums(self.sums, other.sums),
            list(map(Support.__add__, self.supports, other.supports)),
            list(map(Likelihood.__add__, self.likelihoods, other.likelihoods)),
            self.overall.merged(other.overall),
            self.by_version.merged(other.by_version),
            self.ids.merged(other.ids),
            self.truncated + other.truncated,
            self.has_nonzero_logp or other.has_nonzero_logp,
            min(self.rewards_from, other.rewards_from),
            max(self.rewards_to, other.rewards_to),
        )


@dataclass(eq=False)
class Tally:
    """All that is kept of the episodes seen so far. It can be pickled; an `Evaluator` does the work."""

    models: "FittedModels | None" = None
    policy_hashes: tuple[str | None, ...] = ()
    summary: Summary = field(default_factory=Summary)
    ledger: Ledger = field(default_factory=lambda: Ledger(find_breaks=True))
    unfinished: Gatherer = field(default_factory=lambda: Gatherer(cut=False))
    # Whole episodes, waiting until there are enough to make the matrix products worthwhile.
    buffered: list[Episodes] = field(default_factory=list)
    buffered_steps: int = 0

    def unfinished_pieces(self) -> Iterator[Episodes]:
        """Each episode's pieces together and in order. The tally keeps them."""
        return copy.copy(self.unfinished).drain()

    def left_out(self) -> dict[str, int]:
        """Episodes that lack only their end (`open`), and those that lack earlier steps (`broken`)."""
        episodes = unbroken = 0
        for batch in self.unfinished_pieces():
            continued = pc.equal(batch.id_column[1:], batch.id_column[:-1]).to_numpy(zero_copy_only=False)
            firsts = np.flatnonzero(np.concatenate([[True], ~continued]))
            one_piece = np.diff(firsts, append=len(batch)) == 1
            episodes += len(firsts)
            unbroken += int((one_piece & (batch.first_t[firsts] == 0)).sum())
        return {"open": unbroken, "broken": episodes - unbroken}
