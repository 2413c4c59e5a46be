"""Off-policy evaluation as a Beam combiner."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from rollbeam.episodes.batch import Episodes
from rollbeam.evaluation.candidates import ModelColumn, Policies
from rollbeam.evaluation.evaluator import Evaluator
from rollbeam.evaluation.options import EvaluationOptions
from rollbeam.evaluation.tally import Tally
from rollbeam.transforms.dask_checks import check_before_running
from rollbeam.transforms.evaluate_windows import EvaluateWindows


class _TallyingFn(beam.CombineFn):
    def __init__(self, options: EvaluationOptions, models: Any = None) -> None:
        super().__init__()
        self._evaluator, self._models = Evaluator(options), models

    def create_accumulator(self) -> Tally:
        return self._evaluator.start(self._models)

    def add_input(self, tally: Tally, episodes: Episodes) -> Tally:
        return self._evaluator.add(tally, episodes)

    def merge_accumulators(self, tallies: Iterable[Tally]) -> Tally:
        return self._evaluator.merge(tallies)

    def compact(self, tally: Tally) -> Tally:
        return self._evaluator.flush(tally)


class EvaluateFn(_TallyingFn):
    """Combines `Episodes` into an evaluation's result."""

    def extract_output(self, tally: Tally) -> dict[str, Any]:
        return self._evaluator.result(tally)


class _TallyFn(_TallyingFn):
    def extract_output(self, tally: Tally) -> Tally:
        return tally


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

    Output: one dict of estimates, 95% intervals, verdicts and a ranking, described in docs/evaluation.md.
    Input in fixed or sliding windows, as a stream must be, gives one for each window, even if no episode is
    whole in it; see docs/streams.md.

    Nothing is written. Running again gives the same result up to rounding, on any runner and any number of
    workers. Runners that combine before they shuffle move only sums and the pieces of unfinished episodes.
    To fit a model, one worker also reads all the episodes as a side input.

    Args:
        policies: A policy spec, a list of them, or a mapping from name to spec. `prob:NAME` takes the
            probabilities of the logged actions from a column, and `column:NAME` their logarithms.
        action_names: The actions as the logs spell them, in the order of the policies' outputs.
        gamma: The discount, from 0 to 1.
        estimators: Keys from docs/evaluation.md, such as `wpdis` and `wdr`, or `all` or `none`. Some fit a
            model unless columns give one. By default, those that need no fit.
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
        cluster: The column whose episodes are resampled together, or `none`. By default, one with a usual
            name for a user, such as `user_id`.
        seed: Decides the bootstrap's resamples, and the fits.
        storage_options: For fsspec, to read policy files.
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
        cluster: str | None = None,
        seed: int = 0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._options = EvaluationOptions.from_arguments(locals())
        self.with_input_types(Episodes).with_output_types(dict[str, Any])

    def expand(self, episodes: beam.PCollection) -> beam.PCollection:
        check_before_running(episodes.pipeline)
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


class TallyEpisodes(beam.PTransform):
    """`Episodes` in, one `Tally` out, to be merged with other pipelines' by `Evaluator.merge`.

    An empty input gives an empty tally. Nothing is written, so it is safe to run again.
    """

    def __init__(self, options: EvaluationOptions, models: Any = None) -> None:
        super().__init__()
        self._options, self._models = options, models
        self.with_input_types(Episodes).with_output_types(Tally)

    def expand(self, episodes: beam.PCollection) -> beam.PCollection:
        return episodes | beam.CombineGlobally(_TallyFn(self._options, self._models)).with_output_types(Tally)
