"""Keeping a fork from cutting into a background read, whose locks would stay held in the child."""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_PATIENCE_SECONDS = 10  # A store that hangs must not stop the fork for good.

_gate = threading.Condition()
_running = 0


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


os.register_at_fork(before=_close_gate, after_in_parent=_open_gate, after_in_child=_renew_gate)
