"""Transitions as records of a fixed size, spooled for the networks to be fitted to."""

from typing import Any

import numpy as np

from rollbeam.acting.space_leaves import assemble, flat, split
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.spaces import Space, Text, leaf_spaces
from rollbeam.episodes.spec import Spec
from rollbeam.errors import UsageError, mapped, option
from rollbeam.evaluation.models.choices import tensors_of
from rollbeam.evaluation.models.ranges import Ranges
from rollbeam.evaluation.models.spool import Reservoir
from rollbeam.evaluation.models.steps import FOLDS, TransitionBatch, refuse_rows
from rollbeam.learning.features import Features

# For each fold. A default fit draws about as many rows as this, so more would go unused.
_MOST_ROWS, _MOST_BYTES = 1 << 20, 1 << 30


def leaf_fields(name: str, space: Space) -> list[tuple[Any, ...]]:
    return [(f"{name}/{place}", leaf.dtype, leaf.shape) for place, leaf in enumerate(tensors_of(space))]


def observations(records: Array, name: str, space: Space) -> Nest:
    return assemble((records[field] for field, *_ in leaf_fields(name, space)), space)


def finite_observations(episodes: Episodes, space: Space) -> list[Array]:
    found = [np.asarray(leaf) for leaf in split(episodes.obs, space)]
    for leaf in found:
        if leaf.dtype.kind == "f":
            wrong = ~(np.abs(flat(leaf)) <= np.finfo(np.float32).max).all(axis=1)
            refuse_rows(episodes, wrong, "a network needs a finite observation", "Leave this episode out.")
    return found


def _refuse_text(spec: Spec) -> None:
    for column, remedy in (
        ("obs", f"Encode it as numbers, or leave it out of {mapped('obs', '...')}."),
        ("actions", f"List the actions with {option('action_names', 'A,B,...')}"),
    ):
        for path, leaf in leaf_spaces(spec.spaces[column], column):
            if isinstance(leaf, Text):
                raise UsageError(f"{path} holds text, which a network cannot take", remedy)


class Records:
    """Fixed-size records of transitions, with a reservoir for each fold."""

    def __init__(self, spec: Spec, fields: list[tuple[Any, ...]]) -> None:
        _refuse_text(spec)
        Features(spec.observation)  # These refuse what no network takes, before the logs are read.
        Features(spec.action, "action")
        self.spec, self.dtype = spec, np.dtype(fields, align=True)
        capacity = max(min(_MOST_ROWS, _MOST_BYTES // self.dtype.itemsize), 1)
        self.spools = [Reservoir(self.dtype, capacity) for _ in FOLDS]
        self.observed, self.taken = Ranges(spec.observation, vectors=False), Ranges(spec.action, vectors=True)

    def close(self) -> None:
        for spool in self.spools:
            spool.close()

    def _watch(self, steps: TransitionBatch) -> None:
        self.observed.add(steps.episodes.obs)
        self.taken.add(steps.episodes.actions)


def wanted_rows(spools: list[Reservoir], steps: TransitionBatch, usable: Array) -> Array:
    for fold, spool in zip(FOLDS, spools, strict=True):
        usable = usable & ((steps.folds != fold) | spool.wants(steps.keys))
    return np.flatnonzero(usable)


def store(spools: list[Reservoir], steps: TransitionBatch, rows: Array, records: Array) -> None:
    for fold, spool in zip(FOLDS, spools, strict=True):
        own = steps.folds[rows] == fold
        spool.add(steps.keys[rows[own]], records[own])
