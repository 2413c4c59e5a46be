"""SCOPE-RL's marginal estimators for some checkpoints. ground_truth.py runs it in d3rlpy's environment.

Arguments: the logs as .npz, gamma, the CPU seconds for each fit, then each checkpoint's .state.npz.
"""

import contextlib
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from scope_rl.ope import continuous, discrete
from scope_rl.ope import weight_value_learning as learning
from scope_rl.ope.weight_value_learning import function

sys.path.append(str(Path(__file__).parent))
from d3rlpy_fqe import Checkpoint

METHODS, LEARNING_RATE, TRIAL_UPDATES = ("best_dice", "dual_dice"), 1e-3, 50


def padded(logs):
    """It takes episodes of one length, so those that ended stay in a marked state that pays nothing."""
    episode = np.cumsum(logs["t"] == 0) - 1
    whole = np.bincount(episode, logs["ends"])[episode] > 0
    episode, t = np.unique(episode[whole], return_inverse=True)[1], logs["t"][whole]

    def dense(column):
        values = np.zeros((episode.max() + 1, t.max() + 1, *column.shape[1:]), column.dtype)
        values[episode, t] = column[whole]
        return values.reshape(-1, *column.shape[1:])

    obs = (logs["obs"] - logs["obs"].mean(axis=0)) / logs["obs"].std(axis=0)
    state = dense(np.column_stack([obs, np.ones(len(obs))]).astype(np.float32))
    return int(t.max() + 1), state, dense(logs["actions"]), dense(logs["rewards"])


def learner(method, gamma, width, is_discrete):
    options = {"gamma": gamma, "method": method, "device": "cpu"} | dict.fromkeys(
        ("q_lr", "w_lr", "lambda_lr"), LEARNING_RATE
    )
    if is_discrete:
        return learning.DiscreteDiceStateActionWightValueLearning(
            function.DiscreteQFunction(2, width, device="cpu"),
            function.DiscreteStateActionWeightFunction(2, width, enable_gradient_reversal=True, device="cpu"),
            **options,
        )
    return learning.ContinuousDiceStateActionWightValueLearning(
        function.ContinuousQFunction(1, width),
        function.ContinuousStateActionWeightFunction(1, width, enable_gradient_reversal=True),
        **options,
    )


def estimates(path, gamma, seconds, *checkpoints):
    logs, gamma, seconds = dict(np.load(path)), float(gamma), float(seconds)
    steps, state, action, reward = padded(logs)
    is_discrete, found = action.dtype.kind == "i", {}
    logged = {"step_per_trajectory": steps, "action": action[:, 0] if is_discrete else action}
    for checkpoint in checkpoints:
        policy = Checkpoint(checkpoint, logs["obs"].mean(axis=0), logs["obs"].std(axis=0))
        if is_discrete:
            chosen = {
                "evaluation_policy_action_dist": policy.outputs(torch.from_numpy(state))
                .double()
                .softmax(dim=1)
                .numpy()
            }
        else:
            chosen = {"evaluation_policy_action": policy.predict_best_action(torch.from_numpy(state)).numpy()}
        given = {
            "state": state,
            "reward": reward / np.abs(reward).max(),
            "random_state": 0,
            **logged,
            **chosen,
        }
        for method in METHODS:
            updates = TRIAL_UPDATES
            for attempt in range(3):  # The first fit warms up, and the second finds the pace.
                model, started = learner(method, gamma, state.shape[1], is_discrete), time.process_time()
                model.fit(n_steps=updates, n_steps_per_epoch=updates, **given)
                updates = int(updates * seconds / (time.process_time() - started)) if attempt else updates
            weights = model.predict_weight(state, logged["action"]).astype(np.float64)
            module = discrete if is_discrete else continuous
            for name, estimator in (
                ("IS", module.StateActionMarginalIS),
                ("SNIS", module.StateActionMarginalSNIS),
            ):
                value = estimator().estimate_policy_value(
                    n_step_pdis=0,
                    reward=reward,
                    state_action_marginal_importance_weight=np.maximum(weights, 0.0),
                    pscore=np.full(logged["action"].shape, 0.5),  # Unused with no steps of PDIS.
                    gamma=gamma,
                    **logged,
                    **chosen,
                )
                found.setdefault(f"SCOPE-RL {method} {name}", []).append(float(value))
    return found


if __name__ == "__main__":
    torch.set_num_threads(1)
    with contextlib.redirect_stdout(sys.stderr):
        found = estimates(*sys.argv[1:])
    print(json.dumps(found))
