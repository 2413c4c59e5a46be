"""Segments: the runs of rows that are decoded at once, of which a Parquet row group may hold several.

Encoded images can be a thousand times smaller than decoded ones. A row group for every few megabytes of
them would be mostly footer, and a segment as large as a row group would not fit in memory.
"""

import collections
import contextlib
import json
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from rollbeam.episodes.batch import Episodes, concat, offsets_of
from rollbeam.episodes.nests import Array
from rollbeam.episodes.transitions import to_coded_transitions
from rollbeam.io.dataset.rolling import most_parquet_bytes

_SEGMENTS_KEY = b"rollbeam.segments"
# Reading one segment fetches its whole row group.
_ROW_GROUP_BYTES = 256 << 10
_FOOTER_BYTES_PER_SEGMENT = 10


class SegmentWriter(contextlib.AbstractContextManager["SegmentWriter"]):
    """An open Parquet file. Unless segments `share` row groups, each is one, and the footer lists none."""

    def __init__(self, writer: pq.ParquetWriter, *, share: bool) -> None:
        self._writer, self._share = writer, share
        self._lengths: list[int] = []
        self._held: list[Episodes] = []
        self.held_bytes = self.row_groups = self.rows_written = 0
        self.memories = collections.defaultdict[object, dict[str, Any]](dict)  # Of the encodings, by leaf.

    @property
    def segments(self) -> int:
        return len(self._lengths)

    @property
    def bytes_to_come(self) -> int:
        """At least what the segments that are held, and the list of all, will add to the file."""
        listed = _FOOTER_BYTES_PER_SEGMENT * (len(self._lengths) + 1) if self._share else 0
        return listed + (most_parquet_bytes(self.held_bytes) if self._held else 0)

    def add(self, stored: Episodes) -> None:
        self._lengths.append(stored.num_steps)
        self._held.append(stored)
        self.held_bytes += stored.nbytes if self._share else 0
        if not self._share or self.held_bytes >= _ROW_GROUP_BYTES:
            self.flush()

    def flush(self) -> None:
        """End the row group."""
        held, self._held, self.held_bytes = self._held, [], 0
        if held:
            rows = to_coded_transitions(concat(held).joined() if len(held) > 1 else held[0])
            self._writer.write_batch(rows, row_group_size=len(rows))
            self.row_groups, self.rows_written = self.row_groups + 1, self.rows_written + len(rows)

    def close(self) -> None:
        with self._writer:
            self.flush()
            if self._share and self._writer.is_open:
                self._writer.add_key_value_metadata(
                    {_SEGMENTS_KEY: json.dumps(self._lengths, separators=(",", ":"))}
                )

    def __exit__(self, *_: object) -> None:
        self.close()


def row_group_offsets(metadata: pq.FileMetaData) -> Array:
    return offsets_of([metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)])


def segment_offsets(metadata: pq.FileMetaData, row_groups: Array) -> Array:
    """The rows at which the segments of a file with encoded images begin, and the last one ends."""
    lengths = np.array(json.loads(metadata.metadata.get(_SEGMENTS_KEY, b"[]")), np.int64).reshape(-1)
    offsets = offsets_of(lengths)
    if (lengths < 1).any() or offsets[-1] != row_groups[-1] or not np.isin(row_groups, offsets).all():
        raise ValueError("its images do not match its row groups, as happens when another tool rewrites it")
    return offsets
