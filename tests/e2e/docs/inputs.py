"""Makers of the files that the pages take for granted. Paths are below the working folder."""

import csv
import gzip
from datetime import UTC, datetime, timedelta
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.e2e.docs.outcomes import answer

PUSH_WITH_THE_POLE = np.array([[0, 0], [0, 0], [0, 10], [0, 3]])


def linear_policy(path, weights):
    inputs, actions = weights.shape
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["obs", "weights"], ["logits"])],
        "policy",
        [helper.make_tensor_value_info("obs", TensorProto.FLOAT, ["batch", inputs])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", actions])],
        [numpy_helper.from_array(weights.astype(np.float32), "weights")],
    )
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path)


def cartpole_policies(**strengths):
    for name, strength in strengths.items():
        linear_policy(f"{name}.onnx", strength * PUSH_WITH_THE_POLE)


def recording(path, *options, env="CartPole-v1", episodes=200):
    return answer("record", env, path, "--episodes", episodes, "--seed", 0, *options)


def table(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with (gzip.open if path.endswith(".gz") else open)(path, "wt", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return rows


def cartpole_steps(episodes=20):
    """Random play, with RLlib's names for the columns."""
    env, steps = gym.make("CartPole-v1"), []
    env.action_space.seed(0)
    for number in range(episodes):
        (obs, _), over = env.reset(seed=number), False
        while not over:
            action = int(env.action_space.sample())
            new_obs, reward, over, *_ = env.step(action)
            steps.append(
                {"eps_id": f"e{number}", "obs": obs, "actions": action, "rewards": reward, "new_obs": new_obs}
                | {"terminateds": over, "truncateds": False, "action_logp": np.log(0.5)}
            )
            obs = new_obs
    return steps


def step_log(path, end="terminated"):
    """Episode `n` is `n + 0.5` days old, and each of its three steps pays `2 n`. Odd ones are experts'."""
    now = datetime.now(UTC)
    rows = [
        {"episode": n, "step": t, "obs": [0.0, 0.0, t / 10, 0.0], "action": (n + t) % 2, "reward": 2 * n}
        | {"propensity": 0.5, end: t == 2, "kind": ("novice", "expert")[n % 2]}
        | {"timestamp": (now - timedelta(days=n + 0.5)).isoformat()}
        for n in range(40)
        for t in range(3)
    ]
    return table(path, rows)


def decisions(path="decisions.csv"):
    """Offer 1 sells best. Candidate `a` mostly makes it, and `b` mostly does not."""
    rng, rows = np.random.default_rng(0), []
    logger, chances = [0.5, 0.3, 0.2], [0.1, 0.5, 0.2]
    for offer in rng.choice(3, size=2000, p=logger):
        rows.append(
            {"age": rng.integers(18, 70), "spend": round(rng.uniform(0, 100), 2), "offer": offer}
            | {"p_offer": logger[offer], "bought": int(rng.random() < chances[offer])}
            | {"p_a": [0.1, 0.8, 0.1][offer], "p_b": [0.6, 0.1, 0.3][offer]}
        )
    return table(path, rows)
