"""Fitted Q evaluation with linear features, solved exactly at each step (LSTD).

Least squares make the features' means follow a linear chain, which is then run as a table's would be.
"""

import functools
from collections.abc import Iterator

import numpy as np
from scipy import linalg

from rollbeam.acting.policies.base import Policy
from rollbeam.episodes.batch import offsets_of, spans
from rollbeam.episodes.nests import Array
from rollbeam.evaluation.markov.chain import Residuals, Transitions, Valuation, follow
from rollbeam.evaluation.markov.features import ListedFeatures, NumberFeatures, state_features
from rollbeam.evaluation.markov.matching import MOST_DIMENSIONS, Matching
from rollbeam.evaluation.markov.table import numbered
from rollbeam.evaluation.models.steps import step_keys
from rollbeam.evaluation.models.target_actions import ChoiceForm
from rollbeam.learning.features import Features

_RIDGE = 1e-6  # Beside features of about 1, for each row.
_DRAWS, _CHUNK_ROWS, _PROBED_ROWS = 2, 1024, 1024
_ANCHORS, _MOST_RANK, _LEAST_SINGULAR = 24, 8, 1e-4
_NEGLIGIBLE = 1e-5  # The share of a course that is not followed.
_PROBED_STEPS, _LEAST_GROWTH = 300, 2e-3
_THIN_LEVERAGE = 0.05  # That of a table's pair with 20 visits.


class LinearModel:
    """A regression of rewards and next features on features. One on fewer shows how much they matter."""

    is_exact = False

    def __init__(self, steps: Transitions, form: ChoiceForm, taken: Array, seed: int) -> None:
        """`taken` has the logged actions, as the environment received them."""
        self.steps, self._form, self._keys = steps, form, step_keys(steps.episodes, seed)
        vectors = Features(steps.episodes.spec.observation).of(steps.episodes.obs).vectors
        self._states, plain = state_features(vectors, np.random.default_rng(seed % 2**32))
        self._taken, sizes = taken, (plain, len(self._states) - plain)
        self._actions = (
            ListedFeatures(taken, np.array(form.listed), *sizes)
            if form.listed
            else NumberFeatures(taken, *sizes)
        )
        self._matching = None
        if plain - 1 + taken.shape[1] <= MOST_DIMENSIONS:
            self._matching = Matching(
                steps, self._states[:plain].T.astype(np.float64), taken, np.array(form.listed)
            )
        fine, coarse = np.transpose(self._actions.blocks)
        self._offsets = offsets_of(fine)
        self._coarse = spans(self._offsets[:-1][coarse > 0], coarse[coarse > 0])
        size, states = self._offsets[-1], len(self._states)
        gram, self._to_states, paid = np.zeros((size, size)), np.zeros((size, states)), np.zeros(size)
        for rows, features in self._logged():
            gram += features @ features.T
            paid += features @ steps.rewards[rows]
            self._to_states += features @ self._next(rows, self._actions.logged[:1]).T
        gram[np.diag_indices(size)] += _RIDGE * len(steps) * np.minimum(np.arange(size), 1) + 1e-9
        cut = self._features(np.flatnonzero(~steps.has_outcome), self._actions.logged)
        self._grams, self._paid = (gram, gram - cut @ cut.T + 1e-9 * np.eye(size)), paid

    def value(self, policy: Policy) -> Valuation:
        steps, count = self.steps, len(self.steps.firsts)
        choices = self._form.choices(policy, steps.episodes, _DRAWS, self._keys).actions
        chosen = self._actions.of_choices(choices)
        to_actions = sum(features @ self._next(rows, chosen, skip=1).T for rows, features in self._logged())
        onward, firsts = np.hstack([self._to_states, to_actions]), self._features(steps.firsts, chosen)
        rewards, moves = self._solve(self._paid, of_outcomes=False), self._solve(onward, of_outcomes=True)
        if is_unstable := _grows(moves):
            moves = _stabilised(moves)
        course = follow(firsts.mean(axis=1), rewards, moves, steps, _NEGLIGIBLE)
        visits, mass = course.visits.sum(axis=0), np.abs(course.visits[:, 0])
        times, directions = self._factors(course.onward)
        values = np.vstack([mass @ course.onward / mass.sum(), directions])
        loads = count * np.vstack(
            [self._solve(visits, of_outcomes=False), self._solve(course.visits.T @ times, of_outcomes=True).T]
        )
        here = self._products(np.vstack([rewards, loads, values @ moves.T]), self._actions.logged)
        surplus, weights, expected = steps.rewards - here[0], here[1 : 1 + len(loads)], here[1 + len(loads) :]
        errors = (steps.after(self._products(values, chosen)) - expected) * steps.has_outcome
        matched = None if self._matching is None else self._matching.weights(weights[0], choices)
        return Valuation(
            course=course,
            first_values=course.first_values @ firsts,
            weights=weights[0],
            errors=surplus + errors[0],
            influences=weights[0] * surplus + np.einsum("kr,kr->r", weights[1:], errors[1:]),
            thin=self._thin(weights[0], chosen, self._actions.unlogged(choices)),
            is_unstable=is_unstable,
            misfit=0.0 if self._matching is None else self._matching.misfit_share(surplus + errors[0]),
            corrections=None if matched is None else (matched - weights[0]) * (surplus + errors[0]),
        )

    def residuals(self, columns: Array, *, of_outcomes: bool) -> Residuals:
        known = self.steps.has_outcome if of_outcomes else 1.0
        columns = columns * known
        sums = sum(features @ columns[:, rows].T for rows, features in self._logged())
        fine, gram = self._solve(np.asarray(sums), of_outcomes=of_outcomes), self._grams[of_outcomes]
        coarse = np.zeros_like(fine)
        coarse[self._coarse] = np.linalg.solve(
            gram[np.ix_(self._coarse, self._coarse)], np.asarray(sums)[self._coarse]
        )
        roughness = np.einsum("fc,fc->c", fine - coarse, gram @ (fine - coarse))
        return Residuals((columns - self._products(fine.T, self._actions.logged)) * known, roughness)

    def histories(self) -> list[Array]:
        first = self._taken[:, 0]
        action = numbered(first) if self._form.listed else (first > np.median(first)).astype(np.int64)
        return [numbered(action * (int(action.max()) + 2) + self.steps.before(action + 1))]

    @functools.cached_property
    def _roots(self) -> list[Array]:
        return [linalg.cholesky(gram, lower=True) for gram in self._grams]

    def _solve(self, sums: Array, *, of_outcomes: bool) -> Array:
        return np.asarray(linalg.cho_solve((self._roots[of_outcomes], True), sums))

    def _factors(self, values: Array) -> tuple[Array, Array]:
        """Two thin matrices whose product is the `[steps, features]` values, which saves work on each row."""
        ends = np.geomspace(1, len(values), _ANCHORS).astype(np.int64) - 1
        anchors = values[np.unique([ends, len(values) - 1 - ends])]
        left, sizes, right = np.linalg.svd(anchors @ self._roots[True], full_matrices=False)
        rank = min(int((sizes > _LEAST_SINGULAR * sizes[0]).sum()), _MOST_RANK)
        return values @ (self._roots[True] @ right[:rank].T), (left[:, :rank] / sizes[:rank]).T @ anchors

    def _thin(self, weights: Array, chosen: Array, unlogged: Array) -> float:
        """The share of the policy's steps that lead where the regression rests on few rows, or on none."""
        mass = np.cumsum(np.maximum(weights, 0.0))
        rows = np.searchsorted(mass, (np.arange(_PROBED_ROWS) + 0.5) / _PROBED_ROWS * mass[-1])
        rows += self.steps.moves[rows]
        scaled = linalg.solve_triangular(self._roots[False], self._features(rows, chosen), lower=True)
        return float(np.maximum((scaled**2).sum(axis=0) > _THIN_LEVERAGE, unlogged[rows]).mean())

    def _features(self, rows: Array | slice, actions: Array, skip: int = 0) -> Array:
        states, actions = self._states[:, rows], actions[:, rows]
        offsets = self._offsets[: len(actions) + 1] - self._offsets[skip]
        features = np.empty((offsets[-1], states.shape[1]))
        for number in range(skip, len(actions)):
            own = features[offsets[number] : offsets[number + 1]]
            np.multiply(states[: len(own)], actions[number], out=own)
        return features

    def _chunks(self) -> Iterator[slice]:
        return (slice(start, start + _CHUNK_ROWS) for start in range(0, len(self.steps), _CHUNK_ROWS))

    def _logged(self) -> Iterator[tuple[slice, Array]]:
        return ((rows, self._features(rows, self._actions.logged)) for rows in self._chunks())

    def _next(self, rows: slice, actions: Array, skip: int = 0) -> Array:
        """The features of the rows after these, and zeros where there is none."""
        found, moves = (
            self._features(slice(rows.start + 1, rows.stop + 1), actions, skip),
            self.steps.moves[rows],
        )
        found = found if found.shape[1] == len(moves) else np.pad(found, ((0, 0), (0, 1)))
        found[:, ~moves] = 0.0
        return found

    def _products(self, coefficients: Array, actions: Array) -> Array:
        return np.hstack([coefficients @ self._features(rows, actions) for rows in self._chunks()])


def _grows(moves: Array) -> bool:
    """Whether the chain has a mode that grows. No true one has, but a regression can where rows are few."""
    probe, logs = np.ones(len(moves)), []
    for _ in range(_PROBED_STEPS):  # Much quicker than finding the modes.
        probe = moves @ probe
        probe /= (size := np.linalg.norm(probe) + 1e-300)
        logs.append(np.log(size))
    return bool(np.mean(logs[_PROBED_STEPS // 2 :]) > _LEAST_GROWTH)


def _stabilised(moves: Array) -> Array:
    """With each mode that grows made to fade as fast."""
    rates, left, right = linalg.eig(moves, left=True)
    grows = np.abs(rates) > 1 + _LEAST_GROWTH / 2
    rates, left, right = rates[grows], left[:, grows].conj(), right[:, grows]
    excess = (rates - rates / np.abs(rates) ** 2) / (left * right).sum(axis=0)
    return np.asarray(moves - ((right * excess) @ left.T).real)
