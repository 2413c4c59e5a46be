"""The `lerobot` format's reader, which decodes ranges of frames and pairs each with the next."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollbeam.episodes.batch import BATCH_BYTES, Ending, Episodes, build_episodes
from rollbeam.episodes.columns import encode, is_known, with_nulls
from rollbeam.episodes.media import EncodedFrame, Media, checksum
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Tensor
from rollbeam.errors import DataError, option
from rollbeam.io.formats.lerobot.annotation import join_leaves
from rollbeam.io.formats.lerobot.attributes import leaf_name, with_spare_tasks
from rollbeam.io.formats.lerobot.columns import RowCursor, RowError, as_numbers, converted, cut, numbers
from rollbeam.io.formats.lerobot.layout import (
    FLAGS,
    TASK_INDEX,
    TIMESTAMP,
    LeRobotLayout,
    check_mapping,
    endings_of,
)
from rollbeam.io.formats.lerobot.metadata import (
    INFO,
    EpisodeMetadata,
    LeRobotDataset,
    LeRobotFile,
    VideoOptions,
    find_data_files,
    read_tasks,
)
from rollbeam.io.formats.lerobot.survey import DataFileSurvey, survey_file
from rollbeam.io.formats.lerobot.video import Camera, match_frames
from rollbeam.io.formats.lerobot.writer import LeRobotWriter
from rollbeam.io.formats.manifests import datasets_in, read_json
from rollbeam.io.formats.parquet_files import open_parquet
from rollbeam.io.sources.contract import Format, History, Notes, Part, ReadOptions, Source, Survey, Task, some
from rollbeam.io.storage.location import Entry, Location

# By camera, the clip that was matched last and its rows' frames.
Matches = dict[str, tuple[object, Array]]
_TASK_DECODED_BYTES = 256 << 20
# A task that starts inside a row group reads the rows before it too, so a group is shared only so far.
_TASKS_PER_GROUP = 16


class FilmedFrame(NamedTuple):
    """A camera's frame for a row of the file, with the checksum of its pixels."""

    camera: str
    row: int
    checksum: int
    frame: EncodedFrame


@dataclass(frozen=True)
class FrameBlock:
    """Rows `start:stop` of a file, decoded, by feature.

    `images` has the files of embedded images, and `filmed` the frames that came from videos.
    """

    start: int
    stop: int
    features: Mapping[str, pa.Array]
    images: Media
    filmed: Sequence[FilmedFrame] = ()


class Decoder:
    """Decodes a task's ranges in order. `matches` outlives it, as a long episode spans many tasks."""

    def __init__(self, file: pq.ParquetFile, survey: Survey, matches: Matches) -> None:
        self._contents: DataFileSurvey = survey.detail
        self._fingerprint, self._matches = survey.fingerprint, matches
        layout = self._contents.layout
        self._cameras = {
            name: Camera(layout.columns[name].depth, layout.columns[name].info) for name in layout.cameras
        }
        self._times = RowCursor(file, [TIMESTAMP], 1 << 16) if TIMESTAMP in file.schema_arrow.names else None
        self._episode_times: tuple[int, Array] | None = None

    def close(self) -> None:
        for camera in self._cameras.values():
            camera.close()

    def stored(
        self, stored: Mapping[str, pa.Array], start: int, stop: int
    ) -> tuple[dict[str, pa.Array], Media]:
        """The features that the data file holds. Raises `RowError`, counting from `start`."""
        layout, media = self._contents.layout, list[Media]()
        needed = layout.features("obs", "actions")
        features = {
            name: converted(name, column[start:stop], layout.columns[name], name not in needed, media)
            for name, column in stored.items()
        }
        return features, Media.merged(media)

    def filmed(self, episode: int, start: int, stop: int) -> tuple[dict[str, pa.Array], list[FilmedFrame]]:
        """The video features for the file's rows `start:stop`, which are in one episode."""
        table, features, frames = self._contents.table, {}, []
        first = int(table.offsets[episode])
        for name, camera in self._cameras.items():
            clip = self._contents.clips[int(table.numbers[episode])][name]
            space = self._contents.layout.columns[name].space
            if clip.entry is None or not isinstance(space, Tensor):
                raise TypeError("the survey admits only episodes that have their videos")
            key = self._fingerprint, first, clip
            if name not in self._matches or self._matches[name][0] != key:
                index, times = camera.video(clip.entry, "stamps"), self._timestamps(episode)
                self._matches[name] = key, match_frames(index, clip, times, self._contents.fps)
            video = camera.video(clip.entry, "pixels")
            if video.space != space:
                raise DataError(
                    f"{clip.entry.location} has frames of {video.space}, but the camera's first video has "
                    f"{space}",
                    f"Encode them at one size, or pass {option('videos', False)}.",
                )
            pixels = np.empty((stop - start, *space.shape), space.dtype)
            for row, stamp in enumerate(self._matches[name][1][start - first : stop - first].tolist()):
                pixels[row] = video.pixels(stamp)
                if frame := camera.video(clip.entry, "stamps").encoded(stamp, self._matches[name][1]):
                    frames.append(FilmedFrame(name, start + row, checksum(pixels[row]), frame))
            features[name] = encode(pixels, space, stop - start, name)
        return features, frames

    def _timestamps(self, episode: int) -> Array:
        if self._episode_times is None or self._episode_times[0] != episode:
            start, stop = map(int, self._contents.table.offsets[episode : episode + 2])
            times = np.arange(stop - start) / self._contents.fps
            if self._times is not None:
                try:
                    stored = self._times.take(start, stop)[TIMESTAMP]
                    times = numbers(TIMESTAMP, stored, Tensor("float64", ())).astype(np.float64)
                except RowError as error:
                    raise DataError(error, place=f"step {error.row}") from error
            if self._contents.table.padded[episode]:
                times[-1] = times[-2] + 1 / self._contents.fps
            self._episode_times = episode, times
        return self._episode_times[1]


def _endings(layout: LeRobotLayout, block: FrameBlock, rows: Array) -> Array:
    flags = (
        as_numbers(block.features[name].take(rows))
        if name in layout.columns and layout.columns[name].is_number
        else np.full(len(rows), np.nan)
        for name in FLAGS
    )
    return endings_of(*flags)


def _new_obs(
    layout: LeRobotLayout, block: FrameBlock, following: FrameBlock | None, is_last: Array, rows: Array
) -> pa.Array:
    """For `rows`, the next frame's observation, or the one that an export stored in its place."""
    group, size, leaves = layout.groups["obs"], len(is_last), []
    unknown = is_last.copy()
    unknown[-1] |= following is None
    for key in group.features:
        pool = [block.features[key], *([following.features[key][:1]] if following else [])]
        source, lacking = np.arange(1, size + 1), unknown
        if key in layout.finals:
            stored = is_known(finals := block.features[layout.finals[key]])
            source = np.where(stored, sum(map(len, pool)) + np.cumsum(stored) - 1, source)
            pool, lacking = [*pool, finals.drop_null()], unknown & ~stored
        seen = pa.concat_arrays(pool) if pool[1:] else pool[0]
        leaves.append(seen.take(pa.array(source[rows], mask=lacking[rows])))
    joined = join_leaves(leaves, group.space, len(rows))
    return joined if leaves else with_nulls(joined, unknown[rows])


def _task_texts(contents: DataFileSurvey, block: FrameBlock) -> pa.Array:
    known = pa.array(np.array(list(contents.tasks), np.float64))
    positions = pc.index_in(pa.array(as_numbers(block.features[TASK_INDEX])), known)
    return pa.array(list(contents.tasks.values()), pa.string()).take(positions)


def batch_of(survey: Survey, block: FrameBlock, following: FrameBlock | None) -> Episodes | None:
    """The block's rows, if it has any. `following` gives the observation after its last."""
    contents: DataFileSurvey = survey.detail
    layout, table = contents.layout, contents.table.covering(block.start, block.stop)
    size = block.stop - block.start
    ends = table.offsets[1:] - block.start
    starts = np.maximum(table.offsets[:-1] - block.start, 0)
    stops = np.minimum(ends - table.padded, size)
    pieces = np.flatnonzero(stops > starts)
    if not pieces.size:
        return None
    if not (ends[-1] > size and following is not None and following.start == block.stop):
        following = None
    after = np.arange(1, size + 1)
    rows = np.flatnonzero(~np.isin(after, ends[table.padded]))
    columns, spaces = {}, {}
    for name, group in layout.groups.items():
        if name != layout.task_column:
            columns[name] = join_leaves([block.features[key] for key in group.features], group.space, size)
            spaces[name] = group.space
        elif TASK_INDEX in layout.columns and layout.columns[TASK_INDEX].is_number:
            columns[name] = _task_texts(contents, block)
    columns = {name: column if len(rows) == size else column.take(rows) for name, column in columns.items()}
    for name in ("rewards", "action_logp"):  # These are always stored as float64.
        if isinstance(space := spaces.get(name), Tensor) and not space.shape:
            columns[name] = columns[name].cast(pa.float64(), safe=False)
            del spaces[name]
    ended, ids = (stops == ends - table.padded)[pieces], _episode_ids(survey, table.numbers[pieces])
    batch = build_episodes(
        ids=ids,
        lengths=(stops - starts)[pieces],
        first_t=(block.start + starts - table.offsets[:-1])[pieces],
        endings=np.where(ended, _endings(layout, block, stops[pieces] - 1), Ending.OPEN),
        obs=columns.pop("obs"),
        new_obs=_new_obs(layout, block, following, np.isin(after, ends), rows),
        actions=columns.pop("actions"),
        rewards=columns.pop("rewards", None),
        extras=columns,
        spaces=spaces,
    )
    media = _media(batch, layout, block, following, block.start + rows)
    return replace(batch, spec=replace(batch.spec, **contents.marks), media=media)


def _media(
    batch: Episodes, layout: LeRobotLayout, block: FrameBlock, following: FrameBlock | None, rows: Array
) -> Media:
    """The encoded frames of a batch that has these rows of the file, and of the observation after each."""
    images = Media.merged([block.images, following.images] if following else [block.images])
    if not block.filmed:
        return images
    paths = {
        key: leaf_name(name, path)
        for name, group in layout.groups.items()
        for key, path, _ in (group.leaves if group.features else ())
    }
    ids, t = batch.id_column.take(np.repeat(np.arange(len(batch)), batch.lengths)).to_pylist(), batch.t
    steps: dict[int, tuple[str, int]] = dict(
        zip((rows + 1).tolist(), zip(ids, (t + 1).tolist(), strict=True), strict=True)
    )
    steps |= zip(rows.tolist(), zip(ids, t.tolist(), strict=True), strict=True)
    filmed = Media.of(
        (each.checksum, (*steps[each.row], paths.get(each.camera, "")), each.frame)
        for each in (*block.filmed, *(following.filmed if following else ()))
        if each.row in steps
    )
    return Media.merged([images, filmed])


def _episode_ids(survey: Survey, listed: Array) -> pa.Array:
    """The ids of the episodes with these numbers: those that an export kept, or else the file's."""
    kept, ids = survey.detail.ids, survey.ids(listed)
    return pc.coalesce(pa.array(map(kept.get, listed.tolist()), pa.string()), ids) if kept else ids


class LeRobot(Format):
    """The reader of LeRobot datasets.

    A part is one data file with its videos, and without the metadata, which changes as episodes come.
    """

    writer = LeRobotWriter
    Options = VideoOptions
    takes_mapping = True
    has_sidecars = True

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._tasks: dict[Entry, dict[int, str]] = {}
        self._episodes: dict[Location, dict[VideoOptions, dict[int, EpisodeMetadata]]] = {}
        self._matches: Matches = {}

    def recognises(self, source: Source) -> bool:
        for files in datasets_in(source, INFO).values():
            if any(name.startswith(("meta/episodes", "meta/tasks.", "data/chunk-")) for name in files):
                return True
            with contextlib.suppress(DataError):
                if isinstance(info := read_json(files[INFO]), dict) and "codebase_version" in info:
                    return True
        return False

    def parts(self, source: Source) -> list[Part]:
        check_mapping(self.options)
        datasets = datasets_in(source, INFO)
        if not datasets:
            raise DataError(
                f"there is no {INFO}", "Name the folder that holds meta/ and data/.", place=source.root
            )
        own = self.format_options
        return [part for folder, files in datasets.items() for part in find_data_files(folder, files, own)]

    def dataset_of(self, part: Part) -> Location:
        data: LeRobotFile = part.detail
        return data.dataset.folder

    def survey(self, part: Part) -> Survey:
        return survey_file(part, self._tasks_in(part.detail.dataset.tasks), self.options, self._all_episodes)

    def _tasks_in(self, entry: Entry | None) -> dict[int, str]:
        if entry is not None and entry not in self._tasks:
            self._tasks = {entry: read_tasks(entry)}
        return {} if entry is None else self._tasks[entry]

    def _with_spare_tasks(self, surveys: Sequence[Survey]) -> Sequence[Survey]:
        """Tasks that no frame has may be what other features' numbers stand for, as in GR00T's datasets."""
        found = [survey for survey in surveys if survey.detail]
        if len(entries := {survey.part.detail.dataset.tasks for survey in found}) != 1:
            return surveys
        used = {number for survey in found for number in survey.detail.tasks}
        spare = {number: text for number, text in self._tasks_in(*entries).items() if number not in used}
        marked = []
        for survey in found:
            marks = survey.detail.marks
            marks = marks | {"attributes": with_spare_tasks(marks["attributes"], spare)}
            marked.append(replace(survey, detail=replace(survey.detail, marks=marks)))
        return marked

    def _all_episodes(self, dataset: LeRobotDataset, every_camera: bool) -> dict[int, EpisodeMetadata]:
        """Read again on the worker, as a part carries only its file's episodes and the chosen cameras."""
        chosen = VideoOptions() if every_camera else VideoOptions(bool(dataset.cameras), dataset.cameras)
        own = replace(chosen, shared_frames=self.format_options.shared_frames)
        known = self._episodes.get(dataset.folder, {})
        if own not in known:
            listing = datasets_in(Source(dataset.folder, dataset.folder.files()), INFO)
            episodes: dict[int, EpisodeMetadata] = {}
            for files in (files for folder, files in listing.items() if folder.url == dataset.folder.url):
                for part in find_data_files(dataset.folder, files, own):
                    episodes |= part.detail.episodes
            self._episodes = {dataset.folder: known | {own: episodes}}
        return self._episodes[dataset.folder][own]

    def plan(self, surveys: Sequence[Survey], history: History, notes: Notes) -> Iterator[Task]:
        _warn_of_lost_episodes(surveys, notes)
        for survey in surveys if history.memos else self._with_spare_tasks(surveys):
            if survey.converted or survey.detail is None:
                continue
            contents: DataFileSurvey = survey.detail
            for warning in contents.warnings:
                notes.warn(f"{survey.part.detail.dataset.folder}: {warning}")
            size = max(_TASK_DECODED_BYTES, contents.group_bytes // _TASKS_PER_GROUP) // contents.row_bytes
            # A corrected file keeps its ids, which the commit must not take for repeats.
            named_ids = bool(contents.ids) or (history.forgets and not survey.again)
            offsets = contents.table.offsets
            part = Part(survey.part.files[:1], first_fingerprint=survey.identity)
            for start, stop in cut(offsets, 0, int(offsets[-1]), max(1, size)):
                share = replace(survey, part=part, detail=contents.covering(start, stop), labels={})
                yield Task((part.key,), stop - start, (share, start, stop), named_ids=named_ids)

    def read(self, task: Task, notes: Notes) -> Iterator[Episodes]:
        survey, start, stop = task.detail
        with open_parquet(survey.part.location) as file:
            blocks = itertools.chain(self._blocks(file, survey, start, stop, notes), [None])
            for block, following in itertools.pairwise(blocks):
                if block is not None and block.start < stop:
                    batch = batch_of(survey, block, following)
                    yield from () if batch is None else (batch,)

    def _blocks(
        self, file: pq.ParquetFile, survey: Survey, start: int, stop: int, notes: Notes
    ) -> Iterator[FrameBlock]:
        """The rows that decode and, if the task ends inside an episode, the row after them."""
        contents: DataFileSurvey = survey.detail
        layout, table = contents.layout, contents.table
        size = max(1, BATCH_BYTES // 2 // contents.row_bytes)
        cursor = RowCursor(file, [name for name in layout.columns if name not in layout.cameras], size)
        ranges = [*cut(table.offsets, start, stop, size), *[(stop, stop + 1)] * int(stop < table.offsets[-1])]
        rejected: set[int] = set()
        with contextlib.closing(Decoder(file, survey, self._matches)) as decoder:
            for first, last in ranges:
                stored = cursor.take(first, last)
                if not layout.cameras and not table.problems and table.at(first) not in rejected:
                    try:
                        features, images = decoder.stored(stored, 0, last - first)
                    except RowError:
                        pass  # Found again below, where it costs only its own episode.
                    else:
                        yield FrameBlock(first, last, features, images)
                        continue
                bounds = np.clip(table.offsets, first, last).tolist()
                for episode in range(table.at(first), table.at(last - 1) + 1):
                    if episode in rejected:
                        continue
                    rows = range(bounds[episode], bounds[episode + 1])
                    try:
                        yield _episode_block(survey, decoder, episode, rows, stored, first)
                    except DataError as error:
                        rejected.add(episode)
                        self.reject(error, notes)


def _warn_of_lost_episodes(surveys: Sequence[Survey], notes: Notes) -> None:
    """An episode that is not in the file that it is listed under may be in another."""
    sought: dict[Location, set[int]] = collections.defaultdict(set)
    found = [(survey.part.detail.dataset.folder, survey.detail) for survey in surveys if survey.detail]
    for folder, contents in found:
        sought[folder] |= contents.elsewhere
    for folder, contents in found:
        sought[folder].difference_update(contents.table.numbers.tolist())
    for folder, lost in sought.items():
        if lost:
            notes.warn(f"{folder}: the metadata lists episodes that have no rows: {some(sorted(lost))}.")


def _episode_block(
    survey: Survey, decoder: Decoder, episode: int, rows: range, stored: Mapping[str, pa.Array], first: int
) -> FrameBlock:
    """`rows` of one episode, from `stored`, which starts at the file's row `first`."""
    table = survey.detail.table
    number, step = int(table.numbers[episode]), rows.start - int(table.offsets[episode])
    place = f"{survey.part.location}, episode {number}" + (f" (from step {step} on)" if step else "")
    try:
        if number in table.problems:
            raise DataError(table.problems[number])
        features, images = decoder.stored(stored, rows.start - first, rows.stop - first)
        cameras, filmed = decoder.filmed(episode, rows.start, rows.stop)
        return FrameBlock(rows.start, rows.stop, features | cameras, images, filmed)
    except RowError as error:
        raise DataError(error, place=f"{place}, row {rows.start + error.row}") from error
    except DataError as error:
        raise DataError(error, place=place) from error
