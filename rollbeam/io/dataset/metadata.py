"""A dataset's metadata: its commits, and the state that they add up to."""

import base64
import datetime
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import pyarrow as pa

from rollbeam.episodes.expressions.facts import Statistics
from rollbeam.episodes.schema import RowSchema, Spec
from rollbeam.errors import DataError
from rollbeam.io.dataset.data_file import FORMAT_VERSION, check_version
from rollbeam.io.dataset.stats import LastRow, PieceStats, Totals

Json = dict[str, Any]
ENDED = -1  # In the place of a next `t`.
_LAST_SECOND = 253_402_300_799  # Of the year 9999.


class OtherVersion(DataError):
    """Stored data that is not damaged, but in a format that this release does not know."""

    code = "other_version"


def check_stored_version(document: Json, place: object) -> None:
    if type(version := document["format_version"]) is not int or version < 1:
        raise ValueError(f"format_version is {version!r:.40}")
    try:
        check_version(version, place)
    except DataError as error:
        raise OtherVersion(error) from None


def compact_time(seconds: float) -> str:
    """A time as text, for file names that sort by time."""
    moment = datetime.datetime.fromtimestamp(min(max(seconds, 0), _LAST_SECOND), datetime.UTC)
    return moment.strftime("%Y%m%dT%H%M%SZ")


def json_lines(documents: Iterable[Json]) -> bytes:
    """Documents as JSON Lines.

    Each line carries the format version, since such files get joined and cut up.
    """
    return "".join(
        json.dumps({"format_version": FORMAT_VERSION} | each) + "\n" for each in documents
    ).encode()


def later_next_t(held: dict[str, int], more: Mapping[str, int]) -> dict[str, int]:
    """Update `held` to the furthest that each episode has got."""
    for eps_id, next_t in more.items():
        held[eps_id] = ENDED if ENDED in (next_t, held.get(eps_id)) else max(next_t, held.get(eps_id, 0))
    return held


@dataclass(frozen=True)
class FileRecord:
    """A finished file: `staged` under `_staging/`, and `name` under `data/` once it is committed.

    `first_id` is the smallest id that starts in the file, which reveals rows appended twice.
    `partial_pieces` counts the runs of rows, by row group, that are not a whole episode.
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

    def to_json(self) -> Json:
        return vars(self) | {"totals": self.totals.to_json()}

    @classmethod
    def from_json(cls, document: Json) -> "FileRecord":
        for name in (document["name"], document["staged"]):
            if "/" in name or "\\" in name or name.startswith("."):
                raise ValueError(f"the file name {name!r} leads outside the dataset")
        return cls(**_known_keys(cls, document) | _totals_from_json(document))


@dataclass(frozen=True)
class Commit:
    """One step of the log. docs/dataset-format.md describes the fields."""

    id: str
    writer: str
    time: str
    origin: Json = field(default_factory=dict)
    files: list[FileRecord] = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)
    schema: RowSchema | None = None
    work: list[str] = field(default_factory=list)
    sources: dict[str, Json] = field(default_factory=dict)
    partial: dict[str, list[PieceStats]] = field(default_factory=dict)
    completed: list[str] = field(default_factory=list)
    passed_over: dict[str, int] = field(default_factory=dict)
    condemned: list[str] = field(default_factory=list)
    last_rows: dict[str, LastRow] = field(default_factory=dict)

    def to_json(self) -> Json:
        return {"format_version": FORMAT_VERSION} | vars(self) | _shared_to_json(self)

    @classmethod
    def from_json(cls, document: Json) -> "Commit":
        return cls(**_shared_from_json(_known_keys(cls, document)))


@dataclass
class LogState:
    """The dataset after its first `version` commits. A checkpoint is this, saved."""

    version: int = 0
    last_commit: str = ""
    files: list[FileRecord] = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)
    schema: RowSchema | None = None
    work: set[str] = field(default_factory=set)
    sources: dict[str, Json] = field(default_factory=dict)
    partial: dict[str, list[PieceStats]] = field(default_factory=dict)  # The episodes that are not whole.
    passed_over: dict[str, int] = field(default_factory=dict)  # Open episodes that --where did not select.
    condemned: set[str] = field(default_factory=set)
    origins: dict[str, list[int]] = field(default_factory=dict)  # origin as JSON: [episodes, steps]
    last_rows: dict[str, LastRow] = field(default_factory=dict)

    @property
    def open(self) -> dict[str, int]:
        """The next `t` of each episode that has not ended."""
        return {eps_id: pieces[-1].next_t for eps_id, pieces in self.partial.items() if not pieces[-1].ended}

    def apply(self, commit: Commit) -> None:
        self.version += 1
        self.last_commit = commit.id
        self.files += commit.files
        self.totals += commit.totals
        self.schema = commit.schema or self.schema
        self.work.update(commit.work)
        self.sources.update(commit.sources)
        self.partial.update(commit.partial)
        for eps_id in commit.completed:
            self.partial.pop(eps_id, None)
        for eps_id, next_t in commit.passed_over.items():
            self.passed_over[eps_id] = next_t
            if next_t == ENDED:
                del self.passed_over[eps_id]
        self.last_rows.update(commit.last_rows)
        ended = (eps_id for eps_id, pieces in commit.partial.items() if pieces[-1].ended)
        for eps_id in (*ended, *commit.completed, *commit.passed_over) if self.last_rows else ():
            self.last_rows.pop(eps_id, None)
        self.condemned.update(commit.condemned)
        if commit.files:
            key = json.dumps(commit.origin, sort_keys=True)
            episodes, steps = self.origins.get(key, (0, 0))
            self.origins[key] = [episodes + commit.totals.episodes, steps + commit.totals.steps]

    def to_json(self) -> Json:
        sets = {"work": sorted(self.work), "condemned": sorted(self.condemned)}
        return {"format_version": FORMAT_VERSION} | vars(self) | _shared_to_json(self) | sets

    @classmethod
    def from_json(cls, document: Json) -> "LogState":
        sets: Json = {"work": set(document["work"]), "condemned": set(document["condemned"])}
        return cls(**_shared_from_json(_known_keys(cls, document)) | sets)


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


def _shared_to_json(record: Commit | LogState) -> Json:
    return {
        "files": [file.to_json() for file in record.files],
        "totals": record.totals.to_json(),
        "schema": None if record.schema is None else schema_to_json(record.schema),
    }


def _shared_from_json(document: Json) -> Json:
    partial = document["partial"].items()
    return {
        **document,
        **_totals_from_json(document),
        "schema": schema_from_json(document["schema"]) if document["schema"] else None,
        "files": [FileRecord.from_json(file) for file in document["files"]],
        "partial": {eps_id: [PieceStats(*piece) for piece in pieces] for eps_id, pieces in partial},
        "last_rows": {eps_id: LastRow(*row) for eps_id, row in document["last_rows"].items()},
    }
