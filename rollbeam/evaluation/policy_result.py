"""One policy's part of the result."""

import datetime
import math
from typing import Any

import numpy as np

from rollbeam.estimators.accumulator import LOG_WEIGHT_EDGES, PolicySums, baseline, weight, weighted_return
from rollbeam.estimators.blocks import first_steps
from rollbeam.estimators.diagnostics import ess_by_step, weights_at
from rollbeam.estimators.estimates import closed_forms, number, with_interval
from rollbeam.estimators.intervals import Reach, cluster_widening
from rollbeam.estimators.periods import Course
from rollbeam.estimators.registry import ESTIMATORS, Estimator
from rollbeam.estimators.samples import total_ratio
from rollbeam.estimators.weighting import Term
from rollbeam.evaluation.audit import Support
from rollbeam.evaluation.candidates import Candidate, ColumnPolicy
from rollbeam.evaluation.judging import Judged
from rollbeam.evaluation.options import EvaluationOptions
from rollbeam.evaluation.summarising import EstimatorSums
from rollbeam.evaluation.tally import Likelihood, Tally
from rollbeam.evaluation.times import is_calendar
from rollbeam.evaluation.verdicts import Evidence, recommend, weight_warnings

Json = dict[str, Any]

_WEIGHT_KEYS = (
    "ess", "mean_weight", "largest_weight_share", "clipped_episodes", "support", "weighted_return",
    "ess_by_step", "weight_histogram", "rarest_outcome",
)  # fmt: skip
_LAST_DATE = 1e10  # In seconds since 1970.
# Every step up to 100, then two digits: 109, 119, ... 999, 1099, ...
_LISTED_STEPS = np.concatenate(
    [np.arange(100), *(np.arange(11, 101) * 10**power - 1 for power in range(1, 9))]
)


def policy_result(position: int, tally: Tally, options: EvaluationOptions) -> Json:
    """The part of a policy's result that needs no estimator."""
    likelihood = tally.likelihoods.get(position, Likelihood())
    model = tally.models.value_reports[position] if tally.models and options.fqe else None
    finite = likelihood.steps and not likelihood.impossible
    return {
        "name": options.candidates[position].name,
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
        "periods": None,
        "warnings": [model["problem"]] if model and model["problem"] else [],
    }


def add_estimates(
    result: Json,
    position: int,
    tally: Tally,
    log: EstimatorSums,
    evidence: Evidence,
    options: EvaluationOptions,
) -> Judged | None:
    """Fill in a policy's `result`, and give its recommended estimate if it has one."""
    candidate, sums, support = options.candidates[position], evidence.sums, evidence.support
    judged = {
        key: Judged(ESTIMATORS[key], position, evidence, log, options.return_range)
        for key in options.estimators
    }
    can_fit = not (options.fqe or candidate.q_column or isinstance(candidate.source, ColumnPolicy))
    result["verdict"] = recommend(
        {key: each.value.value_json() for key, each in judged.items()}, can_fit=can_fit
    )
    if best := judged.get(result["verdict"]["estimator"]):
        best.bound()
        result["periods"] = _periods(best.gain_by_period())
    result["estimates"] = {key: _entry(each, log, options) for key, each in judged.items()}
    if options.truncation == "bootstrap":
        result["baseline"] = logged_mean(sums, baseline, log)
    if options.uses_weights:
        result |= _weight_figures(sums, support, evidence.longest)
        if best and best.estimate.estimator.weights:  # The rule of three.
            result["rarest_outcome"] = 3 / evidence.weights_behind(best.estimate.estimator)[-1].ess
        result["warnings"] += weight_warnings(sums, support)
        if _lacks_its_logarithm(candidate, tally.likelihoods[position], support):
            result["warnings"].append(
                "Its column is read as logarithms, but looks like probabilities. If it is, write prob: in "
                "place of column:."
            )
    return best


def logged_mean(sums: PolicySums, term: Term, log: EstimatorSums, term_range: float | None = None) -> Json:
    """The mean of a term that has no weights, as an estimate."""
    entry = with_interval(total_ratio(sums, term), sums.episodes)
    if not log.clusters.repeats:
        return entry | closed_forms(sums, term, term_range)
    if (value := entry["value"]) is None or entry["low"] is None:
        return entry
    down, up = Reach(value - entry["low"], entry["high"] - value).times(
        cluster_widening(log.clusters.effective())
    )
    return entry | {"low": value - down, "high": value + up}


def _entry(judged: Judged, log: EstimatorSums, options: EvaluationOptions) -> Json:
    estimate, estimator = judged.estimate, judged.estimate.estimator
    entry = judged.value.value_json() | {"gain": judged.gain.difference_json(estimate.sums.episodes)}
    if estimate.is_defined and estimator.mean_of and not log.clusters.repeats:
        entry |= closed_forms(estimate.sums, estimator.mean_of, _term_range(estimator, log, options))
    if estimate.is_defined and estimator.details:
        entry |= estimator.details(estimate.sums, options.gamma)
    return entry


def _periods(course: Course) -> Json | None:
    def time(seconds: float) -> str | float:
        if not (is_calendar(seconds) and seconds < _LAST_DATE):
            return seconds
        return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec="seconds")

    gains = [each._asdict() | {"start": time(each.start), "end": time(each.end)} for each in course.periods]
    return {"drift": course.drifts, "gains": gains} if gains else None


def _lacks_its_logarithm(candidate: Candidate, likelihood: Likelihood, support: Support) -> bool:
    """A log-density may be above 0 too, but its ratios then still average 1."""
    is_log = isinstance(candidate.source, ColumnPolicy) and candidate.source.is_log
    return is_log and 0 < likelihood.log_sum <= likelihood.steps and support.certain_gap > 0


def _term_range(estimator: Estimator, log: EstimatorSums, options: EvaluationOptions) -> float | None:
    """The width that holds every episode's term, if the options promise one."""
    # With rewards of one sign, each weighted apart, the sum is bounded as the weighted return is.
    bounded = estimator.bounded == "always" or (estimator.bounded and not all(log.reward_range))
    if not (bounded and options.clip_weights and options.return_range):
        return None
    low, high = options.return_range
    return options.clip_weights * (max(high, 0.0) - min(low, 0.0))


def _weight_figures(sums: PolicySums, support: Support, longest: int) -> Json:
    weights, sizes, mean = weights_at(sums), ess_by_step(sums), total_ratio(sums, weighted_return)
    error = closed_forms(sums, weight).get("standard_error")
    steps = np.append(_LISTED_STEPS[longest - 1 > _LISTED_STEPS], longest - 1)
    rows = np.searchsorted(first_steps(np.arange(len(sizes))), steps, "right") - 1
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
        "ess_by_step": {"steps": steps.tolist(), "ess": sizes[rows].tolist()},
        "weight_histogram": {
            "zero": zero,
            "bins": [
                {"low": edges[n], "high": edges[n + 1], "episodes": count}
                for n, count in enumerate(counts)
                if count
            ],
        },
    }
