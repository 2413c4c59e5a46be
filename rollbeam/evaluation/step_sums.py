"""The sums over single steps that the audit is made from. They are the same in any order of adding."""

from collections.abc import Iterator, Sequence, Sized

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.acting.space_leaves import flat
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.columns import decode
from rollbeam.episodes.ids import combined, hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import DictOf, Space, Tensor, TupleOf, named_members
from rollbeam.estimators.groups import KeyedSums
from rollbeam.evaluation.clusters import hashed
from rollbeam.evaluation.support import LoggedChoices
from rollbeam.evaluation.times import is_calendar

# The rows of `terms`. From GAPS on each policy has two: its ratios less 1, and their squares.
STEPS, INVERSES, SQUARED_INVERSES, GAPS = range(4)
TIME = "the time"

_MOST_CELLS, _SAMPLED_STEPS = 1 << 15, 1 << 16
_MOST_FEATURES, _LARGEST_LEAF = 16, 64
_MOST_PARTS = 256
_LARGEST_LOG = 100.0
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # Its multiples spread an episode's steps evenly.


def terms(logp: Array, log_ratios: Sequence[Array]) -> list[Array]:
    """The audit's terms for each step, from its logged log-probability and each policy's log-ratio."""
    inverses = np.clip(logp, -_LARGEST_LOG, _LARGEST_LOG)
    np.exp(np.negative(inverses, out=inverses), out=inverses)
    found = [np.ones(len(logp)), inverses, inverses * inverses]
    for gaps in (np.minimum(each, _LARGEST_LOG) for each in log_ratios):
        np.exp(gaps, out=gaps)
        gaps -= 1
        found += [gaps, gaps * gaps]
    return found


class StepSums:
    """Sums of `terms` by state and action, and a sample of the steps. Read them after `compact`.

    Attributes:
        cells: The sums. If there are too many pairs every state is 0, and if too many actions those are too.
        sample: The steps with the least hashes. It has their features by name, and `/action`, `/logp` and
            for policy N its log-ratio in `/N`.
        ruled_out: By policy, its probability of actions that the log excludes, summed over steps.
        wanted: By policy, the rest of its probability, summed for each action.
        two_digits: Every propensity is a multiple of 0.01, so they may have been rounded.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.by_state = self.by_action = self.two_digits = True
        self.has_nonzero_logp = self.is_density = self.has_mask = False
        self.cells: list[KeyedSums] = []
        self.sample: list[pa.Table] = []
        self.ruled_out: Array | float = 0.0
        self.wanted: dict[int, list[KeyedSums]] = {}
        self._greatest_hash = np.uint64(2**64 - 1)

    def add_ratios(
        self,
        episodes: Episodes,
        choices: LoggedChoices,
        logp: Array,
        log_ratios: Sequence[Array],
        times: Array | None,
    ) -> None:
        summed = terms(logp, log_ratios)
        self.has_nonzero_logp = self.has_nonzero_logp or bool(logp.any())
        if self.two_digits:
            hundredths = 100 / summed[INVERSES]
            self.two_digits = bool(np.abs(hundredths - hundredths.round()).max() < 1e-4 < hundredths.min())
        features = dict(_features(episodes.steps["obs"], episodes.spec.observation, "obs"))
        states = actions = masks = np.zeros(len(logp), np.int64)
        if choices.barred is not None:
            patterns = combined(*np.packbits(choices.barred, axis=1).T).view(np.int64)
            masks = np.where(choices.barred.any(axis=1), patterns, 0)
        if self.by_state and features and len(logp) > _MOST_CELLS:  # Continuous states show at once.
            first = np.sort(_code([values[: _MOST_CELLS + 1024] for values in features.values()]))
            self.by_state = bool(np.count_nonzero(first[1:] != first[:-1]) < _MOST_CELLS)
        if self.by_state:
            states = _code(list(features.values())) + masks if features else masks
        if choices.is_discrete and self.by_action:
            parts = [values for _, values in _features(episodes.steps["actions"], choices.space, "")]
            actions = _code(parts) if parts else actions
        self.cells.append(KeyedSums.of([states, actions], summed))
        t = episodes.t
        hashes = t.view(np.uint64) * _GOLDEN
        hashes += np.repeat(hash_ids(episodes.id_column), episodes.lengths)
        rows = np.flatnonzero(hashes <= self._greatest_hash)
        if len(rows) > _SAMPLED_STEPS:
            self._greatest_hash = np.partition(hashes[rows], _SAMPLED_STEPS - 1)[_SAMPLED_STEPS - 1]
            rows = np.flatnonzero(hashes <= self._greatest_hash)
        features = dict(list(features.items())[:_MOST_FEATURES]) | {"the step": t}
        sampled = {name: values[rows].astype(np.float64) for name, values in features.items()}
        if choices.barred is not None:
            sampled["the mask"] = np.where(masks[rows], masks[rows], np.nan)
        if times is not None:  # An episode's own clock may depend on its actions.
            sampled[TIME] = np.where(is_calendar(times[rows]), times[rows], np.nan)
        own = {
            "hash": hashes,
            "action": actions,
            "logp": logp,
            **{str(n): each for n, each in enumerate(log_ratios)},
        }
        self.sample.append(pa.table(sampled | {f"/{name}": values[rows] for name, values in own.items()}))

    def add_coverage(
        self, choices: LoggedChoices, ruled_out: Array, wanted: Sequence[KeyedSums | None]
    ) -> None:
        self.steps += len(choices.forced)
        self.is_density |= not choices.is_discrete
        self.has_mask |= choices.barred is not None
        self.ruled_out = self.ruled_out + ruled_out
        for position, sums in enumerate(wanted):
            if sums is not None:
                self.wanted.setdefault(position, []).append(sums)
        self.compact(only_if_large=True)

    def merge(self, other: "StepSums") -> None:
        self.steps, self.ruled_out = self.steps + other.steps, self.ruled_out + other.ruled_out
        self.by_state &= other.by_state
        self.by_action &= other.by_action
        self.two_digits &= other.two_digits
        self.has_nonzero_logp |= other.has_nonzero_logp
        self.is_density |= other.is_density
        self.has_mask |= other.has_mask
        self.cells += other.cells
        self.sample += other.sample
        for position, parts in other.wanted.items():
            self.wanted.setdefault(position, []).extend(parts)
        self.compact(only_if_large=True)

    def compact(self, *, only_if_large: bool = False) -> None:
        """Join each list of parts into one."""

        def is_due(parts: Sequence[Sized], most: int) -> bool:
            is_large = len(parts) > _MOST_PARTS or sum(map(len, parts)) > 2 * most
            return bool(parts) and (is_large or not only_if_large)

        if is_due(self.cells, _MOST_CELLS):
            cells = self._within_limits(KeyedSums.joined(self.cells))
            self.by_state &= len(cells) <= _MOST_CELLS
            cells = self._within_limits(cells)
            self.by_action &= len(cells) <= _MOST_CELLS
            self.cells = [self._within_limits(cells)]
        if is_due(self.sample, _SAMPLED_STEPS):
            sample = pa.concat_tables(self.sample, promote_options="default")
            if len(sample) > _SAMPLED_STEPS:
                hashes = sample["/hash"].to_numpy()
                self._greatest_hash = np.partition(hashes, _SAMPLED_STEPS - 1)[_SAMPLED_STEPS - 1]
                sample = sample.filter(hashes <= self._greatest_hash)
            self.sample = [sample.combine_chunks()]
        for position, parts in self.wanted.items():
            if is_due(parts, max(_MOST_CELLS, len(parts[0]))):
                self.wanted[position] = [KeyedSums.joined(parts)]

    def _within_limits(self, cells: KeyedSums) -> KeyedSums:
        kept = np.array([[self.by_state], [self.by_action]])
        return cells if kept.all() else KeyedSums.of(cells.keys * kept, cells.sums)


def _features(column: pa.Array, space: Space, name: str) -> Iterator[tuple[str, Array]]:
    """Each number or text of a column, by name. Images and other large tensors are passed over."""
    if isinstance(space, DictOf | TupleOf):
        for key, member in named_members(space):
            yield from _features(pc.struct_field(column, [key]), member, f"{name}.{key}")
    elif not isinstance(space, Tensor):
        yield name, hashed(column).view(np.int64)
    elif 0 < space.size <= _LARGEST_LEAF:
        for place, values in enumerate(flat(np.ma.getdata(decode(column, space))).T):
            yield f"{name}[{place}]" if space.shape else name, values


def _code(features: Sequence[Array]) -> Array:
    """One int64 for each row's values. A single integer stands for itself."""
    if len(features) == 1 and features[0].dtype.kind in "biu":
        return features[0].astype(np.int64, copy=False)
    # Adding zero turns -0.0 into 0.0.
    bits = (
        each if each.dtype.kind != "f" else (each.astype(float) + 0.0).view(np.uint64) for each in features
    )
    return combined(*bits).view(np.int64)
