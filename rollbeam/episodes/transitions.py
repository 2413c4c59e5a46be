"""Episodes as flat rows, and back."""

import base64

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.columns import arrow_type, is_known, unpacked
from rollbeam.episodes.media import Media
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import (
    PIECE_COLUMNS,
    RESERVED_COLUMNS,
    STEP_COLUMNS,
    RowSchema,
    Spec,
    decode_spec,
)
from rollbeam.errors import DataError

SPEC_KEY = b"rollbeam.spec"
MEDIA_KEY = b"rollbeam.media"


def to_transitions(episodes: Episodes) -> pa.RecordBatch:
    """One row per step, with the dataset's columns. The schema's metadata carries the spaces."""
    return _rows(episodes, episodes.id_column.take(_piece_of_row(episodes)))


def to_transitions_with_media(episodes: Episodes) -> pa.RecordBatch:
    """The same for a writer: the metadata also has the bytes that the rows' images were decoded from."""
    rows, media = to_transitions(episodes), episodes.media.within(episodes.steps)
    if not media:
        return rows
    return rows.replace_schema_metadata(
        {**rows.schema.metadata, MEDIA_KEY: base64.b64encode(media.to_bytes())}
    )


def to_coded_transitions(episodes: Episodes) -> pa.RecordBatch:
    """The same with `eps_id` dictionary-encoded, which saves copying each id for every step."""
    ids = pa.DictionaryArray.from_arrays(_piece_of_row(episodes), episodes.id_column, safe=False)
    return _rows(episodes, ids)


def _piece_of_row(episodes: Episodes) -> Array:
    return np.repeat(np.arange(len(episodes), dtype=np.int32), episodes.lengths)


def _rows(episodes: Episodes, ids: pa.Array) -> pa.RecordBatch:
    endings = np.zeros(episodes.num_steps, np.uint8)
    endings[episodes.offsets[1:] - 1] = episodes.endings
    unknown = endings == Ending.UNKNOWN if (episodes.endings == Ending.UNKNOWN).any() else None
    steps = dict(zip(episodes.columns, episodes.steps.columns, strict=True))
    columns = {
        "eps_id": ids,
        "t": episodes.t,
        **{name: steps.pop(name) for name in STEP_COLUMNS},
        "terminateds": _flags(endings & np.uint8(Ending.TERMINATED), unknown),
        "truncateds": _flags(endings & np.uint8(Ending.TRUNCATED), unknown),
        **steps,
    }
    return pa.record_batch(columns, metadata={SPEC_KEY: episodes.spec.encoded})


def _flags(values: Array, unknown: Array | None) -> pa.Array:
    """Numpy packs bits many times faster than Arrow does."""
    known = None if unknown is None else pa.py_buffer(np.packbits(~unknown, bitorder="little"))
    bits = pa.py_buffer(np.packbits(values, bitorder="little"))
    return pa.Array.from_buffers(pa.bool_(), len(values), [known, bits])


def transitions_schema(schema: RowSchema) -> pa.Schema:
    nothing = np.zeros(0, np.int64)
    steps = pa.RecordBatch.from_pylist([], schema.fields)
    empty = Episodes(schema.spec, pa.array([], pa.string()), nothing, np.zeros(1, np.int64), nothing, steps)
    return to_transitions(empty).schema


def from_transitions(rows: pa.RecordBatch, spec: Spec | None = None) -> Episodes:
    """The inverse of `to_transitions`: each run of consecutive steps becomes a piece.

    Without `spec`, the rows are a user's, so they are checked against the spec in their metadata.
    """
    if spec is None:
        spec = _checked_spec(rows)
    ids, t = rows.column("eps_id"), rows.column("t").to_numpy()
    endings = row_endings(rows.column("terminateds"), rows.column("truncateds"))
    starts_piece = np.ones(len(rows), bool)
    starts_piece[1:] = (endings[:-1] != Ending.OPEN.value) | (t[1:] - t[:-1] != 1)
    if coded := pa.types.is_dictionary(ids.type):  # As Parquet's reader gives them, each id once.
        starts_piece[1:] |= (codes := ids.indices.to_numpy())[1:] != codes[:-1]
    elif len(rows) > 1:
        starts_piece[1:] |= unpacked(pc.not_equal(ids[1:], ids[:-1]))
    starts = np.flatnonzero(starts_piece)
    offsets = np.append(starts, len(rows))
    steps = rows.select([name for name in rows.schema.names if name not in PIECE_COLUMNS])
    steps = steps.replace_schema_metadata(None)
    piece_ids = ids.take(starts).dictionary_decode() if coded else ids.take(starts)
    batch = Episodes(spec, piece_ids, t[starts], offsets, endings[offsets[1:] - 1], steps)
    media = (rows.schema.metadata or {}).get(MEDIA_KEY)
    return batch.with_media(Media.from_bytes(base64.b64decode(media))) if media else batch


def row_endings(terminateds: pa.Array, truncateds: pa.Array) -> Array:
    """The `Ending` that each row's two flags stand for."""
    terminated, truncated = (
        unpacked(flags.fill_null(False) if flags.null_count else flags).view(np.uint8)
        for flags in (terminateds, truncateds)
    )
    endings: Array = terminated + 2 * truncated
    if terminateds.null_count:
        endings[~is_known(terminateds) & (endings == 0)] = Ending.UNKNOWN
    return endings


def _checked_spec(rows: pa.RecordBatch) -> Spec:
    encoded = (rows.schema.metadata or {}).get(SPEC_KEY)
    if encoded is None:
        raise DataError(
            "these rows have lost the schema metadata that gives their spaces",
            "Copy it from ToTransitions' output with replace_schema_metadata.",
        )
    if absent := [name for name in RESERVED_COLUMNS if name not in rows.schema.names]:
        raise DataError(
            f"these rows have no {absent[0]!r} column", f"Keep all of {', '.join(RESERVED_COLUMNS)}."
        )
    spec = decode_spec(encoded)
    expected = {"eps_id": pa.string(), "t": pa.int64(), "rewards": pa.float64()}
    expected |= {"terminateds": pa.bool_(), "truncateds": pa.bool_()}
    for field in rows.schema:
        space = spec.space(field.name)
        kind = expected.get(field.name, field.type) if space is None else arrow_type(space)
        if field.type != kind:
            raise DataError(f"column {field.name!r} must be {kind}, but is {field.type}", "Cast it back.")
    for name in ("eps_id", "t"):
        if rows.column(name).null_count:
            raise DataError(f"column {name!r} has nulls", "Every row needs its episode and step.")
    return spec
