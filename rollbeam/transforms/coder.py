"""How Beam moves and measures our elements.

Beam samples element sizes, and without these it would pickle a batch, and all that it is a slice of, to
measure it.
"""

import apache_beam as beam
import pyarrow as pa

from rollbeam.episodes.batch import Episodes, from_stream, to_stream


class EpisodesCoder(beam.coders.Coder):
    def encode(self, value: Episodes) -> bytes:
        return value.to_bytes()

    def decode(self, encoded: bytes) -> Episodes:
        return Episodes.from_bytes(encoded)

    def estimate_size(self, value: Episodes) -> int:
        return value.nbytes

    def to_type_hint(self) -> type[Episodes]:
        return Episodes


class RowsCoder(beam.coders.Coder):
    def encode(self, value: pa.RecordBatch) -> bytes:
        return bytes(to_stream(value))

    def decode(self, encoded: bytes) -> pa.RecordBatch:
        return from_stream(encoded)

    def estimate_size(self, value: pa.RecordBatch) -> int:
        return int(value.nbytes)

    def to_type_hint(self) -> type:
        return pa.RecordBatch  # type: ignore[no-any-return]
