"""Estimates as strict JSON: a number and its interval, or null and the reason."""

import math
import sys
from typing import Any

import numpy as np

from rollbeam.estimators.accumulator import LONGEST_RESAMPLED_EPISODE, PolicySums, Total
from rollbeam.estimators.bootstrap import REPLICATES, TAIL, percentile_interval
from rollbeam.estimators.diagnostics import diagnose
from rollbeam.estimators.formulas import Samples, samples_of, total_ratio

FEWEST_EPISODES_FOR_INTERVAL = 10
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


def logged_return(sums: PolicySums) -> dict[str, Any]:
    """The mean discounted return of the episodes themselves."""
    return _with_interval(total_ratio(sums, Total.RETURN), diagnose(sums).episodes)


def estimate(estimator: str, sums: PolicySums, gamma: float) -> dict[str, Any]:
    samples, weights = samples_of(estimator, sums, gamma), diagnose(sums)
    step = weights.first_step_without_weight
    # With no weight left these formulas give 0, which would read as a confident answer.
    empty_sum = (estimator == "is" and step is not None) or (estimator == "pdis" and step == 0)
    if empty_sum or np.isnan(samples.values[0]):
        reason = f"Undefined: every episode has weight 0 from step {step} on."
        return {"value": None, "low": None, "high": None, "reason": reason}
    return _with_interval(samples, weights.episodes)


def _with_interval(samples: Samples, episodes: int) -> dict[str, Any]:
    entry = {"value": None, "low": None, "high": None} | number(samples.scale, float(samples.values[0]))
    if entry["value"] is None:
        return entry | {"reason": "The value is outside float64's range."}
    if episodes < FEWEST_EPISODES_FOR_INTERVAL:
        return entry | {"reason": f"An interval needs {FEWEST_EPISODES_FOR_INTERVAL} episodes or more."}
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
