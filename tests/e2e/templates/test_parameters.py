"""The templates' parameters, and the entry scripts as far as they need no Google library."""

import datetime
import json
import pickle
import re
import runpy
import sys

import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbeam.cli.main import app
from rollbeam.cli.templates import parse
from rollbeam.errors import UsageError
from tests.e2e.templates.corridor_lab import (
    ENV,
    FOLDER,
    IMPORTED,
    POLICY,
    TEMPLATES,
    assert_played,
    flags,
    launcher_flags,
    metadata,
)
from tests.support.cli import stored_rows

LEAST = {
    "record": {"gym_env": "CartPole-v1", "dataset": "gs://b/d", "episodes": "5"},
    "convert": {"sources": "gs://b/logs", "destination": "gs://b/d"},
    "evaluate": {"source": "gs://b/d", "policy": "random"},
    "stream": {
        "subscription": "projects/p/subscriptions/s",
        "dataset": "gs://b/d",
        "dead_letters": "gs://b/dead",
    },
}


def job_of(template, **parameters):
    return parse(template, flags(LEAST[template] | parameters))[0]


def run_script(template, arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main.py", *arguments])
    runpy.run_path(str(FOLDER / template / "main.py"), run_name="__main__")


@pytest.fixture(scope="module")
def beam_flags():
    import argparse

    from apache_beam.options.pipeline_options import PipelineOptions

    parser = argparse.ArgumentParser(conflict_handler="resolve")
    for kind in PipelineOptions.__subclasses__():
        if kind.__module__ == PipelineOptions.__module__:
            kind._add_argparse_args(parser)
    assert "--temp_location" in parser._option_string_actions
    return [name for name in parser._option_string_actions if name.startswith("--")]


@pytest.mark.parametrize("template", TEMPLATES)
def test_metadata_matches_the_parser(template, beam_flags):
    written = runpy.run_path(str(FOLDER / "write_metadata.py"))["metadata"](template)
    assert metadata(template) == written, "run templates/write_metadata.py"
    listed = metadata(template)["parameters"]
    assert all(each["label"] and each["helpText"] for each in listed)
    names = [each["name"] for each in listed]
    assert len(set(names)) == len(names) and all(re.fullmatch("[a-z][a-z_]*", name) for name in names)
    assert [(name, flag) for name in names for flag in beam_flags if flag.startswith(f"--{name}")] == []
    blank = dict.fromkeys(names, "")
    assert parse(template, [*flags(blank | LEAST[template]), *beam_flags])[1] == beam_flags
    for name in (each["name"] for each in listed if not each["isOptional"]):
        with pytest.raises(UsageError, match=f"lacks {name}"):
            job_of(template, **{name: ""})


@pytest.mark.parametrize("template", TEMPLATES[:3])
def test_a_template_has_every_option_of_its_command_but_the_local_ones_and_exports(template):
    options = {each.name for each in typer.main.get_command(app).commands[template].params}
    if template == "record":  # It reads nothing, so a format's options could only be an export's.
        options.remove("format_options")
    assert len(options - {"workers", "as_json", "to", "pack", "fps"}) == len(metadata(template)["parameters"])


def test_parameters_reach_the_job():
    job = job_of("record", deterministic="true", infos="false", seed="7", tag='["a=1,2", "b=x"]')
    assert (job.rollout.deterministic, job.rollout.infos, job.rollout.seed) == (True, False, 7)
    assert job.writing.tags == {"a": "1,2", "b": "x"}
    job = job_of("convert", sources='["gs://b/x,y", "s3://c/z"]', source_format="table", min_age="2m")
    assert [root.url for root in job.reader.roots] == ["gs://b/x,y", "s3://c/z"]
    assert (job.reader.options.format, job.reader.min_age) == ("table", 120)
    job = job_of("stream", policy="gs://b/p.onnx,epsilon=0.1", results="gs://b/r", window="2h")
    assert (job.policies, job.window_seconds) == (("gs://b/p.onnx,epsilon=0.1",), 7200)
    assert (job.episode_timeout, job.max_file_seconds) == (600, 300)


@settings(max_examples=25)
@given(st.lists(st.text() | st.sampled_from(["--help", "--", "[", "$(x)", "{time}"]), max_size=3))
def test_any_text_in_a_list_stays_text(values):
    tags = {f"k{index}": value for index, value in enumerate(values)}
    listed = json.dumps([f"{key}={value}" for key, value in tags.items()])
    assert job_of("convert", tag=listed).writing.tags == tags


def test_a_seed_is_drawn_once_and_told(capsys):
    job = job_of("record")
    assert f"seed={pickle.loads(pickle.dumps(job)).rollout.seed}." in capsys.readouterr().err
    assert len({job_of("record").rollout.seed for _ in range(3)}) > 1


def test_time_gives_an_evaluation_fresh_names():
    before = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
    job = job_of("evaluate", output_json="gs://b/{time}.json", report_html="gs://b/{x}/{time}.html")
    stamp = job.output.name.removesuffix(".json")
    assert before <= datetime.datetime.fromisoformat(stamp) <= datetime.datetime.now(datetime.UTC)
    assert job.report.url == f"gs://b/{{x}}/{stamp}.html"


def test_spaces_are_not_looked_up_until_they_are_used(lab):
    job = pickle.loads(pickle.dumps(job_of("convert", spaces=ENV)))
    assert not (lab.parent / IMPORTED).exists()
    assert job.reader.options.spaces.action is not None
    assert (lab.parent / IMPORTED).exists()


@pytest.mark.parametrize(
    ("template", "arguments", "message"),
    [
        ("convert", ["--max_row_per_file=5"], "Did you mean max_rows_per_file?"),
        ("convert", ["--min-age=5m"], "Did you mean min_age?"),
        ("evaluate", ["--output=gs://b/r.json"], "Did you mean output_json?"),
        ("convert", ["--to=minari"], "transitions only"),
        ("convert", ["--tag=a=1", "--tag=b=2"], "tag is given twice"),
        ("convert", ["--tag=[a=1]"], "tag is not a JSON array"),
        ("convert", ["--tag=[1]"], "tag is not a JSON array"),
        ("convert", ["--no_videos=yes"], "Give true or false"),
        ("convert", ["--time_limit=soon"], "'time_limit'"),
        ("convert", ["--on_error=ignore"], "on_error is 'ignore'"),
        ("record", ["--steps=4"], "either episodes or steps"),
        ("convert", ['--storage_options={"s3": {"secret": "hunter2hunter2"}}'], "'s3.secret' holds a secret"),
        ("convert", [], "the workers have no image"),
        ("evaluate", ["--output_json=result.json"], "result.json is a local path"),
        ("stream", ["--policy=p.onnx", "--results=gs://b/r"], "p.onnx is a local path"),
    ],
)
def test_bad_parameters_end_the_launcher_with_one_line(template, arguments, message, monkeypatch, capsys):
    with pytest.raises(SystemExit) as ended:
        every = [*flags(LEAST[template]), *arguments, *launcher_flags("DataflowRunner"), "--dry_run=True"]
        run_script(template, every, monkeypatch)
    (line,) = capsys.readouterr().err.splitlines()
    assert ended.value.code == 2 and message in line and "hunter2" not in line


def test_the_record_script_runs_to_its_rows(lab, monkeypatch, caplog):
    parameters = {"gym_env": ENV, "policy": POLICY, "dataset": lab / "out", "episodes": 30}
    with caplog.at_level("INFO", "rollbeam"):
        run_script("record", [*flags(parameters), *launcher_flags("FnApiRunner")], monkeypatch)
    assert_played(stored_rows(lab / "out"), 30)
    (logged,) = [text for text in caplog.messages if text.startswith("Result: ")]
    assert json.loads(logged.removeprefix("Result: "))["steps"] == 90
