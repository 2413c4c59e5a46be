"""The `table` format's reader. Each file is a part."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, option
from rollbeam.io.formats.tables.delimited import Delimited
from rollbeam.io.formats.tables.files import (
    JsonLines,
    NotATable,
    ParquetTable,
    TableFile,
    TextOptions,
    has_object_lines,
)
from rollbeam.io.formats.tables.planning import Reading, TableSurvey, plan_readings, scan_file
from rollbeam.io.formats.tables.writer import JsonLinesWriter
from rollbeam.io.formats.text import open_text
from rollbeam.io.sources.contract import (
    CutShort,
    Format,
    History,
    Notes,
    Part,
    ReadOptions,
    Source,
    Survey,
    Task,
    content_hash,
)
from rollbeam.io.sources.discovery import folder_values
from rollbeam.io.steps.assembly import Assembler
from rollbeam.io.steps.cells import TooManyKeys
from rollbeam.io.steps.names import find_roles
from rollbeam.io.steps.rows import Origin, has_ended, read_keys
from rollbeam.io.steps.sorting import in_order
from rollbeam.io.steps.typed import TypedSteps, read_steps, share_of
from rollbeam.io.storage.location import Entry, Location

_NAME = re.compile(r".*?(?:\.([a-z]+))?(?:\.(?:gz|gzip|bz2|zst|zstd))?", re.DOTALL)
_PARQUET, _JSON_LINES = ("parquet", "pq"), ("jsonl", "ndjson")
_TABLES = ("csv", "tsv", "tab", *_PARQUET, *_JSON_LINES)
_HEAD_BYTES = 1 << 20
_FILES_TRIED = 3


class Counted(NamedTuple):
    """The hashed ids of a file's episodes whose `t` counts rows, and of those among them that go on."""

    episodes: Array = np.zeros(0, np.uint64)
    open: Array = np.zeros(0, np.uint64)


def counted_episodes(file: TableFile, options: ReadOptions) -> Counted:
    """Find the episodes in as much of the file as can be read. Any damage is reported when it is surveyed."""
    seen, ended = [Counted().episodes], [Counted().episodes]

    def read() -> None:
        for block in file.blocks():
            roles = find_roles(block.rows.batch.schema.names, options.mapping)
            if "t" in roles or "eps_id" not in roles:
                return
            keys = read_keys(block.rows, roles)
            assert keys.ids is not None
            hashes = hash_ids(keys.ids.filter(keys.placed))
            seen.append(np.unique(hashes))
            ended.append(hashes[has_ended(keys.endings[keys.placed])])

    with contextlib.suppress(DataError):
        try:
            read()
        except CutShort:
            file.drops_last_record = True
            read()
    episodes = np.unique(np.concatenate(seen))
    return Counted(episodes, np.setdiff1d(episodes, np.concatenate(ended)))


def _suffix(location: Location) -> str:
    match = _NAME.fullmatch(location.name.lower())
    return (match and match[1]) or ""


class Table(Format):
    """The reader of CSV, TSV, JSON Lines and Parquet tables.

    A part's detail is the number of parts in its source. A survey's is a `TableSurvey`, or why there is none.
    """

    Options = TextOptions
    takes_mapping = True

    @functools.cached_property
    def _counted(self) -> dict[tuple[Entry, ...], Counted]:
        return {}

    def recognises(self, source: Source) -> bool:
        parts = self.parts(source)
        if any(_suffix(part.location) in _TABLES for part in parts):
            return True
        for part in sorted(parts, key=lambda part: -part.files[0].size)[:_FILES_TRIED]:
            with contextlib.suppress(DataError):
                block = next(self._open(part.location).blocks(), None)
                if block and find_roles(block.rows.batch.schema.names, self.options.mapping).looks_like_steps:
                    return True
        return False

    def parts(self, source: Source) -> list[Part]:
        # An empty file is left unlisted, so that it is new once it has rows.
        files = [
            entry
            for entry in source.files
            if entry.size and (entry.location == source.root or _suffix(entry.location) in (*_TABLES, "json"))
        ]
        return [Part((entry,), len(files)) for entry in files]

    def _open(self, location: Location) -> TableFile:
        suffix = _suffix(location)
        if suffix in _PARQUET:
            return ParquetTable(location)
        with open_text(location, self.format_options.encoding) as stream:
            head = stream.peek(_HEAD_BYTES)
            if head.startswith(b"PAR1") and stream.can_seek:
                return ParquetTable(location)
        is_json = suffix in (*_JSON_LINES, "json")
        if is_json and b"\0" in head[:4]:
            raise DataError(
                "this is not UTF-8 text",
                f"Name its encoding with {option('encoding')}.",
                place=f"{location}, line 1",
            )
        if suffix in _JSON_LINES or not head.strip() or has_object_lines(head if is_json else head[:16]):
            return JsonLines(location, self.format_options.encoding)
        if is_json:
            raise NotATable("it is not JSON Lines", "If it holds steps, write one object a line.")
        return Delimited.of(location, head, self.format_options, self.options.mapping)

    def waits_for(self, part: Part, earlier: Part) -> bool:
        """Where `t` counts rows, an episode's files must be converted in their order."""
        if self.options.id_scope == "file" or not len(going_on := self._counted_in(earlier).open):
            return False
        return bool(np.isin(self._counted_in(part).episodes, going_on, assume_unique=True).any())

    def _counted_in(self, part: Part) -> Counted:
        if part.files not in self._counted:
            self._counted[part.files] = Counted()
            with contextlib.suppress(DataError, NotATable):
                self._counted[part.files] = counted_episodes(self._open(part.location), self.options)
        return self._counted[part.files]

    def survey(self, part: Part) -> Survey:
        found: TableSurvey | NotATable | None
        try:
            found = scan_file(self._open(part.location), self.options)
        except NotATable as error:
            found = error
        return Survey(part, content_hash(part.files), found)

    def plan(self, surveys: Sequence[Survey], history: History, notes: Notes) -> Iterator[Task]:
        new = [survey for survey in surveys if not survey.converted]
        tables = [survey for survey in new if isinstance(survey.detail, TableSurvey)]
        others = [survey for survey in new if isinstance(survey.detail, NotATable)]
        others.sort(key=lambda survey: -survey.part.files[0].size)
        # Files that are passed over are remembered, which must not happen for want of a --map.
        if others and len(others) == len(surveys) and len(surveys) >= others[0].part.detail:
            raise DataError(others[0].detail, place=others[0].part.location)
        for survey in others[:_FILES_TRIED]:
            notes.warn(f"Passed over {survey.part.location}, which is not a table of steps: {survey.detail}")
        if len(others) > _FILES_TRIED:
            notes.warn(f"Passed over {len(others) - _FILES_TRIED} more files that are not tables of steps.")
        for reading, memo in (
            plan_readings(tables, history, self.roots, self.options, notes) if tables else ()
        ):
            keys = tuple(stretch.file.location.url for stretch in reading.stretches)
            named = reading.rules.split == "ids" and not reading.rules.qualifies_ids
            yield Task(keys, reading.steps, reading, named, memo=memo)

    def read(self, task: Task, notes: Notes) -> Iterator[Episodes]:
        reading: Reading = task.detail
        origins = [
            Origin(
                str(each.file.location),
                "row" if isinstance(each.file, ParquetTable) else "line",
                each.fingerprint,
            )
            for each in reading.stretches
        ]
        reject = functools.partial(self.reject, notes=notes)
        steps = self._steps(reading, notes)
        folders = [folder_values(each.file.location, self.roots) for each in reading.stretches]
        assembler = Assembler(reading.layout, reading.rules, origins, reject, notes, folders)
        return assembler.episodes(in_order(steps) if reading.shares else steps)

    def _steps(self, reading: Reading, notes: Notes) -> Iterator[TypedSteps]:
        reject = functools.partial(self.reject, notes=notes)
        for table, stretch in enumerate(reading.stretches):
            for block in replace(stretch.file).blocks(stretch.position):
                rows = block.rows
                keys, numbers = read_keys(rows, stretch.roles), rows.first + np.arange(len(rows))
                among = (numbers >= stretch.start) & (numbers < stretch.stop)
                among &= share_of(keys, reading.shares or 1) == reading.share
                try:
                    steps = read_steps(rows, keys, stretch.roles, reading.layout, reject, table, among)
                except TooManyKeys as error:
                    raise DataError(
                        error, place=f"{rows.origin.place(int(rows.lines[0]))} onwards"
                    ) from error
                for remark in sorted(keys.faults.remarks):
                    notes.warn(remark)
                yield steps
                if numbers[-1] + 1 >= stretch.stop:
                    break
            else:
                raise DataError(
                    "the file changed while it was being read", "Run again.", place=stretch.file.location
                )


class JsonLinesTable(Table):
    """The `jsonl` format, which is read as any other table is."""

    writer = JsonLinesWriter
