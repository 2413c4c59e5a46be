"""A batch of a table's rows as they were found, and the keys that place each in an episode."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, mapped
from rollbeam.io.dataset.identity import order_values
from rollbeam.io.steps.cells import as_text, read_flags, read_scalars
from rollbeam.io.steps.names import ENDING, FLAGS, NUMBER, Roles
from rollbeam.io.steps.numbers import mask_of, microseconds, only, try_cast

Reject = Callable[[DataError], None]
# Both of our own flags are null: an end for an unknown reason, if it is the episode's last row.
UNSAID = 5
_BLANK = ["", "NA", "N/A", "n/a", "null", "NULL", "None", "none", "nan", "NaN"]
_GUESSED = (
    "With no step column, a skipped row whose id could not be read counts as a step of the episode next "
    "to it. If it belonged to another, the later steps of both are off by one."
)


@dataclass(frozen=True)
class Origin:
    """Where rows come from: the table's name in messages, what qualifies its ids, and its decimal mark."""

    name: str
    unit: str = "row"
    fingerprint: str = ""
    decimal: str | None = None
    is_file: ClassVar[bool] = True

    def place(self, line: int) -> str:
        return f"{self.name}, {self.unit} {line}"


@dataclass(frozen=True)
class RawRows:
    """A table's rows as they were found.

    `lines` is for messages, and `first` counts the table's rows before these.

    `faults` has, by position, why a record could not be read. Its row is there, all null, to keep its place.
    """

    batch: pa.RecordBatch
    origin: Origin
    lines: Array
    first: int = 0
    faults: Mapping[int, DataError] = field(default_factory=dict)

    @classmethod
    def of(cls, batch: pa.RecordBatch, origin: Origin, first: int = 0) -> "RawRows":
        """Any Arrow batch, with one type for each family that has several."""
        fields = [source.with_type(_plain_type(source.type)) for source in batch.schema]
        columns = [_plain(column, source.type) for column, source in zip(batch.columns, fields, strict=True)]
        plain = pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))
        return cls(plain, origin, np.arange(first, first + len(batch)), first)

    def __len__(self) -> int:
        return len(self.lines)

    def column(self, name: str) -> pa.Array:
        index = self.batch.schema.get_field_index(name)
        return self.batch.column(index) if index >= 0 else pa.nulls(len(self))

    def after(self, first: int) -> "RawRows":
        """Those from the table's row `first` on."""
        if (count := first - self.first) <= 0:
            return self
        faults = {row - count: fault for row, fault in self.faults.items() if row >= count}
        return replace(self, batch=self.batch[count:], lines=self.lines[count:], first=first, faults=faults)

    def take(self, rows: Array) -> "RawRows":
        """These rows for reading their cells. `first` and `faults` no longer apply."""
        if len(rows) == len(self):
            return self
        return replace(self, batch=self.batch.take(rows), lines=self.lines[rows], faults={})


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return pa.string() if kind == pa.uuid() else _plain_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct([member.with_type(_plain_type(member.type)) for member in kind])
    if kind in (pa.large_string(), pa.string_view()):
        return pa.string()
    is_bytes = kind in (pa.binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind)
    return pa.large_binary() if is_bytes else kind


def _plain(column: pa.Array, kind: pa.DataType) -> pa.Array:
    if column.type == pa.uuid():
        return pc.utf8_trim(as_text(pa.ListArray.from_arrays(np.arange(len(column) + 1), column)), '["]')
    return column if column.type == kind else column.cast(kind)


class Faults:
    """The first thing that is wrong with each row, and `remarks` on what was read all the same."""

    def __init__(self, rows: RawRows) -> None:
        self._rows = rows
        self.mask = np.zeros(len(rows), bool)
        self.remarks: set[str] = set()
        self._found: list[tuple[Array, str, str, str]] = []

    def add(self, wrong: Array, column: str, complaint: str, remedy: str) -> None:
        """`complaint` follows the cell's value in the message."""
        if (fresh := wrong & ~self.mask).any():
            self._found.append((fresh, column, complaint, remedy))
            self.mask |= fresh

    def in_columns(self, names: Collection[str]) -> Array:
        """The rows whose fault is in one of these columns."""
        found = [wrong for wrong, column, *_ in self._found if column in names]
        return np.asarray(np.logical_or.reduce([np.zeros_like(self.mask), *found]))

    def add_unread(self) -> None:
        self.mask[list(self._rows.faults)] = True

    def report(self, reject: Reject, among: Array | None = None) -> None:
        rows = self._rows
        for row in np.flatnonzero(self.mask if among is None else self.mask & among).tolist():
            place = rows.origin.place(int(rows.lines[row]))
            for wrong, column, complaint, remedy in self._found:
                if wrong[row]:
                    cell = as_text(rows.column(column)[row : row + 1])[0].as_py()
                    value = "an empty cell" if cell is None else repr(cell[:60] + "..." * (len(cell) > 60))
                    reject(DataError(f"{value} {complaint}", remedy, place=f"{place}, column {column!r}"))
                    break
            else:
                if row in rows.faults:
                    reject(DataError(rows.faults[row], place=place))


@dataclass(frozen=True)
class Keys:
    """What places each row in an episode. `placed` is false where its id or step is unknown.

    Attributes:
        ids: The episode's id or, in a table without any, a label that changes from one to the next.
        firsts: The rows that a flag marks as their episode's first.
        bare: The rows that hold an observation, but no step.
        has_inner_flags: Some flags were passed over, as the container says that the episode goes on.
    """

    ids: pa.Array | None
    steps: Array | None
    endings: Array
    placed: Array
    faults: Faults
    firsts: Array
    bare: Array
    has_inner_flags: bool = False


def read_keys(rows: RawRows, roles: Roles, *, has_bare_rows: bool = False) -> Keys:
    faults = Faults(rows)
    faults.add_unread()
    ids, steps, placed = None, None, np.ones(len(rows), bool)
    bare = _lacks_step(rows, roles) & ~faults.mask if has_bare_rows else ~placed
    if "eps_id" in roles:
        ids = _ids(rows, roles.columns["eps_id"], faults)
    if roles.has_steps:
        steps = _steps(rows, roles, faults, bare)
        placed = ~faults.mask
    endings, inner = read_endings(rows, roles, faults), False
    if ENDING in roles:
        endings, inner = _within_bounds(endings, rows.column(ENDING), roles)
    if NUMBER in roles:
        ids = rows.column(NUMBER).cast(pa.string())
    elif "episode_counter" in roles and ids is None:
        ids = _ids(rows, roles.columns["episode_counter"], faults)
    if ids is not None and ids.null_count and (steps is None or "eps_id" not in roles):
        ids = _with_neighbours_ids(ids, endings)
        faults.remarks.add(_GUESSED)
        placed &= mask_of(ids.is_valid())
    firsts = read_flag(rows, roles, "episode_starts", faults)[0]
    return Keys(ids, steps, endings, placed, faults, firsts, bare, inner)


def env_ids(rows: RawRows, roles: Roles) -> pa.Array:
    """Which sub-environment gave each row. It is empty where the table does not say."""
    if "env_id" not in roles:
        return pa.repeat("", len(rows))
    return as_text(rows.column(roles.columns["env_id"][0])).fill_null("")


def _is_blank(column: pa.Array) -> Array:
    if pa.types.is_floating(column.type):
        return mask_of(column.is_null(nan_is_null=True))
    if column.type != pa.string():
        return mask_of(column.is_null())
    return mask_of(pc.or_(column.is_null(), pc.is_in(column, pa.array(_BLANK))))


def _lacks_step(rows: RawRows, roles: Roles) -> Array:
    """The rows that have an observation, no action, and no reward other than 0."""
    blank = np.ones(len(rows), bool)
    for name in roles.columns.get("actions", ()):
        blank &= blank.any() and _is_blank(rows.column(name))
    if blank.any():
        seen = (name for role in ("obs", "new_obs") for name in roles.columns.get(role, ()))
        blank &= np.logical_or.reduce([~_is_blank(rows.column(name)) for name in seen], initial=False)
    if blank.any() and "rewards" in roles:
        rewards, _, misfits = read_scalars(
            rows.column(roles.columns["rewards"][0]), "float64", rows.origin.decimal
        )
        blank &= ~misfits & ~(np.abs(rewards) > 0)
    return blank


def _ids(rows: RawRows, names: tuple[str, ...], faults: Faults) -> pa.Array:
    parts = []
    for name in names:
        column = rows.column(name)
        if pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
            column = try_cast(column, pa.int64()) or column
        text = as_text(column)
        if pc.ends_with(text, ".0").true_count:  # One empty cell makes pandas write every id as a float.
            text = pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")
        known = mask_of(pc.not_equal(text, ""))
        faults.add(~known, name, "is not an episode id", "Fill it in.")
        parts.append(text if known.all() else only(text, known))
    return parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*parts, "/")


def _steps(rows: RawRows, roles: Roles, faults: Faults, bare: Array) -> Array:
    role = "t" if "t" in roles else "sequence_number"
    name = roles.columns[role][0]
    steps, known, _ = read_scalars(rows.column(name), "int64", rows.origin.decimal)
    remedy = f"Correct it or, if the column is something else, add {mapped(role, 'none')}."
    if role == "t":
        faults.add(~known | (steps + bare < 0) | (steps > 2**62), name, "is not a step number", remedy)
        return steps
    if not known.any():
        steps, known = microseconds(rows.column(name))
    faults.add(~known, name, "is neither a whole number nor a time", remedy)
    return steps


def read_flag(rows: RawRows, roles: Roles, role: str, faults: Faults) -> tuple[Array, Array]:
    """Where the flag is set, and where its cell is not empty."""
    if role not in roles:
        return np.zeros(len(rows), bool), np.zeros(len(rows), bool)
    [name] = roles.columns[role]
    flags, known, misfits = read_flags(rows.column(name), rows.origin.decimal)
    remedy = f"Write true, false, 1 or 0 or, if the column is something else, add {mapped(role, 'none')}."
    faults.add(misfits, name, "is not an end flag", remedy)
    return known & ~flags & ~misfits if role == "not_dones" else flags, known | misfits


def unflagged_end(roles: Roles) -> Ending:
    """How an episode ended that is over, though no flag is set. If one tells terminations, it was cut off."""
    return Ending.TRUNCATED if roles.has_done or "terminateds" in roles else Ending.UNKNOWN


def _within_bounds(flagged: Array, bounds: pa.Array, roles: Roles) -> tuple[Array, bool]:
    """The endings where a container knows the episodes, and whether it overruled a flag."""
    given, ended = np.asarray(bounds.cast(pa.uint8()).fill_null(UNSAID)), has_ended(flagged)
    endings = np.where(given == Ending.UNKNOWN, np.where(ended, flagged, unflagged_end(roles)), given)
    inner = bool((ended & (given == Ending.OPEN)).any())
    return np.where(given == UNSAID, flagged, endings).astype(np.uint8), inner


def read_endings(rows: RawRows, roles: Roles, faults: Faults) -> Array:
    """Each row's `Ending`, by its flags."""
    read = {role: read_flag(rows, roles, role, faults) for role in FLAGS}
    flags = {role: each[0] for role, each in read.items()}
    said = np.logical_or.reduce([each[1] for each in read.values()])
    endings: Array = (flags["terminateds"] + 2 * flags["truncateds"]).astype(np.uint8)
    # Beside exactly one of the two reasons, `done` without it means the other.
    reasons = "terminateds" in roles, "truncateds" in roles
    other = {(True, False): Ending.TRUNCATED, (False, True): Ending.TERMINATED}.get(reasons, Ending.UNKNOWN)
    endings[(flags["dones"] | flags["not_dones"]) & (endings == Ending.OPEN)] = other
    if all(roles.columns.get(role) == (role,) for role in FLAGS[:2]):
        endings[~said & ~faults.mask] = UNSAID
    return endings


def read_times(rows: RawRows, roles: Roles) -> tuple[Array, Array]:
    """Integers that rise as the rows' timestamps do, and which rows have one."""
    column = rows.column(roles.columns["timestamp"][0])
    values, known = microseconds(column)
    seconds = values / 1e6
    if not known.any():
        seconds, known, _ = read_scalars(column, "float64", rows.origin.decimal)
    return order_values(pa.array(seconds, mask=~known))


def has_ended(endings: Array) -> Array:
    return np.asarray((endings != Ending.OPEN) & (endings != UNSAID))


def _with_neighbours_ids(ids: pa.Array, endings: Array) -> pa.Array:
    """A row without an id counts as a step of the episode before it or, if that is over, the one after."""
    known = mask_of(ids.is_valid())
    before = np.maximum.accumulate(np.where(known, np.arange(len(ids)), -1))
    goes_on = (before >= 0) & ~has_ended(endings)[before]
    return pc.if_else(goes_on, pc.fill_null_forward(ids), pc.fill_null_backward(ids))


def fail(error: DataError) -> None:
    raise error
