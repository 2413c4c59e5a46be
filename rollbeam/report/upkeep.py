"""The JSON and text of `verify` and `clean`."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.filesize import decimal

from rollbeam.io.records import Json
from rollbeam.io.storage import Entry, Location
from rollbeam.io.verify import Verification
from rollbeam.report.summaries import counted


def verification(root: Location, verdict: Verification) -> Json:
    more = [f"{counted(verdict.unlisted_problems, 'more episode')} with gaps or repeats."]
    return {
        "path": root.url,
        "ok": not verdict.problems,
        "files": len(verdict.state.files),
        "episodes": verdict.state.totals.episodes,
        "steps": verdict.state.totals.steps,
        "problems": verdict.problems + (more if verdict.unlisted_problems else []),
        "warnings": verdict.warnings,
    }


def verification_text(found: Mapping[str, Any]) -> str:
    if not found["ok"]:
        return "\n".join([f"{found['path']} is damaged:", *(f"  {problem}" for problem in found["problems"])])
    amounts = ", ".join(counted(found[f"{noun}s"], noun) for noun in ("file", "episode", "step"))
    return f"{found['path']} is sound: {amounts}."


def cleaning(root: Location, removed: Sequence[Entry], kept: Sequence[Entry], recovered: int) -> Json:
    return {
        "path": root.url,
        "removed": len(removed),
        "bytes": sum(entry.size for entry in removed),
        "kept": len(kept),
        "recovered_steps": recovered,
    }


def cleaning_text(done: Mapping[str, Any]) -> str:
    text = (
        f"Removed {counted(done['removed'], 'staging file')} ({decimal(done['bytes'])}) from {done['path']}."
    )
    return text + (f" Kept {done['kept']:,} that a running writer may need." if done["kept"] else "")
