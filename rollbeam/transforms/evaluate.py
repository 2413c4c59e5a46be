"""Off-policy evaluation as a Beam combiner."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from rollbeam.episodes.batch import Episodes
from rollbeam.evaluation.evaluator import Evaluator
from rollbeam.evaluation.options import EvaluationOptions, ModelColumn, Policies
from rollbeam.evaluation.tally import Tally
from rollbeam.pipelines.executors.beam import wiring_of
from rollbeam.transforms.streaming.evaluate import EvaluateWindows


class EvaluateFn(beam.CombineFn):
    """Combines `Episodes` into an evaluation's result."""

    def __init__(self, options: EvaluationOptions) -> None:
        super().__init__()
        self._evaluator = Evaluator(options)

    def create_accumulator(self) -> Tally:
        return self._evaluator.start()

    def add_input(self, tally: Tally, episodes: Episodes) -> Tally:
        return self._evaluator.add(tally, episodes)

    def merge_accumulators(self, tallies: Iterable[Tally]) -> Tally:
        return self._evaluator.merge(tallies)

    def compact(self, tally: Tally) -> Tally:
        return self._evaluator.flush(tally)

    def extract_output(self, tally: Tally) -> dict[str, Any]:
        return self._evaluator.result(tally)


class _MergeFn(EvaluateFn):
    def add_input(self, tally: Tally, other: Tally) -> Tally:  # type: ignore[override]
        return self._evaluator.merge([tally, other])


class _TallyBundleFn(beam.DoFn):
    """Tallies with fitted models. As a combiner's side input they would make runners shuffle the episodes."""

    def __init__(self, options: EvaluationOptions) -> None:
        super().__init__()
        self._evaluator = Evaluator(options)

    def start_bundle(self) -> None:
        self._tally: Tally | None = None

    def process(self, episodes: Episodes, models: list[Any]) -> None:
        self._tally = self._evaluator.add(self._tally or self._evaluator.start(models[0]), episodes)

    def finish_bundle(self) -> Iterator[Any]:
        if self._tally is not None:
            yield GlobalWindows.windowed_value_at_end_of_window(self._evaluator.flush(self._tally))


def _fit(_: None, episodes: Iterable[Episodes], options: EvaluationOptions) -> Any:
    return Evaluator(options).fit(episodes)


class Evaluate(beam.PTransform):
    """Estimates each policy's expected discounted return from episodes that another policy logged.

    Input: `Episodes`, whole or in pieces, in any order, with `rewards` and `action_logp`.
    Open and broken episodes are left out and counted; with no whole one an unwindowed run fails.

    Output: one dict of estimates, 95% intervals, verdicts and a ranking, described in docs/results.md.
    Input in fixed or sliding windows, as a stream must be, gives one for each window, even if no episode is
    whole in it; see docs/streams.md.

    Nothing is written. Running again gives the same result up to rounding, on any runner and any number of
    workers. Runners that combine before they shuffle move only sums, a bounded sample of episodes and the
    pieces of unfinished ones. To fit a network or balance weights, one worker also reads all the
    episodes as a side input.

    The arguments are those of `rollbeam.evaluate`.
    """

    def __init__(
        self,
        policies: Policies,
        *,
        action_names: str | Sequence[str] | None = None,
        gamma: float = 1.0,
        estimators: str | Sequence[str] | None = None,
        truncation: str = "end",
        clip_weights: float | None = None,
        return_range: Sequence[float] | None = None,
        q_column: ModelColumn = None,
        v_column: ModelColumn = None,
        next_v_column: ModelColumn = None,
        fqe: str | None = None,
        fqe_updates: int | None = None,
        fit_behaviour: bool = False,
        logging_policies: Policies = None,
        cluster: str | None = None,
        seed: int = 0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._options = EvaluationOptions.from_arguments(locals())
        self.with_input_types(Episodes).with_output_types(dict[str, Any])

    def expand(self, episodes: beam.PCollection) -> beam.PCollection:
        wiring_of(episodes.pipeline).check_before_running(episodes.pipeline)
        options = self._options
        if not (episodes.is_bounded and isinstance(episodes.windowing.windowfn, GlobalWindows)):
            return episodes | EvaluateWindows(options)
        if not options.fits:
            return episodes | beam.CombineGlobally(EvaluateFn(options)).with_output_types(dict[str, Any])
        models = (
            episodes.pipeline
            | beam.Create([None])
            | "Fit" >> beam.Map(_fit, beam.pvalue.AsIter(episodes), options)
        )
        return (
            episodes
            | "Tally"
            >> beam.ParDo(_TallyBundleFn(options), beam.pvalue.AsList(models)).with_output_types(Tally)
            | beam.CombineGlobally(_MergeFn(options)).with_output_types(dict[str, Any])
        )
