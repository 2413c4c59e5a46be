"""d3rlpy's FQE of some checkpoints. ground_truth.py runs it in d3rlpy's own environment.

Arguments: the logs as .npz, gamma, the CPU seconds for each checkpoint, then each one's .state.npz.
"""

import json
import sys
import time
from types import SimpleNamespace

import d3rlpy
import numpy as np
import torch
from d3rlpy.dataset import TransitionMiniBatch

BATCH, LEARNING_RATE, TARGET_EVERY, HIDDEN = 256, 1e-3, 4, [64, 64]
START_DRAWS = 16
PENDULUM_TORQUE = 2.0


class Checkpoint:
    """Samples where FQE asks for the best action, so that it values the stochastic policy."""

    def __init__(self, path, shift, scale):
        with np.load(path) as arrays:
            self.weights = {
                name.removeprefix("network/"): torch.from_numpy(arrays[name])
                for name in arrays
                if name.startswith("network/")
            }
        self.shift, self.scale = torch.from_numpy(shift), torch.from_numpy(scale)

    @torch.no_grad()
    def outputs(self, inputs):
        weights, obs = self.weights, inputs[:, :-1] * self.scale + self.shift
        hidden = ((obs - weights["encoder.shift"]) / weights["encoder.scale"]).clamp(-10, 10)
        for layer in (0, 2, 4):
            hidden = hidden.tanh() if layer else hidden
            hidden = (
                hidden @ weights[f"policy.layers.{layer}.weight"].T + weights[f"policy.layers.{layer}.bias"]
            )
        return hidden

    def predict_best_action(self, inputs):
        weights, hidden = self.weights, self.outputs(inputs)
        if not len(weights["policy.log_std"]):
            return torch.multinomial(hidden.softmax(dim=1), 1)[:, 0]
        return PENDULUM_TORQUE * (hidden + weights["policy.log_std"].exp() * torch.randn_like(hidden)).clamp(
            -1, 1
        )


def main(path, gamma, seconds, *checkpoints):
    logs, gamma, seconds = dict(np.load(path)), float(gamma), float(seconds)
    shift, scale, t = logs["obs"].mean(axis=0), logs["obs"].std(axis=0), logs["t"]
    discrete, limit = logs["actions"].dtype.kind == "i", t.max() + 1

    def inputs(obs, t):
        """d3rlpy knows no time limit, so the time that is left is an input and the limit a termination."""
        left = (1 - gamma ** (limit - t)) / (1 - gamma**limit)
        return np.column_stack([(obs - shift) / scale, 2 * left - 1]).astype(np.float32)

    obs, next_obs = inputs(logs["obs"], t), inputs(logs["new_obs"], t + 1)
    unit = np.abs(logs["rewards"]).max() * 10  # It has no adaptive scale for its values.
    actions, rewards, ends = (
        np.asarray(column, np.float32).reshape(len(t), -1)
        for column in (logs["actions"], logs["rewards"] / unit, logs["ends"])
    )
    config = d3rlpy.ope.FQEConfig(
        learning_rate=LEARNING_RATE,
        encoder_factory=d3rlpy.models.VectorEncoderFactory(HIDDEN),
        batch_size=BATCH,
        gamma=gamma,
        target_update_interval=TARGET_EVERY,
    )
    values, updates = [], []
    for checkpoint in checkpoints:
        d3rlpy.seed(0)
        policy, rng = Checkpoint(checkpoint, shift, scale), np.random.default_rng(0)
        fqe = (d3rlpy.ope.DiscreteFQE if discrete else d3rlpy.ope.FQE)(SimpleNamespace(impl=policy), config)
        fqe.create_impl(obs.shape[1:], int(actions.max()) + 1 if discrete else actions.shape[1])
        started = time.process_time()
        while time.process_time() - started < seconds:
            # Its own sampler takes transitions one at a time, which would use up most of the time.
            rows = rng.integers(len(t), size=BATCH)
            batch = TransitionMiniBatch(
                observations=obs[rows],
                actions=actions[rows],
                rewards=rewards[rows],
                next_observations=next_obs[rows],
                next_actions=actions[rows],
                terminals=ends[rows],
                intervals=np.ones((BATCH, 1), np.float32),
                transitions=[],
            )
            fqe.update(batch)
        starts = np.repeat(obs[t == 0], START_DRAWS, axis=0)
        chosen = policy.predict_best_action(torch.from_numpy(starts)).numpy()
        values.append(float(fqe.predict_value(starts, chosen).mean() * unit))
        updates.append(fqe.grad_step)
    print(json.dumps({"values": values, "updates": updates}))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*sys.argv[1:])
