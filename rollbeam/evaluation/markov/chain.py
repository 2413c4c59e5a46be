"""Logged episodes as the transitions of a Markov chain, and a policy's course through such a chain."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.nests import Array
from rollbeam.evaluation.audit import features_of
from rollbeam.evaluation.markov.sample import MOST_NUMBERS
from rollbeam.evaluation.models.steps import FitOptions, Timeline, TransitionBatch

_MOST_STEPS, _MOST_VALUES = 200_000, 4_000_000
_LONGER_EPISODES, _FEWEST_STEPS = (
    20,
    1000,
)  # How far a policy is followed past the logs, if they have no limit.
_DIVERGED, _CHECKED_EVERY = 1e6, 16


class Transitions:
    """The steps of whole episodes.

    Attributes:
        states, actions: Their numbers, as a list of columns. A text is a hash.
        discounts: By step, the discount to the next, times the chance that no time limit ends the episode.
        moves: The rows that the next row follows.
        has_outcome: Those, and the rows that end the episode by their state and action.
    """

    def __init__(self, episodes: Episodes, gamma: float) -> None:
        self.episodes, self.gamma, self.t = episodes, gamma, episodes.t
        self.firsts, self.rewards = episodes.offsets[:-1], np.asarray(episodes.rewards, np.float64)
        self.states, self.actions = (
            [
                values
                for _, values in features_of(
                    episodes.steps[name], episodes.spec.spaces[name], name, MOST_NUMBERS
                )
            ]
            for name in ("obs", "actions")
        )
        steps, timeline = (
            TransitionBatch(episodes, FitOptions(gamma, "end", 0, None, None, False)),
            Timeline(),
        )
        timeline.add(steps)
        cuts = timeline.cut_chances() | ({timeline.longest - 1: 1.0} if timeline.piles_up else {})
        going_on = np.ones(timeline.longest)
        going_on[list(cuts)] -= list(cuts.values())
        self.discounts, self.moves = gamma * going_on, ~steps.ends
        self.has_outcome = self.moves | (steps.terminal & (going_on[self.t] > 0))

    def __len__(self) -> int:
        return len(self.t)

    def before(self, values: Array) -> Array:
        """Each row's previous value in its episode, or 0."""
        shifted = np.roll(values, 1, axis=-1)
        shifted[..., self.firsts] = 0
        return shifted

    def after(self, values: Array) -> Array:
        """Each row's next value in its episode, or 0."""
        return np.asarray(np.roll(values, -1, axis=-1) * self.moves)


class Course(NamedTuple):
    """A policy's course through a chain, with a row for each step."""

    visits: Array  # The discounted distribution of the state.
    onward: Array  # The next step's values, times the discount to it.
    first_values: Array
    unfinished: float  # The share of its episodes that it could not follow to their end.
    past_the_logs: float  # The part of its return that comes after the longest logged episode.


def follow(start: Array, rewards: Array, moves: Any, steps: Transitions, negligible: float = 1e-10) -> Course:
    """Run a chain forwards from `start`, and then its values backwards. `moves` is a square matrix.

    It stops when only a `negligible` share of the start is left.
    """
    longest, size, backward = len(steps.discounts), np.abs(start).sum(), moves.T
    most = min(max(_LONGER_EPISODES * longest, _FEWEST_STEPS), _MOST_STEPS, _MOST_VALUES // len(start))
    discounts = np.append(steps.discounts, np.full(max(most - longest, 0), steps.gamma))[:most].tolist()
    visits, state = np.empty((most, len(start))), start
    for t, discount in enumerate(discounts):
        visits[t] = state
        state = backward @ state * discount
        if not (discount and (t % _CHECKED_EVERY or negligible < np.abs(state).sum() / size < _DIVERGED)):
            visits = visits[: t + 1].copy()
            break
    onward, values = np.empty((len(visits), len(start))), np.zeros(len(start))
    for t in reversed(range(len(visits))):
        values = rewards + moves @ np.multiply(values, discounts[t], out=onward[t])
    past = visits[longest - 1] @ (moves @ onward[longest - 1]) if len(visits) > longest else 0.0
    return Course(visits, onward, values, float(np.abs(state).sum() / size), float(past))


@dataclass(frozen=True, kw_only=True)
class Valuation:
    """A policy's value in a model, and how each logged row bears on it.

    Attributes:
        first_values: The value of each episode's first state.
        weights: Per row, how often an episode of the policy is there, discounted, over how often a logged
            one is. This is the marginal importance weight.
        errors: Per row, the reward and the next state's value, less what the model expects.
        influences: Per row, the weight times the error, with both taken at each step of the course.
        thin: The share of the policy's discounted steps that the logs have little or no data for.
        unseen: How many steps of an episode have none at all.
        singles: How many pairs of state and action the logs show just once.
        stake: How much one unseen step could change the return.
        is_unstable: The model's values grew without bound, until it was damped.
        misfit: The share of the errors that comes from the model's form, and not from chance.
        corrections: Per row, what an inexact model's value lacks by matching, if that can be done.
    """

    course: Course
    first_values: Array
    weights: Array
    errors: Array
    influences: Array
    thin: float
    unseen: float = 0.0
    singles: int = 0
    stake: float = 0.0
    is_unstable: bool = False
    misfit: float = 0.0
    corrections: Array | None = None


def mean_weight(valued: Valuation) -> float:
    """Rows are compared by their weights over this, and their errors count times it."""
    return float(np.abs(valued.weights).mean()) or 1.0


class Residuals(NamedTuple):
    """What a regression on the state and the action leaves of some columns."""

    values: Array  # [columns, rows]
    roughness: Array  # By column, the sum of squares that the regression's coarseness may account for.


class Model(Protocol):
    """A model of a log's transitions."""

    steps: Transitions
    is_exact: bool  # It can represent any Markov chain on these states.

    def residuals(self, columns: Array, *, of_outcomes: bool) -> Residuals:
        """With `of_outcomes`, of the rows that have one, and 0 for the others."""

    def histories(self) -> list[Array]:
        """Ways to number the rows by their state and action together with something that came before."""
