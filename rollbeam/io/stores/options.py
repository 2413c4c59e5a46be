"""Which storage options apply to which cloud."""

import json
import os
from collections.abc import Mapping
from typing import Any

from rollbeam.errors import UsageError
from rollbeam.io.stores.urls import CLOUDS, other_protocols

VARIABLE = "ROLLBEAM_STORAGE_OPTIONS"
_SECTIONS = CLOUDS | {"azure": "azure"}
_EXAMPLE = """Write it like '{"s3": {"endpoint_url": "https://HOST"}}'."""


def options_for(cloud: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The client's keywords. `given` wins over the environment, and a scheme's section over the flat form."""
    return _chosen(cloud, _from_environment(), VARIABLE) | _chosen(cloud, given, "storage options")


def _chosen(cloud: str, options: Mapping[str, Any], place: str) -> dict[str, Any]:
    protocols = [*_SECTIONS, *other_protocols()]
    sections = {
        name
        for name, value in options.items()
        if name in _SECTIONS or (name in protocols and isinstance(value, Mapping))
    }
    # The flat form is for the clouds alone, or a cloud's token might be sent to some other server.
    chosen = {name: value for name, value in options.items() if name not in sections and cloud in _SECTIONS}
    for name, section in options.items():
        if _SECTIONS.get(name, name) == cloud:
            if not isinstance(section, Mapping):
                raise UsageError(f"{name!r} must hold an object", _EXAMPLE, place=place)
            chosen.update(section)
    return chosen


def _from_environment() -> dict[str, Any]:
    try:
        options = json.loads(os.environ.get(VARIABLE, "").strip() or "{}")
    except json.JSONDecodeError as error:
        problem = f"is not JSON ({error.msg} at character {error.pos})"
    else:
        if isinstance(options, dict):
            return options
        problem = "must be a JSON object"
    # Outside the handler, because the decoder's error carries the whole text.
    raise UsageError(f"{VARIABLE} {problem}", _EXAMPLE)
