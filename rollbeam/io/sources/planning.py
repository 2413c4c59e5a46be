"""Planning and reading sources: from the paths that a user names to tasks for what is new, and their rows."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.arrays import with_spaces
from rollbeam.episodes.batch import Ending, Episodes
from rollbeam.episodes.expressions.facts import comparable_columns
from rollbeam.errors import DataError, RollbeamError, UsageError, describe, option
from rollbeam.io.dataset.index import EpisodeIndex
from rollbeam.io.dataset.log import holds_dataset
from rollbeam.io.dataset.metadata import ENDED, Json, LogState, later_next_t, text_digest
from rollbeam.io.sources import discovery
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
    some,
)
from rollbeam.io.sources.discovery import folder_values, list_source, with_folder_columns
from rollbeam.io.sources.registry import DATASET, check_format_name, detect, load_format
from rollbeam.io.steps.assembly import explain_endings
from rollbeam.io.storage.location import Location


@dataclass(frozen=True)
class Found:
    """A discovered part, with its survey once it has one. `position` keeps the order through a shuffle.

    Surveying gives it a `survey` or a `problem`, or finds it `busy`: still being written.
    """

    position: int
    format: str
    part: Part
    busy: bool = False
    scheduled: bool = False  # Earlier runs converted other files of its source.
    survey: Survey | None = None
    problem: str | None = None


@dataclass
class Work:
    """A work item of a conversion: a task, if it has one, and the parts that it completes.

    Those parts count as converted once this item and all before it are done.

    `may_commit` says that no part is half read at that point.
    """

    format: str
    task: Task | None
    sources: dict[str, Json] = field(default_factory=dict)
    fingerprints: list[str] = field(default_factory=list)
    may_commit: bool = True
    chosen: tuple[str, ...] = ()  # For `where`: the selected episodes among those read in pieces.
    passed_over: dict[str, int] = field(default_factory=dict)

    @property
    def steps(self) -> int | None:
        return 0 if self.task is None else self.task.steps


@dataclass(frozen=True)
class SourceReader:
    """The steps of reading, for any mix of formats. It can be pickled to workers.

    With a `destination`, files that are still being written, or younger than `min_age`, are left out.
    `edits` names what is done to the rows afterwards, which then need not have the destination's types.
    """

    roots: tuple[Location, ...]
    options: ReadOptions
    destination: Location | None = None
    min_age: float = 0.0
    edits: str | None = None

    def __post_init__(self) -> None:
        check_format_name(self.options.format)

    def __reduce__(self) -> tuple[type["SourceReader"], tuple[object, ...]]:
        return SourceReader, (self.roots, self.options, self.destination, self.min_age, self.edits)

    @functools.cached_property
    def _formats(self) -> dict[str, Format]:
        return {}

    def _format(self, name: str) -> Format:
        if name not in self._formats:
            self._formats[name] = load_format(name, self.options)
            self._formats[name].roots = self.roots
        return self._formats[name]

    def discover(self, state: LogState) -> list[Found]:
        """List the parts that are new or changed since `state`, and the old ones that planning needs."""
        found: list[Found] = []
        for name, parts in self._parts(state.sources).items():
            _reveal(parts, state)
            is_new = [state.sources.get(part.key, {}).get("version") != part.version for part in parts]
            self._check_selection(parts, state)
            new = [i for i in range(len(parts)) if is_new[i]]
            wanted = sorted({*new, *(self._format(name).context(parts, is_new) if new else ())})
            waiting = (
                discovery.busy_parts([parts[i] for i in new], self.min_age) if self.destination else set()
            )
            found += [
                Found(
                    len(found) + n, name, parts[i], parts[i].key in waiting, scheduled=len(new) < len(parts)
                )
                for n, i in enumerate(wanted)
            ]
        return found

    @property
    def _treatment(self) -> Json:
        """What the log keeps with each part of how its rows were chosen and edited."""
        where = None if self.options.where is None else " ".join(self.options.where.text.split())
        return {"where": where} | ({"edits": self.edits} if self.edits else {})

    def _check_selection(self, parts: Sequence[Part], state: LogState) -> None:
        where = self._treatment["where"]
        for part in parts:
            if "where" not in (known := state.sources.get(part.key, {})):
                continue
            if known["where"] != where and known.get("where_digest") != text_digest(where or ""):
                how = (
                    f"with {option('where', known['where'])}"
                    if known["where"]
                    else f"without {option('where')}"
                )
            elif (edits := known.get("edits")) != self.edits:
                how = f"with {edits}" if edits else f"without {option('transform')} or {option('drop')}"
            else:
                continue
            raise UsageError(
                f"{part.key} is already converted into {self.destination} {how}, and a file is "
                "converted only once",
                "Keep to that, or convert into a new dataset.",
            )

    def changed_since_read(self, records: Mapping[str, Json]) -> list[str]:
        """The keys of the parts that are no longer in the version that was read."""
        parts = (part for parts in self._parts(records).values() for part in parts) if records else ()
        return [
            part.key for part in parts if part.key in records and records[part.key]["version"] != part.version
        ]

    def _parts(self, known: Mapping[str, Json]) -> dict[str, list[Part]]:
        by_format: dict[str, dict[str, Part]] = {}
        for root in self.roots:
            if found := self._parts_under(root, known):
                by_format.setdefault(found[0], {}).update((part.key, part) for part in found[1])
        return {name: list(by_key.values()) for name, by_key in by_format.items()}

    def _parts_under(self, root: Location, known: Mapping[str, Json]) -> tuple[str, list[Part]] | None:
        """The format and its parts. None for a scheduled source that is waiting for its next log."""
        source = list_source(root, self.destination)
        below = (each for key, each in known.items() if key != root.url and Location(key).is_within(root))
        earlier = next((each["format"] for each in below), None)
        is_dataset = not source.files and holds_dataset(root)
        if not is_dataset and not any(entry.size for entry in source.files):
            # In a cloud store, a folder goes with its last file. On a disk, it may not be mounted.
            if not source.files and not (earlier and not root.is_local) and not root.exists():
                raise UsageError("there is no such file or folder", "Check the path.", place=root)
            if earlier or self.min_age:
                return None
        try:
            name = self.options.format or _known_format(source, known) or detect(source, self.options)
        except DataError:
            if earlier is None:
                raise
            name = earlier  # The converted logs were cleared away, and what is left tells no format.
        if self.options.version is not None and not is_dataset:
            raise UsageError("only a dataset has versions", f"Leave out {option('version')}.", place=root)
        parts = self._format(name).parts(source)
        if not (parts or earlier or (is_dataset and name == DATASET)):
            raise DataError(
                f"no files in the {name} format were found",
                f"Check the path and {option('format')}.",
                place=root,
            )
        return name, parts

    def survey(self, found: Found) -> Found:
        if found.busy:
            return found
        try:
            return replace(found, survey=self._format(found.format).survey(found.part))
        except DataError as error:
            # On a first run, a cut file that nothing is writing is more likely a broken download.
            on_its_way = isinstance(error, CutShort) and found.scheduled
            on_its_way = on_its_way and discovery.age(found.part) < discovery.PATIENCE_SECONDS
            if self.destination and (on_its_way or discovery.has_changed(found.part)):
                return replace(found, busy=True)
            if self.options.on_error == "fail":
                raise
            return replace(found, problem=str(error))

    def plan(
        self, surveyed: Sequence[Found], state: LogState, notes: Notes, index: EpisodeIndex | None = None
    ) -> list[Work]:
        by_format: dict[str, list[Found]] = {}
        for found in sorted(surveyed, key=lambda found: found.position):
            by_format.setdefault(found.format, []).append(found)
        work = []
        for name, parts in by_format.items():
            usable, records = _sort_out(self._ready(name, parts, state, notes), state, self._treatment, notes)
            tasks = list(self._format(name).plan(usable, self._history(name, state, index), notes))
            if where := self.options.where:
                counts = [task.steps for task in tasks if not task.selected]
                found_by = where.outcome_filter(None if None in counts else sum(filter(None, counts)))
                tasks = [task if task.selected else replace(task, outcome_filter=found_by) for task in tasks]
            work += _with_sources(
                name, tasks, records, {each.part.key for each in usable if not each.converted}
            )
        return work

    def _history(self, name: str, state: LogState, index: EpisodeIndex | None) -> History:
        memos = {key: each.get("memo", "") for key, each in state.sources.items() if each["format"] == name}
        return History(None if self.edits else state.schema, memos, index)

    def _ready(self, name: str, parts: list[Found], state: LogState, notes: Notes) -> list[Found]:
        ready, left = [], list[Part]()
        for found in parts:
            is_new = found.part.key not in state.sources
            if found.busy or (
                is_new and any(self._format(name).waits_for(found.part, each) for each in left)
            ):
                left.append(found.part)
            else:
                ready.append(found)
        notes.counts["waiting_sources"] += len(left)
        if left:
            notes.warn(
                f"Still being written, and left for the next run: {some([each.key for each in left])}."
            )
        return ready

    def read(self, work: Work, notes: Notes) -> Iterator[Episodes]:
        if work.task is None:
            return
        where = None if work.task.selected else self.options.where
        chosen_by, assumed = work.task.outcome_filter, self.options.done_means is not None
        for batch in self.read_unselected(work, notes):
            if batch := batch if where is None else batch.filter(where.keeps(batch, work.chosen)):
                marked = replace(batch.spec, outcome_filter=chosen_by, ends_assumed=assumed)
                yield replace(batch, spec=marked) if chosen_by or assumed else batch

    def read_unselected(self, work: Work, notes: Notes) -> Iterator[Episodes]:
        if work.task is None:
            return
        folders = [folder_values(Location(key), self.roots) for key in work.task.parts]
        shared = folders[0] if folders and all(values == folders[0] for values in folders) else {}
        for batch in self._batches(self._format(work.format), work.task, notes):
            try:
                batch = with_folder_columns(explain_endings(batch, self.options), shared)
                batch = batch if self.options.spaces is None else with_spaces(batch, self.options.spaces)
            except DataError as error:
                raise DataError(error, place=some(work.task.parts)) from error
            yield batch

    def _batches(self, source_format: Format, task: Task, notes: Notes) -> Iterator[Episodes]:
        steps = 0
        try:
            with _placed(source_format, some(task.parts)):
                for batch in filter(len, source_format.read(task, notes)):
                    steps += batch.num_steps
                    yield from batch.split()
        except DataError as error:
            if self.options.on_error == "fail":
                raise
            rest = f"what follows the first {steps} steps of" if steps else "all of"
            notes.skip(f"{error} Left out {rest} this stretch of {', '.join(task.parts)}.")


@contextlib.contextmanager
def _placed(source_format: Format, files: str) -> Iterator[None]:
    """Name the files in the errors of a plug-in's reader."""
    try:
        yield
    except Exception as error:
        if (module := type(source_format).__module__).startswith("rollbeam."):
            raise
        if not isinstance(error, RollbeamError):
            cause = f"the plug-in {module} raised {describe(error)}"
            raise RollbeamError(cause, "Correct the file or the plug-in.", place=files) from error
        if isinstance(error, DataError) and not error.place:
            raise DataError(error, place=files) from error
        raise


def _reveal(parts: Sequence[Part], state: LogState) -> None:
    """Enter under their names the parts that the log knows only by a digest, since `delete` hid the name."""
    if hidden := {each["key_digest"]: each for each in state.sources.values() if "key_digest" in each}:
        known = {part.key: hidden[digest] for part in parts if (digest := text_digest(part.key)) in hidden}
        state.sources = known | state.sources


def _known_format(source: Source, known: Mapping[str, Json]) -> str | None:
    """The format that an earlier run found, so that a run with nothing new opens no file."""
    records = (known.get(entry.location.url) for entry in source.files)
    return next((record["format"] for record in records if record), None)


def _sort_out(
    parts: list[Found], state: LogState, treatment: Json, notes: Notes
) -> tuple[list[Survey], dict[str, Json]]:
    """The surveys that the format should see, and by key what the log is to learn of each part.

    A skipped part is recorded without a fingerprint, so it is tried again only once it has changed.
    """
    usable, records, changed, copies = [], {}, [], []
    seen: set[str] = set()
    for found in parts:
        key, known = found.part.key, state.sources.get(found.part.key, {})
        fingerprint = found.survey and found.survey.fingerprint
        record = {"format": found.format, "version": found.part.version, "fingerprint": fingerprint}
        if known.get("fingerprint") not in (None, fingerprint):
            changed.append(key)
            continue
        if found.survey is not None and not known.get("fingerprint"):
            record |= treatment
        if (record := known | record) != known:
            records[key] = record
            if found.problem:
                notes.skip(found.problem)
        if found.survey is not None:
            converted, repeated = (found.survey.fingerprint in held for held in (state.work, seen))
            if not known and (converted or repeated):
                copies.append(key)
            if not repeated:
                usable.append(replace(found.survey, converted=converted))
            seen.add(found.survey.fingerprint)
    notes.counts["changed_sources"] += len(changed)
    if changed:
        notes.warn(
            f"Changed after being converted, and not read again: {some(changed)}. "
            "Put new rows in new files, or convert into a new dataset."
        )
    if copies:
        notes.warn(f"The same data as another source file, and not read twice: {some(copies)}.")
    return usable, records


def _with_sources(name: str, tasks: list[Task], records: dict[str, Json], new: set[str]) -> list[Work]:
    work = [Work(name, task) for task in tasks] or [Work(name, None)] * bool(records)
    last_use = {key: index for index, task in enumerate(tasks) for key in task.parts}
    reach = 0
    for index, task in enumerate(tasks):
        reach = max([reach, *(last_use[key] for key in task.parts)])
        work[index].may_commit = reach <= index
    index = len(work) - 1
    for key in reversed(records):  # A part with nothing to read goes with the part after it.
        index = last_use.get(key, index)
        memo = tasks[index].memo if key in last_use else ""
        work[index].sources[key] = records[key] | ({"memo": memo} if memo else {})
        if key in new:
            work[index].fingerprints.append(records[key]["fingerprint"])
    return work


@dataclass(frozen=True)
class PartialEpisodes:
    """A work item's partial pieces, and the columns that a predicate could name."""

    position: int
    work: Work
    pieces: list[pa.Table]
    columns: dict[str, pa.DataType]


def needs_outline(reader: SourceReader, work: Work) -> bool:
    return reader.options.where is not None and work.task is not None and not work.task.selected


def outline(item: tuple[int, Work], reader: SourceReader) -> PartialEpisodes:
    found, where = PartialEpisodes(*item, [], {}), reader.options.where
    if where is not None and needs_outline(reader, found.work):
        for batch in reader.read_unselected(found.work, Notes()):
            found.columns.update(comparable_columns(batch.steps.schema))
            found.pieces.append(where.partial_facts(batch))
    return found


def choose(
    outlines: Sequence[PartialEpisodes], reader: SourceReader, history: History, notes: Notes
) -> list[Work]:
    """The work in order, each item knowing which of its partial pieces to keep."""
    where, ordered = reader.options.where, sorted(outlines, key=lambda each: each.position)
    assert where is not None
    if columns := {name: kind for each in ordered for name, kind in each.columns.items()}:
        # A column that this hour's files lack may be in the dataset.
        where.check((comparable_columns(history.schema.fields) if history.schema else {}) | columns)
    selected = where.choose([facts for each in ordered for facts in each.pieces])
    # An earlier run's verdict on an episode stands, whatever its other steps are like.
    ids = [chunk for each in ordered for facts in each.pieces for chunk in facts["eps_id"].chunks]
    earlier = history.named(pa.concat_arrays([pa.array([], pa.string()), *ids]))
    rejected = {eps_id for eps_id, each in earlier.items() if each.is_passed_over}
    chosen = (set(selected) - rejected) | {eps_id for eps_id, each in earlier.items() if each.pieces}
    work, reached = [], dict[str, int]()
    for each in ordered:
        seen = _next_steps(each.pieces)
        reached = later_next_t(reached, seen)
        passed_over = {eps_id: next_t for eps_id, next_t in seen.items() if eps_id not in chosen}
        work.append(replace(each.work, chosen=tuple(sorted(chosen & seen.keys())), passed_over=passed_over))
    if reader.destination and where.needs_the_end and any(next_t != ENDED for next_t in reached.values()):
        notes.warn(
            f"Some episodes are still open, so {option('where')} judged them by their steps so far, once "
            "and for all."
        )
    if reader.destination and reached.keys() - chosen - rejected - _begun(ordered):
        notes.warn(
            f"Some episodes lack their beginning, so {option('where')} left them out. If it comes in a "
            "later file, convert all files into a new dataset."
        )
    return work


def _begun(outlines: Sequence[PartialEpisodes]) -> set[str]:
    firsts = (facts.filter(pc.field("first_t") == 0) for each in outlines for facts in each.pieces)
    return {eps_id for facts in firsts for eps_id in facts["eps_id"].to_pylist()}


def _next_steps(pieces: Sequence[pa.Table]) -> dict[str, int]:
    found: dict[str, int] = {}
    for facts in pieces:
        columns = (facts[name].to_pylist() for name in ("eps_id", "first_t", "length", "ended_as"))
        for eps_id, first_t, length, ending in zip(*columns, strict=True):
            later_next_t(found, {eps_id: first_t + length if ending == Ending.OPEN else ENDED})
    return found
