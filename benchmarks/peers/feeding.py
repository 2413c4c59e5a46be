"""A one-worker pipeline whose elements are already in memory. `beam.Create` would pickle them all."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

_HELD: list[Sequence[object]] = []


def _held(index: int) -> Sequence[Any]:
    return _HELD[index]


@contextlib.contextmanager
def fed(groups: Sequence[Sequence[object]]) -> Iterator[beam.PCollection]:
    """Gives the elements of all groups, and runs the pipeline at the end of the block."""
    _HELD[:] = groups
    with beam.Pipeline(runner="FnApiRunner", options=PipelineOptions([])) as pipeline:
        yield pipeline | beam.Create(range(len(groups)), reshuffle=False) | beam.FlatMap(_held)
