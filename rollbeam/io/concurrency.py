"""Threads and processes that behave well at exit, after Ctrl-C and across a fork."""

import collections
import contextlib
import contextvars
import functools
import itertools
import multiprocessing
import multiprocessing.context
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from rollbeam.io.storage import retry

IS_POSIX = hasattr(os, "register_at_fork")
T = TypeVar("T")
Item = TypeVar("Item")
# At 50 ms a request, this stays below the 1,000 writes a second that a new GCS bucket takes.
CALLS_AT_ONCE = 32
_PATIENCE_SECONDS = 10  # A store that hangs must not stop the fork for good.
_gate = threading.Condition()
_running = 0
_starting = threading.Lock()


def map_at_once(call: Callable[[Item], T], items: Sequence[Item], most: int = CALLS_AT_ONCE) -> list[T]:
    """Call a function on each item, with up to `most` calls under way. The results are in order.

    After a failure no call begins, and the earliest item's error is raised once those under way have ended.
    An executor will not do: it refuses work once Python is exiting, and after Ctrl-C it holds the process
    until its calls have used up their retries.
    """
    waiting = collections.deque(enumerate(items))
    results: dict[int, T] = {}
    errors: dict[int, Exception] = {}
    retries: list[int] = []

    def work() -> None:
        while True:
            try:
                position, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[position] = call(item)
            except Exception as error:
                waiting.clear()
                errors[position] = error

    def assist() -> None:
        work()
        retries.append(retry.retries_so_far())

    threads = []
    try:
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread at exit, so ours does it all.
            for _ in range(min(most, len(items)) - 1):
                (thread := threading.Thread(target=assist, daemon=True)).start()
                threads.append(thread)
        work()
    finally:
        waiting.clear()
    for thread in threads:
        thread.join()
    retry.count_retries(sum(retries))
    if errors:
        raise errors[min(errors)]
    return [results[position] for position in range(len(items))]


class LateExecutor(ThreadPoolExecutor):
    """Once Python is exiting, pools refuse work. This one then does it on the caller's thread."""

    def submit(self, call: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        try:
            return super().submit(call, *arguments, **keywords)
        except RuntimeError:
            done: Future[T] = Future()
        try:
            done.set_result(call(*arguments, **keywords))
        except Exception as error:
            done.set_exception(error)
        return done


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """The same items. From the third on, a thread makes each while the caller has the one before."""
    yield from itertools.islice(items, 1)
    step = functools.partial(contextvars.copy_context().run, list)
    pool, found = LateExecutor(1), list(itertools.islice(items, 1))
    try:
        while found:
            coming = pool.submit(between_forks, functools.partial(step, itertools.islice(items, 1)))
            yield found.pop()
            found = coming.result()
    finally:
        pool.shutdown(wait=False)  # The garbage collector may close this on the pool's own thread.


def between_forks(call: Callable[[], T]) -> T:
    """Run `call`, and hold up any fork until it returns. It must not fork itself."""
    global _running
    with _gate:
        _running += 1
    try:
        return call()
    finally:
        with _gate:
            _running -= 1
            _gate.notify_all()


def _close_gate() -> None:
    _gate.acquire()
    _gate.wait_for(lambda: not _running, _PATIENCE_SECONDS)


def _open_gate() -> None:
    _gate.release()


def _renew_gate() -> None:
    global _gate, _running
    _gate, _running = threading.Condition(), 0


def at_fork(**handlers: Callable[[], object]) -> None:
    """As `os.register_at_fork`, which Windows lacks."""
    if IS_POSIX:
        os.register_at_fork(**handlers)


at_fork(before=_close_gate, after_in_parent=_open_gate, after_in_child=_renew_gate)


class _Process(multiprocessing.context.SpawnProcess):
    def start(self) -> None:
        with _starting:
            main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
            try:
                super().start()
            finally:
                sys.modules["__main__"] = main


class Spawner(multiprocessing.context.SpawnContext):
    """Multiprocessing's `spawn`, except that a new process does not run the caller's script again.

    So a script needs no `__main__` guard, and what it defines must be sent with cloudpickle.
    """

    def __init__(self) -> None:
        self.processes: list[_Process] = []

    def Process(self, *arguments: Any, **keywords: Any) -> _Process:  # type: ignore[override]
        self.processes.append(process := _Process(*arguments, **keywords))
        return process


def exit_with_parent() -> None:
    """Have this process end soon after its parent, also if that is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class BackgroundTask:
    """One job at a time on another thread. Once a job has failed, every `wait` raises its error."""

    def __init__(self) -> None:
        self._done: threading.Event | None = None  # `Thread.join` returns early after a Ctrl-C in it.
        self._error: BaseException | None = None

    @property
    def busy(self) -> bool:
        return self._done is not None and not self._done.is_set()

    def start(self, job: Callable[[], None]) -> None:
        self.wait()
        done = threading.Event()
        try:
            threading.Thread(target=self._run, args=(job, done), name="rollbeam-file", daemon=True).start()
        except RuntimeError:  # No thread starts at exit.
            self._run(job, done)
        self._done = done

    def wait(self) -> None:
        if self._done is not None:
            self._done.wait()
        if self._error is not None:
            raise self._error

    def _run(self, job: Callable[[], None], done: threading.Event) -> None:
        try:
            job()
        except BaseException as error:
            self._error = error
        finally:
            done.set()
