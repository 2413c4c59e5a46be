import collections
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Set before any cloud client is imported, so that none of them asks a metadata address.
os.environ.update(
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    GCSFS_NO_TELEMETRY="1",
    FETCH_RAW_TOKEN_EXPIRY="false",  # gcsfs would ask Google about a made-up token.
    DO_NOT_TRACK="1",
    ORT_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",  # The test processes already fill the cores.
    OPENBLAS_NUM_THREADS="1",
    AWS_ACCESS_KEY_ID="testkey",
    AWS_SECRET_ACCESS_KEY="testsecret123",
    AWS_DEFAULT_REGION="us-east-1",
)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

pytest_plugins = ["tests.support.servers"]

SAMPLES = Path(__file__).resolve().parents[2] / "shared" / "samples"
NO_SAMPLES = "no sample files"


@pytest.fixture(scope="session")
def samples():
    """The folder of real files written by other tools, which is kept beside the project."""
    if not SAMPLES.is_dir():
        pytest.skip(f"{NO_SAMPLES} at {SAMPLES}")
    return SAMPLES


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") == "true" and NO_SAMPLES not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"CI allows no skip but for the samples: {report.longrepr}"
    return report


def pytest_terminal_summary(terminalreporter):
    """The table of fault schedules. Under xdist, the main process loads no other conftest."""
    struck = collections.defaultdict(list)
    for report in terminalreporter.getreports("passed"):
        for kind, in_cloud, bit in (value for name, value in report.user_properties if name == "schedule"):
            struck[kind, "cloud" if in_cloud else "disk"].append(bit)
    for (kind, place), each in sorted(struck.items()):
        terminalreporter.line(f"{kind:<32}{place:<6}{len(each):>5} passed, the fault struck in {sum(each)}")


@pytest.fixture
def cli(capfd):
    """Runs a command in this process, which saves importing Beam each time."""
    from rollbeam.cli.main import run
    from tests.support.cli import Result

    def call(*arguments):
        capfd.readouterr()
        return Result(run([str(argument) for argument in arguments]), *capfd.readouterr())

    return call


@pytest.fixture(autouse=True)
def _private_spool(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ROLLBEAM_SPOOL", str(tmp_path_factory.getbasetemp() / "spool"))


@pytest.fixture(autouse=True)
def _sources_are_settled(monkeypatch):
    """Tests write their sources just before converting them, and need not wait to see if they grow."""
    monkeypatch.setattr("rollbeam.io.sources.discovery.SETTLE_SECONDS", 0)
