"""The `rlds` format's reader: finding the shards, and reading their TFRecord records as episodes."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import BATCH_BYTES, Ending, Episodes
from rollbeam.episodes.media import Media
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.io.formats.manifests import PathTemplate, datasets_in, interpreting, read_json
from rollbeam.io.formats.rlds.columns import Columns
from rollbeam.io.formats.rlds.features import (
    FEATURES,
    INFO,
    MARKS,
    METADATA,
    Example,
    Leaf,
    RldsLayout,
    lay_out,
    parse_features,
    shard_number,
)
from rollbeam.io.formats.rlds.records import check_record, read_record
from rollbeam.io.formats.rlds.steps import Piece, RldsEpisode, batch_of, restored
from rollbeam.io.formats.rlds.writer import RldsWriter
from rollbeam.io.sources.contract import (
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
    some,
)
from rollbeam.io.storage.location import Entry, Location

_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_FIELDS = ("DATASET", "SPLIT", "FILEFORMAT", "SHARD_INDEX", "NUM_SHARDS", "SHARD_X_OF_Y")
_SHARD_NAME = re.compile(r"\.tfrecords?(?:-([0-9]{1,18})(?:-of-[0-9]+)?)?$")
# A task ends at the first of these: bytes as stored, bytes once decoded, and records.
_TASK_BYTES = 64 << 20
_TASK_DECODED_BYTES = 256 << 20
_TASK_RECORDS = 5_000


@dataclass(frozen=True)
class Shard:
    """One TFRecord file of a dataset.

    `position` tells it from an identical shard of its dataset. `records` is what the metadata says.
    `columns` are those of the dataset that it was exported from, if it was.
    """

    folder: Location
    layout: RldsLayout
    columns: Columns | None
    warnings: tuple[str, ...]
    split: str | None
    position: str
    records: int | None


def is_shard_name(name: str) -> bool:
    return _SHARD_NAME.search(name) is not None


def find_shards(folder: Location, files: Mapping[str, Entry], columns: Container[str] | None) -> list[Part]:
    document = read_json(files[FEATURES])
    with interpreting(files[FEATURES].location):
        leaves = parse_features(document)
    exported = _exported(files[METADATA], leaves) if METADATA in files else None
    with interpreting(files[FEATURES].location):
        layout = exported.layout(columns) if exported else lay_out(leaves, columns)
    listed: dict[str, tuple[str | None, str, int | None]] = {}
    if INFO in files:
        document = read_json(files[INFO])
        with interpreting(files[INFO].location):
            listed = dict(_listed(document))
    warnings = list(layout.warnings)
    if absent := [name for name in listed if name not in files]:
        warnings.append(f"{INFO} lists shards that are absent, and so were not read: {some(absent)}.")
    unlisted = {name: _from_name(name) for name in files if is_shard_name(name) and name not in listed}
    if unlisted and listed:
        warnings.append(f"shards that {INFO} does not list were read too: {some(list(unlisted))}.")
    shards = listed | unlisted
    return [
        Part((entry,), Shard(folder, layout, exported, tuple(warnings), *shards[name]))
        for name, entry in files.items()
        if name in shards
    ]


def _exported(entry: Entry, leaves: Sequence[Leaf]) -> Columns | None:
    """The columns that an export's metadata describes, unless another tool has changed the features since."""
    if not set(MARKS.values()) <= set(leaves):
        return None
    document = read_json(entry)
    with interpreting(entry.location):
        columns = Columns.from_json(document["rollbeam"]) if "rollbeam" in document else None
        return columns if columns and set(columns.leaves) == set(leaves) else None


def _listed(info: Any) -> Iterator[tuple[str, tuple[str, str, int]]]:
    if (kind := info.get("fileFormat") or "tfrecord") != "tfrecord":
        raise DataError(
            f"the shards are {kind!r} files, and only TFRecord is read",
            "Rewrite them with `tfds convert_format --out_file_format=tfrecord`.",
        )
    for split in info.get("splits", ()):
        template = PathTemplate.parse(split.get("filepathTemplate") or _USUAL_TEMPLATE, _FIELDS)
        name, lengths = split["name"].encode().decode(), split.get("shardLengths", ())
        count = shard_number(len(lengths), len(lengths))
        values = {"DATASET": info.get("name", ""), "SPLIT": name, "FILEFORMAT": kind, "NUM_SHARDS": count}
        for index, length in enumerate(lengths):
            number = shard_number(index, len(lengths))
            path = template.expand(values | {"SHARD_INDEX": number, "SHARD_X_OF_Y": f"{number}-of-{count}"})
            yield path, (name, str(index), int(length))


def _from_name(name: str) -> tuple[str | None, str, None]:
    """The split and position that the usual template would have given this name."""
    match = _SHARD_NAME.search(name)
    if match is None or match[1] is None or "/" in name or "-" not in name[: match.start()]:
        return None, name, None
    return name[: match.start()].partition("-")[2], str(int(match[1])), None


class FinalObservations:
    """Watches for the two ways in which TFDS's D4RL converter makes up a final observation."""

    def __init__(self, layout: RldsLayout, warn: Callable[[str], None]) -> None:
        self._leaves = [leaf for leaf in layout.observation if leaf.dtype.startswith("float")]
        self._is_marked = layout.is_marked
        self._warn = warn
        self._previous: tuple[Array, Array] | None = None

    def check(self, piece: Piece) -> None:
        ends = [piece.arrays[leaf][-2:] for leaf in self._leaves if piece.arrays[leaf].dtype != object]
        if piece.ending == Ending.OPEN or self._is_marked or not ends:
            return
        before, final = np.concatenate([end.reshape(2, end[0].size) for end in ends], axis=1)
        if np.count_nonzero(before) > 1 and not final.any():
            self._warn("some final observations are all zeros, and may be made up. They are kept as stored.")
        # On a grid many episodes do end in one place, but its coordinates are round.
        elif (
            self._previous is not None
            and np.array_equal(final, self._previous[1])
            and not np.array_equal(before, self._previous[0])
            and np.count_nonzero(final != np.round(final)) > 1
        ):
            self._warn(
                "different episodes end in the very same observation, which may be made up. "
                "It is kept as stored."
            )
        self._previous = before, final


@dataclass(frozen=True)
class _Stretch:
    offset: int
    records: range


class Rlds(Format):
    """The reader of RLDS datasets.

    A part is one shard. The metadata is not among its files, as that changes when shards are added.
    """

    writer = RldsWriter
    has_sidecars = True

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
        files = {name: entry for name in (FEATURES, INFO, METADATA) for entry in (folder / name).files()[:1]}
        if FEATURES not in files:
            raise _without_features(source.root)
        parts = find_shards(folder, files | {source.root.name: source.files[0]}, self.options.columns)
        return [
            replace(part, detail=replace(part.detail, warnings=part.detail.layout.warnings)) for part in parts
        ]

    def dataset_of(self, part: Part) -> Location:
        shard: Shard = part.detail
        return shard.folder

    def survey(self, part: Part) -> Survey:
        shard: Shard = part.detail
        digest = hashlib.sha256(repr((shard.split, shard.position)).encode())
        stretches, count, first, offset, budget = [], 0, 0, 0, None
        with open_source(part.location) as opened:
            while found := read_record(opened, f"{part.location}, record {count}"):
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
                yield Task((survey.part.key,), None, replace(survey, detail=stretch), shard.layout.is_marked)

    def read(self, task: Task, notes: Notes) -> Iterator[Episodes]:
        survey: Survey = task.detail
        shard: Shard = survey.part.detail
        for pieces in _in_batches(self._pieces(survey, notes)):
            ids = self._ids(survey, pieces)
            with located(f"{survey.part.location}, from record {pieces[0].record}"):
                if shard.columns is None:
                    batch = batch_of(pieces, ids, shard.layout, shard.split)
                else:
                    batch = restored(pieces, ids, shard.columns, self.options.columns)
            yield batch.with_media(Media.merged(piece.media for piece in pieces))

    def _ids(self, survey: Survey, pieces: Sequence[Piece]) -> pa.StringArray:
        if not survey.part.detail.layout.is_marked:
            return survey.ids([piece.record for piece in pieces])
        prefix = f"{survey.identity[:16]}-" if self.options.id_scope == "file" else ""
        return pa.array([prefix + piece.eps_id for piece in pieces], pa.string())

    def _pieces(self, survey: Survey, notes: Notes) -> Iterator[Piece]:
        shard: Shard = survey.part.detail

        def warn(message: str) -> None:
            notes.warn(f"{shard.folder}: {message}")

        finals = FinalObservations(shard.layout, warn)
        with open_source(survey.part.location) as opened:
            opened.seek(survey.detail.offset)
            for number in survey.detail.records:
                place, rows = f"{survey.part.location}, record {number}", 0
                if (found := read_record(opened, place)) is None:
                    raise DataError("the file has shrunk since it was listed", "Run again.", place=place)
                try:
                    check_record(*found)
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
