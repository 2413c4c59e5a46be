"""Reading the options that are meant for Beam."""

import argparse
from collections.abc import Sequence
from typing import Any

from rollbeam.errors import UsageError, describe
from rollbeam.pipelines.lanes import import_beam

# DirectRunner would download Prism, so it and its other names mean a run on this machine without it.
LOCAL_RUNNERS = ("direct", "switchingdirect", "fnapi")
IN_PROCESS_RUNNERS = ("bundlebaseddirect",)
DATAFLOW_RUNNERS = ("dataflow", "testdataflow")


def runner_choice(arguments: Sequence[str]) -> tuple[str, argparse.Namespace, list[str]]:
    """The runner's short name, the options that decide how to run, and the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--runner", default="direct")
    parser.add_argument("--direct_num_workers", type=int, default=1)
    parser.add_argument("--dry_run")
    parser.add_argument("--template_location")
    try:
        known, others = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UsageError(error, "Correct the options after `--`.") from error
    return known.runner.rpartition(".")[2].lower().removesuffix("runner"), known, others


def pipeline_options(arguments: Sequence[str]) -> Any:
    options = import_beam().options.pipeline_options.PipelineOptions(list(arguments))
    known = options.get_all_options()
    # Beam only logs an option that it does not know, so one of ours put after `--` would be lost.
    for argument in arguments:
        name = argument.partition("=")[0]
        if name.startswith("--") and "-" in name[2:] and name[2:].replace("-", "_") not in known:
            raise UsageError(f"{name} is not one of Beam's options", "Put Rollbeam's own before `--`.")
    return options


def new_pipeline(options: Any) -> Any:
    try:
        return import_beam().Pipeline(options=options)
    except (ValueError, ImportError) as error:
        raise UsageError(
            f"Beam refused its options ({describe(error)})", "Correct those after `--`."
        ) from error
