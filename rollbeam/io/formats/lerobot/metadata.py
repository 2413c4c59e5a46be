"""The files under meta/: features, path templates, tasks, and where each episode's video is."""

import collections
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rollbeam.errors import DataError, UsageError, option
from rollbeam.io.formats.lerobot import annotation
from rollbeam.io.formats.lerobot.cells import is_channels_first
from rollbeam.io.formats.lerobot.clips import Clip, untangled
from rollbeam.io.formats.lerobot.depth import DepthScale
from rollbeam.io.formats.manifests import PathTemplate, interpreting, read_json, read_manifest
from rollbeam.io.formats.parquet_files import open_parquet
from rollbeam.io.limits import MAX_AXES
from rollbeam.io.sources.contract import CutShort, Part, located, some
from rollbeam.io.storage.location import Entry, Location

INFO = "meta/info.json"
EPS_ID = "eps_id"
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_V2_DATA_PATH = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_V2_VIDEO_PATH = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
_V2_FIELDS = ("episode_chunk", "episode_index")
_V3_FIELDS = ("chunk_index", "file_index")


@dataclass(frozen=True)
class VideoOptions:
    """The reader's own options, which docs/formats/lerobot.md describes."""

    videos: bool = True
    cameras: tuple[str, ...] | None = None
    shared_frames: bool = False


@dataclass(frozen=True)
class Feature:
    """A feature as declared, which may be wrong.

    `shape` is None if a size varies; an image's has channels last. `body` is its entry in info.json.
    """

    dtype: str
    shape: tuple[int, ...] | None
    depth: DepthScale | None
    body: Mapping[str, Any]


@dataclass(frozen=True)
class EpisodeMetadata:
    """An episode's entry in the metadata. `clips` is by camera. Only an export has `eps_id`."""

    length: int | None
    clips: Mapping[str, Clip]
    eps_id: str | None = None


@dataclass(frozen=True)
class LeRobotDataset:
    """A LeRobot dataset's metadata. `cameras` are the video features that are to be read.

    `absent` has the others that were wanted, of which no video is there.
    """

    folder: Location
    fps: float
    features: Mapping[str, Feature]
    cameras: tuple[str, ...]
    absent: tuple[str, ...]
    tasks: Entry | None
    robot_type: str
    note: annotation.Annotation | None
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class LeRobotFile:
    """One data file, as a part's detail.

    `number` is the episode in a v2 file's name. `unfinished` is set if the list of episodes was cut short.
    """

    dataset: LeRobotDataset
    name: str
    number: int | None
    episodes: Mapping[int, EpisodeMetadata]
    unfinished: str | None


class LeRobotPart(Part):
    """A data file with its videos, which is looked over again when the tasks' texts may have changed.

    Their file is not among `files`, since its size and age say nothing of this part's rows.
    """

    @property
    def version(self) -> str:
        return Part((*self.files, *filter(None, [self.detail.dataset.tasks]))).version


def find_data_files(folder: Location, files: Mapping[str, Entry], options: VideoOptions) -> list[Part]:
    info = read_json(files[INFO])
    with interpreting(files[INFO].location):
        version = info["codebase_version"]
        if not version.startswith(("v2.", "v3.")):
            raise DataError(
                f"LeRobot's format {version!r} is not read, only v2 and v3", "Upgrade it with LeRobot."
            )
        is_v2 = version.startswith("v2.")
        fields = _V2_FIELDS if is_v2 else _V3_FIELDS
        usual_data, usual_video = (_V2_DATA_PATH, _V2_VIDEO_PATH) if is_v2 else (DATA_PATH, VIDEO_PATH)
        features = {name.encode().decode(): _feature(name, body) for name, body in info["features"].items()}
        wanted = _wanted_cameras(features, options)
        data_path = PathTemplate.parse(info.get("data_path") or usual_data, fields)
        video_path = PathTemplate.parse(
            (info.get("video_path") or usual_video) if wanted else "", (*fields, "video_key")
        )
        fps, chunk_size = float(info["fps"]), int(info.get("chunks_size") or 1000)
        if not 1e-6 < fps < 1e9:
            raise DataError(f"fps is {fps}", "Give the number of frames in a second.")
        robot_type = str(info.get("robot_type") or "")
        notes = (each.body[annotation.KEY] for each in features.values() if annotation.KEY in each.body)
        note = next(map(annotation.Annotation.from_json, notes), None)
    # With no video at all, a download is more likely unfinished than a camera given up.
    filmed = tuple(name for name in wanted if _has_video(name, video_path, files))
    cameras = filmed if filmed and options.cameras is None else wanted
    absent = tuple(name for name in wanted if name not in cameras)
    tasks = files.get("meta/tasks.parquet") if not is_v2 else None
    tasks = tasks or files.get("meta/tasks.jsonl")
    dataset = LeRobotDataset(folder, fps, features, cameras, absent, tasks, robot_type, note)
    if absent:
        dataset.warnings.append(
            f"left out {', '.join(absent)}, of which no video is there. To include a camera, fetch its "
            "videos and convert to a new destination."
        )
    found = {name: numbers for name in files if (numbers := data_path.numbers_in(name)) is not None}
    if not found and info.get("storage_format") == "lance":
        raise DataError(
            "the frames are in Lance tables, and only LeRobot's Parquet storage is read",
            "Convert the Parquet dataset that these tables were made from.",
            place=folder,
        )
    if not found:
        raise DataError(
            f"no file has a name like {data_path.text}",
            f"Fetch the data files, or correct data_path in {INFO}.",
            place=folder,
        )
    if is_v2:
        listed, unfinished = _v2_episodes(files, found, data_path, video_path, cameras, chunk_size), None
    else:
        listed, unfinished = _v3_episodes(files, data_path, video_path, cameras)
        listed = listed if options.shared_frames else _with_overlaps(listed, fps)
    if missing := [name for name in listed if name not in files]:
        dataset.warnings.append(f"the metadata lists data files that are absent: {some(missing)}.")
    stray = [name for name in files if name.startswith("data/") and name.endswith(".parquet")]
    if stray := [name for name in stray if name not in found]:
        dataset.warnings.append(f"not named as data_path says, and so not read: {some(stray)}.")
    parts: list[Part] = []
    for name, numbers in found.items():
        episodes = listed.get(name, {})
        clips = dict.fromkeys(clip.entry for each in episodes.values() for clip in each.clips.values())
        detail = LeRobotFile(dataset, name, numbers.get("episode_index"), episodes, unfinished)
        parts.append(LeRobotPart((files[name], *filter(None, clips)), detail))
    return parts


def _wanted_cameras(features: Mapping[str, Feature], options: VideoOptions) -> tuple[str, ...]:
    declared = [name for name in features if features[name].dtype == "video"]
    if unknown := [name for name in options.cameras or () if name not in declared]:
        remedy = f"Choose from {', '.join(declared)}." if declared else "Leave it out."
        raise UsageError(f"there is no video {unknown[0]!r}", remedy, place=only_cameras("..."))
    chosen = declared if options.cameras is None else options.cameras
    return tuple(name for name in declared if options.videos and name in chosen)


def only_cameras(names: str) -> str:
    """The option that chooses cameras, as the user would give it."""
    return option("format_options", {"cameras": names})


def _has_video(camera: str, path: PathTemplate, files: Mapping[str, Entry]) -> bool:
    own = PathTemplate(path.text.replace("{video_key}", camera))
    return any(own.numbers_in(name) is not None for name in files)


def _feature(name: str, body: Any) -> Feature:
    dtype, sizes = str(body["dtype"]), body.get("shape")
    with located(name):
        depth = DepthScale.of(body) if dtype == "video" else None
    if sizes is None or len(sizes) >= MAX_AXES or not all(type(size) is int and size >= 0 for size in sizes):
        return Feature(dtype, None, depth, body)
    if dtype in ("image", "video") and is_channels_first(sizes):
        sizes = [*sizes[1:], sizes[0]]
    return Feature(dtype, tuple(sizes), depth, body)


def _lines(entry: Entry) -> Iterator[tuple[str, bytes]]:
    for number, line in enumerate(read_manifest(entry).splitlines(), 1):
        if line.strip():
            yield f"{entry.location}, line {number}", line


def _v2_episodes(
    files: Mapping[str, Entry],
    found: Mapping[str, Mapping[str, int]],
    data_path: PathTemplate,
    video_path: PathTemplate,
    cameras: tuple[str, ...],
    chunk_size: int,
) -> dict[str, dict[int, EpisodeMetadata]]:
    """By data file. The names alone place the videos, so an episode need not be in the list."""
    lengths = {}
    for place, line in _lines(files["meta/episodes.jsonl"]) if "meta/episodes.jsonl" in files else ():
        with interpreting(place):
            episode = json.loads(line)
            lengths[int(episode["episode_index"])] = int(episode["length"]) if "length" in episode else None
    listed: dict[str, dict[int, EpisodeMetadata]] = {}
    for name, numbers in found.items():
        if (number := numbers.get("episode_index")) is not None:
            values: dict[str, str | int] = {"episode_chunk": number // chunk_size, **numbers}
            names = {camera: video_path.expand(values | {"video_key": camera}) for camera in cameras}
            clips = {camera: Clip(video, files.get(video)) for camera, video in names.items()}
            listed[name] = {number: EpisodeMetadata(lengths.pop(number, None), clips)}
    for number in lengths:
        listed.setdefault(
            data_path.expand({"episode_chunk": number // chunk_size, "episode_index": number}), {}
        )
    return listed


def _v3_episodes(
    files: Mapping[str, Entry], data_path: PathTemplate, video_path: PathTemplate, cameras: tuple[str, ...]
) -> tuple[dict[str, dict[int, EpisodeMetadata]], str | None]:
    """By data file, and the error for a list that has no footer, as it has none during a recording."""
    columns = ["episode_index", "length", EPS_ID, *(f"data/{name}" for name in _V3_FIELDS)]
    for camera in cameras:
        columns += [f"videos/{camera}/{name}" for name in (*_V3_FIELDS, "from_timestamp", "to_timestamp")]
    listed: dict[str, dict[int, EpisodeMetadata]] = {}
    unfinished, ids = None, set[str]()
    for name, entry in files.items():
        if not (name.startswith("meta/episodes/") and name.endswith(".parquet")):
            continue
        try:
            with open_parquet(entry.location) as file:
                rows = file.read(columns, use_threads=False).to_pylist()
        except CutShort as error:
            unfinished, rows = str(error), []
        with interpreting(entry.location):
            for row in rows:
                clips = {camera: _v3_clip(row, camera, video_path, files) for camera in cameras}
                data = data_path.expand({name: int(row[f"data/{name}"]) for name in _V3_FIELDS})
                # Merging two exports can bring together different episodes of one id.
                eps_id = row[EPS_ID] if isinstance(row.get(EPS_ID), str) and row[EPS_ID] not in ids else None
                ids.update([] if eps_id is None else [eps_id])
                episode = EpisodeMetadata(int(row["length"]), clips, eps_id)
                listed.setdefault(data, {})[int(row["episode_index"])] = episode
    return listed, unfinished


def _v3_clip(row: Mapping[str, Any], camera: str, path: PathTemplate, files: Mapping[str, Entry]) -> Clip:
    values: dict[str, str | int] = {name: int(row[f"videos/{camera}/{name}"]) for name in _V3_FIELDS}
    name = path.expand(values | {"video_key": camera})
    start, stop = (float(row[f"videos/{camera}/{end}_timestamp"]) for end in ("from", "to"))
    return Clip(name, files.get(name), start, stop)


def _with_overlaps(
    listed: Mapping[str, Mapping[int, EpisodeMetadata]], fps: float
) -> dict[str, dict[int, EpisodeMetadata]]:
    """The same, with the clips that overlap marked."""
    episodes = {number: each for own in listed.values() for number, each in own.items()}
    videos: dict[tuple[str, str], dict[int, Clip]] = collections.defaultdict(dict)
    for number, each in episodes.items():
        for camera, clip in each.clips.items():
            videos[camera, clip.name][number] = clip
    lengths = {number: each.length or 0 for number, each in episodes.items()}
    for (camera, _), clips in videos.items():
        for number, clip in untangled(clips, lengths, fps).items():
            episodes[number] = replace(episodes[number], clips={**episodes[number].clips, camera: clip})
    return {name: {number: episodes[number] for number in own} for name, own in listed.items()}


def read_tasks(entry: Entry) -> dict[int, str]:
    tasks = {}
    if entry.location.name.endswith(".jsonl"):
        for place, line in _lines(entry):
            with interpreting(place):
                task = json.loads(line)
                tasks[int(task["task_index"])] = task["task"].encode().decode()
        return tasks
    with open_parquet(entry.location) as file:
        table = file.read(use_threads=False).to_pydict()
    with interpreting(entry.location):
        # The text is a pandas index, whose column has a name only in later releases.
        texts = table["task"] if "task" in table else table["__index_level_0__"]
        return {int(number): str(text) for number, text in zip(table["task_index"], texts, strict=True)}
