"""Where a data file's episodes start and end, from its index columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Tensor
from rollbeam.errors import DataError
from rollbeam.io.formats.lerobot.columns import FeatureColumn, converted
from rollbeam.io.formats.lerobot.layout import DONE, TASK_INDEX, TERMINATED, TRUNCATED, LeRobotLayout
from rollbeam.io.formats.lerobot.rows import RowCursor

_SCAN_ROWS = 1 << 16
_EPISODE, _FRAME = "episode_index", "frame_index"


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


def as_numbers(column: pa.Array) -> Array:
    """A scalar column as floats, with NaN for null."""
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def scan(
    file: pq.ParquetFile,
    columns: Mapping[str, FeatureColumn],
    layout: LeRobotLayout,
    warn: Callable[[str], None],
) -> tuple[EpisodeTable, set[int]]:
    """Find a data file's episodes, and the task numbers that they use. The file has at least one row."""
    if _EPISODE not in columns or not columns[_EPISODE].is_number:
        raise DataError(f"there is no column {_EPISODE} with a number in each row", "Check data_path.")
    wanted = (_EPISODE, _FRAME, DONE, TERMINATED, TRUNCATED, TASK_INDEX)
    names = [name for name in wanted if name in columns and columns[name].is_number]
    cursor, rows = RowCursor(file, names, _SCAN_ROWS), file.metadata.num_rows
    starts, numbers, backwards, repeats, tasks = [], [], [], [], set[int]()
    flagged, uneven, before = 0, 0, dict.fromkeys(wanted, np.nan)
    for start in range(0, rows, _SCAN_ROWS):
        stop = min(rows, start + _SCAN_ROWS)
        read = {
            name: as_numbers(converted(name, stored, columns[name], nullable=True))
            for name, stored in cursor.take(start, stop).items()
        }
        # Each array starts with the row before the range.
        values = {
            name: np.append(before[name], read.get(name, np.full(stop - start, np.nan))) for name in wanted
        }
        before = {name: values[name][-1] for name in wanted}
        episode = values[_EPISODE]
        if not (whole := _is_whole(episode[1:])).all():
            raise DataError(f"row {start + np.argmin(whole)} has no whole {_EPISODE}", "Repair the row.")
        same = episode[1:] == episode[:-1]
        with np.errstate(invalid="ignore"):
            advance = np.diff(values[_FRAME])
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
        warn(f"{_FRAME} skips or repeats in some episodes. new_obs is the next stored frame all the same.")
    problems = _out_of_order(table, np.concatenate(backwards))
    return EpisodeTable(table.numbers, offsets, padded, problems), tasks


def _is_whole(values: Array) -> Array:
    return np.asarray((np.abs(values) < 2**53) & (values == np.floor(values)))


def _padded(file: pq.ParquetFile, layout: LeRobotLayout, offsets: Array, repeats: Array) -> Array:
    """LeRobot's evaluation script adds a frame with the final observation, and copies the rest into it."""
    padded = np.isin(offsets[1:] - 1, repeats)
    names = [*layout.action.values(), *filter(None, [layout.reward])]
    names = [name for name in names if isinstance(layout.columns[name].space, Tensor)]
    cursor = RowCursor(file, [name for name in names if name not in layout.cameras], 1024)
    for episode in np.flatnonzero(padded):
        pairs = cursor.take(int(offsets[episode + 1]) - 2, int(offsets[episode + 1]))
        padded[episode] = all(pair[:1].equals(pair[1:]) for pair in pairs.values())
    return padded


def _out_of_order(table: EpisodeTable, backwards: Array) -> dict[int, DataError]:
    remedy = f"Sort the file by {_EPISODE} and {_FRAME}."
    episodes, firsts = np.unique(np.searchsorted(table.offsets, backwards, "right") - 1, return_index=True)
    problems = {
        number: DataError(f"{_FRAME} goes backwards at row {row}", remedy)
        for number, row in zip(table.numbers[episodes].tolist(), backwards[firsts].tolist(), strict=True)
    }
    numbers, counts = np.unique(table.numbers, return_counts=True)
    return problems | dict.fromkeys(
        numbers[counts > 1].tolist(), DataError("its rows are not together", remedy)
    )
