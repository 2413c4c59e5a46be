"""From the diagnostics to plain advice. docs/evaluation.md gives the rules and how often they hold."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rollbeam.estimators.accumulator import PolicySums
from rollbeam.estimators.diagnostics import (
    NEGLIGIBLE_GAP,
    Weights,
    first_step_without_weight,
    format_log,
    skewness,
    weights_at,
    weights_behind,
)
from rollbeam.estimators.formulas import MODEL_ESTIMATORS
from rollbeam.estimators.support import Support
from rollbeam.estimators.unseen import shift_from_unseen_weights

USABLE, ROUGH, UNUSABLE = "usable", "rough", "unusable"
UNSEEN_WEIGHTS = (
    "It depends on rare episodes with large weights, and the logs may hold too few of them, so the "
    "truth may lie outside the interval. Log more episodes, or use a logging policy closer to this one."
)

LOW_ESS, HOPELESS_ESS = 100, 20
_HOPELESS_LOG_MEAN = math.log(2)
_HOPELESS_MISSING = 0.1
_MODEL_HOPELESS_MISSING = 0.5
_LARGEST_SKEWNESS = 0.25
_LARGEST_SHIFT = 0.5  # Standard errors.
_LONGER_EPISODES = 100
_SLACK = 0.05  # An ESS of 100 may be computed as 99.99999.
# Least error first.
_PREFERENCE = ("wdr", "magic", "dr", "wpdis", "wis", "pdis", "is", "dm")
_ROUGH_PREFERENCE = ("magic", "wdr", "wpdis", "wis", "dm", "dr", "pdis", "is")


@dataclass(frozen=True)
class Evidence:
    """What is known about one policy's estimates."""

    sums: PolicySums
    gamma: float
    support: Support
    reward_range: tuple[float, float]
    model: Mapping[str, Any] | None  # The report of a fitted Q function.
    bootstraps: bool  # Some rewards are the model's values.
    caveats: tuple[str, ...]  # About the data, so true of every estimate.

    def is_possible(self, value: float) -> bool:
        """Whether the logged rewards could add up to it, with room for noise and for longer episodes."""
        steps = 1 / (1 - self.gamma) if self.gamma < 1 else _LONGER_EPISODES * len(self.sums.weights)
        low, high = self.reward_range
        return (2 * low - high) * steps <= value <= (2 * high - low) * steps

    @property
    def missing_per_episode(self) -> float:
        return -math.expm1(
            self.support.steps / self.sums.episodes * math.log1p(-min(self.support.missing, 1 - 1e-12))
        )


def judge(estimator: str, entry: Mapping[str, Any], evidence: Evidence) -> dict[str, Any]:
    """The status of one estimate, and the weightiest reason why it is not usable."""
    for status, reasons in ((UNUSABLE, _refusals), (ROUGH, _doubts)):
        if reason := next(reasons(estimator, entry, evidence), None):
            return {"status": status, "reason": reason}
    return {"status": USABLE, "reason": None}


def recommend(estimates: Mapping[str, Mapping[str, Any]], *, can_fit: bool) -> dict[str, Any]:
    """Which of a policy's judged estimates to use, or why none. With `can_fit`, a model could be added."""
    verdicts = {key: entry["verdict"] for key, entry in estimates.items()}
    for key in _PREFERENCE:
        if key in verdicts and verdicts[key]["status"] == USABLE:
            return {"status": USABLE, "estimator": key, "text": f"Use {key.upper()} and its interval."}
    for key in _ROUGH_PREFERENCE:
        if key in verdicts and verdicts[key]["status"] == ROUGH:
            advice = f"Take {key.upper()} as a rough guide, and do not rely on its interval."
            return {"status": ROUGH, "estimator": key, "text": f"{advice} {verdicts[key]['reason']}"}
    first = next(key for key in ("wpdis", *_PREFERENCE) if key in verdicts)
    reasons = dict.fromkeys(verdicts[key]["reason"] for key in (first, "dm") if key in verdicts)
    offer = " A fitted model may give a rough answer: add --estimators all." if can_fit else ""
    return {
        "status": UNUSABLE,
        "estimator": None,
        "text": f"The data cannot answer. {' '.join(reasons)}{offer}",
    }


def weight_warnings(sums: PolicySums) -> list[str]:
    if (step := first_step_without_weight(sums)) is not None:
        return [_no_weight(step)]
    weights = weights_at(sums)
    warnings = [_low_ess(weights, sums)] if weights.ess < LOW_ESS - _SLACK else []
    return [*warnings, _far_mean(weights)] if weights.mean_is_far_from_one else warnings


def _refusals(estimator: str, entry: Mapping[str, Any], evidence: Evidence) -> Iterator[str]:
    model = evidence.model
    if model and not model["converged"] and (estimator in ("dm", "magic") or evidence.bootstraps):
        yield f"The model cannot be trusted. {model['problem']}"
    if estimator == "dm":
        unseen = (model or {}).get("unseen") or 0.0
        if unseen > _HOPELESS_MISSING or evidence.support.missing > _MODEL_HOPELESS_MISSING:
            yield _uncovered(max(unseen, evidence.support.missing))
    else:
        behind = weights_behind(estimator, evidence.sums, evidence.gamma)
        if evidence.missing_per_episode > _HOPELESS_MISSING and evidence.support.ruled_out:
            yield _uncovered(evidence.support.missing)
        if not behind[0].ess:
            yield _no_weight(first_step_without_weight(evidence.sums))
        if behind[-1].ess < HOPELESS_ESS - _SLACK:
            yield _low_ess(behind[-1], evidence.sums)
        if evidence.missing_per_episode > _HOPELESS_MISSING:
            yield _uncovered(evidence.support.missing)
        yield from (_far_mean(weights) for weights in behind if abs(weights.log_mean) > _HOPELESS_LOG_MEAN)
    if entry["value"] is None:
        yield entry["reason"]
    elif (estimator in MODEL_ESTIMATORS or evidence.bootstraps) and not evidence.is_possible(entry["value"]):
        yield "The logged rewards cannot add up to this value, so the model is wrong."


def _doubts(estimator: str, entry: Mapping[str, Any], evidence: Evidence) -> Iterator[str]:
    if estimator == "dm":
        yield "It is only as good as the model, whose error the interval leaves out."
    sums, support = evidence.sums, evidence.support
    behind = weights_behind(estimator, sums, evidence.gamma)
    if behind[-1].ess < LOW_ESS - _SLACK:
        yield _low_ess(behind[-1], evidence.sums)
    yield from evidence.caveats
    if sums.clipped:
        yield f"Weights were clipped in {sums.clipped:,} of {sums.episodes:,} episodes, which biases it."
    if evidence.missing_per_episode > min(NEGLIGIBLE_GAP, 0.25 / math.sqrt(behind[-1].ess)):
        yield _uncovered(support.missing)
    yield from (_far_mean(weights) for weights in behind if weights.mean_is_far_from_one)
    if support.certain_gap * support.steps / sums.episodes > NEGLIGIBLE_GAP:
        yield f"A step's ratio averages {support.mean_ratio:.4g} and not 1, so a log-probability is wrong."
    if evidence.bootstraps:
        yield "The model values what follows each truncation, and the interval leaves out its error."
    if entry["low"] is None:
        yield entry["reason"]
        return
    # A model's residuals can look even while the few episodes that correct it are still to come.
    skews = [skewness(key, sums) for key in (estimator, *(["wis"] * (estimator in MODEL_ESTIMATORS)))]
    if None in skews:
        yield "Every episode gave the same result, so a rare other one may not have been seen yet."
    if any(abs(skew or 0.0) > _LARGEST_SKEWNESS for skew in skews):
        yield "A few episodes, with rare rewards or large weights, make most of its variance. Log more."
    # Last, so the coverage benchmark can tell which estimates this rule alone makes rough.
    if shift_from_unseen_weights(estimator, sums, evidence.gamma) > _LARGEST_SHIFT:
        yield UNSEEN_WEIGHTS


def _no_weight(step: int | None) -> str:
    return (
        f"Every episode has weight 0 from step {step} on: each holds an "
        "action that this policy never takes, so the data says nothing about its later rewards. "
        "Evaluate a stochastic version of it, or log episodes with a policy closer to it."
    )


def _low_ess(weights: Weights, sums: PolicySums) -> str:
    when = "" if math.isclose(weights.ess, weights_at(sums).ess) else " at the worst step"
    remedy = "" if weights.ess > weights.episodes / 2 else ", or use a logging policy closer to this one"
    return (
        f"The effective sample size is only {weights.ess:.1f} of {weights.episodes:,} episodes{when}, and "
        f"one episode carries {weights.largest_share:.0%} of the weight. Log more episodes{remedy}."
    )


def _far_mean(weights: Weights) -> str:
    return (
        f"The mean weight is {format_log(weights.log_mean)} and should be near 1. Either the episodes are "
        "too few, this policy takes actions that the logging policy never does, or action_logp is wrong."
    )


def _uncovered(share: float) -> str:
    return (
        f"About {100 * share:.2g}% of this policy's actions are ones that the logs never or hardly ever show "
        "in that state, unless action_logp is wrong. Log episodes with a policy that explores them."
    ).replace("1e+02%", "100%")
