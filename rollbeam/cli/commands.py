"""The commands. Each parses its options, calls the Python function of its name and prints the result."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import rollbeam
from rollbeam.cli import options as opt
from rollbeam.cli.options import Keywords, argument, option, read_options, with_group, write_options
from rollbeam.cli.output import show, working
from rollbeam.errors import Incomplete
from rollbeam.report.console import tell

POLICY_HELP = "random, a .json table, a .onnx, torch or SB3 file, an RLlib checkpoint or module:factory."
_To = Annotated[
    str,
    option("--to", "FORMAT", "transitions, rllib-rows, rllib-episodes, minari, d4rl, rlds, lerobot, jsonl."),
]
_Pack = Annotated[list[str] | None, option("--pack", "COLUMN", "For rllib-rows: write it as packed cells.")]
_Fps = Annotated[float | None, option("--fps", "N", "For lerobot: the steps in a second.")]
_COLUMNS = (
    "Or a column: choice:NAME has its action, prob:NAME its probability of the logged action, and "
    "column:NAME the logarithm."
)
_ESTIMATORS = "Keys such as wis,wpdis,wdr, or all or none. By default, those that need no network."
_CLUSTER = "Resample by this column. By default, by one with a usual name for a user, such as user_id."


@with_group("writing", write_options)
def record_keywords(
    *,
    env: Annotated[str, argument("ENV", "A Gymnasium id, or package.module:factory.")],
    dataset: Annotated[str, argument("DATASET", "A new or existing dataset: a local path or a cloud URL.")],
    episodes: Annotated[int | None, option("--episodes", "N", "Record exactly this many episodes.")] = None,
    steps: Annotated[
        int | None, option("--steps", "N", "Record whole episodes, N steps or a little more.")
    ] = None,
    policy: Annotated[str, option("--policy", "SPEC", POLICY_HELP)] = "random",
    seed: Annotated[
        int | None, option("--seed", "S", "Without it, a fresh one is drawn and printed.")
    ] = None,
    num_envs: Annotated[int | None, option("--num-envs", "K", "Environments to step together.")] = None,
    env_kwargs: opt.EnvKwargs = None,
    deterministic: Annotated[bool, option("--deterministic", None, "Take the most likely action.")] = False,
    infos: Annotated[bool, option("--infos", None, "Keep each step's info, as JSON.")] = False,
    to: _To = "transitions",
    pack: _Pack = None,
    fps: _Fps = None,
    format_options: opt.FormatOptions = None,
    writing: Keywords,
    storage: opt.Storage = None,
) -> Keywords:
    return dict(
        env=env,
        dataset=dataset,
        episodes=episodes,
        steps=steps,
        policy=policy,
        seed=seed,
        num_envs=num_envs,
        env_kwargs=opt.json_object(env_kwargs, "env_kwargs"),
        deterministic=deterministic,
        infos=infos,
        to=to,
        pack=pack or (),
        fps=fps,
        **writing,
        **opt.common(format_options, storage),
    )


@with_group("keywords", record_keywords)
def record(
    *, context: typer.Context, keywords: Keywords, workers: opt.Workers = 1, as_json: opt.AsJson = False
) -> None:
    """Play a policy and write its steps.

    Run again with the same arguments and seed, it adds only what is missing.
    """
    from rollbeam.report.summaries import export_summary_text

    with working():
        result = rollbeam.record(**keywords, workers=workers, beam_args=context.obj or ())
    show(result, as_json, export_summary_text)


@with_group("reading", read_options)
@with_group("writing", write_options)
def convert_keywords(
    *,
    sources: Annotated[list[str], argument("SOURCE", "Files or folders of logged episodes.")],
    destination: Annotated[str, argument("DESTINATION", "A new or existing dataset.")],
    reading: Keywords,
    min_age: Annotated[
        str, option("--min-age", "AGE", "Leave younger files for the next run, such as 10m.")
    ] = "0",
    idle_timeout: Annotated[
        str | None, option("--idle-timeout", "AGE", "Close open episodes that have had no step for so long.")
    ] = None,
    replace: Annotated[
        bool, option("--replace", None, "Take a corrected file in the place of its earlier rows.")
    ] = False,
    transform: Annotated[
        str | None,
        option("--transform", "MODULE:FUNCTION", "A function that changes each batch of episodes."),
    ] = None,
    stepwise: Annotated[
        bool, option("--stepwise", None, "That function treats each step alone, so episodes may be cut.")
    ] = False,
    drop: Annotated[
        list[str] | None, option("--drop", "COLUMN", "Leave out a column, or a member like obs.camera.")
    ] = None,
    to: _To = "transitions",
    pack: _Pack = None,
    fps: _Fps = None,
    format_options: opt.FormatOptions = None,
    writing: Keywords,
    storage: opt.Storage = None,
) -> Keywords:
    own: Keywords = {
        "sources": sources,
        "destination": destination,
        "min_age": min_age,
        "to": to,
        "pack": pack or (),
        "fps": fps,
    }
    own |= {"idle_timeout": idle_timeout, "replace": replace}
    own |= {"transform": transform, "stepwise": stepwise, "drop": drop or ()}
    return own | reading | writing | opt.common(format_options, storage)


@with_group("keywords", convert_keywords)
def convert(
    *, context: typer.Context, keywords: Keywords, workers: opt.Workers = 1, as_json: opt.AsJson = False
) -> None:
    """Turn logged episodes into a dataset.

    Run again, it converts only the steps that are new.
    """
    from rollbeam.report.summaries import export_summary_text

    try:
        with working():
            result = rollbeam.convert(**keywords, workers=workers, beam_args=context.obj or ())
    except Incomplete as error:
        if keywords["to"] == "transitions":  # An export is whole, or is not made.
            show(error.summary, as_json, export_summary_text)
        raise
    show(result, as_json, export_summary_text)


@with_group("reading", read_options)
def evaluate_keywords(
    *,
    data: Annotated[str, argument("DATA", "A dataset, or anything that convert reads.")],
    policies: Annotated[
        list[str], option("--policy", "SPEC", f"{POLICY_HELP} {_COLUMNS} Repeat it for several.")
    ],
    action_names: Annotated[
        str | None, option("--action-names", "A,B,...", "The actions, in the order of a policy's outputs.")
    ] = None,
    gamma: Annotated[float, option("--gamma", "G", "The discount.")] = 1.0,
    estimators: Annotated[str | None, option("--estimators", "LIST", _ESTIMATORS)] = None,
    truncation: Annotated[
        str, option("--truncation", "end|bootstrap", "Stop the return there, or add a model's value.")
    ] = "end",
    clip_weights: Annotated[
        float | None, option("--clip-weights", "W", "The most that a weight counts for.")
    ] = None,
    return_range: Annotated[
        str | None, option("--return-range", "LOW,HIGH", "The returns possible, even if never logged.")
    ] = None,
    q_column: Annotated[
        list[str] | None, option("--q-column", "C", "A model's value of the logged action; one per policy.")
    ] = None,
    v_column: Annotated[
        list[str] | None, option("--v-column", "C", "Its mean value under the policy.")
    ] = None,
    next_v_column: Annotated[
        list[str] | None, option("--next-v-column", "C", "The same at new_obs, to bootstrap with.")
    ] = None,
    fqe: Annotated[str | None, option("--fqe", "auto|tabular|neural", "The kind of model to fit.")] = None,
    fqe_updates: Annotated[
        int | None, option("--fqe-updates", "N", "Gradient steps for a neural model.")
    ] = None,
    fit_behaviour: Annotated[
        bool, option("--fit-behaviour", None, "Estimate action_logp by cloning the logged actions.")
    ] = False,
    logging_policies: Annotated[
        list[str] | None,
        option("--logging-policy", "SPEC", "A policy that made the log. Repeat it for several."),
    ] = None,
    cluster: Annotated[str | None, option("--cluster", "COLUMN|none", _CLUSTER)] = None,
    seed: Annotated[int, option("--seed", "S", "Decides the bootstrap's resamples, and the fits.")] = 0,
    output: Annotated[
        str | None, option("--output", "FILE.json", "Save the result, in any store. {time} means now.")
    ] = None,
    report: Annotated[
        str | None, option("--report", "FILE.html", "Save a page with charts. {time} means now.")
    ] = None,
    reading: Keywords,
    format_options: opt.FormatOptions = None,
    storage: opt.Storage = None,
) -> Keywords:
    own = {name: value for name, value in locals().items() if name not in ("reading", "storage")}
    return own | reading | opt.common(format_options, storage)


@with_group("keywords", evaluate_keywords)
def evaluate(
    *, context: typer.Context, keywords: Keywords, workers: opt.Workers = 1, as_json: opt.AsJson = False
) -> None:
    """Estimate policies' returns from logged episodes."""
    from rich.console import Console

    from rollbeam.report.evaluation import render_evaluation

    with working():
        result = rollbeam.evaluate(**keywords, workers=workers, beam_args=context.obj or ())
    if as_json or "policies" not in result:
        for policy in result.get("policies", ()):
            for warning in policy["warnings"]:
                tell("Warning", f"{policy['name']}: {warning}")
        show(result, as_json, str)
    else:
        Console().print(render_evaluation(result))


@with_group("reading", read_options)
def inspect(
    *,
    data: Annotated[str, argument("DATA", "A dataset, or anything that convert reads.")],
    by: Annotated[
        str | None, option("--by", "COLUMN", "Break the episodes down by a tag or other column.")
    ] = None,
    report: Annotated[
        str | None, option("--report", "FILE.html", "Also write a page with charts and an episode player.")
    ] = None,
    reading: Keywords,
    format_options: opt.FormatOptions = None,
    storage: opt.Storage = None,
    as_json: opt.AsJson = False,
) -> None:
    """Count and describe episodes."""
    from rollbeam.report.inspection import inspection_text

    with working():
        result = rollbeam.inspect(
            data, by=by, report=report, **reading, **opt.common(format_options, storage)
        )
    show(result, as_json, inspection_text)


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
