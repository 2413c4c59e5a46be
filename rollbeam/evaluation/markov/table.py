"""Marginalised importance sampling, in its plug-in form: the policy's value in the counted Markov chain."""

import numpy as np
import pyarrow as pa
from scipy import sparse

from rollbeam.acting.policies.base import Policy
from rollbeam.acting.policies.scoring import score_actions
from rollbeam.episodes.nests import Array
from rollbeam.evaluation.audit import code_of
from rollbeam.evaluation.inputs import column_logp
from rollbeam.evaluation.markov.chain import Residuals, Transitions, Valuation, follow
from rollbeam.evaluation.models.steps import single_steps
from rollbeam.evaluation.options import ColumnPolicy

_FEW_VISITS = 5
_ROUNDING, _COLUMN_ROUNDING = 1e-5, 0.02
_DENSE_STATES, _CHUNK_VALUES = 128, 1 << 20


def numbered(codes: Array) -> Array:
    """The same groups, numbered from 0 as they first appear."""
    return np.asarray(pa.array(codes).dictionary_encode().indices.to_numpy(), np.int64)


class Table:
    """Mean rewards and transition frequencies for each pair of state and action.

    An action that a state never shows goes as the state's logged actions do. A pair that is only seen where
    the logs stop leads to one more state, which goes as all rows do.
    """

    is_exact = True

    def __init__(self, steps: Transitions) -> None:
        self.steps, self.state, self.action = (
            steps,
            numbered(code_of(steps.states)),
            numbered(code_of(steps.actions)),
        )
        self.states = int(self.state.max()) + 1
        self.pair = numbered(self.state * (int(self.action.max()) + 1) + self.action)
        self.visits, self._outcomes = np.bincount(self.pair), np.bincount(self.pair, steps.has_outcome)
        self._example = np.empty(len(self.visits), np.int64)
        self._example[self.pair] = np.arange(len(steps))
        self._rewards = np.bincount(self.pair, steps.rewards) / self.visits

    def probabilities(self, policy: Policy | ColumnPolicy) -> Array | None:
        """Of each pair. None if a column shows that the policy goes by more than the state."""
        if isinstance(policy, Policy):
            return np.asarray(np.exp(score_actions(policy, single_steps(self.steps.episodes, self._example))))
        by_row = np.exp(column_logp(self.steps.episodes, policy))
        chances = by_row[self._example]
        is_fixed = np.abs(by_row - chances[self.pair]).max() <= _ROUNDING
        return (
            chances
            if is_fixed and np.bincount(self.state[self._example], chances).max() <= 1 + _COLUMN_ROUNDING
            else None
        )

    def value(self, chances: Array) -> Valuation:
        """For a policy with these `probabilities`."""
        steps, pair, width, owner = self.steps, self.pair, self.states + 1, self.state[self._example]
        covered = np.bincount(owner, chances)
        unlogged = np.where(covered < 1 - _ROUNDING, 1 - covered, 0.0)
        thin_chances = np.bincount(owner, chances * (self.visits < _FEW_VISITS)) + unlogged
        chances = (
            chances / (covered + unlogged)[owner] + (unlogged / np.bincount(self.state))[owner] * self.visits
        )
        per_outcome, blind = (
            chances / np.maximum(self._outcomes, 1),
            np.bincount(owner, chances * (self._outcomes == 0)),
        )
        rows = np.flatnonzero(steps.moves)
        edge = numbered(codes := self.state[rows] * width + self.state[rows + 1])
        edges = np.empty(edge.max(initial=-1) + 1, np.int64)
        edges[edge] = codes
        sources, targets = np.divmod(edges, width)
        moves = sparse.block_array(
            [
                [
                    sparse.coo_array(
                        (np.bincount(edge, per_outcome[pair[rows]]), (sources, targets)), (self.states,) * 2
                    ),
                    blind[:, None],
                ],
                [
                    np.bincount(self.state[rows + 1], minlength=self.states)[None]
                    / max(self._outcomes.sum(), 1),
                    None,
                ],
            ],
            format="csr",
        )
        rewards = np.append(np.bincount(owner, chances * self._rewards), steps.rewards.mean())
        start = np.bincount(self.state[steps.firsts], minlength=width) / len(steps.firsts)
        course = follow(start, rewards, moves.toarray() if width <= _DENSE_STATES else moves, steps)

        visits, onward = course.visits.sum(axis=0), np.zeros(len(steps))
        onward[rows] = _sums_over_time(course.visits, course.onward, sources, targets)[edge]
        onward = self._centred(onward, of_outcomes=True)
        # A mean is closer to its own rows than the truth is.
        spread = np.sqrt(self.visits / np.maximum(self.visits - 1, 1))[pair]
        surplus, here = steps.rewards - self._rewards[pair], visits[self.state]
        weights = len(steps.firsts) * here * (chances / self.visits)[pair]
        usual = course.visits.sum(axis=1) @ np.ptp(course.onward, axis=1) / visits.sum()
        return Valuation(
            course=course,
            first_values=course.first_values[self.state[steps.firsts]],
            weights=weights,
            errors=surplus + onward / np.where(here > 0, here, 1.0),
            influences=spread * (weights * surplus + len(steps.firsts) * per_outcome[pair] * onward),
            thin=float(visits[:-1] @ thin_chances / visits.sum()),
            unseen=float(visits[:-1] @ unlogged + visits[-1]),
            singles=int((self.visits == 1).sum()),
            stake=float(np.ptp(np.append(self._rewards, 0.0)) + usual),
        )

    def residuals(self, columns: Array, *, of_outcomes: bool) -> Residuals:
        values = np.empty_like(columns)
        for column, own in zip(columns, values, strict=True):
            own[:] = self._centred(column, of_outcomes=of_outcomes)
        return Residuals(values, np.zeros(len(columns)))

    def histories(self) -> list[Array]:
        return [
            numbered(self.pair * (int(each.max()) + 2) + self.steps.before(each + 1))
            for each in (self.action, self.state)
        ]

    def _centred(self, values: Array, *, of_outcomes: bool) -> Array:
        if not of_outcomes:
            return np.asarray(values - (np.bincount(self.pair, values) / self.visits)[self.pair])
        known = self.steps.has_outcome
        means = np.bincount(self.pair, values * known) / np.maximum(self._outcomes, 1)
        return np.asarray((values - means[self.pair]) * known)


def _sums_over_time(visits: Array, onward: Array, sources: Array, targets: Array) -> Array:
    """For each move, the visits to its source times the value of its target, summed over the steps."""
    if visits.shape[1] <= 8 * _DENSE_STATES:
        return np.asarray((visits.T @ onward)[sources, targets])
    sums, chunk = np.zeros(len(sources)), max(_CHUNK_VALUES // max(len(sources), 1), 1)
    for start in range(0, len(visits), chunk):
        sums += np.einsum(
            "te,te->e", visits[start : start + chunk, sources], onward[start : start + chunk, targets]
        )
    return sums
