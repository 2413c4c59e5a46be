"""Fitted Q evaluation with a network (Le, Voloshin and Yue 2019, arXiv:1903.08738)."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rollbeam.acting.policies.base import Policy
from rollbeam.acting.policies.torch_modules import inference
from rollbeam.episodes.nests import Array, Nest, map_nest
from rollbeam.episodes.spaces import Space
from rollbeam.episodes.spaces import Tensor as Numbers
from rollbeam.evaluation.models.checks import FoldFit, value_report
from rollbeam.evaluation.models.optimisation import Soap, batch_rows, minibatches, reproducibly, slices
from rollbeam.evaluation.models.records import ValueRecords, finite_observations, observations
from rollbeam.evaluation.models.steps import (
    FOLDS,
    FitOptions,
    ModelValues,
    Timeline,
    TransitionBatch,
    step_keys,
)
from rollbeam.evaluation.models.target_actions import ChoiceForm, nested, received_actions
from rollbeam.learning.features import Features, Inputs
from rollbeam.learning.networks import Encoder, TargetNetwork, linear
from rollbeam.learning.settings import Schedule

_HIDDEN = 64
_FIRST_GAIN = 3.0  # Values have sharp ridges, which a nearly linear first layer is slow to find.
_ACTION_WEIGHT = 0.3  # Of an action's features beside the constant: the state matters more.
_ACTION_HIDDEN, _LEARNED_FEATURES, _MOST_PLAIN_FEATURES = 16, 6, 32
_CNN_RATE = 0.1
_UPDATES_PER_STEP, _FEWEST_UPDATES, _MOST_UPDATES = 40, 1500, 20_000  # For each step of the horizon.
_LEARNING_RATE = Schedule(((0, 8e-4), (0.02, 8e-3), (0.4, 8e-3), (1, 1.6e-4)))  # By the share done.
_LARGEST_GRADIENT = 1.0
_BLOCK = 4  # Minibatches whose targets are computed together.
# A target carries rewards one step back. Yet one that is replaced every update or two fits much worse.
_TARGETS_PER_STEP, _MOST_BLOCKS_PER_TARGET = 4, 8
_SCORING_DRAWS = 8
_CHECKED_ROWS = 16_384


@dataclass(frozen=True)
class Clock:
    """The time features of a value network.

    What values need to know of the step. `limit` is None if they do not depend on it.
    """

    gamma: float
    limit: int | None
    is_staggered: bool  # Episodes are also truncated before the limit.
    is_reached: bool  # No logged episode goes on past the limit.
    horizon: float  # About how many steps a value adds up.

    @classmethod
    def of(cls, timeline: Timeline, gamma: float) -> "Clock":
        last, piled_up = timeline.longest - 1, timeline.piles_up
        is_reached = piled_up or timeline.cut_chances().get(last) == 1
        is_staggered = any(t < last for t in timeline.cut) or (bool(timeline.cut) and not is_reached)
        clock = cls(gamma, last + 1 if piled_up or timeline.cut else None, is_staggered, is_reached, 0.0)
        # A policy may last some times longer than the logged ones did.
        lasts = 3 * timeline.steps / max(timeline.terminal.total() + timeline.cut.total(), 1)
        return replace(clock, horizon=min(float(clock.steps_left(np.zeros(1))[0]), lasts))

    def steps_left(self, t: Array) -> Array:
        """The discounted number of steps that can still come."""
        if self.limit is None or not self.is_reached:
            return np.full(len(t), np.inf if self.gamma == 1 else 1 / (1 - self.gamma))
        left = np.maximum(self.limit - t, 1).astype(np.float64)
        return np.asarray(left if self.gamma == 1 else (1 - self.gamma**left) / (1 - self.gamma))

    def share_left(self, t: Array) -> Array:
        if not self.is_reached:
            return np.ones(len(t), np.float32)
        return np.asarray(self.steps_left(t) / self.steps_left(np.zeros(1)), np.float32)

    def inputs(self, t: Array) -> Array:
        elapsed = 2 * t / self.limit - 1 if self.limit and self.is_staggered else np.zeros(len(t))
        return np.asarray(np.stack([2 * self.share_left(t) - 1, elapsed], axis=1), np.float32)


class _ListedBasis(nn.Module):
    """A feature for each action."""

    def __init__(self, listed: Array) -> None:
        super().__init__()
        self._listed, self.width = listed, len(listed)

    def observe(self, actions: Array) -> None:
        """It needs no statistics."""

    def forward(self, actions: Array) -> Tensor:
        return self.mean((actions[:, None] == self._listed).all(axis=2))

    def mean(self, probs: Array) -> Tensor:
        return 1.5 * (torch.from_numpy(probs.astype(np.float32)) - 1 / self.width)


class _SampledBasis(nn.Module):
    """The action's standardised numbers and their squares, then learned features for all other shapes."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.encoder = Encoder(Features(space, "action"))
        inputs = self.encoder.width
        self._plain = inputs if inputs <= _MOST_PLAIN_FEATURES else 0
        learned = _LEARNED_FEATURES if self._plain else 2 * _MOST_PLAIN_FEATURES
        hidden = max(_ACTION_HIDDEN, 2 * learned, 4 * self._plain)
        self.layers = nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), linear(hidden, learned, 0.5))
        self.width = 2 * self._plain + learned

    def _inputs(self, actions: Array) -> Inputs:
        return self.encoder.features.of(nested(actions, self.encoder.features.space))

    def observe(self, actions: Array) -> None:
        self.encoder.observe(self._inputs(actions).vectors)

    def forward(self, actions: Array) -> Tensor:
        encoded = self.encoder(self._inputs(actions))
        plain = encoded[:, : self._plain]
        return torch.cat([plain, (plain.square() - 1) / 2, self.layers(encoded)], dim=1)

    def mean(self, samples: Array) -> Tensor:
        features: Tensor = self(samples.reshape(-1, samples.shape[-1]))
        return features.view(*samples.shape[:-1], -1).mean(dim=-2)


class States(NamedTuple):
    observed: Inputs
    memory: Array
    time: Tensor
    share_left: Tensor

    def take(self, rows: slice) -> "States":
        return States(self.observed.take(rows), self.memory[rows], self.time[rows], self.share_left[rows])


class QNetwork(nn.Module):
    """A Q network with a head for each policy.

    For each policy, the state gives a constant and a weight for each feature of the action.

    So the mean over a policy takes one pass. Outputs are scaled by the share of the time that is left.
    """

    def __init__(self, observed: Space, taken: Space, form: ChoiceForm, policies: int, clock: Clock) -> None:
        super().__init__()
        self._clock, self._policies = clock, policies
        self.encoder = Encoder(Features(observed))
        self.memory = Encoder(Features(Numbers("float32", (form.memory,)))) if form.memory else None
        self.basis = _ListedBasis(np.array(form.listed)) if form.listed else _SampledBasis(taken)
        first = nn.Linear(self.encoder.width + form.memory + 2, _HIDDEN)
        nn.init.normal_(first.weight, 0, _FIRST_GAIN / math.sqrt(first.in_features))
        nn.init.normal_(first.bias, 0, _FIRST_GAIN / math.sqrt(first.in_features))
        self.layers = nn.Sequential(
            *(first, nn.SiLU(), linear(_HIDDEN, _HIDDEN), nn.SiLU(), linear(_HIDDEN, _HIDDEN), nn.SiLU()),
            linear(_HIDDEN, policies * (1 + self.basis.width), 0.0),
        )

    def rates(self) -> list[tuple[Tensor, float]]:
        """Each parameter with a factor for its learning rate."""
        return [(p, _CNN_RATE if ".cnns." in name else 1.0) for name, p in self.named_parameters()]

    def observe(self, obs: Nest, memory: Array, actions: Array) -> None:
        """Add rows to the statistics that standardise the inputs."""
        self.encoder.observe(self.encoder.features.of(obs).vectors)
        self.basis.observe(actions)
        if self.memory is not None:
            self.memory.observe(memory)

    def states(self, obs: Nest, memory: Array, t: Array) -> States:
        time, share = torch.from_numpy(self._clock.inputs(t)), torch.from_numpy(self._clock.share_left(t))
        return States(self.encoder.features.of(obs), np.array(memory), time, share[:, None])

    def forward(self, states: States, features: Tensor, heads: slice = slice(None)) -> Tensor:
        """[rows, policies]. `features` is [rows, policies or 1, width], from `basis` or its `mean`."""
        parts = [self.encoder(states.observed), states.time]
        if self.memory is not None:
            parts.append(self.memory(Inputs(states.memory, ())))
        outputs = self.layers(torch.cat(parts, dim=1)).view(len(features), self._policies, -1)[:, heads]
        weights = nn.functional.pad(_ACTION_WEIGHT * features, (1, 0), value=1.0)
        values: Tensor = (outputs * weights).sum(dim=2)
        return values * states.share_left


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
