"""The JSON that `inspect` gives, and its form as text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.filesize import decimal

from rollbeam.io.dataset.metadata import Json, LogState
from rollbeam.io.sources.contract import Notes
from rollbeam.io.storage.location import Location
from rollbeam.report.summaries import counted, note_warnings, totals_json


@dataclass
class Description:
    """What `inspect` found.

    `state` is the log's, or what converting the selection would give. `sizes` are its files'.
    """

    state: LogState
    sizes: list[int]
    by: str | None = None
    groups: list[Json] | None = None


def inspection(root: Location, found: Description, notes: Notes) -> Json:
    state = found.state
    columns = {}
    if state.schema is not None:
        steps = {
            field.name: str(state.schema.spec.space(field.name) or field.type)
            for field in state.schema.fields
        }
        columns = {"eps_id": "string", "t": "int64", **steps, "terminateds": "bool", "truncateds": "bool"}
    return {
        "path": root.url,
        **totals_json(state.totals),
        "open": state.open,
        "files": len(found.sizes),
        "bytes": sum(found.sizes),
        "commits": state.version,
        "columns": columns,
        "origins": [
            {"origin": json.loads(origin), "episodes": episodes, "steps": steps}
            for origin, (episodes, steps) in state.origins.items()
        ],
        **({} if found.groups is None else {"by": found.by, "groups": found.groups}),
        "warnings": note_warnings(notes),
    }


def inspection_text(found: Mapping[str, Any]) -> str:
    ends = endings_text(found)
    mean = found["reward_sum"] is not None and found["episodes"]
    rows = {
        "episodes": f"{found['episodes']:,}" + (f" ({ends})" if ends else ""),
        "steps": f"{found['steps']:,}",
        "reward": f"{found['reward_sum']:,.6g} in all, {found['reward_sum'] / mean:,.6g} per episode"
        if mean
        else "unknown",
        "files": f"{found['files']:,} ({decimal(found['bytes'])})",
    }
    lines = [found["path"], *_aligned(rows), "columns", *_aligned(found["columns"])]
    if found["origins"]:
        lines += ["came from", *origin_lines(found, "  ")]
    if "groups" in found:
        lines += ["groups", *_group_lines(found["by"], found["groups"])]
    if "report" in found:
        lines.append(f"Report: {found['report']}")
    return "\n".join(lines)


_END_KEYS = ("terminated", "truncated", "ended_unknown", "open")


def endings_text(found: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{found[key]:,} {key.replace('_unknown', ' for an unknown reason')}"
        for key in _END_KEYS
        if found[key]
    )


def origin_lines(found: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for part in found["origins"]:
        yield from _origin_lines(part["origin"], f"{counted(part['episodes'], 'episode')}: ", indent)


def _aligned(rows: Mapping[str, str]) -> list[str]:
    width = max(map(len, rows), default=0)
    return [f"  {name:<{width}}  {value}" for name, value in rows.items()]


def origin_text(origin: Mapping[str, Any]) -> str:
    words = [origin.get("command", "unknown"), *origin.get("sources", ())]
    words += [
        f"{key}={origin[key]}"
        for key in ("env", "policy", "seed", "where", "edits", "version")
        if key in origin
    ]
    words += [f"tag {key}={value}" for key, value in origin.get("tags", {}).items()]
    return " ".join(map(str, words))


def _origin_lines(origin: Mapping[str, Any], label: str, indent: str) -> Iterator[str]:
    yield f"{indent}{label}{origin_text(origin)}"
    for earlier in origin.get("from", ()):
        yield from _origin_lines(earlier, "from ", indent + "  ")


def _group_lines(by: str, groups: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    rows = [(by, "episodes", "steps", "mean return")]
    for group in groups:
        mean = "unknown" if group["mean_return"] is None else f"{group['mean_return']:,.6g}"
        value = "(none)" if group["value"] is None else str(group["value"])
        rows.append((value, f"{group['episodes']:,}", f"{group['steps']:,}", mean))
    width = max(len(row[0]) for row in rows)
    for value, *numbers in rows:
        yield f"  {value:<{width}}" + "".join(f"{number:>14}" for number in numbers)
