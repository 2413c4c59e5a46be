"""The page of `evaluate --report`. An unusable estimate's number is neither printed nor drawn."""

from collections.abc import Mapping
from typing import Any

from rollbeam.estimators.registry import ESTIMATORS
from rollbeam.report.comparisons import decision, period_name, rarest_outcome
from rollbeam.report.pages.intervals import Json, Row, Span, estimators_chart, ranking_chart
from rollbeam.report.pages.rendering import render
from rollbeam.report.pages.weights import ess_chart, weights_chart


def evaluation_page(result: Mapping[str, Any]) -> str:
    """The HTML page for `result`, which is the JSON of `evaluate`."""
    ranks = {entry["name"]: rank for rank, entry in enumerate(result["ranking"], 1)}
    policies = sorted(result["policies"], key=lambda policy: ranks.get(policy["name"], len(ranks) + 1))
    span = _span(result)
    return render(
        "evaluation.html",
        result=result,
        decision=decision,
        period_name=period_name,
        policies=[{**policy, **_figures(policy, result, span)} for policy in policies],
        ranking_chart=_ranking_chart(result, span) if span else None,
    )


def _span(result: Json) -> Span | None:
    """One axis for every chart of estimates, if there is any to draw."""
    rows = [row for policy in result["policies"] for row in _rows(policy) if row.status != "unusable"]
    rows += [Row(entry["name"], entry["status"], entry) for entry in result["ranking"]]
    if not rows:
        return None
    returns = result["logged"]["return"]
    logged_range = returns["max"] - returns["min"] if returns else 0.0
    return Span.of((row.estimate for row in rows), result["behaviour"], logged_range)


def _rows(policy: Json) -> list[Row]:
    return [Row(key.upper(), entry["verdict"]["status"], entry) for key, entry in policy["estimates"].items()]


def _ranking_chart(result: Json, span: Span) -> str:
    rows = [
        Row(f"{n}. {entry['name']}", entry["status"], entry) for n, entry in enumerate(result["ranking"], 1)
    ]
    # With values added at truncations, each policy has a baseline of its own.
    return ranking_chart(rows, span, None if result["truncation"] == "bootstrap" else result["behaviour"])


def _figures(policy: Json, result: Json, span: Span | None) -> dict[str, Any]:
    rows, weights, sizes = _rows(policy), policy["weight_histogram"], policy["ess_by_step"]
    reasons: dict[str, list[str]] = {}
    for row in rows:
        for reason in dict.fromkeys(
            filter(None, (row.estimate["verdict"]["reason"], row.estimate.get("reason")))
        ):
            reasons.setdefault(reason, []).append(row.label)
    said = " ".join([*reasons, policy["verdict"]["text"] if policy["verdict"] else ""])
    logged = policy.get("baseline", result["behaviour"])
    answers = any(row.status != "unusable" for row in rows)
    return {
        "rows": rows,
        "reasons": reasons,
        "model_only": [key.upper() for key in policy["estimates"] if not ESTIMATORS[key].weights],
        "unseen": rarest_outcome(policy, result),
        "warnings": [warning for warning in policy["warnings"] if warning not in said],
        "estimates_chart": estimators_chart(rows, span, logged) if span and answers else None,
        "weights_chart": weights_chart(weights["bins"]) if weights and weights["bins"] else None,
        "ess_chart": ess_chart(sizes["steps"], sizes["ess"], result["episodes"]) if sizes else None,
    }
