"""Threads for storage calls, which may come as late as an exit handler."""

import collections
import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from rollbeam.io import retry

T = TypeVar("T")
Item = TypeVar("Item")

# At 50 ms a request, this stays below the 1,000 writes a second that a new GCS bucket takes.
CALLS_AT_ONCE = 32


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
