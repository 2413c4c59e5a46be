"""Estimates as strict JSON: a number and its intervals, or null and the reason."""

import math
import sys
from typing import Any

import numpy as np

from rollbeam.estimators.accumulator import (
    REPLICATES,
    TAIL,
    PolicySums,
    baseline,
    percentile_interval,
)
from rollbeam.estimators.diagnostics import first_step_without_weight
from rollbeam.estimators.intervals import Samples, empirical_bernstein, t_quantile, total_ratio
from rollbeam.estimators.registry import Estimator
from rollbeam.estimators.weighting import Term

FEWEST_EPISODES_FOR_INTERVAL = 10
TOO_FEW_EPISODES = f"An interval needs {FEWEST_EPISODES_FOR_INTERVAL} episodes or more."
_LOG_SMALLEST, _LOG_LARGEST = math.log(sys.float_info.min), math.log(sys.float_info.max)


def number(scale: float, factor: float = 1.0) -> dict[str, Any]:
    """`exp(scale) * factor` as JSON. Outside float64's range, `value` is null beside `sign` and `log_abs`."""
    if factor == 0 or scale == -math.inf:
        return {"value": 0.0}
    log_abs = scale + math.log(abs(factor))
    if not _LOG_SMALLEST < log_abs < _LOG_LARGEST:
        return {"value": None, "sign": 1 if factor > 0 else -1, "log_abs": log_abs}
    if _LOG_SMALLEST < scale < _LOG_LARGEST:
        return {"value": math.exp(scale) * factor}
    return {"value": math.copysign(math.exp(log_abs), factor)}


def closed_forms(sums: PolicySums, term: Term, term_range: float | None = None) -> dict[str, Any]:
    """The standard error and intervals of the term's mean, for independent episodes.

    `term_range` is a width known beforehand to hold every term.
    """
    count, moments, mean = sums.episodes, sums.moments[term], total_ratio(sums, term)
    if count < 2:
        return {}
    error = number(moments.scale, math.sqrt(moments.second / (count - 1)))
    value, widths = number(mean.scale, float(mean.values[0]))["value"], {}
    if value is not None and error["value"] is not None:
        widths["student_t"] = t_quantile(count - 1) * error["value"]
        if term_range is not None:
            widths["bernstein"] = empirical_bernstein(error["value"], count, term_range)
    bounds = {name: {"low": value - half, "high": value + half} for name, half in widths.items()}
    finite = {name: pair for name, pair in bounds.items() if all(map(math.isfinite, pair.values()))}
    return {"standard_error": error, **finite}


class Estimate:
    """One estimator's samples of one policy's return, and of its gain over the logged episodes."""

    def __init__(self, estimator: Estimator, sums: PolicySums, gamma: float) -> None:
        self.estimator, self.sums = estimator, sums
        self.samples = estimator.samples(sums, gamma)
        self.gains = self.samples - total_ratio(sums, baseline)
        self.is_defined = not np.isnan(self.samples.values[0])

    def entry(self, samples: Samples) -> dict[str, Any]:
        """The estimate's JSON, for its own samples or for a difference from them."""
        if self.is_defined:
            return with_interval(samples, self.sums.episodes)
        step = first_step_without_weight(self.sums)
        reason = f"Undefined: every episode has weight 0 from step {step} on."
        if step is None:
            reason = "Undefined: too few resamples have any weight."
        return {"value": None, "low": None, "high": None, "reason": reason}


def with_interval(samples: Samples, episodes: int) -> dict[str, Any]:
    entry = {"value": None, "low": None, "high": None} | number(samples.scale, float(samples.values[0]))
    if entry["value"] is None:
        return entry | {"reason": "The value is outside float64's range."}
    if episodes < FEWEST_EPISODES_FOR_INTERVAL:
        return entry | {"reason": TOO_FEW_EPISODES}
    replicates = samples.values[1:]
    defined = replicates[~np.isnan(replicates)]
    if empty := REPLICATES - len(defined):
        entry["empty_replicates"] = empty
    if empty > TAIL * REPLICATES:  # Enough to hide a whole tail.
        return entry | {"reason": f"No interval: {empty} of {REPLICATES} resamples have no weight."}
    low, high = (number(samples.scale, bound)["value"] for bound in percentile_interval(defined))
    if low is None or high is None:
        return entry | {"reason": "The interval is outside float64's range."}
    return entry | {"low": low, "high": high}
