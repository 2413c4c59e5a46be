"""Which of a policy's estimates to use, and if none, the step most likely to bring an answer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rollbeam.errors import option
from rollbeam.evaluation.judging import Judged
from rollbeam.evaluation.verdicts import CLOSER, ROUGH, UNUSABLE, USABLE, Doubt, weightiest

# The narrowest of several intervals is often narrow by luck, so another must be narrower by this much.
_CLEARLY_NARROWER = 2 / 3


def balancing_advice() -> str:
    return (
        "The log seems to come from several policies, and one far from this policy spoils the weights of the "
        f"others. Give them all as {option('logging_policies')}, so that the weights can be balanced."
    )


def recommend(
    judged: Mapping[str, Judged], refused: Sequence[Doubt], *, can_fit: bool, can_balance: bool
) -> dict[str, Any]:
    """A policy's verdict.

    `refused` says why further estimators could not run. With `can_fit` a network could be added, and with
    `can_balance` the logging policies.
    """
    for place, status in enumerate((USABLE, ROUGH)):
        able = [each for each in judged.values() if each.value.status == status]
        if able:
            best, *others = sorted(able, key=lambda each: each.estimator.rank[place])
            for other in others:
                best = other if _is_better(other, best) else best
            key, doubt = best.estimator.key, weightiest(best.value.doubts)
            text = f"Use {key.upper()} and its interval."
            if doubt:
                interval = "with no interval" if _width(best) is None else "and do not rely on its interval"
                text = f"Take {key.upper()} as a rough guide, {interval}. {doubt.reason}"
            return {"status": status, "estimator": key, "text": text}
    # What stops the weights, best told by an estimator with no model, and then what stops each model.
    order = sorted(judged.values(), key=lambda each: (each.estimator.model is not None, each.estimator.rank))
    weighted = [each for each in order if each.estimator.weights][:1]
    told = weighted + [each for each in order if not each.estimator.weights]
    doubts = list(filter(None, (weightiest(each.value.doubts) for each in told))) or list(refused)
    causes = " ".join(dict.fromkeys(doubt.cause for doubt in doubts))
    steps = [
        *[balancing_advice()] * can_balance,
        *(doubt.remedy for doubt in doubts if doubt.blocks_all),
        *(doubt.remedy for doubt in [*doubts[len(weighted) :], *refused]),
        *[f"A fitted model may give a rough answer: add {option('estimators', 'all')}."] * can_fit,
        *(doubt.remedy for doubt in doubts),
    ]
    return {
        "status": UNUSABLE,
        "estimator": None,
        "text": f"The data cannot answer. {causes} {next(filter(None, steps), CLOSER)}",
    }


def _width(judged: Judged) -> float | None:
    entry = judged.value.value_json()
    return None if entry["low"] is None else float(entry["high"] - entry["low"])


def _is_better(other: Judged, best: Judged) -> bool:
    """A rough interval from weights is narrowest when the log lacks the largest, so it proves nothing."""
    is_evidence = other.value.status == USABLE or bool(other.estimator.markov)
    keeps_gain = other.gain.status == USABLE or best.gain.status != USABLE
    return (
        is_evidence
        and keeps_gain
        and (_width(other) or math.inf) < _CLEARLY_NARROWER * (_width(best) or math.inf)
    )
