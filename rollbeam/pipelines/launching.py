"""Submitting a job without waiting for it, as a Flex Template's launcher must."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from rollbeam.errors import UsageError
from rollbeam.pipelines.beam_options import (
    DATAFLOW_RUNNERS,
    LOCAL_RUNNERS,
    new_pipeline,
    pipeline_options,
    runner_choice,
)
from rollbeam.pipelines.lanes import import_beam, plain_errors
from rollbeam.pipelines.needs import refuse_secrets
from rollbeam.pipelines.running import Graph, log_result

# The Dockerfile sets it to the image's own name.
_IMAGE_VARIABLE = "ROLLBEAM_IMAGE"


def launch(job: Graph, beam_args: Sequence[str], *, streaming: bool = False) -> Any:
    """Build the graph, hand it to the runner, and return Beam's handle on the job.

    The workers need an image that holds the code. A batch job's result goes to their log.
    """
    refuse_secrets(job)
    name, _, _ = runner_choice(beam_args)
    defaults = ["--streaming"] if streaming else []
    if name in DATAFLOW_RUNNERS and (image := os.environ.get(_IMAGE_VARIABLE)):
        defaults.append(f"--sdk_container_image={image}")
    local = ["--runner=FnApiRunner"] if name in LOCAL_RUNNERS else []
    options = pipeline_options([*defaults, *beam_args, *local])
    with contextlib.ExitStack() as stack:
        if name in DATAFLOW_RUNNERS:
            from rollbeam.pipelines import dataflow

            dataflow.prepare(job, options)
            if not options.get_all_options()["sdk_container_image"]:
                raise UsageError(
                    "the workers have no image", "Set sdk_container_image to the template's own."
                )
            stack.enter_context(dataflow.plain_errors())
        pipeline = new_pipeline(options)
        result = job.graph(pipeline)
        if not streaming:
            result | "LogResult" >> import_beam().Map(log_result)
        with plain_errors():
            return pipeline.run()
