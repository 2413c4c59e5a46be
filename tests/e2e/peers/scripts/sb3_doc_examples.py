"""Usage: sb3_doc_examples.py FOLDER FUNCTION. Runs one of the docs' Stable-Baselines3 examples there."""

import json
import multiprocessing
import os
import shlex
import sys

import gymnasium as gym
import numpy as np
import torch
from policy_checks import shake
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

import rollbeam as rb
from rollbeam.cli.main import run
from tests.e2e.docs.not_run import peer_example
from tests.support.cli import stored_rows


def subprocesses():
    """The observations and actions that passed through the vector environment."""
    multiprocessing.set_forkserver_preload(["stable_baselines3"])  # Or each of the eight imports torch.
    names = {"rb": rb, "gym": gym, "SubprocVecEnv": SubprocVecEnv}
    exec(peer_example("subprocesses"), names)
    envs, rng, steps = names["envs"], np.random.default_rng(0), []
    envs.seed(0)
    obs = envs.reset()
    for _ in range(50):
        actions = rng.integers(2, size=envs.num_envs)
        steps += zip(obs.tolist(), actions.tolist(), strict=True)
        obs, *_ = envs.step(actions)
    envs.close()
    return {"steps": steps}


@torch.no_grad()
def sac():
    """The library's Gaussian for each recorded step."""
    env = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    for _ in range(30):
        env.reset()
    env.save("vecnormalize.pkl")
    model = SAC("MlpPolicy", env, buffer_size=10, seed=0)
    shake(model.policy, 0.15)
    model.save("sac.zip")
    assert run(shlex.split(peer_example("sac"))[1:]) == 0
    obs = env.normalize_obs(np.array(stored_rows("data/sac")["obs"].to_pylist(), np.float32))
    mean, log_std, _ = model.actor.get_action_dist_params(torch.from_numpy(obs))
    return {"mean": mean[:, 0].tolist(), "std": log_std[:, 0].exp().tolist()}


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    print(json.dumps(globals()[sys.argv[2]]()), flush=True)
