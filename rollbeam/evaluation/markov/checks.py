"""Whether a Markov model's value of a policy can be trusted. docs/long-episodes.md gives the rules."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.errors import option
from rollbeam.estimators.diagnostics import HOPELESS_ESS, LOW_ESS, STANDARD_ERRORS
from rollbeam.estimators.intervals import NORMAL_QUANTILE
from rollbeam.estimators.logspace import Moments
from rollbeam.evaluation.markov.chain import Model, Valuation, mean_weight
from rollbeam.evaluation.markov.hidden_state import Dependence
from rollbeam.evaluation.markov.matching import MOST_DIMENSIONS
from rollbeam.evaluation.verdicts import CLOSER, ROUGH, UNUSABLE, USABLE, Doubt, MarkovChecks

# In each pair, the first makes an estimate rough and the second unusable.
_THIN, _NEGATIVE, _UNFINISHED = (0.02, 0.25), (0.25, 1.0), (1e-4, 0.01)
_STRONG_DEPENDENCE = 0.02  # A share of an outcome's variance.
_STATUSES = USABLE, ROUGH, UNUSABLE
_CORRECTION = 1.5, 4.0  # In half-widths of the interval.
_MOST_MISFIT = 0.3  # Beyond this, as in tasks with little noise, intervals were found not to hold.
_LEFT_UNCORRECTED = 0.5  # Matching finds only some of a model's bias.
_ROUNDING = 1e-6
_UNSEEN_STEPS, _UNSEEN_PER_SINGLE = 0.01, 3


def checks_of(
    valued: Valuation, values: Array, hidden: Dependence | None, model: Model, episodes: int
) -> MarkovChecks:
    """`values` has the sampled episodes' pseudo-values, and `episodes` counts all that were logged."""
    weights, errors, count = valued.weights, valued.errors * mean_weight(valued), len(values)
    rounding = _ROUNDING * abs(float(values.mean()))
    half_width = NORMAL_QUANTILE * float(values.std()) / math.sqrt(count) + rounding
    total = float(weights.sum())
    ess = total**2 / float(weights @ weights) if total > 0 else 0.0
    negative = -float(weights[weights < 0].sum()) / total if total > 0 else math.inf
    unknown = valued.unseen * valued.stake + abs(valued.course.past_the_logs)
    # The logging policy itself meets unlogged pairs, as often as its log has pairs with one visit.
    usual = _UNSEEN_STEPS + _UNSEEN_PER_SINGLE * (valued.singles + 1) / count
    uncovered = max(
        _grade(valued.thin, _THIN),
        _grade(negative, _NEGATIVE),
        (ess < LOW_ESS) + (ess < HOPELESS_ESS),
        valued.unseen > usual or unknown > 2 * half_width,
    )
    correction = 0.0 if valued.corrections is None else abs(float(valued.corrections.sum())) / count
    doubts = [
        *_guards(valued, uncovered, hidden, model),
        *_misfits(
            valued,
            max(_grade(correction, np.multiply(_CORRECTION, half_width).tolist()), valued.is_unstable),
            model,
        ),
    ]
    if valued.misfit > _MOST_MISFIT and np.abs(valued.influences).sum() / count > half_width:
        doubts.append(
            Doubt("The linear model's errors come more from its form than from chance.", remedy=_network())
        )
    report = {
        "episodes": count,
        "steps": len(weights),
        "hidden_state": hidden is not None,
        "stays_in_data": not uncovered,
        "thin": valued.thin,
        "ess": ess,
    }
    spread = Moments.of(np.zeros(len(errors)), errors), (float(errors.min()), float(errors.max()))
    return MarkovChecks(
        doubts, rounding + unknown + _LEFT_UNCORRECTED * correction, *spread, count < episodes, report
    )


def sample_doubts(returns: Array, logged: Moments) -> list[Doubt]:
    """Whether the sampled episodes' returns are unlike all `logged` ones, as when huge ones are left out."""
    mean, error = math.exp(logged.scale) * logged.mean, float(returns.std()) / math.sqrt(len(returns))
    is_unlike = abs(float(returns.mean()) - mean) > STANDARD_ERRORS * error + _ROUNDING * (
        abs(mean) + logged.deviation
    )
    return [Doubt("The sample of episodes that the model was fitted to is unlike the whole log.")] * is_unlike


def _network() -> str:
    return f"A network may fit better: add {option('estimators', 'all')}."


def _grade(value: float, limits: Sequence[float]) -> int:
    return sum(not value <= limit for limit in limits)


def _guards(valued: Valuation, uncovered: int, hidden: Dependence | None, model: Model) -> Iterator[Doubt]:
    if hidden:
        cause = "The observation hides some state" + ", or the model is too coarse" * (not model.is_exact)
        yield Doubt(
            f"{cause}: {hidden.outcome} also depends on {hidden.cause}.",
            status=UNUSABLE if hidden.share > _STRONG_DEPENDENCE else ROUGH,
            remedy="Add to the observation what it lacks, such as earlier observations or actions.",
        )
    if uncovered:
        share = f", for about {valued.thin:.0%} of its steps" * (valued.thin > _THIN[0])
        yield Doubt(
            f"This policy goes where the logs have little or no data{share}.",
            status=_STATUSES[uncovered],
            remedy=CLOSER,
        )


def _misfits(valued: Valuation, misfit: int, model: Model) -> Iterator[Doubt]:
    if unfinished := _grade(valued.course.unfinished, _UNFINISHED):
        yield Doubt(
            "In the model, this policy's episodes go on for too long to follow, or for ever.",
            status=_STATUSES[unfinished],
            remedy=f"Lower {option('gamma')}." if model.is_exact else _network(),
        )
    if misfit:
        yield Doubt(
            "The linear model fits badly where this policy goes.", status=_STATUSES[misfit], remedy=_network()
        )
    if not model.is_exact and valued.corrections is None:
        yield Doubt(
            f"With over {MOST_DIMENSIONS} numbers in a state and its action, the linear model's fit cannot "
            "be checked.",
            remedy=_network(),
        )
