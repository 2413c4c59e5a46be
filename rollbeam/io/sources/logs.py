"""Knowing a text log by its content, under any name and compression, as it grows.

A dataset keeps a record of each log: how many bytes of its text are converted, their digest, and a few
sample passages. A file that begins with those bytes is that log. One that only shares passages with it may
be a correction. docs/dataset-format.md describes the record.
"""

import collections
import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.ids import combined, hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.io.dataset.metadata import Json, text_digest
from rollbeam.io.formats.text import TextStream, last_line_end, open_text, whole_records
from rollbeam.io.sources import discovery
from rollbeam.io.sources.contract import CutShort, Part, content_hash
from rollbeam.io.storage.location import Location

T = TypeVar("T")
_BLOCK_BYTES = 1 << 18
# A head has a short digest of the text up to each of these sizes, so a log's head begins its later ones.
_HEAD_SIZES = [64 << doublings for doublings in range(11)]
_MARK = 6
_SAMPLES, _LONGEST_PASSAGE = 8, 64
# A line with this many digits, such as a time or a few measurements, does not recur by chance.
_TELLING_DIGITS = 12


def log_key(identity: str) -> str:
    """Where a dataset's sources have a log's record."""
    return f"log:{identity[:16]}"


def family_of(location: Location) -> str:
    """The same for all the files that one log is rotated into."""
    return text_digest(discovery.log_name(location.url))[:12]


def heads_before(head: str) -> list[str]:
    """The heads that a text with this one had while it grew."""
    return [head[:length] for length in range(0, len(head) + 1, _MARK)]


class _Digest:
    """A digest that a later run can take up again near its end, since it is chained block by block."""

    def __init__(self, size: int = 0, chain: str = "") -> None:
        self.size, self._anchors, self._hash = size, [(size, chain)], hashlib.sha256(bytes.fromhex(chain))

    def update(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while len(block := rest[: _BLOCK_BYTES - self.size % _BLOCK_BYTES]):
            self._hash.update(block)
            self.size, rest = self.size + len(block), rest[len(block) :]
            if not self.size % _BLOCK_BYTES:
                self._anchors = [self._anchors[-1], (self.size, self._hash.hexdigest())]
                self._hash = hashlib.sha256(self._hash.digest())

    def extent(self) -> Json:
        return {"size": self.size, "digest": self._hash.hexdigest(), "anchor": list(self._anchors[0])}


def _blocks(stream: TextStream) -> Iterator[bytes]:
    return (data for _, _, data in whole_records(stream, last_line_end, 1))


class _Text:
    """One pass over a file, which finds those of some records that it begins with.

    Attributes:
        matches: Those records, shortest first. Each comes with whether its last line goes on here.
        whole: The extent of all the text, and `lines` that of its finished lines.
        end: The last of those lines.
    """

    def __init__(self, stream: TextStream, records: Iterable[Json], anchor: Iterable[object] = ()) -> None:
        digest = _Digest(*anchor)  # type: ignore[arg-type]
        waiting = collections.deque(sorted(records, key=lambda record: record["size"]))
        self.matches: list[tuple[Json, bool]] = []
        self.lines, self.end = digest.extent(), b""
        stream.skip(digest.size)
        for data in _blocks(stream):
            start, finished = digest.size, max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            for stop in (finished, len(data)):
                while waiting and (size := waiting[0]["size"] - start) <= stop:
                    digest.update(memoryview(data)[digest.size - start : size])
                    if (record := waiting.popleft())["digest"] == digest.extent()["digest"]:
                        goes_on = record.get("is_open") and data[size : size + 1] not in b"\r\n"
                        self.matches.append((record, bool(goes_on)))
                digest.update(memoryview(data)[digest.size - start : stop])
                if stop == finished > 0:
                    self.lines, self.end = digest.extent(), (self.end + data[:stop])[-_HEAD_SIZES[-1] :]
        self.whole = digest.extent()


def beginnings(location: Location, encoding: str | None, records: Iterable[Json]) -> list[Json]:
    """Those of these records that the file begins with."""
    records = list(records)
    with contextlib.suppress(DataError), open_text(location, encoding) as stream:
        stream.stop = max(record["size"] for record in records)
        return [record for record, _ in _Text(stream, records).matches]
    return []


def still_has(location: Location, record: Json) -> bool:
    """Whether a file that has changed since it was surveyed has only grown."""
    with contextlib.suppress(DataError), open_text(location, record.get("encoding")) as stream:
        stream.stop = record["size"]
        is_same = _head(stream.peek(_HEAD_SIZES[-1])) == record["head"]
        return is_same and bool(_Text(stream, [record], record["anchor"]).matches)
    return False


def _head(start: bytes) -> str:
    return "".join(
        hashlib.sha256(start[:size]).hexdigest()[:_MARK] for size in _HEAD_SIZES if size <= len(start)
    )


def _lines(text: bytes) -> pa.Array:
    lines = pc.split_pattern(pa.array([text.replace(b"\r", b"\n")], pa.binary()), "\n").flatten()
    return lines.filter(pc.greater(pc.binary_length(lines), 0))


def _passages(lines: Array, length: int) -> Array:
    """A hash of every `length` consecutive lines. The length is a power of two."""
    if length == 1:
        return lines
    halves = _passages(lines, length // 2)
    return combined(halves[: max(0, len(halves) - length // 2)], halves[length // 2 :])


def _samples(*texts: bytes) -> Json:
    """Passages that are spread over the texts, and long enough to occur only once in a log like this."""
    lines, length = [hash_ids(_lines(text)) for text in texts], 1
    while (
        len(np.unique(found := _passages(lines[0], length))) < 0.9 * len(found) and length < _LONGEST_PASSAGE
    ):
        length *= 2
    length *= 1 + (length > 1)
    found = np.concatenate([_passages(each, length) for each in lines])
    _, inverse, counts = np.unique(found, return_inverse=True, return_counts=True)
    found = found[counts[inverse] == 1]
    chosen = found[np.linspace(0, len(found) - 1, min(len(found), _SAMPLES)).astype(int)]
    return {"passage": length, "samples": chosen.astype(">u8").tobytes().hex()}


class Overlap(NamedTuple):
    """Which of a known log's samples a file has. `is_telling` says that chance cannot explain one of them."""

    record: Json
    found: list[bool]
    is_telling: bool

    @property
    def is_most(self) -> bool:
        return 2 * sum(self.found) >= len(self.found)

    @property
    def is_its_end(self) -> bool:
        """As when a logger sends its last records again."""
        return self.found == sorted(self.found) and not self.found[0]


class KnownLogs:
    """The logs that a dataset has rows of. With `thorough`, all of every file is searched for samples."""

    def __init__(self, sources: Mapping[str, Json], *, thorough: bool = False) -> None:
        self._sources, self._thorough = sources, thorough
        self._by_head = collections.defaultdict[str, list[Json]](list)
        self._records = [record for record in sources.values() if "head" in record]
        for record in self._records:
            self._by_head[record["head"]].append(record)
        self._families = {record["family"] for record in self._records}
        self._ends_lines: dict[str, bool] = {}
        for record in self._records:
            self._ends_lines[record["folder"]] = (
                self._ends_lines.get(record["folder"], True) and "is_open" not in record
            )
        samples = [np.frombuffer(bytes.fromhex(record["samples"]), ">u8") for record in self._records]
        self._samples = np.concatenate([np.zeros(0, np.uint64), *samples])
        self._sorted, self._bounds = np.unique(self._samples), np.cumsum([0, *map(len, samples)])
        self._lengths = {record["passage"] for record in self._records}
        # Format version 1 has only the SHA-256 of each file.
        self._older = collections.defaultdict[str, dict[str, Json]](dict)
        for key, record in sources.items():
            if record.get("fingerprint") and "bytes" not in record:
                self._older[family_of(Location(key))][record["fingerprint"]] = record

    def ends_its_lines(self, location: Location) -> bool:
        """Whether the folder's logs have always had a line break after their last record."""
        return self._ends_lines.get(_folder_of(location), False)

    def read(self, part: Part, encoding: str | None) -> tuple[bytes, _Text]:
        """The start of a file, and the pass over it. It begins near the end of a log that has only grown."""
        last = self._sources.get(self._sources.get(part.key, {}).get("log") or "")
        for anchor in [last["anchor"], ()] if last and last["anchor"][0] and not part.from_start else [()]:
            with open_text(part.location, encoding) as stream:
                head = _head(start := stream.peek(_HEAD_SIZES[-1]))
                records = [record for each in heads_before(head) for record in self._by_head.get(each, ())]
                if not anchor:
                    text = _Text(stream, records)
                elif last and last in records and stream.can_seek:
                    text = _Text(stream, [last], anchor)
                    if text.matches and text.whole["size"] > last["size"]:
                        return start, text
        if not text.matches and self._older:
            text.matches = [(record, False) for record in self._older_match(part, encoding, text)]
        return start, text

    def _older_match(self, part: Part, encoding: str | None, text: _Text) -> list[Json]:
        fingerprint, family = content_hash(part.files), self._older.get(family_of(part.location), {})
        found = [(fingerprint, text.whole["size"])] * any(
            fingerprint in each for each in self._older.values()
        )
        digest, size = hashlib.sha256(), 0
        with open_text(part.location, encoding) as stream:
            stream.stop = text.whole["size"] if family and not found else 0
            for line in (line for data in _blocks(stream) for line in data.splitlines(keepends=True)):
                digest.update(line)
                size += len(line)
                found += [(fingerprint, size)] if (fingerprint := digest.hexdigest()) in family else []
        return [{"identity": fingerprint, "size": size} for fingerprint, size in found[-1:]]

    def overlaps(self, location: Location, encoding: str | None) -> list[Overlap]:
        """The logs with a sample that occurs once in the file, or in its start if its name is new."""
        counts, telling = collections.Counter[int](), set[int]()
        if not len(self._samples):
            return []
        with open_text(location, encoding) as stream:
            if not (self._thorough or family_of(location) in self._families):
                stream.stop = _BLOCK_BYTES
            for data in _blocks(stream):
                hashes = hash_ids(lines := _lines(data))
                for length in self._lengths:
                    passages = _passages(hashes, length)
                    nearest = self._sorted.take(np.searchsorted(self._sorted, passages), mode="clip")
                    hits = nearest == passages
                    counts.update(passages[hits].tolist())
                    digits = np.asarray(pc.count_substring_regex(lines[: len(hits)].filter(hits), r"\d"))
                    telling.update(passages[hits][(digits >= _TELLING_DIGITS) | (length > 1)].tolist())
        once = np.array([sample for sample, count in counts.items() if count == 1], np.uint64)
        found, overlaps = np.isin(self._samples, once), []
        for number in np.unique(np.searchsorted(self._bounds, np.flatnonzero(found), "right") - 1).tolist():
            own = slice(*self._bounds[number : number + 2])
            is_telling = not telling.isdisjoint(self._samples[own][found[own]].tolist())
            overlaps.append(Overlap(self._records[number], found[own].tolist(), is_telling))
        return sorted(overlaps, key=lambda each: -sum(each.found) / len(each.found))


def _folder_of(location: Location) -> str:
    return text_digest(location.parent.url)[:12]


class Scanned(NamedTuple):
    """What a format tells of the records that it has surveyed in a log.

    `resume` goes into the log's record, and is empty if there are no steps. `header` is the size of what
    comes before them. With `has_keys`, a step that comes again can be told from a new one.
    """

    resume: Json
    header: int = 0
    has_keys: bool = False


@dataclass(frozen=True)
class LogSurvey:
    """What a file's text is to a dataset.

    Attributes:
        record: The log's record once this file is converted, but for its identity.
        base: The record of the longest known log that the file begins with.
        mends: That log's last line was taken for whole, and has gone on since.
        waits: A last line is left until it is finished. `cut` says why one is left that may never be.
    """

    record: Json
    base: Json | None = None
    mends: bool = False
    waits: bool = False
    cut: DataError | None = None
    has_keys: bool = False
    overlaps: list[Overlap] = field(default_factory=list)


def survey_log(
    part: Part,
    encoding: str | None,
    known: KnownLogs | None,
    scan: Callable[[Json | None, int], tuple[T, Scanned]],
) -> tuple[T, LogSurvey]:
    """Survey what is new in a log. `scan` does so from a known log's record, or the start, up to a size."""
    known = known or KnownLogs({})
    start, text = known.read(part, encoding)
    base, mends = text.matches[-1] if text.matches else (None, False)
    is_young = discovery.age(part) < discovery.PATIENCE_SECONDS
    is_growing = part.is_alive or (is_young and known.ends_its_lines(part.location))
    extent, cut = text.whole, None
    # A number that is half written is a number too, so only a line break shows that a row is whole.
    if is_growing and (base is None or base["size"] < extent["size"]):
        extent = text.lines if base is None or base["size"] <= text.lines["size"] else base
    since = None if mends or part.from_start or "waits" in (base or ()) else base
    try:
        found, scanned = scan(since, extent["size"])
    except CutShort as error:
        if extent["size"] <= text.lines["size"] or (base and base["size"] > text.lines["size"]):
            raise
        extent, cut = text.lines, error
        found, scanned = scan(since, extent["size"])
    size = extent["size"]
    first = start[scanned.header : size]
    last = text.end[max(0, len(start) - text.lines["size"] + len(text.end)) :]
    record = {name: extent[name] for name in ("size", "digest", "anchor")} | scanned.resume
    record |= _samples(
        first if size <= len(start) else first[: last_line_end(first)], last.partition(b"\n")[2]
    )
    record |= {"head": _head(start[:size]), "is_open": size > text.lines["size"], "encoding": encoding}
    record |= {"family": family_of(part.location), "folder": _folder_of(part.location)}
    overlaps = known.overlaps(part.location, encoding) if base is None and scanned.resume else []
    waits = cut is None and size < text.whole["size"]
    mends = mends and base is not None and size > base["size"]
    record = {name: value for name, value in record.items() if value is not None and value is not False}
    return found, LogSurvey(record, base, mends, waits, cut, scanned.has_keys, overlaps)
