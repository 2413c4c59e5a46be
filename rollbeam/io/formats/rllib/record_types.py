"""One type for each column of a JSON source, whose lists do not say their dtype."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from rollbeam.episodes.infos import encode_info
from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.schema import RowSchema
from rollbeam.episodes.spaces import DictOf, Space, Tensor, Text, TupleOf, space_of, undeclared
from rollbeam.episodes.spec import STEP_COLUMNS, Spec
from rollbeam.errors import DataError, option
from rollbeam.io.formats.arrow_types import is_number
from rollbeam.io.formats.contract import Notes
from rollbeam.io.formats.rllib.records import Record, listed, stacked
from rollbeam.io.formats.rllib.row_columns import info_text
from rollbeam.io.formats.rllib.steps import FLAGS, Columns, form_of, in_column
from rollbeam.io.formats.rllib.values import Irregular

# Real numbers, even in a file in which they all look like integers.
_FLOATS = {
    "rewards", "prev_rewards", "action_prob", "action_logp", "action_dist_inputs", "vf_preds", "q_values",
    "advantages", "value_targets", "values_bootstrapped", "weights",
}  # fmt: skip
_NOT_STACKED = ("eps_id", "t", "infos", *FLAGS)
_SCALARS = ("rewards", "action_prob", "action_logp")


def record_columns(records: Sequence[Record]) -> Columns:
    """The records' values as they are stored. Those that no array can hold are JSON text."""
    columns = Columns()
    for name in records[0].cells:
        if name in _NOT_STACKED:
            continue
        with in_column(name):
            try:
                values, known = stacked(records, name)
            except Irregular:
                if name in (*STEP_COLUMNS, *_SCALARS):
                    raise
                values, known = _as_text(records, name)
            if name in ("obs", "actions") and known is not None:
                raise DataError("a value is null", "Every step needs one: fill it in or remove the line.")
            if name in _SCALARS and values is not None:
                if not isinstance(values, np.ndarray) or values.dtype == object or values.size != len(values):
                    raise DataError("it is not one number for each step", "Correct it.")
                values = values.ravel()
            if values is not None:
                columns.put(name, values, known)
    return columns


def _as_text(records: Sequence[Record], name: str) -> tuple[Array, Array]:
    values = listed(records, name)
    texts = [value if isinstance(value, str) else encode_info(value) for value in values if value is not None]
    return np.array(texts, object), np.array([value is not None for value in values])


@dataclass
class SeenTypes:
    """For each column and type, how many steps have it and where it was first seen."""

    steps: collections.Counter[tuple[str, Space]] = field(default_factory=collections.Counter)
    places: dict[tuple[str, Space], str] = field(default_factory=dict)

    def add(self, columns: Columns, steps: int, place: str) -> None:
        for name, values in columns.values.items():
            with in_column(name):
                key = "obs" if name == "new_obs" else name, space_of(values)
            self.steps[key] += steps
            self.places.setdefault(key, place)

    def merge(self, other: "SeenTypes") -> None:
        self.steps.update(other.steps)
        self.places |= {key: place for key, place in other.places.items() if key not in self.places}

    def settle(self, schema: RowSchema | None, declared: Spec | None, *, skips: bool) -> dict[str, Space]:
        """Each column's type: the destination's, else the user's, else the widest that was seen.

        With `skips`, the commonest form of observation and action wins over others.
        """
        seen: dict[str, dict[Space, list[Space]]] = {}
        for name, space in self.steps:
            seen.setdefault(name, {}).setdefault(form_of(space), []).append(space)
        types: dict[str, Space] = {}
        for name, forms in seen.items():
            is_standard = name in STEP_COLUMNS
            if len(forms) > 1 and is_standard and not skips:
                raise self._conflict(name, [spaces[0] for spaces in forms.values()])
            given = [_stored_space(schema, name), declared.space(name) if declared else None]
            fitting = [space for space in given if space and (form_of(space) in forms or space == Text())]
            if fitting:
                types[name] = undeclared(fitting[0])
            elif len(forms) > 1 and not is_standard:
                types[name] = Text()
            else:
                commonest = max(forms.values(), key=lambda own: sum(self.steps[name, each] for each in own))
                types[name] = _widest(commonest, name in _FLOATS)
        return types

    def _conflict(self, name: str, spaces: list[Space]) -> DataError:
        one, other = spaces[:2]
        return DataError(
            f"{name} is {other}, but {one} in {self.places[name, one]}. A dataset has one observation space "
            "and one action space",
            "Put each policy's batches in a source of its own, or keep the commonest with "
            f"{option('on_error', 'skip')}.",
            place=self.places[name, other],
        )


def _stored_space(schema: RowSchema | None, name: str) -> Space | None:
    if schema is None or name not in schema.fields.names:
        return None
    kind = schema.fields.field(name).type
    if name in schema.spec.spaces or kind == pa.string():
        return schema.spec.spaces.get(name, Text())
    return Tensor(np.dtype(kind.to_pandas_dtype()).name, ()) if is_number(kind) else None


def _widest(spaces: Sequence[Space], floats: bool) -> Space:
    first = spaces[0]
    if isinstance(first, DictOf):
        dicts = [dict(space.members) for space in spaces if isinstance(space, DictOf)]
        return DictOf(tuple((key, _widest([each[key] for each in dicts], floats)) for key in dicts[0]))
    if isinstance(first, TupleOf):
        tuples = [space.members for space in spaces if isinstance(space, TupleOf)]
        return TupleOf(tuple(_widest(members, floats) for members in zip(*tuples, strict=True)))
    if isinstance(first, Text):
        return first
    dtype = np.result_type(*(space.dtype for space in spaces if isinstance(space, Tensor)))
    return Tensor("float64" if floats and dtype.kind != "f" else dtype.name, first.shape)


def typed_columns(records: Sequence[Record], types: Mapping[str, Space], notes: Notes) -> Columns:
    columns = record_columns(records)
    for name, values in list(columns.values.items()):
        wanted, found = types.get("obs" if name == "new_obs" else name), space_of(values)
        with in_column(name):
            if wanted is None or form_of(found) == form_of(wanted):
                columns.values[name] = _cast(values, wanted or found, name, notes)
            elif wanted == Text() and name not in STEP_COLUMNS:
                columns.put(name, *_as_text(records, name))
            else:
                raise DataError(f"it is {found} here, but {wanted} in most steps", "Convert it separately.")
    if "infos" in records[0].cells:
        with in_column("infos"):
            columns.put("infos", pa.array(map(info_text, listed(records, "infos")), pa.string()))
    return columns


def _cast(values: Nest, space: Space, name: str, notes: Notes) -> Nest:
    if isinstance(space, DictOf):
        members = dict(space.members)
        return {key: _cast(values[key], members[key], name, notes) for key in sorted(values)}
    if isinstance(space, TupleOf):
        return tuple(_cast(*pair, name, notes) for pair in zip(values, space.members, strict=True))
    if isinstance(space, Text) or values.dtype == space.dtype:
        return values
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(space.dtype)
        if (
            np.array_equal(cast.astype(values.dtype), values, equal_nan=True)
            and ((cast < 0) == (values < 0)).all()
        ):
            return cast
    if values.dtype.kind == cast.dtype.kind == "f" and np.array_equal(np.isinf(cast), np.isinf(values)):
        notes.warn(f"Values of {name!r} were rounded to {space.dtype}, the type that the column has.")
        return cast
    raise DataError(
        f"its {values.dtype} values do not fit {space.dtype}, the type that the column has",
        "Convert all the files into a new dataset.",
    )
