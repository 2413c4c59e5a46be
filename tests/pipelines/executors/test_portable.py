"""Jobs submitted through Beam's portable job API, which Flink and Spark use, and Beam's own type checks."""

import json
import subprocess
import sys

import apache_beam as beam
import pytest

import rollbeam as rb
from tests.support.cli import environment, stored_rows

# Beam's servers and loopback workers would listen on every interface.
PORTABLE = """
import json, grpc._server, rollbeam as rb
from apache_beam.runners.portability.local_job_service import LocalJobServicer

listen = grpc._server._Server.add_insecure_port
grpc._server._Server.add_insecure_port = lambda self, at: listen(self, "127.0.0.1:" + at.rpartition(":")[2])
service = LocalJobServicer()
endpoint = f"--job_endpoint=127.0.0.1:{service.start_grpc_server()}"
options = ["--runner=PortableRunner", endpoint, "--environment_type=LOOPBACK", "--temp_location=scratch"]
rb.record("FrozenLake-v1", "there", episodes=200, seed=0, beam_args=options)
print(json.dumps(rb.evaluate("there", "random", gamma=0.9, beam_args=options)))
service.stop()
"""


def estimate(result):
    return {key: result["policies"][0]["estimates"]["wis"][key] for key in ("value", "low", "high")}


def test_record_and_evaluate_through_the_portable_runner(tmp_path):
    command = [sys.executable, "-c", PORTABLE]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-3000:]
    rb.record("FrozenLake-v1", tmp_path / "here", episodes=200, seed=0)
    assert stored_rows(tmp_path / "there") == stored_rows(tmp_path / "here")
    here = rb.evaluate(tmp_path / "here", "random", gamma=0.9)
    assert estimate(json.loads(done.stdout)) == pytest.approx(estimate(here))


def test_runtime_type_checks_pass(tmp_path):
    checked = ["--runtime_type_check"]
    with beam.Pipeline("FnApiRunner", argv=checked) as p:
        episodes = p | rb.Rollout("FrozenLake-v1", episodes=20, seed=0)
        episodes | rb.ToTransitions() | rb.WriteTransitions(tmp_path / "a")
        episodes | rb.Evaluate("random", estimators="all")
    steps = stored_rows(tmp_path / "a").to_pylist()
    with beam.Pipeline("FnApiRunner", argv=checked) as p:
        read = p | rb.ReadEpisodes(tmp_path / "a", where="length > 0")
        read | rb.WriteEpisodes(tmp_path / "b.jsonl", format="jsonl")
        read | rb.Evaluate("random")
        (
            p
            | beam.Create(steps)
            | rb.AssembleEpisodes()
            | rb.ToTransitions()
            | rb.WriteTransitions(tmp_path / "c")
        )
    with beam.Pipeline("FnApiRunner", argv=checked) as p:
        events = p | beam.Create((tmp_path / "b.jsonl").read_bytes().splitlines())
        episodes = events | rb.AssembleEpisodes(dead_letters=tmp_path / "dead")
        episodes | rb.ToTransitions() | rb.WriteTransitions(tmp_path / "d")
    rb.convert(tmp_path / "b.jsonl", tmp_path / "e", beam_args=[*checked, "--runner=BundleBasedDirectRunner"])
    for name in "cde":
        assert stored_rows(tmp_path / name).to_pylist() == steps, name
