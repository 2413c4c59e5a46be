"""The reasons to doubt an estimate, in plain words. docs/verdicts.md gives the rules."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rollbeam.errors import option
from rollbeam.estimators.accumulator import PolicySums, baseline
from rollbeam.estimators.contrasts import Side
from rollbeam.estimators.diagnostics import (
    ESS_SLACK,
    HOPELESS_ESS,
    HOPELESS_LOG_MEAN,
    LOW_ESS,
    NEGLIGIBLE_GAP,
    StepWeights,
    WeightStats,
    first_step_without_weight,
    format_log,
    shift_from_unseen_weights,
    skewness_of_mean,
    weights_at,
    weights_by_step,
)
from rollbeam.estimators.estimates import Estimate
from rollbeam.estimators.intervals import Samples
from rollbeam.estimators.logspace import Moments
from rollbeam.estimators.registry import Estimator
from rollbeam.evaluation.audit import Support
from rollbeam.evaluation.clusters import FEWEST_CLUSTERS
from rollbeam.evaluation.flaws import LARGEST_SHIFT

USABLE, ROUGH, UNUSABLE = "usable", "rough", "unusable"
UNSEEN_WEIGHTS = (
    "It depends on rare episodes with large weights, and the logs may hold too few of them, so the "
    "truth may lie outside the interval. Log more episodes, or use a logging policy closer to this one."
)

CLOSER = "Log more episodes, or use a logging policy closer to this one."

FEWEST_REWARDS, _WELL_SPREAD_REWARDS = 10, 30  # On each side of a difference.
_HOPELESS_MISSING = 0.1
_MODEL_HOPELESS_MISSING = 0.5
_SLIGHT_SKEWNESS, _LARGEST_SKEWNESS = 0.08, 0.25
_LONGER_EPISODES = 100
_ROOM = 2  # A log that only just meets a rule on average would fail it half the time.


class Doubt(NamedTuple):
    """A reason why an estimate is not usable. If more data would lift it, `more` says how many times more."""

    cause: str
    more: float | None = None
    status: str = ROUGH
    remedy: str = ""
    blocks_all: bool = False  # No other estimator or option would get round it.

    @property
    def reason(self) -> str:
        return f"{self.cause} {self.remedy}".strip()


class MarkovChecks(NamedTuple):
    """What a Markov model's value of one policy is judged by. With any doubt, it has no interval."""

    doubts: list[Doubt]
    bias: float  # How far missing data or a bad fit could move it.
    errors: Moments  # Of the single steps' errors of value.
    error_range: tuple[float, float]
    is_partial: bool  # It rests on a sample of the episodes, which more of them would not enlarge.
    report: dict[str, Any]


@dataclass(frozen=True)
class Evidence:
    """The facts that one policy's estimates are judged by."""

    sums: PolicySums
    gamma: float
    support: Support
    mean_length: float
    longest: int
    reward_range: tuple[float, float]
    model: Mapping[str, Any] | None  # The report of a fitted Q function.
    bootstraps: bool  # Some rewards are the model's values.
    caveats: tuple[str, ...]  # About the data, so true of every estimate.
    open_shift: float  # How far the open episodes that were left out could move it.
    unweighted: tuple[tuple[str, ...], float]  # Those two, for an estimate that weights no whole episode.
    markov: MarkovChecks | None = None

    def for_markov(self, sums: PolicySums, checks: MarkovChecks) -> "Evidence":
        """The evidence for a Markov estimator, which has sums of its own."""
        caveats, shift = self.unweighted
        return replace(self, sums=sums, model=None, caveats=caveats, open_shift=shift, markov=checks)

    def is_possible(self, value: float) -> bool:
        """Whether the logged rewards could add up to it, with room for noise and for longer episodes."""
        steps = 1 / (1 - self.gamma) if self.gamma < 1 else _LONGER_EPISODES * self.longest
        low, high = self.reward_range
        return (2 * low - high) * steps <= value <= (2 * high - low) * steps

    @property
    def missing_per_episode(self) -> float:
        return -math.expm1(self.mean_length * math.log1p(-min(self.support.missing, 1 - 1e-12)))

    def weights_behind(self, estimator: Estimator) -> StepWeights:
        return (
            weights_by_step(self.sums)
            if estimator.weights == "every"
            else StepWeights([weights_at(self.sums)])
        )

    def unseen_shift(self, estimator: Estimator, samples: Samples) -> float:
        """In standard errors, how far the large weights that the log lacks could move these samples."""
        return shift_from_unseen_weights(samples, self.sums, self.weights_behind(estimator).weighting)


def weightiest(doubts: Sequence[Doubt]) -> Doubt | None:
    return next((doubt for doubt in doubts if doubt.status == UNUSABLE), doubts[0] if doubts else None)


def verdict_of(doubts: Sequence[Doubt]) -> dict[str, Any]:
    """The status that the doubts leave, and the weightiest of them."""
    first = weightiest(doubts)
    return {"status": first.status, "reason": first.reason} if first else {"status": USABLE, "reason": None}


def weight_warnings(sums: PolicySums, support: Support) -> list[str]:
    if (step := first_step_without_weight(sums)) is not None:
        return [_no_weight(step).reason]
    weights = weights_at(sums)
    warnings = [_low_ess(weights, sums).reason] if weights.ess < LOW_ESS - ESS_SLACK else []
    return [*warnings, _far_mean(weights, support).reason] if weights.mean_is_far_from_one else warnings


def refusals(estimator: Estimator, entry: Mapping[str, Any], evidence: Evidence) -> Iterator[Doubt]:
    """Why the data cannot answer with this estimator, if it cannot."""
    model, support = evidence.model, evidence.support
    if model and not model["converged"] and (estimator.model == "trusted" or evidence.bootstraps):
        yield Doubt(f"The model cannot be trusted. {model['problem']}")
    if estimator.weights is None:
        yield from (
            each for each in (evidence.markov.doubts if evidence.markov else ()) if each.status == UNUSABLE
        )
        unseen = (model or {}).get("unseen") or 0.0
        if unseen > _HOPELESS_MISSING or support.missing > _MODEL_HOPELESS_MISSING:
            yield _uncovered(support, max(unseen, support.missing))
    else:
        behind, hopeless = (
            evidence.weights_behind(estimator).stats,
            evidence.missing_per_episode > _HOPELESS_MISSING,
        )
        if hopeless and (support.ruled_out > support.missing / 2 or support.is_constant):
            yield _uncovered(support, support.missing)
        if not behind[0].ess:
            yield _no_weight(first_step_without_weight(evidence.sums))
        elif behind[-1].ess < HOPELESS_ESS - ESS_SLACK:
            yield _low_ess(behind[-1], evidence.sums)
        if hopeless:
            yield _uncovered(support, support.missing)
        yield from (_far_mean(each, support) for each in behind if abs(each.log_mean) > HOPELESS_LOG_MEAN)
    if entry["value"] is None:
        yield Doubt(entry["reason"])
    elif (estimator.model or estimator.markov or evidence.bootstraps) and not evidence.is_possible(
        entry["value"]
    ):
        yield Doubt("The logged rewards cannot add up to this value, so the model is wrong.")


def shared_doubts(estimate: Estimate, entry: Mapping[str, Any], evidence: Evidence) -> Iterator[Doubt]:
    """The doubts about a value that also hold for every difference from it."""
    estimator, sums, support = estimate.estimator, evidence.sums, evidence.support
    if estimator.caveat:
        yield Doubt(estimator.caveat)
    behind = evidence.weights_behind(estimator).stats
    yield from evidence.markov.doubts if evidence.markov else ()
    if estimator.weights and behind[-1].ess < LOW_ESS - ESS_SLACK:
        yield _low_ess(behind[-1], sums)
    yield from map(Doubt, evidence.caveats)
    if sums.clipped:
        yield Doubt(
            f"Weights were clipped in {sums.clipped:,} of {sums.episodes:,} episodes, which biases it."
        )
    if evidence.missing_per_episode > min(NEGLIGIBLE_GAP, 0.25 / math.sqrt(max(behind[-1].ess, 1.0))):
        yield _uncovered(support, support.missing)
    yield from (_far_mean(each, support) for each in behind if each.mean_is_far_from_one)
    if support.certain_gap * evidence.mean_length > NEGLIGIBLE_GAP or support.surplus:
        found = f"{support.mean_ratio:.4g} and not 1" if support.certain_gap > 0 else support.surplus
        yield _constant_factor(support) or Doubt(
            f"A step's ratio averages {found}, so a log-probability is wrong."
        )
    if evidence.bootstraps:
        yield Doubt("The model values what follows each truncation, and the interval leaves out its error.")
    if entry["low"] is None:
        yield Doubt(entry["reason"])
        return
    if evidence.open_shift > LARGEST_SHIFT * estimate.samples.error:
        yield Doubt(
            f"The open episodes that were left out could move it by about {evidence.open_shift:.2g}"
            f"{', given their weights' * (not evidence.markov)}. Evaluate again when they have ended."
        )
    skews = [measure(sums) for measure in estimator.skewness]
    if None in skews or skewness_of_mean(baseline, sums) is None:
        yield Doubt("Every episode gave the same result, so a rare other one may not have been seen yet.")
    is_skewed = bool(estimator.weights and skews) and abs(skews[0] or 0.0) > _SLIGHT_SKEWNESS
    if is_skewed and abs(evidence.unseen_shift(estimator, estimate.samples)) > LARGEST_SHIFT:
        yield Doubt(UNSEEN_WEIGHTS, _ROOM**2)


def skewness_doubts(estimate: Estimate) -> list[Doubt]:
    skew = max((abs(measure(estimate.sums) or 0.0) for measure in estimate.estimator.skewness), default=0.0)
    reason = "A few episodes, with rare rewards or large weights, make most of its variance. Log more."
    return [Doubt(reason, _ROOM * (skew / _LARGEST_SKEWNESS) ** 2)] if skew > _LARGEST_SKEWNESS else []


def difference_doubts(sides: Sequence[Side], clusters: float, skewness: Sequence[Doubt]) -> list[Doubt]:
    """The doubts about a gain or a lead.

    They come from the episodes in which the policies differ, and from the values' skewness.
    """
    if not any(side.weight for side in sides):
        return []
    weakest = min(sides, key=lambda side: max(side.rewards, side.expected))
    if (count := max(weakest.rewards, weakest.expected)) < FEWEST_REWARDS:
        reason = (
            f"It rests on too few rewards where the policies differ: in effect {weakest.rewards:.0f} on one "
            f"side, where {FEWEST_REWARDS} are needed. Log more episodes, or explore more there."
        )
        # With no such episode at all, the rule of three says only that they are rare.
        return [Doubt(reason, _ROOM * FEWEST_REWARDS / max(count, 0.1))]
    if clusters < FEWEST_CLUSTERS:
        reason = f"The policies differ in only {clusters:.1f} effective clusters. Log more of them."
        return [Doubt(reason, _ROOM * FEWEST_CLUSTERS / clusters)]
    return [] if min(side.rewards for side in sides) >= _WELL_SPREAD_REWARDS else list(skewness)


def drift_doubt(what: str) -> Doubt:
    return Doubt(
        f"The {what} drifts over the log's time, so its average may not hold today. Select the recent "
        f"episodes with {option('where')} on start_time."
    )


def _no_weight(step: int | None) -> Doubt:
    return Doubt(
        f"Every episode has weight 0 from step {step} on: each holds an "
        "action that this policy never takes, so the weights say nothing about its later rewards.",
        remedy="Evaluate a stochastic version of it, or log episodes with a policy closer to it.",
    )


def _low_ess(weights: WeightStats, sums: PolicySums) -> Doubt:
    when = "" if math.isclose(weights.ess, weights_at(sums).ess) else " at the worst step"
    when = " over the discounted steps" if weights.is_average else when
    is_small = weights.ess > weights.episodes / 2
    return Doubt(
        f"The effective sample size is only {weights.ess:.1f} of {weights.episodes:,} episodes{when}, and "
        f"one episode carries {weights.largest_share:.0%} of the weight.",
        _ROOM * LOW_ESS / weights.ess,
        remedy="Log more episodes." if is_small else CLOSER,
        blocks_all=is_small,
    )


def _constant_factor(support: Support) -> Doubt | None:
    if not support.certain_gap or support.ruled_out > abs(support.certain_gap) / 2:
        return None
    if support.is_constant:
        cause = (
            f"Every step has the same ratio, {support.mean_ratio:.4g}: the two policies differ by a constant "
            "factor, as when the actions were rescaled for one of them."
        )
    elif support.is_density:
        cause = (
            f"A step's ratio averages {support.mean_ratio:.4g} and not 1. Densities are off by such a "
            "constant factor when the actions were rescaled for one policy."
            + " Otherwise this policy takes actions that the logs never or hardly ever show."
            * (support.certain_gap < 0)
        )
    else:
        return None
    return Doubt(
        cause, remedy="Give both log-probabilities for the same variable, in the same units.", blocks_all=True
    )


def _far_mean(weights: WeightStats, support: Support) -> Doubt:
    doubt = _constant_factor(support) or Doubt(
        "Either the episodes are too few, this policy takes actions that the logging policy never does, or "
        "action_logp is wrong.",
        remedy=CLOSER,
    )
    return doubt._replace(
        cause=f"The mean weight is {format_log(weights.log_mean)} and should be near 1. {doubt.cause}"
    )


def _uncovered(support: Support, share: float) -> Doubt:
    remedy = "Log episodes with a policy that explores them."
    if support.has_mask:
        remedy = (
            "If the logged action mask bars them, make the policy obey it: give it the mask in obs, under "
            "the key action_mask. Otherwise log episodes with a policy that explores them."
        )
    cause = (
        f"About {100 * share:.2g}% of this policy's actions are ones that the logs never or hardly ever show "
        "in that state, unless action_logp is wrong."
    )
    return _constant_factor(support) or Doubt(cause.replace("1e+02%", "100%"), remedy=remedy, blocks_all=True)
