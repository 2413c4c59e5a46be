"""The commands that look after a dataset."""

from typing import Annotated

import typer

from rollbeam.cli import options as opt
from rollbeam.cli.console import progress_bars, show
from rollbeam.cli.options import argument, option

Dataset = Annotated[str, argument("DATASET", "A local path or a cloud URL.")]


def verify(dataset: Dataset, storage: opt.Storage = None, as_json: opt.AsJson = False) -> None:
    """Check every file and episode of a dataset.

    The exit status is 1 if anything is damaged.
    """
    from rollbeam.io import verify as checking
    from rollbeam.io.storage import Location
    from rollbeam.report.upkeep import verification, verification_text

    root = Location.of(dataset, opt.json_object(storage, "--storage-options"))
    with progress_bars() as progress:
        checked = 0

        def on_file(done: int, total: int) -> None:
            nonlocal checked
            checked = done
            if not done:
                progress("files", total, lambda: checked)

        verdict = checking.verify(root, on_file)
    show(verification(root, verdict), as_json, verification_text)
    if verdict.problems:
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
    from rollbeam.io import clean as removing
    from rollbeam.io.storage import Location
    from rollbeam.recording.delivery import publish_abandoned
    from rollbeam.report.upkeep import cleaning, cleaning_text

    root = Location.of(dataset, opt.json_object(storage, "--storage-options"))
    age = opt.seconds(older_than)
    recovered = publish_abandoned(root)
    show(cleaning(root, *removing.clean(root, age), recovered), as_json, cleaning_text)
