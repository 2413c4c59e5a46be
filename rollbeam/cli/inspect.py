"""The command that describes episodes. It imports as it runs, so that `--help` is quick."""

from typing import Annotated

import rollbeam
from rollbeam.cli import options as opt
from rollbeam.cli.groups import Keywords, read_options, with_group
from rollbeam.cli.options import argument, option
from rollbeam.cli.output import show, working


@with_group("reading", read_options)
def inspect(
    *,
    data: Annotated[str, argument("DATA", "A dataset, or anything that convert reads.")],
    by: Annotated[
        str | None, option("--by", "COLUMN", "Break the episodes down by a tag or other column.")
    ] = None,
    report: Annotated[
        str | None, option("--report", "FILE.html", "Also write a page of charts. This reads the rows.")
    ] = None,
    reading: Keywords,
    format_options: opt.FormatOptions = None,
    storage: opt.Storage = None,
    as_json: opt.AsJson = False,
) -> None:
    """Count and describe episodes."""
    from rollbeam.report.inspection import inspection_text

    with working():
        result = rollbeam.inspect(
            data, by=by, report=report, **reading, **opt.common(format_options, storage)
        )
    show(result, as_json, inspection_text)
