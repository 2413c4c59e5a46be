"""The `rlds` format."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rollbeam.episodes.batch import BATCH_BYTES, Episodes
from rollbeam.errors import DataError
from rollbeam.io.formats.contract import (
    CutShort,
    Format,
    History,
    Notes,
    Part,
    Source,
    Survey,
    Task,
    located,
    open_source,
)
from rollbeam.io.formats.manifests import datasets_in
from rollbeam.io.formats.rlds.example import Example
from rollbeam.io.formats.rlds.final_observations import FinalObservations
from rollbeam.io.formats.rlds.records import RecordReader
from rollbeam.io.formats.rlds.shards import FEATURES, INFO, Shard, find_shards, is_shard_name
from rollbeam.io.formats.rlds.steps import Piece, RldsEpisode, batch_of

# A task ends at the first of these: bytes as stored, bytes once decoded, and records.
_TASK_BYTES = 64 << 20
_TASK_DECODED_BYTES = 256 << 20
_TASK_RECORDS = 5_000


@dataclass(frozen=True)
class _Stretch:
    offset: int
    records: range


class Rlds(Format):
    """The reader of RLDS datasets.

    A part is one shard. The metadata is not among its files, as that changes when shards are added.
    """

    def recognises(self, source: Source) -> bool:
        names = [entry.location.name for entry in source.files]
        if not any(map(is_shard_name, names)):
            return any(INFO in files for files in datasets_in(source, FEATURES).values())
        return FEATURES in names or all(is_shard_name(name) or name.endswith(".json") for name in names)

    def parts(self, source: Source) -> list[Part]:
        if [entry.location for entry in source.files] == [source.root]:
            return self._named_shard(source)
        datasets = datasets_in(source, FEATURES)
        owned = {entry.location for files in datasets.values() for entry in files.values()}
        for entry in source.files:
            if is_shard_name(entry.location.name) and entry.location not in owned:
                raise _without_features(entry.location)
        columns = self.options.columns
        return [part for folder, files in datasets.items() for part in find_shards(folder, files, columns)]

    def _named_shard(self, source: Source) -> list[Part]:
        """Naming shards is the way to choose a split. Their metadata is beside them."""
        folder = source.root.parent
        files = {name: entry for name in (FEATURES, INFO) for entry in (folder / name).files()[:1]}
        if FEATURES not in files:
            raise _without_features(source.root)
        parts = find_shards(folder, files | {source.root.name: source.files[0]}, self.options.columns)
        return [
            replace(part, detail=replace(part.detail, warnings=part.detail.layout.warnings)) for part in parts
        ]

    def survey(self, part: Part) -> Survey:
        shard: Shard = part.detail
        digest = hashlib.sha256(repr((shard.split, shard.position)).encode())
        stretches, count, first, offset, budget = [], 0, 0, 0, None
        with open_source(part.location) as opened:
            records = RecordReader(opened)
            while found := records.next(f"{part.location}, record {count}"):
                digest.update(len(found[0]).to_bytes(8))
                digest.update(found[0])
                budget = budget or _task_bytes(found[0], shard)
                del found  # A record can be hundreds of MB.
                count += 1
                if opened.tell() - offset >= (budget or _TASK_BYTES) or count - first >= _TASK_RECORDS:
                    stretches.append(_Stretch(offset, range(first, count)))
                    first, offset = count, opened.tell()
        if count < (shard.records or 0):
            raise CutShort(
                f"the file ends after {count} of the {shard.records} records that {INFO} lists",
                "Restore it, or correct shardLengths there.",
                place=part.location,
            )
        stretches += [_Stretch(offset, range(first, count))] * (count > first)
        return Survey(part, digest.hexdigest(), stretches)

    def plan(self, surveys: Sequence[Survey], history: History, notes: Notes) -> Iterator[Task]:
        for survey in (survey for survey in surveys if not survey.converted):
            shard: Shard = survey.part.detail
            for warning in shard.warnings:
                notes.warn(f"{shard.folder}: {warning}")
            if shard.records not in (None, sum(len(stretch.records) for stretch in survey.detail)):
                notes.warn(f"{shard.folder}: some shards have more records than {INFO} lists. All were read.")
            for stretch in survey.detail:
                yield Task((survey.part.key,), None, replace(survey, detail=stretch), named_ids=False)

    def read(self, task: Task, notes: Notes) -> Iterator[Episodes]:
        survey: Survey = task.detail
        shard: Shard = survey.part.detail
        for pieces in _in_batches(self._pieces(survey, notes)):
            ids = survey.ids([piece.record for piece in pieces])
            with located(f"{survey.part.location}, from record {pieces[0].record}"):
                batch = batch_of(pieces, ids, shard.layout, shard.split)
            yield batch

    def _pieces(self, survey: Survey, notes: Notes) -> Iterator[Piece]:
        shard: Shard = survey.part.detail

        def warn(message: str) -> None:
            notes.warn(f"{shard.folder}: {message}")

        finals = FinalObservations(shard.layout, warn)
        with open_source(survey.part.location) as opened:
            opened.seek(survey.detail.offset)
            records = RecordReader(opened)
            for number in survey.detail.records:
                place, rows = f"{survey.part.location}, record {number}", 0
                if (found := records.next(place)) is None:
                    raise DataError("the file has shrunk since it was listed", "Run again.", place=place)
                try:
                    records.check(*found)
                    example = Example(found[0])
                    del found
                    record = RldsEpisode(example, shard.layout)
                    if record.is_invalid:
                        notes.counts["invalid_episodes"] += 1
                        warn("episodes flagged invalid were left out, as RLDS asks.")
                    for piece in () if record.is_invalid else record.pieces(number, warn):
                        finals.check(piece)
                        rows += piece.rows
                        yield piece
                    del example, record
                except DataError as error:
                    rest = f" (from step {rows} on)" if rows else ""
                    self.reject(DataError(error, place=f"{place}{rest}"), notes)


def _without_features(shard: object) -> DataError:
    return DataError(
        f"there is no {FEATURES} beside it, and only that file gives the shapes",
        "Copy it from the dataset's folder.",
        place=shard,
    )


def _task_bytes(data: bytes, shard: Shard) -> int | None:
    """How much of the shard makes a task, if the rest grows as much when decoded as this record does."""
    with contextlib.suppress(DataError):  # `read` reports it.
        record = RldsEpisode(Example(data), shard.layout)
        if record.steps:
            return min(_TASK_BYTES, 1 + _TASK_DECODED_BYTES * len(data) // (record.steps * record.row_bytes))
    return None


def _in_batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    held: list[Piece] = []
    size, held_form = 0, None
    for piece in pieces:
        form = piece.form
        if held and (size + piece.nbytes > BATCH_BYTES // 2 or form != held_form):
            yield held
            held, size = [], 0
        held.append(piece)
        size, held_form = size + piece.nbytes, form
    if held:
        yield held
