"""From the paths that a user names to tasks that read what a destination does not hold yet."""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.declaring import with_spaces
from rollbeam.errors import DataError, UsageError
from rollbeam.io.formats.contract import Format, Notes, Part, ReadOptions, Source, Survey, Task
from rollbeam.io.formats.registry import detect, load_format
from rollbeam.io.log import COMMITS
from rollbeam.io.records import Json, LogState
from rollbeam.io.storage import Entry, Location, PathLike, StorageOptions

_NAMED_EXAMPLES = 3
_NUMBER = re.compile(r"(?<![0-9])([0-9]{1,18})(?![0-9])")


class Found(NamedTuple):
    """A part to survey. `position` keeps the order through a shuffle."""

    position: int
    format: str
    part: Part


class Surveyed(NamedTuple):
    position: int
    format: str
    survey: Survey


@dataclass
class Work:
    """A task, or none, with the parts that are converted once it and all work before it is done.

    `may_commit` says that no part is half read at that point.
    """

    format: str
    task: Task | None
    sources: dict[str, Json] = field(default_factory=dict)
    may_commit: bool = True

    @property
    def steps(self) -> int | None:
        return 0 if self.task is None else self.task.steps


def source_roots(source: PathLike | Sequence[PathLike], options: StorageOptions) -> tuple[Location, ...]:
    paths = [source] if isinstance(source, str | os.PathLike) else source
    if not paths:
        raise UsageError("there is no source to read. Give at least one path.")
    return tuple(dict.fromkeys(Location.of(path, options) for path in paths))


def natural_key(text: str) -> list[str | int]:
    """Sorts `file-2` before `file-10`."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(_NUMBER.split(text))]


def _is_visible(entry: Entry, root: Location) -> bool:
    """Writers keep unfinished files under names that readers are meant to pass over."""
    names = entry.location.url[len(root.url) :].split("/")
    return not any(name.startswith((".", "_", "beam-temp-")) for name in names)


def list_source(root: Location, destination: Location | None = None) -> Source:
    if COMMITS in root.children():  # The log lists a dataset's files.
        return Source(root, [])
    listed = root.files()
    if not listed and not root.exists():
        raise UsageError(f"{root}: there is no such file or folder. Check the path.")
    inside = f"{destination}/"
    files = [
        entry for entry in listed if _is_visible(entry, root) and not entry.location.url.startswith(inside)
    ]
    return Source(
        root, sorted(files, key=lambda entry: list(map(natural_key, entry.location.url.split("/"))))
    )


@dataclass(frozen=True)
class SourceReader:
    """The steps of reading, for any mix of formats. It can be pickled to workers."""

    roots: tuple[Location, ...]
    options: ReadOptions
    destination: Location | None = None

    @functools.cached_property
    def _formats(self) -> dict[str, Format]:
        return {}

    def _format(self, name: str) -> Format:
        if name not in self._formats:
            self._formats[name] = load_format(name, self.options)
        return self._formats[name]

    def discover(self, state: LogState) -> list[Found]:
        """The parts that `state` does not know in their present version, and those that place them."""
        by_format: dict[str, dict[str, Part]] = {}
        for root in self.roots:
            source = list_source(root, self.destination)
            name = self.options.format or _known_format(source, state) or detect(source, self.options).name
            parts = self._format(name).parts(source)
            if not parts and name != "transitions":
                raise DataError(
                    f"{root}: no files in the {name} format were found. Check the path and --from."
                )
            by_format.setdefault(name, {}).update((part.key, part) for part in parts)
        found: list[Found] = []
        for name, by_key in by_format.items():
            parts = list(by_key.values())
            is_new = [state.sources.get(part.key, {}).get("version") != part.version for part in parts]
            wanted = {i for i, new in enumerate(is_new) if new}
            wanted.update(self._format(name).context(parts, is_new) if wanted else ())
            found += [Found(len(found) + n, name, parts[i]) for n, i in enumerate(sorted(wanted))]
        return found

    def survey(self, found: Found) -> Surveyed:
        return Surveyed(found.position, found.format, self._format(found.format).survey(found.part))

    def plan(self, surveyed: Sequence[Surveyed], state: LogState, notes: Notes) -> list[Work]:
        by_format: dict[str, list[Survey]] = {}
        for _, name, survey in sorted(surveyed, key=lambda item: item.position):
            by_format.setdefault(name, []).append(survey)
        open_episodes = state.open
        work = []
        for name, surveys in by_format.items():
            usable, records = _sort_out(name, surveys, state, notes)
            tasks = list(self._format(name).plan(usable, open_episodes, notes))
            work += _with_sources(name, tasks, records)
        return work

    def read(self, work: Work, notes: Notes) -> Iterator[Episodes]:
        for batch in () if work.task is None else self._format(work.format).read(work.task, notes):
            yield batch if self.options.spaces is None else with_spaces(batch, self.options.spaces)


def _known_format(source: Source, state: LogState) -> str | None:
    """The format that an earlier run found, so that a run with nothing new opens no file."""
    known = (state.sources.get(entry.location.url) for entry in source.files)
    return next((record["format"] for record in known if record), None)


def _sort_out(
    name: str, surveys: list[Survey], state: LogState, notes: Notes
) -> tuple[list[Survey], dict[str, Json]]:
    """The surveys that the format should see, and by key what the log is to learn of each part."""
    usable, records, changed, copies = [], {}, [], []
    seen: set[str] = set()
    for survey in surveys:
        key, known = survey.part.key, state.sources.get(survey.part.key)
        if known and known["fingerprint"] != survey.fingerprint:
            changed.append(key)
            continue
        converted = survey.fingerprint in state.work
        record = {"format": name, "version": survey.part.version, "fingerprint": survey.fingerprint}
        if record != known:
            records[key] = record | {"new": not converted and survey.fingerprint not in seen}
        if not known and (converted or survey.fingerprint in seen):
            copies.append(key)
        if survey.fingerprint not in seen:
            usable.append(replace(survey, converted=converted))
        seen.add(survey.fingerprint)
    notes.counts["changed_sources"] += len(changed)
    if changed:
        notes.warn(
            f"{_some(changed)} changed after being converted, and was not read again. "
            "Put new rows in new files, or convert into a new dataset."
        )
    if copies:
        notes.warn(
            f"{_some(copies)} holds the same data as another source file, and was not converted twice."
        )
    return usable, records


def _some(keys: list[str]) -> str:
    more = len(keys) - _NAMED_EXAMPLES
    named = ", ".join(keys[:_NAMED_EXAMPLES]) + (f" and {more} more" if more > 0 else "")
    return named if len(keys) == 1 else f"Each of {named}"


def _with_sources(name: str, tasks: list[Task], records: dict[str, Json]) -> list[Work]:
    work = [Work(name, task) for task in tasks] or [Work(name, None)] * bool(records)
    last_use = {key: index for index, task in enumerate(tasks) for key in task.parts}
    reach = 0
    for index, task in enumerate(tasks):
        reach = max(reach, *(last_use[key] for key in task.parts))
        work[index].may_commit = reach <= index
    index = len(work) - 1
    for key in reversed(records):  # A part with nothing to read goes with the part after it.
        index = last_use.get(key, index)
        work[index].sources[key] = records[key]
    return work
