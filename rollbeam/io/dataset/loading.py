"""Loading a dataset without Beam: as episodes, as numpy batches or as an Arrow stream."""

import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Episodes, concat, offsets_of
from rollbeam.episodes.columns import decode
from rollbeam.episodes.expressions.predicate import Where
from rollbeam.episodes.gather import gathered
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.transitions import to_coded_transitions, to_transitions, transitions_schema
from rollbeam.errors import UsageError
from rollbeam.io.dataset.data_file import with_next_observations
from rollbeam.io.dataset.index import EpisodeIndex
from rollbeam.io.dataset.log import CommitLog, Version, open_log, parse_version
from rollbeam.io.dataset.scan import Scan
from rollbeam.io.dataset.selection import select_files
from rollbeam.io.dataset.stats import EpisodeStats, Totals
from rollbeam.io.storage.location import Location, PathLike, StorageOptions

# Rows are shuffled within a pool of this size, which is refilled from row groups taken in random order.
SHUFFLE_BYTES = 96 << 20
# The system clears each page of a fresh array this large, which takes longer than filling it.
_RECYCLED_BYTES = 1 << 20
Columns: TypeAlias = dict[str, Nest]
Part = TypeVar("Part")
Shard = tuple[int, int] | None


def _pools(parts: Iterable[tuple[Part, int]]) -> Iterator[list[Part]]:
    pool: list[Part] = []
    held = 0
    for part, nbytes in parts:
        pool.append(part)
        held += nbytes
        if held >= SHUFFLE_BYTES:
            yield pool
            pool, held = [], 0
    if pool:
        yield pool


def shuffled_episodes(batches: Iterable[Episodes], rng: np.random.Generator) -> Iterator[Episodes]:
    for pool in _pools((batch, batch.nbytes) for batch in batches):
        offsets = offsets_of([len(batch) for batch in pool])
        order = rng.permutation(offsets[-1])
        owners = np.searchsorted(offsets, order, "right") - 1
        for owner, piece in zip(owners, order - offsets[owners], strict=True):
            yield pool[owner].slice(piece, piece + 1)
        pool.clear()


def numpy_batches(
    parts: Iterable[pa.RecordBatch], spec: Spec, size: int, rng: np.random.Generator | None
) -> Iterator[Columns]:
    """Cut rows into batches of `size`, as dicts of numpy arrays.

    Each batch is a writable copy, so that keeping it does not keep its whole row group.
    """
    decoded = (_decoded(rows, spec) for rows in parts)
    return _regrouped((part for part, _ in decoded) if rng is None else _shuffled(decoded, rng), size)


def _decoded(rows: pa.RecordBatch, spec: Spec) -> tuple[tuple[Columns, int], int]:
    """The columns and their length, and the memory that they take."""
    columns = {
        name: _ids(column) if name == "eps_id" else decode(column, spec.space(name))
        for name, column in zip(rows.schema.names, rows.columns, strict=True)
    }
    return (columns, len(rows)), max(rows.nbytes, sum(leaf.nbytes for leaf in leaves(columns)))


def _ids(column: pa.DictionaryArray) -> Array:
    """One Python string per episode, not per row."""
    return np.asarray(column.dictionary.to_numpy(zero_copy_only=False).take(column.indices.to_numpy()))


def _shuffled(
    parts: Iterable[tuple[tuple[Columns, int], int]], rng: np.random.Generator
) -> Iterator[tuple[Columns, int]]:
    for pool in _pools(parts):
        count = sum(length for _, length in pool)
        rows = map_nest(_joined, *(columns for columns, _ in pool))
        pool.clear()
        for order in np.array_split(rng.permutation(count), min(count, 16)):
            yield map_nest(functools.partial(_taken, order), rows), len(order)
        del rows


def _regrouped(parts: Iterable[tuple[Columns, int]], size: int) -> Iterator[Columns]:
    carried: list[Columns] = []
    wanted = size
    for columns, length in parts:
        start = 0
        if carried:
            start = min(wanted, length)
            carried.append(_sliced(columns, 0, start))
            wanted -= start
            if wanted:
                continue
            yield map_nest(_joined, *carried)
        even = length - (length - start) % size
        if all(
            type(each) is np.ndarray and each[:size].nbytes < _RECYCLED_BYTES for each in columns.values()
        ):
            for first in range(start, even, size):
                yield {name: column[first : first + size].copy() for name, column in columns.items()}
        else:
            for first in range(start, even, size):
                yield map_nest(_joined, _sliced(columns, first, first + size))
        carried = [_sliced(columns, even, length)] if even < length else []
        wanted = size - (length - even)
    if carried:
        yield map_nest(_joined, *carried)


def _sliced(columns: Columns, start: int, stop: int) -> Nest:
    return map_nest(lambda leaf: leaf[start:stop], columns)


def _taken(order: Array, leaf: Array) -> Array:
    if isinstance(leaf, np.ma.MaskedArray):
        return leaf[order]
    return leaf.take(order, 0, _empty(len(order), leaf), "clip")  # Checking would copy once more.


def _joined(*parts: Array) -> Array:
    """A copy of the parts end to end, which is masked only if a value is."""
    values = _empty(sum(map(len, parts)), parts[0])
    np.concatenate([np.ma.getdata(part) for part in parts], out=values, casting="no")
    if not any(map(np.ma.is_masked, parts)):
        return values
    return np.ma.MaskedArray(values, np.concatenate([np.ma.getmaskarray(part) for part in parts]))


def _empty(rows: int, like: Array) -> Array:
    shape, nbytes = (rows, *like.shape[1:]), rows * like[:1].nbytes
    if nbytes < _RECYCLED_BYTES or like.dtype.kind not in "biuf":
        return np.empty(shape, like.dtype)
    return np.frombuffer(pa.allocate_buffer(nbytes), like.dtype).reshape(shape)


class NoSuchEpisode(UsageError, KeyError):
    __str__ = Exception.__str__  # A KeyError would put its message in quotes.


class Dataset:
    """A dataset's selected episodes as of one `version`. Later changes do not show until it is opened again.

    It holds no open file, so it can be pickled or used after a fork. The methods share these arguments:

        columns: Only these are read.
        shuffle: Take row groups from all files in random order, and mix about 100 MB of them at a time.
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
        names, rng = self._checked(columns), _generator(shuffle, seed, shard)
        read = None if names is None else {*names, *["obs"] * ("new_obs" in names)}
        pieces = self._batches(read, _checked_shard(shard), rng, by_episode=True)
        batches = map(with_next_observations, gathered(pieces, cut=False))
        return shuffled_episodes(batches, rng) if rng else (episode for batch in batches for episode in batch)

    def episode(self, eps_id: str | int, *, columns: Sequence[str] | None = None) -> Episodes:
        """The episode with this id, for which only its own row groups are read.

        It is an `Episodes` of length one, unless it lacks steps between its pieces.

        Raises:
            KeyError: The dataset, or its selection, has no such episode. It is a `RollbeamError` too.
        """
        names, wanted, where = self._checked(columns), pa.array([str(eps_id)]), self._where
        read = None if names is None else {*names, *["obs"] * ("new_obs" in names)}
        judged = read if read is None or where is None else read | where.columns_to_read
        batches = self._index.read(self._index.pieces(hash_ids(wanted)), judged)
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

        A batch's column is a masked array if it holds unknown values.
        """
        if not isinstance(batch_size, Integral) or batch_size < 1:
            raise UsageError(f"batch_size is {batch_size!r}", "Give a whole number of at least 1.")
        names, rng = self._checked(columns), _generator(shuffle, seed, shard)
        rows = _rows(self._batches(names, _checked_shard(shard), rng), to_coded_transitions, names)
        if self._schema is None:
            return iter(())
        return numpy_batches(rows, self._schema.spec, batch_size, rng)

    def to_arrow(self, *, columns: Sequence[str] | None = None, shard: Shard = None) -> pa.RecordBatchReader:
        """The rows as one Arrow stream, with `new_obs` restored and the same columns throughout."""
        names = self._checked(columns)
        fields = pa.schema([]) if self._schema is None else transitions_schema(self._schema)
        if names is not None:
            fields = pa.schema(map(fields.field, names), fields.metadata)
        rows = _rows(self._batches(names, _checked_shard(shard)), to_transitions, names)
        return pa.RecordBatchReader.from_batches(fields, rows)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """Lets DuckDB, Polars and pyarrow take the dataset itself."""
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def _checked(self, columns: Sequence[str] | None) -> list[str] | None:
        if columns is None or self._schema is None:
            return None
        names = list(dict.fromkeys([columns] if isinstance(columns, str) else columns))
        known = transitions_schema(self._schema).names
        if not names or not set(names) <= set(known):
            absent = next(
                (f"there is no column {name!r}" for name in names if name not in known), "columns is empty"
            )
            raise UsageError(absent, f"Choose from {', '.join(known)}.", place=self._root)
        return names

    def _batches(
        self,
        columns: Collection[str] | None,
        shard: tuple[int, int] = (0, 1),
        rng: np.random.Generator | None = None,
        *,
        by_episode: bool = False,
    ) -> Iterator[Episodes]:
        batch = None
        if self._schema is not None:
            for batch in Scan(self._root, self._files, self._schema, columns, shard, by_episode).prefetched(
                rng
            ):
                yield batch
        if batch is None and self._where is not None and (shard[1] == 1 or not self._files):
            warnings.warn(f"{self._root}: {self._where.none_selected}", stacklevel=1)


def _rows(
    batches: Iterator[Episodes], flatten: Callable[[Episodes], pa.RecordBatch], names: list[str] | None
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        yield flatten(batch) if names is None else flatten(batch).select(names)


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
