"""The `rlds` format's writer: a TFRecord file for each shard, and the metadata by which TFDS reads them."""

import collections
import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.episodes.batch import Ending, Episodes, offsets_of
from rollbeam.episodes.columns import is_known, same_bytes
from rollbeam.episodes.media import Media
from rollbeam.episodes.nests import Array
from rollbeam.errors import UsageError, option, require
from rollbeam.io.dataset.metadata import Json
from rollbeam.io.dataset.options import parse_size
from rollbeam.io.export.writer import (
    ExportContents,
    ExportFiles,
    ExportOptions,
    ShardedWriter,
    export_instead,
    lacks_value,
)
from rollbeam.io.formats.rlds.columns import DISCOUNT, FLAGS, Columns
from rollbeam.io.formats.rlds.features import (
    ENDINGS,
    FEATURES,
    INFO,
    MARKS,
    METADATA,
    Leaf,
    features_json,
    shard_number,
)
from rollbeam.io.formats.rlds.records import Encoded, blank, crc32c, encoded, encoded_scalar, write_record
from rollbeam.io.limits import MAX_DECOMPRESSED_BYTES

_VERSION = "1.0.0"
# Below protobuf's 2 GiB by enough for the final observation and the keys.
_RECORD_BYTES = 2_000_000_000
_SPLIT = re.compile(r"(?!all$)[a-z][a-z0-9_]{0,63}")
_MOST_SPLITS = 32
_ONE, _ZERO = np.float32(1).tobytes(), np.float32(0).tobytes()


@dataclass(frozen=True)
class RldsOptions:
    """docs/formats/rlds.md describes them."""

    missing_final: Literal["auto", "omit", "zeros"] = "auto"
    max_record_size: str | int = _RECORD_BYTES

    def __post_init__(self) -> None:
        if parse_size(self.max_record_size) > _RECORD_BYTES:
            raise UsageError(f"max_record_size is {self.max_record_size}", "Give 2GB or less.")


class _Shared(NamedTuple):
    """`splits` are the values of the column `split`, if it names splits."""

    columns: Columns
    splits: list[str]


@dataclass
class _Receipt:
    """A shard's records and bytes by split, and how often it met each thing that RLDS has no place for."""

    records: collections.Counter[str] = field(default_factory=collections.Counter)
    sizes: collections.Counter[str] = field(default_factory=collections.Counter)
    cases: collections.Counter[str] = field(default_factory=collections.Counter)


@dataclass
class _Record:
    """The encoded steps so far of the record that is being made. `final` is its last `new_obs`, if known."""

    eps_id: str
    first_t: int
    split: str
    rows: int = 0
    size: int = 0
    values: dict[Leaf, list[bytes]] = field(default_factory=lambda: collections.defaultdict(list))
    final: dict[Leaf, bytes] | None = None


class RldsWriter(ShardedWriter):
    """Writes each episode as a record. One that a record cannot hold is cut into several."""

    Options = RldsOptions
    holds_unknown_rewards = True
    holds_unknown_endings = True
    warns_of_unknowns = True
    reuses_media = True

    def __init__(self, options: ExportOptions, contents: ExportContents, output: ExportFiles) -> None:
        super().__init__(options, contents, output)
        shared: _Shared = contents.shared
        self._columns, self._by_split = shared.columns, bool(shared.splits)
        self._splits, self._name = shared.splits or ["train"], _dataset_name(options.destination.name)
        self._limit = parse_size(self.format_options.max_record_size)
        self._receipt, self._split = _Receipt(), self._splits[0]
        self._record: _Record | None = None
        self._tail: pa.Array | None = None  # The last new_obs of that record.

    @classmethod
    def check_installed(cls) -> None:
        crc32c()
        require("PIL.Image", extra="formats", purpose="RLDS")

    @classmethod
    def check_rows(cls, batch: Episodes) -> None:
        super().check_rows(batch)
        new_obs = batch.steps["new_obs"]
        if (
            partly := np.logical_or.reduceat(is_known(new_obs) & lacks_value(new_obs), batch.offsets[:-1])
        ).any():
            remedy = export_instead(lambda other: other.holds_unknown_steps)
            raise cls._refusal(batch, partly, "it has a new_obs that is known only in part", remedy)

    @classmethod
    def survey(
        cls,
        options: ExportOptions,
        contents: ExportContents,
        scan: Callable[[Collection[str]], Iterator[Episodes]],
    ) -> _Shared:
        fields, gaps, has_rewards, splits = contents.schema.fields, set(contents.gaps), False, set[str]()
        by_split = "split" in set(fields.names) - gaps and fields.field("split").type == pa.string()
        for batch in scan(["rewards", "split"] if by_split else ["rewards"]):
            known = batch.known("rewards")
            has_rewards |= bool(known.any())
            gaps.update([] if known.all() else ["rewards"])
            if by_split:
                splits.update(batch.steps["split"].filter(batch.t == 0).unique().to_pylist())
                by_split = len(splits) <= _MOST_SPLITS and all(map(_SPLIT.fullmatch, splits))
        return _Shared(Columns(contents.schema, gaps, has_rewards), sorted(splits) if by_split else [])

    @classmethod
    def advice(cls, summary: Json) -> list[str]:
        return ["Read it with:", f"  tfds.builder_from_directory({summary['rlds']['directory']!r})"]

    @functools.cached_property
    def _blanks(self) -> dict[Leaf, bytes]:
        return {leaf: blank(leaf) for node in self._columns.nodes.values() for leaf in node.leaves}

    @functools.cached_property
    def _least_step_bytes(self) -> int:
        """Small integers take a byte each, so a full record could have more of them than we read back."""
        listed = [leaf for leaf in self._blanks if leaf.encoding == "none" and "int" in leaf.dtype]
        widest = max((math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in listed), default=0)
        return 1 + self._limit * widest // (MAX_DECOMPRESSED_BYTES - widest)

    def _encoded(self, name: str, column: pa.Array, media: Media) -> dict[Leaf, Encoded]:
        return {
            leaf: encoded(leaf, values, media) for leaf, values in self._columns.nodes[name].values(column)
        }

    def write(self, batch: Episodes) -> None:
        steps, space = batch.steps, batch.spec.observation
        features = {
            leaf: each
            for name in self._columns.nodes
            for leaf, each in self._encoded(name, steps[name], batch.media).items()
        }
        sizes = sum((np.diff(each.offsets) for each in features.values()), np.zeros(len(steps), np.int64))
        ends = offsets_of(np.maximum(sizes, self._least_step_bytes))
        if self._record is not None:
            if not same_bytes(self._tail, steps["obs"][:1], space)[0]:
                self._close(Ending.OPEN, "break")
            elif self._record.size + ends[1] > self._limit:
                self._close(Ending.OPEN, "size")
        breaks = np.flatnonzero(~same_bytes(steps["new_obs"][:-1], steps["obs"][1:], space)) + 1
        stops, cuts = zip(
            *self._within_limit(np.union1d(batch.offsets[1:], breaks).tolist(), ends), strict=True
        )
        lasts = steps["new_obs"].take(np.array(stops) - 1)
        finals, known = self._encoded("obs", lasts, batch.media), is_known(lasts)
        pieces, ids, t = np.searchsorted(batch.offsets, stops) - 1, batch.ids, batch.t
        for run, ((start, stop), piece) in enumerate(
            zip(itertools.pairwise([0, *stops]), pieces.tolist(), strict=True)
        ):
            if self._by_split and t[start] == 0:
                self._split = steps["split"][start].as_py()
            record = self._record = self._record or _Record(ids[piece], int(t[start]), self._split)
            record.rows += stop - start
            record.size += int(ends[stop] - ends[start])
            for leaf, each in features.items():
                record.values[leaf].append(each.steps(start, stop))
            record.final = (
                {leaf: each.steps(run, run + 1) for leaf, each in finals.items()} if known[run] else None
            )
            if stop < batch.offsets[piece + 1]:
                self._close(Ending.OPEN, cuts[run])
            elif batch.endings[piece] != Ending.OPEN:
                self._close(ending := Ending(batch.endings[piece]), ENDINGS[ending])
        self._tail = lasts[-1:]

    def _within_limit(self, stops: Sequence[int], ends: Array) -> Iterator[tuple[int, str]]:
        """These rows at which runs stop, with more where a record would grow too large, and the reason."""
        start, held = 0, self._record.size if self._record else 0
        for stop in stops:
            while stop - start > 1 and held + ends[stop] - ends[start] > self._limit:
                fitting = int(np.searchsorted(ends, ends[start] + self._limit - held, "right")) - 1
                start, held = max(fitting, start + 1), 0
                yield start, "size"
            start, held = stop, 0
            yield stop, "break"

    def _close(self, ending: Ending, case: str) -> None:
        record, self._record = self._record, None
        assert record is not None
        is_terminal, choice = ending in (Ending.TERMINATED, Ending.BOTH), self.format_options.missing_final
        # No reader bootstraps from a terminal state, but without that step the last reward is lost.
        pads = choice == "zeros" or (choice == "auto" and is_terminal and self._columns.has_rewards)
        has_last_step = record.final is not None or pads
        self._receipt.cases.update(
            [case, *([] if record.final is not None else ["zeros" if pads else "omit"])]
        )
        values, steps = record.values, record.rows + has_last_step
        if has_last_step:
            for leaf, padding in (self._blanks | (record.final or {})).items():
                values[leaf].append(padding)
        if self._columns.adds_discount:
            values[DISCOUNT] = [
                _ONE * (record.rows - 1),
                _ZERO if is_terminal else _ONE,
                _ZERO * has_last_step,
            ]
        unset = bytes(steps - 1)
        values.update(
            zip(FLAGS, ([b"\1", unset], [unset, b"\1"], [unset, bytes([is_terminal])]), strict=True)
        )
        marks = record.eps_id, record.first_t, record.rows, ENDINGS[ending], record.final is not None
        values.update(zip(MARKS.values(), ([encoded_scalar(mark)] for mark in marks), strict=True))
        self._receipt.sizes[record.split] += write_record(self.open(self._file(record.split)), values)
        self._receipt.records[record.split] += 1

    def _file(self, split: str) -> str:
        shard = self.contents.shard
        index, count = (shard_number(number, shard.shards) for number in (shard.index, shard.shards))
        return f"{self._name}/{_VERSION}/{self._name}-{split}.tfrecord-{index}-of-{count}"

    def finish(self) -> _Receipt:
        for split in self._splits:  # The names say that every shard has a file of each.
            self.open(self._file(split))
        return self._receipt

    def combine(self, receipts: Sequence[_Receipt]) -> Json:
        splits = [
            {
                "name": split,
                "shardLengths": [str(each.records[split]) for each in receipts],
                "numBytes": str(sum(each.sizes[split] for each in receipts)),
            }
            for split in self._splits
        ]
        documents = {
            FEATURES: features_json(self._columns.leaves),
            METADATA: {"rollbeam": self._columns.to_json()},
            INFO: {"name": self._name, "version": _VERSION, "fileFormat": "tfrecord", "splits": splits},
        }
        for name, document in documents.items():
            self.open(f"{self._name}/{_VERSION}/{name}").write(json.dumps(document, indent=2).encode())
        self._warn_of(sum((each.cases for each in receipts), collections.Counter()))
        directory = (self.options.destination / self._name / _VERSION).url
        return {"rlds": {"name": self._name, "directory": directory, "splits": self._splits}}

    def _warn_of(self, cases: collections.Counter[str]) -> None:
        def missing_final(choice: str) -> str:
            return option("format_options", {"missing_final": choice})

        cut = "Each part but the last reads as truncated, and all have the same episode_id."
        warnings = {
            "omit": "Episodes without a final observation ({}) end on a step with a real action, as in Open "
            f"X-Embodiment. To add a last step with an observation of zeros, give {missing_final('zeros')}.",
            "zeros": "Episodes without a final observation ({}) end on a step with an observation of zeros, "
            f"and has_final_observation is false. To leave that step out, give {missing_final('omit')}.",
            "unknown": "Episodes that ended for an unknown reason ({}) have is_terminal false, which RLDS "
            f"takes for truncation. Say the reason with {option('done_means')} or {option('time_limit')}.",
            "both": "Episodes that were both terminated and truncated ({}) have is_terminal true, and their "
            "episode_metadata/ending says both.",
            "break": "RLDS stores an observation once, so wherever a new_obs is not the next obs ({}), "
            f"the episode goes on in another record. {cut}",
            "size": "Wherever a record reached max_record_size ({}), the episode goes on in another. " + cut,
        }
        for case, warning in warnings.items():
            if cases[case]:
                self.warn(warning.replace("{}", f"{cases[case]:,}", 1))
        if not self._columns.has_rewards:
            self.warn("The rewards are unknown, so the steps have no reward.")
        if gaps := sorted(set(self._columns.gaps) & self._columns.nodes.keys()):
            self.warn(
                f"Some steps lack {', '.join(gaps)}. There the value is NaN, zero or empty, and the step's "
                "is_known says so."
            )


def _dataset_name(folder: str) -> str:
    """A name that TFDS accepts, and does not spell differently in the names of files."""
    name = "_".join(re.findall("[a-z0-9]+", folder.lower()))
    return name if name[:1].isalpha() else f"episodes_{name}".rstrip("_")
