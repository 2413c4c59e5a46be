"""The estimators, one record each. To add one, write its function and add its record to `ESTIMATORS`.

Importance sampling follows Precup, Sutton and Singh (2000), DR Jiang and Li (2016), and WDR and MAGIC
Thomas and Brunskill (2016). MIS is the plug-in form of double reinforcement learning (Kallus and Uehara
2022), and LSTD the linear fitted Q evaluation of Duan, Jia and Wang (2020).
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.estimators.accumulator import Needs, PolicySums, rewards, weight, weighted_return
from rollbeam.estimators.diagnostics import (
    first_step_without_weight,
    skewness_by_step,
    skewness_of_mean,
    skewness_of_ratio,
)
from rollbeam.estimators.intervals import Samples, normalised_by_span, total_ratio
from rollbeam.estimators.logspace import relative
from rollbeam.estimators.weighting import (
    Scaled,
    Term,
    WeightedBlock,
    first_steps,
    span_starts,
    summed_over_steps,
)

_MOST_RETURNS = 24
_BIAS_QUANTILES = 0.05, 0.95
# Neighbouring returns are nearly the same variable. This keeps rounding from deciding between them.
_RIDGE = 1e-4


class Blend(NamedTuple):
    steps: Array  # After how many steps each return hands over to the model.
    shares: Array
    values: Array  # By sample, as the returns have them. NaN if no blend is defined.


def blend(returns: Array) -> Blend:
    """The mixture of the rows of `returns` with the least estimated squared error.

    Row 0 is DM and the last WDR. Column 0 is the data's; the others are bootstrap replicates, which give the
    covariance. A row's bias is its distance from WDR's 90% interval.
    """
    steps = np.unique(np.append(np.geomspace(1, len(returns) - 1, _MOST_RETURNS - 1).round().astype(int), 0))
    chosen = returns[steps]
    own, replicates = chosen[:, 0], chosen[:, 1:][:, ~np.isnan(chosen[-1, 1:])]
    if np.isnan(own[-1]) or replicates.shape[1] < 2:
        return Blend(steps, np.full(len(steps), np.nan), np.full(returns.shape[1], np.nan))
    low, high = np.quantile(replicates[-1], _BIAS_QUANTILES)
    bias = own - np.clip(own, min(low, own[-1]), max(high, own[-1]))
    noise = (replicates - replicates.mean(axis=1, keepdims=True)) / np.sqrt(replicates.shape[1] - 1)
    # Errors below rounding are all alike.
    shares = _least_on_simplex(np.vstack([noise.T, bias]), floor=1e-9 * np.abs(own).max())
    return Blend(steps, shares, shares @ chosen)


def _least_on_simplex(errors: Array, floor: float) -> Array:
    """The shares, none negative and 1 in all, that minimise the length of `errors @ shares`."""
    from scipy.optimize import nnls

    sizes = np.maximum(np.linalg.norm(errors, axis=0), max(floor, 1e-150))
    # Asking that the shares sum to about 1 changes only the solution's length, not its direction.
    matrix = np.vstack([errors / sizes, np.sqrt(_RIDGE) * np.eye(len(sizes)), sizes.min() / sizes])
    shares = nnls(matrix, np.eye(len(matrix))[-1], maxiter=100 * len(sizes))[0] / sizes
    return np.asarray(shares / shares.sum())


@dataclass(frozen=True, kw_only=True)
class Estimator:
    """How an estimate is worked out, and how it is judged.

    Attributes:
        key: Its name in `--estimators` and in the result.
        samples: Gives its value for the data and each replicate, from a policy's sums and the discount.
        needs: The sums that `samples` and `skewness` read.
        weights: Whose weights it rests on: the last step's, every step's, or none.
        skewness: Measures of how few episodes make its variance. A large one makes it rough.
        rank: Its place among usable estimates, and among rough ones. The least is recommended, unless
            another is clearly more precise.
        markov: The kind of Markov model that it solves on a sample of the episodes. Its sums are then that
            sample's, with each episode's influence on the solution as the model's value.
        model: Whether it needs a value model, and if so whether the weights correct the model's error.
        mean_of: The term that it is a plain mean of, if it is one. It then has closed-form intervals too.
        bounded: With clipped weights and a range of returns, that term has a range: for any rewards, or
            only for rewards of one sign.
        holds: The key of an unbiased estimator whose interval it is widened to hold.
        caveat: Why it is never more than rough.
        details: Gives further keys for its entry in the result.
    """

    key: str
    samples: Callable[[PolicySums, float], Samples]
    needs: Needs = Needs()  # noqa: RUF009
    weights: Literal["last", "every"] | None
    skewness: tuple[Callable[[PolicySums], float | None], ...]
    rank: tuple[float, float]
    markov: Literal["table", "linear"] | None = None
    model: Literal["corrected", "trusted"] | None = None
    mean_of: Term | None = None
    bounded: Literal["always", "one sign"] | None = None
    holds: str | None = None
    caveat: str | None = None
    details: Callable[[PolicySums, float], dict[str, float]] | None = None


def _per_decision(block: WeightedBlock) -> Scaled:
    return block.by_episode(rewards)


def _model_value(block: WeightedBlock) -> Scaled:
    return Scaled(np.zeros(block.size), block.v[0])


def _residuals(block: WeightedBlock) -> Array:
    """r + gamma v' - q."""
    residuals = block.rewards - block.q
    residuals[:-1] += block.step_discounts * block.v[1:]
    return residuals


def _doubly_robust(block: WeightedBlock) -> Scaled:
    parts = _model_value(block), block.by_episode(_residuals)
    return summed_over_steps(*map(np.stack, zip(*parts, strict=True)))


def _is(sums: PolicySums, _gamma: float) -> Samples:
    # With no weight left the formula gives 0, which would read as a confident answer.
    return total_ratio(sums, weighted_return).only_if(first_step_without_weight(sums) is None)


def _pdis(sums: PolicySums, _gamma: float) -> Samples:
    return total_ratio(sums, _per_decision).only_if(first_step_without_weight(sums) != 0)


def _mean_model_value(sums: PolicySums, _gamma: float) -> Samples:
    return total_ratio(sums, _model_value)


def _wpdis(sums: PolicySums, gamma: float) -> Samples:
    scale, terms = normalised_by_span(sums, rewards, gamma)
    return Samples(scale, terms.sum(axis=0))


def _partial_returns(sums: PolicySums, gamma: float) -> tuple[float, Array]:
    """`[spans + 1, samples]` on one log scale. Row j uses WDR for j spans and the model after them."""
    model = total_ratio(sums, _model_value)
    scale, terms = normalised_by_span(sums, _residuals, gamma)
    scales = np.array([model.scale, scale])
    first, rest = relative(scales, scales.max())
    rows = np.vstack([first * model.values, rest * terms])
    return float(scales.max()), np.cumsum(rows, axis=0)


def _wdr(sums: PolicySums, gamma: float) -> Samples:
    scale, returns = _partial_returns(sums, gamma)
    return Samples(scale, returns[-1])


def _magic(sums: PolicySums, gamma: float) -> Samples:
    scale, returns = _partial_returns(sums, gamma)
    return Samples(scale, blend(returns).values)


def _handover(sums: PolicySums, gamma: float) -> dict[str, float]:
    steps, shares, _ = blend(_partial_returns(sums, gamma)[1])
    rows = np.append(span_starts(len(sums.weights)), len(sums.weights))
    return {"model_after": float(first_steps(rows[steps]) @ shares)}


# WPDIS takes the skewness of WIS, and WDR and MAGIC that of DR: their own would need a second reading.
# A model's residuals can look even while the episodes that correct it are still to come, so WIS's counts too.
_ROBUST_SKEWNESS = functools.partial(skewness_of_mean, _doubly_robust), skewness_by_step
_ROBUST_BY_STEP = Needs((_model_value, _doubly_robust), (_residuals,))

_RECORDS = (
    Estimator(
        key="is",
        samples=_is,
        weights="last",
        skewness=(functools.partial(skewness_of_mean, weighted_return),),
        rank=(7, 10),
        mean_of=weighted_return,
        bounded="always",
    ),
    Estimator(
        key="pdis",
        samples=_pdis,
        needs=Needs((_per_decision,)),
        weights="every",
        skewness=(functools.partial(skewness_of_mean, _per_decision),),
        rank=(6, 9),
        mean_of=_per_decision,
        bounded="one sign",
    ),
    Estimator(
        key="wis",
        samples=lambda sums, _: total_ratio(sums, weighted_return, weight),
        weights="last",
        skewness=(skewness_of_ratio,),
        rank=(5, 4),
    ),
    Estimator(
        key="wpdis",
        samples=_wpdis,
        needs=Needs(step_terms=(rewards,)),
        weights="every",
        skewness=(skewness_by_step,),
        rank=(4, 3),
    ),
    Estimator(
        key="dm",
        samples=_mean_model_value,
        needs=Needs((_model_value,)),
        weights=None,
        skewness=(),
        rank=(10, 5),
        model="trusted",
        mean_of=_model_value,
        caveat="It is only as good as the model, whose error the interval leaves out.",
    ),
    Estimator(
        key="dr",
        samples=lambda sums, _: total_ratio(sums, _doubly_robust),
        needs=Needs((_doubly_robust,)),
        weights="every",
        skewness=_ROBUST_SKEWNESS,
        rank=(3, 8),
        model="corrected",
        mean_of=_doubly_robust,
    ),
    Estimator(
        key="wdr",
        samples=_wdr,
        needs=_ROBUST_BY_STEP,
        weights="every",
        skewness=_ROBUST_SKEWNESS,
        rank=(1, 2),
        model="corrected",
    ),
    Estimator(
        key="magic",
        samples=_magic,
        needs=_ROBUST_BY_STEP,
        weights="every",
        skewness=_ROBUST_SKEWNESS,
        rank=(2, 1),
        model="trusted",
        holds="wdr",  # The resamples do not show the model's bias, which WDR is free of.
        details=_handover,
    ),
    Estimator(
        key="mis",
        samples=_mean_model_value,
        needs=Needs((_model_value,)),
        weights=None,
        skewness=(functools.partial(skewness_of_mean, _model_value),),
        rank=(8, 6),
        markov="table",
    ),
    Estimator(
        key="lstd",
        samples=_mean_model_value,
        needs=Needs((_model_value,)),
        weights=None,
        skewness=(functools.partial(skewness_of_mean, _model_value),),
        rank=(9, 7),
        markov="linear",
    ),
)
ESTIMATORS = {estimator.key: estimator for estimator in _RECORDS}


def needs_of(keys: Iterable[str]) -> Needs:
    """All that these estimators need, each sum once."""
    needs = [ESTIMATORS[key].needs for key in keys]
    return Needs(
        tuple(dict.fromkeys(term for each in needs for term in each.terms)),
        tuple(dict.fromkeys(term for each in needs for term in each.step_terms)),
    )
