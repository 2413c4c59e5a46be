"""Records CartPole under Stable-Baselines3's SubprocVecEnv, and prints the transitions that it returned."""

import json
import sys

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv

import rollbeam as rb


def main(path, spool, method, built_in, ending):
    def make():
        return Monitor(rb.RecordEpisodes(gym.make("CartPole-v1", max_episode_steps=20), path, spool=spool))

    makers = [make] * 2 if built_in == "child" else [lambda env=make(): env] * 2  # noqa: B008
    envs = SubprocVecEnv(makers, start_method=method)
    envs.seed(0)
    rng, obs, steps = np.random.default_rng(0), envs.reset(), []
    for _ in range(200):
        actions = rng.integers(2, size=2)
        following, _, dones, infos = envs.step(actions)
        for slot, info in enumerate(infos):
            last = info.get("terminal_observation", following[slot])
            steps.append([obs[slot].tolist(), int(actions[slot]), last.tolist(), bool(dones[slot])])
        obs = following
    if ending == "close":
        envs.close()
    print(json.dumps({"steps": steps}))
    return envs


if __name__ == "__main__":
    still_open = main(*sys.argv[1:])
