"""Estimates as strict JSON: a number and its intervals, or null and the reason."""

import math
import sys
from typing import Any

import numpy as np

from rollbeam.estimators.accumulator import LONGEST_RESAMPLED_EPISODE, PolicySums, Total
from rollbeam.estimators.bootstrap import REPLICATES, TAIL, percentile_interval
from rollbeam.estimators.closed_form import empirical_bernstein, student_t
from rollbeam.estimators.diagnostics import first_step_without_weight
from rollbeam.estimators.formulas import MEAN_OF, Samples, partial_returns, samples_of, total_ratio
from rollbeam.estimators.magic import blend

FEWEST_EPISODES_FOR_INTERVAL = 10
TOO_FEW_EPISODES = f"An interval needs {FEWEST_EPISODES_FOR_INTERVAL} episodes or more."
_LOG_SMALLEST, _LOG_LARGEST = math.log(sys.float_info.min), math.log(sys.float_info.max)


def number(scale: float, factor: float = 1.0) -> dict[str, Any]:
    """`exp(scale) * factor` as `value`, which outside float64's range is null beside `sign` and `log_abs`."""
    if factor == 0 or scale == -math.inf:
        return {"value": 0.0}
    log_abs = scale + math.log(abs(factor))
    if not _LOG_SMALLEST < log_abs < _LOG_LARGEST:
        return {"value": None, "sign": 1 if factor > 0 else -1, "log_abs": log_abs}
    if _LOG_SMALLEST < scale < _LOG_LARGEST:
        return {"value": math.exp(scale) * factor}
    return {"value": math.copysign(math.exp(log_abs), factor)}


def mean_estimate(sums: PolicySums, total: Total, term_range: float | None = None) -> dict[str, Any]:
    """The mean of one term per episode. `term_range` is a width known beforehand to hold every term."""
    entry, count, moments = (
        with_interval(total_ratio(sums, total), sums.episodes),
        sums.episodes,
        sums.moments[total],
    )
    if count < 2:
        return entry
    error = entry["standard_error"] = number(moments.scale, math.sqrt(moments.second / (count - 1)))
    if entry["value"] is None or error["value"] is None:
        return entry
    widths = {"student_t": student_t(error["value"], count)}
    if term_range is not None:
        widths["bernstein"] = empirical_bernstein(error["value"], count, term_range)
    bounds = {
        name: {"low": entry["value"] - half, "high": entry["value"] + half} for name, half in widths.items()
    }
    return entry | {name: pair for name, pair in bounds.items() if all(map(math.isfinite, pair.values()))}


def estimate(
    estimator: str, sums: PolicySums, gamma: float, term_range: float | None = None
) -> dict[str, Any]:
    """With its `gain` over the logged episodes, from the same resamples."""
    samples, step = samples_of(estimator, sums, gamma), first_step_without_weight(sums)
    # With no weight left these formulas give 0, which would read as a confident answer.
    empty_sum = (estimator == "is" and step is not None) or (estimator == "pdis" and step == 0)
    if empty_sum or np.isnan(samples.values[0]):
        reason = f"Undefined: every episode has weight 0 from step {step} on."
        if estimator == "magic" and len(samples.values) == 1:
            reason = f"Undefined: it needs episodes of at most {LONGEST_RESAMPLED_EPISODE:,} steps."
        nothing = {"value": None, "low": None, "high": None, "reason": reason}
        return nothing | {"gain": nothing}
    if estimator in MEAN_OF:
        entry = mean_estimate(sums, MEAN_OF[estimator], term_range)
    else:
        entry = with_interval(samples, sums.episodes)
    entry["gain"] = with_interval(samples - total_ratio(sums, Total.BASELINE), sums.episodes)
    if estimator == "magic":
        steps, shares, _ = blend(partial_returns(sums, gamma)[1])
        entry["model_after"] = float(steps @ shares)
        # The resamples do not show the model's bias, which WDR is free of.
        unbiased = estimate("wdr", sums, gamma)
        widen(entry, unbiased)
        widen(entry["gain"], unbiased["gain"])
    return entry


def widen(entry: dict[str, Any], other: dict[str, Any]) -> None:
    """Make `entry`'s interval hold `other`'s."""
    if other["low"] is None:
        entry.update(low=None, high=None, reason=other["reason"])
    elif entry["low"] is not None:
        entry.update(low=min(entry["low"], other["low"]), high=max(entry["high"], other["high"]))


def with_interval(samples: Samples, episodes: int) -> dict[str, Any]:
    entry = {"value": None, "low": None, "high": None} | number(samples.scale, float(samples.values[0]))
    if entry["value"] is None:
        return entry | {"reason": "The value is outside float64's range."}
    if episodes < FEWEST_EPISODES_FOR_INTERVAL:
        return entry | {"reason": TOO_FEW_EPISODES}
    replicates = samples.values[1:]
    if not len(replicates):
        return entry | {"reason": f"No interval: an episode has over {LONGEST_RESAMPLED_EPISODE:,} steps."}
    defined = replicates[~np.isnan(replicates)]
    if empty := REPLICATES - len(defined):
        entry["empty_replicates"] = empty
    if empty > TAIL * REPLICATES:  # Enough to hide a whole tail.
        return entry | {"reason": f"No interval: {empty} of {REPLICATES} resamples have no weight."}
    low, high = (number(samples.scale, bound)["value"] for bound in percentile_interval(defined))
    if low is None or high is None:
        return entry | {"reason": "The interval is outside float64's range."}
    return entry | {"low": low, "high": high}
