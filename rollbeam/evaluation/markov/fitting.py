"""From a sample of episodes to the sums that a Markov estimator is worked out and judged by."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rollbeam.acting.policies.base import Policy
from rollbeam.acting.space_leaves import is_continuous
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array, leaves
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import Text, leaf_spaces
from rollbeam.errors import mapped
from rollbeam.estimators.accumulator import PerEpisode, accumulate, logged_return
from rollbeam.estimators.contrasts import Contrasts
from rollbeam.estimators.periods import PeriodSums
from rollbeam.estimators.registry import Estimator
from rollbeam.estimators.weighting import Target
from rollbeam.evaluation.audit import code_of, features_of
from rollbeam.evaluation.clusters import Clusters, group_keys
from rollbeam.evaluation.inputs import optional
from rollbeam.evaluation.markov.chain import Model, Transitions, Valuation, mean_weight
from rollbeam.evaluation.markov.checks import checks_of, sample_doubts
from rollbeam.evaluation.markov.hidden_state import HiddenStateTest
from rollbeam.evaluation.markov.linear import LinearModel
from rollbeam.evaluation.markov.sample import MOST_NUMBERS
from rollbeam.evaluation.markov.table import Table, numbered
from rollbeam.evaluation.models.counts import codes_of, suits_a_table
from rollbeam.evaluation.models.steps import first_step
from rollbeam.evaluation.models.target_actions import MOST_LISTED_ACTIONS, ChoiceForm, received_actions
from rollbeam.evaluation.options import ColumnPolicy, EvaluationOptions
from rollbeam.evaluation.scorer import Scorer
from rollbeam.evaluation.tally import EstimatorSums
from rollbeam.evaluation.verdicts import Doubt, MarkovChecks
from rollbeam.learning.features import Features

_MOST_STATES, _FEWEST_VISITS = 20_000, 10  # Of an average state, if the spaces do not declare them few.
# A linear model takes the episodes that hold this many steps, and more if those are too few episodes.
_LINEAR_STEPS, _LINEAR_EPISODES, _MOST_LINEAR_STEPS = 1 << 16, 100, 1 << 18
_LARGEST_NUMBER = 1e30


class MarkovFit(NamedTuple):
    """The sums of the sample, which all policies share, and one policy's checks."""

    log: EstimatorSums
    checks: MarkovChecks


class MarkovModels:
    """The models of one sample of episodes, which is None if they are too large to be sampled."""

    def __init__(
        self,
        episodes: Episodes | None,
        scorer_for: Callable[[Spec], Scorer],
        log: EstimatorSums,
        options: EvaluationOptions,
    ) -> None:
        is_known = episodes is not None and all(episodes.known(name).all() for name in ("obs", "actions"))
        self._sample, self._scorer_for, self._options, self._log = (
            episodes if is_known else None,
            scorer_for,
            options,
            log,
        )
        self._table = None if self._sample is None else _table_of(self._sample, options.gamma)

    @property
    def has_table(self) -> bool:
        return self._table is not None

    def refusals(self, estimator: Estimator) -> list[Doubt | None]:
        """For each policy, why this estimator cannot value it, if that shows before a fit."""
        if (episodes := self._sample) is None:
            cause = (
                f"It needs every observation and action, each of up to {MOST_NUMBERS} numbers, and episodes "
                "that fit in its sample."
            )
            return [Doubt(cause)] * len(self._options.candidates)
        return [
            self._refusal(estimator, episodes, policy) for policy in self._scorer_for(episodes.spec).policies
        ]

    def fit(self, estimator: Estimator) -> list[MarkovFit | Doubt]:
        """For each policy its fit, or why there is none."""
        refusals = self.refusals(estimator)
        if (episodes := self._sample) is None:
            return list(filter(None, refusals))
        scorer = self._scorer_for(episodes.spec)
        able = {position: policy for position, policy in enumerate(scorer.policies) if not refusals[position]}
        model: Model | None = None
        if able and estimator.markov == "linear":
            model, valued = self._linear(episodes, able)
        elif able and (model := self._table):
            chances = {position: model.probabilities(policy) for position, policy in able.items()}
            valued = {position: model.value(each) for position, each in chances.items() if each is not None}
        fits = self._fits(estimator, model, valued) if model and valued else {}
        varying = Doubt(
            "Its column depends on more than the observation.",
            remedy=f"Give all that the policy sees with {mapped('obs', 'A,B')}.",
        )
        return [fits.get(position) or refusal or varying for position, refusal in enumerate(refusals)]

    def _refusal(
        self, estimator: Estimator, episodes: Episodes, policy: Policy | ColumnPolicy
    ) -> Doubt | None:
        if isinstance(policy, Policy) and policy.is_recurrent:
            return Doubt("The policy is recurrent, so the observation is not its whole state.")
        if estimator.markov == "table":
            cause = "A table needs discrete actions, and states that come again."
            return None if self.has_table else Doubt(cause)
        if isinstance(policy, ColumnPolicy):
            remedy = "Give the policy itself, so that a model can value it."
            return Doubt("A column does not say what the policy would have done instead.", remedy=remedy)
        spaces = episodes.spec.observation, episodes.spec.action
        if any(isinstance(leaf, Text) for space in spaces for _, leaf in leaf_spaces(space)):
            return Doubt("Linear features need numbers, not text.")
        kinds = {is_continuous(leaf) for _, leaf in leaf_spaces(episodes.spec.action)}
        if kinds != {True} and (
            True in kinds or len(np.unique(codes_of(episodes.actions, spaces[1]))) > MOST_LISTED_ACTIONS
        ):
            return Doubt(
                f"Linear features take continuous actions, or up to {MOST_LISTED_ACTIONS} discrete ones."
            )
        features = Features(episodes.spec.observation)
        if features.images or features.width > MOST_NUMBERS:
            return Doubt(f"Linear features take up to {MOST_NUMBERS} numbers and choices, and no images.")
        if not all(np.abs(leaf.astype(np.float64)).max() < _LARGEST_NUMBER for leaf in leaves(episodes.obs)):
            return Doubt("Linear features need finite observations.")
        return None

    def _linear(
        self, episodes: Episodes, policies: Mapping[int, Policy | ColumnPolicy]
    ) -> tuple[Model, dict[int, Valuation]]:
        usual, most = np.searchsorted(episodes.offsets[1:], [_LINEAR_STEPS, _MOST_LINEAR_STEPS], "right")
        episodes = episodes.slice(0, min(max(usual, min(_LINEAR_EPISODES, most), 1), len(episodes)))
        steps, valued = Transitions(episodes, self._options.gamma), {}
        models: list[tuple[ChoiceForm, Array, LinearModel]] = []
        for position, policy in policies.items():
            assert isinstance(policy, Policy)
            form, taken = ChoiceForm.of(policy, first_step(episodes)), received_actions(policy, episodes)
            if not (
                form.listed or any(is_continuous(leaf) for _, leaf in leaf_spaces(episodes.spec.action))
            ):  # The space does not list them.
                form = replace(
                    form, listed=tuple(map(tuple, np.unique(taken.astype(np.int64), axis=0).tolist()))
                )
            if not (models and models[-1][0] == form and np.array_equal(models[-1][1], taken)):
                models = [(form, taken, LinearModel(steps, form, taken, self._options.seed))]
            valued[position] = models[-1][2].value(policy)
        return models[-1][2], valued

    def _fits(
        self, estimator: Estimator, model: Model, valued: Mapping[int, Valuation]
    ) -> dict[int, MarkovFit]:
        steps, options, count = model.steps, self._options, len(model.steps.firsts)
        logged, test = self._log.policies[0].episodes, HiddenStateTest(model)
        returns = np.add.reduceat(options.gamma**steps.t * steps.rewards, steps.firsts)
        positions = range(len(options.candidates))
        # An episode's pseudo-value is the estimate plus its own influence, so their mean is the estimate.
        values, weights = np.zeros((len(positions), count)), np.ones((len(positions), len(steps)))
        checks, unlike = {}, sample_doubts(returns, self._log.policies[0].moments[logged_return])
        for position, each in valued.items():
            influences = np.add.reduceat(each.influences, steps.firsts)
            values[position] = each.first_values + influences - influences.mean()
            if each.corrections is not None:
                values[position] += np.add.reduceat(each.corrections, steps.firsts) + influences.mean()
            weights[position] = each.weights / mean_weight(each)
            checks[position] = checks_of(each, values[position], test.dependence(each), model, logged)
            checks[position].doubts.extend(unlike)
        (columns, clusters), ones = group_keys(steps.episodes, "cluster"), np.ones_like(values)
        keys = np.where(clusters, clusters, hash_ids(steps.episodes.id_column, options.seed))
        targets = [Target(np.zeros(count), own, own) for own in values]
        sums, _ = accumulate(keys, np.ones(count, np.int64), returns, targets, 1.0, estimator.needs)
        by_row = PerEpisode(steps.rewards, np.abs(steps.rewards), weights, weights, weights)
        by_episode = PerEpisode(returns, np.abs(returns), values, ones, ones)
        log = replace(
            self._log,
            policies=sums,
            contrasts=Contrasts.of(by_row),
            periods=PeriodSums.of(optional(steps.episodes, "time")[steps.firsts], by_episode),
            clusters=Clusters.of(
                columns, clusters, 1 + np.add.reduceat(np.abs(weights - 1), steps.firsts, axis=1)
            ),
        )
        return {position: MarkovFit(log, each) for position, each in checks.items()}


def _table_of(episodes: Episodes, gamma: float) -> Table | None:
    """None if the actions are continuous, or the states too many for the steps."""
    if any(is_continuous(leaf) for _, leaf in leaf_spaces(episodes.spec.action)):
        return None
    first = episodes.steps["obs"][: 2 * _MOST_STATES]  # Continuous states show at once.
    numbers = [values for _, values in features_of(first, episodes.spec.observation, "", MOST_NUMBERS)]
    if numbered(code_of(numbers)).max() >= _MOST_STATES:
        return None
    table = Table(Transitions(episodes, gamma))
    is_few = table.states * _FEWEST_VISITS <= episodes.num_steps or suits_a_table(episodes.spec)
    return table if is_few and table.states <= _MOST_STATES else None
