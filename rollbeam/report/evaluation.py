"""An evaluation's result in words, and laid out for the terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rollbeam.errors import option
from rollbeam.estimators.diagnostics import format_log
from rollbeam.estimators.estimates import TOO_FEW_EPISODES
from rollbeam.estimators.registry import ESTIMATORS

Json = Mapping[str, Any]
_STYLES = {"usable": "green", "rough": "yellow", "unusable": "red"}


def decision(difference: Json, first: str, second: str, episodes: int) -> str:
    """A difference in words. Only a usable one whose interval excludes 0 is called better or worse."""
    verdict, needed = difference["verdict"], difference["episodes_needed"]
    if verdict["status"] == "usable" and (difference["low"] > 0 or difference["high"] < 0):
        return (
            f"The data shows that {first} is {'better' if difference['low'] > 0 else 'worse'} than {second}."
        )
    undecided = f"The data does not show that {first} differs from {second}."
    if verdict["status"] != "usable":
        undecided = f"The data cannot be relied on to tell whether {first} differs from {second}."
    if needed:
        times = f"{needed / episodes:,.1f}" if needed < 10 * episodes else f"{needed / episodes:,.0f}"
        return (
            f"{undecided} About {times} times as much data, or {needed:,} episodes, would decide it if the "
            "difference is as estimated."
        )
    if verdict["status"] == "usable" and abs(difference["value"]) <= 1e-7 * difference["high"]:
        return f"{undecided} It is estimated at 0, which no amount of data would decide."
    return f"{undecided} More episodes alone would not decide it."


def rarest_outcome(policy: Json, result: Json) -> str | None:
    """How rare an outcome the logs could have missed."""
    if not (share := policy["rarest_outcome"]) or share >= 0.5:
        return None
    episodes = float(f"{1 / share:.2g}")
    remedy = (
        "The interval allows for one."
        if result["return_range"]
        else f"To allow for one, give {option('return_range')}."
    )
    return f"An outcome as rare as 1 in {episodes:,.0f} episodes could be missing from the logs. {remedy}"


def period_name(period: Json) -> str:
    """A period's first and last day, or its times if it lies within one."""
    start, end = period["start"], period["end"]
    if not (isinstance(start, str) and isinstance(end, str)):
        return f"{start} to {end}".replace(".0 ", " ").removesuffix(".0")
    if start[:10] == end[:10]:
        return start[:10] if start == end else f"{start[:10]} {start[11:19]} to {end[11:19]}"
    return f"{start[:10]} to {end[:10]}"


def render_evaluation(result: Json) -> RenderableType:
    """Lay out an evaluation's result for the terminal.

    Every string is wrapped in `Text`, so that nothing from the user is read as markup.
    """
    parts: list[RenderableType] = [*map(Text, _data_lines(result)), *_warnings(result["warnings"])]
    for policy in result["policies"]:
        parts += [Text(), *_policy(policy, result)]
    if len(result["policies"]) > 1 and result["ranking"]:
        parts += [Text(), Text("Ranking", style="bold"), *_ranking(result)]
        if unranked := [_name(one) for one in result["policies"] if not one["verdict"]["estimator"]]:
            parts.append(Text(f"Not ranked, for lack of an answer: {', '.join(unranked)}"))
    return Group(*parts)


def _data_lines(result: Json) -> Iterator[str]:
    ending = "go on with the model's value" if result["truncation"] == "bootstrap" else "end the return"
    yield (
        f"Episodes: {result['episodes']:,}   Steps: {result['steps']:,}   Gamma: {result['gamma']}   "
        f"Truncations {ending}"
    )
    figures = (("Undiscounted return", result["logged"]["return"]), ("Length", result["logged"]["length"]))
    if known := [
        f"{name} {of['mean']:.5g} ({of['min']:.5g} to {of['max']:.5g})" for name, of in figures if of
    ]:
        yield "   ".join(known)
    if result["truncated"]:
        yield f"Truncated: {result['truncated'] / result['episodes']:.1%} of the episodes"
    if cluster := result["cluster"]:
        yield f"Resampled by {cluster['column']!r}: {cluster['clusters']:,} clusters"
    if behaviour := result["behaviour"]:
        interval = "" if behaviour["low"] is None else f" (95% interval {_interval(behaviour)})"
        yield f"Logged mean return: {_number(behaviour)}{interval}"


def _policy(policy: Json, result: Json) -> Iterator[RenderableType]:
    fitted = result["fitted_behaviour"] is not None
    yield Text(f"Policy {_name(policy)}" + (" (against a fitted logging policy)" * fitted), style="bold")
    verdict = policy["verdict"]
    if verdict:
        yield Text(verdict["text"], style=_STYLES[verdict["status"]])
        for entry in (each for each in result["ranking"] if each["name"] == policy["name"]):
            yield _comparison(
                "gain", entry["gain"], _name(policy), "the logging policy", result, verdict["text"]
            )
        table = _table("Estimator", "Return", "95% interval", "Gain over logged", "Verdict")
        for key, entry in policy["estimates"].items():
            cells = key.upper(), _number(entry), _interval(entry), _difference(entry["gain"])
            table.add_row(*map(Text, cells), _statuses(entry, "gain"))
        yield table
    if periods := policy["periods"]:
        table = _table("Period", "Episodes", "Gain, which drifts" if periods["drift"] else "Gain")
        for each in periods["gains"]:
            table.add_row(*map(Text, (period_name(each), f"{each['episodes']:,}", _difference(each))))
        yield table
    if unseen := rarest_outcome(policy, result):
        yield Text(unseen)
    if policy["ess"] is not None:
        share = policy["largest_weight_share"]
        yield Text(
            f"Effective sample size {policy['ess']:,.1f}, mean weight {_number(policy['mean_weight'], 3)}"
            + ("" if share is None else f", largest weight's share {share:.1%}")
        )
    if (nll := policy["nll"])["steps"]:
        never = f"infinite, since it never takes {nll['impossible_steps']:,} of them"
        mean = never if nll["value"] is None else _number(nll)
        yield Text(f"Negative log-likelihood of {nll['steps']:,} logged actions: {mean}")
    for key in (key for key in policy["estimates"] if ESTIMATORS[key].caveat and not policy["model"]):
        yield Text(f"The {key.upper()} interval leaves out the model's own error.")
    yield from _warnings([text for text in policy["warnings"] if not verdict or text not in verdict["text"]])


def _ranking(result: Json) -> Iterator[RenderableType]:
    ranking = result["ranking"]
    table = _table("Policy", "Return", "Estimator", "Lead over the next", "Verdict")
    for entry in ranking:
        lead = _difference(entry["lead"]) if entry["lead"] else ""
        cells = _name(entry), _number(entry), entry["estimator"].upper(), lead
        table.add_row(*map(Text, cells), _statuses(entry, "lead"))
    yield table
    if result["ranking_widening"] > 1.005:
        yield Text(
            f"To hold for all policies at once, the leads' intervals and those of the gains in words are "
            f"{result['ranking_widening']:.2f} times as wide as one policy's."
        )
    if len(ranking) > 1:
        yield _comparison("lead", ranking[0]["lead"], _name(ranking[0]), _name(ranking[1]), result)


def _comparison(what: str, entry: Json, first: str, second: str, result: Json, said: str = "") -> Text:
    """A gain or a lead in words, without a reason that was just `said`."""
    status, reason = entry["verdict"]["status"], entry["verdict"]["reason"]
    sentences = [decision(entry, first, second, result["episodes"])]
    if entry["low"] is not None:
        opening = "Allowing for all the policies, its" if result["ranking_widening"] > 1.005 else "Its"
        sentences.append(f"{opening} {what} is {_difference(entry)}, which is {status}.")
    return Text(" ".join(sentences + [reason] * bool(reason and reason not in said)), style=_STYLES[status])


def _statuses(entry: Json, difference: str) -> Text:
    """The value's, and that of its gain or lead if it is another."""
    own, other = (each["verdict"]["status"] for each in (entry, entry[difference] or entry))
    return Text.assemble((own, _STYLES[own]), (f", {difference} {other}" * (other != own), _STYLES[other]))


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(
            heading, justify="right" if heading in ("Return", "Episodes") else "left", overflow="fold"
        )
    return table


def _name(policy: Json) -> str:
    # Rich would pass an escape sequence in a name on to the terminal.
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in policy["name"])


def _difference(entry: Json) -> str:
    if entry["low"] is None:
        return f"{entry['value']:+.3g}" if entry["verdict"]["status"] == "rough" and entry["value"] else ""
    return f"{entry['value']:+.3g} ({entry['low']:+.3g} to {entry['high']:+.3g})"


def _warnings(warnings: list[str]) -> list[Text]:
    return [Text.assemble(("Warning: ", "bold yellow"), warning) for warning in warnings]


def _number(entry: Json, digits: int = 5) -> str:
    if entry["value"] is not None:
        return f"{entry['value']:.{digits}g}"
    if "log_abs" in entry:
        return ("-" if entry["sign"] < 0 else "") + format_log(entry["log_abs"])
    return "none"


def _interval(estimate: Json) -> str:
    if estimate["low"] is None:
        # A warning at the top says when the episodes are too few.
        return "none" if estimate["reason"] == TOO_FEW_EPISODES else str(estimate["reason"])
    return f"{estimate['low']:.5g} to {estimate['high']:.5g}"
