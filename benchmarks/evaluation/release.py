"""Running a benchmark's own code against another revision of Rollbeam."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support.cli import PROJECT

# The last revision whose verdicts judged values only.
BASELINE = "aba60bc"


@contextlib.contextmanager
def checked_out(revision):
    """A folder that holds that revision's package."""
    archive = subprocess.run(
        ["git", "archive", revision, "rollbeam"], cwd=PROJECT, capture_output=True, check=True
    )
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
        yield Path(folder)


def start(package, *arguments):
    """Python with these arguments, importing Rollbeam from the folder `package` and all else from here."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(package), str(PROJECT)])}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, cwd=package, env=environment, stdout=subprocess.PIPE)


def finish(process):
    """What it printed, as JSON, and the resources that it used."""
    with process:
        printed, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{process.args} failed.")
    return json.loads(printed), usage
