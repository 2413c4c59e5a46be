"""Choosing where a job runs: in lanes on this machine, or as one graph on another Beam runner."""

import contextlib
import functools
import json
import logging
import tempfile
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from rollbeam.errors import RollbeamError, UsageError, option
from rollbeam.io.records import Json
from rollbeam.io.storage import Location
from rollbeam.pipelines.beam_options import (
    DATAFLOW_RUNNERS,
    IN_PROCESS_RUNNERS,
    LOCAL_RUNNERS,
    new_pipeline,
    pipeline_options,
    runner_choice,
)
from rollbeam.pipelines.dask_cluster import run_on_dask
from rollbeam.pipelines.lanes import Lanes, import_beam, plain_errors


class Progress(Protocol):
    def __call__(self, unit: str, total: int | None, done: Callable[[], int]) -> None:
        """A phase begins: `done()` will rise towards `total`."""


class Graph(Protocol):
    def graph(self, pipeline: Any) -> Any:
        """Add the whole job to `pipeline`. A batch job returns the PCollection that holds its one result."""


class Job(Graph, Protocol):
    def run_locally(self, lanes: Lanes, progress: Progress) -> Json: ...


@dataclass(frozen=True)
class NoResult:
    """Beam's options asked for the job not to be run, or not to be waited for."""

    status: str
    message: str


def no_progress(unit: str, total: int | None, done: Callable[[], int]) -> None:
    pass


@dataclass(frozen=True)
class Runner:
    """`tell` takes a label and a message for the user."""

    workers: int = 1
    beam_args: Sequence[str] = ()
    tell: Callable[[str, str], None] = lambda label, message: None

    def run(self, job: Job, progress: Progress = no_progress) -> Json | NoResult:
        if self.workers < 1:
            raise UsageError(f"{option('workers')} is {self.workers}", "Give 1 or more.")
        name, known, others = runner_choice(self.beam_args)
        if name not in DATAFLOW_RUNNERS and (known.dry_run or known.template_location):
            raise UsageError(
                "only Dataflow knows --dry_run and --template_location, so the job would really run",
                "Add --runner=DataflowRunner, or leave them out.",
            )
        if name not in (*LOCAL_RUNNERS, *IN_PROCESS_RUNNERS):
            from rollbeam.pipelines.needs import refuse_secrets

            refuse_secrets(job)
        if name == "dask":
            return run_on_dask(job, functools.partial(pipeline_options, self.beam_args))
        if name not in LOCAL_RUNNERS:
            return self._run_graph(job, name, progress)
        if others:
            pipeline_options(others)
        with Lanes(max(self.workers, known.direct_num_workers), others) as lanes:
            return job.run_locally(lanes, progress)

    def _run_graph(self, job: Job, name: str, progress: Progress) -> Json | NoResult:
        beam = import_beam()
        options = pipeline_options(self.beam_args)
        given = options.get_all_options()
        with contextlib.ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollbeam-")))
            folder = scratch if name in IN_PROCESS_RUNNERS else given.get("temp_location")
            if name in DATAFLOW_RUNNERS:
                from rollbeam.pipelines import dataflow

                dataflow.prepare(job, options)
                for warning in dataflow.stage_code(job, options, scratch):
                    self.tell("Warning", warning)
                stack.enter_context(dataflow.plain_errors())
            pipeline = new_pipeline(options)
            if not folder:
                raise UsageError(
                    "this runner needs a folder that its workers share", "Add --temp_location after `--`."
                )
            result = Location.of(folder) / f"rollbeam-result-{uuid.uuid4().hex}.json"
            keep = log_result if given["template_location"] else functools.partial(_save, result)
            job.graph(pipeline) | "SaveResult" >> beam.Map(keep)
            progress("jobs running", None, lambda: 1)
            with plain_errors():
                running = pipeline.run()
                if given["dry_run"]:
                    return NoResult("dry_run", "Dry run: the job's graph was built, and not submitted.")
                if template := given["template_location"]:
                    return NoResult("template", f"The template is at {template}. No job was started.")
                if name in DATAFLOW_RUNNERS:
                    self.tell("Dataflow job", f"{running.job_id()}. It goes on if this command is stopped.")
                if given["no_wait_until_finish"] and name not in IN_PROCESS_RUNNERS:
                    return NoResult("submitted", f"The job was submitted. Its result will be in {result}.")
                running.wait_until_finish()
            try:
                document: Json = json.loads(result.read_bytes())
            except FileNotFoundError as error:
                raise RollbeamError("the job ended without a result", "See the runner's own log.") from error
            result.delete()
            return document


def log_result(result: Json) -> None:
    logger = logging.getLogger("rollbeam")
    for warning in result.get("warnings", ()):
        logger.warning("%s", warning)
    logger.info("Result: %s", json.dumps(result))


def _save(location: Location, result: Json) -> None:
    location.write_bytes(json.dumps(result).encode())
