"""Closing the writers that a process leaves open, however it ends short of a hard kill."""

import atexit
import concurrent.futures.thread  # noqa: F401  Its exit hook must be registered before ours, to run after.
import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Protocol

from rollbeam.errors import RollbeamError

# A terminated process must die even if the store hangs. What is then in its spool is published later.
_TERMINATION_SECONDS = 30.0


class Closable(Protocol):
    def flush(self) -> None: ...
    def begin_closing(self) -> None: ...
    def close(self, deadline: float | None = None) -> None: ...
    def disown(self) -> None: ...


_open: set[Closable] = set()
_hooked = False


def watch(writer: Closable) -> None:
    """Close `writer` at exit unless `forget` is called first."""
    global _hooked
    _open.add(writer)
    if not _hooked:
        # Unlike atexit, this runs in multiprocessing children too, and while thread pools still take work.
        with contextlib.suppress(RuntimeError):  # Already shutting down, so atexit is what is left.
            threading._register_atexit(_on_main_thread_end)  # type: ignore[attr-defined]
        _hooked = True
    if (
        multiprocessing.parent_process() is not None
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    ):
        signal.signal(signal.SIGTERM, _on_termination)


def forget(writer: Closable) -> None:
    _open.discard(writer)


def _each(action: Callable[[Closable], None]) -> None:
    for writer in list(_open):
        try:
            action(writer)
        except RollbeamError as error:
            print(f"rollbeam: recording failed at exit: {error}", file=sys.stderr, flush=True)


def _close_all(deadline: float | None = None) -> None:
    _each(lambda writer: writer.begin_closing())
    _each(lambda writer: writer.close(deadline))


def _other_threads() -> list[threading.Thread]:
    ours = threading.current_thread(), threading.main_thread()
    return [
        each for each in threading.enumerate() if each.is_alive() and not each.daemon and each not in ours
    ]


def _on_main_thread_end() -> None:
    _each(lambda writer: writer.flush())  # Not closed yet: other threads and atexit handlers may write more.
    if not _open or multiprocessing.parent_process() is None:
        return
    if not _other_threads():
        _close_all()
        return
    with contextlib.suppress(RuntimeError):  # Some Pythons start no thread now.
        threading.Thread(target=_close_after_others, name="rollbeam-exit", daemon=False).start()


def _close_after_others() -> None:
    while others := _other_threads():
        others[0].join()
    _close_all()


def _on_termination(number: int, _frame: object) -> None:
    try:
        _close_all(time.monotonic() + _TERMINATION_SECONDS)
    finally:
        if signal.getsignal(number) is _on_termination:  # Otherwise a later handler called us, and decides.
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)


def _disown_inherited() -> None:
    while _open:
        writer = _open.pop()
        writer.disown()
        # Never freed: pyarrow's destructor would write a footer into the file that the parent is writing.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(writer))


atexit.register(_close_all)  # Early, so that the handlers of those who import us can still write.
os.register_at_fork(after_in_child=_disown_inherited)
