"""The `table` format's reader. Each file is a part."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np

from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.columns import with_nulls
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.media import RecentMedia
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, option
from rollbeam.io.dataset.metadata import Json, text_digest
from rollbeam.io.formats import text
from rollbeam.io.formats.tables.delimited import Delimited
from rollbeam.io.formats.tables.documents import JsonDocument, is_lines
from rollbeam.io.formats.tables.files import (
    ArrowTable,
    JsonLines,
    NotATable,
    ParquetTable,
    Position,
    TableFile,
    TextOptions,
)
from rollbeam.io.formats.tables.planning import Reading, plan_tasks
from rollbeam.io.formats.tables.survey import TableSurvey, filled_times, scan_file
from rollbeam.io.formats.tables.workbooks import Workbook
from rollbeam.io.formats.tables.writer import JsonLinesWriter
from rollbeam.io.formats.text import open_text
from rollbeam.io.sources.contract import (
    CutShort,
    Format,
    History,
    Notes,
    Part,
    Places,
    ReadOptions,
    Source,
    Survey,
    Task,
    some,
)
from rollbeam.io.sources.discovery import extension, folder_values, is_compressed
from rollbeam.io.sources.logs import Scanned, log_key, survey_log
from rollbeam.io.steps.assembly import Assembler
from rollbeam.io.steps.bare_rows import without_bare_rows
from rollbeam.io.steps.cells import TooManyKeys
from rollbeam.io.steps.names import KEYS, UserMapping, find_roles
from rollbeam.io.steps.rows import Origin, env_ids, has_ended, read_keys, read_times
from rollbeam.io.steps.sorting import in_order
from rollbeam.io.steps.structure import FillerRows, Structure
from rollbeam.io.steps.typed import TypedSteps, coalesced, read_steps, share_of
from rollbeam.io.storage.location import Entry

_PARQUET, _JSON_LINES = ("parquet", "pq"), ("jsonl", "ndjson", "dsjson")
_ARROW, _WORKBOOKS = ("arrow", "feather"), ("xlsx", "xlsm")
_TABLES = ("csv", "tsv", "tab", *_PARQUET, *_JSON_LINES, *_ARROW, *_WORKBOOKS)
# What Hugging Face keeps beside a saved dataset: its description, and the results of `map` and `filter`.
_HUGGING_FACE = re.compile(r"(state|dataset_info|dataset_dict)\.json|cache-[0-9a-f_of]+\.arrow")
_HEAD_BYTES = 1 << 20
_FIRST_OBJECT = re.compile(rb'\s*\[?\{[ \t]*"')
_FILES_TRIED = 3
_RESUME = ("rows", "last", "keys", "has_ids", "decimal", "episode_row", "structure", "first_step")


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
            if roles.has_steps or "timestamp" in roles or "eps_id" not in roles:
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


class Table(Format):
    """The reader of tables: CSV, JSON, Parquet, Arrow and Excel.

    A part's detail is the number of parts in its source. A survey's is a `TableSurvey`, or why there is none.
    """

    Options = TextOptions
    takes_mapping = True

    @functools.cached_property
    def _counted(self) -> dict[tuple[Entry, ...], Counted]:
        return {}

    def recognises(self, source: Source) -> bool:
        parts = self.parts(source)
        if any(extension(part.location) in _TABLES for part in parts):
            return True
        largest = sorted((part.files[0] for part in parts), key=lambda entry: -entry.size)
        for entry in largest[:_FILES_TRIED]:
            try:
                if self._begins_with_steps(entry):
                    return True
            except DataError as error:  # Of a damaged document, this format says more than detection does.
                if not isinstance(error, NotATable) and extension(entry.location) == "json":
                    return True
        return False

    def holds_steps(self, entry: Entry) -> bool:
        with contextlib.suppress(DataError):
            return self._begins_with_steps(entry)
        return False

    def _begins_with_steps(self, entry: Entry) -> bool:
        return find_roles(self._first_names(entry), self.options.mapping).looks_like_steps

    def _first_names(self, entry: Entry) -> list[str]:
        file = self._open(Part((entry,), 1))
        block = next(file.survey_blocks(), None)
        return list(dict.fromkeys([*file.known_types, *block.rows.batch.schema.names] if block else []))

    def maps_alike(self, part: Part, mapping: UserMapping) -> bool:
        try:
            names = self._first_names(part.files[0])
        except DataError:  # Its survey says why, if it has changed.
            return True
        ours, theirs = (
            {role: set(columns) for role, columns in find_roles(names, each).columns.items()}
            for each in (self.options.mapping, mapping)
        )
        if "episode_counter" in ours:  # The remedy for ids that start again, which leaves earlier rows right.
            ours["eps_id"] = ours.pop("episode_counter")
            theirs["eps_id"] = theirs.pop("episode_counter", theirs.get("eps_id", set()))
        return ours == theirs  # A vector's columns are put in the dataset's order.

    def is_log(self, part: Part) -> bool:
        return extension(part.location) not in (*_PARQUET, *_ARROW, *_WORKBOOKS) and not is_compressed(
            part.location
        )

    def parts(self, source: Source) -> list[Part]:
        # An empty file is left unlisted, so that it is new once it has rows.
        files = [
            entry
            for entry in source.files
            if entry.size
            and (entry.location == source.root or extension(entry.location) in (*_TABLES, "json", "log"))
        ]
        if source.ending_in(".arrow"):
            files = [entry for entry in files if not _HUGGING_FACE.fullmatch(entry.location.name)]
        # A workbook beside a CSV file of its name is most likely what that was saved from.
        saved = {entry.location.url.rpartition(".")[0] for entry in source.ending_in(".csv", ".tsv")}
        files = [
            entry
            for entry in files
            if extension(entry.location) not in _WORKBOOKS
            or entry.location.url.rpartition(".")[0] not in saved
        ]
        return [Part((entry,), len(files)) for entry in files]

    def _open(self, part: Part) -> TableFile:
        file = self._file(part.files[0])
        file.mapping, file.rows_are = self.options.mapping, self.format_options.rows
        return file

    def _file(self, entry: Entry) -> TableFile:
        location, suffix = entry.location, extension(entry.location)
        if suffix in (*_PARQUET, *_ARROW):
            return ParquetTable(location) if suffix in _PARQUET else ArrowTable(location)
        if suffix in _WORKBOOKS:
            return Workbook.open(entry, self.format_options, self.options.mapping)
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
        if suffix == "json" and head.strip() and not is_lines(head, self.options.mapping):
            return JsonDocument(location, self.format_options.encoding)
        if is_json or not head.strip() or _FIRST_OBJECT.match(head):
            return JsonLines(location, self.format_options.encoding)
        return Delimited.of(location, head, self.format_options, self.options.mapping)

    def waits_for(self, part: Part, earlier: Part) -> bool:
        """Where only their order numbers the steps, an episode's files must be converted in turn."""
        if self.options.id_scope == "file" or not len(going_on := self._counted_in(earlier).open):
            return False
        return bool(np.isin(self._counted_in(part).episodes, going_on, assume_unique=True).any())

    def _counted_in(self, part: Part) -> Counted:
        if part.files not in self._counted:
            self._counted[part.files] = Counted()
            with contextlib.suppress(DataError, NotATable):
                self._counted[part.files] = counted_episodes(self._open(part), self.options)
        return self._counted[part.files]

    def survey(self, part: Part) -> Survey:
        try:
            file = self._open_steps(part)
            if not file.is_log:
                found = scan_file(file, self.options)
                return Survey(
                    part, file.fingerprint(part) if found else "", found, rows=found.rows if found else None
                )
            found, log = survey_log(
                part, self.format_options.encoding, self.known, functools.partial(self._scan, file)
            )
        except NotATable as error:
            return Survey(part, "", error)
        has_steps = "rows" in log.record or log.base or log.cut or log.waits
        return Survey(part, log.record["digest"], found, log=log) if has_steps else Survey(part, "")

    def _open_steps(self, part: Part) -> TableFile:
        """A log that is not named as a table is taken for one only if its first rows are steps."""
        is_doubtful = extension(part.location) == "log" and part.location not in self.roots
        if is_doubtful and not self.holds_steps(part.files[0]):
            raise NotATable("it does not begin with steps", "If it has some, name it as a source of its own.")
        return self._open(part)

    def _scan(self, file: TableFile, base: Json | None, stop: int) -> tuple[TableSurvey | None, Scanned]:
        """Survey a text file up to `stop`, but for the rows that the record `base` has converted."""
        header = file.first.offset if isinstance(file, Delimited) else 0
        base = base and (base if "rows" in base else base | self._older_record(file, base["size"]))
        as_it_was = Scanned({name: base[name] for name in _RESUME if name in base} if base else {}, header)
        if base is not None and base["size"] == stop:
            return None, as_it_was
        converted, episode_row = (base["rows"], base.get("episode_row")) if base else (0, None)
        file = replace(file, stop=stop)
        if base:
            file.start = Position(*base["last"])
            file.first_row = converted if base.get("has_ids") else file.start.row
            if isinstance(file, Delimited):
                file.decimal = file.decimal or base.get("decimal")
        names, known = (
            (tuple(base.get("keys", ())), Structure(**base.get("structure", {}))) if base else ((), None)
        )
        scan = scan_file(file, self.options, names, converted, known)
        if scan is None or scan.rows == converted:
            return None, as_it_was
        scan.episode_row, roles = episode_row, scan.roles
        # A line of JSON may leave out the keys that it does not need, so the later lines must know of them.
        keys = [name for role in (*KEYS, "timestamp") for name in roles.columns.get(role, ())]
        resume = {
            "rows": scan.rows,
            "last": list(file.last or ()),
            "has_ids": "eps_id" in roles,
        }
        resume |= {"structure": asdict(scan.structure)} if scan.structure != Structure() else {}
        resume |= {"decimal": file.decimal} if isinstance(file, Delimited) else {"keys": keys}
        has_keys = "eps_id" in roles and (roles.has_steps or scan.has_times)
        if base and "first_step" in base:
            resume["first_step"] = base["first_step"]
        elif has_keys and scan.first and not converted and self.options.id_scope == "source":
            place = scan.first.step if roles.has_steps else scan.first_time
            resume["first_step"] = text_digest(f"{scan.first.id} {place}")[:16]
        return scan, Scanned(resume, header, has_keys)

    def _older_record(self, file: TableFile, size: int) -> Json:
        """The record that format version 1 lacks for a log of which `size` bytes are converted."""
        first = file.first if isinstance(file, Delimited) else Position(0, 1, 0)
        scan = scan_file(replace(file, stop=size), replace(self.options, on_error="skip"))
        rows, has_ids = (scan.rows, "eps_id" in scan.roles) if scan else (0, False)
        return {"rows": rows, "last": list(first), "has_ids": has_ids}

    def plan(self, surveys: Sequence[Survey], history: History, notes: Notes) -> Iterator[Task]:
        new = [survey for survey in surveys if not survey.converted]
        tables = [survey for survey in new if isinstance(survey.detail, TableSurvey)]
        others = [survey for survey in new if isinstance(survey.detail, NotATable)]
        others.sort(key=lambda survey: -survey.part.files[0].size)
        # Files that are passed over are remembered, which must not happen for want of a --map.
        if others and len(others) == len(surveys) and len(surveys) >= others[0].part.detail:
            raise DataError(others[0].detail, place=others[0].part.location)
        notes.passed_over += [survey.part.key for survey in others]
        for survey in others[:_FILES_TRIED]:
            notes.warn(f"Passed over {survey.part.location}, which is not a table of steps: {survey.detail}")
        if rest := [survey.part.location for survey in others[_FILES_TRIED:]]:
            notes.warn(f"Passed over more files that are not tables of steps: {some(rest, 20)}.")
        return plan_tasks(tables, history, self.roots, self.options, notes) if tables else iter(())

    def read(self, task: Task, notes: Notes) -> Iterator[Episodes]:
        return (batch for batch, _ in self.read_with_places(task, notes))

    def read_with_places(self, task: Task, notes: Notes) -> Iterator[tuple[Episodes, Places]]:
        reading: Reading = task.detail
        origins = [
            Origin(str(each.file.location), each.file.unit, each.identity) for each in reading.stretches
        ]
        reject = functools.partial(self.reject, notes=notes)
        media = RecentMedia()
        rules, structure, steps = reading.rules, reading.structure, self._steps(reading, notes, media)
        if len(reading.stretches) > 1:
            steps = coalesced(steps, text.BLOCK_BYTES // 8)
        steps = in_order(steps, by_step=not rules.is_interleaved) if reading.shares else steps
        if structure.has_bare_rows:
            steps = without_bare_rows(steps, structure, rules, origins, reject, notes)
            if rules.split == "ids":
                converted = np.array([each.converted for each in reading.stretches])
                steps = (
                    each.take(np.flatnonzero(each["reach"] >= converted[each["table"]])) for each in steps
                )
        folders = [folder_values(each.file.location, self.roots) for each in reading.stretches]
        assembler = Assembler(reading.layout, reading.rules, origins, reject, notes, folders)
        for batch in assembler.episodes(steps):
            batch = batch.with_media(media)
            yield _without_finals(batch) if structure.autoreset == "same-step" else batch, assembler.places
        last = reading.stretches[-1]
        if reading.rules.split != "ids" and last.file.last and last.stop > last.file.last.row:
            notes.records[log_key(last.identity)] = {"episode_row": assembler.episode_row}
        elif reading.rules.split == "ids" and not reading.marks_ends:
            notes.records |= {key: {"lacks_ends": True} for key in task.parts}

    def _steps(self, reading: Reading, notes: Notes, media: RecentMedia) -> Iterator[TypedSteps]:
        reject, rules = functools.partial(self.reject, notes=notes), reading.rules
        for table, stretch in enumerate(reading.stretches):
            fillers = FillerRows()
            for block in replace(stretch.file).blocks(stretch.position):
                media.add(block.media)
                rows, numbers = block.rows, block.rows.first + np.arange(len(block.rows))
                keys = read_keys(rows, stretch.roles, has_bare_rows=reading.structure.extra_row is not None)
                if reading.structure.autoreset == "next-step":
                    keys = replace(keys, bare=fillers.among(env_ids(rows, stretch.roles), keys.endings))
                if rules.is_interleaved:
                    keys = replace(keys, ids=env_ids(rows, stretch.roles))
                if rules.steps == "time":
                    keys = replace(keys, steps=filled_times(*read_times(rows, stretch.roles)))
                among = (numbers >= stretch.start) & (numbers < stretch.stop)
                among &= share_of(keys, reading.shares or 1) == reading.share
                read, old = (
                    functools.partial(read_steps, rows, keys, stretch.roles, reading.layout),
                    numbers < stretch.converted,
                )
                try:
                    steps = read(reject, table, among & ~old)
                    if old.any():  # What is wrong with those has been reported.
                        steps = TypedSteps.concat([read(lambda error: None, table, among & old), steps])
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


def _without_finals(batch: Episodes) -> Episodes:
    """With same-step autoreset, the `new_obs` at an end is the next episode's first observation."""
    finals = np.zeros(batch.num_steps, bool)
    finals[batch.offsets[1:] - 1] = batch.endings != Ending.OPEN
    return batch.with_column("new_obs", with_nulls(batch.steps["new_obs"], finals))


class JsonLinesTable(Table):
    """The `jsonl` format, which is read as any other table is."""

    writer = JsonLinesWriter
