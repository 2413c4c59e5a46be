"""Weights for a log that several policies made, by the balance heuristic (Veach and Guibas 1995).

An episode is weighted as if one policy had been drawn for it at random. A policy far from the candidate then
no longer gives its own episodes huge weights.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from rollbeam.acting.policies.base import Policy
from rollbeam.acting.policies.scoring import score_actions
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.gather import gathered
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import Spec
from rollbeam.errors import DataError, option
from rollbeam.evaluation.inputs import logged_logp, place_of

_LOG_ROUNDING, _TWO_DIGITS = 2e-3, 0.00501
_IMPOSSIBLE = -1e4  # Stands for a log-probability of -inf in sums.
_ROUNDS = 500


def _matches(policies: Sequence[Policy], episodes: Episodes) -> tuple[Array, Array]:
    """Each policy's log-probabilities, and `[policies, episodes]` flags of which could have logged each."""
    logged, logps = logged_logp(episodes), np.stack([score_actions(each, episodes) for each in policies])
    chances = np.exp(np.minimum(logged, 1.0))
    is_rounded = np.abs(chances - chances.round(2)) < 1e-6
    agrees = (np.abs(logps - logged) <= _LOG_ROUNDING) | (
        is_rounded & (np.abs(np.exp(np.minimum(logps, 1.0)) - chances) <= _TWO_DIGITS) & (logps > _IMPOSSIBLE)
    )
    matches = np.logical_and.reduceat(agrees, episodes.offsets[:-1], axis=1)
    if not (explained := matches.any(axis=0)).all():
        start, stop = episodes.offsets[explained.argmin() :][:2]
        row = start + int(agrees[:, start:stop].argmin(axis=1).max())
        raise DataError(
            f"none of the logging policies gives this episode's action_logp, which is {logged[row]:.4g} here",
            f"Give every policy that made the log as {option('logging_policies')}, with its exploration.",
            place=place_of(episodes, row),
        )
    return logps, matches


class LoggerCounts:
    """Counts the episodes that each logging policy made."""

    def __init__(self) -> None:
        self._patterns, self._longest = Counter[tuple[bool, ...]](), 0

    def counted(
        self, batches: Iterable[Episodes], loggers: Callable[[Spec], Sequence[Policy]]
    ) -> Iterator[Episodes]:
        """The same steps, which are counted as they pass."""
        for batch in gathered(batches, cut=False):
            if batch.whole.any():
                patterns = _matches(loggers(batch.spec), whole := batch.filter(batch.whole))[1]
                found, counts = np.unique(patterns, axis=1, return_counts=True)
                self._patterns.update(dict(zip(map(tuple, found.T.tolist()), counts.tolist(), strict=True)))
                self._longest = max(self._longest, int(whole.lengths.max()))
            yield batch

    def mixture(self, policies: int) -> "Mixture":
        """An episode that several could have made is divided among them, by expectation-maximisation."""
        shares = np.full(policies, 1 / policies)
        if telling := sorted(each for each in self._patterns.items() if not all(each[0])):
            patterns, counts = map(np.array, zip(*telling, strict=True))
            for _ in range(_ROUNDS):
                shares = shares * (counts / (patterns @ shares) @ patterns) / counts.sum()
        return Mixture(shares, is_one_step=self._longest == 1)


class Mixture:
    """The policy that draws one of the logging policies for each episode, with these `shares`."""

    def __init__(self, shares: Array, *, is_one_step: bool) -> None:
        self.shares, self.is_one_step = shares, is_one_step

    def logp(self, policies: Sequence[Policy], episodes: Episodes) -> tuple[Array, Array]:
        """Per row, its log-probability given the episode so far. Also the policy that made each episode."""
        logps, matches = _matches(policies, episodes)
        # Relative to the episode's own policy, so that the running sums stay small where they matter.
        owners, firsts = matches.argmax(axis=0), episodes.offsets[:-1]
        own = logps[np.repeat(owners, episodes.lengths), np.arange(episodes.num_steps)]
        sums = np.cumsum(gaps := np.maximum(logps - own, _IMPOSSIBLE), axis=1)
        sums -= np.repeat((sums - gaps)[:, firsts], episodes.lengths, axis=1)
        so_far = np.logaddexp.reduce(sums + np.log(np.maximum(self.shares, 1e-300))[:, None])
        before = np.roll(so_far, 1)
        before[firsts] = 0.0
        return own + so_far - before, owners
