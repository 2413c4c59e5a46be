"""The build and launch script, against a gcloud that only takes notes."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.e2e.templates.corridor_lab import FOLDER
from tests.e2e.templates.image import DOCKERFILE, follow_dockerfile

COMMON = ["--project=p", "--region=us-central1", "--folder=gs://b/templates/"]
IMAGE = "--image=host/p/repository/rollbeam"
GCLOUD = f"""#!{sys.executable} -IS
import json, os, shutil, sys
here = os.path.dirname(__file__)
with open(here + "/calls", "a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
if sys.argv[1] == "builds":
    shutil.copytree(os.path.dirname(sys.argv[3]), here + "/uploaded")
sys.exit(int(os.environ.get("GCLOUD_STATUS", 0)))
"""


@pytest.fixture
def flex(tmp_path, monkeypatch):
    """Gives the exit status and gcloud's calls. Nothing but the stand-in is on PATH."""
    (tmp_path / "gcloud").write_text(GCLOUD)
    (tmp_path / "gcloud").chmod(0o755)
    (tmp_path / "calls").touch()
    monkeypatch.setenv("PATH", str(tmp_path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["flex.py", *COMMON, *arguments])
        try:
            runpy.run_path(str(FOLDER / "flex.py"), run_name="__main__")
        except SystemExit as ended:
            status = ended.code
        else:
            status = 0
        return status, [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]

    return run


def test_build_uploads_what_the_dockerfile_copies(flex, lab, tmp_path):
    (lab / "needs.txt").write_text("ale-py\n")
    own = ["--module=lab", "--module=corridor.py", "--requirements=needs.txt"]
    status, (_, spec) = flex("build", "evaluate", IMAGE, "--extras=learn", *own)
    plan = json.loads((tmp_path / "uploaded/build.json").read_text())
    ((image,), (step,)) = plan["images"], plan["steps"]
    assert status == 0 and re.fullmatch(r"host/p/repository/rollbeam:evaluate-\d{8}T\d{6}Z", image)
    values = dict(each.split("=")[1:] for each in step["args"] if each.startswith("--build-arg="))
    assert values["EXTRAS"] == "learn" and f"--tag={image}" in step["args"]
    variables = follow_dockerfile(tmp_path / "root", context=tmp_path / "uploaded/context", **values)
    script, modules = Path(variables["FLEX_TEMPLATE_PYTHON_PY_FILE"]), Path(variables["PYTHONPATH"])
    assert script.read_text() == (FOLDER / "evaluate/main.py").read_text()
    assert variables["ROLLBEAM_IMAGE"] == image
    assert (modules / "lab/odds.json").exists() and (modules / "corridor.py").exists()
    assert (modules / "requirements.txt").read_text() == "ale-py\n" and not (modules / "lab/.env").exists()
    assert spec[:5] == [
        "dataflow",
        "flex-template",
        "build",
        "gs://b/templates/evaluate.json",
        f"--image={image}",
    ]
    assert f"--metadata-file={FOLDER / 'evaluate/metadata.json'}" in spec


def test_a_failed_build_writes_no_template(flex, monkeypatch):
    monkeypatch.setenv("GCLOUD_STATUS", "3")
    status, calls = flex("build", "record", IMAGE)
    assert (status, len(calls)) == (3, 1)


def test_launch_keeps_text_as_text(flex):
    parameters = [
        'sources=["gs://b/a,b", "gs://b/$(touch x) `y` ; *"]',
        "where=tag = '<0>' OR\n tag = '^<1>^ é'",
        "destination=gs://b/d<2",
    ]
    status, (call,) = flex("launch", "convert", *parameters, "--max-workers=3")
    assert status == 0 and call[:4] == ["dataflow", "flex-template", "run", "rollbeam-convert"]
    given = dict(each.split("=", 1) for each in call[4:])
    _, delimiter, listed = given["--parameters"].split("^", 2)  # As `gcloud topic escaping` describes.
    assert listed.split(delimiter) == parameters
    assert given["--template-file-gcs-location"] == "gs://b/templates/convert.json"
    assert (given["--max-workers"], given["--project"], given["--region"]) == ("3", "p", "us-central1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build", "record"], "needs --image"),
        (["build", "record", "--image=host/$PROJECT_ID/x"], "will not do"),
        (["build", "record", IMAGE, "--extras=a]$(x)"], "will not do"),
        (["build", "record", IMAGE, "--module=absent.py"], "no such file"),
        (["launch", "convert", "sources=gs://b/l"], "needs destination"),
        (["launch", "convert", "source=gs://b/l"], "'source' is not a parameter"),
        (["launch", "convert", "tag=a=1", "tag=b=2"], "given twice"),
        (["launch", "convert", "--job-name=-x"], "will not do"),
    ],
)
def test_bad_usage_never_reaches_gcloud(flex, capsys, arguments, message):
    assert flex(*arguments) == (2, [])
    assert message in capsys.readouterr().err


def test_the_image_has_one_version_of_beam_and_of_python():
    text = DOCKERFILE.read_text()
    (beam,) = re.findall(r"^apache-beam==(.*)", (FOLDER.parent / "constraints.txt").read_text(), re.MULTILINE)
    (python,) = re.findall(r"^FROM python:([\d.]+)", text, re.MULTILINE)
    assert f"beam_python{python}_sdk:{beam} " in text
    assert f"python{python.replace('.', '')}-template-launcher-base" in text


def test_a_build_can_name_its_account_and_take_torch_without_cuda(flex, tmp_path):
    chosen = ["--build-account=builder@p.iam.gserviceaccount.com", "--torch-index=https://wheels.example/cpu"]
    assert flex("build", "evaluate", IMAGE, "--extras=learn", *chosen)[0] == 0
    plan = json.loads((tmp_path / "uploaded/build.json").read_text())
    assert plan["serviceAccount"] == "projects/p/serviceAccounts/builder@p.iam.gserviceaccount.com"
    assert plan["options"] == {"logging": "CLOUD_LOGGING_ONLY"}
    assert "--build-arg=TORCH_INDEX=https://wheels.example/cpu" in plan["steps"][0]["args"]
