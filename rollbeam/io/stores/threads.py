"""Threads for storage calls, which may come as late as an exit handler."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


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
