"""Policies that are a model with named outputs: what those names mean, and the checks on them."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollbeam.acting.heads import ChosenHead, Heads
from rollbeam.acting.policy import Policy, Prediction
from rollbeam.acting.policy_failure import PolicyFailure, refuse
from rollbeam.acting.policy_options import OUTPUT_KINDS, PolicyOptions
from rollbeam.acting.space_leaves import flat, is_continuous, split
from rollbeam.acting.state_buffer import StateBuffer
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.spaces import DictOf, Space, Tensor, TupleOf, leaf_spaces
from rollbeam.episodes.spec import RESERVED_COLUMNS
from rollbeam.errors import describe

MASK = "action_mask"
_RESERVED = {*RESERVED_COLUMNS, "action_logp", "action_dist_inputs", "raw_actions", "infos"}


def mask_leaves(observation_space: Space, option: str | None) -> list[int]:
    """The positions, among the observation's leaves, of those that make up the action mask."""
    if option == "none":
        return []
    key, found = option or MASK, leaf_spaces(observation_space)
    return [
        position
        for position, (path, leaf) in enumerate(found)
        if f"{path}.".startswith(f"{key}.") and isinstance(leaf, Tensor)
    ]


def name_outputs(names: Sequence[str], declared: Sequence[str], action_space: Space) -> tuple[list[str], str]:
    """The outputs' names once `output=` is applied, and the name of the one that gives the distribution."""
    names = list(names)
    if len(declared) > len(names):
        raise PolicyFailure(f"output= lists {len(declared)} names for {len(names)} outputs", "List fewer.")
    if len(declared) == 1 and declared[0] not in names:
        known = [position for position, name in enumerate(names) if name in OUTPUT_KINDS]
        names[known[0] if known else 0] = declared[0]
    elif not set(declared) <= set(names):
        names[: len(declared)] = declared
    if len(set(names)) < len(names):
        raise PolicyFailure(f"output= leaves two outputs with one name in {names}", "List them all.")
    kinds = [name for name in declared or names if name in OUTPUT_KINDS]
    if not kinds:
        if any(is_continuous(leaf) for _, leaf in leaf_spaces(action_space)):
            choices = ",output=gaussian (means, then log_stds) or ,output=mean+log_std or ,output=actions"
        else:
            choices = ",output=logits or ,output=probs or ,output=q_values or ,output=actions"
        raise PolicyFailure(
            f"the policy does not say what its outputs {names} are", f"Append one of these: {choices}"
        )
    if len(kinds) > 1 and not declared:
        raise PolicyFailure(
            f"the policy gives both {kinds[0]} and {kinds[1]}", f"Append ,output={kinds[0]} to choose."
        )
    kind = kinds[0]
    if kind == "mean" and not {"log_std", "std"} & set(names):
        raise PolicyFailure("the policy gives a mean but no log_std", "Add one, or append ,output=actions.")
    if clashes := sorted(_RESERVED & set(names) - {kind, "action_logp" if kind == "actions" else kind}):
        raise PolicyFailure(f"its output {clashes[0]!r} has the name of a standard column", "Rename it.")
    return names, kind


class ModelPolicy(Policy):
    def __init__(
        self, name: str, observation_space: Space, action_space: Space, options: PolicyOptions
    ) -> None:
        super().__init__(name, observation_space, action_space, options)
        self.mask_leaves = mask_leaves(observation_space, options.mask)
        self._heads: Heads | None = None
        self._chosen_heads: list[ChosenHead] | None = None
        self._names: dict[str, str] = {}
        self._kind = ""
        self._layout: Nest = None

    @abc.abstractmethod
    def run(
        self, obs: Nest, buffer: StateBuffer, active: Array | None, rng: np.random.Generator
    ) -> dict[str, Nest]:
        """The model's outputs under its own names, as arrays that nobody else holds."""

    def expect_outputs(self, names: Sequence[str]) -> dict[str, str]:
        """Fix what the outputs mean, at load if they are known by then. Gives the new name of each."""
        renamed, self._kind = name_outputs(names, self.options.output, self.action_space)
        self._names = dict(zip(names, renamed, strict=True))
        if self.options.mask not in (None, "none", *renamed) and not self.mask_leaves:
            raise PolicyFailure(
                f"mask={self.options.mask} is neither an output nor a key of {self.observation_space}",
                "Check the name.",
            )
        if self._kind == "actions":
            if self.options.epsilon:
                raise PolicyFailure("epsilon needs logits, probs or q_values, not actions", "Leave it out.")
            found = leaf_spaces(self.action_space)
            self._chosen_heads = [ChosenHead(leaf, self.options.bounds) for _, leaf in found]
        return self._names

    def expect_width(self, width: int) -> Heads:
        """Fix how many parameters the distribution has, at load if that is known by then."""
        kind = "gaussian" if self._kind == "mean" else self._kind
        heads = self._heads = Heads(self.action_space, kind, width, self.options)
        if self.mask_leaves:
            found = [leaf for _, leaf in leaf_spaces(self.observation_space)]
            _check_mask(sum(getattr(found[position], "size", 0) for position in self.mask_leaves), heads)
        return heads

    def predict(
        self, obs: Nest, buffer: StateBuffer, active: Array | None, rng: np.random.Generator
    ) -> Prediction:
        rows, given = len(buffer.prev_reward), self.run(obs, buffer, active, rng)
        if not self._kind:
            self.expect_outputs(list(given))
        if given.keys() != self._names.keys():
            raise PolicyFailure(
                f"the policy's outputs changed from {list(self._names)} to {list(given)}",
                "Keep them the same.",
            )
        outputs = {name: self._by_row(name, given[own], rows) for own, name in self._names.items()}
        columns = dict(outputs)
        state = outputs.pop("state_out", None)
        if self.initial_state is not None:
            columns["state_out"] = self._checked_state(state)
        if self._chosen_heads is not None:
            prediction = self._chosen(self._chosen_heads, columns, active)
        else:
            values = self._parameters(columns)
            heads = self._heads
            if heads is None or heads.width != values.shape[1]:
                heads = self.expect_width(values.shape[1])
            parts, columns["action_dist_inputs"] = heads.build(
                values, self._mask(obs, outputs, heads), active
            )
            prediction = Prediction(parts, columns)
        layout = map_nest(lambda leaf: (leaf.dtype, leaf.shape[1:]), columns)
        if self._layout is not None and layout != self._layout:
            changed = next(name for name in layout if layout[name] != self._layout[name])
            raise PolicyFailure(f"the policy's {changed} changed its dtype or shape", "Keep them the same.")
        self._layout, prediction.outputs = layout, outputs
        return prediction

    def _by_row(self, name: str, output: Nest, rows: int) -> Nest:
        def check(values: Array) -> Array:
            if values.ndim == 0 and name != self._kind:
                return np.full(rows, values)
            if self._kind == "mean" and name in ("log_std", "std"):
                return values  # It may be shared by all rows.
            if values.shape[:1] != (rows,):
                raise PolicyFailure(
                    f"the policy's {name} has shape {values.shape} for {rows} observations",
                    "Return one row for each.",
                )
            return values

        return map_nest(check, output)

    def _checked_state(self, state: Nest) -> Nest:
        def conform(initial: Array, values: Array) -> Array:
            if values.shape[1:] != initial.shape:
                raise ValueError(f"shape {values.shape[1:]} per row, not {initial.shape}")
            return values.astype(initial.dtype, casting="same_kind", copy=False)

        if state is None:
            raise PolicyFailure("the policy has a state but gave no state_out", "Return it at each step.")
        try:
            return map_nest(conform, self.initial_state, state)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise PolicyFailure(
                f"the policy's state_out is not like its initial state ({describe(error)})",
                "Make them agree.",
            ) from error

    def _leaves(self, name: str, output: Nest) -> list[Any]:
        """The output for each leaf of the action space."""
        try:
            found = split(output, self.action_space)
            if all(isinstance(leaf, np.ndarray) for leaf in found):
                return found
        except (LookupError, ValueError, TypeError):
            pass
        raise PolicyFailure(
            f"the policy's {name} are not nested like {self.action_space}", "Make them agree."
        )

    def _parameters(self, columns: dict[str, Nest]) -> Array:
        """Take the distribution's outputs out of `columns`, as one vector per row."""
        kind = self._kind
        # Q-values are worth a column: the greedy distribution keeps nothing of them.
        output = columns[kind] if kind == "q_values" else columns.pop(kind)
        parts = [output] if isinstance(output, np.ndarray) else self._leaves(kind, output)
        if any(part.dtype.kind not in "biuf" for part in parts):
            raise PolicyFailure(f"the policy's {kind} are not numbers", "Return an array of floats.")
        values = flat(parts[0]) if len(parts) == 1 else np.concatenate(list(map(flat, parts)), axis=1)
        if kind != "mean":
            return values
        if isinstance(self.action_space, DictOf | TupleOf):
            raise PolicyFailure("mean and log_std describe one Box", "For a nest, return action_dist_inputs.")
        name = "log_std" if "log_std" in columns else "std"
        spread = np.asarray(columns.pop(name))
        if spread.size not in (values.size, values.shape[1]) or spread.dtype.kind not in "iuf":
            raise PolicyFailure(f"the policy's {name} has shape {spread.shape}", "Give it the mean's shape.")
        spread = np.broadcast_to(spread.reshape(-1, values.shape[1]), values.shape).astype(np.float64)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.concatenate([values, np.log(spread) if name == "std" else spread], axis=1)

    def _mask(self, obs: Nest, outputs: dict[str, Nest], heads: Heads) -> Array | None:
        sources = []
        if self.mask_leaves:
            found = split(obs, self.observation_space)
            sources.append([np.asarray(found[position]) for position in self.mask_leaves])
        if (name := self.options.mask or MASK) in outputs:
            sources.append(list(leaves(outputs[name])))
        mask = None
        for source in sources:
            allowed = np.concatenate([flat(part) > 0 for part in source], axis=1)
            _check_mask(allowed.shape[1], heads)
            mask = allowed if mask is None else mask & allowed
        return mask

    def _chosen(self, heads: list[ChosenHead], columns: dict[str, Nest], active: Array | None) -> Prediction:
        found = self._leaves("actions", columns.pop("actions"))
        parts = [head.build(values, active) for head, values in zip(heads, found, strict=True)]
        logp = columns.pop("action_logp", None)
        if logp is not None:
            if not isinstance(logp, np.ndarray) or logp.size != len(logp) or logp.dtype.kind not in "iuf":
                raise PolicyFailure(
                    "the policy's action_logp is not one number per row", "Sum it over the action."
                )
            logp = logp.astype(np.float64).ravel()
            refuse(
                ~np.isfinite(logp), "the policy's action_logp is not finite", "Correct the policy.", active
            )
        return Prediction(parts, columns, chosen=True, chosen_logp=logp)


def _check_mask(width: int, heads: Heads) -> None:
    if width != heads.mask_width:
        raise PolicyFailure(
            f"the action mask has {width} entries for {heads.mask_width} discrete choices",
            "Correct it, or append ,mask=none to the policy.",
        )
