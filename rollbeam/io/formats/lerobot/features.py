"""Planning an export: which features hold which columns, and what info.json says of each."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.columns import arrow_type
from rollbeam.episodes.schema import STEP_COLUMNS, Spec
from rollbeam.episodes.spaces import Space, Tensor, Text, leaf_spaces
from rollbeam.errors import DataError, UsageError, option
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.export.media import SourceVideo
from rollbeam.io.export.sequences import plain_space
from rollbeam.io.export.writer import ExportContents
from rollbeam.io.formats.lerobot import annotation
from rollbeam.io.formats.lerobot.annotation import NO_TASK, Annotation, Group
from rollbeam.io.formats.lerobot.attributes import kept_features, leaf_name, spare_tasks
from rollbeam.io.formats.lerobot.cells import frame_shape, is_channels_first, looks_like_image, type_from_text
from rollbeam.io.formats.lerobot.columns import FeatureColumn, as_numbers
from rollbeam.io.formats.lerobot.copying import copied_info
from rollbeam.io.formats.lerobot.encoding import Encoding
from rollbeam.io.formats.lerobot.layout import (
    EPISODE,
    FLAGS,
    FRAME,
    INDEX,
    NUMBERING,
    TASK_INDEX,
    TERMINATED,
    TIMESTAMP,
    TRUNCATED,
    endings_of,
    lay_out,
)
from rollbeam.io.sources.contract import ReadOptions, some

TASK = "task"
_LANGUAGE = ("language_persistent", "language_events")
# LeRobot's loader and processors give these keys a meaning.
_RESERVED = (*NUMBERING, *FLAGS, *_LANGUAGE, TASK, "info", "subtask", "messages", "prediction", "next.reward")
_MAX_AXES = 5
# A video's key becomes one.
_FOLDER_NAME = re.compile(r"\w[\w .-]{0,200}")
# LeRobot looks for a video's frame within 1e-4 s of the timestamp.
_TIME_TOLERANCE = 5e-5


@dataclass(frozen=True)
class WriterOptions:
    """The writer's own options, which docs/formats/lerobot.md describes."""

    fps: float | None = None
    robot_type: str | None = None
    video_codec: Literal["h264", "av1"] | None = None
    crf: int = 30
    final_observations: bool | None = None

    def __post_init__(self) -> None:
        if self.fps is not None and not (type(self.fps) in (int, float) and 0.001 <= self.fps <= 10_000):
            raise UsageError(f"{option('fps')} is {self.fps!r}", "Give a number from 0.001 to 10,000.")
        if not 0 < self.crf <= 51:
            raise ValueError(f"crf is {self.crf}. Give a whole number from 1 to 51; lower is more exact.")

    def rate(self, spec: Spec) -> float:
        fps = self.fps or spec.attributes.get("fps")
        if fps is None:
            differ = "fps" in spec.attributes
            raise UsageError(
                f"LeRobot needs a frame rate, and the rows have {'several' if differ else 'none'}",
                f"Give the steps in a second with {option('fps')}.",
            )
        return int(fps) if fps == int(fps) else float(fps)


@dataclass(frozen=True)
class Stored:
    """A feature of an export, and its entry in info.json.

    It holds the leaf at position `leaf` of `column`. With no column, the writer makes its values.
    The kinds `encoded` and `final` are text. `arrow` is the values' type, where no space describes them.
    A video with a `source` is copied from that stream, as the frames of the leaf with the dotted `path`.
    """

    kind: Literal["numbers", "text", "image", "video", "encoded", "final", "language"]
    space: Tensor | Text
    declared: Json
    column: str | None = None
    leaf: int = 0
    arrow: pa.DataType | None = None
    source: SourceVideo | None = None
    path: str = ""


@dataclass(frozen=True)
class ExportLayout:
    """What every shard of an export shares. `task_column` has the rows' `tasks`, if any column does."""

    features: Mapping[str, Stored]
    fps: float
    robot_type: str | None
    encoding: Encoding | None
    tasks: tuple[str, ...]
    task_column: str | None
    warnings: tuple[str, ...]


@dataclass
class _Found:
    """What the rows' small columns hold. `tasks` has each text with the lowest number that it had."""

    tasks: dict[str, float] = field(default_factory=dict)
    steps: int = 0
    rewarded: int = 0
    rewards_fit: bool = True
    times_are_even: bool = True
    frames_count_steps: bool = True
    flags_give_endings: bool = True


def _look_over(
    batches: Iterator[Episodes], logged: Mapping[str, str], task: str | None, fps: float, reward_dtype: str
) -> _Found:
    """`logged` has the columns that were read from LeRobot's own features, by those features' names."""
    found = _Found()
    for batch in filter(len, batches):
        absent = np.full(batch.num_steps, np.nan)
        values = {key: as_numbers(batch.steps[name]) for key, name in logged.items()}
        texts = batch.steps[task].fill_null(NO_TASK) if task else pa.repeat(NO_TASK, batch.num_steps)
        pairs = pa.table({"text": texts, "number": np.nan_to_num(values.get(TASK_INDEX, absent), nan=np.inf)})
        for row in pairs.group_by("text", use_threads=False).aggregate([("number", "min")]).to_pylist():
            found.tasks[row["text"]] = min(row["number_min"], found.tasks.get(row["text"], np.inf))
        rewards = as_numbers(batch.steps["rewards"].drop_null())
        found.steps, found.rewarded = found.steps + batch.num_steps, found.rewarded + len(rewards)
        with np.errstate(all="ignore"):
            found.rewards_fit &= np.array_equal(rewards.astype(reward_dtype), rewards, equal_nan=True)
        times, even = values.get(TIMESTAMP, absent), batch.t / fps
        is_even = (np.abs(times - even) <= _TIME_TOLERANCE) | (times == even.astype(np.float32))
        found.times_are_even &= bool(is_even.all())
        found.frames_count_steps &= np.array_equal(values.get(FRAME, absent), batch.t)
        ended = batch.endings != Ending.OPEN
        flags = (values.get(key, absent)[batch.offsets[1:][ended] - 1] for key in FLAGS)
        found.flags_give_endings &= np.array_equal(endings_of(*flags), batch.endings[ended])
    return found


def plan_export(
    options: WriterOptions, contents: ExportContents, scan: Callable[[Collection[str]], Iterator[Episodes]]
) -> ExportLayout:
    spec, fields = contents.schema.spec, contents.schema.fields
    fps, kept = options.rate(spec), kept_features(spec)
    logged = {
        key: name
        for name in fields.names
        if (key := kept.get(name, {}).get("key")) in (*NUMBERING, *FLAGS) and name not in STEP_COLUMNS
        if isinstance(space := spec.space(name) or plain_space(fields.field(name).type), Tensor)
        if not space.shape
    }
    task = TASK if TASK in fields.names and fields.field(TASK).type == pa.string() else None
    reward_dtype = kept.get("rewards", {}).get("dtype") or "float64"
    columns = ["rewards", *logged.values(), *filter(None, [task])]
    complete = {key: name for key, name in logged.items() if name not in contents.gaps or key == TASK_INDEX}
    found = _look_over(scan(columns), complete, task, fps, reward_dtype)

    planner = _Planner(options, contents, fps)
    planner.add("obs", spec.observation)
    planner.add("actions", spec.action)
    if found.rewarded:
        space = Tensor(reward_dtype if found.rewards_fit else "float64", ())
        has_gaps, was = found.rewarded < found.steps, kept.get("rewards", {}).get("key")
        key = "extra.rewards" if has_gaps else "reward" if was == "reward" else "next.reward"
        planner.add("rewards", space, has_gaps=has_gaps, key=key)
    is_retimed = spec.attributes.get("fps") != fps
    is_filmed = any(each.kind == "video" for each in planner.features.values())
    stays = {
        TIMESTAMP: found.times_are_even or not (is_retimed or is_filmed),
        FRAME: found.frames_count_steps,
        TERMINATED: found.flags_give_endings,
        TRUNCATED: found.flags_give_endings,
    }
    own = {name: key for key, name in complete.items() if stays.get(key, True)}
    own |= {name: key for key, name in logged.items() if key in (EPISODE, INDEX)}
    for name in (name for name in fields.names if name not in STEP_COLUMNS):
        if name == task and name not in contents.gaps:
            planner.groups[name] = Group(Text(), ())
        else:
            planner.add_extra(name, own.get(name))
    needs_flags = not (kept and found.flags_give_endings)
    added = tuple(key for key in (*FLAGS * needs_flags, *NUMBERING) if key not in planner.features)
    for key in added:
        space = Tensor("bool" if key in FLAGS else "float32" if key == TIMESTAMP else "int64", ())
        planner.features[key] = Stored("numbers", space, _declared(space))
    # Rows from LeRobot have no final observations, and keep their source's features without them.
    needs_finals = not kept or contents.stored.missing_new_obs != contents.stored.episodes
    if needs_finals if options.final_observations is None else options.final_observations:
        planner.add_finals()
    if is_retimed and (rate := spec.attributes.get("fps")):
        planner.warnings.append(
            f"The source has {rate:g} frames a second. The export has the same frames, marked as {fps:g}."
        )

    numbers = {text: number for number, text in spare_tasks(spec).items()} | found.tasks
    return ExportLayout(
        planner.finished(added, task if task not in contents.gaps else None),
        fps,
        options.robot_type or spec.attributes.get("robot_type") or None,
        planner.encoding,
        tuple(sorted(numbers, key=lambda text: (numbers[text], text))),
        task,
        tuple(planner.warnings),
    )


def _declared(space: Tensor | Text) -> Json:
    if isinstance(space, Text):
        return {"dtype": "string", "shape": [1], "names": None}
    shape = space.shape if len(space.shape) <= _MAX_AXES else (space.size,)
    return {"dtype": space.dtype, "shape": list(shape or (1,)), "names": None}


class _Planner:
    """Collects an export's features, one column after the other."""

    def __init__(self, options: WriterOptions, contents: ExportContents, fps: float) -> None:
        self._contents, self._spec, self._fps = contents, contents.schema.spec, fps
        self._kept = kept_features(self._spec)
        self.encoding = Encoding(options.video_codec, options.crf, fps) if options.video_codec else None
        self.features: dict[str, Stored] = {}
        self.groups: dict[str, Group] = {}
        self.warnings: list[str] = []
        self._finals: dict[str, str] = {}
        self._positions: dict[str, int] = {}
        self._unfilmed: list[str] = []
        self._unnamed: list[str] = []

    def add_extra(self, name: str, key: str | None) -> None:
        """`key` is given if the column is one of LeRobot's own features, and can be that again."""
        kind, kept = self._contents.schema.fields.field(name).type, self._kept.get(name, {})
        space = self._spec.space(name) or plain_space(kind)
        if key in (EPISODE, INDEX, TASK_INDEX):
            self.add(name, Tensor("int64", ()), key=key)
            self.features[key] = replace(self.features[key], column=None)
        elif kept.get("language") and kept.get("key") in _LANGUAGE and space == Text():
            self.add(name, space, key=(key := kept["key"]))
            declared = self.features[key].declared | {"dtype": "language"}
            self.features[key] = Stored(
                "language", Text(), declared, name, 0, type_from_text(kept["language"])
            )
        elif space is None or (self._spec.space(name) is None and arrow_type(space) != kind):
            self.add(name, Text(), has_gaps=True)
            (key,) = self.groups[name].features
            self.features[key] = replace(self.features[key], arrow=kind)
        else:
            self.add(name, space, has_gaps=name in self._contents.gaps, key=key)

    def add(self, column: str, space: Space, *, has_gaps: bool = False, key: str | None = None) -> None:
        keys = []
        for position, (path, leaf) in enumerate(leaf_spaces(space)):
            kept = self._kept.get(leaf_name(column, path), {})
            is_same = kept.get("shape") == (list(leaf.shape) if isinstance(leaf, Tensor) else None)
            is_image = column != "actions" and not has_gaps and _is_image(leaf, kept, is_same)
            was = kept.get("key") if is_same or is_image == kept.get("is_camera") else None
            keys.append(
                self._unused(key)
                if key
                else self._free_key(column, path, None if has_gaps else was, is_image)
            )
            if kept.get("position") is not None:
                self._positions[keys[-1]] = kept["position"]
            if has_gaps or (isinstance(leaf, Tensor) and not leaf.size):
                stored = Stored("encoded", leaf, _declared(Text()))
            else:
                stored = self._stored(keys[-1], column, leaf, kept if is_same else {}, is_image)
                stored = self._copied(stored, keys[-1], leaf_name(column, path))
            if stored.declared["names"] is None and not path and stored.kind == "numbers":
                stored.declared["names"] = list(self._spec.names.get(column, ())) or None
            if is_image and not is_same and kept.get("is_camera") and kept.get("others"):
                stored.declared.update(json.loads(kept["others"]) | stored.declared)
            self.features[keys[-1]] = replace(stored, column=column, leaf=position)
        self.groups[column] = Group(space, tuple(keys))

    def _free_key(self, column: str, path: str, was: str | None, is_image: bool) -> str:
        if was and was not in self.features and was not in _RESERVED and "/" not in was:
            return was
        if column == "obs":
            folder = "images." if is_image and path and not path.startswith("image") else ""
            key = f"observation.{folder}{path or ('image' if is_image else 'state')}"
        elif column == "actions":
            key = leaf_name("action", path)
        elif column == "action_logp" and "raw_actions" in self._contents.schema.fields.names:
            key = "raw_action_logp"
        else:
            key = leaf_name(column, path)
            # A policy takes every feature that begins so for an input or an output.
            if not key or key in _RESERVED or key.startswith(("observation", "action")):
                key = f"extra.{key}"
        return self._unused(key.replace("/", "_"))

    def _unused(self, key: str) -> str:
        while key in self.features:
            key += "_"
        return key

    def _stored(
        self, key: str, column: str, leaf: Tensor | Text, kept: Mapping[str, Any], is_image: bool
    ) -> Stored:
        declared = _declared(leaf) | json.loads(kept.get("others") or "{}")
        if kept and kept.get("names") is None:
            self._unnamed.append(key)
        declared["names"] = json.loads(kept.get("names") or "null")
        if not (is_image and isinstance(leaf, Tensor)):
            return Stored("text" if isinstance(leaf, Text) else "numbers", leaf, declared)
        *sides, channels = frame_shape(leaf.shape)
        shape, names = [*sides, channels], ["height", "width", "channels"]
        if kept.get("channels_first") or is_channels_first(leaf.shape):
            shape, names = [channels, *sides], ["channels", "height", "width"]
        declared |= {"dtype": "image", "shape": shape, "names": declared["names"] or names}
        if self.encoding and column == "obs":
            if self.encoding.takes(leaf) and _FOLDER_NAME.fullmatch(key):
                info = declared.get("info", {}) | self.encoding.info(leaf)
                return Stored("video", leaf, declared | {"dtype": "video", "info": info})
            self._unfilmed.append(key)
        return Stored("image", leaf, declared)

    def _copied(self, stored: Stored, key: str, path: str) -> Stored:
        """An image feature as a video, if its frames still are one."""
        survey = self._contents.media.get(path)
        if (
            stored.kind != "image"
            or survey is None
            or survey.video is None
            or not _FOLDER_NAME.fullmatch(key)
        ):
            return stored
        info = stored.declared.get("info", {}) | copied_info(survey.video, self._fps)
        declared = stored.declared | {"dtype": "video", "info": info}
        return replace(stored, kind="video", declared=declared, source=survey.video, path=path)

    def add_finals(self) -> None:
        for key in self.groups["obs"].features:
            self._finals[key] = final = self._unused(f"final.{key}")
            self.features[final] = replace(self.features[key], kind="final", declared=_declared(Text()))

    def finished(self, added: tuple[str, ...], task: str | None) -> dict[str, Stored]:
        """The features, in a LeRobot source's order, and with the annotation if one is needed."""
        encoded = {key: each.arrow for key, each in self.features.items() if each.kind == "encoded"}
        if encoded:
            self.warnings.append(
                "Stored as JSON text, since LeRobot has no unknown values and no such types: "
                f"{some(list(encoded), 10)}. Rollbeam reads them back as they were."
            )
        if self._unfilmed and self.encoding:
            self.warnings.append(
                f"Stored as exact images, since {self.encoding.needs}: {some(self._unfilmed, 10)}."
            )
        if self._unnamed:
            self.warnings.append(
                f"The sources name the elements of {some(self._unnamed, 10)} differently, so the export "
                "does not name them. To keep the names, export each source by itself."
            )
        order = sorted(self.features, key=lambda key: self._positions.get(key, np.inf))
        features = {key: self.features[key] for key in order}
        names = {name: each for name, each in self._spec.names.items() if name in self.groups}
        note = Annotation(
            self.groups, encoded, self._finals, added, task, names, self._spec.actions_as_logged
        )
        if not _reads_back_unaided(features, note):
            key = self.groups["actions"].features[0]
            features[key] = replace(
                features[key], declared=features[key].declared | {annotation.KEY: note.to_json()}
            )
        return features


def _is_image(leaf: Tensor | Text, kept: Mapping[str, Any], is_same: bool) -> bool:
    """What LeRobot had as an array stays one. Depth and RGBA are images only if they were."""
    if not isinstance(leaf, Tensor) or (is_same and kept.get("is_camera") is False):
        return False
    if kept.get("is_camera") and len(leaf.shape) in (2, 3) and leaf.size:
        channels = frame_shape(leaf.shape)[2]
        is_depth = (
            leaf.dtype in ("uint16", "int32", "float32") and channels == 1 and leaf.dtype == kept["dtype"]
        )
        return is_depth or (leaf.dtype == "uint8" and channels in (1, 3, 4))
    return looks_like_image(leaf)


def _reads_back_unaided(features: Mapping[str, Stored], note: Annotation) -> bool:
    """Then the export has exactly its LeRobot source's features, and LeRobot can merge the two."""
    if note != Annotation(note.columns, task=TASK):
        return False
    columns = {}
    for key, each in features.items():
        space, is_image = each.space, each.kind in ("image", "video")
        if isinstance(space, Tensor):
            shape = frame_shape(space.shape) if is_image else tuple(each.declared["shape"])
            space = Tensor(space.dtype, () if shape == (1,) else shape)
        columns[key] = FeatureColumn(
            "image" if is_image else "numbers", Text() if isinstance(space, Text) else space
        )
    try:
        return lay_out(columns, [], None, ReadOptions(), lambda warning: None).groups == note.columns
    except DataError:
        return False
