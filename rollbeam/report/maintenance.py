"""The JSON of the commands that look after a dataset, its form as text, and what they ask first."""

from collections.abc import Mapping
from typing import Any

from rich.filesize import decimal

from rollbeam.io.dataset.cleaning import Cleaning
from rollbeam.io.dataset.deletion import Selection
from rollbeam.io.dataset.metadata import Commit, Json, LogState
from rollbeam.io.dataset.verification import MOST_EPISODES_NAMED, Verification
from rollbeam.io.storage.location import Location
from rollbeam.report.inspection import origin_text
from rollbeam.report.summaries import counted


def _amounts(episodes: int, steps: int) -> str:
    return f"{counted(episodes, 'episode')}, {counted(steps, 'step')}"


def verification(root: Location, found: Verification) -> Json:
    problems, warnings = list(found.problems), list(found.warnings)
    if (more := found.wrong_episodes - MOST_EPISODES_NAMED) > 0:
        problems.append(f"{counted(more, 'more episode')} with repeats.")
    if found.gaps:
        warnings.append(
            f"Steps are missing from {counted(found.episodes_with_gaps, 'episode')}, as when a log begins "
            "in mid-episode. That is no damage, but evaluation leaves such episodes out. The first: "
            f"{found.gaps[0]}"
        )
    return {
        "path": root.url,
        "ok": not problems,
        "files": len(found.state.files),
        "episodes": found.state.totals.episodes,
        "steps": found.state.totals.steps,
        "problems": problems,
        "gaps": found.gaps,
        "warnings": warnings,
    }


def verification_text(found: Mapping[str, Any]) -> str:
    if not found["ok"]:
        return "\n".join([f"{found['path']} is damaged:", *(f"  {problem}" for problem in found["problems"])])
    amounts = ", ".join(counted(found[f"{noun}s"], noun) for noun in ("file", "episode", "step"))
    return f"{found['path']} is sound: {amounts}."


def cleaning(root: Location, done: Cleaning, recovered: int) -> Json:
    removed = (
        f"Removed {counted(len(done.lists), 'list')} of skipped records, which may name deleted episodes."
    )
    return {
        "path": root.url,
        "removed": len(done.removed),
        "bytes": sum(entry.size for entry in done.removed),
        "kept": len(done.kept),
        "recovered_steps": recovered,
        "retired_files": len(done.retired),
        "retired_bytes": sum(entry.size for entry in done.retired),
        "oldest_version": done.oldest,
        "warnings": [removed] * bool(done.lists),
    }


def cleaning_text(done: Mapping[str, Any]) -> str:
    text = (
        f"Removed {counted(done['removed'], 'staging file')} ({decimal(done['bytes'])}) from {done['path']}."
    )
    if done["kept"]:
        text += f" Kept {done['kept']:,} that a running writer may need."
    if done["retired_files"]:
        text += (
            f" Removed {counted(done['retired_files'], 'file')} ({decimal(done['retired_bytes'])}) of the "
            f"versions before {done['oldest_version']}."
        )
    return text


def compaction_text(done: Mapping[str, Any]) -> str:
    if not done["files"]:
        return f"Nothing to compact in {done['path']}."
    return (
        f"Rewrote {counted(done['files_removed'], 'file')} ({decimal(done['bytes_removed'])}) as "
        f"{done['files']:,} ({decimal(done['bytes'])}). {done['path']} is now at version {done['version']}."
    )


def version_json(commit: Commit, state: LogState) -> Json:
    """One version, from its commit and the state after it."""
    return {
        "version": state.version,
        "time": commit.time,
        "command": commit.origin.get("command"),
        "origin": commit.origin,
        "episodes": state.totals.episodes,
        "steps": state.totals.steps,
        "files": len(state.files),
        "added_episodes": commit.totals.episodes,
        "added_steps": commit.totals.steps,
    }


def history_text(found: Mapping[str, Any]) -> str:
    rows = [("version", "time (UTC)", "episodes", "steps", "change", "files", "made by")]
    for each in found["versions"]:
        counts = (
            f"{each['episodes']:,}",
            f"{each['steps']:,}",
            f"{each['added_steps']:+,}",
            f"{each['files']:,}",
        )
        made_by = " ".join(origin_text(each["origin"]).split())
        rows.append((str(each["version"]), each["time"][:19].replace("T", " "), *counts, made_by))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows)


def deletion_plan(root: Location, state: LogState, found: Selection) -> str:
    episodes = len(found.ids.hashes)
    examples = f", such as {', '.join(found.examples)}" if episodes else ""
    return (
        f"This deletes {episodes:,} of the {counted(state.totals.episodes, 'episode')} in {root} "
        f"({counted(found.steps, 'step')}){examples}."
    )


def deletion_text(done: Mapping[str, Any]) -> str:
    if not done["steps"]:
        return f"Nothing deleted from {done['path']}."
    return (
        f"Deleted {_amounts(done['episodes'], done['steps'])} from {done['path']}, which is now at version "
        f"{done['version']}. Earlier versions hold them until `rollbeam clean` removes those."
    )


def restoring_plan(root: Location, now: LogState, wanted: LogState) -> str:
    return (
        f"This takes {root} from version {now.version} ({_amounts(now.totals.episodes, now.totals.steps)}) "
        f"back to version {wanted.version} ({_amounts(wanted.totals.episodes, wanted.totals.steps)})."
    )


def restoring_text(done: Mapping[str, Any]) -> str:
    if not done["changed"]:
        return f"Nothing to restore: {done['path']} is as it was at version {done['restored']}."
    return (
        f"Restored version {done['restored']} of {done['path']} as version {done['version']}: "
        f"{_amounts(done['episodes'], done['steps'])}."
    )
