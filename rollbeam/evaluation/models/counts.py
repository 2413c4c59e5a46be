"""Counts of a discrete log's transitions and actions, and the logging policy that they give when smoothed."""

import math
from typing import Any

import numpy as np

from rollbeam.acting.space_leaves import flat, is_continuous, is_declared, split, value_counts
from rollbeam.episodes.ids import combined
from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import Space, Tensor, leaf_spaces
from rollbeam.errors import UsageError, option
from rollbeam.evaluation.models.steps import FOLDS, TransitionBatch

# Past this many pairs of state and action, logs seldom fill a table.
_MOST_DECLARED_PAIRS = 100_000
_MOST_TRANSITIONS, _MOST_BYTES = 1_000_000, 96 << 20
_MERGE_ROWS = 1 << 17
# Krichevsky and Trofimov's estimator: half a visit for every action.
_PRIOR_VISITS = 0.5


def declared_size(space: Space) -> int | None:
    """How many values it has, counting an undeclared integer as one. None if they cannot be listed."""
    size = 1
    for _, leaf in leaf_spaces(space):
        if not isinstance(leaf, Tensor) or is_continuous(leaf) or leaf.size > 64:
            return None
        if is_declared(leaf) or leaf.dtype == "bool":
            size *= math.prod(value_counts(leaf))
        elif leaf.size > 1:
            return None
    return size


def suits_a_table(spec: Spec) -> bool:
    states, actions = declared_size(spec.observation), declared_size(spec.action)
    return states is not None and actions is not None and states * actions <= _MOST_DECLARED_PAIRS


def codes_of(values: Nest, space: Space) -> Array:
    """A 64-bit hash per row. Among a million values, two collide with probability 3e-8."""
    columns: list[Array] = []
    for leaf in split(values, space):
        elements = flat(np.asarray(leaf))
        if elements.dtype.kind == "f":  # Adding zero turns -0.0 into 0.0.
            elements = (elements.astype(np.float64) + 0.0).view(np.uint64)
        columns.extend(elements.T)
    return combined(*columns)


def places_in(known: Array, codes: Array) -> Array:
    """The position of each code in the sorted `known`, or `len(known)` if it is not there."""
    places = np.searchsorted(known, codes)
    return np.where(np.append(known, np.uint64(0))[places] == codes, places, len(known))


class Counts:
    """Counts of transitions, with one row for each different transition in each fold, ordered by hash.

    `obs/N` and `actions/N` hold leaf N of the pair. `end_t` is the step of a terminal transition, else -1.
    """

    def __init__(self, spec: Spec, *, outcomes: bool) -> None:
        self.spec, self._outcomes = spec, outcomes
        self._parts: list[dict[str, Array]] = []
        self._unmerged = 0

    def add(self, steps: TransitionBatch) -> None:
        spec, episodes = self.spec, steps.episodes
        states, actions = (
            codes_of(steps.states.obs, spec.observation),
            codes_of(episodes.actions, spec.action),
        )
        rows = {"fold": steps.folds, "state": states[steps.here], "action": actions}
        if self._outcomes:
            rows["is_start"] = steps.t == 0
            rows["has_next"] = steps.following >= 0
            rows["next"] = np.where(rows["has_next"], states[steps.following], np.uint64(0))
            rows["end_t"] = np.where(steps.terminal, steps.t, -1)
        rows["key"] = combined(*rows.values())
        rows["count"] = np.ones(episodes.num_steps)
        if self._outcomes:
            rows["reward"] = steps.rewards
            for name in ("obs", "actions"):
                for position, leaf in enumerate(split(episodes.column(name), spec.spaces[name])):
                    rows[f"{name}/{position}"] = np.asarray(leaf)
        self._parts.append(_summed(rows))
        self._unmerged += len(self._parts[-1]["key"]) + 64
        if self._unmerged > _MERGE_ROWS or sum(_bytes(part) for part in self._parts[-2:]) > _MOST_BYTES:
            self.table()

    def table(self) -> dict[str, Array]:
        table = _summed({name: np.concatenate([p[name] for p in self._parts]) for name in self._parts[0]})
        self._parts, self._unmerged = [table], 0
        if len(table["key"]) > _MOST_TRANSITIONS or _bytes(table) > _MOST_BYTES:
            raise UsageError(
                f"the logs hold {len(table['key']):,} different transitions or more, too many for a table. "
                + (
                    use_a_network()
                    if self._outcomes
                    else f"Declare the spaces with {option('spaces', 'ENV')}."
                )
            )
        return table


def _bytes(rows: dict[str, Array]) -> int:
    return sum(column.nbytes for column in rows.values())


def _summed(rows: dict[str, Array]) -> dict[str, Array]:
    _, first, inverse = np.unique(rows["key"], return_index=True, return_inverse=True)
    return {
        name: np.bincount(inverse, column) if name in ("count", "reward") else column[first]
        for name, column in rows.items()
    }


def use_a_network() -> str:
    return f"Fit a neural value model, or declare the spaces with {option('spaces', 'ENV')}."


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
