"""The mergeable sums that an evaluation keeps of whole episodes, and of those whose return is cut off.

A stretch becomes one row, with the product of its ratios and the discounted sum of its rewards. Weighting a
reward by the ratios up to the end of its stretch leaves every unbiased estimator unbiased.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes, concat
from rollbeam.episodes.gather import Gatherer
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import OutcomeFilter
from rollbeam.errors import DataError
from rollbeam.estimators.accumulator import PolicySums, accumulate, merge_sums
from rollbeam.estimators.contrasts import Contrasts
from rollbeam.estimators.periods import KeyedSums, PeriodSums, RangeSums
from rollbeam.estimators.registry import needs_of
from rollbeam.estimators.weighting import SINGLE_STEPS, STRETCH, Target
from rollbeam.evaluation.audit import StepSums
from rollbeam.evaluation.clusters import Clusters, group_keys
from rollbeam.evaluation.inputs import UNTIMED, is_calendar, optional
from rollbeam.evaluation.markov.sample import EpisodeSample
from rollbeam.evaluation.options import EvaluationOptions
from rollbeam.io.dataset.stats import EpisodeStats

if TYPE_CHECKING:
    from rollbeam.evaluation.models.fitting import FittedModels


MOST_GROUPS = 32
# Repeats are all found up to this many episodes, and estimated from a sample beyond.
_KEPT_IDS = 1 << 16
# Only a shortened episode has these: each row's number of steps, and its rewards without a discount.
STEPS, PLAIN_REWARDS = "steps", "plain_rewards"
_EPISODES, _TRUNCATED, _RETURNS, _SQUARES = range(4)
_STRAYS = 9  # A few wrong times must not hide where the log ends.
_EARLY = 0.999  # A step that is due exactly at the log's last time would be in it.


def grouped_returns(keys: Array, returns: Array, lengths: Array) -> RangeSums:
    """Returns and lengths by ranges of a key. A NaN return makes its group's return unknown."""
    return RangeSums.of(MOST_GROUPS, keys, [returns, lengths], [np.ones(len(keys)), returns, lengths])


def groups_json(groups: RangeSums) -> list[dict[str, Any]]:
    columns = groups.low.T.tolist(), groups.high.T.tolist(), groups.total.T.tolist()
    return [
        {
            "first": int(low[0]),
            "last": int(high[0]),
            "episodes": int(count),
            "steps": int(steps),
            "return": {"mean": returns / count, "min": low[1], "max": high[1]}
            if math.isfinite(returns)
            else None,
            "length": {"mean": steps / count, "min": int(low[2]), "max": int(high[2])},
        }
        for low, high, (count, returns, steps) in zip(*columns, strict=True)
    ]


@dataclass(frozen=True, eq=False)
class IdSample:
    """The least hashes of the episodes' ids, and how often each came."""

    hashes: Array = field(default_factory=lambda: np.zeros(0, np.uint64))
    counts: Array = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def of(cls, hashes: Array) -> "IdSample":
        return cls().merged(cls(hashes, np.ones(len(hashes), np.int64)))

    def merged(self, other: "IdSample") -> "IdSample":
        wanted = other.hashes <= self.hashes[-1] if len(self.hashes) == _KEPT_IDS else slice(None)
        hashes, places = np.unique(np.concatenate([self.hashes, other.hashes[wanted]]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([self.counts, other.counts[wanted]])).astype(np.int64)
        return IdSample(hashes[:_KEPT_IDS], counts[:_KEPT_IDS])

    def repeats(self, episodes: int) -> int:
        """How many of all the `episodes` have the id of an earlier one."""
        sampled = int(self.counts.sum())
        return round(episodes * (sampled - len(self.counts)) / sampled) if sampled else 0


def shortened(batches: Iterable[Episodes], gamma: float) -> Iterator[Episodes]:
    """Yield whole, scored episodes, with each long one shortened. Its pieces must follow each other."""
    done: list[Episodes] = []
    rest: list[Episodes] = []
    for batch in batches:
        short = batch.whole & (batch.lengths <= SINGLE_STEPS)
        if short.any():
            yield batch.filter(short)
        for position in np.flatnonzero(~short).tolist():
            for part in batch.slice(position, position + 1).split():
                piece = concat([*rest, part]).joined()
                stop, ends = int(piece.first_t[0]) + piece.num_steps, piece.endings[0] != Ending.OPEN
                ready = piece.num_steps - (0 if ends else max(stop - SINGLE_STEPS, 0) % STRETCH)
                done += [_by_stretch(piece.slice_rows(0, ready), gamma)] if ready else []
                rest = [piece.slice_rows(ready, piece.num_steps)] if ready < piece.num_steps else []
            if ends:
                steps = concat(done).steps
                yield replace(
                    done[-1], first_t=np.zeros(1, np.int64), offsets=np.array([0, len(steps)]), steps=steps
                )
                done = []


def _by_stretch(piece: Episodes, gamma: float) -> Episodes:
    within = np.maximum(piece.t - SINGLE_STEPS, 0) % STRETCH
    starts, discounts = np.flatnonzero(within == 0), gamma**within
    sizes, columns = np.diff(starts, append=piece.num_steps), {}
    for name in piece.columns:
        kind, _, policy = name.partition("/")
        if kind == "ratio":
            columns[name] = np.add.reduceat(piece.column(name), starts)
        elif kind in ("rewards", "tail"):
            columns[name] = np.add.reduceat(discounts * piece.column(name), starts)
        elif kind == "q":  # So that the stretch's residual is the discounted sum of its steps' residuals.
            later = np.where(within > 0, piece.column(f"v/{policy}"), 0.0)
            columns[name] = np.add.reduceat(discounts * (piece.column(name) - later), starts)
        else:
            columns[name] = piece.steps[name].take(starts + sizes - 1 if kind == "time" else starts)
    columns |= {STEPS: sizes, PLAIN_REWARDS: np.add.reduceat(piece.rewards, starts)}
    return replace(piece, offsets=np.array([0, len(starts)]), steps=pa.record_batch(columns))


class CutOff(NamedTuple):
    """Episodes that count as whole but may have gone on."""

    at_the_end: int  # Their next step would have come after the log's last time.
    truncated_early: int  # Other episodes are longer, so it was not the time limit that stopped them.
    shift: float  # Of the mean return, if they had gone on as the others did.


@dataclass(frozen=True, eq=False)
class Lifetimes:
    """Whole episodes' sums by length, and those that ended just before the log did."""

    by_length: KeyedSums
    lowest: float  # Of the discounted returns.
    highest: float
    first_start: float
    last_start: float
    latest: Array  # The last `_STRAYS + 1` times at which episodes end, in order. The first is the log's end.
    # Of the episodes whose next step, at their own pace, would have come after that: the time of their last
    # step, when the next was due, and their length.
    recent: Array

    @classmethod
    def of(cls, lengths: Array, returns: Array, truncated: Array, starts: Array, ends: Array) -> "Lifetimes":
        """`starts` and `ends` are the times of each one's first and last step, or NaN."""
        by_length = KeyedSums.of([lengths], [np.ones(len(lengths)), truncated, returns, returns * returns])
        first_start, last_start = (
            np.fmin.reduce(starts, initial=np.inf),
            np.fmax.reduce(starts, initial=-np.inf),
        )
        due = ends + _EARLY * (ends - starts) / np.maximum(lengths - 1, 1)
        recent = np.stack([ends, due, lengths])[:, ~truncated & (due > ends)]
        extremes = float(returns.min()), float(returns.max()), float(first_start), float(last_start)
        return cls(by_length, *extremes, *_at_the_end(ends[~np.isnan(ends)], recent))

    def merged(self, other: "Lifetimes") -> "Lifetimes":
        return Lifetimes(
            KeyedSums.joined([self.by_length, other.by_length]),
            min(self.lowest, other.lowest),
            max(self.highest, other.highest),
            min(self.first_start, other.first_start),
            max(self.last_start, other.last_start),
            *_at_the_end(np.append(self.latest, other.latest), np.hstack([self.recent, other.recent])),
        )

    def cut_off(self, gamma: float, *, by_time: bool, by_truncation: bool, ends_assumed: bool) -> CutOff:
        """With `ends_assumed`, the log does not itself say that its episodes terminated."""
        (lengths,), sums = self.by_length.keys, self.by_length.sums
        counts = sums[_EPISODES]
        early = sums[_TRUNCATED] * (lengths < lengths[-1]) * by_truncation
        by_time = by_time and bool(self.first_start < self.last_start or is_calendar(self.last_start))
        (ends, due, their_lengths), end = self.recent, self.latest.min(initial=np.inf)
        places = np.searchsorted(lengths, their_lengths[(ends <= end) & (due > end)])
        recent = np.bincount(places, minlength=len(lengths)) * by_time
        # The greatest length is a horizon if the log says so, all are as long, or most such ended earlier.
        if not ends_assumed or len(lengths) == 1 or 2 * recent[-1] <= counts[-1]:
            recent[-1] = 0
        durations = lengths.astype(np.float64) if gamma == 1 else (1 - gamma**lengths) / (1 - gamma)
        mean_duration = counts @ durations / counts.sum()
        remaining = _after(counts * durations)[1:] / np.maximum(_after(counts)[1:], 1) - durations
        remaining[-1] = gamma ** lengths[-1] * mean_duration
        size = math.sqrt(sums[_SQUARES].sum() / counts.sum())
        shift = size * ((early + recent) @ remaining) / mean_duration / counts.sum()
        return CutOff(int(recent.sum()), int(early.sum()), float(shift))

    def surprises(self, lengths: Array, returns: Array, gamma: float) -> Array:
        """How far from the mean the return of each open episode, so far of this length and return, may end.

        That is as far as those of the episodes that lasted longer, or as its own has come already.
        One that has outlasted them all may go on for as long again.
        """
        (known,), sums = self.by_length.keys, self.by_length.sums
        mean = sums[_RETURNS].sum() / sums[_EPISODES].sum()
        counts, totals, squares = (_after(sums[row])[:-1] for row in (_EPISODES, _RETURNS, _SQUARES))
        spreads = np.sqrt(np.maximum((squares - 2 * mean * totals) / counts + mean**2, 0.0))
        usual = spreads[np.minimum(np.searchsorted(known, lengths, "right"), len(known) - 1)]
        onward = gamma**lengths * (lengths > known[-1])
        reached = returns * (1 + onward)
        beyond = np.abs(reached - np.clip(reached, min(mean, 0.0), max(mean, 0.0)))
        return np.asarray(np.maximum(np.maximum(usual, beyond), onward * (self.highest - self.lowest)))


def _at_the_end(ends: Array, recent: Array) -> tuple[Array, Array]:
    latest = np.sort(ends)[-_STRAYS - 1 :]
    return latest, recent[:, recent[1] > latest[0]] if len(latest) > _STRAYS else recent


def _after(values: Array) -> Array:
    """The sum from each position on, and then 0."""
    return np.append(np.cumsum(values[::-1])[::-1], 0.0)


@dataclass(frozen=True, eq=False)
class EstimatorSums:
    """The mergeable sums that the estimates and their verdicts are made from."""

    policies: list[PolicySums]
    contrasts: Contrasts
    periods: PeriodSums
    lifetimes: Lifetimes
    clusters: Clusters
    sessions: Clusters
    untimed: int  # Episodes whose time is there, but cannot be read.
    reward_range: tuple[float, float]  # The least reward or 0, and the greatest or 0.

    def merged(self, other: "EstimatorSums") -> "EstimatorSums":
        ends = *self.reward_range, *other.reward_range
        return EstimatorSums(
            merge_sums(self.policies, other.policies),
            self.contrasts.merged(other.contrasts),
            self.periods.merged(other.periods),
            self.lifetimes.merged(other.lifetimes),
            self.clusters.merged(other.clusters),
            self.sessions.merged(other.sessions),
            self.untimed + other.untimed,
            (min(ends), max(ends)),
        )


@dataclass(frozen=True, eq=False)
class Summary:
    """The mergeable summary of some whole episodes. `sums` is None if no estimator was chosen."""

    episodes: int
    truncated: int
    overall: RangeSums
    by_version: RangeSums
    ids: IdSample
    sums: EstimatorSums | None

    def merged(self, other: "Summary | None") -> "Summary":
        if other is None:
            return self
        return Summary(
            self.episodes + other.episodes,
            self.truncated + other.truncated,
            self.overall.merged(other.overall),
            self.by_version.merged(other.by_version),
            self.ids.merged(other.ids),
            self.sums and other.sums and self.sums.merged(other.sums),
        )


def summarise(scored: Episodes, options: EvaluationOptions) -> Summary:
    """Summarise `scored`, which has whole episodes or one that was shortened."""
    starts, keys = scored.offsets[:-1], hash_ids(scored.id_column, options.seed)
    is_shortened = STEPS in scored.columns
    lengths = np.add.reduceat(scored.column(STEPS), starts) if is_shortened else scored.lengths
    returns = np.add.reduceat(scored.column(PLAIN_REWARDS if is_shortened else "rewards"), starts)
    return Summary(
        episodes=len(scored),
        truncated=int((scored.truncated & ~scored.terminated).sum()),
        overall=grouped_returns(np.zeros(len(scored)), returns, lengths),
        by_version=grouped_returns(_at(scored, "weights_seq_no", starts), returns, lengths),
        ids=IdSample.of(keys),
        sums=_estimator_sums(scored, keys, lengths, options) if options.estimators else None,
    )


def _at(scored: Episodes, name: str, rows: Array) -> Array:
    return optional(scored, name)[rows] if name in scored.columns else np.full(len(rows), np.nan)


def _estimator_sums(
    scored: Episodes, keys: Array, lengths: Array, options: EvaluationOptions
) -> EstimatorSums:
    rewards, (columns, clusters) = scored.rewards, group_keys(scored, "cluster")
    keys = np.where(clusters, clusters, keys)
    targets = [_target(scored, position) for position in range(len(options.candidates))]
    settings = options.gamma, needs_of(options.summed), options.clip_weights
    policies, each = accumulate(keys, scored.lengths, rewards, targets, *settings)
    if options.return_range:
        _check_range(scored, each.returns, *options.return_range)
    starts, ends = (_at(scored, "time", rows) for rows in (scored.offsets[:-1], scored.offsets[1:] - 1))
    return EstimatorSums(
        policies=policies,
        contrasts=Contrasts.of(each),
        periods=PeriodSums.of(starts, each),
        lifetimes=Lifetimes.of(lengths, each.returns, scored.truncated & ~scored.terminated, starts, ends),
        clusters=Clusters.of(columns, clusters, each.reward_weights, each.returns),
        sessions=Clusters.of(*group_keys(scored, "session"), each.reward_weights[:0]),
        untimed=int(scored.steps[UNTIMED].take(scored.offsets[:-1]).true_count)
        if UNTIMED in scored.columns
        else 0,
        reward_range=(float(rewards.min(initial=0.0)), float(rewards.max(initial=0.0))),
    )


def _target(scored: Episodes, position: int) -> Target:
    def own(name: str) -> Array | None:
        return scored.column(f"{name}/{position}") if f"{name}/{position}" in scored.columns else None

    log_ratios, tails = own("ratio"), own("tail")
    return Target(
        np.zeros(scored.num_steps) if log_ratios is None else log_ratios,
        own("q"),
        own("v"),
        None if tails is None else tails[scored.offsets[1:] - 1],
    )


def _check_range(scored: Episodes, returns: Array, low: float, high: float) -> None:
    slack = 1e-9 * (high - low)
    if (outside := (returns < low - slack) | (returns > high + slack)).any():
        episode = int(outside.argmax())
        raise DataError(
            f"its discounted return is {returns[episode]:g}, outside the stated range of {low:g} to {high:g}",
            "Give a range that holds every possible return.",
            place=f"episode {scored.id_column[episode].as_py()}",
        )


@dataclass(frozen=True)
class Likelihood:
    """The likelihood of the logged actions under one policy.

    `log_sum` leaves out those that it never takes.
    """

    steps: int = 0
    impossible: int = 0
    log_sum: float = 0.0

    @classmethod
    def of(cls, logp: Array) -> "Likelihood":
        """NaN marks a step that was not scored."""
        if math.isfinite(log_sum := float(logp.sum())):
            return cls(len(logp), 0, log_sum)
        return cls(
            int((logp == logp).sum()), int(np.isneginf(logp).sum()), float(logp[np.isfinite(logp)].sum())
        )

    def __add__(self, other: "Likelihood") -> "Likelihood":
        return Likelihood(
            self.steps + other.steps, self.impossible + other.impossible, self.log_sum + other.log_sum
        )


@dataclass(eq=False)
class Tally:
    """An evaluation's running state. It can be pickled, and an `Evaluator` does the work on it.

    `likelihoods` and `steps` cover every step that has been scored, and `summary` whole episodes.
    """

    models: "FittedModels | None" = None
    policy_hashes: tuple[str | None, ...] = ()
    likelihoods: dict[int, Likelihood] = field(default_factory=dict)
    steps: defaultdict[int, StepSums] = field(
        default_factory=lambda: defaultdict(StepSums)
    )  # By logging policy.
    sample: EpisodeSample = field(default_factory=EpisodeSample)
    summary: Summary | None = None
    stats: EpisodeStats = field(default_factory=lambda: EpisodeStats(find_breaks=True))
    filtered_steps: Counter[OutcomeFilter] = field(default_factory=Counter)
    ends_assumed: bool = False
    lacks_obs: bool = True  # All observations are the 0 that a table without any gets.
    unfinished: Gatherer = field(default_factory=lambda: Gatherer(cut=True))
    # Whole episodes, waiting until there are enough to make the matrix products worthwhile.
    buffered: list[Episodes] = field(default_factory=list)
    buffered_steps: int = 0
    # For a window of a stream, which holds its unfinished episodes elsewhere: what `left_out` gives.
    left_out_of_window: dict[str, int] | None = None

    @property
    def episodes(self) -> int:
        """The number of whole episodes."""
        return (self.summary.episodes if self.summary else 0) + sum(map(len, self.buffered))

    def add_likelihoods(self, likelihoods: Mapping[int, Likelihood]) -> None:
        for position, likelihood in likelihoods.items():
            self.likelihoods[position] = self.likelihoods.get(position, Likelihood()) + likelihood

    def open_ids(self) -> list[str]:
        """The ids of the episodes that lack only their end."""
        return [key for key, held in self.stats.pieces.items() if len(held) == 1 and not held[0].first_t]

    def left_out(self) -> dict[str, int]:
        """Episodes that lack only their end (`open`), and those that lack earlier steps (`broken`)."""
        unbroken = len(self.open_ids())
        return self.left_out_of_window or {"open": unbroken, "broken": len(self.stats.pieces) - unbroken}
