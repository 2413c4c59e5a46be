"""The Beam YAML examples, through Beam's own entry point."""

import inspect
import json
from pathlib import Path

import apache_beam as beam
import pytest
import yaml

import rollbeam as rb
from tests.support.cli import PROJECT, data_files, stored_rows

FOLDER = PROJECT / "templates" / "yaml"


@pytest.fixture
def run(monkeypatch, tmp_path):
    from apache_beam.runners.direct.direct_runner import SwitchingDirectRunner
    from apache_beam.yaml import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(SwitchingDirectRunner, "run_pipeline", lambda *_: pytest.fail("it would fetch Prism"))

    def call(file, **variables):
        main.run([f"--yaml_pipeline_file={file}", f"--jinja_variables={json.dumps(variables, default=str)}"])

    return call


def test_the_record_example_gives_the_commands_rows(run, cli, tmp_path):
    dataset = tmp_path / 'a: "new" #dataset'
    run(FOLDER / "record.yaml", dataset=dataset)
    cli("record", "CartPole-v1", tmp_path / "command", "--episodes", 100, "--seed", 0)
    assert stored_rows(dataset) == stored_rows(tmp_path / "command")
    assert len(data_files(dataset)) == 3


def test_the_convert_example_reads_its_table_and_adds_nothing_when_run_again(run, tmp_path):
    run(FOLDER / "convert.yaml", source=FOLDER / "steps.csv", dataset="out")
    assert stored_rows(tmp_path / "out").select(["eps_id", "obs", "actions", "terminateds"]).to_pydict() == {
        "eps_id": ["a", "a", "a", "b", "b"],
        "obs": [[0, 0], [0.5, 0.5], [1.5, 1], [1, 0.25], [1.75, 0.75]],
        "actions": [1, 1, 0, 1, 0],
        "terminateds": [False, False, True, False, True],
    }
    run(FOLDER / "convert.yaml", source=FOLDER / "steps.csv", dataset="out")
    assert len(stored_rows(tmp_path / "out")) == 5


def keep():
    return beam.Map(lambda result: Path("result.json").write_text(json.dumps(result)))


def test_the_other_transforms_work_from_the_listing(run, tmp_path):
    steps = [
        {"eps_id": "a", "t": t, "obs": 0, "actions": 1, "rewards": 2.0, "terminateds": t == 1}
        | {"truncateds": False, "action_logp": -1.0}
        for t in (1, 0)
    ]
    transforms = [
        {"type": "Create", "config": {"elements": steps}},
        {"type": "AssembleEpisodes", "input": "Create"},
        {
            "type": "WriteEpisodes",
            "input": "AssembleEpisodes",
            "config": {"path": "a.jsonl", "format": "jsonl"},
        },
        {"type": "Evaluate", "input": "AssembleEpisodes", "config": {"policies": "column:action_logp"}},
        {"type": "Keep", "input": "Evaluate"},
    ]
    providers = [{"include": str(FOLDER / "providers.yaml")}]
    providers.append({"type": "python", "config": {}, "transforms": {"Keep": f"{__name__}.keep"}})
    document = {
        "pipeline": {"transforms": transforms},
        "providers": providers,
        "options": {"runner": "FnApiRunner"},
    }
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(document))
    run(tmp_path / "own.yaml")
    assert [json.loads(line)["t"] for line in (tmp_path / "a.jsonl").read_text().splitlines()] == [0, 1]
    assert json.loads((tmp_path / "result.json").read_text())["policies"][0]["estimates"]["is"]["value"] == 4


def test_the_listing_has_every_public_transform():
    (provider,) = yaml.safe_load((FOLDER / "providers.yaml").read_text())
    classes = [name for name in rb.__all__ if inspect.isclass(getattr(rb, name))]
    names = [name for name in classes if issubclass(getattr(rb, name), beam.PTransform)]
    assert provider["transforms"] == {name: f"rollbeam.{name}" for name in names}
