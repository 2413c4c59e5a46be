"""Excel workbooks, read as the CSV that their sheets could have been saved as."""

import contextlib
import csv
import functools
import io
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rollbeam.errors import DataError, RollbeamError, describe, mapped, option, require
from rollbeam.io.formats.tables.delimited import Delimited
from rollbeam.io.formats.tables.files import NotATable, TextOptions
from rollbeam.io.formats.text import TextStream
from rollbeam.io.limits import check_size
from rollbeam.io.sources.contract import located, open_source, some
from rollbeam.io.steps.names import UserMapping, find_roles
from rollbeam.io.storage.location import Entry

# Of the XML, and again of the text. A full sheet of ten columns is about 400 MB of XML.
MAX_WORKBOOK_BYTES = 512 << 20
_TOO_LARGE = "Save its sheets as CSV."


@dataclass
class Workbook(Delimited):
    """Its `sheets` of steps are read end to end. With several, a last column says which each row is from."""

    unit, is_log = "row", False

    entry: Entry | None = None
    sheets: tuple[str, ...] = ()

    @classmethod
    def open(cls, entry: Entry, options: TextOptions, mapping: UserMapping) -> "Workbook":
        sheets, tables, options = _sheets(entry), {}, replace(options, delimiter=",", encoding=None)
        if options.sheet is not None and options.sheet not in sheets:
            raise DataError(
                f"there is no sheet {options.sheet!r}",
                f"Choose from {some(list(sheets), 20)}.",
                place=entry.location,
            )
        for name in [options.sheet] if options.sheet is not None else sheets:
            with contextlib.suppress(NotATable):
                tables[name] = Delimited.of(entry.location, sheets[name][: 1 << 20], options, mapping)
        if not tables:
            raise NotATable("its sheets are empty", "Check the file.")
        chosen = [name for name, each in tables.items() if find_roles(each.names, mapping).looks_like_steps]
        first, *others = chosen = chosen or list(tables)[:1]
        if odd := [name for name in others if tables[name].header != tables[first].header]:
            raise DataError(
                f"the sheets {first!r} and {odd[0]!r} both hold steps, in other columns",
                f"Choose one with {option('format_options', {'sheet': 'NAME'})}.",
                place=entry.location,
            )
        book = cls(**vars(tables[first]), entry=entry, sheets=tuple(chosen))
        if others:
            book.header, book.names = (
                [*book.header, "sheet"],
                [*book.names, "sheet" + "_" * ("sheet" in book.names)],
            )
            book.remarks.add(
                f"The sheets {some(chosen)} are read end to end. If each is an episode, add "
                f"{mapped('episode_counter', book.names[-1])}."
            )
        return book

    @contextlib.contextmanager
    def _open_text(self, encoding: str | None) -> Iterator[TextStream]:
        assert self.entry is not None
        sheets = _sheets(self.entry)
        text = sheets[self.sheets[0]]
        if self.sheets[1:]:
            joined = io.StringIO()
            for name in self.sheets:
                rows = csv.reader(io.StringIO(sheets[name].decode(), newline=""))
                next(row for row in rows if [cell.strip() for cell in row] == self.header[:-1])
                csv.writer(joined).writerows([*row, name] if any(row) else [] for row in rows)
            text = text[: self.first.offset] + joined.getvalue().encode()
        yield TextStream(io.BytesIO(text), self.location)


@functools.lru_cache(maxsize=1)
def _sheets(entry: Entry) -> dict[str, bytes]:
    """Each visible sheet as CSV, with the values that its formulas had when it was saved."""
    openpyxl = require("openpyxl", extra="formats", purpose="Reading a workbook")
    with located(entry.location), open_source(entry.location) as opened, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of styles and extensions that it does not keep.
        try:
            unpacked = sum(member.file_size for member in zipfile.ZipFile(opened).infolist())
            check_size(unpacked, MAX_WORKBOOK_BYTES, "the workbook, unpacked,", _TOO_LARGE)
            book = openpyxl.load_workbook(opened, read_only=True, data_only=True, keep_links=False)
            return {
                sheet.title: _as_csv(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"
            }
        except RollbeamError:
            raise
        except Exception as error:  # zipfile, the XML parser and openpyxl each have errors of their own.
            raise DataError(
                f"not a readable xlsx workbook ({describe(error)})",
                "Restore it, or save it again as xlsx or CSV.",
            ) from error


def _as_csv(sheet: Any) -> bytes:
    sheet.reset_dimensions()  # Some programs declare a size that leaves rows out.
    rows, width, cells = [], 0, 0
    for row in sheet.iter_rows(values_only=True):
        cells += len(row) + 1
        check_size(cells * 8, MAX_WORKBOOK_BYTES, f"the sheet {sheet.title!r}", _TOO_LARGE)
        length = max((place + 1 for place, cell in enumerate(row) if cell is not None), default=0)
        rows.append(row[:length])
        width = max(width, length)
    text = io.StringIO()
    for row in rows:
        csv.writer(text).writerow([*row, *[None] * (width - len(row))] if row else [])
        check_size(text.tell(), MAX_WORKBOOK_BYTES, f"the sheet {sheet.title!r}", _TOO_LARGE)
    return text.getvalue().encode()
