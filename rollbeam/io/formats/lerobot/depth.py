"""Depth videos, whose pixels are 12-bit codes for distances."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError

CODES = 1 << 12
_PARAMETERS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}  # LeRobot's defaults.


@dataclass(frozen=True)
class DepthScale:
    """How codes map to depths. The distances are in metres, and `unit` is that of the recorded frames.

    `is_stated` is false if the metadata only marks the feature as depth, and the defaults stand in.
    """

    depth_min: float
    depth_max: float
    shift: float
    use_log: bool
    unit: str
    is_stated: bool

    @classmethod
    def of(cls, feature: Mapping[str, Any]) -> "DepthScale | None":
        """The scale of a feature in info.json, or None if it holds no depth."""
        info = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
        stated = {
            name: info[f"video.{name}"] for name in _PARAMETERS if info.get(f"video.{name}") is not None
        }
        if not (stated or info.get("is_depth_map") or info.get("video.is_depth_map")):
            return None
        *distances, use_log = (_PARAMETERS | stated).values()
        low, high, shift = map(float, distances)
        if not (low < high and math.isfinite(low + high + shift) and (low + shift > 0 or not use_log)):
            raise DataError(
                f"depth_min {low}, depth_max {high} and shift {shift} make no scale of depths",
                "Give the values that the video was encoded with.",
            )
        return cls(
            low, high, shift, bool(use_log), "m" if info.get("depth_unit") == "m" else "mm", bool(stated)
        )

    @property
    def info(self) -> dict[str, Any]:
        """What a feature's `info` says of this scale."""
        stated = {f"video.{name}": getattr(self, name) for name in _PARAMETERS}
        return stated | {"is_depth_map": True, "depth_unit": self.unit}

    def depths(self) -> Array:
        """Each code's depth in `unit`. Millimetres are whole numbers, unless that would merge two codes."""
        ends = [
            math.log(end + self.shift) if self.use_log else end for end in (self.depth_min, self.depth_max)
        ]
        # In float32 and in LeRobot's order, so that millimetres round as they do there.
        spread = np.arange(CODES, dtype=np.float32) * ((ends[1] - ends[0]) / (CODES - 1)) + ends[0]
        if self.use_log:  # numpy's exp of float32 is less exact than torch's, and varies with the processor.
            spread = np.exp(spread, dtype=np.float64).astype(np.float32) - self.shift
        metres = np.clip(spread, self.depth_min, self.depth_max)
        if self.unit == "m":
            return np.asarray(metres)
        whole = np.rint(metres * 1000)
        fits = whole[0] >= 0 and whole[-1] < 1 << 16 and np.diff(whole).all()
        return np.asarray(whole.astype(np.uint16) if fits else metres * 1000)
