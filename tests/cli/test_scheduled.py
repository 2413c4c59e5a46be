"""The same `convert` command, run again and again on a folder that grows."""

import concurrent.futures
import io
import json
import os
import shutil
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollbeam as rb
from rollbeam.io.sources import discovery
from rollbeam.io.sources.planning import SourceReader
from rollbeam.io.storage.location import Location
from tests.evaluation.cases import close_to
from tests.support.cli import run_process, stored_rows

HEADER = "episode,obs,action,reward,terminated,action_prob\n"


def lines(eps_id, start, stop, ends=False):
    return "".join(f"{eps_id},{t},{t % 2},{t}.5,{ends and t == stop - 1},0.5\n" for t in range(start, stop))


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


@pytest.fixture
def convert(cli, logs):
    return lambda *options: cli("convert", logs, logs.parent / "data", "--json", *options)


def rows_by_episode(dataset):
    return {
        episode.ids[0]: rb.to_transitions(episode).to_pydict()
        for episode in rb.open_dataset(dataset).episodes()
    }


def test_24_hourly_runs_give_the_same_episodes_and_estimates_as_one(cli, convert, logs, tmp_path):
    rng, running, steps = np.random.default_rng(0), {slot: (slot, 0) for slot in range(3)}, []
    for step in range(24 * 20):
        eps_id, t = running[slot := step % 3]
        ends = rng.random() < 0.08
        steps.append(f"{eps_id},{t % 5},{rng.integers(2)},{rng.integers(8) / 4},{ends},0.5\n")
        running[slot] = (step + 3, 0) if ends else (eps_id, t + 1)
    for hour in range(24):
        (logs / f"hour-{hour}.csv").write_text(HEADER + "".join(steps[20 * hour : 20 * hour + 20]))
        assert convert().json["steps"] == 20
    cli("convert", logs, tmp_path / "once")
    assert rows_by_episode(tmp_path / "data") == rows_by_episode(tmp_path / "once")
    assert cli("verify", tmp_path / "data").status == 0

    (tmp_path / "target.json").write_text(json.dumps({"probs": [[0.45, 0.55]] * 5}))
    hourly, once = (
        cli("evaluate", tmp_path / name, "--policy", tmp_path / "target.json", "--json").json
        for name in ("data", "once")
    )
    assert hourly["episodes"] == once["episodes"] == sum("True" in step for step in steps)
    assert hourly["policies"] == close_to(once["policies"])


def test_an_hour_of_empty_or_whole_values_takes_the_datasets_types(convert, logs, tmp_path):
    header = "episode,obs,action,reward,terminated,speed,note\n"
    (logs / "1.csv").write_text(header + "a,0.5,0.25,1.5,true,2.5,fine\n")
    convert()
    (logs / "2.csv").write_text(header + "b,1,2,,true,3,\n")
    assert convert().status == 0
    first, second = (pq.read_schema(path) for path in sorted((tmp_path / "data" / "data").iterdir()))
    assert first == second and stored_rows(tmp_path / "data")["speed"].to_pylist() == [2.5, 3.0]


def test_a_touched_or_copied_source_adds_nothing(convert, logs):
    (logs / "1.csv").write_text(HEADER + lines("a", 0, 3, True))
    convert()
    os.utime(logs / "1.csv", (1e9, 1e9))
    assert convert().json["already_done"]
    shutil.copy(logs / "1.csv", logs / "copy.csv")
    result = convert()
    assert "not read twice" in result.err and result.json["steps"] == 0


@pytest.mark.parametrize("cache", ["kept", "damaged"])
def test_an_id_that_ended_in_an_earlier_run_cannot_come_again(convert, logs, tmp_path, cache):
    for name in "abc":
        (logs / f"{name}.csv").write_text(HEADER + lines(name, 0, 3, True))
        convert()
    if cache == "damaged":
        os.truncate(next((tmp_path / "data" / "_index").glob("pieces-*")), 48)
    (logs / "d.csv").write_text(HEADER + lines("d", 0, 2, True) + lines("b", 0, 2, True))
    result = convert()
    assert result.status == 1 and "episode b" in result.err and "--id-scope file" in result.err
    assert len(stored_rows(tmp_path / "data")) == 9 and not list((tmp_path / "data" / "_staging").iterdir())
    assert convert("--id-scope", "file").json["episodes"] == 2


def test_a_log_that_is_open_for_writing_is_read_up_to_its_last_line_break(convert, logs, tmp_path):
    with open(logs / "1.csv", "w") as log, open(logs / "2.parquet", "wb") as other:
        text = HEADER + lines("a", 0, 3, True)
        print(text[:-2], end="", file=log, flush=True)
        other.write(parquet("b")), other.flush()
        result = convert()
        assert (result.json["steps"], result.json["waiting_sources"]) == (2, 2) and "1.csv" in result.err
        log.write(text[-2:])
    assert convert().json["steps"] == 2 and stored_rows(tmp_path / "data")["obs"].to_pylist() == [0, 1, 2, 1]


def test_a_log_that_keeps_growing_is_read_as_it_goes(convert, logs, monkeypatch, tmp_path):
    monkeypatch.setattr(discovery, "SETTLE_SECONDS", 1.0)
    (logs / "1.csv").write_text(HEADER)
    stop = threading.Event()

    def append():
        for t in range(10_000):
            with open(logs / "1.csv", "a") as log:
                log.write(lines("a", t, t + 1))
            if stop.wait(0.02):
                return

    writer = threading.Thread(target=append)
    writer.start()
    try:
        assert convert().json["steps"] and convert().json["steps"]
    finally:
        stop.set()
        writer.join()
    convert()
    count = (logs / "1.csv").read_text().count("\n") - 1
    assert stored_rows(tmp_path / "data")["obs"].to_pylist() == list(range(count))


@pytest.mark.parametrize(("eps_id", "steps"), [("b", [4, 1, 0]), ("c", [2, 3, 0])])
def test_a_log_may_grow_while_it_is_read_but_not_change(convert, logs, monkeypatch, eps_id, steps):
    for name in "ab":
        (logs / f"{name}.csv").write_text(HEADER + lines(name, 0, 2))
    changed = SourceReader.changed_since_read

    def written(*arguments, **keywords):
        (logs / "b.csv").write_text(HEADER + lines(eps_id, 0, 3, True))
        monkeypatch.setattr(SourceReader, "changed_since_read", changed)
        return changed(*arguments, **keywords)

    monkeypatch.setattr(SourceReader, "changed_since_read", written)
    assert [convert().json["steps"] for _ in range(3)] == steps


def test_converted_logs_may_be_cleared_away(convert, logs):
    (logs / "1.csv").write_text(HEADER + lines("a", 0, 2))
    convert()
    (logs / "1.csv").unlink()
    assert convert().json["steps"] == 0
    (logs / "2.csv").write_text(HEADER + lines("a", 2, 3, True))
    assert convert().json["terminated"] == 1


@pytest.mark.parametrize("options", [[], ["--from", "table"]])
@pytest.mark.parametrize(("name", "text"), [("2.csv", ""), ("README.txt", "The agent's logs.")])
def test_a_cleared_folder_may_hold_an_empty_log_or_other_files(convert, logs, options, name, text):
    (logs / "1.csv").write_text(HEADER + lines("a", 0, 2))
    convert()
    (logs / "1.csv").unlink()
    (logs / name).write_text(text)
    assert convert(*options).json["steps"] == 0
    (logs / "2.csv").write_text(HEADER + lines("a", 2, 3, True))
    assert convert(*options).json["terminated"] == 1


def test_a_schedule_may_begin_before_the_first_log(convert, logs, tmp_path):
    assert convert("--min-age", "1h").json["steps"] == 0 and convert().status == 1
    (logs / "1.csv").touch()
    assert convert("--min-age", "1h").json["steps"] == 0 and not (tmp_path / "data").exists()


def test_a_source_folder_that_has_gone_fails_the_run(convert, logs):
    (logs / "1.csv").write_text(HEADER + lines("a", 0, 2))
    convert()
    shutil.rmtree(logs)
    result = convert("--min-age", "1h")
    assert result.status == 2 and "no such file or folder" in result.err


def test_a_skipped_row_is_made_good_by_a_new_file(cli, convert, logs, tmp_path):
    rows = [json.dumps({"episode": "a", "t": t, "obs": t, "action": 0, "done": t == 3}) for t in range(4)]
    (logs / "1.jsonl").write_text(f"{rows[0]}\n{rows[1]}\n{{garbled\n{rows[3]}\n")
    assert convert("--on-error", "skip").json["skipped"] == 1
    checked = cli("verify", tmp_path / "data")
    assert checked.status == 0 and "episode a lacks step 2." in checked.err
    (logs / "mended.jsonl").write_text(f"{rows[2]}\n")
    assert convert().json["steps"] == 1 and cli("verify", tmp_path / "data", "--json").json["gaps"] == []
    assert stored_rows(tmp_path / "data")["obs"].to_pylist() == [0, 1, 2, 3]


def test_min_age(convert, logs):
    for name in "ab":
        (logs / f"{name}.csv").write_text(HEADER + lines(name, 0, 2, True))
    os.utime(logs / "a.csv", (time.time() - 700,) * 2)
    assert convert("--min-age", "10m").json["episodes"] == 1 == convert().json["episodes"]


def parquet(eps_id):
    sink = io.BytesIO()
    pq.write_table(pa.table({"episode": [eps_id], "obs": [1], "action": [0], "terminated": [True]}), sink)
    return sink.getvalue()


def test_a_cut_file_waits_while_it_is_fresh_and_fails_the_run_later(convert, logs):
    (logs / "1.parquet").write_bytes(parquet("a"))
    convert()
    (logs / "2.parquet").write_bytes(parquet("b")[:200])
    assert convert().json["waiting_sources"] == 1
    os.utime(logs / "2.parquet", (time.time() - 3600,) * 2)
    result = convert()
    assert result.status == 1 and "2.parquet" in result.err and "cut short" in result.err
    (logs / "2.parquet").write_bytes(parquet("b"))
    assert convert().json["steps"] == 1


def test_a_damaged_file_fails_the_run_or_is_skipped_listed_and_taken_once_mended(convert, logs, tmp_path):
    for number, name in enumerate("abc"):
        (logs / f"{number}.parquet").write_bytes(parquet(name) if number else b"not Parquet at all")
    assert convert().status == 1 and not (tmp_path / "data").exists()
    summary = convert("--on-error", "skip").json
    assert (summary["skipped"], summary["steps"]) == (1, 2)
    assert convert("--on-error", "skip").json["skipped"] == 0
    (listed,) = (tmp_path / "data" / "_skipped").iterdir()
    assert "0.parquet" in json.loads(listed.read_text())["problem"] and str(listed) in summary["warnings"][-1]
    assert json.loads(listed.read_text())["format_version"] == 1
    (logs / "0.parquet").write_bytes(parquet("a"))
    assert convert().json["steps"] == 1


def test_overlapping_runs_convert_each_row_once(logs, tmp_path):
    for hour in range(30):
        (logs / f"{hour}.csv").write_text(HEADER + lines("a", 5 * hour, 5 * hour + 5))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        runs = [pool.submit(run_process, "convert", logs, tmp_path / "data", "--json") for _ in range(3)]
    assert sum(run.result().json["steps"] for run in runs) == 150
    rows = stored_rows(tmp_path / "data")
    assert rows["t"].to_pylist() == rows["obs"].to_pylist() == list(range(150))


@pytest.mark.parametrize("count", [100, pytest.param(10_000, marks=pytest.mark.scale)])
def test_with_nothing_new_known_files_cost_a_listing_and_no_reads(convert, logs, monkeypatch, count):
    for number in range(count):
        (logs / f"{number}.csv").write_text(HEADER + lines(number, 0, 1, True))
    (logs / "notes.json").write_text("{}")
    assert convert().json["episodes"] == count
    touched = []
    for name in ("open", "read_bytes", "size", "files"):

        def watched(self, *arguments, name=name, method=getattr(Location, name), **keywords):  # noqa: B008
            touched.extend([name] * self.url.startswith(str(logs)))
            return method(self, *arguments, **keywords)

        monkeypatch.setattr(Location, name, watched)
    assert convert().json["already_done"] and touched == ["files"]


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ([], [(None, None), (None, None), (False, False)]),
        (["--done-means", "terminated"], [(True, False), (True, False), (False, False)]),
        (["--done-means", "truncated"], [(False, True), (False, True), (False, False)]),
        # The last shows that a timeout leaves the flag unset, so the second is a termination.
        (["--time-limit", 3], [(True, False), (True, False), (False, True)]),
    ],
)
def test_unexplained_ends(convert, logs, tmp_path, options, flags):
    text = (
        HEADER.replace("terminated", "done")
        + lines("a", 0, 2, True)
        + lines("b", 0, 3, True)
        + lines("c", 0, 3)
    )
    (logs / "1.csv").write_text(text)
    assert ("--done-means" in convert(*options).err) == (not options)
    last_rows = stored_rows(tmp_path / "data").take([1, 4, 7]).to_pylist()
    assert [(row["terminateds"], row["truncateds"]) for row in last_rows] == flags


def test_an_episode_past_the_time_limit_is_refused(convert, logs):
    (logs / "1.csv").write_text(HEADER + lines("a", 0, 4, True))
    assert "more than --time-limit 3" in convert("--time-limit", 3).err
