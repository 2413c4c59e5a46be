"""Running streams through TestStream, and making and reading their events with none of our code."""

import base64
import json
import pickle
import tempfile
from pathlib import Path

import apache_beam as beam
import numpy as np
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.test_stream import TestStream as Stream
from apache_beam.transforms.window import TimestampedValue

import rollbeam as rb
from tests.support.cli import data_files, stored_rows

DAY = 86_400


def pipeline():
    return beam.Pipeline("BundleBasedDirectRunner", PipelineOptions(["--streaming"]))


def stream(*script):
    """A number moves the watermark, a list comes at the watermark, and `(time, list)` comes at that time."""
    source, now = Stream(), 0
    for item in script:
        if isinstance(item, int | float):
            source.advance_watermark_to(now := item)
        elif callable(item):
            item(source)
        else:
            time, elements = item if isinstance(item, tuple) else (now, item)
            source.add_elements([TimestampedValue(element, time) for element in elements])
    return source.advance_watermark_to_infinity()


def _keep(element, path, time=beam.DoFn.TimestampParam):
    with open(path, "ab") as file:
        file.write(pickle.dumps((element, time.micros / 1e6)))


def run(script, build):
    """The elements that `build` makes of the script's stream, each with its time."""
    with tempfile.NamedTemporaryFile() as file:
        with pipeline() as graph:
            build(graph | stream(*script)) | beam.Map(_keep, file.name)
        kept = []
        while file.peek(1):
            kept.append(pickle.load(file))
        return kept


def ingest(folder, script, writing=None, **options):
    """Returns the batches that were assembled on the way to `folder / "rows"`."""

    def build(events):
        episodes = events | rb.AssembleEpisodes(dead_letters=folder / "dead", **options)
        episodes | rb.ToTransitions() | rb.WriteTransitions(folder / "rows", **writing or {})
        return episodes

    return run(script, build)


def event(eps_id, t, last=False, **changes):
    fields = {"eps_id": eps_id, "t": t, "obs": [t, 0.5], "actions": t % 2, "rewards": t, "terminateds": last}
    return json.dumps(fields | {"new_obs": [t + 1, 0.5]} | changes).encode()


def episode(eps_id, length, **changes):
    return [event(eps_id, t, t == length - 1, **changes) for t in range(length)]


def as_json(step):
    return json.dumps(step, default=lambda value: np.asarray(value).tolist()).encode()


def dead_letters(folder):
    lines = [line for file in Path(folder, "dead").glob("*.jsonl") for line in file.read_text().splitlines()]
    return [(base64.b64decode(letter["event"]), letter["reason"]) for letter in map(json.loads, lines)]


def stored_steps(folder):
    if not data_files(folder / "rows"):
        return []
    return [(row["eps_id"], row["t"]) for row in stored_rows(folder / "rows").to_pylist()]
