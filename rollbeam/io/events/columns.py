"""A stream's columns: checking each event against them, and building batches of those that pass."""

import contextlib
import hashlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.columns import arrow_type, encode
from rollbeam.episodes.nests import Nest, leaves, map_nest
from rollbeam.episodes.schema import RowSchema
from rollbeam.episodes.spaces import DictOf, Space, Tensor, Text, TupleOf, named_members
from rollbeam.episodes.spec import RESERVED_COLUMNS, Spec
from rollbeam.errors import DataError
from rollbeam.io.events.values import check_choices, fitted, info_text, microseconds, suggested_space
from rollbeam.io.events.wire import parse
from rollbeam.io.formats.arrow_types import is_number

_TIME = pa.timestamp("us", "UTC")
# Any event may bring these, since their types do not depend on it.
_OPTIONAL = {"action_logp": pa.float64(), "infos": pa.string(), "timestamp": _TIME}
_COUNTS = ("obs", "actions", "raw_actions", "weights_seq_no")
_FLAGS = ("terminateds", "truncateds")
_FLAG = Tensor("bool", ())
_MOST_LEAVES = 1024


class Step(NamedTuple):
    """A checked event. `values` has a nest of one row for each column that is not null."""

    eps_id: str
    t: int
    ending: int
    values: dict[str, Nest]

    @property
    def digest(self) -> bytes:
        """Of the row, so that it does not depend on how the event was spelled."""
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
        raise DataError(error, place=f"episode {eps_id}, step {t}") from error


class EventColumns:
    """`schema` holds for every batch, but for the optional columns. No event may have one of `tags`."""

    def __init__(self, schema: RowSchema, tags: Collection[str] = ()) -> None:
        self.schema = schema
        self._types = dict(zip(schema.fields.names, schema.fields.types, strict=True))
        self._types |= {name: kind for name, kind in _OPTIONAL.items() if name not in self._types}
        spaces = {name: schema.spec.space(name) or _plain_space(kind) for name, kind in self._types.items()}
        self._spaces = {name: space for name, space in spaces.items() if space and name not in tags}

    def read(self, event: bytes) -> Step:
        """Raises: DataError: The event is malformed, or does not fit."""
        eps_id, t, fields = parse(event)
        with _at(eps_id, t):
            ending = _ending(*(fields.pop(name, False) for name in _FLAGS))
            _check_required(fields)
            values = {name: self._value(name, value) for name, value in fields.items() if value is not None}
            check_choices(values["actions"], self.schema.spec.action, "actions")
            if "rewards" in values and np.isnan(values["rewards"][0]):
                raise DataError("rewards is NaN", "Send a number, or null if it is unknown.")
        return Step(eps_id, t, ending, values)

    def _value(self, name: str, value: Any) -> Nest:
        if name not in self._spaces:
            raise DataError(
                f"{name!r:.60} is not among this stream's columns, which are {', '.join(self._spaces)}",
                "Put it in infos, or give such events a stream of their own.",
            )
        if name == "infos":
            value = info_text(value)
        elif self._types[name] == _TIME:
            value = microseconds(value)
        return fitted(value, self._spaces[name], name)

    def batch(self, steps: Sequence[Step]) -> Episodes:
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
        return Episodes(
            self.schema.spec,
            pa.array([step.eps_id for step in steps], pa.string()),
            np.array([step.t for step in steps], np.int64),
            np.arange(len(steps) + 1, dtype=np.int64),
            np.array([step.ending for step in steps], np.uint8),
            pa.record_batch(columns),
        ).joined()


def suggested_schema(event: bytes, declared: Spec | None) -> RowSchema:
    """The columns of a stream of events like this one, with the `declared` observations and actions."""
    eps_id, t, fields = parse(event)
    spaces = dict(declared.spaces) if declared else {}
    with _at(eps_id, t):
        _check_required(fields)
        given = sorted(name for name, value in fields.items() if value is not None)
        extras = [name for name in given if name not in RESERVED_COLUMNS]
        for name in ("obs", "actions", *extras):
            if name not in spaces and name not in _OPTIONAL:
                spaces[name] = suggested_space(fields[name], name, counts=name in _COUNTS)
        names = {name.lower() for name in (*RESERVED_COLUMNS, *_OPTIONAL)}
        for name in (name for name in extras if name not in _OPTIONAL):
            if not (name.isprintable() and 0 < len(name) <= 256) or name.lower() in names:
                raise DataError(f"{name!r:.60} cannot name a column", "Use a short name that no other has.")
            names.add(name.lower())
        if sum(map(_count_leaves, spaces.values())) > _MOST_LEAVES:
            raise DataError(f"it has over {_MOST_LEAVES:,} separate values", "Gather them into arrays.")
    types = {"rewards": pa.float64(), **_OPTIONAL} | {name: arrow_type(each) for name, each in spaces.items()}
    types["new_obs"] = types["obs"]
    order = ("obs", "actions", "rewards", "new_obs", *extras)
    kept = {
        name: space
        for name, space in spaces.items()
        if name in RESERVED_COLUMNS or space != _plain_space(types[name])
    }
    return RowSchema(pa.schema([(name, types[name]) for name in order]), Spec(kept))


def _count_leaves(space: Space) -> int:
    if isinstance(space, DictOf | TupleOf):
        return max(1, sum(_count_leaves(member) for _, member in named_members(space)))
    return 1


def _plain_space(kind: pa.DataType) -> Space | None:
    """None for a type that only other sources can give."""
    if kind == _TIME:
        return Tensor("int64", ())
    if is_number(kind):
        return Tensor(pa.array([], kind).to_numpy(zero_copy_only=False).dtype.name, ())
    return Text() if pa.types.is_string(kind) else None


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
