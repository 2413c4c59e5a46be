"""Evaluation by window. An episode that cannot be scored is left out and told of, since a stream goes on."""

import collections
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from rollbeam.acting.policies.distributions import PolicyFailure
from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.gather import StepSet
from rollbeam.errors import DataError, RollbeamError
from rollbeam.evaluation.evaluator import Evaluator
from rollbeam.evaluation.result import empty_result
from rollbeam.evaluation.tally import Tally

# Of one unfinished episode: over a million steps, unless a recurrent policy needs the observations kept.
MOST_HELD_BYTES = 64 << 20


@dataclass
class WindowSums:
    """Part of one window's sums. `tally` has only whole episodes."""

    tally: Tally = field(default_factory=Tally)
    # For the episodes that came in pieces: how many have come so far, and whether they leave a gap.
    seen: dict[str, tuple[int, bool]] = field(default_factory=dict)
    joined: set[str] = field(default_factory=set)
    unscored: int = 0
    problem: str | None = None  # Why an episode was not scored.
    failure: str | None = None  # Why there can be no estimate at all.


class ScoredPieces(NamedTuple):
    """Scored pieces of one episode. Each of `runs` is a first step, a next step and whether it ends."""

    runs: list[tuple[int, int, bool]]
    tally: Tally
    nbytes: int
    problem: str | None


@dataclass
class Joining:
    """How far an episode that comes in pieces has got. With a `problem`, it will never be counted."""

    steps: StepSet = field(default_factory=StepSet)
    length: int | None = None
    count: int = 0
    nbytes: int = 0
    latest: int = -(2**63)
    problem: str | None = None

    @property
    def whole(self) -> bool:
        return not self.problem and self.steps.unbroken and self.steps.stop == self.length

    def add(self, eps_id: str, pieces: ScoredPieces, time: int) -> WindowSums:
        """Take in more pieces, and return what their window needs to know of them."""
        self.count, self.nbytes = self.count + 1, self.nbytes + pieces.nbytes
        self.latest = max(self.latest, time)
        self.problem = self.problem or pieces.problem or self._extend(eps_id, pieces.runs)
        broken = bool(self.problem) or not self.steps.unbroken
        return WindowSums(seen={eps_id: (self.count, broken)}, problem=self.problem)

    def _extend(self, eps_id: str, runs: list[tuple[int, int, bool]]) -> str | None:
        for first, stop, ends in runs:
            repeats = self.steps.overlaps(first, stop)
            self.steps.add(first, stop)
            self.length = min(stop, self.length or stop) if ends else self.length
            if repeats or self.steps.stop > (self.length or self.steps.stop):
                return f"episode {eps_id}: it repeats a step or goes on after its end. Give each its own id."
        if self.nbytes > MOST_HELD_BYTES:
            return f"episode {eps_id}: it is over the limit of {MOST_HELD_BYTES >> 20} MiB. End it sooner."
        return None


def score(evaluator: Evaluator, batch: Episodes) -> Iterator[WindowSums | tuple[str, ScoredPieces]]:
    """A share for the whole episodes of `batch`, and the pieces of each other one under its id."""
    if not len(batch):
        return
    evaluator.check(batch.spec)  # A policy that does not load is no fault of one episode's.
    if batch.whole.any():
        yield _share_of(evaluator, batch.filter(batch.whole))
    positions, ids = collections.defaultdict(list), batch.ids
    for position in np.flatnonzero(~batch.whole).tolist():
        positions[ids[position]].append(position)
    for eps_id, chosen in positions.items():
        pieces = batch.take(np.array(chosen))
        columns = pieces.first_t, pieces.first_t + pieces.lengths, pieces.endings != Ending.OPEN
        runs = list(zip(*(column.tolist() for column in columns), strict=True))
        tally, problem = _tallied(evaluator, pieces)
        size = sum(held.nbytes for held in tally.unfinished.waiting())
        yield eps_id, ScoredPieces(runs, tally, size, problem)


def _tallied(evaluator: Evaluator, batch: Episodes) -> tuple[Tally, str | None]:
    try:
        return evaluator.add(Tally(), batch), None
    except (DataError, PolicyFailure) as error:
        return Tally(), str(error)


def _share_of(evaluator: Evaluator, whole: Episodes) -> WindowSums:
    tally, problem = _tallied(evaluator, whole)
    if problem is None or len(whole) == 1:
        return WindowSums(tally, unscored=int(problem is not None), problem=problem)
    halves = whole.slice(0, len(whole) // 2), whole.slice(len(whole) // 2, len(whole))
    return merged(evaluator, [_share_of(evaluator, half) for half in halves])


def joined(evaluator: Evaluator, eps_id: str, tallies: Iterable[Tally]) -> WindowSums:
    """The share of an episode whose pieces have all come."""
    tallies = [Tally(), *tallies]
    try:
        return WindowSums(evaluator.merge(tallies), joined={eps_id})
    except RollbeamError as error:
        return WindowSums(joined={eps_id}, unscored=1, problem=str(error))


def merged(evaluator: Evaluator, shares: Iterable[WindowSums], *, flush: bool = False) -> WindowSums:
    total, tallies = WindowSums(), [Tally()]
    for share in shares:
        for eps_id, state in share.seen.items():
            total.seen[eps_id] = max(state, total.seen.get(eps_id, state))
        total.joined |= share.joined
        total.unscored += share.unscored
        total.problem, total.failure = total.problem or share.problem, total.failure or share.failure
        tallies.append(share.tally)
    try:
        tally = evaluator.merge(tallies)
        total.tally = evaluator.flush(tally) if flush else tally
    except RollbeamError as error:
        total.failure = total.failure or str(error)
    return total


def window_result(
    evaluator: Evaluator, shares: Iterable[WindowSums], start: float, end: float
) -> dict[str, Any]:
    """An evaluation's result with the key `window`. With nothing to go by, it has no policies."""
    share = merged(evaluator, shares, flush=True)
    gaps = [broken for eps_id, (_, broken) in share.seen.items() if eps_id not in share.joined]
    left_out = {"open": len(gaps) - sum(gaps), "broken": sum(gaps) + share.unscored}
    if share.tally.episodes and not share.failure:
        result = evaluator.result(replace(share.tally, left_out_of_window=left_out))
    else:
        why = share.failure or "no episode became whole in it."
        result = empty_result(evaluator.options, left_out)
        result["warnings"].append(f"There are no estimates for this window: {why}")
    if share.problem:
        result["warnings"].append(
            f"Episodes that could not be scored count as broken. One is {share.problem.removesuffix('.')}."
        )
    return result | {"window": {"start": start, "end": end}}
