"""What the command line refuses to send to Dataflow, and the code that it stages."""

import email
import importlib.metadata
import json
import zipfile

import pytest
from apache_beam.options.pipeline_options import PipelineOptions, SetupOptions

from rollbeam.cli.templates import parse
from rollbeam.errors import UsageError
from rollbeam.pipelines import dataflow, requirements
from tests.e2e.templates.corridor_lab import ENV, IMPORTED, POLICY, flags

TEMP = "--temp_location=gs://bkt/tmp"
DATAFLOW = ["--", "--runner=DataflowRunner", TEMP, "--dry_run=True"]
RECORD = ["record", "CartPole-v1", "gs://b/d", "--episodes", 1]
SECRET = "hunter2hunter2"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["convert", "logs", "gs://b/d"], "logs is a local path"),
        (["convert", "gs://b/logs", "out", "--to", "jsonl"], "out is a local path"),
        (["evaluate", "gs://b/d", "--policy", "random", "--policy", "p.onnx"], "p.onnx is a local path"),
        ([*RECORD, "--policy", "gs://b/p.zip,vecnormalize=v.pkl"], "v.pkl is a local path"),
        ([*RECORD, "--storage-options", json.dumps({"token": SECRET})], "'token' holds a secret"),
        (
            [*RECORD, "--storage-options", json.dumps({"token": {"private_key": SECRET}})],
            "'token.private_key'",
        ),
        ([*RECORD, "--storage-options", json.dumps({"proxy": f"http://me:{SECRET}@127.0.0.1"})], "'proxy'"),
        ([*RECORD, "--env-kwargs", json.dumps({"sim": {"password": SECRET}})], "'sim' looks like a secret"),
        ([*RECORD, "--policy", "nowhere:act"], "no module 'nowhere'"),
    ],
)
def test_what_cannot_work_remotely_is_refused(cli, lab, arguments, message):
    status, _, errors = cli(*arguments, *DATAFLOW)
    assert status == 2 and message in errors and SECRET not in errors


@pytest.mark.parametrize("folder", ["", "/tmp/shared", "s3://bkt/tmp", "gs://b/tmp", "gs://bkt"])
def test_beam_is_never_left_to_make_a_bucket(folder):
    with pytest.raises(UsageError, match="gs://BUCKET/FOLDER"):
        dataflow.prepare(job_of(), PipelineOptions([f"--temp_location={folder}"] if folder else []))


@pytest.mark.parametrize("option", ["--dry_run=True", "--template_location=template"])
def test_a_local_run_is_never_mistaken_for_a_dry_one(cli, lab, option):
    status, _, errors = cli("record", "CartPole-v1", "out", "--episodes", 1, "--", option)
    assert status == 2 and "would really run" in errors and not (lab / "out").exists()


def job_of(template="record", **parameters):
    least = {"gym_env": "CartPole-v1", "dataset": "gs://b/d", "episodes": 1} if template == "record" else {}
    return parse(template, flags(least | parameters))[0]


@pytest.mark.parametrize(
    ("text", "refused"),
    [
        *((text, True) for text in ("rollbeam", "\ufeffRollbeam[gcs]>=0.1\r\n", "numpy\n  rollbeam  # a@b")),
        *((text, False) for text in ("rollbeam-plugin", "# rollbeam", "rollbeam @ file:///r.whl")),
    ],
)
def test_a_requirements_file_may_not_fetch_rollbeam_by_name(tmp_path, text, refused):
    (tmp_path / "needs.txt").write_bytes(text.encode())
    options = PipelineOptions([TEMP, f"--requirements_file={tmp_path / 'needs.txt'}"])
    if refused:
        with pytest.raises(UsageError, match="someone else's package"):
            dataflow.prepare(job_of(), options)
    else:
        dataflow.prepare(job_of(), options)
        assert options.view_as(SetupOptions).save_main_session is False


def staged(job, folder, *beam_args):
    options = PipelineOptions(list(beam_args))
    warnings = dataflow.stage_code(job, options, folder)
    return options.view_as(SetupOptions).extra_packages, warnings


def requires(wheel):
    with zipfile.ZipFile(wheel) as files:
        (name,) = [name for name in files.namelist() if name.endswith("/METADATA")]
        return email.message_from_bytes(files.read(name)).get_all("Requires-Dist", [])


def own_files(wheel):
    with zipfile.ZipFile(wheel) as files:
        return {name for name in files.namelist() if ".dist-info/" not in name}


def test_rollbeam_and_the_modules_in_use_are_staged_without_being_run(lab, tmp_path):
    (lab / "lab_maths.py").write_text("import pytest, os.path, h5py\ntry: import absent\nexcept: pass")
    (ours, theirs), (warning,) = staged(job_of(gym_env=ENV, policy=POLICY), tmp_path)
    expected = {"corridor.py", "lab/__init__.py", "lab/policy.py", "lab/odds.json", "lab_maths.py"}
    assert own_files(theirs) == expected and requires(theirs) == []
    assert not (tmp_path / IMPORTED).exists()
    assert {"rollbeam/__init__.py", "rollbeam/py.typed"} <= own_files(ours)
    pins = {
        f"{name}=={importlib.metadata.version(name)}" for name in ("gcsfs", "gymnasium", "duckdb", "h5py")
    }
    assert pins <= set(requires(ours))
    assert not [text for text in requires(ours) if text.startswith(("rollbeam", "apache", "torch", "pytest"))]
    assert f"imports pytest=={pytest.__version__}, which" in warning


def test_an_extra_that_names_rollbeam_is_spelt_out(tmp_path):
    job = job_of(policy="gs://b/p.pt,output=logits")
    (ours, later), _ = staged(job, tmp_path, "--extra_package=later.whl")
    names = {text.partition("==")[0] for text in requires(ours)}
    assert {"torch", "onnxruntime"} <= names and "rollbeam" not in names and later == "later.whl"
    assert not [text for text in requires(ours) if "+" in text]


def test_with_an_image_only_the_users_modules_are_staged(lab, tmp_path):
    job = job_of(gym_env="only_in_the_image:make", policy=POLICY)
    (theirs,), warnings = staged(job, tmp_path, "--sdk_container_image=host/image")
    assert "lab/policy.py" in own_files(theirs) and not warnings


def test_extras_follow_from_the_options():
    assert requirements.extras_for(job_of()) == {"gcs"}
    job = job_of("evaluate", source="s3://b/d", policy="gs://b/p.onnx", report_html="abfs://c/r.html")
    assert requirements.extras_for(job) == {"s3", "gcs", "azure", "onnx", "report", "formats"}
    for model, needs_torch in (("tabular", False), ("auto", True)):
        job = job_of("evaluate", source="gs://b/d", policy="random", fqe=model)
        assert ("learn" in requirements.extras_for(job)) == needs_torch


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("fast.so", 1, "compiled"),
        ("weights", dataflow.MOST_BYTES, "100 MiB"),
        ("x.py", 1, "not valid Python"),
    ],
)
def test_modules_that_cannot_be_copied_are_refused(lab, tmp_path, name, size, message):
    with open(lab / "lab" / name, "wb") as file:
        file.truncate(size)
    with pytest.raises(UsageError, match=f"{name}: .*{message}"):
        staged(job_of(policy=POLICY), tmp_path)
