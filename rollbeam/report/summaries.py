"""The JSON that the commands that write or check a dataset give, and its form as text."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.filesize import decimal

from rollbeam.errors import option
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.dataset.stats import EpisodeStats, Totals
from rollbeam.io.dataset.transaction import Outcome
from rollbeam.io.export.build import Written
from rollbeam.io.export.writer import ExportOptions
from rollbeam.io.sources.contract import Notes, some
from rollbeam.io.sources.registry import writer_class
from rollbeam.io.storage.location import Location


def totals_json(totals: Totals) -> Json:
    """Totals as JSON.

    Unknown is null, not zero: a count of ends when no end has a reason, a sum of no rewards.
    """
    reasons_known = totals.terminated or totals.truncated or not totals.ended_unknown
    has_sum = (totals.rewarded_steps or not totals.steps) and math.isfinite(totals.reward_sum)
    return {
        "episodes": totals.episodes,
        "steps": totals.steps,
        "terminated": totals.terminated if reasons_known else None,
        "truncated": totals.truncated if reasons_known else None,
        "ended_unknown": totals.ended_unknown,
        "reward_sum": totals.reward_sum if has_sum else None,
    }


def note_warnings(notes: Notes, repeats: int = 0) -> list[str]:
    warnings = list(notes.warnings)
    if repeats := repeats + notes.counts["repeats_dropped"]:
        warnings.append(f"Dropped {counted(repeats, 'step')} that came more than once.")
    if count := notes.counts["non_finite_rewards"]:
        warnings.append(
            f"The reward is NaN or infinite at {counted(count, 'step')}, which are kept. To evaluate the "
            f"other episodes, add {option('where', 'all(rewards > -1e300 AND rewards < 1e300)')}."
        )
    if notes.skipped:
        warnings.append(
            f"Skipped {counted(len(notes.skipped), 'damaged item')}. The first: {notes.skipped[0]}"
        )
    return warnings


def _break_warnings(stats: EpisodeStats, keeps_breaks: bool) -> Iterator[str]:
    if stats.breaks:
        yield (
            f"At {counted(stats.breaks, 'step')}, obs differs from the new_obs before it "
            f"({'; '.join(stats.break_examples)}). {'Both are kept. ' * keeps_breaks}The source may have "
            "lost rows there; an episode that lost its beginning cannot be told from a whole one. If "
            f"episodes time out there with no end flag, add {option('time_limit')}."
        )


def _unknown_warnings(totals: Totals) -> Iterator[str]:
    if totals.ended_unknown:
        yield (
            f"The source does not say why {counted(totals.ended_unknown, 'episode')} ended, so both end "
            f"flags are null there. Say it with {option('done_means')} or {option('time_limit')}."
        )
    if totals.rewarded_steps < totals.steps:
        yield f"{counted(totals.steps - totals.rewarded_steps, 'step')} had no reward, which is null there."
    if totals.missing_new_obs:
        yield f"{counted(totals.missing_new_obs, 'step')} had no next observation, so new_obs is null."


def write_summary(
    root: Location,
    outcome: Outcome,
    notes: Notes | None = None,
    *,
    keeps_breaks: bool = True,
    tells_unknowns: bool = True,
    **details: Any,
) -> Json:
    """The JSON summary of what one run added to a dataset."""
    notes = notes or Notes()
    warnings = [
        *note_warnings(notes, outcome.repeats),
        *_break_warnings(outcome.stats, keeps_breaks),
        *(_unknown_warnings(outcome.totals) if tells_unknowns else ()),
        *outcome.warnings,
    ]
    return {
        "destination": root.url,
        **totals_json(outcome.totals),
        "files": outcome.files,
        "bytes": outcome.bytes,
        "repeats_dropped": outcome.repeats + notes.counts["repeats_dropped"],
        **details,
        "warnings": warnings,
    }


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def write_summary_text(summary: Mapping[str, Any]) -> str:
    if summary["steps"]:
        text = (
            f"Wrote {counted(summary['episodes'], 'episode')}, {counted(summary['steps'], 'step')} to "
            f"{summary['destination']} ({counted(summary['files'], 'file')}, {decimal(summary['bytes'])})."
        )
        if summary.get("already_done"):
            text += " The rest was already there."
    elif summary.get("already_done"):
        text = f"Nothing added: {summary['destination']} already holds all of this."
    else:
        text = f"Nothing added to {summary['destination']}: there were no new rows."
    for key, noun, told in (
        ("replaced_steps", "earlier step", "Replaced {}."),
        ("timed_out", "idle episode", "Closed {} as truncated."),
        ("open_episodes", "open episode", "The dataset has {}."),
    ):
        text += f" {told.format(counted(summary[key], noun))}" if summary.get(key) else ""
    if passed := summary.get("passed_over"):
        text += f" Passed over {counted(len(passed), 'file')}: {some(passed)}."
    return text + (f" Seed: {summary['seed']}." if "seed" in summary else "")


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
