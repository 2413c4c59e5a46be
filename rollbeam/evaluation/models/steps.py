"""The options of a fit, and logged rows as the transitions that models are fitted to."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes, offsets_of, spans
from rollbeam.episodes.gather import gathered
from rollbeam.episodes.ids import hash_ids, mix
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError

FOLDS = (0, 1)
# The bootstrap hashes ids with the same seed, and must not resample by fold.
_SALT = 0x666F6C64
_FEWEST_AT_A_LIMIT = 5


@dataclass(frozen=True)
class FitOptions:
    gamma: float
    truncation: str  # "end" for the time-limited return, or "bootstrap" to go on past truncations.
    seed: int
    values: str | None  # None, "auto", "tabular" or "neural".
    updates: int | None  # Gradient steps of a neural value model; None for the default.
    behaviour: bool  # Clone the logging policy.


class ModelValues(NamedTuple):
    """A value model's outputs, as float64 with one per row."""

    q: Array  # Of the logged action.
    v: Array  # The mean of the same q under the policy, at obs.
    v_next: Array  # The same at new_obs: 0 where the return ends, and NaN if new_obs is unknown.


def episode_keys(ids: pa.Array, seed: int) -> Array:
    """A hash for each episode, whose lowest bit is the episode's fold."""
    return hash_ids(ids, seed ^ _SALT)


def folds_of(keys: Array) -> Array:
    return (keys & np.uint64(1)).astype(np.uint8)


def step_keys(episodes: Episodes, seed: int) -> Array:
    keys = np.repeat(episode_keys(episodes.id_column, seed), episodes.lengths)
    return mix(keys + mix(episodes.t.astype(np.uint64) + np.uint64(1)))


def refuse_rows(episodes: Episodes, wrong: Array | np.bool_, cause: str, remedy: str) -> None:
    if wrong.any():
        row = int(wrong.argmax())
        piece = int(np.searchsorted(episodes.offsets, row, "right")) - 1
        raise DataError(
            cause, remedy, place=f"episode {episodes.id_column[piece].as_py()}, step {episodes.t[row]}"
        )


def single_steps(episodes: Episodes, rows: Array) -> Episodes:
    """Each of these rows as an open piece of its own."""
    ids = episodes.id_column.take(np.searchsorted(episodes.offsets, rows, "right") - 1)
    offsets, endings = np.arange(len(rows) + 1), np.zeros(len(rows), np.uint8)
    return Episodes(episodes.spec, ids, episodes.t[rows], offsets, endings, episodes.steps.take(rows))


def first_step(episodes: Episodes) -> Episodes:
    """One row that any policy can answer, to find the form of its answers."""
    return replace(single_steps(episodes, np.zeros(1, np.int64)), first_t=np.zeros(1, np.int64))


class TransitionBatch:
    """The rows of a batch, and `states`: the same pieces, with one more row where a final observation counts.

    `here` is each row's place in `states`, and `following` that of its next observation, or -1.
    """

    def __init__(self, episodes: Episodes, options: FitOptions, *, past_cuts: bool = False) -> None:
        """With `past_cuts`, the observation after a truncation counts even where the return ends there."""
        for name in ("obs", "actions"):
            refuse_rows(episodes, ~episodes.known(name), f"{name} is null", "Leave this episode out.")
        self.episodes, self.t, self._seed = episodes, episodes.t, options.seed
        lengths, last = episodes.lengths, episodes.offsets[1:] - 1
        self.episode_keys = np.repeat(episode_keys(episodes.id_column, options.seed), lengths)
        self.folds = folds_of(self.episode_keys)
        endings = np.zeros(episodes.num_steps, np.uint8)
        endings[last] = episodes.endings
        self.terminal = np.isin(endings, (Ending.TERMINATED, Ending.BOTH, Ending.UNKNOWN))
        self.cut = (endings == Ending.TRUNCATED) & (options.truncation == "end")
        self.ends = self.terminal | self.cut
        self._extended = (~(self.terminal if past_cuts else self.ends) & episodes.known("new_obs"))[last]
        self._offsets = offsets_of(lengths + self._extended)
        self.here = spans(self._offsets[:-1], lengths)
        self.following = self.here + 1
        self.following[last[~self._extended]] = -1

    @functools.cached_property
    def keys(self) -> Array:
        return step_keys(self.episodes, self._seed)

    @functools.cached_property
    def rewards(self) -> Array:
        remedy = "A value model needs every reward: select only the episodes that have them."
        refuse_rows(self.episodes, ~self.episodes.known("rewards"), "rewards is missing", remedy)
        rewards = np.ma.getdata(self.episodes.rewards)
        refuse_rows(self.episodes, ~np.isfinite(rewards), "rewards is not finite", remedy)
        return np.asarray(rewards)

    @functools.cached_property
    def states(self) -> Episodes:
        episodes = self.episodes
        columns = {
            name: episodes.steps[name] for name in ("obs", "actions", "rewards") if name in episodes.columns
        }
        if self._extended.any():
            finals = episodes.offsets[1:][self._extended] - 1
            repeats = np.ones(episodes.num_steps, np.int64)
            repeats[finals] = 2
            source = np.repeat(np.arange(episodes.num_steps), repeats)
            observed = pa.concat_arrays([columns.pop("obs"), episodes.steps["new_obs"].take(finals)])
            columns = {name: column.take(source) for name, column in columns.items()}
            source[self.following[finals]] = episodes.num_steps + np.arange(len(finals))
            columns["obs"] = observed.take(source)
        return replace(episodes, offsets=self._offsets, steps=pa.record_batch(columns))

    @property
    def state_folds(self) -> Array:
        return np.repeat(self.folds[self.episodes.offsets[:-1]], np.diff(self._offsets))

    def next_values(self, of_states: Array) -> Array:
        return np.where(self.ends, 0.0, np.where(self.following < 0, np.nan, of_states[self.following]))


def in_sequence(batches: Iterable[Episodes], *, whole: bool) -> Iterator[Episodes]:
    """Yield batches with each episode's pieces together.

    Where a large episode is still cut, its next observation is filled in.
    """
    held = None
    for batch in gathered(batches, cut=not whole):
        if held is not None:
            yield _continued(held, batch)
        held = batch
    if held is not None:
        yield held


def _continued(batch: Episodes, after: Episodes) -> Episodes:
    if (
        batch.endings[-1] != Ending.OPEN
        or batch.id_column[-1] != after.id_column[0]
        or batch.first_t[-1] + batch.lengths[-1] != after.first_t[0]
    ):
        return batch
    first = after.steps["obs"][:1]
    logged = batch.steps["new_obs"] if "new_obs" in batch.columns else pa.nulls(batch.num_steps, first.type)
    return batch.with_column("new_obs", pa.concat_arrays([logged[:-1], first]))


class Timeline:
    """At which steps the episodes run and end. Its size follows the number of different lengths."""

    def __init__(self) -> None:
        self.terminal: Counter[int] = Counter()
        self.cut: Counter[int] = Counter()
        self.starts = np.zeros(len(FOLDS), np.int64)
        self.steps = 0
        self._arrivals: Counter[int] = Counter()

    def add(self, steps: TransitionBatch) -> None:
        episodes = steps.episodes
        self.steps += episodes.num_steps
        self.terminal.update(steps.t[steps.terminal].tolist())
        self.cut.update(steps.t[steps.cut].tolist())
        self.starts += np.bincount(steps.folds[steps.t == 0], minlength=len(FOLDS))
        self._arrivals.update(episodes.first_t.tolist())
        self._arrivals.subtract((episodes.first_t + episodes.lengths).tolist())

    @property
    def longest(self) -> int:
        return max(self._arrivals)

    @property
    def terminates_at_last(self) -> bool:
        """Whether every episode that reaches the last step terminates there."""
        return self.terminal[self.longest - 1] == -self._arrivals[self.longest]

    @property
    def piles_up(self) -> bool:
        """Whether a time limit seems to be logged as a termination, as some environments report it."""
        last = self.longest - 1
        return self.terminates_at_last and self.terminal[last] >= max(
            _FEWEST_AT_A_LIMIT, 3 * self.terminal[last - 1]
        )

    def cut_chances(self) -> dict[int, float]:
        """For each step with a truncation, the share of the episodes not terminated there that it ends."""
        times = sorted(self._arrivals)
        running = np.cumsum([self._arrivals[t] for t in times])
        return {
            t: count / (int(running[np.searchsorted(times, t, "right") - 1]) - self.terminal[t])
            for t, count in self.cut.items()
        }
