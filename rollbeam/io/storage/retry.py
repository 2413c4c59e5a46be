"""Trying a storage call again after a failure that may pass."""

import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# The pauses add up to between 16 and 32 seconds, which outlasts a store's usual throttling.
MOST_ATTEMPTS = 10
FIRST_DELAY_SECONDS = 0.2
LONGEST_DELAY_SECONDS = 6.4
# Counted from the first failure, so that a long upload is not denied its second try.
GIVE_UP_SECONDS = 120.0
# An endpoint that has never answered is more likely mistyped than busy.
MOST_ATTEMPTS_TO_REACH = 5
# How long a store may stay silent before the attempt counts as failed.
TIMEOUT_SECONDS = 30.0
CONNECT_TIMEOUT_SECONDS = 5.0

_thread = threading.local()
# Not the shared generator: users seed that one, and forked workers would all pause alike.
_jitter = random.SystemRandom()


def retries_so_far() -> int:
    """How many storage calls the calling thread has made again, with those made for it by other threads."""
    return int(getattr(_thread, "retries", 0))


def count_retries(count: int) -> None:
    _thread.retries = retries_so_far() + count


def retrying(call: Callable[[], T], is_transient: Callable[[Exception], bool]) -> T:
    """The result of `call`, which must be safe to repeat. Raises its last error on giving up."""
    deadline, attempts, delay = None, 0, FIRST_DELAY_SECONDS
    while True:
        try:
            return call()
        except Exception as error:
            attempts += 1
            if deadline is None:
                deadline = time.monotonic() + GIVE_UP_SECONDS
            pause = min(delay, LONGEST_DELAY_SECONDS) * _jitter.uniform(0.5, 1)
            if attempts >= MOST_ATTEMPTS or time.monotonic() + pause > deadline or not is_transient(error):
                raise
        time.sleep(pause)
        delay *= 2
        count_retries(1)
