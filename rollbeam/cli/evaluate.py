"""The `evaluate` command."""

from typing import Annotated

import typer

import rollbeam
from rollbeam.cli import options as opt
from rollbeam.cli.commands import POLICY_HELP
from rollbeam.cli.groups import Keywords, read_options, with_group
from rollbeam.cli.options import argument, option
from rollbeam.cli.output import show, working
from rollbeam.report.console import tell

_COLUMNS = "Or prob:NAME, a column with its probability of each logged action; column:NAME has the logarithm."
_ESTIMATORS = "Keys such as wis,wpdis,wdr, or all or none. By default, all that need no fitted model."
_CLUSTER = "Resample by this column. By default, by one with a usual name for a user, such as user_id."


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
