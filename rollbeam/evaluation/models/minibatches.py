"""What the fits of both kinds of network share."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import torch

from rollbeam.episodes.nests import Array
from rollbeam.evaluation.models.spool import Reservoir
from rollbeam.learning.features import Features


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
