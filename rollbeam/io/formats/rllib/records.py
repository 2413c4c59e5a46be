"""A line of RLlib's JSON as records, each one policy's steps, and their columns as arrays."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.errors import DataError
from rollbeam.io import limits
from rollbeam.io.formats.rllib import packed
from rollbeam.io.formats.rllib.cells import stack_cells
from rollbeam.io.formats.rllib.documents import Unparsed
from rollbeam.io.formats.rllib.steps import FLAGS, concat_nests, take
from rollbeam.io.formats.rllib.values import Irregular, stack

_BATCH_TYPES = ("SampleBatch", "MultiAgentBatch")
_ONE_NUMBER_A_STEP = ("rewards", *FLAGS, "eps_id", "t")
# One of these tells a line that is one of RLlib's steps from a row of any other table.
_OWN_COLUMNS = {"agent_index", "unroll_id", "prev_actions", "prev_rewards"}


class JsonRecord(NamedTuple):
    """One policy's steps from one line of JSON.

    `cells` hold a column each or, when the line `is_step`, that step's value.
    """

    line: int
    module: str | None
    cells: dict[str, Any]
    steps: int
    is_step: bool


def is_record(document: Any) -> bool:
    """Whether a line is meant as steps, sound or not."""
    return isinstance(document, dict) and (
        document.get("type") in _BATCH_TYPES or {"obs", "actions"} <= document.keys()
    )


def is_rllibs(document: Any) -> bool:
    """Whether a line could not be a row of a plain table just as well."""
    if not is_record(document):
        return False
    if document.get("type") in _BATCH_TYPES or packed.is_packed(document["obs"]):
        return True
    is_recorders = "weights_seq_no" in document and "t" not in document
    return "eps_id" in document and (is_recorders or bool(_OWN_COLUMNS & document.keys()))


def records_of(document: Any, line: int) -> list[JsonRecord]:
    if isinstance(document, Unparsed):
        raise DataError(document.problem)
    if not is_record(document):
        raise DataError("the line is neither a SampleBatch, a MultiAgentBatch nor a step", "Remove it.")
    if document.get("type") != "MultiAgentBatch":
        return [_record(document, line, None)]
    batches = document.get("policy_batches")
    if not isinstance(batches, dict) or not all(isinstance(batch, dict) for batch in batches.values()):
        raise DataError("the MultiAgentBatch has no map of policy_batches", "Repair or remove the line.")
    return [_record(batch, line, module) for module, batch in batches.items() if batch]


def _record(batch: dict[str, Any], line: int, module: str | None) -> JsonRecord:
    for name in ("obs", "actions"):
        if batch.get(name) is None:
            raise DataError(f"there is no {name!r}", "Every step needs it: repair or remove the line.")
    probe = next((batch[name] for name in _ONE_NUMBER_A_STEP if batch.get(name) is not None), None)
    if (
        module is None
        and not (isinstance(probe, list | np.ndarray) or packed.is_packed(probe))
        and (probe is not None or "type" not in batch)
    ):
        batch.pop("type", None)
        return JsonRecord(line, module, batch, 1, True)
    # With seq_lens, the states that went in are stored once for each sequence.
    dropped = ("seq_lens", "state_in") if batch.get("seq_lens") is not None else ()
    cells = {
        name: cell
        for name, cell in batch.items()
        if cell is not None and name not in ("type", "count") and not name.startswith(dropped)
    }
    probe = batch["actions"] if probe is None else probe
    first = next(leaves(packed.unpack(probe) if packed.is_packed(probe) else probe), None)
    if not isinstance(first, list | np.ndarray):
        raise DataError("the batch's columns are not lists of steps", "Repair or remove the line.")
    return JsonRecord(line, module, cells, len(first), False)


def like_groups(records: Sequence[JsonRecord]) -> Iterator[list[JsonRecord]]:
    """Each policy's records in order, in groups that have the same columns."""
    by_module: dict[str | None, list[JsonRecord]] = {}
    for record in records:
        by_module.setdefault(record.module, []).append(record)
    for own in by_module.values():
        for _, group in itertools.groupby(own, lambda record: (record.is_step, record.cells.keys())):
            yield list(group)


def listed(records: Sequence[JsonRecord], name: str) -> list[Any]:
    """The column as one Python value per step."""
    if records[0].is_step:
        return [record.cells[name] for record in records]
    return list(
        itertools.chain.from_iterable(_listed(record.cells[name], record.steps) for record in records)
    )


def _listed(cell: Any, steps: int) -> list[Any]:
    if packed.is_packed(cell):
        cell = packed.unpack(cell)
    if isinstance(cell, list) and len(cell) == steps:
        return cell
    if isinstance(cell, str | int | float):
        return [cell] * steps
    nest = _whole(cell, steps)
    if isinstance(nest, np.ndarray):
        return list(nest.tolist())
    return [map_nest(lambda leaf: np.asarray(leaf).tolist(), take(nest, step)) for step in range(steps)]


def stacked(records: Sequence[JsonRecord], name: str) -> tuple[Nest | None, Array | None]:
    """The column's known values, if there are any, and which steps have one, unless all do."""
    cells = [record.cells[name] for record in records]
    lengths = [record.steps for record in records]
    if records[0].is_step or [len(cell) if isinstance(cell, list) else -1 for cell in cells] == lengths:
        values, known = listed(records, name), None
        if type(None) in set(map(type, values)):
            known = np.array([value is not None for value in values])
            values = list(itertools.compress(values, known))
        return (
            _unpacked(values) if packed.is_packed(values[0]) else stack(values)
        ) if values else None, known
    if len(cells) > 1 and len(set(lengths)) == 1 and all(map(packed.is_packed, cells)):
        whole = _unpacked(cells)
        if all(leaf.shape[1:2] == (lengths[0],) for leaf in leaves(whole)):
            return map_nest(lambda leaf: leaf.reshape(sum(lengths), *leaf.shape[2:]), whole), None
    nests, size = [], 0
    for cell, steps in zip(cells, lengths, strict=True):
        nests.append(_whole(cell, steps))
        size += sum(leaf.nbytes for leaf in leaves(nests[-1]))
        limits.check_size(size, limits.MAX_BATCH_BYTES, "the decoded column")
    return concat_nests(nests), None


def _unpacked(cells: list[Any]) -> Nest:
    return stack_cells(pa.array(cells, pa.large_binary()), are_packed=True)


def _whole(cell: Any, steps: int, depth: int = 0) -> Nest:
    """A batch's column: one list or array, or a dict or tuple of them."""
    limits.check_nesting(depth)
    if packed.is_packed(cell):
        cell = packed.unpack(cell)
    if isinstance(cell, str | int | float):
        return stack([cell] * steps)
    if isinstance(cell, dict):
        return {str(key): _whole(member, steps, depth + 1) for key, member in cell.items()}
    if not isinstance(cell, list | tuple) and not np.ndim(cell):
        raise Irregular
    is_members = isinstance(cell, list) and len(cell) not in (0, steps)
    is_members = is_members and all(isinstance(member, dict | list | np.ndarray) for member in cell)
    if isinstance(cell, tuple) or (is_members and all(_has_steps(member, steps) for member in cell)):
        return tuple(_whole(member, steps, depth + 1) for member in cell)
    if len(cell) != steps:
        raise DataError(f"it has {len(cell)} values for {steps} steps", "Repair or remove the line.")
    if isinstance(cell, list):
        return stack([item.tolist() if isinstance(item, np.ndarray | np.generic) else item for item in cell])
    return cell.astype(object if cell.dtype.kind == "U" else cell.dtype.newbyteorder("="), copy=False)


def _has_steps(member: Any, steps: int) -> bool:
    return bool(member) if isinstance(member, dict) else len(member) == steps
