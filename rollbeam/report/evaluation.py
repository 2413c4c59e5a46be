"""An evaluation's result for the terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rollbeam.estimators.diagnostics import format_log


def render_evaluation(result: Mapping[str, Any]) -> RenderableType:
    """Every string is wrapped in `Text`, so that nothing from the user is read as markup."""
    behaviour = result["behaviour"]
    interval = "" if behaviour["low"] is None else f" (95% interval {_interval(behaviour)})"
    parts: list[RenderableType] = [
        Text(f"Episodes: {result['episodes']:,}   Steps: {result['steps']:,}   Gamma: {result['gamma']}"),
        Text(f"Logged mean return: {_number(behaviour)}{interval}"),
        *_warnings(result["warnings"]),
    ]
    for policy in result["policies"]:
        parts += [Text(), *_policy(policy)]
    return Group(*parts)


def _policy(policy: Mapping[str, Any]) -> Iterator[RenderableType]:
    # Rich would pass an escape sequence in a name on to the terminal.
    name = "".join(char if char.isprintable() else repr(char)[1:-1] for char in policy["name"])
    yield Text(f"Policy {name}", style="bold")
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column("Estimator", no_wrap=True)
    table.add_column("Return", justify="right", no_wrap=True)
    table.add_column("95% interval", overflow="fold")
    for key, estimate in policy["estimates"].items():
        table.add_row(Text(key.upper()), Text(_number(estimate)), Text(_interval(estimate)))
    yield table
    share = policy["largest_weight_share"]
    yield Text(
        f"Effective sample size {policy['ess']:,.1f}, mean weight {_number(policy['mean_weight'], 3)}"
        + ("" if share is None else f", largest weight's share {share:.1%}")
    )
    if "dm" in policy["estimates"]:
        yield Text("The DM interval leaves out the model's own error.")
    yield from _warnings(policy["warnings"])


def _warnings(warnings: list[str]) -> list[Text]:
    return [Text.assemble(("Warning: ", "bold yellow"), warning) for warning in warnings]


def _number(entry: Mapping[str, Any], digits: int = 5) -> str:
    if entry["value"] is not None:
        return f"{entry['value']:.{digits}g}"
    if "log_abs" in entry:
        return ("-" if entry["sign"] < 0 else "") + format_log(entry["log_abs"])
    return "none"


def _interval(estimate: Mapping[str, Any]) -> str:
    if estimate["low"] is None:
        return str(estimate["reason"])
    return f"{estimate['low']:.5g} to {estimate['high']:.5g}"
