"""The `record` and `convert` commands. Each imports as it runs, so that `--help` is quick."""

from typing import Annotated

import typer

import rollbeam
from rollbeam.cli import options as opt
from rollbeam.cli.groups import Keywords, read_options, with_group, write_options
from rollbeam.cli.options import argument, option
from rollbeam.cli.output import show, working

POLICY_HELP = "random, a .json table, a .onnx, torch or SB3 file, an RLlib checkpoint or module:factory."
_To = Annotated[
    str,
    option("--to", "FORMAT", "transitions, or a snapshot: rllib-rows, rllib-episodes, minari, d4rl, jsonl."),
]
_Pack = Annotated[list[str] | None, option("--pack", "COLUMN", "For rllib-rows: write it as packed cells.")]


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
    from rollbeam.report.exports import export_summary_text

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
    to: _To = "transitions",
    pack: _Pack = None,
    format_options: opt.FormatOptions = None,
    writing: Keywords,
    storage: opt.Storage = None,
) -> Keywords:
    own = {"sources": sources, "destination": destination, "min_age": min_age, "to": to, "pack": pack or ()}
    return own | reading | writing | opt.common(format_options, storage)


@with_group("keywords", convert_keywords)
def convert(
    *, context: typer.Context, keywords: Keywords, workers: opt.Workers = 1, as_json: opt.AsJson = False
) -> None:
    """Turn logged episodes into a dataset.

    Run again, it converts only the files that are new.
    """
    from rollbeam.report.exports import export_summary_text

    with working():
        result = rollbeam.convert(**keywords, workers=workers, beam_args=context.obj or ())
    show(result, as_json, export_summary_text)
