"""The summary of an export, and its form as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollbeam.io.exports.build import Written
from rollbeam.io.exports.options import ExportOptions
from rollbeam.io.records import Json
from rollbeam.report.summaries import totals_json, write_summary_text


def export_summary(
    options: ExportOptions, written: Written, warnings: Sequence[str] = (), **details: Any
) -> Json:
    """`warnings` and `details` come from making the rows."""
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
    lines = [write_summary_text(summary)]
    if "rllib" in summary:
        lines.append("Read it in RLlib with:")
        for method, settings in summary["rllib"].items():
            if arguments := ", ".join(f"{name}={value!r}" for name, value in settings.items()):
                lines.append(f"  config.{method}({arguments})")
    if summary.get("format") == "rllib-episodes":
        lines.append("For whole-episode returns, MARWIL also needs the buffer class in docs/exporting.md.")
    return "\n".join(lines)
