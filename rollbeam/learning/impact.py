"""IMPACT's update (Luo et al. 2020, arXiv:1912.00167), with its batches and V-trace targets."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollbeam.episodes.batch import Ending, Episodes, spans
from rollbeam.episodes.nests import Array, map_nest
from rollbeam.episodes.schema import Spec
from rollbeam.errors import DataError
from rollbeam.learning.features import Features, Inputs
from rollbeam.learning.networks import (
    ActionDistribution,
    ActionLayout,
    ActorCritic,
    Sequences,
    TargetNetwork,
    descend,
)
from rollbeam.learning.onnx_export import OnnxTemplate
from rollbeam.learning.settings import AdaptiveKl, Settings

# By torch's name for each part of Adam's state, its name in a checkpoint.
_ADAM_STATE = {"exp_avg": "mean", "exp_avg_sq": "square", "step": "count"}
_LOG_WORKER_CLIP = math.log(2)


def next_values(values: Array, bootstrap: Array, offsets: Array, terminated: Array) -> Array:
    """Per row, the value of its `new_obs`.

    `bootstrap` and `terminated` are per piece. A piece that was truncated, or cut at a fragment's end, goes
    on from its bootstrap value. One that terminated has nothing to come.
    """
    following = np.empty_like(values)
    following[:-1] = values[1:]
    following[offsets[1:] - 1] = np.where(terminated, 0.0, bootstrap)
    return following


def backward_sums(terms: Array, decays: Array, offsets: Array) -> Array:
    """`x[t] = terms[t] + decays[t] * x[t + 1]` within each piece, in log2(longest piece) array steps."""
    sums, decays = np.array(terms, np.float64), np.array(decays, np.float64)
    decays[offsets[1:] - 1] = 0.0
    reach, longest = 1, np.diff(offsets).max()
    while reach < longest:
        sums[:-reach] += decays[:-reach] * sums[reach:]
        decays[:-reach] *= decays[reach:].copy()
        reach *= 2
    return sums


def vtrace_advantages(
    log_ratios: Array, rewards: Array, v_t: Array, v_tp1: Array, offsets: Array, gamma: float, lambda_: float
) -> Array:
    """The V-trace target minus `v_t` (Espeholt et al. 2018), with both kinds of ratio cut at 1.

    `log_ratios` are of the policy whose value is wanted over the policy that acted.
    """
    ratios = np.exp(np.minimum(log_ratios, 0.0))
    return backward_sums(ratios * (rewards + gamma * v_tp1 - v_t), gamma * lambda_ * ratios, offsets)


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


def surrogate(
    logp: Tensor, worker_logp: Tensor, target_logp: Tensor, advantages: Tensor, clip: float
) -> Tensor:
    """Per step, PPO's clipped objective on the ratio `min(worker / target, 2) * policy / worker`."""
    ratio = ((worker_logp - target_logp).clamp(max=_LOG_WORKER_CLIP) + logp - worker_logp).exp()
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


class Weights(NamedTuple):
    updates: int
    arrays: dict[str, Array]


class Learner:
    """The networks and their update. One thread calls `update`. Any thread may call `model`."""

    def __init__(self, spec: Spec, settings: Settings, seed: int) -> None:
        self.settings, self.features, self.actions = (
            settings,
            Features(spec.observation),
            ActionLayout(spec.action),
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.network = ActorCritic(self.features, self.actions, settings.hidden, lstm=settings.lstm)
        self.target = TargetNetwork(self.network, settings.tau)
        self.optimiser = torch.optim.Adam(self.network.parameters(), fused=True)
        self.kl = AdaptiveKl(settings.kl_coeff, settings.kl_target)
        self.updates = self.non_finite_gradients = 0
        self._onnx = OnnxTemplate(self.network, self.actions)
        # Views of the weights, which are only ever changed in place.
        self._arrays = {name: tensor.numpy() for name, tensor in self.network.state_dict().items()}
        self._publish()

    def update(self, batch: Fragment, timestep: int) -> dict[str, float]:
        """One gradient step. `timestep` is the number of steps played so far."""
        settings, network, steps = self.settings, self.network, batch.steps
        if batch.is_new:
            network.encoder.observe(batch.inputs.vectors[:steps])
            batch.is_new = False
        with torch.no_grad():
            slow = self.target.network
            target = self._distribution(slow, slow(batch.inputs, batch.sequences), batch)
            target_logp = target.log_prob(batch.samples)
        hidden = network(batch.inputs, batch.sequences)
        policy, values = self._distribution(network, hidden, batch), network.value(hidden)[:, 0]

        v_t, bootstrap = np.split(values.detach().numpy().astype(np.float64), [steps])
        v_tp1 = next_values(v_t, bootstrap, batch.offsets, batch.terminated)
        log_ratios = (target_logp - batch.worker_logp).numpy()
        advantages = vtrace_advantages(
            log_ratios, batch.rewards, v_t, v_tp1, batch.offsets, settings.gamma, settings.trace_lambda
        )
        returns = v_t + advantages
        standard = torch.from_numpy((advantages - advantages.mean()) / (advantages.std() + 1e-8)).float()

        logp = policy.log_prob(batch.samples)
        policy_loss = -surrogate(logp, batch.worker_logp, target_logp, standard, settings.clip).mean()
        value_loss = network.value.loss(values[:steps], torch.from_numpy(returns).float())
        entropy, kl = policy.entropy().mean(), target.kl(policy).mean()
        entropy_coeff = settings.entropy_coeff.at(timestep)
        loss = (
            policy_loss + settings.vf_coeff * value_loss - entropy_coeff * entropy + self.kl.coefficient * kl
        )
        grad_norm = descend(self.optimiser, loss, settings.lr.at(timestep), settings.grad_clip)

        if math.isfinite(grad_norm):
            network.value.observe(returns, advantages)
        else:
            self.non_finite_gradients += 1
        metrics = {
            "policy_loss": policy_loss.item(),
            "value_loss": value_loss.item(),
            "entropy": entropy.item(),
            "kl": kl.item(),
            "kl_coeff": self.kl.coefficient,
            "entropy_coeff": entropy_coeff,
            "lr": settings.lr.at(timestep),
            "grad_norm": grad_norm,
            "staleness": self.updates - batch.weights_seq_no,
        }
        self.updates += 1
        if self.updates % settings.target_every == 0:
            self.kl.update(metrics["kl"])
            self.target.update()
        self._publish()
        return metrics

    def model(self) -> bytes:
        """The policy after the last whole update, as an ONNX file."""
        weights = self._published
        return self._onnx.model(weights.arrays, weights.updates)

    def arrays(self) -> dict[str, Array]:
        """All that `restore` needs."""
        updates, weights = self._published
        return {
            **{f"network/{name}": array for name, array in weights.items()},
            **{
                f"optimiser/{name}.{position}": state[key].numpy().copy()
                for position, state in self.optimiser.state_dict()["state"].items()
                for key, name in _ADAM_STATE.items()
            },
            "optimiser/non_finite_gradients": np.array(self.non_finite_gradients),
            "updates": np.array(updates),
            "kl_coeff": np.array(self.kl.coefficient),
        }

    def restore(self, arrays: Mapping[str, Array]) -> None:
        def under(prefix: str) -> dict[str, Array]:
            return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}

        self.network.load_state_dict({name: torch.from_numpy(a) for name, a in under("network/").items()})
        saved, adam = under("optimiser/"), self.optimiser.state_dict()
        for position in adam["param_groups"][0]["params"]:
            if f"count.{position}" in saved:  # Adam has no state before its first step.
                parts = {key: saved[f"{name}.{position}"] for key, name in _ADAM_STATE.items()}
                adam["state"][position] = {key: torch.tensor(part) for key, part in parts.items()}
        self.optimiser.load_state_dict(adam)
        self.non_finite_gradients = int(saved["non_finite_gradients"])
        self.updates, self.kl.coefficient = int(arrays["updates"]), float(arrays["kl_coeff"])
        self.target.synchronise()
        self._publish()

    def _distribution(self, network: ActorCritic, hidden: Tensor, batch: Fragment) -> ActionDistribution:
        return ActionDistribution(self.actions, network.policy(hidden[: batch.steps]), batch.masked)

    def _publish(self) -> None:
        self._published = Weights(self.updates, {name: array.copy() for name, array in self._arrays.items()})
