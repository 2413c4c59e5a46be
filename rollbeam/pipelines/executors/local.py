"""The local executor, which runs a job in one or several processes on this machine.

It does not use Beam. Beam's multi-process mode opens unauthenticated ports on every interface, shares out
the items in advance, and would start its workers again for every round.
"""

import concurrent.futures
import contextlib
import pickle
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import cloudpickle

from rollbeam.errors import RollbeamError, Wording, worded, wording
from rollbeam.io.concurrency import Spawner, exit_with_parent
from rollbeam.io.dataset.metadata import Json
from rollbeam.pipelines.job import Job, Monitor, Phase, State
from rollbeam.report.console import Progress

# A killed run redoes one round at most.
ROUND_SECONDS = 30.0
_NEXT_ITEM, _DONE = range(2)


class _Counters(Monitor):
    """The next item to take and the progress made, in shared memory if there are several processes."""

    def __init__(self, context: Any = None) -> None:
        self.values = [0, 0] if context is None else context.RawArray("q", 2)
        self.lock = contextlib.nullcontext() if context is None else context.Lock()

    def advance(self, amount: int) -> None:
        with self.lock:
            self.values[_DONE] += amount


@dataclass(frozen=True)
class _Round:
    """After `seconds`, no further item is begun once the phase allows it."""

    phase: Phase[Any]
    items: Sequence[Any]
    seconds: float | None
    wording: Wording

    def run(self, counters: _Counters) -> list[Any]:
        with worded(self.wording):
            worker = self.phase.worker(counters)
            try:
                for item in self._claimed(counters):
                    worker.process(item)
                return worker.finish()
            except BaseException:
                worker.discard()
                raise

    def _claimed(self, counters: _Counters) -> Iterator[Any]:
        started = time.monotonic()
        while True:
            with counters.lock:
                position = counters.values[_NEXT_ITEM]
                if not 0 <= position < len(self.items):
                    return
                is_late = self.seconds is not None and time.monotonic() - started > self.seconds
                if is_late and position and self.phase.may_stop_after(self.items[position - 1]):
                    counters.values[_NEXT_ITEM] = -position  # Closed for all, so what is done is a prefix.
                    return
                counters.values[_NEXT_ITEM] += 1
            yield self.items[position]


_shared: _Counters  # In a worker process.


def _start_process(counters: _Counters) -> None:
    global _shared
    _shared = counters
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C for all.
    exit_with_parent()


def _run_in_process(pickled: bytes) -> bytes:
    return bytes(cloudpickle.dumps(pickle.loads(pickled).run(_shared)))


class LocalExecutor:
    """Runs a job's phases in rounds, on this machine.

    Each worker takes the next item when it is free. With one worker, that is this process.
    """

    def __init__(self, workers: int = 1, progress: Progress | None = None) -> None:
        self._workers, self._progress = workers, progress or Progress()
        self._context = Spawner() if workers > 1 else None
        self._counters = _Counters(self._context)
        self._pool: concurrent.futures.ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_workers()

    def run(self, job: Job[Any]) -> Json:
        state = job.start(None)
        try:
            return job.result(self.run_phases(state, job.phases))
        except BaseException as error:
            self._stop_workers()
            job.abort(error)
            raise

    def run_phases(self, state: State, phases: Sequence[Phase[Any]]) -> Any:
        """Take the state through the phases, and again while one finds its plan outdated."""
        while True:
            state.outdated = False
            for phase in phases:
                if state.output is None and not state.outdated:
                    self._run_phase(phase, state)
            if not state.outdated:
                return state

    def _run_phase(self, phase: Phase[Any], state: State) -> None:
        items, counters = phase.plan(state), self._counters
        if items:
            before = counters.values[_DONE]
            self._progress.begin(*phase.amount(items), lambda: counters.values[_DONE] - before)
        while True:
            counters.values[_NEXT_ITEM] = 0
            work = _Round(phase, items, ROUND_SECONDS if phase.commits else None, wording.get())
            is_shared = self._workers > 1 and len(items) > 1
            phase.finish(state, self._run_in_processes(work) if is_shared else work.run(counters))
            items = items[abs(counters.values[_NEXT_ITEM]) :]
            if state.outdated or not items:
                return

    def _run_in_processes(self, work: _Round) -> list[Any]:
        if self._pool is None:
            self._pool = concurrent.futures.ProcessPoolExecutor(
                self._workers, self._context, _start_process, (self._counters,)
            )
        pickled = cloudpickle.dumps(work)
        try:
            shares = [self._pool.submit(_run_in_process, pickled) for _ in work.items[: self._workers]]
            for share in concurrent.futures.as_completed(shares):
                share.result()
        except concurrent.futures.process.BrokenProcessPool as error:
            raise RollbeamError(
                "a worker process died, perhaps for lack of memory or in the environment's native code",
                "What was committed is safe: run the same command again to go on.",
            ) from error
        return [receipt for share in shares for receipt in pickle.loads(share.result())]

    def _stop_workers(self) -> None:
        if self._pool is not None and self._context is not None:
            for process in self._context.processes:
                if process.is_alive():
                    process.kill()
            self._pool.shutdown(cancel_futures=True)
            self._pool = None
