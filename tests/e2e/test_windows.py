"""The commands in a Python that lacks what Windows lacks."""

import subprocess
import sys

import rollbeam as rb
from tests.support.cli import environment

WINDOWS = """
import os, signal, sys
import duckdb, gymnasium, h5py, pandas, scipy.stats, typer
import concurrent.futures.process, concurrent.futures.thread, multiprocessing.pool
del os.fork, os.register_at_fork, signal.setitimer, signal.SIGBUS, signal.SIGPROF
sys.modules.update(fcntl=None, resource=None)
from rollbeam.cli.main import run
print([run(line.split()) for line in sys.argv[1:]])
import rollbeam
rollbeam.RecordEpisodes(gymnasium.make("CartPole-v1"), "live")
"""


def test_without_what_windows_lacks_reading_works_and_writing_says_that_it_does_not(tmp_path):
    rb.record("CartPole-v1", tmp_path / "data", episodes=3, seed=0)
    rb.convert(tmp_path / "data", tmp_path / "flat.hdf5", to="d4rl")
    commands = [
        "inspect data",
        "verify data",
        "inspect flat.hdf5",
        "evaluate data --policy random",
        "convert data copy",
    ]
    done = subprocess.run(
        [sys.executable, "-c", WINDOWS, *commands],
        cwd=tmp_path,
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith("[0, 0, 0, 0, 2]\n"), done.stderr
    assert done.stderr.count(": on Windows, Rollbeam only reads.") == 2
