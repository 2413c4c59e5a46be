"""`rollbeam evaluate`: one reading of the data for all policies."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rollbeam.episodes.batch import Episodes
from rollbeam.errors import DataError
from rollbeam.evaluation.evaluator import Evaluator
from rollbeam.evaluation.options import EvaluationOptions
from rollbeam.io.records import Json, LogState
from rollbeam.io.sources import SourceReader
from rollbeam.pipelines.lanes import Lanes, current_notes
from rollbeam.pipelines.planning import plan_locally, read_with_progress
from rollbeam.pipelines.running import Progress
from rollbeam.report.summaries import note_warnings


def _read(work: Any, reader: SourceReader) -> Iterator[Episodes]:
    return read_with_progress(reader, work, current_notes())


def _tallying(reader: SourceReader, options: EvaluationOptions) -> Any:
    import apache_beam as beam

    from rollbeam.transforms.evaluate import TallyEpisodes

    return "Read" >> beam.FlatMap(_read, reader) | TallyEpisodes(options)


@dataclass(frozen=True)
class EvaluateJob:
    reader: SourceReader
    options: EvaluationOptions

    def run_locally(self, lanes: Lanes, progress: Progress) -> Json:
        work = plan_locally(self.reader, LogState(), lanes.notes, lanes, progress)
        tallies, _ = lanes.run(functools.partial(_tallying, self.reader, self.options), work)
        evaluator, where = Evaluator(self.options), self.reader.options.where
        tally = evaluator.flush(evaluator.merge(tallies))
        if where is not None and not tally.steps and not len(tally.unfinished):
            raise DataError(where.none_selected)
        result = evaluator.result(tally)
        return result | {"warnings": note_warnings(lanes.notes) + result["warnings"]}

    def graph(self, pipeline: Any) -> Any:
        import apache_beam as beam

        from rollbeam.transforms.evaluate import EvaluateFn
        from rollbeam.transforms.read import ReadSources

        return pipeline | ReadSources(self.reader) | beam.CombineGlobally(EvaluateFn(self.options))
