"""The result of an evaluation, as strict JSON. docs/evaluation.md describes each key."""

from typing import Any

from rollbeam.errors import DataError
from rollbeam.estimators.accumulator import PolicySums
from rollbeam.estimators.diagnostics import diagnose, weight_warnings
from rollbeam.estimators.estimates import FEWEST_EPISODES_FOR_INTERVAL, estimate, logged_return, number
from rollbeam.evaluation.options import EvaluationOptions
from rollbeam.evaluation.tally import Tally


def result_of(tally: Tally, options: EvaluationOptions) -> dict[str, Any]:
    """`tally` must have nothing buffered."""
    left_out = tally.left_out()
    counts = (
        f"{left_out['open']:,} open (no last step) and {left_out['broken']:,} broken (a gap, or no step 0)"
    )
    if not tally.sums:
        if not any(left_out.values()):
            raise DataError("there are no episodes to evaluate. Check the source and any selection of rows.")
        raise DataError(
            f"no episode is whole: found {counts}. Include every step of each episode, "
            "and mark its last one as terminated or truncated."
        )
    episodes = diagnose(tally.sums[0]).episodes
    warnings = []
    if any(left_out.values()):
        warnings.append(
            f"Episodes were left out: {counts}. Long episodes are cut off more often, "
            "so the estimates favour short ones."
        )
    if not tally.has_nonzero_logp:
        warnings.append(
            "action_logp is 0 on every step, so it is a placeholder or the logging policy was deterministic. "
            "Importance sampling then says nothing about any other policy. Log a stochastic policy with its "
            "true log-probabilities."
        )
    if episodes < FEWEST_EPISODES_FOR_INTERVAL:
        warnings.append(
            f"There are too few episodes for an interval: {episodes}, "
            f"where {FEWEST_EPISODES_FOR_INTERVAL} is the least. Log more episodes."
        )
    return {
        "gamma": options.gamma,
        "episodes": episodes,
        "steps": tally.steps,
        "left_out": left_out,
        "behaviour": logged_return(tally.sums[0]),
        "policies": [
            _policy(candidate.name, sums, options)
            for candidate, sums in zip(options.candidates, tally.sums, strict=True)
        ],
        "warnings": warnings,
    }


def _policy(name: str, sums: PolicySums, options: EvaluationOptions) -> dict[str, Any]:
    weights = diagnose(sums)
    return {
        "name": name,
        "ess": weights.ess,
        "mean_weight": number(weights.log_mean),
        "largest_weight_share": weights.largest_share,
        "estimates": {key: estimate(key, sums, options.gamma) for key in options.estimators},
        "warnings": weight_warnings(weights),
    }
