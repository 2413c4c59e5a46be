import os
import signal
import subprocess
import sys
import time

import pytest

import rollbeam as rb
from rollbeam.io.storage.location import Location
from rollbeam.recording.spool import publish_abandoned
from tests.recording.reference import Counter, counted, play, recorded
from tests.support.cli import PROJECT


def start(name, path):
    command = [sys.executable, "-m", "tests.recording.endings", name, path]
    return subprocess.Popen(command, cwd=PROJECT, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    "name",
    [
        "exit_with_a_pooled_client",
        "exit_before_a_recording_thread",
        "record_in_an_exit_handler",
        "interrupt",
        "fork",
        "spawn",
        "bare_fork_with_a_file_open",
        "keep_the_users_handler",
        "terminate",
        "terminate_with_handlers_that_go_on",
        "restore_the_handler",
    ],
)
def test_the_tail_is_written_once_without_close(path, spool, name):
    process = start(name, path)
    _, errors = process.communicate(timeout=120)
    assert process.returncode == {"interrupt": -signal.SIGINT, "terminate": -signal.SIGTERM}.get(name, 0), (
        errors
    )
    assert counted(path) == list(range(30)), errors
    assert sum(map(len, recorded(path))) == 30 and not list(spool.iterdir())


def test_the_tail_is_committed_before_the_users_handler_ends_the_process(path):
    process = start("terminate_with_a_handler_that_ends_at_once", path)
    assert (process.communicate(timeout=120)[1], process.returncode) == ("", 0)
    assert counted(path) == list(range(30))


def test_another_hosts_spool_is_never_taken_from_a_recorder_that_may_live(path, spool, monkeypatch):
    def age(seconds):
        for each in spool.rglob("*"):
            os.utime(each, (time.time() - seconds,) * 2)

    start("exit_with_a_failed_store", path).communicate(timeout=120)
    monkeypatch.setattr("rollbeam.recording.spool._this_host", lambda: ("another", "kernel"))
    files, root = sorted(spool.rglob("*")), Location.of(path)
    assert publish_abandoned(root) == 0
    age(3600)
    assert [publish_abandoned(root), publish_abandoned(root)] == [30, 0] and sorted(spool.rglob("*")) == files
    age(8 * 86_400)
    assert publish_abandoned(root) == 0 and not list(spool.iterdir()) and counted(path) == list(range(30))


def test_a_recorder_outlives_another_hosts_start_where_locks_are_local(path, spool, monkeypatch):
    with rb.RecordEpisodes(Counter(), path) as env:
        play(env, 10), env.flush()
        folders = sorted(spool.iterdir())
        with monkeypatch.context() as patch:
            patch.setattr("fcntl.flock", lambda *_: None)
            patch.setattr("rollbeam.recording.spool._this_host", lambda: ("another", "kernel"))
            rb.RecordEpisodes(Counter(), path).close()
        assert sorted(spool.iterdir()) == folders
        play(env, 20, reset=False)
    assert counted(path) == list(range(30))


def test_a_failure_at_exit_is_loud_and_loses_nothing(path):
    _, errors = start("exit_with_a_failed_store", path).communicate(timeout=120)
    assert "recording failed at exit: the store is down" in errors and "30 rows are kept" in errors
    assert publish_abandoned(Location.of(path)) == 30 and counted(path) == list(range(30))


def test_a_killed_recorders_spool_is_published_though_its_child_lives(path):
    with start("kill_with_a_stuck_store_and_a_living_child", path) as process:
        assert (process.stderr.read(), process.wait(120)) == ("", -signal.SIGKILL)
        assert publish_abandoned(Location.of(path)) == 30
    assert counted(path) == list(range(30)) and rb.open_dataset(path).num_episodes == 1


def test_the_example(tmp_path):
    command = [sys.executable, PROJECT / "examples" / "live_recording.py", tmp_path / "live"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    batch = next(rb.open_dataset(tmp_path / "live").transitions(9999))
    assert len(batch["t"]) == 5000 and "5000 steps" in done.stdout
    leaning = batch["actions"] == (batch["obs"][:, 2] > 0)
    assert (batch["action_logp"] > -1).tolist() == leaning.tolist()
