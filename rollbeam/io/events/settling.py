"""Deciding a stream's columns once, for all its workers."""

import collections
import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from rollbeam.episodes.coerce import Kind, TypeCounts, form_of, infer
from rollbeam.episodes.schema import RowSchema
from rollbeam.episodes.spaces import same_values
from rollbeam.episodes.spec import Spec
from rollbeam.errors import DataError, UsageError
from rollbeam.io.events.columns import EventColumns, StepEvent, event_types, has_dtype, inferred_schema
from rollbeam.io.log import CommitLog
from rollbeam.io.records import check_stored_version, json_lines, schema_from_json, schema_to_json
from rollbeam.io.storage import Location


@dataclass
class EventReader:
    """Reads events with the columns that the first worker to decide has saved in `record`.

    They are those of the dataset `like` if it has rows, or else the commonest among that worker's events.
    """

    record: Location
    declared: Spec | None = None
    like: Location | None = None
    tags: tuple[str, ...] = ()
    columns: EventColumns | None = None

    def read(self, events: Sequence[bytes]) -> list[StepEvent | str]:
        """For each event its step, or the reason why it is refused."""
        columns = self.columns = self.columns or self._settled(events)
        results: list[StepEvent | str] = []
        for event in events:
            try:
                results.append((columns or self._suggested(event)).read(event))
            except DataError as error:
                results.append(str(error))
        return results

    def _settled(self, events: Sequence[bytes]) -> EventColumns | None:
        """None while no event is sound enough to go by."""
        if self.record.size() is None:
            schema = self._of_dataset() or self._commonest(events)
            if schema is None:
                return None
            self.record.create(_encoded(schema))
        saved = json.loads(self.record.read_bytes())
        check_stored_version(saved, self.record)
        return EventColumns(schema_from_json(saved), self.tags)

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

    def _commonest(self, events: Sequence[bytes]) -> RowSchema | None:
        """The columns and shapes that most events have, in dtypes that hold the values of all those."""
        votes: collections.Counter[object] = collections.Counter()
        types: dict[object, dict[str, TypeCounts]] = {}
        for event in events:
            with contextlib.suppress(DataError):  # `read` gives the reason.
                self._suggested(event)
                found = event_types(event)
                votes[form := frozenset((name, _form(name, seen)) for name, seen in found.items())] += 1
                for name, seen in found.items():
                    types.setdefault(form, {}).setdefault(name, TypeCounts()).add(seen)
        return inferred_schema(types[votes.most_common(1)[0][0]], self.declared) if votes else None

    def _suggested(self, event: bytes) -> EventColumns:
        columns = EventColumns(inferred_schema(event_types(event), self.declared), self.tags)
        columns.read(event)
        return columns


def _form(name: str, seen: TypeCounts) -> Kind | None:
    kind = infer(name, seen)
    return kind if kind is None or isinstance(kind, pa.DataType) or has_dtype(seen) else form_of(kind)


def _encoded(schema: RowSchema) -> bytes:
    return json_lines([{"columns": schema.fields.names, **schema_to_json(schema)}])
