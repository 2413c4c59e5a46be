"""One step of gradient descent, with the gradients clipped by their global norm."""

import math

import torch
from torch import Tensor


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
