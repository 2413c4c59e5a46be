"""IMPACT's update (Luo et al. 2020, arXiv:1912.00167). docs/training.md lists where it departs."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollbeam.episodes.nests import Array
from rollbeam.episodes.spec import Spec
from rollbeam.learning.actions import ActionDistribution, ActionLayout
from rollbeam.learning.features import Features
from rollbeam.learning.fragments import Fragment
from rollbeam.learning.networks import ActorCritic
from rollbeam.learning.onnx_export import OnnxTemplate
from rollbeam.learning.optimiser import descend
from rollbeam.learning.schedules import AdaptiveKl
from rollbeam.learning.settings import Settings
from rollbeam.learning.target_network import TargetNetwork
from rollbeam.learning.vtrace import next_values, vtrace_advantages

# By torch's name for each part of Adam's state, its name in a checkpoint.
_ADAM_STATE = {"exp_avg": "mean", "exp_avg_sq": "square", "step": "count"}


_LOG_WORKER_CLIP = math.log(2)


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
