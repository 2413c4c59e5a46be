"""The logging policy as smoothed counts."""

from typing import Any

import numpy as np

from rollbeam.episodes.ids import combined
from rollbeam.episodes.nests import Array
from rollbeam.evaluation.models.counts import Counts, codes_of, declared_size, places_in
from rollbeam.evaluation.models.steps import FOLDS, TransitionBatch

# Krichevsky and Trofimov's estimator: half a visit for every action.
_PRIOR_VISITS = 0.5


class CountedBehaviour:
    def __init__(self, counts: Counts) -> None:
        table, self._spec = counts.table(), counts.spec
        self._actions = max(declared_size(self._spec.action) or 1, len(np.unique(table["action"])))
        folds, states, actions = table["fold"], table["state"], table["action"]
        self._states = _Visits(combined(folds, states), table["count"])
        self._pairs = _Visits(combined(folds, states, actions), table["count"])
        nll = -np.average(self._logp(folds, states, actions), weights=table["count"])
        self.report: dict[str, Any] = {"kind": "tabular", "nll": float(nll)}

    def logp(self, steps: TransitionBatch) -> Array:
        states = codes_of(steps.episodes.obs, self._spec.observation)
        return self._logp(steps.folds, states, codes_of(steps.episodes.actions, self._spec.action))

    def _logp(self, folds: Array, states: Array, actions: Array) -> Array:
        other = len(FOLDS) - 1 - folds
        taken = self._pairs.of(combined(other, states, actions)) + _PRIOR_VISITS
        visits = self._states.of(combined(other, states)) + _PRIOR_VISITS * self._actions
        return np.asarray(np.log(taken / visits))


class _Visits:
    def __init__(self, codes: Array, counts: Array) -> None:
        self._codes, inverse = np.unique(codes, return_inverse=True)
        self._counts = np.append(np.bincount(inverse, counts), 0.0)

    def of(self, codes: Array) -> Array:
        return np.asarray(self._counts[places_in(self._codes, codes)])
