"""Recognising Beam's Dask runner, and refusing the graphs that it would run wrongly without saying so."""

import functools
import sys
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import apache_beam as beam
from apache_beam.pipeline import AppliedPTransform, PipelineVisitor
from apache_beam.transforms.window import GlobalWindows

from rollbeam.errors import UsageError

RUNNER_MODULE = "apache_beam.runners.dask.dask_runner"


def on_dask(pipeline: beam.Pipeline) -> bool:
    module = sys.modules.get(RUNNER_MODULE)
    return module is not None and isinstance(pipeline.runner, module.DaskRunner)


def run_id(pipeline: beam.Pipeline) -> str | None:
    """For `commit_once`. Other runners get none: they keep receipts, and may run one graph many times."""
    return f"run/{uuid.uuid4().hex}" if on_dask(pipeline) else None


def check_before_running(pipeline: beam.Pipeline) -> None:
    """On Dask, have the graph checked once it is whole. Beam has no hook for that, so we wrap the runner."""
    runner = pipeline.runner
    if on_dask(pipeline) and getattr(runner.run_pipeline, "func", None) is not _checked_run:
        runner.run_pipeline = functools.partial(_checked_run, runner.run_pipeline)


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
