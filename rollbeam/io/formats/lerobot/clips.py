"""Each episode's part of a video, and what becomes of parts that overlap."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from rollbeam.io.storage.location import Entry


@dataclass(frozen=True)
class Clip:
    """An episode's part of a video, in seconds. `entry` is None if the file is missing.

    `overlaps` is an episode that the metadata gives some of the same frames. If the clip was moved to end
    that, `video_frames` is how many frames the whole video must have for the new place to be right.
    """

    name: str
    entry: Entry | None
    start: float = 0.0
    stop: float = math.inf
    overlaps: int | None = None
    video_frames: int | None = None


def untangled(clips: Mapping[int, Clip], lengths: Mapping[int, int], fps: float) -> dict[int, Clip]:
    """Those of one video's clips, by episode, that overlap.

    LeRobot appends episodes to a video in order. They are put back in that order if it moves no other clip.
    """
    half, overlaps = 0.5 / fps, dict[int, int]()
    reach, furthest = -math.inf, 0
    for number in sorted(clips, key=lambda number: clips[number].start):
        clip = clips[number]
        if clip.start < reach - half:
            overlaps[number] = furthest
            overlaps.setdefault(furthest, number)
        if (end := min(clip.stop, clip.start + lengths[number] / fps)) > reach:
            reach, furthest = end, number
    if not overlaps:
        return {}
    order = sorted(clips)
    *firsts, frames = itertools.accumulate((lengths[number] for number in order), initial=0)
    starts = {number: first / fps for number, first in zip(order, firsts, strict=True)}
    if any(abs(starts[number] - clips[number].start) > half for number in clips.keys() - overlaps.keys()):
        return {number: replace(clips[number], overlaps=other) for number, other in overlaps.items()}
    return {
        number: replace(
            clips[number],
            start=starts[number],
            stop=starts[number] + lengths[number] / fps,
            overlaps=other,
            video_frames=frames,
        )
        for number, other in overlaps.items()
    }
