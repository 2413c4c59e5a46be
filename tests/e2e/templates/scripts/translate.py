"""Runs entry scripts in a dry run, and describes each translated graph. Takes {name: [script, *flags]}."""

import json
import runpy
import sys

import apache_beam as beam
from apache_beam.portability.api import beam_runner_api_pb2

results, real_run = [], beam.Pipeline.run


def run(pipeline, *arguments):
    results.append(real_run(pipeline, *arguments))
    results[-1].wait_until_finish = lambda: sys.exit("the launcher waited")
    return results[-1]


def described(job):
    parts = job.proto_pipeline.components
    return {
        "steps": {
            step.unique_name: [step.spec.urn, list(step.inputs.values()), list(step.outputs.values())]
            for step in parts.transforms.values()
            if not step.subtransforms
        },
        "images": [
            beam_runner_api_pb2.DockerPayload.FromString(environment.payload).container_image
            for environment in parts.environments.values()
        ],
        "options": job.options.get_all_options(drop_default=True),
    }


beam.Pipeline.run = run
commands, graphs = json.loads(sys.argv[1]), {}
for name, command in commands.items():
    sys.argv = command
    runpy.run_path(sys.argv[0], run_name="__main__")
    graphs[name] = described(results[-1].job)
print(json.dumps(graphs))
