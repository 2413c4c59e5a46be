"""What a stream holds and remembers of one episode. Times are microseconds of event time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from rollbeam.episodes.gather import StepSet
from rollbeam.io.steps.events.dead_letters import DeadLetter

DAY = 86_400_000_000
# Steps can be compared for the first time, and are known to have come for the second, which is as long as
# Pub/Sub can keep a message.
COMPARED_FOR, REMEMBERED_FOR = DAY, 31 * DAY
PIECE_BYTES, PIECE_STEPS = 4 << 20, 4096
COMPARED_STEPS = 1 << 16
MOST_RUNS = 10_000
_DIGEST = np.dtype([("t", "<i8"), ("digest", "V8")])


class Arrival(NamedTuple):
    """An event that fits the stream's columns."""

    t: int
    ends: bool
    digest: bytes
    event: bytes


class Bag(Protocol):
    """Storage that can be added to without being read."""

    def add(self, value: Any) -> None: ...
    def read(self) -> Iterable[Any]: ...
    def clear(self) -> None: ...


@dataclass
class AssemblyState:
    """The small part of an episode's state in a stream, which every event reads."""

    accepted: StepSet = field(default_factory=StepSet)
    length: int | None = None
    sent_until: int = 0  # One past the highest step that went out.
    held_steps: int = 0
    held_bytes: int = 0
    latest: int = 0
    comparable: bool = False


class Assembly:
    """Takes an episode's events in any order, and lets each step out once, in lists sorted by step."""

    def __init__(self, eps_id: str, progress: AssemblyState, held: Bag, digests: Bag, timeout: int) -> None:
        self._id, self._held, self._digests, self._timeout = eps_id, held, digests, timeout
        self.progress = progress

    @property
    def due(self) -> int:
        """When `expire` next has something to do."""
        state = self.progress
        wait = 0 if state.held_steps else COMPARED_FOR if state.comparable else REMEMBERED_FOR
        return state.latest + self._timeout + wait

    def add(self, arrival: Arrival, time: int) -> Iterator[list[bytes] | DeadLetter]:
        state, t = self.progress, arrival.t
        if reason := self._objection(arrival):
            yield self._refused(arrival, reason)
            return
        if t in state.accepted:
            return
        if arrival.ends:
            state.length = t + 1
            if state.accepted.stop > state.length:
                yield from self._drop_after(t)
        state.accepted.add(t, t + 1)
        state.latest, state.comparable = max(state.latest, time), True
        self._digests.add(t.to_bytes(8, "little") + arrival.digest)
        self._hold(arrival)
        complete = state.accepted.unbroken and state.accepted.stop == state.length
        if complete or state.held_steps >= PIECE_STEPS or state.held_bytes >= PIECE_BYTES:
            yield self._release()

    def expire(self) -> list[bytes] | None:
        """Give up the held steps; or else the digests; or else, with None, all that is left."""
        if self.progress.held_steps:
            return self._release()
        if not self.progress.comparable:
            return None
        self._digests.clear()
        self.progress.comparable = False
        return []

    def _objection(self, arrival: Arrival) -> str | None:
        state, t = self.progress, arrival.t
        if state.length is not None and t >= state.length:
            return _after_end(state.length - 1)
        if t in state.accepted:
            digests = self._read_digests()
            found = digests["digest"][digests["t"] == t]
            if not len(found):
                return "this step came too long ago to compare the two. If it is a repeat, nothing is lost."
            if found[0].tobytes() != arrival.digest:
                return "another event for this step came first, and is kept. Give each episode its own id."
        elif arrival.ends and state.sent_until > t:
            return (
                f"it ends the episode, but step {state.sent_until - 1} has already gone out. "
                "Give each episode its own id."
            )
        elif len(state.accepted) >= MOST_RUNS and not state.accepted.overlaps(t - 1, t + 2):
            return f"the episode has {MOST_RUNS:,} gaps already. Count t in ones, and send steps in order."
        return None

    def _refused(self, arrival: Arrival, reason: str) -> DeadLetter:
        return DeadLetter(arrival.event, f"episode {self._id}, step {arrival.t}: {reason}")

    def _hold(self, arrival: Arrival) -> None:
        self._held.add(arrival)
        self.progress.held_steps += 1
        self.progress.held_bytes += len(arrival.event)

    def _take_held(self) -> list[Arrival]:
        held = sorted(self._held.read())
        self._held.clear()
        self.progress.held_steps = self.progress.held_bytes = 0
        return held

    def _drop_after(self, last: int) -> Iterator[DeadLetter]:
        self.progress.accepted.cut(last + 1)
        for arrival in self._take_held():
            if arrival.t > last:
                yield self._refused(arrival, _after_end(last))
            else:
                self._hold(arrival)

    def _release(self) -> list[bytes]:
        held = self._take_held()
        self.progress.sent_until = max(self.progress.sent_until, held[-1].t + 1)
        digests = self._read_digests()[-COMPARED_STEPS:]
        self._digests.clear()
        self._digests.add(digests.tobytes())
        return [arrival.event for arrival in held]

    def _read_digests(self) -> Any:
        return np.frombuffer(b"".join(self._digests.read()), _DIGEST)


def _after_end(last: int) -> str:
    return f"the episode ended at step {last}. Give each episode its own id."
