"""A stream's columns: the types of an event's values, and checking each event against the columns."""

import contextlib
import datetime
import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.coerce import (
    ANY_DICT,
    ANY_TUPLE,
    TIMESTAMP,
    TypeCounts,
    cast,
    infer,
    plain_kind,
    unix_microseconds,
    with_floats,
)
from rollbeam.episodes.columns import arrow_type, encode
from rollbeam.episodes.infos import to_json_value
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.schema import RESERVED_COLUMNS, RowSchema, Spec
from rollbeam.episodes.spaces import (
    DictOf,
    Discrete,
    MultiDiscrete,
    Space,
    Tensor,
    Text,
    TupleOf,
)
from rollbeam.errors import DataError, describe
from rollbeam.io import limits
from rollbeam.io.steps.events.wire import parse, shown
from rollbeam.io.steps.records import json_text

_MAX_NESTING = 16
_EPOCH = datetime.datetime.fromtimestamp(0, datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)
# Any event may bring these, since their types do not depend on it.
_OPTIONAL = {"action_logp": pa.float64(), "infos": pa.string(), "timestamp": TIMESTAMP}
_FLAGS = ("terminateds", "truncateds")
_FLAG = Tensor("bool", ())
MOST_LEAVES = 1024


def count_types(value: Any, name: str, *, is_step: bool, depth: int = 0) -> TypeCounts:
    """Count one value as a table's cell is counted. Numpy's values have a dtype, and Python's are plain."""
    if depth > _MAX_NESTING:
        raise DataError(f"{name} is nested over {_MAX_NESTING} levels deep", "Send a flatter value.")
    if isinstance(value, str):
        return TypeCounts.of(Text())
    if isinstance(value, dict) and all(isinstance(key, str) and key.isprintable() and key for key in value):
        counts, members = TypeCounts.of(ANY_DICT), value
    elif isinstance(value, list) and not _is_plain_tensor(value):
        if not (is_step or any(isinstance(member, np.ndarray | np.generic) for member in value)):
            return TypeCounts.of(Text())
        counts, members = TypeCounts.of(ANY_TUPLE), dict(enumerate(value))
    elif (array := _numbers(value)) is not None:
        is_plain = not isinstance(value, np.ndarray | np.generic)
        counts = TypeCounts.of(Tensor(array.dtype.name, array.shape), is_plain=is_plain)
        counts.note_range(array)
        return counts
    else:
        raise DataError(f"{name} is {shown(value)}", "Send numbers, text, or maps and lists of those.")
    for key, member in members.items():
        counts.members[str(key)] = count_types(member, f"{name}.{key}", is_step=is_step, depth=depth + 1)
    return counts


def _is_plain_tensor(value: list[Any]) -> bool:
    first: Any = value
    while isinstance(first, list) and first:
        first = first[0]
    return not isinstance(first, np.ndarray | np.generic) and _numbers(value) is not None


def _numbers(value: Any) -> Array | None:
    level = [value]
    # Checked first: beside one long string, numpy would make every item as wide as that.
    while lists := [item for item in level if type(item) is list]:
        level = [member for item in lists for member in item]
        if any(isinstance(member, str | bytes) or _is_text_array(member) for member in _unusual(level)):
            return None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, OverflowError):
        return None
    return array if array.dtype.kind in "biuf" and array.ndim <= limits.MAX_AXES else None


def _unusual(items: list[Any]) -> list[Any]:
    return [] if set(map(type, items)) <= {int, float, bool, list} else items


def _is_text_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "U"


def fitted(value: Any, space: Space, name: str) -> Nest:
    """`value` as arrays of `space`, with a row axis of length one."""
    is_step = name.partition(".")[0] in RESERVED_COLUMNS
    if isinstance(space, DictOf):
        if isinstance(value, dict) and value.keys() == dict(space.members).keys():
            return {key: fitted(value[key], member, f"{name}.{key}") for key, member in space.members}
    elif isinstance(space, TupleOf):
        if isinstance(value, list) and len(value) == len(space.members):
            return tuple(fitted(value[n], member, f"{name}.{n}") for n, member in enumerate(space.members))
    elif isinstance(space, Text):
        if isinstance(value, str) and _is_unicode(value):
            return np.array([str(value)], object)
        if not (is_step or isinstance(value, str | bytes)) and _is_unicode(text := json_text(value)):
            return np.array([text], object)
    elif (array := _numbers(value)) is not None:
        if array.shape != space.shape:
            raise _misfit(name, f"has shape {array.shape}", space)
        return _cast(array, space, name, typed=isinstance(value, np.ndarray | np.generic))[None]
    raise _misfit(name, f"is {shown(value)}", space)


def check_choices(values: Nest, space: Space, name: str) -> None:
    """Refuse a choice outside its space, which would be evaluated as one that the policy never makes."""
    if isinstance(space, DictOf | TupleOf):
        for key, member in space.members if isinstance(space, DictOf) else enumerate(space.members):
            check_choices(values[key], member, f"{name}.{key}")
    elif isinstance(space, Discrete | MultiDiscrete):
        first, flat = np.array(space.start), values.ravel()
        outside = (flat < first) | (flat >= first + (space.n if isinstance(space, Discrete) else space.nvec))
        if outside.any():
            raise _misfit(name, f"has the value {flat[outside][0]}", space)


def _cast(given: Array, space: Tensor, name: str, *, typed: bool) -> Array:
    if given.dtype == space.dtype:
        return given
    # Decimal text is seldom exactly a float32.
    stored, lost = cast(given, space.dtype, rounding=not typed and space.dtype in ("float16", "float32"))
    if lost.any():
        raise _misfit(name, f"has the {given.dtype} value {given[lost].flat[0]}", space)
    return stored


def _misfit(name: str, found: str, space: Space) -> DataError:
    return DataError(
        f"{name} {found}, which does not fit this stream's {space}",
        "Correct the producer, or give its events a stream of their own.",
    )


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeError:  # JSON can spell half of a surrogate pair.
        return False
    return True


def info_text(value: Any) -> str:
    """The `infos` cell for a map, or for text that is one already."""
    try:
        if isinstance(value, str):
            json.dumps(json.loads(value), allow_nan=False)
            return value
        return json_text(to_json_value(value))
    except (ValueError, RecursionError) as error:
        raise DataError(f"infos cannot be stored as JSON ({describe(error)})", "Send a map.") from error


def microseconds(value: Any) -> int:
    """Microseconds since 1970, from Unix seconds or ISO 8601 text. Text without a zone means UTC."""
    try:
        if isinstance(value, str):
            moment = datetime.datetime.fromisoformat(value)
            moment = moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)
        else:
            datetime.datetime.fromtimestamp(float(value), datetime.UTC)  # It refuses what is out of range.
            return int(unix_microseconds(np.array(float(value))))
        return (moment.astimezone(datetime.UTC) - _EPOCH) // _MICROSECOND
    except (ValueError, TypeError, OverflowError, OSError) as error:
        raise DataError(f"timestamp is {shown(value)}", "Give Unix seconds or ISO 8601 text.") from error


class StepEvent(NamedTuple):
    """A checked event. `values` has a nest of one row for each column that is not null."""

    eps_id: str
    t: int
    ending: int
    values: dict[str, Nest]

    @property
    def digest(self) -> bytes:
        """A hash of the row, which does not depend on how the event was spelled."""
        digest = hashlib.blake2b(bytes([self.ending]), digest_size=8)
        for name in sorted(self.values):
            digest.update(repr(name).encode())
            for leaf in leaves(self.values[name]):
                digest.update(repr(leaf[0]).encode() if leaf.dtype == object else leaf.tobytes())
        return digest.digest()


@contextlib.contextmanager
def _at(eps_id: str, t: int) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        placed = type(error)(error, place=f"episode {eps_id}, step {t}")
        vars(placed).update(vars(error) | vars(placed))
        raise placed from error


class UnknownColumn(DataError):
    """An event has the key `name`, which is no column yet."""

    name: str


class EventColumns:
    """The columns of a stream, which checks events against them and makes batches of them.

    `schema` holds for every batch, but for the optional columns. No event may have one of `tags`.
    """

    def __init__(self, schema: RowSchema, tags: Collection[str] = ()) -> None:
        self.schema = schema
        self._types = dict(zip(schema.fields.names, schema.fields.types, strict=True))
        self._types |= {name: kind for name, kind in _OPTIONAL.items() if name not in self._types}
        spaces = {name: schema.spec.space(name) or _plain_space(kind) for name, kind in self._types.items()}
        self._spaces = {name: space for name, space in spaces.items() if space and name not in tags}
        # As with tables, the values that an extra column cannot hold get a column of their own.
        self._wider: dict[str, str] = {}
        for name, space in list(self._spaces.items()):
            if (
                name not in RESERVED_COLUMNS
                and self._types[name] != TIMESTAMP
                and with_floats(space) != space
            ):
                wider = self._wider[name] = f"{name}_float64"
                self._spaces.setdefault(wider, with_floats(space))
                self._types.setdefault(wider, arrow_type(with_floats(space)))
            if name not in (*RESERVED_COLUMNS, *_OPTIONAL) and space != Text() and f"{name}_text" not in tags:
                self._spaces.setdefault(f"{name}_text", Text())
                self._types.setdefault(f"{name}_text", pa.string())

    def read(self, event: bytes) -> StepEvent:
        """Check an event against the columns.

        Raises DataError if it is malformed or does not fit.
        """
        eps_id, t, fields = parse(event)
        with _at(eps_id, t):
            ending = _ending(*(fields.pop(name, False) for name in _FLAGS))
            _check_required(fields)
            values = dict(self._placed(name, value) for name, value in fields.items() if value is not None)
            check_choices(values["actions"], self.schema.spec.action, "actions")
            if "rewards" in values and np.isnan(values["rewards"][0]):
                raise DataError("rewards is NaN", "Send a number, or null if it is unknown.")
        return StepEvent(eps_id, t, ending, values)

    def _placed(self, name: str, value: Any) -> tuple[str, Nest]:
        """The column that takes the value, and the value in its type."""
        try:
            return name, self._value(name, value)
        except DataError:
            if name in self._wider and self._wider[name] in self._spaces:
                with contextlib.suppress(DataError):
                    return self._wider[name], self._value(self._wider[name], value)
            if self._spaces.get(f"{name}_text") == Text():
                return f"{name}_text", self._value(f"{name}_text", value)
            raise

    def _value(self, name: str, value: Any) -> Nest:
        if name not in self._spaces:
            error = UnknownColumn(
                f"{name!r:.60} cannot be one more of this stream's columns", "Rename it, or put it in infos."
            )
            error.name = name
            raise error
        if name == "infos":
            value = info_text(value)
        elif self._types[name] == TIMESTAMP:
            value = microseconds(value)
        return fitted(value, self._spaces[name], name)

    def batch(self, steps: Sequence[StepEvent]) -> Episodes:
        """Each run of consecutive steps becomes a piece."""
        columns = {}
        for name, kind in self._types.items():
            known = np.array([name in step.values for step in steps])
            if known.any():
                rows = [step.values[name] for step in steps if name in step.values]
                stacked = map_nest(lambda *parts: np.concatenate(parts), *rows)
                column = encode(stacked, self._spaces[name], len(rows), name)
                if not known.all():
                    column = column.take(pa.array(np.cumsum(known) - 1, mask=~known))
                columns[name] = column if column.type == kind else column.cast(kind)
            elif name in self.schema.fields.names:
                columns[name] = pa.nulls(len(steps), kind)
        spaces = {name: self._spaces[name] for name in self._wider.values() if name in columns}
        return Episodes(
            replace(self.schema.spec, spaces={**self.schema.spec.spaces, **_not_plain(spaces)}),
            pa.array([step.eps_id for step in steps], pa.string()),
            np.array([step.t for step in steps], np.int64),
            np.arange(len(steps) + 1, dtype=np.int64),
            np.array([step.ending for step in steps], np.uint8),
            pa.record_batch(columns),
        ).joined()


def event_types(event: bytes) -> dict[str, TypeCounts]:
    """The types of an event's values, by column, in the order that a table of such events would have."""
    eps_id, t, fields = parse(event)
    with _at(eps_id, t):
        _check_required(fields)
        given = {name: value for name, value in fields.items() if value is not None}
        extras = [name for name in given if name not in (*RESERVED_COLUMNS, *_OPTIONAL)]
        taken = {name.lower() for name in (*RESERVED_COLUMNS, *_OPTIONAL)}
        for name in extras:
            if not (name.isprintable() and 0 < len(name) <= 256) or name.lower() in taken:
                raise DataError(f"{name!r:.60} cannot name a column", "Use a short name that no other has.")
            taken.add(name.lower())
        types = {name: count_types(given[name], name, is_step=True) for name in ("obs", "actions")}
        if "new_obs" in given and not has_dtype(types["obs"]):
            types["obs"].add(count_types(given["new_obs"], "new_obs", is_step=True))
        types |= {name: TypeCounts.of(kind) for name, kind in _OPTIONAL.items() if name in given}
        if not isinstance(given.get("timestamp", ""), str):
            types["timestamp"] = count_types(given["timestamp"], "timestamp", is_step=False)
        types |= {name: count_types(given[name], name, is_step=False) for name in extras}
        if sum(map(_count_leaves, types.values())) > MOST_LEAVES:
            raise DataError(f"it has over {MOST_LEAVES:,} separate values", "Gather them into arrays.")
    return types


def inferred_schema(types: Mapping[str, TypeCounts], declared: Spec | None) -> RowSchema:
    """The columns for events with these types, with the `declared` observations and actions."""
    kinds: dict[str, Any] = {name: infer(name, seen) for name, seen in types.items()}
    kinds |= {"action_logp": pa.float64()} if "action_logp" in kinds else {}
    kinds |= declared.spaces if declared else {}
    kinds = {"obs": None, "actions": None, "rewards": pa.float64(), "new_obs": kinds["obs"]} | kinds
    spaces = {name: kind for name, kind in kinds.items() if not isinstance(kind, pa.DataType)}
    fields = pa.schema([(name, arrow_type(kind) if name in spaces else kind) for name, kind in kinds.items()])
    del spaces["new_obs"]
    return RowSchema(fields, Spec(_not_plain(spaces)))


def _not_plain(spaces: Mapping[str, Space]) -> dict[str, Space]:
    """The spaces that a spec must hold, since the Arrow type does not tell them."""
    return {
        name: space
        for name, space in spaces.items()
        if name in RESERVED_COLUMNS or space != plain_kind(arrow_type(space))
    }


def has_dtype(seen: TypeCounts) -> bool:
    """Whether a value has numpy's numbers in it, whose dtype the producer chose."""
    is_typed = not seen.is_plain and any(isinstance(kind, Tensor) for kind in seen.counts)
    return is_typed or any(map(has_dtype, seen.members.values()))


def _count_leaves(seen: TypeCounts) -> int:
    return max(1, sum(map(_count_leaves, seen.members.values())))


def _plain_space(kind: pa.DataType) -> Space | None:
    """None for a type that only other sources can give."""
    plain = plain_kind(pa.int64() if kind == TIMESTAMP else kind)
    return None if isinstance(plain, pa.DataType) else plain


def _check_required(fields: dict[str, Any]) -> None:
    for name in ("obs", "actions"):
        if fields.get(name) is None:
            raise DataError(f"{name} is missing", "Every event needs obs and actions.")


def _ending(*flags: Any) -> int:
    if all(flag is None for flag in flags):
        return int(Ending.UNKNOWN)
    terminated, truncated = (
        flag is not None and bool(fitted(flag, _FLAG, name)[0])
        for flag, name in zip(flags, _FLAGS, strict=True)
    )
    return terminated + 2 * truncated
