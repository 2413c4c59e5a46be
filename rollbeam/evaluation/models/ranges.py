"""Declaring integer spaces by the values that the logs hold."""

from collections.abc import Iterator

from rollbeam.acting.space_leaves import is_continuous, is_declared, split
from rollbeam.episodes.nests import Nest
from rollbeam.episodes.spaces import DictOf, MultiDiscrete, Space, Tensor, TupleOf
from rollbeam.evaluation.models.choices import tensors_of

_MOST_INFERRED_VALUES = 1024


class Ranges:
    """The values that undeclared integers take, so that a network can treat them as choices."""

    def __init__(self, space: Space, *, vectors: bool) -> None:
        self._space, self._low, self._high = space, dict[int, int](), dict[int, int]()
        self._watched = [
            place
            for place, leaf in enumerate(tensors_of(space))
            if not is_declared(leaf) and not is_continuous(leaf) and (vectors or leaf.size == 1)
        ]

    def add(self, values: Nest) -> None:
        found = split(values, self._space)
        for place in self._watched:
            low, high = int(found[place].min()), int(found[place].max())
            self._low[place] = min(low, self._low.get(place, low))
            self._high[place] = max(high, self._high.get(place, high))

    def completed(self) -> Space:
        found = tensors_of(self._space)
        for place, low in self._low.items():
            leaf, count = found[place], self._high[place] - low + 1
            if count <= _MOST_INFERRED_VALUES:
                found[place] = MultiDiscrete("int64", leaf.shape, (count,) * leaf.size, (low,) * leaf.size)
        return _with_leaves(self._space, iter(found))


def _with_leaves(space: Space, found: Iterator[Tensor]) -> Space:
    if isinstance(space, DictOf):
        return DictOf(tuple((key, _with_leaves(member, found)) for key, member in space.members))
    if isinstance(space, TupleOf):
        return TupleOf(tuple(_with_leaves(member, found) for member in space.members))
    return next(found)
