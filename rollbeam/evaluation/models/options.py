"""What a fit is asked for, and what its value models answer."""

from dataclasses import dataclass
from typing import NamedTuple

from rollbeam.episodes.nests import Array


@dataclass(frozen=True)
class FitOptions:
    gamma: float
    truncation: str  # "end" for the time-limited return, or "bootstrap" to go on past truncations.
    seed: int
    values: str | None  # None, "auto", "tabular" or "neural".
    updates: int | None  # Gradient steps of a neural value model; None for the default.
    behaviour: bool  # Clone the logging policy.


class ModelValues(NamedTuple):
    """A value model's outputs, as float64 with one per row."""

    q: Array  # Of the logged action.
    v: Array  # The mean of the same q under the policy, at obs.
    v_next: Array  # The same at new_obs: 0 where the return ends, and NaN if new_obs is unknown.
