"""The time of each step, from whichever column has it."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.nests import Array
from rollbeam.episodes.selection.facts import row_times
from rollbeam.evaluation.inputs import optional
from rollbeam.evaluation.usual_names import TIME, matching
from rollbeam.io.formats.tables.times import as_times

UNTIMED = "untimed"
_EARLIEST_DATE = 1e8  # 1973.
_NUMBER = r"^\s*(\d{1,19}(?:\.\d*)?)\s*$"


def time_columns(episodes: Episodes) -> dict[str, Array]:
    """The rows' times, as columns of a scored batch. Empty if no column has a usual name for a time.

    `time` has each row's in seconds since 1970, or failing that the column's plain number, or NaN.
    `UNTIMED` marks the rows with text that has digits, but in no form that is known.
    """
    names = sorted(matching(TIME, episodes.columns))
    if not names:
        return {}
    column = episodes.steps[names[0]]
    if not pa.types.is_string(column.type):
        return {"time": _seconds(episodes, names[0], column)}
    # One odd cell makes a table keep the whole column as text.
    dates = as_times(pc.replace_substring_regex(column, r"^(\d{4})/(\d\d)/(\d\d)", r"\1-\2-\3"))
    digits = pc.if_else(pc.match_substring_regex(column, _NUMBER), pc.utf8_trim_whitespace(column), None)
    times = np.fmax(*(_seconds(episodes, names[0], each) for each in (dates, digits.cast(pa.float64()))))
    meant = pc.match_substring_regex(column, r"\d").fill_null(False).to_numpy(zero_copy_only=False)
    return {"time": times, UNTIMED: meant & np.isnan(times)}


def is_calendar(seconds: Array | float) -> Array:
    """Whether times are dates, and not readings of a clock that may start again with each episode."""
    return np.asarray(seconds) >= _EARLIEST_DATE


def _seconds(episodes: Episodes, name: str, column: pa.Array) -> Array:
    own = "date" if name == "date" and "hour" in episodes.columns else "timestamp"
    hours = {"hour": episodes.steps["hour"]} if own == "date" else {}
    batch = replace(episodes, steps=pa.record_batch({own: column, **hours}))
    found = row_times(batch).cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e6
    return np.where(np.isnan(found), optional(batch, own), found)
