"""Encoding batches as one Parquet file of a dataset: its footer, codecs, column encodings and layout."""

import base64
import collections
import json
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.columns import Path, same_bytes, with_nulls
from rollbeam.episodes.media import NO_MEDIA
from rollbeam.episodes.nests import Array
from rollbeam.episodes.transitions import to_coded_transitions, to_transitions
from rollbeam.errors import DataError, UsageError
from rollbeam.io.dataset.data_file import FOOTER_KEY, FORMAT_VERSION, has_successor, recorded_encoding
from rollbeam.io.dataset.images.cells import (
    choose_encodings,
    encoded_cells,
    with_leaves,
)
from rollbeam.io.dataset.images.contract import ImageEncoding, ImageLeaf, Segment
from rollbeam.io.dataset.options import Codec, WriteOptions
from rollbeam.io.dataset.rolling import FOOTER_BYTES_PER_CHUNK
from rollbeam.io.dataset.segments import SegmentWriter


class DataFileWriter:
    """Writes batches of one schema as segments."""

    def __init__(self, sample: Episodes, options: WriteOptions) -> None:
        self._compact = options.layout == "compact"
        self._options, self._images = options, _image_encodings(sample, options)
        self.encoding = recorded_encoding(options, sample.spec)
        self.features = sorted({encoding.name for encoding in self._images.values()})
        footer: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "features": self.features,
            "layout": options.layout,
        }
        if self._images:
            footer["images"] = [
                {"path": leaf.path, "encoding": each.name} for leaf, each in self._images.items()
            ]
        footer |= sample.spec.to_json()
        fields = to_transitions(sample.slice_rows(0, 1)).schema
        stored = fields.with_metadata({FOOTER_KEY: json.dumps(footer)})
        # The ids go in dictionary-encoded, but readers are to find plain strings, so we store the schema.
        self._footer = {**stored.metadata, b"ARROW:schema": base64.b64encode(stored.serialize())}
        self._schema = to_coded_transitions(sample.slice_rows(0, 1)).schema
        columns = [(field, leaf) for field in fields for leaf in _leaf_columns(field)]
        self._codecs = _codecs(columns, options)
        self._settings = _settings(columns, self._codecs, options.layout)
        self.group_footer_bytes = len(columns) * FOOTER_BYTES_PER_CHUNK
        self.footer_bytes = self.file_size(None)

    def suits(self, batch: Episodes) -> bool:
        """Whether the batch's images call for this file's encodings."""
        kept = {leaf: encoding for leaf, encoding in self._images.items() if encoding.suits_any}
        return _image_encodings(batch, self._options) | kept == self._images

    def open(self, sink: Any) -> SegmentWriter:
        writer = pq.ParquetWriter(
            sink, self._schema, write_page_checksum=True, store_schema=False, **self._settings
        )
        writer.add_key_value_metadata(self._footer)
        return SegmentWriter(writer, share=bool(self._images))

    def write(self, writer: SegmentWriter, batch: Episodes) -> None:
        stored = self._with_encoded_images(writer, batch) if self._images else batch
        if self._compact:
            stored = stored.with_column("new_obs", with_nulls(stored.steps["new_obs"], _repeats(batch)))
        writer.add(stored)

    def _with_encoded_images(self, writer: SegmentWriter, batch: Episodes) -> Episodes:
        cells: dict[Path, pa.Array] = {}
        for leaf, each in self._images.items():
            encoding = each.in_segment(Segment(writer.segments, writer.memories[leaf]))
            cells |= encoded_cells(batch, leaf, encoding, self._codecs[".".join(leaf.path)])
        return with_leaves(batch.with_media(NO_MEDIA), cells)

    def file_size(self, batch: Episodes | None) -> int:
        """The exact size of a file that holds only `batch`."""
        sink = pa.MockOutputStream()
        with self.open(sink) as writer:
            if batch is not None:
                self.write(writer, batch)
        return int(sink.size())


def _image_encodings(batch: Episodes, options: WriteOptions) -> dict[ImageLeaf, ImageEncoding]:
    return choose_encodings(batch) if options.images == "auto" else {}


def _leaf_columns(field: pa.Field) -> list[Any]:
    sink = pa.BufferOutputStream()
    try:
        pq.ParquetWriter(sink, pa.schema([field])).close()
    except pa.ArrowException as error:
        raise DataError(
            f"Parquet cannot hold {field.type}", "Cast or drop it.", place=f"column {field.name!r}"
        ) from error
    return list(pq.read_metadata(pa.BufferReader(sink.getvalue())).schema)


def _codecs(columns: Sequence[tuple[pa.Field, Any]], options: WriteOptions) -> dict[str, Codec]:
    paths = [leaf.path for _, leaf in columns]
    codecs = dict.fromkeys(paths, options.compress.get("*", Codec.parse("zstd")))
    for name in sorted(options.compress.keys() - {"*"}, key=len):  # The longest name wins.
        chosen = [path for path in paths if f"{path}.".startswith(f"{name}.")]
        if not chosen:
            names = ", ".join(dict.fromkeys(field.name for field, _ in columns))
            raise UsageError(
                f"compression is set for {name!r}, but there is no such column", f"Choose from {names}."
            )
        codecs.update(dict.fromkeys(chosen, options.compress[name]))
    return codecs


def _settings(
    columns: Sequence[tuple[pa.Field, Any]], codecs: Mapping[str, Codec], layout: str
) -> dict[str, Any]:
    paths = [leaf.path for _, leaf in columns]
    # Keys with dots in them can give two leaves one path; those keep the plain encoding.
    shared = {path for path, count in collections.Counter(paths).items() if count > 1}
    encodings, dictionary, statistics = {}, [], []
    for field, leaf in columns:
        raw = leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"
        if leaf.path in shared or raw:
            continue
        if leaf.path == "t":
            encodings["t"] = "DELTA_BINARY_PACKED"
        elif leaf.physical_type in ("FLOAT", "DOUBLE"):
            # Splitting saves about a tenth, but Spark cannot read it before 4.3.
            encodings[leaf.path] = "BYTE_STREAM_SPLIT" if layout == "compact" else "PLAIN"
        else:
            dictionary.append(leaf.path)
        if not pa.types.is_nested(field.type) and field.name != "infos":
            statistics.append(leaf.path)
    return {
        "compression": {path: codec.name for path, codec in codecs.items()},
        "compression_level": {path: codec.level for path, codec in codecs.items() if codec.level is not None},
        "column_encoding": encodings,
        "use_dictionary": dictionary,
        "write_statistics": statistics,
        # Above pyarrow's defaults, which cost time and bytes when rows are small.
        "write_batch_size": 1 << 14,
        "max_rows_per_page": 1 << 20,
    }


def _repeats(batch: Episodes) -> Array:
    """The rows whose `new_obs` the compact layout leaves out."""
    obs, new_obs = batch.steps["obs"], batch.steps["new_obs"]
    repeats = has_successor(batch)
    repeats[:-1] &= same_bytes(new_obs[:-1], obs[1:], batch.spec.observation)
    return repeats
