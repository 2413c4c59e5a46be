"""Runs an entry script with a TestStream in Pub/Sub's place. Takes the steps, the script and its flags."""

import json
import runpy
import sys

import apache_beam as beam
from apache_beam.testing.test_stream import TestStream

import rollbeam

events = [rollbeam.encode_step(**step) for step in json.loads(sys.argv[1])]
stream = TestStream().advance_watermark_to(10).add_elements(events).advance_watermark_to_infinity()
asked, results, real_run = [], [], beam.Pipeline.run


def read(*, subscription, **_):
    asked.append(subscription)
    return stream


def run(pipeline, *arguments):
    results.append(real_run(pipeline, *arguments))
    return results[-1]


beam.io.ReadFromPubSub, beam.Pipeline.run = read, run
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
results[-1].wait_until_finish()  # This runner works in the background, and a launcher does not wait.
print(json.dumps(asked))
