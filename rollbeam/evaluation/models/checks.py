"""Whether a fitted value model can be trusted. docs/fitted-models.md lists the rules."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rollbeam.episodes.nests import Array

FEWEST_EPISODES_PER_FOLD = 5
# Shares of the size of the values.
_LARGEST_DRIFT, _LARGEST_FOLD_GAP = 0.1, 0.25
_LARGEST_CLIPPED_SHARE, _LARGEST_ENDLESS_SHARE = 0.25, 0.01


class FoldFit(NamedTuple):
    """One fold's fitted value of one policy, with the figures that the checks use."""

    value: float  # The mean over first observations.
    size: float  # The root mean square of its action values on the logs.
    drift: float = 0.0  # How far `value` moved late in the fit, or would still move.
    clipped: float = 0.0  # The share of values well outside what the rewards allow.
    endless: float = 0.0  # The share of the policy's episodes that never end, with no discount or time limit.


def value_report(
    kind: str, fits: Sequence[FoldFit], episodes: Array, remedy: str, unseen: float | None = None
) -> dict[str, Any]:
    """The checks of a fitted value model, as JSON.

    `episodes` counts those of each fold, and `remedy` is for a fit that has not settled.
    """
    values = [fit.value for fit in fits]
    size = max(*(fit.size for fit in fits), *map(abs, values), 1e-300)
    drift, gap = max(abs(fit.drift) for fit in fits) / size, (max(values) - min(values)) / size
    problem = None
    if episodes.min() < FEWEST_EPISODES_PER_FOLD:
        problem = (
            f"A fold of the value model has only {episodes.min()} of the {episodes.sum()} episodes, and "
            f"needs {FEWEST_EPISODES_PER_FOLD}. Log more episodes."
        )
    elif not all(math.isfinite(number) for fit in fits for number in fit) or (
        max(fit.clipped for fit in fits) > _LARGEST_CLIPPED_SHARE
    ):
        problem = (
            "The value model diverged beyond what the rewards allow. Log episodes that act more like this "
            "policy, or lower gamma."
        )
    elif (endless := max(fit.endless for fit in fits)) > _LARGEST_ENDLESS_SHARE:
        problem = (
            f"In the value model, {endless:.0%} of this policy's episodes loop and never end. Log "
            "episodes that act more like it, or lower gamma."
        )
    elif drift > _LARGEST_DRIFT:
        problem = (
            f"The value model has not converged: it is still moving by {drift:.0%} of its size. {remedy}"
        )
    elif gap > _LARGEST_FOLD_GAP:
        problem = (
            f"Value models fitted to two halves of the episodes disagree: {values[0]:.4g} against "
            f"{values[1]:.4g}. Log more episodes, or some that act more like this policy."
        )
    return {
        "kind": kind,
        "converged": problem is None,
        "problem": problem,
        "unseen": unseen,
        "fold_values": [_finite(value) for value in values],
        "drift": _finite(drift),
    }


def _finite(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None
