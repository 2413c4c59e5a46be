"""Fitted Q evaluation with a network (Le, Voloshin and Yue 2019, arXiv:1903.08738)."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollbeam.acting.foreign.torch_runtime import inference
from rollbeam.acting.policy import Policy
from rollbeam.episodes.nests import Array, map_nest
from rollbeam.evaluation.models.checks import FoldFit, value_report
from rollbeam.evaluation.models.choices import ChoiceForm, received_actions
from rollbeam.evaluation.models.clock import Clock
from rollbeam.evaluation.models.minibatches import batch_rows, minibatches, reproducibly, slices
from rollbeam.evaluation.models.options import FitOptions, ModelValues
from rollbeam.evaluation.models.q_network import QNetwork, States
from rollbeam.evaluation.models.records import finite_observations, observations
from rollbeam.evaluation.models.soap import Soap
from rollbeam.evaluation.models.steps import FOLDS, Timeline, TransitionBatch, step_keys
from rollbeam.evaluation.models.value_records import ValueRecords
from rollbeam.learning.schedules import Schedule
from rollbeam.learning.target_network import TargetNetwork

_UPDATES_PER_STEP, _FEWEST_UPDATES, _MOST_UPDATES = 40, 1500, 20_000  # For each step of the horizon.
_LEARNING_RATE = Schedule(((0, 8e-4), (0.02, 8e-3), (0.4, 8e-3), (1, 1.6e-4)))  # By the share done.
_LARGEST_GRADIENT = 1.0
_BLOCK = 4  # Minibatches whose targets are computed together.
# A target carries rewards one step back. Yet one that is replaced every update or two fits much worse.
_TARGETS_PER_STEP, _MOST_BLOCKS_PER_TARGET = 4, 8
_SCORING_DRAWS = 8
_CHECKED_ROWS = 16_384


class _Fit:
    """One fold's network, and how it is trained and checked. It gives values in multiples of `unit`."""

    def __init__(self, records: ValueRecords, fold: int, clock: Clock) -> None:
        self._spool, self._space = records.spools[fold], records.spec.observation
        self._policies, self._clock = len(records.policies), clock
        spaces = records.observed.completed(), records.taken.completed()
        self.network = QNetwork(*spaces, records.form, self._policies, clock)
        self._features, nothing = self.network.encoder.features, np.zeros(0, records.dtype)
        self._starts = next(records.starts[fold].chunks(), nothing)
        checked = _CHECKED_ROWS // (16 if self._features.images else 1)
        self._sample = next(self._spool.chunks(), nothing)[:checked].copy()
        rewards = np.concatenate([np.zeros(1), *(chunk["reward"].copy() for chunk in self._spool.chunks())])
        self._lowest, self._highest = rewards.min(), rewards.max()
        usual = abs(rewards.mean()) * max(clock.horizon / 3, 1) + rewards.std() * math.sqrt(clock.horizon) / 2
        self.unit = float(usual) or 1.0
        for part in self._parts(self._sample):
            self.network.observe(observations(part, "obs", self._space), part["memory"], part["action"])

    def run(self, updates: int, seed: int, advance: Callable[[float], None]) -> list[FoldFit]:
        if not len(self._sample) or not len(self._starts):
            return [FoldFit(math.nan, math.nan)] * self._policies
        network, target = self.network, TargetNetwork(self.network)
        optimiser = Soap(network.rates(), _LEARNING_RATE, _LARGEST_GRADIENT)
        size, count, history = batch_rows(self._features), -(-updates // _BLOCK), []
        period = int(np.clip(count // (_TARGETS_PER_STEP * self._clock.horizon), 1, _MOST_BLOCKS_PER_TARGET))
        for number, block in zip(range(count), minibatches(self._spool, _BLOCK * size, seed), strict=False):
            if number % period == 0:
                target.synchronise()
            if number % max(count // 40, 1) == 0:
                history.append(self._start_values())
                advance(number / count)
            targets, states = self._targets(target.network, block), self._states(block)
            for part, update in enumerate(range(number * _BLOCK, min((number + 1) * _BLOCK, updates))):
                rows = slice(part * size, (part + 1) * size)
                q = network(states.take(rows), network.basis(block["action"][rows])[:, None])
                optimiser.step((q - targets[rows]).square().mean(), update / updates)
        return self._checked(np.array([*history, self._start_values()]))

    def _parts(self, records: Array) -> list[Array]:
        return [records[rows] for rows in slices(len(records), self._features)]

    def _states(self, batch: Array) -> States:
        return self.network.states(observations(batch, "obs", self._space), batch["memory"], batch["t"])

    @torch.no_grad()
    def _next_values(self, network: QNetwork, batch: Array) -> Array:
        t = batch["t"] + batch["goes_on"]
        states = network.states(observations(batch, "next", self._space), batch["next_memory"], t)
        return np.asarray(network(states, network.basis.mean(batch["choices"])).numpy())

    def _allowed(self, t: Array) -> tuple[Array, Array]:
        """The least and the most that the logged rewards can add up to from step `t`."""
        left = np.minimum(self._clock.steps_left(t), 1e12)[:, None] / self.unit
        return self._lowest * left, self._highest * left

    def _targets(self, network: QNetwork, batch: Array) -> Tensor:
        onward = np.clip(self._next_values(network, batch), *self._allowed(batch["t"] + 1))
        discounts = self._clock.gamma * batch["goes_on"][:, None]
        return torch.from_numpy(
            (batch["reward"][:, None] / self.unit + discounts * onward).astype(np.float32)
        )

    def _start_values(self) -> Array:
        values = np.concatenate([self._next_values(self.network, part) for part in self._parts(self._starts)])
        return np.asarray(values.mean(axis=0, dtype=np.float64))

    @torch.no_grad()
    def _checked(self, history: Array) -> list[FoldFit]:
        network, parts = self.network, self._parts(self._sample)
        q = torch.cat([network(self._states(p), network.basis(p["action"])[:, None]) for p in parts]).numpy()
        onward = np.concatenate([self._next_values(network, part) for part in parts])
        low, high = self._allowed(np.zeros(1))
        margin = 0.05 * (high - low)
        clipped = ((onward < low - margin) | (onward > high + margin)).mean(axis=0)
        # A mean error in the Bellman equation is repeated at every step, if it is more than chance.
        errors = torch.cat([self._targets(network, part) for part in parts]).numpy() - q
        bias = np.abs(errors.mean(axis=0)) - 3 * errors.std(axis=0) / math.sqrt(len(errors))
        to_come = bias / max(1 - self._clock.gamma * self._sample["goes_on"].mean(), 1e-6)
        quarter = max(len(history) // 4, 1)
        moved = np.abs(history[-quarter:].mean(axis=0) - history[-2 * quarter : -quarter].mean(axis=0))
        sizes = np.sqrt(np.square(q).mean(axis=0))
        numbers = np.stack([history[-1], sizes, np.maximum(moved, to_come)]) * self.unit
        return [FoldFit(*row) for row in np.vstack([numbers, clipped]).T.tolist()]


class NeuralValues:
    """One policy's fitted values, from its head of each fold's network."""

    def __init__(
        self,
        networks: list[tuple[QNetwork, float]],
        head: int,
        form: ChoiceForm,
        seed: int,
        report: dict[str, Any],
    ) -> None:
        self._networks, self._head, self._form, self._seed, self.report = networks, head, form, seed, report

    @inference()
    def values(self, policy: Policy, steps: TransitionBatch) -> ModelValues:
        states, head = steps.states, self._head
        finite_observations(states, policy.observation_space)
        choices = self._form.choices(policy, states, _SCORING_DRAWS, step_keys(states, self._seed))
        actions = np.zeros((states.num_steps, self._form.elements))
        actions[steps.here] = received_actions(policy, steps.episodes)
        q, v, obs, t = np.empty(len(actions)), np.empty(len(actions)), states.obs, states.t
        for fold, (network, unit) in zip(reversed(FOLDS), self._networks, strict=True):
            own = np.flatnonzero(steps.state_folds == fold)
            for part in slices(len(own), network.encoder.features):
                rows = own[part]
                seen = map_nest(lambda leaf, rows=rows: leaf[rows], obs)
                here, heads = network.states(seen, choices.memory[rows], t[rows]), slice(head, head + 1)
                features = torch.stack(
                    [network.basis(actions[rows]), network.basis.mean(choices.actions[rows])], dim=1
                )
                q[rows], v[rows] = network(here, features, heads).numpy().T
            q[own] *= unit
            v[own] *= unit
        return ModelValues(q[steps.here], v[steps.here], steps.next_values(v))


def fit_values(
    records: ValueRecords, timeline: Timeline, options: FitOptions, advance: Callable[[float], None]
) -> list[NeuralValues]:
    """Fit a value model for each of the records' policies."""
    clock = Clock.of(timeline, options.gamma)
    usual = int(np.clip(round(_UPDATES_PER_STEP * clock.horizon, -2), _FEWEST_UPDATES, _MOST_UPDATES))
    updates = options.updates or usual

    def progress(fold: int, share: float) -> None:
        advance((fold + share) / len(FOLDS))

    records.add_choices()
    networks, fits = [], []
    for fold in FOLDS:
        with reproducibly(options.seed + fold):
            fit = _Fit(records, fold, clock)
            fits.append(fit.run(updates, options.seed, functools.partial(progress, fold)))
        networks.append((fit.network.requires_grad_(False), fit.unit))
    remedy = f"Give it more than {updates:,} updates, or lower gamma."
    reports = [value_report("neural", own, timeline.starts, remedy) for own in zip(*fits, strict=True)]
    return [
        NeuralValues(networks, head, records.form, options.seed, report | {"updates": updates})
        for head, report in enumerate(reports)
    ]
