"""The commands that look after a dataset."""

from typing import Annotated

import typer

import rollbeam
from rollbeam.cli import options as opt
from rollbeam.cli.options import argument, option
from rollbeam.cli.output import show, working

Dataset = Annotated[str, argument("DATASET", "A local path or a cloud URL.")]
Yes = Annotated[bool, option("--yes", None, "Go ahead without asking.")]


def _run(name: str, text: str, storage: str | None, as_json: bool, **keywords: object) -> dict[str, object]:
    """Call the function `name`, and print its result as JSON or through the report's function `text`."""
    from rollbeam.report import maintenance

    with working():
        result = getattr(rollbeam, name)(
            **keywords, storage_options=opt.json_object(storage, "storage_options")
        )
    show(result, as_json, getattr(maintenance, text))
    return dict(result)


def history(dataset: Dataset, storage: opt.Storage = None, as_json: opt.AsJson = False) -> None:
    """List a dataset's versions."""
    _run("history", "history_text", storage, as_json, dataset=dataset)


def compact(
    context: typer.Context,
    dataset: Dataset,
    where: Annotated[
        str | None, option("--where", "PREDICATE", "Consider only the files that hold such an episode.")
    ] = None,
    max_rows: opt.MaxRows = None,
    max_size: opt.MaxSize = None,
    compress: opt.Compress = None,
    layout: Annotated[
        str | None, option("--layout", "full|compact", "By default, files keep theirs.")
    ] = None,
    images: Annotated[str | None, option("--images", "auto|raw", "By default, files keep theirs.")] = None,
    storage: opt.Storage = None,
    workers: opt.Workers = 1,
    as_json: opt.AsJson = False,
) -> None:
    """Merge a dataset's small files, and join its episodes' pieces."""
    writing = opt.write_options(max_rows, max_size, compress) | {"layout": layout, "images": images}
    del writing["tags"]
    running = {"workers": workers, "beam_args": context.obj or ()}
    _run("compact", "compaction_text", storage, as_json, dataset=dataset, where=where, **writing, **running)


def delete(
    dataset: Dataset,
    where: Annotated[str, option("--where", "PREDICATE", "The episodes to remove, such as: user = 'alice'")],
    yes: Yes = False,
    storage: opt.Storage = None,
    as_json: opt.AsJson = False,
) -> None:
    """Remove whole episodes from a dataset."""
    _run("delete", "deletion_text", storage, as_json, dataset=dataset, where=where, yes=yes)


def restore(
    dataset: Dataset,
    version: Annotated[str, option("--version", "N|TIME", "The version to bring back.")],
    yes: Yes = False,
    storage: opt.Storage = None,
    as_json: opt.AsJson = False,
) -> None:
    """Make a dataset as it was at an earlier version."""
    _run("restore", "restoring_text", storage, as_json, dataset=dataset, version=version, yes=yes)


def verify(
    dataset: Dataset, version: opt.Version = None, storage: opt.Storage = None, as_json: opt.AsJson = False
) -> None:
    """Check every file and episode of a dataset.

    The exit status is 1 if anything is damaged.
    """
    if not _run("verify", "verification_text", storage, as_json, dataset=dataset, version=version)["ok"]:
        raise typer.Exit(1)


def clean(
    dataset: Dataset,
    older_than: Annotated[
        str, option("--older-than", "AGE", "Such as 30m, 12h or 7d. Make it longer than your longest job.")
    ] = "24h",
    keep_versions: Annotated[
        str, option("--keep-versions", "AGE", "How long a version stays once it has been replaced.")
    ] = "7d",
    storage: opt.Storage = None,
    as_json: opt.AsJson = False,
) -> None:
    """Remove the files of failed runs and of old versions."""
    ages = {"older_than": older_than, "keep_versions": keep_versions}
    _run("clean", "cleaning_text", storage, as_json, dataset=dataset, **ages)
