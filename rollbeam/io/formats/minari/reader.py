"""The `minari` format."""

import collections
import contextlib
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from rollbeam.episodes.batch import BATCH_BYTES, Episodes, concat
from rollbeam.episodes.spaces import Space, row_bytes
from rollbeam.errors import DataError
from rollbeam.io.dataset.identity import step_digests
from rollbeam.io.dataset.metadata import text_digest
from rollbeam.io.formats import flat
from rollbeam.io.formats.hdf5 import Group, open_hdf5
from rollbeam.io.formats.isolation import isolated, made_progress
from rollbeam.io.formats.minari import steps, storages
from rollbeam.io.formats.minari import storages as hdf5_storage
from rollbeam.io.formats.minari.ordering import CHUNK_ROWS
from rollbeam.io.formats.minari.steps import FILE_NAME, Metadata, parse_metadata, read_json
from rollbeam.io.formats.minari.writer import MinariWriter
from rollbeam.io.sources.contract import (
    Format,
    History,
    Notes,
    Part,
    ReadOptions,
    Source,
    Survey,
    Task,
    content_hash,
    located,
    open_source,
    skippable,
)
from rollbeam.io.sources.discovery import partition
from rollbeam.io.storage.location import Entry, Location

_TABLE = re.compile(r"/[0-9]{1,18}/part-[0-9]+\.(arrow|parquet)$")
_TASK_EPISODES = 500
_MOST_SHARES = 256


@dataclass(frozen=True)
class _Table:
    """What surveying learns of an episode that has a table of its own."""

    spaces: tuple[Space, Space]
    steps: int  # As its metadata says, or 0.
    warnings: tuple[str, ...]
    order: tuple[int, ...] = ()


def _kind_and_folders(survey: Survey) -> tuple[bool, list[str]]:
    # Above an episode's own folder, whose number could pass for part of a date.
    return isinstance(survey.detail, _Table), partition(survey.part.location.parent)


class Minari(Format):
    """The reader of Minari datasets.

    A part is an HDF5 file, or one episode's table with, as detail, how many its dataset has.

    So a dataset of tables that grows has new parts, and its old ones stay as they were.
    """

    writer = MinariWriter
    has_sidecars = True

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._metadata: dict[Location, Metadata] = {}

    def recognises(self, source: Source) -> bool:
        if any(entry.location.name == hdf5_storage.FILE_NAME for entry in source.files):
            return True
        listed = {entry.location for entry in source.ending_in(FILE_NAME)}
        # Other tools also write numbered folders of parts.
        for folder in list(_tables(source))[:3]:
            for location in listed & {place / FILE_NAME for place in (folder, folder.parent)}:
                with contextlib.suppress(DataError), open_source(location) as opened:
                    if re.search(rb'"(total_steps|observation_space)"', opened.read(1 << 16)):
                        return True
        return False

    def parts(self, source: Source) -> list[Part]:
        tables = _tables(source)
        sizes = collections.Counter(folder.parent for folder in tables)
        described = {entry.location.parent: entry for entry in source.ending_in(FILE_NAME)}
        parts = []
        for entry in source.files:
            folder = entry.location.parent
            if folder in tables and tables[folder][0] == entry:
                parts.append(Part(tuple(tables[folder]), sizes[folder.parent]))
            elif entry.location.name == hdf5_storage.FILE_NAME or entry.location == source.root:
                parts.append(Part((entry, described[folder]) if folder in described else (entry,)))
        return parts

    def dataset_of(self, part: Part) -> Location | None:
        return None if part.detail is None else part.location.parent.parent

    def survey(self, part: Part) -> Survey:
        if part.detail is None:
            notes = Notes()
            shares = list(isolated(part.location, notes, hdf5_storage.shares, part.location, flat.TASK_BYTES))
            is_apart = self.options.id_scope == "file" or not shares
            opening = (
                ""
                if is_apart
                else "".join(isolated(part.location, Notes(), _opening, part.location, shares[0]))
            )
            return Survey(part, content_hash(part.files[:1]), (shares, notes), opening=opening)
        folder = part.location.parent
        for entry in part.files:
            storages.check_complete(entry)
        declared, own = self._declared(folder.parent), read_json(folder / FILE_NAME) or {}
        if declared.observations is None or declared.actions is None:
            raise DataError("it has no spaces", "Restore it from a copy.", place=folder.parent / FILE_NAME)
        # Short episodes of a small environment often have the same bytes, within a dataset and across them.
        identity = [declared.dataset_id, folder.name, own.get("seed"), content_hash(part.files)]
        warning, length = declared.disagreement(part.detail), own.get("total_steps")
        detail = _Table(
            (declared.observations, declared.actions),
            length if isinstance(length, int) and length >= 0 else 0,
            (f"{folder.parent}: {warning}",) if warning else (),
        )
        if detail.steps >= CHUNK_ROWS and len(part.files) == 1 and not declared.keeps_order:
            try:
                detail = _in_order(part, detail)
            except DataError as error:
                raise skippable(error) if self.options.on_error == "fail" else error from error.__cause__
        return Survey(part, hashlib.sha256(json.dumps(identity).encode()).hexdigest(), detail)

    def _declared(self, folder: Location) -> Metadata:
        if folder not in self._metadata:
            location = folder / FILE_NAME
            with located(location):
                if (document := read_json(location)) is None:
                    raise DataError(
                        "the file is missing, and only it has the shapes", "Restore it from a copy."
                    )
                self._metadata[folder] = parse_metadata(document)
        return self._metadata[folder]

    def plan(self, surveys: Sequence[Survey], history: History, notes: Notes) -> Iterator[Task]:
        new = (survey for survey in surveys if not survey.converted)
        for (are_tables, _), run in itertools.groupby(new, _kind_and_folders):
            yield from (_table_tasks if are_tables else _hdf5_tasks)(run, notes)

    def read(self, task: Task, notes: Notes) -> Iterator[Episodes]:
        place = task.parts[0] + (f" or a file up to {task.parts[-1]}" if task.parts[1:] else "")
        return isolated(place, notes, self._read, task.detail)

    def _read(self, shares: list[tuple[Survey, steps.EpisodeShare]], notes: Notes) -> Iterator[Episodes]:
        return _merged(
            piece
            for survey, share in shares
            for piece in (self._groups if survey.part.detail is None else self._table)(survey, share, notes)
        )

    @property
    def _with_infos(self) -> bool:
        return self.options.columns is None or "infos" in self.options.columns

    def _groups(self, survey: Survey, share: steps.EpisodeShare, notes: Notes) -> Iterator[Episodes]:
        def windows(root: Group, number: int) -> Iterator[steps.Window]:
            yield from hdf5_storage.Episode(root, number, notes, self._with_infos).windows(share)

        with located(survey.part.location), open_hdf5(survey.part.location) as root:
            for number in share.numbers:
                yield from self._episode(survey, number, windows(root, number), share.spaces, notes)

    def _table(self, survey: Survey, share: steps.EpisodeShare, notes: Notes) -> Iterator[Episodes]:
        windows = storages.windows(survey.part.files, share, self._with_infos, notes)
        return self._episode(survey, share.numbers[0], windows, share.spaces, notes)

    def _episode(
        self,
        survey: Survey,
        number: int,
        windows: Iterable[steps.Window],
        spaces: tuple[Space, Space],
        notes: Notes,
    ) -> Iterator[Episodes]:
        made_progress()
        try:
            with located(f"{survey.part.location}, episode {number}"):
                for window in windows:
                    yield steps.to_episodes(window, survey.ids([number]), spaces, notes)
        except DataError as error:
            self.reject(error, notes)


def _in_order(part: Part, table: _Table) -> _Table:
    """`table` with the order of its chunks in time."""
    with located(part.location):
        (order,) = isolated(part.location, Notes(), storages.chunk_order, part.files[0], table.spaces)
    if order is not None and list(order) == sorted(order):
        return table
    warning = (
        f"{part.location.parent.parent}: Minari before 0.6 can shuffle a long episode's chunks of "
        f"{CHUNK_ROWS:,} steps. "
    ) + (
        "Some episodes were stored so, and have been put in order."
        if order
        else "Some episodes show no sign of that, but their values cannot prove it. They are read as stored."
    )
    return replace(table, warnings=(*table.warnings, warning), order=order or ())


def _opening(location: Location, share: steps.EpisodeShare, notes: Notes) -> Iterator[str]:
    """A digest of the dataset's name and first steps, which adding episodes does not change."""
    with contextlib.suppress(DataError), open_hdf5(location) as root:  # Reading will report it.
        name = (read_json(location.parent / FILE_NAME) or {}).get("dataset_id") or root.attribute(
            "dataset_id"
        )
        for window in itertools.islice(
            hdf5_storage.Episode(root, share.numbers[0], notes, False).windows(share), 1
        ):
            batch = steps.to_episodes(window, pa.array([""]), share.spaces, notes)
            yield (
                text_digest(f"{name} {step_digests(batch.steps, batch.spec).tobytes().hex()}") if name else ""
            )


def _tables(source: Source) -> dict[Location, list[Entry]]:
    """The files of each episode, by its folder."""
    found: dict[Location, list[Entry]] = {}
    for entry in source.files:
        if _TABLE.search(entry.location.url):
            found.setdefault(entry.location.parent, []).append(entry)
    return found


def _task(shares: list[tuple[Survey, steps.EpisodeShare]], length: int | None = None) -> Task:
    bare = [(replace(survey, detail=None), share) for survey, share in shares]
    return Task(tuple(survey.part.key for survey, _ in shares), length, bare, named_ids=False)


def _hdf5_tasks(surveys: Iterable[Survey], notes: Notes) -> Iterator[Task]:
    for survey in surveys:
        notes.merge(survey.detail[1])
        yield from (_task([(survey, share)]) for share in survey.detail[0])


def _table_tasks(surveys: Iterable[Survey], notes: Notes) -> Iterator[Task]:
    together: list[tuple[Survey, steps.EpisodeShare]] = []
    size = length = 0
    for survey in surveys:
        table, files = survey.detail, survey.part.files
        for warning in table.warnings:
            notes.warn(warning)
        cost = max(table.steps * sum(map(row_bytes, table.spaces)), sum(entry.size for entry in files))
        if together and (size + cost > flat.TASK_BYTES or len(together) == _TASK_EPISODES):
            yield _task(together, length or None)
            together, size, length = [], 0, 0
        share = steps.EpisodeShare(
            (int(survey.part.location.parent.name),), table.spaces, steps=table.steps, order=table.order
        )
        count = min(1 + cost // flat.TASK_BYTES, _MOST_SHARES) if storages.can_share(files) else 1
        if count > 1:
            yield from (_task([(survey, replace(share, index=i, count=count))]) for i in range(count))
        else:
            together.append((survey, share))
            size, length = size + cost, length + table.steps
    if together:
        yield _task(together, length or None)


def _merged(pieces: Iterable[Episodes]) -> Iterator[Episodes]:
    """Short episodes together. Datasets with other spaces stay apart, for the caller to judge."""
    held: list[Episodes] = []
    size = 0
    for piece in pieces:
        if held and (size + piece.nbytes > BATCH_BYTES or piece.spec != held[0].spec):
            yield concat(held)
            held, size = [], 0
        held.append(piece)
        size += piece.nbytes
    if held:
        yield concat(held)
