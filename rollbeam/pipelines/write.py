"""`rollbeam.write`, and the staging worker that it shares with `record`, `convert` and the Beam writers."""

import contextlib
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from rollbeam.episodes.batch import Episodes
from rollbeam.errors import StorageError, UsageError, option
from rollbeam.io.dataset.appending import check_distinct
from rollbeam.io.dataset.destination import open_destination
from rollbeam.io.dataset.log import STAGING, CommitLog
from rollbeam.io.dataset.merging import Conflict, Merge
from rollbeam.io.dataset.metadata import Json, LogState, text_digest
from rollbeam.io.dataset.options import WriteOptions
from rollbeam.io.dataset.transaction import Committer, OnConflict, Outcome
from rollbeam.io.dataset.writer import Receipt, StagingWriter, appending
from rollbeam.io.export.build import ExportBuilder, ShardReceipt, ShardTask
from rollbeam.io.export.publish import Built, ExportTarget
from rollbeam.io.export.writer import ExportOptions
from rollbeam.io.storage.location import Location, PathLike, StorageOptions
from rollbeam.pipelines.job import Monitor
from rollbeam.pipelines.options import FormatOptions, export_options, write_options
from rollbeam.report.console import Progress, log_warnings
from rollbeam.report.summaries import export_summary, write_summary

T = TypeVar("T")


def _as_given(batch: Episodes, receipt: Receipt) -> Iterable[Episodes]:
    return (batch,)


@dataclass
class Stager:
    """A worker that writes its items' rows to staging files, and gives one receipt for them.

    Attributes:
        produce: Makes an item's rows, and notes on the receipt the work that they cover. By default the
            items are batches already.
        export: The export that the rows are for. What it cannot hold is refused at once, not at the end.
        find_breaks: Count the steps whose `new_obs` differs from the following `obs`.
        overlap: Encode on a thread, which pays only if `produce` has real work to do meanwhile.
        open_log: By default it only reads. A job checks its destination before any worker starts, and a
            worker that is killed while checking would leave its probe beside the dataset.
    """

    root: Location
    options: WriteOptions
    monitor: Monitor
    produce: Callable[[Any, Receipt], Iterable[Episodes]] = _as_given
    export: ExportOptions | None = None
    find_breaks: bool = False
    overlap: bool = False
    open_log: Callable[[Location], CommitLog] = CommitLog
    _writer: StagingWriter | None = field(default=None, init=False)

    def process(self, item: Any) -> None:
        if self._writer is None:
            state = self.open_log(self.root).state
            self._writer = StagingWriter(
                self.root,
                appending(self.options, state),
                state.schema,
                find_breaks=self.find_breaks,
                overlap=self.overlap,
            )
        for batch in self.produce(item, self._writer.receipt):
            if self.export is not None:
                self.export.writer.check_options(self.export, batch.spec)
                self.export.writer.check_early(batch)
            with self.monitor.writing(self._writer):
                self._writer.write(batch)

    def finish(self) -> list[Receipt]:
        if self._writer is None:
            return []
        with self.monitor.writing(self._writer):
            receipt = self._writer.finish()
        self.monitor.wrote(receipt)
        return [receipt]

    def discard(self) -> None:
        if self._writer is not None:
            self._writer.discard()


@dataclass(frozen=True)
class Append:
    """Adds rows that cannot be made again to a dataset, in one commit, but for the steps that it has.

    `command` goes into the commit's origin. Of all the appends with one `key`, only the first adds rows.
    """

    root: Location
    options: WriteOptions
    command: str
    key: str | None = None

    def __post_init__(self) -> None:
        if self.key is not None and not (isinstance(self.key, str) and self.key):
            raise UsageError(f"{option('key')} is {self.key!r}", "Give a text, such as the day of the rows.")

    def worker(self, monitor: Monitor) -> Stager:
        return Stager(self.root, self.options, monitor, overlap=True, open_log=open_destination)

    def commit(
        self,
        receipts: Sequence[Receipt],
        run: str | None = None,
        log: CommitLog | None = None,
        on_conflict: OnConflict = Merge.refuse,
    ) -> Json:
        committer = Committer(log or CommitLog(self.root), {"command": self.command, **self.options.origin})
        receipts = [replace(receipt, named_ids=True) for receipt in receipts]
        if self.key is None:
            return write_summary(self.root, committer.commit_all(receipts, run, on_conflict))
        outcome = committer.commit_all(receipts, f"key/{text_digest(self.key)}", on_conflict)
        is_ours = any(committer.log.has_committed(file.staged) for each in receipts for file in each.files)
        return write_summary(self.root, outcome if is_ours else Outcome(), already_done=not is_ours)


@dataclass(frozen=True)
class Export:
    """Exports rows that cannot be made again. They are staged in the folder `rows`, with no commit."""

    options: ExportOptions
    rows: str = field(default_factory=lambda: f"rows-{uuid.uuid4().hex}")

    @property
    def builder(self) -> ExportBuilder:
        return ExportBuilder(self.options, f"files-of-{self.rows}")

    @property
    def _root(self) -> Location:
        return ExportTarget(self.options).staging / self.rows

    def worker(self, monitor: Monitor) -> Stager:
        ExportTarget(self.options).prepare()
        return Stager(self._root, self.options.staging_options, monitor, export=self.options)

    def plan(self, receipts: Sequence[Receipt]) -> list[ShardTask]:
        merged = Receipt.merged(Receipt.distinct(receipts))
        check_distinct(self._root, merged)
        return self.builder.plan(self._root, LogState(files=merged.files, schema=merged.schema))

    def combine(self, shards: Iterable[ShardReceipt]) -> Built:
        return self.builder.combine(shards, export_summary)

    def build(self, receipts: Sequence[Receipt]) -> Built:
        """All the steps, in this process."""
        return self.combine(map(self.builder.write, self.plan(receipts)))


def write(
    episodes: Episodes | Iterable[Episodes],
    destination: PathLike,
    *,
    key: str | None = None,
    to: str = "transitions",
    pack: Sequence[str] = (),
    fps: float | None = None,
    format_options: FormatOptions = None,
    max_rows_per_file: int | None = None,
    max_file_size: int | str | None = None,
    compress: Mapping[str, str] | None = None,
    layout: str = "full",
    images: str = "auto",
    tags: Mapping[str, str] | None = None,
    storage_options: StorageOptions = None,
) -> Json:
    """Append episodes to a dataset, or export them, without Beam.

    All the rows land or, if anything fails, none. Steps that the dataset has already are dropped, and one
    that it has with other values is an error.

    Args:
        episodes: A batch, or any iterable of batches. An episode's pieces may come in any order.
        destination: A new or existing dataset, local or in a cloud store.
        key: For episodes with random ids: a name for this call, which a later one with the same key skips.
        to: Another format to export to, such as "minari". The destination must then be new.
        pack: For "rllib-rows", the columns to write as RLlib's packed cells.
        fps: For "lerobot", the steps in a second, if the source does not say.
        format_options: The format's own options.
        max_rows_per_file: Never exceeded.
        max_file_size: Bytes, or text such as "64MB". Only a single larger row exceeds it. 256 MiB by default.
        compress: `CODEC` or `CODEC:LEVEL` by column; "*" sets the default, which is zstd.
        layout: "compact" leaves out each `new_obs` that the next row's `obs` repeats.
        images: "auto" stores each frame once, unless the dataset's images are raw. "raw" gives plain cells.
        tags: Constant text columns to add.
        storage_options: For the store's fsspec client.

    Returns:
        What was written, with the keys of `rollbeam record --json`.
    """
    root = Location.of(destination, storage_options)
    options = export_options(to, root, locals())
    batches = (
        episodes if isinstance(episodes, Iterable) and not isinstance(episodes, Episodes) else [episodes]
    )
    if options is None:
        append = Append(root, write_options(locals()), "write", key)
        open_destination(root)
        return log_warnings(_stage(append.worker(Monitor()), batches, append.commit))
    if key is not None:
        raise UsageError(f"{option('key')} is for datasets, and an export is written once", "Leave it out.")
    export, snapshot = Export(options), ExportTarget(options)
    worker = export.worker(Monitor())
    try:
        built = _stage(worker, batches, export.build)
    except BaseException:
        export.builder.discard()
        with contextlib.suppress(StorageError):  # The failure that led here is the one to tell.
            snapshot.clear(export.rows)
        raise
    return log_warnings(snapshot.publish_and_clear(built))


def _stage(worker: Stager, batches: Iterable[Episodes], finish: Callable[[list[Receipt]], T]) -> T:
    """Stage the batches and `finish` with their receipts. Rows that are refused leave nothing behind."""
    steps, receipts = 0, []
    with Progress() as progress:
        progress.begin("steps", None, lambda: steps)
        try:
            for batch in batches:
                if not isinstance(batch, Episodes):
                    raise UsageError(
                        f"the episodes include a {type(batch).__name__}",
                        "Give Episodes, such as those of Episodes.from_arrays or of a dataset's episodes().",
                    )
                for part in batch.split():
                    worker.process(part)
                steps += batch.num_steps
            receipts = worker.finish()
            return finish(receipts)
        except BaseException as error:
            worker.discard()
            # After any other failure, a commit may have landed.
            for file in Receipt.merged(receipts).files if isinstance(error, Conflict) else ():
                (worker.root / STAGING / file.staged).delete()
            raise
