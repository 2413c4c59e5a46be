"""Choosing the executor for a job from Beam's options, and running or launching the job on it."""

import argparse
import contextlib
import functools
import inspect
import json
import logging
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, ParamSpec

from rollbeam.errors import RollbeamError, UsageError, describe, option
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.storage.location import Location
from rollbeam.pipelines.executors.local import LocalExecutor
from rollbeam.pipelines.job import Job
from rollbeam.report.console import Progress, log_warnings, tell

P = ParamSpec("P")
# DirectRunner would download Prism, so it and its other names mean the local executor.
_LOCAL_RUNNERS = ("direct", "switchingdirect", "fnapi")
_IN_PROCESS_RUNNERS = ("bundlebaseddirect",)
_DATAFLOW_RUNNERS = ("dataflow", "testdataflow")
# The templates' Dockerfile sets it to the image's own name.
_IMAGE_VARIABLE = "ROLLBEAM_IMAGE"


@dataclass(frozen=True)
class Run:
    """A job, and how to run it. `notice` is a label and a message to show once the work begins."""

    job: Job[Any]
    workers: int = 1
    beam_args: Sequence[str] = ()
    notice: tuple[str, str] | None = None

    def execute(self) -> Json:
        """The job's result, or a `status` and a `message` if Beam's options say not to wait for one."""
        if not isinstance(self.workers, Integral) or self.workers < 1:
            raise UsageError(f"{option('workers')} is {self.workers!r}", "Give 1 or more.")
        name, known, others = _runner_choice(self.beam_args)
        if name not in _DATAFLOW_RUNNERS and (known.dry_run or known.template_location):
            raise UsageError(
                "only Dataflow knows --dry_run and --template_location, so the job would really run",
                "Add --runner=DataflowRunner, or leave them out.",
            )
        if name not in (*_LOCAL_RUNNERS, *_IN_PROCESS_RUNNERS):
            from rollbeam.pipelines.requirements import refuse_secrets

            refuse_secrets(self.job)
        with Progress(self.notice) as progress:
            if name in _LOCAL_RUNNERS:
                if others:
                    _pipeline_options(others)
                with LocalExecutor(max(self.workers, known.direct_num_workers), progress) as executor:
                    return executor.run(self.job)
            _import_beam()
            if name != "dask":
                return self._run_graph(name, progress)
            from rollbeam.pipelines.executors.dask import run_on_dask

            with _quiet_beam():
                return run_on_dask(self.job, functools.partial(_pipeline_options, self.beam_args), progress)

    def _run_graph(self, name: str, progress: Progress) -> Json:
        from rollbeam.pipelines.executors.beam import job_graph

        options = _pipeline_options(self.beam_args)
        given = options.get_all_options()
        with contextlib.ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollbeam-")))
            folder = scratch if name in _IN_PROCESS_RUNNERS else given.get("temp_location")
            if name in _DATAFLOW_RUNNERS:
                from rollbeam.pipelines import dataflow

                dataflow.prepare(self.job, options)
                for warning in dataflow.stage_code(self.job, options, scratch):
                    tell("Warning", warning)
                stack.enter_context(dataflow.plain_errors())
            pipeline = _new_pipeline(options)
            if not folder:
                raise UsageError(
                    "this runner needs a folder that its workers share",
                    f"Add --temp_location to {option('beam_args')}.",
                )
            result, beam = Location.of(folder) / f"rollbeam-result-{uuid.uuid4().hex}.json", _import_beam()
            keep = beam.Map(_log_result) if given["template_location"] else beam.Map(_save, result)
            job_graph(pipeline, self.job) | "SaveResult" >> keep
            progress.begin("jobs running", None, lambda: 1)
            with _quiet_beam():
                running = pipeline.run()
                if given["dry_run"]:
                    return _no_result("dry_run", "Dry run: the job's graph was built, and not submitted.")
                if template := given["template_location"]:
                    return _no_result("template", f"The template is at {template}. No job was started.")
                if name in _DATAFLOW_RUNNERS:
                    tell("Dataflow job", f"{running.job_id()}. It goes on if this command is stopped.")
                if given["no_wait_until_finish"] and name not in _IN_PROCESS_RUNNERS:
                    return _no_result("submitted", f"The job was submitted. Its result will be in {result}.")
                running.wait_until_finish()
            try:
                document: Json = json.loads(result.read_bytes())
            except FileNotFoundError as error:
                raise RollbeamError("the job ended without a result", "See the runner's own log.") from error
            result.delete()
            return document


def runs_job(build: Callable[P, Run]) -> Callable[P, Json]:
    """Make a public function of one that returns a `Run`. Templates get that through `inspect.unwrap`."""

    @functools.wraps(build)
    def call(*arguments: P.args, **keywords: P.kwargs) -> Json:
        return log_warnings(build(*arguments, **keywords).execute())

    call.__signature__ = inspect.signature(build).replace(return_annotation=Json)  # type: ignore[attr-defined]
    return call


def launch(job: Any, beam_args: Sequence[str]) -> Any:
    """Hand a job to the runner without waiting for it, as a Flex Template's launcher must.

    `job` is a `Job`, whose result goes to the workers' log, or a streaming job with a `graph` method. The
    workers need an image that holds the code. Returns Beam's handle on the job.
    """
    beam = _import_beam()
    from rollbeam.pipelines.executors.beam import job_graph
    from rollbeam.pipelines.requirements import refuse_secrets

    refuse_secrets(job)
    name, _, _ = _runner_choice(beam_args)
    defaults = [] if isinstance(job, Job) else ["--streaming"]
    if name in _DATAFLOW_RUNNERS and (image := os.environ.get(_IMAGE_VARIABLE)):
        defaults.append(f"--sdk_container_image={image}")
    local = ["--runner=FnApiRunner"] if name in _LOCAL_RUNNERS else []
    options = _pipeline_options([*defaults, *beam_args, *local])
    with contextlib.ExitStack() as stack:
        if name in _DATAFLOW_RUNNERS:
            from rollbeam.pipelines import dataflow

            dataflow.prepare(job, options)
            if not options.get_all_options()["sdk_container_image"]:
                raise UsageError(
                    "the workers have no image", "Set sdk_container_image to the template's own."
                )
            stack.enter_context(dataflow.plain_errors())
        pipeline = _new_pipeline(options)
        if isinstance(job, Job):
            job_graph(pipeline, job) | "LogResult" >> beam.Map(_log_result)
        else:
            job.graph(pipeline)
        with _quiet_beam():
            return pipeline.run()


def _no_result(status: str, message: str) -> Json:
    return {"status": status, "message": message}


def _log_result(result: Json) -> None:
    logger = logging.getLogger("rollbeam")
    for warning in result.get("warnings", ()):
        logger.warning("%s", warning)
    logger.info("Result: %s", json.dumps(result))


def _save(result: Json, location: Location) -> None:
    location.write_bytes(json.dumps(result).encode())


def _import_beam() -> Any:
    """Beam, without the warnings that its import logs about connectors that we do not use."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        import apache_beam
    finally:
        logging.disable(disabled)
    return apache_beam


@contextlib.contextmanager
def _quiet_beam() -> Iterator[None]:
    """Keep Beam from logging the errors that it goes on to raise, and from disguising Ctrl-C."""
    logger = logging.getLogger("apache_beam")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
    finally:
        logger.setLevel(level)


def _runner_choice(arguments: Sequence[str]) -> tuple[str, argparse.Namespace, list[str]]:
    """The runner's short name, the options that decide how to run, and the other arguments."""
    if isinstance(arguments, str):
        raise UsageError(
            f"{option('beam_args')} is text", 'Give a list, such as ["--runner=DataflowRunner"].'
        )
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--runner", default="direct")
    parser.add_argument("--direct_num_workers", type=int, default=1)
    parser.add_argument("--dry_run")
    parser.add_argument("--template_location")
    try:
        known, others = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UsageError(error, f"Correct {option('beam_args')}.") from error
    return known.runner.rpartition(".")[2].lower().removesuffix("runner"), known, others


def _pipeline_options(arguments: Sequence[str]) -> Any:
    options = _import_beam().options.pipeline_options.PipelineOptions(list(arguments))
    known = options.get_all_options()
    # Beam only logs an option that it does not know, so one of ours put among its own would be lost.
    for argument in arguments:
        name = argument.partition("=")[0]
        if name.startswith("--") and "-" in name[2:] and name[2:].replace("-", "_") not in known:
            raise UsageError(
                f"{name} is not one of Beam's options", f"Take Rollbeam's own out of {option('beam_args')}."
            )
    return options


def _new_pipeline(options: Any) -> Any:
    try:
        return _import_beam().Pipeline(options=options)
    except (ValueError, ImportError) as error:
        raise UsageError(
            f"Beam refused its options ({describe(error)})", f"Correct {option('beam_args')}."
        ) from error
