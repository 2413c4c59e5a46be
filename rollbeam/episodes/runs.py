"""Which steps of one episode have come."""

import bisect
from array import array


class StepSet:
    """A set of steps, as the sorted bounds of its runs: first, next, first, next and so on."""

    def __init__(self) -> None:
        self._bounds = array("q")

    def __len__(self) -> int:
        return len(self._bounds) // 2

    def __contains__(self, t: int) -> bool:
        return self.overlaps(t, t + 1)

    def overlaps(self, first: int, stop: int) -> bool:
        place = bisect.bisect_right(self._bounds, first)
        return place % 2 == 1 or (place < len(self._bounds) and self._bounds[place] < stop)

    def add(self, first: int, stop: int) -> None:
        left, right = bisect.bisect_left(self._bounds, first), bisect.bisect_right(self._bounds, stop)
        self._bounds[left:right] = array("q", [first] * (left % 2 == 0) + [stop] * (right % 2 == 0))

    def cut(self, stop: int) -> None:
        """Remove the steps from `stop` on."""
        place = bisect.bisect_left(self._bounds, stop)
        self._bounds[place:] = array("q", [stop] * (place % 2))

    @property
    def stop(self) -> int:
        """One past the highest step."""
        return self._bounds[-1] if self._bounds else 0

    @property
    def unbroken(self) -> bool:
        """Whether the steps run from 0 without a gap."""
        return len(self) == 1 and self._bounds[0] == 0
