"""A one-worker pipeline whose elements are already in memory. `beam.Create` would pickle them all."""

import contextlib
from collections.abc import Iterator, Sequence

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

_HELD: list[Sequence[object]] = []


def _held(index):  # Not annotated, since Beam would take that over the type that `fed` is given.
    return _HELD[index]


@contextlib.contextmanager
def fed(groups: Sequence[Sequence[object]]) -> Iterator[beam.PCollection]:
    """Gives the elements of all groups, and runs the pipeline at the end of the block."""
    _HELD[:] = groups
    # Without its type, Beam would pickle an element to measure it.
    elements = beam.FlatMap(_held).with_output_types(type(groups[0][0]))
    with beam.Pipeline(runner="FnApiRunner", options=PipelineOptions([])) as pipeline:
        yield pipeline | beam.Create(range(len(groups)), reshuffle=False) | elements
