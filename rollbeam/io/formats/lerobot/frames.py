"""Decoding a range of frames, and pairing each with the one after it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollbeam.episodes.batch import Ending, Episodes, build_episodes
from rollbeam.episodes.columns import arrow_type, encode
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Tensor
from rollbeam.errors import DataError, option
from rollbeam.io.formats.contract import Survey
from rollbeam.io.formats.lerobot.columns import converted, numbers
from rollbeam.io.formats.lerobot.episode_table import as_numbers
from rollbeam.io.formats.lerobot.layout import DONE, TASK_INDEX, TERMINATED, TRUNCATED, LeRobotLayout
from rollbeam.io.formats.lerobot.rows import RowCursor, RowError
from rollbeam.io.formats.lerobot.survey import DataFileSurvey
from rollbeam.io.formats.lerobot.video import Camera, match_frames

_TIMESTAMP = "timestamp"
# By camera, the clip that was matched last and its rows' frames.
Matches = dict[str, tuple[object, Array]]


@dataclass(frozen=True)
class FrameBlock:
    """Rows `start:stop` of a file, decoded, by feature."""

    start: int
    stop: int
    features: Mapping[str, pa.Array]


class Decoder:
    """Decodes a task's ranges in order. `matches` outlives it, as a long episode spans many tasks."""

    def __init__(self, file: pq.ParquetFile, survey: Survey, matches: Matches) -> None:
        self._contents: DataFileSurvey = survey.detail
        self._fingerprint, self._matches = survey.fingerprint, matches
        self._cameras = {name: Camera() for name in self._contents.layout.cameras}
        self._times = (
            RowCursor(file, [_TIMESTAMP], 1 << 16) if _TIMESTAMP in file.schema_arrow.names else None
        )
        self._episode_times: tuple[int, Array] | None = None

    def close(self) -> None:
        for camera in self._cameras.values():
            camera.close()

    def stored(self, stored: Mapping[str, pa.Array], start: int, stop: int) -> dict[str, pa.Array]:
        """The features that the data file holds. Raises `RowError`, counting from `start`."""
        layout = self._contents.layout
        needed = {*layout.observation.values(), *layout.action.values()}
        return {
            name: converted(name, column[start:stop], layout.columns[name], nullable=name not in needed)
            for name, column in stored.items()
        }

    def filmed(self, episode: int, start: int, stop: int) -> dict[str, pa.Array]:
        """The video features for the file's rows `start:stop`, which are in one episode."""
        table, features = self._contents.table, {}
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
            features[name] = encode(pixels, space, stop - start, name)
        return features

    def _timestamps(self, episode: int) -> Array:
        if self._episode_times is None or self._episode_times[0] != episode:
            start, stop = map(int, self._contents.table.offsets[episode : episode + 2])
            times = np.arange(stop - start) / self._contents.fps
            if self._times is not None:
                try:
                    stored = self._times.take(start, stop)[_TIMESTAMP]
                    times = numbers(_TIMESTAMP, stored, Tensor("float64", ())).astype(np.float64)
                except RowError as error:
                    raise DataError(error, place=f"step {error.row}") from error
            if self._contents.table.padded[episode]:
                times[-1] = times[-2] + 1 / self._contents.fps
            self._episode_times = episode, times
        return self._episode_times[1]


def _field(layout: LeRobotLayout, members: Mapping[str, str], block: FrameBlock) -> pa.Array:
    columns = [block.features[name] for name in members.values()]
    if len(columns) > 1:
        return pa.StructArray.from_arrays(columns, fields=list(arrow_type(layout.space(members))))
    return columns[0] if columns else encode({}, layout.space(members), block.stop - block.start, "obs")


def _endings(layout: LeRobotLayout, block: FrameBlock, rows: Array) -> Array:
    """`next.done` alone does not say why an episode ended. Beside `next.truncated` it does."""
    absent = np.full(len(rows), np.nan)
    done, terminated, truncated = (
        as_numbers(block.features[name].take(rows))
        if name in layout.columns and layout.columns[name].is_number
        else absent
        for name in (DONE, TERMINATED, TRUNCATED)
    )
    is_terminated = (terminated > 0) | ((done > 0) & (truncated == 0) & np.isnan(terminated))
    is_truncated = (truncated > 0) | ((done > 0) & (terminated == 0) & np.isnan(truncated))
    endings = is_terminated + 2 * is_truncated
    return np.where(endings == Ending.OPEN, Ending.UNKNOWN, endings)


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
    obs = seen = _field(layout, layout.observation, block)
    if ends[-1] > size and following is not None and following.start == block.stop:
        seen = pa.concat_arrays([obs, _field(layout, layout.observation, following)[:1]])
    after = np.arange(1, size + 1)
    is_last = np.isin(after, ends)
    rows = np.flatnonzero(~np.isin(after, ends[table.padded]))

    def kept(column: pa.Array) -> pa.Array:
        return column if len(rows) == size else column.take(rows)

    extras = {ours: kept(block.features[name]) for ours, name in layout.extras.items()}
    if TASK_INDEX in layout.columns and layout.columns[TASK_INDEX].is_number:
        known = pa.array(np.array(list(contents.tasks), np.float64))
        positions = pc.index_in(pa.array(as_numbers(kept(block.features[TASK_INDEX]))), known)
        extras[layout.task_column] = pa.array(list(contents.tasks.values()), pa.string()).take(positions)
    spaces = {ours: layout.columns[name].space for ours, name in layout.extras.items()}
    if "action_logp" in spaces and layout.columns["action_logp"].is_number:
        del spaces["action_logp"]  # It is always stored as float64.
    ended = (stops == ends - table.padded)[pieces]
    return build_episodes(
        ids=survey.ids(table.numbers[pieces]),
        lengths=(stops - starts)[pieces],
        first_t=(block.start + starts - table.offsets[:-1])[pieces],
        endings=np.where(ended, _endings(layout, block, stops[pieces] - 1), Ending.OPEN),
        obs=kept(obs),
        new_obs=seen.take(pa.array(after[rows], mask=(is_last | (after >= len(seen)))[rows])),
        actions=kept(_field(layout, layout.action, block)),
        rewards=kept(block.features[layout.reward]).cast(pa.float64(), safe=False) if layout.reward else None,
        extras=extras,
        spaces=spaces | {"obs": layout.space(layout.observation), "actions": layout.space(layout.action)},
    )
