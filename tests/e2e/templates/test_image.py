"""The four templates, as the Dockerfile installs them."""

import json
import re
import subprocess

import pytest
from packaging.utils import canonicalize_name

from tests.e2e.templates.corridor_lab import (
    ENV,
    FOLDER,
    IMPORTED,
    POLICY,
    TEMPLATES,
    VALUE,
    as_csv,
    assert_played,
    flags,
    launcher_flags,
    logged_steps,
    metadata,
    write_modules,
)
from tests.e2e.templates.image import PYTHON, follow_dockerfile
from tests.e2e.templates.in_image import OFFLINE, SCRIPTS, parsed_by_google, read_all, rows_in, run_python

pytestmark = pytest.mark.templates

IMAGE = "host/project/rollbeam:test"
SUBSCRIPTION = "projects/test-project/subscriptions/steps"
GROUP_BY_KEY = "beam:transform:group_by_key:v1"
# The phases in which one element turns into many work items.
FAN_OUTS = {
    "record": ["Play"],
    "convert": ["SurveyPhase", "Convert"],
    "selecting": ["SurveyPhase", "Select", "Convert"],
    "evaluate": ["SurveyPhase", "Score"],
}


@pytest.fixture
def gcs(stores):
    store, steps = stores("gcs"), logged_steps()
    store.filesystem().pipe_file(f"{store.url}/logs/a/1.csv", as_csv(steps[:12]))
    store.filesystem().pipe_file(f"{store.url}/logs/b/2.csv", as_csv(steps[12:]))
    return store


@pytest.fixture
def image(tmp_path, monkeypatch, gcs):
    """`image(template)` gives the launcher's script with its parameters, and the image's variables."""
    monkeypatch.chdir(tmp_path)
    url = gcs.url
    parameters = {
        "record": {"gym_env": ENV, "policy": POLICY, "dataset": f"{url}/out", "episodes": 40},
        "convert": {
            "sources": json.dumps([f"{url}/logs/a", f"{url}/logs/b"]),
            "destination": f"{url}/out",
            "spaces": ENV,
            "tag": "site=a,b",
        },
        "evaluate": {
            "source": f"{url}/logs",
            "policy": json.dumps([POLICY, "random"]),
            "spaces": ENV,
            "output_json": f"{url}/results/{{time}}.json",
            "report_html": f"{url}/results/{{time}}.html",
        },
        "stream": {
            "subscription": SUBSCRIPTION,
            "dataset": f"{url}/out",
            "dead_letters": f"{url}/dead",
            "spaces": ENV,
            "policy": POLICY,
            "results": f"{url}/results",
        },
    }

    def build(template):
        variables = follow_dockerfile(tmp_path / template, TEMPLATE=template, IMAGE=IMAGE)
        write_modules(tmp_path / template / "template/own")
        script = variables["FLEX_TEMPLATE_PYTHON_PY_FILE"]
        return [script, *flags(parameters[template])], variables | {"LAB_NOTES": str(tmp_path)}

    return build


def test_the_image_holds_a_copy_of_rollbeam_and_only_pinned_packages(tmp_path):
    def pins(text):
        return {(canonicalize_name(name), version) for name, version in re.findall(r"(?m)^(.+)==(.+)$", text)}

    frozen = subprocess.run(
        [PYTHON, "-m", "pip", "freeze"], capture_output=True, text=True, check=True
    ).stdout
    assert pins(frozen) - pins((FOLDER.parent / "constraints.txt").read_text()) == set()
    assert "google-cloud-dataflow-client==" in frozen and "torch" not in frozen
    assert re.search(r"(?m)^rollbeam @ file:.*/template/source$", frozen)


def test_metadata_parses_with_googles_client():
    documents = [metadata(template) for template in TEMPLATES]
    specs = [{"image": IMAGE, "sdkInfo": {"language": "PYTHON"}, "metadata": each} for each in documents]
    misspelt = json.dumps(documents[0]).replace("helpText", "help")
    *parsed, refusal = parsed_by_google(
        *(("ContainerSpec", json.dumps(spec)) for spec in specs), ("TemplateMetadata", misspelt)
    )
    assert "no field named" in refusal
    for spec, document in zip(parsed, documents, strict=True):
        understood = [(each["name"], each["is_optional"]) for each in spec["metadata"]["parameters"]]
        assert understood == [(each["name"], each["isOptional"]) for each in document["parameters"]]


def fused_after(steps, label):
    """The top-level steps that can run in one stage with `label`'s output, as no GroupByKey lies between."""
    inside = {name: step for name, step in steps.items() if name.partition("/")[0] == label}
    used = {each for _, inputs, _ in inside.values() for each in inputs}
    waiting, reached = (
        [each for _, _, outputs in inside.values() for each in outputs if each not in used],
        set(),
    )
    assert waiting, f"no step {label} among {sorted(steps)}"
    while waiting:
        collection = waiting.pop()
        for name, (urn, inputs, outputs) in steps.items():
            if collection in inputs and urn != GROUP_BY_KEY:
                reached.add(name.partition("/")[0])
                waiting += outputs
    return reached


def test_templates_translate_touching_nothing_and_break_fusion(image, gcs, tmp_path):
    dry_run = [*launcher_flags("DataflowRunner"), *OFFLINE, "--dry_run=True"]
    built = {template: image(template) for template in TEMPLATES}
    commands = {template: [*command, *dry_run] for template, (command, _) in built.items()}
    commands["selecting"] = [*commands["convert"], "--where=return > 1"]
    graphs = run_python(SCRIPTS / "translate.py", json.dumps(commands), store=gcs, **built["record"][1])
    assert gcs.proxy.requests == [] and not (tmp_path / IMPORTED).exists()
    for name, graph in graphs.items():
        assert set(graph["images"]) == {IMAGE}
        assert graph["options"].get("streaming", False) == (name == "stream")
        assert not graph["options"].get("save_main_session") and "extra_packages" not in graph["options"]
    for name, phases in FAN_OUTS.items():
        steps = graphs[name]["steps"]
        for work in phases:
            assert fused_after(steps, work) and work not in fused_after(steps, f"Plan{work}"), (name, work)
    # The same walk does find steps that fuse.
    assert "LogResult" in fused_after(graphs["convert"]["steps"], "FinishConvert")
    assert any("pubsub_read" in urn for urn, _, _ in graphs["stream"]["steps"].values())


def test_a_real_launch_writes_only_the_job_for_the_service(image, gcs, tmp_path):
    command, variables = image("evaluate")
    launch = [*launcher_flags("DataflowRunner", f"{gcs.url}/launcher"), *OFFLINE]
    endpoint = f"--dataflow_endpoint=http://localhost:{gcs.proxy.server_port}"
    run_python(*command, *launch, endpoint, store=gcs, **variables)
    assert gcs.proxy.requests and not (tmp_path / IMPORTED).exists()
    assert [path for _, path in gcs.proxy.requests if re.search("logs|results", path)] == []
    written = {name.rpartition("/")[2] for name in read_all(gcs, "")}
    assert written == {"1.csv", "2.csv", "job_object", "pipeline.pb"}


def run_locally(image, template, gcs):
    command, variables = image(template)
    run_python(*command, *launcher_flags("FnApiRunner"), *OFFLINE, store=gcs, **variables)


def test_record(image, gcs, tmp_path):
    run_locally(image, "record", gcs)
    assert_played(rows_in(gcs, "out"), 40)
    # What stays empty in a launcher is filled by a job.
    assert gcs.proxy.requests and (tmp_path / IMPORTED).exists()


def assert_holds_the_logs(rows):
    names = [name for name in logged_steps()[0] if name != "eps_id"]
    assert rows.select(names).to_pylist() == [{name: step[name] for name in names} for step in logged_steps()]


def test_convert(image, gcs, tmp_path):
    run_locally(image, "convert", gcs)
    rows = rows_in(gcs, "out")
    assert_holds_the_logs(rows)
    assert set(rows["site"].to_pylist()) == {"a,b"}
    assert b"discrete" in b"".join(rows.schema.metadata.values()).lower()


def test_evaluate(image, gcs):
    run_locally(image, "evaluate", gcs)
    (page_name, page), (name, saved) = sorted(read_all(gcs, "results").items())
    assert re.search(r"/\d{8}T\d{6}Z\.json$", name) and page_name == name.replace(".json", ".html")
    values = [policy["estimates"]["is"]["value"] for policy in json.loads(saved)["policies"]]
    assert values == pytest.approx([VALUE, 1.5]) and POLICY.encode() in page


def test_stream(image, gcs):
    command, variables = image("stream")
    local = [*launcher_flags("BundleBasedDirectRunner"), *OFFLINE]
    script = SCRIPTS / "stream_locally.py"
    asked = run_python(script, json.dumps(logged_steps()), *command, *local, store=gcs, **variables)
    assert asked == [SUBSCRIPTION]
    assert [name for name in read_all(gcs, "dead") if "/_columns/" not in name] == []  # Those are no letters.
    assert_holds_the_logs(rows_in(gcs, "out"))
    (saved,) = read_all(gcs, "results").values()
    assert json.loads(saved)["policies"][0]["estimates"]["is"]["value"] == pytest.approx(VALUE)
