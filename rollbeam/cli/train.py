"""The `train` command."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Annotated, Any

import rollbeam
from rollbeam.cli import options as opt
from rollbeam.cli.groups import Keywords, with_group, write_options
from rollbeam.cli.options import argument, option
from rollbeam.cli.output import show, working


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
    writing: Keywords,
    storage: opt.Storage = None,
    as_json: opt.AsJson = False,
) -> None:
    """Train a policy with IMPACT, and record it if asked.

    Run again with the same folder, it goes on from the newest checkpoint there.
    """
    with working(), _termination_as_interrupt():
        result = rollbeam.train(
            env,
            steps=steps,
            checkpoints=folder,
            record=record,
            seed=seed,
            settings=opt.pairs(settings, "settings", "NAME=VALUE"),
            resume=resume,
            checkpoint_every=checkpoint_every,
            stop_return=stop_return,
            actors=actors,
            num_envs=num_envs,
            env_kwargs=opt.json_object(env_kwargs, "env_kwargs"),
            actor_timeout=actor_timeout,
            metrics_port=metrics_port,
            storage_options=opt.json_object(storage, "storage_options"),
            **writing,
        )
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
