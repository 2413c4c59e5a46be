"""What runs in the processes that get killed: a real command, with faults planted around it.

Faults come in from outside Rollbeam's code: through Python's audit events, the kernel's limits, the stores'
proxy, and a job that wraps the real one.
"""

import concurrent.futures
import contextlib
import dataclasses
import errno
import inspect
import io
import itertools
import os
import pickle
import random
import resource
import signal
import sys
import time

import rollbeam as rb
from rollbeam.cli.main import run
from rollbeam.io.dataset import compaction
from rollbeam.io.formats.rllib import rows
from rollbeam.io.sources import discovery
from rollbeam.io.storage import retry
from rollbeam.pipelines.executors import local
from rollbeam.pipelines.job import Job, Phase

ON_A_GRAPH = ["--runner=BundleBasedDirectRunner"]
CHANGES = ("os.link", "os.rename", "os.mkdir")
FILE_EVENTS = (*CHANGES, "open", "os.listdir", "os.scandir", "os.remove")


@dataclasses.dataclass(frozen=True)
class Plan:
    seed: int = 0
    graph: bool = False  # One Beam graph, and otherwise the local executor.
    crash_at: int | None = None  # Before this file operation, which is also after the one before it.
    file_size_limit: int | None = None
    disk_full_at: int | None = None
    twice: str | None = None  # "in turn" or "at once"
    pause: float = 0.0
    repeats: int = 1
    timeout: float = retry.TIMEOUT_SECONDS


def main(command, store, plan, started, report):
    # Settings, so that a small job has many rounds and tasks, and waits for nothing.
    retry.FIRST_DELAY_SECONDS, retry.LONGEST_DELAY_SECONDS = 0.001, 0.01
    retry.TIMEOUT_SECONDS, discovery.SETTLE_SECONDS = plan.timeout, 0
    local.ROUND_SECONDS, rows.TASK_BYTES, compaction.LEAST_GROUP_BYTES = 0, 4000, 1
    operations, errors = _plant(plan, store.url), io.StringIO()
    started.set()
    with open(os.devnull, "w") as sys.stdout, contextlib.redirect_stderr(errors):
        for _ in range(plan.repeats):
            status = _run_twice(command, store, plan) if plan.twice else run(command.line(store, plan))
    report.send((status, errors.getvalue(), next(operations), retry.retries_so_far()))


def _plant(plan, dataset):
    rng, operations, writes = random.Random(plan.seed), itertools.count(), itertools.count()

    def fill_disk():
        if plan.disk_full_at is not None and next(writes) >= plan.disk_full_at:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def watch(event, arguments):
        if event in FILE_EVENTS and str(arguments[0]).startswith(dataset):
            time.sleep(rng.random() * plan.pause)
            if next(operations) == plan.crash_at:
                os.kill(os.getpid(), signal.SIGKILL)
            if event in CHANGES:
                fill_disk()

    sys.addaudithook(watch)
    sync = os.fsync  # It has no audit event.
    os.fsync = lambda descriptor: fill_disk() or sync(descriptor)
    if plan.file_size_limit is not None:  # The kernel then fails a write part of the way through.
        resource.setrlimit(resource.RLIMIT_FSIZE, (plan.file_size_limit, plan.file_size_limit))
    return operations


def _run_twice(command, store, plan):
    function = inspect.unwrap(getattr(rb, command.name))
    prepared = function(*command.arguments, store.url, **command.options, storage_options=store.options)
    repeated = Twice(prepared.job, plan)
    dataclasses.replace(prepared, job=repeated, beam_args=ON_A_GRAPH * plan.graph).execute()
    return 0


class Twice(Job):
    """A job whose every bundle and every commit happens twice, as a runner's retries would have it."""

    def __init__(self, job, plan):
        self._job, self._plan = job, plan

    @property
    def phases(self):
        return [TwicePhase(phase, self._plan) for phase in self._job.phases]

    def start(self, run):
        return self._job.start(run)

    def result(self, state):
        return self._job.result(state)


class TwicePhase(Phase):
    def __init__(self, phase, plan):
        self._phase, self._at_once, self._rng = phase, plan.twice == "at once", random.Random(plan.seed)
        self.commits = phase.commits

    name = property(lambda self: self._phase.name)

    def plan(self, state):
        return self._phase.plan(state)

    def amount(self, items):
        return self._phase.amount(items)

    def may_stop_after(self, item):
        return self._phase.may_stop_after(item)

    def worker(self, monitor):
        return TwiceWorker(self, monitor)

    def bundle(self, items, monitor):
        def attempt(_):
            worker = self._phase.worker(monitor)
            for item in items:
                worker.process(item)
            return worker.finish()

        return self._rng.choice(self._both(attempt))  # A runner passes on the output of one attempt.

    def finish(self, state, receipts):
        given = [pickle.loads(pickle.dumps((state, receipts))), (state, receipts)]
        self._both(lambda number: self._phase.finish(*given[number]))

    def _both(self, attempt):
        with concurrent.futures.ThreadPoolExecutor(1 + self._at_once) as pool:
            return list(pool.map(attempt, range(2)))


class TwiceWorker:
    def __init__(self, phase, monitor):
        self._phase, self._monitor, self._items = phase, monitor, []

    def process(self, item):
        self._items.append(item)

    def finish(self):
        return self._phase.bundle(self._items, self._monitor)

    def discard(self):
        pass
