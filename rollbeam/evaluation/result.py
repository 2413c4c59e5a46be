"""The result of an evaluation, as strict JSON. docs/evaluation.md describes each key."""

import itertools
from typing import Any

from rollbeam.errors import DataError, option
from rollbeam.estimators.accumulator import logged_return
from rollbeam.estimators.intervals import simultaneous_factor
from rollbeam.evaluation.audit import audit
from rollbeam.evaluation.flaws import Flaw, counts_in_words, flaws_of, open_episodes
from rollbeam.evaluation.judging import Judged
from rollbeam.evaluation.logged import groups_json
from rollbeam.evaluation.options import EvaluationOptions
from rollbeam.evaluation.policy_result import add_estimates, logged_mean, policy_result
from rollbeam.evaluation.summarising import EstimatorSums, Summary
from rollbeam.evaluation.tally import Tally
from rollbeam.evaluation.verdicts import USABLE, Evidence

Json = dict[str, Any]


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


def result_of(tally: Tally, options: EvaluationOptions) -> Json:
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
            _add_estimates(result, tally, summary, summary.sums, options)
    return result


def _add_estimates(
    result: Json, tally: Tally, summary: Summary, log: EstimatorSums, options: EvaluationOptions
) -> None:
    # A stream's episodes end when it says so, not when a window does.
    by_time, by_truncation = tally.left_out_of_window is None, options.truncation == "end"
    assumed = tally.ends_assumed or tally.stats.totals.ended_unknown > 0
    cut_off = log.lifetimes.cut_off(
        options.gamma, by_time=by_time, by_truncation=by_truncation, ends_assumed=assumed
    )
    unfinished, (misfit, supports) = (
        open_episodes(tally, log, options),
        audit(tally.steps, len(log.policies)),
    )
    flaws = list(flaws_of(tally, summary, options, cut_off, unfinished.logged))
    if misfit and not options.fit_behaviour:
        flaws.append(Flaw(misfit, True))
    recommended = {}
    for position, policy in enumerate(result["policies"]):
        evidence = Evidence(
            sums=log.policies[position],
            gamma=options.gamma,
            support=supports[position],
            mean_length=result["logged"]["length"]["mean"],
            longest=result["logged"]["length"]["max"],
            reward_range=log.reward_range,
            model=policy["model"],
            bootstraps=options.truncation == "bootstrap" and bool(summary.truncated),
            caveats=tuple(flaw.text for flaw in flaws if flaw.matters),
            open_shift=unfinished.policies[position],
        )
        if best := add_estimates(policy, position, tally, log, evidence, options):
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
            "estimator": each.estimate.estimator.key,
            "status": each.value.status,
            **{key: each.value.value_json(widening)[key] for key in ("value", "low", "high", "verdict")},
            "gain": each.gain.difference_json(episodes, widening),
            "lead": lead,
        }
        for name, each, lead in itertools.zip_longest(order, ranked, leads)
    ]
    return ranking, widening
