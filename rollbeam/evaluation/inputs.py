"""The numbers that evaluation takes from each step, checked so that none turns into a NaN later."""

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, mapped, option
from rollbeam.evaluation.candidates import ColumnPolicy

# Leaves room to add up any number of steps and divide by any replicate's weight without overflow.
LARGEST_MAGNITUDE = 1e80


def rewards_of(episodes: Episodes) -> Array:
    remedy = (
        f"An estimate needs every reward. Name a table's column with {mapped('rewards')}, select only the "
        f"episodes that have them, or ask for the likelihood alone with {option('estimators', 'none')}."
    )
    return _checked(episodes, _floats(episodes, "rewards", remedy), "rewards", remedy)


def logged_logp(episodes: Episodes) -> Array:
    remedy = (
        "Log the log-probability that the acting policy gave each action, after exploration and masking. "
        f"Name a table's column of probabilities with {mapped('action_prob')}, or add "
        f"{option('fit_behaviour', True)} to estimate them by cloning the logged actions."
    )
    return _checked(episodes, _floats(episodes, "action_logp", remedy), "action_logp", remedy)


def model_values(episodes: Episodes, name: str) -> Array:
    remedy = "Name a column that holds the model's value on every step."
    return _checked(episodes, _floats(episodes, name, remedy), name, remedy)


def fitted(episodes: Episodes, values: Array, what: str) -> Array:
    return _checked(
        episodes, values, what, "The fit diverged. Check the data for huge values, or lower gamma."
    )


def optional(episodes: Episodes, name: str) -> Array:
    """The column's numbers, with NaN for all that is missing or unusable."""
    kind = episodes.steps.column(name).type if name in episodes.columns else pa.null()
    if not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
        return np.full(episodes.num_steps, np.nan)
    values = np.asarray(episodes.steps.column(name).to_numpy(zero_copy_only=False), np.float64)
    return np.where(np.abs(values) <= LARGEST_MAGNITUDE, values, np.nan)


def truncated_rows(episodes: Episodes) -> Array:
    """The last row of each episode that was cut off and did not terminate."""
    lasts = episodes.offsets[1:] - 1
    if (unknown := episodes.endings == Ending.UNKNOWN).any():
        raise DataError(
            "the episode ends for an unknown reason, so whether to bootstrap there is unknown too",
            f"Say it with {option('done_means')} or {option('time_limit')}.",
            place=place_of(episodes, int(lasts[unknown.argmax()])),
        )
    return np.asarray(lasts[episodes.endings == Ending.TRUNCATED])


def tails(episodes: Episodes, next_values: Array, what: str) -> Array:
    """The value of what follows each row: `next_values` at truncations, and 0 on every other row."""
    values, rows = np.zeros(episodes.num_steps), truncated_rows(episodes)
    values[rows] = next_values[rows]
    remedy = (
        "Going past a truncation needs the value of the final observation. Log it, or use "
        f"{option('truncation', 'end')}."
    )
    return _checked(episodes, values, what, remedy)


def column_logp(episodes: Episodes, column: ColumnPolicy) -> Array:
    name, what = column.name, "log-probability" if column.is_log else "probability"
    remedy = f"Name a column that holds the policy's {what} of every logged action."
    values = _floats(episodes, name, remedy)
    if column.is_log:
        return target_logp(episodes, values, name)
    if not (possible := (values >= 0) & (values <= 1)).all():
        row = int(possible.argmin())
        raise DataError(
            f"{name} is {values[row]}, not a probability from 0 to 1",
            f"Correct it or, for the logarithm of a probability or density, write column:{name}.",
            place=place_of(episodes, row),
        )
    with np.errstate(divide="ignore"):
        return np.log(values)


def target_logp(episodes: Episodes, values: Array, what: str) -> Array:
    """A target policy's log-probabilities, checked.

    The lowest float becomes `-inf`, since masks often use it for that.
    """
    if _all_usable(values):
        return values
    impossible = values < -LARGEST_MAGNITUDE
    remedy = "Correct the policy's output there; -inf marks an action that it never takes."
    return np.where(impossible, -np.inf, _checked(episodes, np.where(impossible, 0.0, values), what, remedy))


def _floats(episodes: Episodes, name: str, remedy: str) -> Array:
    if name not in episodes.columns:
        raise DataError(f"there is no column {name!r}", remedy, place=place_of(episodes, 0))
    known, column = episodes.known(name), episodes.steps.column(name)
    if not known.all():
        raise DataError(f"{name} is missing", remedy, place=place_of(episodes, int(known.argmin())))
    if not (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)):
        raise DataError(
            f"{name} holds {column.type}, not one number a step", remedy, place=place_of(episodes, 0)
        )
    # A copy, since a view could keep alive one buffer that also holds the images.
    return np.array(column.to_numpy(), np.float64)


def _all_usable(values: Array) -> bool:
    return bool(
        values.min(initial=0.0) >= -LARGEST_MAGNITUDE and values.max(initial=0.0) <= LARGEST_MAGNITUDE
    )


def _checked(episodes: Episodes, values: Array, what: str, remedy: str) -> Array:
    if _all_usable(values):
        return values
    row = int((np.abs(values) <= LARGEST_MAGNITUDE).argmin())
    limit = f", beyond the limit of {LARGEST_MAGNITUDE:g}" if np.isfinite(values[row]) else ""
    raise DataError(f"{what} is {values[row]}{limit}", remedy, place=place_of(episodes, row))


def place_of(episodes: Episodes, row: int) -> str:
    piece = int(np.searchsorted(episodes.offsets, row, "right")) - 1
    step = episodes.first_t[piece] + row - episodes.offsets[piece]
    return f"episode {episodes.id_column[piece].as_py()}, step {step}"
