"""Parsing RLlib's JSON files, plain, zipped or in Parquet, into records that each hold one policy's steps."""

import contextlib
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Generator, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from rollbeam.episodes.nests import Array, Nest, leaves, map_nest, natural_key
from rollbeam.errors import DataError, describe
from rollbeam.io import limits
from rollbeam.io.formats.parquet_files import open_parquet
from rollbeam.io.formats.rllib.cells import is_packed, stack_cells, unpack
from rollbeam.io.formats.rllib.columns import python_values, without_nulls
from rollbeam.io.formats.rllib.files import Extent, FileRange, row_batches
from rollbeam.io.formats.rllib.steps import FLAGS, Irregular, concat_nests, stack, take
from rollbeam.io.formats.text import MAX_RATIO, TextStream, open_text, whole_records
from rollbeam.io.sources.contract import CutShort, located, open_source
from rollbeam.io.storage.location import Location

_TEXT = (".json", ".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")
SUFFIXES = (*_TEXT, *(f"{suffix}.gz" for suffix in _TEXT), ".zip", *_PARQUET)
_BLOCK_BYTES = 1 << 20
# Each value of a line becomes a Python object. Real batches of images are packed into one.
MAX_LINE_VALUES = 20 * limits.MAX_CELL_ITEMS
_FILLED_LINE = re.compile(rb"\S[^\n]*")
_BATCH_TYPES = ("SampleBatch", "MultiAgentBatch")
_ONE_NUMBER_A_STEP = ("rewards", *FLAGS, "eps_id", "t")
# One of these tells a line that is one of RLlib's steps from a row of any other table.
_OWN_COLUMNS = {"agent_index", "unroll_id", "prev_actions", "prev_rewards"}


class Spot(NamedTuple):
    """Where a block starts: a byte offset and line number, or a row twice. `member` counts in an archive."""

    location: Location
    member: int = 0
    member_name: str = ""
    offset: int = 0
    line: int = 1

    def place(self, line: int) -> str:
        inside = f", member {self.member_name!r}" if self.member_name else ""
        return f"{self.location}{inside}, {'row' if is_parquet(self.location) else 'line'} {line}"


class Unparsed(NamedTuple):
    """A line that is not JSON. `is_cut` says that the file ends in it."""

    problem: DataError
    is_cut: bool = False


class DocumentBlock(NamedTuple):
    """Some parsed lines of a JSON file.

    `documents` are the lines' numbers and values; `text` is what they were parsed from, if anything.
    """

    spot: Spot
    size: int
    documents: list[tuple[int, Any]]
    text: bytes = b""


def is_parquet(location: Location) -> bool:
    return location.name.lower().endswith(_PARQUET)


def is_compressed(location: Location) -> bool:
    return location.name.lower().endswith((".gz", ".zip"))


def starts(location: Location) -> list[Spot]:
    """The beginning of the file, or of each JSON file in an archive. Their names are never used as paths."""
    if not location.name.lower().endswith(".zip"):
        return [Spot(location, line=0 if is_parquet(location) else 1)]
    with open_source(location) as opened, _archive(opened, location) as archive:
        names = [member.filename for member in archive.infolist()]
    spots = [
        Spot(location, index, name)
        for index, name in enumerate(names)
        if name.lower().endswith(_TEXT) and not re.search(r"(^|/)(_|\.[^./])", name)
    ]
    return sorted(spots, key=lambda spot: natural_key(spot.member_name))


def blocks(spot: Spot) -> Generator[DocumentBlock, None, None]:
    """Yield the blocks from `spot` to the end of its file or member.

    The same spot always gives the same ones.
    """
    return _parquet_blocks(spot) if is_parquet(spot.location) else _text_blocks(spot)


def _parquet_blocks(spot: Spot) -> Generator[DocumentBlock, None, None]:
    with open_parquet(spot.location) as file:
        extent = Extent.of(file)
        most = extent.large_cells_per_batch
        for row, batch in row_batches(file, FileRange(spot.location, spot.offset, extent.rows), most):
            # Arrow's batches depend on where it began, so each row is a block.
            for index in range(len(batch)):
                try:
                    document: Any = {
                        field.name: _without_null_keys(python_values(field, column[index : index + 1])[0])
                        for field, column in zip(batch.schema, batch.columns, strict=True)
                    }
                except DataError as error:
                    document = Unparsed(error)
                here = spot._replace(offset=row + index, line=row + index)
                yield DocumentBlock(here, extent.size // extent.rows, [(row + index, document)])


def _without_null_keys(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {key: _without_null_keys(member) for key, member in cell.items() if member is not None}
    is_structs = isinstance(cell, list) and cell and isinstance(cell[0], dict)
    return list(map(without_nulls, cell)) if is_structs else cell


def _text_blocks(spot: Spot) -> Generator[DocumentBlock, None, None]:
    with _open_text(spot) as stream:
        stream.skip(spot.offset)
        sizes = _BLOCK_BYTES, limits.MAX_CELL_BYTES
        for offset, line, text in whole_records(stream, _last_end, spot.line, sizes=sizes):
            yield DocumentBlock(
                spot._replace(offset=offset, line=line), len(text), list(_lines(text, line)), text
            )


def _last_end(text: bytes) -> int:
    return text.rfind(b"\n") + 1


def _lines(text: bytes, line: int) -> Iterator[tuple[int, Any]]:
    previous = 0
    for match in _FILLED_LINE.finditer(text):
        line += text.count(b"\n", previous, match.start())
        previous = match.end()
        yield line, parsed(match[0], is_last=match.end() == len(text))


def parsed(text: bytes, is_last: bool = False) -> Any:
    if len(text) > MAX_LINE_VALUES and text.count(b",") + text.count(b"[") > MAX_LINE_VALUES:
        return Unparsed(
            DataError(
                f"the line has more values than the limit of {MAX_LINE_VALUES:,}",
                "Record smaller batches, or list large columns in output_compress_columns.",
            )
        )
    try:
        return json.loads(text.decode())
    except RecursionError:
        return Unparsed(
            DataError(f"the line is nested deeper than the limit of {limits.MAX_NESTING}", "Repair it.")
        )
    except ValueError as error:
        cause = f"{error.msg} at character {error.pos}" if isinstance(error, json.JSONDecodeError) else error
        if is_last:
            return Unparsed(DataError("the file is cut short in this line", "Restore it from a copy."), True)
        return Unparsed(
            DataError(f"the line is not JSON ({str(cause)[:200]})", "RLlib writes a batch a line: repair it.")
        )


@contextlib.contextmanager
def _open_text(spot: Spot) -> Iterator[TextStream]:
    location = spot.location
    if not spot.member_name:
        with open_text(location, free_bytes=limits.MAX_DECOMPRESSED_BYTES) as stream:
            yield stream
        return
    with open_source(location) as opened, _archive(opened, location) as archive:
        most = max(limits.MAX_DECOMPRESSED_BYTES, MAX_RATIO * opened.seek(0, 2))
        size = sum(member.file_size for member in archive.infolist())
        with located(location):
            limits.check_size(size, most, "the unpacked content", "If it is sound, unpack it first.")
        member = archive.infolist()[spot.member]
        # Python unpacks the other methods without a bound.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DataError(f"{spot.member_name!r} is not deflated", "Unpack it first.", place=location)
        with archive.open(member) as inner:
            yield TextStream(inner, location)


@contextlib.contextmanager
def _archive(opened: IO[bytes], location: Location) -> Iterator[zipfile.ZipFile]:
    with _unpacking(location):
        opened.seek(0)
        if b"PK\x03\x04".startswith(opened.read(4)) and not zipfile.is_zipfile(opened):
            raise EOFError
        with zipfile.ZipFile(opened) as archive:
            yield archive


@contextlib.contextmanager
def _unpacking(location: Location) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except EOFError as error:
        raise CutShort("the archive is cut short", "Restore it from a copy.", place=location) from error
    except (zipfile.BadZipFile, zlib.error, OSError, ValueError, RuntimeError, IndexError) as error:
        raise DataError(
            f"the archive is damaged or encrypted ({describe(error)[:200]})",
            "Restore it, or unpack it first.",
            place=location,
        ) from error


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
    if document.get("type") in _BATCH_TYPES or is_packed(document["obs"]):
        return True
    is_recorders = "weights_seq_no" in document and "t" not in document
    return "eps_id" in document and (is_recorders or bool(_OWN_COLUMNS & document.keys()))


def records_of(document: Any, line: int) -> list[JsonRecord]:
    if isinstance(document, Unparsed):
        raise DataError(document.problem)
    if not is_record(document):
        raise DataError("the line is neither a SampleBatch, a MultiAgentBatch nor a step", "Repair it.")
    if document.get("type") != "MultiAgentBatch":
        return [_record(document, line, None)]
    batches = document.get("policy_batches")
    if not isinstance(batches, dict) or not all(isinstance(batch, dict) for batch in batches.values()):
        raise DataError("the MultiAgentBatch has no map of policy_batches", "Repair the line.")
    return [_record(batch, line, module) for module, batch in batches.items() if batch]


def _record(batch: dict[str, Any], line: int, module: str | None) -> JsonRecord:
    for name in ("obs", "actions"):
        if batch.get(name) is None:
            raise DataError(f"there is no {name!r}", "Every step needs it: repair the line.")
    probe = next((batch[name] for name in _ONE_NUMBER_A_STEP if batch.get(name) is not None), None)
    if (
        module is None
        and not (isinstance(probe, list | np.ndarray) or is_packed(probe))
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
    first = next(leaves(unpack(probe) if is_packed(probe) else probe), None)
    if not isinstance(first, list | np.ndarray):
        raise DataError("the batch's columns are not lists of steps", "Repair the line.")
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
    if is_packed(cell):
        cell = unpack(cell)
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
        return (_unpacked(values) if is_packed(values[0]) else stack(values)) if values else None, known
    if len(cells) > 1 and len(set(lengths)) == 1 and all(map(is_packed, cells)):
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
    if is_packed(cell):
        cell = unpack(cell)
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
        raise DataError(f"it has {len(cell)} values for {steps} steps", "Repair the line.")
    if isinstance(cell, list):
        return stack([item.tolist() if isinstance(item, np.ndarray | np.generic) else item for item in cell])
    return cell.astype(object if cell.dtype.kind == "U" else cell.dtype.newbyteorder("="), copy=False)


def _has_steps(member: Any, steps: int) -> bool:
    return bool(member) if isinstance(member, dict) else len(member) == steps
