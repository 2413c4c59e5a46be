"""Which episode each step of some records belongs to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Ending, offsets_of
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError
from rollbeam.io.formats.numbering import EpisodeRuns
from rollbeam.io.formats.rllib.records import JsonRecord, listed, stacked
from rollbeam.io.formats.rllib.steps import FLAGS, LAST_STEP, endings_of, in_column

_DEFAULT_MODULES = (None, "default_policy")


class RecordRuns(NamedTuple):
    """The records' steps in runs of one agent in one episode. An id is empty where none was logged.

    `logged_t` is that of each run's first step, or -1; `counts_up` says that the others follow it one by one.
    `positions` gives, for each step as stored, its place among the runs' rows.
    """

    runs: EpisodeRuns
    agents: pa.StringArray
    logged_t: Array
    counts_up: Array
    lines: Array
    positions: Array


def record_runs(records: Sequence[JsonRecord]) -> RecordRuns:
    names, lengths = records[0].cells.keys(), np.array([record.steps for record in records])
    rows = int(lengths.sum())
    ids = _labels(records, "eps_id") if "eps_id" in names else pa.repeat("", rows)
    agents = _agents(records, rows)
    flags = {name: _flags(records, name, rows) for name in FLAGS if name in names}
    endings, t = endings_of(flags, rows), _logged_t(records, rows)
    record = np.repeat(np.arange(len(records)), lengths)
    if not flags and "eps_id" not in names and "t" not in names:
        endings[np.cumsum(lengths) - 1] = Ending.UNKNOWN

    key = pc.binary_join_element_wise(ids, agents, "/").dictionary_encode().indices.to_numpy()
    order = np.argsort(key, kind="stable")
    key, endings, t, record = key[order], endings[order], t[order], record[order]
    change, alone = np.diff(t), lengths[record] == 1
    # Lines of one step are joined, so that a plan does not hold a run for each.
    joins = alone[1:] & alone[:-1] & ((change == 0) | (change == 1))
    goes_on = (np.diff(key) == 0) & (endings[:-1] == Ending.OPEN) & ((np.diff(record) == 0) | joins)
    if "eps_id" not in names:
        goes_on &= t[1:] != 0
    starts = np.flatnonzero(np.append(True, ~goes_on))
    stops = np.append(starts[1:], rows)
    skips = offsets_of(change != 1)
    positions = np.empty(rows, np.int64)
    positions[order] = np.arange(rows)
    return RecordRuns(
        EpisodeRuns(ids.take(order[starts]), stops - starts, endings[stops - 1]),
        agents.take(order[starts]),
        t[starts],
        (t[starts] >= 0) & (skips[stops - 1] == skips[starts]),
        np.array([each.line for each in records])[record[starts]],
        positions,
    )


def _labels(records: Sequence[JsonRecord], name: str) -> pa.StringArray:
    with in_column(name):
        values = listed(records, name)
        kinds = set(map(type, values))
        if float in kinds:  # Exact only while a float can hold every integer.
            values = [int(value) if _is_exact(value) else value for value in values]
            kinds = set(map(type, values))
        if not kinds <= {int, str} or "" in values:
            raise DataError("a value is empty, rounded, or neither an integer nor text", "Correct it.")
    return pa.array(list(map(str, values)), pa.string())


def _is_exact(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) < 2**53


def _agents(records: Sequence[JsonRecord], rows: int) -> pa.StringArray:
    for name in ("agent_index", "agent_id"):
        if any(record.cells.get(name) is not None for record in records):
            return _labels(records, name)
    module = records[0].module
    return pa.repeat("0" if module in _DEFAULT_MODULES else module, rows)


def _flags(records: Sequence[JsonRecord], name: str, rows: int) -> Array:
    flags = np.zeros(rows, bool)
    with in_column(name):
        values, known = stacked(records, name)
        if values is not None:
            if not isinstance(values, np.ndarray) or values.ndim != 1 or not np.isin(values, (0, 1)).all():
                raise DataError("a value is neither true nor false", "Correct it.")
            flags[slice(None) if known is None else known] = values != 0
    return flags


def _logged_t(records: Sequence[JsonRecord], rows: int) -> Array:
    """-1 where there is no usable step number."""
    t = np.full(rows, -1, np.int64)
    if "t" in records[0].cells:
        with in_column("t"):
            values, known = stacked(records, "t")
        if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "iuf":
            usable = (values >= 0) & (values < LAST_STEP) & (values == np.floor(values))
            t[slice(None) if known is None else known] = np.where(usable, values.astype(np.float64), -1)
    return t
