import json
import shutil

import pytest
from apache_beam.runners.portability import prism_runner

from tests.evaluation.cases import close_to
from tests.support.cli import data_files, stored_rows


def estimates(result):
    return {name: estimate["value"] for name, estimate in result["policies"][0]["estimates"].items()}


@pytest.fixture
def lake(cli, tmp_path):
    options = ["--env-kwargs", '{"desc": ["SG", "HH"], "is_slippery": false}', "--max-rows-per-file", 500]
    cli("record", "FrozenLake-v1", tmp_path / "lake", "--episodes", 3000, "--seed", 0, *options)
    (tmp_path / "target.json").write_text(json.dumps({"probs": [[0.1, 0.2, 0.6, 0.1]] * 4}))
    return tmp_path / "lake"


def test_estimates_find_a_value_solved_by_hand_on_any_runner(cli, lake):
    # From the start, the target reaches the goal with probability 0.6 and stays put with 0.2.
    truth = 0.6 / (1 - 0.9 * 0.2)
    job = ["evaluate", lake, "--policy", lake.parent / "target.json", "--gamma", 0.9, "--json"]
    result = cli(*job).json
    assert result["episodes"] == 3000 and list(estimates(result)) == ["is", "pdis", "wis", "wpdis", "mis"]
    for estimate in result["policies"][0]["estimates"].values():
        assert estimate["low"] < truth < estimate["high"] < estimate["low"] + 0.1
    for other in (["--workers", 2], ["--", "--runner=BundleBasedDirectRunner"]):
        assert estimates(cli(*job, *other).json) == pytest.approx(estimates(result), rel=1e-9)
    assert "WPDIS" in cli(*job[:-1]).out


@pytest.mark.parametrize("runner", [[], ["--", "--runner=DirectRunner"], ["--", "--runner", "direct"]])
def test_local_runs_never_start_prism(cli, tmp_path, monkeypatch, runner):
    started = []
    monkeypatch.setattr(prism_runner.PrismRunner, "run_pipeline", lambda *arguments: started.append(1))
    assert cli("record", "CartPole-v1", tmp_path / "a", "--episodes", 2, *runner).status == 0
    assert cli("convert", tmp_path / "a", tmp_path / "b", *runner).status == 0
    assert cli("evaluate", tmp_path / "b", "--policy", "random", *runner).status == 0
    assert not started


def test_converting_a_dataset_changes_its_files_but_not_its_rows(cli, lake, tmp_path):
    assert cli("convert", lake, tmp_path / "small", "--layout", "compact", "--json").json["files"] == 1
    assert cli("convert", lake, tmp_path / "small", "--json").json["already_done"]
    cli("convert", tmp_path / "small", tmp_path / "back", "--", "--runner=BundleBasedDirectRunner")
    assert stored_rows(tmp_path / "back") == stored_rows(lake)


def test_one_file_alone_decodes(cli, tmp_path):
    cli("record", "tests.support.envs:nested", tmp_path / "a", "--episodes", 3)
    shutil.copy(data_files(tmp_path / "a")[0], tmp_path / "alone.parquet")
    cli("convert", tmp_path / "alone.parquet", tmp_path / "b")
    assert stored_rows(tmp_path / "b") == stored_rows(tmp_path / "a")


def test_rllib_rows_are_evaluated_in_place_once_the_spaces_are_named(cli, samples):
    job = ["evaluate", samples / "rllib-recorded" / "cartpole_rows_lz4", "--policy", "random", "--json"]
    assert "--spaces" in cli(*job).err
    result = cli(*job, "--spaces", "CartPole-v1").json
    assert (result["episodes"], result["left_out"]["open"]) == (24, 1)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["inspect", "absent"], 2, "no such file"),
        (["inspect", "."], 1, "known format"),
        (["convert", "absent", "out"], 2, "no such file"),
        (["convert", ".", "out", "--from", "xml"], 2, "rllib-rows"),
        (["convert", "out/data", "out"], 2, "both a source and the destination"),
        (["evaluate", "absent", "--policy", "random"], 2, "no such file"),
        (["evaluate", ".", "--policy", "random", "--gamma", 2], 2, "from 0 to 1"),
    ],
)
def test_bad_input_is_one_line(cli, tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    result = cli(*arguments)
    assert result.status == status and message in result.err and result.err.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "mistake",
    [
        ["--policy", "az://c/p.onnx?sig=hunter2hunter2"],
        ["--policy", "random", '{"secret": "hunter2hunter2"}'],
    ],
)
def test_a_misplaced_secret_is_not_repeated(cli, tmp_path, mistake):
    result = cli("evaluate", tmp_path, *mistake)
    assert result.status == 2 and "hunter2" not in result.err


def test_the_saved_result_says_what_it_was_made_from(cli, lake, tmp_path):
    def saved(name, *more):
        job = ["--policy", tmp_path / "target.json", "--where", "hash < 0.5", "--output", tmp_path / name]
        printed = cli("evaluate", lake, *job, "--json", *more).json
        assert json.loads((tmp_path / name).read_text()) == printed
        return printed

    first, in_one_graph = saved("1.json"), saved("2.json", "--", "--runner=BundleBasedDirectRunner")
    commit = int(max((lake / "_commits").glob("0*.json")).stem)
    assert first["data"]["sources"] == [{"path": str(lake), "commit": commit}]
    assert first["data"]["where"] == "hash < 0.5"
    assert [first["data"], first["policies"]] == close_to([in_one_graph["data"], in_one_graph["policies"]])
    cli("record", "FrozenLake-v1", lake, "--episodes", 9, "--env-kwargs", '{"desc": ["SG", "HH"]}')
    (tmp_path / "target.json").write_text(json.dumps({"probs": [[0.25] * 4] * 4}))
    later = saved("1.json")
    assert later["data"]["sources"][0]["commit"] == commit + 1
    assert later["data"]["fingerprint"] != first["data"]["fingerprint"]
    assert later["policies"][0]["hash"] != first["policies"][0]["hash"]
    for taken in (tmp_path / "target.json", tmp_path):
        assert cli("evaluate", lake, "--policy", tmp_path / "target.json", "--output", taken).status == 2
        assert cli("evaluate", lake, "--policy", tmp_path / "target.json", "--report", taken).status == 2


def test_fitted_models_find_the_same_value_on_any_runner(cli, lake):
    job = ["evaluate", lake, "--policy", lake.parent / "target.json", "--gamma", 0.9, "--estimators", "all"]
    result = cli(*job, "--json").json
    assert estimates(result) == pytest.approx(dict.fromkeys(estimates(result), 0.6 / 0.82), abs=0.05)
    assert estimates(result)["dm"] == pytest.approx(0.6 / 0.82, abs=1e-4)  # The lake has no noise.
    for other in (["--workers", 2], ["--", "--runner=BundleBasedDirectRunner"]):
        assert cli(*job, "--json", *other).json["policies"] == close_to(result["policies"])
    assert "against a fitted logging policy" in cli(*job, "--fit-behaviour").out
