"""Off-policy evaluation as a Beam combiner."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import apache_beam as beam

from rollbeam.episodes.batch import Episodes
from rollbeam.evaluation.evaluator import Evaluator
from rollbeam.evaluation.options import EvaluationOptions, ModelColumn, Policies
from rollbeam.evaluation.tally import Tally


class _TallyingFn(beam.CombineFn):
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


class EvaluateFn(_TallyingFn):
    """Combines `Episodes` into an evaluation's result."""

    def extract_output(self, tally: Tally) -> dict[str, Any]:
        return self._evaluator.result(tally)


class _TallyFn(_TallyingFn):
    def extract_output(self, tally: Tally) -> Tally:
        return tally


class Evaluate(beam.PTransform):
    """Estimates each policy's expected discounted return from episodes that another policy logged.

    Input: `Episodes` in the global window, whole or in pieces, in any order, with `rewards` and
    `action_logp`. Open and broken episodes are left out and counted; with no whole one the pipeline fails.

    Output: one dict of estimates, 95% intervals and warnings, described in docs/evaluation.md.

    Nothing is written. Running again gives the same result up to rounding, on any runner and any number of
    workers. Runners that combine before they shuffle move only sums and the pieces of unfinished episodes.

    Args:
        policies: A policy spec, a list of them, or a mapping from name to spec. `column:NAME` takes the
            log-probabilities of the logged actions from the data.
        gamma: The discount, from 0 to 1.
        estimators: Any of `is`, `pdis`, `wis` and `wpdis`, and with a model `dm`, `dr` and `wdr`.
            By default, all that apply.
        q_column: The column with a model's value of the logged action, or a mapping from policy name to one.
        v_column: The same for the model's mean value under the policy.
        seed: Decides the bootstrap's resamples.
        storage_options: For fsspec, to read policy files.
    """

    def __init__(
        self,
        policies: Policies,
        *,
        gamma: float = 1.0,
        estimators: str | Sequence[str] | None = None,
        q_column: ModelColumn = None,
        v_column: ModelColumn = None,
        seed: int = 0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._options = EvaluationOptions.create(
            policies,
            gamma=gamma,
            estimators=estimators,
            q_column=q_column,
            v_column=v_column,
            seed=seed,
            storage_options=storage_options,
        )
        self.with_input_types(Episodes).with_output_types(dict[str, Any])

    def expand(self, episodes: beam.PCollection) -> beam.PCollection:
        return episodes | beam.CombineGlobally(EvaluateFn(self._options)).with_output_types(dict[str, Any])


class TallyEpisodes(beam.PTransform):
    """`Episodes` in, one `Tally` out, to be merged with other pipelines' by `Evaluator.merge`.

    An empty input gives an empty tally. Nothing is written, so it is safe to run again.
    """

    def __init__(self, options: EvaluationOptions) -> None:
        super().__init__()
        self._options = options
        self.with_input_types(Episodes).with_output_types(Tally)

    def expand(self, episodes: beam.PCollection) -> beam.PCollection:
        return episodes | beam.CombineGlobally(_TallyFn(self._options)).with_output_types(Tally)
