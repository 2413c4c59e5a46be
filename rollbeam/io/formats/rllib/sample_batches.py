"""RLlib's older format: a SampleBatch, a MultiAgentBatch or one step on each line of JSON."""

import contextlib
import functools
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes, offsets_of, spans
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Space
from rollbeam.errors import DataError, option
from rollbeam.io import limits
from rollbeam.io.formats.parquet_files import first_schema
from rollbeam.io.formats.rllib.files import JSON_FILE, TASK_FILES
from rollbeam.io.formats.rllib.json_records import (
    SUFFIXES,
    JsonRecord,
    Spot,
    blocks,
    is_compressed,
    is_parquet,
    is_record,
    is_rllibs,
    listed,
    starts,
)
from rollbeam.io.formats.rllib.json_survey import (
    LEFT_OUT,
    Numbering,
    RecordFile,
    RecordRuns,
    RunNumbers,
    SeenTypes,
    Surveyed,
    episode_ids,
    indexed_groups,
    record_blocks,
    record_columns,
    typed_columns,
)
from rollbeam.io.formats.rllib.steps import Columns, Numbered, malformed, sound_spans, to_episodes
from rollbeam.io.formats.text import open_text
from rollbeam.io.sources import discovery
from rollbeam.io.sources.contract import (
    Format,
    History,
    Notes,
    Part,
    Places,
    Source,
    Survey,
    Task,
    content_hash,
)
from rollbeam.io.sources.discovery import partition
from rollbeam.io.steps.numbering import EpisodeRuns
from rollbeam.io.storage.location import Location

_TASK_BYTES = 32 << 20
# Detection looks past this many sidecars.
_FILES_TRIED = 8


class _Reading(NamedTuple):
    """A task: from each spot, that many blocks. `numbers` are for their runs, in order."""

    stretches: list[tuple[Spot, int]]
    numbers: RunNumbers
    types: Mapping[str, Space]
    several_agents: bool


class RllibJson(Format):
    marks_actions = True

    def recognises(self, source: Source) -> bool:
        schema = first_schema(source)
        if schema is not None:
            return _holds_batches(schema)
        files = [part.location for part in self.parts(source) if not is_parquet(part.location)]
        for location in sorted(files, key=lambda file: not JSON_FILE.match(file.name))[:_FILES_TRIED]:
            try:
                for start in starts(location)[:_FILES_TRIED]:
                    if (verdict := self._is_ours(start)) is not None:
                        return verdict
            except DataError:
                if JSON_FILE.match(location.name):
                    return True
        return False

    def _is_ours(self, start: Spot) -> bool | None:
        """None for a file without steps."""
        with contextlib.closing(blocks(start)) as stream:
            first = next(stream, None)
        if first is None:
            return None
        for _, document in first.documents:
            if is_record(document):
                return is_rllibs(document) and ("type" in document or not self.options.mapping)
        return True if re.match(rb'\s*\{"type": ?"(Sample|MultiAgent)Batch"', first.text) else None

    def parts(self, source: Source) -> list[Part]:
        return [Part((entry,)) for entry in source.ending_in(*SUFFIXES) if entry.size]

    def context(self, parts: Sequence[Part], is_new: Sequence[bool]) -> Iterable[int]:
        """A worker's file before a new one, whose last steps the new one may repeat."""
        latest: dict[str, int] = {}
        for index, part in enumerate(parts):
            if JSON_FILE.match(part.location.name):
                if is_new[index] and _stream(part) in latest:
                    yield latest[_stream(part)]
                latest[_stream(part)] = index

    def waits_for(self, part: Part, earlier: Part) -> bool:
        """Ray Data's files and a worker's files go on with the episodes of those before them."""
        return _stream(part) == _stream(earlier)

    def survey(self, part: Part) -> Survey:
        file, notes = RecordFile(), Notes()
        # A file that has been cut short for this long will stay so, and its whole lines can be kept.
        salvage_cut = self.options.on_error == "skip" and discovery.age(part) >= discovery.PATIENCE_SECONDS
        for start in starts(part.location):
            for block in record_blocks(start, salvage_cut=salvage_cut):
                file.add(block, functools.partial(self.reject, notes=notes))
        if not file.blocks:  # A sidecar, which may change without that being a fault.
            return Survey(part, "", file)
        survey = Survey(part, _fingerprint(part), file)
        file.problems = notes.skipped
        if self.options.id_scope == "file":
            prefix = f"{survey.identity[:16]}-"
            file.ids = [pc.replace_substring_regex(ids, "^(.)", rf"{prefix}\1") for ids in file.ids]
        file.finish(survey.ids)
        return survey

    def plan(self, surveys: Sequence[Survey], history: History, notes: Notes) -> Iterator[Task]:
        new = [survey for survey in surveys if not survey.converted]
        notes.skipped += [problem for survey in new for problem in survey.detail.problems]
        _report_files_without_steps(surveys, history, notes)
        if not any(survey.detail.runs for survey in new):
            return
        surveys = [survey for survey in surveys if survey.detail.runs]
        skips, seen = self.options.on_error == "skip", SeenTypes()
        for survey in new:
            seen.merge(survey.detail.types)
        types = seen.settle(history.schema, self.options.spaces, skips=skips)
        numbers, steps, several_agents = self._number(surveys, history, notes)
        for stretches, chosen in _divided(surveys):
            own = RunNumbers(numbers.ids.take(chosen), numbers.first_t[chosen], numbers.endings[chosen])
            if count := int(steps[chosen][own.first_t != LEFT_OUT].sum()):
                keys = tuple(dict.fromkeys(spot.location.url for spot, _ in stretches))
                yield Task(keys, count, _Reading(stretches, own, types, several_agents))

    def _number(
        self, surveys: Sequence[Survey], history: History, notes: Notes
    ) -> tuple[RunNumbers, Array, bool]:
        files: list[RecordFile] = [survey.detail for survey in surveys]
        ids, agents = (
            pa.concat_arrays([f.ids[0] for f in files]),
            pa.concat_arrays([f.agents[0] for f in files]),
        )
        runs = np.concatenate([file.runs[0] for file in files])
        is_new = np.repeat(
            [not survey.converted for survey in surveys], [len(file.runs[0]) for file in files]
        )
        several_agents = (
            pc.any(pc.not_equal(agents, "0")).as_py()
            or len({module for file in files for module in file.modules} - {None}) > 1
            or (history.schema is not None and "agent_id" in history.schema.fields.names)
        )
        surveyed = [block for file in files for block in file.blocks]
        offsets = offsets_of([block.runs for block in surveyed])

        def place(run: int) -> str:
            return surveyed[np.searchsorted(offsets, run, "right") - 1].spot.place(runs["line"][run])

        numbering = Numbering(
            episode_ids(ids, agents, history) if several_agents else ids,
            runs,
            is_new,
            place,
            notes,
            merges=history.index is not None,
        )
        numbering.drop_repeats()
        reject = functools.partial(self.reject, notes=notes)
        return numbering.number(history, reject, several_agents=several_agents), runs["steps"], several_agents

    def read(self, task: Task, notes: Notes) -> Iterator[Episodes]:
        return (batch for batch, _ in self.read_with_places(task, notes))

    def read_with_places(self, task: Task, notes: Notes) -> Iterator[tuple[Episodes, Places]]:
        reading: _Reading = task.detail
        ids, first_t, endings = reading.numbers
        run, units = 0, ["row" if is_parquet(Location(key)) else "line" for key in task.parts]
        for spot, count in reading.stretches:
            part = task.parts.index(spot.location.url)
            with contextlib.closing(blocks(spot)) as stream:
                for block in itertools.islice(stream, count):
                    # The survey has reported the lines that have no place in an episode.
                    for records, found in indexed_groups(block, lambda line, cause: None):
                        own = slice(run, run := run + len(found.lines))
                        if run > len(ids):
                            raise _changed(spot)
                        numbered = Numbered(
                            EpisodeRuns(ids[own], found.runs.lengths, endings[own]), first_t[own]
                        )
                        for batch, lines in self._decode(
                            records, found, numbered, reading, block.spot, notes
                        ):
                            yield batch, Places(np.full(len(lines), part), lines, units)
        if run != len(ids):
            raise _changed(reading.stretches[-1][0])

    def _decode(
        self,
        records: list[JsonRecord],
        found: RecordRuns,
        numbered: Numbered,
        reading: _Reading,
        spot: Spot,
        notes: Notes,
    ) -> Iterator[tuple[Episodes, Array]]:
        """The records' rows, with the line of each."""
        offsets = offsets_of([record.steps for record in records])
        run_of_step = np.repeat(np.arange(len(found.lines)), found.runs.lengths)[found.positions]

        lines = np.repeat([record.line for record in records], np.diff(offsets))

        def decode(start: int, stop: int) -> tuple[Episodes, Array]:
            rows = slice(offsets[start], offsets[stop])
            columns = typed_columns(records[start:stop], reading.types, notes)
            if reading.several_agents:
                _name_agents(columns, found.agents.take(run_of_step[rows]), records[0].module)
            positions = found.positions[rows]
            pieces = numbered.at(positions)
            batch = to_episodes(pieces, columns, notes)
            firsts = batch.offsets[:-1]
            order = np.argsort(positions[firsts])
            order = order[numbered.first_t[run_of_step[rows][firsts[order]]] != LEFT_OUT]
            in_order = np.array_equal(order, np.arange(len(batch)))
            own = lines[rows][spans(firsts[order], batch.lengths[order])]
            return (batch if in_order else batch.take(order)).joined(), own

        def reject(index: int, cause: DataError) -> None:
            if not _failed_survey(records[index]):
                self.reject(DataError(cause, place=spot.place(records[index].line)), notes)

        for *_, decoded in sound_spans(0, len(records), decode, reject):
            yield decoded
        _report_late_infos(records, notes)


def _fingerprint(part: Part) -> str:
    """A compressed file has that of its text."""
    if not part.location.name.lower().endswith(".gz"):
        return content_hash(part.files)
    digest = hashlib.sha256()
    with open_text(part.location, free_bytes=limits.MAX_DECOMPRESSED_BYTES) as stream:
        while data := stream.peek(_TASK_BYTES):
            digest.update(data)
            stream.skip(len(data))
    return digest.hexdigest()


def _failed_survey(record: JsonRecord) -> bool:
    """Such a record has been reported already."""
    try:
        with malformed():
            SeenTypes().add(record_columns([record]), record.steps, "")
    except DataError:
        return True
    return False


def _holds_batches(schema: pa.Schema) -> bool:
    """Whether this is the schema of DatasetWriter's Parquet, in which a row is a batch."""
    names = set(schema.names)
    if "type" not in names or len(names) < len(schema.names):
        return False
    nested = [name for name in names & {"rewards", "eps_id"} if pa.types.is_nested(schema.field(name).type)]
    return "policy_batches" in names or ({"obs", "actions"} <= names and bool(nested))


def _stream(part: Part) -> str:
    match = JSON_FILE.match(part.location.name)
    return f"{part.location.parent}/{match[1] if match else part.location.name.partition('_')[0]}"


def _changed(spot: Spot) -> DataError:
    return DataError("the file changed while it was being read", "Run again.", place=spot.location)


def _report_files_without_steps(surveys: Sequence[Survey], history: History, notes: Notes) -> None:
    empty = [survey for survey in surveys if not survey.detail.blocks]
    is_all = len(empty) == len(surveys) and not (notes.skipped or notes.counts["waiting_sources"])
    if empty and is_all and history.schema is None:
        raise DataError(
            "there is no SampleBatch or MultiAgentBatch in it or beside it",
            f"Check the path and {option('format')}.",
            place=empty[0].part.location,
        )
    # A .json file without steps is a sidecar. In another kind, it may be data in another format.
    others = [each.part.key for each in empty if not each.converted and not each.part.key.endswith(".json")]
    notes.passed_over += [survey.part.key for survey in empty]
    if others:
        notes.warn(f"Passed over {len(others)} file(s) without RLlib's batches, the first being {others[0]}.")


def _divided(surveys: Sequence[Survey]) -> Iterator[tuple[list[tuple[Spot, int]], Array]]:
    """Each task's stretches, and the positions of their runs among those of all the surveys."""
    stretches: list[tuple[Spot, int]] = []
    chosen: list[Array] = []
    run = size = 0
    for survey in surveys:
        previous: Surveyed | None = None
        for block in survey.detail.blocks:
            run += block.runs
            if survey.converted:
                continue
            goes_on = previous is not None and previous.spot.member == block.spot.member
            # Compressed text can only be read from its start.
            is_full = size >= _TASK_BYTES or len(stretches) >= TASK_FILES
            is_full |= bool(stretches) and partition(stretches[0][0].location) != partition(
                block.spot.location
            )
            if is_full and not (goes_on and is_compressed(block.spot.location)):
                yield stretches, np.concatenate(chosen)
                stretches, chosen, size, goes_on = [], [], 0, False
            if goes_on:
                stretches[-1] = stretches[-1][0], stretches[-1][1] + 1
            else:
                stretches.append((block.spot, 1))
            chosen.append(np.arange(run - block.runs, run))
            size, previous = size + block.size, block
    if stretches:
        yield stretches, np.concatenate(chosen)


def _name_agents(columns: Columns, agents: pa.Array, module: str | None) -> None:
    if "agent_id" not in columns.values:
        columns.put("agent_id", agents)
    if module is not None and "module_id" not in columns.values:
        columns.put("module_id", pa.repeat(module, len(agents)))


def _report_late_infos(records: Sequence[JsonRecord], notes: Notes) -> None:
    """Since RLlib has had `terminateds`, its workers log the info that came with `obs`."""
    if not {"infos", "t", "terminateds", "unroll_id"} <= records[0].cells.keys():
        return
    with contextlib.suppress(DataError), malformed():  # A damaged column is reported where it is decoded.
        if any(itertools.compress(listed(records, "infos"), listed(records, "t"))):
            notes.warn(
                "infos are kept as logged. RLlib's rollout workers put each one step late: "
                "beside the obs that it came with, not the action that caused it."
            )
