"""The networks of the learner and of the fitted models."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollbeam.episodes.nests import Array
from rollbeam.learning.actions import ActionLayout
from rollbeam.learning.features import Features, InputLeaf, Inputs

_STANDARD_DEVIATIONS_KEPT = 10.0
_IMAGE_FEATURES = 256
_SMALLEST_INPUT_SCALE, _SMALLEST_VALUE_SCALE = 1e-4, 1e-2
_VALUE_STATISTICS_RATE = 0.01


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, hidden: int, outputs: int, gain: float, act: type[nn.Module] = nn.Tanh) -> nn.Sequential:
    """Two hidden layers. `gain` scales the last layer's first weights."""
    return nn.Sequential(
        linear(inputs, hidden), act(), linear(hidden, hidden), act(), linear(hidden, outputs, gain)
    )


def cnn(member: InputLeaf) -> nn.Sequential:
    channels, *sides = member.image_shape or ()
    kernel, stride, padding = (8, 4, 0) if min(sides) >= 48 else (3, 1, 1)
    layers: list[nn.Module] = []
    while not layers or (max(sides) > 10 and min(sides) > 1):
        filters = 32 if layers else 16
        layers += [nn.Conv2d(channels, filters, kernel, stride, padding), nn.ReLU()]
        channels, sides = filters, [(side + 2 * padding - kernel) // stride + 1 for side in sides]
        kernel, stride, padding = 4, 2, 1
    last = linear(channels * math.prod(sides), _IMAGE_FEATURES)
    return nn.Sequential(*layers, nn.Flatten(), last, nn.ReLU())


class Encoder(nn.Module):
    """One vector per observation: numbers standardised by running statistics, and images through a CNN."""

    shift: Tensor
    scale: Tensor
    moments: Tensor

    def __init__(self, features: Features) -> None:
        super().__init__()
        self.features, self.width = features, features.width + _IMAGE_FEATURES * len(features.images)
        self.cnns = nn.ModuleList(map(cnn, features.images))
        self.register_buffer("shift", torch.zeros(features.width))
        self.register_buffer("scale", torch.ones(features.width))
        # Rows: the count, the mean and the sum of squared deviations.
        self.register_buffer("moments", torch.zeros(3, features.width, dtype=torch.float64))
        self._numeric = features.is_numeric.astype(bool)

    def observe(self, vectors: Array) -> None:
        """Add rows to the running statistics."""
        count, mean, squares = self.moments.numpy()
        rows, new_mean = len(vectors), vectors.mean(axis=0, dtype=np.float64)
        gap = new_mean - mean
        squares += ((vectors - new_mean) ** 2).sum(axis=0) + gap**2 * count * rows / (count + rows)
        count += rows
        mean += gap * rows / count
        deviation = np.maximum(np.sqrt(squares / count), _SMALLEST_INPUT_SCALE)
        self.shift.numpy()[self._numeric] = mean[self._numeric]
        self.scale.numpy()[self._numeric] = deviation[self._numeric]

    def forward(self, inputs: Inputs) -> Tensor:
        images = [torch.from_numpy(image.astype(np.float32)) for image in inputs.images]
        return self.encode(torch.from_numpy(inputs.vectors), images)

    def encode(self, vectors: Tensor | None, images: Sequence[Tensor]) -> Tensor:
        """From `Inputs` as float32 tensors."""
        limit, parts = _STANDARD_DEVIATIONS_KEPT, []
        if vectors is not None:
            parts.append(((vectors - self.shift) / self.scale).clamp(-limit, limit))
        for member, layers, image in zip(self.features.images, self.cnns, images, strict=True):
            parts.append(layers(image * member.pixel_scale))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class ValueHead(nn.Module):
    """Values of any size from layers that work near unit size (PopArt, van Hasselt et al. 2016)."""

    shift: Tensor
    scale: Tensor
    moments: Tensor

    def __init__(self, layers: nn.Sequential) -> None:
        super().__init__()
        self.layers = layers
        self.register_buffer("shift", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))
        # Moving averages of 1 (which undoes the start at zero), the targets, and squared targets and errors.
        self.register_buffer("moments", torch.zeros(4, dtype=torch.float64))

    def forward(self, hidden: Tensor) -> Tensor:
        values: Tensor = self.layers(hidden) * self.scale + self.shift
        return values

    def observe(self, targets: Array, errors: Array) -> None:
        """Follow the size of the targets, leaving every output as it is."""
        moments = self.moments.numpy()
        latest = [1.0, targets.mean(), np.square(targets).mean(), np.square(errors).mean()]
        moments += _VALUE_STATISTICS_RATE * (latest - moments)
        shift, square, squared_error = moments[1:] / moments[0]
        # By their spread alone, targets that are all alike would be approached in tiny steps.
        scale = max(math.sqrt(max(square - shift**2, squared_error)), _SMALLEST_VALUE_SCALE)
        last = self.layers[-1]
        assert isinstance(last, nn.Linear)
        with torch.no_grad():
            last.weight.mul_(self.scale / scale)
            last.bias.mul_(self.scale).add_(self.shift - shift).div_(scale)
            self.shift.fill_(shift)
            self.scale.fill_(scale)

    def loss(self, values: Tensor, targets: Tensor) -> Tensor:
        return 0.5 * ((values - targets) / self.scale).square().mean()


class PolicyHead(nn.Module):
    """The layers that give `action_dist_inputs`.

    The log standard deviations are weights of their own, the same in every state.
    """

    order: Tensor

    def __init__(self, inputs: int, hidden: int, actions: ActionLayout) -> None:
        super().__init__()
        shared = actions.is_log_std
        self.layers = mlp(inputs, hidden, int((~shared).sum()), 0.01)
        self._has_spreads = bool(shared.any())
        self.log_std = nn.Parameter(torch.zeros(int(shared.sum())))
        self.register_buffer("order", torch.from_numpy(np.argsort(np.argsort(shared, kind="stable"))))

    def forward(self, hidden: Tensor) -> Tensor:
        outputs: Tensor = self.layers(hidden)
        if not self._has_spreads:
            return outputs
        return torch.cat([outputs, self.log_std.expand(outputs.shape[0], -1)], dim=1).index_select(
            1, self.order
        )


class Sequences(NamedTuple):
    """Where each row lies among sequences that are padded to one length, and the state before each."""

    time: Tensor
    sequence: Tensor
    states: Tensor  # [sequences, 2 * hidden]: h, then c.


class ActorCritic(nn.Module):
    """An encoder, perhaps an LSTM, then separate layers for the policy and the value."""

    def __init__(self, features: Features, actions: ActionLayout, hidden: int, *, lstm: bool) -> None:
        super().__init__()
        self.encoder = Encoder(features)
        width = self.encoder.width
        self.lstm = nn.LSTM(width, hidden) if lstm else None
        if self.lstm is not None:
            with torch.no_grad():
                self.lstm.get_parameter("bias_ih_l0")[hidden : 2 * hidden] += 1  # Start by not forgetting.
            width += hidden
        self.policy = PolicyHead(width, hidden, actions)
        self.value = ValueHead(mlp(width, hidden, 1, 0.0))

    def forward(self, inputs: Inputs, sequences: Sequences | None) -> Tensor:
        """What both heads take, per row: the encoded observation, and with an LSTM its output too."""
        encoded: Tensor = self.encoder(inputs)
        if self.lstm is None or sequences is None:
            return encoded
        time, sequence, states = sequences
        padded = encoded.new_zeros(int(time.max()) + 1, len(states), encoded.shape[1])
        first = tuple(half[None].contiguous() for half in states.chunk(2, dim=1))
        outputs, _ = self.lstm(padded.index_put((time, sequence), encoded), first)
        return torch.cat([encoded, outputs[time, sequence]], dim=1)
