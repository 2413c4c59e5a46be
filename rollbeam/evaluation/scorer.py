"""From logged episodes to the few numbers a step that the estimators need."""

from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pyarrow as pa

from rollbeam.acting.policy import Policy
from rollbeam.acting.policy_spec import PolicySpec
from rollbeam.acting.scoring import score_actions
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import same_values
from rollbeam.episodes.spec import Spec
from rollbeam.errors import DataError, UsageError
from rollbeam.evaluation import inputs
from rollbeam.evaluation.candidates import Column
from rollbeam.evaluation.options import EvaluationOptions
from rollbeam.evaluation.ruled_out import RuledOut

if TYPE_CHECKING:
    from rollbeam.evaluation.models.fitting import FittedModels

Models: TypeAlias = "FittedModels | None"

_REPLAYED_COLUMNS = ("obs", "actions", "raw_actions", "action_dist_inputs", "new_obs")


class Scorer:
    """The candidates, loaded for one pair of spaces.

    Its batches have `rewards`, `weights_seq_no` and, for weights, `action_logp`. Candidate number N has
    `logp/N` and `ruled_out/N`, with a model `q/N` and `v/N`, and to go past truncations `tail/N`.
    NaN stands for what is neither known nor needed.
    """

    def __init__(self, options: EvaluationOptions, spec: Spec) -> None:
        self._options, self._spec = options, spec
        sources = [candidate.source for candidate in options.candidates]
        spaces = spec.observation, spec.action
        self.hashes = tuple(
            None if isinstance(source, Column) else source.fingerprint(spaces) for source in sources
        )
        self._policies: dict[int, Policy] = {
            position: source.load(*spaces)
            for position, source in enumerate(sources)
            if isinstance(source, PolicySpec)
        }
        self._recurrent = [position for position, policy in self._policies.items() if policy.is_recurrent]

    def logged_columns(self, pieces: Episodes) -> dict[str, Array]:
        """What is taken from the data whatever the policy, checked."""
        self._check_spaces(pieces)
        options = self._options
        columns = {
            "rewards": inputs.rewards_of(pieces)
            if options.estimators
            else inputs.optional(pieces, "rewards"),
            "weights_seq_no": inputs.optional(pieces, "weights_seq_no"),
        }
        if options.uses_weights and not options.fit_behaviour:
            columns["action_logp"] = inputs.logged_logp(pieces)
        if options.truncation == "bootstrap":
            inputs.truncated_rows(pieces)
        return columns

    def score_pieces(self, pieces: Episodes, models: Models) -> Episodes:
        """Score all that needs no history. Observations stay only if a recurrent policy needs them."""
        columns = self.logged_columns(pieces)
        if models is not None and self._options.fit_behaviour:
            columns["action_logp"] = models.behaviour_logp(pieces)
        for position in range(len(self.hashes)):
            columns |= self._stored(position, pieces)
            if position in self._policies and position not in self._recurrent:
                columns |= self._computed(position, pieces, models)
        if not self._recurrent:
            return replace(pieces, spec=Spec({}), steps=pa.record_batch(columns))
        kept = {name: pieces.steps.column(name) for name in _REPLAYED_COLUMNS if name in pieces.columns}
        return replace(pieces, steps=pa.record_batch(columns | kept))

    def score_whole(self, episodes: Episodes, models: Models) -> Episodes:
        """Replay the recurrent policies over whole episodes of scored pieces, and drop the observations."""
        columns = {name: episodes.steps[name] for name in episodes.columns if name not in _REPLAYED_COLUMNS}
        for position in self._recurrent:
            columns |= self._computed(position, episodes, models)
        return replace(episodes, spec=Spec({}), steps=pa.record_batch(columns))

    def _stored(self, position: int, pieces: Episodes) -> dict[str, Array]:
        candidate, columns = self._options.candidates[position], {}
        if isinstance(candidate.source, Column):
            columns = {
                "logp": inputs.column_logp(pieces, candidate.source),
                "ruled_out": np.zeros(pieces.num_steps),
            }
        if candidate.q_column and candidate.v_column:
            columns["q"] = inputs.model_values(pieces, candidate.q_column)
            columns["v"] = inputs.model_values(pieces, candidate.v_column)
        if name := candidate.next_v_column:
            columns["tail"] = inputs.tails(pieces, inputs.optional(pieces, name), name)
        return {f"{name}/{position}": values for name, values in columns.items()}

    def _computed(self, position: int, episodes: Episodes, models: Models) -> dict[str, Array]:
        options, policy, ruled_out = self._options, self._policies[position], RuledOut(episodes)
        name = options.candidates[position].name
        try:
            scores = score_actions(policy, episodes, ruled_out.visit)
            logp = inputs.target_logp(episodes, scores, f"the log-probability from policy {name!r}")
        except UsageError:
            if options.estimators != ("dm",):  # A model also values a policy that has no density.
                raise
            logp = np.full(episodes.num_steps, np.nan)
        columns = {"logp": logp, "ruled_out": ruled_out.mass}
        if models is not None and options.fqe:
            q, v, v_next = models.values(position, policy, episodes)
            what = f"the value that the model fitted for policy {name!r} gives"
            columns |= {"q": inputs.fitted(episodes, q, what), "v": inputs.fitted(episodes, v, what)}
            if options.truncation == "bootstrap":
                columns["tail"] = inputs.tails(episodes, v_next, f"{what} new_obs")
        return {f"{name}/{position}": values for name, values in columns.items()}

    def _check_spaces(self, pieces: Episodes) -> None:
        if not self._policies or pieces.spec == self._spec:
            return
        for name in ("obs", "actions"):
            first, found = self._spec.spaces[name], pieces.spec.spaces[name]
            if not same_values(first, found):
                raise DataError(
                    f"episode {pieces.id_column[0].as_py()}: {name} holds {found}, but earlier episodes have "
                    f"{first}. Evaluate each environment's episodes separately."
                )
