"""From whole, scored episodes to the sums that are kept of them."""

from dataclasses import dataclass

import numpy as np

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.estimators.accumulator import PolicySums, accumulate, merge_sums
from rollbeam.estimators.contrasts import Contrasts
from rollbeam.estimators.groups import RangeSums
from rollbeam.estimators.periods import PeriodSums
from rollbeam.estimators.registry import needs_of
from rollbeam.estimators.weighting import Target
from rollbeam.evaluation.censoring import Lifetimes
from rollbeam.evaluation.clusters import Clusters, group_keys
from rollbeam.evaluation.inputs import optional
from rollbeam.evaluation.logged import IdSample, grouped_returns
from rollbeam.evaluation.long_episodes import PLAIN_REWARDS, STEPS
from rollbeam.evaluation.options import EvaluationOptions
from rollbeam.evaluation.times import UNTIMED


@dataclass(frozen=True, eq=False)
class EstimatorSums:
    """The mergeable sums that the estimates and their verdicts are made from."""

    policies: list[PolicySums]
    contrasts: Contrasts
    periods: PeriodSums
    lifetimes: Lifetimes
    clusters: Clusters
    sessions: Clusters
    untimed: int  # Episodes whose time is there, but cannot be read.
    reward_range: tuple[float, float]  # The least reward or 0, and the greatest or 0.

    def merged(self, other: "EstimatorSums") -> "EstimatorSums":
        ends = *self.reward_range, *other.reward_range
        return EstimatorSums(
            merge_sums(self.policies, other.policies),
            self.contrasts.merged(other.contrasts),
            self.periods.merged(other.periods),
            self.lifetimes.merged(other.lifetimes),
            self.clusters.merged(other.clusters),
            self.sessions.merged(other.sessions),
            self.untimed + other.untimed,
            (min(ends), max(ends)),
        )


@dataclass(frozen=True, eq=False)
class Summary:
    """The mergeable summary of some whole episodes. `sums` is None if no estimator was chosen."""

    episodes: int
    truncated: int
    overall: RangeSums
    by_version: RangeSums
    ids: IdSample
    sums: EstimatorSums | None

    def merged(self, other: "Summary | None") -> "Summary":
        if other is None:
            return self
        return Summary(
            self.episodes + other.episodes,
            self.truncated + other.truncated,
            self.overall.merged(other.overall),
            self.by_version.merged(other.by_version),
            self.ids.merged(other.ids),
            self.sums and other.sums and self.sums.merged(other.sums),
        )


def summarise(scored: Episodes, options: EvaluationOptions) -> Summary:
    """Summarise `scored`, which has whole episodes or one that was shortened."""
    starts, keys = scored.offsets[:-1], hash_ids(scored.id_column, options.seed)
    is_shortened = STEPS in scored.columns
    lengths = np.add.reduceat(scored.column(STEPS), starts) if is_shortened else scored.lengths
    returns = np.add.reduceat(scored.column(PLAIN_REWARDS if is_shortened else "rewards"), starts)
    return Summary(
        episodes=len(scored),
        truncated=int((scored.truncated & ~scored.terminated).sum()),
        overall=grouped_returns(np.zeros(len(scored)), returns, lengths),
        by_version=grouped_returns(_at(scored, "weights_seq_no", starts), returns, lengths),
        ids=IdSample.of(keys),
        sums=_estimator_sums(scored, keys, lengths, options) if options.estimators else None,
    )


def _at(scored: Episodes, name: str, rows: Array) -> Array:
    return optional(scored, name)[rows] if name in scored.columns else np.full(len(rows), np.nan)


def _estimator_sums(
    scored: Episodes, keys: Array, lengths: Array, options: EvaluationOptions
) -> EstimatorSums:
    rewards, (columns, clusters) = scored.rewards, group_keys(scored, "cluster")
    keys = np.where(clusters, clusters, keys)
    targets = [_target(scored, position) for position in range(len(options.candidates))]
    settings = options.gamma, needs_of(options.estimators), options.clip_weights
    policies, each = accumulate(keys, scored.lengths, rewards, targets, *settings)
    if options.return_range:
        _check_range(scored, each.returns, *options.return_range)
    starts, ends = (_at(scored, "time", rows) for rows in (scored.offsets[:-1], scored.offsets[1:] - 1))
    return EstimatorSums(
        policies=policies,
        contrasts=Contrasts.of(each),
        periods=PeriodSums.of(starts, each),
        lifetimes=Lifetimes.of(lengths, each.returns, scored.truncated & ~scored.terminated, starts, ends),
        clusters=Clusters.of(columns, clusters, each.reward_weights),
        sessions=Clusters.of(*group_keys(scored, "session"), each.reward_weights[:0]),
        untimed=int(scored.steps[UNTIMED].take(scored.offsets[:-1]).true_count)
        if UNTIMED in scored.columns
        else 0,
        reward_range=(float(rewards.min(initial=0.0)), float(rewards.max(initial=0.0))),
    )


def _target(scored: Episodes, position: int) -> Target:
    def own(name: str) -> Array | None:
        return scored.column(f"{name}/{position}") if f"{name}/{position}" in scored.columns else None

    log_ratios, tails = own("ratio"), own("tail")
    return Target(
        np.zeros(scored.num_steps) if log_ratios is None else log_ratios,
        own("q"),
        own("v"),
        None if tails is None else tails[scored.offsets[1:] - 1],
    )


def _check_range(scored: Episodes, returns: Array, low: float, high: float) -> None:
    slack = 1e-9 * (high - low)
    if (outside := (returns < low - slack) | (returns > high + slack)).any():
        episode = int(outside.argmax())
        raise DataError(
            f"its discounted return is {returns[episode]:g}, outside the stated range of {low:g} to {high:g}",
            "Give a range that holds every possible return.",
            place=f"episode {scored.id_column[episode].as_py()}",
        )
