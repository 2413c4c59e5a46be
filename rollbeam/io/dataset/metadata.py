"""A dataset's metadata: its commits, and the state that they add up to."""

import base64
import datetime
import hashlib
import json
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import pyarrow as pa

from rollbeam.episodes.expressions.facts import Statistics
from rollbeam.episodes.schema import RowSchema, Spec
from rollbeam.io.dataset import version1
from rollbeam.io.dataset.data_file import FORMAT_VERSION
from rollbeam.io.dataset.stats import Totals

Json = dict[str, Any]
ENDED = -1  # In the place of a next `t`.
_SETS = ("work", "condemned", "retired")
_LINES_VERSION = 1
_LAST_SECOND = 253_402_300_799  # Of the year 9999.


def compact_time(seconds: float) -> str:
    """A time as text, for file names that sort by time."""
    moment = datetime.datetime.fromtimestamp(min(max(seconds, 0), _LAST_SECOND), datetime.UTC)
    return moment.strftime("%Y%m%dT%H%M%SZ")


def json_lines(documents: Iterable[Json]) -> bytes:
    """Documents as JSON Lines.

    Each line carries the format version, since such files get joined and cut up.
    """
    return "".join(
        json.dumps({"format_version": _LINES_VERSION} | each) + "\n" for each in documents
    ).encode()


def later_next_t(held: dict[str, int], more: Mapping[str, int]) -> dict[str, int]:
    """Update `held` to the furthest that each episode has got."""
    for eps_id, next_t in more.items():
        held[eps_id] = ENDED if ENDED in (next_t, held.get(eps_id)) else max(next_t, held.get(eps_id, 0))
    return held


@dataclass(frozen=True)
class FileRecord:
    """A finished file: `staged` under `_staging/`, and `name` under `data/` once it is committed.

    `staged` identifies it for good. docs/dataset-format.md describes the other fields, of which those
    that may be None are so for a file of format version 1.
    """

    staged: str
    bytes: int
    sha256: str
    totals: Totals
    first_id: str | None
    row_groups: int
    partial_pieces: int
    statistics: Statistics
    name: str = ""
    encoding: Json | None = None
    has_received_actions: bool | None = None
    columns: int | None = None
    gaps: list[str] | None = None
    features: list[str] = field(default_factory=list)

    def to_json(self) -> Json:
        return vars(self) | {"totals": self.totals.to_json()}

    @classmethod
    def from_json(cls, document: Json) -> "FileRecord":
        _check_names([document["name"], document["staged"]])
        return cls(**_known_keys(cls, document) | _totals_from_json(document))


class Rewrite(NamedTuple):
    """A commit that removed files. Its command is `compact`, `delete`, `restore` or a writer's."""

    version: int
    time: str
    command: str


@dataclass(frozen=True)
class Commit:
    """One step of the log. docs/dataset-format.md describes the fields.

    A commit that removes files holds the whole `state` after it, so the log can begin there.
    """

    id: str
    writer: str
    time: str
    origin: Json = field(default_factory=dict)
    files: list[FileRecord] = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)
    open: int = 0
    unfinished: int = 0
    schema: RowSchema | None = None
    work: list[str] = field(default_factory=list)
    sources: dict[str, Json] = field(default_factory=dict)
    notes: str | None = None
    dropped: list[str] = field(default_factory=list)
    condemned: list[str] = field(default_factory=list)
    state: "LogState | None" = None
    version1: Json | None = None

    def to_json(self) -> Json:
        document = _to_json(self) | {"state": self.state and self.state.to_json()}
        del document["version1"]
        return document

    @classmethod
    def from_json(cls, document: Json) -> "Commit":
        document = version1.upgraded(document) if document["format_version"] == 1 else document
        _check_names([document["notes"] or ""])
        state: Json = {"state": document["state"] and LogState.from_json(document["state"])}
        return cls(**_from_json(cls, {"version1": None} | document) | state)


@dataclass
class LogState:
    """The dataset after its first `version` commits. A checkpoint is this, saved.

    Attributes:
        open: How many episodes have no end, and `unfinished` how many are not whole.
        origins: For each origin as JSON, the episodes and steps that it added. A deletion's are negative.
        notes: The files of notes on episodes, oldest first.
        first_file: The `staged` name of the first file that the dataset ever had.
        retired: The `staged` names of the files that were committed and are no longer live.
        retiring: Those that the latest rewrite removed, each with its name in `data/`.
        version1: What commits of format version 1 say of episodes, until a later commit takes it over.
    """

    version: int = 0
    last_commit: str = ""
    time: str = ""
    files: list[FileRecord] = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)
    open: int = 0
    unfinished: int = 0
    schema: RowSchema | None = None
    work: set[str] = field(default_factory=set)
    sources: dict[str, Json] = field(default_factory=dict)
    origins: dict[str, list[int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    first_file: str = ""
    condemned: set[str] = field(default_factory=set)
    retired: set[str] = field(default_factory=set)
    retiring: dict[str, str] = field(default_factory=dict)
    rewrites: list[Rewrite] = field(default_factory=list)
    version1: Json | None = None

    @property
    def deletions(self) -> list[tuple[Json, int]]:
        """The origin of each deletion that is in force, with the steps that it removed."""
        removals = [(json.loads(origin), -steps) for origin, (_, steps) in self.origins.items() if steps < 0]
        return [(origin, steps) for origin, steps in removals if origin["command"] == "delete"]

    def apply(self, commit: Commit) -> None:
        if commit.state is not None:
            vars(self).update(vars(commit.state))
            return
        self.version += 1
        self.last_commit, self.time = commit.id, commit.time
        self.files += commit.files
        self.totals += commit.totals
        self.schema = commit.schema or self.schema
        self.work.update(commit.work)
        self.sources.update(commit.sources)
        self.condemned.update(commit.condemned)
        self.retired.update(commit.dropped)
        self.notes += [commit.notes] if commit.notes else []
        if commit.files:
            self.first_file = self.first_file or commit.files[0].staged
            add_origin(self.origins, commit.origin, commit.totals)
        if commit.version1 is None:
            self.open, self.unfinished = self.open + commit.open, self.unfinished + commit.unfinished
            self.version1 = None
        else:
            self.version1 = self.version1 or version1.no_episodes()
            self.open += version1.apply(self.version1, commit.version1)
            self.unfinished = len(self.version1["is_open"])

    def to_json(self) -> Json:
        return _to_json(self) | {name: sorted(getattr(self, name)) for name in _SETS}

    @classmethod
    def from_json(cls, document: Json) -> "LogState":
        _check_names([*document["notes"], *document["retiring"], *document["retiring"].values()])
        others: Json = {name: set(document[name]) for name in _SETS}
        others["rewrites"] = [Rewrite(*each) for each in document["rewrites"]]
        return cls(**_from_json(cls, document) | others)


def text_digest(text: str) -> str:
    """What the log keeps of a path or a condition that named deleted episodes."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def add_origin(origins: dict[str, list[int]], origin: Json, totals: Totals) -> None:
    key = json.dumps(origin, sort_keys=True)
    episodes, steps = origins.get(key, (0, 0))
    origins[key] = [episodes + totals.episodes, steps + totals.steps]


def new_commit(writer: str, after: str = "", **fields: Any) -> Commit:
    """A commit made now. Its time is never before `after`, so that versions can be found by time."""
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds")
    return Commit(uuid.uuid4().hex, writer, max(now, after), **fields)


def schema_to_json(schema: RowSchema) -> Json:
    return {"arrow": base64.b64encode(schema.fields.serialize()).decode(), **schema.spec.to_json()}


def schema_from_json(document: Json) -> RowSchema:
    arrow = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(document["arrow"])))
    return RowSchema(arrow, Spec.from_json(document))


def _known_keys(record: Any, document: Json) -> Json:
    """Every field of the dataclass must be there. A later release may add keys that we can do without."""
    return {each.name: document[each.name] for each in fields(record)}


def _totals_from_json(document: Json) -> Json:
    return {"totals": Totals.from_json(_known_keys(Totals, document["totals"]))}


def _check_names(names: Iterable[str]) -> None:
    for name in names:
        if "/" in name or "\\" in name or name.startswith("."):
            raise ValueError(f"the file name {name!r} leads outside the dataset")


def _to_json(record: Commit | LogState) -> Json:
    files = record.state.files if isinstance(record, Commit) and record.state else record.files
    return {
        "format_version": FORMAT_VERSION,
        "features": sorted({feature for file in files for feature in file.features}),
        **vars(record),
        "files": [file.to_json() for file in record.files],
        "totals": record.totals.to_json(),
        "schema": None if record.schema is None else schema_to_json(record.schema),
    }


def _from_json(record: Any, document: Json) -> Json:
    return {
        **_known_keys(record, document),
        **_totals_from_json(document),
        "schema": schema_from_json(document["schema"]) if document["schema"] else None,
        "files": [FileRecord.from_json(file) for file in document["files"]],
    }
