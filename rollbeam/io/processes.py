"""Starting worker processes, and ending them with their parent."""

import multiprocessing
import multiprocessing.context
import os
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

_starting = threading.Lock()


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
