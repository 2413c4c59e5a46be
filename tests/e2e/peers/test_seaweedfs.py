"""The stores' contract suite on a second S3, which also checks signatures."""

import contextlib
import os
from pathlib import Path

import pytest

from rollbeam.errors import UsageError
from rollbeam.io.dataset.destination import open_destination
from rollbeam.io.storage.location import Location
from tests.io.storage.test_commands import *  # noqa: F403
from tests.io.storage.test_location import *  # noqa: F403
from tests.io.storage.test_long_log import *  # noqa: F403
from tests.io.storage.test_long_log import build_log, check_bounds, counted
from tests.io.storage.test_retries import *  # noqa: F403
from tests.support import servers

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("quick_retries")]


@pytest.fixture(scope="module")
def running():
    with servers.running_store("seaweedfs") as store:
        yield store


@pytest.fixture
def store(running):
    return running.fresh()


@pytest.fixture
def cloud_store(store):
    return store


def test_a_wrong_secret_is_found_first_and_not_shown(store):
    with pytest.raises(UsageError, match=r"HTTP 403.*credentials") as caught:
        open_destination(Location.of(store.url, store.options | {"secret": "pl4nted"}))
    assert "pl4nted" not in str(caught.value)


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="needs Linux's /proc")
def test_the_server_keeps_to_loopback(store):
    process = Path(f"/proc/{store.server_pid}")
    held = set()
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            held.add(os.readlink(descriptor))
    tables = [path for name in ("tcp", "tcp6", "udp", "udp6") if (path := process / "net" / name).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    addresses = [row[1].partition(":")[0] for row in rows if f"socket:[{row[9]}]" in held]
    assert len(addresses) >= 8 and set(addresses) == {"0100007F"}


def test_a_whole_log_of_ten_thousand_commits_that_has_lost_its_checkpoint(store):
    build_log(store, 10_000, checkpoint_at=None)
    _, requests = counted(store, lambda: open_destination(store.location()))
    print(f"{requests} requests to rebuild the checkpoint")
    check_bounds(store, 10_000)
