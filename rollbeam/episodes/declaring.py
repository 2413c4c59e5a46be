"""Giving imported rows the spaces of the environment that they came from."""

from dataclasses import replace

import numpy as np

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.columns import encode, with_nulls
from rollbeam.episodes.nests import Nest, map_nest
from rollbeam.episodes.spaces import DictOf, Space, Tensor, TupleOf, same_values
from rollbeam.episodes.spec import Spec
from rollbeam.errors import DataError


def with_spaces(batch: Episodes, declared: Spec) -> Episodes:
    """`batch` with the declared observation and action spaces. Values are cast only without loss."""
    original = batch
    for name in ("obs", "new_obs", "actions"):
        space = declared.action if name == "actions" else declared.observation
        found = original.spec.action if name == "actions" else original.spec.observation
        if found == space:
            continue
        values = map_nest(
            lambda leaf: np.ma.filled(leaf, "" if leaf.dtype == object else 0), original.column(name)
        )
        try:
            column = encode(_arranged(values, space), space, batch.num_steps, name)
        except DataError as error:
            if same_values(found, space):
                raise
            raise DataError(f"{name} is {found}, but its declared space is {space}", str(error)) from error
        batch = batch.with_column(name, with_nulls(column, ~original.known(name)))
    spaces = {**batch.spec.spaces, "obs": declared.observation, "actions": declared.action}
    return replace(batch, spec=replace(batch.spec, spaces=spaces))


def _arranged(values: Nest, space: Space) -> Nest:
    """Undo what storage commonly does: flatten tensors, and turn a tuple of numbers into a vector."""
    if isinstance(space, DictOf) and isinstance(values, dict) and values.keys() == dict(space.members).keys():
        return {key: _arranged(values[key], member) for key, member in space.members}
    if isinstance(space, TupleOf):
        members = tuple(values.T) if isinstance(values, np.ndarray) and values.ndim == 2 else values
        if isinstance(members, tuple) and len(members) == len(space.members):
            return tuple(map(_arranged, members, space.members))
    is_flat = isinstance(values, np.ndarray) and values.ndim <= 2
    if isinstance(space, Tensor) and is_flat and values.size == len(values) * space.size:
        return values.reshape(len(values), *space.shape)
    return values
