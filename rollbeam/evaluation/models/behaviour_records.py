"""The records that the logging policy is cloned from."""

import numpy as np

from rollbeam.acting.space_leaves import flat, is_continuous, split
from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Space
from rollbeam.episodes.spec import Spec
from rollbeam.errors import DataError
from rollbeam.evaluation.models.choices import joined, tensors_of
from rollbeam.evaluation.models.records import (
    Records,
    finite_observations,
    leaf_fields,
    store,
    wanted_rows,
)
from rollbeam.evaluation.models.steps import TransitionBatch, refuse_rows


def _scored_variable(episodes: Episodes, space: Space) -> tuple[Array, Array]:
    """Per row, the vector that `score_actions` describes, and whether it comes from `raw_actions`."""
    parts, found = split(episodes.actions, space), tensors_of(space)
    has_raw = episodes.known("raw_actions") & any(map(is_continuous, found))
    if has_raw.any():
        try:
            raws = split(episodes.column("raw_actions"), space)
            for place, leaf in enumerate(found):
                if is_continuous(leaf):
                    raw = np.ma.getdata(raws[place]).reshape(len(has_raw), leaf.size)
                    parts[place] = np.where(has_raw[:, None], raw, flat(parts[place]))
        except (LookupError, ValueError) as error:
            raise DataError(
                "raw_actions is not shaped like actions",
                "Correct the logs.",
                place=f"episode {episodes.id_column[0].as_py()}",
            ) from error
    vectors = joined(parts)
    refuse_rows(
        episodes, ~np.isfinite(vectors).all(axis=1), "the action is not finite", "Leave this episode out."
    )
    return vectors, has_raw


class BehaviourRecords(Records):
    """Observations and actions. A fifth of each fold's episodes is held out, to stop the fit in time."""

    def __init__(self, spec: Spec) -> None:
        elements = sum(leaf.size for leaf in tensors_of(spec.action))
        fields = [("action", np.float64, (elements,)), ("has_raw", bool), ("held_out", bool)]
        super().__init__(spec, [*leaf_fields("obs", spec.observation), *fields])

    def add(self, steps: TransitionBatch) -> None:
        self._watch(steps)
        rows = wanted_rows(self.spools, steps, np.ones(len(steps.t), bool))
        store(self.spools, steps, rows, behaviour_records(steps, self.spec, self.dtype, rows))


def behaviour_records(steps: TransitionBatch, spec: Spec, dtype: np.dtype[np.void], rows: Array) -> Array:
    records = np.zeros(len(rows), dtype)
    for place, leaf in enumerate(finite_observations(steps.episodes, spec.observation)):
        records[f"obs/{place}"] = leaf[rows]
    records["action"], records["has_raw"] = (
        part[rows] for part in _scored_variable(steps.episodes, spec.action)
    )
    records["held_out"] = (steps.episode_keys[rows] >> np.uint64(1)) % np.uint64(5) == 0
    return records
