"""`rollbeam evaluate`: one reading of the data for all policies, after one more if models are fitted."""

import datetime
import functools
import hashlib
import importlib.metadata
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollbeam.episodes.batch import Episodes
from rollbeam.errors import DataError, UsageError, option
from rollbeam.evaluation.evaluator import Evaluator
from rollbeam.evaluation.options import EvaluationOptions
from rollbeam.evaluation.tally import Tally
from rollbeam.io.formats.contract import Notes
from rollbeam.io.records import Json, LogState
from rollbeam.io.sources import Planned, SourceReader, Work
from rollbeam.io.storage import Location
from rollbeam.pipelines.lanes import Lanes, current_notes
from rollbeam.pipelines.planning import plan_locally, read_with_progress
from rollbeam.pipelines.running import Progress
from rollbeam.report.summaries import note_warnings

# Each share carries the fitted models and gives a tally, so their number is capped.
_MOST_SHARES = 1024
_RESULT_START = re.compile(rb'\s*\{\s*"gamma": [^,]+,\s*"truncation": ')


@dataclass
class _Share:
    """Some of the work, and what is known so far. The first also has the plan's notes and fingerprint."""

    tally: Tally
    work: list[Work] = field(default_factory=list)
    notes: Notes = field(default_factory=Notes)
    fingerprint: str = ""


@dataclass(frozen=True)
class EvaluateJob:
    """The result also goes to `output` as JSON and to `report` as HTML."""

    reader: SourceReader
    options: EvaluationOptions
    output: Location | None = None
    report: Location | None = None

    def run_locally(self, lanes: Lanes, progress: Progress) -> Json:
        self._check_destinations()
        work = plan_locally(self.reader, LogState(), lanes.notes, lanes, progress)
        evaluator, models = Evaluator(self.options), None
        if self.options.fits:
            done = [0.0]
            progress("percent of the fit", 100, lambda: int(100 * done[0]))
            models = evaluator.fit(self._read(work, Notes()), functools.partial(done.__setitem__, 0))
            progress("steps", None, lambda: lanes.advanced)
        tallies, _ = lanes.run(functools.partial(_tallying, self.reader, self.options, models), work)
        return self._finish(_Share(evaluator.merge(tallies), [], lanes.notes, _fingerprint(work)))

    def graph(self, pipeline: Any) -> Any:
        import apache_beam as beam

        from rollbeam.transforms.planning import plan_reading
        from rollbeam.transforms.spread import Collect, Spread

        return (
            plan_reading(pipeline, self.reader)
            | "CollectWork" >> Collect()
            | "FitAndShare" >> beam.FlatMap(self._shares)
            | "SpreadShares" >> Spread()
            | "Tally" >> beam.Map(self._tallied)
            | "Merge" >> beam.CombineGlobally(self._merged).without_defaults()
            | "Finish" >> beam.Map(self._checked_finish)
        )

    def _check_destinations(self) -> None:
        """A missing bucket or a refused key should not wait until the work is done."""
        if self.report is not None:
            self.report.size()
        if self.output is not None and self.output.exists() and not _is_a_result(self.output):
            raise UsageError(
                "something that is not a result is there",
                "Give a new name.",
                place=f"{option('output')} {self.output}",
            )

    def _read(self, work: Iterable[Work], notes: Notes) -> Iterator[Episodes]:
        return (batch for item in work for batch in self.reader.read(item, notes))

    def _shares(self, items: Any) -> Iterator[Any]:
        self._check_destinations()
        work, evaluator = [item for item in items if isinstance(item, Work)], Evaluator(self.options)
        models = evaluator.fit(self._read(work, Notes()))
        planned = next(item for item in items if isinstance(item, Planned))
        yield _Share(evaluator.start(models), [], planned.notes, _fingerprint(work))
        count = min(len(work), _MOST_SHARES)
        for share in range(count):
            yield _Share(evaluator.start(models), work[share::count])

    def _tallied(self, share: Any) -> Any:
        from rollbeam.transforms.planning import tick_off

        evaluator, notes = Evaluator(self.options), Notes()
        tick_off(share.work, notes)
        tally = evaluator.start(share.tally.models)
        notes.merge(share.notes)
        for batch in self._read(share.work, notes):
            evaluator.add(tally, batch)
        return _Share(evaluator.flush(tally), [], notes, share.fingerprint)

    def _merged(self, shares: Any) -> Any:
        evaluator = Evaluator(self.options)
        merged = _Share(evaluator.start())
        for share in shares:
            evaluator.merge([merged.tally, share.tally])
            merged.notes.merge(share.notes)
            merged.fingerprint = merged.fingerprint or share.fingerprint
        return merged

    def _checked_finish(self, share: Any) -> Any:
        from rollbeam.transforms.planning import check_all_ticked_off

        check_all_ticked_off(share.notes)
        return self._finish(share)

    def _finish(self, share: Any) -> dict[str, Any]:
        tally, notes, where = share.tally, share.notes, self.reader.options.where
        if where is not None and not tally.ledger.totals.steps:
            raise DataError(where.none_selected)
        result = Evaluator(self.options).result(tally)
        result |= {
            "warnings": note_warnings(notes) + result["warnings"],
            "data": {
                "sources": [
                    {"path": str(root), "commit": notes.commits.get(str(root))} for root in self.reader.roots
                ],
                "where": where and where.text,
                "fingerprint": share.fingerprint,
            },
            "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "rollbeam": importlib.metadata.version("rollbeam"),
        }
        if self.output is not None:
            self.output.write_bytes(json.dumps(result, allow_nan=False, indent=1).encode() + b"\n")
        if self.report is not None:
            from rollbeam.report.pages.evaluation import evaluation_page

            self.report.write_bytes(evaluation_page(result).encode(errors="backslashreplace"))
        return result


def _is_a_result(location: Location) -> bool:
    """Or an empty file, such as `mktemp` leaves."""
    if (size := location.size()) is None:
        return False
    with location.open() as file:
        return not size or _RESULT_START.match(file.read(256)) is not None


def _fingerprint(work: Sequence[Work]) -> str:
    """Of the content of the files that are read, wherever they lie."""
    return hashlib.sha256(
        " ".join(sorted(one for item in work for one in item.fingerprints)).encode()
    ).hexdigest()


def _read(work: Any, reader: SourceReader) -> Iterator[Episodes]:
    return read_with_progress(reader, work, current_notes())


def _tallying(reader: SourceReader, options: EvaluationOptions, models: Any) -> Any:
    import apache_beam as beam

    from rollbeam.transforms.evaluate import TallyEpisodes

    return "Read" >> beam.FlatMap(_read, reader) | TallyEpisodes(options, models)
