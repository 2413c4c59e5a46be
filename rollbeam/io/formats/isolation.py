"""Running a reader in a child process, because libhdf5 crashes or spins on some damaged files.

This contains accidents; it is no sandbox. Children are kept for reuse and end with their parent.
"""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

from rollbeam.errors import DataError, RollbeamError, wording
from rollbeam.io.concurrency import IS_POSIX, at_fork
from rollbeam.io.sources.contract import Notes

# Processor time without progress. Waiting for a slow store or a busy machine does not count.
STALL_SECONDS = 10.0
MAX_MEMORY_BYTES = 2 << 30

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
# Arrow's own allocator and BLAS's threads reserve memory that they never use, which would count.
_ENVIRONMENT = {"ARROW_DEFAULT_MEMORY_POOL": "system", "OPENBLAS_NUM_THREADS": "1"}
_CRASHES = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGFPE", "SIGILL")
_REMEDY = "The file is probably damaged: restore it from a copy."

T = TypeVar("T")
_idle: list["subprocess.Popen[bytes]"] = []
_stall_seconds = 0.0  # Set only in a child.


def isolated(place: object, notes: Notes, function: Callable[..., Iterator[T]], *args: Any) -> Iterator[T]:
    """Run `function(*args, notes)` in a child process, and pass on what it yields, notes and raises.

    A crash or stall is a DataError at `place`.
    """
    if not IS_POSIX:  # It has neither the limits nor the timer.
        yield from function(*args, notes)
        return
    child, finished = _take_child(), False
    assert child.stdin is not None and child.stdout is not None
    try:
        try:
            _send(child.stdin, (STALL_SECONDS, wording.get(), function, args))
            while (reply := pickle.load(child.stdout))[0] == "item":
                notes.merge(reply[2])
                yield reply[1]
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise _cause_of_death(place, child.wait()) from None
        _, error, last_notes = reply
        notes.merge(last_notes)
        finished = True
        if isinstance(error, MemoryError):
            raise DataError(
                f"reading takes over the limit of {MAX_MEMORY_BYTES:,} bytes", _REMEDY, place=place
            )
        if error is not None:
            raise error
    finally:
        if finished:
            _idle.append(child)
        else:
            _stop(child)


def made_progress(seconds_needed: float = 0.0) -> None:
    """Restart the stall timer, with more time for a step that is known to be long."""
    if _stall_seconds:
        # The signal's default action ends the process, even inside C code that never returns to Python.
        signal.setitimer(signal.ITIMER_PROF, _stall_seconds + seconds_needed)


def _take_child() -> "subprocess.Popen[bytes]":
    with contextlib.suppress(IndexError):
        while (child := _idle.pop()).poll() is not None:
            _stop(child)
        return child
    return subprocess.Popen(
        [sys.executable, "-c", _START, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | _ENVIRONMENT,
    )


def _stop(child: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(BrokenPipeError), child:
        child.kill()


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _stop(_idle.pop())


at_fork(after_in_child=_idle.clear)


def _cause_of_death(place: object, status: int) -> RollbeamError:
    if status == -signal.SIGPROF:
        return DataError(f"reading made no progress in {STALL_SECONDS:g} seconds", _REMEDY, place=place)
    if -status in [signal.Signals[name] for name in _CRASHES]:
        return DataError(f"reading it crashed ({signal.Signals(-status).name})", _REMEDY, place=place)
    # Not the file's fault, so `--on-error skip` must not leave it out.
    return RollbeamError(f"the process that read it ended with status {status}", "Run again.", place=place)


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def serve() -> None:
    """The child's life: answer requests until the parent closes the pipe."""
    import resource

    global _stall_seconds
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library that prints must not write into the replies.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for kind, most in ((resource.RLIMIT_DATA, MAX_MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        with contextlib.suppress(ValueError, OSError):  # A lower limit is in force, or the system has none.
            resource.setrlimit(kind, (most, most))
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            _stall_seconds, how, function, args = pickle.load(sys.stdin.buffer)
            wording.set(how)
            _answer(function, args, replies)
            signal.setitimer(signal.ITIMER_PROF, 0)
    os._exit(0)  # Closing a damaged file can crash too.


def _answer(function: Callable[..., Iterator[Any]], args: tuple[Any, ...], replies: IO[bytes]) -> None:
    notes = Notes()
    try:
        made_progress()
        for item in function(*args, notes):
            _send(replies, ("item", item, notes))
            notes.counts.clear()
            notes.skipped.clear()
            made_progress()
    except Exception as error:
        if not isinstance(error, RollbeamError):
            error.add_note(traceback.format_exc())
        _send(replies, ("end", error, notes))
    else:
        _send(replies, ("end", None, notes))
