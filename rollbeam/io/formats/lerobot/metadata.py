"""The files under meta/: features, path templates, tasks, and where each episode's video is."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rollbeam.errors import DataError
from rollbeam.io.formats.manifests import PathTemplate, interpreting, read_json, read_manifest
from rollbeam.io.formats.parquet_files import open_parquet
from rollbeam.io.limits import MAX_AXES
from rollbeam.io.sources.contract import CutShort, Part, some
from rollbeam.io.storage.location import Entry, Location

INFO = "meta/info.json"
_V2_FIELDS = ("episode_chunk", "episode_index")
_V3_FIELDS = ("chunk_index", "file_index")


@dataclass(frozen=True)
class Feature:
    """A feature as declared, which may be wrong.

    `shape` is None if a size varies; an image's has channels last.
    """

    dtype: str
    shape: tuple[int, ...] | None


@dataclass(frozen=True)
class Clip:
    """An episode's part of a video, in seconds. `entry` is None if the file is missing."""

    name: str
    entry: Entry | None
    start: float = 0.0
    stop: float = math.inf


@dataclass(frozen=True)
class EpisodeMetadata:
    """An episode's entry in the metadata. `clips` is by camera."""

    length: int | None
    clips: Mapping[str, Clip]


@dataclass(frozen=True)
class LeRobotDataset:
    """A LeRobot dataset's metadata. `cameras` are the video features that are to be read."""

    folder: Location
    fps: float
    features: Mapping[str, Feature]
    cameras: tuple[str, ...]
    tasks: Entry | None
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


def find_data_files(folder: Location, files: Mapping[str, Entry], videos: bool) -> list[Part]:
    info = read_json(files[INFO])
    with interpreting(files[INFO].location):
        version = info["codebase_version"]
        if not version.startswith(("v2.", "v3.")):
            raise DataError(
                f"LeRobot's format {version!r} is not read, only v2 and v3", "Upgrade it with LeRobot."
            )
        is_v2 = version.startswith("v2.")
        fields = _V2_FIELDS if is_v2 else _V3_FIELDS
        features = {name.encode().decode(): _feature(body) for name, body in info["features"].items()}
        cameras = tuple(name for name in features if videos and features[name].dtype == "video")
        data_path = PathTemplate.parse(info["data_path"], fields)
        video_path = PathTemplate.parse(info["video_path"] if cameras else "", (*fields, "video_key"))
        fps, chunk_size = float(info["fps"]), int(info.get("chunks_size") or 1000)
        if not 1e-6 < fps < 1e9:
            raise DataError(f"fps is {fps}", "Give the number of frames in a second.")
    tasks = files.get("meta/tasks.parquet") if not is_v2 else None
    dataset = LeRobotDataset(folder, fps, features, cameras, tasks or files.get("meta/tasks.jsonl"))
    found = {name: numbers for name in files if (numbers := data_path.numbers_in(name)) is not None}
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
    if absent := [name for name in listed if name not in files]:
        dataset.warnings.append(f"the metadata lists data files that are absent: {some(absent)}.")
    stray = [name for name in files if name.startswith("data/") and name.endswith(".parquet")]
    if stray := [name for name in stray if name not in found]:
        dataset.warnings.append(f"not named as data_path says, and so not read: {some(stray)}.")
    parts = []
    for name, numbers in found.items():
        episodes = listed.get(name, {})
        clips = dict.fromkeys(clip.entry for each in episodes.values() for clip in each.clips.values())
        detail = LeRobotFile(dataset, name, numbers.get("episode_index"), episodes, unfinished)
        parts.append(Part((files[name], *filter(None, clips)), detail))
    return parts


def _feature(body: Any) -> Feature:
    dtype, sizes = str(body["dtype"]), body.get("shape")
    if sizes is None or len(sizes) >= MAX_AXES or not all(type(size) is int and size >= 0 for size in sizes):
        return Feature(dtype, None)
    if dtype in ("image", "video") and len(sizes) == 3 and sizes[0] <= 4 < sizes[2]:
        sizes = [*sizes[1:], sizes[0]]
    return Feature(dtype, tuple(sizes))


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
    columns = ["episode_index", "length", *(f"data/{name}" for name in _V3_FIELDS)]
    for camera in cameras:
        columns += [f"videos/{camera}/{name}" for name in (*_V3_FIELDS, "from_timestamp", "to_timestamp")]
    listed: dict[str, dict[int, EpisodeMetadata]] = {}
    unfinished = None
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
                listed.setdefault(data, {})[int(row["episode_index"])] = EpisodeMetadata(
                    int(row["length"]), clips
                )
    return listed, unfinished


def _v3_clip(row: Mapping[str, Any], camera: str, path: PathTemplate, files: Mapping[str, Entry]) -> Clip:
    values: dict[str, str | int] = {name: int(row[f"videos/{camera}/{name}"]) for name in _V3_FIELDS}
    name = path.expand(values | {"video_key": camera})
    start, stop = (float(row[f"videos/{camera}/{end}_timestamp"]) for end in ("from", "to"))
    return Clip(name, files.get(name), start, stop)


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
