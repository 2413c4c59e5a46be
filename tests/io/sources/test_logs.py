"""Logs that grow, are rotated and compressed. tests/e2e/faults/test_loggers.py mixes all that at random."""

import gzip
import json
import os
import shutil

import numpy as np
import pytest

import rollbeam as rb
from rollbeam.io.sources import logs as text_logs
from rollbeam.io.sources.discovery import path_order
from rollbeam.io.storage import local
from tests.support.cli import stored_rows


def test_rotated_files_are_read_oldest_first():
    numbered = ["app.jsonl.10.gz", "app.jsonl.2.gz", "app.jsonl.1", "app.jsonl", "hour-9.csv", "hour-10.csv"]
    dated = [
        "a.log-20261231.gz",
        "a.log-20270131",
        "a.log",
        "b.csv.2027-01-09",
        "b.csv.2027-01-10_03",
        "b.csv",
    ]
    assert sorted({*dated, *numbered}, key=path_order) == [
        *dated[:3],
        *numbered[:4],
        *dated[3:],
        *numbered[4:],
    ]


def test_a_log_in_any_store_may_grow_be_rotated_and_be_compressed(logs, store):
    def convert(**files):
        for entry in store.location("logs").files():
            entry.location.delete()
        for name, steps in files.items():
            text = logs.text(steps, ["episode"]).encode()
            name = f"logs/app.log{name.removeprefix('log').replace('_', '.')}"
            store.location(name).write_bytes(gzip.compress(text) if "gz" in name else text)
        return rb.convert(f"{store.url}/logs", logs.data, storage_options=store.options)["steps"]

    assert convert(log=range(3)) == 3 and convert(log=range(6)) == 3
    assert convert(log_1=range(9), log=range(9, 11)) == 5
    assert convert(log_2_gz=range(9), log_1=range(9, 14), log=range(14, 15)) == 4
    logs.check(range(15))


@pytest.mark.parametrize("name", ["latest.jsonl", "latest.csv"])
def test_a_file_may_be_replaced_by_the_next(logs, keys, name):
    for hour in range(3):
        logs.write(name, range(8 * hour, 8 * hour + 8), keys)
        assert logs.convert().json["steps"] == 8
    logs.check(range(24))


def test_a_replaced_bandit_log_is_new_though_its_few_kinds_of_line_recur(logs):
    rng = np.random.default_rng(0)
    for _ in range(20):
        lines = [f"{arm},{click}\n" for arm, click in rng.integers(2, size=(200, 2))]
        (logs.folder / "latest.csv").write_text("arm,click\n" + "".join(lines))
        assert logs.convert().json["steps"] == 200
    (logs.folder / "latest.csv").write_text("arm,click\n" + "".join(lines[:90] + lines[91:]))
    assert logs.convert().status == 1 and logs.convert("--replace").json["replaced_steps"] == 200


def test_evaluate_counts_a_file_and_its_compressed_copy_once(logs, tmp_path):
    path = logs.write("h1.csv", range(40), [], action_prob=0.5)
    (logs.folder / "h1.csv.gz").write_bytes(gzip.compress(path.read_bytes()))
    (tmp_path / "policy.json").write_text(json.dumps({"probs": [0.5, 0.5]}))
    assert rb.evaluate(logs.folder, tmp_path / "policy.json")["episodes"] == 10


def test_a_copy_from_before_the_last_run_adds_nothing(logs, keys):
    logs.write("app.csv", range(12), keys)
    logs.convert()
    logs.write("app.csv.1", range(9), keys)
    assert logs.convert().json["steps"] == 0
    logs.check(range(12))


def test_a_half_written_number_that_was_taken_for_whole_is_mended(logs, keys):
    path = logs.write("app.csv", range(6), keys)
    text = path.read_text()
    path.write_text(text[:-2])
    assert logs.convert().json["reward_sum"] == 16.45
    path.write_text(text)
    assert logs.convert().status == 0
    assert logs.check(range(6))["rewards"].to_pylist() == [n + 0.25 for n in range(6)]


def test_a_file_that_stays_cut_gives_its_whole_lines_and_fails_each_run_until_it_is_skipped(logs):
    path = logs.write("a.jsonl", range(6))
    os.truncate(path, path.stat().st_size - 9)
    os.utime(path, (0, 0))
    for steps in (5, 0):
        result = logs.convert()
        assert (
            result.status == 1
            and "a.jsonl, line 6" in result.err
            and json.loads(result.out)["steps"] == steps
        )
    assert logs.convert("--on-error", "skip").json["skipped"] == 1 and logs.convert().json["already_done"]
    logs.write("a.jsonl", range(8))
    assert logs.convert().json["steps"] == 3


def test_an_episode_that_is_broken_off_between_two_runs_ends_as_it_would_in_one(logs, tmp_path):
    for steps in ([0, 1], [0, 1, 4, 5, 6, 7]):
        logs.write("a.csv", steps, ["step"])
        logs.convert()
    rb.convert(logs.folder, tmp_path / "once")
    columns = ["t", "obs", "terminateds", "truncateds"]
    assert stored_rows(logs.data).select(columns) == stored_rows(tmp_path / "once").select(columns)


@pytest.mark.parametrize("name", ["app.csv", "app.jsonl"])
def test_a_run_reads_no_more_of_a_long_log_than_of_a_short_one(logs, keys, name, monkeypatch):
    monkeypatch.setattr(text_logs, "_BLOCK_BYTES", 1 << 10)
    monkeypatch.setattr(text_logs, "_HEAD_SIZES", [64, 128])
    monkeypatch.setattr("rollbeam.io.formats.tables.reader._HEAD_BYTES", 1 << 10)
    read, readinto = [], local._File.readinto

    def counted(file, buffer):
        read.append(count := readinto(file, buffer) if name in file.name else 0)
        return count if name in file.name else readinto(file, buffer)

    logs.write(name, range(40_002), keys)
    logs.convert()
    size = logs.write(name, range(40_012), keys).stat().st_size
    monkeypatch.setattr(local._File, "readinto", counted)
    assert logs.convert().json["steps"] == 10 and 0 < sum(read) < 64_000 < size / 10
    logs.check(range(40_012))


def test_every_file_that_is_passed_over_is_named_and_one_with_steps_fails_the_run(logs):
    logs.write("a.csv", range(4))
    for name, text in {
        "README.md": "Logs.",
        "items.csv": "id,price\n1,2\n",
        "debug.log": "started\n",
    }.items():
        (logs.folder / name).write_text(text)
    result = logs.convert()
    assert sorted(map(os.path.basename, result.json["passed_over"])) == [
        "README.md",
        "debug.log",
        "items.csv",
    ]
    np.savez(logs.folder / "b.npz", obs=np.zeros(2), actions=np.zeros(2), episode_starts=[True, False])
    logs.write("c.csv", range(4, 8))
    result = logs.convert()
    assert result.status == 1 and "b.npz: it has steps in the npz format" in result.err
    logs.check(range(8))


def test_other_names_of_a_vector_never_land_in_the_same_positions(logs):
    (logs.folder / "1.csv").write_text("x,y,nx,ny,action\n1,2,3,4,0\n")
    logs.convert("--map", "obs=x,y", "--map", "new_obs=nx,ny")
    (logs.folder / "2.csv").write_text("x,y,nx,ny,action\n5,6,7,8,0\n")
    assert logs.convert("--map", "obs=y,x", "--map", "new_obs=ny,nx").status == 0
    rows = stored_rows(logs.data).to_pylist()
    assert sorted(row["obs"] + row["new_obs"] for row in rows) == [[1, 2, 3, 4], [5, 6, 7, 8]]
    for converted in ("1.csv", "2.csv"):  # Beside them, the mapping itself would be refused.
        (logs.folder / converted).unlink()
    (logs.folder / "3.csv").write_text("state_y,state_z,action\n1,2,0\n")
    result = logs.convert()
    assert result.status == 1 and "3.csv: obs is read from 'state_y', 'state_z'" in result.err
    rb.convert(logs.folder / "3.csv", other := logs.data.parent / "other")
    with pytest.raises(rb.RollbeamError, match="obs is made of the columns x, y"):
        rb.convert(other, logs.data)


@pytest.mark.parametrize("first", ["nothing", "touch", "rename"])
def test_a_version_1_datasets_logs_are_known_when_grown_and_rotated(logs, keys, first):
    path = logs.write("app.csv", range(6), keys)
    logs.convert()
    commit = next((logs.data / "_commits").glob("0*.json"))
    document = json.loads(commit.read_text())
    document["sources"] = {
        str(path): {
            name: document["sources"][str(path)][name] for name in ("format", "version", "fingerprint")
        }
    }
    commit.write_text(json.dumps(document))
    if first != "nothing":
        os.utime(path, (0, 0)) if first == "touch" else path.rename(f"{path}.1")
        assert logs.convert().json["steps"] == 0
    shutil.move(logs.write("app.csv", range(12), keys), logs.folder / "app.csv.1")
    logs.write("app.csv", range(12, 15), keys)
    assert logs.convert().json["steps"] == 9
    logs.check(range(15))


@pytest.mark.parametrize("grows", [True, False])
def test_a_condition_on_the_outcome_waits_for_the_episodes_end(logs, keys, grows):
    if not (keys or grows):
        keys = ["episode", "step"]
    # The returns are 7, 23, 39, 55 and 71. The second and third episode each pass for good when half done.
    where = ["--where", "return < 22 OR return > 50"]
    for start, stop, steps, waiting in [
        (0, 6, 4, 1),
        (6, 10, 0, 1),
        (10, 13, 0, 1),
        (13, 15, 0, 1),
        (15, 20, 8, 0),
    ]:
        logs.write("app.csv" if grows else f"{start}.csv", range(0 if grows else start, stop), keys)
        summary = logs.convert(*where).json
        assert (summary["steps"], summary["waiting_episodes"]) == (steps, waiting)
    logs.check([0, 1, 2, 3, *range(12, 20)])
    assert logs.convert(*where).json["already_done"]


def test_waiting_follows_a_rotated_log_and_ends_when_an_episode_is_idle(logs):
    where, path = ["--where", "return > 4"], logs.write("app.jsonl", [0, 1, 4], ["episode"])
    assert logs.convert(*where).json["waiting_episodes"] == 2
    (logs.folder / "app.jsonl.1.gz").write_bytes(gzip.compress(path.read_bytes()))
    logs.write("app.jsonl", [2, 3], ["episode"])
    assert logs.convert(*where).json["steps"] == 4
    summary = logs.convert(*where, "--idle-timeout", "0").json
    assert (summary["steps"], summary["timed_out"], summary["waiting_episodes"]) == (1, 1, 0)


@pytest.mark.parametrize("order", ["step", "timestamp", "sequence_number"])
def test_a_late_step_opens_an_episode_that_timed_out(tmp_path, order):
    (tmp_path / "logs").mkdir()
    for number, steps in enumerate([[0, 2], [1], [3]]):
        rows = "".join(f"e,{t},{t},0,{t == 3}\n" for t in steps)
        (tmp_path / "logs" / f"{number}.csv").write_text(f"episode,{order},obs,action,terminated\n{rows}")
        rb.convert(tmp_path / "logs", tmp_path / "data", idle_timeout=0)
    [episode] = rb.open_dataset(tmp_path / "data").episodes()
    assert episode.obs.tolist() == [0, 1, 2, 3] and episode.terminated[0] and not episode.truncated[0]


def test_waiting_follows_a_copy_that_was_seen_beside_its_original(logs):
    path = logs.write("app.jsonl.1", [0, 1], ["episode"])
    (logs.folder / "app.jsonl.1.gz").write_bytes(gzip.compress(path.read_bytes()))
    logs.convert("--where", "return > 4")
    path.unlink(), logs.write("app.jsonl", [2, 3], ["episode"])
    assert logs.convert("--where", "return > 4").json["steps"] == 4


def test_the_rest_of_a_waiting_episode_is_not_taken_for_all_of_it(logs):
    path = logs.write("1.csv", [0, 1], ["episode"])
    logs.convert("--where", "return > 4")
    path.unlink(), logs.write("2.csv", [2, 3], ["episode"])
    assert logs.convert("--where", "return > 4").json["steps"] == 0
