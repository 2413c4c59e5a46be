"""The result of an evaluation, as strict JSON. docs/evaluation.md describes each key."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from rollbeam.errors import DataError
from rollbeam.estimators.accumulator import Total
from rollbeam.estimators.estimates import FEWEST_EPISODES_FOR_INTERVAL, mean_estimate, widen, with_interval
from rollbeam.estimators.formulas import samples_of
from rollbeam.evaluation.options import EvaluationOptions
from rollbeam.evaluation.policy_result import policy_result
from rollbeam.evaluation.tally import Likelihood, Tally

Json = dict[str, Any]


def result_of(tally: Tally, options: EvaluationOptions) -> Json:
    """`tally` must have nothing buffered."""
    summary, left_out = tally.summary, tally.left_out()
    likelihoods = _likelihoods(tally, len(options.candidates))
    if not summary.episodes and (options.estimators or not likelihoods[0].steps):
        if not any(left_out.values()):
            raise DataError("there are no episodes to evaluate. Check the source and any selection of rows.")
        raise DataError(
            f"no episode is whole: found {_counts(left_out)}. Include every step of each episode, "
            "and mark its last one as terminated or truncated. If a table has no column for that, add "
            "--done-means terminated to end each episode at its last row."
        )
    repeats = summary.ids.repeats(summary.episodes)
    flaws = list(_flaws(tally, options, left_out, repeats)) if options.estimators else []
    # Fewer flawed episodes than this move a mean by under a quarter of its standard error or so.
    caveats = tuple(text for count, text in flaws if count > math.sqrt(summary.episodes) / 4)
    policies = [
        policy_result(position, tally, options, likelihood, caveats)
        for position, likelihood in enumerate(likelihoods)
    ]
    (overall,) = summary.overall.to_json() or [{"steps": 0, "return": None, "length": None}]
    width = options.return_range and options.return_range[1] - options.return_range[0]
    return {
        "gamma": options.gamma,
        "truncation": options.truncation,
        "clip_weights": options.clip_weights,
        "seed": options.seed,
        "episodes": summary.episodes,
        "steps": overall["steps"],
        "left_out": left_out,
        "breaks": tally.ledger.breaks,
        "repeated_ids": repeats,
        "logged": {
            "return": overall["return"],
            "length": overall["length"],
            "by_weights_seq_no": summary.by_version.to_json(),
        },
        "behaviour": mean_estimate(summary.sums[0], Total.RETURN, width) if summary.sums else None,
        "fitted_behaviour": tally.models.behaviour_report if tally.models else None,
        "policies": policies,
        "ranking": _ranking(policies, tally, options),
        "warnings": [text for _, text in flaws],
    }


def _counts(left_out: dict[str, int]) -> str:
    return f"{left_out['open']:,} open (no last step) and {left_out['broken']:,} broken (a gap, or no step 0)"


def _likelihoods(tally: Tally, count: int) -> list[Likelihood]:
    """Over all steps; or, so that they compare, over whole episodes if a recurrent policy needs those."""
    totals = tally.summary.likelihoods or [Likelihood()] * count
    for pieces in tally.unfinished_pieces():
        if not pieces.spec.spaces:
            totals = [total + Likelihood.of(pieces.column(f"logp/{n}")) for n, total in enumerate(totals)]
    return totals


def _flaws(
    tally: Tally, options: EvaluationOptions, left_out: dict[str, int], repeats: int
) -> Iterator[tuple[int, str]]:
    """What is wrong with the data, each with the number of episodes that it may touch."""
    episodes = tally.summary.episodes
    if options.fit_behaviour:
        yield (
            episodes,
            "The logging policy's probabilities were fitted by cloning, not logged. The weights carry that "
            "fit's error, and the intervals leave it out.",
        )
    if count := sum(left_out.values()):
        yield (
            count,
            f"Episodes were left out: {_counts(left_out)}. Long episodes are cut off more often, "
            "so the estimates favour short ones.",
        )
    if count := tally.ledger.breaks:
        yield (
            count,
            f"At {count:,} of the steps, obs differs from the new_obs before it. If rows were lost there, "
            "or two episodes share an id, the weights are wrong. `rollbeam convert` names such steps.",
        )
    if repeats:
        yield (
            repeats,
            f"About {repeats:,} episodes have the id of another. All are counted, so if they are copies, the "
            "effective sample size is overstated. `rollbeam verify` names them.",
        )
    if options.uses_weights and not tally.summary.has_nonzero_logp:
        yield (
            episodes,
            "action_logp is 0 on every step, so it is a placeholder or the logging policy was deterministic. "
            "Importance sampling then says nothing about any other policy. Log a stochastic policy with its "
            "true log-probabilities.",
        )
    if episodes < FEWEST_EPISODES_FOR_INTERVAL:
        yield (
            0,
            f"There are too few episodes for an interval: {episodes}, "
            f"where {FEWEST_EPISODES_FOR_INTERVAL} is the least. Log more episodes.",
        )


def _ranking(policies: list[Json], tally: Tally, options: EvaluationOptions) -> list[Json]:
    """The policies that have an answer, best first, each with its paired lead over the next."""
    chosen = {
        n: key for n, policy in enumerate(policies) if (key := (policy["verdict"] or {}).get("estimator"))
    }
    entries = {n: policies[n]["estimates"][key] for n, key in chosen.items()}
    order = sorted(chosen, key=lambda n: -float(f"{entries[n]['value']:.12g}"))

    def lead(better: int, worse: int, swap: dict[str, str]) -> Json:
        first, second = (
            samples_of(swap.get(chosen[n], chosen[n]), tally.summary.sums[n], options.gamma)
            for n in (better, worse)
        )
        return with_interval(first - second, tally.summary.episodes)

    leads = {}
    for better, worse in itertools.pairwise(order):
        leads[better] = lead(better, worse, {})
        if "magic" in (chosen[better], chosen[worse]):
            widen(leads[better], lead(better, worse, {"magic": "wdr"}))
    return [
        {
            "name": policies[n]["name"],
            "estimator": chosen[n],
            "status": policies[n]["verdict"]["status"],
            **{key: entries[n][key] for key in ("value", "low", "high", "gain")},
            "lead": leads.get(n),
        }
        for n in order
    ]
