"""The facts about an episode that a condition can name, and their range in each file.

A column's range is over all rows, and that of another fact over the episodes that begin in the file.
A range is `[lowest, highest]`, with a third item `"time"` if those are microseconds since 1970. It is `[]`,
or absent, if no episode has a value, and null if the range is not known.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.expressions.parsing import AGGREGATES
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import RowSchema

TIME = pa.timestamp("us", "UTC")
# Holds any 64-bit integer, and their sums.
EXACT = pa.decimal128(30, 0)
TIME_COLUMNS = ("timestamp", "date", "hour")
# Part of the promise that a split never changes.
_HASH_SEED = 0x5917
_ENDINGS = ("open", "terminated", "truncated", "terminated", "unknown")
_OWN = ("eps_id", "first_t", "length", "return", "ended_as", "start_time")
Range: TypeAlias = list[Any] | None
Statistics: TypeAlias = dict[str, Range]
# These are known only for an episode that lies in one piece.
WHOLE_EPISODE_FACTS = ("return", "length", "terminated", "truncated", "ending")
_LONGEST_TEXT = 100


def column_key(name: str) -> str:
    """First-row columns are kept apart from derived fields of the same name."""
    return f".{name}"


def is_comparable(kind: pa.DataType) -> bool:
    return _comparable_type(kind) is not None


def _comparable_type(kind: pa.DataType) -> pa.DataType | None:
    if pa.types.is_dictionary(kind):
        return _comparable_type(kind.value_type)
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return TIME
    # A float32 is kept so that a constant can be rounded as its values were.
    if kind in (pa.float32(), pa.uint64()):
        return kind
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return pa.float64()
    if pa.types.is_integer(kind):
        return pa.int64()
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return pa.string()
    return kind if pa.types.is_boolean(kind) else None


def _comparable(values: pa.Array) -> pa.Array:
    values = values.cast(_comparable_type(values.type), safe=False)
    return pc.if_else(pc.is_nan(values), None, values) if pa.types.is_floating(values.type) else values


def comparable_columns(schema: RowSchema) -> dict[str, pa.DataType]:
    """The columns, members of structs and named elements of vectors that hold one number, text or time."""
    found = _comparable_fields(schema.fields)
    for name, (column, _) in _elements(schema).items():
        found[name] = _comparable_type(schema.fields.field(column).type.value_type)
    return found


def _elements(schema: RowSchema) -> dict[str, tuple[str, int]]:
    """By a name such as `obs.age`, the vector and the position in it."""
    return {
        f"{column}.{name}": (column, position)
        for column, names in schema.spec.names.items()
        if column in schema.fields.names and pa.types.is_list(schema.fields.field(column).type)
        for position, name in enumerate(names)
    }


def _comparable_fields(fields: pa.Schema | pa.StructType, prefix: str = "") -> dict[str, pa.DataType]:
    found: dict[str, pa.DataType] = {}
    for field in fields:
        if pa.types.is_struct(field.type):
            found |= _comparable_fields(field.type, f"{prefix}{field.name}.")
        elif (kind := _comparable_type(field.type)) is not None:
            found[prefix + field.name] = kind
    return found


def step_values(batch: Episodes, names: Collection[str], rows: Array | None = None) -> dict[str, pa.Array]:
    """Those of these columns and members that the batch has, in comparable types, at `rows` or at all."""
    wanted = [top for top in batch.columns if any(f"{name}.".startswith(f"{top}.") for name in names)]
    steps = batch.steps.select(wanted)
    table = pa.table(steps if rows is None else steps.take(rows))
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    for name, (column, position) in _elements(batch.schema).items():
        if name in names:
            table = table.append_column(name, pc.list_element(table[column], position))
    return {
        name: _comparable(column.combine_chunks())
        for name, column in zip(table.column_names, table.columns, strict=True)
        if name in names and is_comparable(column.type)
    }


def _start_times(first: dict[str, pa.Array], count: int) -> pa.Array:
    """`timestamp` if it is a time, or a number that can only be one since 1970; else `date` and `hour`."""
    times = pa.nulls(count, TIME)
    if (date := first.get("date")) is not None and date.type == TIME:
        hour = first.get("hour", pa.nulls(count, pa.string())).cast(pa.string())
        hour = pc.if_else(pc.match_substring_regex(hour, r"^([01]?\d|2[0-3])$"), hour, "0").fill_null("0")
        times = pc.add(date, pc.multiply(hour.cast(pa.int64()), 3600).cast(pa.duration("s")))
    stamp = first.get("timestamp")
    if stamp is not None and stamp.type in (pa.int64(), pa.uint64(), pa.float64()):
        numbers = stamp.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        micros = np.full(count, np.nan)
        for per_second in (1, 1e3, 1e6, 1e9):  # From 2001 to 2286, the four units cannot be confused.
            fits = (numbers >= 1e9 * per_second) & (numbers < 1e10 * per_second)
            micros[fits] = numbers[fits] * (1e6 / per_second)
        stamp = pa.array(np.nan_to_num(micros).round().astype(np.int64), TIME, mask=np.isnan(micros))
    return pc.coalesce(stamp, times) if stamp is not None and stamp.type == TIME else times


def row_times(batch: Episodes) -> pa.Array:
    """Each row's time, by the rules of `start_time`. Null where it has none."""
    present = (name for name in TIME_COLUMNS if name in batch.columns)
    columns = {
        name: _comparable(batch.steps[name]) for name in present if is_comparable(batch.steps[name].type)
    }
    return _start_times(columns, batch.num_steps)


def piece_facts(batch: Episodes, columns: Collection[str]) -> pa.Table:
    """A row per piece, with its first row's value of each of `columns` that the batch has."""
    first = step_values(batch, {*columns, *TIME_COLUMNS}, batch.offsets[:-1])
    rewards = batch.steps["rewards"].to_numpy(zero_copy_only=False)
    with np.errstate(invalid="ignore", over="ignore"):
        returns = np.add.reduceat(rewards, batch.offsets[:-1])
    own = (
        batch.id_column,
        batch.first_t,
        batch.lengths,
        returns,
        batch.endings,
        _start_times(first, len(batch)),
    )
    named = {column_key(name): values for name, values in first.items() if name in columns}
    return pa.table(dict(zip(_OWN, own, strict=True)) | named)


def aggregated(function: str, values: pa.Array, offsets: Array) -> pa.Array:
    """One value for each run `offsets[i]:offsets[i + 1]`. All but `first` and `last` pass over nulls."""
    if function in ("first", "last") or values.type == pa.null():
        return values.take(offsets[1:] - 1 if function == "last" else offsets[:-1])
    if function == "sum" and not pa.types.is_floating(values.type):
        values = (values.cast(pa.int64()) if values.type == pa.bool_() else values).cast(EXACT)
    runs = pa.table({"run": np.repeat(np.arange(len(offsets) - 1), np.diff(offsets)), "value": values})
    found = runs.group_by("run", use_threads=False).aggregate([("value", function)]).sort_by("run")
    result = found[f"value_{function}"].combine_chunks()
    return result.cast(EXACT) if pa.types.is_decimal(result.type) else result


def varies(values: pa.Array, offsets: Array, begins: Array) -> Array:
    """Per run, whether it has two values or, if it `begins` its episode, one that its first row lacks."""
    if values.null_count == len(values):
        return np.zeros(len(begins), bool)
    if not values.null_count:
        changes = np.append(False, pc.not_equal(values[1:], values[:-1]).to_numpy(zero_copy_only=False))
        changes[offsets[:-1]] = False
        return np.asarray(np.logical_or.reduceat(changes, offsets[:-1]))
    least, greatest = (aggregated(function, values, offsets) for function in ("min", "max"))
    late = pc.and_(pc.and_(pc.is_null(values.take(offsets[:-1])), pc.is_valid(least)), begins)
    return np.asarray(pc.or_(pc.not_equal(least, greatest).fill_null(False), late))


def in_order(pieces: Sequence[pa.Table]) -> tuple[pa.Table, Array]:
    """The pieces' rows by episode and step, and the offsets of the episodes among them."""
    table = pa.concat_tables(pieces, promote_options="permissive")
    table = table.sort_by([("eps_id", "ascending"), ("first_t", "ascending")])
    ids = table["eps_id"].combine_chunks()
    changes = np.flatnonzero(pc.not_equal(ids[1:], ids[:-1]).to_numpy(zero_copy_only=False)) + 1
    return table, np.concatenate([[0], changes, [len(table)]])


def joined_facts(pieces: Sequence[pa.Table]) -> pa.Table | None:
    """A row per episode, from its pieces' rows in any order. `first_t` is 0 if its beginning is there.

    A column named `FUNCTION(...` holds an aggregate, and is joined by that function.
    """
    if not sum(map(len, pieces)):
        return None
    table, offsets = in_order(pieces)
    episodes = table.take(firsts := offsets[:-1])
    for place, name in enumerate(table.column_names):
        if (function := name.partition("(")[0]) in AGGREGATES:
            episodes = episodes.set_column(
                place, name, aggregated(function, table[name].combine_chunks(), offsets)
            )
    for name, combine in (("length", np.add), ("return", np.add), ("ended_as", np.maximum)):
        with np.errstate(invalid="ignore", over="ignore"):
            totals = combine.reduceat(table[name].to_numpy(), firsts)
        episodes = episodes.set_column(_OWN.index(name), name, pa.array(totals))
    return episodes


def derived(facts: pa.Table, name: str) -> pa.Array:
    if name == "hash":
        bits = hash_ids(facts["eps_id"].combine_chunks(), _HASH_SEED) >> np.uint64(11)
        return pa.array(bits * 2.0**-53)
    endings = facts["ended_as"].to_numpy()
    if name == "ending":
        return pa.array(_ENDINGS).take(endings)
    if name in ("terminated", "truncated"):
        return pa.array(endings & np.uint8(Ending[name.upper()]) != 0, mask=endings == Ending.UNKNOWN)
    return _comparable(facts[name].combine_chunks())


def statistics_of(batch: Episodes) -> Statistics:
    ranges: Statistics = {
        column_key(name): None
        if name == "infos"
        else _range(values.cast(_comparable_type(values.type), safe=False))
        for name, values in zip(batch.columns, batch.steps.columns, strict=True)
        if is_comparable(values.type)
    }
    if not (begins := batch.first_t == 0).any():
        return ranges
    facts = piece_facts(batch, ()).filter(begins)
    ranges["start_time"] = _range(derived(facts, "start_time"))
    all_whole = batch.whole[begins].all()
    return ranges | {
        name: _range(derived(facts, name)) if all_whole else None for name in WHOLE_EPISODE_FACTS
    }


def _range(values: pa.Array) -> Range:
    if values.null_count == len(values):
        return []
    if values.type == TIME:
        return [*pc.min_max(values.cast(pa.int64())).as_py().values(), "time"]
    ends = list(pc.min_max(values).as_py().values())
    if ends[0] != ends[0]:  # All are NaN, which counts as unknown.
        return []
    unfit = (len(end) > _LONGEST_TEXT if isinstance(end, str) else not math.isfinite(end) for end in ends)
    return None if any(unfit) else ends


def merged(ours: Statistics, theirs: Statistics) -> Statistics:
    def union(left: Range, right: Range) -> Range:
        if left is None or right is None:
            return None
        return (
            [min(left[0], right[0]), max(left[1], right[1]), *left[2:]] if left and right else left or right
        )

    return {name: union(ours.get(name, []), theirs.get(name, [])) for name in ours | theirs}


def ends_of(known: list[Any]) -> pa.Array:
    is_large = any(type(end) is int and end >= 2**63 for end in known[:2])
    return pa.array(known[:2], TIME if known[2:] else pa.uint64() if is_large else None)
