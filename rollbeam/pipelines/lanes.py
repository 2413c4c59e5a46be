"""Running a transform over work items on this machine, in one or several processes.

Each process, a lane, runs its own in-memory Beam pipeline and takes the next item when it is free. Beam's
multi-process mode would instead open unauthenticated ports on every interface, share out the items in
advance, and start its workers again for every wave.
"""

import concurrent.futures
import contextlib
import logging
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from rollbeam.errors import RollbeamError
from rollbeam.io.formats.contract import Notes

# A killed run redoes one wave at most.
WAVE_SECONDS = 30.0
_STEP_SUFFIX = re.compile(r" \[while running '.*'\]$")
_NEXT, _ADVANCED = range(2)


@dataclass(frozen=True)
class _Wave:
    build: Callable[[], Any]
    items: Sequence[Any]
    may_stop_after: Sequence[bool] | None
    seconds: float | None
    beam_args: Sequence[str]


class _OwnCounters(list[int]):
    """A shared array's stand-in for one lane, which then needs no shared memory."""

    def get_lock(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def get_obj(self) -> Self:
        return self


class _Lane:
    """This process's part in the current wave. Beam pickles its functions, so they find it by name."""

    counters: Any = None
    wave: _Wave
    results: list[Any]
    notes = Notes()


def advance(amount: int) -> None:
    """Report progress from inside a transform. Outside a lane it does nothing."""
    if _Lane.counters is not None:
        with _Lane.counters.get_lock():
            _Lane.counters[_ADVANCED] += amount


def current_notes() -> Notes:
    """Where a transform without a receipt leaves counts and warnings for `Lanes.notes`."""
    return _Lane.notes


def _claim_items(_: None) -> Iterator[Any]:
    wave, started = _Lane.wave, time.monotonic()
    while True:
        with _Lane.counters.get_lock():
            position = _Lane.counters[_NEXT]
            if not 0 <= position < len(wave.items):
                return
            late = wave.seconds is not None and time.monotonic() - started > wave.seconds
            if late and position and (wave.may_stop_after is None or wave.may_stop_after[position - 1]):
                _Lane.counters[_NEXT] = -position  # Closed for every lane, so what is done is a prefix.
                return
            _Lane.counters[_NEXT] += 1
        yield wave.items[position]


def _collect(result: Any) -> None:
    _Lane.results.append(result)


def import_beam() -> Any:
    """Beam, without the warnings that its import logs about connectors that we do not use."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        import apache_beam
    finally:
        logging.disable(disabled)
    return apache_beam


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Raise our errors as they were before Beam logged them and appended its step's name."""
    logger = logging.getLogger("apache_beam")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    except RollbeamError as error:
        error.args = (_STEP_SUFFIX.sub("", str(error)),)
        raise
    except RuntimeError as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
    finally:
        logger.setLevel(level)


def _run_lane(wave: _Wave) -> tuple[list[Any], Notes]:
    beam = import_beam()
    _Lane.wave, _Lane.results, _Lane.notes = wave, [], Notes()
    arguments = [*wave.beam_args, "--direct_running_mode=in_memory", "--direct_num_workers=1"]
    with plain_errors():
        pipeline = beam.Pipeline(runner="FnApiRunner", argv=arguments)
        pipeline | beam.Create([None]) | beam.FlatMap(_claim_items) | wave.build() | beam.Map(_collect)
        pipeline.run().wait_until_finish()
    results, _Lane.results = _Lane.results, []
    return results, _Lane.notes


def _start_process(counters: Any, lifeline: multiprocessing.connection.Connection) -> None:
    def exit_with_parent() -> None:
        multiprocessing.connection.wait([lifeline])
        os._exit(1)

    _Lane.counters = counters
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C for all.
    threading.Thread(target=exit_with_parent, daemon=True).start()


class Lanes:
    """The processes of one local run. With one worker, that is this process."""

    def __init__(self, workers: int, beam_args: Sequence[str] = ()) -> None:
        self._workers, self._beam_args = workers, tuple(beam_args)
        self._context = multiprocessing.get_context("spawn")
        self._counters: Any = self._context.Array("q", 2) if workers > 1 else _OwnCounters([0, 0])
        self._pool: concurrent.futures.ProcessPoolExecutor | None = None
        self.notes = Notes()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _Lane.counters = None
        if self._pool is not None:
            self._lifeline.close()
            self._pool.shutdown(cancel_futures=True)

    @property
    def advanced(self) -> int:
        """The sum of all that the lanes have passed to `advance`."""
        return int(self._counters.get_obj()[_ADVANCED])

    def run(
        self,
        build: Callable[[], Any],
        items: Sequence[Any],
        *,
        seconds: float | None = None,
        may_stop_after: Sequence[bool] | None = None,
    ) -> tuple[list[Any], int]:
        """Pass `items` through the transform that `build` returns.

        After `seconds`, no further item is started once `may_stop_after` allows it.
        Returns the outputs and how many items, from the first, were done.
        """
        wave = _Wave(build, items, may_stop_after, seconds, self._beam_args)
        self._counters[_NEXT] = 0
        if self._workers == 1 or len(items) < 2:
            _Lane.counters = self._counters
            outputs = [_run_lane(wave)]
        else:
            outputs = self._run_in_processes(wave)
        for _, notes in outputs:
            self.notes.merge(notes)
        return [result for results, _ in outputs for result in results], abs(self._counters[_NEXT])

    def _run_in_processes(self, wave: _Wave) -> list[tuple[list[Any], Notes]]:
        if self._pool is None:
            watched, self._lifeline = self._context.Pipe(duplex=False)
            self._pool = concurrent.futures.ProcessPoolExecutor(
                self._workers, self._context, _start_process, (self._counters, watched)
            )
        try:
            lanes = [self._pool.submit(_run_lane, wave) for _ in range(min(self._workers, len(wave.items)))]
            for lane in concurrent.futures.as_completed(lanes):
                lane.result()
        except concurrent.futures.process.BrokenProcessPool as error:
            raise RollbeamError(
                "a worker process died, perhaps for lack of memory or in the environment's native code",
                "What was committed is safe: run the same command again to go on.",
            ) from error
        return [lane.result() for lane in lanes]
