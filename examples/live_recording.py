"""Record your own loop, with the policy's log-probabilities: python examples/live_recording.py DATASET"""

import math
import sys

import gymnasium as gym
import numpy as np

import rollbeam as rb


def main(path: str) -> None:
    rng = np.random.default_rng(0)
    with rb.RecordEpisodes(gym.make("CartPole-v1"), path) as env:
        obs, _ = env.reset(seed=0)
        for _ in range(5000):
            right = 0.8 if obs[2] > 0 else 0.2  # Mostly push the way that the pole leans.
            action = int(rng.random() < right)
            env.add_outputs(action_logp=math.log(right if action else 1 - right))
            obs, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                obs, _ = env.reset()
    print(env.stats)
    print(rb.open_dataset(path))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "data/live")
