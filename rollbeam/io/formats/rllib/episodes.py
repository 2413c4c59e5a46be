"""RLlib's episode files. Each chunk says which steps it holds, so their order does not matter."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes, offsets_of
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.io.exports.rllib_episodes import RllibEpisodesWriter
from rollbeam.io.formats.contract import History, Notes, Part, Source, Survey, Task
from rollbeam.io.formats.numbering import EpisodeRuns
from rollbeam.io.formats.parquet_files import first_schema, open_parquet
from rollbeam.io.formats.rllib.chunks import Header, decode_chunks, read_header, unpack
from rollbeam.io.formats.rllib.losses import Flushed, next_steps, report_abandoned, report_gaps
from rollbeam.io.formats.rllib.recorder import (
    ONE_FORMAT,
    RecordedFormat,
    by_write,
    named_fingerprint,
    report_missing_blocks,
)
from rollbeam.io.formats.rllib.salvage import malformed, salvaged
from rollbeam.io.formats.rllib.steps import Numbered, to_episodes
from rollbeam.io.formats.rllib.stretches import Extent, FileRange, in_tasks, row_batches
from rollbeam.io.storage import Location

_COLUMN = "item"
_TASK_BYTES = 32 << 20
# Unpacked, a chunk takes about ten times its stored size.
_DECODED_TOGETHER_BYTES = 2 << 20
_NUMBERS = np.dtype(
    [("row", "i8"), ("first_t", "i8"), ("steps", "i8"), ("ending", "u1"), ("digest", "i8")], align=True
)


@dataclass(frozen=True)
class _Chunks:
    """The id and the `_NUMBERS` of each chunk."""

    ids: pa.StringArray
    numbers: Array

    def take(self, chosen: Array) -> "_Chunks":
        return _Chunks(self.ids.take(chosen), self.numbers[chosen])

    @property
    def runs(self) -> EpisodeRuns:
        return EpisodeRuns(self.ids, self.numbers["steps"].copy(), self.numbers["ending"].copy())

    @classmethod
    def concat(cls, parts: "Sequence[_Chunks]") -> "_Chunks":
        ids = pa.concat_arrays([part.ids for part in parts])
        return cls(ids, np.concatenate([part.numbers for part in parts]))


@dataclass(frozen=True)
class _File:
    chunks: _Chunks
    extent: Extent
    problems: list[str]


class RllibEpisodes(RecordedFormat):
    writer = RllibEpisodesWriter
    marks_actions = True

    def recognises(self, source: Source) -> bool:
        schema = first_schema(source)
        return schema is not None and schema.names == [_COLUMN] and _has_cells(schema)

    def survey(self, part: Part) -> Survey:
        headers: dict[int, Header] = {}
        notes = Notes()
        with open_parquet(part.location) as file:
            extent = Extent.of(file)
            if extent.rows and not _has_cells(file.schema_arrow):
                raise DataError(
                    f"there is no binary column {_COLUMN!r}, so this is not one of RLlib's episode files",
                    ONE_FORMAT,
                    place=part.location,
                )
        for row, cell in _cells(FileRange(part.location, 0, extent.rows)):
            try:
                with malformed():
                    headers[row] = read_header(cell)
            except DataError as error:
                self.reject(DataError(error, place=f"{part.location}, row {row}"), notes)
        ids = pa.array([header.eps_id for header in headers.values()], pa.string())
        numbers = np.array([(row, *header[1:]) for row, header in headers.items()], _NUMBERS)
        return Survey(part, named_fingerprint(part), _File(_Chunks(ids, numbers), extent, notes.skipped))

    def plan(self, surveys: Sequence[Survey], history: History, notes: Notes) -> Iterator[Task]:
        if not surveys:
            return
        report_missing_blocks(surveys, notes)
        notes.skipped += [text for each in surveys if not each.converted for text in each.detail.problems]
        kept = dict(
            zip((each.part.key for each in surveys), self._sift(surveys, history, notes), strict=True)
        )
        report_abandoned(
            (
                Flushed(files, EpisodeRuns.concat([kept[survey.part.key].runs for survey in files]))
                for files in by_write(surveys)
            ),
            notes,
        )
        new = (survey for survey in surveys if not survey.converted)
        pieces = (piece for survey in new for piece in _cut(survey, kept[survey.part.key]))
        yield from map(_task, in_tasks(pieces, _TASK_BYTES))

    def _sift(self, surveys: Sequence[Survey], history: History, notes: Notes) -> list[_Chunks]:
        """For each file, the chunks that have steps and repeat no other."""
        chunks = _Chunks.concat([survey.detail.chunks for survey in surveys])
        offsets = offsets_of([len(survey.detail.chunks.ids) for survey in surveys])
        is_new = np.repeat([not survey.converted for survey in surveys], np.diff(offsets))
        codes = chunks.ids.dictionary_encode().indices.to_numpy()
        row, first_t, steps, endings, digests = (chunks.numbers[name] for name in _NUMBERS.names or ())

        def place(chunk: int) -> str:
            survey = surveys[int(np.searchsorted(offsets, chunk, "right")) - 1]
            return f"{survey.part.location}, row {row[chunk]}"

        order = np.lexsort((is_new, first_t, codes))
        order = order[steps[order] > 0]
        leads = (np.diff(codes[order], prepend=-1) != 0) | (np.diff(first_t[order], prepend=-1) != 0)
        copies, originals = order[~leads], order[leads][np.cumsum(leads)[~leads] - 1]
        exact = digests[copies] == digests[originals]
        notes.counts["repeats_dropped"] += int(steps[copies[exact & is_new[copies]]].sum())
        for copy, original in np.stack([copies, originals], 1)[~exact & is_new[copies]].tolist():
            error = DataError(
                f"episode {chunks.ids[copy].as_py()} has other values from step {first_t[copy]} on than in "
                f"{place(original)}",
                "Remove one of the two.",
                place=place(copy),
            )
            self.reject(error, notes)

        order = order[leads]
        ends = first_t[order] + steps[order]
        goes_on = np.diff(codes[order], prepend=-1) == 0
        expected = next_steps(chunks.ids.take(order), history.open_episodes)
        expected[goes_on] = np.maximum(expected, np.roll(ends, 1))[goes_on]
        new = np.flatnonzero(is_new[order])
        report_gaps(chunks.ids.take(order[new]), first_t[order[new]], expected[new], notes)

        # A chunk without steps can still say that its episode has ended.
        closing = np.flatnonzero((steps == 0) & (endings != Ending.OPEN))
        said = {(codes[chunk], first_t[chunk]): endings[chunk] for chunk in closing}
        for chunk in order[np.isin(codes[order], codes[closing]) & (endings[order] == Ending.OPEN)]:
            endings[chunk] = said.get((codes[chunk], first_t[chunk] + steps[chunk]), Ending.OPEN)
        order.sort()
        return [chunks.take(chosen) for chosen in np.split(order, np.searchsorted(order, offsets[1:-1]))]

    def read(self, task: Task, notes: Notes) -> Iterator[Episodes]:
        chunks = _Chunks.concat([chunks for _, chunks in task.detail])
        held: list[tuple[int, Location, bytes]] = []
        held_bytes = 0
        for found in self._planned_cells(task, notes):
            held.append(found)
            held_bytes += len(found[2])
            if held_bytes >= _DECODED_TOGETHER_BYTES:
                yield from self._decode(chunks, held, notes)
                held, held_bytes = [], 0
        if held:
            yield from self._decode(chunks, held, notes)

    def _planned_cells(self, task: Task, notes: Notes) -> Iterator[tuple[int, Location, bytes]]:
        """Each cell with its position among the task's chunks."""
        start = 0
        for location, chunks in task.detail:
            rows = chunks.numbers["row"].tolist()
            positions = {row: position for position, row in enumerate(rows, start)}
            start += len(rows)
            try:
                for row, cell in _cells(FileRange(location, rows[0], rows[-1] + 1)):
                    if row in positions:
                        yield positions[row], location, cell
            except DataError as error:
                self.reject(error, notes)

    def _decode(
        self, planned: _Chunks, cells: list[tuple[int, Location, bytes]], notes: Notes
    ) -> list[Episodes]:
        chunks = planned.take(np.array([position for position, *_ in cells]))

        def decode(chosen: Array) -> Episodes:
            some = chunks.take(chosen)
            states = [unpack(cells[index][2]) for index in chosen.tolist()]
            columns = decode_chunks(states, some.numbers["steps"].tolist())
            return to_episodes(Numbered(some.runs, some.numbers["first_t"].copy()), columns)

        def reject(index: int, cause: DataError) -> None:
            self.reject(
                DataError(cause, place=f"{cells[index][1]}, row {chunks.numbers['row'][index]}"), notes
            )

        return salvaged(len(cells), decode, reject)


def _has_cells(schema: pa.Schema) -> bool:
    return schema.names.count(_COLUMN) == 1 and schema.field(_COLUMN).type in (pa.binary(), pa.large_binary())


def _cells(stretch: FileRange) -> Iterator[tuple[int, bytes]]:
    with open_parquet(stretch.location) as file:
        for row, batch in row_batches(file, stretch, Extent.of(file).large_cells_per_batch):
            yield from enumerate(batch[_COLUMN].to_pylist(), row)


def _cut(survey: Survey, chunks: _Chunks) -> Iterator[tuple[Location, int, tuple[Location, _Chunks]]]:
    location = survey.part.location
    for start, stop, size in survey.detail.extent.cut(0, _TASK_BYTES):
        chosen = np.arange(*np.searchsorted(chunks.numbers["row"], [start, stop]))
        if chosen.size:
            yield location, size, (location, chunks.take(chosen))


def _task(held: list[tuple[Location, _Chunks]]) -> Task:
    keys = tuple(dict.fromkeys(location.url for location, _ in held))
    return Task(keys, sum(int(chunks.numbers["steps"].sum()) for _, chunks in held), held)
