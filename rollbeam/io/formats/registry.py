"""The formats that can be read, and telling which one a source is in."""

import importlib

from rollbeam.errors import DataError, UsageError
from rollbeam.io.formats.contract import Format, ReadOptions, Source

# In the order of detection. Modules are imported on use.
_BUILT_IN = {
    "transitions": "rollbeam.io.formats.transitions:Transitions",
    "rllib-rows": "rollbeam.io.formats.rllib.rows:RllibRows",
}


def format_names() -> list[str]:
    return list(_BUILT_IN)


def check_format_name(name: str | None) -> None:
    if name is not None and name not in format_names():
        raise UsageError(f"there is no format {name!r}. Choose from {', '.join(format_names())}.")


def load_format(name: str, options: ReadOptions) -> Format:
    check_format_name(name)
    module, _, attribute = _BUILT_IN[name].partition(":")
    loaded: Format = getattr(importlib.import_module(module), attribute)(options)
    return loaded


def detect(source: Source, options: ReadOptions) -> Format:
    for name in format_names():
        if (candidate := load_format(name, options)).recognises(source):
            return candidate
    raise DataError(
        f"{source.root}: no episodes in a known format were found ({', '.join(format_names())}). "
        "Check the path, or name the format with --from."
    )
