"""Opening, listing, restoring and removing a dataset's versions."""

import datetime
import json
import os
import pty
import subprocess
import sys

import pytest

import rollbeam as rb
from rollbeam.errors import StorageError, UsageError
from rollbeam.io.dataset.log import CommitLog
from rollbeam.io.dataset.transaction import Committer
from rollbeam.io.sources.planning import SourceReader
from rollbeam.io.storage.location import Location
from tests.support.cli import data_files, environment, stored_rows
from tests.support.datasets import episodes, stage
from tests.support.upkeep import episode, our_steps, write_log

DAYS = [episode("a", 2, "ann"), episode("b", 3, "bob"), episode("c", 4, "cyd")]


@pytest.fixture
def data(tmp_path):
    for day, steps in enumerate(DAYS):
        write_log(tmp_path / f"logs/{day}.csv", steps)
        rb.convert(tmp_path / "logs", tmp_path / "data")
    return tmp_path / "data"


def test_every_reader_opens_a_version_by_number_or_time(cli, data, tmp_path):
    rb.compact(data)
    listed = cli("history", data, "--json").json["versions"]
    assert [(each["command"], each["steps"], each["added_steps"], each["files"]) for each in listed] == [
        *(("convert", 2, 2, 1), ("convert", 5, 3, 2), ("convert", 9, 4, 3), ("compact", 9, 0, 1))
    ]
    assert [line.split()[0] for line in cli("history", data).out.splitlines()] == ["version", *"1234"]
    just_before_3 = datetime.datetime.fromisoformat(listed[2]["time"]) - datetime.timedelta(microseconds=1)
    for version in (2, listed[1]["time"], just_before_3):
        assert our_steps(data, version=version) == DAYS[0] + DAYS[1]
        for command in (["inspect"], ["inspect", "--by=user"], ["verify"]):
            assert cli(*command, data, "--version", version, "--json").json["steps"] == 5
    assert rb.convert(data, tmp_path / "copy", version=1)["steps"] == 2
    assert rb.convert(data, tmp_path / "copy.jsonl", version=2, to="jsonl")["steps"] == 5
    evaluated = rb.evaluate(data, "random", version=2, estimators="dm", action_names="0,1")
    assert (evaluated["steps"], evaluated["data"]["sources"][0]["commit"]) == (5, 2)


@pytest.mark.parametrize(
    ("version", "told"),
    [(4, "which are 1 .* to 3"), ("2001-01-01", "not among"), ("last week", "Give a number"), (-1, "Give a")],
)
def test_a_version_that_does_not_exist_is_refused(data, version, told):
    with pytest.raises(UsageError, match=told):
        rb.open_dataset(data, version=version)


def test_only_a_dataset_has_versions(data, tmp_path):
    with pytest.raises(UsageError, match="only a dataset has versions"):
        rb.inspect(tmp_path / "logs", version=1)


def test_a_bad_import_is_undone_and_its_corrected_file_converted(data, tmp_path):
    assert rb.restore(data, 2, yes=True)["version"] == 4
    write_log(tmp_path / "logs/2.csv", corrected := episode("c", 1, "cyd"))
    assert rb.convert(tmp_path / "logs", data)["warnings"] == [
        "1 step had no next observation, so new_obs is null."
    ]
    assert our_steps(data) == DAYS[0] + DAYS[1] + corrected and len(stored_rows(data)) == 6
    assert not rb.restore(data, 5, yes=True)["changed"]


def test_a_recording_is_played_again_after_a_restore_but_not_after_a_delete(tmp_path):
    def record():
        return rb.record("CartPole-v1", tmp_path, episodes=20, seed=0)["episodes"]

    assert record() == 20 and 0 < rb.delete(tmp_path, "hash < 0.5", yes=True)["episodes"] < 20
    assert record() == 0
    rb.restore(tmp_path, 0, yes=True)
    assert data_files(tmp_path) == [] and record() == 20


def test_restoring_gets_past_a_damaged_file(data):
    data_files(data)[-1].write_bytes(b"damaged")
    rb.restore(data, 2, yes=True)
    assert rb.verify(data)["ok"] and our_steps(data) == DAYS[0] + DAYS[1]


@pytest.mark.parametrize("command", [["delete", "--where", "user = 'bob'"], ["restore", "--version", "1"]])
def test_nothing_changes_unless_someone_says_yes(cli, data, command):
    def at_a_terminal(answer):
        ours, theirs = pty.openpty()
        os.write(ours, answer)
        line = [sys.executable, "-m", "rollbeam", *command, data]
        done = subprocess.run(line, stdin=theirs, capture_output=True, text=True, env=environment())
        os.close(ours), os.close(theirs)
        return done

    plan = (
        "1 of the 3 episodes" if "delete" in command else "(3 episodes, 9 steps) back to version 1 (1 episode"
    )
    refused, declined = cli(*command, data), at_a_terminal(b"\n")
    assert (refused.status, declined.returncode) == (2, 1) and "Add --yes" in refused.err
    assert plan in refused.err and plan in declined.stderr and rb.history(data)["version"] == 3
    assert at_a_terminal(b"y\n").returncode == 0 and rb.history(data)["version"] == 4


def test_clean_keeps_a_replaced_version_for_a_week_and_an_open_reader_with_it(data):
    opened = rb.open_dataset(data)
    rb.compact(data)
    assert rb.clean(data)["retired_files"] == 0 and len(opened.to_arrow().read_all()) == 9
    done = rb.clean(data, keep_versions=0)
    assert (done["retired_files"], done["oldest_version"]) == (3, 4)
    assert [each["version"] for each in rb.history(data)["versions"]] == [4]
    with pytest.raises(StorageError, match="`rollbeam clean` has removed"):
        list(opened.episodes())
    for version in (0, 3):
        with pytest.raises(UsageError, match="not among those kept"):
            rb.restore(data, version, yes=True)


def test_clean_leaves_the_history_of_a_dataset_that_only_grew(data):
    assert rb.clean(data, keep_versions=0)["oldest_version"] == 1 and our_steps(data, version=1) == DAYS[0]


def test_a_writer_that_slept_through_it_all_commits_after_it_and_only_once(tmp_path):
    receipt, late = (stage(tmp_path, [episodes([2], prefix=prefix)]) for prefix in "az")
    Committer(CommitLog(Location.of(tmp_path)), {}).commit([receipt])
    asleep = CommitLog(Location.of(tmp_path))
    rb.write(episodes([3], prefix="b"), tmp_path), rb.compact(tmp_path), rb.clean(tmp_path, keep_versions=0)
    Committer(asleep, {}).commit_all([receipt, late])
    assert stored_rows(tmp_path)["eps_id"].to_pylist() == ["a0"] * 2 + ["b0"] * 3 + ["z0"] * 2
    assert rb.history(tmp_path)["version"] == 4


def test_a_conversion_plans_again_if_its_version_is_removed_meanwhile(data, tmp_path, monkeypatch):
    steps, plan = episode("d", 4, "dee"), SourceReader.plan

    def overtaken(*arguments):
        monkeypatch.setattr(SourceReader, "plan", plan)
        rb.compact(data), rb.clean(data, keep_versions=0)
        return plan(*arguments)

    write_log(tmp_path / "logs/3.csv", steps[:2]), rb.convert(tmp_path / "logs", data)
    write_log(tmp_path / "logs/4.csv", steps[2:])
    monkeypatch.setattr(SourceReader, "plan", overtaken)
    assert rb.convert(tmp_path / "logs", data)["steps"] == 2 and our_steps(data)[-4:] == steps


def test_a_retired_file_that_was_copied_back_is_named_and_cleaned_away(data):
    name, content = (old := data_files(data)[0]), old.read_bytes()
    rb.compact(data), rb.delete(data, "user = 'bob'", yes=True)
    name.write_bytes(content)
    (problem,) = rb.verify(data)["problems"]
    assert problem.endswith("`rollbeam clean` moves it away.")
    rb.clean(data)
    assert rb.verify(data)["ok"] and len(stored_rows(data)) == 6


def test_a_commit_that_needs_an_unknown_feature_is_refused(data):
    path = max((data / "_commits").glob("0*.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"features": ["holograms"]}))
    with pytest.raises(rb.RollbeamError, match=r"needs the feature 'holograms'.* Upgrade Rollbeam"):
        rb.open_dataset(data)
