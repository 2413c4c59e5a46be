"""One type for each column of a JSON source, whose lists do not say their dtype."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from rollbeam.episodes.coerce import TypeCounts, as_space, cast, form_of, held_kinds, infer
from rollbeam.episodes.infos import encode_info
from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.schema import RowSchema
from rollbeam.episodes.spaces import DictOf, Space, Text, TupleOf, space_of, undeclared
from rollbeam.episodes.spec import STEP_COLUMNS, Spec
from rollbeam.errors import DataError, option
from rollbeam.io.formats.contract import Notes
from rollbeam.io.formats.rllib.records import JsonRecord, listed, stacked
from rollbeam.io.formats.rllib.row_columns import info_text
from rollbeam.io.formats.rllib.steps import FLAGS, Columns, in_column
from rollbeam.io.formats.rllib.values import Irregular

_NOT_STACKED = ("eps_id", "t", "infos", *FLAGS)
_SCALARS = ("rewards", "action_prob", "action_logp")


def record_columns(records: Sequence[JsonRecord]) -> Columns:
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


def _as_text(records: Sequence[JsonRecord], name: str) -> tuple[Array, Array]:
    values = listed(records, name)
    texts = [value if isinstance(value, str) else encode_info(value) for value in values if value is not None]
    return np.array(texts, object), np.array([value is not None for value in values])


@dataclass
class SeenTypes:
    """Counts of each column's types: how many steps have each, and where it was first seen."""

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
        held = held_kinds(schema)
        for name, forms in seen.items():
            is_standard = name in STEP_COLUMNS
            if len(forms) > 1 and is_standard and not skips:
                raise self._conflict(name, [spaces[0] for spaces in forms.values()])
            given = [held.get(name), declared.space(name) if declared else None]
            spaces = [kind for kind in given if kind is not None and not isinstance(kind, pa.DataType)]
            if fitting := [space for space in spaces if form_of(space) in forms or space == Text()]:
                types[name] = undeclared(fitting[0])
            elif len(forms) > 1 and not is_standard:
                types[name] = Text()
            else:
                counts = TypeCounts()
                for space in max(forms.values(), key=lambda own: sum(self.steps[name, each] for each in own)):
                    counts.add(TypeCounts.of(space))
                types[name] = as_space(infer(name, counts) or Text())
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


def typed_columns(records: Sequence[JsonRecord], types: Mapping[str, Space], notes: Notes) -> Columns:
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
    stored, lost = cast(values, space.dtype, rounding=values.dtype.kind == "f")
    if not lost.any():
        if cast(values, space.dtype)[1].any():
            notes.warn(f"Values of {name!r} were rounded to {space.dtype}, the type that the column has.")
        return stored
    raise DataError(
        f"its {values.dtype} values do not fit {space.dtype}, the type that the column has",
        "Convert all the files into a new dataset.",
    )
