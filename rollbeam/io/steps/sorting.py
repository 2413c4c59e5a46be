"""Putting steps in order: in memory when they are few, and otherwise through DuckDB's temporary files."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import BATCH_BYTES
from rollbeam.errors import StorageError, describe
from rollbeam.io.steps.cells import connect
from rollbeam.io.steps.typed import KEY_SCHEMA, TypedSteps

IN_MEMORY_BYTES = 64 << 20
_MEMORY_LIMIT = "400MB"
_ORDER = ("id", "step", "table", "row")


def in_order(batches: Iterable[TypedSteps], *, by_step: bool = True) -> Iterator[TypedSteps]:
    """Sort steps by id, then by step, and then by the order in which they were found."""
    order = [name for name in _ORDER if by_step or name != "step"]
    remaining, held, size = filter(len, batches), [], 0
    for steps in remaining:
        held.append(steps)
        size += steps.nbytes
        if size > IN_MEMORY_BYTES:
            rows = max(1, BATCH_BYTES * sum(map(len, held)) // size)
            first = (held.pop() for _ in range(len(held)))
            yield from _out_of_core(itertools.chain(first, remaining), steps.values.schema, rows, order)
            return
    if held:
        steps, held = TypedSteps.concat(held), []
        places = pc.sort_indices(steps.keys, [(name, "ascending") for name in order])
        rows = max(1, BATCH_BYTES * len(steps) // size)
        yield from (steps.take(places[start : start + rows]) for start in range(0, len(steps), rows))


def _opaque(kind: pa.DataType) -> pa.DataType:
    """The same layout with no names and only integers, so that DuckDB gives back every bit."""
    if pa.types.is_struct(kind):
        return pa.struct([(f"m{index}", _opaque(member.type)) for index, member in enumerate(kind)])
    if pa.types.is_list(kind):
        return pa.list_(_opaque(kind.value_type))
    if pa.types.is_floating(kind) or pa.types.is_temporal(kind):
        return pa.type_for_alias(f"int{kind.bit_width}")
    return kind


def _out_of_core(
    batches: Iterable[TypedSteps], schema: pa.Schema, rows: int, order: list[str]
) -> Iterator[TypedSteps]:
    import duckdb

    fields = [*KEY_SCHEMA, *schema]
    opaque = pa.schema([(f"c{index}", _opaque(field.type)) for index, field in enumerate(fields)])
    try:
        with (
            tempfile.TemporaryDirectory(prefix="rollbeam-sort-") as folder,
            connect(temp_directory=folder, memory_limit=_MEMORY_LIMIT) as database,
        ):
            database.register("found", opaque.empty_table())
            database.execute("CREATE TEMPORARY TABLE steps AS FROM found")
            for steps in batches:
                columns = [*steps.keys.columns, *steps.values.columns]
                views = [column.view(field.type) for column, field in zip(columns, opaque, strict=True)]
                database.register("found", pa.table(views, schema=opaque))
                database.execute("INSERT INTO steps FROM found")
            by = ", ".join(f"c{KEY_SCHEMA.get_field_index(name)}" for name in order)
            for batch in database.sql(f"FROM steps ORDER BY {by}").to_arrow_reader(rows):
                columns = [
                    column.cast(stored.type).view(field.type)
                    for column, stored, field in zip(batch.columns, opaque, fields, strict=True)
                ]
                keys, values = columns[: len(KEY_SCHEMA)], columns[len(KEY_SCHEMA) :]
                yield TypedSteps(
                    pa.record_batch(keys, schema=KEY_SCHEMA), pa.record_batch(values, schema=schema)
                )
    except (duckdb.Error, OSError) as error:
        raise StorageError(
            f"the rows could not be sorted in {tempfile.gettempdir()} ({describe(error)})",
            "Point TMPDIR at a disk with room for them twice over, or sort the table by episode and step.",
        ) from error
