"""The rules for putting rows with different columns together: types never change, gaps become null."""

from collections.abc import Container
from dataclasses import dataclass, replace

import pyarrow as pa

from rollbeam.episodes.spaces import same_values
from rollbeam.episodes.spec import STEP_COLUMNS, Spec
from rollbeam.errors import DataError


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
            DataError: A column has another space in `other`, or a type that cannot stand in for ours.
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
        return RowSchema(pa.schema(fields), Spec(spaces, as_logged))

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
