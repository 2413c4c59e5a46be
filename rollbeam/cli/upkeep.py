"""The commands that look after a dataset."""

from typing import Annotated

import typer

import rollbeam
from rollbeam.cli import options as opt
from rollbeam.cli.options import argument, option
from rollbeam.cli.output import show, working

Dataset = Annotated[str, argument("DATASET", "A local path or a cloud URL.")]


def verify(dataset: Dataset, storage: opt.Storage = None, as_json: opt.AsJson = False) -> None:
    """Check every file and episode of a dataset.

    The exit status is 1 if anything is damaged.
    """
    from rollbeam.report.upkeep import verification_text

    with working():
        result = rollbeam.verify(dataset, storage_options=opt.json_object(storage, "storage_options"))
    show(result, as_json, verification_text)
    if not result["ok"]:
        raise typer.Exit(1)


def clean(
    dataset: Dataset,
    older_than: Annotated[
        str, option("--older-than", "AGE", "Such as 30m, 12h or 7d. Make it longer than your longest job.")
    ] = "24h",
    storage: opt.Storage = None,
    as_json: opt.AsJson = False,
) -> None:
    """Remove old files that failed runs left in staging."""
    from rollbeam.report.upkeep import cleaning_text

    storage_options = opt.json_object(storage, "storage_options")
    show(
        rollbeam.clean(dataset, older_than=older_than, storage_options=storage_options),
        as_json,
        cleaning_text,
    )
