"""Random CartPole logs, and policies that lean with the pole and so outlast nearly all logged episodes."""

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

from tests.evaluation.cases import logged


def right_probability(obs, strength):
    return 1 / (1 + np.exp(-2 * strength * (obs[:, 2].astype(float) + 0.2 * obs[:, 3])))


def play(rng, count, strength):
    """Each episode's length, and the observation and action of every step, episode after episode."""
    env = CartPoleVectorEnv(count)
    obs, _ = env.reset(seed=int(rng.integers(1 << 60)))
    running, steps = np.arange(count), []
    while len(running):
        actions = (rng.random(count) < right_probability(obs, strength)).astype(np.int64)
        steps.append((running, obs[running], actions[running]))
        obs, _, terminated, truncated, _ = env.step(actions)
        running = running[~(terminated | truncated)[running]]
    episode, seen, taken = map(np.concatenate, zip(*steps, strict=True))
    order = np.argsort(episode, kind="stable")
    return np.bincount(episode), seen[order], taken[order]


def random_logs(rng, count, strengths):
    """The logs, and the leaning policies as columns of them."""
    lengths, obs, actions = play(rng, count, 0.0)
    ids = [f"{start}-{number}" for start in [rng.integers(1 << 60)] for number in range(count)]
    columns = {
        f"lean{place}": np.log(np.abs(1 - actions - right_probability(obs, strength)))
        for place, strength in enumerate(strengths)
    }
    return logged(lengths, 1, 0.5, ids=ids, **columns), [f"column:{name}" for name in columns]


def mean_return(lengths, gamma):
    """Every step pays 1."""
    return float(np.mean(lengths if gamma == 1 else (1 - gamma**lengths) / (1 - gamma)))
