"""Fitted Q evaluation with a table, which is dynamic programming on the counted transitions."""

import math
from typing import Any

import numpy as np

from rollbeam.acting.policies.base import Policy
from rollbeam.acting.policies.scoring import score_actions
from rollbeam.acting.space_leaves import assemble
from rollbeam.episodes.batch import Ending, build_episodes, offsets_of, spans
from rollbeam.episodes.ids import combined
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import leaf_spaces
from rollbeam.errors import UsageError
from rollbeam.evaluation.models.checks import FoldFit, value_report
from rollbeam.evaluation.models.counts import Counts, codes_of, places_in, use_a_network
from rollbeam.evaluation.models.steps import FOLDS, FitOptions, ModelValues, Timeline, TransitionBatch

_TOLERANCE = 1e-13
_MOST_SWEEPS, _MOST_VALUES = 50_000, 8_000_000
_IMPLAUSIBLE = math.log(1e-6)
_SCORED_ROWS = 1 << 16
_FEW_VISITS = 20


class CountedModel:
    """One fold's dynamics. State number `len(states)` stands for all that it has no data on.

    It has a row for each logged pair, then for each state's other actions, which go as the state's logged
    ones do on average, and last for the unknown state, which is worth the mean of the known ones.

    A pair with few visits may by chance show only a loop, in which a policy would stay for ever. So it gets
    one more visit, which goes as the state's do on average. `shrinkage` is the share of that visit.
    """

    def __init__(self, table: dict[str, Array], limit: int | None) -> None:
        count = table["count"]
        self.states, state = np.unique(table["state"], return_inverse=True)
        self.pairs, pair = np.unique(combined(table["state"], table["action"]), return_inverse=True)
        width, pairs = len(self.states) + 1, len(self.pairs)
        self.state_of = np.zeros(pairs, np.int64)
        self.state_of[pair] = state
        self.starts = _shares(np.bincount(state, count * table["is_start"], width))
        self.visits = _shares(np.bincount(state, count, width))

        def totals(weights: Array) -> Array:
            return np.concatenate([np.bincount(pair, weights, pairs), np.bincount(state, weights, width)])

        self.rewards = totals(table["reward"]) / np.maximum(totals(count), 1)
        # An end at the time limit says nothing of the state and action.
        informative = count if limit is None else count * (table["end_t"] != limit - 1)
        self.survival = 1 - totals(informative * (table["end_t"] >= 0)) / np.maximum(totals(informative), 1)
        moved = table["has_next"]
        sources = np.concatenate([pair[moved], pairs + state[moved]])
        targets = np.tile(places_in(self.states, table["next"][moved]), 2)
        edges, inverse = np.unique(sources * width + targets, return_inverse=True)
        self.sources, self.targets = np.divmod(edges, width)
        departures = totals(count * moved)
        self.chances = np.bincount(inverse, np.tile(count[moved], 2)) / departures[self.sources]
        self.blind = departures == 0  # Seen only where the logs stop, so it leads to the unknown state.
        self._edges = offsets_of(np.bincount(self.sources, minlength=len(self.rewards)))
        # Where repeated visits always lead to the same state, one visit is proof enough.
        repeated, visits = departures[:pairs] > 1, totals(count)[:pairs]
        chance = (np.diff(self._edges)[:pairs][repeated] > 1).sum() / max(repeated.sum(), 1)
        self.shrinkage = np.where(visits < _FEW_VISITS, chance / (visits + chance), 0.0)

    def onward(self, values: Array) -> Array:
        """For each row, the expected value of the next state."""
        known = np.bincount(self.sources, self.chances * values[self.targets], len(self.rewards))
        return np.asarray(self.survival * (known + self.blind * values[-1]))

    def onward_at(self, rows: Array, values: Array, times: Array) -> Array:
        """The same for some rows, each with the values `values[times[i]]`."""
        cases, inverse = np.unique(rows * len(values) + times, return_inverse=True)
        rows, times = np.divmod(cases, len(values))
        lengths = np.diff(self._edges)[rows]
        edges, owners = spans(self._edges[rows], lengths), np.repeat(np.arange(len(rows)), lengths)
        known = np.bincount(
            owners, self.chances[edges] * values[times[owners], self.targets[edges]], len(rows)
        )
        return np.asarray((self.survival[rows] * (known + self.blind[rows] * values[times, -1]))[inverse])


def _shares(weights: Array) -> Array:
    return np.asarray(weights / max(weights.sum(), 1))


class _Solution:
    """A policy's values on one fold's model. Row `i` of `values` holds from step `first_t[i]` on."""

    def __init__(self, model: CountedModel, probs: Array, gamma: float, cuts: dict[int, float]) -> None:
        self._model, self._probs, self._gamma = model, probs * (1 - model.shrinkage), gamma
        width = len(model.visits)
        self._unlogged = np.maximum(1 - np.bincount(model.state_of, probs, width), 0)
        self._unlogged[self._unlogged < 1e-9] = 0
        self._others = self._unlogged + np.bincount(model.state_of, probs * model.shrinkage, width)
        self._cut_t = np.array(sorted(cuts), np.int64)
        self._cut_chances = np.array([*(cuts[t] for t in sorted(cuts)), 0.0])
        self.first_t, self.values, settled = self._solve(cuts)
        start = self.values[0]
        size = math.sqrt(model.visits @ np.square(start))
        self.unseen, endless = self._follow(cuts)
        self.fit = FoldFit(float(model.starts @ start), size, 0.0 if settled else size, endless=endless)

    def _backup(self, values: Array, discount: float) -> Array:
        model, pairs = self._model, len(self._probs)
        q = model.rewards + discount * model.onward(values)
        values = np.bincount(model.state_of, self._probs * q[:pairs], len(values)) + self._others * q[pairs:]
        values[-1] = model.visits @ values
        return np.asarray(values)

    def _solve(self, cuts: dict[int, float]) -> tuple[Array, Array, bool]:
        t = max(cuts, default=-1)
        values, settled = np.zeros(len(self._others)), cuts.get(t) == 1
        for _ in range(0 if settled else _MOST_SWEEPS):
            values, before = self._backup(values, self._gamma), values
            if settled := _same(values, before):
                break
        times, rows = [t + 1], [values]
        while t >= 0:
            values, before = self._backup(values, self._gamma * (1 - cuts.get(t, 0.0))), values
            if t not in cuts and _same(values, before):  # They stay so back to the truncation before.
                t = int(self._cut_t[self._cut_t < t].max(initial=-1)) + 1
            times.append(t)
            rows.append(values)
            t -= 1
            if len(rows) * len(values) > _MOST_VALUES or len(rows) > 4 * _MOST_SWEEPS:
                raise UsageError(
                    f"a table of {len(values) - 1:,} states at each of {times[0]:,} steps is too large. "
                    + use_a_network()
                )
        return np.array(times[::-1]), np.array(rows[::-1]), settled

    def _traps(self) -> Array:
        """Per state, whether the policy can never reach an end from it."""
        model, pairs, ends = self._model, len(self._probs), np.zeros(len(self._others), bool)
        while True:
            rows = (model.survival < 1) | (model.onward(1.0 * ends) > 0)
            reach = (
                np.bincount(model.state_of, self._probs * rows[:pairs], len(ends))
                + self._others * rows[pairs:]
            )
            reach[-1] = model.visits @ reach
            if np.array_equal(reach > 0, ends):
                return ~ends
            ends = reach > 0

    def _follow(self, cuts: dict[int, float]) -> tuple[float, float]:
        """The share of the policy's discounted steps that lack data, and of its episodes that never end."""
        model, mass, missing, total, endless = self._model, self._model.starts, 0.0, 0.0, 0.0
        traps = self._traps() if self._gamma == 1 and 1 not in cuts.values() else np.zeros(len(mass), bool)
        for t in range(_MOST_SWEEPS):
            missing, total = missing + mass @ self._unlogged, total + mass.sum()
            endless, mass = endless + mass @ traps, mass * ~traps
            leaving = (
                np.concatenate([mass[model.state_of] * self._probs, mass * self._others]) * model.survival
            )
            leaving[-1] = 0
            arrived = np.bincount(model.targets, leaving[model.sources] * model.chances, len(mass))
            arrived = arrived + mass[-1] * model.visits * (model.visits @ model.survival[-len(mass) :])
            arrived[-1] += leaving @ model.blind
            mass = arrived * self._gamma * (1 - cuts.get(t, 0.0))
            if mass.sum() <= 1e-6 * total:
                break
        return float(missing / total) if total else 1.0, float(endless)

    def _rows_at(self, t: Array) -> Array:
        return np.searchsorted(self.first_t, t, "right") - 1

    def v(self, states: Array, t: Array) -> Array:
        return np.asarray(self.values[self._rows_at(t), places_in(self._model.states, states)])

    def q(self, states: Array, actions: Array, t: Array) -> Array:
        model = self._model
        state, pair = places_in(model.states, states), places_in(model.pairs, combined(states, actions))
        means = len(model.pairs) + state
        cut = self._cut_chances[places_in(self._cut_t.astype(np.uint64), t.astype(np.uint64))]
        own, mean = (
            model.rewards[rows]
            + self._gamma * (1 - cut) * model.onward_at(rows, self.values, self._rows_at(t + 1))
            for rows in (np.where(pair < len(model.pairs), pair, means), means)
        )
        q = own + np.append(model.shrinkage, 0.0)[pair] * (mean - own)
        return np.where(state < len(model.states), q, self.v(states, t))


def _same(values: Array, before: Array) -> bool:
    return bool(np.abs(values - before).max() <= _TOLERANCE * np.abs(values).max())


class CountedFolds:
    """Both folds' models, which all policies share."""

    def __init__(self, counts: Counts, timeline: Timeline) -> None:
        self.spec, self.table, self.episodes = counts.spec, counts.table(), timeline.starts
        self.cuts = timeline.cut_chances()
        by_the_clock = timeline.terminates_at_last and _ends_by_the_clock(self.table, timeline.longest)
        limit = timeline.longest if by_the_clock else None
        if limit is not None:
            self.cuts[limit - 1] = 1.0
        self.models = [
            CountedModel(
                {name: column[self.table["fold"] == fold] for name, column in self.table.items()}, limit
            )
            for fold in FOLDS
        ]

    def probabilities(self, policy: Policy) -> list[Array]:
        """For each fold, the policy's probability of each of its pairs."""
        pairs, first = np.unique(combined(self.table["state"], self.table["action"]), return_index=True)
        parts = np.array_split(first, -(-len(first) // _SCORED_ROWS))
        probs = np.exp(np.concatenate([self._score(policy, rows) for rows in parts]))
        return [probs[places_in(pairs, model.pairs)] for model in self.models]

    def _score(self, policy: Policy, rows: Array) -> Array:
        spaces = {name: self.spec.spaces[name] for name in ("obs", "actions")}
        obs, actions = (
            assemble((self.table[f"{name}/{i}"][rows] for i in range(len(leaf_spaces(space)))), space)
            for name, space in spaces.items()
        )
        pairs = build_episodes(
            ids=["(any)"],
            lengths=[len(rows)],
            endings=[Ending.OPEN],
            obs=obs,
            actions=actions,
            rewards=None,
            new_obs=None,
            spaces=spaces,
        )
        return score_actions(policy, pairs)


def _ends_by_the_clock(table: dict[str, Array], longest: int) -> bool:
    """Whether more episodes terminate at the last step than their states and actions can explain."""
    _, pair = np.unique(combined(table["state"], table["action"]), return_inverse=True)
    count, last = table["count"], table["end_t"] == longest - 1
    chance = np.bincount(pair, count * (table["end_t"] >= 0)) / np.bincount(pair, count)
    return bool(count[last].sum() > 2 and count[last] @ np.log(chance[pair[last]]) < _IMPLAUSIBLE)


class TabularValues:
    def __init__(self, folds: CountedFolds, policy: Policy, options: FitOptions) -> None:
        self._spec = folds.spec
        self._solutions = [
            _Solution(model, probs, options.gamma, folds.cuts)
            for model, probs in zip(folds.models, folds.probabilities(policy), strict=True)
        ]
        self.report: dict[str, Any] = value_report(
            "tabular",
            [solution.fit for solution in self._solutions],
            folds.episodes,
            "Its episodes may never end: lower gamma.",
            unseen=float(np.mean([solution.unseen for solution in self._solutions])),
        )

    def values(self, policy: Policy, steps: TransitionBatch) -> ModelValues:
        states = codes_of(steps.states.obs, self._spec.observation)
        actions, t = codes_of(steps.episodes.actions, self._spec.action), steps.states.t
        q, v = np.empty(len(actions)), np.empty(len(states))
        for fold, solution in zip(reversed(FOLDS), self._solutions, strict=True):
            rows, own = steps.folds == fold, steps.state_folds == fold
            q[rows] = solution.q(states[steps.here[rows]], actions[rows], steps.t[rows])
            v[own] = solution.v(states[own], t[own])
        return ModelValues(q, v[steps.here], steps.next_values(v))
