"""Actions that were logged by name, as the numbers that policies and models work with."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.spaces import Discrete, Tensor, Text
from rollbeam.episodes.spec import Spec
from rollbeam.errors import DataError, UsageError, option
from rollbeam.evaluation.inputs import place_of


def numbered_spec(spec: Spec, names: Sequence[str]) -> Spec:
    if not names:
        return spec
    if not (isinstance(spec.action, Text) or (type(spec.action) is Tensor and not spec.action.shape)):
        raise UsageError(
            f"{option('action_names')} is for one word or number a step, with no declared space, but the "
            f"actions are {spec.action}",
            "Leave it out.",
        )
    return replace(spec, spaces={**spec.spaces, "actions": Discrete("int64", (), len(names))})


def numbered(episodes: Episodes, names: Sequence[str]) -> Episodes:
    """Each action as its position in `names`. With no names, the same episodes."""
    if not names:
        return episodes
    space = numbered_spec(episodes.spec, names).action
    logged = episodes.steps["actions"].cast(pa.string())
    positions = pc.index_in(logged, pa.array(names, pa.string()))
    if positions.null_count > logged.null_count:
        row = pc.index(pc.and_(positions.is_null(), logged.is_valid()), True).as_py()
        raise DataError(
            f"the action {logged[row].as_py()[:60]!r} is not in {option('action_names')}",
            "List every action, as the logs spell it.",
            place=place_of(episodes, row),
        )
    if "action_dist_inputs" in episodes.columns:  # Nothing says that its order is that of the names.
        episodes = replace(episodes, steps=episodes.steps.drop_columns("action_dist_inputs"))
    return episodes.with_column("actions", positions.cast(pa.int64()), space)
