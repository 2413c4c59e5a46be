"""Object stores on loopback, as context managers and as a pytest plugin."""

import base64
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from rollbeam.io.storage import retry
from rollbeam.io.storage.location import Location
from tests.support.proxy import HOST, GcsUpstream, Proxy, Upstream

# Set before any cloud client is imported, so that none of them asks a metadata address.
os.environ.update(
    NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true", GCSFS_NO_TELEMETRY="1", DO_NOT_TRACK="1"
)
# Otherwise gcsfs asks Google about any raw token that it is given.
os.environ["FETCH_RAW_TOKEN_EXPIRY"] = "false"

TOOLS = Path(__file__).resolve().parents[2] / ".tools"
KINDS = ("local", "s3", "gcs", "azure")
CLOUD_KINDS = KINDS[1:]
SCHEMES = {"s3": "s3", "seaweedfs": "s3", "gcs": "gs", "azure": "abfs"}
BUCKET = "bkt"
S3_KEY, S3_SECRET = "testkey", "testsecret123"
AZURE_ACCOUNT, AZURE_KEY = "testaccount", base64.b64encode(b"a key for the tests' own Azurite").decode()
_START_SECONDS = 120
# Ends the server's process group when our end of its input closes, however we die.
_WATCHED = 'exec 3<&0; (read _ <&3; kill -9 0) & exec "$@" </dev/null'


class Unavailable(Exception):
    """A server is not installed."""


def options_for(kind, endpoint):
    if kind == "gcs":
        return {"token": "anon", "project": "test", "endpoint_url": endpoint}
    if kind == "azure":
        account = f"DefaultEndpointsProtocol=http;AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY}"
        return {"connection_string": f"{account};BlobEndpoint={endpoint}/{AZURE_ACCOUNT};"}
    return {"key": S3_KEY, "secret": S3_SECRET, "endpoint_url": endpoint}


@dataclass(frozen=True)
class Store:
    """A folder on a running store. `options` go through `proxy`; `direct_options` meet no faults."""

    kind: str
    base: str
    url: str
    options: dict
    direct_options: dict
    proxy: Proxy | None = None
    server_pid: int | None = None

    def fresh(self):
        """Another empty folder, with the proxy's faults and records cleared."""
        if self.proxy:
            self.proxy.reset()
        return replace(self, url=f"{self.base}/{uuid.uuid4().hex[:12]}")

    def location(self, name="", direct=False):
        return Location.of(f"{self.url}/{name}", self.direct_options if direct else self.options)

    def filesystem(self):
        """The store's own fsspec client, as a reader and writer that is none of our code."""
        import fsspec

        if self.kind == "local":
            return fsspec.filesystem("file", auto_mkdir=True)
        return fsspec.filesystem(SCHEMES[self.kind], use_listings_cache=False, **self.direct_options)

    @property
    def arguments(self):
        return ["--storage-options", json.dumps(self.options)]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def _installed(path):
    if not (TOOLS / path).exists():
        raise Unavailable(f"{TOOLS / path} is missing: `make test` and `make test-peers` install the servers")
    return TOOLS / path


def _is_listening(port):
    with contextlib.suppress(OSError), socket.create_connection((HOST, port), timeout=1):
        return True
    return False


@contextlib.contextmanager
def _serving(command, port_count=1, **variables):
    """Runs `command(folder, *ports)` until the block ends, and gives the first port and the process."""
    with tempfile.TemporaryDirectory(prefix="store") as folder:
        log = Path(folder, "log")
        for _ in range(3):  # Another process may take a port before the server does.
            ports = free_ports(port_count)
            with open(log, "w") as output:
                process = subprocess.Popen(
                    ["sh", "-c", _WATCHED, "sh", *map(str, command(Path(folder), *ports))],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    cwd=folder,
                    env=os.environ | variables,
                    start_new_session=True,
                )
            try:
                deadline = time.monotonic() + _START_SECONDS
                while process.poll() is None and time.monotonic() < deadline:
                    if _is_listening(ports[0]):
                        yield ports[0], process
                        return
                    time.sleep(0.05)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.stdin.close()
                process.wait()
        raise RuntimeError(f"the server did not start:\n{log.read_text()[-2000:]}")


def moto():
    program = _installed("emulators/bin/moto_server")
    return _serving(lambda _, port: [program, "-H", HOST, "-p", port])


def gcs_emulator():
    program = _installed("emulators/bin/gcp-storage-emulator")
    return _serving(lambda _, port: [program, "start", "-H", HOST, "--port", port, "--in-memory"])


def azurite():
    if not shutil.which("node"):
        raise Unavailable("Azurite needs Node, which is not installed")
    program = _installed("azurite/node_modules/.bin/azurite-blob")
    flags = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    return _serving(
        lambda _, port: [program, "--blobHost", HOST, "--blobPort", port, *flags],
        AZURITE_ACCOUNTS=f"{AZURE_ACCOUNT}:{AZURE_KEY}",
    )


def seaweedfs():
    program = _installed("seaweedfs/bin/weed")
    names = [f"{part}.port{grpc}" for part in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")]
    identity = {
        "name": "test",
        "credentials": [{"accessKey": S3_KEY, "secretKey": S3_SECRET}],
        "actions": ["Admin", "Read", "Write", "List", "Tagging"],
    }

    def command(folder, *ports):
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        return [
            *(program, "server", f"-dir={folder}", f"-ip={HOST}", f"-ip.bind={HOST}"),
            *("-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=50"),
            *("-s3", "-s3.port.iceberg=0", "-s3.config=s3.json"),
            *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
        ]

    return _serving(command, len(names))


SERVERS = {"s3": moto, "gcs": gcs_emulator, "azure": azurite, "seaweedfs": seaweedfs}


@contextlib.contextmanager
def running_store(kind):
    """A `Store` of one of KINDS or "seaweedfs", with its bucket made."""
    if kind == "local":
        with tempfile.TemporaryDirectory(prefix="store") as folder:
            yield Store(kind, folder, folder, {}, {}).fresh()
        return
    with SERVERS[kind]() as (port, process):
        # moto checks a precondition and writes in separate steps, on many threads.
        upstream = GcsUpstream(port) if kind == "gcs" else Upstream(port, serial=kind == "s3")
        with Proxy(upstream) as proxy, Proxy(upstream) as direct:
            base = f"{SCHEMES[kind]}://{BUCKET}"
            store = Store(
                kind,
                base,
                base,
                options_for(kind, proxy.url),
                options_for(kind, direct.url),
                proxy,
                process.pid,
            )
            store.filesystem().mkdir(BUCKET)
            if kind == "seaweedfs":  # It listens some time before its volume server has joined.
                store.location("ready", direct=True).write_bytes(b"ready")
            yield store.fresh()


@pytest.fixture(scope="session")
def stores():
    """`stores(kind)` gives a fresh folder, on a server that is started at its first use."""
    running = {}
    with contextlib.ExitStack() as stack:

        def fresh(kind):
            if kind not in running:
                try:
                    running[kind] = stack.enter_context(running_store(kind))
                except Unavailable as reason:
                    pytest.skip(str(reason))
            return running[kind].fresh()

        yield fresh


@pytest.fixture(params=KINDS)
def store(request, stores):
    return stores(request.param)


@pytest.fixture(params=CLOUD_KINDS)
def cloud_store(request, stores):
    return stores(request.param)


@pytest.fixture
def quick_retries(monkeypatch):
    """Pauses of a millisecond or so, in this process."""
    monkeypatch.setattr(retry, "FIRST_DELAY_SECONDS", 0.001)
    monkeypatch.setattr(retry, "LONGEST_DELAY_SECONDS", 0.01)
