"""The registry of formats: each name's reader, writer and options, and detecting a source's format."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any

from rollbeam.errors import DataError, UsageError, describe, option
from rollbeam.io.formats.parquet_files import open_parquet, parquet_files
from rollbeam.io.sources.contract import (
    LFS_POINTER_BYTES,
    Format,
    ReadOptions,
    Source,
    open_source,
    option_names,
    typed_options,
)
from rollbeam.io.storage.location import Entry

if TYPE_CHECKING:
    from rollbeam.io.export.writer import Writer

ENTRY_POINT_GROUP = "rollbeam.formats"
DATASET = "transitions"  # Our own format.
# In the order of detection: the more particular a layout, the earlier. Modules are imported on use.
_BUILT_IN = {
    DATASET: "rollbeam.io.formats.transitions:Transitions",
    "minari": "rollbeam.io.formats.minari.reader:Minari",
    "rlds": "rollbeam.io.formats.rlds.reader:Rlds",
    "lerobot": "rollbeam.io.formats.lerobot.reader:LeRobot",
    "d4rl": "rollbeam.io.formats.d4rl:D4rl",
    "hdf5": "rollbeam.io.formats.arrays.reader:Hdf5",
    "npz": "rollbeam.io.formats.arrays.reader:Npz",
    "zarr": "rollbeam.io.formats.arrays.reader:Zarr",
    "rllib-rows": "rollbeam.io.formats.rllib.rows:RllibRows",
    "rllib-episodes": "rollbeam.io.formats.rllib.episodes:RllibEpisodes",
    "rllib-json": "rollbeam.io.formats.rllib.sample_batches:RllibJson",
    "table": "rollbeam.io.formats.tables.reader:Table",
    "jsonl": "rollbeam.io.formats.tables.reader:JsonLinesTable",
}


@functools.cache
def _formats() -> dict[str, EntryPoint]:
    """Other packages' formats are tried first, as ours would take many of their files for plain tables."""
    theirs = {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
    ours = {name: EntryPoint(name, value, ENTRY_POINT_GROUP) for name, value in _BUILT_IN.items()}
    return {name: point for name, point in sorted(theirs.items()) if name not in ours} | ours


def format_names() -> list[str]:
    return list(_formats())


def check_format_name(name: str | None) -> None:
    if name is not None and name not in _formats():
        raise UsageError(
            f"there is no format {name!r}", f"Choose from {', '.join(_formats())}.", place=option("format")
        )


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UsageError(
            f"the format {name!r} did not load ({describe(error)})",
            f"Repair or uninstall its package, or name another format with {option('format')}.",
        ) from error


def format_class(name: str) -> type[Format]:
    check_format_name(name)
    with _loading(name):
        found: type[Format] = _formats()[name].load()
    return found


def load_format(name: str, options: ReadOptions) -> Format:
    """The reader for a source that is in this format."""
    if options.mapping and not format_class(name).takes_mapping:
        raise UsageError(
            f"the {name} format has fixed names, so nothing would be mapped",
            "Leave it out, and convert any tables separately.",
            place=option("mapping"),
        )
    return _reader(name, options)


def _reader(name: str, options: ReadOptions) -> Format:
    kind = format_class(name)
    with _loading(name):
        return kind(options)


def writable_formats() -> list[str]:
    return [name for name in _formats() if format_class(name).writer is not None]


def writer_class(name: str) -> "type[Writer]":
    if name not in _formats() or (writer := format_class(name).writer) is None:
        raise UsageError(
            f"there is no export format {name!r}",
            f"Choose from {', '.join(writable_formats())}, or write a dataset of {DATASET}.",
        )
    writer.name = name
    return writer


def split_format_options(
    given: Mapping[str, Any], *, reads: bool, to: str = DATASET
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Check formats' own options, and return those for reading and those for the writer of `to`.

    A source's format may not be known yet, so an option that any reader has is accepted.
    """
    if not given:
        return {}, {}
    readers = [format_class(name).Options for name in _formats() if reads]
    writers = [] if to == DATASET else [writer_class(to).Options]
    for declared in (*readers, *writers):
        typed_options(declared, given)
    reading, writing = (
        {name: given[name] for declared in side for name in option_names(declared) if name in given}
        for side in (readers, writers)
    )
    for name in sorted(given.keys() - reading.keys() - writing.keys()):
        if owners := [
            each for each in writable_formats() if name in option_names(writer_class(each).Options)
        ]:
            named = option(name) if name in ("pack", "fps") else f"the option {name}"  # Keywords too.
            raise UsageError(f"{named} applies to {' and '.join(owners)}, not to {to}", "Leave it out.")
        known = sorted({each for declared in (*readers, *writers) for each in option_names(declared)})
        remedy = f"Choose from {', '.join(known)}." if known else "Leave it out."
        raise UsageError(f"no format here has the option {name!r}", remedy, place=option("format_options"))
    return reading, writing


def format_holding(entry: Entry, options: ReadOptions) -> str | None:
    """The format in which a single file has steps, if there is one."""
    for name in _formats():
        with contextlib.suppress(DataError, UsageError):  # A format's extra may not be installed.
            if _reader(name, options).holds_steps(entry):
                return name
    return None


def detect(source: Source, options: ReadOptions) -> str:
    for name in _formats():
        if _reader(name, options).recognises(source):
            return name
    for entry in [entry for entry in source.files if entry.size in LFS_POINTER_BYTES][:20]:
        open_source(entry.location).close()  # It says so if this is a pointer.
    for entry in parquet_files(source)[:1]:
        with open_parquet(entry.location):  # Damage is the likelier cause, so say that.
            pass
    raise DataError(
        f"no episodes in a known format were found ({', '.join(_formats())})",
        f"Check the path, or name the format with {option('format')}.",
        place=source.root,
    )
