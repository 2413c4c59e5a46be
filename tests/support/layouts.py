"""Made-up episodes in which no observation or reward comes twice, and what a reader made of them."""

import numpy as np


def played(seed, count, shortest=1, longest=6):
    """Each episode has one more observation than actions and rewards."""
    chance, episodes = np.random.default_rng(seed), []
    for length in chance.integers(shortest, longest + 1, count).tolist():
        base = 100.0 * len(episodes) + 10_000 * seed
        episodes.append(
            {
                "obs": [[base + t, -t - 0.5] for t in range(length + 1)],
                "actions": chance.integers(1, 4, length).tolist(),
                "rewards": [base + t + 1 for t in range(length)],
            }
        )
    return episodes


def transitions(episodes, finals=True):
    """For each episode, each step's observation, action, reward and next observation."""
    return [
        list(
            zip(
                each["obs"],
                each["actions"],
                each["rewards"],
                [*each["obs"][1:-1], each["obs"][-1] if finals else None],
                strict=False,
            )
        )
        for each in episodes
    ]


def stored(read):
    columns = ("obs", "actions", "rewards", "new_obs")
    return [
        list(zip(*(each.steps[name].to_pylist() for name in columns), strict=True)) for each in read.episodes
    ]


def warned(read, words):
    return any(words in warning for warning in read.notes.warnings)
