"""A stream's columns: checking each event against them, and building batches of those that pass."""

import contextlib
import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.coerce import TIMESTAMP, TypeCounts, infer, plain_kind, with_floats
from rollbeam.episodes.columns import arrow_type, encode
from rollbeam.episodes.nests import Nest, leaves, map_nest
from rollbeam.episodes.schema import RowSchema
from rollbeam.episodes.spaces import Space, Tensor
from rollbeam.episodes.spec import RESERVED_COLUMNS, Spec
from rollbeam.errors import DataError
from rollbeam.io.events.values import check_choices, count_types, fitted, info_text, microseconds
from rollbeam.io.events.wire import parse

# Any event may bring these, since their types do not depend on it.
_OPTIONAL = {"action_logp": pa.float64(), "infos": pa.string(), "timestamp": TIMESTAMP}
_FLAGS = ("terminateds", "truncateds")
_FLAG = Tensor("bool", ())
_MOST_LEAVES = 1024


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
        raise DataError(error, place=f"episode {eps_id}, step {t}") from error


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
        # As with tables, fractions that come to a column of integers get a column of their own.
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
            raise

    def _value(self, name: str, value: Any) -> Nest:
        if name not in self._spaces:
            raise DataError(
                f"{name!r:.60} is not among this stream's columns, which are "
                f"{', '.join(name for name in self._spaces if name not in self._wider.values())}",
                "Put it in infos, or give such events a stream of their own.",
            )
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
        if sum(map(_count_leaves, types.values())) > _MOST_LEAVES:
            raise DataError(f"it has over {_MOST_LEAVES:,} separate values", "Gather them into arrays.")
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
