"""`rollbeam.train`: train a policy with IMPACT, and record it if asked."""

import time
from collections.abc import Mapping
from typing import Any

from rollbeam.acting.environments import EnvLike, env_source
from rollbeam.errors import as_dict
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.storage.location import Location, PathLike, StorageOptions
from rollbeam.learning import training
from rollbeam.learning.metrics import Metrics
from rollbeam.learning.plan import TrainOptions, plan_training
from rollbeam.pipelines.options import write_options
from rollbeam.report.console import Progress, log_warnings, tell

_LINE_SECONDS = 10.0


def train(
    env: EnvLike,
    *,
    steps: int,
    checkpoints: PathLike,
    record: PathLike | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: PathLike | None = None,
    checkpoint_every: int | None = None,
    stop_return: float | None = None,
    actors: int = 1,
    num_envs: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    actor_timeout: float = 600,
    metrics_port: int | None = None,
    max_rows_per_file: int | None = None,
    max_file_size: int | str | None = None,
    compress: Mapping[str, str] | None = None,
    layout: str = "full",
    images: str = "auto",
    tags: Mapping[str, str] | None = None,
    storage_options: StorageOptions = None,
) -> Json:
    """Train a policy with IMPACT.

    Called again with the same folder, it goes on from the newest checkpoint there. The arguments from
    `max_rows_per_file` on are those of `rollbeam.write`, and apply to `record`.

    Args:
        env: An environment, as for `rollbeam.record`.
        steps: Play this many steps in all, or a little more.
        checkpoints: The folder for the policies, local or in a cloud store.
        record: A dataset that is to keep every step played.
        seed: Without one, a fresh seed is drawn.
        settings: Hyperparameters (docs/training.md), such as `{"lstm": True, "lr": 3e-4}`.
        resume: A checkpoint in another folder to start from.
        checkpoint_every: The steps between checkpoints. By default, a tenth of all.
        stop_return: Stop once the last 100 episodes have this mean return.
        actors: How many processes play.
        num_envs: How many environments each actor steps together.
        env_kwargs: For `gymnasium.make` or the factory.
        actor_timeout: Restart an actor that takes more seconds than this over one batch.
        metrics_port: Serve Prometheus metrics on this port of 127.0.0.1.

    Returns:
        What `rollbeam train --json` prints. `policy` is the newest checkpoint.
    """
    options = TrainOptions(
        env=env_source(env, env_kwargs),
        steps=steps,
        folder=Location.of(checkpoints, storage_options),
        env_kwargs=as_dict(env_kwargs, "env_kwargs"),
        record=None if record is None else Location.of(record, storage_options),
        writing=write_options(locals()),
        seed=seed,
        settings={name: str(value) for name, value in as_dict(settings, "settings").items()},
        resume=None if resume is None else Location.of(resume, storage_options),
        checkpoint_every=checkpoint_every,
        stop_return=stop_return,
        actors=actors,
        num_envs=num_envs,
        actor_timeout=actor_timeout,
        metrics_port=metrics_port,
    )
    plan = plan_training(options)
    if plan.start is not None:
        tell("Resuming", str(plan.start.policy))
    with Progress() as progress:
        result = training.train(plan, _Watcher(progress, steps, plan.run.steps))
    return log_warnings(result)


class _Watcher:
    """Shows training as a bar or, where there is none, as a line now and then."""

    def __init__(self, progress: Progress, total: int, done: int) -> None:
        self._progress, self._total, self._done, self._translated_errors = (
            progress,
            total,
            done,
            time.monotonic(),
        )
        progress.begin("steps", total, lambda: self._done)

    def note(self, label: str, message: str) -> None:
        tell(label, message)

    def show(self, metrics: Metrics) -> None:
        mean = "none yet" if metrics["return_mean"] is None else f"{metrics['return_mean']:.5g}"
        self._done, self._progress.unit = (
            int(metrics["steps"] or 0),
            f"steps, {metrics['episodes']:,} episodes, return {mean}",
        )
        if not self._progress.is_shown and time.monotonic() - self._translated_errors >= _LINE_SECONDS:
            tell("Training", self._progress.text)
            self._translated_errors = time.monotonic()
