"""One policy's part of the result."""

import math
from typing import Any

import numpy as np

from rollbeam.estimators.accumulator import LOG_WEIGHT_EDGES, PolicySums, Total
from rollbeam.estimators.diagnostics import ess_by_step, weights_at
from rollbeam.estimators.estimates import estimate, mean_estimate, number
from rollbeam.estimators.formulas import total_ratio
from rollbeam.estimators.support import Support
from rollbeam.evaluation.candidates import Candidate, Column
from rollbeam.evaluation.options import EvaluationOptions
from rollbeam.evaluation.tally import Likelihood, Tally
from rollbeam.evaluation.verdicts import Evidence, judge, recommend, weight_warnings

Json = dict[str, Any]

_WEIGHT_KEYS = (
    "ess", "mean_weight", "largest_weight_share", "clipped_episodes", "support", "weighted_return",
    "ess_by_step", "weight_histogram",
)  # fmt: skip
# Every step up to 100, then two digits: 109, 119, ... 999, 1099, ...
_LISTED_STEPS = np.concatenate(
    [np.arange(100), *(np.arange(11, 101) * 10**power - 1 for power in range(1, 9))]
)


def policy_result(
    position: int, tally: Tally, options: EvaluationOptions, likelihood: Likelihood, caveats: tuple[str, ...]
) -> Json:
    candidate, summary = options.candidates[position], tally.summary
    model = tally.models.value_reports[position] if tally.models and options.fqe else None
    finite = likelihood.steps and not likelihood.impossible
    result: Json = {
        "name": candidate.name,
        "hash": tally.policy_hashes[position],
        "verdict": None,
        "estimates": {},
        "nll": {
            "value": -likelihood.log_sum / likelihood.steps + 0.0 if finite else None,
            "steps": likelihood.steps,
            "impossible_steps": likelihood.impossible,
        },
        "model": model,
        **dict.fromkeys(_WEIGHT_KEYS),
        "warnings": [model["problem"]] if model and model["problem"] else [],
    }
    if not options.estimators:
        return result
    sums, support = summary.sums[position], summary.supports[position]
    bootstraps = options.truncation == "bootstrap" and bool(summary.truncated)
    rewards = summary.rewards_from, summary.rewards_to
    evidence = Evidence(sums, options.gamma, support, rewards, model, bootstraps, caveats)
    for key in options.estimators:
        entry = estimate(key, sums, options.gamma, _term_range(key, tally, options))
        result["estimates"][key] = entry | {"verdict": judge(key, entry, evidence)}
    can_fit = not (options.fqe or candidate.q_column or isinstance(candidate.source, Column))
    result["verdict"] = recommend(result["estimates"], can_fit=can_fit)
    if options.truncation == "bootstrap":
        result["baseline"] = mean_estimate(sums, Total.BASELINE)
    if options.uses_weights:
        result |= _weight_figures(sums, support)
        result["warnings"] += weight_warnings(sums)
        if _lacks_its_logarithm(candidate, likelihood, support):
            result["warnings"].append(
                "Its column is read as logarithms, but looks like probabilities. If it is, write prob: in "
                "place of column:."
            )
    return result


def _lacks_its_logarithm(candidate: Candidate, likelihood: Likelihood, support: Support) -> bool:
    """A log-density may be above 0 too, but its ratios then still average 1."""
    is_log = isinstance(candidate.source, Column) and candidate.source.is_log
    return is_log and 0 < likelihood.log_sum <= likelihood.steps and support.certain_gap > 0


def _term_range(estimator: str, tally: Tally, options: EvaluationOptions) -> float | None:
    """The width that holds every episode's term, if the options promise one."""
    # With rewards of one sign, each weighted apart, the sum is bounded as the weighted return is.
    one_sign = not (tally.summary.rewards_from and tally.summary.rewards_to)
    bounded = estimator == "is" or (estimator == "pdis" and one_sign)
    if not (bounded and options.clip_weights and options.return_range):
        return None
    low, high = options.return_range
    return options.clip_weights * (max(high, 0.0) - min(low, 0.0))


def _weight_figures(sums: PolicySums, support: Support) -> Json:
    weights, sizes, mean = weights_at(sums), ess_by_step(sums), total_ratio(sums, Total.WEIGHTED_RETURN)
    error = mean_estimate(sums, Total.WEIGHT).get("standard_error")
    steps = np.append(_LISTED_STEPS[len(sizes) - 1 > _LISTED_STEPS], len(sizes) - 1)
    edges = [0.0, *map(math.exp, LOG_WEIGHT_EDGES[1:]), None]
    zero, *counts = sums.histogram.tolist()
    return {
        "ess": weights.ess,
        "mean_weight": number(weights.log_mean) | ({"standard_error": error} if error else {}),
        "largest_weight_share": weights.largest_share,
        "clipped_episodes": sums.clipped,
        "support": {"mean_ratio": support.mean_ratio, "missing": support.missing},
        "weighted_return": {
            "mean": number(mean.scale, float(mean.values[0])),
            "min": number(*sums.weighted_returns.least),
            "max": number(*sums.weighted_returns.greatest),
        },
        "ess_by_step": {"steps": steps.tolist(), "ess": sizes[steps].tolist()},
        "weight_histogram": {
            "zero": zero,
            "bins": [
                {"low": edges[n], "high": edges[n + 1], "episodes": count}
                for n, count in enumerate(counts)
                if count
            ],
        },
    }
