"""For packages that teach Rollbeam another format. docs/formats/plugins.md lists the public members."""

from rollbeam.errors import DataError
from rollbeam.io.export.writer import Writer
from rollbeam.io.sources.contract import Format, Part

__all__ = ["DataError", "Format", "Part", "Writer"]
