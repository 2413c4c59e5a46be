"""The Beam executor, which makes one graph of a job, and the steps that the public transforms share with it.

Only the state, work items and receipts are shuffled, never rows. The graph has one leaf, and no side input
or tagged output.
"""

import contextlib
import importlib
import pickle
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import apache_beam as beam
import cloudpickle
from apache_beam.metrics import Metrics
from apache_beam.transforms.window import GlobalWindows
from apache_beam.utils import interactive_utils

from rollbeam.errors import RollbeamError, Wording, worded, wording
from rollbeam.io.dataset.writer import Receipt, StagingWriter
from rollbeam.io.storage.retry import retries_so_far
from rollbeam.pipelines.job import Job, Monitor, Phase, State, Worker

METRICS_NAMESPACE = "rollbeam"

# In IPython, Beam imports its interactive tools at every `|`, which fails with pandas 3. It only wants them
# to put the cell's number into labels, so it is then told that this is not IPython.
if interactive_utils.is_in_ipython():
    try:
        importlib.import_module("apache_beam.runners.interactive.interactive_environment")
    except (AttributeError, ImportError):
        interactive_utils.is_in_ipython = lambda: False


class Wiring:
    """How items enter a graph, spread over the workers and come together again."""

    def begin(self, pipeline: beam.Pipeline, make: Callable[[], Iterable[Any]]) -> beam.PCollection:
        return pipeline | beam.Create([None]) | "Make" >> beam.FlatMap(_call, make)

    def spread(self, items: beam.PCollection) -> beam.PCollection:
        return items | beam.Reshuffle()

    def collect(self, items: beam.PCollection) -> beam.PCollection:
        return items | beam.combiners.ToList()

    def run_key(self) -> str | None:
        """A name for this run of a transform, if the runner may make its receipts a second time."""
        return None

    def check_before_running(self, pipeline: beam.Pipeline) -> None:
        """Have the whole graph checked for what the runner would get wrong."""


def wiring_of(pipeline: beam.Pipeline) -> Wiring:
    from rollbeam.pipelines.executors import dask  # It builds on this module.

    return dask.DaskWiring() if dask.runs(pipeline) else Wiring()


def _call(_: Any, make: Any) -> Any:
    return make()


class Begin(beam.PTransform):
    """The pipeline in, the items of `make()` out."""

    def __init__(self, make: Callable[[], Iterable[Any]]) -> None:
        super().__init__()
        self._make = make

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        return wiring_of(begin.pipeline).begin(begin.pipeline, self._make)


class Spread(beam.PTransform):
    """Shares out items among the workers, and ends fusion with the step that made them."""

    def expand(self, items: beam.PCollection) -> beam.PCollection:
        return wiring_of(items.pipeline).spread(items)


class Collect(beam.PTransform):
    """One list of all the items, also when there are none."""

    def expand(self, items: beam.PCollection) -> beam.PCollection:
        return wiring_of(items.pipeline).collect(items)


class BeamMetrics(Monitor):
    """Reports what the writers do as Beam metrics."""

    @contextlib.contextmanager
    def writing(self, writer: StagingWriter) -> Iterator[None]:
        with measured():
            yield
        Metrics.distribution(METRICS_NAMESPACE, "buffered_rows").update(writer.buffered_rows)

    def wrote(self, receipt: Receipt) -> None:
        Metrics.counter(METRICS_NAMESPACE, "rows_written").inc(receipt.stats.totals.steps)
        Metrics.counter(METRICS_NAMESPACE, "files_written").inc(len(receipt.files))


@contextlib.contextmanager
def measured() -> Iterator[None]:
    """Count the block's time as writing, and its storage retries."""
    started, retries = time.perf_counter(), retries_so_far()
    try:
        yield
    finally:
        microseconds = int((time.perf_counter() - started) * 1e6)
        Metrics.counter(METRICS_NAMESPACE, "write_microseconds").inc(microseconds)
        Metrics.counter(METRICS_NAMESPACE, "retries").inc(retries_so_far() - retries)


class WorkerFn(beam.DoFn):
    """Runs a worker for each bundle, and emits its receipts. The runner passes on one attempt's only."""

    def __init__(self, make_worker: Callable[[Monitor], Worker]) -> None:
        super().__init__()
        self._make_worker, self._wording = make_worker, wording.get()
        self._worker: Worker | None = None

    def start_bundle(self) -> None:
        self.teardown()
        self._worker = self._make_worker(BeamMetrics())

    def process(self, item: Any) -> None:
        assert self._worker is not None
        with worded(self._wording):
            self._worker.process(item)

    def finish_bundle(self) -> Any:
        assert self._worker is not None
        with worded(self._wording):
            receipts, self._worker = self._worker.finish(), None
        return list(map(GlobalWindows.windowed_value, receipts))

    def teardown(self) -> None:
        if self._worker is not None:  # Only a failed bundle leaves one behind.
            self._worker.discard()
            self._worker = None


@dataclass
class _Done:
    """A phase's receipts, with what shows that they cover one plan exactly once.

    The state is kept pickled, so that a step that is repeated finds it unchanged.
    """

    states: list[tuple[bytes, str, int]] = field(default_factory=list)  # With the plan's digest and length.
    items: list[tuple[str, int]] = field(default_factory=list)  # Each with its plan's digest and position.
    receipts: list[Any] = field(default_factory=list)


class _Checking:
    """Wraps a phase's worker. Its items are a `_Done` that carries the state, and pickled work items."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._done = worker, _Done()

    def process(self, item: Any) -> None:
        if isinstance(item, _Done):
            self._done.states += item.states
        else:
            self._worker.process(pickle.loads(item[1]))
            self._done.items.append(item[0])

    def finish(self) -> list[Any]:
        self._done.receipts = self._worker.finish()
        return [self._done]

    def discard(self) -> None:
        self._worker.discard()


@dataclass(frozen=True)
class _Steps:
    """A phase's calls as steps of a graph."""

    phase: Phase[Any]
    wording: Wording

    def plan(self, pickled: Any) -> Any:
        state: State = pickle.loads(pickled)
        with worded(self.wording):
            items = self.phase.plan(state) if state.output is None else []
        digest = self.phase.digest(items)
        numbered = [((digest, position), cloudpickle.dumps(item)) for position, item in enumerate(items)]
        return [_Done([(cloudpickle.dumps(state), digest, len(items))]), *numbered]

    def worker(self, monitor: Monitor) -> Worker:
        return _Checking(self.phase.worker(monitor))

    def merge(self, parts: Any) -> Any:
        whole = _Done()
        for part in parts:
            whole.states += part.states
            whole.items += part.items
            whole.receipts += part.receipts
        with worded(self.wording):
            whole.receipts = self.phase.merge(whole.receipts)
        return whole

    def finish(self, done: Any) -> Any:
        ((pickled, digest, count),) = done.states
        state: State = pickle.loads(pickled)
        is_whole = sorted(done.items) == [(digest, position) for position in range(count)]
        with worded(self.wording), measured():
            if not (is_whole or self.phase.has_committed(state)):
                raise RollbeamError(
                    "the runner planned the work again after losing a worker, and the data had changed in "
                    "between",
                    "Run the same command again: no row is lost or repeated.",
                )
            if state.output is None:
                self.phase.finish(state, done.receipts)
        return cloudpickle.dumps(state)


def run_phases(begin: Any, start: Callable[[str], State], phases: Sequence[Phase[Any]]) -> beam.PCollection:
    """Add the phases to a pipeline. The one element that comes out is the last state, pickled."""
    how = wording.get()

    def first_plan() -> Any:
        with worded(how):
            return _Steps(phases[0], how).plan(cloudpickle.dumps(start(f"run/{uuid.uuid4().hex}")))

    states = None
    for phase in phases:
        steps, name = _Steps(phase, how), phase.name
        plan = Begin(first_plan) if states is None else beam.FlatMap(steps.plan)
        states = (
            (begin if states is None else states)
            | f"Plan{name}" >> plan
            | f"Spread{name}" >> Spread()
            | name >> beam.ParDo(WorkerFn(steps.worker)).with_output_types(Any)
            | f"Collect{name}" >> beam.CombineGlobally(steps.merge).without_defaults()
            | f"Finish{name}" >> beam.Map(steps.finish)
        )
    return states


def job_graph(pipeline: beam.Pipeline, job: Job[Any]) -> beam.PCollection:
    """Add the whole job to a pipeline. The one element that comes out is its result."""
    return run_phases(pipeline, job.start, job.phases) | "Result" >> beam.Map(_result, job, wording.get())


def _result(state: Any, job: Any, how: Any) -> Any:
    with worded(how):
        return job.result(pickle.loads(state))
