"""One value of an event: the space that it suggests, and whether it fits a given one."""

import datetime
import json
from typing import Any

import numpy as np

from rollbeam.episodes.coerce import ANY_DICT, ANY_TUPLE, TypeCounts, cast, unix_microseconds
from rollbeam.episodes.infos import to_json_value
from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.spaces import DictOf, Discrete, MultiDiscrete, Space, Tensor, Text, TupleOf
from rollbeam.episodes.spec import RESERVED_COLUMNS
from rollbeam.errors import DataError, describe
from rollbeam.io import limits
from rollbeam.io.events.wire import shown
from rollbeam.io.formats.tables.records import json_text

_MAX_NESTING = 16
_EPOCH = datetime.datetime.fromtimestamp(0, datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)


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
        if isinstance(value, list) and not is_step and _is_unicode(text := json_text(value)):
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
