"""The sums that all estimators are made from, with their Poisson bootstrap. They merge in any order.

A finished episode stays in an absorbing state with ratio 1 and no reward, so its last weight counts in every
later step's denominator (Thomas and Brunskill 2016). W is an episode's last weight, and G its return.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollbeam.episodes.ids import mix
from rollbeam.episodes.nests import Array
from rollbeam.estimators.logspace import Extremes, Moments, ScaledSums, rescaled
from rollbeam.estimators.weighting import (
    EpisodeBlock,
    Scaled,
    StepTerm,
    Target,
    Term,
    WeightedBlock,
    blocks,
    discounted_returns,
    first_steps,
)

REPLICATES = 400
TAIL = 0.025  # Outside a 95% interval, on each side.
_DRAWS_PER_WORD = 4
_CACHED_EPISODES = 128  # Their draws stay in the processor's cache.
# SplitMix64's increment, so that each key starts that generator's sequence.
_INCREMENTS = np.arange(1, REPLICATES // _DRAWS_PER_WORD + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
# Weight 0, then four bins a decade with one centred on 1, between two that have no outer end.
LOG_WEIGHT_EDGES = np.concatenate([[-np.inf], (np.arange(-24, 24) + 0.5) / 4 * math.log(10)])


@functools.cache
def _poisson_quantiles() -> Array:
    """The Poisson(1) count for each 16-bit draw."""
    cumulative = np.cumsum([math.exp(-1) / math.factorial(count) for count in range(12)])
    return np.searchsorted(cumulative, (np.arange(1 << 16) + 0.5) / (1 << 16)).astype(np.uint8)


def sample_counts(keys: Array) -> Array:
    """How often each episode counts in each sample, `[episodes, 1 + REPLICATES]`, from its uint64 key alone.

    Sample 0 is the data itself, so it is all ones. The others are the bootstrap's replicates.
    """
    counts = np.empty((len(keys), 1 + REPLICATES))
    counts[:, 0] = 1.0
    for start in range(0, len(keys), _CACHED_EPISODES):
        some = slice(start, start + _CACHED_EPISODES)
        draws = mix(keys[some, None] + _INCREMENTS).astype("<u8", copy=False).view("<u2")
        counts[some, 1:] = _poisson_quantiles().take(draws, mode="wrap")
    return counts


def percentile_interval(replicates: Array) -> tuple[float, float]:
    # "weibull" takes order statistic p * (B + 1), which keeps the level right for a modest B.
    low, high = np.quantile(replicates, [TAIL, 1 - TAIL], method="weibull")
    return float(low), float(high)


def one(block: WeightedBlock) -> Scaled:
    return Scaled(np.zeros(block.size), np.ones(block.size))


def logged_return(block: WeightedBlock) -> Scaled:
    return block.logged_returns


def baseline(block: WeightedBlock) -> Scaled:
    """G: the logged return, with the target's tail if it has one."""
    return block.returns


def weight(block: WeightedBlock) -> Scaled:
    return Scaled(block.log_weights[-1], np.ones(block.size))


def weighted_return(block: WeightedBlock) -> Scaled:
    return Scaled(block.log_weights[-1] + block.returns.logs, block.returns.factors)


def average_weight(block: WeightedBlock) -> Scaled:
    return Scaled(block.log_average_weights, np.ones(block.size))


def average_weighted_return(block: WeightedBlock) -> Scaled:
    return Scaled(block.log_average_weights + block.returns.logs, block.returns.factors)


def rewards(block: WeightedBlock) -> Array:
    return block.rewards


class Weighting(NamedTuple):
    """The terms of one weight for each episode, and of G times that."""

    weight: Term
    weighted_return: Term


# With a discount, late weights matter little, and their average tells more than the last.
LAST, AVERAGE = Weighting(weight, weighted_return), Weighting(average_weight, average_weighted_return)


class Needs(NamedTuple):
    """The sums to keep besides those of this module's terms."""

    terms: tuple[Term, ...] = ()
    step_terms: tuple[StepTerm, ...] = ()


@dataclass(frozen=True, eq=False)
class PolicySums:
    """One policy's sums over whole episodes, for the data and for each bootstrap replicate."""

    gamma: float
    totals: ScaledSums  # A row for each term, in the order of `moments`.
    moments: Mapping[Term, Moments]
    # These three have a row per step, undiscounted, and no replicates.
    weights: ScaledSums
    squared_weights: ScaledSums
    by_step: Mapping[StepTerm, ScaledSums]
    by_span: Mapping[StepTerm | None, ScaledSums]  # With replicates. Those of the weights are under None.
    to_go: Array  # The least, the greatest and the sum of the returns from each step on, if discounted.
    weighted_moments: Mapping[Weighting, tuple[Moments, ...]]  # Of G, by the weights' squares and cubes.
    weighted_returns: Extremes
    histogram: Array  # Of W.
    clipped: int  # Episodes.

    @property
    def episodes(self) -> int:
        return round(float(self.total(one)[1][0]))

    def total(self, term: Term) -> tuple[float, Array]:
        """A log scale, and on that scale the term's sum in each sample."""
        row = list(self.moments).index(term)
        return float(self.totals.scale[row]), self.totals.sums[row]

    def merged(self, other: "PolicySums") -> "PolicySums":
        to_go, rows = (self.to_go, other.to_go), max(self.to_go.shape[1], other.to_go.shape[1])
        return PolicySums(
            self.gamma,
            self.totals.merged(other.totals),
            {term: moments.merged(other.moments[term]) for term, moments in self.moments.items()},
            self.weights.merged(other.weights, repeat_last=True),
            self.squared_weights.merged(other.squared_weights, repeat_last=True),
            {term: sums.merged(other.by_step[term]) for term, sums in self.by_step.items()},
            {
                term: sums.merged(other.by_span[term], repeat_last=not term)
                for term, sums in self.by_span.items()
            },
            _to_go(np.stack([np.pad(each, ((0, 0), (0, rows - each.shape[1]))) for each in to_go], axis=2)),
            {
                weighting: tuple(map(Moments.merged, moments, other.weighted_moments[weighting]))
                for weighting, moments in self.weighted_moments.items()
            },
            self.weighted_returns.merged(other.weighted_returns),
            self.histogram + other.histogram,
            self.clipped + other.clipped,
        )


class PerEpisode(NamedTuple):
    """Plain figures of each episode, for the checks. The last three are `[targets, episodes]`."""

    returns: Array  # As logged, discounted.
    sizes: Array  # The same sum of the rewards' absolute values.
    per_decision: Array  # The same sum of the weighted rewards.
    last_weights: Array
    # The mean weight of its rewards. An episode with none has what one at its last step would have.
    reward_weights: Array


def merge_sums(ours: Sequence[PolicySums], theirs: Sequence[PolicySums]) -> list[PolicySums]:
    """Policy by policy. A side that has seen no episode is an empty list."""
    if not ours or not theirs:
        return list(ours or theirs)
    return [left.merged(right) for left, right in zip(ours, theirs, strict=True)]


def accumulate(
    keys: Array | None,
    lengths: Array,
    logged_rewards: Array,
    targets: Sequence[Target],
    gamma: float,
    needs: Needs,
    clip: float | None = None,
) -> tuple[list[PolicySums], PerEpisode]:
    """The sums of each target over whole episodes that lie end to end, and each episode's own figures.

    `keys`, one uint64 per episode, decide the bootstrap's counts, which all targets share. Episodes with the
    same key are resampled together. With None there are no replicates, so the sums give values but no
    intervals. `clip` is the most that a weight, the product of the ratios so far, counts for.
    """
    columns = [logged_rewards, *(part for each in targets for part in (each.log_ratios, each.q, each.v))]
    rows_agree = all(column is None or column.shape == (lengths.sum(),) for column in columns)
    if not rows_agree or (keys is not None and keys.shape != lengths.shape):
        raise ValueError("expected one key per episode and one value per row.")
    sums: list[PolicySums] = []
    each = PerEpisode(*np.empty((2, len(lengths))), *np.empty((3, len(targets), len(lengths))))
    one_sign = not logged_rewards.min() < 0 < logged_rewards.max()
    for block in blocks(lengths):
        counts = np.ones((len(block.episodes), 1)) if keys is None else sample_counts(keys[block.episodes])
        logged, found = block.matrix(logged_rewards), []
        returns = discounted_returns(logged, gamma)
        each.returns[block.episodes] = returns.plain()
        sizes = np.abs((returns if one_sign else discounted_returns(np.abs(logged), gamma)).plain())
        each.sizes[block.episodes] = sizes
        for position, target in enumerate(targets):
            weighted = WeightedBlock(block, logged, returns, target, gamma, clip)
            found.append(_sum_block(weighted, counts, needs))
            figures = _episode_figures(weighted, block, lengths, sizes, one_sign)
            for column, values in zip(each[2:], figures, strict=True):
                column[position, block.episodes] = values
        sums = merge_sums(sums, found)
    return sums, each


def _to_go(parts: Array) -> Array:
    """The least of the first matrix's rows, the greatest of the second's and the sums of the third's."""
    return np.stack([parts[0].min(axis=1), parts[1].max(axis=1), parts[2].sum(axis=1)])


def _sum_block(block: WeightedBlock, counts: Array, needs: Needs) -> PolicySums:
    is_discounted = block.gamma < 1
    weightings = [LAST, AVERAGE] if is_discounted else [LAST]
    # The diagnostics need all but the last of these, whatever the estimators.
    terms = list(dict.fromkeys([one, logged_return, baseline, *itertools.chain(*weightings), *needs.terms]))
    logs, factors = (np.stack(part) for part in zip(*(term(block) for term in terms), strict=True))
    # Replicates by step are most of the work, so they are kept only for an estimator that needs them.
    resampled = [None, *needs.step_terms] if needs.step_terms else []
    totals, *by_span = ScaledSums.of_each([rescaled(logs, factors), *map(block.by_span, resampled)], counts)
    to_go = block.returns_to_go() if is_discounted else np.zeros((0, block.size))
    log_final = block.log_weights[-1]
    return PolicySums(
        gamma=block.gamma,
        totals=totals,
        moments=dict(zip(terms, Moments.of_rows(logs, factors), strict=True)),
        weights=ScaledSums.of(*block.weights),
        squared_weights=block.squares_by_step(),
        by_step={term: ScaledSums.of(*block.by_step(term)) for term in needs.step_terms},
        by_span=dict(zip(resampled, by_span, strict=True)),
        to_go=_to_go(np.broadcast_to(to_go, (3, *to_go.shape))),
        weighted_moments={
            each: tuple(Moments.of(*block.returns, power * each.weight(block).logs) for power in (2, 3))
            for each in weightings
        },
        weighted_returns=Extremes.of(*weighted_return(block)),
        histogram=np.bincount(
            np.searchsorted(LOG_WEIGHT_EDGES, log_final), minlength=len(LOG_WEIGHT_EDGES) + 1
        ),
        clipped=block.clipped,
    )


def _reward_sizes(block: WeightedBlock) -> Array:
    return np.abs(block.rewards)


def _episode_figures(
    weighted: WeightedBlock, block: EpisodeBlock, lengths: Array, sizes: Array, one_sign: bool
) -> tuple[Array, Array, Array]:
    per_decision, last = weighted.by_episode(rewards).plain(), weight(weighted).plain()
    weighted_sizes = np.abs(per_decision) if one_sign else weighted.by_episode(_reward_sizes).plain()
    unrewarded = 1 + weighted.gamma ** first_steps(lengths[block.episodes] - 1) * (last - 1)
    with np.errstate(over="ignore"):
        means = np.divide(weighted_sizes, sizes, out=unrewarded, where=sizes > 0)
    return per_decision, last, np.minimum(means, 1e20)
