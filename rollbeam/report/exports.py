"""The summary of an export, and its form as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollbeam.io.exports.build import Written
from rollbeam.io.exports.options import ExportOptions
from rollbeam.io.formats.registry import writer_class
from rollbeam.io.records import Json
from rollbeam.report.summaries import totals_json, write_summary_text


def export_summary(
    options: ExportOptions, written: Written, warnings: Sequence[str] = (), **details: Any
) -> Json:
    """The JSON summary of an export. `warnings` come from making the rows."""
    return {
        "destination": options.destination.url,
        "format": options.format,
        **totals_json(written.totals),
        "files": written.files,
        "bytes": written.bytes,
        "left_out": written.left_out,
        **details,
        **written.details,
        "warnings": [*warnings, *written.warnings],
    }


def export_summary_text(summary: Mapping[str, Any]) -> str:
    advice = writer_class(summary["format"]).advice(dict(summary)) if "format" in summary else []
    return "\n".join([write_summary_text(summary), *advice])
