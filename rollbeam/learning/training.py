"""The training loop: actors play, every step is recorded, and the learner trains on it through a buffer."""

import collections
import contextlib
import functools
import os
import random
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from rollbeam.episodes.batch import Episodes
from rollbeam.errors import RollbeamError
from rollbeam.learning import checkpoints
from rollbeam.learning.actors import ActorPool
from rollbeam.learning.metrics import Metrics, MetricsLog, finite, prometheus_endpoint
from rollbeam.learning.plan import TrainPlan, learner_threads
from rollbeam.recording.live_writer import LiveWriter

if TYPE_CHECKING:
    from rollbeam.learning.impact import Fragment, FragmentReader, Learner


Batch = TypeVar("Batch")
RECENT_EPISODES = 100
_LOG_SECONDS = 1.0
_CHECKPOINTS = 10


@dataclass
class BufferStats:
    """Counts since the start. The seconds include waiting."""

    batches: int = 0  # Held now.
    added_steps: int = 0
    sampled_steps: int = 0
    dropped_steps: int = 0  # A batch's steps, once for each use that it lost.
    add_seconds: float = 0.0
    sample_seconds: float = 0.0


@dataclass
class _Held(Generic[Batch]):
    batch: Batch
    steps: int
    uses_left: int


class CircularBuffer(Generic[Batch]):
    """Holds up to `capacity` batches and gives each out at most `uses` times. Any thread may call it."""

    def __init__(self, capacity: int, uses: int, seed: int = 0) -> None:
        if capacity < 1 or uses < 1:
            raise ValueError(f"a buffer needs a capacity and uses of 1 or more, not {capacity} and {uses}.")
        self._capacity, self._uses, self._random = capacity, uses, random.Random(seed)
        self._held: list[_Held[Batch]] = []
        self._changed = threading.Condition()
        self._closed = False
        self._stats = BufferStats()

    @property
    def stats(self) -> BufferStats:
        with self._changed:
            return replace(self._stats, batches=len(self._held))

    def add(self, batch: Batch, steps: int, *, wait: bool = False) -> None:
        """A full buffer drops its oldest batch, or with `wait` blocks until one is used up or it closes."""
        started = time.perf_counter()
        with self._changed:
            if wait:
                self._changed.wait_for(lambda: len(self._held) < self._capacity or self._closed)
            if len(self._held) == self._capacity:
                oldest = self._held.pop(0)
                self._stats.dropped_steps += oldest.steps * oldest.uses_left
            self._held.append(_Held(batch, steps, self._uses))
            self._stats.added_steps += steps
            self._stats.add_seconds += time.perf_counter() - started
            self._changed.notify_all()

    def sample(self) -> Batch | None:
        """One of the batches held, each as likely. Blocks while there is none; None once closed and empty."""
        started = time.perf_counter()
        with self._changed:
            self._changed.wait_for(lambda: self._held or self._closed)
            if not self._held:
                return None
            position = self._random.randrange(len(self._held))
            held = self._held[position]
            held.uses_left -= 1
            if not held.uses_left:
                del self._held[position]
                self._changed.notify_all()
            self._stats.sampled_steps += held.steps
            self._stats.sample_seconds += time.perf_counter() - started
            return held.batch

    def close(self) -> None:
        """From now on nobody waits. What is held can still be sampled."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()


class Watcher(Protocol):
    def note(self, label: str, message: str) -> None: ...

    def show(self, metrics: Metrics) -> None: ...


def train(plan: TrainPlan, watcher: Watcher) -> dict[str, Any]:
    """Run the planned training, and return its summary.

    Whatever ends the run, the steps taken in so far are committed and the weights are saved.
    """
    options, started = plan.options, time.monotonic()
    with contextlib.ExitStack() as stack:
        writer = None
        if options.record is not None:
            writer = stack.enter_context(LiveWriter.at(options.record, plan.origin(), options.writing))
        actors = options.actors if plan.run.steps < options.steps else 0
        pool = stack.enter_context(ActorPool(plan.actors, actors, options.actor_timeout))
        learner = _learner(plan)
        log = MetricsLog(options.folder, plan.run.steps if plan.starts_in_folder else 0)
        stack.callback(log.close)
        run = _Run(plan, learner, pool, writer, log, watcher, started)
        if options.metrics_port is not None:
            watcher.note(
                "Metrics", stack.enter_context(prometheus_endpoint(options.metrics_port, run.metrics))
            )
        run.learn()
    return run.summary()


def _learner(plan: TrainPlan) -> "Learner":
    # Imported only now, so that it overlaps the actors' start.
    os.environ.setdefault("OMP_NUM_THREADS", str(learner_threads(plan.options.actors)))
    from rollbeam.learning.impact import Learner

    learner = Learner(plan.actors.env.spec, plan.settings, plan.run.seed)
    if plan.start is not None:
        try:
            learner.restore(plan.start.arrays)
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise checkpoints.damaged(plan.start.policy, error) from error
        if plan.settings.texts()["kl_coeff"] != plan.start.run.settings["kl_coeff"]:
            learner.kl.coefficient = plan.settings.kl_coeff
    return learner


class _Run:
    """The learner's loop, and the pool's consumer."""

    def __init__(
        self,
        plan: TrainPlan,
        learner: "Learner",
        pool: ActorPool,
        writer: LiveWriter | None,
        log: MetricsLog,
        watcher: Watcher,
        started: float,
    ) -> None:
        self._plan, self._learner, self._pool, self._writer = plan, learner, pool, writer
        self._log, self._watcher, self._started = log, watcher, started
        settings = plan.settings
        self._buffer: CircularBuffer[Fragment] = CircularBuffer(
            settings.buffer_batches, settings.batch_uses, plan.run.seed
        )
        self._lock = threading.RLock()  # Over the writer and the counts, which must agree.
        self._steps, self._episodes = plan.run.steps, plan.run.episodes
        self._recent: collections.deque[tuple[float, int]] = collections.deque(maxlen=RECENT_EPISODES)
        self._reached_goal = False
        self._losses: dict[str, float] = {}
        self._saved_at = plan.run.steps if plan.starts_in_folder else None

    def learn(self) -> None:
        options = self._plan.options
        self._checkpoint()
        if self.wants_more():
            self._pool.start(self)
            try:
                self._update_until_done(options.checkpoint_every or max(1, options.steps // _CHECKPOINTS))
            except BaseException:
                with contextlib.suppress(RollbeamError):  # The first failure is the one to report.
                    self._finish()
                raise
            self._finish()
        (options.folder / checkpoints.FINAL).write_bytes(self._learner.model())

    def _update_until_done(self, checkpoint_every: int) -> None:
        logged = time.monotonic()
        while not self._reached_goal and (batch := self._buffer.sample()) is not None:
            if self._pool.failure:
                break
            self._losses = self._learner.update(batch, self._steps)
            if self._steps // checkpoint_every > (self._saved_at or 0) // checkpoint_every:
                self._checkpoint(more_to_learn=True)
            if time.monotonic() - logged >= _LOG_SECONDS:
                self._report()
                logged = time.monotonic()
        if self._pool.failure:
            raise self._pool.failure

    def _finish(self) -> None:
        self._buffer.close()
        self._pool.stop()
        self._checkpoint()
        if self._pool.failure:
            raise self._pool.failure

    def _checkpoint(self, *, more_to_learn: bool = False) -> None:
        with self._lock:
            # The last step's name is kept for the weights that the run ends with.
            if self._steps == self._saved_at or (more_to_learn and not self.wants_more()):
                return
            run = replace(self._plan.run, steps=self._steps, episodes=self._episodes, seconds=self._seconds())
            try:
                if self._writer:
                    self._writer.flush()  # So that a resumed run's dataset has every step counted here.
            finally:
                checkpoints.save(self._plan.options.folder, run, self.model(), self._learner.arrays())
                self._saved_at = run.steps
            if run.steps > self._plan.run.steps:
                self._report()
        self._log.publish()

    def _report(self) -> None:
        metrics = self.metrics()
        self._log.append(metrics)
        self._watcher.show(metrics)

    def _seconds(self) -> float:
        return self._plan.run.seconds + time.monotonic() - self._started

    def wants_more(self) -> bool:
        return self._steps < self._plan.options.steps and not self._reached_goal

    def model(self) -> bytes:
        return self._learner.model()

    def new_intake(self) -> Callable[[Episodes], None]:
        from rollbeam.learning.impact import FragmentReader

        return functools.partial(self._take, FragmentReader(self._learner.features, self._learner.actions))

    def no_more(self) -> None:
        self._buffer.close()

    def _take(self, reader: "FragmentReader", played: Episodes) -> None:
        returns, lengths = reader.finished(played)
        with self._lock:
            if self._writer:
                self._writer.write(played)
            self._steps, self._episodes = self._steps + played.num_steps, self._episodes + len(returns)
            self._recent.extend(zip(returns.tolist(), lengths.tolist(), strict=True))
            fragment, goal = reader.fragment(played), self._plan.options.stop_return
            if goal is not None and len(self._recent) == RECENT_EPISODES:
                self._reached_goal |= statistics.fmean(total for total, _ in self._recent) >= goal
        self._buffer.add(fragment, fragment.steps, wait=self._plan.settings.pace_actors)

    def metrics(self) -> Metrics:
        recent = self._recent.copy()
        own: dict[str, float | None] = {
            "seconds": self._seconds(),
            "steps": self._steps,
            "episodes": self._episodes,
            "updates": self._learner.updates,
            "return_mean": sum(total for total, _ in recent) / len(recent) if recent else None,
            "length_mean": sum(length for _, length in recent) / len(recent) if recent else None,
            "non_finite_gradients": self._learner.non_finite_gradients,
            "actor_restarts": len(self._pool.losses),
        }
        own |= {f"buffer_{name}": value for name, value in asdict(self._buffer.stats).items()}
        if self._writer:
            own |= {f"writer_{name}": value for name, value in asdict(self._writer.stats).items()}
        return finite(own | self._losses)

    def summary(self) -> dict[str, Any]:
        options, metrics = self._plan.options, self.metrics()
        warnings = []
        if losses := self._pool.losses:
            warnings.append(
                f"Actors were restarted {len(losses)} time(s); the last time, {losses[-1]}. Each lost the "
                "fragment that it was playing, and its episodes stay open."
            )
        if skipped := metrics["non_finite_gradients"]:
            warnings.append(f"{skipped} gradient(s) were not finite and were dropped. Try a lower lr.")
        return {
            "seed": self._plan.run.seed,
            "new_steps": self._steps - self._plan.run.steps,
            **{name: metrics[name] for name in ("steps", "episodes", "updates", "seconds", "return_mean")},
            "policy": str(options.folder / checkpoints.FINAL),
            "checkpoints": [str(policy) for policy in checkpoints.policies_in(options.folder)],
            "dataset": options.record and str(options.record),
            "warnings": warnings,
        }
