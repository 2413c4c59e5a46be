"""RLlib's packed cells: base64 of an LZ4 frame of a pickle.

There is no form without LZ4. Where that library is missing, RLlib stores the array itself.
"""

import binascii
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import lz4.frame

from rollbeam.errors import DataError, describe
from rollbeam.io import limits
from rollbeam.io.formats.rllib.pickles import load_arrays

# The frame's magic number and version, in base64.
PATTERN = "^BCJNG[E-H]"
_HIGHEST_LZ4_RATIO = 256
_REMEDY = "Restore the file, or record it again."

_from_base64 = functools.partial(binascii.a2b_base64, strict_mode=True)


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
        frame = _from_base64(cell)
    except ValueError as error:
        raise DataError(f"the packed cell is not base64 ({describe(error)}). {_REMEDY}") from error
    limit = limits.MAX_DECOMPRESSED_BYTES
    try:
        declared = lz4.frame.get_frame_info(frame)["content_size"]
        limits.check_size(declared, limit, "a packed cell's content")
        room = min(declared or limit, _HIGHEST_LZ4_RATIO * len(frame)) + 1
        content, used, ended = lz4.frame.decompress_chunk(
            lz4.frame.create_decompression_context(), frame, room
        )
    except RuntimeError as error:
        raise DataError(f"the packed cell is not a valid LZ4 frame ({describe(error)}). {_REMEDY}") from error
    limits.check_size(len(content), limit, "the start of a packed cell's content")
    if not ended or used != len(frame):
        raise DataError(f"the packed cell does not end where its LZ4 frame does. {_REMEDY}")
    return bytes(content)


def decompress_small(cells: Sequence[bytes], room: int) -> Sequence[bytes] | None:
    """The pickles inside `cells`, with no Python code run per cell.

    None if any cell is damaged or needs `room` bytes or more; `decompress` then tells which.
    """
    context = itertools.repeat(lz4.frame.create_decompression_context())
    try:
        frames = list(map(_from_base64, cells))
        results = map(lz4.frame.decompress_chunk, context, frames, itertools.repeat(room))
        flat = list(itertools.chain.from_iterable(results))
    except (ValueError, RuntimeError):
        return None
    contents, used, ended = flat[::3], flat[1::3], flat[2::3]
    return contents if all(ended) and sum(used) == sum(map(len, frames)) else None
