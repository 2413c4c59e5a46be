"""Values, gains and leads as they are reported: each with its widened interval and its own verdict."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rollbeam.estimators.accumulator import logged_return
from rollbeam.estimators.contrasts import LOGGED, Side, rare_outcome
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
_CONTRADICTION = 3.3  # Standard errors, which chance passes once in a thousand times.
_NO_LIMITS = (-math.inf, math.inf)


@dataclass(frozen=True)
class Finding:
    """A value or a difference. `entry` has its number and the bootstrap's interval, and `reach` its own."""

    entry: Json
    samples: Samples
    doubts: Sequence[Doubt]
    reach: Reach | None = None
    limits: tuple[float, float] = _NO_LIMITS  # What is possible.
    can_narrow: bool = True  # More episodes would narrow the interval.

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
        needed = math.inf if is_none or not self.can_narrow else episodes * max(factors, default=math.inf)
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
        self.estimator, self.evidence = estimator, evidence
        self._position, self._log, self._range = position, log, return_range
        # An interval would leave out the model's error, and so look tighter than it is.
        self.hides_error = bool(
            evidence.markov.doubts if evidence.markov else estimator.caveat and evidence.model
        )
        entry = self._entry(estimate.samples)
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
            _Margins(self._clusters(self._position, LOGGED), self._rare_difference(LOGGED), 0.0, self._bias),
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
        if self._log is other._log:
            unsupported, rare = (
                self._unsupported(other._position, other._skewness),
                self._rare_difference(other._position),
            )
        else:  # Their weights are of different kinds, so each is set against the logging policy.
            unsupported = self._unsupported(LOGGED, []) + other._unsupported(LOGGED, [])
            rare = self._rare_difference(LOGGED).at_least(other._rare_difference(LOGGED).mirrored())
        doubts = self._doubts + other._doubts + unsupported
        half_width = min(first.half_width + second.half_width for first, second in pairs)
        bias = self._bias.plus(other._bias.mirrored()).plus(
            self._unseen(samples).at_least(other._unseen(samples))
        )
        clusters = min(each._clusters(each._position) for each in (self, other))
        lead = (other if other.hides_error else self)._difference(
            samples,
            other._position,
            doubts + [verdicts.drift_doubt("lead")] * drifts,
            _Margins(clusters, rare, half_width, bias),
        )
        lead = replace(lead, can_narrow=self.gain.can_narrow and other.gain.can_narrow)
        return (
            lead.holding((self._held or self).lead(other._held or other))
            if self._held or other._held
            else lead
        )

    def contradicts(self, other: "Judged") -> bool:
        """Whether the two estimates of one policy differ by more than chance and their margins explain."""
        gap, (ours, theirs) = (
            self.estimate.samples - other.estimate.samples,
            (each.value.value_json() for each in (self, other)),
        )
        if ours["low"] is None or theirs["low"] is None:
            return False
        margins = max(self._bias) + max(other._bias) + 1e-6 * abs(theirs["value"])
        is_outside = not theirs["low"] <= ours["value"] <= theirs["high"]
        return bool(
            is_outside and abs(ours["value"] - theirs["value"]) > _CONTRADICTION * gap.error + margins
        )

    def _entry(self, samples: Samples) -> Json:
        entry = self.estimate.entry(samples)
        if self.hides_error and entry["low"] is not None:
            return entry | {"low": None, "high": None, "reason": "No interval: the model's error is unknown."}
        return entry

    def _weigh(self, value: float, evidence: Evidence) -> None:
        """Find what the intervals must allow for besides the resamples."""
        log, estimate = self._log, self.estimate
        if not (self.estimator.weights or evidence.markov):
            return
        lowest, highest = self._range or (log.lifetimes.lowest, log.lifetimes.highest)
        # An action that was never logged may pay as little or as much as any that was, or nothing.
        extent = Reach(max(value, 0.0) - min(lowest, 0.0), max(highest, 0.0) - min(value, 0.0))
        self._bias = extent.times(evidence.missing_per_episode).plus(
            evidence.weights_behind(self.estimator).rest
        )
        self._skewness = verdicts.skewness_doubts(estimate)
        returns = estimate.sums.moments[logged_return]
        self._rare, self._spread = rare_outcome(returns, lowest, highest), returns.deviation
        if markov := evidence.markov:  # Its weights are those of single steps.
            self._bias = self._bias.plus(Reach(markov.bias, markov.bias))
            self._rare, self._spread = (
                rare_outcome(markov.errors, *markov.error_range),
                markov.errors.deviation,
            )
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
        bias, clusters = self._bias.plus(self._unseen(samples)), self._clusters(LOGGED)
        return self._widened(
            Finding(entry, samples, doubts), _Margins(clusters, rare, course.half_width, bias)
        )

    def _gain(self) -> Finding:
        gains, course = self.estimate.gains, self._gain_course
        doubts = self._doubts + self._unsupported(LOGGED, []) + [verdicts.drift_doubt("gain")] * course.drifts
        margins = _Margins(
            self._clusters(self._position, LOGGED),
            self._rare_difference(LOGGED),
            course.half_width,
            self._bias.plus(self._unseen(gains)),
        )
        markov = self.evidence.markov
        return replace(
            self._difference(gains, LOGGED, doubts, margins), can_narrow=not (markov and markov.is_partial)
        )

    def _sides(self, other: int) -> tuple[Side, Side]:
        return self._log.contrasts.side(self._position, other), self._log.contrasts.side(
            other, self._position
        )

    def _clusters(self, *policies: int) -> float:
        """How many groups, in effect, are resampled. A Markov model can answer from few episodes."""
        episodes = self.estimate.sums.episodes if self.evidence.markov else math.inf
        return min(episodes, *map(self._log.clusters.effective, policies))

    def _unsupported(self, other: int, its_skewness: list[Doubt]) -> list[Doubt]:
        return verdicts.difference_doubts(
            self._sides(other), self._clusters(self._position, other), self._skewness + its_skewness
        )

    def _rare_difference(self, other: int) -> Reach:
        more, less = (side.surprise(self._rare, self._spread) for side in self._sides(other))
        return more.at_least(less.mirrored())

    def _unseen(self, samples: Samples) -> Reach:
        """How far this policy's large weights that the log lacks could move these samples."""
        if not (self.estimator.weights and (error := samples.error)):
            return Reach()
        shift = error * self.evidence.unseen_shift(self.estimator, samples)
        return Reach(-shift, shift).at_least(Reach())

    def _difference(self, samples: Samples, other: int, doubts: list[Doubt], margins: _Margins) -> Finding:
        entry = self._entry(samples)
        if entry["low"] is None:
            doubts = [*doubts, Doubt(entry["reason"])]
        elif self.estimator.weights and not any(side.weight for side in self._sides(other)):
            rounding = Reach(2 * entry["value"], -2 * entry["value"])
            margins = margins._replace(bias=margins.bias.at_least(rounding))
        return self._widened(Finding(entry, samples, doubts), margins)

    def _widened(self, found: Finding, margins: _Margins) -> Finding:
        entry = found.entry
        if entry["low"] is None or found.status == UNUSABLE:
            return found
        return replace(
            found,
            reach=margins.around(entry["value"], entry["low"], entry["high"], self.estimate.sums.episodes),
        )
