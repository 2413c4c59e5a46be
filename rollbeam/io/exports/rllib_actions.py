"""Actions on the scale of an RLlib module, and the settings that read an export.

RLlib's learners take logged actions as the module's own output; only its old stack reads
`actions_in_input_normalized`. When the module acts, `normalize_actions` (the default) stretches [-1, 1] over
each bounded Box of floats and adds `low` to each bounded Box of integers. An export holds the inverse.
"""

from typing import Any

import numpy as np

from rollbeam.episodes.batch import Episodes
from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.spaces import Box, DictOf, Discrete, MultiDiscrete, Space, Tensor, TupleOf, leaf_spaces
from rollbeam.errors import DataError, option
from rollbeam.io.exports.contract import Writer
from rollbeam.io.exports.extras import Extra, choose_extras, has_floats
from rollbeam.io.records import Json


class ModuleColumns:
    """The columns of an RLlib export besides the observations."""

    def __init__(self, writer: Writer) -> None:
        self._writer, spec = writer, writer.contents.schema.spec
        self._space, leaves = spec.action, [leaf for _, leaf in leaf_spaces(spec.action)]
        self._environment: Json = {}
        self._stretched: list[Box] = []
        self.extras: dict[str, Extra] = choose_extras(writer)
        if spec.actions_as_logged and has_floats(spec.action):
            if writer.contents.has_received_actions:
                raise DataError(
                    "the source mixes actions on the environment's scale with imported ones on the scale of "
                    "RLlib's module",
                    "Export each kind from a dataset of its own.",
                    place=writer.options.destination,
                )
            writer.warn(
                "The actions are as they were logged, so they are taken to be on the module's scale "
                "already. Set normalize_actions and clip_actions as in the run that logged them."
            )
        elif any(type(leaf) is Tensor and has_floats(leaf) for leaf in leaves):
            self._environment = {"normalize_actions": False, "clip_actions": True}
            writer.warn(
                "The source does not declare the actions' bounds, so they stay on the environment's scale "
                f"and RLlib needs normalize_actions=False. Give {option('spaces', 'ENV')} to have them "
                "scaled."
            )
        elif not spec.actions_as_logged:
            self._stretched = [leaf for leaf in leaves if isinstance(leaf, Box) and _is_stretched(leaf)]
        if self._stretched:
            self._environment = {"normalize_actions": True}
            if "action_dist_inputs" in self.extras and "raw_actions" not in self.extras:
                del self.extras["action_dist_inputs"]
                writer.warn("Dropped action_dist_inputs, which describes the actions before their scaling.")
        if any(isinstance(leaf, Discrete | MultiDiscrete) and np.any(leaf.start) for leaf in leaves):
            writer.warn(
                f"The actions of {spec.action} do not count from 0, as RLlib's default modules do. "
                "They are exported unchanged."
            )

    def arrays(self, batch: Episodes) -> dict[str, Nest]:
        extras = {name: extra.values(batch) for name, extra in self.extras.items()}
        if not self._stretched:
            return {"actions": batch.actions, **extras}
        if "action_logp" in extras:  # Squeezing a variable raises its density by the same factor.
            radii = [_centre_and_radius(box)[1] for box in self._stretched if has_floats(box)]
            extras["action_logp"] = extras["action_logp"] + sum(np.log(radius).sum() for radius in radii)
        return {"actions": self._normalised(batch.actions, self._space), **extras}

    def settings(self, **offline_data: Any) -> Json:
        # A list, because RLlib turns s3:// into s3:/ in a plain string.
        reading = {"input_": [self._writer.options.destination.url], **offline_data}
        return {"rllib": {"offline_data": reading, "environment": self._environment}}

    def _normalised(self, actions: Nest, space: Space) -> Nest:
        if isinstance(space, DictOf):
            return {key: self._normalised(actions[key], member) for key, member in space.members}
        if isinstance(space, TupleOf):
            return tuple(map(self._normalised, actions, space.members))
        if not isinstance(space, Box) or space not in self._stretched:
            return actions
        if not has_floats(space):
            return actions - space.bounds()[0]
        centre, radius = _centre_and_radius(space)
        return ((actions - centre) / radius).astype(space.dtype)


def _is_stretched(box: Box) -> bool:
    """Whether RLlib changes the module's output on its way to this Box."""
    low, high = box.bounds()
    if box.dtype in ("float32", "float64"):
        is_unit = (low == -1).all() and (high == 1).all()
        return bool(np.isfinite(low).all() and np.isfinite(high).all() and not is_unit)
    return bool(low.dtype.kind in "iu" and low.any())


def _centre_and_radius(box: Box) -> tuple[Array, Array]:
    # Halved first, because high - low can overflow.
    low, high = (side.astype(np.float64) / 2 for side in box.bounds())
    return low + high, np.where(high > low, high - low, 1.0)


def reading_advice(summary: Json) -> list[str]:
    lines = ["Read it in RLlib with:"]
    for method, settings in summary["rllib"].items():
        if arguments := ", ".join(f"{name}={value!r}" for name, value in settings.items()):
            lines.append(f"  config.{method}({arguments})")
    return lines
