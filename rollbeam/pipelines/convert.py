"""`rollbeam.convert`: append the steps that the dataset does not hold yet."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from rollbeam.io.dataset.log import Version
from rollbeam.io.sources.contract import ReadOptions
from rollbeam.io.sources.discovery import source_roots
from rollbeam.io.sources.planning import SourceReader
from rollbeam.io.sources.registry import DATASET
from rollbeam.io.storage.location import Location, PathLike, StorageOptions
from rollbeam.pipelines.conversion import ConvertJob
from rollbeam.pipelines.edits import Edits, Transform
from rollbeam.pipelines.export import ExportJob
from rollbeam.pipelines.options import (
    Age,
    ColumnMapping,
    FormatOptions,
    export_options,
    read_options,
    seconds,
    write_options,
)
from rollbeam.pipelines.running import Run, runs_job


@runs_job
def convert(
    sources: PathLike | Sequence[PathLike],
    destination: PathLike,
    *,
    where: str | None = None,
    version: Version = None,
    format: str | None = None,
    mapping: ColumnMapping = None,
    done_means: str | None = None,
    time_limit: int | None = None,
    id_scope: str = "source",
    spaces: Any = None,
    videos: bool = True,
    on_error: str = "fail",
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    min_age: Age = 0,
    idle_timeout: Age | None = None,
    replace: bool = False,
    transform: Transform = None,
    stepwise: bool = False,
    drop: Sequence[str] = (),
    to: str = "transitions",
    pack: Sequence[str] = (),
    fps: float | None = None,
    format_options: FormatOptions = None,
    max_rows_per_file: int | None = None,
    max_file_size: int | str | None = None,
    compress: Mapping[str, str] | None = None,
    layout: str = "full",
    images: str = "auto",
    tags: Mapping[str, str] | None = None,
    storage_options: StorageOptions = None,
    workers: int = 1,
    beam_args: Sequence[str] = (),
) -> Run:
    """Turn logged episodes into a dataset.

    Called again, it converts only the steps that are new. The arguments from `to` to `storage_options` are
    those of `rollbeam.write`.

    Args:
        sources: A file or folder of logged episodes, or a list of them.
        destination: A new or existing dataset, local or in a cloud store.
        where: Selects whole episodes, as in `return > 100 AND hash < 0.8` (docs/selecting.md).
        version: For a source that is a dataset: a commit's number, or a time.
        format: The sources' format. By default it is detected.
        mapping: By our column name, where a table keeps it: a name, a list or a glob.
        done_means: "terminated" or "truncated", for an end whose reason the source does not give.
        time_limit: An episode of this many steps was truncated.
        id_scope: "file" if each of a table's files numbers its own episodes, or to keep equal episodes
            of files without ids.
        spaces: An environment, as for `rollbeam.record`, whose spaces the episodes have.
        videos: False leaves out the observations that are kept as video.
        on_error: "skip" leaves out damaged files and records, and lists them.
        delimiter: What separates a table's cells, if it is not detected. `decimal` is its decimal mark, and
            `encoding` that of its text.
        min_age: Leave younger files for the next run. Give seconds, a timedelta, or text such as "10m".
        idle_timeout: Close as truncated the dataset's open episodes that have had no step for this long.
        replace: Take a corrected file in the place of its earlier rows, and rebuild damaged data files.
        transform: A function, or `package.module:function`, that takes `Episodes` and returns them changed
            by `replace`. Each episode comes whole, and one that decodes to over 2 GiB is refused.
        stepwise: The function treats each step alone, so episodes of any size may come in pieces.
        drop: Columns, or members such as "obs.camera", to leave out after that.
        workers: How many processes to use.
        beam_args: Beam's own options, such as `["--runner=DataflowRunner"]`, to run it elsewhere.

    Returns:
        What was written, as `rollbeam convert --json` prints it.

    Raises:
        RollbeamError: Among other causes, some files were left unread. The rest are then converted, and
            the error's `summary` says what was written.
    """
    edits = Edits(transform, drop, stepwise)
    root, reading = Location.of(destination, storage_options), read_options(locals())
    reader = SourceReader(
        source_roots(sources, storage_options), reading, root, seconds(min_age), edits.label, replace
    )
    idle = None if idle_timeout is None else seconds(idle_timeout)
    if (export := export_options(to, root, locals())) is None:
        reader = dataclasses.replace(reader, patience=math.inf if idle is None else idle)
        return Run(ConvertJob(reader, root, write_options(locals()), None, edits, idle), workers, beam_args)
    (first, *others), is_plain = reader.roots, reading in (ReadOptions(), ReadOptions(DATASET))
    job = ExportJob.of(
        export,
        [reader.roots, reading, edits.label, idle],
        lambda staged: ConvertJob(reader, staged, export.staging_options, export, edits, idle),
        source=first if is_plain and not (others or tags or edits.label) and idle is None else None,
    )
    return Run(job, workers, beam_args)
