"""Translation between Gymnasium's spaces and ours."""

from typing import Any

import numpy as np
from gymnasium import spaces as gym

from rollbeam.episodes.spaces import (
    Box,
    DictOf,
    Discrete,
    MultiBinary,
    MultiDiscrete,
    Space,
    Text,
    TupleOf,
    make_box,
)
from rollbeam.errors import UsageError


def from_gymnasium(space: gym.Space[Any], place: str = "the space") -> Space:
    """Describe `space`. `place` names it in the error for a kind that has no fixed columns."""
    if isinstance(space, gym.Box):
        return make_box(space.dtype, space.shape, space.low, space.high)
    if isinstance(space, gym.Discrete):
        return Discrete(np.dtype(space.dtype).name, (), int(space.n), int(space.start))
    if isinstance(space, gym.MultiDiscrete):
        nvec, start = (tuple(values.ravel().tolist()) for values in (space.nvec, space.start))
        return MultiDiscrete(np.dtype(space.dtype).name, space.shape, nvec, start)
    if isinstance(space, gym.MultiBinary):
        return MultiBinary("int8", tuple(map(int, space.shape)))
    if isinstance(space, gym.Text):
        return Text(space.min_length, space.max_length, "".join(sorted(space.character_set)))
    if isinstance(space, gym.Tuple):
        return TupleOf(
            tuple(from_gymnasium(member, f"{place}[{i}]") for i, member in enumerate(space.spaces))
        )
    if isinstance(space, gym.Dict):
        for key in space.spaces:
            if not isinstance(key, str):
                raise UsageError(
                    f"{place} has the key {key!r}, which cannot name a column", "Use string keys."
                )
        return DictOf(
            tuple((key, from_gymnasium(member, f"{place}[{key!r}]")) for key, member in space.items())
        )
    raise UsageError(
        f"{place} is a {type(space).__name__} space, which Rollbeam cannot store",
        "Wrap the environment so that it uses Box, Discrete, MultiDiscrete, MultiBinary, Text, Dict or "
        "Tuple.",
    )


def to_gymnasium(space: Space) -> gym.Space[Any]:
    """The Gymnasium space. Undeclared numbers become a Box over their dtype's whole range."""
    if isinstance(space, DictOf):
        return gym.Dict([(key, to_gymnasium(member)) for key, member in space.members])
    if isinstance(space, TupleOf):
        return gym.Tuple([to_gymnasium(member) for member in space.members])
    if isinstance(space, Text):
        if space.max_length is None:
            return gym.Text(2**31 - 1, min_length=0)
        return gym.Text(space.max_length, min_length=space.min_length, charset=space.charset)
    dtype: Any = np.dtype(space.dtype)
    if isinstance(space, Discrete):
        return gym.Discrete(space.n, start=space.start, dtype=dtype)
    if isinstance(space, MultiDiscrete):
        nvec, start = (np.reshape(values, space.shape) for values in (space.nvec, space.start))
        return gym.MultiDiscrete(nvec, dtype=dtype, start=start)
    if isinstance(space, MultiBinary):
        return gym.MultiBinary(space.shape[0] if len(space.shape) == 1 else space.shape)
    if isinstance(space, Box):
        return gym.Box(*space.bounds(), dtype=dtype)
    if dtype.kind in "iu":
        return gym.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, space.shape, dtype)
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return gym.Box(low, high, space.shape, dtype)
