"""The logging policy as a network, stopped when it no longer improves on held-out episodes."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollbeam.acting.policies.torch_modules import inference
from rollbeam.acting.space_leaves import is_continuous
from rollbeam.episodes.nests import Array
from rollbeam.episodes.spaces import Space
from rollbeam.errors import DataError
from rollbeam.evaluation.models.optimisation import batch_rows, minibatches, reproducibly, slices
from rollbeam.evaluation.models.records import BehaviourRecords, behaviour_records, observations
from rollbeam.evaluation.models.reservoir import Reservoir
from rollbeam.evaluation.models.steps import FOLDS, TransitionBatch
from rollbeam.evaluation.models.target_actions import nested, tensors_of
from rollbeam.learning.features import Features
from rollbeam.learning.networks import ActionDistribution, ActionLayout, Encoder, TargetNetwork, descend, mlp
from rollbeam.learning.settings import Schedule

_HIDDEN, _LEARNING_RATE = 64, 3e-3
_MOST_UPDATES, _ROUND, _PATIENCE = 4000, 25, 10
_AVERAGING = 0.3  # Of the weights, five times a round. It removes most of the noise of the last steps.
_CHECKED_ROWS = 8192
_LOG_STD_RANGE = -7.0, 3.0  # Beside the spread of all logged actions.


class _Clone(nn.Module):
    def __init__(self, observed: Space, taken: Space, sample: Array) -> None:
        super().__init__()
        self.encoder, self._layout = Encoder(Features(observed)), ActionLayout(taken)
        self.layers = mlp(self.encoder.width + 1, _HIDDEN, self._layout.width, 0.01, nn.SiLU)
        found = tensors_of(taken)
        continuous = np.repeat([is_continuous(leaf) for leaf in found], [leaf.size for leaf in found])
        self._shift, self._scale = np.zeros(len(continuous)), np.ones(len(continuous))
        spread = sample["action"].std(axis=0)
        self._shift[continuous] = sample["action"].mean(axis=0)[continuous]
        self._scale[continuous] = np.where(spread > 0, spread, 1.0)[continuous]
        for rows in slices(len(sample), self.encoder.features):
            self.encoder.observe(
                self.encoder.features.of(observations(sample[rows], "obs", observed)).vectors
            )
        self._is_log_std = torch.from_numpy(self._layout.is_log_std)

    def forward(self, records: Array) -> Tensor:
        features, layout = self.encoder.features, self._layout
        encoded = self.encoder(features.of(observations(records, "obs", features.space)))
        # Logs can mix episodes with and without raw actions, which are different variables.
        has_raw = torch.from_numpy(records["has_raw"].astype(np.float32))[:, None]
        outputs = self.layers(torch.cat([encoded, has_raw], dim=1))
        outputs = torch.where(self._is_log_std, outputs.clamp(*_LOG_STD_RANGE), outputs)
        samples = layout.flatten(nested((records["action"] - self._shift) / self._scale, layout.space))
        return ActionDistribution(layout, outputs).log_prob(samples) - float(np.log(self._scale).sum())

    @inference()
    def logp(self, records: Array) -> Array:
        parts = [self(records[rows]).numpy() for rows in slices(len(records), self.encoder.features)]
        return np.concatenate([np.zeros(0), *parts])


def _first(spool: Reservoir, count: int, keep: Callable[[Array], Array]) -> Array:
    found = np.zeros(0, spool.dtype)
    for chunk in spool.chunks():
        found = np.concatenate(
            [found, chunk[np.flatnonzero(keep(chunk))[: count - len(found)]]], dtype=spool.dtype
        )
        if len(found) == count:
            break
    return found


def _trains(records: Array) -> Array:
    return np.asarray(~records["held_out"])


class ClonedBehaviour:
    def __init__(self, records: BehaviourRecords, seed: int, advance: Callable[[float], None]) -> None:
        self._spec, self._dtype = records.spec, records.dtype
        self._checked = _CHECKED_ROWS // (16 if Features(records.spec.observation).images else 1)
        self._clones = []
        for fold in FOLDS:
            with reproducibly(seed + fold):
                self._clones.append(self._fit(records, records.spools[fold], seed))
            advance((fold + 1) / len(FOLDS))
        others = [
            _first(spool, 4 * self._checked, lambda chunk: np.ones(len(chunk))) for spool in records.spools
        ]
        means = [clone.logp(rows).mean() for clone, rows in zip(reversed(self._clones), others, strict=True)]
        nll = -float(np.average(means, weights=[len(spool) for spool in records.spools]))
        self.report: dict[str, Any] = {"kind": "neural", "nll": nll if math.isfinite(nll) else None}

    def _fit(self, records: BehaviourRecords, spool: Reservoir, seed: int) -> _Clone:
        sample = _first(spool, self._checked, _trains)
        held_out = _first(spool, self._checked, lambda chunk: chunk["held_out"])
        if not len(sample) or not len(held_out):
            raise DataError(
                "there are too few episodes to fit the logging policy and check it on others",
                "Log 50 or more, or log action_logp.",
            )
        clone = _Clone(records.observed.completed(), records.taken.completed(), sample)
        average = TargetNetwork(clone, _AVERAGING)
        best, best_logp, stale = TargetNetwork(average.network), clone.logp(held_out).mean(), 0
        features = clone.encoder.features
        rate = _LEARNING_RATE / (4 if features.images else 1)
        schedule = Schedule(((0, rate), (_MOST_UPDATES, rate / 10)))
        optimiser = torch.optim.Adam(clone.parameters(), fused=True)
        batches = minibatches(spool, batch_rows(features), seed, _trains)
        for update, batch in enumerate(itertools.islice(batches, _MOST_UPDATES), 1):
            descend(optimiser, -clone(batch).mean(), schedule.at(update), 1.0)
            if update % (_ROUND // 5) == 0:
                average.update()
            if update % _ROUND == 0:
                logp, stale = average.network.logp(held_out).mean(), stale + 1
                if logp > best_logp + 1e-4:
                    best.synchronise()
                    best_logp, stale = logp, 0
                if stale == _PATIENCE:
                    break
        return best.network

    def logp(self, steps: TransitionBatch) -> Array:
        logp = np.empty(len(steps.t))
        for fold, clone in zip(reversed(FOLDS), self._clones, strict=True):
            rows = np.flatnonzero(steps.folds == fold)
            logp[rows] = clone.logp(behaviour_records(steps, self._spec, self._dtype, rows))
        return logp
