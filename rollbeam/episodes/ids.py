"""A stable hash of episode ids, the same in every process and release."""

import numpy as np
import pyarrow as pa

from rollbeam.episodes.nests import Array

_ODD = np.uint64(0x9E3779B97F4A7C15)


def mix(state: Array) -> Array:
    """SplitMix64's output function (Steele, Lea and Flood 2014), on uint64 arrays."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(state ^ (state >> np.uint64(31)))


def combined(*codes: Array) -> Array:
    """One hash per row of several columns of integers."""
    state = np.zeros(len(codes[0]), np.uint64)
    for code in codes:
        state = mix((state + _ODD) ^ code.astype(np.uint64))
    return state


def hash_ids(ids: pa.Array, seed: int = 0) -> Array:
    """One uint64 per string, computed eight bytes at a time over all strings of a length at once."""
    hashes = np.empty(len(ids), np.uint64)
    if not len(ids):
        return hashes
    _, offsets, data = ids.buffers()
    starts = np.frombuffer(offsets, np.int32, len(ids) + 1, ids.offset * 4)
    text = np.frombuffer(data or b"", np.uint8)
    lengths = np.diff(starts)
    salt = mix(np.array([(seed + 0x9E3779B97F4A7C15) % 2**64], np.uint64))
    for length in np.unique(lengths).tolist():
        rows = np.flatnonzero(lengths == length)
        padded = np.zeros((len(rows), -(-length // 8) * 8), np.uint8)
        padded[:, :length] = np.lib.stride_tricks.sliding_window_view(text, length)[starts[rows]]
        state = mix(np.full(len(rows), length, np.uint64) ^ salt)
        for word in padded.view("<u8").T:
            state = mix(state ^ word)
        hashes[rows] = state
    return hashes
