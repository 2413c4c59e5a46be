"""Action distributions in torch, laid out as `action_dist_inputs` is (docs/policies.md)."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rollbeam.acting.bounds import Bounds
from rollbeam.acting.distributions import LOG_SQRT_2PI
from rollbeam.acting.space_leaves import flat, integer_range, is_continuous, split, value_counts
from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.spaces import MultiBinary, Space, Text, leaf_spaces
from rollbeam.errors import UsageError

MAX_CHOICES = 100_000
# Has probability 0 in float32, yet keeps 0 * log(0) and every gradient finite.
MASKED_LOGIT = -1e9


@dataclass(frozen=True)
class Factor:
    """An independent part of the action: one choice, or all the bits or all the numbers of one leaf."""

    kind: Literal["choice", "bits", "gaussian"]
    parameters: slice
    elements: slice


class ActionLayout:
    def __init__(self, space: Space) -> None:
        self.space = space
        self.factors: list[Factor] = []
        self.width = self._elements = 0
        starts, closed = [], []
        for _, leaf in leaf_spaces(space):
            if isinstance(leaf, Text) or (not is_continuous(leaf) and sum(value_counts(leaf)) > MAX_CHOICES):
                raise UsageError(
                    f"the actions hold {leaf}, and a network takes numbers and up to {MAX_CHOICES:,} choices",
                    "Encode them in another way.",
                )
            if is_continuous(leaf):
                self._append("gaussian", 2 * leaf.size, leaf.size)
                closed.append(bool(Bounds(leaf).closed.all()))
            elif isinstance(leaf, MultiBinary):
                self._append("bits", leaf.size, leaf.size)
            else:
                for count in value_counts(leaf):
                    self._append("choice", count, 1)
            starts.append(np.zeros(leaf.size) if is_continuous(leaf) else integer_range(leaf)[0])
        self._starts = np.concatenate(starts)
        self.bounds = None if not closed else "rescale" if all(closed) else "clip"
        """How samples reach the environment. Rescaled, a unit Gaussian suits bounds of any size."""

    def _append(self, kind: Literal["choice", "bits", "gaussian"], parameters: int, elements: int) -> None:
        own = slice(self.width, self.width + parameters), slice(self._elements, self._elements + elements)
        self.factors.append(Factor(kind, *own))
        self.width, self._elements = own[0].stop, own[1].stop

    @property
    def is_log_std(self) -> Array:
        marks = np.zeros(self.width, bool)
        for factor in self.factors:
            if factor.kind == "gaussian":
                marks[(factor.parameters.start + factor.parameters.stop) // 2 : factor.parameters.stop] = True
        return marks

    def flatten(self, samples: Nest) -> Tensor:
        """`[rows, elements]`, with each choice counted from 0."""
        joined = np.concatenate([flat(np.asarray(leaf)) for leaf in split(samples, self.space)], axis=1)
        return torch.from_numpy((joined - self._starts).astype(np.float32))


class ActionDistribution:
    """One distribution per row. `masked` marks the logits of choices that are not allowed."""

    def __init__(self, layout: ActionLayout, parameters: Tensor, masked: Tensor | None = None) -> None:
        self._factors = layout.factors
        if masked is not None:
            parameters = parameters.masked_fill(masked, MASKED_LOGIT)
        self._parts = []
        for factor in self._factors:
            part = parameters[:, factor.parameters]
            if factor.kind == "bits":  # Each bit is a choice between two.
                part = torch.stack([functional.logsigmoid(-part), functional.logsigmoid(part)], dim=2)
            self._parts.append(part.log_softmax(dim=1)[:, None] if factor.kind == "choice" else part)

    def log_prob(self, samples: Tensor) -> Tensor:
        terms = []
        for factor, part in zip(self._factors, self._parts, strict=True):
            own = samples[:, factor.elements]
            if factor.kind == "gaussian":
                mean, log_std = part.chunk(2, dim=1)
                terms.append(-0.5 * ((own - mean) / log_std.exp()).square() - log_std - LOG_SQRT_2PI)
            else:
                terms.append(part.gather(2, own.long()[..., None])[..., 0])
        return _total(terms)

    def entropy(self) -> Tensor:
        return _total(
            [
                part.chunk(2, dim=1)[1] + (0.5 + LOG_SQRT_2PI)
                if factor.kind == "gaussian"
                else -(part.exp() * part).sum(dim=2)
                for factor, part in zip(self._factors, self._parts, strict=True)
            ]
        )

    def kl(self, other: "ActionDistribution") -> Tensor:
        """KL(self || other)."""
        terms = []
        for factor, ours, theirs in zip(self._factors, self._parts, other._parts, strict=True):
            if factor.kind == "gaussian":
                (mean, log_std), (their_mean, their_log_std) = ours.chunk(2, dim=1), theirs.chunk(2, dim=1)
                spread = ((2 * log_std).exp() + (mean - their_mean).square()) / (2 * their_log_std).exp()
                terms.append(their_log_std - log_std + 0.5 * spread - 0.5)
            else:
                terms.append((ours.exp() * (ours - theirs)).sum(dim=2))
        return _total(terms)


def _total(terms: list[Tensor]) -> Tensor:
    return (terms[0] if len(terms) == 1 else torch.cat(terms, dim=1)).sum(dim=1)
