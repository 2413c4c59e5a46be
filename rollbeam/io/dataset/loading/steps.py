"""A dataset's steps by number, for training: plain, with n-step returns, or as windows."""

import functools
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from rollbeam.episodes.batch import Ending, offsets_of
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.errors import UsageError
from rollbeam.io.dataset.loading.cache import RowCache, SharedFile
from rollbeam.io.dataset.loading.columns import Columns, Leaf
from rollbeam.io.dataset.loading.pieces import EpisodeTable

Batch = dict[str, Any]
_CHUNK_ROWS = 1 << 18
_CHUNK_BYTES = 32 << 20
_RETURNS = "returns_to_go"
_REWARDS, _FLAGS = ("rewards",), (("terminateds",), ("truncateds",))


@dataclass(frozen=True)
class StepOptions:
    """`Dataset.steps` describes these."""

    n_step: int | None = None
    gamma: float | None = None
    window: int | Mapping[str, int] | None = None
    before: int | Mapping[str, int] = 0
    returns_to_go: bool = False

    def __post_init__(self) -> None:
        if self.n_step is not None and (not isinstance(self.n_step, Integral) or self.n_step < 1):
            raise UsageError(f"n_step is {self.n_step!r}", "Give a whole number of at least 1.")
        if self.gamma is not None and not (isinstance(self.gamma, Real) and 0 <= self.gamma <= 1):
            raise UsageError(f"gamma is {self.gamma!r}", "Give a number from 0 to 1.")
        if self.n_step and self.window:
            raise UsageError("both n_step and window are given", "Choose one.")
        if self.n_step and self.gamma is None:
            raise UsageError("n_step is given without gamma", "Give the discount, such as gamma=0.99.")
        if self.gamma is not None and not (self.n_step or self.returns_to_go):
            raise UsageError("gamma would discount nothing", "Leave it out, or add n_step or returns_to_go.")

    def windows(self) -> dict[str | None, Array]:
        """Each window's steps, counted from the one that is asked for. None names that of all columns."""
        sizes: dict[str | None, int] = {}
        if self.window is not None:
            sizes.update(self.window.items() if isinstance(self.window, Mapping) else [(None, self.window)])
        befores: Mapping[Any, int] = (
            self.before if isinstance(self.before, Mapping) else dict.fromkeys(sizes, self.before)
        )
        if befores.keys() - sizes.keys() or (self.before and not sizes):
            raise UsageError(f"before is {self.before!r}", "Give it only for what `window` names.")
        windows: dict[str | None, Array] = {}
        for name, size in sizes.items():
            if not isinstance(size, Integral) or size < 1:
                raise UsageError(f"window is {self.window!r}", "Give a whole number of at least 1.")
            if not isinstance(before := befores.get(name, 0), Integral) or not 0 <= before < size:
                raise UsageError(
                    f"before is {self.before!r}", "Give a whole number from 0 to one less than `window`."
                )
            windows[name] = np.arange(-before, size - before)
        return windows


class Steps:
    """Every step of a dataset by number. It is a map-style dataset for PyTorch's DataLoader.

    `steps[i]` is a dict with one step's values, and `steps[indices]` has them stacked.

    Attributes:
        left_out: How many of the dataset's steps have no number here, as they lack what was asked for.
    """

    def __init__(
        self,
        columns: Columns,
        names: Sequence[str] | None,
        table: EpisodeTable,
        options: StepOptions,
        cache: Callable[..., RowCache],
    ) -> None:
        self._options, self._nests = options, columns.chosen(names)
        self._leaves = list(dict.fromkeys(leaves(self._nests)))
        self._is_flat = list(self._nests.values()) == self._leaves
        self._rewards = columns.leaves[_REWARDS]
        self._windows = options.windows()
        self._by_window = self._leaves_by_window(columns)
        following = [leaf for leaf in self._leaves if leaf.path[0] == "new_obs"]
        # Each next observation that may be missing, with the observation that can stand in for it.
        self._stand_ins = {
            leaf: columns.leaves["obs", *leaf.path[1:]] for leaf in columns.with_gaps(following)
        }
        cached = list(dict.fromkeys([*self._leaves, *self._stand_ins.values()]))
        gaps, self._rows = columns.with_gaps(cached), cache(cached)
        self._doubted = gaps.intersection(self._leaves)
        self._marked = {
            leaf
            for leaf in self._doubted
            if (
                self._stand_ins[leaf] in gaps
                if leaf in self._stand_ins
                else not (following and leaf.path in _FLAGS)
            )
        }
        self._runs = table.steps[table.runs]
        self._endings = table.pieces["ending"][table.runs[1:] - 1]
        self._stops = self._runs[1:] - self._lack_a_target(following)
        self._kept = self._stops - self._runs[:-1]
        causes = {"their final observation, or why their episode ended, is unknown": self._kept.sum()}
        self._new_reward_reader = functools.partial(cache, [self._rewards], cache_size=0)
        if options.returns_to_go:
            self._kept = self._kept * (self._endings != Ending.OPEN)
            causes["their episodes do not reach an end, so they have no return"] = self._kept.sum()
            self._returns = SharedFile(8 * len(self._rows) + 8)
            self._find_returns()
        self._numbers = offsets_of(self._kept)
        self._length = int(self._numbers[-1])
        self.left_out = len(self._rows) - self._length
        self._is_plain = not (self.left_out or self._doubted or options != StepOptions())
        counts = -np.diff([len(self._rows), *causes.values()])
        if said := [f"{count:,} since {cause}" for cause, count in zip(causes, counts, strict=True) if count]:
            warnings.warn(
                f"Of {len(self._rows):,} steps, left out are {', and '.join(said)}.{self._advice()}",
                stacklevel=3,
            )

    def _advice(self) -> str:
        """What is lost with the last steps that cannot be bootstrapped, and how to keep them."""
        if not len(lasts := self._stops[self._stops < self._runs[1:]]):
            return ""
        reader, rewarded = self._new_reward_reader(), 0
        for rows in np.split(lasts, np.flatnonzero(np.diff(lasts // _CHUNK_ROWS)) + 1):
            rewarded += int(np.count_nonzero(np.nan_to_num(reader.take(rows, [self._rewards])[0][0])))
        return (
            f" Rewards other than 0 are lost with {rewarded:,} of those last steps." * bool(rewarded)
            + " To keep the last steps, leave `new_obs` out of `columns`."
            + " Or say why they ended with `done_means`, when converting." * (Ending.UNKNOWN in self._endings)
        )

    def _leaves_by_window(self, columns: Columns) -> dict[str | None, list[Leaf]]:
        """The leaves under each name in `window`, and the rest under None. A member beats its column."""
        names = [name for name in self._windows if name is not None]
        if self._options.returns_to_go and _RETURNS in names:
            names.remove(_RETURNS)
        paths = columns.paths(names) if names else {}
        found: dict[str | None, list[Leaf]] = {name: [] for name in (None, *self._windows)}
        for leaf in self._leaves:
            holders = (name for name, path in paths.items() if leaf.path[: len(path)] == path)
            found[max(holders, key=len, default=None)].append(leaf)
        if unused := [name for name in names if not found[name]]:
            raise UsageError(
                f"the window of {unused[0]!r} applies to nothing", "Add it to `columns`, or leave it out."
            )
        return found

    def _lack_a_target(self, following: list[Leaf]) -> Array:
        """For each run, whether its last step cannot be bootstrapped."""
        lacks = (self._endings == Ending.UNKNOWN) & bool(following)
        asked = np.flatnonzero(np.isin(self._endings, (Ending.OPEN, Ending.TRUNCATED)))
        row_bytes = 64 + sum(leaf.row_bytes for leaf in self._leaves)
        for runs in (
            np.array_split(asked, 1 + len(asked) * row_bytes // _CHUNK_BYTES) if self._stand_ins else ()
        ):
            unknown = {leaf: ~self._rows.known(self._runs[runs + 1] - 1, leaf) for leaf in self._stand_ins}
            lacks[runs] = np.all(list(unknown.values()), axis=0) & (len(unknown) == len(following))
            for leaf in unknown.keys() - self._marked:
                lacks[runs] |= unknown[leaf]
        return np.asarray(lacks)

    def _find_returns(self) -> None:
        """Write each step's discounted sum of rewards to the end of its run, from the last step back."""
        reader, following = self._new_reward_reader(), 0.0
        gamma = 1.0 if self._options.gamma is None else self._options.gamma
        for stop in range(len(reader), 0, -_CHUNK_ROWS):
            rows = np.arange(max(0, stop - _CHUNK_ROWS), stop)
            sums = np.append(reader.take(rows, [self._rewards])[0][0], following)
            remaining = self._runs[np.searchsorted(self._runs, rows, "right")] - rows
            reach = 1
            while reach < min(len(sums), remaining.max()):  # Each round doubles how many rewards a sum has.
                adds = np.flatnonzero(remaining[: len(sums) - reach] > reach)
                sums[adds] += gamma**reach * sums[adds + reach]
                reach *= 2
            self._returns.write(8 + 8 * int(rows[0]), sums[:-1])
            following = sums[0]
        self._returns.write(0, np.ones(1, bool))

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"Steps({self._length} steps of {', '.join(self._nests)})"

    def __getitem__(self, indices: Any) -> Batch:
        numbers = (
            np.arange(*indices.indices(self._length)) if isinstance(indices, slice) else np.asarray(indices)
        )
        if numbers.dtype.kind not in "iu" and numbers.size:
            raise TypeError(f"steps are picked by whole numbers, not by {numbers.dtype}")
        if numbers.ndim == 1:
            return self._batch(numbers.astype(np.int64, copy=False))
        batch = self._batch(numbers.reshape(-1).astype(np.int64))
        return dict(map_nest(lambda values: values.reshape(numbers.shape + values.shape[1:])[()], batch))

    def __getitems__(self, indices: Sequence[int]) -> "Samples":
        """PyTorch's DataLoader calls this for each batch."""
        if collate := sys.modules.get("torch.utils.data._utils.collate"):
            collate.default_collate_fn_map.setdefault(Sample, _collate)
        return Samples(self[indices], len(indices))

    def sample(self, batch_size: int, rng: np.random.Generator | int | None = None) -> Batch:
        """A batch of steps that are drawn uniformly, with replacement."""
        if not self._length:
            raise UsageError("there are no steps to sample", "Check the dataset and its `where`.")
        return self._batch(np.random.default_rng(rng).integers(self._length, size=batch_size))

    def _batch(self, numbers: Array) -> Batch:
        if len(numbers) and np.maximum.reduce(numbers.view(np.uint64)) >= self._length:
            if (wrong := numbers[(numbers < -self._length) | (numbers >= self._length)]).size:
                raise IndexError(f"there is no step {wrong[0]} among {self._length:,}")
            numbers = numbers % self._length
        if self._is_plain:
            return self._arranged(self._rows.take(numbers, self._leaves)[0])
        options, run = self._options, np.searchsorted(self._numbers, numbers, "right") - 1
        rows, added = numbers + (self._runs[run] - self._numbers[run]), dict[str, Any]()
        rows_of, masks = dict[str | None, Array]({None: rows}), dict[str | None, Array]()
        for name, shifts in self._windows.items():
            wanted = rows[:, None] + shifts
            rows_of[name] = wanted.clip(self._runs[run, None], self._stops[run, None] - 1)
            masks[name] = rows_of[name] == wanted
        if masks:
            added["mask"] = masks.get(None, masks)
        if options.n_step:
            values, known, added["discount"] = self._looking_ahead(rows, run)
        else:
            values, known = self._in_windows(rows_of, run, masks)
        if options.returns_to_go:
            if not self._returns.view(0, 1, bool)[0]:  # This process could not reach the first one's file.
                self._find_returns()
            rows = rows_of[name := _RETURNS if _RETURNS in masks else None]
            flat = self._returns.take(8, len(self._rows), np.dtype(np.float64), rows.reshape(-1))
            added[_RETURNS] = np.where(masks.get(name, True), flat.reshape(rows.shape), 0)
        if self._marked:
            added["known"] = {leaf.name: known[leaf] for leaf in self._leaves if leaf in self._marked}
        return self._arranged([values[leaf] for leaf in self._leaves]) | added

    def _in_windows(
        self, rows_of: dict[str | None, Array], run: Array, masks: dict[str | None, Array]
    ) -> tuple[dict[Leaf, Array], dict[Leaf, Array]]:
        """Each leaf in the rows of its own window, and where the doubted ones are known."""
        values, known = dict[Leaf, Array](), dict[Leaf, Array]()
        for name, wanted in self._by_window.items():
            runs = run.repeat(len(self._windows[name])) if name in masks else run
            found, is_known = self._values(rows_of[name], runs, wanted)
            values, known = values | found, known | is_known
            for leaf in wanted if name in masks else ():
                if leaf.path in (_REWARDS, *_FLAGS):
                    values[leaf][~masks[name]] = 0
        return values, known

    def _arranged(self, values: list[Array]) -> Batch:
        if self._is_flat:
            return dict(zip(self._nests, values, strict=True))
        return dict(map_nest(dict(zip(self._leaves, values, strict=True)).__getitem__, self._nests))

    def _values(
        self, rows: Array, run: Array, wanted: list[Leaf]
    ) -> tuple[dict[Leaf, Array], dict[Leaf, Array]]:
        """These leaves in rows of any shape, and where the doubted ones are known."""
        shape, rows, run = rows.shape, rows.reshape(-1), run.reshape(-1)
        found, known = self._rows.take(rows, wanted, self._doubted)
        values = dict(zip(wanted, found, strict=True))
        for leaf in self._stand_ins.keys() & known.keys():
            if len(missing := np.flatnonzero(~known[leaf])):
                goes_on, obs = rows[missing] + 1 < self._runs[run[missing] + 1], self._stand_ins[leaf]
                values[leaf][missing] = "" if values[leaf].dtype == object else 0  # After a termination.
                [seen], is_known = self._rows.take(rows[missing[goes_on]] + 1, [obs], [obs])
                values[leaf][missing[goes_on]], known[leaf][missing[goes_on]] = seen, is_known[obs]
        return (
            {leaf: each.reshape(shape + each.shape[1:]) for leaf, each in values.items()},
            {leaf: each.reshape(shape) for leaf, each in known.items()},
        )

    def _looking_ahead(self, rows: Array, run: Array) -> tuple[dict[Leaf, Array], dict[Leaf, Array], Array]:
        """The values of n-step transitions, where they are known, and the discount of their next state."""
        gamma, most = self._options.gamma or 0.0, self._options.n_step or 1
        steps = np.minimum(most, self._stops[run] - rows)
        lasts, ahead = rows + steps - 1, np.arange(steps.max(initial=1))
        late = [leaf for leaf in self._leaves if leaf.path[0] == "new_obs" or leaf.path in _FLAGS]
        values, known = self._values(rows, run, [leaf for leaf in self._leaves if leaf not in late])
        later, later_known = self._values(lasts, run, late)
        if self._rewards in values:
            covered = np.minimum(rows[:, None] + ahead, lasts[:, None])
            rewards, has = self._values(covered, covered, [self._rewards])
            values[self._rewards] = np.where(ahead < steps[:, None], rewards[self._rewards], 0) @ gamma**ahead
            known |= {leaf: np.asarray(each.all(axis=1)) for leaf, each in has.items()}
        is_terminal = (lasts + 1 == self._runs[run + 1]) & np.isin(
            self._endings[run], (Ending.TERMINATED, Ending.BOTH)
        )
        return values | later, known | later_known, np.where(is_terminal, 0, float(gamma) ** steps)


class Sample(dict[str, Any]):
    """One step of a batch. Its type tells PyTorch that the batch is stacked already."""


class Samples(Sequence[Sample]):
    """A batch as the list of steps that a `collate_fn` expects."""

    def __init__(self, batch: Batch, length: int) -> None:
        self.batch, self._length = batch, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        picked = range(self._length)[index]
        if isinstance(picked, range):
            return [self[each] for each in picked]
        return Sample(map_nest(lambda values: values[picked], self.batch))


def _collate(samples: Sequence[Sample], **_: object) -> Nest:
    """Numbers become tensors, and text and times stay numpy arrays."""
    if isinstance(samples, Samples):
        batch = samples.batch
    else:
        batch = map_nest(lambda *values: np.array(values), *map(dict, samples))
    as_tensor = sys.modules["torch"].from_numpy
    return map_nest(lambda values: as_tensor(values) if values.dtype.kind in "biuf" else values, batch)
