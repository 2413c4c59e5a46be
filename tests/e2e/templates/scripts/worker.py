"""Runs staged pipeline.pb files, so unpickles and calls their DoFns, with only what is installed here."""

import json
import sys
from pathlib import Path

from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability import python_urns
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.portability.fn_api_runner import FnApiRunner


def run_graph(graph):
    for environment in graph.components.environments.values():
        environment.urn, environment.payload = python_urns.EMBEDDED_PYTHON, b""
        del environment.dependencies[:]
    FnApiRunner().run_via_runner_api(graph, PipelineOptions([])).wait_until_finish()


if __name__ == "__main__":
    for file in sys.argv[1:]:
        run_graph(beam_runner_api_pb2.Pipeline.FromString(Path(file).read_bytes()))
    print(json.dumps({name: sys.modules[name].__file__ for name in ("rollbeam", "lab_maths")}))
