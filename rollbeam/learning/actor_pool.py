"""Keeping actors at play: a thread for each hands it the newest weights and takes in what it played."""

import itertools
import threading
from collections.abc import Callable
from typing import Protocol, Self

from rollbeam.episodes.batch import Episodes
from rollbeam.errors import RollbeamError, option
from rollbeam.learning.actor_process import ActorLost, ActorPlan, ActorProcess

# In a row, with no fragment between them.
MOST_LOSSES = 3
_LAST_FRAGMENT_SECONDS = 10.0


class Consumer(Protocol):
    """The learner, as the pool sees it. Its methods are called from the actors' threads."""

    def wants_more(self) -> bool: ...

    def model(self) -> bytes: ...

    def new_intake(self) -> Callable[[Episodes], None]:
        """What takes the fragments of one actor process, in order."""

    def no_more(self) -> None:
        """Every actor has stopped, or one has failed."""


class ActorPool:
    """The processes start when the pool is made, so that they load while the learner does."""

    def __init__(self, plan: ActorPlan, size: int, timeout: float) -> None:
        self.losses: list[str] = []
        self.failure: BaseException | None = None
        self._plan, self._timeout, self._items = plan, timeout, itertools.count()
        self._stopping, self._abandon, self._lock = threading.Event(), threading.Event(), threading.Lock()
        self._threads: list[threading.Thread] = []
        self._running = size
        self._processes = [self._new_process() for _ in range(size)]

    def start(self, consumer: Consumer) -> None:
        for position in range(len(self._processes)):
            self._threads.append(threading.Thread(target=self._run, args=(position, consumer), daemon=True))
            self._threads[-1].start()

    def stop(self) -> None:
        """Take in the fragments under way, unless they are very slow, and end the processes."""
        self._stopping.set()
        patience = threading.Timer(_LAST_FRAGMENT_SECONDS, self._abandon.set)
        patience.start()
        try:
            for thread in self._threads:
                thread.join()
        finally:
            patience.cancel()
            self._abandon.set()
            for process in self._processes:
                process.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _new_process(self) -> ActorProcess:
        with self._lock:
            return ActorProcess(self._plan, next(self._items), self._timeout, self._abandon)

    def _run(self, position: int, consumer: Consumer) -> None:
        try:
            self._feed(position, consumer)
        except BaseException as error:
            self.failure = self.failure or error
            self._stopping.set()
        with self._lock:
            self._running -= 1
            if self.failure or not self._running:
                consumer.no_more()

    def _feed(self, position: int, consumer: Consumer) -> None:
        take, losses = consumer.new_intake(), 0
        while not self._stopping.is_set() and consumer.wants_more():
            try:
                played = self._processes[position].play(consumer.model())
            except ActorLost as lost:
                if self._stopping.is_set():
                    return
                if (losses := losses + 1) == MOST_LOSSES:
                    raise RollbeamError(
                        f"actor {position} was lost {losses} times in a row, and last it {lost}",
                        "Check that the environment runs under `rollbeam record`, or raise "
                        f"{option('actor_timeout')}.",
                    ) from None
                self.losses.append(f"actor {position} {lost}")
                self._processes[position].close()
                self._processes[position], take = self._new_process(), consumer.new_intake()
            else:
                take(played)
                losses = 0
