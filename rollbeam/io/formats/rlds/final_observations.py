"""Telling a final observation that was made up from one that was seen."""

from collections.abc import Callable

import numpy as np

from rollbeam.episodes.batch import Ending
from rollbeam.episodes.nests import Array
from rollbeam.io.formats.rlds.layout import RldsLayout
from rollbeam.io.formats.rlds.steps import Piece


class FinalObservations:
    """Watches for the two ways in which TFDS's D4RL converter makes up a final observation."""

    def __init__(self, layout: RldsLayout, warn: Callable[[str], None]) -> None:
        self._leaves = [leaf for leaf in layout.observation if leaf.dtype.startswith("float")]
        self._warn = warn
        self._previous: tuple[Array, Array] | None = None

    def check(self, piece: Piece) -> None:
        ends = [piece.arrays[leaf][-2:] for leaf in self._leaves if piece.arrays[leaf].dtype != object]
        if piece.ending == Ending.OPEN or not ends:
            return
        before, final = np.concatenate([end.reshape(2, end[0].size) for end in ends], axis=1)
        if np.count_nonzero(before) > 1 and not final.any():
            self._warn("some final observations are all zeros, and may be made up. They are kept as stored.")
        # On a grid many episodes do end in one place, but its coordinates are round.
        elif (
            self._previous is not None
            and np.array_equal(final, self._previous[1])
            and not np.array_equal(before, self._previous[0])
            and np.count_nonzero(final != np.round(final)) > 1
        ):
            self._warn(
                "different episodes end in the very same observation, which may be made up. "
                "It is kept as stored."
            )
        self._previous = before, final
