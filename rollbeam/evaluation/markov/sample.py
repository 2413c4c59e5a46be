"""A bounded sample of the episodes, which is the same however they were cut, ordered and merged."""

from collections.abc import Iterable

import numpy as np

from rollbeam.episodes.batch import Episodes, concat
from rollbeam.episodes.ids import hash_ids
from rollbeam.episodes.nests import Array
from rollbeam.episodes.schema import Spec
from rollbeam.episodes.spaces import Tensor, leaf_spaces, row_bytes, same_values

MOST_NUMBERS = 128  # In an observation, and in an action.
_MOST_STEPS, _MOST_BYTES, _MOST_PARTS = 1 << 20, 32 << 20, 512
_STEPS_PER_EPISODE = 15  # What an episode costs besides its steps.
_SALT = 0x73616D70  # Which episodes are kept must not follow from their resamples or folds.


def is_small(spec: Spec) -> bool:
    """Whether observations and actions are small enough for a Markov model."""
    sizes = (
        [leaf.size if isinstance(leaf, Tensor) else 1 for _, leaf in leaf_spaces(space)]
        for space in (spec.observation, spec.action)
    )
    return all(0 < sum(each) <= MOST_NUMBERS for each in sizes)


class EpisodeSample:
    """The pieces of the episodes with the least hashes, as many as fit."""

    def __init__(self) -> None:
        self._parts, self._size = list[Episodes](), 0
        self._limit = np.uint64(2**64 - 1)  # The least hash that did not fit.

    def wanted(self, pieces: Episodes) -> Episodes | None:
        """Those that may yet be kept, as a copy, since a slice would keep its whole parent in memory."""
        kept = np.flatnonzero(_keys(pieces) < self._limit)
        return pieces.take(kept) if len(kept) else None

    def add(self, pieces: Episodes) -> None:
        self._extend([pieces])

    def merge(self, other: "EpisodeSample") -> None:
        self._limit = min(self._limit, other._limit)
        self._extend(other._parts)

    def compact(self) -> None:
        """Keep only what fits, in one batch, in the order of the hashes."""
        self._trim()
        if self._parts:
            self._parts = [pieces := concat(self._parts)]
            self._parts = [pieces.take(np.lexsort((pieces.first_t, _keys(pieces)))).joined()]

    def episodes(self) -> Episodes | None:
        """The whole ones, if there are any."""
        self.compact()
        whole = [part.filter(part.whole) for part in self._parts if part.whole.any()]
        return whole[0] if whole else None

    def _extend(self, parts: Iterable[Episodes]) -> None:
        for part in parts:
            if self._parts and not _fit_together(
                self._parts[0], part
            ):  # Policies that are columns allow that.
                self._parts, self._limit = [], np.uint64(0)
            if not self._limit:
                return
            self._parts.append(part)
            self._size += int(_sizes(part).sum())
            if len(self._parts) > _MOST_PARTS:
                self.compact()
            elif self._size > 1.25 * _capacity(part.spec):
                self._trim()

    def _trim(self) -> None:
        """Drop what does not fit, a part at a time, so that the sample is not held twice."""
        if not (parts := self._parts):
            return
        keys, sizes = list(map(_keys, parts)), np.concatenate(list(map(_sizes, parts)))
        order = np.argsort(joined := np.concatenate(keys))
        if (beyond := np.cumsum(sizes[order]) > _capacity(parts[0].spec)).any():
            self._limit = min(self._limit, joined[order[beyond.argmax()]])
        for position, own in enumerate(keys):
            parts[position] = parts[position].filter(own < self._limit)
        self._parts, self._size = list(filter(len, parts)), int(sizes[joined < self._limit].sum())


def _keys(pieces: Episodes) -> Array:
    return hash_ids(pieces.id_column, _SALT)


def _fit_together(first: Episodes, second: Episodes) -> bool:
    return first.spec == second.spec or all(
        same_values(first.spec.spaces[name], second.spec.spaces[name]) for name in ("obs", "actions")
    )


def _sizes(pieces: Episodes) -> Array:
    return np.asarray(pieces.lengths + _STEPS_PER_EPISODE * (pieces.first_t == 0))


def _capacity(spec: Spec) -> int:
    return min(_MOST_STEPS, _MOST_BYTES // (row_bytes(spec.observation) + row_bytes(spec.action) + 16))
