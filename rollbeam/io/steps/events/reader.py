"""Settling a stream's columns once for all workers, and reading its events with them."""

import collections
import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from rollbeam.episodes.coerce import (
    Kind,
    TypeCounts,
    form_of,
    infer,
)
from rollbeam.episodes.schema import RowSchema, Spec
from rollbeam.episodes.spaces import (
    same_values,
)
from rollbeam.errors import DataError, UsageError
from rollbeam.io.dataset.data_file import check_version
from rollbeam.io.dataset.log import CommitLog
from rollbeam.io.dataset.metadata import json_lines, schema_from_json, schema_to_json, text_digest
from rollbeam.io.steps.events.columns import (
    MOST_LEAVES,
    EventColumns,
    StepEvent,
    UnknownColumn,
    event_types,
    has_dtype,
    inferred_schema,
)
from rollbeam.io.storage.location import Location

# With this many events at hand, there is no need to wait for more.
ENOUGH_EVENTS = 32


@dataclass
class EventReader:
    """Reads events with the columns that the first worker to decide has saved in `record`.

    They are those of the dataset `like` if it has rows, or else the commonest among the first events. A key
    that comes later is settled in the same way, in a file of its own.
    """

    record: Location
    declared: Spec | None = None
    like: Location | None = None
    tags: tuple[str, ...] = ()
    columns: EventColumns | None = None

    def settle(self, events: Sequence[bytes], *, lead: int) -> bool:
        """Whether the columns are known. These events settle them if their commonest form has such a lead."""
        if self.columns is None:
            if self.record.size() is None:
                schema = self._of_dataset() or self._commonest(events, 0 if self.declared else lead)
                if schema is None:
                    return False
                self.record.create(_encoded(schema))
            self.columns = EventColumns(_saved(self.record), self.tags)
        return True

    def read(self, events: Sequence[bytes], *, lead: int = 0) -> list[StepEvent | str]:
        """For each event its step, or the reason why it is refused. Without columns, each is judged alone."""
        self.settle(events, lead=lead)
        results: list[StepEvent | str] = []
        for event in events:
            try:
                results.append(self._step(event))
            except DataError as error:
                results.append(str(error))
        return results

    def _step(self, event: bytes) -> StepEvent:
        if self.columns is None:
            return self._suggested(event).read(event)
        while True:
            try:
                return self.columns.read(event)
            except UnknownColumn as error:
                schema = self.columns.schema
                if len(schema.fields) >= MOST_LEAVES or error.name.lower() in map(
                    str.lower, [*schema.fields.names, *self.tags]
                ):
                    raise
                self.columns = EventColumns(self._with_column(schema, error.name, event), self.tags)

    def _with_column(self, schema: RowSchema, name: str, event: bytes) -> RowSchema:
        place = (
            self.record.parent / f"{self.record.name.removesuffix('.json')}-{text_digest(name.lower())}.json"
        )
        if place.size() is None:
            held = self._of_dataset()
            found = held if held and name in held.fields.names else inferred_schema(event_types(event), None)
            place.create(_encoded(found.select([name])))
        saved = _saved(place)
        field = saved.fields.field(-1)
        spaces = {key: space for key, space in saved.spec.spaces.items() if key == field.name}
        return RowSchema(
            schema.fields.append(field), replace(schema.spec, spaces={**schema.spec.spaces, **spaces})
        )

    def _of_dataset(self) -> RowSchema | None:
        schema = None if self.like is None else CommitLog(self.like).state.schema
        if schema is None or self.declared is None:
            return schema
        for name, space in self.declared.spaces.items():
            if not same_values(schema.spec.spaces[name], space):
                raise UsageError(
                    f"{name} holds {schema.spec.spaces[name]}, but the environment given for spaces has "
                    f"{space}",
                    "Leave spaces out, or write to another dataset.",
                    place=self.like,
                )
        return schema

    def _commonest(self, events: Sequence[bytes], lead: int) -> RowSchema | None:
        """The shapes of observation and action that most events have, in dtypes that hold their values."""
        votes: collections.Counter[object] = collections.Counter()
        types: dict[object, dict[str, TypeCounts]] = {}
        for event in events:
            with contextlib.suppress(DataError):  # `read` gives the reason.
                self._suggested(event)
                found = event_types(event)
                votes[form := tuple(_form(name, found[name]) for name in ("obs", "actions"))] += 1
                for name, seen in found.items():
                    types.setdefault(form, {}).setdefault(name, TypeCounts()).add(seen)
        (commonest, most), (_, second) = [*votes.most_common(2), (None, 0), (None, 0)][:2]
        if not most or most - second < lead:
            return None
        # Keys that only some events have are left for `_with_column`, which also keeps to the limits.
        usual = {name: seen for name, seen in types[commonest].items() if 2 * seen.counts.total() > most}
        return inferred_schema(usual, self.declared)

    def _suggested(self, event: bytes) -> EventColumns:
        columns = EventColumns(inferred_schema(event_types(event), self.declared), self.tags)
        columns.read(event)
        return columns


def _form(name: str, seen: TypeCounts) -> Kind | None:
    kind = infer(name, seen)
    return kind if kind is None or isinstance(kind, pa.DataType) or has_dtype(seen) else form_of(kind)


def _saved(place: Location) -> RowSchema:
    saved = json.loads(place.read_bytes())
    check_version(saved, place)
    return schema_from_json(saved)


def _encoded(schema: RowSchema) -> bytes:
    return json_lines([{"columns": schema.fields.names, **schema_to_json(schema)}])
