"""The Dask executor: a job's Beam graph on a Dask cluster, and what Beam's Dask runner needs for that.

Dask makes lost results again, also after later steps have used them, and its runner gets some graphs wrong
without saying so. Nothing outside this module knows of it.
"""

import concurrent.futures
import functools
import importlib
import itertools
import pickle
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.pipeline import AppliedPTransform, PipelineVisitor
from apache_beam.transforms.window import GlobalWindows

from rollbeam.errors import RollbeamError, UsageError, describe, option, require
from rollbeam.io.dataset.metadata import Json
from rollbeam.pipelines.executors.beam import Spread, Wiring, run_phases
from rollbeam.pipelines.job import Job
from rollbeam.report.console import Progress

_RUNNER_MODULE = "apache_beam.runners.dask.dask_runner"
# A shuffle costs Dask's scheduler the square of this in tasks. --dask_npartitions overrides it.
_PARTITIONS = 16


def runs(pipeline: beam.Pipeline) -> bool:
    """Whether Dask is the pipeline's runner."""
    module = sys.modules.get(_RUNNER_MODULE)
    return module is not None and isinstance(pipeline.runner, module.DaskRunner)


def run_on_dask(job: Job[Any], parse_options: Callable[[], Any], progress: Progress) -> Json:
    distributed = require("distributed", extra="dask", purpose="--runner=DaskRunner")
    # Beam knows neither this runner's name nor, until it is imported, its options.
    module = importlib.import_module(_RUNNER_MODULE)
    options = parse_options()
    given = options.view_as(module.DaskOptions)
    if not (given.address or given.scheduler_file):  # Dask would start a cluster with a public dashboard.
        raise UsageError(
            "--runner=DaskRunner needs a cluster",
            f"Add --dask_client_address=tcp://HOST:PORT to {option('beam_args')}, or use "
            f"{option('workers')} to run on this machine.",
        )
    if given.npartitions is not None and given.npartitions < 1:
        raise UsageError(f"--dask_npartitions is {given.npartitions}", "Give 1 or more.")
    if given.npartitions is None:  # Which also stops Beam's warning about its default, once for each Create.
        given.npartitions = None if given.partition_size else _PARTITIONS
    pipeline = beam.Pipeline(runner=module.DaskRunner(), options=options)
    run_phases(pipeline, job.start, job.phases)
    progress.begin("jobs running", None, lambda: 1)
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
        with running.client:
            (future,) = running.futures
            (state,) = future.result()
    except (distributed.KilledWorker, concurrent.futures.CancelledError) as error:
        raise RollbeamError(
            f"Dask gave up on the job ({describe(error)})",
            "See the cluster's logs, then run the same command again.",
            place=place,
        ) from error
    return job.result(pickle.loads(state))  # Here, where nothing is ever run twice.


class DaskWiring(Wiring):
    def begin(self, pipeline: beam.Pipeline, make: Callable[[], Iterable[Any]]) -> beam.PCollection:
        """The items are made now and become part of the graph, since a second call might see other files."""
        return super().begin(pipeline, functools.partial(list, list(make())))

    def spread(self, items: beam.PCollection) -> beam.PCollection:
        """Reshuffle does nothing here, and GroupByKey gives as many partitions as it gets.

        So empty partitions are added and the items grouped by their position, which a recomputed partition
        finds the same.
        """
        pipeline = items.pipeline
        self.check_before_running(pipeline)
        numbered = items | "Number" >> beam.ParDo(_NumberFn())
        count = pipeline.options.view_as(sys.modules[_RUNNER_MODULE].DaskOptions).npartitions or _PARTITIONS
        if count > 1 and not _is_spread(items):
            # However the options size partitions, a Create of one element gives one.
            blanks = [pipeline | f"Partition{index}" >> beam.Create([None]) for index in range(1, count)]
            empty = blanks | "Partitions" >> beam.Flatten() | "Empty" >> beam.FlatMap(_nothing)
            numbered = (numbered, empty) | "Widen" >> beam.Flatten()
        return (
            numbered
            | beam.GroupByKey()
            | "Unnumber" >> beam.FlatMap(_values).with_output_types(items.element_type or Any)
        )

    def collect(self, items: beam.PCollection) -> beam.PCollection:
        """`ToList` needs a side input for an empty input, which Dask would compute as a job inside a task."""
        self.check_before_running(items.pipeline)
        return (
            items
            | "ByPartition" >> beam.ParDo(_ListPartitionFn()).with_output_types(tuple[int, Any])
            | beam.GroupByKey()
            | "Join" >> beam.Map(_joined)
        )

    def run_key(self) -> str | None:
        return f"run/{uuid.uuid4().hex}"

    def check_before_running(self, pipeline: beam.Pipeline) -> None:
        """Beam has no hook for a graph that is whole, so this wraps the runner."""
        runner = pipeline.runner
        if getattr(runner.run_pipeline, "func", None) is not _checked_run:
            runner.run_pipeline = functools.partial(_checked_run, runner.run_pipeline)


def _is_spread(items: Any) -> bool:
    while (step := items.producer) is not None and step.inputs:
        if isinstance(step.parent.transform, Spread):
            return True
        items = step.inputs[0]
    return False


class _NumberFn(beam.DoFn):
    def start_bundle(self) -> None:
        self._numbers = itertools.count()

    def process(self, item: Any) -> Iterator[tuple[int, Any]]:
        yield next(self._numbers), item


def _nothing(_: Any) -> Iterator[tuple[int, Any]]:
    return iter(())


def _values(group: Any) -> Any:
    return group[1]


class _ListPartitionFn(beam.DoFn):
    """Dask runs a bundle for every partition, even an empty one."""

    def start_bundle(self) -> None:
        self._items: list[Any] = []

    def process(self, item: Any) -> None:
        self._items.append(item)

    def finish_bundle(self) -> Iterator[Any]:
        yield GlobalWindows.windowed_value((0, self._items))


def _joined(group: Any) -> Any:
    return [item for items in group[1] for item in items]


def _checked_run(run: Callable[..., Any], pipeline: beam.Pipeline, options: Any) -> Any:
    import dask

    if dask.config.get("dataframe.shuffle.method", None) == "disk":
        raise UsageError(
            "Dask's setting dataframe.shuffle.method is 'disk', which loses rows unless all workers share "
            "one disk",
            "Unset it, or set it to 'tasks'.",
        )
    steps = _Steps()
    pipeline.visit(steps)
    _refuse_skipped(steps.found)
    for step in steps.found:
        _refuse_mistranslated(step)
        _refuse_shared_side_input(step)
    return run(pipeline, options)


class _Steps(PipelineVisitor):
    def __init__(self) -> None:
        self.found: list[AppliedPTransform] = []

    def visit_transform(self, step: AppliedPTransform) -> None:
        self.found.append(step)


def _refuse_skipped(steps: list[AppliedPTransform]) -> None:
    needed = _leading_to(steps[-1:])
    for step in reversed(steps):
        if step not in needed:
            raise UsageError(
                "Beam's Dask runner would skip this step, because it runs only what leads to the last one, "
                f"{steps[-1].full_label}",
                "Join the branches with beam.Flatten, or run one pipeline for each.",
                place=step.full_label,
            )


def _leading_to(steps: Iterable[AppliedPTransform]) -> set[AppliedPTransform]:
    found, waiting = set(), list(steps)
    while waiting:
        if (step := waiting.pop()) is not None and step not in found:
            found.add(step)
            waiting += [value.producer for value in step.inputs]
            waiting += [side.pvalue.producer for side in step.side_inputs]
    return found


def _refuse_shared_side_input(step: AppliedPTransform) -> None:
    """The runner keeps a ParDo's output in the step itself, and copies it into the side input's job."""
    if not (sides := _leading_to(side.pvalue.producer for side in step.side_inputs)):
        return
    shared = sides & _leading_to(value.producer for value in step.inputs)
    if any(isinstance(each.transform, beam.ParDo) and not _is_in_create(each) for each in shared):
        raise UsageError(
            "Beam's Dask runner would repeat elements in this side input, because it comes from the same "
            "steps as the main input",
            "Use another runner or, to fit models or assemble steps, `rollbeam evaluate` or `rollbeam "
            "convert`.",
            place=step.full_label,
        )


def _is_in_create(step: AppliedPTransform | None) -> bool:
    """The runner replaces a Create whole."""
    return step is not None and (isinstance(step.transform, beam.Create) or _is_in_create(step.parent))


def _refuse_mistranslated(step: AppliedPTransform) -> None:
    if len(step.outputs) > 1:
        raise UsageError(
            "Beam's Dask runner would give every tagged output all the elements",
            "Put the tag in the element, and filter on it.",
            place=step.full_label,
        )
    if isinstance(step.transform, beam.GroupByKey) and not isinstance(
        step.inputs[0].windowing.windowfn, GlobalWindows
    ):
        raise UsageError(
            "Beam's Dask runner would group across windows",
            "Put the window in the key.",
            place=step.full_label,
        )
