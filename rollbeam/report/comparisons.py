"""What a gain or a lead decides, in words. The terminal and the page say the same."""

from collections.abc import Mapping
from typing import Any

from rollbeam.errors import option

Json = Mapping[str, Any]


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
    if verdict["status"] == "usable":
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
