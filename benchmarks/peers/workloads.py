"""The work that several contenders share, so that it is the same for each."""

from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.peers.tasks import SEED, Rows, Source, load

READ_PASSES = 5
BATCH_ROWS = 256
GAMMA = 0.99
EPISODE_STEPS = 100
# SCOPE-RL adds 1e-10 to each mean weight that it divides by.
ESTIMATE_TOLERANCE = 1e-8


def sources(task: str, steps: int) -> tuple[Source, Source]:
    """One episode to warm up on, and the episodes to time."""
    return load(task, 1), load(task, steps)


def loop(env: gym.Env, episodes: int, **reset: Any) -> int:
    """Plays the task's cached episodes again, since it has their seeds. Returns the number of steps."""
    env.action_space.seed(SEED)
    sample, steps = env.action_space.sample, 0
    for episode in range(episodes):
        env.reset(seed=None if episode else SEED, **reset)
        terminated = truncated = False
        while not (terminated or truncated):
            _, _, terminated, truncated, _ = env.step(sample())
            steps += 1
    return steps


def count(batches: Iterable[Rows]) -> int:
    return sum(len(batch["rewards"]) for batch in batches)


def count_passes(read: Callable[[], Iterable[Rows]]) -> int:
    """Several epochs, since one is over too soon to time."""
    return sum(count(read()) for _ in range(READ_PASSES))


def decisions(episodes: int) -> Rows:
    """Logged steps with two actions: the logged one's probability, and a target's probabilities and Q."""
    random, steps = np.random.default_rng(SEED), episodes * EPISODE_STEPS
    logging = random.uniform(0.3, 0.7, steps)
    target = logging + random.uniform(-0.05, 0.05, steps)
    actions = (random.random(steps) < logging).astype(np.int64)
    return {
        "actions": actions,
        "rewards": actions + random.random(steps),
        "logged": np.where(actions, logging, 1 - logging),
        "target": np.stack([1 - target, target], axis=1),
        "q": random.normal(30, 1, (steps, 2)),
    }


def textbook_estimates(steps: Rows) -> dict[str, float]:
    """The answer that both sides must give, and so each other's."""
    taken = np.arange(len(steps["actions"])), steps["actions"]
    ratios, rewards, q, v = (
        column.reshape(-1, EPISODE_STEPS)
        for column in (
            steps["target"][taken] / steps["logged"],
            steps["rewards"],
            steps["q"][taken],
            (steps["target"] * steps["q"]).sum(axis=1),
        )
    )
    weights, discounts = ratios.cumprod(axis=1), GAMMA ** np.arange(EPISODE_STEPS)
    return {
        "is": (weights[:, -1] * (rewards @ discounts)).mean(),
        "pdis": (weights * rewards).mean(axis=0) @ discounts,
        "wpdis": (weights * rewards).sum(axis=0) / weights.sum(axis=0) @ discounts,
        "dr": (weights * (rewards - q) + weights / ratios * v).mean(axis=0) @ discounts,
    }
