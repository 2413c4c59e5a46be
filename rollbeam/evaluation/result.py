"""An evaluation's result as strict JSON. docs/results.md describes each key."""

import datetime
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rollbeam.episodes.schema import Spec
from rollbeam.errors import DataError, option
from rollbeam.estimators.accumulator import (
    LOG_WEIGHT_EDGES,
    PolicySums,
    baseline,
    logged_return,
    weight,
    weighted_return,
)
from rollbeam.estimators.diagnostics import ess_by_step, weights_at
from rollbeam.estimators.estimates import closed_forms, number, with_interval
from rollbeam.estimators.intervals import Reach, cluster_widening, simultaneous_factor, total_ratio
from rollbeam.estimators.periods import Course
from rollbeam.estimators.registry import Estimator
from rollbeam.estimators.weighting import Term, first_steps
from rollbeam.evaluation.audit import Support, audit
from rollbeam.evaluation.estimating import PolicyEstimates, estimates_of
from rollbeam.evaluation.flaws import Flaw, counts_in_words, flaws_of, open_episodes, policy_caveats
from rollbeam.evaluation.inputs import is_calendar
from rollbeam.evaluation.judging import Judged
from rollbeam.evaluation.options import Candidate, ColumnPolicy, EvaluationOptions
from rollbeam.evaluation.recommending import balancing_advice, recommend
from rollbeam.evaluation.scorer import Scorer
from rollbeam.evaluation.tally import EstimatorSums, Likelihood, Summary, Tally, groups_json
from rollbeam.evaluation.verdicts import UNUSABLE, USABLE, Evidence, verdict_of, weight_warnings

Json = dict[str, Any]
_WEIGHT_KEYS = (
    "ess", "mean_weight", "largest_weight_share", "clipped_episodes", "support", "weighted_return",
    "ess_by_step", "weight_histogram", "rarest_outcome",
)  # fmt: skip
_FEW_VERSIONS = 8  # With more, the logging policy was in training.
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


def _describe(
    result: Json, own: PolicyEstimates, log: EstimatorSums, options: EvaluationOptions, several_loggers: bool
) -> Judged | None:
    """Fill in a policy's `result`, and give its recommended estimate if it has one."""
    candidate, evidence, judged, refused = own.candidate, own.evidence, own.judged, own.refused
    sums, support = evidence.sums, evidence.support
    weighted = [each.value.status for each in judged.values() if each.estimator.weights]
    is_uneven = (last := weights_at(sums)).ess < sums.episodes / 2 or last.mean_is_far_from_one
    can_balance = several_loggers and is_uneven and USABLE not in weighted and not options.logging_policies
    can_fit = not (options.fqe or candidate.q_column or isinstance(candidate.source, ColumnPolicy))
    result["verdict"] = recommend(judged, list(refused.values()), can_fit=can_fit, can_balance=can_balance)
    if best := judged.get(result["verdict"]["estimator"]):
        best.bound()
        result["periods"] = _periods(best.gain_by_period())
    result["estimates"] = {key: _entry(each, log, options) for key, each in judged.items()}
    for key, doubt in refused.items() if options.asked == "named" else ():
        none = {
            "value": None,
            "low": None,
            "high": None,
            "reason": doubt.cause,
            "verdict": verdict_of([doubt._replace(status=UNUSABLE)]),
        }
        result["estimates"][key] = none | {"gain": none | {"episodes_needed": None}}
    if options.truncation == "bootstrap":
        result["baseline"] = logged_mean(sums, baseline, log)
    if weighted:
        result |= _weight_figures(sums, support, evidence.longest)
        if best and best.estimator.weights:  # The rule of three.
            result["rarest_outcome"] = 3 / evidence.weights_behind(best.estimator).stats[-1].ess
        # Weights that the recommended estimate does not rest on are no cause for alarm.
        if not (best and best.value.status == USABLE):
            result["warnings"] += weight_warnings(sums, support)
        result["warnings"] += [balancing_advice()] * can_balance
        if _lacks_its_logarithm(candidate, own.likelihood, support):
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
    if estimate.is_defined and estimator.mean_of and not (log.clusters.repeats or judged.hides_error):
        entry |= closed_forms(estimate.sums, estimator.mean_of, _term_range(estimator, log, options))
    if estimate.is_defined and estimator.details:
        entry |= estimator.details(estimate.sums, options.gamma)
    if judged.evidence.markov:
        entry["checks"] = judged.evidence.markov.report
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
    is_log = isinstance(candidate.source, ColumnPolicy) and candidate.source.kind == "column"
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


def empty_result(options: EvaluationOptions, left_out: dict[str, int]) -> Json:
    """The result when there is no episode. It has every key."""
    return {
        **{key: getattr(options, key) for key in ("gamma", "truncation", "clip_weights", "seed")},
        "return_range": options.return_range and list(options.return_range),
        "episodes": 0,
        "steps": 0,
        "truncated": 0,
        "cut_off": 0,
        "left_out": left_out,
        "breaks": 0,
        "repeated_ids": 0,
        "cluster": None,
        "logged": {"return": None, "length": None, "by_weights_seq_no": []},
        "behaviour": None,
        "fitted_behaviour": None,
        "policies": [],
        "ranking": [],
        "ranking_widening": 1.0,
        "warnings": [],
    }


def result_of(
    tally: Tally, options: EvaluationOptions, scorer_for: Callable[[Spec], Scorer], several_loggers: bool
) -> Json:
    """An evaluation's result from its tally, which must have nothing buffered."""
    summary, left_out = tally.summary, tally.left_out()
    if summary is None and (options.estimators or not tally.likelihoods):
        if not any(left_out.values()):
            raise DataError(
                "there are no episodes to evaluate", "Check the source and any selection of rows."
            )
        raise DataError(
            f"no episode is whole: found {counts_in_words(left_out)}",
            "Include every step of each episode, and mark its last one as terminated or truncated. If a "
            f"table has no column for that, add {option('done_means', 'terminated')} to end each episode at "
            "its last row.",
        )
    result = empty_result(options, left_out) | {
        "breaks": tally.stats.breaks,
        "fitted_behaviour": tally.models.behaviour_report if tally.models else None,
        "policies": [policy_result(position, tally, options) for position in range(len(options.candidates))],
    }
    if summary is not None:
        (overall,) = groups_json(summary.overall)
        logged = {key: overall[key] for key in ("return", "length")}
        result |= {
            "episodes": summary.episodes,
            "steps": overall["steps"],
            "truncated": summary.truncated,
            "repeated_ids": summary.ids.repeats(summary.episodes),
            "logged": logged | {"by_weights_seq_no": groups_json(summary.by_version)},
        }
        if summary.sums is not None:
            _add_estimates(result, tally, summary, summary.sums, options, scorer_for, several_loggers)
    return result


def _add_estimates(
    result: Json,
    tally: Tally,
    summary: Summary,
    log: EstimatorSums,
    options: EvaluationOptions,
    scorer_for: Callable[[Spec], Scorer],
    several_loggers: bool,
) -> None:
    # A stream's episodes end when it says so, not when a window does.
    by_time, by_truncation = tally.left_out_of_window is None, options.truncation == "end"
    assumed = tally.ends_assumed or tally.stats.totals.ended_unknown > 0
    cut_off = log.lifetimes.cut_off(
        options.gamma, by_time=by_time, by_truncation=by_truncation, ends_assumed=assumed
    )
    unfinished, (misfit, supports) = (
        open_episodes(tally, log, options),
        audit([tally.steps[each] for each in sorted(tally.steps)], len(log.policies)),
    )
    flaws = list(flaws_of(tally, summary, options, cut_off, unfinished.logged))
    if misfit and not options.fit_behaviour:
        flaws.append(Flaw(misfit, True))
    own_caveats = [tuple(policy_caveats(position, tally, log, options)) for position in range(len(supports))]
    evidence = [
        Evidence(
            sums=log.policies[position],
            gamma=options.gamma,
            support=supports[position],
            mean_length=result["logged"]["length"]["mean"],
            longest=result["logged"]["length"]["max"],
            reward_range=log.reward_range,
            model=policy["model"],
            bootstraps=options.truncation == "bootstrap" and bool(summary.truncated),
            caveats=own_caveats[position] + tuple(flaw.text for flaw in flaws if flaw.matters),
            open_shift=unfinished.policies[position],
            unweighted=(
                own_caveats[position]
                + tuple(flaw.text for flaw in flaws if flaw.matters and not flaw.is_of_open),
                unfinished.logged,
            ),
        )
        for position, policy in enumerate(result["policies"])
    ]
    estimates, recommended = estimates_of(evidence, log, tally, options, scorer_for), {}
    several_loggers |= (
        not tally.lacks_obs and any(each.propensities_vary for each in tally.steps.values())
    ) or 1 < len(summary.by_version) <= _FEW_VERSIONS
    for policy, own in zip(result["policies"], estimates, strict=True):
        if best := _describe(policy, own, log, options, several_loggers):
            recommended[policy["name"]] = best
    width = options.return_range and options.return_range[1] - options.return_range[0]
    result |= {
        "cut_off": cut_off.at_the_end + cut_off.truncated_early,
        "behaviour": logged_mean(log.policies[0], logged_return, log, width),
        "warnings": [flaw.text for flaw in flaws],
    }
    if log.clusters.repeats:
        result["cluster"] = {"column": log.clusters.name, "clusters": summary.episodes - log.clusters.repeats}
    result["ranking"], result["ranking_widening"] = _ranking(recommended, summary.episodes)


def _ranking(recommended: dict[str, Judged], episodes: int) -> tuple[list[Json], float]:
    """The policies that have an answer, best first, and the widening that makes them all hold."""
    order = sorted(recommended, key=lambda name: -float(f"{recommended[name].value.entry['value']:.12g}"))
    ranked, widening = [recommended[name] for name in order], 1.0
    if len(ranked) > 1:
        # Any pair might have been neighbours. A rough estimate's wild resamples must not cost the others.
        able = [each for each in ranked if each.value.reach is not None]
        family = [each for each in able if USABLE in (each.value.status, each.gain.status)] or able
        samples = [found.samples for each in family for found in (each.value, each.gain)]
        samples += [
            first.value.samples - second.value.samples for first, second in itertools.combinations(family, 2)
        ]
        widening = simultaneous_factor(samples)
    leads = [
        first.lead(second).difference_json(episodes, widening) for first, second in itertools.pairwise(ranked)
    ]
    ranking = [
        {
            "name": name,
            "estimator": each.estimator.key,
            "status": each.value.status,
            **{key: each.value.value_json(widening)[key] for key in ("value", "low", "high", "verdict")},
            "gain": each.gain.difference_json(episodes, widening),
            "lead": lead,
        }
        for name, each, lead in itertools.zip_longest(order, ranked, leads)
    ]
    return ranking, widening
