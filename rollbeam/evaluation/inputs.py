"""The values that evaluation takes from each step, and finding the columns that hold them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.acting.space_leaves import is_continuous
from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.expressions.facts import row_times
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import Discrete, Tensor, Text
from rollbeam.errors import DataError, UsageError, mapped, option
from rollbeam.evaluation.options import ColumnPolicy
from rollbeam.io.sources.contract import is_number
from rollbeam.io.steps.inference import NO_STATE
from rollbeam.io.steps.numbers import as_times, mask_of, try_cast

_ID = "(id|uuid|guid|key|hash|hashed)"
# The most telling first. A bare `client`, `device` or `player` is more often a kind than an id.
USER = (
    rf"(user|patient|customer){_ID}?",
    rf".*(user|usr|patient|customer|cust|subject|person|participant|subscriber|member|client|student){_ID}",
    r"username|(user)?email(address|hash)?|(user|patient|customer|member|account|subject)(no|nr|num|number)",
    rf"uid|mrn|(userpseudo|distinct|anonymous){_ID}",
    rf".*(account|visitor|player|learner|shopper|buyer|household|device|cookie){_ID}",
)
SESSION = (
    rf".*(session|sess){_ID}?",
    rf"sid|conversation|.*(conversation|dialog|dialogue|thread|visit|journey|trip|game|stay|encounter){_ID}",
)
MASK = (r"(?!.*next)(.*actions?masks?|(valid|legal|avail|available|allowed|possible)actions|masks?)\d*",)
TIME = (
    "timestamp",
    r"(timestamp|ts|time)(utc|ms|us|ns)|(logged|served|occurred|recorded)at",
    r"(event|log|decision|request)(date|time|timestamp|ts)",
    "date",
    "day",
)
_ANY = re.compile("|".join([*USER, *SESSION, *MASK, *TIME, "hour"]))
# Leaves room to add up any number of steps and divide by any replicate's weight without overflow.
LARGEST_MAGNITUDE = 1e80
UNTIMED = "untimed"
_EARLIEST_DATE = 1e8  # 1973.
_NUMBER = r"^\s*(\d{1,19}(?:\.\d*)?)\s*$"


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def is_usual(name: str) -> bool:
    return _ANY.fullmatch(_plain(name)) is not None


def matching(patterns: Iterable[str], names: Iterable[str]) -> list[str]:
    """The names that match the first of the patterns that any does."""
    plain = {name: _plain(name) for name in names}
    for pattern in patterns:
        if found := [name for name in plain if re.fullmatch(pattern, plain[name])]:
            return found
    return []


def rewards_of(episodes: Episodes) -> Array:
    remedy = (
        f"An estimate needs every reward. Name a table's column with {mapped('rewards')}, write 0 where a "
        "blank means that nothing was earned, or ask for the likelihood alone with "
        f"{option('estimators', 'none')}."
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
    if column.kind == "choice":
        is_taken = pc.equal(chosen_actions(episodes, column), episodes.steps["actions"]).fill_null(False)
        return np.where(mask_of(is_taken), 0.0, -np.inf)
    name, what = column.name, "log-probability" if column.kind == "column" else "probability"
    remedy = (
        f"Name a column that holds the policy's {what} of every logged action. For one with the action that "
        f"it would take, write choice:{name}."
    )
    values = _floats(episodes, name, remedy)
    if column.kind == "column":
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


def chosen_actions(episodes: Episodes, column: ColumnPolicy) -> pa.Array:
    """The actions in a `choice:` column, in the type of the logged ones. One that has no name is -1."""
    space, remedy = episodes.spec.action, "Name a column that holds the policy's action on every step."
    if not (
        isinstance(space, Text) or (isinstance(space, Tensor) and not (space.shape or is_continuous(space)))
    ):
        raise UsageError(
            f"choice: is for one word or whole number a step, but the actions are {space}",
            "Give the policy itself, or its log-density with column:NAME.",
        )
    values, names = _known(episodes, column.name, remedy), column.action_names
    chosen = try_cast(values, pa.string() if names else episodes.steps["actions"].type)
    if chosen is None:
        cause = f"{column.name} holds {values.type}, and the actions are {space}"
        raise DataError(cause, remedy, place=place_of(episodes, 0))
    return pc.index_in(chosen, pa.array(names)).fill_null(-1).cast(pa.int64()) if names else chosen


def lacks_obs(episodes: Episodes) -> bool:
    return episodes.spec.observation == NO_STATE and not np.ma.any(episodes.obs)


def target_logp(episodes: Episodes, values: Array, what: str) -> Array:
    """A target policy's log-probabilities, checked.

    The lowest float becomes `-inf`, since masks often use it for that.
    """
    if _all_usable(values):
        return values
    impossible = values < -LARGEST_MAGNITUDE
    remedy = "Correct the policy's output there; -inf marks an action that it never takes."
    return np.where(impossible, -np.inf, _checked(episodes, np.where(impossible, 0.0, values), what, remedy))


def _known(episodes: Episodes, name: str, remedy: str) -> pa.Array:
    if name not in episodes.columns:
        raise DataError(f"there is no column {name!r}", remedy, place=place_of(episodes, 0))
    if not (known := episodes.known(name)).all():
        raise DataError(f"{name} is missing", remedy, place=place_of(episodes, int(known.argmin())))
    return episodes.steps.column(name)


def _floats(episodes: Episodes, name: str, remedy: str) -> Array:
    if not is_number((column := _known(episodes, name, remedy)).type):
        raise DataError(
            f"{name} holds {column.type}, not one number a step", remedy, place=place_of(episodes, 0)
        )
    # A copy, since a view could keep alive one buffer that also holds the images.
    return np.array(column.to_numpy(zero_copy_only=False), np.float64)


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


def numbered_spec(spec: Spec, names: Sequence[str]) -> Spec:
    if not names:
        return spec
    if not (isinstance(spec.action, Text) or (type(spec.action) is Tensor and not spec.action.shape)):
        raise UsageError(
            f"{option('action_names')} is for one word or number a step, with no declared space, but the "
            f"actions are {spec.action}",
            "Leave it out.",
        )
    return replace(spec, spaces={**spec.spaces, "actions": Discrete("int64", (), len(names))})


def numbered(episodes: Episodes, names: Sequence[str]) -> Episodes:
    """Each action as its position in `names`. With no names, the same episodes."""
    if not names:
        return episodes
    space = numbered_spec(episodes.spec, names).action
    logged = episodes.steps["actions"].cast(pa.string())
    positions = pc.index_in(logged, pa.array(names, pa.string()))
    if positions.null_count > logged.null_count:
        row = pc.index(pc.and_(positions.is_null(), logged.is_valid()), True).as_py()
        raise DataError(
            f"the action {logged[row].as_py()[:60]!r} is not in {option('action_names')}",
            "List every action, as the logs spell it.",
            place=place_of(episodes, row),
        )
    if "action_dist_inputs" in episodes.columns:  # Nothing says that its order is that of the names.
        episodes = replace(episodes, steps=episodes.steps.drop_columns("action_dist_inputs"))
    return episodes.with_column("actions", positions.cast(pa.int64()), space)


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
