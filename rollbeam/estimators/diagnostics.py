"""What the importance weights say about how far the estimates can be trusted."""

import math
from dataclasses import dataclass

import numpy as np

from rollbeam.estimators.accumulator import PolicySums, Total

LOW_ESS = 100
_USUAL_MEAN_WEIGHT = math.log(1.25)
# With many episodes a smaller gap is evidence too, and it biases IS by as much.
_NEGLIGIBLE_GAP, _STANDARD_ERRORS = 0.01, 4


@dataclass(frozen=True)
class Weights:
    """Figures of the episodes' last weights."""

    episodes: int
    ess: float
    log_mean: float
    largest_share: float | None
    first_step_without_weight: int | None


def diagnose(sums: PolicySums) -> Weights:
    totals = sums.totals.sums[:, 0].tolist()
    episodes, total = round(totals[Total.EPISODES]), totals[Total.WEIGHT]
    if total == 0:
        return Weights(episodes, 0.0, -math.inf, None, int(np.isneginf(sums.weights.scale).argmax()))
    # The scale is the largest weight, and that of the squares is its square.
    log_mean = float(sums.totals.scale[Total.WEIGHT]) + math.log(total / episodes)
    return Weights(episodes, total**2 / totals[Total.SQUARED_WEIGHT], log_mean, 1 / total, None)


def weight_warnings(weights: Weights) -> list[str]:
    if weights.largest_share is None:
        return [
            f"Every episode has weight 0 from step {weights.first_step_without_weight} on: each holds an "
            "action that this policy never takes, so the data says nothing about its later rewards. "
            "Evaluate a stochastic version of it, or log episodes with a policy closer to it."
        ]
    warnings = []
    if weights.ess < LOW_ESS - 0.05:
        remedy = "" if weights.ess > weights.episodes / 2 else ", or use a logging policy closer to this one"
        warnings.append(
            f"The effective sample size is only {weights.ess:.1f} of {weights.episodes:,} episodes, and one "
            f"episode carries {weights.largest_share:.0%} of the weight. The estimates may be far off and "
            f"their intervals too narrow. Log more episodes{remedy}."
        )
    if _mean_is_far_from_one(weights):
        warnings.append(
            f"The mean weight is {format_log(weights.log_mean)} and should be near 1, so do not rely on the "
            "estimates. Either the episodes are too few, this policy takes actions that the logging policy "
            "never does, or action_logp is wrong."
        )
    return warnings


def _mean_is_far_from_one(weights: Weights) -> bool:
    if abs(weights.log_mean) > _USUAL_MEAN_WEIGHT:
        return True
    mean = math.exp(weights.log_mean)
    standard_error = mean * math.sqrt(max(0.0, 1 / weights.ess - 1 / weights.episodes))
    return abs(mean - 1) > max(_NEGLIGIBLE_GAP, _STANDARD_ERRORS * standard_error)


def format_log(log_abs: float) -> str:
    """`exp(log_abs)` to three digits, however large or small."""
    if abs(log_abs) < 700:
        return f"{math.exp(log_abs):.3g}"
    if abs(log_abs) > 1e9:  # The logarithm no longer holds the leading digits.
        return f"exp({log_abs:.3g})"
    exponent, fraction = divmod(log_abs / math.log(10), 1)
    digits, carry = f"{10**fraction:.2e}".split("e")
    return f"{digits}e{int(exponent) + int(carry):+d}"
