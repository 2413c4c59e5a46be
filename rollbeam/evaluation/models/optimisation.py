"""Minibatches for fitting networks, and the SOAP optimiser (Vyas et al. 2024).

An action's effect is often a thousandth of a state's value, and plain Adam takes far longer to resolve it.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from rollbeam.episodes.nests import Array
from rollbeam.evaluation.models.reservoir import Reservoir
from rollbeam.learning.features import Features
from rollbeam.learning.networks import clipped_gradients
from rollbeam.learning.settings import Schedule

_MOMENTUM, _MEMORY = 0.9, 0.99
_REFRESH_EVERY = 20
_LONGEST_SIDE = 320  # An eigendecomposition takes the cube of this.


@contextlib.contextmanager
def reproducibly(seed: int) -> Iterator[None]:
    """Run torch so that a fit gives the same numbers every time.

    One thread and a private seed: small networks gain nothing from more, and sums keep their order.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.manual_seed(seed % 2**63)
            yield
    finally:
        torch.set_num_threads(threads)


def batch_rows(features: Features) -> int:
    return 32 if features.images else 256


def slices(rows: int, features: Features) -> Iterator[slice]:
    """Parts small enough to pass through a network at once."""
    size = 64 if features.images else min(max((1 << 21) // features.width, 16), 1024)
    return (slice(start, start + size) for start in range(0, rows, size))


def minibatches(
    spool: Reservoir, size: int, seed: int, keep: Callable[[Array], Array] | None = None
) -> Iterator[Array]:
    """Epoch after epoch, without end. `keep` marks the records to use, and must mark at least one."""
    rng = np.random.default_rng(seed % 2**63)
    while True:
        for chunk in spool.chunks():
            rows = np.arange(len(chunk)) if keep is None else np.flatnonzero(keep(chunk))
            if len(rows):
                opaque = chunk.view((np.void, chunk.dtype.itemsize))  # Many times faster to index.
                order = np.resize(rng.permutation(rows), (-(-len(rows) // size), size))
                yield from (opaque[part].view(chunk.dtype) for part in order)


class _Basis:
    """The directions for one side of a matrix. A long side keeps its own."""

    def __init__(self, size: int) -> None:
        self._scatter = torch.zeros(size, size) if size <= _LONGEST_SIDE else None
        self._vectors = torch.eye(size) if size <= _LONGEST_SIDE else None

    def observe(self, gradient: Tensor) -> None:
        if self._scatter is not None:
            self._scatter.addmm_(gradient, gradient.T, beta=_MEMORY)

    def refresh(self, mean: Tensor, square: Tensor) -> None:
        """Find the directions afresh, and carry Adam's moments over to them in place."""
        if self._scatter is not None and self._vectors is not None and (size := self._scatter.trace()) > 0:
            ridge = 1e-7 * torch.eye(len(self._scatter), dtype=torch.float64)
            vectors = torch.linalg.eigh(self._scatter.double() / size + ridge).eigenvectors.float()
            turn, self._vectors = vectors.T @ self._vectors, vectors
            mean.copy_(turn @ mean)
            square.copy_(turn.square() @ square)

    def into(self, matrix: Tensor) -> Tensor:
        return matrix if self._vectors is None else self._vectors.T @ matrix

    def out_of(self, matrix: Tensor) -> Tensor:
        return matrix if self._vectors is None else self._vectors @ matrix


class Soap:
    """The SOAP optimiser.

    Each parameter comes with a factor for its learning rate. Gradients are clipped by their joint norm.
    """

    def __init__(self, parameters: list[tuple[Tensor, float]], lr: Schedule, max_norm: float) -> None:
        self._parameters, self._factors = [p for p, _ in parameters], [factor for _, factor in parameters]
        self._lr, self._max_norm, self._taken = lr, max_norm, 0
        self._moves = [torch.zeros(p.shape) for p in self._parameters]
        self._adam = torch.optim.Adam(self._moves, betas=(_MOMENTUM, _MEMORY), eps=1e-10, fused=True)
        self._bases = {
            place: (_Basis(p.shape[0]), _Basis(p.shape[1]))
            for place, p in enumerate(self._parameters)
            if p.ndim == 2
        }

    def step(self, loss: Tensor, timestep: float) -> None:
        if not math.isfinite(clipped_gradients(loss, self._parameters, self._max_norm)):
            return
        with torch.no_grad():
            for move, parameter in zip(self._moves, self._parameters, strict=True):
                move.grad, parameter.grad = parameter.grad, None
            for place, (left, right) in self._bases.items():
                move = self._moves[place]
                gradient, state = move.grad, self._adam.state[move]
                assert gradient is not None
                left.observe(gradient)
                right.observe(gradient.T)
                if self._taken % _REFRESH_EVERY == 0:
                    # Adam has no moments before its first step.
                    mean, square = (state.get(key, move.clone()) for key in ("exp_avg", "exp_avg_sq"))
                    left.refresh(mean, square)
                    right.refresh(mean.T, square.T)
                move.grad = left.into(right.into(gradient.T).T).contiguous()
            self._adam.param_groups[0]["lr"] = self._lr.at(timestep)
            self._adam.step()
            for place, (parameter, move) in enumerate(zip(self._parameters, self._moves, strict=True)):
                sides = self._bases.get(place)
                turned = move if sides is None else sides[0].out_of(sides[1].out_of(move.T).T)
                parameter.add_(turned, alpha=self._factors[place])
                move.zero_()
        self._taken += 1
