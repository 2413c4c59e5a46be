"""How Beam moves and measures `Episodes`."""

import apache_beam as beam

from rollbeam.episodes.batch import Episodes


class EpisodesCoder(beam.coders.Coder):
    def encode(self, value: Episodes) -> bytes:
        return value.to_bytes()

    def decode(self, encoded: bytes) -> Episodes:
        return Episodes.from_bytes(encoded)

    def estimate_size(self, value: Episodes) -> int:
        # Beam samples element sizes, and by default encodes an element to measure it.
        return value.nbytes

    def to_type_hint(self) -> type[Episodes]:
        return Episodes
