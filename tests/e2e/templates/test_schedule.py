"""The Terraform module, applied to the real provider's schema with its calls mocked, and the recipes."""

import ast
import base64
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from rollbeam.cli.templates import parse
from tests.e2e.templates.corridor_lab import FOLDER, flags
from tests.e2e.templates.in_image import parsed_by_google
from tests.support.servers import TOOLS

pytestmark = pytest.mark.templates


@pytest.fixture(scope="module")
def resources(tmp_path_factory):
    folder = shutil.copytree(FOLDER / "schedule", tmp_path_factory.mktemp("terraform") / "schedule")
    shutil.copy(Path(__file__).with_name("schedule.tftest.hcl"), folder)

    def terraform(*arguments):
        quiet = os.environ | {"CHECKPOINT_DISABLE": "1"}
        done = subprocess.run(
            ["terraform", *arguments], cwd=folder, env=quiet, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr
        return done.stdout

    terraform("fmt", "-check")
    terraform("init", f"-plugin-dir={TOOLS / 'terraform/plugins'}")
    terraform("validate")
    lines = [line for line in terraform("test", "-json", "-verbose").splitlines() if line.startswith("{")]
    (state,) = [message["test_state"] for message in map(json.loads, lines) if "test_state" in message]
    return state["root_module"]["resources"]


def test_launch_bodies_parse_and_make_the_job(resources):
    (schedule,) = [each["values"] for each in resources if each["type"] == "google_cloud_scheduler_job"]
    (target,) = schedule["http_target"]
    assert target["uri"].endswith("/v1b3/projects/test-project/locations/us-central1/flexTemplates:launch")
    assert target["oauth_token"][0]["service_account_email"].startswith("launch@")
    (recipe,) = re.findall(
        r"```python\n(.*?)```", (FOLDER.parent / "docs/dataflow.md").read_text(), re.DOTALL
    )
    (airflow,) = [
        n.value for n in ast.walk(ast.parse(recipe)) if isinstance(n, ast.keyword) and n.arg == "body"
    ]
    bodies = base64.b64decode(target["body"]).decode(), json.dumps(ast.literal_eval(airflow))
    parsed = parsed_by_google(*(("LaunchFlexTemplateRequest", body) for body in bodies))
    scheduled, documented = (each["launch_parameter"] for each in parsed)
    assert scheduled["container_spec_gcs_path"] == "gs://jobs/templates/convert.json"
    assert scheduled["environment"]["service_account_email"].startswith("worker@")
    job, others = parse("convert", flags(scheduled["parameters"]))
    assert [root.url for root in job.reader.roots] == ["gs://logs/a,b", 'gs://logs/"c"', "gs://more"]
    assert (job.destination.url, job.reader.min_age) == ("gs://data/steps", 600)
    assert (job.writing.max_rows_per_file, others) == (1000, [])
    assert parse("convert", flags(documented["parameters"]))[1] == []


def test_each_account_gets_only_its_roles(resources):
    def grant(values):
        scope = next(filter(None, map(values.get, ("bucket", "repository", "service_account_id", "project"))))
        account = values["member"].removeprefix("serviceAccount:").partition("@")[0]
        return account, values["role"].removeprefix("roles/"), scope.rpartition("/")[2].partition("@")[0]

    assert {grant(each["values"]) for each in resources if "_iam_" in each["type"]} == {
        ("launch", "dataflow.developer", "test-project"),
        ("launch", "iam.serviceAccountUser", "worker"),
        ("launch", "storage.objectViewer", "jobs"),
        ("worker", "dataflow.worker", "test-project"),
        ("worker", "artifactregistry.reader", "images"),
        ("worker", "storage.objectViewer", "logs"),
        ("worker", "storage.objectViewer", "more"),
        ("worker", "storage.objectAdmin", "jobs"),
        ("worker", "storage.objectAdmin", "data"),
    }
