"""What the scripts that check other libraries' policies share: a toy environment, and Rollbeam's side."""

import functools
import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from rollbeam.acting.policies.scoring import score_actions
from rollbeam.episodes.batch import concat
from rollbeam.episodes.gather import gathered
from rollbeam.errors import RollbeamError
from tests.support.cli import stored_rows
from tests.support.rollouts import plan, play

VECTOR = spaces.Box(1, 5, (3,))
BOX = spaces.Box(np.float32([-2, 1]), np.float32([4, 2]))
THREE = spaces.Discrete(3)


class Noise(gym.Env):
    """Random observations, for twelve steps."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), 1.0, self.steps == 12, False, {}


def shake(module, scale):
    """Moves the weights away from the near-uniform policy that they start as."""
    with torch.no_grad():
        for weight in module.parameters():
            weight += scale * torch.randn_like(weight) / weight[0].numel() ** 0.5


def recorded(policy, observations, actions):
    """Four episodes by the Beam-free player, and the same policy loaded again."""
    planned = plan(functools.partial(Noise, observations, actions), str(policy), episodes=4, num_envs=4)
    episodes = concat(list(gathered(play(planned), cut=False)))
    return episodes, planned.options.policy.load(planned.spec.observation, planned.spec.action)


def refusal(policy, observations, actions):
    try:
        recorded(policy, observations, actions)
    except RollbeamError as error:
        return str(error)
    return "accepted"


def comparison(episodes, policy, **theirs):
    """Per quantity, Rollbeam's values and the library's."""
    pairs = {name: [np.ma.getdata(episodes.column(name)), values] for name, values in theirs.items()}
    if "action_logp" in theirs:
        pairs["scored"] = [score_actions(policy, episodes), theirs["action_logp"]]
    return {name: [np.ravel(side).tolist() for side in pair] for name, pair in pairs.items()}


def commands(folder, policy, other, library_logp):
    """Record CartPole with `policy` and evaluate `other`. `library_logp(which, obs, actions)` checks both."""

    def rollbeam(*arguments):
        command = [sys.executable, "-m", "rollbeam", *map(str, arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    rollbeam("record", "CartPole-v1", folder, "--policy", policy, "--episodes", 6, "--seed", 0)
    report = json.loads(rollbeam("evaluate", folder, "--policy", other, "--estimators", "is", "--json"))
    rows = stored_rows(folder).to_pydict()
    obs, actions = torch.tensor(rows["obs"]), torch.tensor(rows["actions"])
    with torch.no_grad():
        logged, target = (library_logp(which, obs, actions).double().numpy() for which in (0, 1))
    episode = np.unique(rows["eps_id"], return_inverse=True)[1]
    weighted = np.exp(np.bincount(episode, target - logged)) * np.bincount(episode, rows["rewards"])
    return {"action_logp": [rows["action_logp"], logged.tolist()], "report": report, "is": weighted.mean()}
