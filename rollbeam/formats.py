"""For packages that teach Rollbeam another format. docs/converting.md has an example."""

from rollbeam.errors import DataError
from rollbeam.io.formats.contract import Format, Part, Task

__all__ = ["DataError", "Format", "Part", "Task"]
