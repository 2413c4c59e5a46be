"""Filling a page's template. Every value is escaped: none is ever marked as safe."""

import base64
import functools
import hashlib
import math
import re
from collections.abc import Mapping
from typing import Any

import jinja2
from rich.filesize import decimal

from rollbeam.estimators.diagnostics import format_log
from rollbeam.report.summaries import counted

# What HTML or XML cannot hold, what would not be seen, and what would reorder the text around it.
_UNSHOWABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def visible(text: str) -> str:
    return _UNSHOWABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def clipped(text: str, longest: int) -> str:
    """Cut in the middle, since paths and checkpoints' names differ at their ends."""
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[-(longest // 2) :]}"


def number(value: float | None, digits: int = 4) -> str:
    """At least `digits` digits, and no exponent for the sizes that people write without one."""
    if value is None or math.isnan(value):
        return "unknown"
    if 10 ** (digits - 1) <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value + 0.0:,.{digits}g}"


def amount(entry: Mapping[str, Any]) -> str:
    """A number of an evaluation's result, which may lie outside float64."""
    if "log_abs" in entry:
        return ("-" if entry["sign"] < 0 else "") + format_log(entry["log_abs"])
    return _as_precise_as(entry, entry["value"])


def interval(entry: Mapping[str, Any]) -> str:
    if entry["low"] is None:
        return "no interval"
    return " to ".join(_as_precise_as(entry, entry[end]) for end in ("low", "high"))


def without_noise(difference: Mapping[str, Any], size: float) -> Mapping[str, Any]:
    """A difference of numbers of that `size`, with 0 for what is only their rounding error."""
    noise = (key for key in ("value", "low", "high") if 0 < abs(difference[key] or 0) < 1e-12 * abs(size))
    return {**difference, **dict.fromkeys(noise, 0.0)}


def _as_precise_as(entry: Mapping[str, Any], value: float | None) -> str:
    """`value` to the place of the second digit of the interval's width."""
    low, high = entry.get("low") or 0.0, entry.get("high") or 0.0
    size, width = max(abs(low), abs(high)), high - low
    # Ends that differ only by rounding are the same number.
    if value is None or not 1e-4 < size < 1e12 or width < 1e-10 * size:
        return number(value)
    return f"{value:z,.{max(0, 1 - math.floor(math.log10(width)))}f}"


def percent(share: float | None) -> str:
    if share is None:
        return "unknown"
    if 0 < share < 0.001:
        return "under 0.1%"
    return "over 99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def data_uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _script_hash(template: str) -> str:
    """What a content security policy needs to let this script run, and no other."""
    return f"sha256-{base64.b64encode(hashlib.sha256(render(template).encode()).digest()).decode()}"


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rollbeam.report.pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # A macro's result is a subclass of str, and is markup whose values have been through here.
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    environment.filters.update(
        number=number,
        amount=amount,
        interval=interval,
        percent=percent,
        without_noise=without_noise,
        counted=counted,
        clipped=clipped,
        bytes=decimal,
        whole="{:,}".format,
    )
    environment.globals["script_hash"] = _script_hash
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment
