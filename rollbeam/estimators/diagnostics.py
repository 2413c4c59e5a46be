"""What the importance weights say about how far the estimates can be trusted."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.estimators.accumulator import AVERAGE, LAST, PolicySums, Weighting
from rollbeam.estimators.discounting import MINOR_SHARE, bounds_to_go, shares_left
from rollbeam.estimators.intervals import Reach, Samples, total_ratio
from rollbeam.estimators.weighting import Term, first_steps

_USUAL_MEAN_WEIGHT = math.log(1.25)
# With many episodes a smaller gap is evidence too, and it biases IS by as much.
NEGLIGIBLE_GAP, STANDARD_ERRORS = 0.01, 4
LOW_ESS, HOPELESS_ESS = 100, 20
HOPELESS_LOG_MEAN = math.log(2)
ESS_SLACK = 0.05  # An ESS of 100 may be computed as 99.99999.
_CERTAIN_ESS = 8  # With less, some resamples have no weight at all.
_ROUNDING = 1e-12
# For unseen weights. Chosen by simulation; docs/evaluation-checks.md has the coverage on other seeds.
_LEAST_WEIGHT_SKEWNESS = 0.05
_ERRORS_PER_SKEWNESS = 3
_EVEN = 0.99  # With this share of the episodes effective, the weights may differ by rounding alone.


@dataclass(frozen=True)
class WeightStats:
    """Figures of the episodes' weights at one step."""

    episodes: int
    ess: float
    log_mean: float
    largest_share: float | None
    is_average: bool = False  # Over the steps, by their shares of the return.

    @property
    def mean_is_far_from_one(self) -> bool:
        if abs(self.log_mean) > _USUAL_MEAN_WEIGHT:
            return True
        mean = math.exp(self.log_mean)
        standard_error = mean * math.sqrt(max(0.0, 1 / self.ess - 1 / self.episodes))
        return abs(mean - 1) > max(NEGLIGIBLE_GAP, STANDARD_ERRORS * standard_error)


def ess_by_step(sums: PolicySums) -> Array:
    # The scale of the weights is the largest of them, and that of the squares is its square.
    total, squares = sums.weights.sums[:, 0], sums.squared_weights.sums[:, 0]
    return np.asarray(total**2 / np.where(squares == 0, 1.0, squares))


def weights_at(sums: PolicySums, step: int = -1) -> WeightStats:
    """Statistics of the weights at one step, which by default is the last."""
    total, squares = float(sums.weights.sums[step, 0]), float(sums.squared_weights.sums[step, 0])
    if total == 0:
        return WeightStats(sums.episodes, 0.0, -math.inf, None)
    log_mean = float(sums.weights.scale[step]) + math.log(total / sums.episodes)
    return WeightStats(sums.episodes, total**2 / squares, log_mean, 1 / total)


class StepWeights(NamedTuple):
    """What an estimator that weights every step is judged by."""

    stats: list[WeightStats]  # The least even come last.
    weighting: Weighting = LAST
    rest: Reach = Reach()  # How far the steps that were not judged could move it.


def weights_by_step(sums: PolicySums) -> StepWeights:
    """The last step's weights and the least even, unless only a discounted part of the return needs those.

    Then each step counts by its share of the return, up to the first whose weights are hopeless. The steps
    from there on are bounded.
    """
    sizes, left = ess_by_step(sums), shares_left(sums)
    last, worst = weights_at(sums), weights_at(sums, int(sizes.argmin()))
    if (
        sums.gamma == 1
        or len(sizes) == 1
        or not (worst.ess < LOW_ESS - ESS_SLACK or last.mean_is_far_from_one)
    ):
        return StepWeights([last, worst])
    with np.errstate(divide="ignore"):
        log_means = sums.weights.scale + np.log(sums.weights.sums[:, 0] / sums.episodes)
    hopeless = (sizes < HOPELESS_ESS - ESS_SLACK) | (np.abs(log_means) > HOPELESS_LOG_MEAN)
    stop = int(np.append(hopeless, True).argmax())
    left = np.append(left, 0.0)
    if left[stop] > MINOR_SHARE:
        major = int((left > MINOR_SHARE).sum())
        ends = major - 1, stop, int(sizes[:major].argmin())
        return StepWeights([weights_at(sums, step) for step in ends])
    shares = -np.diff(left[: stop + 1]) / (1 - left[stop])
    largest = float(shares @ (1 / sums.weights.sums[:stop, 0]))
    stats = WeightStats(
        sums.episodes,
        float(1 / (shares @ (1 / sizes[:stop]))),
        float(shares @ log_means[:stop]),
        largest,
        True,
    )
    low, high, total = (np.append(each, 0.0) for each in (*bounds_to_go(sums), sums.to_go[2]))
    mean, gone = total[stop] / sums.episodes, int(np.append(sizes < _CERTAIN_ESS, True).argmax())
    rest = Reach(mean - low[stop], high[stop] - mean).plus(Reach(-low[gone], high[gone]).at_least(Reach()))
    return StepWeights([stats], AVERAGE, Reach(*map(float, rest)))


def first_step_without_weight(sums: PolicySums) -> int | None:
    empty = np.flatnonzero(np.isneginf(sums.weights.scale))
    return int(first_steps(empty)[0]) if len(empty) else None


def skewness_of_mean(term: Term, sums: PolicySums) -> float | None:
    """The skewness of the term's mean.

    It is about 1 / sqrt(k) if k episodes make its variance, and None if nothing varies.
    """
    moments = sums.moments[term]
    return _skewness(moments.mean, moments.second, moments.third, sums.episodes**-0.5)


def skewness_of_ratio(sums: PolicySums, weighting: Weighting = LAST) -> float | None:
    """The skewness of the weighted mean of the returns."""
    squares, cubes = sums.weighted_moments[weighting]
    centre = total_ratio(sums, weighting.weighted_return, weighting.weight)
    if not math.isfinite(squares.scale) or np.isnan(centre.values[0]):
        return None
    mean = float(centre.values[0]) * math.exp(min(centre.scale - squares.scale, 100.0))
    evenness = math.exp(cubes.log_weight - 1.5 * squares.log_weight)
    return _skewness(mean, squares.about(mean)[0], cubes.about(mean)[1], evenness)


def skewness_by_step(sums: PolicySums) -> float | None:
    """The same, for the weights that an estimator with one at every step is judged by."""
    return skewness_of_ratio(sums, weights_by_step(sums).weighting)


def _skewness(mean: float, second: float, third: float, evenness: float) -> float | None:
    return None if math.sqrt(second) <= max(_ROUNDING * abs(mean), 1e-100) else evenness * third / second**1.5


def shift_from_unseen_weights(estimate: Samples, sums: PolicySums, weighting: Weighting) -> float:
    """How many standard errors the large weights that the sample has not yet met could add to an estimate.

    The weights average 1. If they are skewed, most samples lack the largest, and an estimate that rises or
    falls with them is then both off and too sure of itself. Its own skewness cannot show that: it is lowest
    in just those samples. The mean weight can, since its true value is known.
    """
    moments = sums.moments[weighting.weight]
    if not moments.mean or moments.second <= (1 / _EVEN - 1) * moments.mean**2:
        return 0.0
    weight_skewness = moments.third / moments.second**1.5 / math.sqrt(sums.episodes)
    if weight_skewness <= _LEAST_WEIGHT_SKEWNESS:
        return 0.0
    relative_error = math.sqrt(moments.second / sums.episodes) / moments.mean
    log_mean = moments.scale + math.log(moments.mean)
    # A wider gap has its own rule, which knows what steps are discounted away.
    shortfall = min(math.expm1(min(-log_mean, 100.0)) / relative_error, STANDARD_ERRORS)
    link = _correlation(estimate.values[1:], total_ratio(sums, weighting.weight).values[1:])
    return link * max(0.0, shortfall + _ERRORS_PER_SKEWNESS * weight_skewness)


def _correlation(left: Array, right: Array) -> float:
    """Over the replicates in which both are defined."""
    pairs = np.stack([left, right])
    pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
    spans = np.ptp(pairs, axis=1, keepdims=True)
    return float(np.corrcoef(pairs / spans)[0, 1]) if spans.all() else 0.0


def format_log(log_abs: float) -> str:
    """`exp(log_abs)` to three digits, however large or small."""
    if abs(log_abs) < 700:
        return f"{math.exp(log_abs):.3g}"
    if abs(log_abs) > 1e9:  # The logarithm no longer holds the leading digits.
        return f"exp({log_abs:.3g})"
    exponent, fraction = divmod(log_abs / math.log(10), 1)
    digits, carry = f"{10**fraction:.2e}".split("e")
    return f"{digits}e{int(exponent) + int(carry):+d}"
