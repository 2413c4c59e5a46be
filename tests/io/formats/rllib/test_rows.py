import json
import pickle
import shutil
from fractions import Fraction

import numpy as np
import pytest

import rollbeam as rb
from rollbeam.io.formats.rllib import rows as rows_format
from tests.support.cli import stored_rows
from tests.support.rllib_files import assert_recording, pack, pack_bytes, write_rows

RECORDED = [
    "cartpole_rows_default_files",
    "cartpole_rows_lz4",
    "cartpole_rows_plain",
    "cartpole_rows_random",
    "pendulum_rows",
    "pong_rows",
    "dict_rows",
    "dict_action_rows",
    "dict_flattened_rows",
    "tuple_rows",
    "lstm_rows",
    "bug_duplicated_rows",
]


@pytest.mark.parametrize("name", RECORDED)
def test_recordings_convert_to_what_the_environment_produced(cli, samples, tmp_path, name):
    source = samples / "rllib-recorded" / name
    expected = json.loads((source / "expected.json").read_text())
    summary = cli("convert", source, tmp_path, "--json").json
    assert (summary["episodes"], summary["steps"]) == (expected["num_episodes"], expected["num_steps"])
    assert (summary["repeats_dropped"], summary["breaks"]) == (120 * name.startswith("bug"), 0)
    assert_recording(rb.open_dataset(tmp_path).episodes(), expected)


@pytest.mark.parametrize(
    "name", ["cartpole_rows_plain", "bug_duplicated_rows", "cartpole_rows_default_files"]
)
def test_files_arriving_over_several_runs_give_the_same_episodes(cli, samples, tmp_path, name):
    source = samples / "rllib-recorded" / name
    files = sorted(source.rglob("*.parquet"))
    for arrived in np.array_split(files, 3):
        for path in arrived:
            target = tmp_path / "in" / path.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
        assert cli("convert", tmp_path / "in", tmp_path / "out", "--json").json["steps"]
    assert cli("convert", tmp_path / "in", tmp_path / "out", "--json").json["already_done"]
    assert_recording(
        rb.open_dataset(tmp_path / "out").episodes(), json.loads((source / "expected.json").read_text())
    )


@pytest.mark.parametrize("name", ["cartpole-v1-large", "pendulum-v1-enormous"])
def test_old_files_with_only_dones(cli, samples, tmp_path, name):
    source = samples / "rllib-parquet" / name
    expected = json.loads((source / "expected.json").read_text())
    summary = cli("convert", source, tmp_path, "--json").json
    assert summary["reward_sum"] == pytest.approx(expected["reward_sum"])
    assert (summary["ended_unknown"], summary["breaks"]) == (expected["dones"], 0)
    assert stored_rows(tmp_path)["terminateds"].null_count == expected["dones"]
    lengths = [episode.num_steps for episode in rb.open_dataset(tmp_path).episodes()]
    assert sorted(lengths) == sorted(expected["episode_lengths"])


def rows(eps_id, start, stop, ends=False):
    steps = range(start, stop)
    return {
        "eps_id": [eps_id] * len(steps),
        "obs": [pack(np.float32([t, 0])) for t in steps],
        "actions": [t % 2 for t in steps],
        "rewards": [float(t) for t in steps],
        "new_obs": [pack(np.float32([t + 1, 0])) for t in steps],
        "terminateds": [ends and t == stop - 1 for t in steps],
        "truncateds": [False] * len(steps),
    }


def joined(*parts):
    return {name: [value for part in parts for value in part[name]] for name in parts[0]}


@pytest.mark.parametrize("workers", [1, 2])
def test_steps_are_numbered_across_folders_files_and_tasks(cli, tmp_path, monkeypatch, workers):
    monkeypatch.setattr(rows_format, "TASK_BYTES", 1500)
    write_rows(tmp_path / "in", 0, 2, joined(rows("a", 0, 12), rows("b", 0, 3)), files=12)
    write_rows(tmp_path / "in", 0, 10, joined(rows("a", 12, 20, True), rows("b", 3, 9)))
    write_rows(tmp_path / "in", 1, 1, rows("c", 0, 2, True))
    summary = cli("convert", tmp_path / "in", tmp_path / "out", "--workers", workers, "--json").json
    table = stored_rows(tmp_path / "out")
    assert table["t"].to_pylist() == [*range(20), *range(9), 0, 1] == table["rewards"].to_pylist()
    assert (summary["episodes"], summary["terminated"], summary["breaks"]) == (3, 2, 0)


def test_a_tail_written_twice_is_dropped(cli, tmp_path):
    write_rows(tmp_path / "in", 0, 1, rows("a", 0, 5))
    for counter in (2, 3):
        write_rows(tmp_path / "in", 0, counter, rows("a", 5, 8), files=counter, prefix=f"{counter}" * 22)
    assert cli("convert", tmp_path / "in", tmp_path / "out", "--json").json["repeats_dropped"] == 3
    assert stored_rows(tmp_path / "out")["rewards"].to_pylist() == list(range(8))


def test_an_agent_stuck_at_a_wall_is_not_taken_for_a_repeat(cli, tmp_path):
    stuck = rows("a", 0, 3) | {"obs": [4] * 3, "new_obs": [4] * 3, "actions": [1] * 3, "rewards": [0.0] * 3}
    for counter in (1, 2):
        write_rows(tmp_path / "in", 0, counter, stuck, files=3, prefix=f"{counter}" * 22)
    assert cli("convert", tmp_path / "in", tmp_path / "out", "--json").json["steps"] == 6


@pytest.mark.parametrize("runs", [1, 2])
def test_rows_lost_inside_an_episode_are_reported(cli, tmp_path, runs):
    write_rows(tmp_path / "in", 0, 1, rows("a", 0, 5))
    if runs == 2:
        cli("convert", tmp_path / "in", tmp_path / "out")
    write_rows(tmp_path / "in", 0, 2, rows("a", 9, 12, True))
    result = cli("convert", tmp_path / "in", tmp_path / "out", "--json")
    assert result.json["breaks"] == 1 and "episode a before step 5" in result.err


def test_earlier_steps_arriving_late_are_refused(cli, tmp_path):
    write_rows(tmp_path / "in", 0, 2, rows("a", 5, 8))
    cli("convert", tmp_path / "in", tmp_path / "out")
    write_rows(tmp_path / "in", 0, 1, rows("a", 0, 5))
    result = cli("convert", tmp_path / "in", tmp_path / "out")
    assert result.status == 1 and "earlier steps of episode a" in result.err


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("kind", ["code", "object", "cut", "goes on"])
def test_bad_rows_name_the_file_and_row_and_publish_nothing(cli, tmp_path, kind):
    columns = rows("a", 0, 5)
    if kind == "goes on":
        columns["terminateds"][2] = True
    else:
        cells = {"code": pack_bytes(pickle.dumps(Touch(tmp_path / "ran"))), "object": pack(Fraction(1, 2))}
        columns["obs"][3] = cells.get(kind, columns["obs"][3][:40])
    (path,) = write_rows(tmp_path / "in", 0, 1, columns)
    result = cli("convert", tmp_path / "in", tmp_path / "out")
    assert result.status == 1 and f"{path}, row 3" in result.err and result.err.count("\n") == 1
    assert not (tmp_path / "ran").exists() and not (tmp_path / "out").exists()
