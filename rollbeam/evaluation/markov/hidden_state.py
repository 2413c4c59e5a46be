"""A test of the Markov property: whether what came before a step predicts what the model leaves unexplained.

If the observation is the whole state, each residual has mean 0 whatever came before it. Its products with
earlier values then sum as a martingale does, however long and few the episodes are.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.special import chdtrc

from rollbeam.episodes.nests import Array
from rollbeam.evaluation.audit import code_of
from rollbeam.evaluation.inputs import optional
from rollbeam.evaluation.markov.chain import Model, Residuals, Valuation, mean_weight

_FALSE_ALARM = 0.003  # For each of up to three families of tests.
_MOST_DELAY, _WINDOW_GROWTH = 1024, 4
_MOST_NUMBERS, _MOST_ACTIONS = 6, 4
_NEGLIGIBLE = 1e-6  # A share of an outcome's variance.
_EARLIER, _LONG_AGO = "the step before", "earlier steps"


_Test = tuple[str, float, float]  # A possible cause, its p-value, and the sum of squares that it explains.


class Dependence(NamedTuple):
    """An outcome that depends on more than the observation and the action."""

    outcome: str
    cause: str
    share: float  # Of the outcome's variance, which the cause explains.


class HiddenStateTest:
    """Tests the rewards, the endings and the next observations of one log."""

    def __init__(self, model: Model) -> None:
        steps = self._steps = model.steps
        states = np.array(steps.states[:_MOST_NUMBERS], np.float64)
        causes = [
            *(("the previous action", each) for each in self._previous_actions()),
            *(("the previous observation", each) for each in (states - steps.before(states)) * (steps.t > 0)),
            # A logging policy that saw more than the observation confounds its actions with what it saw.
            ("the logged probability of the action", np.nan_to_num(optional(steps.episodes, "action_logp"))),
            ("the previous reward", steps.before(steps.rewards)),
            *(("the step's number", each) for each in (steps.t, steps.t == 0, steps.discounts[steps.t] == 0)),
        ]
        self._names, self._histories = [name for name, _ in causes], model.histories()
        self._causes = model.residuals(_scaled([each for _, each in causes]), of_outcomes=False).values
        self._squares = self._causes**2
        self._sizes = self._squares.sum(axis=1, dtype=np.float64)
        changes = [~steps.moves, *(steps.after(states) - states * steps.moves)]
        paid, moved = _scaled([steps.rewards]), _scaled([each * steps.has_outcome for each in changes])
        parts = model.residuals(paid, of_outcomes=False), model.residuals(moved, of_outcomes=True)
        self._outcomes = ["the reward", "the episode's end", *["the next observation"] * len(states)]
        self._residuals, self._is_exact = (
            Residuals(*map(np.concatenate, zip(*parts, strict=True))),
            model.is_exact,
        )
        self._found = self._strongest(self._outcomes, self._residuals, self._tests)

    def dependence(self, valued: Valuation) -> Dependence | None:
        """The strongest that shows in the log, or that bears on this policy's value."""
        names, residuals, found = self._outcomes, self._residuals, [self._found]
        if self._is_exact:  # Only then are its errors of value pure noise.
            columns = np.stack([valued.errors, valued.influences / mean_weight(valued)])
            # Errors that are rounding alone must not be scaled up.
            floor = _NEGLIGIBLE * (np.abs(self._steps.rewards).max() + valued.stake) + 1e-300
            columns /= np.maximum(columns.std(axis=1, keepdims=True), floor)
            names, residuals = ["what follows a step"] * 2, Residuals(columns.astype(np.float32), np.zeros(2))
            found.append(self._strongest(names, residuals, self._tests))
        found.append(
            self._strongest(names, residuals, _Delays(valued.weights, len(self._steps.discounts)).tests)
        )
        return max(filter(None, found), key=lambda each: each.share, default=None)

    def _previous_actions(self) -> Iterator[Array]:
        steps = self._steps
        if steps.actions[0].dtype.kind == "f":
            yield from map(steps.before, steps.actions[:_MOST_NUMBERS])
            return
        codes = code_of(steps.actions)
        values, counts = np.unique(codes[: 1 << 16], return_counts=True)
        yield from (
            steps.before(codes == each) for each in values[np.argsort(-counts, kind="stable")[:_MOST_ACTIONS]]
        )
        yield (codes == np.roll(codes, 1)) & (steps.t > 0)

    def _strongest(
        self, names: list[str], residuals: Residuals, test: Callable[[Array], Iterator[_Test]]
    ) -> Dependence | None:
        rows = len(self._steps)
        tests = [
            (name, cause, chance, (explained - roughness) / rows)
            for name, values, roughness in zip(names, *residuals, strict=True)
            if values @ values > _NEGLIGIBLE * rows
            for cause, chance, explained in test(values)
        ]
        found = [
            Dependence(name, cause, float(share))
            for name, cause, chance, share in tests
            if chance * len(tests) < _FALSE_ALARM and share > _NEGLIGIBLE
        ]
        return max(found, key=lambda each: each.share, default=None)

    def _tests(self, values: Array) -> Iterator[_Test]:
        steps, squares = self._steps, values * values
        running = np.cumsum(values, dtype=np.float64) - values
        running -= np.repeat(running[steps.firsts], steps.episodes.lengths)
        own = np.stack([steps.before(values), running / np.sqrt(np.maximum(steps.t, 1))], dtype=np.float32)
        own_squares = own * own
        sums, spreads = (
            np.append(self._causes @ values, own @ values),
            np.append(self._squares @ squares, own_squares @ squares),
        )
        sizes = np.maximum(np.append(self._sizes, own_squares.sum(axis=1)), _NEGLIGIBLE * len(values))
        # A rare cause that met no rare outcome must not pass for a quiet one.
        chances = chdtrc(1, sums**2 / np.maximum(spreads, sizes * squares.mean()))
        yield from zip([*self._names, _EARLIER, "the episode so far"], chances, sums**2 / sizes, strict=True)
        for groups in self._histories:  # Effects whose signs differ from one state or action to the next.
            totals, noise, counts = (
                np.bincount(groups, values) ** 2,
                np.bincount(groups, squares),
                np.bincount(groups),
            )
            mean, variance = noise.sum(), 2 * (noise @ noise - np.square(squares).sum(dtype=np.float64))
            if variance > _NEGLIGIBLE * mean:
                chance = chdtrc(2 * mean**2 / variance, 2 * mean * totals.sum() / variance)
                yield _EARLIER, chance, ((totals - noise) / counts).sum()


class _Delays:
    """Tests for a late effect of the steps that a policy takes more or less often than the logs do."""

    def __init__(self, weights: Array, longest: int) -> None:
        (cause,), self._delays = _scaled([weights]), min(longest - 1, _MOST_DELAY)
        self._length = fft.next_fast_len(len(cause) + self._delays, real=True)
        self._spectra = fft.rfft(np.stack([cause, cause * cause]), self._length).conj()
        self._totals, self._longest = np.cumsum(np.append(np.zeros(longest), cause)), longest

    def tests(self, values: Array) -> Iterator[_Test]:
        rows, squares, longest = len(values), values * values, self._longest
        if not self._delays:
            return
        spectra = fft.rfft(np.stack([values, squares]), self._length)
        sums, spreads = fft.irfft(spectra * self._spectra, self._length)[:, 1 : 1 + self._delays].astype(
            np.float64
        )
        best = int((scores := sums**2 / np.maximum(spreads, squares.sum())).argmax())
        yield _LONG_AGO, self._delays * chdtrc(1, scores[best]), sums[best] ** 2 / rows
        width = 1
        while width < longest - 1:  # An effect that is spread over many steps shows in their sum.
            width = min(width * _WINDOW_GROWTH, longest - 1)
            window = self._totals[longest - 1 :][:rows] - self._totals[longest - 1 - width :][:rows]
            total, size = window @ values, max(window @ window, 1.0)
            yield (
                _LONG_AGO,
                chdtrc(1, total**2 / max((window * window) @ squares, size * squares.mean())),
                total**2 / size,
            )


def _scaled(columns: Sequence[Array]) -> Array:
    """With a mean of 0 and a variance of 1, or all 0. Single precision is enough, and halves the work."""
    scaled = np.zeros((len(columns), len(columns[0])), np.float32)
    for column, own in zip(columns, scaled, strict=True):
        centred = column - (mean := column.mean(dtype=np.float64))
        if (spread := np.sqrt(centred @ centred / len(own))) > 1e-12 * abs(mean):
            np.divide(centred, spread, out=own)
    return scaled
