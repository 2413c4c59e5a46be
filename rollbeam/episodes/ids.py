"""A stable hash of episode ids, the same in every process and release."""

import itertools

import numpy as np
import pyarrow as pa

from rollbeam.episodes.nests import Array

_ODD = np.uint64(0x9E3779B97F4A7C15)
_LOW_BYTES = np.array([256**count - 1 for count in range(9)], np.uint64)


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
    """One uint64 per string, computed eight bytes at a time over all strings at once."""
    if not len(ids):
        return np.empty(0, np.uint64)
    _, offsets, data = ids.buffers()
    edges = np.frombuffer(offsets, np.int32, len(ids) + 1, ids.offset * 4).astype(np.int64)
    text = np.append(np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]], np.zeros(8, np.uint8))
    words_at = np.ndarray(len(text) - 7, "<u8", text, strides=1)  # The word that begins at each byte.
    # Longest first, so that those with a further word are always the first few.
    order = np.argsort((edges[:-1] - edges[1:]) >> 3, kind="stable")
    starts, lengths = edges[order] - edges[0], np.diff(edges)[order]
    state = mix(lengths.astype(np.uint64) ^ mix(np.array([(seed + int(_ODD)) % 2**64], np.uint64)))
    counts = np.searchsorted(-lengths >> 3, -np.arange((lengths[0] + 15) // 8)).tolist()
    for number, (count, longer) in enumerate(itertools.pairwise(counts)):
        words = words_at[8 * number :][starts[:count]]
        if longer < count:
            words[longer:] &= _LOW_BYTES[lengths[longer:count] - 8 * number]
        state[:count] = mix(state[:count] ^ words)
    hashes = np.empty_like(state)
    hashes[order] = state
    return hashes
