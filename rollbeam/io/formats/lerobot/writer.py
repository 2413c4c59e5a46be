"""The `lerobot` format's writer: a data file and any videos for each shard, and then the metadata."""

import contextlib
import io
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollbeam.episodes.batch import BATCH_BYTES, Ending, Episodes
from rollbeam.episodes.columns import decode, is_known, same_bytes, with_nulls
from rollbeam.episodes.media import Media
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import Tensor, leaf_spaces
from rollbeam.errors import DataError, UsageError, option, require
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.export.media import image_files
from rollbeam.io.export.writer import ExportContents, ExportFiles, ExportOptions, ShardedWriter, lacks_value
from rollbeam.io.formats.lerobot.annotation import NO_TASK, split_leaves
from rollbeam.io.formats.lerobot.cells import (
    frame_shape,
    from_text,
    is_channels_first,
    looks_like_image,
    to_frames,
    to_text,
)
from rollbeam.io.formats.lerobot.copying import VideoCopier
from rollbeam.io.formats.lerobot.encoding import VideoWriter
from rollbeam.io.formats.lerobot.features import ExportLayout, Stored, WriterOptions, plan_export
from rollbeam.io.formats.lerobot.layout import (
    DONE,
    EPISODE,
    FRAME,
    INDEX,
    NUMBERING,
    TASK_INDEX,
    TERMINATED,
    TIMESTAMP,
    TRUNCATED,
)
from rollbeam.io.formats.lerobot.metadata import DATA_PATH, EPS_ID, INFO, VIDEO_PATH
from rollbeam.io.formats.lerobot.statistics import STATISTICS, FeatureStatistics, Summary
from rollbeam.io.sources.contract import typed_options
from rollbeam.io.storage.location import Location

_FILES_PER_CHUNK = 1000
# An episode's statistics can be a hundred times the size of a short episode.
_EPISODES_AT_ONCE = 4096
# LeRobot reads the tasks with pandas, and takes their texts from the index.
_TASKS_AS_INDEX = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, kind, dtype in ((TASK_INDEX, "int64", "int64"), ("task", "unicode", "object"))
    ],
}


class _Receipt(NamedTuple):
    """A shard's rows of meta/episodes, and its features' packed summaries."""

    episodes: Location
    summaries: Location


class LeRobotWriter(ShardedWriter):
    """Writes LeRobot's format v3.0."""

    Options = WriterOptions
    holds_unknown_rewards = True
    reuses_media = surveys_media = True

    def __init__(self, options: ExportOptions, contents: ExportContents, output: ExportFiles) -> None:
        super().__init__(options, contents, output)
        self._layout: ExportLayout = contents.shared
        self._place = dict(
            zip(("chunk_index", "file_index"), divmod(contents.shard.index, _FILES_PER_CHUNK), strict=True)
        )
        self._tasks = pa.array(self._layout.tasks, pa.string())
        self._statistics = {
            key: FeatureStatistics()
            for key, each in self._layout.features.items()
            if _has_statistics(key, each)
        }
        self._open = contextlib.ExitStack()
        self._tables: dict[str, tuple[str, pq.ParquetWriter]] = {}
        self._videos: dict[str, VideoWriter | VideoCopier] = {}
        self._waiting: Episodes | None = None
        self._episodes = self._steps = 0
        self._open_tasks = np.zeros(0, np.int64)  # Those of the episode that goes on in the next batch.

    @classmethod
    def check_spec(cls, spec: Spec) -> None:
        if not leaf_spaces(spec.action):
            raise UsageError("LeRobot needs actions, and these are empty", "Export to jsonl instead.")
        for name, space in spec.spaces.items():
            for _, leaf in leaf_spaces(space):
                if isinstance(leaf, Tensor) and np.dtype(leaf.dtype).itemsize > 8:
                    raise UsageError(
                        f"{name} holds {leaf.dtype}, which LeRobot cannot",
                        f"Cast it to float64 with {option('transform')} on convert.",
                    )
                if looks_like_image(leaf):
                    require("PIL.Image", extra="formats", purpose="Exporting images to LeRobot")

    @classmethod
    def check_options(cls, options: ExportOptions, spec: Spec) -> None:
        own = typed_options(WriterOptions, options.format_options)
        own.rate(spec)
        if own.video_codec:
            require("av", extra="formats", purpose="Writing video")

    @classmethod
    def check_rows(cls, batch: Episodes) -> None:
        for name in ("obs", "actions"):
            if (lacking := np.logical_or.reduceat(lacks_value(batch.steps[name]), batch.offsets[:-1])).any():
                raise cls._refusal(batch, lacking, f"it has unknown {name}", "Export to jsonl instead.")

    @classmethod
    def survey(
        cls,
        options: ExportOptions,
        contents: ExportContents,
        scan: Callable[[Collection[str]], Iterator[Episodes]],
    ) -> ExportLayout:
        return plan_export(typed_options(WriterOptions, options.format_options), contents, scan)

    @classmethod
    def advice(cls, summary: Json) -> list[str]:
        if not Location.of(summary["destination"]).is_local:
            return []
        return [
            f"Load it in LeRobot, at {summary['fps']:g} frames a second, with:",
            f"  LeRobotDataset('local/export', root={summary['destination']!r})",
        ]

    def write(self, batch: Episodes) -> None:
        for start in range(0, len(batch), _EPISODES_AT_ONCE):
            # A batch waits for the next, whose first observation its last new_obs may repeat.
            following = batch.slice(start, min(len(batch), start + _EPISODES_AT_ONCE))
            if self._waiting is not None:
                self._write(self._waiting, following)
            self._waiting = following

    def _write(self, batch: Episodes, following: Episodes | None) -> None:
        ended, made = batch.endings != Ending.OPEN, self._made(batch)
        leaves = {name: split_leaves(batch.steps[name], batch.spec.space(name)) for name in batch.columns}
        finals = self._finals(batch, following)
        columns, statistics, shown = {}, {}, {}
        for key, stored in self._layout.features.items():
            if stored.kind == "final":
                columns[key] = to_text(finals[stored.leaf], stored.space)
                continue
            column = pa.array(made[key]) if stored.column is None else leaves[stored.column][stored.leaf]
            if stored.kind == "encoded":
                columns[key] = to_text(column, stored.space if stored.arrow is None else stored.arrow)
            elif stored.kind == "language":
                columns[key] = from_text(column, stored.arrow)
            elif not isinstance(stored.space, Tensor):
                columns[key] = column
            else:
                values = decode(column, stored.space).astype(stored.space.dtype, copy=False)
                if stored.kind == "numbers":
                    values = values.reshape(len(values), *stored.declared["shape"])
                    columns[key] = _lists(values)
                elif stored.kind == "image":
                    columns[key], values = _images(values, batch.media), to_frames(values)
                else:
                    shown[key] = self._film(key, stored, values, batch)
                if key in self._statistics:
                    with np.errstate(all="ignore"):  # Infinite values give what they give in numpy.
                        statistics[key] = self._statistics[key].add(values, batch.offsets, batch.whole, ended)
        self._append("data", pa.table(columns))
        tasks = self._tasks_of_episodes(batch, made[TASK_INDEX], ended)
        if ended.any():
            self._append("episodes", self._listing(batch, ended, tasks, statistics, shown))
        self._episodes, self._steps = self._episodes + int(ended.sum()), self._steps + batch.num_steps

    def _made(self, batch: Episodes) -> dict[str, Array]:
        """The values of LeRobot's own features."""
        shard, t, name = self.contents.shard, batch.t, self._layout.task_column
        texts = batch.steps[name].fill_null(NO_TASK) if name else pa.repeat(NO_TASK, batch.num_steps)
        flags = np.zeros((3, batch.num_steps), bool)
        flags[:, batch.offsets[1:] - 1] = batch.endings != Ending.OPEN, batch.terminated, batch.truncated
        return dict(zip((DONE, TERMINATED, TRUNCATED), flags, strict=True)) | {
            TIMESTAMP: (t / self._layout.fps).astype(np.float32),
            FRAME: t,
            EPISODE: shard.first_episode + self._episodes + np.repeat(np.arange(len(batch)), batch.lengths),
            INDEX: shard.first_step + self._steps + np.arange(batch.num_steps),
            TASK_INDEX: pc.index_in(texts, self._tasks).to_numpy().astype(np.int64),
        }

    def _finals(self, batch: Episodes, following: Episodes | None) -> list[pa.Array]:
        """The leaves of `new_obs`, null where the next frame has the same."""
        if self.format_options.final_observations is False:
            return []
        space, obs = batch.spec.observation, batch.steps["obs"]
        goes_on = np.ones(batch.num_steps, bool)
        goes_on[batch.offsets[1:][batch.endings != Ending.OPEN] - 1] = False
        after = obs[:1] if following is None else following.steps["obs"][:1]
        leaves = (split_leaves(column, space) for column in (batch.steps["new_obs"], obs, after))
        finals = []
        for (_, leaf), new, old, last in zip(leaf_spaces(space), *leaves, strict=True):
            same = np.append(same_bytes(new[:-1], old[1:], leaf), same_bytes(new[-1:], last, leaf))
            finals.append(with_nulls(new, same & goes_on))
        has_room = any(each.kind == "final" for each in self._layout.features.values())
        if not has_room and any(is_known(each).any() for each in finals):
            raise DataError(
                "some new_obs differ from the next frame, though the rows came from LeRobot",
                f"Keep them with {option('format_options', {'final_observations': 'true'})}.",
            )
        return finals

    def _tasks_of_episodes(self, batch: Episodes, numbers: Array, ended: Array) -> pa.Array:
        """The texts of each episode that ends in the batch."""
        count = len(self._tasks)
        pairs = np.repeat(np.arange(len(batch)), batch.lengths) * count + numbers
        pieces, tasks = np.divmod(np.unique(np.append(pairs, self._open_tasks)), count)
        offsets = np.searchsorted(pieces, np.arange(ended.sum() + 1))
        self._open_tasks = tasks[offsets[-1] :]
        return pa.ListArray.from_arrays(offsets.astype(np.int32), self._tasks.take(tasks[: offsets[-1]]))

    def _listing(
        self,
        batch: Episodes,
        ended: Array,
        tasks: pa.Array,
        statistics: Mapping[str, Array],
        shown: Mapping[str, Array],
    ) -> pa.Table:
        """The rows of meta/episodes for the episodes that end in the batch.

        `shown` has, for each video, the number of each row's frame.
        """
        shard, fps = self.contents.shard, self._layout.fps
        lengths, stops = (batch.first_t + batch.lengths)[ended], self._steps + batch.offsets[1:][ended]
        place = {name: np.full(len(lengths), number) for name, number in self._place.items()}
        columns = {
            EPISODE: shard.first_episode + self._episodes + np.arange(len(lengths)),
            "tasks": tasks,
            "length": lengths,
            **{f"data/{name}": numbers for name, numbers in place.items()},
            "dataset_from_index": shard.first_step + stops - lengths,
            "dataset_to_index": shard.first_step + stops,
        }
        for key, numbers in shown.items():
            ends = numbers[batch.offsets[1:][ended] - 1] + 1
            clip = place | {"from_timestamp": (ends - lengths) / fps, "to_timestamp": ends / fps}
            columns |= {f"videos/{key}/{name}": values for name, values in clip.items()}
        for key, found in statistics.items():
            named = _named(np.moveaxis(found, -1, 1), self._layout.features[key]) | {
                "count": lengths[:, None]
            }
            columns |= {f"stats/{key}/{name}": _nested(values) for name, values in named.items()}
        columns |= {f"meta/episodes/{name}": np.zeros(len(lengths), np.int64) for name in place}
        return pa.table(columns | {EPS_ID: batch.id_column.filter(ended)})

    def _append(self, name: str, table: pa.Table) -> None:
        if name not in self._tables:
            path = self.output.new_path()
            indexed = [key for key in NUMBERING if key in table.schema.names]
            writer = pq.ParquetWriter(
                path, table.schema, compression="zstd", use_dictionary=False, write_statistics=indexed
            )
            self._tables[name] = path, self._open.enter_context(writer)
        self._tables[name][1].write_table(table)

    def _film(self, key: str, stored: Stored, frames: Array, batch: Episodes) -> Array:
        """Add the batch's frames to a camera's video. Returns their numbers in it."""
        if key not in self._videos:
            path, layout = self.output.new_path(), self._layout
            if stored.source is not None:
                self._videos[key] = VideoCopier(path, stored.source, stored.path, layout.fps)
            elif layout.encoding and isinstance(stored.space, Tensor):
                self._videos[key] = VideoWriter(path, layout.encoding, stored.space)
            self._open.callback(self._videos[key].close)
        if isinstance(video := self._videos[key], VideoCopier):
            return video.write(frames, batch)
        video.write(frames)
        return self._steps + np.arange(len(frames))

    def finish(self) -> Any:
        if self._waiting is None:
            return None
        self._write(self._waiting, None)
        for video in self._videos.values():
            video.finish()
        self._open.close()
        self.output.add_data(self._tables["data"][0], DATA_PATH.format(**self._place))
        for key, video in self._videos.items():
            self.output.add_data(video.path, VIDEO_PATH.format(video_key=key, **self._place))
        with open(path := self.output.new_path(), "wb") as file, np.errstate(all="ignore"):
            for each in self._statistics.values():
                np.save(file, each.total.take().packed())
        return _Receipt(self.output.set_aside(self._tables["episodes"][0]), self.output.set_aside(path))

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Only after a failure is anything still open.
            self._open.close()

    def combine(self, receipts: Sequence[_Receipt]) -> Json:
        layout, whole = self._layout, self.contents.shard
        self._join_listings([receipt.episodes for receipt in receipts])
        with np.errstate(all="ignore"):
            statistics = self._statistics_of([receipt.summaries for receipt in receipts])
        self.open("meta/stats.json").write(json.dumps(statistics, indent=4).encode())
        tasks = {TASK_INDEX: np.arange(len(self._tasks)), "task": self._tasks}
        metadata = {"pandas": json.dumps(_TASKS_AS_INDEX)}
        pq.write_table(pa.table(tasks, metadata=metadata), self.open("meta/tasks.parquet"))
        is_filmed = any(each.kind == "video" for each in layout.features.values())
        info = {
            "codebase_version": "v3.0",
            "robot_type": layout.robot_type,
            "fps": layout.fps,
            "total_episodes": whole.episodes,
            "total_frames": whole.steps,
            "total_tasks": len(self._tasks),
            "chunks_size": _FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,  # LeRobot's defaults, for the files that it adds.
            "video_files_size_in_mb": 200,
            "splits": {"train": f"0:{whole.episodes}"},
            "data_path": DATA_PATH,
            "video_path": VIDEO_PATH if is_filmed else None,
            "features": {key: each.declared for key, each in layout.features.items()},
        }
        self.open(INFO).write(json.dumps(info, indent=4).encode())
        for warning in layout.warnings:
            self.warn(warning)
        return {"fps": layout.fps}

    def _join_listings(self, listings: Sequence[Location]) -> None:
        """Into one file, since LeRobot misnumbers several when it merges datasets."""
        held: list[pa.Table] = []
        for listing in listings:
            with listing.open() as opened:
                file = pq.ParquetFile(opened, pre_buffer=False)
                for group in range(file.num_row_groups):
                    if sum(table.get_total_buffer_size() for table in held) > BATCH_BYTES or len(held) > 256:
                        self._append("episodes", pa.concat_tables(held))
                        held = []
                    held.append(file.read_row_group(group, use_threads=False))
        self._append("episodes", pa.concat_tables(held))
        self._open.close()
        self.output.add_data(self._tables["episodes"][0], "meta/episodes/chunk-000/file-000.parquet")

    def _statistics_of(self, summaries: Sequence[Location]) -> Json:
        for place in summaries:
            packed = io.BytesIO(place.read_bytes())
            for each in self._statistics.values():
                each.total.add(Summary.unpacked(np.load(packed)))
        statistics = {}
        for key, each in self._statistics.items():
            named = _named(each.total.take().statistics(), self._layout.features[key])
            statistics[key] = {name: values.tolist() for name, values in named.items()}
            statistics[key]["count"] = [self.contents.shard.steps]
        return statistics


def _has_statistics(key: str, stored: Stored) -> bool:
    """LeRobot refuses to merge statistics that have "image" in their key, but no grey or RGB channels."""
    if stored.kind in ("image", "video") and isinstance(stored.space, Tensor):
        return "image" not in key or frame_shape(stored.space.shape)[2] in (1, 3)
    return stored.kind == "numbers" and "image" not in key


def _named(statistics: Array, stored: Stored) -> dict[str, Array]:
    """From an array of [STATISTICS, ..., elements]. An image's are for tensors as LeRobot loads them."""
    if stored.kind != "numbers" and isinstance(stored.space, Tensor):
        statistics = statistics[..., None, None] / (255 if stored.space.dtype == "uint8" else 1)
    return dict(zip(STATISTICS, statistics, strict=True))


def _nested(values: Array) -> pa.Array:
    """A row for each of `values`, in lists as deep as it has further axes."""
    column = pa.array(values.reshape(-1))
    for size in reversed(values.shape[1:]):
        column = pa.ListArray.from_arrays(np.arange(0, len(column) + 1, size, dtype=np.int32), column)
    return column


def _lists(values: Array) -> pa.Array:
    """Numbers as Hugging Face's `datasets` stores a feature of their shape."""
    if values.ndim > 2:
        return _nested(values)
    flat = pa.array(values.reshape(-1))
    return flat if values.shape[1] == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])


def _images(images: Array, media: Media) -> pa.Array:
    first = is_channels_first(images.shape[1:])
    files = image_files(images if first else to_frames(images), media, channels_first=first)
    cells = pa.array(files, pa.binary())
    return pa.StructArray.from_arrays([cells, pa.nulls(len(cells), pa.string())], ["bytes", "path"])
