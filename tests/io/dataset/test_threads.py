"""A thread of Arrow's that still holds Python's bytes aborts the process as it exits."""

import subprocess
import sys

import rollbeam as rb

SCRIPT = """
import pathlib, sys, threading
import rollbeam as rb

assert rb.inspect(sys.argv[1], where="return > 20")["episodes"]
assert len(rb.open_dataset(sys.argv[1])[3]) == 1
names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
print(names.count(pathlib.Path("/proc/self/comm").read_text()) - threading.active_count())
"""


def test_reading_starts_no_thread_of_arrows(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    rb.record("CartPole-v1", tmp_path, episodes=50, seed=0)
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path], capture_output=True, text=True, check=True
    )
    assert done.stdout == "0\n"
