"""Writing episodes to a dataset from inside a running loop."""

import json
import os
from collections.abc import Mapping
from typing import Any, Self

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.infos import to_json_value
from rollbeam.errors import DataError
from rollbeam.io.dataset.data_file_writer import DataFileWriter
from rollbeam.io.dataset.destination import open_destination
from rollbeam.io.dataset.options import WriteOptions, checked_seconds
from rollbeam.io.dataset.writer import appending, check_tags, tagged
from rollbeam.io.storage.location import Location, PathLike, StorageOptions
from rollbeam.recording.background import Background, LiveSettings, RecordingStats
from rollbeam.recording.spool import check_writable, publish_abandoned, spool_home

_FILE_SECONDS = 60


class LiveWriter:
    """Appends to a dataset in the background, each row exactly once, beside any number of other writers.

    Rows go to a spool on local disk within `max_file_seconds`, and from there to the dataset. A slow store
    makes `write` wait. A failed one makes it raise, and the next writer for `path` publishes the spool.
    A forked or unpickled copy starts empty, with an `id` of its own.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        origin: Mapping[str, Any],
        max_rows_per_file: int | None = None,
        max_file_size: int | str | None = None,
        max_file_seconds: float = _FILE_SECONDS,
        compress: Mapping[str, str] | None = None,
        layout: str = "full",
        images: str = "auto",
        tags: Mapping[str, str] | None = None,
        storage_options: StorageOptions = None,
        spool: PathLike | None = None,
    ) -> None:
        options = WriteOptions.create(
            max_rows_per_file=max_rows_per_file,
            max_file_size=max_file_size,
            compress=compress,
            layout=layout,
            images=images,
            tags=tags,
        )
        seconds = checked_seconds(max_file_seconds, "max_file_seconds")
        self._open(Location.of(path, storage_options), origin, options, seconds, spool_home(spool))

    @classmethod
    def at(cls, root: Location, origin: Mapping[str, Any], options: WriteOptions) -> Self:
        """A writer from options that are checked already."""
        writer = cls.__new__(cls)
        writer._open(root, origin, options, _FILE_SECONDS, spool_home(None))
        return writer

    def _open(
        self, root: Location, origin: Mapping[str, Any], options: WriteOptions, seconds: float, home: str
    ) -> None:
        log = open_destination(root)
        check_writable(home)
        if publish_abandoned(root, home):
            log.refresh()
        plain_origin = json.loads(json.dumps(to_json_value(origin)))
        self._settings = LiveSettings(root, plain_origin, appending(options, log.state), seconds, home)
        self._background = Background(self._settings, log.state.schema)
        self._codecs_checked = not options.compress

    @property
    def id(self) -> str:
        """Unique to this writer in this process, for building episode ids."""
        return self.background.id

    @property
    def stats(self) -> RecordingStats:
        return self.background.stats

    @property
    def tags(self) -> Mapping[str, str]:
        return self._settings.options.tags

    @property
    def background(self) -> Background:
        """This process's threads and buffers."""
        if self._background.pid != os.getpid():
            self.__setstate__(self.__getstate__())
        return self._background

    def admit(self, batch: Episodes) -> None:
        """Refuse rows that the dataset could not take, while the caller is still there to be told."""
        check_tags(batch, self.tags)
        try:
            schema = (self.background.schema or batch.schema.select(())).widened(batch.schema)
            schema.conform(batch.steps)
        except DataError as error:
            raise DataError(error, place=self._settings.root) from error
        self.background.schema = schema

    def check_codecs(self, batch: Episodes) -> None:
        """Refuse a `compress` that names a column which neither the admitted rows nor the dataset have."""
        if not self._codecs_checked:
            row = batch.slice_rows(0, 1).conformed(self.background.schema or batch.schema)
            DataFileWriter(tagged(row, self.tags), self._settings.options)
            self._codecs_checked = True

    def write(self, episodes: Episodes) -> None:
        """Add episodes or pieces of them. Their arrays must not be written to afterwards."""
        if len(episodes):
            self.admit(episodes)
            self.check_codecs(episodes)
            self.background.put(episodes)

    def flush(self) -> None:
        """Wait until every row so far is committed."""
        self.background.flush()

    def close(self) -> None:
        """Commit the tail and stop. Later calls do nothing."""
        self.background.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> tuple[Any, ...]:
        return self._settings, self._codecs_checked, self._background.schema, self._background.closing

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._settings, self._codecs_checked, schema, closed = state
        self._background = Background(self._settings, schema)
        self._background.closing = closed
