"""The columns of a batch, a file or a dataset: their types, their spaces, and how they widen."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from rollbeam.episodes.spaces import Space, same_values, space_from_json, space_to_json
from rollbeam.errors import DataError, option

# `to_transitions` derives these four from the pieces; an Episodes batch does not hold them per row.
PIECE_COLUMNS = ("eps_id", "t", "terminateds", "truncateds")
STEP_COLUMNS = ("obs", "actions", "rewards", "new_obs")
RESERVED_COLUMNS = (*PIECE_COLUMNS, *STEP_COLUMNS)
# Keeps the logged numbers of a source that counts steps from 1.
STEP_FROM_1 = "step_from_1"
# Attributes, both by a vector's path, such as `obs.state`. The first has the position of each element that
# any source has named, and the second marks the vectors whose values were changed after that.
POSITIONS, EDITED = "positions", "edited"


class OutcomeFilter(NamedTuple):
    """A condition that chose episodes by how they turned out, from a source of `source_steps`, if known."""

    condition: str
    by_reward: bool
    source_steps: int | None


@dataclass(frozen=True)
class Spec:
    """Spaces by column name: always `obs` and `actions`, and any other column that is not a plain scalar.

    `actions_as_logged` marks imported actions that may not be what the environment received.
    `names` has, for a vector that was made of a table's columns, the names of those in order.
    `attributes` has, as JSON, what a source said of its rows besides, such as their frame rate.
    The last two tell an evaluation how a reader chose the episodes, and whether it took their ends from
    `--done-means`. They are never stored.
    """

    spaces: Mapping[str, Space]
    actions_as_logged: bool = False
    names: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    outcome_filter: OutcomeFilter | None = dataclasses.field(default=None, compare=False)
    ends_assumed: bool = dataclasses.field(default=False, compare=False)

    def __post_init__(self) -> None:
        if self.names:  # An edit may have changed a vector's length.
            sizes = {name: getattr(space, "size", None) for name, space in self.spaces.items()}
            kept = {name: each for name, each in self.names.items() if len(each) == sizes.get(name)}
            object.__setattr__(self, "names", kept)

    @property
    def observation(self) -> Space:
        return self.spaces["obs"]

    @property
    def action(self) -> Space:
        return self.spaces["actions"]

    def space(self, column: str) -> Space | None:
        return self.spaces.get("obs" if column == "new_obs" else column)

    @property
    def positions(self) -> Mapping[str, Mapping[str, int]]:
        return self.attributes.get(POSITIONS) or {}

    def to_json(self) -> dict[str, Any]:
        return {
            "spaces": {name: space_to_json(space) for name, space in self.spaces.items()},
            "actions_as_logged": self.actions_as_logged,
            **({"names": {name: list(each) for name, each in self.names.items()}} if self.names else {}),
            **({"attributes": self.attributes} if self.attributes else {}),
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "Spec":
        spaces = {name: space_from_json(space) for name, space in document["spaces"].items()}
        names = {name: tuple(map(str, each)) for name, each in document.get("names", {}).items()}
        return cls(spaces, bool(document["actions_as_logged"]), names, dict(document.get("attributes", {})))

    @functools.cached_property
    def encoded(self) -> bytes:
        return json.dumps(self.to_json(), separators=(",", ":")).encode()


@functools.lru_cache(maxsize=64)
def decode_spec(encoded: bytes) -> Spec:
    return Spec.from_json(json.loads(encoded))


@dataclass(frozen=True)
class RowSchema:
    """The Arrow types of a batch's step columns, with their spec."""

    fields: pa.Schema
    spec: Spec

    def select(self, columns: Container[str] | None) -> "RowSchema":
        """The standard step columns and those named. None keeps all."""
        if columns is None:
            return self
        fields = pa.schema(
            [each for each in self.fields if each.name in STEP_COLUMNS or each.name in columns]
        )
        spaces = {name: space for name, space in self.spec.spaces.items() if name in fields.names}
        return RowSchema(fields, replace(self.spec, spaces=spaces))

    def widened(self, other: "RowSchema", *, exact: bool = False) -> "RowSchema":
        """This schema plus the columns that only `other` has.

        `exact` is for rows already in files, whose numbers can no longer be cast to our types.

        Raises:
            DataError: A column has another space in `other`, a type that cannot stand in for ours, or a
                named element in another position.
        """
        if other == self:
            return self
        fields, spaces = list(self.fields), dict(self.spec.spaces)
        for field in other.fields:
            if field.name in self.fields.names:
                self._check_column(field, other.spec, exact)
            elif not pa.types.is_null(field.type):
                fields.append(field)
                if field.name in other.spec.spaces:
                    spaces[field.name] = other.spec.spaces[field.name]
        as_logged = self.spec.actions_as_logged or other.spec.actions_as_logged
        for name in self.spec.names.keys() & other.spec.names.keys():
            if (ours := self.spec.names[name]) != (theirs := other.spec.names[name]):
                raise DataError(
                    f"{name} is made of the columns {', '.join(ours)}, but in the new rows of "
                    f"{', '.join(theirs)}",
                    "Write these rows to a dataset of their own.",
                )
        _check_positions(self.spec, other.spec)
        names = {**other.spec.names, **self.spec.names}
        attributes = _agreed(self.spec.attributes, other.spec.attributes)
        return RowSchema(pa.schema(fields), Spec(spaces, as_logged, names, attributes))

    def _check_column(self, field: pa.Field, spec: Spec, exact: bool) -> None:
        ours, theirs = self.spec.space(field.name), spec.space(field.name)
        our_type = self.fields.field(field.name).type
        if ours is not None and theirs is not None:
            fits = same_values(ours, theirs)
        else:
            castable = not exact and _is_number(our_type) and _is_number(field.type)
            fits = castable or field.type in (our_type, pa.null())
        if not fits:
            raise _conflict(field.name, ours or our_type, theirs or field.type)

    def conform(self, steps: pa.RecordBatch) -> pa.RecordBatch:
        """`steps` with exactly our columns. Numbers take our type only when every value survives."""
        if steps.schema == self.fields:
            return steps
        names = set(steps.schema.names)
        columns = [
            _cast(steps.column(field.name), field)
            if field.name in names
            else pa.nulls(len(steps), field.type)
            for field in self.fields
        ]
        return pa.RecordBatch.from_arrays(columns, schema=self.fields)


def _check_positions(held: Spec, new: Spec) -> None:
    """Names that only one side has tell nothing, as `motor_0` may well be the other's `shoulder`."""
    for path in sorted(held.positions.keys() & new.positions.keys()):
        ours, theirs = held.positions[path], new.positions[path]
        if any(ours.get(name, position) != position for name, position in theirs.items()):
            raise DataError(
                f"{path} has the elements {_in_order(ours)}, but the new rows have {_in_order(theirs)}",
                f"Convert the new source by itself, with a {option('transform')} that only reorders them, or "
                "write it to a dataset of its own. If its names are wrong, correct them in the source.",
            )


def _in_order(positions: Mapping[str, int]) -> str:
    groups = itertools.groupby(sorted(positions, key=positions.__getitem__), positions.__getitem__)
    return ", ".join(" or ".join(names) for _, names in groups)


def _agreed(ours: Any, theirs: Any) -> Any:
    """The attributes of both. One on which they disagree becomes None, and stays so."""
    if ours == theirs:
        return ours
    if not (isinstance(ours, Mapping) and isinstance(theirs, Mapping)):
        return None
    return {**ours, **theirs, **{key: _agreed(ours[key], theirs[key]) for key in ours if key in theirs}}


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _cast(column: pa.Array, field: pa.Field) -> pa.Array:
    if column.type == field.type:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), field.type)
    if pa.types.is_struct(field.type):  # The same members in another order.
        children = [_cast(column.field(member.name), member) for member in field.type]
        return pa.StructArray.from_arrays(children, fields=list(field.type), mask=column.is_null())
    try:
        converted = column.cast(field.type)
    except pa.ArrowException as error:
        raise _conflict(field.name, field.type, column.type) from error
    if pa.types.is_floating(column.type):  # Arrow's safe cast lets floats round.
        before, after = (side.drop_null().to_numpy() for side in (column, converted))
        if ((before != after) & (before == before)).any():
            raise _conflict(field.name, field.type, column.type)
    return converted


def _conflict(name: str, ours: object, theirs: object) -> DataError:
    return DataError(
        f"column {name!r} holds {ours}, but the new rows have {theirs}, and a column's type never changes",
        "Write these rows to a dataset of their own.",
    )
