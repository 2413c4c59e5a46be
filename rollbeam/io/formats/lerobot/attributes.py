"""What a LeRobot dataset says of itself besides its rows, as a spec's attributes, for a later export.

Where two sources disagree on an attribute it is None. A feature's names are JSON text, so that they agree
or differ as a whole.
"""

import json
from collections.abc import Container, Mapping
from typing import Any

from rollbeam.episodes.schema import EDITED, POSITIONS, Spec
from rollbeam.episodes.spaces import Tensor
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.formats.lerobot import annotation
from rollbeam.io.formats.lerobot.cells import is_channels_first, type_to_text
from rollbeam.io.formats.lerobot.columns import FeatureColumn
from rollbeam.io.formats.lerobot.layout import LeRobotLayout
from rollbeam.io.formats.lerobot.metadata import Feature, LeRobotDataset

_KEPT_APART = ("dtype", "shape", "names", "info", "video_info", annotation.KEY)
_PREFIXES = {"obs": "observation", "actions": "action", "rewards": "next.reward"}
# Attributes travel with every batch and file.
_MAX_SPARE_TASK_BYTES = 16 << 10


def attributes_of(dataset: LeRobotDataset, layout: LeRobotLayout, mapped: Container[str]) -> Json:
    """`mapped` has the columns for which the user chose features. Those take a name that fits their use."""
    positions, features = {key: position for position, key in enumerate(dataset.features)}, {}
    elements = {}
    for name, group in layout.groups.items():
        for key, path, _ in group.leaves if group.features else ():
            kept = _kept(dataset.features.get(key), layout.columns[key])
            if name not in mapped or key.startswith(_PREFIXES[name]):
                kept |= {"key": key, "position": positions.get(key)}
            features[leaf_name(name, path)] = kept
            names = _element_names(json.loads(kept["names"]))
            if name in ("obs", "actions") and kept.get("shape") == [len(names)]:
                elements[leaf_name(name, path)] = {each: position for position, each in enumerate(names)}
    fps = int(dataset.fps) if dataset.fps.is_integer() else dataset.fps
    return {"fps": fps, "robot_type": dataset.robot_type, "features": features, POSITIONS: elements}


def _element_names(names: Any) -> list[str]:
    """info.json has a list, lists under headings such as `motors`, or a position for each name."""
    if isinstance(names, dict):
        if all(isinstance(each, int) for each in names.values()):
            return sorted(names, key=names.__getitem__)
        names = list(names.values())
    if not isinstance(names, list):
        return []
    return [str(name) for each in names for name in (each if isinstance(each, list) else [each])]


def _kept(feature: Feature | None, column: FeatureColumn) -> Json:
    is_camera, space, body = column.kind in ("image", "video"), column.space, feature.body if feature else {}
    kept: Json = {"is_camera": is_camera, "names": json.dumps(body.get("names"))}
    others = {key: value for key, value in body.items() if key not in _KEPT_APART}
    if isinstance(info := body.get("info"), dict):  # Less what describes a video's encoding.
        others["info"] = {
            key: info[key] for key in info if not key.startswith(("video.", "has_audio", "audio."))
        }
    if column.depth and isinstance(space, Tensor) and space.shape[-1] == 1:
        others["info"] = others.get("info", {}) | {"is_depth_map": True, "depth_unit": column.depth.unit}
    if isinstance(space, Tensor):
        kept |= {"dtype": space.dtype, "shape": list(space.shape)}
        if is_camera and feature and feature.shape and is_channels_first(body["shape"]):
            kept["channels_first"] = True
    elif feature and feature.dtype == "language" and column.arrow is not None:
        kept["language"] = type_to_text(column.arrow)
    return kept | {"others": json.dumps(others)}


def with_spare_tasks(attributes: Json, spare: Mapping[int, str]) -> Json:
    """Adds the tasks that no frame has, by number, unless they are many."""
    if not 0 < sum(len(text) + 16 for text in spare.values()) <= _MAX_SPARE_TASK_BYTES:
        return attributes
    return attributes | {"spare_tasks": {str(number): text for number, text in spare.items()}}


def spare_tasks(spec: Spec) -> dict[int, str]:
    kept = spec.attributes.get("spare_tasks") or {}
    return {int(number): text for number, text in kept.items() if text is not None}


def leaf_name(column: str, path: str) -> str:
    return f"{column}.{path}" if path else column


def kept_features(spec: Spec) -> Mapping[str, Mapping[str, Any]]:
    """By `leaf_name`, what is known of the features that columns were read from."""
    features, edited = spec.attributes.get("features") or {}, spec.attributes.get(EDITED) or {}
    return {name: kept | {"names": "null"} if name in edited else kept for name, kept in features.items()}
