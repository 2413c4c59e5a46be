"""Running a job's graph on a Dask cluster, and waiting for its result."""

import concurrent.futures
import importlib
from collections.abc import Callable
from typing import Any

from rollbeam.errors import RollbeamError, UsageError, describe, option, require
from rollbeam.io.records import Json
from rollbeam.pipelines.lanes import import_beam, plain_errors


def run_on_dask(job: Any, parse_options: Callable[[], Any]) -> Json:
    """A job with a `conclude` method is given the graph's result here, where nothing is ever run twice."""
    distributed = require("distributed", extra="dask", purpose="--runner=DaskRunner")
    beam = import_beam()
    from rollbeam.transforms.dask_checks import RUNNER_MODULE
    from rollbeam.transforms.spread import DASK_PARTITIONS

    # Beam knows neither this runner's name nor, until it is imported, its options.
    module = importlib.import_module(RUNNER_MODULE)
    options = parse_options()
    given = options.view_as(module.DaskOptions)
    if not (given.address or given.scheduler_file):  # Dask would start a cluster with a public dashboard.
        raise UsageError(
            "--runner=DaskRunner needs a cluster",
            f"Add --dask_client_address=tcp://HOST:PORT after `--`, or use {option('workers')} to run on "
            "this machine.",
        )
    if given.npartitions is not None and given.npartitions < 1:
        raise UsageError(f"--dask_npartitions is {given.npartitions}", "Give 1 or more.")
    if given.npartitions is None:  # Which also stops Beam's warning about its default, once for each Create.
        given.npartitions = None if given.partition_size else DASK_PARTITIONS
    pipeline = beam.Pipeline(runner=module.DaskRunner(), options=options)
    job.graph(pipeline)
    place = given.address or given.scheduler_file
    try:
        running = pipeline.run()
    except OSError as error:
        raise UsageError(
            f"no Dask scheduler answered ({describe(error)})",
            "Start one, or correct the address.",
            place=place,
        ) from error
    try:
        with running.client, plain_errors():
            (future,) = running.futures
            (result,) = future.result()
    except (distributed.KilledWorker, concurrent.futures.CancelledError) as error:
        raise RollbeamError(
            f"Dask gave up on the job ({describe(error)})",
            "See the cluster's logs, then run the same command again.",
            place=place,
        ) from error
    document: Json = job.conclude(result) if hasattr(job, "conclude") else result
    return document
