"""For packages that teach Rollbeam another format. docs/formats/plugins.md lists the public members."""

from rollbeam.errors import DataError
from rollbeam.io.exports.contract import Writer
from rollbeam.io.formats.contract import Format, Part

__all__ = ["DataError", "Format", "Part", "Writer"]
