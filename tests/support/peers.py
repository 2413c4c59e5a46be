"""Runs other projects' own code, in an environment where their pins cannot clash with ours."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
SCRIPTS = REPOSITORY / "tests" / "e2e" / "peers" / "scripts"
LOOPBACK_ONLY = REPOSITORY.parent / "shared" / "tools" / "loopback-only"


def loopback_only():
    """What to put before a command to cut it off from the network, where the system allows."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        subprocess.run([LOOPBACK_ONLY, "true"], check=True, capture_output=True)
        return [LOOPBACK_ONLY]
    return []


def peer_python(environment=".venv-peers"):
    python = REPOSITORY / environment / "bin" / "python"
    if not python.exists():
        pytest.fail(f"a peer's environment is missing: no {python}. Run `make test-peers`.", pytrace=False)
    return [*loopback_only(), python]


@contextlib.contextmanager
def open_peer(peer_command):
    """Gives `run(script, *arguments)`, which returns the JSON object that the script prints last."""
    # Not tmp_path: Ray's socket paths must stay under about 100 characters.
    with tempfile.TemporaryDirectory(prefix="peer", ignore_cleanup_errors=True) as folder:
        home = Path(folder)
        environment = isolated_environment(home)

        def run(script, *arguments, timeout=600):
            command = [*peer_command, SCRIPTS / script, *map(str, arguments)]
            status, output, errors = run_as_group(command, environment, home, timeout)
            answers = [line for line in output.splitlines() if line.startswith('{"')]
            if status != 0 or not answers:
                outcome = f"ran past {timeout} s" if status is None else f"gave no answer (status {status})"
                pytest.fail(f"{script} {outcome}:\n{output[-2000:]}\n{errors[-6000:]}", pytrace=False)
            return json.loads(answers[-1])

        yield run


def isolated_environment(home):
    # Without this file Ray asks cloud metadata addresses, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    inherited = {
        name: value for name, value in os.environ.items() if name not in ("RAY_ADDRESS", "XDG_STATE_HOME")
    }
    return inherited | {
        "HOME": str(home),
        "PYTHONPATH": str(REPOSITORY),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_DATA_USAGE_DISABLED": "1",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "OMP_NUM_THREADS": "1",
    }


def run_as_group(command, environment, home, timeout):
    # Files rather than pipes, which a server left behind by the script would hold open.
    with open(home / "stdout", "w") as output, open(home / "stderr", "w") as errors:
        process = subprocess.Popen(
            command, env=environment, cwd=home, stdout=output, stderr=errors, start_new_session=True
        )
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return (
        status,
        (home / "stdout").read_text(errors="replace"),
        (home / "stderr").read_text(errors="replace"),
    )
