"""Marginal weights that need no features, from the logged steps nearest to a policy's own.

A regression's errors average 0 under its own weights, however badly it fits. Under these they show its
bias, so adding them makes the estimate doubly robust.
"""

import functools

import numpy as np
from scipy.spatial import KDTree

from rollbeam.episodes.nests import Array
from rollbeam.evaluation.markov.chain import Transitions

MOST_DIMENSIONS = 8  # Of a state and an action together. Beyond that, no logged step is near.
_QUERIES, _NEIGHBOURS = 8192, 4
_APART = 100.0  # Between different listed actions.


class Matching:
    """The logged steps as points. `states` and `taken` have a row for each."""

    def __init__(self, steps: Transitions, states: Array, taken: Array, listed: Array) -> None:
        self._steps, self._states, self._listed = steps, states, listed
        # An action counts by how far it is from the usual one in its state.
        self._usual = np.linalg.lstsq(states, taken)[0] * (not len(listed))
        spreads = (taken - states @ self._usual).std(axis=0)
        self._scale = _APART if len(listed) else 1 / np.where(spreads > 0, spreads, 1.0)
        self._tree = KDTree(self._points(np.arange(len(steps)), taken), balanced_tree=False)

    def weights(self, fitted: Array, choices: Array) -> Array:
        """The policy is where the `fitted` weights lead, and acts by its `choices`."""
        steps = self._steps
        arrivals = steps.before(fitted * steps.discounts[steps.t]) + (steps.t == 0)
        mass, marks = np.cumsum(np.abs(arrivals)), np.arange(_QUERIES)
        rows = np.searchsorted(mass, (marks + 0.5) / _QUERIES * mass[-1])
        if len(self._listed):  # The golden ratio's multiples spread evenly.
            draws = (marks * 0.618033988749895 + 0.5) % 1
            actions = self._listed[(np.cumsum(choices[rows], axis=1)[:, :-1] <= draws[:, None]).sum(axis=1)]
        else:
            actions = choices[rows, marks % choices.shape[1]]
        count = min(_NEIGHBOURS, len(steps))
        nearest = self._tree.query(self._points(rows, actions), count, eps=0.5)[1]
        shares = np.sign(arrivals[rows]) * mass[-1] / _QUERIES / count
        return np.bincount(np.ravel(nearest), np.repeat(shares, count), len(steps))

    def misfit_share(self, errors: Array) -> float:
        """The share of the errors' variance that nearest neighbours have in common, which is no noise."""
        rows, nearest = self._pairs
        return float(errors[rows] @ errors[nearest] / (errors[rows] @ errors[rows] or 1.0))

    @functools.cached_property
    def _pairs(self) -> tuple[Array, Array]:
        rows = np.arange(0, len(self._steps), 1 + 2 * len(self._steps) // _QUERIES)
        first, second = self._tree.query(self._tree.data[rows], 2, eps=0.5)[1].T
        return rows, np.where(first == rows, second, first) % len(self._steps)

    def _points(self, rows: Array, actions: Array) -> Array:
        return np.hstack([self._states[rows, 1:], (actions - self._states[rows] @ self._usual) * self._scale])
