"""CSV and TSV files, as people save them. Every cell is read as text."""

import csv
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rollbeam.episodes.coerce import MAX_COLUMNS
from rollbeam.episodes.columns import is_known, one_array
from rollbeam.episodes.nests import Array
from rollbeam.errors import DataError, describe, option
from rollbeam.io.concurrency import read_ahead
from rollbeam.io.formats.tables.files import NotATable, Position, TableBlock, TableFile, TextOptions
from rollbeam.io.formats.text import name_the_encoding
from rollbeam.io.sources.contract import CutShort
from rollbeam.io.steps.cells import UNTYPED, spread_out
from rollbeam.io.steps.names import UserMapping, find_roles
from rollbeam.io.steps.numbers import mask_of, matching, only
from rollbeam.io.steps.rows import Origin, RawRows
from rollbeam.io.storage.location import Location

_DELIMITERS = ",;\t|"
_HEADER_LINES = 50
_QUOTE, _LF, _CR = b'"\n\r'
_WITH_COMMA = r"^[-+]?(?:\d+|\d{1,3}(?:[. \x{a0}\x{202f}]\d{3})+),\d+(?:[eE][-+]?\d+)?$"
_WITH_POINT = r"^[-+]?\d*\.\d+(?:[eE][-+]?\d+)?$"
_WITH_BOTH = r"^[-+]?[1-9]\d{0,2}(?:,\d{3})+\.\d+$"
_THOUSANDS = r"^[-+]?[1-9]\d{0,2}[,.]\d{3}$"


@dataclass
class Delimited(TableFile):
    """A CSV or TSV file. `decimal` is settled by the first block that has a number with a comma."""

    unit, is_log = "line", True

    encoding: str | None
    delimiter: str
    decimal: str | None
    header: list[str]
    names: list[str]
    numeric: frozenset[str]
    first: Position

    @classmethod
    def of(cls, location: Location, head: bytes, options: TextOptions, mapping: UserMapping) -> "Delimited":
        """The header is the line, among the first, in which most columns are recognised."""
        if b"\0" in head[:4]:
            raise DataError("this is not UTF-8 text", name_the_encoding(), place=f"{location}, line 1")
        lines = head.splitlines(keepends=True)[: 2 * _HEADER_LINES]
        texts = [line.decode(errors="replace") for line in lines]
        best: tuple[tuple[int, int], int, str, list[str]] | None = None
        for number, text in enumerate(texts[:_HEADER_LINES]):
            for delimiter in options.delimiter or [mark for mark in _DELIMITERS if mark in text]:
                reader = csv.reader(texts[number:], delimiter=delimiter, skipinitialspace=delimiter != " ")
                try:
                    cells = [cell.strip() for cell in next(reader)]
                except (csv.Error, ValueError):
                    continue
                if len(cells) > MAX_COLUMNS:
                    raise DataError(
                        f"it has over the limit of {MAX_COLUMNS:,} columns", "Use lists.", place=location
                    )
                score = len(find_roles(cells, mapping).columns), sum(map(bool, cells[1:]))
                if best is None or score[0] > best[0][0] or (score > best[0] and not score[0]):
                    best = score, number + reader.line_num, delimiter, cells
            if best and best[0][0] > 3:
                break
        if best is None:
            raise NotATable(
                "no header with commas, semicolons or tabs was found", f"Give {option('delimiter')}."
            )
        _, used, delimiter, header = best
        _check_text(b"".join(lines[:used]), location, 1)
        names = _distinct(header)
        roles = find_roles(names, mapping)
        numeric = frozenset(name for group in roles.columns.values() for name in group)
        if twice := [name for name in header if name in numeric and header.count(name) > 1]:
            raise DataError(
                f"two columns are called {twice[0]!r}", "Rename one.", place=f"{location}, line {used}"
            )
        first = Position(sum(map(len, lines[:used])), used + 1, 0)
        return cls(location, options.encoding, delimiter, options.decimal, header, names, numeric, first)

    def _blocks(self, start: Position | None) -> Iterator[TableBlock]:
        def last_end(data: bytes) -> int:
            ends = _records(data.removesuffix(b"\r"), self.delimiter)[0]
            return int(ends[-1]) + 1 if len(ends) else 0

        return read_ahead(self._text_blocks(start or self.first, self.encoding, last_end, self._parse))

    def _parse(self, data: bytes, line: int, row: int) -> RawRows:
        _check_text(data, self.location, line)
        is_ended = data.endswith((b"\n", b"\r"))
        data = data if is_ended else data.removesuffix(b"\x1a") + b"\n"
        ends, counts, is_tidy = _records(data, self.delimiter)
        lines = line + np.append(0, counts)
        if not len(ends) or ends[-1] < len(data) - 1:
            raise CutShort(
                "a quote opens here and the file stops before it is closed",
                "Restore the file, or close the quote.",
                place=f"{self.location}, line {lines[-1]}",
            )
        if not is_tidy:
            data = _quoted_cell(self.delimiter).sub(rb"\1", data)
        columns, faults = self._cells(data, lines[:-1])
        if not is_ended and len(ends) - 1 in faults:
            raise CutShort(
                "the file stops within this row", "Restore it.", place=f"{self.location}, line {lines[-2]}"
            )
        blank = ~np.logical_or.reduce([is_known(column) for column in columns])
        blank[list(faults)] = False
        # The header comes again where files were joined end to end.
        again = np.ones(len(blank), bool)
        for column, name in zip(columns[::-1], self.header[::-1], strict=True):
            if name and again.any():
                again &= mask_of(pc.equal(pc.utf8_ltrim(column, "\ufeff"), name))
        kept = np.flatnonzero(~(blank | again))
        if len(kept) > 1 and _is_total(columns[0], int(kept[-1])):
            self.remarks.add("A last row that begins with 'Total' is no step, and is passed over.")
            kept = kept[:-1]
        schema = pa.schema([pa.field(name, pa.string(), metadata=UNTYPED) for name in self.names])
        batch = pa.RecordBatch.from_arrays(columns, schema=schema)
        batch = batch if len(kept) == len(batch) else batch.take(kept)
        if self.decimal is None and (b'"' if self.delimiter == "," else b",") in data:
            self.decimal = self._decimal_mark(batch, lines[kept])
        faults = {int(np.searchsorted(kept, record)): fault for record, fault in faults.items()}
        origin = Origin(str(self.location), self.unit, decimal=self.decimal)
        return RawRows(batch, origin, lines[kept], row, faults)

    def _cells(self, data: bytes, lines: Array) -> tuple[list[pa.Array], dict[int, DataError]]:
        """A row for every record, and what is wrong with those that have too few or too many cells."""
        width, odd = len(self.names), dict[int, str]()

        def set_aside(record: Any) -> str:
            odd[record.number - 1] = record.text
            return "skip"

        names = [str(index) for index in range(width)]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=set_aside,
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
            if len(table) + len(odd) != len(lines):
                raise pa.ArrowInvalid("its quotes do not pair up")
        except pa.ArrowException as error:
            raise DataError(
                f"not a table ({describe(error)})",
                f"Check {option('delimiter')}.",
                place=f"{self.location}, line {lines[0]} onwards",
            ) from error
        columns = [one_array(column) for column in table.columns]
        faults: dict[int, DataError] = {}
        if odd:
            columns = self._with_odd_records(columns, odd, faults)
        return [_trimmed(column) for column in columns], faults

    def _with_odd_records(
        self, columns: list[pa.Array], odd: dict[int, str], faults: dict[int, DataError]
    ) -> list[pa.Array]:
        """Records of another width are sound if blank, comments, or different only in cells with no name."""
        width, mended = len(columns), {}
        named = (
            max(index for index, name in enumerate(self.header) if name) + 1 if any(self.header) else width
        )
        for record, text in odd.items():
            try:
                cells = next(csv.reader([text], delimiter=self.delimiter), [])
            except csv.Error:
                cells = text.split(self.delimiter)
            if not "".join(cells).strip() or text.startswith("#"):
                continue
            if len(cells) >= named and not "".join(cells[width:]).strip():
                mended[record] = [*cells, *[""] * width][:width]
            else:
                faults[record] = DataError(
                    f"the row has {len(cells)} cells, but the header has {width}",
                    f"Correct the row, put quotes around cells that hold {self.delimiter!r}, or give "
                    f"{option('delimiter')}.",
                )
        regular = np.ones(len(columns[0]) + len(odd), bool)
        regular[list(odd)] = False
        columns = [spread_out(column, regular) for column in columns]
        if not mended:
            return columns
        rows = np.zeros(len(regular), bool)
        rows[list(mended)] = True
        return [
            pc.replace_with_mask(
                column, pa.array(rows), pa.array([cell or None for cell in cells], pa.string())
            )
            for column, cells in zip(columns, zip(*mended.values(), strict=True), strict=True)
        ]

    def _decimal_mark(self, batch: pa.RecordBatch, lines: Array) -> str | None:
        listed = [name for name in self.names if pc.match_substring(batch[name], ",").true_count]
        if any(matching(batch[name], _WITH_BOTH).any() for name in listed if name in self.numeric):
            return "."
        commas = {name: found for name in listed if (found := matching(batch[name], _WITH_COMMA)).any()}
        if not commas:
            return None
        is_sure = any((found & ~matching(batch[name], _THOUSANDS)).any() for name, found in commas.items())
        points = [column.filter(matching(column, _WITH_POINT)) for column in batch.columns]
        has_points = any(
            len(cells) and not (is_sure and matching(cells, _THOUSANDS).all()) for cells in points
        )
        matters = [name for name in commas if name in self.numeric or self.delimiter == ";"]
        if not has_points and (self.delimiter == ";" or (is_sure and matters)):
            return ","
        if not matters:  # Lists of whole numbers, most likely, which stay text.
            return None
        row = int(commas[matters[0]].argmax())
        cell = batch[matters[0]][row].as_py()
        cause = "other numbers have a decimal point" if has_points else "that may set thousands apart"
        raise DataError(
            f"{cell!r} has a comma, but {cause}",
            f"Give the decimal mark: {option('decimal', ',')} or {option('decimal', '.')}.",
            place=f"{self.location}, line {lines[row]}, column {matters[0]!r}",
        )


def _trimmed(cells: pa.Array) -> pa.Array:
    """The cells without the space around them, and null where nothing is left."""
    # As signed numbers, the bytes of every kind of space are at most 32.
    if np.frombuffer(cells.buffers()[2] or b"", np.int8).min(initial=127) > ord(" "):
        return cells
    cells = pc.utf8_trim_whitespace(cells)
    filled = mask_of(pc.not_equal(cells, ""))
    return cells if filled.all() else only(cells, filled)


def _is_total(labels: pa.Array, row: int) -> bool:
    label = labels[row].as_py() or ""
    is_total = label.casefold().rstrip(":") in ("total", "totals", "grand total")
    return is_total and bool(pc.equal(labels, label).true_count == 1)


def _distinct(header: list[str]) -> list[str]:
    """A first column with no name is an index, which is passed over."""
    names: dict[str, None] = {}
    for index, cell in enumerate(header):
        name = cell or (f"column_{index + 1}" if index else "")
        while name in names:
            name += f"_column_{index + 1}"
        names[name] = None
    return list(names)


def _check_text(data: bytes, location: Location, line: int) -> None:
    try:
        data.isascii() or data.decode()
    except UnicodeDecodeError as error:
        line += len((data[: error.start] + b".").splitlines()) - 1
        if error.reason == "unexpected end of data":
            raise CutShort(
                "the file stops within a character", "Restore it.", place=f"{location}, line {line}"
            ) from error
        raise DataError(
            "the text is not UTF-8", name_the_encoding(), place=f"{location}, line {line}"
        ) from error


@functools.cache
def _quoted_cell(delimiter: str) -> re.Pattern[bytes]:
    padding = b"" if delimiter == " " else b" *+"
    return re.compile(
        rb'(?<![^%s\r\n])%s("(?:[^"]++|"")*+(?:"|\Z))' % (re.escape(delimiter).encode(), padding)
    )


def _records(data: bytes, delimiter: str) -> tuple[Array, Array, bool]:
    """Where each whole record ends, the lines up to there, and whether every quote is at a cell's edge."""
    text = np.frombuffer(data, np.uint8)
    is_break = text == _LF
    if b"\r" in data:
        is_break |= (text == _CR) & np.append(text[1:] != _LF, True)
    breaks = np.flatnonzero(is_break)
    if b'"' not in data:
        return breaks, np.arange(1, len(breaks) + 1), True
    quotes = np.flatnonzero(text == _QUOTE)
    opening = quotes[::2]
    is_tidy = bool(np.isin(text[opening[opening > 0] - 1], (ord(delimiter), _LF, _CR, _QUOTE)).all())
    if not is_tidy:
        quotes = np.array([cell.span() for cell in _quoted_cell(delimiter).finditer(data)], np.int64).reshape(
            -1
        )
    outside = np.flatnonzero(np.searchsorted(quotes, breaks, "right") % 2 == 0)
    return breaks[outside], outside + 1, is_tidy
