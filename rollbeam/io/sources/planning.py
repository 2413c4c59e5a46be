"""Planning and reading sources: from the paths that a user names to tasks for what is new, and their rows."""

import collections
import contextlib
import functools
import json
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace

import numpy as np

from rollbeam.episodes.arrays import with_spaces
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.ids import hash_ids
from rollbeam.errors import DataError, RollbeamError, UsageError, describe, mapped, option
from rollbeam.io.dataset.identity import StepRule
from rollbeam.io.dataset.index import EpisodeIndex
from rollbeam.io.dataset.log import CommitLog, holds_dataset
from rollbeam.io.dataset.metadata import Json, LogState, text_digest
from rollbeam.io.dataset.traces import Replaced
from rollbeam.io.sources import discovery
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
    skippable,
    some,
)
from rollbeam.io.sources.copies import Owner
from rollbeam.io.sources.discovery import folder_values, list_source, with_folder_columns
from rollbeam.io.sources.logs import KnownLogs, family_of, still_has
from rollbeam.io.sources.recognition import Found, Recognised, Recogniser, Reread, source_key
from rollbeam.io.sources.registry import DATASET, check_format_name, detect, format_holding, load_format
from rollbeam.io.steps.assembly import explain_endings
from rollbeam.io.storage.location import Entry, Location

Observer = Callable[[Episodes, Places | None], None]
# Files with these endings are looked into when they lie among another format's.
_DATA_ENDINGS = ("csv", "tsv", "jsonl", "ndjson", "parquet", "pq", "npz", "h5", "hdf5")
_SIDECAR_ENDINGS = ("json", "md", "yaml", "yml")
_FILES_TRIED, _NAMES_SHOWN = 3, 20


@dataclass
class Work:
    """A work item of a conversion: a task, if it has one, and the parts that it completes.

    Those parts count as converted once this item and all before it are done.

    `may_commit` says that no part is half read at that point. `tokens` and `times` have each of the task's
    parts' token for the traces, and when it was written.
    """

    format: str
    task: Task | None
    sources: dict[str, Json] = field(default_factory=dict)
    fingerprints: list[str] = field(default_factory=list)
    may_commit: bool = True
    chosen: tuple[str, ...] = ()  # For `where`: the selected episodes among those read in pieces.
    passed_over: dict[str, int] = field(default_factory=dict)
    tokens: tuple[str, ...] = ()
    times: tuple[float, ...] = ()
    owners: tuple[Owner, ...] = ()  # One for each of those parts.
    rereads: dict[int, Reread] = field(default_factory=dict)
    replaced: Replaced = field(default_factory=Replaced)

    @property
    def steps(self) -> int | None:
        return 0 if self.task is None else self.task.steps

    @property
    def keys(self) -> list[str]:
        """For each of the task's parts, the source that says how much of it is converted."""
        return [owner.key for owner in self.owners]


@dataclass(frozen=True)
class SourceReader:
    """The steps of reading, for any mix of formats. It can be pickled to workers.

    With a `destination`, files that are still being written, or younger than `min_age`, are left out.
    `edits` names what is done to the rows afterwards, which then need not have the destination's types.
    With `replaces`, a corrected part takes the place of its earlier rows. A `where` on the outcome
    waits for an episode's end until it has been idle for `patience` seconds, and without that not at all.
    """

    roots: tuple[Location, ...]
    options: ReadOptions
    destination: Location | None = None
    min_age: float = 0.0
    edits: str | None = None
    replaces: bool = False
    patience: float | None = None

    def __post_init__(self) -> None:
        check_format_name(self.options.format)

    def __reduce__(self) -> tuple[type["SourceReader"], tuple[object, ...]]:
        return SourceReader, tuple(getattr(self, each.name) for each in fields(self))

    @functools.cached_property
    def _formats(self) -> dict[str, Format]:
        return {}

    def _format(self, name: str) -> Format:
        if name not in self._formats:
            self._formats[name] = load_format(name, self.options)
            self._formats[name].roots = self.roots
        return self._formats[name]

    def discover(self, state: LogState, notes: Notes, *, everything: bool = False) -> list[Found]:
        """List the parts that are new or changed since `state`, and the old ones that planning needs."""
        found: list[Found] = []
        by_format, others = self._parts(state.sources)
        for name, parts in by_format.items():
            _reveal(parts, state)
            source_format, known = self._format(name), [state.sources.get(part.key, {}) for part in parts]
            again = self._to_read_again(source_format, parts, known, notes)
            is_new = [
                everything
                or part.key in again
                or each.get("version") != part.version
                or (self.replaces and "is_skipped" in each)
                for part, each in zip(parts, known, strict=True)
            ]
            if any(is_new) or self.patience != math.inf:
                records = (state.sources.get(each.get("log") or "", each) for each in known)
                is_new = [new or "waits" in record for new, record in zip(is_new, records, strict=True)]
            self._check_selection(parts, state)
            new = [i for i in range(len(parts)) if is_new[i]]
            young = {parts[i].key for i in new if self.min_age and discovery.age(parts[i]) < self.min_age}
            alive = discovery.busy_parts(
                [parts[i] for i in new if self.destination and parts[i].key not in young]
            )
            scheduled = any(known) or any(key.startswith("log:") for key in state.sources)
            for i in sorted({*new, *(source_format.context(parts, is_new) if new else ())}):
                identity = known[i].get("identity") or known[i].get("fingerprint") or ""
                part = replace(
                    parts[i],
                    first_fingerprint=identity,
                    is_alive=parts[i].key in alive,
                    from_start=everything or parts[i].key in again,
                )
                busy = part.key in young or (part.is_alive and not source_format.is_log(part))
                found.append(Found(len(found), name, part, busy, scheduled))
        self._report_others(others, notes)
        return found

    def _to_read_again(
        self, source_format: Format, parts: Sequence[Part], known: Sequence[Json], notes: Notes
    ) -> set[str]:
        """The keys of the parts to replace although they are unchanged. Without `replaces`, there are none.

        Raises:
            UsageError: Some were converted with another mapping, and are not to be replaced.
        """
        mapping, by_mapping = self._treatment["mapping"], collections.defaultdict[str, list[Part]](list)
        skipped = []
        for part, record in zip(parts, known, strict=True):
            by_mapping[record.get("mapping") or mapping].append(part)
            if record.keys() & {"is_skipped", "has_conflicts"} and record["version"] == part.version:
                skipped.append((part.key, "has_conflicts" in record))
        remapped = {
            part.key: earlier
            for earlier, own in by_mapping.items()
            if earlier != mapping and not source_format.maps_alike(own[-1], json.loads(earlier))
            for part in own
        }
        if self.replaces:
            return {*remapped, *(key for key, has_conflicts in skipped if has_conflicts)}
        for key, earlier in remapped.items():
            how = option("mapping", json.loads(earlier) or None)
            raise UsageError(
                f"{key} is already converted into {self.destination} "
                f"{'with' if earlier != '{}' else 'without'} {how}",
                f"Keep to that, or add {option('replace', True)} to convert it again. For a column that was "
                f"renamed, give a glob that fits both names, as in {mapped('rewards', 'revenue*')}.",
            )
        if skipped:
            notes.warn(f"An earlier run skipped steps in these files: {some([key for key, _ in skipped])}.")
        return set()

    def _report_others(self, others: Mapping[Entry, str], notes: Notes) -> None:
        """Name the files that are in no part. `others` has the format of each one's source."""
        looks = collections.Counter[str]()
        for entry, name in others.items():
            looks[ending := discovery.extension(entry.location)] += 1
            other = (
                ending in _DATA_ENDINGS
                and looks[ending] <= _FILES_TRIED
                and format_holding(entry, self.options)
            )
            if other and other != name:
                cause = f"it has steps in the {other} format, but its folder is read as {name}"
                error = DataError(
                    cause, "Convert it as a source of its own, or move it.", place=entry.location
                )
                self.leave(entry.location.url, error, notes)
        passed = [entry.location for entry, name in others.items() if not self._format(name).has_sidecars]
        notes.passed_over += map(str, passed)
        if unusual := [file for file in passed if discovery.extension(file) not in _SIDECAR_ENDINGS]:
            notes.warn(f"Passed over, because of their names: {some(unusual, _NAMES_SHOWN)}.")

    def leave(self, key: str, error: DataError, notes: Notes) -> bool:
        """Report steps that stay unread, and say whether the user has asked to skip such.

        Otherwise a conversion goes on without them and fails at its end, and any other job fails now.
        """
        if self.options.on_error == "skip":
            notes.skip(error)
        elif self.destination is None:
            raise type(error)(skippable(error))
        else:
            notes.unread.setdefault(key, str(skippable(error)))
        return self.options.on_error == "skip"

    @property
    def _treatment(self) -> Json:
        """What the log keeps with each part of how its rows were read, chosen and edited."""
        where = None if self.options.where is None else " ".join(self.options.where.text.split())
        mapping = json.dumps(dict(self.options.mapping), sort_keys=True, separators=(",", ":"))
        return {"where": where, "mapping": mapping} | ({"edits": self.edits} if self.edits else {})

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

    def changed_since_read(
        self, records: Mapping[str, Json], known: Mapping[str, Json], planned: Container[str], *, strict: bool
    ) -> list[str]:
        """The keys of the parts that no longer have what was read, or with `strict` have gone.

        A file that a log was rotated into after the listing counts too, since its rows come first.
        """
        parts = (
            {part.key: part for parts in self._parts(known)[0].values() for part in parts} if records else {}
        )
        families = {record["family"] for record in records.values() if "family" in record}
        changed = [key for key in records if strict and key in planned and key not in parts]
        for key, part in parts.items():
            record = records.get(key)
            if record is None:
                is_new = key not in planned and known.get(key, {}).get("version") != part.version
                changed += [key] if is_new and family_of(part.location) in families else []
            elif record["version"] != part.version:
                log = records.get(record.get("log") or "")
                is_read = log is not None and log["digest"] == record["fingerprint"]
                is_sound = still_has(part.location, log) if log and is_read else "log" in record
                changed += [] if is_sound else [key]
        return changed

    def _parts(self, known: Mapping[str, Json]) -> tuple[dict[str, list[Part]], dict[Entry, str]]:
        """The parts by format, and the other files, each with the format of its source."""
        by_format, others = dict[str, dict[str, Part]](), dict[Entry, str]()
        for root in self.roots:
            source = list_source(root, self.destination)
            if found := self._parts_under(source, known):
                by_format.setdefault(found[0], {}).update((part.key, part) for part in found[1])
                others |= {entry: found[0] for entry in source.files if entry.size}
        parts = {name: list(by_key.values()) for name, by_key in by_format.items()}
        used = {entry.location for each in parts.values() for part in each for entry in part.files}
        return parts, {entry: name for entry, name in others.items() if entry.location not in used}

    def _parts_under(self, source: Source, known: Mapping[str, Json]) -> tuple[str, list[Part]] | None:
        """The format and its parts. None for a scheduled source that is waiting for its next log."""
        root = source.root
        below = (each for key, each in known.items() if key != root.url and Location(key).is_within(root))
        earlier = next((each["format"] for each in below), None)
        is_dataset = not source.files and holds_dataset(root)
        if not is_dataset and not any(entry.size for entry in source.files):
            # In a cloud store, a folder goes with its last file. On a disk, it may not be mounted.
            if not source.files and not (earlier and not root.is_local) and not root.exists():
                remedy = "Give the folder, and not a pattern." if "*" in root.url else "Check the path."
                raise UsageError("there is no such file or folder", remedy, place=root)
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
        if found.busy or found.refused:
            return found
        source_format = self._format(found.format)
        source_format.known = found.dataset and _known_logs(*found.dataset, self.replaces)
        try:
            return replace(found, survey=source_format.survey(found.part))
        except DataError as error:
            # On a first run, a cut file that nothing is writing is more likely a broken download.
            on_its_way = found.scheduled and discovery.age(found.part) < discovery.PATIENCE_SECONDS
            if isinstance(error, CutShort) and self.destination and (on_its_way or found.part.is_alive):
                return replace(found, busy=True)
            # A log that keeps growing must not hide its damage, so it has a second look.
            if self.destination and found.problem != str(error) and discovery.has_changed(found.part):
                if found.problem or not source_format.is_log(found.part):
                    return replace(found, busy=True)
                return self.survey(replace(found, problem=str(error)))
            if self.options.on_error == "fail":
                if isinstance(error, CutShort):
                    error.add_remedy(f"To leave the file out, add {option('on_error', 'skip')}.")
                raise
            return replace(found, problem=str(error))

    def plan(
        self, surveyed: Sequence[Found], state: LogState, notes: Notes, index: EpisodeIndex | None = None
    ) -> list[Work]:
        by_format: dict[str, list[Found]] = {}
        for found in sorted(surveyed, key=lambda found: found.position):
            by_format.setdefault(found.format, []).append(found)
        work, leave = [], functools.partial(self.leave, notes=notes)
        for name, parts in by_format.items():
            recogniser = Recogniser(state, self._treatment, notes, self.roots, self.replaces, leave)
            known = recogniser.sort(self._ready(name, parts, state, notes))
            forgets = bool(known.replaced.tokens) or any(survey.again for survey in known.surveys)
            unread = state.sources.keys() - map(source_key, known.surveys)
            absent = {
                int(code): each[0]
                for key in unread
                for code, each in state.sources[key].get("waits", {}).items()
            }
            history = replace(self._history(name, state, index), forgets=forgets, absent=absent)
            tasks = list(self._format(name).plan(known.surveys, history, notes))
            if where := self.options.where:
                counts = [task.steps for task in tasks if not task.selected]
                found_by = where.outcome_filter(None if None in counts else sum(filter(None, counts)))
                tasks = [task if task.selected else replace(task, outcome_filter=found_by) for task in tasks]
            work += _with_sources(name, self._format(name), tasks, known)
        if any(each.replaced for each in work):  # The old rows go and the new ones come in one commit.
            for each in work[:-1]:
                each.may_commit = False
        return work

    def _history(self, name: str, state: LogState, index: EpisodeIndex | None) -> History:
        memos = {key: each.get("memo", "") for key, each in state.sources.items() if each["format"] == name}
        return History(None if self.edits else state.schema, memos, index)

    def _ready(self, name: str, parts: list[Found], state: LogState, notes: Notes) -> list[Found]:
        ready, waiting, unfinished = [], [], list[Part]()
        for found in parts:
            part, log = found.part, found.survey and found.survey.log
            is_new = part.key not in state.sources or log is not None
            if found.refused:
                notes.unread[part.key] = found.refused
            elif found.busy or (
                is_new and any(self._format(name).waits_for(part, each) for each in unfinished)
            ):
                waiting.append(part.key)
            else:
                ready.append(found)
                if not (part.is_alive and log and log.base is None):  # It may be a copy that is under way.
                    continue
            unfinished.append(part)
        notes.counts["waiting_sources"] += len(waiting)
        if waiting:
            notes.warn(f"Still being written, and left for the next run: {some(waiting)}.")
        return ready

    def read(self, work: Work, notes: Notes, observe: Observer | None = None) -> Iterator[Episodes]:
        if work.task is None:
            return
        where = None if work.task.selected else self.options.where
        chosen_by, assumed = work.task.outcome_filter, self.options.done_means is not None
        for batch in self.read_unselected(work, notes, observe):
            if batch := batch if where is None else batch.filter(where.keeps(batch, work.chosen)):
                marked = replace(batch.spec, outcome_filter=chosen_by, ends_assumed=assumed)
                yield replace(batch, spec=marked) if chosen_by or assumed else batch

    def read_unselected(
        self, work: Work, notes: Notes, observe: Observer | None = None
    ) -> Iterator[Episodes]:
        """All the task's rows. `observe` sees each batch first, with where its rows are."""
        if work.task is None:
            return
        folders = [folder_values(Location(key), self.roots) for key in work.task.parts]
        shared = folders[0] if folders and all(values == folders[0] for values in folders) else {}
        for batch, places in self._batches(self._format(work.format), work.task, notes):
            if work.rereads and places is not None:
                batch, places = _without_judged(batch, places, work.rereads)
                if not len(batch):
                    continue
            try:
                batch = with_folder_columns(explain_endings(batch, self.options), shared)
                batch = batch if self.options.spaces is None else with_spaces(batch, self.options.spaces)
            except DataError as error:
                raise DataError(error, place=some(work.task.parts)) from error
            if observe is not None:
                observe(batch, places)
            yield from batch.split()

    def _batches(
        self, source_format: Format, task: Task, notes: Notes
    ) -> Iterator[tuple[Episodes, Places | None]]:
        steps = 0
        try:
            with _placed(source_format, some(task.parts)):
                for batch, places in source_format.read_with_places(task, notes):
                    steps += batch.num_steps
                    yield from [(batch, places)] if len(batch) else []
        except DataError as error:
            if self.options.on_error == "fail":
                raise
            rest = f"what follows the first {steps} steps of" if steps else "all of"
            notes.skip(f"{error} Left out {rest} this stretch of {', '.join(task.parts)}.")


def _without_judged(
    batch: Episodes, places: Places, rereads: Mapping[int, Reread]
) -> tuple[Episodes, Places]:
    keep, hashes = np.ones(batch.num_steps, bool), np.repeat(hash_ids(batch.id_column), batch.lengths)
    lines = np.zeros(batch.num_steps) if places.lines is None else places.lines
    for part in rereads.keys() & set(np.unique(places.parts).tolist()):
        is_old = (places.parts == part) & (lines <= rereads[part].line)
        keep &= ~is_old | np.isin(hashes, np.array(rereads[part].hashes, np.uint64))
    kept = Places(places.parts[keep], None if places.lines is None else lines[keep], places.units)
    return batch.filter_rows(keep), kept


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


@functools.lru_cache(maxsize=1)
def _known_logs(dataset: Location, last_commit: str, thorough: bool) -> KnownLogs:
    """They may be of a later commit than was planned from. The commit then finds that it is overtaken."""
    return KnownLogs(CommitLog(dataset).state.sources, thorough=thorough)


def _owner(survey: Survey, source_format: Format) -> Owner:
    folder, prefix = source_format.dataset_of(survey.part), survey.identity[:16]
    dataset = text_digest(folder.url)[:16] if folder else prefix
    return Owner(source_key(survey), survey.part.key, prefix, dataset)


def _with_sources(name: str, source_format: Format, tasks: list[Task], known: Recognised) -> list[Work]:
    """The tasks as work, each with the records of the parts that it completes."""
    surveys, work = {survey.part.key: survey for survey in known.surveys}, list[Work]()
    last_use, reach = {key: index for index, task in enumerate(tasks) for key in task.parts}, 0
    for index, task in enumerate(tasks):
        reach, own = (
            max([reach, *(last_use[key] for key in task.parts)]),
            [surveys[key] for key in task.parts],
        )
        tokens = (
            tuple(known.tokens.get(key, "") for key in task.parts)
            if task.named_ids and not task.prefix
            else ()
        )
        if own[0].again and not task.named_ids:
            rule = StepRule(assumes_ends=True)  # Its last episode may have been cut by the file's end.
            task = replace(task, named_ids=True, rule=rule, prefix=f"{own[0].identity[:16]}-")
        task = replace(task, named_ids=task.named_ids or any(survey.again for survey in own))
        times = tuple(max(entry.modified for entry in survey.part.files) for survey in own)
        work.append(
            Work(name, task, may_commit=reach <= index, tokens=tokens * (name != DATASET), times=times)
        )
        work[-1].owners = tuple(_owner(survey, source_format) for survey in own)
        work[-1].rereads = {n: known.rereads[key] for n, key in enumerate(task.parts) if key in known.rereads}
    work = work or [Work(name, None)] * bool(known.records)
    last_use |= dict.fromkeys(known.copies, index := len(work) - 1)
    for key in reversed(known.records):  # A part with nothing to read goes with the part after it.
        index, records = last_use.get(key, index), known.records[key]
        memo = tasks[index].memo if key in last_use and key not in known.copies else ""
        work[index].sources |= records | ({key: records[key] | {"memo": memo}} if memo else {})
        work[index].fingerprints += [known.fingerprints[key]] if key in known.fingerprints else []
    if work:
        work[-1].replaced = known.replaced
    return work
