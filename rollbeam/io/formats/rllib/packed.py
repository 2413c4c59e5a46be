"""RLlib's packed cells: base64 of an LZ4 frame of a pickle.

There is no form without LZ4. Where that library is missing, RLlib stores the array itself.
"""

import binascii
import re
from typing import Any

import lz4.frame

from rollbeam.errors import DataError, describe
from rollbeam.io import limits
from rollbeam.io.formats.rllib.pickles import RESTORE, load_arrays

# The frame's magic number and version, in base64.
PATTERN = "^BCJNG[E-H]"
_HIGHEST_LZ4_RATIO = 256


def is_packed(cell: object) -> bool:
    """Whether `cell` starts as a packed cell does. The rest may still be damaged."""
    start = cell[:6].decode("latin1") if isinstance(cell, bytes) else cell
    return isinstance(start, str) and re.match(PATTERN, start) is not None


def unpack(cell: str | bytes) -> Any:
    return load_arrays(decompress(cell))


def decompress(cell: str | bytes) -> bytes:
    """The pickle inside `cell`."""
    limits.check_size(len(cell), limits.MAX_CELL_BYTES, "a packed cell")
    try:
        frame = binascii.a2b_base64(cell, strict_mode=True)
    except ValueError as error:
        raise DataError(f"the packed cell is not base64 ({describe(error)})", RESTORE) from error
    limit = limits.MAX_DECOMPRESSED_BYTES
    try:
        declared = lz4.frame.get_frame_info(frame)["content_size"]
        limits.check_size(declared, limit, "a packed cell's content")
        room = min(declared or limit, _HIGHEST_LZ4_RATIO * len(frame)) + 1
        content, used, ended = lz4.frame.decompress_chunk(
            lz4.frame.create_decompression_context(), frame, room
        )
    except RuntimeError as error:
        raise DataError(f"the packed cell is not a valid LZ4 frame ({describe(error)})", RESTORE) from error
    limits.check_size(len(content), limit, "the start of a packed cell's content")
    if not ended or used != len(frame):
        raise DataError("the packed cell does not end where its LZ4 frame does", RESTORE)
    return bytes(content)
