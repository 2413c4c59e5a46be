"""Which format to export, and how."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rollbeam.errors import UsageError, option
from rollbeam.io.formats.registry import writer_class
from rollbeam.io.storage import Location
from rollbeam.io.write_options import DEFAULT_FILE_SIZE, WriteOptions

if TYPE_CHECKING:
    from rollbeam.io.exports.contract import Writer


@dataclass(frozen=True)
class ExportOptions:
    """Checked when made, without touching the destination."""

    format: str
    destination: Location
    writing: WriteOptions
    format_options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.writer.check_installed()
        self.destination.check_writable()
        if self.writing.layout != "full" or self.writing.compress:
            given = option("compress") if self.writing.compress else option("layout")
            raise UsageError(f"{given} applies to transitions, not to {self.format}", "Leave it out.")
        capped = self.writing.max_rows_per_file or self.writing.max_file_size != DEFAULT_FILE_SIZE
        if capped and not self.writer.rotates:
            raise UsageError(f"{self.format} keeps its rows in one file", "Leave out the limits on files.")
        if capped and self.is_one_file:
            raise UsageError(
                f"{self.destination} names one file, which cannot be split",
                "Name a folder, or leave out the limits on files.",
            )

    @property
    def writer(self) -> "type[Writer]":
        return writer_class(self.format)

    @property
    def staging_options(self) -> WriteOptions:
        """How the rows are written before they are exported."""
        return WriteOptions(tags=self.writing.tags)

    @property
    def is_one_file(self) -> bool:
        return self.destination.name.lower().endswith(self.writer.suffixes)
