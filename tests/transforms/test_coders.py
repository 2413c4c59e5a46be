import apache_beam as beam
import pyarrow as pa

import rollbeam as rb
from tests.support.datasets import episodes


def test_a_slice_of_rows_travels_and_is_measured_without_its_parent():
    rb.ToTransitions()
    coder = beam.coders.registry.get_coder(pa.RecordBatch)
    rows = rb.to_transitions(episodes([1000] * 10)).slice(995, 10)
    encoded = coder.encode(rows)
    assert coder.decode(encoded).equals(rows, check_metadata=True)
    assert coder.estimate_size(rows) < len(encoded) < 5000
