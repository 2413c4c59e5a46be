"""TFRecord framing: a length, its checksum, the data and its checksum."""

import struct
from typing import IO

from rollbeam.errors import DataError, require
from rollbeam.io.formats.contract import CutShort
from rollbeam.io.limits import MAX_CELL_BYTES, check_size

# A record is held twice while it is parsed.
MAX_RECORD_BYTES = MAX_CELL_BYTES
_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4


class RecordReader:
    """Reads records in order. `next` raises for damage that hides where the following record starts."""

    def __init__(self, opened: IO[bytes]) -> None:
        self._opened = opened
        self._crc = require("google_crc32c", extra="formats", purpose="Reading RLDS").value

    def next(self, place: str) -> tuple[bytes, int] | None:
        """The data and its stored checksum, or None at the end of the file."""
        header = self._opened.read(_HEADER.size)
        if not header:
            return None
        if len(header) == _HEADER.size:
            length, checksum = _HEADER.unpack(header)
            if checksum != self._masked(header[:8]):
                remedy = "Unzip the file." if header.startswith(b"\x1f\x8b\x08") else "Restore the file."
                raise DataError("the length fails its checksum, so this is no TFRecord", remedy, place=place)
            check_size(length, MAX_RECORD_BYTES, f"{place}: the record", "Store shorter episodes.")
            data, footer = self._opened.read(length), self._opened.read(_CHECKSUM_BYTES)
            if len(footer) == _CHECKSUM_BYTES:
                return data, int.from_bytes(footer, "little")
        raise CutShort("the file is cut short inside this record", "Restore it or remove it.", place=place)

    def check(self, data: bytes, checksum: int) -> None:
        if checksum != self._masked(data):
            raise DataError("the record fails its checksum", "Restore the file.")

    def _masked(self, data: bytes) -> int:
        crc: int = self._crc(data)
        return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
