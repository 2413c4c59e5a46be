"""An opened dataset: its episodes, its steps by number, numpy batches and an Arrow stream."""

import functools
import itertools
import operator
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Episodes, concat, offsets_of
from rollbeam.episodes.columns import decode
from rollbeam.episodes.expressions.predicate import Where
from rollbeam.episodes.gather import gathered
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.schema import RowSchema
from rollbeam.episodes.transitions import to_coded_transitions, to_transitions, transitions_schema
from rollbeam.errors import UsageError
from rollbeam.io.dataset.data_file import with_next_observations
from rollbeam.io.dataset.index import EpisodeIndex
from rollbeam.io.dataset.loading.batches import regrouped
from rollbeam.io.dataset.loading.cache import RowCache, Spans
from rollbeam.io.dataset.loading.columns import Columns, Leaf, member, to_read
from rollbeam.io.dataset.loading.pieces import EpisodeTable
from rollbeam.io.dataset.loading.shuffling import permutation, pools
from rollbeam.io.dataset.loading.statistics import summary_for
from rollbeam.io.dataset.loading.steps import StepOptions, Steps
from rollbeam.io.dataset.log import CommitLog, Version, open_log, parse_version
from rollbeam.io.dataset.options import parse_size
from rollbeam.io.dataset.scan import Scan, SelectedFile
from rollbeam.io.dataset.selection import select_files
from rollbeam.io.dataset.stats import EpisodeStats, Totals
from rollbeam.io.storage.location import Location, PathLike, StorageOptions

if TYPE_CHECKING:
    import gymnasium as gym

# Episodes are shuffled within a pool of this size, which is refilled from row groups taken in random order.
SHUFFLE_BYTES = 96 << 20
_GATHERED_BYTES = 4 << 20
Shard = tuple[int, int] | None


def _pools(batches: Iterable[Episodes]) -> Iterator[list[Episodes]]:
    pool, held = list[Episodes](), 0
    for batch in batches:
        pool.append(batch)
        held += batch.nbytes
        if held >= SHUFFLE_BYTES:
            yield pool
            pool, held = [], 0
    if pool:
        yield pool


def shuffled_episodes(batches: Iterable[Episodes], rng: np.random.Generator) -> Iterator[Episodes]:
    for pool in _pools(batches):
        offsets = offsets_of([len(batch) for batch in pool])
        order = rng.permutation(offsets[-1])
        owners = np.searchsorted(offsets, order, "right") - 1
        for owner, piece in zip(owners, order - offsets[owners], strict=True):
            yield pool[owner].slice(piece, piece + 1)
        pool.clear()


class NoSuchEpisode(UsageError, KeyError):
    __str__ = Exception.__str__  # A KeyError would put its message in quotes.


class Dataset:
    """A dataset's selected episodes as of one `version`. Later changes do not show until it is opened again.

    `len(dataset)` counts its episodes, and `dataset[i]` is the `i`th that `episodes()` gives.
    It holds no open file, so it can be pickled or used after a fork. The methods share these arguments:

        columns: Only these are read. A name such as `obs.state` picks a member.
        shuffle: Give the rows or episodes in random order.
        seed: Makes the order repeatable. Give another for each epoch.
        shard: `(i, n)` gives the `i`th of `n` parts, which hold everything once, whatever their seeds.
    """

    version: int

    def __init__(self, log: CommitLog, where: Where | None = None) -> None:
        self._root, self._schema = log.root, log.state.schema
        self._files = select_files(log, where)
        self._index, self.version = EpisodeIndex(log), log.state.version
        self._where = where
        if where is None:
            self._totals = log.state.totals

    def __repr__(self) -> str:
        if self._where is not None:  # Counting a selection would read files.
            return f"Dataset({self._root.url!r}, where={self._where.text!r})"
        return f"Dataset({self._root.url!r}, {self.num_episodes} episodes, {self.num_steps} steps)"

    @functools.cached_property
    def _totals(self) -> Totals:
        stats = EpisodeStats()
        for batch in self._batches(()):
            stats.add(batch)
        return stats.totals + Totals(episodes=len(stats.pieces))

    @property
    def num_episodes(self) -> int:
        return self._totals.episodes

    @property
    def num_steps(self) -> int:
        return self._totals.steps

    @property
    def observation_space(self) -> "gym.Space[Any]":
        """A Gymnasium space. Where the source declared none, it spans the whole range of each dtype."""
        return self._space("obs")

    @property
    def action_space(self) -> "gym.Space[Any]":
        return self._space("actions")

    def _space(self, name: str) -> "gym.Space[Any]":
        from rollbeam.episodes.gym_spaces import to_gymnasium

        return to_gymnasium(self._known_schema.spec.spaces[name])

    @property
    def _known_schema(self) -> RowSchema:
        if self._schema is None:
            raise UsageError(
                "the dataset has no rows yet, and so no columns", "Write some first.", place=self._root
            )
        return self._schema

    @functools.cached_property
    def _columns(self) -> Columns:
        return Columns(self._root, self._known_schema, self._files)

    @functools.cached_property
    def _table(self) -> EpisodeTable:
        return EpisodeTable.of(self._root, self._files)

    def __len__(self) -> int:
        return self.num_episodes

    def __iter__(self) -> Iterator[Episodes]:
        return self.episodes()

    def __getitem__(self, number: int) -> Episodes:
        table, count = self._table, len(self._table.episodes) - 1
        if not -count <= (number := operator.index(number)) < count:
            raise IndexError(f"there is no episode {number} among {count:,}")
        pieces, parts = table.pieces[slice(*table.episodes[number % count :][:2])], []
        for group, own in itertools.groupby(pieces, lambda piece: table.groups[piece["group"]]):
            [batch] = Scan(self._root, [SelectedFile(group.file.file, groups=[group.number])], self._schema)
            parts += [batch.slice_rows(int(each["row"]), int(each["row"] + each["length"])) for each in own]
        return with_next_observations(concat(parts).joined())

    def episodes(
        self,
        *,
        columns: Sequence[str] | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        shard: Shard = None,
    ) -> Iterator[Episodes]:
        """Each episode as an `Episodes` of length one, joined across files. Open episodes come last.

        `obs`, `actions`, `rewards` and `new_obs` are masked unless they are among `columns`.
        """
        wanted, rng = self._with_obs(self._leaves(columns)), _generator(shuffle, seed, shard)
        pieces = self._batches(wanted, _checked_shard(shard), rng, by_episode=True)
        batches = map(with_next_observations, gathered(pieces, cut=False))
        return shuffled_episodes(batches, rng) if rng else (episode for batch in batches for episode in batch)

    def episode(self, eps_id: str | int, *, columns: Sequence[str] | None = None) -> Episodes:
        """The episode with this id, for which only its own row groups are read.

        It is an `Episodes` of length one, unless it lacks steps between its pieces.

        Raises:
            KeyError: The dataset, or its selection, has no such episode. It is a `RollbeamError` too.
        """
        chosen, wanted, where = self._with_obs(self._leaves(columns)), pa.array([str(eps_id)]), self._where
        read, paths = (None, None) if chosen is None else to_read(chosen)
        judged = read if read is None or where is None else read | where.columns_to_read
        batches = self._index.read(self._index.pieces(hash_ids(wanted)), judged, None if where else paths)
        own = (batch.filter(np.array(batch.ids, object) == str(eps_id)) for batch in batches)
        if parts := list(gathered(filter(len, own), cut=False)):
            episode = with_next_observations(concat(parts))
            if where is None or where.keeps(episode, where.choose([where.partial_facts(episode)])).all():
                return episode
        raise NoSuchEpisode(f"there is no episode {str(eps_id)!r}", "Check its id.", place=self._root)

    def transitions(
        self,
        batch_size: int = 256,
        *,
        columns: Sequence[str] | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        shard: Shard = None,
    ) -> Iterator[dict[str, Nest]]:
        """Every row once, as dicts of numpy arrays by column. The last batch may be short.

        A column that is unknown anywhere in the dataset is a masked array in every batch.
        """
        if not isinstance(batch_size, Integral) or batch_size < 1:
            raise UsageError(f"batch_size is {batch_size!r}", "Give a whole number of at least 1.")
        shard, rng = _checked_shard(shard), _generator(shuffle, seed, shard)
        if self._schema is None:
            return iter(())
        nests = self._columns.chosen(columns)
        wanted = list(dict.fromkeys(leaves(nests)))

        def parts() -> Iterator[tuple[dict[str, Nest], int]]:
            gaps = self._columns.with_gaps(wanted)
            read = (
                self._in_order(wanted, gaps, shard)
                if rng is None
                else self._shuffled(wanted, gaps, shard, rng)
            )
            for arrays, length in read:
                masked = {
                    leaf: np.ma.asarray(each) if leaf in gaps else each
                    for leaf, each in zip(wanted, arrays, strict=True)
                }
                yield map_nest(masked.__getitem__, nests), length

        return regrouped(parts(), batch_size)

    def _in_order(
        self, wanted: list[Leaf], gaps: set[Leaf], shard: tuple[int, int]
    ) -> Iterator[tuple[list[Any], int]]:
        (columns, paths), later = to_read(wanted), {leaf.path for leaf in wanted if leaf not in gaps}
        scan, rows = Scan(self._root, self._files, self._schema, columns, shard, leaves=paths), None
        for batch, images in scan.deferring(later):
            rows = to_coded_transitions(batch)
            yield [images.get(leaf.path) or _values(rows, leaf) for leaf in wanted], len(rows)
        if rows is None:
            self._warn_of_none(shard)

    def _shuffled(
        self, wanted: list[Leaf], gaps: set[Leaf], shard: tuple[int, int], rng: np.random.Generator
    ) -> Iterator[tuple[list[Array], int]]:
        size, count = max(1, _GATHERED_BYTES // (16 + sum(leaf.row_bytes for leaf in wanted))), 0
        for groups, spans in pools(self._root, self._files, shard, rng):
            cache = RowCache(self._root, self._known_schema, groups, spans, wanted)
            count += len(cache)
            for rows in permutation(len(cache), size, rng):
                values, known = cache.take(rows, wanted, gaps)
                for place, leaf in enumerate(wanted):
                    if leaf in known:
                        values[place] = np.ma.array(values[place])
                        values[place][~known[leaf]] = np.ma.masked
                yield values, len(rows)
        if not count:
            self._warn_of_none(shard)

    def steps(
        self,
        *,
        columns: Sequence[str] | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
        window: int | Mapping[str, int] | None = None,
        before: int | Mapping[str, int] = 0,
        returns_to_go: bool = False,
        cache_size: int | str | None = None,
    ) -> Steps:
        """Every step by number, in the order of the episodes, for sampling and for PyTorch's DataLoader.

        If `new_obs` is among the columns, the steps that cannot be bootstrapped are left out, with a warning.

        Args:
            n_step: Sum `rewards` over this many steps, or up to the episode's end. `new_obs` and the end
                flags are then the last of those steps', and `discount` is the factor for its value.
            gamma: The discount for `n_step` and `returns_to_go`.
            window: Give this many steps for each, with a `mask` that is false outside the episode. With a
                dict such as `{"actions": 50}`, only those columns or members get one, and `mask` is a dict.
            before: How many of the window's steps come before the one that is asked for. It may be a dict
                with some of the names in `window`.
            returns_to_go: Add the sum of the rewards from each step to its episode's end.
            cache_size: The most that the temporary file of decoded rows may take, such as "50GB".
        """
        options, table = StepOptions(n_step, gamma, window, before, returns_to_go), self._table
        spans = Spans(table.pieces["group"], table.pieces["row"], table.pieces["length"])
        size = cache_size if cache_size in (None, 0) else parse_size(cache_size)
        if not len(table.pieces):
            self._warn_of_none((0, 1))
        cache = functools.partial(
            RowCache, self._root, self._known_schema, table.groups, spans, cache_size=size
        )
        return Steps(self._columns, columns, table, options, cache)

    def statistics(self, *, columns: Sequence[str] = ("obs", "actions", "rewards")) -> dict[str, Nest]:
        """For each array of numbers in these columns, a dict of statistics of its finite values.

        They are `count`, `mean`, `std`, `min`, `max`, and the quantiles `q01`, `q10`, `q50`, `q90` and `q99`.
        Each has the shape of one value, except that an image's pixels are pooled by channel.
        """
        nests = self._columns.chosen(columns)
        summaries = {
            leaf: summary_for(leaf.empty, self.num_steps)
            for leaf in leaves(nests)
            if leaf.empty.dtype.kind in "biuf"
        }
        for rows in map(to_coded_transitions, self._batches(list(summaries))):
            for leaf, summary in summaries.items():
                summary.add(decode(leaf.column(rows).drop_null(), leaf.space))
        return dict(map_nest(lambda leaf: summaries[leaf].result() if leaf in summaries else {}, nests))

    def to_arrow(self, *, columns: Sequence[str] | None = None, shard: Shard = None) -> pa.RecordBatchReader:
        """The rows as one Arrow stream, with `new_obs` restored and the same columns throughout."""
        batches = map(to_transitions, self._batches(self._leaves(columns), _checked_shard(shard)))
        fields = pa.schema([]) if self._schema is None else transitions_schema(self._schema)
        if columns is None or self._schema is None:
            return pa.RecordBatchReader.from_batches(fields, batches)
        paths = self._columns.paths(columns)

        def chosen(rows: pa.RecordBatch) -> pa.RecordBatch:
            return pa.record_batch(
                {name: member(rows, path) for name, path in paths.items()}, metadata=fields.metadata
            )

        return pa.RecordBatchReader.from_batches(
            chosen(pa.RecordBatch.from_pylist([], fields)).schema, map(chosen, batches)
        )

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """Lets DuckDB, Polars and pyarrow take the dataset itself."""
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def _leaves(self, columns: Sequence[str] | None) -> list[Leaf] | None:
        return (
            None if columns is None or self._schema is None else list(leaves(self._columns.chosen(columns)))
        )

    def _with_obs(self, wanted: list[Leaf] | None) -> list[Leaf] | None:
        """With the observations from which a missing `new_obs` is taken."""
        following = [leaf.path[1:] for leaf in wanted or () if leaf.path[0] == "new_obs"]
        return wanted and wanted + [self._columns.leaves["obs", *path] for path in following]

    def _batches(
        self,
        wanted: Collection[Leaf] | None,
        shard: tuple[int, int] = (0, 1),
        rng: np.random.Generator | None = None,
        *,
        by_episode: bool = False,
    ) -> Iterator[Episodes]:
        batch, (columns, paths) = None, (None, None) if wanted is None else to_read(wanted)
        if self._schema is not None:
            scan = Scan(self._root, self._files, self._schema, columns, shard, by_episode, paths)
            for batch in scan.prefetched(rng):
                yield batch
        if batch is None:
            self._warn_of_none(shard)

    def _warn_of_none(self, shard: tuple[int, int]) -> None:
        if self._where is not None and (shard[1] == 1 or not self._files):
            warnings.warn(f"{self._root}: {self._where.none_selected}", stacklevel=1)


def _values(rows: pa.RecordBatch, leaf: Leaf) -> Nest:
    if leaf.path != ("eps_id",):
        return decode(leaf.column(rows), leaf.space)
    ids = rows["eps_id"]  # One Python string per episode, not per row.
    return np.asarray(ids.dictionary.to_numpy(zero_copy_only=False).take(ids.indices.to_numpy()))


def _checked_shard(shard: Shard) -> tuple[int, int]:
    parts: Any = (0, 1) if shard is None else shard
    if (
        np.shape(parts) != (2,)
        or not all(isinstance(part, Integral) for part in parts)
        or not 0 <= parts[0] < parts[1]
    ):
        raise UsageError(f"shard is {shard!r}", "Give (i, n), with i from 0 to n - 1.")
    return int(parts[0]), int(parts[1])


def _generator(shuffle: bool, seed: int | None, shard: Shard) -> np.random.Generator | None:
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise UsageError(f"seed is {seed!r}", "Give a whole number, 0 or more.")
    return (
        np.random.default_rng(None if seed is None else [seed, *_checked_shard(shard)]) if shuffle else None
    )


def open_dataset(
    path: PathLike,
    *,
    where: str | None = None,
    version: Version = None,
    storage_options: StorageOptions = None,
) -> Dataset:
    """Open the dataset at a local path or cloud URL.

    `version` is a commit's number or a time, and by default the latest.
    `where` selects whole episodes, as in `return > 100 AND hash < 0.8` (docs/selecting.md).
    """
    predicate = None if where is None else Where.parse(where)
    return Dataset(open_log(Location.of(path, storage_options), parse_version(version)), predicate)
