"""A Dask scheduler, two workers and a client, as processes on loopback that share only an S3 bucket.

Each worker reaches the bucket through a proxy of its own, which tells who did what and can kill the worker
at a chosen request. All are forked from one server process, so Beam and Dask are imported once.
"""

import asyncio
import contextlib
import gc
import io
import json
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import threading
import traceback

from tests.support.cli import Result
from tests.support.proxy import HOST, Proxy

PATIENCE = 240
STAGED = r"PUT .*/_staging/[^./][^/]*$"
PUBLISHED = r"PUT .*/data/part-"
_PRELOADED = [
    *("dask.bag", "dask.dataframe", "distributed", "apache_beam.runners.dask.dask_runner", "s3fs"),
    *("rollbeam.cli.main", "rollbeam.pipelines.export", "rollbeam.pipelines.evaluate"),
    *("rollbeam.transforms.write", "rollbeam.evaluation.models.fitting", "gymnasium.envs.toy_text"),
]


def _isolate(folder, variables):
    """A folder that no other opens, an end with the test's process, and no socket that leaves loopback."""
    gc.freeze()  # Collecting would copy every page that the fork shares.
    folder.mkdir()
    os.chdir(folder)
    os.environ.update(variables, TMPDIR=str(folder))
    tempfile.tempdir = None
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)

    def exit_with_parent():
        multiprocessing.parent_process().join()
        os._exit(1)

    def stay_inside(event, arguments):
        if event == "open" and isinstance(path := arguments[0], str | os.PathLike):
            path = os.path.abspath(path)
            if path.startswith(f"{folder.parent}/") and not f"{path}/".startswith(f"{folder}/"):
                raise OSError(f"{path} is on another machine's disk")
        if event in ("socket.connect", "socket.bind") and isinstance(arguments[1], tuple):
            host = arguments[1][0]
            if host not in (HOST, "::1"):
                (folder / "outside").write_text(f"{event} {host!r}\n{''.join(traceback.format_stack())}")
                raise OSError(f"{host!r} is not loopback")

    threading.Thread(target=exit_with_parent, daemon=True).start()
    sys.addaudithook(stay_inside)


def _serve(link, folder, variables, scheduler):
    import dask
    import distributed

    _isolate(folder, variables)
    idle = {
        "admin.tick.interval": "1s",
        "admin.system-monitor.interval": "10s",
        "worker.profile.enabled": False,
        "scheduler.worker-saturation": 1.0,
    }
    dask.config.set({f"distributed.{name}": value for name, value in idle.items()})
    # Even with no dashboard, each opens an HTTP port.
    local = {"host": HOST, "dashboard": False, "dashboard_address": f"{HOST}:0"}

    class Scheduler(distributed.Scheduler):
        def is_rootish(self, task):
            """Queue all tasks for a free worker. Dask may leave tiny ones behind a task that is held."""
            return True

    async def serve():
        server = (
            distributed.Worker(scheduler, nthreads=1, memory_limit=0, local_directory=str(folder), **local)
            if scheduler
            else Scheduler(port=0, **local)
        )
        async with server:
            link.send(server.address)
            await server.finished()

    asyncio.run(serve())


def _answer_calls(link, folder, variables):
    _isolate(folder, variables)
    link.send("ready")
    while True:
        function, arguments = link.recv()
        try:
            link.send((function(*arguments), None))
        except Exception:
            link.send((None, traceback.format_exc()))


def _command(*arguments):
    from rollbeam.cli.main import run

    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        return Result(run(list(arguments)), out.getvalue(), err.getvalue())


class Cluster(contextlib.ExitStack):
    def __init__(self, store, folder, partitions=3):
        super().__init__()
        self._store, self._folder, self._partitions = store, folder, partitions
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(_PRELOADED)
        self._lock, self._started = threading.Condition(), 0
        self.workers = set()
        self.expect()

    def __enter__(self):
        super().__enter__()
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            *_, self.address = self._start(_serve, self._store.direct_options, None)
            _, self._client, _ = self._start(_answer_calls, self._store.direct_options)
            self._add_worker()
            self._add_worker()
            on_failure.pop_all()
        return self

    @property
    def options(self):
        return [f"--dask_client_address={self.address}", f"--dask_npartitions={self._partitions}"]

    @property
    def outside_addresses(self):
        return [path.read_text() for path in self._folder.glob("process*/outside")]

    def expect(self, *, after=None, shared=None, kills=(), on_kill=lambda: None):
        """Set up the next run, with patterns that match "METHOD /path".

        A request that matches `shared` is held until two workers have made one. Each of `kills` is a pattern
        and a count: the worker whose request makes up the count is killed, and the request never arrives.
        Neither applies until a request has matched `after`.
        """
        self._after, self._shared, self.kills_left, self._on_kill = after, shared, list(kills), on_kill
        self.sharers, self.requests, self._matches = set(), 0, 0

    def call(self, function, *arguments):
        """The function's result, from the client's process."""
        self._client.send((function, arguments))
        assert self._client.poll(PATIENCE), "the job did not end"
        result, failure = self._client.recv()
        assert failure is None, failure
        return result

    def rollbeam(self, *arguments):
        beam = ["--runner=DaskRunner", *self.options, f"--temp_location={self._store.url}/temp"]
        return self.call(_command, *map(str, arguments), "--json", "--", *beam)

    def _start(self, target, storage_options, *arguments):
        ours, theirs = self._context.Pipe()
        with self._lock:
            self._started += 1
            folder = self._folder / f"process{self._started}"
        variables = {"ROLLBEAM_STORAGE_OPTIONS": json.dumps(storage_options)}
        process = self._context.Process(target=target, args=(theirs, folder, variables, *arguments))
        self.enter_context(ours)
        with theirs:
            process.start()
        self.callback(process.join)
        self.callback(process.kill)
        assert ours.poll(PATIENCE), (folder / "log").read_text()
        return process, ours, ours.recv()

    def _add_worker(self):
        proxy = self.enter_context(Proxy(self._store.proxy.upstream))
        known = threading.Event()

        def fault(method, path):
            known.wait(PATIENCE)
            return self._intercept(process.pid, f"{method} {path}")

        proxy.fault = fault
        process, *_ = self._start(_serve, self._store.options | {"endpoint_url": proxy.url}, self.address)
        self.workers.add(process.pid)
        known.set()

    def _intercept(self, pid, request):
        with self._lock:
            if self._after and not re.match(self._after, request):
                return None
            self._after = None
            if self._shared and re.match(self._shared, request):
                self.sharers.add(pid)
                self._lock.notify_all()
                if not self._lock.wait_for(lambda: len(self.sharers) > 1, PATIENCE / 4):
                    self._shared = None
            if pid not in self.workers:
                return 503
            self.requests += 1
            if not (self.kills_left and re.match(self.kills_left[0][0], request)):
                return None
            self._matches += 1
            if self._matches < self.kills_left[0][1]:
                return None
            self.kills_left, self._matches = self.kills_left[1:], 0
            self.workers.remove(pid)
            self._on_kill()
            # The replacement joins first, so that the run cannot end while it is starting.
            self._add_worker()
            os.kill(pid, signal.SIGKILL)
            return 503
