"""Values, gains and leads as they are reported: each with its widened interval and its own verdict."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rollbeam.estimators.accumulator import logged_return
from rollbeam.estimators.contrasts import LOGGED, Side, rare_outcome
from rollbeam.estimators.diagnostics import shift_from_unseen_weights
from rollbeam.estimators.estimates import Estimate
from rollbeam.estimators.intervals import NORMAL_QUANTILE, Reach, Samples, cluster_widening
from rollbeam.estimators.periods import Course
from rollbeam.estimators.registry import ESTIMATORS, Estimator
from rollbeam.evaluation import verdicts
from rollbeam.evaluation.tally import EstimatorSums
from rollbeam.evaluation.verdicts import UNUSABLE, Doubt, Evidence

Json = dict[str, Any]

# A true difference of this many half-widths of its interval is found four times in five.
_FOR_POWER = 2.8 / NORMAL_QUANTILE
_MOST_EPISODES = 1e15
_NO_LIMITS = (-math.inf, math.inf)


@dataclass(frozen=True)
class Finding:
    """A value or a difference. `entry` has its number and the bootstrap's interval, and `reach` its own."""

    entry: Json
    samples: Samples
    doubts: Sequence[Doubt]
    reach: Reach | None = None
    limits: tuple[float, float] = _NO_LIMITS  # What is possible.

    @property
    def status(self) -> str:
        return str(verdicts.verdict_of(self.doubts)["status"])

    def holding(self, other: "Finding") -> "Finding":
        """With an interval that also holds the other's."""
        ours, theirs = self.value_json(), other.value_json()
        if ours["low"] is None or theirs["low"] is None:
            return self
        ends = {"low": min(ours["low"], theirs["low"]), "high": max(ours["high"], theirs["high"])}
        reach = Reach(ours["value"] - ends["low"], ends["high"] - ours["value"])
        return replace(self, entry=self.entry | ends, reach=self.reach and reach)

    def value_json(self, stretch: float = 1.0) -> Json:
        """With its interval `stretch` times as wide."""
        entry: Json = self.entry | {"verdict": verdicts.verdict_of(self.doubts)}
        if self.reach is not None:
            down, up = self.reach.times(stretch)
            low, high = min(entry["low"], entry["value"] - down), max(entry["high"], entry["value"] + up)
            entry |= {"low": low, "high": high} if math.isfinite(high - low) else {}
        least, greatest = self.limits
        return entry | {
            key: min(max(entry[key], least), greatest)
            for key in ("value", "low", "high")
            if entry[key] is not None
        }

    def difference_json(self, episodes: int, stretch: float = 1.0) -> Json:
        """Also with about how many episodes in all would decide its sign, if it is as estimated."""
        entry, factors = self.value_json(stretch), [doubt.more or math.inf for doubt in self.doubts]
        value = entry["value"]
        if self.reach and value and (self.doubts or entry["low"] <= 0 <= entry["high"]):
            # Noise falls with the root of the episodes, and the room left for rare rewards faster.
            noise, room = (
                NORMAL_QUANTILE * self.samples.error,
                self.reach.down if value > 0 else self.reach.up,
            )
            scale = _FOR_POWER * stretch / abs(value)
            factors += [min(scale * noise, _MOST_EPISODES) ** 2, scale * room]
        is_none = entry["low"] == entry["high"] == 0  # As for a policy that is the logging policy.
        needed = math.inf if is_none else episodes * max(factors, default=math.inf)
        return entry | {"episodes_needed": int(float(f"{needed:.2g}")) if needed < _MOST_EPISODES else None}


class _Margins(NamedTuple):
    """What an interval must allow for besides the noise that the log shows."""

    clusters: float  # How few independent groups, in effect, the episodes form.
    rare: Reach  # What one rare outcome would add to the sum over episodes.
    half_width: float  # The least, for days that differ.
    bias: Reach

    def around(self, value: float, low: float, high: float, episodes: int) -> Reach:
        reach = Reach(value - low, high - value).at_least(Reach()).times(cluster_widening(self.clusters))
        reach = reach.allowing_for(self.rare.times(1 / episodes))
        return reach.at_least(Reach(self.half_width, self.half_width)).plus(self.bias)


class Judged:
    """One estimator's answer for one policy: its `value` and its `gain`."""

    def __init__(
        self,
        estimator: Estimator,
        position: int,
        evidence: Evidence,
        log: EstimatorSums,
        return_range: tuple[float, float] | None,
    ) -> None:
        estimate = self.estimate = Estimate(estimator, evidence.sums, evidence.gamma)
        self._position, self._log, self._range = position, log, return_range
        entry = estimate.entry(estimate.samples)
        self._doubts = [
            each._replace(status=UNUSABLE) for each in verdicts.refusals(estimator, entry, evidence)
        ]
        self._skewness: list[Doubt] = []
        self._value_course = self._gain_course = Course()
        self._bias, self._rare, self._spread = Reach(), Reach(), 0.0
        if not self._doubts:
            self._doubts += verdicts.shared_doubts(estimate, entry, evidence)
            self._weigh(entry["value"], evidence)
        self.value, self.gain = self._value(entry), self._gain()
        self._held = (
            Judged(ESTIMATORS[estimator.holds], position, evidence, log, return_range)
            if estimator.holds
            else None
        )
        if self._held:
            self.value, self.gain = self.value.holding(self._held.value), self.gain.holding(self._held.gain)

    def bound(self) -> None:
        """Keep the value, and so the gain, within the stated range of returns."""
        value, gain = self.value.entry["value"], self.gain.entry["value"]
        if self._range and value is not None and gain is not None:
            low, high = self._range
            entry = self.gain.entry | {"value": gain + min(max(value, low), high) - value}
            self.value = replace(self.value, limits=self._range)
            self.gain = replace(self.gain, entry=entry, limits=(low - high, high - low))

    def gain_by_period(self) -> Course:
        margins, periods = (
            _Margins(self._clusters(LOGGED), self._rare_difference(LOGGED), 0.0, self._bias),
            [],
        )
        for each in self._gain_course.periods:
            down, up = margins.around(each.value, each.low, each.high, each.episodes)
            periods.append(each._replace(low=each.value - down, high=each.value + up))
        return self._gain_course._replace(periods=tuple(periods))

    def lead(self, other: "Judged") -> Finding:
        """Its paired difference from another policy's estimate."""
        samples = self.estimate.samples - other.estimate.samples
        # A lead is the difference of the two values and also of the two gains, so either steady pair will do.
        pairs = (self._value_course, other._value_course), (self._gain_course, other._gain_course)
        drifts = all(first.drifts or second.drifts for first, second in pairs)
        doubts = self._doubts + other._doubts + self._unsupported(other._position, other._skewness)
        half_width = min(first.half_width + second.half_width for first, second in pairs)
        bias = self._bias.plus(other._bias.mirrored()).plus(
            self._unseen(samples).at_least(other._unseen(samples))
        )
        lead = self._difference(
            samples, other._position, doubts + [verdicts.drift_doubt("lead")] * drifts, half_width, bias
        )
        return (
            lead.holding((self._held or self).lead(other._held or other))
            if self._held or other._held
            else lead
        )

    def _weigh(self, value: float, evidence: Evidence) -> None:
        """Find what the intervals must allow for besides the resamples."""
        log, estimate = self._log, self.estimate
        if not estimate.estimator.weights:
            return
        lowest, highest = self._range or (log.lifetimes.lowest, log.lifetimes.highest)
        # An action that was never logged may pay as little or as much as any that was, or nothing.
        extent = Reach(max(value, 0.0) - min(lowest, 0.0), max(highest, 0.0) - min(value, 0.0))
        self._bias = extent.times(evidence.missing_per_episode)
        self._skewness = verdicts.skewness_doubts(estimate)
        returns = estimate.sums.moments[logged_return]
        self._rare, self._spread = rare_outcome(returns, lowest, highest), returns.deviation
        if self._range:
            self._rare = Reach(value - lowest, highest - value).at_least(self._rare)
        course = functools.partial(log.periods.course, self._position, clustered=bool(log.clusters.repeats))
        self._value_course = course(of_gain=False, error=estimate.samples.error)
        self._gain_course = course(of_gain=True, error=estimate.gains.error)

    def _value(self, entry: Json) -> Finding:
        samples, course = self.estimate.samples, self._value_course
        doubts = self._doubts + self._skewness + [verdicts.drift_doubt("return")] * course.drifts
        rare = self._log.contrasts.side(self._position, LOGGED).surprise(self._rare, self._spread)
        # At a weight of 1 the rule on skewness answers for rare rewards, unless a range tells of others.
        rare = rare.plus(self._rare) if self._range else rare
        bias, clusters = self._bias.plus(self._unseen(samples)), self._log.clusters.effective()
        return self._widened(
            Finding(entry, samples, doubts), _Margins(clusters, rare, course.half_width, bias)
        )

    def _gain(self) -> Finding:
        gains, course = self.estimate.gains, self._gain_course
        doubts = self._doubts + self._unsupported(LOGGED, []) + [verdicts.drift_doubt("gain")] * course.drifts
        return self._difference(
            gains, LOGGED, doubts, course.half_width, self._bias.plus(self._unseen(gains))
        )

    def _sides(self, other: int) -> tuple[Side, Side]:
        return self._log.contrasts.side(self._position, other), self._log.contrasts.side(
            other, self._position
        )

    def _clusters(self, other: int) -> float:
        return min(map(self._log.clusters.effective, (self._position, other)))

    def _unsupported(self, other: int, its_skewness: list[Doubt]) -> list[Doubt]:
        return verdicts.difference_doubts(
            self._sides(other), self._clusters(other), self._skewness + its_skewness
        )

    def _rare_difference(self, other: int) -> Reach:
        more, less = (side.surprise(self._rare, self._spread) for side in self._sides(other))
        return more.at_least(less.mirrored())

    def _unseen(self, samples: Samples) -> Reach:
        """How far this policy's large weights that the log lacks could move these samples."""
        if not (self.estimate.estimator.weights and (error := samples.error)):
            return Reach()
        shift = error * shift_from_unseen_weights(samples, self.estimate.sums)
        return Reach(-shift, shift).at_least(Reach())

    def _difference(
        self, samples: Samples, other: int, doubts: list[Doubt], half_width: float, bias: Reach
    ) -> Finding:
        entry = self.estimate.entry(samples)
        if entry["low"] is None:
            doubts = [*doubts, Doubt(entry["reason"])]
        elif self.estimate.estimator.weights and not any(side.weight for side in self._sides(other)):
            bias = bias.at_least(Reach(2 * entry["value"], -2 * entry["value"]))  # They differ by rounding.
        margins = _Margins(self._clusters(other), self._rare_difference(other), half_width, bias)
        return self._widened(Finding(entry, samples, doubts), margins)

    def _widened(self, found: Finding, margins: _Margins) -> Finding:
        entry = found.entry
        if entry["low"] is None or found.status == UNUSABLE:
            return found
        return replace(
            found,
            reach=margins.around(entry["value"], entry["low"], entry["high"], self.estimate.sums.episodes),
        )
