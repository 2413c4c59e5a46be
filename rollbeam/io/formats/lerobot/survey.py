"""Looking a data file over: its columns, episodes, videos and fingerprint."""

import contextlib
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.parquet as pq

from rollbeam.episodes.batch import BATCH_BYTES
from rollbeam.episodes.spaces import Tensor
from rollbeam.errors import DataError, option
from rollbeam.io.formats.contract import CutShort, Part, Survey, content_hash, located
from rollbeam.io.formats.lerobot.columns import FeatureColumn, describe_column
from rollbeam.io.formats.lerobot.episode_table import EpisodeTable, scan
from rollbeam.io.formats.lerobot.layout import LeRobotLayout, lay_out
from rollbeam.io.formats.lerobot.metadata import Clip, LeRobotFile
from rollbeam.io.formats.lerobot.rows import RowCursor
from rollbeam.io.formats.lerobot.video import Video, missing_video
from rollbeam.io.formats.names import some
from rollbeam.io.formats.options import ReadOptions
from rollbeam.io.formats.parquet_files import open_parquet
from rollbeam.io.limits import MAX_CELL_BYTES, check_size

_SAMPLE_ROWS = 16


@dataclass(frozen=True)
class DataFileSurvey:
    """The survey of one data file.

    `clips` is by episode number and camera. `stored_row_bytes` and `group_bytes` are Parquet's.
    """

    layout: LeRobotLayout
    table: EpisodeTable
    clips: Mapping[int, Mapping[str, Clip]]
    tasks: Mapping[int, str]
    fps: float
    stored_row_bytes: int
    group_bytes: int
    warnings: tuple[str, ...]

    @property
    def row_bytes(self) -> int:
        return self.layout.row_bytes + self.stored_row_bytes

    def covering(self, start: int, stop: int) -> "DataFileSurvey":
        table = self.table.covering(start, stop)
        clips = {number: self.clips[number] for number in table.numbers.tolist() if number in self.clips}
        return replace(self, table=table, clips=clips, warnings=())


def survey_file(part: Part, tasks: Mapping[int, str], options: ReadOptions) -> Survey:
    """Survey one data file. The survey's detail is the `DataFileSurvey`, or None for a file without rows."""
    data: LeRobotFile = part.detail
    warnings = list(data.dataset.warnings)
    # The name keeps two identical files of one dataset apart, and is the same in any copy of it.
    digest = hashlib.sha256(f"{data.name!a} {content_hash(part.files[:1])}".encode())
    with open_parquet(part.location) as file:
        if file.metadata.num_rows <= 0:
            return Survey(part, digest.hexdigest())
        with located(part.location):
            stored_row_bytes, group_bytes = _stored_sizes(file.metadata)
            columns = _columns(file, data, stored_row_bytes, warnings.append)
            unread = [name for name, each in data.dataset.features.items() if each.dtype == "video"]
            layout = lay_out(
                columns, [name for name in unread if name not in columns], options, warnings.append
            )
            table, used = scan(file, columns, layout, warnings.append)
    if data.number is not None and len(table.numbers) == 1:  # The name, not the column, places the videos.
        problems = dict.fromkeys([data.number], *table.problems.values()) if table.problems else {}
        table = replace(table, numbers=np.array([data.number]), problems=problems)
    _compare_lengths(table, data, warnings.append)
    if used - tasks.keys():
        warnings.append("some task numbers have no text in the metadata, so their task is null.")
    texts = {number: tasks[number] for number in sorted(used & tasks.keys())}
    digest.update(ascii(texts).encode())
    contents = DataFileSurvey(layout, table, {}, texts, data.dataset.fps, stored_row_bytes, group_bytes, ())
    if layout.cameras:
        contents = _with_videos(contents, part, options, digest.update, warnings.append)
    check_size(contents.row_bytes, MAX_CELL_BYTES, f"{part.location}: one row")
    return Survey(part, digest.hexdigest(), replace(contents, warnings=tuple(dict.fromkeys(warnings))))


def _stored_sizes(metadata: pq.FileMetaData) -> tuple[int, int]:
    """The bytes in memory of a row and of the largest row group. Repeated values are far smaller on disk."""
    row_bytes, group_bytes = 1, 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        chunks = map(group.column, range(group.num_columns))
        size = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
        row_bytes, group_bytes = max(row_bytes, size // max(1, group.num_rows)), max(group_bytes, size)
    check_size(row_bytes, MAX_CELL_BYTES, "one row")
    return row_bytes, group_bytes


def _columns(
    file: pq.ParquetFile, data: LeRobotFile, row_bytes: int, warn: Callable[[str], None]
) -> dict[str, FeatureColumn]:
    features = data.dataset.features
    videos = {name for name, feature in features.items() if feature.dtype == "video"}
    names = [
        name for name in file.schema_arrow.names if name not in videos and not name.startswith("__index")
    ]
    rows = max(1, min(_SAMPLE_ROWS, file.metadata.num_rows, BATCH_BYTES // row_bytes))
    sample = RowCursor(file, names, rows).take(0, rows)
    columns = {name: describe_column(name, sample[name], features.get(name), warn) for name in names}
    if absent := [name for name in features if name not in columns and name not in videos]:
        warn(f"declared, but not in the data files: {some(absent)}.")
    # Only the videos themselves can say what size their frames are.
    return columns | dict.fromkeys(data.dataset.cameras, FeatureColumn("video", Tensor("uint8", (0, 0, 3))))


def _compare_lengths(table: EpisodeTable, data: LeRobotFile, warn: Callable[[str], None]) -> None:
    lengths = dict(zip(table.numbers.tolist(), np.diff(table.offsets).tolist(), strict=True))
    if any(each.length not in (None, lengths.get(number)) for number, each in data.episodes.items()):
        warn("some episodes do not have the length that the metadata lists. They were read as stored.")


def _with_videos(
    contents: DataFileSurvey,
    part: Part,
    options: ReadOptions,
    fingerprint: Callable[[bytes], None],
    warn: Callable[[str], None],
) -> DataFileSurvey:
    """Open each video once. A bad one costs its episodes, or the file if that leaves none.

    A file that is left out whole is tried again when its videos arrive.
    """
    data: LeRobotFile = part.detail
    columns, problems = dict(contents.layout.columns), dict(contents.table.problems)
    spaces: dict[str, Tensor] = {}
    opened: set[str] = set()
    errors: dict[str, DataError] = {}
    clips, first_error = {}, None
    for number in contents.table.numbers.tolist():
        try:
            if number not in data.episodes:
                cause = data.unfinished or f"Restore the list in meta/, or pass {option('videos', False)}."
                kind = CutShort if data.unfinished else DataError
                raise kind("the metadata does not say where its videos are", cause)
            for camera in contents.layout.cameras:
                clip = data.episodes[number].clips[camera]
                if clip.entry is None:
                    raise missing_video(data.dataset.folder, clip)
                if clip.name not in opened:
                    opened.add(clip.name)
                    try:
                        with contextlib.closing(Video(clip.entry)) as video:
                            fingerprint(video.key_frame(clip.start))
                            spaces.setdefault(camera, video.space)
                    except DataError as error:
                        errors[clip.name] = error
                if clip.name in errors:
                    raise errors[clip.name].with_traceback(None)
            clips[number] = data.episodes[number].clips
        except DataError as error:
            problems[number] = error
            first_error = first_error or type(error)(error, place=f"{part.location}, episode {number}")
    if first_error and (options.on_error == "fail" or not clips):
        raise first_error
    for camera, space in spaces.items():
        columns[camera] = FeatureColumn("video", space)
        if (data.dataset.features[camera].shape or ())[:2] != space.shape[:2]:
            warn(f"{camera} has frames of shape {list(space.shape)}, not as declared, and was read so.")
    layout, table = replace(contents.layout, columns=columns), replace(contents.table, problems=problems)
    return replace(contents, layout=layout, table=table, clips=clips)
