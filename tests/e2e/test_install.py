"""The package as users get it: alone in a fresh environment, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.cli import PROJECT


def run(*command, cwd):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run([str(word) for word in command], cwd=cwd, env=clean, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """A folder with an empty environment, and a repository that holds the project's files as they are now."""
    folder = tmp_path_factory.mktemp("install")
    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=PROJECT
    ).splitlines():
        if (PROJECT / name).is_file():
            (folder / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT / name, folder / "clone" / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "Snapshot"]):
        run("git", *step, cwd=folder / "clone")
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    return folder


def test_a_wheel_and_a_git_url_both_record_and_evaluate(place):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", "wheels", "clone", cwd=place)
    pip, rollbeam = place / "env/bin/pip", place / "env/bin/rollbeam"
    for name, source in (
        ("wheel", *(place / "wheels").iterdir()),
        ("git", f"git+{(place / 'clone').as_uri()}"),
    ):
        run(pip, "install", "--no-compile", "-c", PROJECT / "constraints.txt", source, cwd=place)
        run(rollbeam, "record", "CartPole-v1", name, "--episodes", 1100, "--workers", 2, cwd=place)
        result = json.loads(run(rollbeam, "evaluate", name, "--policy", "random", "--json", cwd=place))
        assert result["policies"][0]["estimates"]["wis"]["value"] == pytest.approx(result["steps"] / 1100)
        run(pip, "uninstall", "--yes", "rollbeam", cwd=place)
        assert not rollbeam.exists()
