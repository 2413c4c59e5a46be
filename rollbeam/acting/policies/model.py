"""Policies that are a model with named outputs, and turning those outputs into checked distributions."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollbeam.acting.policies.base import OUTPUT_KINDS, Policy, PolicyOptions, Prediction, StateBuffer
from rollbeam.acting.policies.distributions import (
    Bernoulli,
    Bounds,
    Categorical,
    Chosen,
    Distribution,
    Gaussian,
    PolicyFailure,
    Route,
    log_softmax,
    refuse,
    screened,
)
from rollbeam.acting.space_leaves import (
    Leaf,
    declare_spaces,
    flat,
    integer_range,
    is_continuous,
    is_declared,
    split,
    value_counts,
)
from rollbeam.episodes.nests import Array, Nest, leaves, map_nest
from rollbeam.episodes.schema import RESERVED_COLUMNS
from rollbeam.episodes.spaces import DictOf, Discrete, MultiBinary, Space, Tensor, Text, TupleOf, leaf_spaces
from rollbeam.errors import describe, option

# Admits float16 outputs and tables rounded to three places. What passes is normalised.
SUM_TOLERANCE = 2e-3
# Models often mask with the lowest float32 in place of -inf.
_MASKED_BELOW = -1e30
_NOT_FINITE = ("the policy's output has a NaN or an infinity", "Check its weights and the observation.")
_NOT_PROBABILITIES = (
    "the policy's probabilities are not between 0 and 1 with a sum of 1",
    "If they are logits, say so with output=logits.",
)
_ALL_MASKED = ("every action is masked or has probability 0", "Leave at least one allowed.")
MASK = "action_mask"
_RESERVED = {*RESERVED_COLUMNS, "action_logp", "action_dist_inputs", "raw_actions", "infos"}


class _CategoricalHead:
    def __init__(self, leaf: Tensor, kind: str, epsilon: float) -> None:
        self._leaf, self._kind, self._epsilon = leaf, kind, epsilon
        counts = value_counts(leaf)
        self.width = sum(counts)
        if self.width >= 2**31:
            raise PolicyFailure(f"{leaf} has too many values for a logit each", "Use output=actions.")
        self._counts, self._start = np.array(counts), integer_range(leaf)[0].astype(np.int64)
        self._real = None if len(set(counts)) == 1 else np.arange(max(counts)) < self._counts[:, None]

    def _by_choice(self, values: Array, padding: float) -> Array:
        if self._real is None:
            return values.reshape(len(values), len(self._counts), -1)
        padded = np.full((len(values), *self._real.shape), padding, values.dtype)
        padded[:, self._real] = values
        return padded

    def build(self, values: Array, mask: Array | None, active: Array | None) -> tuple[Distribution, Array]:
        values = screened(values, ~(values < np.inf), 0.0, *_NOT_FINITE, active)
        if self._kind == "probs":
            probs = self._by_choice(screened(values, values < 0, 0.0, *_NOT_PROBABILITIES, active), 0.0)
            wrong = np.abs(probs.sum(axis=2, keepdims=True) - 1) > SUM_TOLERANCE
            with np.errstate(divide="ignore"):
                logits = np.log(screened(probs, wrong, 1.0, *_NOT_PROBABILITIES, active))
            allowed = self._by_choice(np.ones(values.shape, bool) if mask is None else mask, False)
        else:
            logits = self._by_choice(values, -np.inf)
            allowed = logits > _MASKED_BELOW
            if mask is not None:
                allowed &= self._by_choice(mask, False)
        if not allowed.all():
            logits = np.where(allowed, logits, -np.inf)
            stuck = logits.max(axis=2, keepdims=True) == -np.inf
            logits, allowed = screened(logits, stuck, 0.0, *_ALL_MASKED, active), allowed | stuck
        if self._kind == "q_values":
            best = np.arange(logits.shape[2]) == logits.argmax(axis=2, keepdims=True)
            logits = np.where(best, 0.0, -np.inf)
        log_probs = log_softmax(logits)
        if self._epsilon:
            explore = self._epsilon * allowed / allowed.sum(axis=2, keepdims=True)
            with np.errstate(divide="ignore"):
                logits = log_probs = np.log((1 - self._epsilon) * np.exp(log_probs) + explore)
        inputs = flat(logits) if self._real is None else logits[:, self._real]
        return Categorical(log_probs, self._leaf, self._start, self._counts), inputs


class _BernoulliHead:
    def __init__(self, leaf: Tensor, kind: str) -> None:
        self._leaf, self._kind, self.width = leaf, kind, leaf.size

    def build(self, values: Array, mask: Array | None, active: Array | None) -> tuple[Distribution, Array]:
        values = screened(values, np.isnan(values), 0.0, *_NOT_FINITE, active)
        if self._kind == "probs":
            values = screened(values, (values < 0) | (values > 1), 0.5, *_NOT_PROBABILITIES, active)
            with np.errstate(divide="ignore"):
                values = np.log(values) - np.log1p(-values)
        return Bernoulli(values, self._leaf), values


class _GaussianHead:
    def __init__(self, leaf: Tensor, route: Route) -> None:
        self._bounds, self._route, self.width = _bounds_for(leaf, route), route, 2 * leaf.size
        # Within these, a sample fits the leaf's dtype and its density is finite.
        largest = min(float(np.finfo(leaf.dtype).max), 1e150)
        self._limits = np.repeat([largest / 2, np.log(largest / 32)], leaf.size)
        self._floors = np.repeat([-largest / 2, -150.0], leaf.size)

    def build(self, values: Array, mask: Array | None, active: Array | None) -> tuple[Distribution, Array]:
        message = ("the policy's mean or log_std is NaN, infinite or out of range", "Check its weights.")
        values = screened(values, ~((values < self._limits) & (values > self._floors)), 0.0, *message, active)
        size = self.width // 2
        return Gaussian(values[:, :size], values[:, size:], self._bounds, self._route), values


def _bounds_for(leaf: Tensor, route: Route) -> Bounds:
    bounds = Bounds(leaf)
    if route not in bounds.routes:
        remedy = "Use bounds=clip." if bounds.declared else declare_spaces()
        raise PolicyFailure(f"bounds={route.name.lower()} needs finite bounds, which {leaf} lacks", remedy)
    return bounds


def _is_gaussian(leaf: Leaf, kind: str) -> bool:
    return is_continuous(leaf) and kind in ("gaussian", "action_dist_inputs")


def _head(leaf: Leaf, kind: str, options: PolicyOptions) -> _CategoricalHead | _BernoulliHead | _GaussianHead:
    if isinstance(leaf, Text):
        raise PolicyFailure(
            f"{kind} cannot describe the actions of {leaf}",
            "To evaluate on logs of named actions, list them in the policy's order with "
            f"{option('action_names', 'A,B,...')} Otherwise have the policy return actions.",
        )
    if not is_declared(leaf) and not _is_gaussian(leaf, kind):
        raise PolicyFailure(
            f"the logs do not say what values the actions, {leaf}, can take", declare_spaces()
        )
    if is_continuous(leaf):
        if _is_gaussian(leaf, kind):
            return _GaussianHead(leaf, options.bounds or Route.CLIP)
    elif isinstance(leaf, MultiBinary):
        if kind in ("logits", "probs", "action_dist_inputs"):
            return _BernoulliHead(leaf, kind)
    elif kind != "gaussian":
        return _CategoricalHead(leaf, kind, options.epsilon or 0.0)
    raise PolicyFailure(
        f"{kind} cannot describe the actions of {leaf}",
        "Use logits for discrete actions, gaussian for continuous ones and action_dist_inputs for a mixture.",
    )


class Heads:
    """Reads vectors of `width` numbers of one `kind`: the parameters of each leaf, end to end."""

    def __init__(self, space: Space, kind: str, width: int, options: PolicyOptions) -> None:
        discrete = kind != "gaussian"
        if type(space) is Tensor and space.size == 1 and discrete and not _is_gaussian(space, kind):
            # The model's width stands in for the count that the logs lack.
            space = Discrete("int64", space.shape, width)
        self._heads = [_head(leaf, kind, options) for _, leaf in leaf_spaces(space)]
        self.width = sum(head.width for head in self._heads)
        self.mask_width = sum(head.width for head in self._heads if isinstance(head, _CategoricalHead))
        continuous = any(isinstance(head, _GaussianHead) for head in self._heads)
        if width != self.width:
            halved = continuous and 2 * width == self.width
            raise PolicyFailure(
                f"{space} needs {self.width} numbers of {kind} per step, but the policy gives {width}. "
                + (
                    "Name two outputs with output=mean+log_std, or a deterministic one with output=actions."
                    if halved
                    else "Use a policy made for this environment."
                )
            )
        if options.epsilon and self.mask_width != self.width:
            raise PolicyFailure(
                f"epsilon needs Discrete or MultiDiscrete actions, not {space}", "Leave it out."
            )
        if options.bounds and not continuous:
            raise PolicyFailure(f"bounds needs continuous actions, not {space}", "Leave it out.")

    def build(
        self, values: Array, mask: Array | None, active: Array | None
    ) -> tuple[list[Distribution], Array]:
        """The distributions, and the vector that gives them as logits and Gaussian parameters."""
        values = np.asarray(values, np.float64)
        parts, inputs = [], np.empty(values.shape, np.float32)
        start = masked = 0
        for head in self._heads:
            allowed = None
            if mask is not None and isinstance(head, _CategoricalHead):
                allowed, masked = mask[:, masked : masked + head.width], masked + head.width
            columns, start = slice(start, start + head.width), start + head.width
            part, inputs[:, columns] = head.build(values[:, columns], allowed, active)
            parts.append(part)
        return parts, inputs


class ChosenHead:
    """Checks one leaf of the actions that a policy picked itself."""

    def __init__(self, leaf: Leaf, route: Route | None) -> None:
        self._leaf, self._route = leaf, route
        if isinstance(leaf, Tensor) and is_continuous(leaf):
            self._bounds = _bounds_for(leaf, route or Route.CLIP)
        elif isinstance(leaf, Tensor):
            self._low, self._high = integer_range(leaf)

    def build(self, values: Array, active: Array | None) -> Chosen:
        leaf, rows = self._leaf, len(values)
        outside = f"the policy chose an action outside {leaf}"
        if isinstance(leaf, Text):
            wrong = np.array([not _spells(text, leaf) for text in values.tolist()])
            filler, message = leaf.charset[:1] * leaf.min_length, (outside, "Return one such string per row.")
            strings = screened(values, wrong, filler, *message, active).astype(object)
            return Chosen(strings, None, continuous=False)
        if values.size != rows * leaf.size or values.dtype.kind not in "biuf":
            raise PolicyFailure(
                f"the policy's actions are {values.dtype} of shape {values.shape}",
                f"Return numbers of shape {(rows, *leaf.shape)}.",
            )
        values = flat(values)
        values = screened(values, ~np.isfinite(values), 0, *_NOT_FINITE, active)
        if not is_continuous(leaf):
            wrong = (values < self._low) | (values > self._high)
            if values.dtype.kind == "f":
                wrong |= values % 1 != 0
            values = screened(values, wrong, self._low, outside, "Correct the policy.", active)
            return Chosen(values.astype(leaf.dtype).reshape(rows, *leaf.shape), None, continuous=False)
        bounds, raw = self._bounds, self._bounds.shaped(values)
        if self._route is not None:
            return Chosen(bounds.apply(flat(raw), self._route), raw, continuous=True)
        wrong = (flat(raw) < bounds.low) | (flat(raw) > bounds.high)
        message = outside, "Append ,bounds=clip to have it clipped."
        inside = screened(flat(raw), wrong, np.clip(0, bounds.low, bounds.high), *message, active)
        return Chosen(bounds.shaped(inside), None, continuous=True)


def _spells(text: object, leaf: Text) -> bool:
    if not isinstance(text, str) or leaf.max_length is None:
        return isinstance(text, str)
    return leaf.min_length <= len(text) <= leaf.max_length and not text.strip(leaf.charset)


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
            f"the policy does not say what its outputs {names} are",
            f'Append one of these: {choices}. For an object, give a pair such as (policy, "output=actions").',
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
