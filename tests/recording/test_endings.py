import signal
import subprocess
import sys

import pytest

import rollbeam as rb
from rollbeam.io.storage.location import Location
from rollbeam.recording.spool import publish_abandoned
from tests.recording.reference import counted, recorded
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
    ],
)
def test_the_tail_is_written_once_without_close(path, spool, name):
    process = start(name, path)
    _, errors = process.communicate(timeout=120)
    assert process.returncode == (-signal.SIGINT if name == "interrupt" else 0), errors
    assert counted(path) == list(range(30)), errors
    assert sum(map(len, recorded(path))) == 30 and not list(spool.iterdir())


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
