"""The sums that all estimators are made from. They merge in any order and grow with the longest episode only.

A finished episode stays in an absorbing state with ratio 1 and no reward, so its last weight counts in every
later step's denominator (Thomas and Brunskill 2016).
"""

import enum
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.estimators.blocks import Block, blocks
from rollbeam.estimators.bootstrap import REPLICATES, sample_counts
from rollbeam.estimators.moments import Extremes, Moments
from rollbeam.estimators.scaled import ScaledSums
from rollbeam.estimators.weighting import Weighting, discounted_returns, summed_over_steps

# Replicates by step take 13 MB an array at this length, and a policy has two or three arrays.
LONGEST_RESAMPLED_EPISODE = 4096
# Weight 0, then four bins a decade with one centred on 1, between two that have no outer end.
LOG_WEIGHT_EDGES = np.concatenate([[-np.inf], (np.arange(-24, 24) + 0.5) / 4 * math.log(10)])
_ROUNDING = 1e-9


class Total(enum.IntEnum):
    """The rows of `PolicySums.totals`. W is an episode's last weight and G its discounted return."""

    EPISODES = 0
    RETURN = 1  # As logged.
    BASELINE = 2  # G: the same, with the target's tail if it has one.
    WEIGHT = 3
    WEIGHTED_RETURN = 4  # W G
    PER_DECISION = 5  # The sum over t of gamma^t w r.
    MODEL_VALUE = 6  # v at step 0. This row and the next exist only with a model.
    DOUBLY_ROBUST = 7  # That, plus the sum over t of gamma^t w (r + gamma v' - q).


@dataclass(frozen=True, eq=False)
class Target:
    """One value per row for a policy under evaluation. `q` and `v` come together or not at all."""

    log_ratios: Array  # Of the logged action: the target's log-probability minus the logged one.
    q: Array | None = None  # A model's value of the logged action.
    v: Array | None = None  # The mean of that model under the target.
    tails: Array | None = None  # Per episode, the value of what would have followed its last step.


@dataclass(frozen=True, eq=False)
class PolicySums:
    """One policy's sums over whole episodes."""

    totals: ScaledSums
    # These four have a row per step, undiscounted.
    weights: ScaledSums
    squared_weights: ScaledSums
    rewards: ScaledSums
    residuals: ScaledSums | None
    moments: tuple[Moments, ...]  # Of the terms of each total.
    weighted_moments: tuple[Moments, ...]  # Of G, weighted by W^2 and by W^3.
    weighted_returns: Extremes
    histogram: Array  # Of W.
    clipped: int  # Episodes.

    @property
    def episodes(self) -> int:
        return round(float(self.totals.sums[Total.EPISODES, 0]))

    def merged(self, other: "PolicySums") -> "PolicySums":
        steps = max(len(self.weights), len(other.weights))

        def by_step(ours: ScaledSums, theirs: ScaledSums, *, repeat_last: bool = False) -> ScaledSums:
            ours, theirs = (
                side.extended(steps, _samples_by_step(steps), repeat_last=repeat_last)
                for side in (ours, theirs)
            )
            return ours.merged(theirs)

        return PolicySums(
            self.totals.merged(other.totals),
            by_step(self.weights, other.weights, repeat_last=True),
            by_step(self.squared_weights, other.squared_weights, repeat_last=True),
            by_step(self.rewards, other.rewards),
            None
            if self.residuals is None or other.residuals is None
            else by_step(self.residuals, other.residuals),
            tuple(map(Moments.merged, self.moments, other.moments)),
            tuple(map(Moments.merged, self.weighted_moments, other.weighted_moments)),
            self.weighted_returns.merged(other.weighted_returns),
            self.histogram + other.histogram,
            self.clipped + other.clipped,
        )


def merge_sums(ours: Sequence[PolicySums], theirs: Sequence[PolicySums]) -> list[PolicySums]:
    """Policy by policy. A side that has seen no episode is an empty list."""
    if not ours or not theirs:
        return list(ours or theirs)
    return [left.merged(right) for left, right in zip(ours, theirs, strict=True)]


def accumulate(
    keys: Array | None,
    lengths: Array,
    rewards: Array,
    targets: Sequence[Target],
    gamma: float,
    clip: float | None = None,
    estimators: Collection[str] = ("wpdis", "wdr"),
) -> list[PolicySums]:
    """The sums of each target over whole episodes that lie end to end.

    `keys`, one uint64 per episode, decide the bootstrap's counts, which all targets share. With None there
    are no replicates, so the sums give values but no intervals. `clip` is the most that a weight, the product
    of the ratios so far, counts for. Replicates by step, which are most of the work, are kept only if one of
    the `estimators` needs them.
    """
    columns = [rewards, *(part for one in targets for part in (one.log_ratios, one.q, one.v))]
    rows_agree = all(column is None or column.shape == (lengths.sum(),) for column in columns)
    if not rows_agree or (keys is not None and keys.shape != lengths.shape):
        raise ValueError("expected one key per episode and one value per row.")
    sums: list[PolicySums] = []
    for block in blocks(lengths):
        counts = np.ones((len(block.episodes), 1)) if keys is None else sample_counts(keys[block.episodes])
        logged = block.matrix(rewards)
        found = [_sum_block(block, counts, logged, one, gamma, clip, estimators) for one in targets]
        sums = merge_sums(sums, found)
    return sums


def _samples_by_step(steps: int) -> int:
    return 1 + REPLICATES if steps <= LONGEST_RESAMPLED_EPISODE else 1


def _sum_block(
    block: Block,
    counts: Array,
    logged: Array,
    target: Target,
    gamma: float,
    clip: float | None,
    estimators: Collection[str],
) -> PolicySums:
    steps, episodes = logged.shape
    # Summed within each episode: one running sum over all rows would let a huge ratio blur its neighbours.
    log_weights, clipped = block.running_sums(target.log_ratios), 0
    if clip is not None:
        clipped = int((log_weights.max(axis=0) > math.log(clip) + _ROUNDING).sum())
        log_weights = np.minimum(log_weights, math.log(clip))
    weighting = Weighting(log_weights, gamma)

    def counts_for(*users: str) -> Array:
        return counts[:, : _samples_by_step(steps) if set(users) & set(estimators) else 1]

    rewards = logged
    log_return, returns = logged_return = discounted_returns(logged, gamma)
    if target.tails is not None:
        rewards = logged.copy()
        rewards[block.running.sum(axis=0) - 1, np.arange(episodes)] += gamma * target.tails[block.episodes]
        log_return, returns = discounted_returns(rewards, gamma)
    reward_sums, per_decision = weighting.sums(rewards, counts_for("wpdis"))
    zeros, ones, log_final = np.zeros(episodes), np.ones(episodes), log_weights[-1]
    terms = {
        Total.EPISODES: (zeros, ones),
        Total.RETURN: logged_return,
        Total.BASELINE: (log_return, returns),
        Total.WEIGHT: (log_final, ones),
        Total.WEIGHTED_RETURN: (log_final + log_return, returns),
        Total.PER_DECISION: per_decision,
    }
    residual_sums = None
    if target.q is not None and target.v is not None:
        v = block.matrix(target.v)
        residuals = rewards - block.matrix(target.q)
        residuals[:-1] += gamma * v[1:]
        residual_sums, (log_correction, correction) = weighting.sums(residuals, counts_for("wdr", "magic"))
        terms[Total.MODEL_VALUE] = zeros, v[0]
        terms[Total.DOUBLY_ROBUST] = summed_over_steps(
            np.stack([zeros, log_correction]), np.stack([v[0], correction])
        )
    logs, factors = (np.stack(part) for part in zip(*(terms[row] for row in sorted(terms)), strict=True))
    return PolicySums(
        totals=ScaledSums.of(logs, factors, counts),
        weights=weighting.weights_by_step(counts_for("wpdis", "wdr", "magic")),
        squared_weights=weighting.squares_by_step(),
        rewards=reward_sums,
        residuals=residual_sums,
        moments=Moments.of_rows(logs, factors),
        weighted_moments=tuple(Moments.of(log_return, returns, power * log_final) for power in (2, 3)),
        weighted_returns=Extremes.of(log_final + log_return, returns),
        histogram=np.bincount(
            np.searchsorted(LOG_WEIGHT_EDGES, log_final), minlength=len(LOG_WEIGHT_EDGES) + 1
        ),
        clipped=clipped,
    )
