"""From logged episodes to the few numbers a step that the estimators need."""

from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pyarrow as pa

from rollbeam.acting.policies.base import Policy
from rollbeam.acting.policies.scoring import predictions, score_actions
from rollbeam.acting.policies.spec import PolicySpec
from rollbeam.acting.space_leaves import is_continuous
from rollbeam.episodes.batch import Episodes, concat
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import leaf_spaces, same_values
from rollbeam.errors import DataError, UsageError
from rollbeam.estimators.registry import ESTIMATORS
from rollbeam.evaluation import inputs
from rollbeam.evaluation.audit import Coverage, LoggedChoices
from rollbeam.evaluation.clusters import cluster_columns
from rollbeam.evaluation.inputs import is_usual, time_columns
from rollbeam.evaluation.markov.sample import EpisodeSample, is_small
from rollbeam.evaluation.models.steps import first_step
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
        self.options, self._spec = options, spec
        sources = [candidate.source for candidate in options.candidates]
        spaces = spec.observation, spec.action
        self.hashes = tuple(
            None if isinstance(source, ColumnPolicy) else source.fingerprint(spaces) for source in sources
        )
        self.policies = [each.load(*spaces) if isinstance(each, PolicySpec) else each for each in sources]
        self.loggers = [each.load(*spaces) for each in options.logging_policies]
        self._loaded = [policy for policy in self.policies if isinstance(policy, Policy)]
        self.needs_whole = bool(self.loggers) or any(policy.is_recurrent for policy in self._loaded)
        self._samples = bool(options.markov) and is_small(spec)
        self._unweighted: set[int] | None = None

    def logged_columns(self, pieces: Episodes) -> dict[str, Array]:
        """What is taken from the data whatever the policy, checked."""
        self._check_spaces(pieces)
        options = self.options
        rewards = inputs.rewards_of(pieces) if options.estimators else inputs.optional(pieces, "rewards")
        columns = {"rewards": rewards}
        if "weights_seq_no" in pieces.columns:
            columns["weights_seq_no"] = inputs.optional(pieces, "weights_seq_no")
        if options.estimators:
            columns |= cluster_columns(pieces, options.cluster, options.seed)
            columns |= time_columns(pieces)
        if (
            options.uses_weights
            and not options.fit_behaviour
            and len(self._deterministic(pieces)) < len(self.policies)
        ):
            columns["action_logp"] = inputs.logged_logp(pieces)
        if options.truncation == "bootstrap":
            inputs.truncated_rows(pieces)
        return columns

    def unscored(self, pieces: Episodes) -> Episodes:
        """The checked pieces with only what `score` reads, to wait until their episodes are whole."""
        self.logged_columns(pieces)
        return pieces.conformed(pieces.schema.select(WantedColumns(self.options.columns, is_usual)))

    def sample(self, pieces: Episodes, sample: EpisodeSample) -> None:
        """Offer the pieces to the sample, with what a Markov model reads and their clusters and times."""
        if not self._samples or (kept := sample.wanted(pieces)) is None:
            return
        read = {"obs", "actions", "raw_actions"} | {
            each.name for each in self.policies if isinstance(each, ColumnPolicy)
        }
        columns = {name: kept.steps[name] for name in kept.columns if name in read}
        columns |= cluster_columns(kept, self.options.cluster, self.options.seed) | time_columns(kept)
        if "action_logp" in kept.columns:
            columns["action_logp"] = inputs.optional(kept, "action_logp")
        spaces = {name: space for name, space in kept.spec.spaces.items() if name in read}
        steps = pa.record_batch(columns | {"rewards": inputs.rewards_of(kept)})
        sample.add(replace(kept, spec=replace(kept.spec, spaces=spaces), steps=steps))

    def score(self, episodes: Episodes, tally: Tally) -> Episodes:
        """The scored batch. What single steps show is added to `tally`."""
        if tally.models is None or (mixture := tally.models.mixture) is None:
            return self._score(episodes, tally)
        mixed, owners = mixture.logp(self.loggers, episodes)
        if mixture.is_one_step:  # The policies together may cover what none does alone.
            steps = episodes.steps.select([name for name in episodes.columns if name != "action_dist_inputs"])
            return self._score(
                replace(episodes, steps=steps).with_column("action_logp", pa.array(mixed)), tally
            )
        by_row = np.repeat(owners, episodes.lengths)
        return concat(
            [
                self._score(episodes.filter(owners == each), tally, each, mixed[by_row == each])
                for each in np.unique(owners).tolist()
            ]
        )

    def _score(
        self, episodes: Episodes, tally: Tally, logger: int = 0, mixed: Array | None = None
    ) -> Episodes:
        """The audit is of the `logger`'s own propensities, while the weights are over the `mixed` ones."""
        options, columns, steps = self.options, self.logged_columns(episodes), tally.steps[logger]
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
            for position, ratio in enumerate(ratios):
                if position in self._deterministic(episodes):
                    ratio[:] = 0.0
                columns[f"ratio/{position}"] = ratio if mixed is None else ratio + (logged - mixed)
            steps.add_ratios(episodes, choices, logged, ratios, columns.get("time"))
        ruled_out = np.array(list(map(Coverage.ruled_out, coverages, logps)))
        steps.add_coverage(choices, ruled_out, [coverage.by_action() for coverage in coverages])
        return replace(episodes, spec=Spec({}), steps=pa.record_batch(columns))

    def _deterministic(self, pieces: Episodes) -> set[int]:
        """The positions of the policies that have no density, and that a chosen model can value instead."""
        if self._unweighted is None:
            options, leaves = self.options, [leaf for _, leaf in leaf_spaces(self._spec.action)]
            has_model = any(
                ESTIMATORS[key].model and not ESTIMATORS[key].weights for key in options.estimators
            )
            self._unweighted = {
                position
                for position, policy in enumerate(self.policies if any(map(is_continuous, leaves)) else ())
                if options.asked != "named"
                and isinstance(policy, Policy)
                and (has_model or (self._samples and not policy.is_recurrent))
                and next(predictions(policy, first_step(pieces)))[1].chosen
            }
        return self._unweighted

    def _logp(self, position: int, episodes: Episodes, coverage: Coverage) -> Array:
        options, candidate = self.options, self.options.candidates[position]
        if isinstance(policy := self.policies[position], ColumnPolicy):
            if policy.kind == "choice":
                coverage.choose(inputs.chosen_actions(episodes, policy))
            return inputs.column_logp(episodes, policy)
        if position in self._deterministic(episodes):
            return np.full(episodes.num_steps, np.nan)
        try:
            scores = score_actions(policy, episodes, coverage.visit)
        except UsageError:
            if options.uses_weights or not options.estimators:
                raise
            return np.full(episodes.num_steps, np.nan)  # A model also values a policy that has no density.
        return inputs.target_logp(episodes, scores, f"the log-probability from policy {candidate.name!r}")

    def _model_values(self, position: int, episodes: Episodes, models: Models) -> dict[str, Array]:
        options, candidate, columns = self.options, self.options.candidates[position], {}
        if candidate.q_column and candidate.v_column:
            columns["q"] = inputs.model_values(episodes, candidate.q_column)
            columns["v"] = inputs.model_values(episodes, candidate.v_column)
        if name := candidate.next_v_column:
            columns["tail"] = inputs.tails(episodes, inputs.optional(episodes, name), name)
        if models is not None and options.fqe and isinstance(policy := self.policies[position], Policy):
            q, v, v_next = models.values(position, policy, episodes)
            what = f"the value that the model fitted for policy {candidate.name!r} gives"
            columns |= {"q": inputs.fitted(episodes, q, what), "v": inputs.fitted(episodes, v, what)}
            if options.truncation == "bootstrap":
                columns["tail"] = inputs.tails(episodes, v_next, f"{what} new_obs")
        return columns

    def _check_spaces(self, pieces: Episodes) -> None:
        if not (self._loaded or self.loggers) or pieces.spec == self._spec:
            return
        for name in ("obs", "actions"):
            first, found = self._spec.spaces[name], pieces.spec.spaces[name]
            if not same_values(first, found):
                raise DataError(
                    f"{name} holds {found}, but earlier episodes have {first}",
                    "Evaluate each environment's episodes separately.",
                    place=f"episode {pieces.id_column[0].as_py()}",
                )
