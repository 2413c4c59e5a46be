"""The Dockerfile's steps, carried out with a fresh virtual environment in place of the base image.

Run as a module, it installs, and then runs the tests that need Dataflow's libraries with no network.
"""

import os
import shutil
import string
import subprocess
import sys
from pathlib import Path

from tests.support.peers import REPOSITORY, loopback_only

ENVIRONMENT = REPOSITORY / ".venv-templates"
PYTHON = ENVIRONMENT / "bin" / "python"
DOCKERFILE = REPOSITORY / "templates" / "Dockerfile"


def outside_the_checkout():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def follow_dockerfile(root, *, context=REPOSITORY, install=False, **arguments):
    """Lays the image's files out below `root`, and returns its variables."""
    known, variables, folder = {}, {}, root
    for line in DOCKERFILE.read_text().splitlines():
        step, _, rest = line.partition(" ")
        if step in ("", "#", "FROM", "ENTRYPOINT") or rest.startswith("--from="):
            continue
        rest = string.Template(rest).substitute(known)
        name, _, value = rest.partition("=")
        if step == "ARG":
            known[name] = arguments.pop(name, value)
        elif step == "ENV":
            variables[name] = f"{root}{value}" if value.startswith("/") else value
        elif step == "WORKDIR":
            folder = root / rest.lstrip("/")
            folder.mkdir(parents=True)
        elif step == "COPY":
            *sources, target = rest.split()
            for source in sources:
                _copy(context / source, folder / target / (source if target.endswith("/") else ""))
        elif step != "RUN":
            raise ValueError(f"{step} is not carried out here")
        elif install:
            path = {"PATH": f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}"}
            subprocess.run(["sh", "-c", rest], cwd=folder, env=outside_the_checkout() | path, check=True)
    assert not arguments, f"the Dockerfile has no ARG for {arguments}"
    return variables


def _copy(source: Path, target: Path):
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(source, target)


if __name__ == "__main__":
    shutil.rmtree(ENVIRONMENT / "root", ignore_errors=True)
    follow_dockerfile(ENVIRONMENT / "root", install=True)
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "templates", "tests/e2e/templates", *sys.argv[1:]]
    sys.exit(subprocess.run([*loopback_only(), *tests], cwd=REPOSITORY).returncode)
