"""Which estimators run for each policy, given what was asked for and what the log allows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rollbeam.episodes.schema import Spec
from rollbeam.errors import option
from rollbeam.estimators.registry import ESTIMATORS, Estimator
from rollbeam.evaluation.judging import Judged
from rollbeam.evaluation.options import Candidate, EvaluationOptions
from rollbeam.evaluation.scorer import Scorer
from rollbeam.evaluation.tally import EstimatorSums, Likelihood, Tally
from rollbeam.evaluation.verdicts import USABLE, Doubt, Evidence, MarkovChecks

# By default a linear model is fitted only for so few policies that it takes no longer than the rest.
_LINEAR_POLICIES, _STEPS_FOR_ONE_MORE = 2, 2_000_000
_CONTRADICTED = Doubt(
    "The weights, which need no model, give another value. The observation may hide some state."
)


@dataclass
class PolicyEstimates:
    """One policy's judged estimates by key, and why further estimators could not run."""

    position: int
    candidate: Candidate
    likelihood: Likelihood
    evidence: Evidence
    judged: dict[str, Judged] = field(default_factory=dict)
    refused: dict[str, Doubt] = field(default_factory=dict)

    @property
    def usable(self) -> list[Judged]:
        return sorted(
            (each for each in self.judged.values() if each.value.status == USABLE),
            key=lambda each: each.estimator.rank,
        )

    def add_markov(
        self, estimator: Estimator, log: EstimatorSums, checks: MarkovChecks, options: EvaluationOptions
    ) -> None:
        """A usable estimate from the weights tests the model's, since it assumes less."""

        def judged(checks: MarkovChecks) -> Judged:
            evidence = self.evidence.for_markov(log.policies[self.position], checks)
            return Judged(estimator, self.position, evidence, log, options.return_range)

        found, weighted = judged(checks), [each for each in self.usable if each.estimator.weights]
        is_wrong = weighted and found.contradicts(weighted[0])
        self.judged[estimator.key] = judged(checks._replace(doubts=[_CONTRADICTED])) if is_wrong else found


def estimates_of(
    evidence: Sequence[Evidence],
    log: EstimatorSums,
    tally: Tally,
    options: EvaluationOptions,
    scorer_for: Callable[[Spec], Scorer],
) -> list[PolicyEstimates]:
    policies = [
        PolicyEstimates(position, candidate, tally.likelihoods[position], evidence[position])
        for position, candidate in enumerate(options.candidates)
    ]
    for own in policies:
        for estimator in map(ESTIMATORS.__getitem__, options.summed):
            if own.likelihood.steps or not estimator.weights:  # A policy that has no density has no weights.
                own.judged[estimator.key] = Judged(
                    estimator, own.position, own.evidence, log, options.return_range
                )
    is_needed = options.asked == "named" or not all(own.judged for own in policies)
    # A model of one step gains nothing on the weights.
    if options.markov and (is_needed or evidence[0].longest > 1):
        _add_markov(policies, log, tally, options, scorer_for, is_needed)
    return policies


def _add_markov(
    policies: Sequence[PolicyEstimates],
    log: EstimatorSums,
    tally: Tally,
    options: EvaluationOptions,
    scorer_for: Callable[[Spec], Scorer],
    is_needed: bool,
) -> None:
    from rollbeam.evaluation.markov.fitting import MarkovModels

    models = MarkovModels(tally.sample.episodes(), scorer_for, log, options)
    for estimator in map(ESTIMATORS.__getitem__, options.markov):
        if estimator.markov == "linear" and options.asked != "named" and models.has_table:
            continue
        if estimator.markov == "linear" and options.asked == "default" and not is_needed:
            if all(own.usable for own in policies):
                continue
            if len(policies) > _LINEAR_POLICIES + tally.stats.totals.steps // _STEPS_FOR_ONE_MORE:
                later = Doubt(
                    "", remedy=f"A linear model may answer: add {option('estimators', estimator.key)}."
                )
                for own, refusal in zip(policies, models.refusals(estimator), strict=True):
                    own.refused[estimator.key] = refusal or later
                continue
        for own, fit in zip(policies, models.fit(estimator), strict=True):
            if isinstance(fit, Doubt):
                own.refused[estimator.key] = fit
            else:
                own.add_markov(estimator, *fit, options)
