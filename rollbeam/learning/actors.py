"""The actor processes, which play without torch, and the threads that hand them weights and collect steps."""

import contextlib
import itertools
import pickle
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

import cloudpickle
import numpy as np

from rollbeam.acting.env_loop import Actor, Endless, EnvironmentLoop, open_stepper
from rollbeam.acting.environments import EnvFacts
from rollbeam.acting.identity import digest, name_of
from rollbeam.acting.policies.base import PolicyOptions
from rollbeam.acting.policies.onnx import OnnxPolicy, OwnModel
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.step_buffer import StepBuffer
from rollbeam.errors import RollbeamError, describe, option
from rollbeam.io.concurrency import Spawner, exit_with_parent

_LENGTH = struct.Struct("<Q")
_CHECK_SECONDS = 0.25
MAX_FRAGMENT_BYTES = 256 << 20
_PLAYED, _FAILED = b"P", b"F"
_STOP_SECONDS = 5.0
# In a row, with no fragment between them.
MOST_LOSSES = 3
_LAST_FRAGMENT_SECONDS = 10.0


class Channel:
    """Messages between the learner and an actor process, over a socket.

    `may_wait` is asked whenever the peer has been silent for a moment. A closed socket is not enough of a
    sign: a child that the environment forked can hold it open.
    """

    def __init__(self, connection: socket.socket, may_wait: Callable[[], bool]) -> None:
        connection.settimeout(_CHECK_SECONDS)
        self._connection, self._may_wait = connection, may_wait

    def send(self, message: bytes) -> None:
        """Raises ConnectionError if the peer is gone or `may_wait` says no. So does `receive`."""
        self._transfer(self._connection.send, memoryview(_LENGTH.pack(len(message)) + message))

    def receive(self) -> bytes:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return self._read(length)

    def close(self) -> None:
        self._connection.close()

    def _read(self, length: int) -> bytes:
        data = bytearray(length)
        self._transfer(self._connection.recv_into, memoryview(data))
        return bytes(data)

    def _transfer(self, move: Callable[[memoryview], int], left: memoryview) -> None:
        while len(left):
            try:
                moved = move(left)
            except TimeoutError:
                if self._may_wait():
                    continue
                moved = 0
            if not moved:
                raise ConnectionError("the other process is gone")
            left = left[moved:]


@dataclass(frozen=True)
class ActorPlan:
    """The environment and seeds that the actors play.

    Each start of an actor is a work item, with ids and seeds as `record` gives them.
    """

    env: EnvFacts
    env_kwargs: Mapping[str, Any]
    slots: int
    batch_steps: int
    key: str
    first_seed: int


class ActorLost(Exception):
    """The process died or fell silent. The message says which."""


class ActorProcess:
    """The learner's end. The process starts at once, and exits when this end closes or its parent dies."""

    def __init__(self, plan: ActorPlan, item: int, timeout: float, abandon: threading.Event) -> None:
        ours, theirs = socket.socketpair()
        # Not a daemon, which could not start the children of an asynchronous vector environment.
        self._process = Spawner().Process(target=_serve, args=(cloudpickle.dumps(plan), item, theirs))
        with theirs:
            self._process.start()
        self._timeout, self._deadline, self._abandon = timeout, 0.0, abandon
        self._channel = Channel(ours, self._may_wait)

    def play(self, model: bytes) -> Episodes:
        """Raises ActorLost, or RollbeamError if the environment failed."""
        self._deadline = time.monotonic() + self._timeout
        try:
            self._channel.send(model)
            reply = self._channel.receive()
        except ConnectionError:
            self._process.join(1.0)  # Its socket closes a moment before its status is known.
            code = self._process.exitcode
            self._process.kill()
            if code is None:
                raise ActorLost(f"gave no steps for {self._timeout:g} s") from None
            raise ActorLost(
                f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            ) from None
        if reply.startswith(_FAILED):
            raise RollbeamError(reply[1:].decode())
        return Episodes.from_bytes(reply[1:])

    def close(self) -> None:
        self._channel.close()
        self._process.join(_STOP_SECONDS)
        self._process.kill()
        self._process.join(_STOP_SECONDS)

    def _may_wait(self) -> bool:
        return self._process.is_alive() and time.monotonic() < self._deadline and not self._abandon.is_set()


def _serve(pickled: bytes, item: int, connection: socket.socket) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the learner's to handle.
    exit_with_parent()
    plan, channel = pickle.loads(pickled), Channel(connection, lambda: True)
    with contextlib.suppress(ConnectionError):
        try:
            _play(plan, item, channel)
        except RollbeamError as error:
            channel.send(_FAILED + str(error).encode(errors="replace"))
        except ConnectionError:
            raise
        except Exception as error:
            message = f"environment {name_of(plan.env.source)}: its actor failed ({describe(error)})."
            channel.send(_FAILED + message.encode(errors="replace"))


def _play(plan: ActorPlan, item: int, channel: Channel) -> None:
    spec, seed = plan.env.spec, plan.first_seed + item * plan.slots
    stepper = open_stepper(plan.env.maker(plan.env_kwargs), plan.env, plan.slots, seed, infos=False)
    with contextlib.closing(stepper):
        model = OwnModel(channel.receive())
        policy = OnnxPolicy("in training", spec.observation, spec.action, PolicyOptions(), model)
        actor = Actor(policy, plan.slots, np.random.default_rng(int(digest("actions", seed), 16)), False)
        buffer = StepBuffer(spec, plan.slots, f"{plan.key[:12]}-{item}-", MAX_FRAGMENT_BYTES)
        loop = EnvironmentLoop(plan.env, plan.env_kwargs, stepper, actor, buffer, Endless(plan.slots))
        for fragment in loop.batches(plan.batch_steps):
            channel.send(_PLAYED + fragment.to_bytes())
            policy.use_weights_of(OwnModel(channel.receive()))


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
