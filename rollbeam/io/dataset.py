"""Reading a dataset without Beam."""

import contextlib
from collections.abc import Collection, Iterator
from typing import IO

import numpy as np

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.gather import gathered
from rollbeam.episodes.nests import Nest
from rollbeam.errors import DataError, UsageError
from rollbeam.io.batching import numpy_batches, shuffled
from rollbeam.io.log import DATA, STAGING, CommitLog
from rollbeam.io.parquet import DataFile, with_next_observations
from rollbeam.io.records import FileRecord
from rollbeam.io.storage import Location, PathLike, StorageOptions


def find_committed(root: Location, file: FileRecord) -> tuple[IO[bytes], Location]:
    """Open a file, wherever its move into `data/` has got to."""
    staged = root / STAGING / file.staged
    published = root / DATA / file.name if file.name else staged
    for place in (published, staged, published):
        with contextlib.suppress(FileNotFoundError):
            return place.open(moves_to=published), place
    raise DataError(f"{published}: this file is missing. Restore it from a copy.")


@contextlib.contextmanager
def open_committed(root: Location, file: FileRecord) -> Iterator[DataFile]:
    opened, place = find_committed(root, file)
    with opened:
        data = DataFile(opened, place)
        if (rows := data.metadata.num_rows) != file.totals.steps:
            raise DataError(
                f"{place}: has {rows} rows, but the log says {file.totals.steps}. Restore it from a copy."
            )
        yield data


class Dataset:
    """A dataset as of one commit. Later appends do not show until it is opened again."""

    def __init__(self, log: CommitLog) -> None:
        self._root, self._state = log.root, log.state

    def __repr__(self) -> str:
        return f"Dataset({self._root.url!r}, {self.num_episodes} episodes, {self.num_steps} steps)"

    @property
    def num_episodes(self) -> int:
        return self._state.totals.episodes

    @property
    def num_steps(self) -> int:
        return self._state.totals.steps

    def episodes(self) -> Iterator[Episodes]:
        """Each episode as an `Episodes` of length one, joined across files. Open episodes come last."""
        for batch in gathered(self._batches(), cut=False):
            yield from with_next_observations(batch)

    def transitions(
        self, batch_size: int = 256, *, shuffle: bool = False, seed: int | None = None
    ) -> Iterator[dict[str, Nest]]:
        """Every row once, as dicts of numpy arrays by column. The last batch may be short.

        A batch's column is a masked array if it holds unknown values.
        """
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise UsageError(f"batch_size is {batch_size!r}. Give a whole number of at least 1.")
        if not shuffle:
            return numpy_batches(self._batches(), batch_size)
        rng = np.random.default_rng(seed)
        return shuffled(self._batches(rng=rng), batch_size, rng)

    def _batches(
        self, columns: Collection[str] | None = None, rng: np.random.Generator | None = None
    ) -> Iterator[Episodes]:
        files, schema = self._state.files, self._state.schema
        for index in range(len(files)) if rng is None else rng.permutation(len(files)):
            assert schema is not None
            with open_committed(self._root, files[index]) as data:
                groups = len(data.group_rows)
                for group in range(groups) if rng is None else rng.permutation(groups).tolist():
                    yield data.read(group, columns).conformed(schema.select(columns))


def open_log(root: Location) -> CommitLog:
    log = CommitLog(root)
    if not log.state.version:
        raise UsageError(
            f"{root}: there is no Rollbeam dataset here. Check the path, or make one with `rollbeam convert`."
        )
    return log


def open_dataset(path: PathLike, *, storage_options: StorageOptions = None) -> Dataset:
    """Open the dataset at a local path or cloud URL, as of its latest commit."""
    return Dataset(open_log(Location.of(path, storage_options)))
