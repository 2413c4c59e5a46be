"""What runs in the processes that get killed: a real command, with faults planted underneath it."""

import concurrent.futures
import contextlib
import copy
import dataclasses
import errno
import io
import itertools
import os
import random
import resource
import signal
import sys
import time

from rollbeam.cli.main import run
from rollbeam.io import busy, retry
from rollbeam.io.commit import Committer
from rollbeam.io.formats.rllib import rows
from rollbeam.io.log import CommitLog
from rollbeam.io.storage import Location
from rollbeam.pipelines import lanes

STORAGE_CALLS = (
    "read_bytes",
    "size",
    "children",
    "files",
    "write_bytes",
    "create",
    "upload",
    "move_to",
    "delete",
)


@dataclasses.dataclass(frozen=True)
class Plan:
    seed: int = 0
    through_beam: bool = False  # Otherwise the same DoFn is driven by hand, which is ten times quicker.
    crash_at: int | None = None  # Even: before call n / 2. Odd: after it.
    file_size_limit: int | None = None
    disk_full_at: int | None = None
    twice: str | None = None  # "in turn" or "at once"
    pause: float = 0.0
    repeats: int = 1
    timeout: float = retry.TIMEOUT_SECONDS


def main(arguments, plan, started, report):
    retry.FIRST_DELAY_SECONDS, retry.LONGEST_DELAY_SECONDS = 0.001, 0.01
    retry.TIMEOUT_SECONDS, busy.SETTLE_SECONDS = plan.timeout, 0
    lanes.WAVE_SECONDS, rows._TASK_BYTES = 0, 4000
    calls = _plant(plan)
    errors = io.StringIO()
    started.set()
    with open(os.devnull, "w") as sys.stdout, contextlib.redirect_stderr(errors):
        for _ in range(plan.repeats):
            status = run(arguments)
    report.send((status, errors.getvalue(), next(calls), retry.retries_so_far()))


def _plant(plan):
    rng, moments = random.Random(plan.seed), itertools.count()

    def watched(method):
        def call(*arguments):
            time.sleep(rng.random() * plan.pause)
            for before in (True, False):
                if next(moments) == plan.crash_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                if before:
                    try:
                        outcome = method(*arguments)
                    except FileNotFoundError as error:
                        outcome = error
            if isinstance(outcome, FileNotFoundError):
                raise outcome
            return outcome

        return call

    for name in STORAGE_CALLS:
        setattr(Location, name, watched(getattr(Location, name)))
    if plan.file_size_limit is not None:  # The kernel then fails a write part of the way through.
        resource.setrlimit(resource.RLIMIT_FSIZE, (plan.file_size_limit, plan.file_size_limit))
    if plan.disk_full_at is not None:
        _fill_disk(plan.disk_full_at)
    if not plan.through_beam:
        lanes._run_lane = lambda wave: _run_by_hand(wave, plan.twice, rng)
    if plan.twice:
        _repeat_commits(plan.twice)
    return moments


def _fill_disk(at):
    calls = itertools.count()

    def failing(function):
        def call(*arguments):
            if next(calls) >= at:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return function(*arguments)

        return call

    os.fsync, os.link, os.replace = map(failing, (os.fsync, os.link, os.replace))


def _attempts(function, twice):
    with concurrent.futures.ThreadPoolExecutor(2 if twice == "at once" else 1) as pool:
        return [attempt.result() for attempt in [pool.submit(function, number) for number in range(2)]]


def _run_by_hand(wave, twice, rng):
    lanes._Lane.wave = wave
    items = list(lanes._claim_items(None))

    def bundle(_):
        stage = wave.build().transform.fn
        try:
            stage.start_bundle()
            for item in items:
                stage.process(item)
            return [output.value for output in stage.finish_bundle()]
        finally:
            stage.teardown()

    # A runner passes on the output of one attempt.
    return (rng.choice(_attempts(bundle, twice)) if twice else bundle(0)), lanes.Notes()


def _repeat_commits(twice):
    commit = Committer.commit

    def repeated(self, receipts):
        # As on a runner, each attempt is a new writer, and both were planned from the same version.
        logs, planned_at = [CommitLog(self._log.root), self._log], self._log.state.version
        committers = [Committer(log, self._origin, planned_at=planned_at) for log in logs]
        return _attempts(lambda number: commit(committers[number], copy.deepcopy(receipts)), twice)[1]

    Committer.commit = repeated
