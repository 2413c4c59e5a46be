"""A run's metrics as a JSON Lines file and on a Prometheus endpoint."""

import contextlib
import json
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, TypeAlias

from rollbeam.errors import StorageError, UsageError, describe, option, require
from rollbeam.io.storage.location import Location

Metrics: TypeAlias = Mapping[str, float | None]

METRICS_FILE = "metrics.jsonl"
_COUNTERS = (
    "steps", "episodes", "updates", "non_finite_gradients", "actor_restarts",
    "buffer_added_steps", "buffer_sampled_steps", "buffer_dropped_steps", "buffer_add_seconds",
    "buffer_sample_seconds", "writer_rows_written", "writer_files_written", "writer_retries",
    "writer_write_seconds",
)  # fmt: skip


def finite(metrics: Metrics) -> Metrics:
    return {
        name: value if value is not None and math.isfinite(value) else None for name, value in metrics.items()
    }


class MetricsLog:
    """`metrics.jsonl` in a folder. On local disk it grows line by line; in a store, at each `publish`."""

    def __init__(self, folder: Location, resumed_at: int) -> None:
        self._location = folder / METRICS_FILE
        try:
            earlier = self._location.read_bytes().splitlines(keepends=True)
        except FileNotFoundError:
            earlier = []
        # What a killed run logged after its last checkpoint describes weights that are gone.
        kept = b"".join(line for line in earlier if 0 < _steps_of(line) <= resumed_at)
        self._location.write_bytes(kept)
        self._file: IO[bytes]
        if self._location.is_local:
            self._file = open(self._location.url, "ab")  # noqa: SIM115
        else:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(kept)

    def append(self, metrics: Metrics) -> None:
        try:
            self._file.write(json.dumps(metrics, allow_nan=False).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            raise StorageError(describe(error), "Make room, and run again.", place=self._location) from error

    def publish(self) -> None:
        if not self._location.is_local:
            self._file.seek(0)
            self._location.write_bytes(self._file.read())

    def close(self) -> None:
        self._file.close()


def _steps_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["steps"]) if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf


@contextlib.contextmanager
def prometheus_endpoint(port: int, current: Callable[[], Metrics]) -> Iterator[str]:
    """Serve the metrics on loopback, and give the address. Port 0 takes a free one."""
    client = require("prometheus_client", extra="learn", purpose=option("metrics_port"))
    core = require("prometheus_client.core", extra="learn", purpose=option("metrics_port"))

    class Collector:
        def collect(self) -> Iterator[Any]:
            for name, value in current().items():
                if value is not None:
                    family = core.CounterMetricFamily if name in _COUNTERS else core.GaugeMetricFamily
                    yield family(f"rollbeam_{name}", name.replace("_", " "), value=value)

    registry = client.CollectorRegistry()
    registry.register(Collector())
    try:
        server, thread = client.start_http_server(port, "127.0.0.1", registry)
    except OSError as error:
        raise UsageError(
            describe(error), "Choose a free port.", place=f"{option('metrics_port')} {port}"
        ) from error
    try:
        yield f"http://127.0.0.1:{server.server_port}/metrics"
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
