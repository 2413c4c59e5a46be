"""From logged episodes to the few numbers a step that the estimators need."""

from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pyarrow as pa

from rollbeam.acting.policies.base import Policy
from rollbeam.acting.policies.scoring import score_actions
from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import same_values
from rollbeam.errors import DataError, UsageError
from rollbeam.evaluation import inputs
from rollbeam.evaluation.audit import Coverage, LoggedChoices
from rollbeam.evaluation.clusters import cluster_columns
from rollbeam.evaluation.inputs import is_usual, time_columns
from rollbeam.evaluation.options import ColumnPolicy, EvaluationOptions
from rollbeam.evaluation.tally import Likelihood, Tally
from rollbeam.io.sources.contract import WantedColumns

if TYPE_CHECKING:
    from rollbeam.evaluation.models.fitting import FittedModels

Models: TypeAlias = "FittedModels | None"


class Scorer:
    """The candidates, loaded for one pair of spaces.

    Scored batches have `rewards`, and where the data has them `weights_seq_no`, the `time_columns` and the
    `cluster_columns`. Candidate number N has its log-ratio in `ratio/N` if there are weights, with a model
    `q/N` and `v/N`, and to go past truncations `tail/N`. NaN stands for what is neither known nor needed.
    """

    def __init__(self, options: EvaluationOptions, spec: Spec) -> None:
        self._options, self._spec = options, spec
        sources = [candidate.source for candidate in options.candidates]
        spaces = spec.observation, spec.action
        self.hashes = tuple(
            None if isinstance(source, ColumnPolicy) else source.fingerprint(spaces) for source in sources
        )
        self._policies: dict[int, Policy] = {
            position: source.load(*spaces)
            for position, source in enumerate(sources)
            if isinstance(source, PolicySpec)
        }
        self.is_recurrent = any(policy.is_recurrent for policy in self._policies.values())

    def logged_columns(self, pieces: Episodes) -> dict[str, Array]:
        """What is taken from the data whatever the policy, checked."""
        self._check_spaces(pieces)
        options = self._options
        rewards = inputs.rewards_of(pieces) if options.estimators else inputs.optional(pieces, "rewards")
        columns = {"rewards": rewards}
        if "weights_seq_no" in pieces.columns:
            columns["weights_seq_no"] = inputs.optional(pieces, "weights_seq_no")
        if options.estimators:
            columns |= cluster_columns(pieces, options.cluster, options.seed)
            columns |= time_columns(pieces)
        if options.uses_weights and not options.fit_behaviour:
            columns["action_logp"] = inputs.logged_logp(pieces)
        if options.truncation == "bootstrap":
            inputs.truncated_rows(pieces)
        return columns

    def unscored(self, pieces: Episodes) -> Episodes:
        """The checked pieces with only what `score` reads, to wait until a recurrent policy has them all."""
        self.logged_columns(pieces)
        return pieces.conformed(pieces.schema.select(WantedColumns(self._options.columns, is_usual)))

    def score(self, episodes: Episodes, tally: Tally) -> Episodes:
        """The scored batch. What single steps show is added to `tally`."""
        options, columns = self._options, self.logged_columns(episodes)
        logged = columns.pop("action_logp", None)
        if tally.models is not None and options.fit_behaviour:
            logged = tally.models.behaviour_logp(episodes)
        choices = LoggedChoices(episodes, logged)
        coverages, logps = [Coverage(choices) for _ in options.candidates], []
        for position, coverage in enumerate(coverages):
            logps.append(self._logp(position, episodes, coverage))
            values = self._model_values(position, episodes, tally.models)
            columns |= {f"{name}/{position}": column for name, column in values.items()}
        tally.add_likelihoods(dict(enumerate(map(Likelihood.of, logps))))
        if logged is not None:
            ratios = [logp - logged for logp in logps]
            columns |= {f"ratio/{position}": ratio for position, ratio in enumerate(ratios)}
            tally.steps.add_ratios(episodes, choices, logged, ratios, columns.get("time"))
        ruled_out = np.array(list(map(Coverage.ruled_out, coverages, logps)))
        tally.steps.add_coverage(choices, ruled_out, [coverage.by_action() for coverage in coverages])
        return replace(episodes, spec=Spec({}), steps=pa.record_batch(columns))

    def _logp(self, position: int, episodes: Episodes, coverage: Coverage) -> Array:
        options, candidate = self._options, self._options.candidates[position]
        if isinstance(candidate.source, ColumnPolicy):
            return inputs.column_logp(episodes, candidate.source)
        try:
            scores = score_actions(self._policies[position], episodes, coverage.visit)
        except UsageError:
            if options.uses_weights or not options.estimators:
                raise
            return np.full(episodes.num_steps, np.nan)  # A model also values a policy that has no density.
        return inputs.target_logp(episodes, scores, f"the log-probability from policy {candidate.name!r}")

    def _model_values(self, position: int, episodes: Episodes, models: Models) -> dict[str, Array]:
        options, candidate, columns = self._options, self._options.candidates[position], {}
        if candidate.q_column and candidate.v_column:
            columns["q"] = inputs.model_values(episodes, candidate.q_column)
            columns["v"] = inputs.model_values(episodes, candidate.v_column)
        if name := candidate.next_v_column:
            columns["tail"] = inputs.tails(episodes, inputs.optional(episodes, name), name)
        if models is not None and options.fqe:
            q, v, v_next = models.values(position, self._policies[position], episodes)
            what = f"the value that the model fitted for policy {candidate.name!r} gives"
            columns |= {"q": inputs.fitted(episodes, q, what), "v": inputs.fitted(episodes, v, what)}
            if options.truncation == "bootstrap":
                columns["tail"] = inputs.tails(episodes, v_next, f"{what} new_obs")
        return columns

    def _check_spaces(self, pieces: Episodes) -> None:
        if not self._policies or pieces.spec == self._spec:
            return
        for name in ("obs", "actions"):
            first, found = self._spec.spaces[name], pieces.spec.spaces[name]
            if not same_values(first, found):
                raise DataError(
                    f"{name} holds {found}, but earlier episodes have {first}",
                    "Evaluate each environment's episodes separately.",
                    place=f"episode {pieces.id_column[0].as_py()}",
                )
