"""A slowly moving copy of a network."""

import copy
from typing import Generic, TypeVar

import torch
from torch import nn

Network = TypeVar("Network", bound=nn.Module)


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
