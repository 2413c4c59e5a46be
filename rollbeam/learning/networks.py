"""The torch parts of the learner and the fitted models: action distributions, networks and gradient steps."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rollbeam.acting.policies.distributions import LOG_SQRT_2PI, Bounds
from rollbeam.acting.space_leaves import flat, integer_range, is_continuous, split, value_counts
from rollbeam.episodes.nests import Array, Nest
from rollbeam.episodes.spaces import MultiBinary, Space, Text, leaf_spaces
from rollbeam.errors import UsageError
from rollbeam.learning.features import Features, InputLeaf, Inputs

MAX_CHOICES = 100_000
# Has probability 0 in float32, yet keeps 0 * log(0) and every gradient finite.
MASKED_LOGIT = -1e9
_STANDARD_DEVIATIONS_KEPT = 10.0
_IMAGE_FEATURES = 256
_SMALLEST_INPUT_SCALE, _SMALLEST_VALUE_SCALE = 1e-4, 1e-2
_VALUE_STATISTICS_RATE = 0.01
Network = TypeVar("Network", bound=nn.Module)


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


class TargetNetwork(Generic[Network]):
    """A copy of a network that follows it slowly.

    `network` starts equal to `source`. Buffers, such as running statistics, move as weights do.
    """

    def __init__(self, source: Network, tau: float = 1.0) -> None:
        self._source, self._tau = source, tau
        self.network = copy.deepcopy(source).requires_grad_(False)

    def update(self) -> None:
        """Move a fraction tau of the way to the source."""
        if self._tau == 1:
            self.synchronise()
            return
        pairs = zip(self.network.state_dict().values(), self._source.state_dict().values(), strict=True)
        with torch.no_grad():
            for ours, theirs in pairs:
                ours.lerp_(theirs, self._tau) if ours.is_floating_point() else ours.copy_(theirs)

    def synchronise(self) -> None:
        self.network.load_state_dict(self._source.state_dict())


def descend(optimiser: torch.optim.Optimizer, loss: Tensor, lr: float, max_norm: float) -> float:
    """Take a step on `loss`, and return the gradient's norm. If that is not finite, nothing changes."""
    (group,) = optimiser.param_groups
    norm = clipped_gradients(loss, group["params"], max_norm)
    if math.isfinite(norm):
        group["lr"] = lr
        optimiser.step()
    return norm


def clipped_gradients(loss: Tensor, parameters: list[Tensor], max_norm: float) -> float:
    """Set each parameter's `grad`, and return the norm that they had before clipping."""
    for parameter, gradient in zip(
        parameters, torch.autograd.grad(loss, parameters, materialize_grads=True), strict=True
    ):
        parameter.grad = gradient.contiguous()
    return float(torch.nn.utils.clip_grad_norm_(parameters, max_norm))
