"""The `train` command and its live display."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from rollbeam.cli import options as opt
from rollbeam.cli.console import new_bars, show, stdout_to_stderr, tell
from rollbeam.cli.groups import with_group, write_options
from rollbeam.cli.options import argument, option

if TYPE_CHECKING:
    from rollbeam.io.write_options import WriteOptions
    from rollbeam.learning.metrics import Metrics

_LINE_SECONDS = 10.0


class _Display:
    """A bar on a terminal, and elsewhere a line now and then."""

    def __init__(self, total: int, done: int) -> None:
        self.bar = new_bars("{task.description}")
        self._task = self.bar.add_task("starting", total=total, completed=done)
        self._total, self._told = total, time.monotonic()

    def note(self, label: str, message: str) -> None:
        tell(label, message)

    def show(self, metrics: "Metrics") -> None:
        mean = "none yet" if metrics["return_mean"] is None else f"{metrics['return_mean']:.5g}"
        text = (
            f"{metrics['steps']:,} of {self._total:,} steps, {metrics['episodes']:,} episodes, return {mean}"
        )
        self.bar.update(self._task, completed=metrics["steps"], description=text, refresh=True)
        if self.bar.disable and time.monotonic() - self._told >= _LINE_SECONDS:
            tell("Training", text)
            self._told = time.monotonic()


@contextlib.contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """A scheduler's SIGTERM then saves a checkpoint, as Ctrl-C does."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield


@with_group("writing", write_options)
def train(
    *,
    env: Annotated[str, argument("ENV", "A Gymnasium id, or package.module:factory.")],
    steps: Annotated[int, option("--steps", "N", "Play N steps in all, or a little more.")],
    folder: Annotated[str, option("--checkpoints", "DIR", "Where policies go: a local path or a cloud URL.")],
    record: Annotated[str | None, option("--record", "DATASET", "Keep every step played here.")] = None,
    seed: Annotated[int | None, option("--seed", "S", "Without it, a fresh one is drawn.")] = None,
    settings: Annotated[
        list[str] | None, option("--set", "NAME=VALUE", "A hyperparameter, such as lstm=true or lr=3e-4.")
    ] = None,
    resume: Annotated[
        str | None, option("--resume", "CHECKPOINT", "Start from a checkpoint in another folder.")
    ] = None,
    checkpoint_every: Annotated[
        int | None, option("--checkpoint-every", "N", "Steps between checkpoints; a tenth of all by default.")
    ] = None,
    stop_return: Annotated[
        float | None, option("--stop-return", "R", "Stop once the last 100 episodes have this mean return.")
    ] = None,
    actors: Annotated[int, option("--actors", "N", "Processes that play.")] = 1,
    num_envs: Annotated[int | None, option("--num-envs", "K", "Environments that each actor steps.")] = None,
    env_kwargs: opt.EnvKwargs = None,
    actor_timeout: Annotated[
        float, option("--actor-timeout", "SECONDS", "Restart an actor that takes longer over one batch.")
    ] = 600,
    metrics_port: Annotated[
        int | None, option("--metrics-port", "PORT", "Serve Prometheus metrics on 127.0.0.1.")
    ] = None,
    writing: "WriteOptions",
    storage: opt.Storage = None,
    as_json: opt.AsJson = False,
) -> None:
    """Train a policy with IMPACT, and record it if asked.

    Run again with the same folder, it goes on from the newest checkpoint there.
    """
    from rollbeam.io.storage import Location
    from rollbeam.learning import training
    from rollbeam.learning.train_plan import TrainOptions, plan_training

    storage_options = opt.json_object(storage, "--storage-options")
    options = TrainOptions(
        env=env,
        steps=steps,
        folder=Location.of(folder, storage_options),
        env_kwargs=opt.json_object(env_kwargs, "--env-kwargs"),
        record=None if record is None else Location.of(record, storage_options),
        writing=writing,
        seed=seed,
        settings=opt.pairs(settings, "--set", "NAME=VALUE"),
        resume=None if resume is None else Location.of(resume, storage_options),
        checkpoint_every=checkpoint_every,
        stop_return=stop_return,
        actors=actors,
        num_envs=num_envs,
        actor_timeout=actor_timeout,
        metrics_port=metrics_port,
    )
    with stdout_to_stderr():
        plan = plan_training(options)
        if plan.start is not None:
            tell("Resuming", str(plan.start.policy))
        display = _Display(steps, plan.run.steps)
        with display.bar, _termination_as_interrupt():
            result = training.train(plan, display)
    show(result, as_json, _summary_text)


def _summary_text(result: dict[str, Any]) -> str:
    if not result["new_steps"]:
        return f"Nothing to do: {result['policy']} has had {result['steps']:,} steps. Raise --steps."
    lines = [
        f"Trained for {result['steps']:,} steps and {result['episodes']:,} episodes "
        f"in {result['seconds']:.0f} s, with seed {result['seed']}."
    ]
    if result["return_mean"] is not None:
        lines.append(f"Mean return of the latest episodes: {result['return_mean']:.5g}")
    lines.append(f"Policy: {result['policy']}, beside {len(result['checkpoints'])} checkpoints")
    if result["dataset"]:
        lines.append(f"Dataset: {result['dataset']}, with {result['new_steps']:,} new steps")
    return "\n".join(lines)
