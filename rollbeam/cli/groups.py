"""Sets of options that several commands share, each parsed into the keywords of the Python functions."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from rollbeam.cli.options import option, pairs

Command = Callable[..., Any]
Keywords = dict[str, Any]


def with_group(name: str, build: Callable[..., Any]) -> Callable[[Command], Command]:
    """Put `build`'s options in the place of the command's parameter `name`, which gets what it returns."""

    def decorate(command: Command) -> Command:
        group = inspect.signature(build).parameters

        @functools.wraps(command)
        def call(**arguments: Any) -> Any:
            built = build(**{key: arguments.pop(key) for key in group})
            return command(**arguments, **{name: built})

        parameters = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for own in inspect.signature(command).parameters.values()
            for parameter in (group.values() if own.name == name else [own])
        ]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return call

    return decorate


def write_options(
    max_rows: Annotated[
        int | None, option("--max-rows-per-file", "N", "Start a new file at this many rows.")
    ] = None,
    max_size: Annotated[
        str | None, option("--max-file-size", "SIZE", "Start a new file at this size; 256MiB by default.")
    ] = None,
    compress: Annotated[
        list[str] | None,
        option(
            "--compress", "COLUMN=CODEC[:LEVEL]", "zstd (the default), snappy, gzip, lz4, brotli or none."
        ),
    ] = None,
    layout: Annotated[
        str, option("--layout", "full|compact", "compact leaves out each new_obs that the next row repeats.")
    ] = "full",
    tags: Annotated[list[str] | None, option("--tag", "KEY=VALUE", "Add a constant text column.")] = None,
) -> Keywords:
    return {
        "max_rows_per_file": max_rows,
        "max_file_size": max_size,
        "compress": pairs(compress, "compress", "COLUMN=CODEC[:LEVEL]"),
        "layout": layout,
        "tags": pairs(tags, "tags", "KEY=VALUE"),
    }


def read_options(
    where: Annotated[
        str | None,
        option("--where", "PREDICATE", "Select whole episodes, such as: return > 100 AND hash < 0.8"),
    ] = None,
    source_format: Annotated[
        str | None, option("--from", "FORMAT", "The source's format, if detection fails.")
    ] = None,
    mapping: Annotated[
        list[str] | None,
        option("--map", "OURS=THEIRS", "Where a table keeps a column: a name, a,b,c or a glob."),
    ] = None,
    done_means: Annotated[
        str | None, option("--done-means", "terminated|truncated", "What an end with no stated reason is.")
    ] = None,
    time_limit: Annotated[
        int | None, option("--time-limit", "N", "Episodes of N steps were truncated.")
    ] = None,
    id_scope: Annotated[
        str, option("--id-scope", "source|file", "Whether a table's episode ids hold across its files.")
    ] = "source",
    spaces: Annotated[str | None, option("--spaces", "ENV", "Take the spaces from this environment.")] = None,
    no_videos: Annotated[
        bool, option("--no-videos", None, "Leave out the observations kept as video.")
    ] = False,
    on_error: Annotated[
        str, option("--on-error", "fail|skip", "What a damaged file or record does.")
    ] = "fail",
    delimiter: Annotated[
        str | None, option("--delimiter", "CHARACTER", "What separates a table's cells.")
    ] = None,
    decimal: Annotated[str | None, option("--decimal", ".|,", "A table's decimal mark.")] = None,
    encoding: Annotated[
        str | None, option("--encoding", "NAME", "A table's text encoding, such as cp1252.")
    ] = None,
) -> Keywords:
    return {
        "format": source_format,
        "where": where,
        "mapping": pairs(mapping, "mapping", "OURS=THEIRS"),
        "done_means": done_means,
        "time_limit": time_limit,
        "id_scope": id_scope,
        "spaces": spaces,
        "videos": not no_videos,
        "on_error": on_error,
        "delimiter": delimiter,
        "decimal": decimal,
        "encoding": encoding,
    }
