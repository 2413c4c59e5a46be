"""Checks on the logged propensities and on each policy's support.

If the propensities are right, then among any steps picked without regard to their actions, one over the
propensity adds up to at most the number of steps for each action. If a policy is supported too, its ratios
average 1 there. Unlike the mean weight, these sums stay precise however long the episodes are.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.estimators.diagnostics import NEGLIGIBLE_GAP, STANDARD_ERRORS
from rollbeam.estimators.groups import KeyedSums
from rollbeam.evaluation.step_sums import GAPS, INVERSES, SQUARED_INVERSES, STEPS, TIME, StepSums, terms

_FALSE_ALARM = 0.002  # For each of three kinds of partition: none, by state, and by the ranges of features.
_QUANTILES = 8
_FEWEST_EXPECTED, _FEWEST_IN_STATE = 5, 10
_MANY_RARE_ACTIONS, _MANY_WANTED_STEPS = 3, 20
_SECOND_DIGIT = 0.005
_ROUNDING = 1e-6
_LARGEST_PLAIN_CODE = 2**32  # A larger state or action is a hash.


@dataclass(frozen=True)
class Support:
    """How well the logged steps cover one policy. Shares are of its actions, on an average step."""

    ruled_out: float  # The share that is known not to be covered.
    missing: float  # That, or what the ratios lack if it is clearly more.
    has_mask: bool
    mean_ratio: float = 1.0
    certain_gap: float = 0.0  # `mean_ratio - 1` where chance cannot explain it, and otherwise 0.
    is_constant: bool = False  # Every step has the same ratio.
    is_density: bool = False
    surplus: str | None = None  # In words, a mean ratio that is too large and where it is.


class _Partition:
    """Sums by group of steps and by action. `level` is its share of the chance of a false alarm."""

    def __init__(self, cells: KeyedSums, places: dict[int, str], level: float = 1.0) -> None:
        self.actions, self.sums, self._places, self.level = cells.keys[1], cells.sums, places, level
        # `owners` has each cell's group, and `totals` each group's sums.
        self._groups, starts, self.owners = np.unique(cells.keys[0], return_index=True, return_inverse=True)
        self.totals = np.add.reduceat(cells.sums, starts, axis=1)

    def place(self, position: int) -> str:
        group = int(self._groups[position])
        state = f" where obs is {group}" if abs(group) < _LARGEST_PLAIN_CODE else " in one state"
        return self._places.get(group, state)


def audit(steps: StepSums, policies: int) -> tuple[str | None, list[Support]]:
    """Check the logged propensities. Returns their fault, if one shows, and each policy's support."""
    steps.compact()
    ruled_out = np.broadcast_to(steps.ruled_out / steps.steps, policies).tolist()
    if not steps.cells:
        return None, [Support(share, share, steps.has_mask) for share in ruled_out]
    (cells,), problem = steps.cells, None
    partitions = [_Partition(KeyedSums.of([0 * cells.keys[0], cells.keys[1]], cells.sums), {0: ""})]
    partitions += [_Partition(cells, {})] if steps.by_state else []
    partitions += _by_features(steps, policies)
    # A column with one action throughout is a placeholder, and says nothing of what was chosen.
    if len(partitions[0].actions) > 1:
        problem = next(filter(None, (_too_frequent(each, steps.two_digits) for each in partitions)), None)
    return problem, [_support(steps, position, share, partitions) for position, share in enumerate(ruled_out)]


def _by_features(steps: StepSums, policies: int) -> Iterator[_Partition]:
    """The sample by each feature's eighths, quarters and halves."""
    (sample,) = steps.sample
    names = sorted(name for name in sample.column_names if not name.startswith("/"))
    features = {name: np.fmax(sample[name].to_numpy(), -np.inf) for name in names}  # NaN comes first.
    features = {name: values for name, values in features.items() if values.min() < values.max()}
    actions = sample["/action"].to_numpy() * steps.by_action
    summed = terms(sample["/logp"].to_numpy(), [sample[f"/{n}"].to_numpy() for n in range(policies)])
    for name, values in features.items():
        ordered, ranges = np.sort(values), np.zeros(len(values), np.int8)
        # A value on an edge gets a range to itself, so that a common one hides no rare neighbour.
        for edge in ordered[np.arange(1, _QUANTILES) * len(values) // _QUANTILES]:
            ranges += values > edge
            ranges += values >= edge
        finest = KeyedSums.of([ranges.astype(np.int64), actions], summed)
        for width in (1, 4, 8):
            cells = KeyedSums.of([finest.keys[0] // width, finest.keys[1]], finest.sums)
            ends = np.cumsum(np.bincount(cells.keys[0], cells.sums[STEPS])).astype(np.int64)
            places = {
                group: _range_in_words(name, ordered[start], ordered[end - 1])
                for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
                if start < end
            }
            yield _Partition(cells, places, 1 / (3 * len(features)))


def _range_in_words(name: str, low: float, high: float) -> str:
    label = name if name.isprintable() else repr(name)
    if name == TIME or not max(abs(low), abs(high)) < 2**53:
        return f" for some values of {label}"
    return f" where {label} is " + (f"{low:.6g}" if low == high else f"from {low:.6g} to {high:.6g}")


def _too_frequent(partition: _Partition, two_digits: bool) -> str | None:
    """Whether an action comes more often than its propensities allow. A mask only ever makes one rarer."""
    from scipy.special import chdtrc, ndtr

    sums, steps = partition.sums, partition.totals[STEPS, partition.owners]
    excess = sums[INVERSES] - two_digits * _SECOND_DIGIT * sums[SQUARED_INVERSES] - steps
    errors = np.sqrt(np.maximum(sums[SQUARED_INVERSES] - sums[INVERSES], 1.0))
    scores = np.where(excess > NEGLIGIBLE_GAP * steps, excess / errors, 0.0)
    chance = len(scores) * ndtr(-scores.max())
    if (pooled := steps * sums[STEPS] / sums[INVERSES] >= _FEWEST_EXPECTED).sum() > 2:
        # Many small errors show in the squares. By chance, one of these has mean 0.5 and variance 1.25.
        chance = min(chance, chdtrc(0.4 * pooled.sum(), scores[pooled] @ scores[pooled] / 1.25))
    if 2 * chance >= _FALSE_ALARM * partition.level:
        return None
    worst = int(scores.argmax())
    code = int(partition.actions[worst])
    action = f"action {code}" if abs(code) < _LARGEST_PLAIN_CODE else "one action"
    return (
        f"The propensities do not fit the logged actions: {action} comes "
        f"{sums[INVERSES, worst] / steps[worst] - 1:.0%} more often than they allow"
        f"{partition.place(partition.owners[worst])}. Log each action's probability as it was really chosen, "
        "after any override, temperature or exploration."
    )


def _support(steps: StepSums, position: int, ruled_out: float, partitions: Sequence[_Partition]) -> Support:
    row = GAPS + 2 * position
    gap, squared_gap = (partitions[0].totals[row : row + 2, 0] / steps.steps).tolist()
    variance = max(0.0, squared_gap - gap**2)
    chance_gap = STANDARD_ERRORS * math.sqrt(variance / steps.steps)
    certain_gap = gap if abs(gap) > max(chance_gap, _ROUNDING) else 0.0
    if steps.by_action and position in steps.wanted:
        unseen = _never_logged(steps.wanted[position][0], partitions[0]) / steps.steps
        ruled_out += min(unseen, max(0.0, chance_gap - gap - ruled_out))  # No more than the ratios allow.
    if steps.by_state and not steps.is_density:
        ruled_out = max(ruled_out, _closed_off(partitions[1], row) / steps.steps)
    uneven = [_uneven_ratios(partition, row, steps.two_digits) for partition in partitions[1:]]
    lacking = max([-certain_gap, *(share for share, _ in uneven)])
    return Support(
        ruled_out=ruled_out,
        missing=lacking if lacking > ruled_out + min(chance_gap, ruled_out / 2) + _ROUNDING else ruled_out,
        has_mask=steps.has_mask,
        mean_ratio=1 + gap,
        certain_gap=certain_gap,
        is_constant=gap > -1 and variance <= 1e-8 * (1 + gap) ** 2,
        is_density=steps.is_density,
        surplus=next(filter(None, (surplus for _, surplus in uneven)), None),
    )


def _never_logged(wanted: KeyedSums, overall: _Partition) -> float:
    """A policy's probability, summed over steps, of actions that are nowhere in the log."""
    masses = wanted.sums[0, ~np.isin(wanted.keys[0], overall.actions)]
    # Where several actions came just once, chance has left out others, whose like make up for them.
    if (overall.sums[STEPS] == 1).sum() >= _MANY_RARE_ACTIONS:
        masses = masses[masses >= _MANY_WANTED_STEPS]
    return float(masses.sum())


def _closed_off(states: _Partition, row: int) -> float:
    """A policy's probability, summed over steps, of actions that the logger does not have in that state.

    That is known where both policies are fixed in the state, and its logged propensities add up to 1.
    """
    means, steps = states.sums / states.sums[STEPS], states.totals[STEPS]
    propensities, ratios = 1 / means[INVERSES], 1 + means[row]
    spreads = means[SQUARED_INVERSES] * propensities**2 - 1 + means[row + 1] - means[row] ** 2
    logged, covered, spread = (
        np.bincount(states.owners, each) for each in (propensities, propensities * ratios, spreads)
    )
    closed = (np.abs(logged - 1) < 1e-4) & (spread < 1e-9) & (steps >= _FEWEST_IN_STATE)
    return float(steps @ np.where(closed & (covered < 1 - 1e-3), 1 - covered, 0.0))


def _uneven_ratios(partition: _Partition, row: int, two_digits: bool) -> tuple[float, str | None]:
    """The share of ratio that some groups clearly lack, and where one clearly has too much."""
    from scipy.special import ndtri

    sums, (steps, gaps, squares) = partition.sums, partition.totals[[STEPS, row, row + 1]]
    if len(steps) < 2:
        return 0.0, None
    rounding: Array = _SECOND_DIGIT * np.bincount(
        partition.owners, (sums[row] / sums[STEPS] + 1) * sums[INVERSES]
    )
    # A small group may just have missed its rare large ratios, so it is given the variance of all.
    errors = np.sqrt(np.maximum(squares, steps * squares.sum() / steps.sum()))
    limit = max(-ndtri(_FALSE_ALARM * partition.level / (2 * len(steps))), STANDARD_ERRORS)
    clear = np.abs(gaps) - two_digits * rounding > np.maximum(limit * errors, NEGLIGIBLE_GAP * steps)
    gaps = np.where(clear, gaps, 0.0)
    worst = int(gaps.argmax())
    surplus = (
        f"{1 + gaps[worst] / steps[worst]:.3g} and not 1{partition.place(worst)}" if gaps[worst] > 0 else None
    )
    return float(-gaps[gaps < 0].sum() / steps.sum()), surplus
