"""From the pieces of episodes that one actor plays to batches that the learner trains on."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollbeam.episodes.batch import Ending, Episodes, spans
from rollbeam.episodes.nests import Array, map_nest
from rollbeam.errors import DataError
from rollbeam.learning.actions import ActionLayout
from rollbeam.learning.features import Features, Inputs
from rollbeam.learning.networks import Sequences


@dataclass(eq=False)
class Fragment:
    """One batch of an actor's steps, ready to train on.

    `inputs` has each step's `obs`, and after them all each piece's last `new_obs`, to bootstrap from.
    """

    inputs: Inputs
    sequences: Sequences | None
    samples: Tensor
    masked: Tensor | None
    worker_logp: Tensor
    rewards: Array
    offsets: Array
    terminated: Array
    weights_seq_no: int
    is_new: bool = True

    @property
    def steps(self) -> int:
        return len(self.rewards)


class FragmentReader:
    """Reads one actor's batches in order, and carries each open episode's return and state to the next."""

    def __init__(self, features: Features, actions: ActionLayout) -> None:
        self._features, self._actions = features, actions
        self._returns: dict[str, float] = {}
        self._states: dict[str, Array] = {}

    def finished(self, played: Episodes) -> tuple[Array, Array]:
        """The return and length of each episode that ends in this batch."""
        returns = np.add.reduceat(played.rewards, played.offsets[:-1])
        for piece, name in _named(played, played.first_t > 0):
            returns[piece] += self._returns[name]
        running = played.endings == Ending.OPEN
        self._returns = {name: float(returns[piece]) for piece, name in _named(played, running)}
        return returns[~running], (played.first_t + played.lengths)[~running]

    def fragment(self, played: Episodes) -> Fragment:
        """Raises DataError for a reward or observation that would turn the weights into NaN."""
        lasts = played.offsets[1:] - 1
        seen = map_nest(lambda obs, new: np.concatenate([obs, new[lasts]]), played.obs, played.new_obs)
        with np.errstate(over="ignore"):
            inputs = self._features.of(seen)
        steps = np.arange(played.num_steps)
        _check_finite(played, played.rewards, steps, "reward")
        for values in (inputs.vectors, *inputs.images):
            _check_finite(played, values, np.concatenate([steps, lasts]), "observation")
        masked = np.isneginf(played.column("action_dist_inputs"))
        return Fragment(
            inputs,
            self._sequences(played) if "state_out" in played.columns else None,
            self._actions.flatten(
                played.column("raw_actions" if "raw_actions" in played.columns else "actions")
            ),
            torch.from_numpy(masked) if masked.any() else None,
            torch.from_numpy(played.column("action_logp").astype(np.float32)),
            played.rewards,
            played.offsets,
            played.terminated,
            int(played.column("weights_seq_no")[0]),
        )

    def _sequences(self, played: Episodes) -> Sequences:
        """Each piece starts from the state that the actor had there."""
        after = played.column("state_out")[played.offsets[1:] - 1]
        before, lengths, pieces = np.zeros_like(after), played.lengths, np.arange(len(played))
        for piece, name in _named(played, played.first_t > 0):
            before[piece] = self._states[name]
        self._states = {name: after[piece] for piece, name in _named(played, played.endings == Ending.OPEN)}
        time = np.concatenate([spans(np.zeros_like(lengths), lengths), lengths])
        sequence = np.concatenate([np.repeat(pieces, lengths), pieces])
        return Sequences(*map(torch.from_numpy, (time, sequence, before)))


def _named(played: Episodes, chosen: Array) -> list[tuple[int, str]]:
    pieces = np.flatnonzero(chosen)
    return list(zip(pieces.tolist(), played.id_column.take(pieces).to_pylist(), strict=True))


def _check_finite(played: Episodes, values: Array, rows: Array, what: str) -> None:
    if values.dtype.kind != "f" or np.isfinite(values).all():
        return
    row = rows[np.isfinite(values).reshape(len(values), -1).all(axis=1).argmin()]
    piece = int(np.searchsorted(played.offsets, row, "right")) - 1
    raise DataError(
        f"the {what} has a NaN or an infinity, which nothing can be learnt from",
        "Correct the environment.",
        place=f"episode {played.id_column[piece].as_py()}, step {played.t[row]}",
    )
