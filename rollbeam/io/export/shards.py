"""The rows to export, and their division into shards of whole episodes."""

import json
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import STEP_COLUMNS, RowSchema
from rollbeam.io.dataset.images.cells import image_leaves
from rollbeam.io.dataset.log import open_committed
from rollbeam.io.dataset.metadata import FileRecord, Json, LogState
from rollbeam.io.dataset.rewriting import described
from rollbeam.io.dataset.scan import Scan, SelectedFile
from rollbeam.io.dataset.stats import EpisodeStats, PieceStats, Totals
from rollbeam.io.export.media import MediaSurvey
from rollbeam.io.export.writer import ExportContents, ExportOptions, Shard, ShardedWriter, lacks_value
from rollbeam.io.sources.registry import format_class, format_names
from rollbeam.io.storage.location import Location

RowGroup = tuple[int, int]  # A file's position in the dataset, and a row group's in that file.


@dataclass
class ShardRows:
    """Where a shard's episodes lie.

    Attributes:
        groups: Each row group to read, with the range of its pieces whose whole episodes the shard takes.
        pieced: The ids of its other episodes, of which it takes every piece.
    """

    episodes: int = 0
    steps: int = 0
    files: dict[int, FileRecord] = field(default_factory=dict)
    groups: dict[RowGroup, tuple[int, int]] = field(default_factory=dict)
    pieced: list[str] = field(default_factory=list)

    def batches(
        self, root: Location, schema: RowSchema, columns: Collection[str] | None = None
    ) -> Iterator[Episodes]:
        """The rows in the order in which they are stored."""
        groups, pieced = sorted(self.groups), pa.array(self.pieced, pa.string())
        by_file: dict[int, list[int]] = {}
        for file, group in groups:
            by_file.setdefault(file, []).append(group)
        files = [SelectedFile(self.files[file], groups=chosen) for file, chosen in by_file.items()]
        for place, batch in zip(groups, Scan(root, files, schema, columns), strict=True):
            yield batch.filter(self.keeps(place, batch, pieced))

    def keeps(self, group: RowGroup, batch: Episodes, pieced: pa.StringArray) -> Array:
        """Per piece of the row group, whether it is the shard's. `pieced` is the attribute as an array."""
        (start, stop), pieces, whole = self.groups[group], np.arange(len(batch)), batch.whole
        keep = whole & (start <= pieces) & (pieces < stop)
        if not whole.all():
            keep |= ~whole & pc.is_in(batch.id_column, pieced).to_numpy(zero_copy_only=False)
        return np.asarray(keep)


class _Division:
    """Fills one shard after the other with up to `max_steps` steps. Only a longer episode exceeds that."""

    def __init__(self, files: Sequence[FileRecord], max_steps: int) -> None:
        self._files, self._max_steps = files, max_steps
        self.shards = [ShardRows()]

    def _with_room_for(self, steps: int) -> ShardRows:
        if self.shards[-1].steps and self.shards[-1].steps + steps > self._max_steps:
            self.shards.append(ShardRows())
        return self.shards[-1]

    def add_whole(self, group: RowGroup, pieces: Array, lengths: Array) -> None:
        """Add the episodes that are these pieces of a row group."""
        ends, taken = np.cumsum(lengths), 0
        while taken < len(pieces):
            shard = self._with_room_for(int(lengths[taken]))
            before = int(ends[taken] - lengths[taken])
            room = min(self._max_steps - shard.steps, int(ends[-1]))
            stop = max(int(np.searchsorted(ends, before + room, "right")), taken + 1)
            shard.files[group[0]] = self._files[group[0]]
            shard.groups[group] = int(pieces[taken]), int(pieces[stop - 1]) + 1
            shard.episodes += stop - taken
            shard.steps += int(ends[stop - 1]) - before
            taken = stop

    def add_pieced(self, eps_id: str, steps: int, groups: Iterable[RowGroup]) -> None:
        shard = self._with_room_for(steps)
        for group in groups:
            shard.files[group[0]] = self._files[group[0]]
            shard.groups.setdefault(group, (0, 0))
        shard.pieced.append(eps_id)
        shard.episodes += 1
        shard.steps += steps


@dataclass(frozen=True)
class ExportSource:
    """The rows to export: the files that `state` lists below `root`, whether published or staged."""

    root: Location
    state: LogState
    schema: RowSchema

    def divided(self, options: ExportOptions) -> tuple[list[ShardRows], dict[str, list[PieceStats]]]:
        """At least one shard, and the pieces of each episode that is not whole.

        An episode joins a shard when its last piece is found. Only the episodes' outlines are read.
        """
        files = self.state.files
        division, stats = _Division(files, self._steps_per_shard(options)), EpisodeStats()
        waiting: dict[str, list[tuple[RowGroup, int]]] = {}

        def add_pieced(eps_id: str) -> None:
            groups, lengths = zip(*waiting.pop(eps_id), strict=True)
            division.add_pieced(eps_id, sum(lengths), groups)

        groups = [(number, group) for number, file in enumerate(files) for group in range(file.row_groups)]
        for group, batch in zip(groups, Scan.of(self.root, files, columns=()), strict=True):
            whole = batch.whole
            if not whole.all():
                stats.add(partial := batch.filter(~whole))
                for eps_id, length in zip(partial.ids, partial.lengths.tolist(), strict=True):
                    waiting.setdefault(eps_id, []).append((group, length))
                for eps_id in dict.fromkeys(partial.ids):
                    if eps_id not in stats.pieces:
                        add_pieced(eps_id)
            division.add_whole(group, np.flatnonzero(whole), batch.lengths[whole])
        for eps_id in list(waiting) if options.writer.holds_open_episodes else ():
            add_pieced(eps_id)
        return division.shards, stats.pieces

    def _steps_per_shard(self, options: ExportOptions) -> int:
        if not issubclass(options.writer, ShardedWriter):
            return sys.maxsize
        # The size in memory, since stored bytes say little of the work or of another format's size.
        (sample,) = Scan(self.root, [SelectedFile(self.state.files[0], groups=[0])], self.schema)
        fitting = max(1, options.writing.max_file_size * sample.num_steps // sample.nbytes)
        return min(fitting, options.writing.max_rows_per_file or fitting)

    def batches(self, shards: Iterable[ShardRows], columns: Collection[str]) -> Iterator[Episodes]:
        for shard in shards:
            yield from shard.batches(self.root, self.schema, columns)

    def media(self, shards: Sequence[ShardRows]) -> dict[str, MediaSurvey]:
        """What the frames of each image leaf came in. None is decoded."""
        surveys = {leaf: MediaSurvey(leaf.space) for leaf in image_leaves(self.schema.spec)}
        # Shards that follow each other share a file, whose footer can be large.
        by_file: dict[int, list[tuple[ShardRows, pa.StringArray, int]]] = {}
        for shard in shards:
            pieced = pa.array(shard.pieced, pa.string())
            for file, group in sorted(shard.groups):
                by_file.setdefault(file, []).append((shard, pieced, group))
        for file, parts in by_file.items():
            if all(survey.is_settled for survey in surveys.values()):
                break
            with open_committed(self.root, self.state.files[file]) as data:
                for shard, pieced, group in parts:
                    if not (unsettled := [leaf for leaf, each in surveys.items() if not each.is_settled]):
                        break
                    keep = shard.keeps((file, group), outline := data.read(group, ()), pieced)
                    for leaf in unsettled:
                        surveys[leaf].add(outline, keep, [data.images(group, path) for path in leaf.paths])
        return {".".join(leaf.path): survey for leaf, survey in surveys.items()}

    def contents(self, shards: Sequence[ShardRows]) -> ExportContents:
        optional = [name for name in self.schema.fields.names if name not in STEP_COLUMNS]
        gaps: set[str] = set()
        for batch in self.batches(shards, optional) if optional else ():
            gaps.update(name for name in optional if lacks_value(batch.steps[name]).any())
        origins = [json.loads(origin) for origin in self.state.origins]
        # Files written after the first imported rows take over their mark, so there the log must tell.
        received = (
            not self.schema.spec.actions_as_logged
            or _has_recording(origins)
            or _has_other_format(self.state.sources.values())
            or any(described(self.root, file).has_received_actions for file in self.state.files)
        )
        stored = sum((file.totals for file in self.state.files), Totals())
        return ExportContents(self.schema, gaps, origins, received, stored)


def numbered(shards: Sequence[ShardRows]) -> Iterator[Shard]:
    """Each shard's place in the export."""
    episodes = steps = 0
    for index, rows in enumerate(shards):
        yield Shard(index, len(shards), episodes, steps, rows.episodes, rows.steps)
        episodes, steps = episodes + rows.episodes, steps + rows.steps


def _has_recording(origins: Iterable[Json]) -> bool:
    """Every recorder names its environment. A conversion lists the origins of the datasets that it read."""
    return any("env" in origin or _has_recording(origin.get("from", ())) for origin in origins)


def _has_other_format(sources: Iterable[Json]) -> bool:
    """Whether marked rows lie beside those of a format that never marks any. A dataset may be either kind."""
    formats = {source["format"] for source in sources if source.get("fingerprint")}  # Not the skipped ones.
    return len(formats) > 1 and any(
        name not in format_names() or not format_class(name).marks_actions for name in formats
    )
