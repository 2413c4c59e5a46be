"""Surveying a LeRobot data file: its columns, episodes, videos and fingerprint."""

import contextlib
import hashlib
import importlib.util
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow.parquet as pq

from rollbeam.episodes.batch import BATCH_BYTES
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Tensor
from rollbeam.errors import DataError, mapped, option
from rollbeam.io.dataset.metadata import Json, text_digest
from rollbeam.io.formats.lerobot.annotation import NO_TASK
from rollbeam.io.formats.lerobot.attributes import attributes_of
from rollbeam.io.formats.lerobot.clips import Clip
from rollbeam.io.formats.lerobot.columns import (
    FeatureColumn,
    RowCursor,
    as_numbers,
    converted,
    describe_column,
)
from rollbeam.io.formats.lerobot.layout import (
    DONE,
    EPISODE,
    FRAME,
    TASK_INDEX,
    TERMINATED,
    TRUNCATED,
    LeRobotLayout,
    globs_in,
    lay_out,
)
from rollbeam.io.formats.lerobot.metadata import EpisodeMetadata, LeRobotDataset, LeRobotFile
from rollbeam.io.formats.lerobot.video import Video, missing_video
from rollbeam.io.formats.parquet_files import open_parquet
from rollbeam.io.limits import MAX_CELL_BYTES, check_size
from rollbeam.io.sources.contract import CutShort, Part, ReadOptions, Survey, content_hash, located, some

_SCAN_ROWS = 1 << 16
_SAMPLE_ROWS = 16
# Only the videos themselves can say what size their frames are.
_CAMERA = FeatureColumn("video", Tensor("uint8", (0, 0, 3)))


@dataclass(frozen=True)
class EpisodeTable:
    """Where a data file's episodes lie. Episode `numbers[i]` is rows `offsets[i]:offsets[i + 1]`.

    If it is `padded`, its last row only carries the final observation. `problems` is by episode number.
    """

    numbers: Array
    offsets: Array
    padded: Array
    problems: Mapping[int, DataError]

    def at(self, row: int) -> int:
        return int(np.searchsorted(self.offsets, row, "right")) - 1

    def covering(self, start: int, stop: int) -> "EpisodeTable":
        first, last = self.at(start), self.at(stop - 1) + 1
        numbers = self.numbers[first:last]
        problems = {number: self.problems[number] for number in self.problems.keys() & numbers.tolist()}
        return EpisodeTable(numbers, self.offsets[first : last + 1], self.padded[first:last], problems)


def scan(
    file: pq.ParquetFile,
    columns: Mapping[str, FeatureColumn],
    layout: LeRobotLayout,
    warn: Callable[[str], None],
) -> tuple[EpisodeTable, set[int]]:
    """Find a data file's episodes, and the task numbers that they use. The file has at least one row."""
    if EPISODE not in columns or not columns[EPISODE].is_number:
        raise DataError(f"there is no column {EPISODE} with a number in each row", "Check data_path.")
    wanted = (EPISODE, FRAME, DONE, TERMINATED, TRUNCATED, TASK_INDEX)
    names = [name for name in wanted if name in columns and columns[name].is_number]
    cursor, rows = RowCursor(file, names, _SCAN_ROWS), file.metadata.num_rows
    starts, numbers, backwards, repeats, tasks = [], [], [], [], set[int]()
    flagged, uneven, before = 0, 0, dict.fromkeys(wanted, np.nan)
    for start in range(0, rows, _SCAN_ROWS):
        stop = min(rows, start + _SCAN_ROWS)
        read = {
            name: as_numbers(converted(name, stored, columns[name], True, []))
            for name, stored in cursor.take(start, stop).items()
        }
        # Each array starts with the row before the range.
        values = {
            name: np.append(before[name], read.get(name, np.full(stop - start, np.nan))) for name in wanted
        }
        before = {name: values[name][-1] for name in wanted}
        episode = values[EPISODE]
        if not (whole := _is_whole(episode[1:])).all():
            raise DataError(f"row {start + np.argmin(whole)} has no whole {EPISODE}", "Repair the row.")
        same = episode[1:] == episode[:-1]
        with np.errstate(invalid="ignore"):
            advance = np.diff(values[FRAME])
        ended = (values[DONE] > 0) | (values[TERMINATED] > 0) | (values[TRUNCATED] > 0)
        starts.append(start + np.flatnonzero(~same))
        numbers.append(episode[1:][~same].astype(np.int64))
        backwards.append(start + np.flatnonzero(same & (advance < 0)))
        repeats.append(start + np.flatnonzero(same & (advance == 0) & ended[:-1] & ended[1:]))
        flagged += int((same & ended[:-1]).sum())
        uneven += int((same & (advance != 1) & (advance >= 0)).sum())
        task = values[TASK_INDEX]
        tasks.update(np.unique(task[_is_whole(task)]).astype(np.int64).tolist())
    offsets = np.append(np.concatenate(starts), rows)
    padded = _padded(file, layout, offsets, np.concatenate(repeats))
    table = EpisodeTable(np.concatenate(numbers), offsets, padded, {})
    if padded.any():
        warn("last frames that repeat the step before were read as final observations, and are not rows.")
    if flagged > padded.sum():
        warn("an end flag is set before the last frame of some episodes. Each was kept as one episode.")
    if uneven > padded.sum():
        warn(f"{FRAME} skips or repeats in some episodes. new_obs is the next stored frame all the same.")
    problems = _out_of_order(table, np.concatenate(backwards))
    return EpisodeTable(table.numbers, offsets, padded, problems), tasks


def _is_whole(values: Array) -> Array:
    return np.asarray((np.abs(values) < 2**53) & (values == np.floor(values)))


def _padded(file: pq.ParquetFile, layout: LeRobotLayout, offsets: Array, repeats: Array) -> Array:
    """LeRobot's evaluation script adds a frame with the final observation, and copies the rest into it."""
    padded = np.isin(offsets[1:] - 1, repeats)
    names = layout.features("actions", "rewards")
    names = [name for name in names if isinstance(layout.columns[name].space, Tensor)]
    cursor = RowCursor(file, [name for name in names if name not in layout.cameras], 1024)
    for episode in np.flatnonzero(padded):
        pairs = cursor.take(int(offsets[episode + 1]) - 2, int(offsets[episode + 1]))
        padded[episode] = all(pair[:1].equals(pair[1:]) for pair in pairs.values())
    return padded


def _out_of_order(table: EpisodeTable, backwards: Array) -> dict[int, DataError]:
    remedy = f"Sort the file by {EPISODE} and {FRAME}."
    episodes, firsts = np.unique(np.searchsorted(table.offsets, backwards, "right") - 1, return_index=True)
    problems = {
        number: DataError(f"{FRAME} goes backwards at row {row}", remedy)
        for number, row in zip(table.numbers[episodes].tolist(), backwards[firsts].tolist(), strict=True)
    }
    numbers, counts = np.unique(table.numbers, return_counts=True)
    return problems | dict.fromkeys(
        numbers[counts > 1].tolist(), DataError("its rows are not together", remedy)
    )


@dataclass(frozen=True)
class DataFileSurvey:
    """The survey of one data file.

    `clips` is by episode number and camera, and `ids` has those that an export kept.
    `stored_row_bytes` and `group_bytes` are Parquet's. `marks` has what a batch's spec says besides spaces.
    `elsewhere` has the episodes that the metadata lists under this file, but which are not in it.
    """

    layout: LeRobotLayout
    table: EpisodeTable
    clips: Mapping[int, Mapping[str, Clip]]
    tasks: Mapping[int, str]
    fps: float
    stored_row_bytes: int
    group_bytes: int
    ids: Mapping[int, str]
    marks: Json = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    elsewhere: frozenset[int] = frozenset()

    @property
    def row_bytes(self) -> int:
        return self.layout.row_bytes + self.stored_row_bytes

    def covering(self, start: int, stop: int) -> "DataFileSurvey":
        table = self.table.covering(start, stop)
        clips = {number: self.clips[number] for number in table.numbers.tolist() if number in self.clips}
        ids = {number: self.ids[number] for number in table.numbers.tolist() if number in self.ids}
        return replace(self, table=table, clips=clips, ids=ids, warnings=(), elsewhere=frozenset())


def survey_file(
    part: Part,
    tasks: Mapping[int, str],
    options: ReadOptions,
    all_episodes: Callable[[LeRobotDataset, bool], Mapping[int, EpisodeMetadata]],
) -> Survey:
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
            unread = [name for name in unread if name not in columns]
            _check_not_mapped(data.dataset.absent, options)
            layout = lay_out(columns, unread, data.dataset.note, options, warnings.append)
            table, used = scan(file, columns, layout, warnings.append)
    if data.number is not None and len(table.numbers) == 1:  # The name, not the column, places the videos.
        problems = dict.fromkeys([data.number], *table.problems.values()) if table.problems else {}
        table = replace(table, numbers=np.array([data.number]), problems=problems)
    lengths = dict(zip(table.numbers.tolist(), np.diff(table.offsets).tolist(), strict=True))
    elsewhere = frozenset(data.episodes.keys() - lengths.keys())
    if data.number is None and lengths.keys() - data.episodes.keys():
        # LeRobot's upgrade from v2.1 listed each file's first episode under the file before.
        listed = all_episodes(data.dataset, False)
        data = replace(data, episodes={number: listed[number] for number in lengths if number in listed})
    if any(data.episodes[n].length not in (None, lengths[n]) for n in lengths.keys() & data.episodes.keys()):
        warnings.append(
            "some episodes do not have the length that the metadata lists. They were read as stored."
        )
    if used - tasks.keys():
        warnings.append("some task numbers have no text in the metadata, so their task is null.")
    texts = {number: tasks[number] for number in sorted(used & tasks.keys())}
    digest.update(ascii(texts).encode())
    ids = {
        n: eps_id for n in lengths if n in data.episodes and (eps_id := data.episodes[n].eps_id) is not None
    }
    digest.update(ascii(ids).encode() if ids else b"")
    ids = ids if options.id_scope == "source" else {}
    note = data.dataset.note
    if note and note.task is None and ("task" in note.columns or set(texts.values()) <= {NO_TASK}):
        # The export made up its tasks, or stored them in a feature too.
        groups = {name: group for name, group in layout.groups.items() if name != layout.task_column}
        layout = replace(layout, groups=groups)
    contents = DataFileSurvey(layout, table, {}, texts, data.dataset.fps, stored_row_bytes, group_bytes, ids)
    filmed = {name for name, each in data.dataset.features.items() if each.dtype == "video"}
    if filmed - {*layout.cameras, *data.dataset.absent} and not part.first_fingerprint:
        part = replace(part, first_fingerprint=_identity(contents, part, digest.copy(), all_episodes))
    if layout.cameras:
        contents = _with_videos(contents, replace(part, detail=data), options, digest.update, warnings.append)
    check_size(contents.row_bytes, MAX_CELL_BYTES, f"{part.location}: one row")
    layout = contents.layout.settled()
    marks: Json = {"attributes": attributes_of(data.dataset, layout, options.mapping.keys())}
    if note:
        names = {name: each for name, each in note.names.items() if name not in options.mapping}
        marks |= {"names": names, "actions_as_logged": note.actions_as_logged}
    notices = tuple(dict.fromkeys(warnings))
    contents = replace(contents, layout=layout, marks=marks, warnings=notices, elsewhere=elsewhere)
    labels = {str(number): text_digest(ascii(tasks.get(number)))[:16] for number in sorted(used)}
    return Survey(part, digest.hexdigest(), contents, labels=labels)


def _identity(
    contents: DataFileSurvey,
    part: Part,
    digest: "hashlib._Hash",
    all_episodes: Callable[[LeRobotDataset, bool], Mapping[int, EpisodeMetadata]],
) -> str:
    """The fingerprint that the file has with every camera, so that leaving some out changes no id.

    It is empty if the videos cannot be read, which must not stop a reading that does without them.
    """
    if importlib.util.find_spec("av") is None:
        return ""
    try:
        episodes = all_episodes(part.detail.dataset, True)
        cameras = next((each.clips for each in episodes.values()), {})
        whole = replace(contents, layout=replace(contents.layout, columns=dict.fromkeys(cameras, _CAMERA)))
        part = replace(part, detail=replace(part.detail, episodes=episodes))
        _with_videos(whole, part, ReadOptions(on_error="skip"), digest.update, lambda warning: None)
    except DataError:
        return ""
    return digest.hexdigest()


def _check_not_mapped(absent: Sequence[str], options: ReadOptions) -> None:
    for ours, given in options.mapping.items():
        if named := [name for name in globs_in(given) if name in absent]:
            raise DataError(
                f"no video of {named[0]} is there", f"Fetch them, or take it out of {mapped(ours, '...')}."
            )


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
    return columns | dict.fromkeys(data.dataset.cameras, _CAMERA)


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
    frames: dict[str, int] = {}
    clips, first_error = {}, None
    for number in contents.table.numbers.tolist():
        try:
            if number not in data.episodes:
                cause = data.unfinished or f"Restore the list in meta/, or pass {option('videos', False)}."
                kind = CutShort if data.unfinished else DataError
                raise kind("the metadata does not say where its videos are", cause)
            own = data.episodes[number].clips
            for camera in contents.layout.cameras:
                clip, depth = own[camera], data.dataset.features[camera].depth
                if clip.entry is None:
                    raise missing_video(data.dataset.folder, clip, [name for name in own if own[name].entry])
                if clip.name not in opened:
                    opened.add(clip.name)
                    try:
                        with contextlib.closing(Video(clip.entry, depth)) as video:
                            fingerprint(video.key_frame(clip.start))
                            spaces.setdefault(camera, video.space)
                            if video.depths is not None:
                                fingerprint(repr(depth).encode())
                            elif depth:
                                warn(f"{camera} has no depth codes, though marked so. It was read as stored.")
                    except DataError as error:
                        errors[clip.name] = error
                if clip.name in errors:
                    raise errors[clip.name].with_traceback(None)
                if clip.overlaps is not None:
                    if clip.name not in frames:
                        with contextlib.closing(Video(clip.entry)) as video:
                            frames[clip.name] = len(video.stamps(0, math.inf))
                    warn(_settled_overlap(clip, frames[clip.name]))
            clips[number] = own
        except DataError as error:
            problems[number] = error
            first_error = first_error or type(error)(error, place=f"{part.location}, episode {number}")
    if first_error and (options.on_error == "fail" or not clips):
        raise first_error
    for camera, space in spaces.items():
        feature = data.dataset.features[camera]
        columns[camera] = FeatureColumn("video", space, feature.depth, info=feature.body.get("info"))
        if (feature.shape or ())[:2] != space.shape[:2]:
            warn(f"{camera} has frames of shape {list(space.shape)}, not as declared, and was read so.")
    layout, table = replace(contents.layout, columns=columns), replace(contents.table, problems=problems)
    return replace(contents, layout=layout, table=table, clips=clips)


def _settled_overlap(clip: Clip, frames: int) -> str:
    """The warning for a clip that overlapped another, if its video of `frames` frames shows where it is."""
    if clip.video_frames != frames:
        sharing = option("format_options", {"shared_frames": "true"})
        raise DataError(
            f"its clip of {clip.name} overlaps that of episode {clip.overlaps}",
            f"Correct from_timestamp in meta/episodes, or pass {option('videos', False)}. If the "
            f"episodes are meant to share frames, pass {sharing}.",
        )
    return (
        f"the metadata lists clips of {clip.name} that overlap. The video has one frame for each row of its "
        "episodes, so they were given its frames in order."
    )
