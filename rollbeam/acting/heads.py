"""From a model's flat vector of parameters to a checked distribution for each leaf of the action space."""

import numpy as np

from rollbeam.acting.bounds import Bounds, Route
from rollbeam.acting.distributions import Bernoulli, Categorical, Chosen, Distribution, Gaussian, log_softmax
from rollbeam.acting.policy_failure import PolicyFailure, screened
from rollbeam.acting.policy_options import PolicyOptions
from rollbeam.acting.space_leaves import (
    Leaf,
    declare_spaces,
    flat,
    integer_range,
    is_continuous,
    is_declared,
    value_counts,
)
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Discrete, MultiBinary, Space, Tensor, Text, leaf_spaces
from rollbeam.errors import option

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
