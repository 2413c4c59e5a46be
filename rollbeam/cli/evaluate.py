"""The `evaluate` command."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from rollbeam.cli import options as opt
from rollbeam.cli.commands import POLICY_HELP, run_job
from rollbeam.cli.console import show, tell
from rollbeam.cli.groups import read_options, with_group
from rollbeam.cli.options import argument, option

if TYPE_CHECKING:
    from rollbeam.io.formats.options import ReadOptions
    from rollbeam.pipelines.running import Job

_COLUMNS = "Or prob:NAME, a column with its probability of each logged action; column:NAME has the logarithm."
_ESTIMATORS = "Keys such as wis,wpdis,wdr, or all or none. By default, all that need no fitted model."
_CLUSTER = "Resample by this column. By default, by one with a usual name for a user, such as user_id."


@with_group("reading", read_options)
def evaluate_job(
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
    reading: "ReadOptions",
    storage: opt.Storage = None,
) -> "Job":
    from rollbeam.evaluation.options import EvaluationOptions
    from rollbeam.evaluation.usual_names import is_usual
    from rollbeam.io.formats.options import WantedColumns
    from rollbeam.io.listing import source_roots
    from rollbeam.io.records import compact_time
    from rollbeam.io.sources import SourceReader
    from rollbeam.io.storage import Location
    from rollbeam.pipelines.evaluate import EvaluateJob
    from rollbeam.report.pages import report_location

    storage_options = opt.json_object(storage, "--storage-options")
    settings = EvaluationOptions.from_arguments(locals())
    reading = replace(reading, columns=WantedColumns(settings.columns, is_usual))
    reader = SourceReader(source_roots(data, storage_options), reading)
    now = compact_time(time.time())
    saved = None if output is None else Location.of(output.replace("{time}", now), storage_options)
    page = None if report is None else report_location(report.replace("{time}", now), storage_options)
    return EvaluateJob(reader, settings, saved, page)


@with_group("job", evaluate_job)
def evaluate(
    *, context: typer.Context, job: "Job", workers: opt.Workers = 1, as_json: opt.AsJson = False
) -> None:
    """Estimate policies' returns from logged episodes."""
    from rich.console import Console

    from rollbeam.report.evaluation import render_evaluation

    result = run_job(job, context, workers)
    if as_json:
        for policy in result["policies"]:
            for warning in policy["warnings"]:
                tell("Warning", f"{policy['name']}: {warning}")
        show(result, True, str)
    else:
        Console().print(render_evaluation(result))
