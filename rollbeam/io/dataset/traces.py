"""Traces: which steps each source gave, so that its rows can be found again to replace them.

Only sources that choose their own episode ids need them. The ids of any other begin with its prefix.
"""

import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollbeam.episodes.batch import Episodes, from_stream, spans, to_stream
from rollbeam.episodes.ids import combined, hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import STEP_FROM_1
from rollbeam.io.dataset.identity import PREFIX_LENGTH, StepRule, order_values
from rollbeam.io.dataset.log import CommitLog
from rollbeam.io.dataset.metadata import LogState
from rollbeam.io.dataset.notes import read_side_file
from rollbeam.io.dataset.scan import Scan
from rollbeam.io.dataset.sorted_rows import among

TRACES = "_traces"
_WORK = f"{TRACES}/"  # A commit names its file of traces among its work.
# The steps `first` to `first + length` of an episode, as `_places` gives them.
_RUNS = pa.schema({"source": pa.uint64(), "hash": pa.uint64(), "first": pa.int64(), "length": pa.int64()})


def _places(batch: Episodes, column: str) -> Array:
    """Numbers for the rows that stay when the dataset numbers them anew: the logged step, or a hash."""
    if column:
        return combined(order_values(batch.steps[column])[0]).view(np.int64)
    if STEP_FROM_1 not in batch.columns:
        return batch.t
    logged, known = order_values(batch.steps[STEP_FROM_1])
    return np.where(known, logged, batch.t)


def _codes(tokens: Sequence[str]) -> Array:
    return hash_ids(pa.array(tokens, pa.string()))


def trace(
    batch: Episodes, rule: StepRule, tokens: Sequence[str], sources: Array, copies: Array | None
) -> bytes:
    """The trace of a batch. `sources` gives for each row the position of its source's token.

    `copies` has pairs of a row and another source that gave its step too.
    """
    places = _places(batch, rule.column if rule.column in batch.columns else "")
    starts = np.append(True, (np.diff(places) != 1) | (np.diff(sources) != 0))
    starts[batch.offsets[:-1]] = True
    firsts = np.flatnonzero(starts)
    sources, lengths = sources[firsts], np.diff(firsts, append=len(places))
    if copies is not None:
        firsts, sources = np.append(firsts, copies[:, 0]), np.append(sources, copies[:, 1])
        lengths = np.append(lengths, np.ones(len(copies), np.int64))
    hashes = hash_ids(batch.id_column)[np.searchsorted(batch.offsets, firsts, "right") - 1]
    columns = [_codes(tokens)[sources], hashes, places[firsts], lengths]
    return bytes(to_stream(pa.record_batch(columns, schema=_RUNS), "zstd"))


def save_traces(log: CommitLog, traces: Sequence[bytes]) -> list[str]:
    """Save traces for the log's next commit, and return the work by which it must name them."""
    if not traces:
        return []
    name, sink = f"{_WORK}{log.state.version + 1:06d}-{uuid.uuid4().hex}.traces", pa.BufferOutputStream()
    options = {"compression": "zstd", "write_statistics": False, "write_page_checksum": True}
    with pq.ParquetWriter(sink, _RUNS, use_dictionary=["source", "length"], **options) as writer:
        for each in traces:
            writer.write_batch(from_stream(each))
    (log.root / name).write_bytes(sink.getvalue().to_pybytes())
    return [name]


def trace_names(work: Collection[str]) -> set[str]:
    return {each.removeprefix(_WORK) for each in work if each.startswith(_WORK)}


@dataclass
class Replaced:
    """The sources whose earlier rows a commit removes.

    Attributes:
        tokens: Their tokens in the traces, and `prefixes` what their made-up ids begin with.
        forgotten: The work, and the keys of the log's sources, that no longer hold.
        overwrites: New rows also take the place of any other stored rows for the same steps.
        lost: The staged names of damaged files, whose rows the new ones bring back.
    """

    tokens: set[str] = field(default_factory=set)
    prefixes: set[str] = field(default_factory=set)
    forgotten: set[str] = field(default_factory=set)
    overwrites: bool = False
    lost: set[str] = field(default_factory=set)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def merge(self, other: "Replaced") -> None:
        vars(self).update({name: value | vars(other)[name] for name, value in vars(self).items()})


class ReplacedRows:
    """The stored rows of replaced sources. A step that another source gave too is not among them."""

    def __init__(self, log: CommitLog, replaced: Replaced) -> None:
        self._prefixes = pa.array([f"{each}-" for each in replaced.prefixes], pa.string())
        ours = self._runs(log, "source", _codes(list(replaced.tokens)))
        others = self._runs(log, "hash", ours["hash"].to_numpy())
        live = _codes(list(_tokens(log.state) - replaced.tokens))
        others = others.filter(np.isin(others["source"].to_numpy(), live))
        self._keys = np.setdiff1d(_step_keys(ours), _step_keys(others))
        outlines = Scan.of(log.root, log.state.files if replaced.prefixes else [], columns=())
        made_up = (hash_ids(batch.id_column.filter(self._has_prefix(batch))) for batch in outlines)
        self.hashes = np.unique(np.concatenate([ours["hash"].to_numpy(), *made_up]))

    @staticmethod
    def _runs(log: CommitLog, column: str, values: Array) -> pa.Table:
        names, values = sorted(trace_names(log.state.work)) if len(values) else [], np.sort(values)
        tables = (read_side_file(log.root / TRACES / name, _RUNS) for name in names)
        kept = [runs.filter(among(runs[column].to_numpy(), values)) for runs in tables]
        return pa.concat_tables([_RUNS.empty_table(), *kept])

    def _has_prefix(self, batch: Episodes) -> Array:
        starts = pc.utf8_slice_codeunits(batch.id_column, 0, PREFIX_LENGTH)
        return np.asarray(pc.is_in(starts, self._prefixes).to_numpy(zero_copy_only=False))

    def holds(self, batch: Episodes, rule: StepRule) -> Array:
        """For each row, whether it is one of these."""
        hashes, found = np.repeat(hash_ids(batch.id_column), batch.lengths), np.zeros(batch.num_steps, bool)
        for column in {"", rule.column} & {"", *batch.columns} if len(self._keys) else ():
            found |= among(combined(hashes, _places(batch, column)), self._keys)
        return np.asarray(found | np.repeat(self._has_prefix(batch), batch.lengths))


def _tokens(state: LogState) -> set[str]:
    return {record["token"] for record in state.sources.values() if "token" in record}


def _step_keys(runs: pa.Table) -> Array:
    hashes, first, lengths = (runs[name].to_numpy() for name in ("hash", "first", "length"))
    return combined(np.repeat(hashes, lengths), spans(first, lengths))
