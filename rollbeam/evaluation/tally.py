"""The state of an evaluation under way."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.gather import Gatherer
from rollbeam.estimators.accumulator import PolicySums


@dataclass(eq=False)
class Tally:
    """All that is kept of the episodes seen so far. It can be pickled; an `Evaluator` does the work."""

    sums: list[PolicySums] = field(default_factory=list)  # By policy. Empty until an episode is summed.
    steps: int = 0
    has_nonzero_logp: bool = False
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
