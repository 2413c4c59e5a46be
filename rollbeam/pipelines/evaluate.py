"""`rollbeam.evaluate`: one reading of the data for all policies, after one more if models are fitted."""

import datetime
import hashlib
import importlib.metadata
import json
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rollbeam.errors import DataError, UsageError, option
from rollbeam.evaluation.evaluator import Evaluator
from rollbeam.evaluation.inputs import is_usual
from rollbeam.evaluation.options import EvaluationOptions, ModelColumn, Policies
from rollbeam.evaluation.tally import Tally
from rollbeam.io.dataset.log import Version
from rollbeam.io.dataset.metadata import Json, compact_time
from rollbeam.io.sources.contract import Notes, WantedColumns
from rollbeam.io.sources.copies import add_episodes, find_copies
from rollbeam.io.sources.discovery import source_roots
from rollbeam.io.sources.planning import SourceReader, Work
from rollbeam.io.storage.location import Location, PathLike, StorageOptions
from rollbeam.pipelines.job import Job, Mapper, Monitor, Phase, Worker
from rollbeam.pipelines.options import ColumnMapping, FormatOptions, read_options
from rollbeam.pipelines.reading import ReadState, read_work, reading_phases, steps_in, work_digest
from rollbeam.pipelines.running import Run, runs_job
from rollbeam.report.pages import report_location
from rollbeam.report.summaries import note_warnings

# In a graph each share carries the fitted models, so their number is capped.
_MOST_SHARES = 1024
_RESULT_START = re.compile(rb'\s*\{\s*"gamma": [^,]+,\s*"truncation": ')
_Share = tuple[Any, list[Work]]


@runs_job
def evaluate(
    data: PathLike | Sequence[PathLike],
    policies: Policies,
    *,
    action_names: str | Sequence[str] | None = None,
    gamma: float = 1.0,
    estimators: str | Sequence[str] | None = None,
    truncation: str = "end",
    clip_weights: float | None = None,
    return_range: str | Sequence[float] | None = None,
    q_column: ModelColumn = None,
    v_column: ModelColumn = None,
    next_v_column: ModelColumn = None,
    fqe: str | None = None,
    fqe_updates: int | None = None,
    fit_behaviour: bool = False,
    logging_policies: Policies = None,
    cluster: str | None = None,
    seed: int = 0,
    output: PathLike | None = None,
    report: PathLike | None = None,
    where: str | None = None,
    version: Version = None,
    format: str | None = None,
    mapping: ColumnMapping = None,
    done_means: str | None = None,
    time_limit: int | None = None,
    id_scope: str = "source",
    spaces: Any = None,
    videos: bool = True,
    on_error: str = "fail",
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    format_options: FormatOptions = None,
    storage_options: StorageOptions = None,
    workers: int = 1,
    beam_args: Sequence[str] = (),
) -> Run:
    """Estimate each policy's expected discounted return from episodes that another policy logged.

    The arguments from `where` on are those of `rollbeam.convert`.

    Args:
        data: A dataset, or anything that `rollbeam.convert` reads.
        policies: A policy as `rollbeam.record` takes it, a list of them, or a mapping from name to policy.
            From a column, `choice:NAME` takes its actions, `prob:NAME` its probabilities of the logged
            actions, and `column:NAME` their logarithms.
        action_names: The actions as the logs spell them, in the order of the policies' outputs.
        gamma: The discount, from 0 to 1.
        estimators: Keys from docs/evaluation.md, such as `wpdis` and `wdr`, or `all` or `none`. Some fit a
            model unless columns give one. By default, those that need no network or second reading.
        truncation: `end` stops the return at a truncation, and `bootstrap` adds the model's value there.
        clip_weights: The most that a weight counts for.
        return_range: The least and greatest discounted return possible. Intervals then allow for
            outcomes that the logs never show, and stay within the range.
        q_column: The column with a model's value of the logged action, or one for each policy.
        v_column: The same for the model's mean value under the policy.
        next_v_column: The same at `new_obs`, for `bootstrap`.
        fqe: The kind of model to fit: `auto`, `tabular` or `neural`.
        fqe_updates: The gradient steps of a neural one.
        fit_behaviour: Estimate `action_logp` by cloning the logged actions.
        logging_policies: All the policies that made the log, if there are several. Their weights are then
            balanced.
        cluster: The column whose episodes are resampled together, or `none`. By default, one with a usual
            name for a user, such as `user_id`.
        seed: Decides the bootstrap's resamples, and the fits.
        output: Also save the result here, as JSON. `{time}` in the name stands for now.
        report: Also save a page with charts here, as HTML. `{time}` likewise.

    Returns:
        The estimates, 95% intervals, verdicts and ranking that docs/results.md describes.
    """
    options, reading = EvaluationOptions.from_arguments(locals()), read_options(locals())
    reading = replace(reading, columns=WantedColumns(options.columns, is_usual))
    reader, now = SourceReader(source_roots(data, storage_options), reading), compact_time(time.time())
    saved, page = (
        None if path is None else os.fspath(path).replace("{time}", now) for path in (output, report)
    )
    job = EvaluateJob(
        reader,
        options,
        None if saved is None else Location.of(saved, storage_options),
        None if page is None else report_location(page, storage_options),
    )
    return Run(job, workers, beam_args)


@dataclass(kw_only=True)
class EvaluateState(ReadState):
    models: Any = None
    fingerprint: str = ""
    tally: Tally | None = None


@dataclass(frozen=True)
class EvaluateJob(Job[EvaluateState]):
    """The job of `evaluate`. The result also goes to `output` as JSON and to `report` as HTML."""

    reader: SourceReader
    options: EvaluationOptions
    output: Location | None = None
    report: Location | None = None

    @property
    def phases(self) -> Sequence[Phase[Any]]:
        return [*reading_phases(self.reader), *[Fit(self)] * self.options.fits, Score(self)]

    def start(self, run: str | None) -> EvaluateState:
        if self.report is not None:
            self.report.size()  # A missing bucket or a refused key should not wait until the work is done.
        if self.output is not None:
            self.output.check_writable()
        if self.output is not None and self.output.exists() and not _is_a_result(self.output):
            raise UsageError(
                "something that is not a result is there",
                "Give a new name.",
                place=f"{option('output')} {self.output}",
            )
        return EvaluateState()

    def result(self, state: EvaluateState) -> Json:
        tally, notes, where = state.tally, state.notes, self.reader.options.where
        assert tally is not None
        if where is not None and not tally.stats.totals.steps:
            raise DataError(where.none_selected)
        if self.reader.options.id_scope == "source":
            for error in find_copies(notes.samples, {}).values():
                raise error
        result = Evaluator(self.options).result(tally, several_loggers=len(notes.policies) > 1)
        sources = [{"path": str(root), "commit": notes.commits.get(str(root))} for root in self.reader.roots]
        result |= {
            "warnings": note_warnings(notes) + result["warnings"],
            "data": {"sources": sources, "where": where and where.text, "fingerprint": state.fingerprint},
            "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "rollbeam": importlib.metadata.version("rollbeam"),
        }
        if self.output is not None:
            self.output.write_bytes(json.dumps(result, allow_nan=False, indent=1).encode() + b"\n")
        if self.report is not None:
            from rollbeam.report.pages.evaluation import evaluation_page

            self.report.write_bytes(evaluation_page(result).encode(errors="backslashreplace"))
        return result


@dataclass(frozen=True)
class Fit(Phase[EvaluateState]):
    """Has one worker read all the data and fit the models."""

    job: EvaluateJob

    def plan(self, state: EvaluateState) -> Sequence[list[Work]]:
        return [state.work]

    def amount(self, items: Sequence[list[Work]]) -> tuple[str, int | None]:
        return "percent of the fit", 100

    def digest(self, items: Sequence[list[Work]]) -> str:
        return work_digest([work for item in items for work in item])

    def worker(self, monitor: Monitor) -> Worker:
        shown = 0

        def show(share: float) -> None:
            nonlocal shown
            monitor.advance(int(100 * share) - shown)
            shown = int(100 * share)

        def fit(work: list[Work]) -> Any:
            batches = (batch for each in work for batch in self.job.reader.read(each, Notes()))
            return Evaluator(self.job.options).fit(batches, show)

        return Mapper(fit)

    def finish(self, state: EvaluateState, receipts: list[Any]) -> None:
        (state.models,) = receipts


@dataclass(frozen=True)
class Score(Phase[EvaluateState]):
    """Scores the logged steps under each policy, and merges the workers' sums."""

    job: EvaluateJob

    def plan(self, state: EvaluateState) -> Sequence[_Share]:
        work, state.work = state.work, []
        contents = " ".join(sorted(fingerprint for each in work for fingerprint in each.fingerprints))
        state.fingerprint = hashlib.sha256(contents.encode()).hexdigest()
        size = 1 + len(work) // _MOST_SHARES
        return [(state.models, work[start : start + size]) for start in range(0, len(work), size)]

    def amount(self, items: Sequence[_Share]) -> tuple[str, int | None]:
        return steps_in([work for _, share in items for work in share])

    def digest(self, items: Sequence[_Share]) -> str:
        return work_digest([work for _, share in items for work in share])

    def worker(self, monitor: Monitor) -> Worker:
        return _Scorer(self.job, monitor)

    def merge(self, receipts: list[tuple[Tally, Notes]]) -> list[tuple[Tally, Notes]]:
        return [self._merged(receipts, None, Notes())] if len(receipts) > 1 else receipts

    def finish(self, state: EvaluateState, receipts: list[tuple[Tally, Notes]]) -> None:
        state.tally, _ = self._merged(receipts, state.models, state.notes)

    def _merged(self, receipts: list[tuple[Tally, Notes]], models: Any, notes: Notes) -> tuple[Tally, Notes]:
        evaluator = Evaluator(self.job.options)
        for _, more in receipts:
            notes.merge(more)
        return evaluator.merge([evaluator.start(models), *(tally for tally, _ in receipts)]), notes


class _Scorer:
    def __init__(self, job: EvaluateJob, monitor: Monitor) -> None:
        self._reader, self._evaluator, self._monitor = job.reader, Evaluator(job.options), monitor
        self._tally: Tally | None = None
        self._notes = Notes()

    def process(self, item: _Share) -> None:
        self._tally = self._tally or self._evaluator.start(item[0])
        for work in item[1]:
            for batch in read_work(self._reader, work, self._notes, self._monitor):
                add_episodes(self._notes.samples, work.owners, batch)
                self._evaluator.add(self._tally, batch)

    def finish(self) -> list[tuple[Tally, Notes]]:
        return [] if self._tally is None else [(self._evaluator.flush(self._tally), self._notes)]

    def discard(self) -> None:
        pass


def _is_a_result(location: Location) -> bool:
    """Whether a file is an earlier result, or empty as `mktemp` leaves it."""
    if (size := location.size()) is None:
        return False
    with location.open() as file:
        return not size or _RESULT_START.match(file.read(256)) is not None
