"""Beam transforms: thin wrappers over the Beam-free packages."""

import apache_beam as beam

from rollbeam.episodes.batch import Episodes
from rollbeam.transforms.coder import EpisodesCoder

beam.coders.registry.register_coder(Episodes, EpisodesCoder)
