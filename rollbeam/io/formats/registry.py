"""The formats that can be read, and telling which one a source is in."""

import functools
from importlib.metadata import EntryPoint, entry_points

from rollbeam.errors import DataError, UsageError, describe, option
from rollbeam.io.formats.contract import Format, Source
from rollbeam.io.formats.options import ReadOptions
from rollbeam.io.formats.parquet_files import open_parquet, parquet_files

ENTRY_POINT_GROUP = "rollbeam.formats"
# In the order of detection: the more particular a layout, the earlier. Modules are imported on use.
_BUILT_IN = {
    "transitions": "rollbeam.io.formats.transitions:Transitions",
    "minari": "rollbeam.io.formats.minari.reader:Minari",
    "rlds": "rollbeam.io.formats.rlds.reader:Rlds",
    "lerobot": "rollbeam.io.formats.lerobot.reader:LeRobot",
    "d4rl": "rollbeam.io.formats.d4rl:D4rl",
    "npz": "rollbeam.io.formats.npz.reader:Npz",
    "rllib-rows": "rollbeam.io.formats.rllib.rows:RllibRows",
    "rllib-episodes": "rollbeam.io.formats.rllib.episodes:RllibEpisodes",
    "rllib-json": "rollbeam.io.formats.rllib.sample_batches:RllibJson",
    "table": "rollbeam.io.formats.tables.table:Table",
}
_MAPPABLE = ("lerobot", "table")


@functools.cache
def _formats() -> dict[str, EntryPoint]:
    """Other packages' formats are tried first, as ours would take many of their files for plain tables."""
    theirs = {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
    ours = {name: EntryPoint(name, value, ENTRY_POINT_GROUP) for name, value in _BUILT_IN.items()}
    return {name: point for name, point in sorted(theirs.items()) if name not in ours} | ours


def check_format_name(name: str | None) -> None:
    if name is not None and name not in _formats():
        raise UsageError(
            f"there is no format {name!r}", f"Choose from {', '.join(_formats())}.", place=option("format")
        )


def load_format(name: str, options: ReadOptions) -> Format:
    """The format that a source is to be read in."""
    check_format_name(name)
    if options.mapping and name not in _MAPPABLE:
        raise UsageError(
            f"the {name} format has fixed names, so nothing would be mapped",
            "Leave it out, and convert any tables with a command of their own.",
            place=option("mapping"),
        )
    return _loaded(name, options)


def _loaded(name: str, options: ReadOptions) -> Format:
    try:
        loaded: Format = _formats()[name].load()(options)
    except Exception as error:
        raise UsageError(
            f"the format {name!r} did not load ({describe(error)})",
            f"Repair or uninstall its package, or name another format with {option('format')}.",
        ) from error
    return loaded


def detect(source: Source, options: ReadOptions) -> str:
    for name in _formats():
        if _loaded(name, options).recognises(source):
            return name
    for entry in parquet_files(source)[:1]:
        with open_parquet(entry.location):  # Damage is the likelier cause, so say that.
            pass
    raise DataError(
        f"no episodes in a known format were found ({', '.join(_formats())})",
        f"Check the path, or name the format with {option('format')}.",
        place=source.root,
    )
