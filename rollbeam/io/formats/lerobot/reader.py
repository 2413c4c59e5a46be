"""The `lerobot` format."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollbeam.episodes.batch import BATCH_BYTES, Episodes
from rollbeam.errors import DataError
from rollbeam.io.formats.contract import Format, History, Notes, Part, Source, Survey, Task
from rollbeam.io.formats.lerobot.frames import Decoder, FrameBlock, Matches, batch_of
from rollbeam.io.formats.lerobot.layout import check_mapping
from rollbeam.io.formats.lerobot.metadata import INFO, find_data_files, read_tasks
from rollbeam.io.formats.lerobot.rows import RowCursor, RowError, cut
from rollbeam.io.formats.lerobot.survey import DataFileSurvey, survey_file
from rollbeam.io.formats.manifests import datasets_in, read_json
from rollbeam.io.formats.options import ReadOptions
from rollbeam.io.formats.parquet_files import open_parquet
from rollbeam.io.storage import Entry

_TASK_DECODED_BYTES = 256 << 20
# A task that starts inside a row group reads the rows before it too, so a group is shared only so far.
_TASKS_PER_GROUP = 16


class LeRobot(Format):
    """The reader of LeRobot datasets.

    A part is one data file with its videos, and without the metadata, which changes as episodes come.
    """

    takes_mapping = True

    @dataclass(frozen=True)
    class Options:
        videos: bool = True

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._tasks: dict[Entry, dict[int, str]] = {}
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
        videos = self.format_options.videos
        return [part for folder, files in datasets.items() for part in find_data_files(folder, files, videos)]

    def survey(self, part: Part) -> Survey:
        entry = part.detail.dataset.tasks
        if entry is not None and entry not in self._tasks:
            self._tasks = {entry: read_tasks(entry)}
        return survey_file(part, self._tasks.get(entry, {}), self.options)

    def plan(self, surveys: Sequence[Survey], history: History, notes: Notes) -> Iterator[Task]:
        for survey in surveys:
            if survey.converted or survey.detail is None:
                continue
            contents: DataFileSurvey = survey.detail
            for warning in contents.warnings:
                notes.warn(f"{survey.part.detail.dataset.folder}: {warning}")
            size = max(_TASK_DECODED_BYTES, contents.group_bytes // _TASKS_PER_GROUP) // contents.row_bytes
            offsets, part = contents.table.offsets, Part(survey.part.files[:1])
            for start, stop in cut(offsets, 0, int(offsets[-1]), max(1, size)):
                share = replace(survey, part=part, detail=contents.covering(start, stop))
                yield Task((part.key,), stop - start, (share, start, stop), named_ids=False)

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
                        features = decoder.stored(stored, 0, last - first)
                    except RowError:
                        pass  # Found again below, where it costs only its own episode.
                    else:
                        yield FrameBlock(first, last, features)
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
        features = decoder.stored(stored, rows.start - first, rows.stop - first)
        return FrameBlock(rows.start, rows.stop, features | decoder.filmed(episode, rows.start, rows.stop))
    except RowError as error:
        raise DataError(error, place=f"{place}, row {rows.start + error.row}") from error
    except DataError as error:
        raise DataError(error, place=place) from error
