"""The two threads behind a live writer, and closing them however the process ends.

They are two so that a store that hangs cannot keep rows from reaching local disk. The loop's side takes no
lock and hands work over in single operations, so Ctrl-C or a signal handler may cut in anywhere.
"""

import atexit
import collections
import concurrent.futures.thread  # noqa: F401  Its exit hook must be registered before ours, to run after.
import contextlib
import ctypes
import math
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.schema import RowSchema
from rollbeam.errors import DataError, RollbeamError, StorageError, UsageError, describe
from rollbeam.io.concurrency import at_fork
from rollbeam.io.dataset.log import CommitLog
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.dataset.rolling import RollingPolicy
from rollbeam.io.dataset.writer import Receipt, StagingWriter
from rollbeam.io.storage.location import Location
from rollbeam.io.storage.retry import retries_so_far
from rollbeam.recording.spool import NO_FORK, Segment, Spool, deliver

# A terminated process must die even if the store hangs. What is then in its spool is published later.
_TERMINATION_SECONDS = 30.0
# A handler of the user's may have its own work to do before the process is killed.
_SECONDS_BEFORE_THEIR_HANDLER = 5.0
_hooked = False
# Rows that wait in memory: enough to ride out the compression of one long episode of images.
BUFFER_BYTES = 32 << 20
# Files that wait behind the upload in progress. Small ones are limited by their number.
BACKLOG_BYTES, BACKLOG_SEGMENTS = 64 << 20, 64
_MOST_BATCHES = 256
_POLL_SECONDS = 0.001


class Closable(Protocol):
    def flush(self, deadline: float | None = None) -> None: ...
    def begin_closing(self) -> None: ...
    def close(self, deadline: float | None = None) -> None: ...
    def disown(self) -> None: ...


_open: set[Closable] = set()


def watch(writer: Closable) -> None:
    """Close `writer` at exit unless `forget` is called first."""
    global _hooked
    _open.add(writer)
    if not _hooked:
        # Unlike atexit, this runs in multiprocessing children too, and while thread pools still take work.
        with contextlib.suppress(RuntimeError):  # Already shutting down, so atexit is what is left.
            threading._register_atexit(_on_main_thread_end)  # type: ignore[attr-defined]
        _hooked = True
    before = signal.getsignal(signal.SIGTERM)
    if _on_main_thread() and before not in (None, signal.SIG_IGN) and not isinstance(before, _Termination):
        signal.signal(signal.SIGTERM, _Termination(before))


def forget(writer: Closable) -> None:
    _open.discard(writer)
    _restore_handler()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _restore_handler() -> None:
    """A handler in Python cannot end a process that is stuck in C code, so ours stays only while needed."""
    if not _open and _on_main_thread() and isinstance(ours := signal.getsignal(signal.SIGTERM), _Termination):
        signal.signal(signal.SIGTERM, ours.before)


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


@dataclass(frozen=True, eq=False)
class _Termination:
    """The handler of SIGTERM. It commits the tails, and then does what the handler `before` it would."""

    before: Any

    def __call__(self, number: int, frame: object) -> None:
        # A later handler that calls us decides for itself whether the process ends.
        if callable(self.before) or signal.getsignal(number) is not self:
            deadline = time.monotonic() + _SECONDS_BEFORE_THEIR_HANDLER
            _each(lambda writer: writer.flush(deadline))
            if callable(self.before):
                self.before(number, frame)
            return
        try:
            _close_all(time.monotonic() + _TERMINATION_SECONDS)
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            os._exit(128 + number)  # A container's first process is not ended by the default action.


def _disown_inherited() -> None:
    while _open:
        writer = _open.pop()
        writer.disown()
        # Never freed: pyarrow's destructor would write a footer into the file that the parent is writing.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(writer))
    _restore_handler()


atexit.register(_close_all)  # Early, so that the handlers of those who import us can still write.
at_fork(after_in_child=_disown_inherited)


@dataclass(frozen=True)
class LiveSettings:
    root: Location
    origin: Json
    options: WriteOptions
    max_file_seconds: float
    spool_home: str


@dataclass(frozen=True)
class RecordingStats:
    """One process's counts. Rows are buffered, in memory or on local disk, until they are committed."""

    buffered_rows: int = 0
    rows_written: int = 0
    files_written: int = 0
    retries: int = 0
    write_seconds: float = 0.0


class StepSource(Protocol):
    """Steps that the loop keeps in a cheaper form, for the spooling thread to collect."""

    rows: int
    """How many it has ever been given."""

    @property
    def full(self) -> bool: ...

    def take(self) -> Iterable[Episodes]: ...


@dataclass
class _Flush:
    segments: float = math.inf  # How many had been saved once everything before the flush was on disk.


class Background:
    """One process's part of a live writer. It starts no thread and makes no file until it is needed."""

    def __init__(self, settings: LiveSettings, schema: RowSchema | None) -> None:
        self.id = uuid.uuid4().hex[:20]
        self.pid = os.getpid()
        self.feed: StepSource | None = None
        self.alert = True
        """Whether a feed's loop must call `make_room` before its next step."""
        self.closing = False
        self.schema = schema
        """The dataset's columns, and those admitted since."""
        self._settings = settings
        self._spool = Spool.new(settings.spool_home, settings.root, self.id)
        self._writer: StagingWriter | None = None
        self._batches: collections.deque[Episodes] = collections.deque()
        self._requests: queue.SimpleQueue[_Flush | None] = queue.SimpleQueue()
        self._backlog: collections.deque[Segment] = collections.deque()
        self._arrivals: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._first_thread = threading.Lock()
        self._started = self._finished = self._closed = False
        self._store_error: BaseException | None = None
        self._spool_error: BaseException | None = None
        # Each of these has one thread that writes it.
        self._given_rows = self._saved_rows = self._saved = self._delivered = 0
        self._spool_seconds = 0.0
        self._sent = RecordingStats()

    @property
    def stats(self) -> RecordingStats:
        sent, given = self._sent, self._given_rows + (self.feed.rows if self.feed else 0)
        buffered, seconds = max(0, given - sent.rows_written), sent.write_seconds + self._spool_seconds
        return RecordingStats(buffered, sent.rows_written, sent.files_written, sent.retries, seconds)

    def put(self, batch: Episodes) -> None:
        if self.closing:
            self._refuse()
        self._start()
        self._batches.append(batch)  # Before any wait or error, so that these rows too reach the spool.
        self._given_rows += batch.num_steps
        self.make_room()

    def make_room(self) -> None:
        """Wait until more rows may be added, or raise why they may not."""
        if not self.closing:
            self._start()
            self._requests.put(None)
            self._wait(lambda: self._halted or not (self._memory_full or self._spool_full))
            self.alert = False
        if self._halted:
            self.alert = True
            self._refuse()

    def flush(self, deadline: float | None = None) -> None:
        if self._started and not self._closed:
            request = _Flush()
            self._requests.put(request)
            self._wait(
                lambda: self._failed or self._finished or self._delivered >= request.segments, deadline
            )
        if self._failed:
            self._refuse()

    def begin_closing(self) -> None:
        self.closing = self.alert = True
        self._requests.put(None)

    def close(self, deadline: float | None = None) -> None:
        if not self._closed:
            self._stop(deadline)
            self._closed = True
            if self._failed:
                self._refuse()

    def disown(self) -> None:
        """In a forked child, whose loop must notice that this belongs to the parent."""
        self.alert = True

    @property
    def _failed(self) -> bool:
        return self._store_error is not None or self._spool_error is not None

    @property
    def _halted(self) -> bool:
        return self.closing or self._failed

    @property
    def _memory_full(self) -> bool:
        batches = self._batches.copy()
        if len(batches) >= _MOST_BATCHES or sum(batch.nbytes for batch in batches) >= BUFFER_BYTES:
            return True
        return self.feed is not None and self.feed.full

    @property
    def _spool_full(self) -> bool:
        segments = self._backlog.copy()
        return (
            len(segments) >= BACKLOG_SEGMENTS or sum(segment.bytes for segment in segments) >= BACKLOG_BYTES
        )

    def _start(self) -> None:
        if not self._started:
            watch(self)
            threading.Thread(target=self._run, name="rollbeam-spool", daemon=True).start()
            self._wait(lambda: self._started)

    def _stop(self, deadline: float | None = None) -> None:
        self.begin_closing()
        if self._started:
            self._wait(lambda: self._finished, deadline)
            if not self._finished:
                raise StorageError("the store did not answer in time", self._kept, place=self._settings.root)
        forget(self)

    @staticmethod
    def _wait(ready: Callable[[], bool], deadline: float | None = None) -> None:
        pause = _POLL_SECONDS
        while not ready() and (deadline is None or time.monotonic() < deadline):
            time.sleep(pause)
            pause = min(1.2 * pause, 20 * _POLL_SECONDS)

    @property
    def _kept(self) -> str:
        return (
            f"{self._saved_rows - self._sent.rows_written} rows are kept in {self._spool.folder}, and the "
            "next recorder for this destination on this machine will publish them."
        )

    def _refuse(self) -> None:
        if not self._failed:
            raise UsageError(
                "the recorder is closed", "Make a new one to record more.", place=self._settings.root
            )
        self._stop()  # So that the message is true, and a new recorder can take the spool over.
        error = self._spool_error or self._store_error
        assert error is not None
        cause = (
            error
            if isinstance(error, RollbeamError)
            else RollbeamError(describe(error), place=self._settings.root)
        )
        parts = ["Recording has stopped."]
        if self._saved_rows > self._sent.rows_written:
            parts.append(self._kept)
        if self._spool_error is not None:
            lost = self.stats.buffered_rows + self._sent.rows_written - self._saved_rows
            parts.append(f"The last {lost} rows did not reach local disk and are lost.")
        raise (DataError if isinstance(error, DataError) else StorageError)(cause, " ".join(parts)) from error

    def _run(self) -> None:
        if not self._first_thread.acquire(blocking=False):  # An interrupted start was tried again.
            return
        self._started = True
        sender = threading.Thread(target=self._send, name="rollbeam-send", daemon=True)
        try:
            try:
                sender.start()
                self._fill_spool()
            finally:
                self._arrivals.put(False)
                if sender.is_alive():
                    sender.join()
                self._spool.release()
        except BaseException as error:
            self._spool_error = error
        finally:
            self._finished = self.alert = True

    def _fill_spool(self) -> None:
        interval = self._settings.max_file_seconds
        tick = min(0.25, max(interval / 20, _POLL_SECONDS))
        patience = interval - min(interval / 4, 3.0)  # Closing the file has to fit in the interval too.
        oldest = looked = time.monotonic()
        while True:
            try:
                request = self._requests.get(timeout=tick)
            except queue.Empty:
                request = None
            last = self.closing
            if self._writer is None or not self._writer.buffered_rows:
                oldest = looked
            looked = time.monotonic()
            try:
                with NO_FORK:
                    self._collect()
                    due = time.monotonic() - oldest >= patience
                    if self._writer is not None and (due or last or request or self._failed):
                        self._writer.finish()
            except BaseException as error:  # Told now: the sender may take long to finish.
                self._spool_error, self.alert = error, True
                return
            self._spool_seconds += time.monotonic() - looked
            if request is not None:
                request.segments = self._saved
            if last:
                return

    def _collect(self) -> None:
        for _ in range(len(self._batches)):
            self._add(self._batches.popleft())
        for batch in self.feed.take() if self.feed else ():
            self._add(batch)

    def _add(self, batch: Episodes) -> None:
        if self._writer is None:
            while not self._spool.claim():  # A recorder that was starting took it for abandoned.
                time.sleep(_POLL_SECONDS)
            self._writer = StagingWriter(
                self._spool.folder, self._settings.options, self.schema, on_file=self._save
            )
        self._writer.write(batch)
        # Running episodes that outgrow a file will be cut anyway, so they need not wait for their end.
        waiting, running = self._writer.waiting_rows, max(1, int((batch.endings == Ending.OPEN).sum()))
        policy = RollingPolicy.of(self._settings.options)
        if not policy.holds(waiting // running + 1, waiting * batch.nbytes / batch.num_steps) and waiting:
            self._writer.finish()

    def _save(self, receipt: Receipt) -> None:
        segment = self._spool.save(receipt, self._settings.origin)
        self._saved += 1
        self._saved_rows += segment.rows
        self._backlog.append(segment)
        self._arrivals.put(True)
        if self._spool_full:
            self.alert = True

    def _send(self) -> None:
        log = None
        while self._arrivals.get():
            if not (segments := [self._backlog.popleft() for _ in range(len(self._backlog))]):
                continue
            began, sent, failure = time.monotonic(), self._sent, None
            rows, files = sent.rows_written, sent.files_written
            try:
                log = log or CommitLog(self._settings.root)
                deliver(log, segments)
                rows += sum(segment.rows for segment in segments)
                files += sum(len(segment.receipt.files) for segment in segments)
            except BaseException as error:
                failure = error
            seconds = sent.write_seconds + time.monotonic() - began
            self._sent = RecordingStats(0, rows, files, retries_so_far(), seconds)
            if failure is not None:
                self._store_error, self.alert = failure, True
                self._requests.put(None)
                return
            self._delivered += len(segments)
