"""Adam with a scheduled learning rate and gradients clipped by their global norm."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from rollbeam.episodes.nests import Array
from rollbeam.learning.schedules import Schedule


def clip_gradients(gradients: list[Tensor], max_norm: float) -> float:
    """Scale in place to a joint norm of at most `max_norm`, or to zero if it is not finite.

    Returns the norm that they had.
    """
    norm = float(torch.nn.utils.get_total_norm(gradients))
    if not math.isfinite(norm):
        for gradient in gradients:
            gradient.zero_()
    elif norm > max_norm:
        for gradient in gradients:
            gradient.mul_(max_norm / norm)
    return norm


class Adam:
    """It calls torch's function, since the class imports torch's compiler, which takes seconds."""

    def __init__(self, parameters: list[Tensor], betas: tuple[float, float], eps: float) -> None:
        self._betas, self._eps = betas, eps
        self.means, self.squares = ([torch.zeros_like(each) for each in parameters] for _ in range(2))
        self.counts = [torch.zeros(()) for _ in parameters]

    @torch.no_grad()
    def step(self, parameters: list[Tensor], gradients: list[Tensor], lr: float) -> None:
        adam(
            *(parameters, gradients, self.means, self.squares, [], self.counts),
            fused=True,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=lr,
            weight_decay=0.0,
            eps=self._eps,
            maximize=False,
        )


class Optimiser:
    def __init__(self, parameters: Iterable[Tensor], lr: Schedule, max_norm: float) -> None:
        self.non_finite_gradients = 0
        self._parameters, self._lr, self._max_norm = list(parameters), lr, max_norm
        self._adam = Adam(self._parameters, (0.9, 0.999), 1e-8)

    def step(self, loss: Tensor, timestep: float) -> float:
        """Descend on `loss`, and return the gradient's norm. A non-finite one is only counted."""
        found = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        gradients = [gradient.contiguous() for gradient in found]
        norm = clip_gradients(gradients, self._max_norm)
        if not math.isfinite(norm):
            self.non_finite_gradients += 1
            return norm
        self._adam.step(self._parameters, gradients, self._lr.at(timestep))
        return norm

    def arrays(self) -> dict[str, Array]:
        return {name: tensor.numpy().copy() for name, tensor in self._tensors().items()} | {
            "non_finite_gradients": np.array(self.non_finite_gradients)
        }

    def restore(self, arrays: Mapping[str, Array]) -> None:
        for name, tensor in self._tensors().items():
            tensor.copy_(torch.from_numpy(arrays[name]).reshape(tensor.shape))
        self.non_finite_gradients = int(arrays["non_finite_gradients"])

    def _tensors(self) -> dict[str, Tensor]:
        state = {"mean": self._adam.means, "square": self._adam.squares, "count": self._adam.counts}
        return {
            f"{kind}.{position}": tensor
            for kind, tensors in state.items()
            for position, tensor in enumerate(tensors)
        }
