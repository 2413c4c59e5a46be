"""Beam transforms: thin wrappers over the Beam-free packages."""

import apache_beam as beam
import pyarrow as pa

from rollbeam.episodes.batch import Episodes
from rollbeam.transforms.coder import EpisodesCoder, RowsCoder

beam.coders.registry.register_coder(Episodes, EpisodesCoder)
beam.coders.registry.register_coder(pa.RecordBatch, RowsCoder)
