"""The network that gives action values for several policies at once."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.spaces import Space
from rollbeam.episodes.spaces import Tensor as Numbers
from rollbeam.evaluation.models.choices import ChoiceForm, nested
from rollbeam.evaluation.models.clock import Clock
from rollbeam.learning.features import Features, Inputs
from rollbeam.learning.networks import Encoder, linear

_HIDDEN = 64
_FIRST_GAIN = 3.0  # Values have sharp ridges, which a nearly linear first layer is slow to find.
_ACTION_WEIGHT = 0.3  # Of an action's features beside the constant: the state matters more.
_ACTION_HIDDEN, _LEARNED_FEATURES, _MOST_PLAIN_FEATURES = 16, 6, 32
_CNN_RATE = 0.1


class _ListedBasis(nn.Module):
    """A feature for each action."""

    def __init__(self, listed: Array) -> None:
        super().__init__()
        self._listed, self.width = listed, len(listed)

    def observe(self, actions: Array) -> None:
        """It needs no statistics."""

    def forward(self, actions: Array) -> Tensor:
        return self.mean((actions[:, None] == self._listed).all(axis=2))

    def mean(self, probs: Array) -> Tensor:
        return 1.5 * (torch.from_numpy(probs.astype(np.float32)) - 1 / self.width)


class _SampledBasis(nn.Module):
    """The action's standardised numbers and their squares, then learned features for all other shapes."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.encoder = Encoder(Features(space, "action"))
        inputs = self.encoder.width
        self._plain = inputs if inputs <= _MOST_PLAIN_FEATURES else 0
        learned = _LEARNED_FEATURES if self._plain else 2 * _MOST_PLAIN_FEATURES
        hidden = max(_ACTION_HIDDEN, 2 * learned, 4 * self._plain)
        self.layers = nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), linear(hidden, learned, 0.5))
        self.width = 2 * self._plain + learned

    def _inputs(self, actions: Array) -> Inputs:
        return self.encoder.features.of(nested(actions, self.encoder.features.space))

    def observe(self, actions: Array) -> None:
        self.encoder.observe(self._inputs(actions).vectors)

    def forward(self, actions: Array) -> Tensor:
        encoded = self.encoder(self._inputs(actions))
        plain = encoded[:, : self._plain]
        return torch.cat([plain, (plain.square() - 1) / 2, self.layers(encoded)], dim=1)

    def mean(self, samples: Array) -> Tensor:
        features: Tensor = self(samples.reshape(-1, samples.shape[-1]))
        return features.view(*samples.shape[:-1], -1).mean(dim=-2)


class States(NamedTuple):
    observed: Inputs
    memory: Array
    time: Tensor
    share_left: Tensor

    def take(self, rows: slice) -> "States":
        return States(self.observed.take(rows), self.memory[rows], self.time[rows], self.share_left[rows])


class QNetwork(nn.Module):
    """A Q network with a head for each policy.

    For each policy, the state gives a constant and a weight for each feature of the action.

    So the mean over a policy takes one pass. Outputs are scaled by the share of the time that is left.
    """

    def __init__(self, observed: Space, taken: Space, form: ChoiceForm, policies: int, clock: Clock) -> None:
        super().__init__()
        self._clock, self._policies = clock, policies
        self.encoder = Encoder(Features(observed))
        self.memory = Encoder(Features(Numbers("float32", (form.memory,)))) if form.memory else None
        self.basis = _ListedBasis(np.array(form.listed)) if form.listed else _SampledBasis(taken)
        first = nn.Linear(self.encoder.width + form.memory + 2, _HIDDEN)
        nn.init.normal_(first.weight, 0, _FIRST_GAIN / math.sqrt(first.in_features))
        nn.init.normal_(first.bias, 0, _FIRST_GAIN / math.sqrt(first.in_features))
        self.layers = nn.Sequential(
            *(first, nn.SiLU(), linear(_HIDDEN, _HIDDEN), nn.SiLU(), linear(_HIDDEN, _HIDDEN), nn.SiLU()),
            linear(_HIDDEN, policies * (1 + self.basis.width), 0.0),
        )

    def rates(self) -> list[tuple[Tensor, float]]:
        """Each parameter with a factor for its learning rate."""
        return [(p, _CNN_RATE if ".cnns." in name else 1.0) for name, p in self.named_parameters()]

    def observe(self, obs: Nest, memory: Array, actions: Array) -> None:
        """Add rows to the statistics that standardise the inputs."""
        self.encoder.observe(self.encoder.features.of(obs).vectors)
        self.basis.observe(actions)
        if self.memory is not None:
            self.memory.observe(memory)

    def states(self, obs: Nest, memory: Array, t: Array) -> States:
        time, share = torch.from_numpy(self._clock.inputs(t)), torch.from_numpy(self._clock.share_left(t))
        return States(self.encoder.features.of(obs), np.array(memory), time, share[:, None])

    def forward(self, states: States, features: Tensor, heads: slice = slice(None)) -> Tensor:
        """[rows, policies]. `features` is [rows, policies or 1, width], from `basis` or its `mean`."""
        parts = [self.encoder(states.observed), states.time]
        if self.memory is not None:
            parts.append(self.memory(Inputs(states.memory, ())))
        outputs = self.layers(torch.cat(parts, dim=1)).view(len(features), self._policies, -1)[:, heads]
        weights = nn.functional.pad(_ACTION_WEIGHT * features, (1, 0), value=1.0)
        values: Tensor = (outputs * weights).sum(dim=2)
        return values * states.share_left
