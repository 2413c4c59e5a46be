"""The page of an evaluation, with its charts. An unusable estimate's number is neither printed nor drawn."""

import html
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from rollbeam.estimators.registry import ESTIMATORS
from rollbeam.report.evaluation import decision, period_name, rarest_outcome
from rollbeam.report.pages.charts import AMBER, BLUE, GREY, Scale, chart, draw_counts, svg_text, svg_uri
from rollbeam.report.pages.rendering import clipped, render, visible

Json = Mapping[str, Any]
# The axis holds estimates up to this many times as far from the logged return as the nearest one.
_REACH = 10
_LONGEST_LABEL = 54
_BLANK = {"facecolor": "white", "linewidth": 0, "pad": 1}
# Keeps a name legible where it crosses a line.
_HALOED = '<tspan stroke="white" stroke-width="3" paint-order="stroke">{}</tspan>'
# The width, in powers of ten, at which the two bins without a limit are drawn.
_OPEN_BIN = 0.25


@dataclass(frozen=True)
class Row:
    label: str
    status: str
    estimate: Json


@dataclass(frozen=True)
class Span:
    """The ends of the axis, after `scale`."""

    scale: Scale
    low: float
    high: float

    @classmethod
    def of(cls, estimates: Iterable[Json], logged: Json, logged_range: float) -> "Span":
        """It holds `logged`, and at least whatever lies within `logged_range` of it."""
        centre = logged["value"] or 0.0
        groups = [points for points in map(_points, estimates) if points]
        distances = (max(abs(point - centre) for point in points) for points in groups)
        reach = max(logged_range, _REACH * min(filter(None, distances), default=0.0))
        held = [point for points in groups for point in points if abs(point - centre) <= reach]
        held += _points(logged) or [centre]
        scale = Scale.of(*held)
        low, high = scale(min(held)), scale(max(held))
        margin = 0.07 * (high - low) if high - low > 1e-9 * abs(high) else abs(high) / 10 or 1.0
        return cls(scale, low - margin, high + margin)

    def place(self, value: float) -> float:
        return float(min(max(self.scale(value), self.low), self.high))


def _points(estimate: Json) -> list[float]:
    return [estimate[key] for key in ("value", "low", "high") if estimate[key] is not None]


def estimators_chart(rows: Sequence[Row], span: Span, logged: Json | None) -> str:
    with chart(0.7 + 0.27 * len(rows), 4.3) as axes:
        _draw(axes, rows, span, logged)
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.set_yticks(range(len(rows)), [row.label for row in rows])
        return svg_uri(svg_text(axes))


def ranking_chart(rows: Sequence[Row], span: Span, logged: Json | None) -> str:
    with chart(0.75 + 0.5 * len(rows), 4.3, left=0.25) as axes:
        _draw(axes, rows, span, logged)
        axes.set_ylim(len(rows) - 0.6, -0.75)
        axes.set_yticks(range(len(rows)), [""] * len(rows))
        for position in range(len(rows)):
            axes.text(span.low, position - 0.22, f"LABEL{position}")
        drawn = svg_text(axes)
    # Matplotlib never sees a name: it would warn of each glyph that its own fonts lack.
    labels = [html.escape(clipped(visible(row.label), _LONGEST_LABEL)) for row in rows]
    return svg_uri(re.sub(r">LABEL(\d+)<", lambda match: f">{_HALOED.format(labels[int(match[1])])}<", drawn))


def _draw(axes: Axes, rows: Sequence[Row], span: Span, logged: Json | None) -> None:
    axes.set_xlim(span.low, span.high)
    axes.set_xlabel(span.scale.label("Expected return"))
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.grid()
    if logged and logged["value"] is not None and span.low < span.place(logged["value"]) < span.high:
        axes.axvline(span.place(logged["value"]), color=GREY, lw=0.8)
        if logged["low"] is not None:
            axes.axvspan(span.place(logged["low"]), span.place(logged["high"]), color=GREY, alpha=0.14, lw=0)
    for position, row in enumerate(rows):
        if row.status == "unusable":
            axes.text(span.low, position, "  no answer", color=GREY, style="italic", va="center", bbox=_BLANK)
        else:
            _draw_estimate(axes, position, row, span)


def _draw_estimate(axes: Axes, position: int, row: Row, span: Span) -> None:
    usable = row.status == "usable"
    colour = BLUE if usable else AMBER
    value, *bounds = map(span.place, _points(row.estimate))
    axes.plot(bounds, [position] * len(bounds), color=colour, lw=2, ls="-" if usable else (0, (2, 1)))
    for end, arrow in ((span.low, "<"), (span.high, ">")):
        if end in (value, *bounds):
            axes.plot(end, position, arrow, color=colour, clip_on=False)
    if span.low < value < span.high:
        axes.plot(value, position, "o", color=colour, mfc=colour if usable else "white", mew=1.4)


def weights_chart(bins: Sequence[Mapping[str, Any]]) -> str:
    edges: list[float] = []
    counts = []
    for each in bins:
        low = math.log10(each["low"]) if each["low"] else math.log10(each["high"]) - _OPEN_BIN
        edges += [low, math.log10(each["high"]) if each["high"] else low + _OPEN_BIN]
        counts += [each["episodes"], 0]  # The result leaves out the empty bins between.
    with chart(width=3.4) as axes:
        draw_counts(axes, np.array(counts[:-1]), np.array(edges), "Episodes")
        # Plain logarithms, since the ticks of a logarithmic axis are set as mathematics.
        axes.set_xlim(min(edges[0], -1) - 0.1, max(edges[-1], 1) + 0.1)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.xaxis.set_major_formatter(
            lambda power, _: f"{10**power:g}" if abs(power) < 4 else f"1e{power:g}"
        )
        axes.set_xlabel("An episode's last weight")
        return svg_uri(svg_text(axes))


def ess_chart(steps: Sequence[int], sizes: Sequence[float], episodes: int) -> str:
    with chart(width=3.4) as axes:
        axes.plot(steps, sizes, color=BLUE, marker="o" if len(steps) < 20 else "", ms=3, clip_on=False)
        axes.set_xlim(0, max(1, steps[-1]))
        axes.set_ylim(0, episodes * 1.05)
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True))
        axes.set(xlabel="Step", ylabel="Effective episodes")
        axes.grid(axis="y")
        return svg_uri(svg_text(axes))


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
        "model_only": [
            key.upper() for key in policy["estimates"] if ESTIMATORS[key].caveat and not policy["model"]
        ],
        "unseen": rarest_outcome(policy, result),
        "warnings": [warning for warning in policy["warnings"] if warning not in said],
        "estimates_chart": estimators_chart(rows, span, logged) if span and answers else None,
        "weights_chart": weights_chart(weights["bins"]) if weights and weights["bins"] else None,
        "ess_chart": ess_chart(sizes["steps"], sizes["ess"], result["episodes"]) if sizes else None,
    }
