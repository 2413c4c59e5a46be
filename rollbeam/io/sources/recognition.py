"""Telling which surveyed parts are known, new, grown or corrected, and what the log learns of them."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rollbeam.errors import DataError, option
from rollbeam.io.dataset.metadata import Json, LogState, text_digest
from rollbeam.io.dataset.traces import Replaced
from rollbeam.io.sources import discovery
from rollbeam.io.sources.contract import Notes, Part, Survey, some
from rollbeam.io.sources.logs import LogSurvey, Overlap, beginnings, heads_before, log_key
from rollbeam.io.storage.location import Location


@dataclass(frozen=True)
class Found:
    """A discovered part, with its survey once it has one. `position` keeps the order through a shuffle.

    Surveying gives it a `survey` or a `problem`, or finds it `busy`: still being written.

    Attributes:
        scheduled: Earlier runs converted other files of its source.
        dataset: The destination and its last commit's id, if it knows any source.
        refused: Why this run has set it aside.
    """

    position: int
    format: str
    part: Part
    busy: bool = False
    scheduled: bool = False
    dataset: tuple[Location, str] | None = None
    refused: str | None = None
    survey: Survey | None = None
    problem: str | None = None


class Reread(NamedTuple):
    """Up to this line, a part is read again only for the episodes with these hashes, which were waiting."""

    line: float
    hashes: list[int]

    @classmethod
    def of(cls, record: Json) -> "Reread":
        return cls(record["last"][1] if "last" in record else math.inf, list(map(int, record["waits"])))


@dataclass
class Recognised:
    """The surveys that a format should plan from, and what goes into the log with each part's rows.

    Attributes:
        records: By part, the log's new sources. `fingerprints` has its new work, and `tokens` its token.
        copies: The parts whose rows another part of this run brings, and that must not be recorded sooner.
    """

    surveys: list[Survey] = field(default_factory=list)
    records: dict[str, dict[str, Json]] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    tokens: dict[str, str] = field(default_factory=dict)
    rereads: dict[str, Reread] = field(default_factory=dict)
    copies: set[str] = field(default_factory=set)
    replaced: Replaced = field(default_factory=Replaced)


@dataclass
class Recogniser:
    """Sorts one format's parts against a dataset's state.

    Attributes:
        treatment: What the log keeps with each part of how its rows were chosen and edited.
        replaces: Whether a corrected part takes the place of its earlier rows.
        leave: Reports a part whose steps stay unread, and says whether the user has asked to skip such.
    """

    state: LogState
    treatment: Json
    notes: Notes
    roots: Sequence[Location]
    replaces: bool
    leave: Callable[[str, DataError], bool]
    _done: Recognised = field(default_factory=Recognised)
    _seen: set[str] = field(default_factory=set)  # Fingerprints, and the keys of logs that a file has taken.
    _continued: set[str] = field(default_factory=set)  # The identities of logs that a file begins with.
    _by_opening: dict[str, Json] = field(default_factory=dict)
    _same: list[str] = field(default_factory=list)
    _by_fingerprint: dict[str | None, Json] = field(default_factory=dict)

    @functools.cached_property
    def _identities(self) -> set[str | None]:
        return {each.get("identity") or each.get("fingerprint") for each in self.state.sources.values()}

    def sort(self, parts: Sequence[Found]) -> Recognised:
        logs = [found.survey for found in parts if found.survey and found.survey.log]
        self._continued = {each.log.base["identity"] for each in logs if each.log and each.log.base}
        self._by_opening = {
            each["opening"]: each for each in self.state.sources.values() if "opening" in each
        }
        covered = _covered(logs)
        for found in parts:
            survey, key = found.survey, found.part.key
            if survey is None or not survey.fingerprint:
                # Without a new fingerprint, it is tried again once it has changed.
                if self._record(found, {"is_skipped": survey is None}) and found.problem:
                    self.notes.skip(found.problem)
                self._done.surveys += [survey] if survey else []
            elif survey.log is None:
                self._sort_file(found, survey)
            else:
                self._sort_log(found, survey, survey.log, is_covered=key in covered)
        self._link_copies(covered)
        if self._same:
            self.notes.warn(f"The same data as another source file, and not read twice: {some(self._same)}.")
        return self._done

    def _link_copies(self, copies: Iterable[str]) -> None:
        """Point each copy at the log that this run reads from its original, which may be gone by the next."""
        records = self._done.records
        logs = {
            each["digest"]: key for own in records.values() for key, each in own.items() if "digest" in each
        }
        for own in (records[key][key] for key in copies if key in records):
            own["log"] = logs.get(own["fingerprint"], own["log"])

    def _record(self, found: Found, facts: Json, log: Json | None = None) -> bool:
        """Note the part's version with these facts, and say whether that is news."""
        key, known = found.part.key, self.state.sources.get(found.part.key, {})
        record = {"fingerprint": None} | known | {"format": found.format, "version": found.part.version}
        if facts.get("fingerprint"):
            facts = facts | {"bytes": _bytes(found.part), "is_skipped": False}
            if not known.get("fingerprint"):
                facts |= self.treatment
            elif found.part.from_start:
                facts |= {"mapping": self.treatment["mapping"], "has_conflicts": False}
        record = {name: value for name, value in (record | facts).items() if value is not False}
        if record != known or log or key in self._done.tokens:
            self._done.records[key] = {key: record} | ({log_key(log["identity"]): log} if log else {})
        return bool(record != known)

    def _read(self, survey: Survey, earlier: Json | None, *, replaces: bool) -> Json:
        """Have the part read, as a later state of `earlier`. Returns its identity and token."""
        key, fingerprint = survey.part.key, survey.fingerprint
        own = fingerprint if survey.log else survey.identity
        identity = (earlier and (earlier.get("identity") or earlier["fingerprint"])) or own
        token = (earlier or {}).get("token") or identity[:16]
        if earlier is not None and replaces:
            old = {earlier.get("digest") or earlier.get("fingerprint") or identity}
            self._done.replaced.merge(Replaced({token}, {identity[:16]}, old, "token" not in earlier))
            token = text_digest(f"{token} {fingerprint}")[:16]
        elif earlier is not None and "waits" in earlier:
            if survey.log or fingerprint == earlier["fingerprint"]:
                self._done.rereads[key] = Reread.of(earlier)
            survey = replace(survey, again=True)
        self._done.replaced.overwrites |= survey.part.from_start
        if replaces or fingerprint not in self.state.work:
            self._done.fingerprints[key] = fingerprint
        self._done.tokens[key] = token
        self._done.surveys.append(replace(survey, part=replace(survey.part, first_fingerprint=identity)))
        return {"identity": identity if survey.log is None else identity[:16], "token": token}

    def _corrected(self, found: Found) -> None:
        self.notes.counts["changed_sources"] += 1
        error = DataError(
            "it has rows that are converted, but was edited since, so it was not read",
            f"If it is a correction, add {option('replace', True)} to take it in the place of the earlier "
            "rows. Otherwise put only the new rows in a file of another name.",
            place=found.part.key,
        )
        if self.leave(found.part.key, error):
            self._record(found, {"is_skipped": True})

    def _sort_file(self, found: Found, survey: Survey) -> None:
        """A file that is no log is read whole again when it has grown, and the commit drops the repeats."""
        key, fingerprint, facts = found.part.key, survey.fingerprint, dict[str, object]()
        known = self.state.sources.get(key, {})
        earlier = known if known.get("fingerprint") else None
        if "waits" in known and fingerprint == known["fingerprint"] and not found.part.from_start:
            facts = self._read(survey, known, replaces=False)
        elif fingerprint in self._seen or (fingerprint in self.state.work and not found.part.from_start):
            self._same += [] if known else [key]
            if fingerprint not in self._seen:
                self._done.surveys.append(replace(survey, converted=True))
            facts = self._facts_of(fingerprint) if known.get("fingerprint") != fingerprint else {}
        elif earlier is None:
            earlier = (self._facts_of(fingerprint) if found.part.from_start else {}) or None
            if earlier is None and (other := self._by_opening.get(survey.opening)):
                facts = self._read(replace(survey, again=True), other, replaces=False)
            elif earlier is None and survey.identity in self._identities:
                # Its ids are taken, as by the correction of the file that this is a copy of.
                facts = self._read(replace(survey, again=True), None, replaces=False)
            else:
                facts = self._read(survey, earlier, replaces=earlier is not None)
        elif found.part.from_start or _is_relabelled(survey, known) or not _has_grown(survey, known):
            if not self.replaces:
                return self._corrected(found)
            facts = self._read(survey, earlier, replaces=True)
        else:
            facts = self._read(replace(survey, again=True), earlier, replaces=False)
        self._seen.add(fingerprint)
        if survey.opening and facts:
            self._by_opening[survey.opening] = facts = facts | {"opening": survey.opening}
        facts |= {} if survey.rows is None else {"steps": survey.rows}
        facts |= {"labels": dict(survey.labels)} if survey.labels else {}
        self._record(found, facts | {"fingerprint": fingerprint, "waits": False})
        return None

    def _facts_of(self, fingerprint: str) -> Json:
        """The identity and token of the converted file that has this content, for its copy to keep."""
        if fingerprint not in self.state.work:
            return {}
        if not self._by_fingerprint:
            self._by_fingerprint.update(
                {each.get("fingerprint"): each for each in self.state.sources.values()}
            )
        record = self._by_fingerprint.get(fingerprint, {})
        return {"identity": fingerprint} | {
            name: record[name] for name in ("identity", "token") if name in record
        }

    def _sort_log(self, found: Found, survey: Survey, log: LogSurvey, *, is_covered: bool) -> None:
        part, digest, base = found.part, survey.fingerprint, log.base
        facts: Json = {"fingerprint": digest, "log": base and log_key(base["identity"])}
        is_settled = self._report_last_line(found, log)
        facts |= {} if is_settled else {"version": None}
        has_nothing_new = digest in self.state.work or (base and base["size"] == log.record["size"])
        if is_covered or (has_nothing_new and not (part.from_start or "waits" in (base or ()))):
            if digest not in self.state.work:
                self._done.fingerprints[part.key] = digest
            upgraded = None
            if base and "head" not in base and not is_covered:  # Format version 1 kept only a fingerprint.
                upgraded = {"format": found.format} | log.record | {"identity": base["identity"][:16]}
            self._same += [] if base and base.get("family") == log.record["family"] else [part.key]
            self._done.copies.add(part.key)
            self._record(found, facts | {"log": facts["log"] if has_nothing_new else None}, upgraded)
            return None
        earlier, replaces = base, log.mends or part.from_start
        if base is None:
            earlier, replaces = self._corrected_log(part, log), True
            if any(self._is_inside(part, log, each.record) for each in log.overlaps[:1]):
                self._done.fingerprints[part.key] = digest
                self._record(found, facts)
                return None
            if earlier is not None and not self.replaces:
                return self._corrected(found)
        elif base.get("family", log.record["family"]) != log.record["family"]:
            self.notes.warn(f"{part.key} begins with the rows of a converted file, which are not read twice.")
        if earlier is not None and (key := log_key(earlier["identity"])) in self._seen:
            earlier = None  # Two files have gone on from it in different ways, and the first has its ids.
        elif earlier is not None:
            self._seen.add(key)
        record = {"format": found.format} | log.record | self._read(survey, earlier, replaces=replaces)
        self._record(found, facts | {"log": log_key(record["identity"])}, record)
        return None

    def _report_last_line(self, found: Found, log: LogSurvey) -> bool:
        """Whether the file needs no other look until it changes."""
        is_young = discovery.age(found.part) < discovery.PATIENCE_SECONDS
        if log.waits or (log.cut and found.scheduled and is_young):
            self.notes.counts["waiting_sources"] += 1
            self.notes.warn(f"The last line of {found.part.key} is unfinished, and left for the next run.")
            return False
        return log.cut is None or self.leave(found.part.key, log.cut)

    def _corrected_log(self, part: Part, log: LogSurvey) -> Json | None:
        """The record of the log that this file is a correction of, if any."""
        for overlap in log.overlaps:
            if self._corrects(part, log, overlap):
                return overlap.record
        known = self.state.sources.get(part.key, {})
        if known.get("fingerprint") and "bytes" not in known:  # Format version 1 has no samples to go by.
            has_moved = (
                known["fingerprint"] in self._continued or log_key(known["fingerprint"]) in self.state.sources
            )
            return None if has_moved else {"identity": known["fingerprint"]}
        last = self.state.sources.get(known.get("log") or "")
        # Otherwise it is taken for a new log, whose predecessor was rotated away.
        is_meant = (
            part.from_start
            or (self.replaces and part.location in self.roots)
            or discovery.is_archived(part.location, self.roots)
            or log.record.get("first_step", "") == (last or {}).get("first_step")
        )
        return last if last and is_meant and not self._is_elsewhere(part, last) else None

    def _corrects(self, part: Part, log: LogSurvey, overlap: Overlap) -> bool:
        if not (overlap.is_most or overlap.is_telling):
            return False
        has_gone = not self._is_elsewhere(part, overlap.record)
        takes_its_place = has_gone and overlap.record["family"] == log.record["family"]
        if not log.has_keys:
            return takes_its_place or (overlap.is_most and overlap.is_telling)
        # Other shared steps are repeats, which the commit drops.
        return overlap.is_most and (
            has_gone if part.from_start else takes_its_place and not overlap.is_its_end
        )

    def _files_of(self, part: Part, record: Json) -> list[Location]:
        """The other files that have held this log, and are unchanged."""
        key = log_key(record["identity"])
        files = [
            (replace(part.location, url=url), each)
            for url, each in self.state.sources.items()
            if each.get("log") == key
        ]
        return [
            location
            for location, each in files
            if location != part.location
            and each["fingerprint"] == record["digest"]
            and any(Part((entry,)).version == each["version"] for entry in location.files())
        ]

    def _is_elsewhere(self, part: Part, record: Json) -> bool:
        return record["identity"] in self._continued or bool(self._files_of(part, record))

    def _is_inside(self, part: Part, log: LogSurvey, record: Json) -> bool:
        """Whether the file is only the beginning of that log, as a copy that was made earlier is."""
        files = self._files_of(part, record) if record.get("size", 0) > log.record["size"] else []
        return any(beginnings(location, log.record.get("encoding"), [log.record]) for location in files[:1])


def source_key(survey: Survey) -> str:
    """Which of a dataset's sources says how much of a part is converted."""
    return log_key(survey.identity) if survey.log else survey.part.key


def _is_relabelled(survey: Survey, known: Json) -> bool:
    """For a part with a new fingerprint, whether a text that its converted rows have is another now."""
    if "labels" not in known:  # Format version 1 tells only whether the part's own files are the same.
        return bool(survey.labels) and known["version"] == Part(survey.part.files).version
    return any(survey.labels.get(key, digest) != digest for key, digest in known["labels"].items())


def _has_grown(survey: Survey, known: Json) -> bool:
    """An HDF5 file takes rows without growing for as long as its last chunks have room."""
    if survey.rows is not None and "steps" in known:
        return bool(survey.rows > known["steps"])
    return bool(_bytes(survey.part) > known.get("bytes", 0))


def _bytes(part: Part) -> int:
    return sum(entry.size for entry in part.files)


def _covered(surveys: Sequence[Survey]) -> set[str]:
    """The keys of the logs that equal an earlier one of these, or that a longer one begins with."""
    firsts = {survey.fingerprint: survey for survey in reversed(surveys)}
    by_head = collections.defaultdict[str, list[Json]](list)
    records = [(survey.part.location, survey.log.record) for survey in firsts.values() if survey.log]
    for _, record in records:
        by_head[record["head"]].append(record)
    inside: set[str] = set()
    for location, record in records:
        heads = heads_before(record["head"])
        if shorter := [each for head in heads for each in by_head[head] if each["size"] < record["size"]]:
            inside.update(each["digest"] for each in beginnings(location, record.get("encoding"), shorter))
    return {
        survey.part.key
        for survey in surveys
        if survey.fingerprint in inside or survey is not firsts[survey.fingerprint]
    }
