"""Reading a dataset without Beam."""

import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.gather import gathered
from rollbeam.episodes.nests import Nest
from rollbeam.episodes.selection.predicate import Where
from rollbeam.episodes.transitions import to_coded_transitions, to_transitions, transitions_schema
from rollbeam.errors import UsageError
from rollbeam.io.batching import numpy_batches, shuffled_episodes
from rollbeam.io.committed import open_log
from rollbeam.io.ledger import EpisodeStats, Totals
from rollbeam.io.log import CommitLog
from rollbeam.io.parquet import with_next_observations
from rollbeam.io.scanning import Scan, select_files
from rollbeam.io.storage import Location, PathLike, StorageOptions

Shard = tuple[int, int] | None


class Dataset:
    """A dataset's selected episodes as of one commit. Later appends do not show until it is opened again.

    It holds no open file, so it can be pickled or used after a fork. The methods share these arguments:

        columns: Only these are read.
        shuffle: Take row groups from all files in random order, and mix about 100 MB of them at a time.
        seed: Makes the order repeatable. Give another for each epoch.
        shard: `(i, n)` gives the `i`th of `n` parts, which hold everything once, whatever their seeds.
    """

    def __init__(self, log: CommitLog, where: Where | None = None) -> None:
        self._root, self._schema = log.root, log.state.schema
        self._files = select_files(log.root, log.state, where)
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
    path: PathLike, *, where: str | None = None, storage_options: StorageOptions = None
) -> Dataset:
    """Open the dataset at a local path or cloud URL, as of its latest commit.

    `where` selects whole episodes, as in `return > 100 AND hash < 0.8` (docs/selecting.md).
    """
    predicate = None if where is None else Where.parse(where)
    return Dataset(open_log(Location.of(path, storage_options)), predicate)
