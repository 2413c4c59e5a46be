"""The command line on Dataflow: what it says, and whether what it stages is enough for a worker."""

import importlib.metadata
import json
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.e2e.templates.corridor_lab import ENV, POLICY, VALUE, as_csv, assert_played, flags, logged_steps
from tests.e2e.templates.image import ENVIRONMENT
from tests.e2e.templates.in_image import OFFLINE, SCRIPTS, read_all, rows_in, run_python
from tests.support.cli import Result

pytestmark = pytest.mark.templates


def on_dataflow(store, name, *more):
    options = {
        "runner": "DataflowRunner",
        "project": "test-project",
        "region": "us-central1",
        "job_name": name,
        "temp_location": f"{store.url}/{name}/tmp",
        "staging_location": f"{store.url}/{name}/staging",
        "dataflow_endpoint": f"http://localhost:{store.proxy.server_port}",
    }
    return ["--", *flags(options), *OFFLINE, *more]


def run_commands(store, *commands):
    return [Result(*each) for each in run_python(SCRIPTS / "commands.py", json.dumps(commands), store=store)]


def test_every_ending_is_told_plainly(stores, lab):
    store = stores("gcs")
    record = ["record", ENV, f"{store.url}/out", "--policy", POLICY, "--episodes", "20"]
    dry, dry_json, denied, failed, left, done = run_commands(
        store,
        ["denied", *record, *on_dataflow(store, "dry", "--dry_run=True")],
        ["denied", *record, "--json", *on_dataflow(store, "dry", "--dry_run=True")],
        ["denied", *record, *on_dataflow(store, "denied")],
        ["failed", *record, *on_dataflow(store, "failed")],
        ["running", *record, "--json", *on_dataflow(store, "left", "--no_wait_until_finish")],
        ["done", *record, "--json", *on_dataflow(store, "done")],
    )
    assert (dry.status, dry.out) == (0, "Dry run: the job's graph was built, and not submitted.\n")
    assert dry_json.json["status"] == "dry_run" and not read_all(store, "dry")
    assert denied.status == 1 and "Error: Google Cloud refused the job (PermissionDenied" in denied.err
    assert failed.status == 1 and "Error: the Dataflow job did not finish" in failed.err
    assert left.json["status"] == "submitted" and "Dataflow job: job-17" in left.err
    assert done.json["steps"] == 60 and f"Seed: {done.json['seed']}." in done.err
    assert_played(rows_in(store, "out"), 20)
    assert not read_all(store, "done/tmp")


def bare_worker(folder, requirements):
    """An environment with Beam, `requirements` and what those need, linked from the image's. No Rollbeam."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (source,), (target,) = (list(root.glob("lib/*/site-packages")) for root in (ENVIRONMENT, folder))
    available = {
        canonicalize_name(each.name): each for each in importlib.metadata.distributions(path=[source])
    }
    waiting, seen = [Requirement(text) for text in ("pip", "apache-beam[gcp]", *requirements)], set()
    while waiting:
        need = waiting.pop()
        if (key := (canonicalize_name(need.name), frozenset(need.extras))) in seen:
            continue
        seen.add(key)
        assert key[0] != "rollbeam"
        distribution = available[key[0]]
        for name in {
            line.partition("/")[0].partition(",")[0] for line in distribution.read_text("RECORD").splitlines()
        }:
            if not (target / name).exists():
                (target / name).symlink_to(source / name)
        for further in map(Requirement, distribution.requires or ()):
            if not further.marker or any(further.marker.evaluate({"extra": x}) for x in ("", *need.extras)):
                waiting.append(further)
    return folder / "bin/python"


def test_what_is_staged_is_enough_for_a_worker(stores, lab, tmp_path, monkeypatch):
    store = stores("gcs")
    store.filesystem().pipe_file(f"{store.url}/logs/1.csv", as_csv(logged_steps()))
    saving = ["--output", f"{store.url}/results/r.json", "--report", f"{store.url}/results/r.html"]
    commands = {
        "evaluate": [f"{store.url}/converted", "--policy", POLICY, *saving],
        "convert": [f"{store.url}/logs", f"{store.url}/converted", "--spaces", ENV],
        "record": [ENV, f"{store.url}/out", "--policy", POLICY, "--episodes", "20"],
    }
    outcomes = run_commands(
        store,
        *(
            ["denied", name, *rest, *on_dataflow(store, name, f"--template_location={store.url}/{name}/job")]
            for name, rest in commands.items()
        ),
    )
    for name, outcome in zip(commands, outcomes, strict=True):
        assert outcome[:2] == (0, f"The template is at {store.url}/{name}/job. No job was started.\n"), (
            outcome
        )
        (tmp_path / name).mkdir()
        for path, data in read_all(store, f"{name}/staging").items():
            (tmp_path / name / path.rpartition("/")[2]).write_bytes(data)
    assert not read_all(store, "out")
    lab.rename(tmp_path / "gone")
    monkeypatch.chdir(tmp_path)

    def install(name):
        listed = (tmp_path / name / "extra_packages.txt").read_text().split()
        wheels = [tmp_path / name / each for each in listed]
        (ours,) = importlib.metadata.distributions(path=[str(wheels[0])])
        python = bare_worker(tmp_path / f"{name}-worker", ours.requires)
        # With no index, pip fails on any requirement that is not met already.
        run_python("-m", "pip", "install", "--no-index", "--no-compile", *wheels, python=python)
        return python

    for name, graphs in (("record", ["record"]), ("evaluate", ["convert", "evaluate"])):
        python = install(name)
        files = [tmp_path / each / "pipeline.pb" for each in graphs]
        loaded = run_python(SCRIPTS / "worker.py", *files, python=python, store=store)
        assert all(path.startswith(str(tmp_path / f"{name}-worker")) for path in loaded.values())
    assert_played(rows_in(store, "out"), 20)
    page, saved = (data for _, data in sorted(read_all(store, "results").items()))
    assert json.loads(saved)["policies"][0]["estimates"]["is"]["value"] == pytest.approx(VALUE)
    assert POLICY.encode() in page
