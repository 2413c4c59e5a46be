"""Usage: sb3_callback.py FOLDER. Records frozen models, and evaluates each on its own recording."""

import json
import os
import sys
import warnings

import gymnasium as gym
import numpy as np
from policy_checks import shake
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

import rollbeam as rb
from tests.e2e.docs.not_run import peer_example
from tests.recording.reference import rows

FROZEN = {"learning_rate": 0.0, "seed": 0}
ON, OFF = FROZEN | {"n_steps": 20}, FROZEN | {"buffer_size": 500, "train_freq": 20, "gradient_steps": 0}
SAMPLING = OFF | {"learning_starts": 0}
EXPLORING = SAMPLING | {"exploration_initial_eps": 0.3, "exploration_final_eps": 0.3}
SQUASHED = ON | {"use_sde": True, "sde_sample_freq": 1, "policy_kwargs": {"squash_output": True}}
# The algorithm, its settings, the environment, and its wrappers from the inside.
CASES = {
    "ppo": (PPO, ON, "CartPole-v1", ""),
    "ppo clipped": (PPO, ON, "Pendulum-v1", "normalize"),
    "ppo squashed": (PPO, SQUASHED, "Pendulum-v1", ""),
    "a2c images": (A2C, ON, "images", "stack"),
    "a2c normalized images": (A2C, ON, "images", "normalize stack"),
    "ppo stacked first": (PPO, ON, "CartPole-v1", "stack normalize"),
    "ppo stacked last": (PPO, ON, "CartPole-v1", "normalize stack"),
    "sac": (SAC, SAMPLING, "Pendulum-v1", "stack normalize"),
    "sac warming up": (SAC, OFF | {"learning_starts": 9999}, "Pendulum-v1", ""),
    "dqn": (DQN, EXPLORING, "CartPole-v1", "normalize"),
    "dqn warming up": (DQN, OFF | {"learning_starts": 9999}, "CartPole-v1", ""),
    "td3": (TD3, SAMPLING, "Pendulum-v1", ""),
}


class Witness(gym.Wrapper):
    """Notes each step in its info, before any vector wrapper has touched it."""

    def reset(self, **options):
        self.obs, info = self.env.reset(**options)
        return self.obs, info

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        step = [float(np.sum(each, dtype=float)) for each in (self.obs, action, np.float32(reward), obs)]
        self.obs, info = obs, {"step": [*step, bool(terminated), bool(truncated and not terminated)]}
        return obs, reward, terminated, truncated, info


class Witnessed(BaseCallback):
    def __init__(self):
        super().__init__()
        self.steps = []

    def _on_step(self):
        self.steps += [info["step"] for info in self.locals["infos"]]
        return True


def one_env(name):
    env = gym.make("CartPole-v1" if name == "images" else name, max_episode_steps=11)
    if name == "images":
        space = gym.spaces.Box(0, 255, (4, 5, 1), np.uint8)
        env = gym.wrappers.TransformObservation(
            env, lambda obs: (np.outer(obs, range(1, 6))[..., None] * 999 % 256).astype(np.uint8), space
        )
    return Witness(env)


def vec_env(name, wrappers, **options):
    env = make_vec_env(lambda: one_env(name), 2, seed=0, **options)
    for wrapper in wrappers.split():
        if wrapper == "stack":
            env = VecFrameStack(env, 3)
            continue
        env = VecNormalize(env, clip_obs=1.0, norm_obs=name != "images")
        for _ in range(20):
            env.reset()
        env.training = False
    return env


def run(case):
    algorithm, settings, name, wrappers = CASES[case]
    kind = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}} if case == "ppo" else {}
    model = algorithm("MlpPolicy", vec_env(name, wrappers, **kind), **settings)
    shake(model.policy, 0.05)
    model.exploration_rate = 0.3
    witnessed, recorder = Witnessed(), rb.sb3_recorder(case, infos=True)
    callbacks = [witnessed, recorder]
    if case == "sac":  # It uses the policy between the step and the recorder.
        callbacks.insert(0, EvalCallback(vec_env(name, wrappers), eval_freq=7, n_eval_episodes=1, verbose=0))
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        for first in (True, False):
            model.learn(120, callback=callbacks, reset_num_timesteps=first)
    stored, frames = rows(case), 3 if "stack" in wrappers else 1

    def newest(obs):
        return float(
            np.sum(
                np.split(np.reshape(obs, (20, -1) if name == "images" else -1), frames, -1)[-1], dtype=float
            )
        )

    found = {
        "witnessed": sorted(witnessed.steps),
        "recorded": sorted(
            [
                *(newest(row["obs"]), float(np.sum(row["actions"])), row["rewards"], newest(row["new_obs"])),
                *(row["terminateds"], row["truncateds"]),
            ]
            for row in stored
        ),
        "breaks": rb.convert(case, f"{case} copy")["breaks"],
        "warnings": sorted({str(each.message) for each in told if "recorded" in str(each.message)}),
    }
    if "action_logp" in stored[0]:
        policy = "random" if "warming" in case else (model, "epsilon=0.3") if case == "dqn" else model
        result = rb.evaluate(case, {"own": policy}, estimators="is")
        own = result["policies"][0]
        found["weights"] = [own["mean_weight"]["value"], own["ess"] / result["episodes"]]
    return found


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    exec(peer_example("sb3_callback"), {"rb": rb, "PPO": PPO})
    print(json.dumps({"example": rb.inspect("data/ppo")["steps"]} | {case: run(case) for case in CASES}))
