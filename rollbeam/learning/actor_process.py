"""An actor: a process without torch that gets a model, plays one fragment, and sends that back."""

import contextlib
import pickle
import signal
import socket
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from rollbeam.acting.actor import Actor
from rollbeam.acting.environments import EnvFacts
from rollbeam.acting.game import EnvironmentLoop, open_stepper
from rollbeam.acting.identity import digest, name_of
from rollbeam.acting.onnx_files import OwnModel
from rollbeam.acting.onnx_policy import OnnxPolicy
from rollbeam.acting.policy_options import PolicyOptions
from rollbeam.acting.quotas import Endless
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.step_buffer import StepBuffer
from rollbeam.errors import RollbeamError, describe
from rollbeam.io.processes import Spawner, exit_with_parent
from rollbeam.learning.channel import Channel

MAX_FRAGMENT_BYTES = 256 << 20
_PLAYED, _FAILED = b"P", b"F"
_STOP_SECONDS = 5.0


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
