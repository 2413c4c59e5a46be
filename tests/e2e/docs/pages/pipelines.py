"""The pages whose pipelines need a stand-in for a service, or a cluster."""

import ast
import json
import re
import shutil
import sys
from pathlib import Path

import apache_beam as beam
import gymnasium as gym
from apache_beam.testing.test_stream import TestStream

import rollbeam as rb
from tests.e2e.docs import inputs
from tests.e2e.docs.expectations import after, before
from tests.e2e.docs.outcomes import verified
from tests.pipelines.executors import cluster
from tests.support.cli import PROJECT, stored_rows


@before("docs/assembling.md")
def rows_in_place_of_bigquery(scratch):
    rows = [
        {"session": "s", "step": t, "feature_a": t, "feature_b": 0.5, "action": 1, "reward": 1.0}
        for t in (2, 0, 1)
    ]
    scratch.patch.setattr(beam.io, "ReadFromBigQuery", lambda table: beam.Create(rows), raising=False)
    scratch.patch.setattr(sys, "argv", ["steps.py", "--runner=FnApiRunner"])


@after("docs/assembling.md", "rb.AssembleEpisodes")
def the_rows_are_one_episode(scratch):
    assert stored_rows("gs/bucket/steps").select(["obs", "terminateds"]).to_pydict() == {
        "obs": [[0, 0.5], [1, 0.5], [2, 0.5]],
        "terminateds": [False, False, True],
    }


@before("docs/streams.md")
def a_test_stream_in_place_of_pubsub(scratch):
    def read(subscription):
        return TestStream().advance_watermark_to(0).add_elements(events).advance_watermark_to_infinity()

    events = scratch.events = []
    Path("gs/bucket").mkdir(parents=True)
    inputs.linear_policy("gs/bucket/candidate.onnx", 0.1 * inputs.PUSH_WITH_THE_POLE)
    scratch.patch.setattr(beam.io, "ReadFromPubSub", read, raising=False)
    scratch.patch.setattr(sys, "argv", ["stream.py", "--runner=BundleBasedDirectRunner"])


@after("docs/streams.md", "rb.encode_step")
def each_step_is_published(scratch):
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
    env.reset(seed=0)
    env.action_space.seed(0)
    for number in range(2):
        scratch.names["play"](env, f"visit-{number}", scratch.events.append)
    assert len(scratch.events) == sum(env.length_queue)


@after("docs/streams.md", "ReadFromPubSub")
def the_events_are_written_and_evaluated(scratch):
    assert verified("gs/bucket/steps")["steps"] == len(scratch.events)
    result = ast.literal_eval(scratch.out)
    assert (result["episodes"], result["window"]) == (2, {"start": 0, "end": 3600})
    assert result["logged"]["return"]["mean"] == len(scratch.events) / 2


@after("docs/streams.md", '"eps_id":')
def the_event_becomes_a_row(scratch):
    with beam.Pipeline(runner="FnApiRunner", argv=[]) as pipeline:
        episodes = pipeline | beam.Create([scratch.text.encode()]) | rb.AssembleEpisodes(dead_letters="dead")
        episodes | rb.ToTransitions() | rb.WriteTransitions("one")
    assert stored_rows("one").select(list(scratch.value)).to_pylist() == [scratch.value]


@before("docs/dataflow.md")
def a_gcloud_that_only_notes_its_arguments(scratch):
    gcloud = Path("bin/gcloud").absolute()
    gcloud.parent.mkdir()
    gcloud.write_text('#!/bin/sh\necho "$@" > gcloud.txt\n')
    gcloud.chmod(0o755)
    scratch.patch.setenv("PATH", str(gcloud.parent))
    scratch.rewrites = [(r"\S*templates/flex\.py", "python -m templates.flex")]
    scratch.rewrites.append(("HOST/PROJECT/REPOSITORY", "example.com/project/repository"))


@after("docs/dataflow.md", "flex.py build")
def the_template_is_built(scratch):
    given = Path("gcloud.txt").read_text()
    assert given.startswith("dataflow flex-template build gs://bucket/templates/convert.json ")


@after("docs/dataflow.md", "flex.py launch")
def the_template_is_launched_with_its_parameters(scratch):
    given, parameters = Path("gcloud.txt").read_text(), re.findall(r"(\w+)=(\S+)", scratch.text)
    assert given.startswith("dataflow flex-template run ") and "gs://bucket/templates/convert.json" in given
    assert parameters and all(f"{name}={value}" in given for name, value in parameters)


def _run_python(source):
    exec(source, {"__name__": "__main__"})


@before("docs/runners.md")
def a_cluster_and_its_bucket(scratch):
    store = scratch.store = scratch.fixture("stores")("s3")
    dask = scratch.closing.enter_context(cluster.Cluster(store, scratch.folder))
    scratch.patch.setenv("ROLLBEAM_STORAGE_OPTIONS", json.dumps(store.direct_options))
    scratch.rewrites[0] = ("s3://bucket", store.url)
    scratch.rewrites.append((r"tcp://127\.0\.0\.1:8786", dask.address))
    scratch.cli = lambda *arguments: dask.call(cluster._command, *arguments)
    scratch.python = lambda source, _: dask.call(_run_python, source)
    shutil.copytree(PROJECT / "templates/yaml", "templates/yaml")
    shutil.copy("templates/yaml/providers.yaml", ".")


@after("docs/runners.md", "DaskRunner()")
def the_rows_are_copied(scratch):
    assert (
        verified(f"{scratch.store.url}/rows")["steps"] == verified(f"{scratch.store.url}/cartpole")["steps"]
    )


@after("docs/runners.md", "type: Rollout")
def the_yaml_records(scratch):
    Path("own.yaml").write_text(scratch.text)
    scratch.module("-m", "apache_beam.yaml.main", "--yaml_pipeline_file=own.yaml")
    assert verified("data/cartpole")["episodes"] == 100


@after("docs/runners.md", "record.yaml")
def the_template_records(scratch):
    assert verified("data/recorded")["episodes"] == 100


@after("docs/runners.md", "convert.yaml")
def the_template_converts(scratch):
    assert (
        verified("data/converted")["steps"] == len(Path("templates/yaml/steps.csv").read_text().split()) - 1
    )
